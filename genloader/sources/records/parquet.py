"""Parquet files, a row group to an item."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from genloader.arguments import require
from genloader.errors import brief
from genloader.pipeline.failures import Failed
from genloader.sources.columns import Columns, FloatType, blurred_columns, float_type, needs_float64, shaped
from genloader.sources.files import LocatedBytes, bad_file
from genloader.sources.records.arrow import Keys, Schema, fill_for, open_parquet, read_column
from genloader.sources.records.blocks import BadRecord, StoredRecords, cast_exactly, sift_rows
from genloader.sources.records.pieces import Paths, Piece
from genloader.spec.field import Field

Fill = bool | int | float | str

_REQUEST_BYTES = 2**20
_DOUBLE = Field((), "float64")


class _Part(NamedTuple):
    """How one field of the signature is made: from one leaf of the schema, or as a vector of several."""

    leaves: list[Keys]
    read_as: Field
    is_vector: bool


class Parquet(StoredRecords):
    """Each row of some Parquet files, with the signature from the first file's schema. An item is a row group.

    By default a sample is a dict of all columns. A list gets a free axis, and a struct becomes a dict.

    Args:
        paths: A path, a glob, a range such as `"part-{000..099}.parquet"`, an fsspec URL, or a list of those.
        columns: The parts of the sample, such as `["image.bytes", "label"]`. A part is a column's name, a list of
            columns of numbers to make one vector of, or a dict of those two. No other columns are read.
        missing: What fills a null: one value for every column that can hold it, or a dict of values by column.
            Otherwise a null is an error.
        dtype: The type of vectors. By default it is float32, and values that float32 cannot tell apart, such as time
            stamps or ids, are an error.
        storage_options: What fsspec needs to reach the URLs, such as credentials.
    """

    def __init__(
        self,
        paths: Paths,
        columns: Columns | None = None,
        *,
        missing: Fill | Mapping[str, Fill] | None = None,
        dtype: FloatType | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        given = missing.values() if isinstance(missing, Mapping) else [] if missing is None else [missing]
        suits = all(isinstance(one, Real | str | bytes | np.bool_) for one in given)
        require(suits, "missing", "a number, a string, or a dict of those by column", missing)
        self.columns, self.missing, self.dtype = columns, missing, float_type(dtype)
        super().__init__(paths, storage_options)
        first = next(self._whole_files())
        with open_parquet(first, self._open(first, _REQUEST_BYTES)) as file:
            schema = file.schema
        single, vector = functools.partial(self._add_column, schema), functools.partial(self._add_vector, schema)
        self._leaves: dict[Keys, Field] = {}  # the columns that are read, as the first file has them
        self._parts: list[_Part] = []
        if columns is None:
            self.signature = {name: single(name) for name in schema.default_names()}
        else:
            self.signature = shaped(columns, single, vector)
        self._fills = self._chosen_fills(schema)
        if dtype is None:
            self._check_precision(first)

    def items(self) -> list[Piece]:
        return list(itertools.chain.from_iterable(self._for_each_file(self._row_groups)))

    def count(self, item: Piece) -> int | None:
        return None if item.stop is None else item.stop - item.start

    def _add_column(self, schema: Schema, name: str) -> Any:
        """Adds a column to those that are read. Returns its field or, for a struct, nested dicts of fields."""
        tree: dict = {}
        keys, leaves = schema.find(name)
        for leaf in leaves:
            *outer, last = leaf.keys[len(keys) - 1 :]
            node = tree
            for key in outer:
                node = node.setdefault(key, {})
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
            with open_parquet(first, self._open(first, _REQUEST_BYTES)) as file:
                batch = next(file.batches(0, None, doubles))
                values = np.stack([read_column(batch, keys, _DOUBLE, np.nan) for keys in doubles], axis=1)
        except (ValueError, BadRecord, StopIteration):  # Rows that cannot be read are for their item to report.
            return
        if blurred := blurred_columns(values):
            raise bad_file(first.path, needs_float64(".".join(doubles[blurred[0]])))

    def _row_groups(self, whole: Piece) -> list[Piece]:
        try:
            with open_parquet(whole, self._open(whole, _REQUEST_BYTES)) as file:
                spans = itertools.pairwise(file.bounds if whole.is_seekable else [0, file.bounds[-1]])
        except ValueError:  # It fails again as an item of its own, which can be skipped.
            return [whole]
        return [whole._replace(start=start, stop=stop) for start, stop in spans if stop > start]

    def _blocks(self, piece: Piece) -> Iterator[list | Failed]:
        def error_of(row: int, cause: str) -> ValueError:
            return ValueError(f"{brief(piece.path)}, row {row}: {cause}.")

        with open_parquet(piece, self._open(piece, _REQUEST_BYTES), may_remember=True) as file:
            binary = {keys for keys, field in self._leaves.items() if file.schema.matching(keys, field).is_binary}
            rows = range(piece.start)
            for batch in file.batches(piece.start, piece.stop, self._leaves):
                rows = range(rows.stop, rows.stop + len(batch))
                yield from sift_rows(rows, functools.partial(self._read, piece, binary, batch, rows.start), error_of)

    def _read(self, piece: Piece, binary: set[Keys], batch: Any, first_row: int, rows: range) -> list:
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


def _vectors(leaves: list[Keys], columns: list[np.ndarray], dtype: str) -> np.ndarray:
    try:
        return cast_exactly(np.stack(columns, 1), dtype)
    except BadRecord as bad:
        raise BadRecord(f"the vector of {brief(list(map('.'.join, leaves)))} {bad}") from None
