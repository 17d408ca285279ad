"""Reads Parquet with Arrow: a file's schema as fields, its row groups as batches, and their columns as arrays."""

import bisect
import contextlib
import functools
import io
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
from genloader.sources.records.remote import RemoteFile
from genloader.spec.field import Field

Keys = tuple[str, ...]  # a column's name, and then those of fields within its structs
Partitions = tuple[tuple[str, str, Any], ...]  # the name, type and value of each column that a file's folders give

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")  # the column that pandas adds for its index

_BLOCK_BYTES, _MOST_BLOCK_ROWS = 2**19, 4096
_SPARK_VECTOR = ["type", "size", "indices", "values"]  # the fields of the struct that holds one
_MOST_VECTOR_VALUES = 2**24
# Behind a URL, a small row group is fetched in few requests, and a large one a part of each column at a time.
_MOST_HELD_BYTES, _JOINED_GAP_BYTES, _REMOTE_BUFFER_BYTES = 2**23, 2**12, 2**20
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
    is_spark_vector: bool = False

    @property
    def is_binary(self) -> bool:
        return "binary" in str(self.kind).partition("<")[0]


class Schema:
    """A file's columns by name, and the field that holds each."""

    def __init__(self, path: Location, arrow_schema: Any, partitions: Iterable[str] = ()) -> None:
        self._path, self._names, self._leaves = path, arrow_schema.names, list(_leaves(arrow_schema, (), ()))
        self.partitions = set(partitions)
        self._by_name: dict[str, tuple[Keys, list[Leaf]]] = {}
        for leaf in sorted(self._leaves, key=lambda leaf: len(leaf.keys) > 1):  # a column's own name may have dots
            for keys in (leaf.keys[:depth] for depth in range(1, len(leaf.keys) + 1)):
                owner, leaves = self._by_name.setdefault(".".join(keys), (keys, []))
                if owner == keys:
                    leaves.append(leaf)
        for leaf in self._leaves:  # The parts of a vector may be named too, as in "features.values".
            if leaf.is_spark_vector:
                for part in _leaves(leaf.kind, leaf.keys, leaf.shape[:-1]):
                    self._by_name.setdefault(".".join(part.keys), (part.keys, [part]))

    def default_names(self) -> list[str]:
        return [name for name in self._names if not _UNNAMED_INDEX.fullmatch(name)]

    def all_names(self) -> list[str]:
        return list(self._by_name)

    def find(self, name: str) -> tuple[Keys, list[Leaf]]:
        """What a name such as `image` or `image.bytes` stands for, and the leaves under it."""
        if name not in self._by_name:
            names = ", ".join(brief(".".join(leaf.keys)) for leaf in self._leaves[:100])
            raise bad_file(self._path, f"there is no column {brief(name)}. The columns are {names}")
        keys, leaves = self._by_name[name]
        if len({leaf.keys for leaf in leaves}) < len(leaves):
            raise bad_file(self._path, f"several columns are named {brief(name)}")
        return keys, leaves

    def field(self, leaf: Leaf) -> Field:
        types, kind = require("pyarrow.types", "parquet"), leaf.kind
        if leaf.is_spark_vector:
            return Field(leaf.shape, "float64")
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


def _is_spark_vector(kind: Any) -> bool:
    is_struct = require("pyarrow.types", "parquet").is_struct(kind)
    return is_struct and [field.name for field in kind] == _SPARK_VECTOR and kind.field("type").type == "int8"


def _tensor_axes(kind: Any) -> list[int]:
    """The stored axes of a tensor, in the order in which it was written."""
    return kind.permutation or list(range(len(kind.shape)))


def _layout(field: Field) -> tuple:
    """What must be the same in every file. The types of numbers may differ."""
    return len(field.shape), field.dtype == "string", field.meta


def _leaves(fields: Any, keys: Keys, shape: tuple) -> Iterator[Leaf]:
    pa = require("pyarrow", "parquet")
    for field in fields:
        kind, axes = field.type, shape
        while True:
            if isinstance(kind, pa.FixedShapeTensorType):
                kind, axes = kind.value_type, (*axes, *(kind.shape[axis] for axis in _tensor_axes(kind)))
            elif isinstance(kind, pa.BaseExtensionType):
                kind = kind.storage_type
            elif pa.types.is_dictionary(kind):
                kind = kind.value_type
            elif _is_list(kind):
                kind, axes = kind.value_type, (*axes, getattr(kind, "list_size", None))
            else:
                break
        inner = (*keys, field.name)
        if _is_spark_vector(kind):
            yield Leaf(inner, (*axes, None), kind, is_spark_vector=True)
        else:
            yield from _leaves(kind, inner, axes) if pa.types.is_struct(kind) else [Leaf(inner, axes, kind)]


