"""What all sources of records share: the two ways to read them.

With an index, each record is an item. With `stream=True`, the items are pieces of files, each read from its start.
"""

import contextlib
import copy
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from genloader.arguments import flag
from genloader.errors import brief
from genloader.pipeline.failures import Failed
from genloader.sources.files import ACCESS_ERRORS, bad_file, compression_of, decompressed
from genloader.sources.records.blocks import BadRecord
from genloader.sources.records.index import Found, Index, NoIndex, Unpacked, build_missing, index_folder
from genloader.sources.records.items import Record, RecordFile, Records, by_file
from genloader.sources.records.pieces import Paths, Piece, StoredFiles
from genloader.spec.block import Block
from genloader.spec.signature import Slot

_VALUES_AT_ONCE = 4096  # A column is read and stored in lists of this length.
_TRIAL_BYTES = 2**18  # The start of a compressed file is unpacked in such steps, to learn how much the file grows.
_MOST_TRIAL_OUTPUT = 2**26


class RecordSource(StoredFiles):
    """The base of the sources whose files hold many records.

    A subclass reads a piece in `_blocks`. For the index it finds a file's records in `_scan`, and makes columns of
    their bytes in `_decode`. Keys such as `stratify="label"` go through `_column_names` and `_values`.
    """

    _ragged_tile = 1024  # Many records are read in one call, as each call opens every file that has one of them.

    def __init__(self, paths: Paths, stream: bool | None, storage_options: Mapping[str, Any] | None) -> None:
        self.stream = None if stream is None else flag("stream", stream)
        super().__init__(paths, storage_options)

    def items(self) -> Sequence:
        if self._is_streamed:
            return self._pieces()
        pieces, recipe, folder = self._listed_files(), self._recipe(), index_folder()
        lengths = build_missing([Index(folder, piece, recipe) for piece in pieces], self._scan, self._bytes_needed)
        if not any(lengths):
            cause = "the file is empty" if pieces[0].size == 0 else "the file has no records"
            raise bad_file(pieces[0].path, cause + (", and no other file has a record" if len(pieces) > 1 else ""))
        columns = _Columns(copy.copy(self))
        for piece, length, end in zip(pieces, lengths, itertools.accumulate(lengths)):
            if length:
                columns.lengths[RecordFile(piece, columns, end - length)] = length
        return Records(list(columns.lengths), np.array([file.first for file in columns.lengths]), range(sum(lengths)))

    def generate(self, item: Any, rng: np.random.Generator) -> Iterator[Any]:
        return self._only_sample(item, rng) if isinstance(item, Record) else self._samples_in(item)

    def sample(self, item: Record, rng: np.random.Generator) -> Any:
        return Slot.fill(self.signature, [column[0] for column in self._read([item])])

    def sample_many(self, items: Sequence[Record], rngs: Sequence[np.random.Generator]) -> Any:
        return Slot.fill(self.signature, self._read(items))

    @property
    def _is_streamed(self) -> bool:
        return any(isinstance(path, str) for path in self.paths) if self.stream is None else self.stream

    def _has_one_sample_each(self) -> bool:
        """A user's own `generate` may yield any number of samples for a record."""
        return not self._is_streamed and type(self).generate is RecordSource.generate

    def _cache_facts(self) -> dict[str, Any]:
        return {"stream": None}  # The items tell the two ways apart.

    def _why_pieces(self) -> str:
        if not self._is_streamed:
            return ""
        return (
            f"{type(self).__name__} is streamed, so its items are pieces of files, which hold unequal numbers of "
            "neighbouring records. Pass stream=False to it, which makes each record an item."
        )

    _why_no_split = _why_pieces

    # Pieces

    def _pieces(self) -> list[Piece]:
        return self._listed_files()

    def _samples_in(self, piece: Piece) -> Iterator[Any]:
        blocks = (
            one if isinstance(one, Failed) else Block(Slot.fill(self.signature, one)) for one in self._blocks(piece)
        )
        return Block.samples(blocks, self.signature)

    def _blocks(self, piece: Piece) -> Iterator[list | Failed]:
        """Blocks of good records, as lists with a column for each field, and a `Failed` for each bad record."""
        raise NotImplementedError

    # Records

    def _recipe(self) -> str:
        """All that decides the contents of an index, besides the file."""
        raise NotImplementedError

    def _scan(self, file: Piece) -> Iterator[Found]:
        """All the records of a file, in order."""
        raise NotImplementedError

    def _decode(self, records: list[bytes], items: Sequence[Record]) -> list:
        """A column for each field, from the bytes that `_scan` found. It may raise `BadRecord`."""
        raise NotImplementedError

    def _bad_record(self, file: Piece, place: int, cause: str) -> ValueError:
        return ValueError(f"{brief(file.path)}, row {place}: {cause}.")

    def _compression(self, file: Piece) -> str | None:
        return compression_of(file.path)

    def _is_in_place(self, file: Piece) -> bool:
        """Whether the records can be read from the file itself."""
        return isinstance(file.path, Path) and not self._compression(file)

    def _bytes_needed(self, file: Piece) -> int:
        """About how much room the file's unpacked records take."""
        if self._is_in_place(file):
            return 0
        size, made = file.size or 0, 0
        if size > 4 * _TRIAL_BYTES and (compression := self._compression(file)):
            with (
                contextlib.suppress(ValueError),
                self._open(file, _TRIAL_BYTES) as packed,
                decompressed(file.path, packed, compression) as stream,
            ):
                while made < _MOST_TRIAL_OUTPUT and (data := stream.read(_TRIAL_BYTES)):
                    made += len(data)
                    if packed.tell() >= 2 * _TRIAL_BYTES:
                        break
                return size * made // max(1, packed.tell())
        return size

    def _only_sample(self, item: Record, rng: np.random.Generator) -> Iterator[Any]:
        yield self.sample(item, rng)

    def _read(self, items: Sequence[Record]) -> list:
        records, recipe = [b""] * len(items), self._recipe()
        for file, ats, rows in by_file(items):
            found, places = self._stored(file, recipe, rows)
            for at, record in zip(ats, found):
                records[at] = record
        try:
            return self._decode(records, items)
        except BadRecord as bad:
            cause = str(bad)
        if len(items) > 1:
            for item in items:  # One of them raises, with its own place and cause.
                self._read([item])
        raise self._bad_record(file.piece, places[-1], cause)

    def _stored(self, file: RecordFile, recipe: str, rows: Sequence[int]) -> tuple[list[bytes], Sequence[int]]:
        """The bytes and the places of some records of a file, through its index."""
        if (index := file.indexes.get(recipe)) is None:
            index = file.indexes[recipe] = Index(index_folder(), file.piece, recipe)
        try:
            return index.read(rows)
        except NoIndex:  # This worker runs on another machine, or the user has emptied the cache folder.
            self._open(file.piece).close()  # It raises if the cause is that the file has changed.
            index.build(self._scan, lambda count: None)
            return index.read(rows)

    # Columns

    def _column_names(self, file: Piece) -> list[str]:
        """The columns that a key may name, whether or not the samples hold them."""
        return []

    def _values(self, file: RecordFile, length: int, name: str) -> Iterator[Any]:
        """A column's value in each record, as plain Python. It is None where there is none, as in a bad record."""
        recipe = self._recipe()
        for start in range(0, length, _VALUES_AT_ONCE):
            yield from self._values_in_rows(file, recipe, range(start, min(start + _VALUES_AT_ONCE, length)), name)

    def _values_in_rows(self, file: RecordFile, recipe: str, rows: range, name: str) -> list:
        """If a record among the rows is bad, each half is tried in the same way until that record stands alone."""
        try:
            return self._values_in(self._stored(file, recipe, rows)[0], name)
        except ACCESS_ERRORS:
            raise
        except (ValueError, BadRecord):
            if len(rows) == 1:
                return [None]
        halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        return [value for half in halves for value in self._values_in_rows(file, recipe, half, name)]

    def _values_in(self, records: list[bytes], name: str) -> list:
        raise NotImplementedError


