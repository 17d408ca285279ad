"""A series with the fields that have a value for each of its steps, and so move with it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from genloader.errors import SignatureError
from genloader.spec.field import Field
from genloader.transforms.fields import FieldTransform, Key, Operand, all_operands, find_operand, row_by_row
from genloader.transforms.lags import Move, Stragglers, Suspicion, joined, led


def find_aligned(user: Any, signature: Any, series: Operand, keys: Sequence[Key]) -> list[Operand]:
    aligned, lengths = [find_operand(user, signature, key) for key in keys], set()
    for slot in series, *aligned:
        slot.require(slot.field.shape or slot.field.dtype == "string", "text, or an array whose first axis is time")
        lengths.update(set(slot.field.shape[:1]) - {None})
        slot.require(len(lengths) < 2, "aligned fields of one length", "Check aligned=.")
    return aligned


def with_aligned(signature: Any, series: Operand, aligned: Sequence[Operand]) -> Any:
    for slot in aligned:
        signature = joined(signature, slot, series, f"aligned=[{slot.key!r}]")
    return signature


def require_one_length(sample: Any, series: Operand, aligned: Sequence[Operand]) -> None:
    for slot in aligned:
        if (found := len(slot.get(sample))) != (wanted := len(series.get(sample))):
            raise ValueError(f"{slot.user}: {slot} has {found} steps, but {series} has {wanted}.")


class SeriesTransform(FieldTransform):
    """Draws one move along the first axis for a sample. `_prepare` and `_move` also serve the aligned fields."""

    # Private to this class, as released subclasses may use the plain names.
    __aligned_slots: Sequence[Operand] = ()
    __stragglers: Stragglers | None = None

    def _series_signature(self, signature: Any, keys: Sequence[Key] | None, move: Move | None) -> Any:
        """`move` is `None` if every step keeps its number. With `keys` of `None`, it looks for forgotten fields."""
        before, signature = signature, FieldTransform.output_signature(self, signature)
        series = self._slot
        self.__aligned_slots = aligned = find_aligned(self, before, series, keys or ())
        moving = [slot.path for slot in (series, *aligned)]
        if len(set(moving)) < len(moving):
            raise SignatureError(f"{series.user}: field= and aligned= must name different fields.")
        for slot in aligned:
            signature = slot.put(signature, slot.field.becoming(self._prepare_aligned(slot)))
        signature = with_aligned(signature, series, aligned)
        for slot in series, *aligned:
            if self._may_pad(slot):
                signature = slot.padded(signature)
        self.__stragglers = stragglers = Stragglers(series)
        if move:
            signature = led(signature, series)
            for slot in all_operands(self, before):
                if slot.path not in moving:
                    suspicion = _suspicion(slot, series) if keys is None else None
                    signature = stragglers.leave(signature, slot, move, suspicion)
        return signature

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        series = self._slot.get_single(sample)
        if self.__stragglers:
            self.__stragglers.check(sample)
        if self.__aligned_slots:
            require_one_length(sample, self._slot, self.__aligned_slots)
        if self.p < 1 and rng.random() >= self.p:
            return sample
        move = self._draw(len(series), rng)
        for slot in self.__aligned_slots:
            sample = slot.put(sample, self._move(slot.get(sample), move, slot))
        return self._slot.put(sample, self._move(series, move, self._slot))

    def _apply_many(self, samples: Any, rngs: Sequence[np.random.Generator], is_random: bool) -> Any:
        """For a `_move` that acts on the first axis alone, to which a block's rows are then so many more channels."""
        moving = self._slot, *self.__aligned_slots
        is_ragged = any(isinstance(slot.get(samples), list) for slot in moving)
        if is_random or is_ragged or self.p < 1 or self.__stragglers:
            return row_by_row(self, samples, rngs, moving, self.__stragglers.slots if self.__stragglers else ())
        move = self._draw(self._slot.get(samples).shape[1], rngs[0])
        for slot in moving:
            samples = slot.put(samples, self._move(slot.get(samples).swapaxes(0, 1), move, slot).swapaxes(0, 1))
        return samples

    def _prepare_aligned(self, slot: Operand) -> Field:
        return slot.field

    def _may_pad(self, slot: Operand) -> bool:
        return False

    def _draw(self, length: int, rng: np.random.Generator) -> Any:
        return None

    def _move(self, values: Any, move: Any, slot: Operand) -> Any:
        raise NotImplementedError


def _suspicion(slot: Operand, series: Operand) -> Suspicion | None:
    field, categories = slot.field, slot.field.meta.get("categories")
    is_one_label = slot.kind == "one_hot" and len(field.shape) == 1
    is_another_strand = categories is not None and categories == series.field.meta.get("categories")
    if not field.shape or field.shape[0] == 1 or is_one_label or is_another_strand:
        return None
    return Suspicion(
        f"{slot.user} moves {series} but not {slot}, which has as many steps. If it has a value for each step, "
        f"pass aligned=[{slot.key!r}]; if not, aligned=[].",
        axes=1,
    )
