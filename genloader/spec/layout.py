"""Checks samples against a signature, and takes them apart and puts them together."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.spec.casting import Mismatch, caster
from genloader.spec.field import Field
from genloader.spec.signature import Path, Signature, Slot, branches, name_of, named_fields


class Layout:
    """A signature of `Field`s, prepared for use on every sample. `maker` names who makes them, for errors."""

    def __init__(self, signature: Signature, maker: str) -> None:
        self.signature, self.maker = signature, maker
        self._prefix = f"{maker}: " if maker else ""
        self.names, self.fields = zip(*named_fields(signature).items())
        self.is_ragged = any(None in field.shape for field in self.fields)
        self._is_plain_dict = type(signature) is dict and all(isinstance(part, Field) for part in signature.values())
        self._is_plain_tuple = type(signature) is tuple and all(isinstance(part, Field) for part in signature)

    def __reduce__(self) -> tuple:
        return Layout, (self.signature, self.maker)

    @functools.cached_property
    def flatten(self) -> Callable[[Any], list]:
        """Gives a sample's values in declared order, each cast to its field."""
        return _generated_cast(self.signature, self._flattened, is_flat=True)

    @functools.cached_property
    def conform(self) -> Callable[[Any], Any]:
        """Gives the sample with every value cast to its field."""
        return _generated_cast(self.signature, lambda sample: self.pack(self._flattened(sample)), is_flat=False)

    def flatten_many(self, block: Any, size: int | None) -> list:
        """A block's columns, each cast to its field and of so many rows, or else of as many as the first."""
        if type(block) is list and self._may_be_samples(block, size):
            raise SignatureError(
                f"{self._prefix}got a list of samples, or what looks like one. A block is one "
                f"{type(self.signature).__name__}, as a sample is, with all the rows in each field."
            )
        columns = self._cast(self._column_casters, block, "a block of ")
        for name, column in zip(self.names, columns):
            if len(column) != (wanted := len(columns[0]) if size is None else size):
                raise SignatureError(f"{self._prefix}{name} has {len(column)} rows in a block of {wanted}.")
        return columns

    def pack(self, values: Sequence) -> Any:
        """The inverse of `flatten`."""
        if self._is_plain_tuple:
            return tuple(values)
        return dict(zip(self.signature, values)) if self._is_plain_dict else Slot.fill(self.signature, values)

    def _may_be_samples(self, parts: list, size: int | None) -> bool:
        """Tuples count at any size, as k samples of k fields would pass for columns."""
        if isinstance(self.signature, tuple) and parts and all(isinstance(part, tuple) for part in parts):
            return True
        may_be_columns = isinstance(self.signature, tuple) and len(parts) == len(self.signature)
        return not isinstance(self.signature, Field) and not may_be_columns and len(parts) == size

    @functools.cached_property
    def _casters(self) -> list[Callable]:
        return [caster(field) for field in self.fields]

    @functools.cached_property
    def _column_casters(self) -> list[Callable]:
        return [
            functools.partial(_each, cast) if None in field.shape else caster(Field((None, *field.shape), field.dtype))
            for field, cast in zip(self.fields, self._casters)
        ]

    def _flattened(self, sample: Any) -> list:
        return self._cast(self._casters, sample, "")

    def _cast(self, casters: list[Callable], tree: Any, what: str) -> list:
        values = []
        try:
            for cast, value in zip(casters, self._leaves(self.signature, tree, ())):
                values.append(cast(value))
        except Mismatch as mismatch:
            name, field = self.names[len(values)], self.fields[len(values)]
            raise SignatureError(f"{self._prefix}{name} is declared as {what}{field}, but got {mismatch}.") from None
        return values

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


def _each(cast: Callable, rows: Any) -> list:
    if not isinstance(rows, list | tuple | np.ndarray) or not getattr(rows, "ndim", 1):
        raise Mismatch(f"{_outline(rows)}. Give a list with an array for each row")
    return list(map(cast, rows))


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


def _generated_cast(signature: Signature, otherwise: Callable[[Any], Any], *, is_flat: bool) -> Callable[[Any], Any]:
    """Writes out a signature's checks as one function, as `dataclasses` writes `__init__`.

    Every sample is cast after every step, and loops over the fields would cost several times as much as a cheap step.
    The function gives the cast sample, or a flat list of its values. It leaves an unusual or faulty one to `otherwise`.
    """
    names: dict[str, Any] = {"otherwise": otherwise, "ndarray": np.ndarray, "faults": (Mismatch, KeyError)}
    lines: list[str] = []
    leaves: list[str] = []

    def known(value: Any) -> str:
        names[name := f"_{len(names)}"] = value
        return name

    def visit(node: Signature, value: str) -> str:
        if isinstance(node, Field):
            if node.dtype == "string" or None in node.shape:
                is_right = "False"
            elif node.shape:
                dtype = known(np.dtype(node.dtype))
                is_right = f"type({value}) is ndarray and {value}.dtype == {dtype} and {value}.shape == {node.shape}"
            else:
                is_right = f"type({value}) is {known(np.dtype(node.dtype).type)}"
            leaves.append(f"({value} if {is_right} else {known(caster(node))}({value}))")
            return leaves[-1]
        lines.append(f"if type({value}) is not {known(type(node))} or len({value}) != {len(node)}: raise KeyError")
        parts = []
        for number, (key, part) in enumerate(branches(node)):
            lines.append(f"{value}_{number} = {value}[{known(key)}]")
            parts.append(f"{known(key)}: " * isinstance(node, dict) + visit(part, f"{value}_{number}") + ", ")
        listed = "".join(parts)
        return (
            f"{{{listed}}}" if isinstance(node, dict) else f"{known(type(node)) * hasattr(node, '_fields')}({listed})"
        )

    whole = visit(signature, "sample")
    body = "\n        ".join([*lines, f"return [{', '.join(leaves)}]" if is_flat else f"return {whole}"])
    text = (
        f"def cast(sample):\n    try:\n        {body}\n    except faults:\n        pass\n    return otherwise(sample)"
    )
    exec(compile(text, "<genloader signature>", "exec"), names)
    return names["cast"]
