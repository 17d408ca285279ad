"""Cuts the lines of a table into cells with Python's `csv` module, and finds out what its quotation marks mean.

Arrow's, pandas' and DuckDB's parsers were tried. Each costs a worker 30 to 80 MB and 60 to 200 ms to import, and takes
at least six times as long over a file of a hundred rows.

Corpora of speech and text often join their cells with tabs or bars and quote nothing, so that a cell may begin with a
quotation mark that is part of its text. A CSV parser would drop that mark, or join all rows up to the next one.
"""

import csv
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from genloader.errors import brief
from genloader.sources.files import bad_file
from genloader.sources.tables.cells import SpacedCell, is_missing

MAX_CELLS = 2**20  # in a row. Each cell is an object of some 60 bytes, however short.
MAX_QUOTED_CHARACTERS = 2**26  # in a row that the csv module parses, as it takes up to 8 bytes for each
OFTEN_UNQUOTED = "\t|"  # the separators of files that may quote nothing

NumberedLines = Iterator[tuple[int, str]]

_QUOTED = re.compile(r'"[^"]*+(?:""[^"]*+)*+"')  # a cell as a CSV writer quotes it
_REASON_TO_QUOTE = re.compile("[,;#]")  # Excel and DuckDB quote a cell that holds these, whatever the separator.
_CHOOSE_QUOTES = "Pass quotes=False if the marks are plain text, or quotes=True if they enclose cells"


class Row(NamedTuple):
    line: int  # where the row begins
    cells: list[str]


def split_rows(
    path: Path, lines: NumberedLines, separator: str, is_quoted: Callable[[], bool], strict: bool
) -> Iterator[Row]:
    """Rows of cells, without the spaces around each. A blank line has no cells.

    `is_quoted` may take a pass over the file, so it is asked only on meeting a quotation mark. With `strict`, a mark
    that is unclosed or out of place is an error.
    """
    for number, line in lines:
        if len(line) >= MAX_CELLS and line.count(separator) >= MAX_CELLS:
            raise _too_many_cells(path, number)
        if '"' in line and is_quoted():
            yield from _quoted_rows(path, itertools.chain([(number, line)], lines), separator, strict)
            return
        yield Row(number, _split(line, separator) if line else [])


def _quoted_rows(path: Path, lines: NumberedLines, separator: str, strict: bool) -> Iterator[Row]:
    first_line = characters = separators = 0  # of the row that is being parsed
    row_lines: list[str] = []

    def counted_lines() -> Iterator[str]:
        nonlocal first_line, characters, separators
        for number, line in lines:
            first_line = first_line or number
            characters += len(line) + 1
            separators += line.count(separator)
            if separators >= MAX_CELLS:
                raise _too_many_cells(path, first_line)
            if characters > MAX_QUOTED_CHARACTERS:
                raise csv.Error(f"the row is over the limit of {MAX_QUOTED_CHARACTERS:,} characters")
            row_lines.append(line)
            yield line + "\n"

    try:
        for cells in _reader(counted_lines(), separator, strict):
            yield Row(first_line, _stripped(cells, row_lines, separator))
            row_lines.clear()
            first_line = characters = separators = 0
    except csv.Error as error:
        cause = f"a quote is unclosed or out of place ({error}). If quotation marks are plain text, pass quotes=False"
        raise bad_file(path, cause, first_line) from None


def _stripped(cells: list[str], lines: list[str], separator: str) -> list[str]:
    """The cells that the csv module has made of these lines, which does not tell which of them were quoted."""
    stripped = list(map(str.strip, cells))
    if stripped != cells:
        mark = re.escape(separator)
        quoted = re.findall(f"{mark} *({_QUOTED.pattern})?[^{mark}]*", separator + "\n".join(lines))
        for at, (cell, is_quoted) in enumerate(zip(cells, quoted)):
            if is_quoted and cell != stripped[at]:
                stripped[at] = spaced = SpacedCell(stripped[at])
                spaced.text = cell
    return stripped


def lines_of_whole_rows(lines: list[str], separator: str) -> int:
    """How many of these lines of a quoted file are left without a last row that goes on beyond them."""
    if '"' not in "".join(lines):
        return len(lines)
    reader, count = _reader([*lines, ""], separator, strict=False), 0  # An unfinished row takes in the empty line.
    try:
        for _ in reader:
            if reader.line_num <= len(lines):
                count = reader.line_num
    except csv.Error:  # A cell is over the limit, which `split_rows` reports.
        return len(lines)
    return count


