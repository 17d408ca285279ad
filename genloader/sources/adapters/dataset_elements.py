"""Reads a `tf.data.Dataset` into Python, many elements to a call."""

import functools
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from genloader.errors import SignatureError, brief
from genloader.spec.field import Field
from genloader.spec.signature import Slot

_IGNORE_STATE = tf.data.experimental.ExternalStatePolicy.IGNORE.value
_OPAQUE_DTYPES = tf.variant.as_datatype_enum, tf.resource.as_datatype_enum


def elements_of(dataset: Any) -> tuple["Elements", Any]:
    """The dataset's elements, and their signature."""
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"FromDataset takes a tf.data.Dataset; got {brief(dataset)}.")
    for spec in tf.nest.flatten(dataset.element_spec):
        if not isinstance(spec, tf.TensorSpec) or spec.shape.rank is None:
            raise SignatureError(
                f"FromDataset needs dense tensors of known rank, but the dataset has {spec}. "
                "Add a .map() with tf.ensure_shape, or one that makes it dense."
            )
    slots = Slot.all(dataset.element_spec)
    signature = Slot.fill(dataset.element_spec, [slot.field for slot in slots])
    is_sized = int(dataset.cardinality()) >= 0
    return (_SizedElements if is_sized else Elements)(dataset, signature), signature


class Elements:
    """The elements of a dataset as NumPy values. Each loop over it reads the dataset afresh."""

    def __init__(self, dataset: tf.data.Dataset, signature: Any) -> None:
        self._dataset, self._signature = dataset, signature

    def __deepcopy__(self, memo: dict) -> "Elements":
        return self  # A dataset never changes, so it needs no copy.

    @functools.cached_property
    def unrepeatable(self) -> str:
        """Why the elements come in another order in each run, or an empty string."""
        for nodes in self._nodes():
            if any(_orders_at_random(node, nodes) for node in nodes):
                return "its dataset shuffles itself, with shuffle(), list_files() or sample_from_datasets()"
        return ""

    def arrays(self) -> list[np.ndarray]:
        """Its length, and the arrays that it holds, such as those of `from_tensor_slices`, for a state's checksum.

        Single numbers are left out, as some are seeds or handles that differ from run to run.
        """
        constants = [node.attr["value"].tensor for nodes in self._nodes() for node in nodes if node.op == "Const"]
        held = [one for one in constants if one.tensor_shape.dim and one.dtype not in _OPAQUE_DTYPES]
        arrays = [tf.io.parse_tensor(one.SerializeToString(), one.dtype).numpy() for one in held]
        if self.unrepeatable:  # Keras' image_dataset_from_directory also shuffles its lists of paths and labels.
            arrays = [np.sort(array) if array.ndim == 1 else array for array in arrays]
        return [self._dataset.cardinality().numpy()[None], *arrays]

    def _nodes(self) -> list:
        """The operations of the dataset's graph, and those of each function that it calls. Some have no graph."""
        try:
            graph = tf.compat.v1.GraphDef.FromString(self._graph(external_state_policy=_IGNORE_STATE))
        except tf.errors.OpError:
            return []
        return [graph.node, *(function.node_def for function in graph.library.function)]

    def _graph(self, **options: int) -> bytes:
        variant = tf.data.experimental.to_variant(self._dataset)
        return tf.raw_ops.DatasetToGraphV2(input_dataset=variant, **options).numpy()

    def __reduce__(self) -> tuple:
        """A dataset is pickled as its graph, which is the only stored form that TensorFlow has for it."""
        try:
            graph = self._graph()
        except tf.errors.OpError as error:
            raise TypeError(f"FromDataset cannot be pickled, as its dataset cannot be saved: {error.message}") from None
        if b"PyFunc" in graph:
            raise TypeError("FromDataset cannot be pickled, as its dataset calls Python functions.")
        return _from_graph, (graph, self._dataset.element_spec)

    def __iter__(self) -> Iterator[Any]:
        slots, pack = Slot.all(self._signature), functools.partial(Slot.fill, self._signature)
        # Each call into TensorFlow costs a quarter of a millisecond, so elements come in batches. A tensor that has a
        # free axis is flattened and padded for that, and its shape comes with it.
        free = [None in slot.field.shape for slot in slots]
        size = max(1, min(64 if any(free) else 1024, (4 << 20) // (sum(_bytes(slot.field) for slot in slots) or 1)))

        def flat(*arguments: Any) -> tuple:
            parts = [slot.get(arguments if type(self._signature) is tuple else arguments[0]) for slot in slots]
            return tuple((tf.reshape(p, [-1]), tf.shape(p)) if is_free else p for p, is_free in zip(parts, free))

        dataset = self._dataset.map(tf.autograph.experimental.do_not_convert(flat))
        options = tf.data.Options()
        # Loaders that wait for these elements may be holding all of TensorFlow's shared threads.
        options.threading.private_threadpool_size = os.cpu_count() or 1
        batches = dataset.padded_batch(size) if any(free) else dataset.batch(size)
        given = 0
        try:
            for batch in batches.with_options(options):
                columns = [_unpadded(*part) if is_free else part.numpy() for part, is_free in zip(batch, free)]
                yield from map(pack, zip(*columns))
                given += len(columns[0])
        except tf.errors.OpError:  # The good elements of the batch that has failed still come before the error.
            yield from self._dataset.skip(given).take(size).with_options(options).as_numpy_iterator()
            raise


class _SizedElements(Elements):
    def __len__(self) -> int:
        return int(self._dataset.cardinality())


def _orders_at_random(node: Any, nodes: Any) -> bool:
    """An operation that has a seed, and does not draw afresh for each pass, gives the same order every time."""
    if node.op.startswith(("ShuffleDataset", "ShuffleAndRepeatDataset", "GlobalShuffleDataset")):
        seeds, afresh = node.input[2:4], "reshuffle_each_iteration"
    elif node.op.startswith("RandomDataset"):
        seeds, afresh = node.input[:2], "rerandomize_each_iteration"
    else:
        return False
    names = {seed.partition(":")[0] for seed in seeds}
    values = [tf.make_ndarray(one.attr["value"].tensor) for one in nodes if one.name in names and one.op == "Const"]
    return (afresh in node.attr and node.attr[afresh].b) or not any(values)


def _from_graph(graph: bytes, element_spec: Any) -> Elements:
    return elements_of(tf.data.experimental.from_variant(tf.raw_ops.DatasetFromGraph(graph_def=graph), element_spec))[0]


def _bytes(field: Field) -> int:
    """The size of one value of the field. It is a guess if the field has strings or free axes."""
    unit = 256 if field.dtype == "string" else np.dtype(field.dtype).itemsize
    return unit * math.prod(n or 256 for n in field.shape)


def _unpadded(values: tf.Tensor, shapes: tf.Tensor) -> list[np.ndarray]:
    return [row[: shape.prod()].reshape(shape).copy() for row, shape in zip(values.numpy(), shapes.numpy())]
