"""Reads CSV files as spreadsheets and people save them. Every source that reads a table does so here.

The separator, the header and the decimal mark are found from the first lines. Titles above the header and empty rows
are passed over. No other row is ever dropped: a row that may not be data is an error that names its line.
"""

import contextlib
import functools
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from genloader.errors import brief
from genloader.sources.files import bad_file
from genloader.sources.tables.cells import (
    LABEL_HEADINGS,
    SUMMARY_WORDS,
    TOTAL_WORDS,
    are_commas_decimal,
    column_key,
    is_missing,
    is_number,
)
from genloader.sources.tables.rows import (
    OFTEN_UNQUOTED,
    NumberedLines,
    Row,
    are_marks_text,
    refuse_joined_rows,
    refuse_needless_quotes,
    split_rows,
)
from genloader.sources.text import read_lines

# The layout is found from so many lines, or from fewer if they have more characters than this.
_HEAD_LINES = 100
_HEAD_CHARACTERS = 2**22

_SEPARATORS = "\t;|,"  # In a tie the comma loses, as it may be a decimal mark.
_UNNAMED = re.compile(r"unnamed: \d+(\.\d+)?", re.IGNORECASE)  # pandas' name for a column without one
_LONG_CELL = re.compile(r'([^\t;|,"]{1000})[^\t;|,"]+')
_NUMBER_TIME_OR_FILE = re.compile(r"[-+.,]?\d.*|.+\.[A-Za-z]\w{1,3}", re.DOTALL)


def bad_table(path: Path | None, cause: str, line: int | None = None) -> ValueError:
    """The error for a table in a file or, if `path` is None, in a DataFrame. There, `line` is the row's position."""
    if path is not None:
        return bad_file(path, cause, line)
    return ValueError(f"The DataFrame: {cause}." if line is None else f"The DataFrame, row .iloc[{line}]: {cause}.")


class Headings:
    """The names of a table's columns. A column without a name has an empty one."""

    path: Path | None
    names: list[str]

    @functools.cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            if name:
                positions.setdefault(column_key(name), []).append(position)
        return positions

    def position(self, name: str) -> int:
        """Where a column is. The letter case of its name counts only if several columns differ in nothing else."""
        found = self._positions.get(column_key(name), [])
        if not found:
            raise self.bad_header(f"no column is named {brief(name)}; {self.describe()}")
        if len(found) == 1:
            return found[0]
        if self.names.count(name) != 1:
            raise self.bad_header(f"{len(found)} columns are named {brief(name)}")
        return self.names.index(name)

    def describe(self) -> str:
        if not any(self.names):
            return "the file has no header"
        return f"the header has {', '.join(brief(name) for name in self.names[:50] if name)}"

    def bad_header(self, cause: str) -> ValueError:
        return bad_table(self.path, cause)


