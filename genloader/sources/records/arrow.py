"""Reads Parquet with Arrow: a file's schema as fields, its row groups as batches, and their columns as arrays."""

import bisect
import contextlib
import functools
import itertools
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from genloader.errors import brief
from genloader.extras import require
from genloader.sources.files import ACCESS_ERRORS, Location, bad_file
from genloader.sources.records.blocks import BadRecord, cast_exactly, column_of
from genloader.sources.records.pieces import Piece
from genloader.spec.field import Field

Keys = tuple[str, ...]  # a column's name, and then those of fields within its structs

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")  # the column that pandas adds for its index

_BLOCK_BYTES, _MOST_BLOCK_ROWS = 2**19, 4096
# With these, Arrow holds about a page of each column at a time, and not a whole row group.
_OPTIONS = {
    "buffer_size": 2**16,
    "pre_buffer": False,
    "page_checksum_verification": True,
    "coerce_int96_timestamp_unit": "us",  # As nanoseconds, Spark's times outside 1677 to 2262 would wrap around.
}


class Leaf(NamedTuple):
    """A column, or a field at the bottom of its structs. It has the axes of all the lists around it."""

    keys: Keys
    shape: tuple[int | None, ...]
    kind: Any  # Arrow's type

    @property
    def is_binary(self) -> bool:
        return "binary" in str(self.kind).partition("<")[0]


class Schema:
    """A file's columns by name, and the field that holds each."""

    def __init__(self, path: Location, arrow_schema: Any) -> None:
        self._path, self._names, self._leaves = path, arrow_schema.names, list(_leaves(arrow_schema, (), ()))
        self._by_name: dict[str, tuple[Keys, list[Leaf]]] = {}
        for leaf in sorted(self._leaves, key=lambda leaf: len(leaf.keys) > 1):  # a column's own name may have dots
            for keys in (leaf.keys[:depth] for depth in range(1, len(leaf.keys) + 1)):
                owner, leaves = self._by_name.setdefault(".".join(keys), (keys, []))
                if owner == keys:
                    leaves.append(leaf)

    def default_names(self) -> list[str]:
        return [name for name in self._names if not _UNNAMED_INDEX.fullmatch(name)]

    def find(self, name: str) -> tuple[Keys, list[Leaf]]:
        """What a name such as `image` or `image.bytes` stands for, and the leaves under it."""
        if name not in self._by_name:
            names = ", ".join(brief(".".join(leaf.keys)) for leaf in self._leaves[:100])
            hint = ", as a partition's is only in its folder's name" if f"{name}=" in str(self._path) else ""
            raise bad_file(self._path, f"there is no column {brief(name)}{hint}. The columns are {names}")
        keys, leaves = self._by_name[name]
        if len({leaf.keys for leaf in leaves}) < len(leaves):
            raise bad_file(self._path, f"several columns are named {brief(name)}")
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
        raise bad_file(self._path, f"column {brief('.'.join(leaf.keys))} {cause}. Name the others with columns=")

    def matching(self, keys: Keys, declared: Field) -> Leaf:
        """The leaf, if it can be read as the first file's was. Whether each number fits is checked as it is read."""
        leaf = self.find(".".join(keys))[1][0]
        if leaf.keys == keys and leaf.kind == "null" and len(leaf.shape) <= len(declared.shape):
            return leaf
        if leaf.keys != keys or _layout(self.field(leaf)) != _layout(declared):
            found, first = (f"{one} {one.meta.get('unit', '')}".strip() for one in (self.field(leaf), declared))
            raise bad_file(self._path, f"column {brief('.'.join(keys))} is {found}, but in the first file {first}")
        return leaf


def _is_list(kind: Any) -> bool:
    return "List" in type(kind).__name__


def _layout(field: Field) -> tuple:
    """What must be the same in every file. The types of numbers may differ."""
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
            elif _is_list(kind):
                kind, axes = kind.value_type, (*axes, getattr(kind, "list_size", None))
            else:
                break
        inner = (*keys, field.name)
        yield from _leaves(kind, inner, axes) if pa.types.is_struct(kind) else [Leaf(inner, axes, kind)]


