"""What genloader's options cost, and how it scales. Each figure is printed beside its target."""

import argparse
import contextlib
import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import jobs
import numpy as np
import psutil
from loaders import JobSource
from timing import CORES, add_selection, command_line, drain, epoch_seconds, in_turns, method, steady_seconds

import genloader as gl
from genloader.samplers import Balanced, Grouped, Weighted
from genloader.sources import Arrays, AudioFolder, FromDataset

Figures = Iterator[tuple[str, str, str]]  # what was measured, the result and the target
INDEX = gl.Field((), "int64")


class Rows(gl.Source):
    """Needs NumPy alone, and does no work but to sleep."""

    signature = gl.Field((98, 13), "float32")

    def __init__(self, items: float, rows: float, sleep_s: float = 0) -> None:
        self.n, self.rows, self.sleep_s = max(1, round(items)), max(1, round(rows)), sleep_s

    def items(self) -> range:
        return range(self.n)

    def generate(self, item: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        if self.sleep_s:
            time.sleep(self.sleep_s)
        row = np.full((98, 13), item, np.float32)
        for _ in range(self.rows):
            yield row


class CutMfccs(JobSource):
    """The same work, with results of many lengths."""

    def __init__(self, job: jobs.Job) -> None:
        super().__init__(job)
        self.signature = gl.Field((None, 13), "float32"), INDEX

    def sample(self, item: int, rng: np.random.Generator) -> tuple:
        coefficients, index = self.job(item, rng)
        return coefficients[: 49 + item % 50], index


class Clips(JobSource):
    """The MFCC job up to reading the file."""

    def __init__(self, job: jobs.Job) -> None:
        super().__init__(job)
        self.signature = gl.Field((jobs.RATE,), "float64"), INDEX

    def sample(self, item: int, rng: np.random.Generator) -> tuple:
        return jobs.read_second(jobs.clip_path(self.job.folder, item)), np.int64(item)


def on_first(function: Callable, shape: tuple[int, ...], dtype: str) -> gl.Map:
    return gl.Map(lambda array, index: (function(array), index), (gl.Field(shape, dtype), INDEX))


def job_named(name: str, options: argparse.Namespace) -> jobs.Job:
    return jobs.JOBS[name].at(options.folder, 2 * options.scale)


def steady_in_turns(loaders: dict[str, Iterable], rounds: int) -> dict[str, float]:
    """Each loader's seconds for an epoch. Those that can be closed are, afterwards."""
    with contextlib.ExitStack() as stack:
        for loader in loaders.values():
            if hasattr(loader, "close"):
                stack.callback(loader.close)
        return in_turns({name: functools.partial(steady_seconds, loader) for name, loader in loaders.items()}, rounds)


def option_costs(options: argparse.Namespace) -> Figures:
    job = job_named("mfcc", options)
    stages = (
        on_first(jobs.power_spectra, (98, 257), "float64"),
        on_first(jobs.log_mels, (98, 26), "float64"),
        on_first(jobs.cepstra, job.shape, job.dtype),
    )
    loaders: dict[str, Iterable] = {
        "plain": gl.Loader(JobSource(job), job.batch_size),
        "shuffle=True": gl.Loader(JobSource(job), job.batch_size, shuffle=True),
        "a free axis": gl.Loader(CutMfccs(job), job.batch_size),
        "a pipe of three stages": gl.Loader(Clips(job).pipe(*stages), job.batch_size),
    }
    seconds = steady_in_turns(loaders, options.rounds)
    plain = seconds.pop("plain")
    for name in seconds:
        yield f"mfcc: added time for {name}", f"{seconds[name] / plain - 1:.1%}", "at most 15%"


def waiting(options: argparse.Namespace) -> Figures:
    job = jobs.JOBS["mfcc"].at(options.folder, options.scale)
    with gl.Batches(JobSource(job), job.batch_size) as batches:  # to size a batch that takes two thirds of the step
        step_s, batch_s = 0.038, steady_seconds(batches) / job.batches
    with gl.Loader(JobSource(job), max(1, int(job.batch_size * step_s / 1.5 / batch_s))) as loader:
        drain(loader)

        def share_waited() -> float:
            start, stepped = time.perf_counter(), 0.0
            for _ in range(3):
                for _ in loader:
                    before = time.perf_counter()
                    time.sleep(step_s)  # as a step on an accelerator leaves the cores free
                    stepped += time.perf_counter() - before
            return 1 - stepped / (time.perf_counter() - start)

        share = statistics.median(share_waited() for _ in range(options.rounds))
    yield f"mfcc: time that a {step_s * 1000:.0f} ms step waits, over three epochs", f"{share:.1%}", "under 2%"


def first_batch(options: argparse.Namespace) -> Figures:
    def seconds() -> float:
        start = time.perf_counter()
        with gl.Batches(Rows(1000, 1)) as batches:
            next(iter(batches))
            return time.perf_counter() - start

    median = statistics.median(seconds() for _ in range(options.rounds))
    yield "from Batches() to its first batch", f"{median:.2f} s", "under 1 s"


def worker_megabytes(source: gl.Source) -> float:
    """The most memory of its own that any worker holds during an epoch."""
    peak, due = 0, 0.0
    with gl.Batches(source, 128) as batches:
        for _ in batches:
            if time.perf_counter() > due:
                peak, due = max(peak, *_private_bytes()), time.perf_counter() + 0.05
        return max(peak, *_private_bytes()) / 1e6


def _private_bytes() -> list[int]:
    # Blocks on their way to the parent are left out: they are shared, and bounded by `memory_limit`.
    usages = [child.memory_info() for child in psutil.Process().children(recursive=True)]
    return [usage.rss - getattr(usage, "shared", 0) for usage in usages]


def scaling(options: argparse.Namespace) -> Figures:
    size = 10_000 * options.scale
    for what, small, large in [
        ("the items", Rows(size, 1), Rows(10 * size, 1)),
        ("an item's yield", Rows(CORES, size), Rows(CORES, 10 * size)),
    ]:
        seconds = steady_in_turns({"small": gl.Batches(small, 128), "large": gl.Batches(large, 128)}, options.rounds)
        yield f"ten times {what}: time", f"{seconds['large'] / seconds['small']:.1f} times", "at most 11 times"
        memory = f"{worker_megabytes(small):.0f} to {worker_megabytes(large):.0f} MB"
        yield f"ten times {what}: a worker's memory", memory, "no more"


def _cpu_seconds() -> np.ndarray:
    workers = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))
    return np.array([time.process_time(), workers])