class Table(Headings):
    """The layout of a CSV file. Making it reads only the first lines, and `rows()` then reads the file lazily.

    The header is the first row that spans the table. A table of numbers alone needs none, and has `header_line` 0.

    Args:
        path: The file, which may be compressed.
        encoding: The encoding of the file.
        is_header: Picks the header by its cells, where several rows span the table.
        quotes: Whether quotation marks enclose cells. If it is None, the file tells.
        names: The names of the columns, for a file without a header.
        is_likely_cell: With `names`, it decides between two separators that both give so many columns.
    """

    path: Path
    _reaches_the_end = True  # It is False for a part of a file, whose last row is not the table's last.

    def __init__(
        self,
        path: Path,
        encoding: str,
        is_header: Callable[[list[str]], bool],
        quotes: bool | None = None,
        names: list[str] | None = None,
        is_likely_cell: Callable[[str], bool] = is_number,
    ) -> None:
        self.path, self.encoding, self._quotes = path, encoding, quotes
        self._has_met_quotes = False
        self._head = self._read_head()
        text = "".join([line for _, line in self._head])
        present = [separator for separator in _SEPARATORS if separator in text]
        if names:
            self.separator = self._separator_for_width(present, len(names), is_likely_cell)
        else:
            self.separator = self._find_separator(present)
        rows = [row for row in self._split(iter(self._head), strict=False) if any(row.cells)]
        if not rows:
            raise bad_file(path, "the file is empty")
        self.header_line, self.names = _given_header(rows[0], names) if names else self._find_header(rows, is_header)
        self._titles = [row for row in rows if row.line < self.header_line]
        self.first_rows = [row for row in rows if row.line > self.header_line]
        if not self.first_rows:
            raise self.bad_header("the table is empty: no row follows this header")
        for row in self.first_rows:  # Callers judge the columns by these rows, so a total must not be among them.
            if not SUMMARY_WORDS.isdisjoint(row.cells):
                self._refuse_total(row)
        commas_may_be_in_cells = "," in text and (self.separator != "," or '"' in text)
        self.has_decimal_commas = commas_may_be_in_cells and are_commas_decimal(
            cell for row in self.first_rows for cell in row.cells
        )

    def rows(self, with_empty: bool = False) -> Iterator[Row]:
        """The rows under the header, each with one cell for each name.

        Empty rows are left out. With `with_empty`, one that spans the table comes as a row without cells.
        """
        width = len(self.names)
        word_counts = Counter[str]()  # of the rows whose only word is one such as "Total" or "Mean"
        closing_words: dict[str, int] = {}  # those that no other row has followed yet, with their lines
        for row in self._split(self._lines(), strict=True):
            line, cells = row
            if line <= self.header_line:
                continue
            if not (any(cells) or len(cells) == width == 1):  # In a table of one column, "" is a missing value.
                if with_empty and (len(cells) >= width or width == 1):
                    yield Row(line, [])
                continue
            if not SUMMARY_WORDS.isdisjoint(cells) and (position := self._summary_position(cells)) is not None:
                self._refuse_total(row)
                word_counts[cells[position]] += 1
                closing_words[cells[position]] = line
            elif closing_words:
                closing_words.clear()
            if len(cells) != width:
                self._fit_to_width(row)
            if cells == self.names and not is_number(cells[-1]):
                raise bad_file(self.path, "the header is repeated. Were two files joined? Remove this line", line)
            if self._has_met_quotes and self._quotes is None and "\n" in "".join(cells):
                refuse_joined_rows(self.path, row, self.separator)
            yield row
        for word, line in closing_words.items():
            if self._reaches_the_end and word in TOTAL_WORDS and word_counts[word] == 1:
                raise self.bad_total(f"its only word is {brief(word)}", line)

    def doubt_about_header(self) -> str | None:
        """Why the row that was taken for the header may be data. It is for callers that expect no particular names."""
        for line, cells in self._titles:
            if len(cells) == len(self.names) > 2 and cells.count("") == 1 and cells[0] and cells[-1]:
                return f"this row would be the header, but line {line} may be one that leaves a column unnamed"
        numbers = [name for name in self.names if is_number(name)]
        below = self.first_rows[0].cells
        is_like_the_next_row = all(is_number(name) == is_number(cell) for name, cell in zip(self.names, below) if name)
        if numbers and is_like_the_next_row and not _count_up(numbers):
            return f"this row would be the header, but has numbers such as {brief(numbers[0])} where the next row does"
        return None

    def check_quotes(self, column: int) -> None:
        """Refuses a column of text that may have lost quotation marks of its own. Call it after `rows()`."""
        if self._has_met_quotes and self._quotes is None and self.separator in OFTEN_UNQUOTED and self._is_quoted:
            below_header = (pair for pair in self._lines() if pair[0] > self.header_line)
            refuse_needless_quotes(self.path, below_header, self.separator, column)

    def bad_header(self, cause: str) -> ValueError:
        return bad_file(self.path, cause, self.header_line)

    def bad_total(self, sign: str, line: int) -> ValueError:
        cause = f"this row looks like a total, as {sign}. Delete the row, or change that word if the row is data"
        return bad_file(self.path, cause, line)

    # Lines and cells

    def _lines(self) -> NumberedLines:
        return enumerate(read_lines(self.path, self.encoding), 1)

    def _read_head(self) -> list[tuple[int, str]]:
        """The first lines that are not empty. Very long cells are cut short, as only the layout is wanted."""
        head, characters = [], 0
        for number, line in self._lines():
            characters += len(line)
            if len(line) > _HEAD_CHARACTERS and sum(map(line.count, _SEPARATORS + '"')) < _HEAD_CHARACTERS:
                line = _LONG_CELL.sub(r"\1", line)
            if line.strip(_SEPARATORS + " "):
                head.append((number, line))
                shows_layout = len(head) > 2 or len(line) > 4 * _HEAD_CHARACTERS
                if len(head) == _HEAD_LINES or (shows_layout and characters > _HEAD_CHARACTERS):
                    break
        return head

    def _split(self, lines: NumberedLines, strict: bool) -> Iterator[Row]:
        return split_rows(self.path, lines, self.separator, self._on_meeting_quotes, strict)

    def _on_meeting_quotes(self) -> bool:
        self._has_met_quotes = True
        return self._is_quoted

    @functools.cached_property
    def _is_quoted(self) -> bool:
        """Whether quotation marks enclose cells. To find out may take a pass over the file."""
        if self._quotes is not None:
            return self._quotes
        if self.separator not in OFTEN_UNQUOTED:
            return True
        counts = [count for _, line in self._head if (count := line.count(self.separator))]
        return not are_marks_text(self.path, self._lines(), self.separator, 1 + statistics.mode(counts or [0]))

    def _fit_to_width(self, row: Row) -> None:
        """Drops the empty cells that trailing separators make. Any other difference in width is an error."""
        width = len(self.names)
        if len(row.cells) < width:
            cure = "Fill in the row, unless the file is truncated"
        elif any(row.cells[width:]):
            cure = f"Name every column, and put quotes around cells that hold {self.separator!r}"
        else:
            del row.cells[width:]
            return
        raise bad_file(self.path, f"{len(row.cells)} cell(s) for {width} column(s). {cure}", row.line)

    # The separator

    def _find_separator(self, present: list[str]) -> str:
        """The separator that cuts the most lines into equally many cells."""
        if present == [","]:
            return ","
        scores = {separator: self._score(separator) for separator in present}
        return max(scores, key=scores.__getitem__) if any(scores.values()) else ","

    def _score(self, separator: str) -> int:
        """The rows of one width that a separator gives, under the reading of quotation marks that suits it best."""
        readings = [self._quotes is not False]
        if self._quotes is None and separator in OFTEN_UNQUOTED and any('"' in line for _, line in self._head):
            readings.append(False)
        return max(_count_rows_of_one_width(self._try_separator(separator, is_quoted)) for is_quoted in readings)

    def _try_separator(self, separator: str, is_quoted: bool) -> list[list[str]]:
        with contextlib.suppress(ValueError):  # Too many cells are an error only if this is the separator.
            rows = split_rows(self.path, iter(self._head), separator, lambda: is_quoted, strict=False)
            return [row.cells for row in rows if any(row.cells)]
        return []

    def _separator_for_width(self, present: list[str], width: int, is_likely_cell: Callable[[str], bool]) -> str:
        """The separator that gives the most rows of this width. If none gives any, a space may, as in ImageNet."""
        if width == 1:
            return ","
        scores: dict[str, tuple[int, bool, int]] = {}
        for separator in [*present, " "]:
            rows = self._try_separator(separator, self._quotes is not False)
            fitting = [cells for cells in rows if _filled_width(cells) <= width <= len(cells)]
            if fitting and not (separator == " " and scores):
                likely_cells = sum(is_likely_cell(cell) for cells in fitting for cell in cells)
                scores[separator] = len(fitting), separator == "\t", likely_cells
        best = [separator for separator, score in scores.items() if score == max(scores.values())]
        if len(best) > 1:
            cause = f"{best[0]!r} and {best[1]!r} each cut the rows into {width} cells. Give the file a header"
            raise bad_file(self.path, cause)
        return (best or present or [","])[0]

    # The header

    def _find_header(self, rows: list[Row], is_header: Callable[[list[str]], bool]) -> tuple[int, list[str]]:
        """The header's line, and the names in it."""
        candidates, numbers = _spanning_rows(rows)
        if numbers and not candidates:
            if _is_numbered_header(numbers, rows):
                candidates = [numbers]
            elif numbers is rows[0]:
                return 0, [""] * _filled_width(numbers.cells)
            else:
                cause = f"line {rows[0].line} is not a header for these columns. Give each a name, or remove that line"
                raise bad_file(self.path, cause, numbers.line)
        if not candidates:
            raise bad_file(self.path, "no row can be the header, as none has a name for each column", rows[0].line)
        line, cells = next((row for row in candidates if is_header(row.cells)), candidates[0])
        width = _filled_width(cells)
        if width < len(cells):  # An empty last heading is a trailing separator, unless every row has a value under it.
            width = max(width, min((_filled_width(row.cells) for row in rows if row.line > line), default=0))
        names = ["" if _UNNAMED.fullmatch(cell) else cell for cell in cells[:width]]
        names[0] = names[0].removeprefix("# ")  # np.savetxt writes a header so.
        return line, names

    # Totals

    def _summary_position(self, cells: list[str]) -> int | None:
        """Where the row has a word such as "Total" or "Mean", if all its other cells are numbers or empty."""
        words = [position for position, cell in enumerate(cells) if cell and not is_number(cell)]
        if len(words) != 1 or cells[words[0]] not in SUMMARY_WORDS:
            return None
        return None if self._is_label(words[0]) and any(cells[: words[0]]) else words[0]

    def _refuse_total(self, row: Row) -> None:
        """Refuses a row that has such a word, and is unlike the table's first rows."""
        if (position := self._summary_position(row.cells)) is None or not self._usual_columns:
            return
        word, columns = row.cells[position], self._usual_columns
        has_no_words = position < len(columns) and all(map(_NUMBER_TIME_OR_FILE.fullmatch, columns[position]))
        if has_no_words and not self._is_label(position):  # A class may be named "sum", as among handwritten digits.
            is_total = word in TOTAL_WORDS or not any(row.cells[:position])
        else:  # Among other words it takes a second sign: the row lacks a text that all the others have.
            lacking = (column for at, column in enumerate(columns) if not any(row.cells[at : at + 1]))
            is_total = word in TOTAL_WORDS and any(all(map(_is_text, column)) for column in lacking)
        if is_total:
            raise self.bad_total(f"its only word is {brief(word)}", row.line)

    @functools.cached_property
    def _usual_columns(self) -> list[tuple[str, ...]]:
        """The cells of the first rows by column, without the rows that may be totals."""
        usual = (row.cells for row in self.first_rows if self._summary_position(row.cells) is None)
        return list(itertools.zip_longest(*usual, fillvalue=""))

    def _is_label(self, position: int) -> bool:
        return position < len(self.names) and column_key(self.names[position]) in LABEL_HEADINGS


