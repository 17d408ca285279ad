"""CSV files as spreadsheets and people save them: the delimiter, the header and the decimal mark are found here."""

import contextlib
import csv
import functools
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from genloader.errors import brief
from genloader.sources.files import MAX_LINE_CHARACTERS, bad_file, text_lines
from genloader.sources.labels import LABEL_HEADINGS, is_missing
from genloader.sources.tables.csv_rows import (
    OFTEN_UNQUOTED,
    Lines,
    Row,
    has_bare_quotes,
    split_rows,
    warn_of_lost_quotes,
    warn_of_swallowed_rows,
)
from genloader.sources.tables.totals import SUMMARY_WORDS, Totals

_HEAD_LINES, _HEAD_CHARACTERS = 100, 2**22
_DELIMITERS = "\t;|,"  # in a tie the comma loses, as it may be a decimal mark
_NUMBER = re.compile(r"[-+]?(?:(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:e[-+]?[0-9]+)?|inf|nan)", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:[.,][0-9]{3})+")
_UNNAMED = re.compile(r"unnamed: \d+(\.\d+)?", re.IGNORECASE)  # pandas' name for a column without one
_LONG_CELL = re.compile(r'([^\t;|,"\n]{1000})[^\t;|,"\n]+')


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def column_key(name: str) -> str:
    """The form in which column names are compared."""
    return " ".join(name.split()).casefold()


class Headings:
    """The names of a table's columns."""

    path: Path
    names: list[str]
    header_line = 0

    def find(self, name: str) -> int | None:
        """The position of a column, whatever the letter case of its name."""
        found = [index for index, own in enumerate(self.names) if own and column_key(own) == column_key(name)]
        if len(found) > 1 and self.names.count(name) == 1:
            return self.names.index(name)
        if len(found) > 1:
            raise bad_file(self.path, f"{len(found)} columns are named {brief(name)}", self.header_line)
        return found[0] if found else None

    def position(self, name: str) -> int:
        index = self.find(name)
        if index is None:
            raise bad_file(self.path, f"no column is named {brief(name)}; {self.describe()}", self.header_line)
        return index

    def describe(self) -> str:
        if not any(self.names):
            return "the file has no header"
        return f"the header has {', '.join(brief(name) for name in self.names[:50] if name)}"


