"""Recordings of shape (time, channels), from CSV and NPY files."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from genloader.arguments import choice, flag, positive
from genloader.errors import brief
from genloader.sources.files import bad_file, refuse_empty, text_lines, warn_of
from genloader.sources.folders.folder import Folder
from genloader.sources.labels import is_missing, whole_number
from genloader.sources.tables.csv_rows import MAX_CELLS, Row
from genloader.sources.tables.precision import FloatType, blurred, blurred_columns, float_type
from genloader.sources.tables.table import Table, column_key, is_number, thousands_in_doubt, to_number
from genloader.sources.tables.totals import SUMMARY_WORDS, warn_of_total
from genloader.spec.field import Field

MAX_CSV_BYTES = 2**31
MAX_NPY_VALUES = 2**30

_FILES_COMPARED = 5  # to find the channels, so that one odd file fails alone, even if it is the first
_TAIL_BYTES = 4096
_SUMMARY_CELLS = frozenset(form.format(word) for word in SUMMARY_WORDS for form in ("{}", '"{}"', " {}", "{} ", " {} "))

EmptyRows = Literal["skip", "gaps"]


class SignalFolder(Folder):
    """Recordings from a folder of CSV or NPY files, as (time, channels) float32, labelled by subfolder.

    A sample is `(signal, label)`, or the signal alone if there are no subfolders. Columns are matched by name, in any
    order and letter case; files without names are matched by position. An unnamed row-number column is not a channel.

    Args:
        root: The folder.
        columns: The names of the channels to read, in order. By default all, and every file must have the same ones.
        sample_rate: The rate of the recordings in Hz, for later transforms. Nothing is resampled.
        missing: The value for gaps, such as `math.nan` or 0. Without it, an empty or `NA` cell is an error.
        class_names: The classes in the order of their labels; by default the sorted subfolders. `[]` gives no labels.
        encoding: Of the CSV files.
        quotes: Whether quotation marks enclose cells, or are plain text. By default each file tells.
        empty_rows: `"gaps"` if a row of empty cells is a time without values, or `"skip"`. By default it is skipped
            with a warning.
        dtype: `"float64"` keeps time stamps and ids. By default it is float32, with a warning if that blurs them.
    """

    _suffixes = (".csv", ".tsv", ".npy")
    __quotes: bool | None = None
    __empty_rows: EmptyRows | None = None
    __dtype: FloatType | None = None

    def __init__(
        self,
        root: str | Path,
        columns: Sequence[str] | None = None,
        *,
        sample_rate: float | None = None,
        missing: float | None = None,
        class_names: Sequence[str | int] | None = None,
        encoding: str = "utf-8",
        quotes: bool | None = None,
        empty_rows: EmptyRows | None = None,
        dtype: FloatType | None = None,
    ) -> None:
        self.__quotes = None if quotes is None else flag("quotes", quotes)
        self.__empty_rows = None if empty_rows is None else choice("empty_rows", empty_rows, EmptyRows)
        self.__dtype = float_type(dtype)
        if columns is not None and (isinstance(columns, str) or {isinstance(name, str) for name in columns} != {True}):
            raise ValueError(f"columns is a list of names, such as ['x', 'y']; got {brief(columns)}.")
        if sample_rate is not None:
            positive("sample_rate", sample_rate)
        super().__init__(root, class_names)
        self.columns = None if columns is None else list(columns)
        self.sample_rate, self.missing, self.encoding = sample_rate, missing, encoding
        self._channels = self.columns or self._usual_channels()  # "" for one without a name
        meta: dict = {"kind": "signal", "channels": [name or str(n) for n, name in enumerate(self._channels)]}
        if sample_rate is not None:
            meta["sample_rate"] = sample_rate
        self._declare(Field((None, len(self._channels)), self.__dtype or "float32", meta=meta))

    def _cache_facts(self) -> dict[str, Any]:
        return {"channels": self._channels}  # the signature does not tell a channel named "0" from an unnamed one

    def _usual_channels(self) -> list[str]:
        found: list[list[str]] = []
        first_error = None
        for path, _ in self._walk():
            try:
                if _is_npy(path):
                    found.append([""] * _map_array(path).shape[1])
                else:
                    table = self._table(path)
                    found.append([table.names[index] for index in _channel_positions(table)])
            except (OSError, ValueError) as error:
                first_error = first_error or error
            if len(found) == _FILES_COMPARED:
                break
        if first_error and not found:
            raise first_error
        width = Counter(map(len, found)).most_common(1)[0][0]
        named = [names for names in found if len(names) == width and all(names)]
        keys = [sorted(map(column_key, names)) for names in named]
        return named[keys.index(max(keys, key=keys.count))] if named else [""] * width

    def _read(self, path: Path) -> np.ndarray:
        signal = self._read_array(path) if _is_npy(path) else self._read_table(path)
        if self.missing is not None:
            signal[np.isnan(signal)] = self.missing
        return signal

    def _read_array(self, path: Path) -> np.ndarray:
        array = _map_array(path)
        self._check_width(path, array.shape[1])
        return self.__narrowed(path, array)

    def _read_table(self, path: Path) -> np.ndarray:
        table = self._table(path)
        positions = self._positions(table)
        for index in positions if table.delimiter != "," else ():  # where points part thousands, commas part no cells
            if doubt := thousands_in_doubt(row.cells[index] for row in table.first_rows if index < len(row.cells)):
                warn_of(path, f"{doubt}, or give each number of that column a decimal point")
        signal = _parse_plain(table, positions)
        if signal is None:
            values = (self._number(table, row, index) for row in self.__times(table) for index in positions)
            signal = np.fromiter(values, np.float64).reshape(-1, len(positions))
        if _ends_with_sum(signal):
            warn_of_total(path, "it is the sum of those above")
        return self.__narrowed(path, signal)

    def __times(self, table: Table) -> Iterator[Row]:
        """The rows that stand for a time."""
        count = skipped = skipped_within = first_empty = 0
        last = table.first_rows[0]
        for row in table.rows(marks_empty=self.__empty_rows != "skip"):
            if row.cells:
                count, skipped_within, last = count + 1, skipped, row
                yield row
            elif self.__empty_rows == "gaps":
                yield Row(row.line, [""] * len(table.names))
            else:
                first_empty, skipped = first_empty or row.line, skipped + 1
        # Spreadsheets leave empty rows at the end, and on Windows the csv module may leave a blank line after each row.
        is_double_spaced = len(table.names) == 1 and count > 2 and skipped_within in (count - 1, count)
        if skipped_within and not is_double_spaced:
            cause = f"{skipped_within:,} empty row(s) are left out, so the later ones move up in time"
            fix = "Pass empty_rows='gaps' and missing= if they are times without values, or else empty_rows='skip'"
            warn_of(table.path, f"{cause}. {fix}", first_empty)
        if len(table.first_rows) > 2 and last.cells[0][:1].isalpha() and not is_missing(last.cells[0]):
            above = (row.cells[0] for row in table.first_rows if row.line != last.line)
            if not is_number(last.cells[0]) and all(cell.lstrip("-")[:1].isdigit() for cell in above):
                warn_of_total(table.path, f"it begins with {brief(last.cells[0])}", last.line)

    def __narrowed(self, path: Path, values: np.ndarray) -> np.ndarray:
        try:
            with np.errstate(over="raise", under="ignore"):
                signal = np.array(values, self.__dtype or np.float32, order="C")
        except FloatingPointError:
            cause = f"it holds {np.nanmax(np.abs(values)):g}, which is too large for float32. Pass dtype='float64'"
            raise bad_file(path, cause) from None
        for index in [] if self.__dtype else blurred_columns(values):
            warn_of(self.root, blurred(brief(self._channels[index] or index + 1)))  # once, and not for each file
        return signal

    def _table(self, path: Path) -> Table:
        if path.stat().st_size > MAX_CSV_BYTES:
            raise bad_file(path, f"the file is over the limit of {MAX_CSV_BYTES:,} bytes. Cut it up, or save it as NPY")
        wanted = set(map(column_key, self.columns or ()))
        if wanted:
            return Table(path, self.encoding, lambda cells: wanted <= set(map(column_key, cells)), self.__quotes)
        return Table(path, self.encoding, lambda cells: not any(map(is_number, cells)), self.__quotes)

    def _positions(self, table: Table) -> list[int]:
        """Where the source's channels are in this file."""
        if not table.header_line or not all(self._channels):
            positions = _channel_positions(table)
            self._check_width(table.path, len(positions))
            return positions
        positions = [table.position(name) for name in self._channels]
        if not self.columns and (extra := [table.names[n] for n in _channel_positions(table) if n not in positions]):
            cause = f"the other files lack the column(s) {brief(extra)}. Pass columns= to choose the channels"
            raise bad_file(table.path, cause, table.header_line)
        return positions

    def _check_width(self, path: Path, width: int) -> None:
        if width != len(self._channels):
            cause = f"it has {width} channel(s), not {len(self._channels)}, and no names to match them by"
            raise bad_file(path, f"{cause}. A recording has a row for each time and a column for each channel")

    def _number(self, table: Table, row: Row, index: int) -> float:
        cell = row.cells[index]
        try:
            return to_number(cell, table.has_decimal_commas)
        except ValueError as error:
            if is_missing(cell) and self.missing is not None:
                return self.missing
            cause = f"column {brief(table.names[index] or index + 1)} {error}"
            if is_missing(cell):
                cause += ". Pass missing= to fill such gaps with a number, or with math.nan"
            elif row.line == table.first_rows[0].line:
                cause += ". If the column is not a channel, choose the channels with columns="
            raise bad_file(table.path, cause, row.line) from None