def parent_cpu(options: argparse.Namespace) -> Figures:
    for name in "mfcc", "images":
        job = job_named(name, options)
        with gl.Batches(JobSource(job), job.batch_size) as batches:
            drain(batches)
            before = _cpu_seconds()
            for _ in range(options.rounds):
                epoch_seconds(batches)
            parent, workers = _cpu_seconds() - before
        yield f"{name}: the workers' CPU time over the parent's", f"{workers / parent:.0f} times", "at least 30 times"


def many_workers(options: argparse.Namespace) -> Figures:
    source = Rows(32 * 30 * options.scale, rows=64, sleep_s=0.03)
    seconds = steady_in_turns({"32": gl.Batches(source, 64, workers=32)}, options.rounds)["32"]
    yield "32 workers that sleep 30 ms a batch: share of the ideal rate", f"{source.n * 0.03 / 32 / seconds:.0%}", ""


def from_dataset(options: argparse.Namespace) -> Figures:
    import tensorflow as tf

    def encode(read: bytes, label: np.int64) -> tuple:
        return jobs.one_hot_of(np.frombuffer(read, np.uint8)), label

    @tf.autograph.experimental.do_not_convert
    def wrapped(*sample: tf.Tensor) -> tuple:
        # A partial, as TensorFlow attaches itself to the function that it is given, and workers would import it.
        return tuple(tf.numpy_function(functools.partial(encode), sample, ["float32", "int64"]))

    reads = np.random.default_rng(0).choice(jobs.BASES, (max(1, round(10_000 * options.scale)), 250))
    dataset = tf.data.Dataset.from_tensor_slices(([read.tobytes() for read in reads], np.arange(len(reads))))
    loaders: dict[str, Iterable] = {
        "ours": gl.Loader(FromDataset(dataset).pipe(gl.Map(encode, (gl.Field((250, 4), "float32"), INDEX))), 128),
        "theirs": dataset.map(wrapped, tf.data.AUTOTUNE).batch(128).prefetch(2),
    }
    seconds = steady_in_turns(loaders, options.rounds)
    speed = f"{seconds['theirs'] / seconds['ours']:.1f} times"
    yield "one-hot after FromDataset: speed over numpy_function's", speed, "at least 3 times"


def buckets(options: argparse.Namespace) -> Figures:
    source = AudioFolder(options.wavs or options.folder / "clips", class_names=[])
    with gl.Batches(source, None) as clips:
        lengths = [len(clip) for clip in clips]
    bounds = np.unique(np.quantile(lengths, np.arange(1, 8) / 8).astype(int)).tolist()
    shares = []
    for choice in None, bounds:
        with gl.Batches(source, 32, shuffle=True, buckets=choice) as batches:
            shares.append(1 - sum(lengths) / sum(batch.size for batch in batches))
    what = f"padding in batches of 32 clips, without and with {len(bounds) + 1} buckets"
    yield what, f"{shares[0]:.0%} to {shares[1]:.0%}", ""


class Cheap(gl.Source):
    def __init__(self, size: float, keys: tuple[str, str] | None) -> None:
        self.size, self.keys, self.row = max(1, round(size)), keys, np.ones(8, "float32")
        fields = gl.Field((8,), "float32"), INDEX
        self.signature = dict(zip(keys, fields)) if keys else fields

    def items(self) -> range:
        return range(self.size)

    def sample(self, item: int, rng: np.random.Generator) -> object:
        return {"x": self.row, "y": item} if self.keys else (self.row, item)


