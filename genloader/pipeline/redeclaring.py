"""What is still known of the fields after a user's function."""

import dataclasses

from genloader.spec.field import Field
from genloader.spec.history import History
from genloader.spec.signature import Signature, map_fields, placed_fields
from genloader.spec.slot import Slot

_COMPANIONS = "mask", "boxes", "keypoints"


def undeclared(signature: Signature) -> Signature:
    """The signature after a function that was given none."""
    return map_fields(lambda field: field.with_history(_mapped(field.history)), signature)


def redeclared(signature: Signature, declared: Signature) -> Signature:
    """The declared signature, with the marks and histories of the fields that seem to be the same as before."""
    before = dict(placed_fields(signature))
    histories = {path: _mapped(field.history.with_new_pad()) for path, field in before.items()}
    after = {path: _still_marked(field, before.get(path)) for path, field in placed_fields(declared)}
    lost = {mark for history in histories.values() for mark in history.lost_marks}
    lost.update(kind for kind in _COMPANIONS if _count(kind, after) < _count(kind, before))
    fields = []
    for path, field in after.items():
        is_same = path in before and bool(before[path].shape) == bool(field.shape)
        history = histories[path] if is_same else History()
        fields.append(field.with_history(history._replace(lost_marks=tuple(sorted(lost)))))
    return Slot.fill(declared, fields)


def _mapped(history: History) -> History:
    return history.caught_up("scaling")._replace(is_checked=False)


def _still_marked(field: Field, before: Field | None) -> Field:
    """A mask, boxes or keypoints that keep their place and first two axes go on moving with their image."""
    if not (before and before.shape[:2] == field.shape[:2] and before.meta.get("kind") in _COMPANIONS):
        return field
    marks = {key: before.meta[key] for key in ("kind", "box_format") if key in before.meta}
    return dataclasses.replace(field, meta=marks | dict(field.meta))


def _count(kind: str, fields: dict) -> int:
    return sum(field.meta.get("kind") == kind for field in fields.values())