class _Columns:
    """Reads a column when a key first names it. It is kept as an index of its own, whose records are JSON lists."""

    def __init__(self, source: RecordSource) -> None:
        self._source, self._known = source, dict[str, np.ndarray]()
        self.lengths: dict[RecordFile, int] = {}

    @functools.cached_property
    def names(self) -> list[str]:
        for file in self.lengths:
            with contextlib.suppress(ValueError):  # A damaged file is for its own item to report.
                return self._source._column_names(file.piece)
        return []

    def values(self, name: str) -> np.ndarray:
        if name not in self._known:
            files = {file.piece: file for file in self.lengths}
            recipe, folder = ascii((self._source._recipe(), "column", name)), index_folder()
            indexes = [Index(folder, file.piece, recipe) for file in self.lengths]
            counts = build_missing(indexes, lambda piece: self._scan(files[piece], name), lambda piece: 0)
            lists = (index.read([at])[0][0] for index, count in zip(indexes, counts) for at in range(count))
            self._known[name] = _joined(map(json.loads, lists))
        return self._known[name]

    def _scan(self, file: RecordFile, name: str) -> Iterator[Found]:
        length = self.lengths[file]
        values = itertools.chain(_until_damage(self._source._values(file, length, name)), itertools.repeat(None))
        for start in range(0, length, _VALUES_AT_ONCE):
            some = list(itertools.islice(values, min(_VALUES_AT_ONCE, length - start)))
            yield Unpacked([json.dumps(some, default=_as_text).encode()], [start])


def _until_damage(values: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from values
    except ACCESS_ERRORS:
        raise
    except ValueError:
        return


def _as_text(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def _joined(lists: Iterable[list]) -> np.ndarray:
    """One array of the values. Numbers of one type make a plain array, and equal texts share one object."""
    arrays, texts = [], dict[str, str]()
    for values in lists:
        kinds = set(map(type, values))
        array: np.ndarray | None = None
        if kinds in ({int}, {float}, {bool}):
            with contextlib.suppress(OverflowError):
                array = np.array(values, kinds.pop())
        if array is not None and array.dtype.kind == "i":  # Ten million labels then take 10 MB, and not 80.
            array = array.astype(np.min_scalar_type(min(int(array.min()), ~int(array.max()), -1)))
        if array is None:
            shared = (texts.setdefault(value, value) if type(value) is str else value for value in values)
            array = np.fromiter(shared, object, len(values))
        arrays.append(array)
    joined = np.concatenate(arrays, dtype=object if len({array.dtype.kind for array in arrays}) > 1 else None)
    joined.flags.writeable = False
    return joined