class Table(Headings):
    """The layout of a CSV file, worked out from its first lines. `rows()` reads the rest, lazily.

    The header is the first row that spans the table, so that titles above it are passed over. If several might be,
    `is_header` picks among them. A table of numbers alone needs no header, and then has `header_line` 0.
    `quotes` says whether quotation marks enclose cells, and is worked out if it is None.
    `names` are for a file without a header. Of two delimiters that give it as many columns, `merit` scores the cells.
    """

    def __init__(
        self,
        path: Path,
        encoding: str,
        is_header: Callable[[list[str]], bool],
        quotes: bool | None = None,
        names: list[str] | None = None,
        merit: Callable[[str], bool] = is_number,
    ) -> None:
        self.path, self.encoding, self._quotes = path, encoding, quotes
        # The csv module's own limit is a global, and less than a long sequence.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
        lines = self._first_lines()
        text = "".join([line for _, line in lines])
        marks = [mark for mark in _DELIMITERS if mark in text]
        if names:
            self.delimiter = self._delimiter_for(lines, marks, len(names), merit)
        else:
            fits = {mark: self._fit(lines, mark) for mark in marks} if marks != [","] else {}
            self.delimiter = max(fits, key=fits.__getitem__) if any(fits.values()) else ","
        self._head = lines if self.delimiter in OFTEN_UNQUOTED else []
        head = list(split_rows(path, iter(lines), self.delimiter, lambda: self.is_quoted, strict=False))
        if not any(any(row.cells) for row in head):
            raise bad_file(path, "the file is empty")
        self.header_line, self.names = _named(head, names) if names else self._header(head, is_header)
        below = [row for row in head if row.line > self.header_line and any(row.cells)]
        labels = [index for index, name in enumerate(self.names) if column_key(name) in LABEL_HEADINGS]
        self._totals = Totals(path, below, is_number, labels)
        self.first_rows = [row for row in below if not self._totals.is_summary(row.cells)]
        has_commas = "," in text and (self.delimiter != "," or '"' in text)  # within cells
        self.has_decimal_commas = has_commas and are_commas_decimal(c for row in self.first_rows for c in row.cells)
        if not self.first_rows:
            raise bad_file(path, "the table is empty: no row follows this header", self.header_line)

    @functools.cached_property
    def is_quoted(self) -> bool:
        """Whether quotation marks enclose cells. It may take a pass over the file, so ask only on meeting one."""
        if self._quotes is not None or self.delimiter not in OFTEN_UNQUOTED:
            return self._quotes is not False
        width = 1 + statistics.mode([n for _, line in self._head if (n := line.count(self.delimiter))] or [0])
        return not has_bare_quotes(self.path, self._lines(), self.delimiter, width)

    def rows(self, marks_empty: bool = False) -> Iterator[Row]:
        """The rows under the header, each with one stripped cell for each name. Totals and empty rows are left out.

        With `marks_empty`, an empty row that spans the table comes as one without cells.
        """
        width, names = len(self.names), self.names
        last, words, earlier_words = None, set[str](), set[str]()
        for row in split_rows(self.path, self._lines(), self.delimiter, lambda: self.is_quoted, strict=True):
            line, cells = row
            if line <= self.header_line:
                continue
            # In a table of one column, "" is how a missing value is written.
            if not (any(cells) or len(cells) == width == 1):
                if marks_empty and (len(cells) >= width or width == 1):
                    yield Row(line, [])
                continue
            if not SUMMARY_WORDS.isdisjoint(cells):
                if self._totals.is_summary(cells):
                    continue
                earlier_words, words = words, words | SUMMARY_WORDS.intersection(cells)
            if len(cells) != width:
                if len(cells) < width or any(cells[width:]):
                    fix = "Fill in the row, unless the file is truncated"
                    if len(cells) > width:
                        fix = f"Name every column, and put quotes around cells that hold {self.delimiter!r}"
                    raise bad_file(self.path, f"{len(cells)} cell(s) for {width} column(s). {fix}", line)
                del cells[width:]
            if cells == names and not is_number(cells[-1]):
                raise bad_file(self.path, "the header is repeated. Were two files joined? Remove this line", line)
            if self._quotes is None and "\n" in "".join(cells):
                warn_of_swallowed_rows(self.path, row, self.delimiter)
            yield (last := row)
        if last:
            self._totals.warn_of_last(last, earlier_words)

    def check_quotes(self, column: int) -> None:
        """For a column of text, after `rows()`, which has asked `is_quoted` if there is any quotation mark."""
        if self._quotes is None and self.delimiter in OFTEN_UNQUOTED and vars(self).get("is_quoted"):
            below = (pair for pair in self._lines() if pair[0] > self.header_line)
            warn_of_lost_quotes(self.path, below, self.delimiter, column)

    def has_totals(self) -> bool:
        rows = split_rows(self.path, self._lines(), self.delimiter, lambda: self.is_quoted, strict=False)
        return any(line > self.header_line and self._totals.is_summary(cells) for line, cells in rows)

    def _lines(self) -> Lines:
        return enumerate(text_lines(self.path, self.encoding), 1)

    def _first_lines(self) -> list[tuple[int, str]]:
        """Without the empty ones, and with the longest cells cut short, as only their layout is wanted."""
        lines, characters = [], 0
        for number, line in self._lines():
            characters += len(line)
            if len(line) > _HEAD_CHARACTERS and sum(map(line.count, _DELIMITERS + '"')) < _HEAD_CHARACTERS:
                line = _LONG_CELL.sub(r"\1", line)
            if line.strip(_DELIMITERS + " \n"):
                lines.append((number, line))
                is_enough = len(lines) > 2 or len(line) > 4 * _HEAD_CHARACTERS
                if len(lines) == _HEAD_LINES or (is_enough and characters > _HEAD_CHARACTERS):
                    break
        return lines

    def _fit(self, lines: list[tuple[int, str]], delimiter: str) -> int:
        """How well a delimiter cuts the lines, under the reading of quotation marks that suits it best."""
        may_be_bare = delimiter in OFTEN_UNQUOTED and any('"' in line for _, line in lines)
        readings = [True, False][: 1 + may_be_bare] if self._quotes is None else [self._quotes]
        fit = 0
        for is_quoted in readings:
            with contextlib.suppress(ValueError):  # too many cells, which is an error if this is the delimiter
                rows = split_rows(self.path, iter(lines), delimiter, is_quoted.__bool__, strict=False)
                fit = max(fit, _rows_of_one_width(rows))
        return fit

    def _delimiter_for(
        self, lines: list[tuple[int, str]], marks: list[str], width: int, merit: Callable[[str], bool]
    ) -> str:
        """The one that gives the most rows of this width. Failing all, it is a space, as in ImageNet's lists."""
        scores: dict[str, tuple[int, bool, int]] = {}
        for mark in [*marks, " "] if width > 1 else ():
            with contextlib.suppress(ValueError):
                rows = split_rows(self.path, iter(lines), mark, lambda: self._quotes is not False, strict=False)
                fitting = [cells for _, cells in rows if any(cells) and _width(cells) <= width <= len(cells)]
                if fitting and not (mark == " " and scores):
                    scores[mark] = len(fitting), mark == "\t", sum(merit(cell) for cells in fitting for cell in cells)
        best = [mark for mark, score in scores.items() if score == max(scores.values())]
        if len(best) > 1:
            cause = f"{best[0]!r} and {best[1]!r} each cut the rows into {width} cells. Give the file a header"
            raise bad_file(self.path, cause)
        return best[0] if best else marks[0] if marks and width > 1 else ","

    def _header(self, head: list[Row], is_header: Callable[[list[str]], bool]) -> tuple[int, list[str]]:
        filled = [row for row in head if any(row.cells)]
        candidates, numbers = _spanning_rows(filled)
        if numbers and not candidates:
            if _is_numbered_header(numbers, filled):
                candidates = [numbers]
            elif numbers is filled[0]:
                return 0, [""] * _width(numbers.cells)
            else:
                cause = (
                    f"line {filled[0].line} is not a header for these columns. Give each a name, or remove that line"
                )
                raise bad_file(self.path, cause, numbers.line)
        if not candidates:
            raise bad_file(self.path, "no row can be the header, as none has a name for each column", filled[0].line)
        line, cells = next((row for row in candidates if is_header(row.cells)), candidates[0])
        width = _width(cells)
        if width < len(cells):  # An empty last heading is a trailing delimiter, unless every row has a value under it.
            width = max(width, min((_width(row.cells) for row in filled if row.line > line), default=0))
        names = ["" if _UNNAMED.fullmatch(cell) else cell for cell in cells[:width]]
        names[0] = names[0].removeprefix("# ")  # as np.savetxt writes a header
        return line, names


