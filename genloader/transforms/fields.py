"""The field that a built-in transform acts on, and the checks that it suits."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from genloader.arguments import number, require
from genloader.errors import GenloaderWarning, SignatureError
from genloader.pipeline.transform import Transform
from genloader.spec.field import Field
from genloader.spec.slot import Slot

Key = int | str | Sequence[int | str]  # a position, a key, or a path of them


@dataclasses.dataclass(frozen=True)
class Operand(Slot):
    """A slot whose errors name the transform that is its `user`."""

    user: str

    @property
    def kind(self) -> str | None:
        return self.field.meta.get("kind")

    @property
    def key(self) -> Key:
        """As the user would name it."""
        return self.path[0] if len(self.path) == 1 else self.path

    @property
    def name(self) -> str:
        """Its key in a dict, in lower case, or nothing."""
        return self.path[-1].lower() if self.path and isinstance(self.path[-1], str) else ""

    def changed(self, signature: Any, **changes: Any) -> Any:
        """The signature with these changes to the field in this place, which keeps its history."""
        field = self.get(signature)
        return self.put(signature, field.becoming(dataclasses.replace(field, **changes)))

    def padded(self, signature: Any) -> Any:
        """The signature, in which a step may have added padding to the field in this place."""
        field = self.get(signature)
        return self.put(signature, field.with_history(field.history.padded()))

    def holds(self, kinds: str) -> bool:
        """Whether the dtype is of one of NumPy's kinds, such as "f" for floats."""
        return self.field.dtype != "string" and np.dtype(self.field.dtype).kind in kinds

    def require(self, suits: object, wanted: str, fix: str = "Name another field with field=.") -> None:
        if not suits:
            marked = f", marked as {self.kind}" if self.kind else ""
            raise SignatureError(f"{self.user} needs {wanted}, but {self} is {self.field}{marked}. {fix}")

    def get_single(self, sample: Any) -> Any:
        """As `get`, but refuses a batch, whose first axis would be taken for time or height."""
        value = self.get(sample)
        if getattr(value, "ndim", 0) > len(self.field.shape):
            raise SignatureError(f"{self.user} acts on single samples. Pass it to pipe(), not to batch_transforms.")
        return value

    def each(self, block: Any, change: Callable[[Any], Any]) -> Any:
        """What a function of a block's column gives. Rows with a free axis go to it one at a time, as blocks."""
        column = self.get(block)
        return [change(row[np.newaxis])[0] for row in column] if isinstance(column, list) else change(column)

    def get_batch(self, batch: Any) -> np.ndarray:
        value = self.get(batch)
        if np.ndim(value) <= len(self.field.shape):
            raise SignatureError(f"{self.user} acts on whole batches. Pass it to batch_transforms, not to pipe().")
        return value


def warn(message: str) -> None:
    """A message must not vary from sample to sample, or it would be shown for each."""
    warnings.warn(message, GenloaderWarning, stacklevel=2)


def key_list(name: str, value: Any) -> list[Key]:
    require(isinstance(value, tuple | list), name, "a list of fields, such as [1]", value)
    return list(value)


def all_operands(user: Transform, signature: Any) -> list[Operand]:
    return [Operand(slot.path, slot.field, type(user).__name__) for slot in Slot.all(signature)]


def find_operand(user: Transform, signature: Any, key: Key | None) -> Operand:
    try:
        slot = Slot.find(signature, key)
    except SignatureError as error:
        raise SignatureError(f"{type(user).__name__}: {error}") from None
    return Operand(slot.path, slot.field, type(user).__name__)


def row_by_row(
    user: Transform, block: Any, rngs: Sequence[np.random.Generator], changed: Sequence[Slot], read: Sequence[Slot]
) -> Any:
    """A block form made of `apply`, which changes some fields, reads some more, and must not touch the rest."""
    rows = []
    for row, rng in enumerate(rngs):
        sample = block
        for slot in *changed, *read:
            sample = slot.put(sample, slot.get(block)[row])
        rows.append(user.apply(sample, rng))
    for slot in changed:
        block = slot.put(block, [slot.get(row) for row in rows])
    return block


class FieldTransform(Transform):
    """Changes one field of each sample, with probability `p`. Subclasses write `_prepare` and `_change`."""

    _suits_batches = False

    def __init__(self, field: Key | None, p: float = 1.0) -> None:
        self.field, self.p = field, number("p", p, 0, 1)

    def output_signature(self, signature: Any) -> Any:
        self._slot = find_operand(self, signature, self.field)
        return self._slot.put(signature, self._slot.field.becoming(self._prepare(self._slot)))

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        value = self._slot.get(sample) if self._suits_batches else self._slot.get_single(sample)
        if self.p < 1 and rng.random() >= self.p:
            return sample
        return self._slot.put(sample, self._change(value, rng))

    def _prepare(self, slot: Operand) -> Field:
        """Checks the field, works out once what every sample needs, and returns the field after this step."""
        raise NotImplementedError

    def _change(self, value: Any, rng: np.random.Generator) -> Any:
        raise NotImplementedError
