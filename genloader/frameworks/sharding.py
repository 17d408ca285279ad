"""Keeps Keras and TensorFlow from dividing a loader among processes, which `shard=` has done already.

Neither lets a dataset opt out, so the calls that divide one are wrapped. Other datasets go through them unchanged.

- Keras' private `TFDatasetAdapter` would keep one part of each batch, and drop the rest.
- `MultiWorkerMirroredStrategy.experimental_distribute_dataset` would spread each batch over several steps.
- Its `reduce` is called by Keras 3 in two ways that fail with any dataset: by `_maybe_symbolic_build` with a whole
  batch, and by `_reduce` along an axis that a scalar metric lacks. That is mended on a strategy that gets a loader.
"""

import functools
import sys
import warnings
from typing import Any

import tensorflow as tf
from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter

from genloader.errors import GenloaderWarning
from genloader.frameworks import processes
from genloader.frameworks.dataset import loaders_in


@functools.cache
def leave_loaders_whole() -> None:
    kind = tf.distribute.MultiWorkerMirroredStrategy
    adapt, distribute = TFDatasetAdapter.__init__, kind.experimental_distribute_dataset

    @functools.wraps(adapt)
    def adapted(self: Any, dataset: Any, class_weight: Any = None, distribution: Any = None, **more: Any) -> None:
        if distribution is not None and loaders_in(dataset) and processes.of_back_end()[1] > 1:
            _check_shards(dataset, _share_in(distribution), getattr(distribution, "auto_shard_dataset", True))
            distribution = None
        adapt(self, dataset, class_weight=class_weight, distribution=distribution, **more)

    @functools.wraps(distribute)
    def distributed(self: Any, dataset: Any, options: Any = None) -> Any:
        if not loaders_in(dataset) or processes.count_in(self) == 1:
            return distribute(self, dataset, options)

        def of_this_process(context: tf.distribute.InputContext) -> tf.data.Dataset:
            _check_shards(dataset, (context.input_pipeline_id, context.num_input_pipelines))
            return _in_pieces(dataset, len(self.extended.worker_devices))

        self.reduce = functools.partial(_reduce_for_keras, self)
        return self.distribute_datasets_from_function(of_this_process, options)

    TFDatasetAdapter.__init__, kind.experimental_distribute_dataset = adapted, distributed


def _share_in(distribution: Any) -> tuple[int, int]:
    """Processes that hold parts of one replica of the model need the same batches."""
    (index, count), mesh = processes.of_back_end(), distribution.device_mesh
    shards = min(count, mesh.shape[list(mesh.axis_names).index(distribution.batch_dim_name)])
    return index // (count // shards), shards


def _check_shards(dataset: Any, share: tuple[int, int], must_have_one: bool = True) -> None:
    for shard in (loader._bridge.shard for loader in loaders_in(dataset)):
        if shard not in (share, (0, 1)) and (shard or share[1] > 1):
            text = (
                f"Several processes train this model, but the loader has shard={shard}. Pass shard={share} in this "
                "process, with batch_size for this process alone, or shard=(0, 1) if its source is a share already."
            )
            if shard or must_have_one:
                raise ValueError(text)
            warnings.warn(text, GenloaderWarning, stacklevel=2)


def _in_pieces(dataset: tf.data.Dataset, devices: int) -> tf.data.Dataset:
    """A piece of each batch for each of this process's devices."""

    def pieces(*arguments: Any) -> tf.data.Dataset:
        batch = arguments if type(dataset.element_spec) is tuple else arguments[0]
        rows = tf.shape(tf.nest.flatten(batch)[0], tf.int64)[0]
        return tf.data.Dataset.range(devices).map(
            plain(lambda n: tf.nest.map_structure(lambda x: x[rows * n // devices : rows * (n + 1) // devices], batch))
        )

    plain = tf.autograph.experimental.do_not_convert
    return dataset if devices == 1 else dataset.flat_map(plain(pieces))


def _reduce_for_keras(strategy: Any, reduce_op: Any, value: Any, axis: Any) -> Any:
    caller = sys._getframe(1)
    if caller.f_globals.get("__name__", "").startswith("keras."):
        first = strategy.experimental_local_results(value)[0]
        if caller.f_code.co_name == "_maybe_symbolic_build":  # which wants only the shapes
            return first
        if caller.f_code.co_name == "_reduce" and first.shape.rank == 0:
            axis = None
    return type(strategy).reduce(strategy, reduce_op, value, axis)
