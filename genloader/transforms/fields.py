"""Finds the field that a transform acts on, and swaps its value in a sample."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from genloader.arguments import number
from genloader.errors import SignatureError, brief
from genloader.pipeline.transform import Transform
from genloader.spec.signature import Field

Key = int | str | Sequence[int | str]  # a position, a key, or a path of them


@dataclasses.dataclass(frozen=True)
class Slot:
    """The place of one field in a signature, and so in each sample. `user` names the transform, for errors."""

    path: tuple[int | str, ...]
    field: Field
    user: str

    def __str__(self) -> str:
        return "sample" + "".join(f"[{key!r}]" for key in self.path)

    @property
    def kind(self) -> str | None:
        return self.field.meta.get("kind")

    def holds(self, kinds: str) -> bool:
        """Whether the dtype is of one of NumPy's kinds, such as "f" for floats."""
        return self.field.dtype != "string" and np.dtype(self.field.dtype).kind in kinds

    def require(self, suits: object, wanted: str, fix: str = "Name another field with field=.") -> None:
        if not suits:
            marked = f", marked as {self.kind}" if self.kind else ""
            raise SignatureError(f"{self.user} needs {wanted}, but {self} is {self.field}{marked}. {fix}")

    def get(self, sample: Any) -> Any:
        for key in self.path:
            sample = sample[key]
        return sample

    def get_single(self, sample: Any) -> Any:
        """As `get`, but refuses a batch, whose first axis would be taken for time or height."""
        value = self.get(sample)
        if getattr(value, "ndim", 0) > len(self.field.shape):
            raise SignatureError(f"{self.user} acts on single samples. Pass it to pipe(), not to batch_transforms.")
        return value

    def get_batch(self, batch: Any) -> np.ndarray:
        value = self.get(batch)
        if np.ndim(value) <= len(self.field.shape):
            raise SignatureError(f"{self.user} acts on whole batches. Pass it to batch_transforms, not to pipe().")
        return value

    def put(self, sample: Any, value: Any) -> Any:
        """A new sample, or signature, with the value in this place."""
        return _replaced(sample, self.path, value)


def _replaced(tree: Any, path: tuple, value: Any) -> Any:
    if not path:
        return value
    parts = dict(tree) if isinstance(tree, dict) else list(tree)
    parts[path[0]] = _replaced(parts[path[0]], path[1:], value)
    if isinstance(parts, dict):
        return parts
    return tuple(parts) if type(tree) in (tuple, list) else type(tree)(*parts)


def all_slots(user: Transform, signature: Any, path: tuple = ()) -> Iterator[Slot]:
    if isinstance(signature, Field):
        yield Slot(path, signature, type(user).__name__)
    else:
        for key, part in signature.items() if isinstance(signature, dict) else enumerate(signature):
            yield from all_slots(user, part, (*path, key))


def find_slot(user: Transform, signature: Any, key: Key | None) -> Slot:
    """The field that `key` names, or the first one. A name may be at any depth, if only one field has it."""
    slots = list(all_slots(user, signature))
    if key is None or (isinstance(signature, Field) and key == 0):
        return slots[0]
    path = _resolved(signature, key if isinstance(key, tuple | list) else [key])
    found = [slot for slot in slots if slot.path == path]
    if not found and isinstance(key, str):
        found = [slot for slot in slots if slot.path[-1:] == (key,)]
    if len(found) != 1:
        names = ", ".join(repr(slot.path[0] if len(slot.path) == 1 else slot.path or 0) for slot in slots)
        raise SignatureError(f"{slots[0].user}: {brief(key)} does not name one field. The fields are {names}.")
    return found[0]


def _resolved(tree: Any, keys: Sequence) -> tuple | None:
    """The path with negative positions and the names of named tuples made positions. None if it leads nowhere."""
    path = []
    for key in keys:
        if key in getattr(tree, "_fields", ()):
            key = tree._fields.index(key)
        if isinstance(tree, tuple) and isinstance(key, int) and -len(tree) <= key < len(tree):
            key %= len(tree)
        elif not (isinstance(tree, dict) and key in tree):
            return None
        path.append(key)
        tree = tree[key]
    return tuple(path)


class FieldTransform(Transform):
    """Changes one field of each sample, with probability `p`. Subclasses write `_prepare` and `_change`."""

    _suits_batches = False

    def __init__(self, field: Key | None, p: float = 1.0) -> None:
        self.field, self.p = field, number("p", p, 0, 1)

    def output_signature(self, signature: Any) -> Any:
        self._slot = find_slot(self, signature, self.field)
        return self._slot.put(signature, self._prepare(self._slot))

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        value = self._slot.get(sample) if self._suits_batches else self._slot.get_single(sample)
        if self.p < 1 and rng.random() >= self.p:
            return sample
        return self._slot.put(sample, self._change(value, rng))

    def _prepare(self, slot: Slot) -> Field:
        """Checks the field, works out once what every sample needs, and returns the field after this step."""
        raise NotImplementedError

    def _change(self, value: Any, rng: np.random.Generator) -> Any:
        raise NotImplementedError
