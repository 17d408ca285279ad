"""Fields that have a value for each box or keypoint, such as labels, and what happens to them in a move.

The rules are settled when the pipe is built:

- A field follows boxes or keypoints if `aligned=` names it, or if its meta has them as `aligned_with`. A step marks
  the fields that it names. The `"labels"`, the instance masks and each object's keypoints in the boxes' own dict need
  no naming.
- Where a box vanishes, such a field gets its pad. A field of one number for each box gets the pad -1 in place of 0,
  because 0 is a class. Where a mirror makes keypoints change places, so do their values.
- A step that may do either refuses any other field with as many rows, unless `aligned=` is given. Then it stays.
"""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from genloader.arguments import require
from genloader.errors import SignatureError
from genloader.transforms.fields import Operand, aligned_by_mark, all_operands, find_operand, may_be_equal
from genloader.transforms.image.coordinates import has_area, no_label

Pairs = Sequence[Sequence[int]]  # the numbers of the keypoints that change places in a mirror


class Aligned(NamedTuple):
    """A field, and the boxes or keypoints for each of which it has a value."""

    slot: Operand
    leader: Operand

    def values(self, sample: Any) -> np.ndarray:
        values, rows = np.asarray(self.slot.get(sample)), self.leader.get(sample).shape[:-1]
        if values.shape[: len(rows)] != rows:
            raise ValueError(
                f"{self.slot.step}: {self.slot} has the shape {values.shape}, but {self.leader} has {rows} rows. "
                'Check aligned=. If the two fields are unrelated, declare the first with meta={"aligned_with": None}.'
            )
        return values


def belongs_to_boxes(slot: Operand, boxes: Operand) -> bool:
    """Whether a field in the boxes' own dict holds their `"labels"`, masks or keypoints, as `Coco` has them."""
    has_objects = slot.kind in ("instance_masks", "keypoints") and len(slot.field.shape) == 3
    if not (slot.path[-1:] == ("labels",) or (has_objects and slot.name)) or "aligned_with" in slot.field.meta:
        return False
    is_beside = slot.path[:-1] == boxes.path[:-1]
    return is_beside and len(boxes.field.shape) == 2 and slot.field.shape[:1] == boxes.field.shape[:1]


def may_describe_rows(slot: Operand, leader: Operand) -> bool:
    """Whether a field could have a value for each box or keypoint of `leader`."""
    rows = leader.field.shape[:-1]
    if not rows or slot.field.shape[: len(rows)] != rows:
        return False
    if slot.kind == "one_hot":
        return len(slot.field.shape) > len(rows)  # its last axis holds the classes
    if "kind" in slot.field.meta:
        return slot.kind in ("label", "boxes", "keypoints", "instance_masks")
    comes_first = not any(slot.path) and len(slot.field.shape) > 1  # where the image is
    return slot.likely_kind != "image" and not comes_first


def find_aligned(step: Any, signature: Any, boxes: list[Operand], keypoints: list[Operand]) -> list[Aligned]:
    """The fields that follow boxes or keypoints without being named: by their mark, or by lying beside the boxes."""
    found = []
    for leader in *boxes, *keypoints:
        for slot in aligned_by_mark(step, signature, [leader]):
            fix = 'If they are unrelated, declare it with meta={"aligned_with": None}.'
            slot.require(_fits(slot, leader), f"a value for each row of {leader}, a {leader.field}", fix)
            found.append(Aligned(slot, leader))
    for leader in boxes:
        if len(boxes) == 1 or leader.name == "boxes":
            found += [Aligned(slot, leader) for slot in all_operands(step, signature) if belongs_to_boxes(slot, leader)]
    return found


def named_aligned(step: Any, signature: Any, changing: list[Operand], leaders: list[Operand]) -> list[Aligned]:
    """The fields in `aligned=`, each with the leaders that it fits. Those whose rows this step changes come first."""
    found = []
    for slot in (find_operand(step, signature, key) for key in step.aligned or ()):
        fitting = [leader for leader in leaders if leader != slot and _fits(slot, leader)]
        slot.require(fitting, "a value for each box or keypoint in aligned=", "Check aligned=, boxes= and keypoints=.")
        fitting = [leader for leader in fitting if leader in changing] or fitting
        if owner := slot.linked(signature, "aligned_with"):
            fitting = [one for one in fitting if one.path == owner.path or not _are_rivals(one, owner)]
        if len({len(leader.field.shape) for leader in fitting}) < len(fitting):
            raise SignatureError(
                f"{slot.step} cannot tell whether {slot} has a value for each row of {fitting[0]} or of {fitting[1]}. "
                f'Declare it with the right one in its meta, as in meta={{"aligned_with": {fitting[0].key!r}}}.'
            )
        found += [Aligned(slot, leader) for leader in fitting]
    return found


