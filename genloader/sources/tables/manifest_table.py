"""Gets a manifest's cells: from a CSV file or a DataFrame, and with its path templates filled in."""

import array
import itertools
import os
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from genloader.errors import brief
from genloader.sources.files import bad_file
from genloader.sources.folders.audio import AUDIO_SUFFIXES
from genloader.sources.folders.images import IMAGE_SUFFIXES
from genloader.sources.labels import whole_number
from genloader.sources.tables.cells import LABEL_HEADINGS, SpacedCell, column_key, is_number
from genloader.sources.tables.rows import Row
from genloader.sources.tables.table import Headings, Table, bad_table

_USUAL_HEADINGS = {"path", "file", "filename", "filepath", "image", "img", "photo", "mask", "audio", *LABEL_HEADINGS}
_FLOAT_ID_OR_EMPTY = re.compile(r"(\d+\.0)?")
_ROWS_AT_ONCE = 256
_MOST_SHARED_CELLS = 2**16  # distinct ones of a column
_TEMPLATE_EXAMPLE = "{'id': 'train/{}.jpg'}"


@runtime_checkable
class DataFrame(Protocol):
    """Stands for pandas' class, as pandas need not be installed."""

    columns: Any
    index: Any
    iloc: Any


class ListCell(str):
    """The text of a DataFrame's cell that held a list. `parts` has the list's elements."""

    parts: tuple


class FrameTable(Headings):
    """A copy of a DataFrame, with each cell as the text that a CSV file would hold, so one set of rules reads both.

    A row's `line` is its position, from 0.
    """

    path = None

    def __init__(self, frame: Any) -> None:
        if not len(frame):
            raise bad_table(None, "it has no rows")
        levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
        frame = frame.reset_index(levels) if levels else frame
        self.names = [str(name).strip() for name in frame.columns]
        self._columns = [_column_as_text(frame.iloc[:, position]) for position in range(len(self.names))]

    def rows(self) -> Iterator[Row]:
        return (Row(position, list(cells)) for position, cells in enumerate(zip(*self._columns)))


def _column_as_text(column: Any) -> list[str]:
    return ["" if is_gap else _as_text(value) for value, is_gap in zip(column.tolist(), column.isna().tolist())]


def _as_text(value: Any) -> str:
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    elif isinstance(value, np.ndarray):
        value = np.ravel(value).tolist()
    if isinstance(value, list | tuple):
        cell = ListCell(list(value))
        cell.parts = tuple(value)
        return cell
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    return str(int(value) if isinstance(value, bool | np.bool_) else value)


def checked_header(header: Sequence[str] | None) -> list[str] | None:
    if header is None:
        return None
    names = list(header) if hasattr(header, "__len__") and not isinstance(header, str) else []
    keys = [column_key(name) for name in names if isinstance(name, str) and name]
    if not (keys and all(isinstance(name, str) for name in names) and len(set(keys)) == len(keys)):
        raise ValueError(f"header is a list of distinct names, such as ['path', 'label']; got {brief(header)}.")
    return names


def csv_table(path: Path, encoding: str, quotes: bool | None, header: list[str] | None) -> Table:
    """The layout of a manifest's file, which must have a header of its own or the given one, but not both."""
    table = Table(path, encoding, _looks_like_header, quotes, header, _is_file_or_number)
    first, *others = table.first_rows
    if header is None:
        if not table.header_line or any(map(_is_file, table.names)):
            cause = "a header must come first, with a name for each column, such as: path,label"
            raise bad_file(path, f"{cause}. Or name them in header=['path', 'label']", table.header_line or first.line)
    elif _is_header_or_title(first.cells, [row.cells for row in others]):
        cause = f"{brief(first.cells)} looks like a header or a title, but header= makes every line a row"
        raise bad_file(path, f"{cause}. Remove that line, or leave header= out", first.line)
    return table


def _is_file(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES + AUDIO_SUFFIXES)


def _is_file_or_number(cell: str) -> bool:
    return _is_file(cell) or is_number(cell)


