"""Reads a `tf.data.Dataset` into Python, many elements to a call."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from genloader.errors import SignatureError, brief
from genloader.spec.layout import Layout
from genloader.spec.signature import Signature, as_fields, nominal_bytes


def elements_of(dataset: Any) -> tuple["Elements", Signature]:
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"FromDataset takes a tf.data.Dataset; got {brief(dataset)}.")
    for spec in tf.nest.flatten(dataset.element_spec):
        if not isinstance(spec, tf.TensorSpec) or spec.shape.rank is None:
            raise SignatureError(
                f"FromDataset needs dense tensors of known rank, but the dataset has {spec}. "
                "Add a .map() with tf.ensure_shape, or one that makes it dense."
            )
    signature = as_fields(dataset.element_spec)
    is_sized = int(dataset.cardinality()) >= 0
    return (_SizedElements if is_sized else Elements)(dataset, signature), signature


class Elements:
    def __init__(self, dataset: tf.data.Dataset, signature: Signature) -> None:
        self._dataset, self._layout = dataset, Layout(signature, "FromDataset")

    def __iter__(self) -> Iterator[Any]:
        fields, pack = self._layout.fields, self._layout.pack
        # Each call costs a quarter of a millisecond, so elements come in batches: flat, with their shapes, if free.
        free = [None in field.shape for field in fields]
        size = max(1, min(64 if any(free) else 1024, (4 << 20) // nominal_bytes(self._layout.signature)))

        def flat(*arguments: Any) -> tuple:
            parts = self._layout.leaves(arguments if type(self._layout.signature) is tuple else arguments[0])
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
        except tf.errors.OpError:  # the good elements of the batch that failed still come first
            yield from self._dataset.skip(given).take(size).with_options(options).as_numpy_iterator()
            raise


class _SizedElements(Elements):
    def __len__(self) -> int:
        return int(self._dataset.cardinality())


def _unpadded(values: tf.Tensor, shapes: tf.Tensor) -> list[np.ndarray]:
    return [row[: shape.prod()].reshape(shape).copy() for row, shape in zip(values.numpy(), shapes.numpy())]
