"""Stored records into shuffled batches, beside `datasets`, tf.data and `webdataset`; and the time and memory to begin.

Each loader has a process of its own, and they take turns. A turn uses up what was read ahead, then times whole epochs,
and checks that each held every record once. genloader and `datasets` shuffle fully, from files that they have prepared.
The others, and genloader with stream=True, shuffle in buffers of one size.
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from timing import CORES, add_selection, command_line, in_turns, mean_seconds, method

import genloader as gl
from genloader.sources import JsonLines, Parquet, TarShards, TextLines, TFRecords
from genloader.transforms import DecodeImage, Resize

# The peers are imported where they are used, as workers import this module.

OURS, STREAMED, SIZE = "genloader", "genloader, stream=True", (224, 224)
MANY, MOST_SECONDS, MOST_MB = 10**7, 5, 500  # records, and the targets for their first batch
INT = gl.Field((), "int64")
RECORD = {"id": INT, "text": gl.Field((), "string"), "features": gl.Field((16,), "float32"), "label": INT}
SOURCES: dict[str, Callable[..., gl.Source]] = {
    "txt": TextLines,
    "jsonl": functools.partial(JsonLines, signature=RECORD),
    "parquet": Parquet,
    "tar": TarShards,
}

Epoch = Callable[[], Iterable]  # gives the numbers of each batch's records


class Job(NamedTuple):
    suffix: str
    count: int
    batch_size: int
    buffer: int
    target: float
    folder: Path = Path()

    @property
    def paths(self) -> list[str]:
        return sorted(map(str, self.folder.glob(f"*.{self.suffix}")))


JOBS = {
    "jsonl": Job("jsonl", 32_000, 256, 2048, target=2),
    "parquet": Job("parquet", 32_000, 256, 2048, target=2),
    "tfrecord": Job("tfrecord", 32_000, 256, 2048, target=1),
    "tar": Job("tar", 768, 32, 256, target=1.25),
}


def with_genloader(job: Job, stream: bool = False) -> Epoch:
    make = functools.partial(TFRecords, signature=RECORD) if job.suffix == "tfrecord" else SOURCES[job.suffix]
    source = make(job.paths, stream=stream)
    if job.suffix == "tar":
        source = source.pipe(DecodeImage(field="jpg"), Resize(SIZE, field="jpg"))
    loader = gl.Batches(source, job.batch_size, shuffle=True, shuffle_buffer=job.buffer if stream else None)
    return lambda: (batch["cls" if job.suffix == "tar" else "id"] for batch in loader)


def with_datasets(job: Job, workers: int) -> Epoch:
    import datasets

    kind = "json" if job.suffix == "jsonl" else "parquet"
    datasets.disable_progress_bars()
    rows = datasets.load_dataset(kind, data_files=job.paths, split="train").shuffle(0).with_format("numpy")
    if not workers:
        return lambda: (batch["id"] for batch in rows.iter(job.batch_size))
    import torch

    # It is quicker to ask for a batch's rows at once than to let the loader collate them.
    spans = [slice(start, start + job.batch_size) for start in range(0, job.count, job.batch_size)]
    loader = torch.utils.data.DataLoader(
        rows, None, sampler=spans, num_workers=workers, persistent_workers=True, collate_fn=dict
    )
    return lambda: (batch["id"] for batch in loader)


def with_tf_data(job: Job) -> Epoch:
    import tensorflow as tf

    features = {name: tf.io.FixedLenFeature(field.shape, tf.as_dtype(field.dtype)) for name, field in RECORD.items()}
    records = tf.data.TFRecordDataset(job.paths, num_parallel_reads=CORES).shuffle(job.buffer).batch(job.batch_size)
    batches = records.map(lambda batch: tf.io.parse_example(batch, features), tf.data.AUTOTUNE).prefetch(2)
    return lambda: (batch["id"].numpy() for batch in batches)


def with_webdataset(job: Job, decoder: str) -> Epoch:
    import cv2
    import torch
    import webdataset

    def by_opencv(data: bytes) -> np.ndarray:
        return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)

    samples = webdataset.WebDataset(job.paths, shardshuffle=len(job.paths)).shuffle(job.buffer)
    samples = samples.decode("rgb8" if decoder == "its own" else webdataset.handle_extension("jpg", by_opencv))
    batches = samples.to_tuple("jpg", "cls").map_tuple(lambda image: cv2.resize(image, SIZE)).batched(job.batch_size)
    workers = min(CORES, len(job.paths))
    loader = torch.utils.data.DataLoader(batches, None, num_workers=workers, persistent_workers=True)
    return lambda: (labels for _, labels in loader)


def loaders_for(job: Job) -> dict[str, Callable[[Job], Epoch]]:
    ours = {OURS: with_genloader, STREAMED: functools.partial(with_genloader, stream=True)}
    if job.suffix == "tfrecord":
        return {**ours, "tf.data": with_tf_data}
    if job.suffix == "tar":
        package = "webdataset"
        peers = {
            "webdataset": functools.partial(with_webdataset, decoder="its own"),
            "webdataset with OpenCV": functools.partial(with_webdataset, decoder="OpenCV"),
        }
    else:
        package = "datasets"
        peers = {
            "datasets": functools.partial(with_datasets, workers=0),
            "datasets in workers": functools.partial(with_datasets, workers=CORES),
        }
    if not find_spec(package):
        print(f'{package} is left out. Install it with: pip install ".[bench]"', file=sys.stderr)
    return {**ours, **(peers if find_spec(package) else {})}


@functools.cache
def _epoch(name: str, job: Job) -> Epoch:
    multiprocessing.set_start_method(None, force=True)  # peers get the platform's own, not the inherited "spawn"
    return loaders_for(job)[name](job)


def _turn(name: str, job: Job) -> float:
    def checked_seconds() -> float:
        start = time.perf_counter()
        numbers = [np.array(part.tolist()) for part in epoch()]
        seconds = time.perf_counter() - start
        if not np.array_equal(np.sort(np.concatenate(numbers)), np.arange(job.count)):
            raise RuntimeError(f"{name} lost or repeated records")
        return seconds

    is_first, epoch = not _epoch.cache_info().currsize, _epoch(name, job)
    if name in (OURS, STREAMED):  # the only ones that read ahead into the next epoch
        mean_seconds(checked_seconds, at_least_s=0.3)
    elif is_first:
        next(iter(epoch()))  # starts its workers
    seconds = mean_seconds(checked_seconds, at_least_s=1)
    time.sleep(0.5)  # for any reading ahead, which would take the cores from the next loader
    return job.count / seconds


@contextlib.contextmanager
def own_process() -> Iterator[tuple[ProcessPoolExecutor, psutil.Process]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process = psutil.Process(pool.submit(os.getpid).result())
        try:
            yield pool, process
        finally:  # Not every peer has a way to stop its workers.
            for one in [*process.children(recursive=True), process][::-1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    one.kill()


def compare(job: Job, rounds: int) -> None:
    from format_files import write_parts

    write_parts(job.folder, job.suffix, job.count)
    with contextlib.ExitStack() as stack:
        pools = {name: stack.enter_context(own_process())[0] for name in loaders_for(job)}
        turns = {name: lambda name=name: pools[name].submit(_turn, name, job).result(300) for name in pools}
        rates = in_turns(turns, rounds)  # type: ignore[arg-type]
    for name, rate in rates.items():
        target = job.target if name != STREAMED else 1 if job.suffix == "tar" else None
        ratio = "" if name == OURS else f"{rates[OURS] / rate:.2f}" + (f" (target {target:g})" if target else "")
        print(f"| {job.suffix:<8} | {name:<22} | {rate:>9,.0f} | {ratio:<20} |", flush=True)


def _read_through(path: Path, epochs: int) -> None:
    job = JOBS.get(path.suffix[1:], JOBS["jsonl"])
    source = SOURCES[path.suffix[1:]](path, stream=True)
    with gl.Batches(source, job.batch_size, shuffle=True, shuffle_buffer=job.buffer) as batches:
        for _ in itertools.chain.from_iterable([batches] * epochs):
            pass


def with_peak_bytes(function: Callable, *arguments: Any) -> tuple[Any, int]:
    """The function's result in a new process, and the peak memory of that process and its workers together."""
    with own_process() as (pool, process):
        running, peak = pool.submit(function, *arguments), 0
        while not running.done():
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
            time.sleep(0.02)
        return running.result(), peak


