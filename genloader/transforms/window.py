"""Sliding windows over the first axis."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from genloader import arguments
from genloader.errors import GenloaderWarning, brief
from genloader.pipeline.transform import Transform
from genloader.spec.field import Field
from genloader.transforms.fields import Key, find_operand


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
        lengths = set()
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

    def generate(self, sample: Any, rng: np.random.Generator) -> Iterator[Any]:
        series = self._series.get_single(sample)
        aligned = [(slot, slot.get(sample)) for slot in self._aligned]
        for slot, values in aligned:
            if len(values) != len(series):
                raise ValueError(f"Window: {slot} has {len(values)} steps, but {self._series} has {len(series)}.")
        if len(series) < self._reach:
            message = f"Window needs {self._reach} steps, so a series of {len(series)} gives no samples."
            warnings.warn(message, GenloaderWarning, stacklevel=1)
        for start in self._starts(len(series)):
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