def _last_word(heading: str) -> str:
    return column_key(heading).rpartition("_")[2]


def _looks_like_header(cells: list[str]) -> bool:
    return any(_last_word(cell) in _USUAL_HEADINGS for cell in cells) and not any(map(_is_file_or_number, cells))


def _is_header_or_title(first: list[str], others: list[list[str]]) -> bool:
    """Whether the first row has only words, which are usual headings or stand above files or numbers."""
    if not others or any(map(_is_file_or_number, first)):
        return False
    if all(_last_word(cell) in {*_USUAL_HEADINGS, "id"} for cell in first):
        return True
    return any(cell and all(map(_is_file_or_number, below)) for cell, below in zip(first, zip(*others)))


class Cells(NamedTuple):
    """A whole table: the line of each row, and the cells of each column by its `column_key`."""

    lines: Sequence[int]
    columns: dict[str, Sequence[str]]

    def with_lines(self, key: str) -> Iterator[tuple[int, str]]:
        return zip(self.lines, self.columns[key])


def read_cells(table: Table | FrameTable, templates: Mapping[str, str]) -> Cells:
    """The named columns, and those that the path templates make."""
    rows, lines = table.rows(), array.array("q")
    by_position: list[list[str]] = [[] for _ in table.names]
    shared: list[dict[str, str]] = [{} for _ in table.names]  # Equal cells of a file, such as labels, share one object.
    while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        lines.extend([row.line for row in some])
        for column, known, cells in zip(by_position, shared, zip(*[row.cells for row in some])):
            is_shared = (
                table.path is not None and len(known) < _MOST_SHARED_CELLS and SpacedCell not in map(type, cells)
            )
            column += map(known.setdefault, cells, cells) if is_shared else cells
    written = {column_key(name): by_position[table.position(name)] for name in table.names if name}
    made = {column_key(name): _fill_template(table, name, text, by_position) for name, text in templates.items()}
    return Cells(lines, {**written, **made})


def checked_templates(templates: Any) -> dict[str, str] | None:
    if templates is None:
        return None
    if not isinstance(templates, Mapping) or not all(isinstance(name, str) for name in templates):
        wanted = f"path_templates maps columns to templates, as in {_TEMPLATE_EXAMPLE}"
        raise ValueError(f"{wanted}; got {brief(templates)}.")
    return {name: str(template) for name, template in templates.items()} or None


def _fill_template(table: Headings, name: str, template: str, columns: Sequence[Sequence[str]]) -> list[str]:
    """A path for each row. It is empty if a cell that it needs is empty, so that only its own row fails."""
    pieces = _parse_template(template)
    ids = [_as_ids(columns[table.position(field or name)]) for _, field, _ in pieces if field is not None]

    def path_of(cells: Iterator[str]) -> str:
        return "".join(text if field is None else text + _formatted(next(cells), spec) for text, field, spec in pieces)

    return [path_of(iter(row)) if all(row) else "" for row in zip(*ids)]


def _parse_template(template: str) -> list[tuple[str, str | None, str]]:
    """Each piece of text, with the column's name and the format in the braces after it, or None if none follow."""
    try:
        pieces = [(text, field, spec or "") for text, field, spec, _ in string.Formatter().parse(template)]
        for _, _, spec in pieces:
            format(0, spec)
    except ValueError:
        pieces = []
    if all(field is None for _, field, _ in pieces):
        raise ValueError(
            f"A path template needs {{}} for the cell, as in {_TEMPLATE_EXAMPLE}, or {{:06d}} for a number with "
            f"leading zeros; got {brief(template)}."
        )
    return pieces


def _as_ids(cells: Sequence[str]) -> Sequence[str]:
    """Turns 7.0 into 7 if all cells are so, as one gap makes pandas hold and write a column of integers as floats."""
    return [cell.removesuffix(".0") for cell in cells] if all(map(_FLOAT_ID_OR_EMPTY.fullmatch, cells)) else cells


def _formatted(cell: str, spec: str) -> str:
    return format(number, spec) if spec and (number := whole_number(cell)) is not None else cell