def _is_text(cell: str) -> bool:
    return bool(cell) and not is_number(cell)


def _count_up(names: list[str]) -> bool:
    """Whether the names are whole numbers that follow each other, as years do."""
    if len(names) < 2 or not all(name.isdigit() and len(name) < 10 for name in names):
        return False
    return all(int(second) == int(first) + 1 for first, second in itertools.pairwise(names))


def _filled_width(cells: Sequence[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return next(count for count in range(len(cells), 0, -1) if cells[count - 1])


def _count_rows_of_one_width(rows: list[list[str]]) -> int:
    """How many rows have the commonest width above 1. It is 0 if most rows from there on are not cut at all."""
    widths = list(map(len, rows))
    counts = Counter(width for width in widths if width > 1)
    if not counts:
        return 0
    width, count = counts.most_common(1)[0]
    return count if 2 * counts.total() >= len(widths) - widths.index(width) else 0


def _given_header(first_row: Row, names: list[str]) -> tuple[int, list[str]]:
    """The header's line and names, where the names are given. A first row that only repeats them is no data."""
    first_keys = list(map(column_key, first_row.cells[: _filled_width(first_row.cells)]))
    return first_row.line if first_keys == list(map(column_key, names)) else 0, names


def _spanning_rows(rows: list[Row]) -> tuple[list[Row], Row | None]:
    """The rows that could be the header, and the first row of numbers alone, above which they all lie.

    A row could be the header if it has a cell in each column that the later rows use. Rows of words that lack just
    one such cell come last in the list.
    """
    body = rows[len(rows) // 2 :]
    uses = Counter(position for row in body for position, cell in enumerate(row.cells) if cell)
    used = sorted(position for position, count in uses.items() if 2 * count > len(body))
    needed = used[1:] or used  # A first column of row numbers often has no name.
    full: list[Row] = []
    nearly_full: list[Row] = []
    for row in rows:
        gaps = sum(position >= len(row.cells) or not row.cells[position] for position in needed)
        if gaps == 1 and len(used) > 2 and len(row.cells) > used[-1] and not any(map(is_number, row.cells)):
            nearly_full.append(row)
        elif not gaps and all(is_number(cell) or is_missing(cell) for cell in row.cells):
            # With one column, only its place tells the header from a title: it is the last row above the numbers.
            is_one_column = len(used) == 1 and not (full and sum(map(bool, full[-1].cells)) > 1)
            return full[-1:] if is_one_column else full + nearly_full, row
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
