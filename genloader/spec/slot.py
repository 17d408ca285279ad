"""The place of one field in a signature: what `field=` means."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.spec.field import Field
from genloader.spec.signature import Path, Signature, as_fields, branches, map_fields, name_of, placed_fields, rebuilt


@dataclasses.dataclass(frozen=True)
class Slot:
    """The place of one field in a signature, and so in each sample. Find it in `output_signature`."""

    path: Path
    """The keys and positions that lead to it."""

    field: Field
    """What is declared there."""

    def __str__(self) -> str:
        return name_of(self.path)

    @staticmethod
    def find(signature: Signature, key: int | str | Sequence[int | str] | None = None) -> "Slot":
        """The field at a position, key or path of them, or else the first. A name that one field has may be nested."""
        slots = Slot.all(signature := as_fields(signature))
        if key is None or (isinstance(signature, Field) and key == 0):
            return slots[0]
        path = _resolved(signature, key if isinstance(key, tuple | list) else [key])
        found = [slot for slot in slots if slot.path == path]
        if not found and isinstance(key, str):
            found = [slot for slot in slots if slot.path[-1:] == (key,)]
        if len(found) != 1:
            names = ", ".join(repr(slot.path[0] if len(slot.path) == 1 else slot.path or 0) for slot in slots)
            raise SignatureError(f"{brief(key)} does not name one field. The fields are {names}.")
        return found[0]

    @staticmethod
    def all(signature: Signature) -> list["Slot"]:
        """Every field, in declared order."""
        return [Slot(path, field) for path, field in placed_fields(as_fields(signature))]

    @staticmethod
    def fill(signature: Signature, values: Iterable[Any]) -> Any:
        """The sample that has these values, in the order of `all`."""
        remaining = iter(values)
        return map_fields(lambda _: next(remaining), signature)

    def get(self, sample: Any) -> Any:
        """The value in this place."""
        for key in self.path:
            sample = sample[key]
        return sample

    def put(self, sample: Any, value: Any) -> Any:
        """A new sample, or signature, with the value in this place."""
        return _replaced(sample, self.path, value)


def _replaced(tree: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    return rebuilt(tree, [_replaced(part, path[1:], value) if key == path[0] else part for key, part in branches(tree)])


def _resolved(tree: Any, keys: Sequence) -> Path | None:
    """The path with negative positions and the names of named tuples made positions. None if it leads nowhere."""
    path = []
    for key in keys:
        if key in getattr(tree, "_fields", ()):
            key = tree._fields.index(key)
        if isinstance(tree, tuple) and isinstance(key, int | np.integer) and -len(tree) <= key < len(tree):
            key = int(key) % len(tree)
        elif not (isinstance(tree, dict) and key in tree):
            return None
        path.append(key)
        tree = tree[key]
    return tuple(path)