def to_number(cell: str, has_decimal_commas: bool) -> float:
    """Raises a ValueError that gives the cause, for the caller to add the place to."""
    if is_number(cell) and ("." if has_decimal_commas else ",") not in cell:
        return float(cell.replace(",", "."))
    if not cell:
        raise ValueError("is empty")
    if is_number(cell) or _THOUSANDS.match(cell):
        raise ValueError(
            f"holds {brief(cell)}, whose decimal mark is in doubt. Write every number with a decimal point and no "
            "thousands separator"
        )
    raise ValueError(f"holds {brief(cell)}, which is not a number")


def _named(head: list[Row], names: list[str]) -> tuple[int, list[str]]:
    """A first row that only repeats the given names is no data."""
    line, cells = next(row for row in head if any(row.cells))
    return line if list(map(column_key, cells[: _width(cells)])) == list(map(column_key, names)) else 0, names


def _rows_of_one_width(rows: Iterator[Row]) -> int:
    """How many rows a delimiter cuts into equally many cells, or 0 if that is no more than a title would explain."""
    widths = [len(row.cells) for row in rows if any(row.cells)]
    counts = Counter(width for width in widths if width > 1)
    if not counts:
        return 0
    width, count = counts.most_common(1)[0]
    return count if 2 * counts.total() >= len(widths) - widths.index(width) else 0


def _spanning_rows(rows: list[Row]) -> tuple[list[Row], Row | None]:
    """The rows that span the table, fullest first, up to the first that holds numbers alone; and that row."""
    body = rows[len(rows) // 2 :]
    uses = Counter(index for row in body for index, cell in enumerate(row.cells) if cell)
    used = sorted(index for index, count in uses.items() if 2 * count > len(body))
    needed = used[1:] or used  # a column of row numbers often has no name
    full: list[Row] = []
    nearly_full: list[Row] = []
    for row in rows:
        gaps = sum(index >= len(row.cells) or not row.cells[index] for index in needed)
        if gaps == 1 and len(used) > 2 and len(row.cells) > used[-1] and not any(map(is_number, row.cells)):
            nearly_full.append(row)
        elif not gaps and all(is_number(cell) or is_missing(cell) for cell in row.cells):
            # One column leaves no way to tell a title from a header, but by its place.
            return full[-1:] if len(used) == 1 else full + nearly_full, row
        elif not gaps:
            full.append(row)
    return full + nearly_full, None


def _is_numbered_header(row: Row, rows: list[Row]) -> bool:
    """Whether this is how pandas heads the columns of an array: `,0,1,2`, or `0,1,2` above fractions."""
    names = [cell for cell in row.cells if cell]
    if names != [str(number) for number in range(len(names))]:
        return False
    below = [cell for other in rows if other.line > row.line for cell in other.cells if cell]
    return not row.cells[0] or (len(names) > 1 and not any(cell.lstrip("-").isdigit() for cell in below))


def are_commas_decimal(cells: Iterable[str]) -> bool:
    marked = [cell for cell in cells if "," in cell or "." in cell]
    if not any("," in cell for cell in marked):
        return False
    clear = [cell for cell in marked if is_number(cell) and not _THOUSANDS.fullmatch(cell)]
    return 2 * sum("," in cell for cell in clear) > len(clear)


def thousands_in_doubt(cells: Iterable[str]) -> str | None:
    """What to say of 1.500 among whole numbers, where a fraction would have been written 1.5."""
    grouped, has_whole = [], False
    for cell in cells:
        if cell.lstrip("+-").isdigit():
            has_whole = has_whole or (cell.isdigit() and 0 < len(cell.lstrip("0")) < 4)
        elif _THOUSANDS.fullmatch(cell):
            grouped.append(cell)
        elif is_number(cell) and not is_missing(cell):
            return None
    padded = next((cell for cell in grouped if cell.endswith("0") and "," not in cell), None)
    if not (has_whole and padded):
        return None
    return f"{brief(padded)} is read as a fraction, but stands among whole numbers. Remove any thousands separators"


def _width(cells: Sequence[str]) -> int:
    return next(count for count in range(len(cells), 0, -1) if cells[count - 1])
