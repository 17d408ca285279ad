"""Cuts from a model's outputs the part that stands for its inputs' padding.

Sizes alone cannot tell that: five classes look like five steps. So Keras is asked which axes of the outputs follow
which of the inputs, without running the model.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

Axis = tuple[int, int]  # the number of an input or an output, and one of its axes after the batch's
Shapes = tuple[tuple[int | None, ...], ...]

_WHAT_ELSE = "Leave trim out, and cut the outputs yourself."


class Trimmer:
    """For one model, whose inputs and outputs are numbered as `keras.tree` flattens them."""

    def __init__(self, model: keras.Model, fields: Any) -> None:
        self._model, self._fields = model, fields
        self._followers: dict[tuple[Axis, ...], list[Axis]] = {}
        self._output_shapes = functools.cache(self._inferred)

    def sizes(self, inputs: Shapes, lengths: dict[Axis, list[int]], outputs: Shapes) -> dict[Axis, list[int]]:
        """Each row's true size on those axes of the outputs that have padding, from that on the inputs' free axes."""
        groups = defaultdict(list)  # such as tokens and their mask, which a model cannot take at different lengths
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
        if group not in self._followers:
            shapes = self._output_shapes(_with(inputs, dict.fromkeys(group)))
            self._followers[group] = [
                (number, axis) for number, shape in enumerate(shapes) for axis, size in enumerate(shape) if size is None
            ]
        return self._followers[group]

    def _alone(self, inputs: Shapes, lengths: dict[Axis, list[int]], axis: Axis) -> list[int]:
        """As after a stride: the size that each row would get without the rest of its batch."""
        rows = [dict(zip(lengths, row)) for row in zip(*lengths.values())]
        sizes = [_size(self._output_shapes(_with(inputs, row)), axis) if all(row.values()) else 0 for row in rows]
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
    """`compute_output_spec`, which is stricter than a call about structure and the sizes that a model was built on."""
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


def _with(shapes: Shapes, sizes: dict[Axis, Any]) -> Shapes:
    return tuple(
        tuple(sizes.get((number, axis), size) for axis, size in enumerate(shape)) for number, shape in enumerate(shapes)
    )


def trimmed(columns: Sequence[np.ndarray], sizes: dict[Axis, list[int]], row: int) -> list[Any]:
    """One row of each output."""
    whole = [None] * len(columns[0])
    return [
        column[row, *(slice(sizes.get((number, axis), whole)[row]) for axis in range(column.ndim - 1))]
        for number, column in enumerate(columns)
    ]
