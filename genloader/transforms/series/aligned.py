"""A series, and the fields that are aligned with it: those that have a value for each of its steps in time.

The rules are settled when the pipe is built:

- A field moves with the series if `aligned=` names it, or if its meta has the series as `aligned_with`. A step marks
  the arrays that it names. The marked mask of a video, a volume or an image moves with it too.
- Any other field that could be as long as the series, or has several axes, is refused unless `aligned=` or `field=` is
  given. Then it stays.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from genloader.errors import SignatureError
from genloader.spec.field import Field
from genloader.transforms.attributes import Checked, Key, key_list, optional
from genloader.transforms.fields import (
    PICTURES,
    FieldTransform,
    Operand,
    aligned_by_mark,
    all_operands,
    find_operand,
    may_be_equal,
    row_by_row,
)

_KINDS_OVER_TIME = "label", "one_hot", "mask", "signal", "spectrogram", "video"  # another kind is never refused
_LENGTH_ADVICE = 'Check aligned=. To part fields that an earlier step aligned, declare meta={"aligned_with": None}.'


def find_aligned(step: Any, signature: Any, series: Operand) -> list[Operand]:
    """The fields that move with the series, for a step that has the attributes `field` and `aligned`."""
    named = [find_operand(step, signature, key) for key in step.aligned or ()]
    if len({slot.path for slot in (series, *named)}) <= len(named):
        raise SignatureError(f"{series.step}: field= and aligned= must name different fields.")
    aligned = named + aligned_by_mark(step, signature, [series, *named])
    aligned += [slot for slot in _masks_of(step, signature, series) if slot not in aligned]
    lengths: set[int | None] = set()
    for slot in series, *aligned:
        slot.require(slot.field.shape or slot.field.dtype == "string", "text, or an array whose first axis is time")
        lengths.update(set(slot.field.shape[:1]) - {None})
        slot.require(len(lengths) < 2, "aligned fields of one length", _LENGTH_ADVICE)
    if step.field is None and step.aligned is None:
        for slot in all_operands(step, signature):
            if slot != series and slot not in aligned and _may_be_aligned(slot, series):
                raise SignatureError(
                    f"{slot.step} moves or cuts {series}, but was not told whether {slot}, a {slot.field}, has a value "
                    f"for each of its steps. If it has, pass aligned=[{slot.key!r}]. If not, pass aligned=[]."
                )
    return aligned


def _masks_of(step: Any, signature: Any, series: Operand) -> list[Operand]:
    """The marked masks of a series that is a picture: those that belong to it, or all if it is the only picture."""
    slots = all_operands(step, signature)
    pictures = [slot.path for slot in slots if slot.kind in PICTURES]
    masks = []
    for slot in slots:
        if series.kind in PICTURES and slot.kind == "mask" and "aligned_with" not in slot.field.meta:
            owner = slot.linked(signature, "belongs_to")
            possible_owners = [owner.path] if owner else pictures
            if possible_owners == [series.path]:
                masks.append(slot)
    return masks


def _may_be_aligned(slot: Operand, series: Operand) -> bool:
    shape = slot.field.shape
    if series.kind in PICTURES and slot.kind in ("boxes", "keypoints", "volume"):  # It may have a row for each frame.
        return bool(shape) and may_be_equal(shape[:1], series.field.shape)
    if not shape or ("kind" in slot.field.meta and slot.kind not in _KINDS_OVER_TIME):
        return False
    if slot.kind == "one_hot" and len(shape) == 1:  # one label for the whole series
        return False
    if len(shape) > 1:  # it may have time on another axis, or at another rate
        return True
    if series.field.shape[:1] in ((), (None,)) and (series.field.dtype == "string" or series.kind == "one_hot"):
        return shape[0] != 1  # a text has no declared length, even if all texts are equally long
    return shape[0] is None or shape[:1] == series.field.shape[:1]


def mark_aligned(signature: Any, aligned: Sequence[Operand], series_key: Key) -> Any:
    """The signature in which later steps find the aligned arrays. Text is not marked, as only some steps move it."""
    for slot in aligned:
        if slot.field.shape:
            signature = slot.marked(signature, aligned_with=series_key)
    return signature


def require_one_length(sample: Any, series: Operand, aligned: Sequence[Operand]) -> None:
    for slot in aligned:
        if (found := len(slot.get(sample))) != (wanted := len(series.get(sample))):
            raise ValueError(f"{slot.step}: {slot} has {found} steps, but {series} has {wanted}. {_LENGTH_ADVICE}")


class SeriesTransform(FieldTransform):
    """Draws one move along the first axis for each sample, and gives it to the series and the aligned fields."""

    aligned = Checked(optional(key_list))

    def __init__(self, field: Key | None, aligned: Sequence[Key] | None, p: float = 1.0) -> None:
        super().__init__(field, p)
        self.aligned = aligned

    def output_signature(self, signature: Any) -> Any:
        after = super().output_signature(signature)
        self._aligned_slots = find_aligned(self, signature, self._slot)
        for slot in self._aligned_slots:
            after = slot.put(after, self._prepare_aligned(slot))
        for slot in self._slot, *self._aligned_slots:
            if self._may_pad(slot):
                after = slot.padded(after)
        return mark_aligned(after, self._aligned_slots, self._slot.key)

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        series = self._slot.get_single(sample)
        if self._aligned_slots:
            require_one_length(sample, self._slot, self._aligned_slots)
        if self.p < 1 and rng.random() >= self.p:
            return sample
        move = self._draw(len(series), rng)
        for slot in self._aligned_slots:
            sample = slot.put(sample, self._move(slot.get(sample), move, slot))
        return self._slot.put(sample, self._move(series, move, self._slot))

    def _move_block(self, block: Any, rngs: Sequence[np.random.Generator], is_random: bool) -> Any:
        """Moves the rows of a block. If all get the same move, `_move` sees them as channels of a single series."""
        moving = self._slot, *self._aligned_slots
        is_ragged = any(isinstance(slot.get(block), list) for slot in moving)
        if is_random or is_ragged or self.p < 1:
            return row_by_row(self, block, rngs, moving)
        move = self._draw(self._slot.get(block).shape[1], rngs[0])
        for slot in moving:
            block = slot.put(block, self._move(slot.get(block).swapaxes(0, 1), move, slot).swapaxes(0, 1))
        return block

    def _prepare_aligned(self, slot: Operand) -> Field:
        """As `_prepare`, for an aligned field."""
        return slot.field

    def _may_pad(self, slot: Operand) -> bool:
        return False

    def _draw(self, length: int, rng: np.random.Generator) -> Any:
        """The move for a series of this length, in whatever form `_move` takes."""
        return None

    def _move(self, values: Any, move: Any, slot: Operand) -> Any:
        raise NotImplementedError
