"""Parquet files, and folders of them that make up a table."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from genloader.errors import brief
from genloader.pipeline.failures import Failed
from genloader.sources.columns import Columns, FloatType, blurred_columns, float_type, needs_float64, shaped
from genloader.sources.files import ACCESS_ERRORS, LocatedBytes, Location, bad_file
from genloader.sources.records.arrow import Keys, Leaf, ParquetFile, Schema, open_parquet, plain_values, read_column
from genloader.sources.records.blocks import BadRecord, Missing, cast_exactly, checked_missing, fill_for, sift_rows
from genloader.sources.records.index import ENTRY
from genloader.sources.records.items import RecordFile
from genloader.sources.records.packed_rows import TableSource, head_type, is_plain
from genloader.sources.records.pieces import REQUEST_BYTES, Paths, Piece, parts_of
from genloader.spec.field import Field

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_PARTITION_TYPES = {  # A value with leading zeros, such as a postcode, stays text.
    "int64": re.compile(r"-?(0|[1-9][0-9]{0,17})"),
    "float64": re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+([eE][-+]?[0-9]+)?)?"),
    "bool": re.compile("true|false", re.IGNORECASE),
}
_DOUBLE = Field((), "float64")


class _Part(NamedTuple):
    """How one field of the signature is made: from one leaf of the schema, or as a vector of several."""

    leaves: list[Keys]
    read_as: Field
    is_vector: bool


class Parquet(TableSource):
    """Each row of some Parquet files, with the signature from the first file's schema.

    By default a sample is a dict of all columns. A list gets a free axis, and a struct becomes a dict. A folder is a
    table, whose `key=value` folders give further columns.

    Args:
        paths: A file, a folder, a glob, a range such as `"part-{000..099}.parquet"`, an fsspec URL, or a list of those.
        columns: The parts of the sample, such as `["image.bytes", "label"]`. A part is a column's name, a list of
            columns of numbers to make one vector of, or a dict of those two. No other columns are read.
        missing: What fills a null: one value for every column that can hold it, or a dict of values by column.
            Otherwise a null is an error.
        dtype: The type of vectors. By default it is float32, and values that float32 cannot tell apart, such as time
            stamps or ids, are an error.
        stream: Whether to read a row group at a time, with no index. By default only URLs are read so.
        storage_options: What fsspec needs to reach the URLs, such as credentials.
    """

    _reads_folders = True

    def __init__(
        self,
        paths: Paths,
        columns: Columns | None = None,
        *,
        missing: Missing | None = None,
        dtype: FloatType | None = None,
        stream: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.columns, self.missing, self.dtype = columns, checked_missing(missing), float_type(dtype)
        super().__init__(paths, stream, storage_options)
        first = next(self._whole_files())
        self._partition_types = _partition_types(self._files()) if _partitions_in(first.path) else {}
        with self._opened(first) as file:
            schema = file.schema
        single, vector = functools.partial(self._add_column, first, schema), functools.partial(self._add_vector, schema)
        self._leaves: dict[Keys, Field] = {}  # the columns that are read, as the first file has them
        self._parts: list[_Part] = []
        if columns is None:
            # The folders that `paths` spells out lie above the table, and may be named like partitions by chance.
            above = schema.partitions & _partitions_in(self.paths[0], is_pattern=True).keys()
            self._declare_samples({name: single(name) for name in schema.default_names() if name not in above})
        else:
            self._declare_samples(shaped(columns, single, vector))
        self._fills = self._chosen_fills(schema)
        if dtype is None:
            self._check_precision(first)

    def count(self, item: Any) -> int | None:
        if not isinstance(item, Piece):
            return 1
        return None if item.stop is None else item.stop - item.start

    def _pieces(self) -> list[Piece]:
        return list(itertools.chain.from_iterable(self._for_each_file(self._row_groups)))

    def _opened(self, piece: Piece, may_remember: bool = False) -> contextlib.AbstractContextManager[ParquetFile]:
        texts = _partitions_in(piece.path)
        types = {name: kind for name, kind in self._partition_types.items() if name in texts}
        partitions = tuple((name, kind, _partition_value(texts[name], kind)) for name, kind in types.items())
        # Arrow asks for just the ranges that it needs, so reading ahead would fetch most bytes many times.
        file = self._open(piece, 1 if piece.is_seekable else REQUEST_BYTES)
        return open_parquet(piece, file, partitions, may_remember)

    def _recipe(self) -> str:
        return ascii(("parquet", self._parts, self._fills, self._partition_types, self.dtype))

    def _bytes_needed(self, file: Piece) -> int:
        fields = self._fields
        varying = {part.leaves[0][0] for part, field in zip(self._parts, fields) if not is_plain(field)}
        with contextlib.suppress(ValueError):  # Damage is for the file's own item to report.
            if file.is_seekable:
                with self._opened(file, may_remember=True) as opened:
                    return opened.bounds[-1] * (ENTRY.size + head_type(fields).itemsize) + opened.stored_bytes(varying)
        return file.size or 0

    def _column_names(self, file: Piece) -> list[str]:
        with self._opened(file, may_remember=True) as opened:
            return opened.schema.all_names()

    def _values(self, file: RecordFile, length: int, name: str) -> Iterator[Any]:
        with self._opened(file.piece, may_remember=True) as opened:
            keys, _ = opened.schema.find(name)
            for batch in opened.batches(0, None, [keys]):
                yield from plain_values(batch, keys)

    def _vector_size(self, first: Piece, leaf: Leaf) -> int | None:
        """The size of the first row's Spark vector. The schema does not have it, and a model needs it."""
        with contextlib.suppress(ValueError, BadRecord, StopIteration), self._opened(first) as file:
            batch = next(file.batches(0, None, [leaf.keys])).slice(0, 1)
            return len(read_column(batch, leaf.keys, Field((None,), "float64"), None)[0]) or None
        return None

    def _add_column(self, first: Piece, schema: Schema, name: str) -> Any:
        """Adds a column to those that are read. Returns its field or, for a struct, nested dicts of fields."""
        tree: dict = {}
        keys, leaves = schema.find(name)
        for leaf in leaves:
            *outer, last = leaf.keys[len(keys) - 1 :]
            node = tree
            for key in outer:
                node = node.setdefault(key, {})
            if leaf.is_spark_vector and len(leaf.shape) == 1:
                leaf = leaf._replace(shape=(self._vector_size(first, leaf),))
            node[last] = self._leaves[leaf.keys] = schema.field(leaf)
            self._parts.append(_Part([leaf.keys], node[last], is_vector=False))
        return tree[keys[-1]]

    def _add_vector(self, schema: Schema, names: list[str]) -> Field:
        leaves = [leaf for name in names for leaf in schema.find(name)[1]]
        fields = {leaf.keys: schema.field(leaf) for leaf in leaves}
        self._leaves |= fields
        if any(field.shape or field.dtype == "string" for field in fields.values()):
            raise ValueError(f"A list inside columns makes a vector, so it must name columns of numbers; got {names}.")
        # Integers that are read as float64 are later rounded like any float, which only a chosen dtype allows.
        read_as = _DOUBLE if self.dtype else Field((), "float32")
        self._parts.append(_Part([leaf.keys for leaf in leaves], read_as, is_vector=True))
        return Field((len(leaves),), self.dtype or "float32")

    def _fills_by_column(self) -> dict[str, Any]:
        """What `missing` gives for each column, for a `Preprocessor` to fill the gaps of new rows with."""
        return {".".join(keys): fill for keys, fill in self._fills.items()}

    def _chosen_fills(self, schema: Schema) -> dict[Keys, Any]:
        """What `missing` gives for each leaf."""
        if not isinstance(self.missing, Mapping):
            return dict.fromkeys(self._leaves, self.missing)
        fills = {leaf.keys: fill for name, fill in self.missing.items() for leaf in schema.find(name)[1]}
        for keys, field in ((keys, field) for leaves, field, _ in self._parts for keys in leaves if keys in fills):
            if fill_for(fills[keys], field) is None:
                raise ValueError(f"missing gives {brief(fills[keys])} for {brief('.'.join(keys))}, which is {field}.")
        return fills

    def _check_precision(self, first: Piece) -> None:
        """Refuses a float64 column of a vector whose first values float32 cannot tell apart."""
        in_vectors = (keys for leaves, _, is_vector in self._parts if is_vector for keys in leaves)
        if not (doubles := [keys for keys in in_vectors if self._leaves[keys].dtype == "float64"]):
            return
        try:
            with self._opened(first) as file:
                batch = next(file.batches(0, None, doubles))
                values = np.stack([read_column(batch, keys, _DOUBLE, np.nan) for keys in doubles], axis=1)
        except (ValueError, BadRecord, StopIteration):  # Rows that cannot be read are for their item to report.
            return
        if blurred := blurred_columns(values):
            raise bad_file(first.path, needs_float64(".".join(doubles[blurred[0]])))

    def _row_groups(self, whole: Piece) -> list[Piece]:
        try:
            with self._opened(whole) as file:
                spans = itertools.pairwise(file.bounds if whole.is_seekable else [0, file.bounds[-1]])
        except ACCESS_ERRORS:
            raise
        except ValueError:  # It fails again as an item of its own, which can be skipped.
            return [whole]
        return [whole._replace(start=start, stop=stop) for start, stop in spans if stop > start]

    def _blocks(self, piece: Piece) -> Iterator[list | Failed]:
        error_of = functools.partial(self._bad_record, piece)
        with self._opened(piece, may_remember=True) as file:
            binary = {keys for keys, field in self._leaves.items() if file.schema.matching(keys, field).is_binary}
            rows = range(piece.start)
            for batch in file.batches(piece.start, piece.stop, self._leaves):
                rows = range(rows.stop, rows.stop + len(batch))
                yield from sift_rows(rows, functools.partial(self._columns, piece, binary, batch, rows.start), error_of)

    def _columns(self, piece: Piece, binary: set[Keys], batch: Any, first_row: int, rows: range) -> list:
        """The columns of some rows of a batch. Both `first_row`, the batch's own, and `rows` count in the file."""
        batch, columns = batch.slice(rows.start - first_row, len(rows)), list[Any]()
        for leaves, field, is_vector in self._parts:
            read = [read_column(batch, keys, field, fill_for(self._fills.get(keys), field)) for keys in leaves]
            if leaves[0] in binary and not field.shape:
                stored = (data.encode() if type(data) is str else data for data in read[0])  # `missing` may be text
                columns.append([LocatedBytes.of(data, piece.path, f"row {row}") for row, data in zip(rows, stored)])
            elif is_vector:
                columns.append(_vectors(leaves, read, self.dtype or "float32"))
            else:
                columns.append(read[0])
        return columns


