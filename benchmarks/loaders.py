"""Each way to get a job's batches into TensorFlow, set up as its documentation advises, with a worker to a core."""

import importlib.util
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import joblib
import numpy as np
from jobs import Job
from timing import CORES

import genloader as gl

# TensorFlow and the peers are imported where they are used, as workers import this module.

RNG = np.random.default_rng(0)  # one for all of a peer's samples: not reproducible, but the cheapest way


class JobSource(gl.Source):
    def __init__(self, job: Job) -> None:
        self.job = job
        self.signature = gl.Field(job.shape, job.dtype), gl.Field((), "int64")

    def items(self) -> range:
        return range(self.job.size)

    def sample(self, item: int, rng: np.random.Generator) -> tuple:
        return self.job(item, rng)


class Indexed:
    def __init__(self, job: Job) -> None:
        self.job = job

    def __len__(self) -> int:
        return self.job.size

    def __getitem__(self, index: int) -> tuple:
        return self.job(int(index), RNG)


class Epochs:
    """Calls a function for each pass."""

    def __init__(self, epoch: Callable[[], Iterator]) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator:
        return self.epoch()


def stacked(job: Job, number: int) -> tuple:
    samples = [job(index, RNG) for index in range(number * job.batch_size, (number + 1) * job.batch_size)]
    return tuple(map(np.stack, zip(*samples)))


def as_dataset(job: Job, generator: Callable[[], Iterable], batch_axis: tuple = (None,)) -> Any:
    import tensorflow as tf

    signature = tf.TensorSpec(batch_axis + job.shape, job.dtype), tf.TensorSpec(batch_axis, "int64")
    dataset = tf.data.Dataset.from_generator(generator, output_signature=signature)
    return (dataset if batch_axis else dataset.batch(job.batch_size)).prefetch(2)


def with_genloader(job: Job) -> Iterable:
    return gl.Loader(JobSource(job), batch_size=job.batch_size)


def with_from_generator(job: Job) -> Iterable:
    return as_dataset(job, lambda: (job(index, RNG) for index in range(job.size)), batch_axis=())


def with_numpy_function(job: Job) -> Iterable:
    import tensorflow as tf

    sample = tf.numpy_function(Tout=[job.dtype, "int64"])(lambda index: job(int(index), RNG))
    samples = tf.data.Dataset.range(job.size).map(lambda index: tuple(sample(index)), tf.data.AUTOTUNE)
    return samples.batch(job.batch_size).prefetch(2)


def with_pydataset(job: Job, use_multiprocessing: bool) -> Iterable:
    import keras
    from keras.src.trainers.data_adapters import get_data_adapter  # only `fit` has a public way to start the workers

    class Dataset(keras.utils.PyDataset):
        def __len__(self) -> int:
            return job.batches

        def __getitem__(self, number: int) -> tuple:
            return stacked(job, number)

    adapter = get_data_adapter(Dataset(workers=CORES, use_multiprocessing=use_multiprocessing))
    dataset = adapter.get_tf_dataset()

    def epoch() -> Iterator:
        adapter.on_epoch_begin()
        yield from dataset
        adapter.on_epoch_end()

    return Epochs(epoch)


def with_joblib(job: Job) -> Iterable:
    parallel = joblib.Parallel(CORES, return_as="generator")
    return as_dataset(job, lambda: parallel(joblib.delayed(stacked)(job, number) for number in range(job.batches)))


def with_torch(job: Job) -> Iterable:
    from torch.utils.data import DataLoader

    loader: Any = DataLoader(Indexed(job), job.batch_size, num_workers=CORES, persistent_workers=True)  # type: ignore[arg-type]
    return as_dataset(job, lambda: (tuple(tensor.numpy() for tensor in batch) for batch in loader))


def with_grain(job: Job) -> Iterable:
    import absl.flags
    import grain

    absl.flags.FLAGS.mark_as_parsed()
    # One endless pass, so that its workers do not start again for each epoch.
    endless = grain.MapDataset.source(Indexed(job)).batch(job.batch_size).repeat()
    serial = endless.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    batches = iter(serial.mp_prefetch(grain.MultiprocessingOptions(CORES, per_worker_buffer_size=2)))
    return as_dataset(job, lambda: (next(batches) for _ in range(job.batches)))


def function_alone(job: Job) -> Iterable:
    """The most that a loader could reach: the samples are made on every core, and thrown away there."""
    pool = ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn"))
    return Epochs(lambda: pool.map(_discard, [job] * CORES, range(CORES)))


def _discard(job: Job, core: int) -> tuple:
    for index in range(core, job.size, CORES):
        job(index, RNG)
    return None, np.arange(core, job.size, CORES)


LIMIT, OURS = "function_alone", "genloader"
LOADERS: dict[str, Callable[[Job], Iterable]] = {
    LIMIT: function_alone,
    OURS: with_genloader,
    "from_generator": with_from_generator,
    "numpy_function": with_numpy_function,
    "keras_threads": lambda job: with_pydataset(job, use_multiprocessing=False),
    "keras_processes": lambda job: with_pydataset(job, use_multiprocessing=True),
    "joblib": with_joblib,
    **{name: make for name, make in [("torch", with_torch), ("grain", with_grain)] if importlib.util.find_spec(name)},
}
