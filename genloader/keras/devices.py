"""GPUs, and the several processes that may train one model together.

`shard=` has already divided the data among those processes. Keras would divide each batch again and drop the rest, and
`MultiWorkerMirroredStrategy` would spread each batch over several steps. Neither lets a dataset opt out, so the two
calls are wrapped when several processes train. Other datasets go through the wrappers unchanged.
"""

import contextlib
import functools
import importlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from genloader.keras import internals
from genloader.keras.dataset import loaders_in, notice_reader_of, without_autograph


def hide_gpus_from_tensorflow_unless_it_trains() -> None:
    """TensorFlow's first op, as in making a dataset, would take memory on each GPU that TensorFlow can see."""
    gpus = tf.config.list_physical_devices("GPU")
    if keras.backend.backend() != "tensorflow" and gpus and tf.config.get_visible_devices("GPU") == gpus:
        with contextlib.suppress(RuntimeError):  # TensorFlow has already run an op.
            tf.config.set_visible_devices([], "GPU")


class Peers:
    """The processes that train one model together, this one among them."""

    def __init__(self, model: keras.Model) -> None:
        self._strategy: Any = getattr(model, "distribute_strategy", None)
        # JAX's processes train together only under a distribution, while torch's have other ways too.
        is_on_jax_alone = keras.backend.backend() == "jax" and keras.distribution.distribution() is None
        self.are_several = _processes_of(self._strategy) > 1 or (not is_on_jax_alone and _index_and_count()[1] > 1)

    def gather(self, number: int) -> list[int]:
        """Waits for all the processes to call it, and returns the number that each one gave."""
        if not self.are_several:
            return [number]
        if keras.backend.backend() == "jax":
            gather = importlib.import_module("jax.experimental.multihost_utils").process_allgather
            return gather(np.int32(number)).tolist()
        if keras.backend.backend() == "torch":
            numbers = [0] * _index_and_count()[1]
            importlib.import_module("torch.distributed").all_gather_object(numbers, number)
            return numbers
        each = self._strategy.experimental_distribute_values_from_function(lambda _: tf.constant([number], tf.int64))
        of_each_device = self._strategy.gather(each, axis=0).numpy().tolist()
        return of_each_device[:: len(self._strategy.extended.worker_devices)]


def prepare_for_several_processes(shard: tuple[int, int] | None) -> None:
    """Keeps loaders from being divided again. A `shard` shows that there are other processes even before they meet."""
    if keras.backend.backend() != "tensorflow":
        # Asking JAX about its processes starts it, and it could not be joined to the others afterwards.
        is_distributed = keras.distribution.distribution() is not None and _index_and_count()[1] > 1
        if shard or is_distributed:
            _wrap_keras()
    if internals.has_tensorflow_cluster():
        _wrap_strategy()


@functools.cache
def _wrap_keras() -> None:
    def is_divided_already(dataset: Any, distribution: Any) -> bool:
        if not loaders_in(dataset) or _index_and_count()[1] == 1:
            return False
        notice_reader_of(dataset)  # A fit that shuffles the shards makes them equally long.
        _check_shards(dataset, _shard_under(distribution))
        return True

    internals.exempt_from_distribution(is_divided_already)


@functools.cache
def _wrap_strategy() -> None:
    original = tf.distribute.MultiWorkerMirroredStrategy.experimental_distribute_dataset

    @functools.wraps(original)
    def distribute(strategy: Any, dataset: Any, options: Any = None) -> Any:
        if not loaders_in(dataset) or _processes_of(strategy) == 1:
            return original(strategy, dataset, options)

        def of_this_process(context: tf.distribute.InputContext) -> tf.data.Dataset:
            _check_shards(dataset, (context.input_pipeline_id, context.num_input_pipelines))
            return _in_pieces(dataset, len(strategy.extended.worker_devices))

        strategy.reduce = functools.partial(internals.reduce_for_keras, strategy)
        return strategy.distribute_datasets_from_function(of_this_process, options)

    tf.distribute.MultiWorkerMirroredStrategy.experimental_distribute_dataset = distribute


def _index_and_count() -> tuple[int, int]:
    """This process's index and the number of processes, on JAX and torch."""
    if keras.backend.backend() == "jax":
        jax = importlib.import_module("jax")
        return jax.process_index(), jax.process_count()
    if keras.backend.backend() == "torch":
        group = importlib.import_module("torch.distributed")
        if group.is_available() and group.is_initialized():
            return group.get_rank(), group.get_world_size()
    return 0, 1


def _processes_of(strategy: Any) -> int:
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return 1
    return strategy.num_replicas_in_sync // len(strategy.extended.worker_devices)


def _shard_under(distribution: Any) -> tuple[int, int]:
    """The shard that this process needs. Processes that hold parts of one replica of the model share a shard."""
    (index, count), mesh = _index_and_count(), distribution.device_mesh
    replicas = mesh.shape[list(mesh.axis_names).index(distribution.batch_dim_name)]
    shards = min(count, replicas)
    return index // (count // shards), shards


def _check_shards(dataset: Any, needed: tuple[int, int]) -> None:
    for loader in loaders_in(dataset):
        shard = loader._bridge.shard
        if shard == needed and (reason := loader._bridge.passes.plan().why_shards_are_unequal()):
            raise ValueError(
                f"Several processes run this model, and must take equally many steps. {reason} Or pass steps=."
            )
        if shard == needed and loader._bridge.passes.plan().shards_may_differ:
            raise ValueError(
                "Several processes run this model, and must take equally many steps. Shards that are not shuffled "
                "keep every item, and these cannot be cut into equally many batches. Pass steps=, or "
                "drop_remainder=True, or a larger batch_size."
            )
        if shard in (needed, (0, 1)) or (shard is None and needed[1] == 1):
            continue
        raise ValueError(
            f"Several processes train this model, but the loader has shard={shard}. Pass shard={needed} in this "
            "process, with batch_size for this process alone, or shard=(0, 1) if its source is a share already."
        )


def _in_pieces(dataset: tf.data.Dataset, devices: int) -> tf.data.Dataset:
    """Cuts each batch into a piece for each of this process's devices."""

    def pieces(*arguments: Any) -> tf.data.Dataset:
        batch = arguments if type(dataset.element_spec) is tuple else arguments[0]
        rows = tf.shape(tf.nest.flatten(batch)[0], tf.int64)[0]

        def piece(n: tf.Tensor) -> Any:
            return tf.nest.map_structure(lambda x: x[rows * n // devices : rows * (n + 1) // devices], batch)

        return tf.data.Dataset.range(devices).map(without_autograph(piece))

    return dataset if devices == 1 else dataset.flat_map(without_autograph(pieces))
