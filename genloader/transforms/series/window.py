"""Sliding windows over the first axis."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from genloader.arguments import optional_whole, whole
from genloader.pipeline.transform import Transform
from genloader.spec.block import Block
from genloader.spec.field import Field
from genloader.spec.signature import Slot
from genloader.transforms.attributes import Checked, Key, key_list, optional
from genloader.transforms.fields import advise, find_operand
from genloader.transforms.series.aligned import find_aligned, mark_aligned, require_one_length

_BLOCK_ROWS = 1024


class Window(Transform):
    """Cuts each series or text into windows along its first axis, and repeats the other fields for each.

    No window spans two samples, and an incomplete last one is left out. A series too short for any gives a warning.

    Args:
        size: Steps in a window.
        shift: Steps from the start of one window to the next. By default `size`.
        horizon: Replaces the field with a pair: the window, and the one step that lies this far past its last.
        aligned: Fields of the same length, such as a label for each step, that are cut at the same places.
    """

    size = Checked(whole)
    shift = Checked(optional_whole)
    horizon = Checked(optional_whole)
    aligned = Checked(optional(key_list))

    def __init__(
        self,
        size: int,
        shift: int | None = None,
        horizon: int | None = None,
        *,
        field: Key | None = None,
        aligned: Sequence[Key] | None = None,
    ) -> None:
        self.size, self.shift, self.horizon, self.field, self.aligned = size, shift, horizon, field, aligned

    def output_signature(self, signature: Any) -> Any:
        self._series = series = find_operand(self, signature, self.field)
        self._aligned_slots = find_aligned(self, signature, series)
        self._reach = self.size + (self.horizon or 0)  # the steps that one window needs, with its target
        self._input_slots, self._fan_out = Slot.all(signature), None
        signature = mark_aligned(signature, self._aligned_slots, (*series.path, 0) if self.horizon else series.key)
        for slot in series, *self._aligned_slots:
            if shape := slot.field.shape:
                signature = slot.changed(signature, shape=(self.size, *shape[1:]))
                if shape[0] is not None:
                    slot.require(shape[0] >= self._reach, f"at least {self._reach} steps", "Make the window smaller.")
                    self._fan_out = len(self._starts(shape[0]))
        if self.horizon:
            target = Field(series.field.shape[1:], series.field.dtype, series.field.pad)
            signature = series.put(signature, (series.get(signature), target))
        self._output_signature = signature
        return signature

    def fan_out(self, signature: Any) -> int | None:
        return self._fan_out

    def generate(self, sample: Any, rng: np.random.Generator) -> Iterator[Any]:
        return Block.samples(self._blocks(sample), self._output_signature)

    def _blocks(self, sample: Any) -> Iterator[Block]:
        for count, columns in self._cut(sample):
            block = sample
            for slot in self._input_slots:
                block = slot.put(block, _repeated(slot.get(sample), count))
            yield Block(self._put(block, columns))

    def _cut(self, sample: Any) -> Iterator[tuple[int, list]]:
        """Yields a number of windows and their columns: the series, the targets, and then each aligned field."""
        series = self._series.get_single(sample)
        require_one_length(sample, self._series, self._aligned_slots)
        if len(series) < self._reach:
            advise(f"Window needs {self._reach} steps, so a series of {len(series)} gives no samples.")
        starts = self._starts(len(series))
        for some in (starts[first : first + _BLOCK_ROWS] for first in range(0, len(starts), _BLOCK_ROWS)):
            slots = self._series, *self._aligned_slots
            windows, *aligned = (_windows(slot.get(sample), some, self.size) for slot in slots)
            yield len(some), [windows, _steps(series, some, self._reach - 1) if self.horizon else None, *aligned]

    def _put(self, sample: Any, columns: list) -> Any:
        windows, targets, *aligned = columns
        for slot, column in zip(self._aligned_slots, aligned):
            sample = slot.put(sample, column)
        return self._series.put(sample, (windows, targets) if self.horizon else windows)

    def _starts(self, length: int) -> range:
        return range(0, length - self._reach + 1, self.shift or self.size)


def _windows(series: Any, starts: range, size: int) -> Any:
    """Views of an array, or pieces of a text."""
    if not isinstance(series, np.ndarray):
        return [series[start : start + size] for start in starts]
    shape, strides = (len(starts), size, *series.shape[1:]), (starts.step * series.strides[0], *series.strides)
    return as_strided(series[starts.start :], shape, strides)


def _steps(series: Any, starts: range, offset: int) -> Any:
    """The step that lies `offset` steps after each start."""
    steps = range(starts.start + offset, starts.stop + offset, starts.step)
    return (
        series[steps.start : steps.stop : steps.step] if isinstance(series, np.ndarray) else _windows(series, steps, 1)
    )


def _repeated(value: Any, count: int) -> Any:
    if isinstance(value, str | bytes):
        return [value] * count
    return as_strided(value, (count, *value.shape), (0, *value.strides)) if value.ndim else np.full(count, value)
