"""How every benchmark here takes its figures."""

import argparse
import os
import platform
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Mapping

import joblib
import numpy as np

CORES = joblib.cpu_count()


def command_line(description: str | None, rounds: int) -> argparse.ArgumentParser:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=_positive(int), default=rounds, help="to take the median of (%(default)s)")
    parser.add_argument("--scale", type=_positive(float), default=1, help="of the epochs; raise it on many cores")
    return parser


def add_selection(parser: argparse.ArgumentParser, flag: str, names: Collection[str]) -> None:
    parser.add_argument(flag, nargs="+", choices=names, default=list(names), metavar="NAME", help=", ".join(names))


def _positive(kind: type) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not kind(text) > 0:
            raise ValueError(text)
        return kind(text)

    return positive_number


def method(rounds: int) -> str:
    return f"{CORES} cores, {platform.system()} {platform.machine()}, median of {rounds} round{'s' * (rounds > 1)}"


def epoch_seconds(loader: Iterable) -> float:
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


def checked_seconds(loader: Iterable, size: int) -> float:
    """Of an epoch whose batches' second parts must number its samples, each once."""
    start = time.perf_counter()
    indices = [batch[1] for batch in loader]
    seconds = time.perf_counter() - start
    if not np.array_equal(np.sort(np.concatenate(indices)), np.arange(size)):
        raise RuntimeError("samples were lost or repeated")
    return seconds


def drain(loader: Iterable) -> None:
    """Uses up what a loader read ahead while it was idle. That takes next to no time, but may be several epochs."""
    mean_seconds(lambda: epoch_seconds(loader), at_least_s=0.3)


def mean_seconds(timed_epoch: Callable[[], float], at_least_s: float = 0.5) -> float:
    """Repeats a short epoch, which alone could fall between two deliveries and seem to take no time."""
    seconds: list[float] = []
    while sum(seconds) < at_least_s:
        seconds.append(timed_epoch())
    return statistics.mean(seconds)


def steady_seconds(loader: Iterable) -> float:
    drain(loader)
    return mean_seconds(lambda: epoch_seconds(loader))


def in_turns(measures: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of each measure. They take turns, so that a slow spell of the machine falls on all alike."""
    results = [{name: measure() for name, measure in measures.items()} for _ in range(rounds)]
    return {name: statistics.median(result[name] for result in results) for name in measures}
