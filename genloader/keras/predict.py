"""`genloader.predict`: a model's outputs, paired with their items, and optionally trimmed or combined."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from genloader.keras.combining import averaged, placed_tiles, stitched
from genloader.keras.internals import uses_xla
from genloader.keras.passes import RecompileWarning
from genloader.loading.batches import Feeder, Origins
from genloader.spec.signature import Slot

Axis = tuple[int, int]  # the number of an input or an output, and one of its axes after the batch's
Shapes = tuple[tuple[int | None, ...], ...]

_WHAT_ELSE = "Leave trim out, and cut the outputs yourself."


def predictions(model: keras.Model, loader: Feeder, trim: bool, combine: str | None) -> Iterator[tuple[Any, Any]]:
    if combine is None:
        return _for_each_sample(model, loader, trim)
    if combine == "mean":
        if loader._settings.pack and not trim:
            raise ValueError("combine='mean' needs trim=True with pack=, as a packed row holds several items.")
        return averaged(_for_each_sample(model, loader, trim))
    if trim:
        raise ValueError("combine='stitch' cuts off the padding of tiles by itself. Leave trim out.")
    tiles, size = placed_tiles(loader)
    return stitched(_for_each_tile(model, loader, tiles, tiles._with_origins()), size)


def _for_each_tile(
    model: keras.Model, loader: Feeder, tiles: Feeder, batches: Iterator[Origins]
) -> Iterator[tuple[Any, np.ndarray, Any]]:
    """The item, the place and the outputs of each of `tiles`. What they skip is listed in the user's `loader`."""
    with tiles:
        for rows in batches:
            batch, places = rows.batch
            for (item, outputs), place in zip(_whole(model, [rows._replace(batch=batch)]), places):
                yield item, place, outputs
        loader._epochs.feeds.skips.items.update(tiles._epochs.feeds.skips.items)


def _for_each_sample(model: keras.Model, loader: Feeder, trim: bool) -> Iterator[tuple[Any, Any]]:
    batches = loader._with_origins()
    if trim and any(field.meta.get("padded") for field in keras.tree.flatten(_inputs(loader.signature))):
        raise ValueError(
            "trim=True cannot cut off the padding that a step such as PadOrTrim has added, as the true lengths are "
            f"gone by then. Remove that step, so that the batch pads the axis. Or else: {_WHAT_ELSE}"
        )
    if isinstance(model, keras.Model) and uses_xla(model):
        batches = _counting_shapes(batches, RecompileWarning(loader._epochs.feeds))
    if not trim:
        return _whole(model, batches)
    return _by_segment(model, batches) if loader._settings.pack else _trimmed(model, batches, loader.signature)


def _counting_shapes(batches: Iterator[Origins], recompiles: RecompileWarning) -> Iterator[Origins]:
    for rows in batches:
        recompiles.count(tf.nest.flatten(_inputs(rows.batch)))
        yield rows


def _whole(model: keras.Model, batches: Iterable[Origins]) -> Iterator[tuple[Any, Any]]:
    for rows in batches:
        outputs, columns = _predicted(model, rows)
        for item, *row in zip(rows.items, *columns):
            yield item, tf.nest.pack_sequence_as(outputs, row)


def _trimmed(model: keras.Model, batches: Iterator[Origins], signature: Any) -> Iterator[tuple[Any, Any]]:
    trimmer, slots = _Trimmer(model, _inputs(signature)), Slot.all(signature)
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
            yield item, tf.nest.pack_sequence_as(outputs, _trimmed_row(columns, sizes, row))


def _by_segment(model: keras.Model, batches: Iterator[Origins]) -> Iterator[tuple[Any, Any]]:
    """Takes the outputs for packed rows apart into their samples."""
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
    # The TensorFlow back end needs tensors for text, and the other back ends do not accept them.
    convert = tf.convert_to_tensor if keras.backend.backend() == "tensorflow" else np.array
    outputs = model.predict_on_batch(tf.nest.map_structure(convert, _inputs(rows.batch)))
    columns = tf.nest.flatten(outputs)
    if any(np.shape(column)[:1] != (len(rows.items),) for column in columns):
        shapes = [np.shape(column) for column in columns]
        raise ValueError(f"The model gave shapes {shapes} for {len(rows.items)} samples, not a row for each.")
    return outputs, columns


def _inputs(batch: Any) -> Any:
    return keras.utils.unpack_x_y_sample_weight(batch)[0]