def _seconds_to_begin(path: Path, way: str) -> float:
    """From making the source to its first shuffled batch."""
    start = time.perf_counter()
    source = Parquet(path) if path.suffix == ".parquet" else JsonLines(path, {"id": INT, "label": INT})
    if "split" in way:
        source = gl.split(source, {"a": 0.8, "b": 0.2}, stratify="label" if "stratified" in way else None)["a"]
    with gl.Batches(source, 256, shuffle=True) as batches:
        if way == "resumed":
            state, batch = batches.state_dict(), len(batches) * 9 // 10
            state["epoch"], state["batch"] = 3, batch
            state["cursor"] |= {"cycle": 3, "position": 256 * batch}
            batches.load_state_dict(state)
        next(iter(batches))
        return time.perf_counter() - start


def measure_beginning(folder: Path, scale: float) -> None:
    from format_files import write_many

    count = round(MANY * scale)
    print(f"\nThe first batch of {count:,} records (targets for later runs: {MOST_SECONDS} s and {MOST_MB} MB)\n")
    print(f"| Format   | {'Run':<28} | Seconds | Peak MB |\n|----------|{'-' * 30}|--------:|--------:|")
    for suffix in "jsonl", "parquet":
        write_many(path := folder / f"many.{suffix}", count)
        for way in "first", "later", "resumed", "split", "stratified split, first", "stratified split, later":
            seconds, peak = with_peak_bytes(_seconds_to_begin, path, way)
            print(f"| {suffix:<8} | {way:<28} | {seconds:>7.1f} | {peak / 1e6:>7,.0f} |", flush=True)
        path.unlink()