def _partitions_in(path: Location, is_pattern: bool = False) -> dict[str, str]:
    """The keys and values in the names of a file's folders or, for a pattern, of those before its first wildcard."""
    parts = parts_of(path)
    folders = itertools.takewhile(lambda part: not re.search(r"[*?\[{]", part), parts) if is_pattern else parts[:-1]
    pairs = (folder.partition("=") for folder in folders)
    return {unquote(key): unquote(value) for key, equals, value in pairs if key and equals and "?" not in key}


def _partition_types(paths: Iterator[Location]) -> dict[str, str]:
    texts: dict[str, set[str]] = {}
    for path in paths:
        for name, text in _partitions_in(path).items():
            texts.setdefault(name, set()).update({text} - {_NULL_PARTITION})
    return {
        name: next((kind for kind, form in _PARTITION_TYPES.items() if all(map(form.fullmatch, found))), "string")
        for name, found in texts.items()
    }


def _partition_value(text: str, kind: str) -> Any:
    """A value that does not suit the type, in a folder that came after the source was made, counts as null."""
    if kind == "string" or text == _NULL_PARTITION:
        return None if text == _NULL_PARTITION else text
    if not _PARTITION_TYPES[kind].fullmatch(text):
        return None
    return text.lower() == "true" if kind == "bool" else int(text) if kind == "int64" else float(text)


def _vectors(leaves: list[Keys], columns: list[np.ndarray], dtype: str) -> np.ndarray:
    try:
        return cast_exactly(np.stack(columns, 1), dtype)
    except BadRecord as bad:
        raise BadRecord(f"the vector of {brief(list(map('.'.join, leaves)))} {bad}") from None