class ParquetFile:
    """An open file. With `may_remember`, its footer is parsed only once in each process."""

    def __init__(self, piece: Piece, file: BinaryIO, may_remember: bool) -> None:
        known = _footer_of(piece.whole_file()) if may_remember else {}
        parquet = require("pyarrow.parquet", "parquet")
        self._reader = parquet.ParquetFile(file, metadata=known.get("metadata"), **_OPTIONS)
        if not known:
            metadata, schema = self._reader.metadata, Schema(piece.path, self._reader.schema_arrow)
            sizes = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
            known.update(metadata=metadata, schema=schema, bounds=[0, *itertools.accumulate(sizes)])
        self.schema: Schema = known["schema"]
        self.bounds: list[int] = known["bounds"]  # each row group's first row, and then the end

    def batches(self, start: int, stop: int | None, leaves: Iterable[Keys]) -> Iterator[Any]:
        """Arrow's batches of the row groups from one row to another, with only the columns that hold the leaves."""
        columns = list(dict.fromkeys(keys[0] for keys in leaves))
        last = bisect.bisect_left(self.bounds, self.bounds[-1] if stop is None else stop)
        for group in range(bisect.bisect_left(self.bounds, start), last):
            if rows := (facts := self._reader.metadata.row_group(group)).num_rows:
                size = max(1, min(_MOST_BLOCK_ROWS, _BLOCK_BYTES * rows // max(1, facts.total_byte_size)))
                yield from filter(len, self._reader.iter_batches(size, [group], columns, use_threads=False))


@functools.lru_cache(8)
def _footer_of(file: Piece) -> dict[str, Any]:
    """A place to remember a file's footer. Parsing it again for each row group would take quadratic time."""
    return {}


@contextlib.contextmanager
def open_parquet(piece: Piece, file: BinaryIO, may_remember: bool = False) -> Iterator[ParquetFile]:
    """Reads the footer, and closes the file afterwards. Damage becomes a `ValueError` that names the file."""
    pa = require("pyarrow", "parquet")
    with file, contextlib.nullcontext(file) if piece.is_seekable else tempfile.TemporaryFile() as copy:
        if copy is not file:  # The footer comes last, so a stream must be stored first.
            shutil.copyfileobj(file, copy)
        try:
            yield ParquetFile(piece, copy, may_remember)
        except ACCESS_ERRORS:
            raise
        except (pa.ArrowException, OSError) as error:
            raise bad_file(piece.path, f"it is truncated or damaged, or not Parquet ({brief(str(error))})") from None


def fill_for(missing: Any, field: Field) -> Any:
    """`missing` as a value of the field, or None if it cannot be one."""
    if missing is None or (field.dtype == "string") != isinstance(missing, str | bytes):
        return None
    try:
        if field.dtype == "string":
            return missing
        return cast_exactly(np.array([missing]), field.dtype)[0]
    except (BadRecord, TypeError):
        return None


def read_column(batch: Any, keys: Keys, field: Field, fill: Any) -> Any:
    """One leaf of a batch, as a column of a block.

    A null is a bad record if `fill` is None. Otherwise it becomes `fill`, and a null list of free size becomes empty.
    """
    pa, lengths, below = require("pyarrow", "parquet"), list[np.ndarray](), list(keys[1:])
    array = batch.column(keys[0])
    try:
        while True:
            if isinstance(array, pa.ExtensionArray):
                array = array.storage
            elif isinstance(array, pa.DictionaryArray):
                array = array.dictionary_decode()
            elif array.null_count and fill is None:
                example = "''" if field.dtype == "string" else "0"
                raise BadRecord(f"is null. To fill it, pass missing={{{brief('.'.join(keys))}: {example}}}")
            elif isinstance(array, pa.StructArray):
                array = array.flatten()[array.type.get_field_index(below.pop(0))]
            elif _is_list(array.type):
                array = _flatten(array, lengths)
            elif len(lengths) < len(field.shape):  # a file that has only nulls here gives them no type
                array = array.cast(pa.list_(pa.null(), field.shape[len(lengths)] or -1))
            else:
                return column_of(_values(array, field, fill), lengths, field)
    except (BadRecord, pa.ArrowException, UnicodeError) as error:
        cause = error if isinstance(error, BadRecord) else f"is damaged ({error})"
        raise BadRecord(f"column {brief('.'.join(keys))} {cause}") from None


def _flatten(lists: Any, lengths: list[np.ndarray]) -> Any:
    """Returns the elements of all the lists, and appends the lists' lengths to `lengths`."""
    if (size := getattr(lists.type, "list_size", None)) is None:
        lengths.append(_filled(lists.value_lengths(), 0))
        return lists.flatten()
    lengths.append(np.full(len(lists), size))
    if not lists.null_count:
        return lists.flatten()
    is_there = np.repeat(_numbers(lists.is_valid()), size)
    return lists.flatten().take(require("pyarrow", "parquet").array(np.cumsum(is_there) - 1, mask=~is_there))


def _values(array: Any, field: Field, fill: Any) -> np.ndarray:
    types = require("pyarrow.types", "parquet")
    if types.is_temporal(array.type):
        array = array.view(f"int{array.type.bit_width}")
    elif types.is_decimal(array.type) and array.type.scale:
        array = array.cast("string").cast("float64")  # the direct cast is not always the nearest float
    elif types.is_decimal(array.type):
        try:
            array = array.cast("int64")
        except ValueError:
            raise BadRecord("holds a whole number that int64 cannot hold") from None
    return _filled(array, fill, "object" if field.dtype == "string" else field.dtype)


def _filled(array: Any, fill: Any, dtype: str = "int64") -> np.ndarray:
    there = array.drop_null() if array.null_count else array
    if dtype == "object" or not len(there):
        known = np.fromiter(there.to_pylist(), dtype, len(there))
    else:
        known = cast_exactly(_numbers(there), dtype)
    if not array.null_count:
        return known
    values = np.empty(len(array), dtype)
    values.fill(fill)
    values[_numbers(array.is_valid())] = known
    return values


def _numbers(array: Any) -> np.ndarray:
    """Arrow's `to_numpy` would import pandas, which costs each worker half a second and 35 MB."""
    types = require("pyarrow.types", "parquet")
    if types.is_boolean(array.type):
        return _numbers(array.cast("uint8")).view(bool)
    dtype = f"float{array.type.bit_width}" if types.is_floating(array.type) else str(array.type)
    return np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]
