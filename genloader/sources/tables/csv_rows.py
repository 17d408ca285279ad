"""Cuts the lines of a table into cells, in bounded memory, and tells quoting from quotation marks that are text."""

import csv
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from genloader.errors import brief
from genloader.sources.files import bad_file, warn_of
from genloader.sources.labels import is_missing

MAX_CELLS = 2**20  # in a row. Each is an object of some 60 bytes, however short
MAX_QUOTED_CHARACTERS = 2**26  # the csv module takes up to 8 bytes for each
OFTEN_UNQUOTED = "\t|"  # text seldom holds these, so many programs join cells with them and quote nothing

Lines = Iterator[tuple[int, str]]  # with their numbers

_QUOTED = re.compile(r'"[^"]*+(?:""[^"]*+)*+"')
_SIMPLY_QUOTED = re.compile(r'"[^"]*"')
_REASONS_TO_QUOTE = frozenset(",;#")  # for Excel and DuckDB, whatever the delimiter


class Row(NamedTuple):
    line: int
    cells: list[str]


def split_rows(path: Path, lines: Lines, delimiter: str, is_quoted: Callable[[], bool], strict: bool) -> Iterator[Row]:
    """Rows of stripped cells. A blank line has none. `is_quoted` is asked only on meeting a quotation mark."""
    for number, line in lines:
        if len(line) >= MAX_CELLS:
            _limit_cells(path, line.count(delimiter), number)
        if '"' not in line or not is_quoted():
            yield Row(number, [] if line in ("", "\n") else _cut(line, delimiter))
            continue
        try:
            cells, _ = _quoted_row(line, lines, delimiter, strict)
        except csv.Error as error:
            cause = f"a quote is unclosed or out of place ({error})"
            raise bad_file(
                path, f"{cause}. If quotation marks are plain text here, pass quotes=False", number
            ) from None
        yield Row(number, cells)


def warn_of_swallowed_rows(path: Path, row: Row, delimiter: str) -> None:
    """Between two stray quotation marks, whole rows become one cell, and nothing is malformed."""
    lines = delimiter.join(row.cells).split("\n")
    if _are_rows(lines, delimiter, len(row.cells)) and (delimiter in OFTEN_UNQUOTED or _are_alike(lines, delimiter)):
        cause = f"quotation marks make one row of {len(lines)} lines that each look like a row"
        warn_of(path, f"{cause}. Pass quotes=False if the marks are plain text, or quotes=True if not", row.line)


def has_bare_quotes(path: Path, lines: Lines, delimiter: str, width: int) -> bool:
    """Whether the file's quotation marks are text: it has one that no CSV writer would have left as it is."""
    has_inner = has_doubled = is_uneven = has_begun = False
    widths = set()  # of the first lines, one of which is the header
    for number, line in lines:
        own = line.count(delimiter) + 1
        if is_first := not has_begun:
            widths.add(own)
            if own < width and not line.count('"') % 2:  # a title, unless it begins a cell of several lines
                continue
            has_begun, width = True, max(width, own)  # such cells make many lines narrower than the header
        is_uneven = is_uneven or (own != width and not line.isspace())
        if '"' not in line:
            continue
        _limit_cells(path, own - 1, number)
        cells = _cut(line, delimiter)
        if is_first and all(_QUOTED.fullmatch(cell) for cell in cells if cell):
            return False
        for index, cell in enumerate(cells):
            if not cell.startswith('"'):
                has_inner |= '"' in cell
            elif _QUOTED.fullmatch(cell):
                has_doubled |= cell.count('"') > 2
            elif len(cells) != width:
                return False
            else:
                try:
                    quoted, taken = _quoted_row(line, lines, delimiter, strict=True)
                except csv.Error:
                    return True
                # If it is well formed, it takes a strong sign that its lines are rows.
                is_clear = _are_alike(taken, delimiter) or (index < width - 1 and len(taken) > 2 and not has_doubled)
                return len(quoted) not in widths or (len(taken) > 1 and is_clear and _are_rows(taken, delimiter, width))
    return has_inner and not (has_doubled or is_uneven)


def warn_of_lost_quotes(path: Path, lines: Lines, delimiter: str, column: int) -> None:
    """Of a cell such as `"No."` among bare ones. Writers quote all of a column's text, or by a character in it."""
    quoted: dict[frozenset[str], tuple[int, str]] = {}  # the first with each set of reasons
    bare: set[frozenset[str]] = set()
    for number, line in lines:
        cells = _cut(line, delimiter)
        if '"' in line and not all('"' not in cell or _SIMPLY_QUOTED.fullmatch(cell) for cell in cells):
            return  # these marks are needed, so a CSV writer set them all
        cell = "".join(cells[column : column + 1])
        if not is_missing(text := cell.strip('"')) and text == text.strip() and any(map(str.isalpha, text)):
            if text == cell:
                bare.add(_REASONS_TO_QUOTE.intersection(text))
            else:
                quoted.setdefault(_REASONS_TO_QUOTE.intersection(text), (number, cell))
    for reasons, (number, cell) in quoted.items():
        if bare and reasons <= frozenset[str]().union(*bare):
            cause = f"{brief(cell)} loses its quotation marks, though other cells of its column have none"
            return warn_of(path, f"{cause}. Pass quotes=False if they are plain text, or quotes=True if not", number)


def _cut(line: str, delimiter: str) -> list[str]:
    return list(map(str.strip, line.split(delimiter)))


def _limit_cells(path: Path, delimiters: int, line: int) -> None:
    if delimiters >= MAX_CELLS:
        raise bad_file(path, f"the row is over the limit of {MAX_CELLS:,} cells", line)


def _quoted_row(first: str, rest: Lines, delimiter: str, strict: bool) -> tuple[list[str], list[str]]:
    """The cells of the row that begins with `first`, and the lines that it took."""
    if len(first) > MAX_QUOTED_CHARACTERS:  # a chromosome, saved by a program that quotes all text
        cells = _cut(first, delimiter)
        if all('"' not in cell or (cell.count('"') == 2 and cell[0] == cell[-1] == '"') for cell in cells):
            return [cell.strip('"').strip() for cell in cells], [first]
    taken: list[str] = []

    def counted() -> Iterator[str]:
        characters = delimiters = 0
        for _, line in itertools.chain([(0, first)], rest):
            characters, delimiters = characters + len(line), delimiters + line.count(delimiter)
            if characters > MAX_QUOTED_CHARACTERS or len(taken) == MAX_CELLS:
                raise csv.Error(f"over the limit of {MAX_QUOTED_CHARACTERS:,} characters or {MAX_CELLS:,} lines")
            if delimiters >= MAX_CELLS:
                raise csv.Error(f"over the limit of {MAX_CELLS:,} cells")
            taken.append(line)
            yield line

    cells = next(csv.reader(counted(), delimiter=delimiter, skipinitialspace=True, strict=strict))
    return list(map(str.strip, cells)), taken


def _are_rows(lines: list[str], delimiter: str, width: int) -> bool:
    return width > 1 and all(line.count(delimiter) + 1 == width for line in lines if line.strip())


def _are_alike(lines: list[str], delimiter: str) -> bool:
    """Whether some column holds whole numbers in every line, or the names of files of one type."""
    columns = zip(*(_cut(line, delimiter) for line in lines if line.strip()))
    kinds = ({"0" if cell.isdigit() else os.path.splitext(cell)[1][1:] for cell in column} for column in columns)
    return any(len(kind) == 1 and kind.pop().isalnum() for kind in kinds)