def _parse_plain(table: Table, positions: list[int]) -> np.ndarray | None:
    """The channels by NumPy's fast parser, or None if the file needs reading cell by cell, if only to find a fault."""
    if table.has_decimal_commas:
        return None
    # A cell that is no channel becomes 1 if it names a total. A set's method is the quickest converter that can tell.
    ignored: dict = {index: _SUMMARY_CELLS.__contains__ for index in range(len(table.names)) if index not in positions}
    lines: Iterator[str] = itertools.islice(text_lines(table.path, table.encoding, MAX_CELLS), table.header_line, None)
    if len(table.names) == 1:  # NumPy would pass over a blank line, which here may be a gap
        lines = ("?" if line == "\n" else line for line in lines)
    try:
        values = np.loadtxt(lines, delimiter=table.delimiter, comments=None, converters=ignored, ndmin=2)
    except ValueError:
        return None
    if values.shape[1] != len(table.names) or values[:, list(ignored)].any():
        return None
    if 0 in ignored and not table.first_rows[0].cells[0][:1].isalpha() and _last_cells(table.path)[0][:1].isalpha():
        return None
    return values[:, positions]


def _tail(path: Path) -> str:
    """The end of a file, roughly decoded: enough for a hint."""
    with path.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
        return file.read().replace(b"\0", b"").decode(errors="ignore").rstrip("\t;|, \r\n")


