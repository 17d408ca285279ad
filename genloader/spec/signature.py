"""Signatures are trees: tuples and dicts with a `Field` at each leaf. A `Slot` is the place of one field in a tree."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.spec.field import Field

Signature = Any  # a Field or tf.TensorSpec, or tuples and dicts of them
Path = tuple[int | str, ...]

# Stand-ins for sizes that only the data can tell. Default shuffle buffers follow from them, and so does the data.
_ASSUMED_AXIS = 256
_ASSUMED_STRING_BYTES = 256


def branches(node: Any) -> Iterable[tuple[Any, Any]]:
    """Each key or position of a dict or tuple, with what lies there."""
    return node.items() if isinstance(node, Mapping) else enumerate(node)


def rebuilt(node: Any, parts: list) -> Any:
    """A dict or tuple like `node`, with other parts."""
    if isinstance(node, Mapping):
        return dict(zip(node, parts))
    return type(node)(*parts) if hasattr(node, "_fields") else tuple(parts)


def placed_fields(signature: Signature, path: Path = ()) -> Iterator[tuple[Path, Field]]:
    """Each field in declared order, with the keys that lead to it."""
    if isinstance(signature, Field):
        yield path, signature
    else:
        for key, part in branches(signature):
            yield from placed_fields(part, (*path, key))


def map_fields(function: Callable[[Field], Any], signature: Signature) -> Any:
    """The signature's structure with `function(field)` at every leaf, called in declared order."""
    if not isinstance(signature, (tuple, dict, list)):
        return function(signature)
    return rebuilt(signature, [map_fields(function, part) for _, part in branches(signature)])


def name_of(path: Path) -> str:
    return "sample" + "".join(f"[{key!r}]" for key in path)


def named_fields(signature: Signature) -> dict[str, Field]:
    """The fields in declared order, by names such as `sample[0]['mask']`."""
    return {name_of(path): field for path, field in placed_fields(signature)}


def is_tensor_spec(value: Any) -> bool:
    """By name, so that TensorFlow need not be imported to tell."""
    return type(value).__name__ == "TensorSpec" and type(value).__module__.startswith("tensorflow")


def as_fields(signature: Signature) -> Signature:
    """The signature with a `Field` at every leaf, or an error that says what is wrong with it."""
    if isinstance(signature, Field):
        return signature
    if is_tensor_spec(signature):
        return Field(None if signature.shape.rank is None else signature.shape.as_list(), signature.dtype)  # type: ignore[arg-type]
    if isinstance(signature, Mapping | tuple | list) and signature:
        return rebuilt(signature, [as_fields(part) for _, part in branches(signature)])
    raise SignatureError(
        "A signature is a Field or tf.TensorSpec, or tuples and dicts of them, such as "
        f"(Field((28, 28), 'float32'), Field((), 'int64')); found {brief(signature)}."
    )


def batched(signature: Signature) -> Signature:
    """The signature with a free batch axis before each field's own."""
    return map_fields(lambda field: Field((None, *field.shape), field.dtype, field.pad), signature)


def nominal_bytes(signature: Signature) -> int:
    """The size of one sample: exact for fixed shapes of numbers, a fixed guess otherwise."""
    total = 0
    for _, field in placed_fields(signature):
        unit = _ASSUMED_STRING_BYTES if field.dtype == "string" else np.dtype(field.dtype).itemsize
        total += unit * math.prod(_ASSUMED_AXIS if n is None else n for n in field.shape)
    return max(1, total)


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
    if type(tree) is tuple:  # Most steps do this for every sample, and the general way takes three times as long.
        parts: Any = list(tree)
        parts[path[0]] = _replaced(parts[path[0]], path[1:], value)
        return tuple(parts)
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
