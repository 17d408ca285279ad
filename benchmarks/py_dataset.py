"""One PyDataset that shuffles itself, into shuffled batches of tensors: through FromPyDataset, and in Keras' modes.

Each side has a process of its own, and every epoch is checked for lost and repeated samples. It fails unless
genloader is 1.25 times as fast as the best mode for each job, in the geometric mean over the jobs.
"""

import functools
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
from jobs import JOBS, Job, write_data
from loaders import OURS, RNG, Epochs
from timing import CORES, add_selection, checked_seconds, command_line, drain, mean_seconds, method

import genloader as gl

TARGET = 1.25
CLOSE = 0.75  # A mode that is below this share of the best one is not timed again.


def dataset_of(job: Job, **mode: Any) -> Any:
    import keras

    class Shuffling(keras.utils.PyDataset):
        def __init__(self) -> None:
            super().__init__(**mode)
            self.order = np.arange(job.size)

        def __len__(self) -> int:
            return job.batches

        def __getitem__(self, number: int) -> tuple:
            indexes = self.order[number * job.batch_size : (number + 1) * job.batch_size]
            return tuple(map(np.stack, zip(*(job(index, RNG) for index in indexes.tolist()))))

        def on_epoch_end(self) -> None:
            np.random.shuffle(self.order)

    return Shuffling()


def with_genloader(job: Job) -> gl.Loader:
    source = gl.sources.FromPyDataset(dataset_of(job), (gl.Field(job.shape, job.dtype), gl.Field((), "int64")))
    return gl.Loader(source, job.batch_size, shuffle=True)


def with_keras(job: Job, **mode: Any) -> Iterable:
    from keras.src.trainers.data_adapters import get_data_adapter  # only `fit` has a public way to start the workers

    adapter = get_data_adapter(dataset_of(job, **mode), shuffle=True)
    tensors = adapter.get_tf_dataset()

    def epoch() -> Iterator:
        adapter.on_epoch_begin()
        yield from tensors
        adapter.on_epoch_end()

    return Epochs(epoch)


MODES = {
    "keras_alone": with_keras,
    "keras_threads": functools.partial(with_keras, workers=CORES),
    "keras_processes": functools.partial(with_keras, workers=CORES, use_multiprocessing=True),
}


def prepare() -> None:
    multiprocessing.set_start_method(None, force=True)  # Keras gets the platform's own, not the inherited "spawn"
    import keras  # noqa: F401


@functools.lru_cache(len(MODES))
def keras_loader(mode: str, job: Job) -> Iterable:
    job(0, RNG)  # loads the data, for the mode that forks anew each epoch
    return MODES[mode](job)


def keras_rate(mode: str, job: Job) -> float:
    return rate(keras_loader(mode, job), job)


def our_rate(job: Job, rounds: int) -> float:
    """All rounds in a row, as an idle loader's workers would read ahead in Keras' turn."""
    with with_genloader(job) as loader:
        drain(loader)
        return statistics.median(rate(loader, job) for _ in range(rounds))


def rate(loader: Iterable, job: Job) -> float:
    return job.size / mean_seconds(lambda: checked_seconds(loader, job.size))


def rates_of(job: Job, rounds: int, ours: Executor, theirs: Executor) -> dict[str, float]:
    """A first turn warms each mode up. Those that come close are timed again, before and after genloader."""
    rates = {mode: theirs.submit(keras_rate, mode, job).result() for mode in MODES}
    close: dict[str, list[float]] = {mode: [] for mode in MODES if rates[mode] >= CLOSE * max(rates.values())}
    for number in range(rounds):
        if number == rounds // 2:
            rates[OURS] = ours.submit(our_rate, job, rounds).result()
        for mode, found in close.items():
            found.append(theirs.submit(keras_rate, mode, job).result())
    return rates | {mode: statistics.median(found) for mode, found in close.items()}


def main() -> None:
    parser = command_line(__doc__, rounds=2)
    add_selection(parser, "--jobs", JOBS)
    options, ratios = parser.parse_args(), []
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")  # or Keras oversubscribes
    process = functools.partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as folder, process() as ours, process() as theirs:
        started = [pool.submit(prepare) for pool in (ours, theirs)]
        write_data(Path(folder))
        wait(started)
        print(f"Samples a second; {method(options.rounds)}\n")
        print(f"| Job | {' | '.join([*MODES, OURS])} | Ratio |\n|---|{'--:|' * (len(MODES) + 2)}")
        for name in options.jobs:
            rates = rates_of(JOBS[name].at(Path(folder), options.scale), options.rounds, ours, theirs)
            ratios.append(rates[OURS] / max(rates[mode] for mode in MODES))
            print(f"| {name} |", *(f"{found:,.0f} |" for found in rates.values()), f"{ratios[-1]:.2f} |", flush=True)
    print(f"| Geometric mean |{' |' * (len(MODES) + 1)} {statistics.geometric_mean(ratios):.2f} |")
    if statistics.geometric_mean(ratios) < TARGET:
        raise SystemExit(f"Short of the target of {TARGET}.")


if __name__ == "__main__":
    main()
