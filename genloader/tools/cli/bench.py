"""`genloader bench`: speed by worker count, and where the time goes."""

from collections import Counter
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import joblib
from tqdm import tqdm

from genloader.config.faults import plain
from genloader.loading.batches import Batches
from genloader.pipeline.source import Source

_NEARLY_AS_FAST = 0.9
_WARM_UP = 0.25  # of the timed seconds, for the workers that start after the first


def bench(source: Source, options: dict[str, Any], counts: list[int] | None, seconds: float) -> dict[str, Any]:
    if counts is None:
        cores = joblib.cpu_count()
        counts = sorted({0, cores, *(2**power for power in range(cores.bit_length()))})
    rates: dict[int, float] = {}
    stage_seconds: Counter[str] = Counter()
    for workers in tqdm(counts, desc="Timing", unit="run", leave=False, disable=None):
        with Batches(source, **options | {"workers": workers} | ({} if workers else {"timeout_s": None})) as batches:
            stream = _endlessly(batches)
            next(stream)
            _rate(batches, stream, seconds * _WARM_UP)
            rates[workers] = _rate(batches, stream, seconds)
            stage_seconds.update(batches.stats().stage_seconds)
    total = sum(stage_seconds.values()) or 1
    good = [workers for workers, rate in rates.items() if rate >= _NEARLY_AS_FAST * max(rates.values())]
    return {
        "runs": [{"workers": workers, "samples_per_s": round(rate, 1)} for workers, rate in rates.items()],
        "stages": [{"stage": stage, "share": round(spent / total, 4)} for stage, spent in stage_seconds.items()],
        # Zero comes last, as it would compete with the training loop for one interpreter.
        "recommended_workers": min(good, key=lambda workers: (workers == 0, workers)),
    }


def _endlessly(batches: Batches) -> Iterator[Any]:
    while True:
        before = batches.stats().batches
        yield from batches
        if batches.stats().batches == before:
            raise ValueError("There is nothing to time: the loader gave no batches.")


def _rate(batches: Batches, stream: Iterator[Any], seconds: float) -> float:
    before, start = batches.stats().samples, perf_counter()
    next(stream)
    while perf_counter() - start < seconds:
        next(stream)
    return (batches.stats().samples - before) / (perf_counter() - start)


def describe(report: dict[str, Any]) -> str:
    lines = ["workers  samples/s"]
    lines += [
        f"{run['workers']:>7}  {run['samples_per_s']:>9,.{int(run['samples_per_s'] < 100)}f}" for run in report["runs"]
    ]
    lines += ["", "  share  stage"]
    lines += [f"{stage['share']:>7.1%}  {plain(stage['stage'])}" for stage in report["stages"]]
    slowest = max(report["stages"], key=lambda stage: stage["share"])
    lines += ["", f"Slowest stage: {plain(slowest['stage'])}", f"Recommended: workers: {report['recommended_workers']}"]
    return "\n".join(lines)
