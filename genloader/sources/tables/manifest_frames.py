"""A DataFrame as a manifest's table. Its cells become what a CSV file would hold, so one set of rules reads both."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np

from genloader.sources.files import bad_file
from genloader.sources.tables.csv_rows import Row
from genloader.sources.tables.table import Headings


@runtime_checkable
class DataFrame(Protocol):
    """pandas', which need not be installed."""

    columns: Any
    index: Any
    iloc: Any


class Listed(str):
    """A cell that held a list."""

    parts: tuple


class _Origin:
    def __repr__(self) -> str:
        return "The DataFrame"


class FrameTable(Headings):
    """The cells as they were when it was made. A row's `line` is its position, from 0."""

    def __init__(self, frame: Any) -> None:
        self.path = cast(Path, _Origin())  # which is only ever shown
        if not len(frame):
            raise bad_file(self.path, "it has no rows")
        levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
        frame = frame.reset_index(levels) if levels else frame
        self.names = [str(name).strip() for name in frame.columns]
        self._cells = [_cells(frame.iloc[:, at]) for at in range(len(self.names))]

    def rows(self) -> Iterator[Row]:
        return (Row(position, list(cells)) for position, cells in enumerate(zip(*self._cells)))


def with_row(error: Exception, position: int) -> None:
    """Names the row in an error about a cell, where a file's would have its line."""
    origin = repr(_Origin())
    if error.args and isinstance(message := error.args[0], str) and message.startswith(origin):
        error.args = (f"{origin}, row .iloc[{position}]{message.removeprefix(origin)}", *error.args[1:])


def _cells(column: Any) -> Sequence[str]:
    return ["" if is_missing else _text(value) for value, is_missing in zip(column.tolist(), column.isna().tolist())]


def _text(value: Any) -> str:
    if isinstance(value, list | tuple | set | frozenset | np.ndarray):
        values = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        parts = np.ravel(values).tolist() if isinstance(values, np.ndarray) else list(values)
        cell = Listed(parts)
        cell.parts = tuple(parts)
        return cell
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    return str(int(value) if isinstance(value, bool | np.bool_) else value)
