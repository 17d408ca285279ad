"""Sliding windows over the first axis."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from genloader import arguments
from genloader.errors import GenloaderWarning, brief
from genloader.pipeline.blocks import rowwise
from genloader.pipeline.transform import Transform
from genloader.spec.field import Field
from genloader.spec.slot import Slot
from genloader.transforms.fields import Key, find_operand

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

    def __init__(
        self,
        size: int,
        shift: int | None = None,
        horizon: int | None = None,
        *,
        field: Key | None = None,
        aligned: Sequence[Key] = (),
    ) -> None:
        self.size = arguments.whole("size", size)
        self.shift = arguments.optional_whole("shift", shift) or self.size
        self.horizon = arguments.optional_whole("horizon", horizon)
        if not isinstance(aligned, tuple | list):
            raise ValueError(f"aligned must be a list of fields, such as [1]; got {brief(aligned)}.")
        self.field, self.aligned = field, list(aligned)
        self._reach = self.size + (self.horizon or 0)

    def output_signature(self, signature: Any) -> Any:
        self._series = series = find_operand(self, signature, self.field)
        self._aligned = [find_operand(self, signature, key) for key in self.aligned]
        self._input_slots, lengths = Slot.all(signature), set()
        for slot in series, *self._aligned:
            field = slot.field
            slot.require(field.shape or field.dtype == "string", "text, or an array whose first axis is time")
            if field.shape and (length := field.shape[0]) is not None:
                lengths.add(length)
                slot.require(length >= self._reach, f"at least {self._reach} steps", "Make the window smaller.")
                slot.require(len(lengths) == 1, "aligned fields of one length", "Check aligned=.")
            window: Any = replace(field, shape=(self.size, *field.shape[1:])) if field.shape else field
            if slot is series and self.horizon:
                window = window, Field(field.shape[1:], field.dtype, field.pad)
            signature = slot.put(signature, window)
        self._fan_out = len(self._starts(lengths.pop())) if lengths else None
        return signature

    def fan_out(self, signature: Any) -> int | None:
        return self._fan_out

    @rowwise
    def generate_blocks(self, sample: Any, rng: np.random.Generator) -> Iterator[Any]:
        series, starts = self._series.get_single(sample), self._checked_starts(sample)
        cut = {slot.path for slot in (self._series, *self._aligned)}
        for some in (starts[first : first + _BLOCK_ROWS] for first in range(0, len(starts), _BLOCK_ROWS)):
            block = sample
            for slot in self._input_slots:
                value = slot.get(sample)
                column = _windows(value, some, self.size) if slot.path in cut else _repeated(value, len(some))
                if self.horizon and slot.path == self._series.path:
                    steps = range(some.start + self._reach - 1, some[-1] + self._reach, some.step)
                    is_array = isinstance(series, np.ndarray)
                    column = (
                        column,
                        series[steps.start : steps.stop : steps.step] if is_array else _windows(series, steps, 1),
                    )
                block = slot.put(block, column)
            yield block

    def _checked_starts(self, sample: Any) -> range:
        series = self._series.get_single(sample)
        aligned = [(slot, slot.get(sample)) for slot in self._aligned]
        for slot, values in aligned:
            if len(values) != len(series):
                raise ValueError(f"Window: {slot} has {len(values)} steps, but {self._series} has {len(series)}.")
        if len(series) < self._reach:
            message = f"Window needs {self._reach} steps, so a series of {len(series)} gives no samples."
            warnings.warn(message, GenloaderWarning, stacklevel=1)
        return self._starts(len(series))

    def generate(self, sample: Any, rng: np.random.Generator) -> Iterator[Any]:
        series, aligned = self._series.get_single(sample), [(slot, slot.get(sample)) for slot in self._aligned]
        for start in self._checked_starts(sample):
            end = start + self.size
            window = series[start:end]
            if self.horizon:
                step = end + self.horizon - 1
                window = window, series[step : step + 1] if isinstance(series, bytes) else series[step]
            cut = self._series.put(sample, window)
            for slot, values in aligned:
                cut = slot.put(cut, values[start:end])
            yield cut

    def _starts(self, length: int) -> range:
        return range(0, length - self._reach + 1, self.shift)


def _windows(series: Any, starts: range, size: int) -> Any:
    """Views of an array, or pieces of a text."""
    if not isinstance(series, np.ndarray):
        return [series[start : start + size] for start in starts]
    shape, strides = (len(starts), size, *series.shape[1:]), (starts.step * series.strides[0], *series.strides)
    return as_strided(series[starts.start :], shape, strides)


def _repeated(value: Any, count: int) -> Any:
    if isinstance(value, str | bytes):
        return [value] * count
    return as_strided(value, (count, *value.shape), (0, *value.strides)) if value.ndim else np.full(count, value)
