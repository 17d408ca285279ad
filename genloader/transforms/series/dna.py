"""The other strand of a DNA sequence."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from genloader.spec.field import Field
from genloader.transforms.fields import Key, Operand, key_list
from genloader.transforms.lags import Move
from genloader.transforms.series.aligned import SeriesTransform

# IUPAC's codes, ambiguous ones included, and the gaps of an alignment.
_BASES = b"ACGTRYKMBVDHSWN-.acgtrykmbvdhswn"
_COMPLEMENT = bytes.maketrans(_BASES, b"TGCAYRMKVBHDSWN-.tgcayrmkvbhdswn")


class ReverseComplement(SeriesTransform):
    """Gives the other strand of DNA, as text or after `OneHot`. Letter case is kept.

    Args:
        p: The probability that a sample is changed.
        aligned: Fields with a value for each base, such as targets or qualities. They are reversed, and no more.
    """

    __aligned: list[Key] | None = None

    def __init__(self, *, p: float = 1.0, field: Key | None = None, aligned: Sequence[Key] | None = None) -> None:
        super().__init__(field, p)
        self.__aligned = None if aligned is None else key_list("aligned", aligned)

    def output_signature(self, signature: Any) -> Any:
        move: Move = "fixed" if self.p == 1 else "random"
        return self._series_signature(signature, self.__aligned, move if self.p else None)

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
