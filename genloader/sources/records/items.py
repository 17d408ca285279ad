"""Records as items. They are worked out on demand, so ten million of them take no memory."""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from genloader.errors import brief
from genloader.sources.files import Location
from genloader.sources.records.pieces import Piece

_ITEMS_AT_ONCE = 4096


class Columns(Protocol):
    """The columns of all the records of a source."""

    @property
    def names(self) -> Sequence[str]: ...

    def values(self, name: str) -> np.ndarray: ...


class RecordFile:
    """What the records of one file share. `first` is the position of its first record among those of all files.

    A worker gets only the file's description, as plain values, which are quick to pickle.
    """

    _is_shared_by_threads = True

    def __init__(self, piece: Piece, columns: Columns | None = None, first: int = 0) -> None:
        self.piece, self.columns, self.first = piece, columns, first
        self.indexes: dict[str, Any] = {}  # by recipe
        self.description = os.fspath(piece.path), isinstance(piece.path, str), *piece[3:]

    def __reduce__(self) -> tuple:
        return _described_file, self.description


@functools.lru_cache(2**14)
def _described_file(path: str, is_url: bool, size: int | None, version: str, is_seekable: bool) -> RecordFile:
    return RecordFile(Piece(path if is_url else Path(path), 0, None, size, version, is_seekable))


class Record:
    """One record of a file. It has `path` and `row`, from 0 in that file, and each column as a further attribute."""

    __slots__ = "_file", "row"

    def __init__(self, file: RecordFile, row: int) -> None:
        self._file, self.row = file, row

    @property
    def path(self) -> Location:
        return self._file.piece.path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__key__":
            raise AttributeError(name)
        if (columns := self._file.columns) is None:
            raise AttributeError(f"In a worker, a record has only path and row. Take {brief(name)} from its sample.")
        if name not in columns.names:
            raise AttributeError(_no_column(name, columns))
        return columns.values(name).item(self._file.first + self.row)

    def __reduce__(self) -> tuple:
        return Record, (self._file, self.row)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and (self.row, self.path) == (other.row, other.path)

    def __hash__(self) -> int:
        return hash((self.row, self.path))

    def __repr__(self) -> str:
        return f"Record({os.fspath(self.path)!r}, row={self.row})"


def _no_column(name: str, columns: Columns) -> str:
    return f"The records have no column {brief(name)}; they have {', '.join(map(brief, columns.names[:50])) or 'none'}."


def by_file(items: Sequence[Record]) -> Iterator[tuple[RecordFile, list[int], list[int]]]:
    """Each file, with the places of its records among the items, and their rows."""
    if isinstance(items, Records):
        numbers, rows = items._gl_rows(0, len(items))
        order = np.argsort(numbers, kind="stable")
        used, starts = np.unique(numbers[order], return_index=True)
        places, ordered_rows = order.tolist(), rows[order].tolist()
        for number, (start, stop) in zip(used.tolist(), itertools.pairwise([*starts.tolist(), len(items)])):
            yield items._files[number], places[start:stop], ordered_rows[start:stop]
        return
    found: dict[RecordFile, list[int]] = {}
    for at, item in enumerate(items):
        found.setdefault(item._file, []).append(at)
    for file, places in found.items():
        yield file, places, [items[at].row for at in places]


class Records(Sequence):
    """The records of some files, or those at the `chosen` positions among them.

    The methods with the prefix `_gl_` let a split or a sampler work on all the items at once, without making them.
    """

    _is_shared_by_threads = True

    def __init__(self, files: list[RecordFile], firsts: np.ndarray, chosen: np.ndarray | range) -> None:
        """`firsts` has the position of each file's first record."""
        self._files, self._firsts, self._chosen = files, firsts, chosen

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return Records(self._files, self._firsts, self._chosen[at])
        position = int(self._chosen[at])
        number = self._firsts.searchsorted(position, "right") - 1
        return Record(self._files[number], position - self._firsts.item(number))

    def __getitems__(self, places: Any) -> "Records":
        return self._gl_take(np.asarray(places, np.int64))

    def __iter__(self) -> Iterator[Record]:
        for start in range(0, len(self), _ITEMS_AT_ONCE):
            numbers, rows = self._gl_rows(start, start + _ITEMS_AT_ONCE)
            yield from map(Record, map(self._files.__getitem__, numbers.tolist()), rows.tolist())

    def __reduce__(self) -> tuple:
        """A worker's few records take only their own files with them."""
        if len(self) > _ITEMS_AT_ONCE + len(self._files):
            return Records, (self._files, self._firsts, self._chosen)
        used = np.unique(self._gl_rows(0, len(self))[0])
        return Records, (list(map(self._files.__getitem__, used.tolist())), self._firsts[used], self._chosen)

    def copy(self) -> list[Record]:
        """As a list's, for block code that may work in place."""
        return list(self)

    def __repr__(self) -> str:
        return f"<{len(self):,} records of {len(self._files):,} file(s)>"

    def _gl_take(self, places: np.ndarray) -> "Records":
        return Records(self._files, self._firsts, self._positions(places))

    def _gl_values(self, name: str) -> np.ndarray | None:
        """A column named "path" or "row" comes before the record's own attribute, which a function can still give."""
        columns = self._files[0].columns
        if columns is not None and name in columns.names:
            chosen, values = self._chosen, columns.values(name)
            return values if isinstance(chosen, range) and chosen == range(len(values)) else values[np.asarray(chosen)]
        if name == "path":
            paths = np.fromiter((file.piece.path for file in self._files), object, len(self._files))
            return paths[self._gl_rows(0, len(self))[0]]
        if name == "row":
            return self._gl_rows(0, len(self))[1]
        if columns is not None:
            raise ValueError(_no_column(name, columns))
        return None

    def _gl_paths(self) -> list[str]:
        return [os.fspath(file.piece.path) for file in self._files]

    def _gl_rows(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        return self._located(self._positions(np.arange(start, min(stop, len(self)))))

    def _gl_may_repeat(self) -> bool:
        is_rising = isinstance(self._chosen, range) or bool((self._chosen[1:] > self._chosen[:-1]).all())
        return not is_rising or len(set(self._gl_paths())) < len(self._files)

    def _gl_parts(self) -> list:
        return [[file.piece for file in self._files], self._firsts, self._chosen]

    def _cache_facts(self) -> dict[str, Any]:
        return {"files": [file.description for file in self._files], "chosen": self._chosen}

    def _positions(self, places: np.ndarray) -> np.ndarray:
        if not isinstance(chosen := self._chosen, range):
            return chosen[places]
        return places if (chosen.start, chosen.step) == (0, 1) else chosen.start + chosen.step * places

    def _located(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number of each record's file, and its row there."""
        numbers = self._firsts.searchsorted(positions, "right") - 1
        return numbers, positions - self._firsts[numbers]
