"""Length and augmentation of sound, and of anything else whose first axis is time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from genloader import arguments
from genloader.pipeline.blocks import rowwise
from genloader.spec.field import Field
from genloader.transforms import spans
from genloader.transforms.fields import FieldTransform, Key, Operand, key_list
from genloader.transforms.lags import Move
from genloader.transforms.series.aligned import SeriesTransform
from genloader.transforms.spans import Span

Position = Literal["start", "center", "random"]

_MOVES: dict[str, Move] = {"center": "fixed", "random": "random"}


def _placed(series: np.ndarray, length: int, start: int, slot: Operand) -> np.ndarray:
    """`length` steps of padding, over which the series lies from `start`. It may overhang either end."""
    if start <= 0 and length - start <= len(series):
        return series[-start : length - start]
    result = np.full((length, *series.shape[1:]), slot.field.pad, series.dtype)
    part = series[max(-start, 0) : length - start]
    result[max(start, 0) :][: len(part)] = part
    return result


def require_waveform(slot: Operand) -> None:
    suits = len(slot.field.shape) in (1, 2) and slot.holds("f") and slot.kind != "spectrogram"
    slot.require(suits, "a waveform of floats, (time,) or (time, channels)", "Put it before LogMel or MFCC.")


class PadOrTrim(SeriesTransform):
    """Gives the first axis a fixed length, by cutting it or by adding the field's `pad`.

    Args:
        length: In steps of that axis: samples of sound, frames, or bases.
        duration_s: In seconds instead, where the field knows its sample rate.
        position: Which part of a long series is kept, and where a short one is put.
        aligned: Fields of the same length, such as a label for each step, that are cut and padded at the same places.
    """

    __aligned: list[Key] | None = None

    def __init__(
        self,
        length: int | None = None,
        *,
        duration_s: float | None = None,
        position: Position = "start",
        field: Key | None = None,
        aligned: Sequence[Key] | None = None,
    ) -> None:
        super().__init__(field)
        if (length is None) == (duration_s is None):
            raise ValueError("PadOrTrim takes either length or duration_s.")
        self.length = arguments.optional_whole("length", length)
        self.duration_s = None if duration_s is None else arguments.positive("duration_s", duration_s)
        self.position = arguments.choice("position", position, Position)
        self.__aligned = None if aligned is None else key_list("aligned", aligned)

    def output_signature(self, signature: Any) -> Any:
        return self._series_signature(signature, self.__aligned, _MOVES.get(self.position))

    def _prepare(self, slot: Operand) -> Field:
        slot.require(slot.field.shape, "an array", "Encode text with OneHot first, or name another field with field=.")
        rate = slot.field.meta.get("sample_rate")
        slot.require(self.length or rate, "a sample rate for duration_s", "Give length instead.")
        self._length = self.length or max(1, round(self.duration_s * rate))  # type: ignore[operator]
        return self._prepare_aligned(slot)

    def _prepare_aligned(self, slot: Operand) -> Field:
        slot.require(slot.field.shape, "arrays in aligned=", "Encode text with OneHot first.")
        return replace(slot.field, shape=(self._length, *slot.field.shape[1:]))

    def _may_pad(self, slot: Operand) -> bool:
        return (slot.field.shape[0] or 0) < self._length

    def _draw(self, length: int, rng: np.random.Generator) -> int:
        spare = abs(self._length - length)
        if self.position == "random":
            offset = int(rng.integers(spare + 1))
        else:
            offset = spare // 2 if self.position == "center" else 0
        return offset if length < self._length else -offset

    def _move(self, values: np.ndarray, move: int, slot: Operand) -> np.ndarray:
        return _placed(values, self._length, move, slot)

    @rowwise
    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        return self._apply_many(samples, rngs, is_random=self.position == "random")


class TimeShift(SeriesTransform):
    """Delays or advances a series at random, keeping its length. The gap gets the field's `pad`.

    Args:
        fraction: The delay, as a share of the length. One number x stands for (-x, x).
        p: The probability that a sample is changed.
        aligned: Fields of the same length, such as a label for each step, that are shifted with it.
    """

    __aligned: list[Key] | None = None

    def __init__(
        self, fraction: Span = 0.1, *, p: float = 1.0, field: Key | None = None, aligned: Sequence[Key] | None = None
    ) -> None:
        super().__init__(field, p)
        self.fraction = spans.centred_span("fraction", fraction, 1)
        self.__aligned = None if aligned is None else key_list("aligned", aligned)

    def output_signature(self, signature: Any) -> Any:
        is_fixed = self.p == 1 and self.fraction[0] == self.fraction[1]
        move: Move | None = "fixed" if is_fixed else "random"
        return self._series_signature(signature, self.__aligned, move if self.p and any(self.fraction) else None)

    def _prepare(self, slot: Operand) -> Field:
        slot.require(slot.field.shape, "an array whose first axis is time")
        return slot.field

    _prepare_aligned = _prepare

    def _may_pad(self, slot: Operand) -> bool:
        return True

    def _draw(self, length: int, rng: np.random.Generator) -> int:
        return round(rng.uniform(*self.fraction) * length)

    def _move(self, values: np.ndarray, move: int, slot: Operand) -> np.ndarray:
        return _placed(values, len(values), move, slot)


class RandomGain(FieldTransform):
    """Makes a waveform louder or quieter at random, without clipping it.

    Args:
        gain_db: One number x stands for (-x, x).
        p: The probability that a sample is changed.
    """

    def __init__(self, gain_db: Span = 6.0, *, p: float = 1.0, field: Key | None = None) -> None:
        super().__init__(field, p)
        self.gain_db = spans.centred_span("gain_db", gain_db, 200)

    def _prepare(self, slot: Operand) -> Field:
        require_waveform(slot)
        return slot.field

    def _change(self, value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return value * 10 ** (rng.uniform(*self.gain_db) / 20)


class SpecAugment(FieldTransform):
    """Hides random runs of frames and of bands in a (time, bands) spectrogram.

    Args:
        time_masks: How many runs of frames.
        time_fraction: The longest of them, as a share of the frames, rounded up.
        frequency_masks: How many runs of bands.
        frequency_fraction: The widest of them, as a share of the bands, rounded up.
        fill: The value of what is hidden. By default, each band's mean over time.
        p: The probability that a sample is changed.
    """

    def __init__(
        self,
        *,
        time_masks: int = 2,
        time_fraction: float = 0.1,
        frequency_masks: int = 2,
        frequency_fraction: float = 0.15,
        fill: float | None = None,
        p: float = 1.0,
        field: Key | None = None,
    ) -> None:
        super().__init__(field, p)
        self.time_masks = arguments.whole("time_masks", time_masks, 0)
        self.time_fraction = arguments.number("time_fraction", time_fraction, 0, 1)
        self.frequency_masks = arguments.whole("frequency_masks", frequency_masks, 0)
        self.frequency_fraction = arguments.number("frequency_fraction", frequency_fraction, 0, 1)
        self.fill = None if fill is None else arguments.number("fill", fill)

    def _prepare(self, slot: Operand) -> Field:
        suits = len(slot.field.shape) in (2, 3) and slot.holds("f")
        slot.require(suits, "a spectrogram of floats, (time, bands)", "Put it after LogMel or MFCC.")
        return slot.field

    def _change(self, value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if not value.size:
            return value
        hidden = value.copy()
        fill = value.mean(axis=0) if self.fill is None else np.full(value.shape[1:], self.fill)
        for frames in _runs(value.shape[0], self.time_masks, self.time_fraction, rng):
            hidden[frames] = fill
        for bands in _runs(value.shape[1], self.frequency_masks, self.frequency_fraction, rng):
            hidden[:, bands] = fill[bands]
        return hidden


def _runs(length: int, count: int, fraction: float, rng: np.random.Generator) -> list[slice]:
    runs = []
    for width_draw, start_draw in rng.random((count, 2)).tolist():
        width = int(width_draw * (math.ceil(fraction * length) + 1))
        start = int(start_draw * (length - width + 1))
        runs.append(slice(start, start + width))
    return runs