class ParquetFile:
    """An open file. With `may_remember`, its footer is parsed only once in each process."""

    def __init__(self, piece: Piece, file: BinaryIO, may_remember: bool, partitions: Partitions) -> None:
        known = _footer_of(piece.whole_file(), partitions) if may_remember else {}
        pa, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
        self._remote = file.raw if isinstance(file, io.BufferedReader) and isinstance(file.raw, RemoteFile) else None
        options = _OPTIONS | ({"buffer_size": _REMOTE_BUFFER_BYTES} if self._remote else {})
        self._reader = parquet.ParquetFile(file, metadata=known.get("metadata"), **options)
        self._partitions = {name: (kind, value) for name, kind, value in partitions}
        if not known:
            metadata, stored = self._reader.metadata, self._reader.schema_arrow
            added = [pa.field(name, kind) for name, kind, _ in partitions if name not in stored.names]
            schema = Schema(piece.path, pa.schema([*stored, *added]), [field.name for field in added])
            sizes = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
            known.update(metadata=metadata, schema=schema, bounds=[0, *itertools.accumulate(sizes)])
        self.schema: Schema = known["schema"]
        self.bounds: list[int] = known["bounds"]  # each row group's first row, and then the end

    def batches(self, start: int, stop: int | None, leaves: Iterable[Keys]) -> Iterator[Any]:
        """Arrow's batches of the row groups from one row to another, with only the columns that hold the leaves."""
        pa, wanted = require("pyarrow", "parquet"), dict.fromkeys(keys[0] for keys in leaves)
        columns = [name for name in wanted if name not in self.schema.partitions]
        constants = {name: self._partitions[name] for name in wanted if name in self.schema.partitions}
        last = bisect.bisect_left(self.bounds, self.bounds[-1] if stop is None else stop)
        for group in range(bisect.bisect_left(self.bounds, start), last):
            if rows := (facts := self._reader.metadata.row_group(group)).num_rows:
                size = max(1, min(_MOST_BLOCK_ROWS, _BLOCK_BYTES * rows // max(1, facts.total_byte_size)))
                if self._remote:
                    self._remote.hold(_ranges_to_hold(facts, set(columns)))
                for batch in filter(len, self._reader.iter_batches(size, [group], columns, use_threads=False)):
                    for name, (kind, value) in constants.items():
                        batch = batch.append_column(name, pa.repeat(pa.scalar(value, kind), len(batch)))
                    yield batch

    def stored_bytes(self, columns: set[str]) -> int:
        """The size of some columns without their compression."""
        groups = map(self._reader.metadata.row_group, range(len(self.bounds) - 1))
        return sum(chunk.total_uncompressed_size for group in groups for chunk in _chunks(group, columns))


def _chunks(group: Any, columns: set[str]) -> Iterator[Any]:
    """Parquet's facts about the parts of a row group that hold these columns."""
    for chunk in map(group.column, range(group.num_columns)):
        if not columns.isdisjoint(itertools.accumulate(chunk.path_in_schema.split("."), "{}.{}".format)):
            yield chunk


def _ranges_to_hold(group: Any, columns: set[str]) -> list[tuple[int, int]]:
    """The bytes of these columns in a row group, with neighbours joined. It is empty if they are too many to hold."""
    spans = []
    for chunk in _chunks(group, columns):
        start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
        spans.append((start, start + chunk.total_compressed_size))
    ranges: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if ranges and start - ranges[-1][1] <= _JOINED_GAP_BYTES:
            start = ranges.pop()[0]
        ranges.append((start, stop))
    return ranges if sum(stop - start for start, stop in ranges) <= _MOST_HELD_BYTES else []


@functools.lru_cache(64)
def _footer_of(file: Piece, partitions: Partitions) -> dict[str, Any]:
    """A place to remember a file's footer. Parsing it again for each row group would take quadratic time."""
    return {}


@contextlib.contextmanager
def open_parquet(
    piece: Piece, file: BinaryIO, partitions: Partitions, may_remember: bool = False
) -> Iterator[ParquetFile]:
    """Reads the footer, and closes the file afterwards. Damage becomes a `ValueError` that names the file."""
    pa = require("pyarrow", "parquet")
    with file, contextlib.nullcontext(file) if piece.is_seekable else tempfile.TemporaryFile() as copy:
        if copy is not file:  # The footer comes last, so a stream must be stored first.
            shutil.copyfileobj(file, copy)
        try:
            yield ParquetFile(piece, copy, may_remember, partitions)
        except ACCESS_ERRORS:
            raise
        except (pa.ArrowException, OSError) as error:
            raise bad_file(piece.path, f"it is truncated or damaged, or not Parquet ({brief(str(error))})") from None


def read_column(batch: Any, keys: Keys, field: Field, fill: Any) -> Any:
    """One leaf of a batch, as a column of a block.

    A null is a bad record if `fill` is None. Otherwise it becomes `fill`, and a null list of free size becomes empty.
    """
    pa, lengths, below = require("pyarrow", "parquet"), list[np.ndarray](), list(keys[1:])
    array = batch.column(keys[0])
    try:
        while True:
            if isinstance(array.type, pa.FixedShapeTensorType) and not (array.null_count and fill is None):
                array = _flatten_tensors(array, lengths)
            elif isinstance(array, pa.ExtensionArray):
                array = array.storage
            elif isinstance(array, pa.DictionaryArray):
                array = array.dictionary_decode()
            elif array.null_count and fill is None:
                example = "''" if field.dtype == "string" else "0"
                raise BadRecord(f"is null. To fill it, pass missing={{{brief('.'.join(keys))}: {example}}}")
            elif not below and _is_spark_vector(array.type):
                array = _flatten_spark_vectors(array, lengths, field.shape[len(lengths)], fill)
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


def plain_values(batch: Any, keys: Keys) -> list:
    """A column, or a field of its structs, as Python's own values. A time is a number, as it is in a sample."""
    pa, array = require("pyarrow", "parquet"), batch.column(keys[0])
    for key in keys[1:]:
        if not isinstance(array, pa.StructArray):
            return [None] * len(batch)
        array = array.flatten()[array.type.get_field_index(key)]
    if pa.types.is_temporal(array.type):
        array = array.view(f"int{array.type.bit_width}")
    values = array.to_pylist()
    if pa.types.is_decimal(array.type):
        return [value if value is None else float(value) if array.type.scale else int(value) for value in values]
    return values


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


def _flatten_tensors(tensors: Any, lengths: list[np.ndarray]) -> Any:
    """As `_flatten`, for each axis of the tensors."""
    values, shape, axes = _flatten(tensors.storage, []), tensors.type.shape, _tensor_axes(tensors.type)
    count = len(tensors)
    for axis in axes:
        lengths.append(np.full(count, shape[axis]))
        count *= shape[axis]
    if axes == sorted(axes):
        return values
    return values.take(np.arange(count).reshape(-1, *shape).transpose(0, *np.add(axes, 1)).ravel())


def _flatten_spark_vectors(vectors: Any, lengths: list[np.ndarray], declared: int | None, fill: Any) -> Any:
    """As `_flatten`. A dense vector has all its values. A sparse one has its size, and values with their places."""
    kinds, sizes, indices, values = vectors.flatten()
    counts, index_counts = _filled(values.value_lengths(), 0), _filled(indices.value_lengths(), 0)
    is_sparse, is_null = _filled(kinds, 1) == 0, ~_numbers(vectors.is_valid())
    sizes = np.where(is_null, declared or 0, np.where(is_sparse, _filled(sizes, 0), counts))
    if (is_wrong := sizes != declared if declared else (sizes < 0) | (sizes > _MOST_VECTOR_VALUES)).any():
        wanted = f"the first row's has {declared:,}" if declared else f"the limit is {_MOST_VECTOR_VALUES:,}"
        raise BadRecord(f"has a vector of {sizes[is_wrong][0]:,} values, but {wanted}")
    rows = np.repeat(np.arange(len(sizes)), counts)
    places = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    if (index_counts != np.where(is_sparse, counts, 0)).any():
        raise BadRecord("has a sparse vector with unequal numbers of indices and values")
    places[is_sparse[rows]] = _filled(indices.flatten(), -1)
    if ((places < 0) | (places >= sizes[rows])).any():
        raise BadRecord("has a sparse vector with an index beyond its size")
    dense = np.repeat(np.where(is_null, fill or 0, 0).astype("float64"), sizes)
    dense[(np.cumsum(sizes) - sizes)[rows] + places] = _filled(values.flatten(), np.nan, "float64")
    lengths.append(sizes)
    pa = require("pyarrow", "parquet")
    return pa.Array.from_buffers(pa.float64(), len(dense), [None, pa.py_buffer(dense)])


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
