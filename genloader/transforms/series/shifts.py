"""Steps that move a series along its first axis: they pad, trim, shift or reverse it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from genloader.arguments import choice, optional_whole, positive
from genloader.spec.field import Field
from genloader.transforms.attributes import Checked, Key, Span, centred_span, optional
from genloader.transforms.fields import Operand
from genloader.transforms.series.aligned import SeriesTransform

Position = Literal["start", "center", "random"]

# IUPAC's codes, ambiguous ones included, and the gaps of an alignment.
_BASES = b"ACGTRYKMBVDHSWN-.acgtrykmbvdhswn"
_COMPLEMENT = bytes.maketrans(_BASES, b"TGCAYRMKVBHDSWN-.tgcayrmkvbhdswn")


def _placed(series: np.ndarray, length: int, start: int, slot: Operand) -> np.ndarray:
    """An array of `length` steps that holds the series from `start` on, and the pad everywhere else."""
    if start <= 0 and length - start <= len(series):
        return series[-start : length - start]
    result = np.full((length, *series.shape[1:]), slot.field.pad, series.dtype)
    part = series[max(-start, 0) : length - start]
    result[max(start, 0) :][: len(part)] = part
    return result


class PadOrTrim(SeriesTransform):
    """Gives the first axis a fixed length, by cutting it or by adding the field's `pad`.

    Args:
        length: In steps of that axis: samples of sound, frames, or bases.
        duration_s: In seconds instead, where the field knows its sample rate.
        position: Which part of a long series is kept, and where a short one is put.
        aligned: Fields of the same length, such as a label for each step, that are cut and padded at the same places.
    """

    length = Checked(optional_whole)
    duration_s = Checked(optional(positive))
    position = Checked(choice, Position)

    def __init__(
        self,
        length: int | None = None,
        *,
        duration_s: float | None = None,
        position: Position = "start",
        field: Key | None = None,
        aligned: Sequence[Key] | None = None,
    ) -> None:
        super().__init__(field, aligned)
        self.length, self.duration_s, self.position = length, duration_s, position
        self._check_arguments()

    def _check_arguments(self) -> None:
        if (self.length is None) == (self.duration_s is None):
            raise ValueError("PadOrTrim takes either length or duration_s.")

    def _prepare(self, slot: Operand) -> Field:
        self._check_arguments()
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

    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        return self._move_block(samples, rngs, is_random=self.position == "random")


class TimeShift(SeriesTransform):
    """Delays or advances a series at random, keeping its length. The gap gets the field's `pad`.

    Args:
        fraction: The delay, as a share of the length. One number x stands for (-x, x).
        p: The probability that a sample is changed.
        aligned: Fields of the same length, such as a label for each step, that are shifted with it.
    """

    fraction = Checked(centred_span, 1)

    def __init__(
        self, fraction: Span = 0.1, *, p: float = 1.0, field: Key | None = None, aligned: Sequence[Key] | None = None
    ) -> None:
        super().__init__(field, aligned, p)
        self.fraction = fraction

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


class ReverseComplement(SeriesTransform):
    """Gives the other strand of DNA, as text or after `OneHot`. Letter case is kept.

    Args:
        p: The probability that a sample is changed.
        aligned: Fields with a value for each base, such as targets or qualities. They are reversed, and no more.
    """

    def __init__(self, *, p: float = 1.0, field: Key | None = None, aligned: Sequence[Key] | None = None) -> None:
        super().__init__(field, aligned, p)

    def _prepare(self, slot: Operand) -> Field:
        field = slot.field
        if field.dtype != "string" or field.shape:
            bases = [str(category).encode() for category in field.meta.get("categories", ())]
            partners = [base.translate(_COMPLEMENT) for base in bases]
            paired = bases and all(len(base) == 1 and base in _BASES and base in bases for base in partners)
            fix = "Put it before OneHot, or name another field with field=."
            slot.require(paired and len(field.shape) == 2, "DNA as text, or one-hot with each base's complement", fix)
            self._columns = [bases.index(partner) for partner in partners]
        return field

    def _move(self, values: Any, move: None, slot: Operand) -> Any:
        if slot is not self._slot:
            return values[::-1]
        if isinstance(values, np.ndarray):
            return values.take(self._columns, axis=1)[::-1]
        strand = values.encode() if isinstance(values, str) else values
        if strays := strand.translate(None, _BASES):
            raise ValueError(f"ReverseComplement: {strays.decode(errors='replace')[0]!r} is not a code for DNA.")
        other = strand.translate(_COMPLEMENT)[::-1]
        return other.decode() if isinstance(values, str) else other