def plain_maps(options: argparse.Namespace) -> Figures:
    for kind, keys, same in ("tuple", None, lambda x, y: (x, y)), ("dict", ("x", "y"), lambda sample: sample):
        source = Cheap(100_000 * options.scale, keys)
        loaders = {"bare": source, "piped": source.pipe(*[gl.Map(same)] * 3)}
        seconds = steady_in_turns({name: gl.Batches(one, 128) for name, one in loaders.items()}, options.rounds)
        yield f"a cheap {kind} after three Maps: time", f"{seconds['piped'] / seconds['bare']:.2f} times", "at most 2"


_MODULE = """
import os, psutil, genloader as gl

class Usage(gl.Source):
    signature = gl.Field((2,), "float64")

    def items(self):
        return [0]

    def sample(self, item, rng):
        memory = psutil.Process().memory_info()
        return sum(os.times()[:2]), (memory.rss - getattr(memory, "shared", 0)) / 1e6
"""


def packing(options: argparse.Namespace) -> Figures:
    rng = np.random.default_rng(0)
    lengths = rng.integers(26, 308, max(64, round(20_000 * options.scale)))  # 5 to 60% of a row
    source = Arrays({"tokens": [rng.integers(1, 30_000, length, "int32") for length in lengths]})
    settings = {"plain": {}, "pack": {"pack": 512}, "pack_split": {"pack": 512, "pack_split": True}}
    with contextlib.ExitStack() as stack:
        loaders = {name: stack.enter_context(gl.Batches(source, shuffle=True, **s)) for name, s in settings.items()}
        padding = 1 - lengths.sum() / sum(batch["tokens"].size for batch in loaders["pack"])
        seconds = in_turns(
            {name: functools.partial(steady_seconds, one) for name, one in loaders.items()}, options.rounds
        )
    for name in "pack", "pack_split":
        yield f"{name}: tokens a second, against none", f"{seconds['plain'] / seconds[name]:.2f} times", "at least 0.5"
    yield "pack: padding", f"{padding:.1%}", "under 5%"


def samplers(options: argparse.Namespace) -> Figures:
    labels = np.random.default_rng(0).integers(1, 1000, max(1000, round(10_000_000 * options.scale)))
    for sampler in Weighted(labels), Balanced(labels), Grouped(labels, 8, 4):
        start = time.perf_counter()
        next(iter(gl.Batches(Arrays(labels), sampler=sampler, workers=0)))
        what = f"{type(sampler).__name__} over {len(labels):,} items: first batch"
        yield what, f"{time.perf_counter() - start:.1f} s", "seconds"


def light_workers(options: argparse.Namespace) -> Figures:
    usages = []
    for name, first in ("light", ""), ("heavy", "import keras, tensorflow as tf"):
        (options.folder / f"{name}.py").write_text(first + _MODULE)
        code = f"import {name}, genloader as gl; print(*next(iter(gl.Batches({name}.Usage(), None, workers=1))))"
        printed = subprocess.run([sys.executable, "-c", code], cwd=options.folder, capture_output=True, check=True)
        usages.append(np.array(printed.stdout.split(), float))
    cpu, memory = usages[1] / usages[0]
    yield "a worker whose module imports Keras: CPU and memory", f"{cpu:.1f}, {memory:.1f} times", "at most 2"


def fit_step(options: argparse.Namespace) -> Figures:
    import keras

    rng, size = np.random.default_rng(0), max(32, round(16_000 * options.scale))
    x, y = rng.random((size, 64), "float32"), rng.integers(0, 10, size)
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])

    def seconds(fit: Callable) -> float:
        start = time.perf_counter()
        fit(epochs=2, verbose=0)
        return time.perf_counter() - start

    with gl.Loader(Arrays(x, y), 32, shuffle=True) as loader:
        fits = {"arrays": functools.partial(model.fit, x, y, 32), "ours": functools.partial(gl.fit, model, loader)}
        measures = {name: functools.partial(seconds, fit) for name, fit in fits.items()}
        in_turns(measures, 1)  # which traces the step
        found = in_turns(measures, options.rounds)
    yield "a small model's step under gl.fit: added time", f"{found['ours'] / found['arrays'] - 1:.1%}", "at most 8%"


# Those without TensorFlow come first, so that its threads do not count as the parent's CPU time.
CHECKS = {
    check.__name__: check
    for check in (
        *(first_batch, parent_cpu, many_workers, scaling, buckets, packing, samplers, plain_maps, light_workers),
        *(option_costs, waiting, fit_step, from_dataset),
    )
}


def main() -> None:
    parser = command_line(__doc__, rounds=5)
    add_selection(parser, "--checks", CHECKS)
    parser.add_argument("--wavs", type=Path, metavar="FOLDER", help="recordings for `buckets`, instead of made-up ones")
    options = parser.parse_args()
    print(method(options.rounds))
    with tempfile.TemporaryDirectory() as folder:
        options.folder = Path(folder)
        jobs.write_data(options.folder)
        for name in options.checks:
            for what, result, target in CHECKS[name](options):
                print(f"{what:<64}{result:>14}   {target}".rstrip(), flush=True)


if __name__ == "__main__":
    main()