class _Trimmer:
    """Finds the part of a model's outputs that stands for its inputs' padding.

    Sizes alone cannot tell that, as five classes look like five steps. So Keras is asked which axes of the outputs
    follow which axes of the inputs, without running the model. Both are numbered as `keras.tree` flattens them.
    """

    def __init__(self, model: keras.Model, fields: Any) -> None:
        self._model, self._fields = model, fields
        self._followers: dict[tuple[Axis, ...], list[Axis]] = {}
        self._output_shapes = functools.cache(self._inferred)

    def sizes(self, inputs: Shapes, lengths: dict[Axis, list[int]], outputs: Shapes) -> dict[Axis, list[int]]:
        """Each row's true size on the outputs' padded axes. `lengths` has its true size on the inputs' free axes."""
        # Axes with the same lengths, such as those of tokens and their mask, must be varied together.
        groups = defaultdict(list)
        for axis, column in lengths.items():
            groups[axis[1], *column].append(axis)
        sizes: dict[Axis, list[int]] = {}
        for group in map(tuple, groups.values()):
            for axis in self._following(group, inputs):
                if axis in sizes:
                    raise ValueError(f"trim=True met an output that joins several padded axes in one. {_WHAT_ELSE}")
                is_step_for_step = _size(outputs, axis) == _size(inputs, group[0])
                sizes[axis] = lengths[group[0]] if is_step_for_step else self._alone(inputs, lengths, axis)
        return sizes

    def _following(self, group: tuple[Axis, ...], inputs: Shapes) -> list[Axis]:
        """The axes of the outputs whose size is unknown when the size of this group of axes is."""
        if group not in self._followers:
            shapes = self._output_shapes(_resized(inputs, dict.fromkeys(group)))
            self._followers[group] = [
                (number, axis) for number, shape in enumerate(shapes) for axis, size in enumerate(shape) if size is None
            ]
        return self._followers[group]

    def _alone(self, inputs: Shapes, lengths: dict[Axis, list[int]], axis: Axis) -> list[int]:
        """The size that each row's output would have without the rest of its batch. A stride makes this necessary."""
        rows = [dict(zip(lengths, row)) for row in zip(*lengths.values())]
        sizes = [_size(self._output_shapes(_resized(inputs, row)), axis) if all(row.values()) else 0 for row in rows]
        if None in sizes:
            raise ValueError(
                f"trim=True met an output whose size does not follow from its inputs' shapes. {_WHAT_ELSE}"
            )
        return sizes

    def _inferred(self, shapes: Shapes) -> Shapes:
        dtypes = [field.dtype for field in keras.tree.flatten(self._fields)]
        tensors = [keras.KerasTensor((1, *shape), dtype) for shape, dtype in zip(shapes, dtypes)]
        try:
            outputs = _output_spec(self._model, keras.tree.pack_sequence_as(self._fields, tensors))
        except Exception as error:
            error.add_note(f"trim=True asked Keras for the model's outputs, given inputs of {shapes}. {_WHAT_ELSE}")
            raise
        return tuple(tuple(output.shape[1:]) for output in keras.tree.flatten(outputs))


def _output_spec(model: keras.Model, inputs: Any) -> Any:
    """Calls `compute_output_spec`, which is stricter than a real call about the inputs' structure and sizes."""
    if isinstance(model, keras.Sequential):
        return functools.reduce(lambda value, layer: _output_spec(layer, value), model.layers, inputs)
    if isinstance(model, keras.Function):
        if isinstance(inputs, dict):
            names = sorted(model.input) if isinstance(model.input, dict) else [one.name for one in model.inputs]
            inputs = [inputs[name] for name in names] if inputs.keys() >= set(names) else inputs
        inputs = keras.tree.pack_sequence_as(model.input, keras.tree.flatten(inputs))
    return model.compute_output_spec(inputs)


def _size(shapes: Shapes, axis: Axis) -> Any:
    return shapes[axis[0]][axis[1]]


def _resized(shapes: Shapes, sizes: dict[Axis, Any]) -> Shapes:
    """The shapes, with other sizes on some of their axes."""
    return tuple(
        tuple(sizes.get((number, axis), size) for axis, size in enumerate(shape)) for number, shape in enumerate(shapes)
    )


def _trimmed_row(columns: Sequence[np.ndarray], sizes: dict[Axis, list[int]], row: int) -> list[Any]:
    """One row of each output, cut to its true sizes."""
    whole = [None] * len(columns[0])
    return [
        column[row, *(slice(sizes.get((number, axis), whole)[row]) for axis in range(column.ndim - 1))]
        for number, column in enumerate(columns)
    ]
