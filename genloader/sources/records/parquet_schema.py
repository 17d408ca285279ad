"""A Parquet file's columns by name, and the field that holds each."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from genloader.errors import brief
from genloader.extras import require
from genloader.sources.records.patterns import Location, bad_location
from genloader.spec.field import Field

Keys = tuple[str, ...]  # a column's name, and then those of fields within its structs

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")  # which pandas adds


class Leaf(NamedTuple):
    """A column, or a field at the bottom of its structs. It has the axes of all the lists around it."""

    keys: Keys
    shape: tuple[int | None, ...]
    kind: Any

    @property
    def is_binary(self) -> bool:
        return "binary" in str(self.kind).partition("<")[0]


class Schema:
    def __init__(self, path: Location, arrow_schema: Any) -> None:
        self._path, self._names, self._leaves = path, arrow_schema.names, list(_leaves(arrow_schema, (), ()))
        self._by_name: dict[str, tuple[Keys, list[Leaf]]] = {}
        for leaf in sorted(self._leaves, key=lambda leaf: len(leaf.keys) > 1):  # a column's own name may have dots
            for keys in (leaf.keys[:depth] for depth in range(1, len(leaf.keys) + 1)):
                owner, leaves = self._by_name.setdefault(".".join(keys), (keys, []))
                leaves += [leaf] * (owner == keys)

    def default_names(self) -> list[str]:
        return [name for name in self._names if not _UNNAMED_INDEX.fullmatch(name)]

    def find(self, name: str) -> tuple[Keys, list[Leaf]]:
        """What a name such as `image` or `image.bytes` stands for, and the leaves under it."""
        if name not in self._by_name:
            names = ", ".join(brief(".".join(leaf.keys)) for leaf in self._leaves[:100])
            hint = ", as a partition's is only in its folder's name" * (f"{name}=" in str(self._path))
            raise bad_location(self._path, f"there is no column {brief(name)}{hint}. The columns are {names}")
        keys, leaves = self._by_name[name]
        if len({leaf.keys for leaf in leaves}) < len(leaves):
            raise bad_location(self._path, f"several columns are named {brief(name)}")
        return keys, leaves

    def field(self, leaf: Leaf) -> Field:
        types, kind = require("pyarrow.types", "parquet"), leaf.kind
        if types.is_boolean(kind) or types.is_integer(kind):
            return Field(leaf.shape, str(kind))
        if types.is_floating(kind):
            return Field(leaf.shape, f"float{kind.bit_width}")
        if types.is_decimal(kind):  # Warehouses export their integers, and so their ids, as these.
            return Field(leaf.shape, "float64" if kind.scale else "int64")
        if types.is_temporal(kind):
            return Field(leaf.shape, "int64", meta={"unit": getattr(kind, "unit", "D" if kind == "date32" else "ms")})
        if leaf.is_binary or "string" in str(kind).partition("<")[0]:
            return Field(leaf.shape, "string")
        cause = "has only nulls, and so no type" if types.is_null(kind) else f"is {kind}, which no array holds"
        raise bad_location(self._path, f"column {brief('.'.join(leaf.keys))} {cause}. Name the others with columns=")

    def matching(self, keys: Keys, declared: Field) -> Leaf:
        """The leaf, if it can be read as the first file's was. Whether each number fits is checked as it is read."""
        leaf = self.find(".".join(keys))[1][0]
        if leaf.keys == keys and leaf.kind == "null" and len(leaf.shape) <= len(declared.shape):
            return leaf
        if leaf.keys != keys or _form(self.field(leaf)) != _form(declared):
            found, first = (f"{one} {one.meta.get('unit', '')}".strip() for one in (self.field(leaf), declared))
            raise bad_location(self._path, f"column {brief('.'.join(keys))} is {found}, but in the first file {first}")
        return leaf


def is_list(kind: Any) -> bool:
    return "List" in type(kind).__name__


def _form(field: Field) -> tuple:
    return len(field.shape), field.dtype == "string", field.meta


def _leaves(fields: Any, keys: Keys, shape: tuple) -> Iterator[Leaf]:
    pa = require("pyarrow", "parquet")
    for field in fields:
        kind, axes = field.type, shape
        while True:
            if isinstance(kind, pa.BaseExtensionType):
                kind = kind.storage_type
            elif pa.types.is_dictionary(kind):
                kind = kind.value_type
            elif is_list(kind):
                kind, axes = kind.value_type, (*axes, getattr(kind, "list_size", None))
            else:
                break
        inner = (*keys, field.name)
        yield from _leaves(kind, inner, axes) if pa.types.is_struct(kind) else [Leaf(inner, axes, kind)]