def refuse_if_unaligned(signature: Any, slot: Operand, leader: Operand, change: str) -> None:
    """Raises if a field that does not follow `leader` might have to. `change` says what happens to the leader."""
    owner = slot.linked(signature, "aligned_with")
    is_declared_unrelated = "aligned_with" in slot.field.meta and slot.field.meta["aligned_with"] is None
    is_settled = is_declared_unrelated or (owner and _are_rivals(leader, owner))
    if not is_settled and may_describe_rows(slot, leader):
        raise SignatureError(
            f"{slot.step} {change} of {leader}, but was not told whether {slot}, a {slot.field}, has a value for "
            f"each of them. If it has, pass aligned=[{slot.key!r}]. If not, pass aligned=[]."
        )


def _fits(slot: Operand, leader: Operand) -> bool:
    rows = leader.field.shape[:-1]
    return len(slot.field.shape) >= len(rows) and may_be_equal(slot.field.shape, rows)


def _are_rivals(leader: Any, other: Any) -> bool:
    """Whether a field can follow only one of the two. It can follow both boxes and the keypoints of each box."""
    return len(leader.field.shape) == len(other.field.shape)


def ready_for_losses(aligned: Aligned) -> Aligned:
    """The same pair, with a pad and a dtype for the field that can tell a lost label from a real one."""
    slot, field = aligned.slot, aligned.slot.field
    has_one_value = set(field.shape[len(aligned.leader.field.shape) - 1 :]) <= {1}
    if not (has_one_value and slot.holds("iuf") and slot.kind in (None, "label")) or field.pad:
        return aligned
    pad = no_label(field)
    dtype = "int64" if pad and slot.holds("u") else field.dtype
    return Aligned(replace(slot, field=replace(field, dtype=dtype, pad=pad)), aligned.leader)


def without_vanished(aligned: Aligned, sample: Any) -> Any:
    """The field's values, with its pad for each box that has no area."""
    values, is_gone = aligned.values(sample), ~has_area(aligned.leader.get(sample))
    if is_gone.any():
        # Labels that were unsigned have a signed dtype from here on.
        values = values.astype(aligned.slot.field.dtype) if aligned.slot.holds("i") else values.copy()
        values[is_gone] = aligned.slot.field.pad
    return values[()]


def index_pairs(name: str, value: Any) -> list[tuple[int, int]]:
    wanted = "a list of pairs of keypoints' numbers, such as [(1, 2), (3, 4)], with no number twice"
    are_pairs = np.iterable(value) and all(np.iterable(pair) and len(list(pair)) == 2 for pair in value)
    require(are_pairs and not isinstance(value, str), name, wanted, value)
    numbers = [number for pair in value for number in pair]
    are_indices = all(isinstance(number, Integral) and int(number) >= 0 for number in numbers)
    require(are_indices and len(set(numbers)) == len(numbers), name, wanted, value)
    return [(int(first), int(second)) for first, second in value]


def keypoints_to_swap(step: Any, keypoints: list[Operand]) -> list[Operand]:
    """The fields whose points change places, for a step that mirrors and has the attribute `swap`."""
    several = [slot for slot in keypoints if slot.field.shape[-2:-1] not in ((), (0,), (1,))]
    if step.swap is None and several:
        raise SignatureError(
            f"{several[0].step} mirrors the keypoints in {several[0]}, which turns a left eye or hand into a right "
            "one. Pass the pairs of points that change places, as in swap=[(1, 2), (3, 4)], or swap=[] for none."
        )
    if not step.swap:
        return []
    if not several:
        raise SignatureError(
            f"{type(step).__name__} has swap=, but moves no field of several keypoints. Check keypoints=."
        )
    last = max(map(max, step.swap))
    for slot in several:
        count = slot.field.shape[-2]
        slot.require(count is None or last < count, f"a keypoint number {last}", "The numbers in swap= start at 0.")
    return several


def swapped(values: np.ndarray, pairs: Pairs, axis: int, keypoints: Operand) -> np.ndarray:
    """The values, with each pair exchanged along the axis that counts the keypoints."""
    order = np.arange(values.shape[axis])
    if not len(order):
        return values
    if (last := max(map(max, pairs))) >= len(order):
        raise ValueError(f"{keypoints.step}: swap= names keypoint {last}, but {keypoints} has only {len(order)}.")
    for first, second in pairs:
        order[first], order[second] = second, first
    return values.take(order, axis)