def _reader(lines: Iterable[str], separator: str, strict: bool) -> Any:
    # The module's own limit is a global, and is less than a long sequence of DNA.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_QUOTED_CHARACTERS))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def are_marks_text(path: Path, lines: NumberedLines, separator: str, width: int) -> bool:
    """Whether a file's quotation marks are plain text, because it has one that no CSV writer would have left.

    `width` is the number of cells that most lines have. The first line that gives a clear sign decides. Lines
    that two marks may have joined count as rows only if they share a column of numbers or of files.
    """
    lines = itertools.dropwhile(lambda pair: _is_title(pair[1], separator, width), lines)
    header = next(lines, (0, ""))
    headings = _split(header[1], separator)
    if all(_QUOTED.fullmatch(cell) for cell in headings if cell):
        return False
    width = max(width, len(headings))  # Cells with line breaks make many lines narrower than the header.
    has_inner_mark = has_doubled_mark = False
    for number, line in itertools.chain([header], lines):
        if '"' not in line:
            continue
        if line.count(separator) + 1 != width:
            return False  # The line is no row by itself, so the marks enclose a separator or a line break.
        for cell in _split(line, separator):
            if not cell.startswith('"'):
                has_inner_mark |= '"' in cell
            elif _QUOTED.fullmatch(cell):
                has_doubled_mark |= cell.count('"') > 2
            else:  # A writer leaves such a cell only if it goes on in the next lines.
                row = _next_quoted_row(path, itertools.chain([(number, line)], lines), separator)
                if row is None or len(row.cells) != width:
                    return True
                if not (joined := _joined_rows(row, separator)):
                    return False
                if _have_numbers_or_files(joined):
                    return True
                break
    return has_inner_mark and not has_doubled_mark


def _is_title(line: str, separator: str, width: int) -> bool:
    """Whether the line is narrower than the rows, and neither begins a quoted cell nor joins two."""
    return line.count(separator) + 1 < width and line.count('"') % 2 == 0 and f'"{separator}"' not in line


def _next_quoted_row(path: Path, lines: NumberedLines, separator: str) -> Row | None:
    try:
        return next(_quoted_rows(path, lines, separator, strict=True))
    except ValueError:
        return None


def refuse_joined_rows(path: Path, row: Row, separator: str) -> None:
    """Refuses a row of several lines that each look like a row. Two stray marks make one, and it is valid CSV."""
    joined = _joined_rows(row, separator)
    # Prose has commas and semicolons of its own, so with those separators it takes a second sign.
    if joined and (separator in OFTEN_UNQUOTED or _have_numbers_or_files(joined)):
        cause = f"quotation marks make one row of {len(joined)} lines that each look like a row"
        raise bad_file(path, f"{cause}. {_CHOOSE_QUOTES}", row.line)


def _joined_rows(row: Row, separator: str) -> list[list[str]]:
    """The cells of each of a row's lines, if there are several and each is as wide as the row. Otherwise none."""
    rows = [_split(line, separator) for line in separator.join(row.cells).split("\n") if line.strip()]
    return rows if len(rows) > 1 and all(len(cells) == len(row.cells) > 1 for cells in rows) else []


def _have_numbers_or_files(rows: list[list[str]]) -> bool:
    """Whether some column holds a whole number in every row, or the name of a file of one type."""
    for column in zip(*rows):
        extensions = {os.path.splitext(cell)[1][1:] for cell in column}
        if all(map(str.isdigit, column)) or (len(extensions) == 1 and extensions.pop().isalnum()):
            return True
    return False


def refuse_needless_quotes(path: Path, lines: Iterable[tuple[int, str]], separator: str, column: int) -> None:
    """Refuses a cell such as `"No."` in a column whose like cells are unquoted, as its marks may well be text.

    A writer quotes either all the text of a column, or the cells that hold certain characters.
    """
    first_quoted: dict[bool, tuple[int, str]] = {}  # by whether the cell holds a reason to quote it
    unquoted: set[bool] = set()
    for number, line in lines:
        cells = _split(line, separator)
        if '"' in line and not all('"' not in cell or _is_simply_quoted(cell) for cell in cells):
            return  # These marks are needed, so a CSV writer has set them all.
        cell = cells[column] if column < len(cells) else ""
        text = cell.strip('"')
        if is_missing(text) or text != text.strip() or not any(map(str.isalpha, text)):
            continue
        has_reason = _REASON_TO_QUOTE.search(text) is not None
        if text == cell:
            unquoted.add(has_reason)
        else:
            first_quoted.setdefault(has_reason, (number, cell))
    for has_reason, (number, cell) in first_quoted.items():
        if True in unquoted or has_reason in unquoted:
            cause = f"{brief(cell)} is in quotation marks, but other cells of its column are not"
            raise bad_file(path, f"{cause}. {_CHOOSE_QUOTES}", number)


def _is_simply_quoted(cell: str) -> bool:
    return cell.count('"') == 2 and cell[0] == cell[-1] == '"'


def _split(line: str, separator: str) -> list[str]:
    """The cells of a line in which nothing is quoted."""
    return list(map(str.strip, line.split(separator)))


def _too_many_cells(path: Path, line: int) -> ValueError:
    return bad_file(path, f"the row is over the limit of {MAX_CELLS:,} cells", line)