def _last_cells(path: Path) -> list[str]:
    last = _tail(path).replace("\r", "\n").rpartition("\n")[2]
    return [cell.strip(' "') for cell in re.split("[\t;|,]", last)]


def _ends_with_sum(signal: np.ndarray) -> bool:
    """Whether the last row is the sum of the others, and stands out too far for that to be chance."""
    above, last = signal[:-1], signal[-1]
    with np.errstate(all="ignore"):
        if len(above) < 3 or not abs(above[:, -1].sum() - last[-1]) <= 1e-6 * abs(last[-1]):
            return False
        stands_out = (np.count_nonzero(above, axis=0) > 2) & (np.abs(last) > 1.5 * np.abs(above).max(axis=0))
        return bool(stands_out.any()) and np.allclose(above.sum(axis=0), last, rtol=1e-6, atol=0)


def _channel_positions(table: Table) -> list[int]:
    """Every column but those that have no name and hold row numbers, or nothing."""
    positions = []
    for index, name in enumerate(table.names):
        cells = [row.cells[index] for row in table.first_rows if index < len(row.cells) and row.cells[index]]
        if name or (cells and not table.header_line):
            positions.append(index)
        elif any(whole_number(cell) is None for cell in cells):
            cause = f"column {index + 1} has no name, and holds no row numbers. Name it, or leave it out with columns="
            raise bad_file(table.path, cause, table.header_line)
    if not positions:
        raise bad_file(table.path, "no column has a name", table.header_line)
    return positions


def _is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _map_array(path: Path) -> np.ndarray:
    """The file's array as (time, channels), with none of its data read yet."""
    refuse_empty(path)
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError, OSError) as error:
        if isinstance(error, OSError) and getattr(error, "winerror", None) != 8:  # for a map longer than its file
            raise
        raise bad_file(path, f"the file is truncated, or not an NPY array of numbers ({error})") from None
    if array.dtype.kind not in "biuf" or array.ndim not in (1, 2):
        found = f"{array.dtype} of shape {array.shape}"
        raise bad_file(path, f"it holds {found}, but a recording is real numbers of shape (time, channels) or (time,)")
    if not array.size:
        raise bad_file(path, f"the array is empty, with shape {array.shape}")
    if array.size > MAX_NPY_VALUES:
        raise bad_file(path, f"its shape {array.shape} is over the limit of {MAX_NPY_VALUES:,} values. Cut it up")
    return array.reshape(len(array), -1)
