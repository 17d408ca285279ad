"""Checks samples against a signature, and takes them apart and puts them together."""

from collections.abc import Mapping, Sequence
from typing import Any

from genloader.errors import SignatureError, brief
from genloader.spec.casting import Mismatch, caster
from genloader.spec.field import Field
from genloader.spec.signature import Path, Signature, branches, name_of, named_fields
from genloader.spec.slot import Slot


class Layout:
    """A signature of `Field`s, prepared for use on every sample. `maker` names who makes them, for errors."""

    def __init__(self, signature: Signature, maker: str) -> None:
        self.signature, self.maker = signature, maker
        self._prefix = f"{maker}: " if maker else ""
        self.names, self.fields = zip(*named_fields(signature).items())
        self._casters = [caster(field) for field in self.fields]
        self._is_plain_tuple = type(signature) is tuple and all(isinstance(part, Field) for part in signature)

    def __reduce__(self) -> tuple:
        return Layout, (self.signature, self.maker)

    def flatten(self, sample: Any) -> list:
        """The sample's values in declared order, each cast to its field."""
        if not (self._is_plain_tuple and type(sample) is tuple and len(sample) == len(self.fields)):
            sample = self._leaves(self.signature, sample, ())
        values = []
        try:
            for cast, value in zip(self._casters, sample):
                values.append(cast(value))
        except Mismatch as mismatch:
            name, field = self.names[len(values)], self.fields[len(values)]
            raise SignatureError(f"{self._prefix}{name} is declared as {field}, but got {mismatch}.") from None
        return values

    def pack(self, values: Sequence) -> Any:
        """The inverse of `flatten`."""
        return tuple(values) if self._is_plain_tuple else Slot.fill(self.signature, values)

    def conform(self, sample: Any) -> Any:
        """The sample with every value cast to its field."""
        return self.pack(self.flatten(sample))

    def _leaves(self, declared: Signature, value: Any, path: Path) -> list:
        if isinstance(declared, Field):
            return [value]
        if isinstance(declared, dict):
            fits = isinstance(value, Mapping) and value.keys() == declared.keys()
        else:
            fits = isinstance(value, tuple | list) and len(value) == len(declared)
        if not fits:
            raise SignatureError(
                f"{self._prefix}{name_of(path)} is declared as {_outline(declared)}, {declared}, "
                f"but got {_outline(value)}. Change the sample or the signature so that they agree."
            )
        return [leaf for key, part in branches(declared) for leaf in self._leaves(part, value[key], (*path, key))]


def _outline(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    if getattr(value, "shape", ()):
        return f"one array of shape {value.shape}"
    if hasattr(value, "__next__"):
        return "a generator (sample() and apply() use `return`; `yield` belongs in generate())"
    return f"{type(value).__name__} {brief(value)}"
