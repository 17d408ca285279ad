"""Stored records into shuffled batches, beside `datasets`' streaming and `webdataset`; and the memory that it takes.

Each loader has a process of its own, and they take turns. A turn uses up what was read ahead, then times whole epochs,
and checks that each held every record once. All shuffle in buffers of the same size.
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
from genloader.sources import JsonLines, Parquet, TarShards, TextLines
from genloader.transforms import DecodeImage, Resize

# The peers are imported where they are used, as workers import this module.

OURS, SIZE = "genloader", (224, 224)
INT = gl.Field((), "int64")
RECORD = {"id": INT, "text": gl.Field((), "string"), "features": gl.Field((16,), "float32"), "label": INT}
SOURCES: dict[str, Callable[[Any], gl.Source]] = {
    "txt": TextLines,
    "jsonl": lambda paths: JsonLines(paths, RECORD),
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
    "jsonl": Job("jsonl", 32_000, 256, 2048, target=1),
    "parquet": Job("parquet", 32_000, 256, 2048, target=1),
    "tar": Job("tar", 768, 32, 256, target=1.25),
}


def with_genloader(job: Job) -> Epoch:
    source = SOURCES[job.suffix](job.paths)
    if job.suffix == "tar":
        source = source.pipe(DecodeImage(field="jpg"), Resize(SIZE, field="jpg"))
    loader = gl.Batches(source, job.batch_size, shuffle=True, shuffle_buffer=job.buffer)
    return lambda: (batch["cls" if job.suffix == "tar" else "id"] for batch in loader)


def with_datasets(job: Job, workers: int) -> Epoch:
    import datasets

    kind = "json" if job.suffix == "jsonl" else "parquet"
    rows = datasets.load_dataset(kind, data_files=job.paths, split="train", streaming=True)
    # By default it would mix all the files into one shard, which only one worker can read.
    rows = rows.shuffle(0, buffer_size=job.buffer, max_buffer_input_shards=max(1, len(job.paths) // max(1, workers)))
    if not workers:
        return lambda: (batch["id"] for batch in rows.with_format("numpy").iter(job.batch_size))
    import torch

    batches = rows.with_format("numpy").batch(job.batch_size)  # quicker than letting the loader collate rows
    loader = torch.utils.data.DataLoader(batches, None, num_workers=workers, persistent_workers=True, collate_fn=dict)
    return lambda: (batch["id"] for batch in loader)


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
    return {OURS: with_genloader, **(peers if find_spec(package) else {})}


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
    if name == OURS:  # the only one that reads ahead into the next epoch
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
        ratio = "" if name == OURS else f"{rates[OURS] / rate:.2f} (target {job.target:g})"
        print(f"| {job.suffix:<7} | {name:<22} | {rate:>9,.0f} | {ratio:<20} |", flush=True)


def _read_through(path: Path, epochs: int) -> None:
    job = JOBS.get(path.suffix[1:], JOBS["jsonl"])
    with gl.Batches(SOURCES[path.suffix[1:]](path), job.batch_size, shuffle=True, shuffle_buffer=job.buffer) as batches:
        for _ in itertools.chain.from_iterable([batches] * epochs):
            pass


def peak_bytes(path: Path, epochs: int) -> int:
    """Of a new process and its workers together."""
    with own_process() as (pool, process):
        reading, peak = pool.submit(_read_through, path, epochs), 0
        while not reading.done():
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
            time.sleep(0.2)
        reading.result()
    return peak


def measure_memory(folder: Path, scale: float) -> None:
    from format_files import write_large

    sizes = [round(size * scale) for size in (10**8, 10**9)]
    print("| Peak MB |", *(f"{size / 1e6:>5,.0f} MB |" for size in sizes))
    print("|---------|---------:|---------:|")
    for suffix in SOURCES:
        peaks = []
        for size in sizes:
            write_large(path := folder / f"large.{suffix}", size)
            peaks.append(peak_bytes(path, round(sizes[-1] / size)))  # as many bytes, for allocators take long to settle
            path.unlink()
        print(f"| {suffix:<7} |", *(f"{peak / 1e6:>8,.0f} |" for peak in peaks), flush=True)


def main() -> None:
    parser = command_line(__doc__, rounds=3)
    add_selection(parser, "--jobs", JOBS)
    parser.add_argument("--memory", action="store_true", help="measure that instead, on files of 100 MB and 1 GB")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.memory:
            return measure_memory(Path(folder), options.scale)
        os.environ.update(HF_HOME=folder, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
        os.environ.update(OMP_NUM_THREADS="1", OPENCV_FOR_THREADS_NUM="1")  # or peers oversubscribe
        os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"  # it tidies up after stopped peers, and would say so
        print(f"{method(options.rounds)}\n\n| Format  | {'Loader':<22} | Samples/s | {OURS + ' / this':<20} |")
        print(f"|---------|{'-' * 24}|----------:|{'-' * 22}|")
        for job in (JOBS[name] for name in options.jobs):
            compare(job._replace(count=max(64, round(job.count * options.scale)), folder=Path(folder)), options.rounds)


if __name__ == "__main__":
    main()
