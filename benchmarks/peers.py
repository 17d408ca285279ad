"""Samples a second from a Python function to TensorFlow tensors: genloader with default options, beside its peers.

Each loader has a process of its own, and they take turns. A turn uses up what was read ahead, then times whole
epochs for at least half a second, and checks that each held every sample once. A loader that fails or hangs is
reported, and gets no figure.
"""

import contextlib
import functools
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from jobs import JOBS, Job, write_data
from loaders import LIMIT, LOADERS, OURS, RNG
from timing import add_selection, checked_seconds, command_line, drain, in_turns, mean_seconds, method

Rates = dict[str, float]


class Contender:
    """One loader in a process of its own, where no other loader's threads and settings can slow it."""

    def __init__(self, name: str, timeout_s: float) -> None:
        self.name, self.timeout_s = name, timeout_s
        self.failed: set[Job] = set()
        self._start()

    def rate(self, job: Job) -> float:
        if job not in self.failed:
            try:
                return self._pool.submit(_turn, self.name, job).result(self.timeout_s)
            except Exception as error:
                print(f"{self.name} failed on {job.function.__name__}: {error!r:.500}", file=sys.stderr)
                self.failed.add(job)
                self.close()
                self._start()
        return math.nan

    def close(self) -> None:
        # Not every peer has a way to stop its workers.
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [self._process, *self._process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()
        self._pool.shutdown()

    def _start(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process = psutil.Process(self._pool.submit(_prepare).result())


def _prepare() -> int:
    multiprocessing.set_start_method(None, force=True)  # peers get the platform's own, not the inherited "spawn"
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # their logs would bury the table
    return os.getpid()


@functools.cache
def _loader(name: str, job: Job) -> Iterable:
    job(0, RNG)  # loads the data, for the peers that fork anew each epoch
    return LOADERS[name](job)


def _turn(name: str, job: Job) -> float:
    loader = _loader(name, job)
    drain(loader)
    return job.size / mean_seconds(lambda: checked_seconds(loader, job.size))


def lead(rates: Rates) -> float:
    peers = [rate for name, rate in rates.items() if name not in (LIMIT, OURS) and not math.isnan(rate)]
    return rates.get(OURS, math.nan) / max(peers, default=math.nan)


def print_table(results: dict[str, Rates], names: list[str]) -> None:
    def row(title: str, values: Iterable, form: str) -> None:
        cells = (format(value, form) if value == value else "-" for value in values)  # NaN is not itself
        print(f"| {title:<26} |", *(f"{cell:>9} |" for cell in cells))

    row("samples a second", results, "")
    print(f"|{'-' * 28}|" + f"{'-' * 10}:|" * len(results))
    for name in names:
        row(name, (rates[name] for rates in results.values()), ",.0f")
    leads = [lead(rates) for rates in results.values()]
    row(f"{OURS} / fastest peer", leads, ".2f")
    row(f"{OURS} / {LIMIT}", (r.get(OURS, math.nan) / r.get(LIMIT, math.nan) for r in results.values()), ".0%")
    if not any(map(math.isnan, leads)):
        print(f"\nGeometric mean of {OURS} / fastest peer: {statistics.geometric_mean(leads):.2f}")


def draw_chart(results: dict[str, Rates], caption: str, path: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(3, len(results))
    rows = math.ceil(len(results) / columns)
    figure = Figure((4 * columns, 2.6 * rows + 0.4), layout="constrained")
    for number, (job, rates) in enumerate(results.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=job, xticks=[])
        names = sorted((name for name in rates if not math.isnan(rates[name])), key=rates.__getitem__)
        colours = [{OURS: "tab:blue", LIMIT: "0.88"}.get(name, "0.6") for name in names]
        axes.bar_label(axes.barh(names, [rates[name] for name in names], color=colours), fmt="{:,.0f}", padding=3)
        axes.margins(x=0.25)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Samples a second\n{caption}", fontsize="medium")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = command_line(__doc__, rounds=3)
    add_selection(parser, "--jobs", JOBS)
    add_selection(parser, "--loaders", LOADERS)
    parser.add_argument("--chart", type=Path, metavar="FILE", help="a .png or .svg file to draw the results in")
    options = parser.parse_args()
    if options.chart and not (options.chart.suffix in (".png", ".svg") and options.chart.parent.is_dir()):
        parser.error("--chart takes a .png or .svg file in a folder that exists")
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")  # or peers oversubscribe
    os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"  # it tidies up after stopped peers, and would say so
    results = {}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_data(folder)
        timeout_s = 90 * max(1, options.scale)
        contenders = [stack.enter_context(contextlib.closing(Contender(n, timeout_s))) for n in options.loaders]
        for name in options.jobs:
            print(f"Timing {name}", file=sys.stderr)
            job = JOBS[name].at(folder, options.scale)
            results[name] = in_turns({c.name: functools.partial(c.rate, job) for c in contenders}, options.rounds)
            results[name].update({c.name: math.nan for c in contenders if job in c.failed})
    print(f"\n{method(options.rounds)}\n")
    print_table(results, options.loaders)
    if options.chart:
        draw_chart(results, method(options.rounds), options.chart)
    if any(contender.failed for contender in contenders if contender.name == OURS):
        sys.exit(1)


if __name__ == "__main__":
    main()