def measure_memory(folder: Path, scale: float) -> None:
    from format_files import write_large

    sizes = [round(size * scale) for size in (10**8, 10**9)]
    print("| Peak MB |", *(f"{size / 1e6:>5,.0f} MB |" for size in sizes))
    print("|---------|---------:|---------:|")
    for suffix in SOURCES:
        peaks = []
        for size in sizes:
            write_large(path := folder / f"large.{suffix}", size)
            epochs = round(sizes[-1] / size)  # as many bytes, for allocators take long to settle
            peaks.append(with_peak_bytes(_read_through, path, epochs)[1])
            path.unlink()
        print(f"| {suffix:<7} |", *(f"{peak / 1e6:>8,.0f} |" for peak in peaks), flush=True)


def main() -> None:
    parser = command_line(__doc__, rounds=3)
    add_selection(parser, "--jobs", [*JOBS, "beginning"])
    parser.add_argument(
        "--memory", action="store_true", help="measure that instead, for streamed files of 100 MB and 1 GB"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GENLOADER_HOME"] = folder
        if options.memory:
            return measure_memory(Path(folder), options.scale)
        os.environ.update(HF_HOME=folder, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
        os.environ.update(OMP_NUM_THREADS="1", OPENCV_FOR_THREADS_NUM="1")  # or peers oversubscribe
        os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"  # it tidies up after stopped peers, and would say so
        print(f"{method(options.rounds)}\n\n| Format   | {'Loader':<22} | Samples/s | {OURS + ' / this':<20} |")
        print(f"|----------|{'-' * 24}|----------:|{'-' * 22}|")
        for job in (JOBS[name] for name in options.jobs if name in JOBS):
            compare(job._replace(count=max(64, round(job.count * options.scale)), folder=Path(folder)), options.rounds)
        if "beginning" in options.jobs:
            measure_beginning(Path(folder), options.scale)


if __name__ == "__main__":
    main()
