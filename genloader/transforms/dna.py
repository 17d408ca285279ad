"""The other strand of a DNA sequence."""

from typing import Any

import numpy as np

from genloader.spec.field import Field
from genloader.transforms.fields import FieldTransform, Key, Operand

# IUPAC's codes, ambiguous ones included, and the gaps of an alignment.
_BASES = b"ACGTRYKMBVDHSWN-.acgtrykmbvdhswn"
_COMPLEMENT = bytes.maketrans(_BASES, b"TGCAYRMKVBHDSWN-.tgcayrmkvbhdswn")


class ReverseComplement(FieldTransform):
    """Gives the other strand of DNA, as text or after `OneHot`, with probability `p`. Letter case is kept."""

    def __init__(self, *, p: float = 1.0, field: Key | None = None) -> None:
        super().__init__(field, p)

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

    def _change(self, value: Any, rng: np.random.Generator) -> Any:
        if isinstance(value, np.ndarray):
            return value.take(self._columns, axis=1)[::-1]
        strand = value.encode() if isinstance(value, str) else value
        if strays := strand.translate(None, _BASES):
            raise ValueError(f"ReverseComplement: {strays.decode(errors='replace')[0]!r} is not a code for DNA.")
        other = strand.translate(_COMPLEMENT)[::-1]
        return other.decode() if isinstance(value, str) else other
