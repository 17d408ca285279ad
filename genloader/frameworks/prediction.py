"""Predictions, paired with their items."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from genloader.errors import GenloaderWarning
from genloader.frameworks.trimming import Trimmer, trimmed
from genloader.loading.batches import Feeder, Origins
from genloader.spec.slot import Slot


def predictions(model: keras.Model, loader: Feeder, trim: bool) -> Iterator[tuple[Any, Any]]:
    batches = loader._with_origins()
    if trim and any(field.history.is_padded for field in keras.tree.flatten(_inputs(loader.signature))):
        advice = "Leave the axis free, so that the batch pads it, or cut the outputs yourself."
        warnings.warn(
            f"trim=True leaves the padding that a step such as PadOrTrim has added. {advice}",
            GenloaderWarning,
            stacklevel=3,
        )
    if not trim:
        return _whole(model, batches)
    return _by_segment(model, batches) if loader._settings.pack else _trimmed(model, batches, loader.signature)


def _whole(model: keras.Model, batches: Iterator[Origins]) -> Iterator[tuple[Any, Any]]:
    for rows in batches:
        outputs, columns = _predicted(model, rows)
        for item, *row in zip(rows.items, *columns):
            yield item, tf.nest.pack_sequence_as(outputs, row)


def _trimmed(model: keras.Model, batches: Iterator[Origins], signature: Any) -> Iterator[tuple[Any, Any]]:
    trimmer, slots = Trimmer(model, _inputs(signature)), Slot.all(signature)
    free = [slot for slot in slots if None in slot.field.shape]
    places = keras.tree.flatten(_inputs(Slot.fill(signature, slots)))
    for rows in batches:
        outputs, columns = _predicted(model, rows)
        lengths = {
            (number, axis): [shapes[free.index(slot)][axis] for shapes in rows.shapes]
            for number, slot in enumerate(places)
            for axis, size in enumerate(slot.field.shape)
            if size is None
        }
        padded = tuple(slot.get(rows.batch).shape[1:] for slot in places)
        sizes = trimmer.sizes(padded, lengths, tuple(column.shape[1:] for column in columns))
        for row, item in enumerate(rows.items):
            yield item, tf.nest.pack_sequence_as(outputs, trimmed(columns, sizes, row))


def _by_segment(model: keras.Model, batches: Iterator[Origins]) -> Iterator[tuple[Any, Any]]:
    for rows in batches:
        (outputs, columns), segments = _predicted(model, rows), rows.batch["segment_ids"]
        if any(column.shape[:2] != segments.shape for column in columns):
            shapes = [column.shape for column in columns]
            raise ValueError(
                f"trim=True needs an output for each of a packed row's steps, but the model gave {shapes}."
            )
        for row, items in enumerate(rows.items):
            ends = np.cumsum(np.bincount(segments[row])[1:]).tolist()
            for item, (start, end) in zip(items, itertools.pairwise([0, *ends])):
                yield item, tf.nest.pack_sequence_as(outputs, [column[row, start:end] for column in columns])


def _predicted(model: keras.Model, rows: Origins) -> tuple[Any, list[np.ndarray]]:
    # Only TensorFlow takes its own tensors, and it needs them for text.
    convert = tf.convert_to_tensor if keras.backend.backend() == "tensorflow" else np.array
    outputs = model.predict_on_batch(tf.nest.map_structure(convert, _inputs(rows.batch)))
    columns = tf.nest.flatten(outputs)
    if any(np.shape(column)[:1] != (len(rows.items),) for column in columns):
        shapes = [np.shape(column) for column in columns]
        raise ValueError(f"The model gave shapes {shapes} for {len(rows.items)} samples, not a row for each.")
    return outputs, columns


def _inputs(batch: Any) -> Any:
    return keras.utils.unpack_x_y_sample_weight(batch)[0]
