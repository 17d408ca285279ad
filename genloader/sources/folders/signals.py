"""Recordings of shape (time, channels), from CSV and NPY files."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from genloader.arguments import choice, flag, positive
from genloader.errors import brief
from genloader.sources.columns import (
    FloatType,
    blurred_columns,
    ends_with_sum,
    first_step_back,
    float_type,
    is_clock,
    needs_float64,
    why_no_channel,
)
from genloader.sources.files import bad_file, refuse_empty
from genloader.sources.folders.folder import FileFolder
from genloader.sources.labels import whole_number
from genloader.sources.tables.cells import (
    SUMMARY_WORDS,
    column_key,
    doubtful_thousands,
    is_missing,
    is_number,
    to_number,
)
from genloader.sources.tables.rows import MAX_CELLS, Row
from genloader.sources.tables.table import Table
from genloader.sources.text import checked_encoding, read_lines
from genloader.spec.field import Field

MAX_CSV_BYTES = 2**31
MAX_NPY_VALUES = 2**30

_FILES_COMPARED = 5  # to find the channels, so that one odd file fails alone, even if it is the first
_SUMMARY_CELLS = frozenset(form.format(word) for word in SUMMARY_WORDS for form in ("{}", '"{}"', " {}", "{} ", " {} "))

EmptyRows = Literal["skip", "gaps"]


class SignalFolder(FileFolder):
    """Recordings from a folder of CSV or NPY files, as (time, channels) float32, labelled by subfolder.

    A sample is `(signal, label)`, or the signal alone if there are no subfolders. Columns are matched by name, in any
    order and letter case; files without names are matched by position. An unnamed row-number column is not a channel.

    Args:
        root: The folder.
        columns: The names of the channels to read, in order. By default all, and every file must have the same ones.
            A column of times, labels or ids is then an error.
        sample_rate: The rate of the recordings in Hz, for later transforms. Nothing is resampled.
        missing: The value for gaps, such as `math.nan` or 0. Without it, an empty or `NA` cell is an error.
        class_names: The classes in the order of their labels; by default the sorted subfolders. `[]` gives no labels.
        encoding: The encoding of the CSV files.
        quotes: Whether quotation marks enclose cells, or are plain text. By default each file tells.
        empty_rows: `"gaps"` if a row of empty cells is a time without values, or `"skip"` to leave it out. Without
            it, such a row is an error if data follows it.
        dtype: The type of the signal. By default it is float32, and values that float32 cannot tell apart, such as
            time stamps or ids, are an error.
        ignore: Patterns of the files and folders to leave out, such as `["*.xlsx", "/subjects.csv"]`.
    """

    _suffixes = (".csv", ".tsv", ".npy")
    _unread_suffixes = (".npz", ".xls", ".xlsx", ".ods", ".mat", ".dat", ".parquet", ".feather", ".h5", ".edf", ".bdf")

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
        ignore: Sequence[str] | None = None,
    ) -> None:
        self.quotes = None if quotes is None else flag("quotes", quotes)
        self.empty_rows = None if empty_rows is None else choice("empty_rows", empty_rows, EmptyRows)
        self.dtype = float_type(dtype)
        if columns is not None and (isinstance(columns, str) or {isinstance(name, str) for name in columns} != {True}):
            raise ValueError(f"columns is a list of names, such as ['x', 'y']; got {brief(columns)}.")
        if sample_rate is not None:
            positive("sample_rate", sample_rate)
        super().__init__(root, class_names, ignore)
        self.columns = None if columns is None else list(columns)
        self.sample_rate, self.missing, self.encoding = sample_rate, missing, checked_encoding(encoding)
        self._channels = self.columns or self._usual_channels()  # "" for one without a name
        meta: dict = {"kind": "signal", "channels": [name or str(n) for n, name in enumerate(self._channels)]}
        if sample_rate is not None:
            meta["sample_rate"] = sample_rate
        self._declare(Field((None, len(self._channels)), self.dtype or "float32", meta=meta))

    def _cache_facts(self) -> dict[str, Any]:
        return {"channels": self._channels}  # the signature does not tell a channel named "0" from an unnamed one

    def _usual_channels(self) -> list[str]:
        """The channels that most of the first files have."""
        found: list[list[str]] = []
        first_error = None
        for path, _ in self._walk():
            try:
                if _is_npy(path):
                    found.append([""] * _map_array(path).shape[1])
                else:
                    found.append(_channel_names(self._file_format([])._table(path)))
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
        return self._file_format(self._channels).read(path)

    def _file_format(self, channels: list[str]) -> "SignalFormat":
        return SignalFormat(
            channels, self.columns, self.missing, self.encoding, self.quotes, self.empty_rows, self.dtype
        )


@dataclasses.dataclass
class SignalFormat:
    """Reads one recording. `channels` are those that the folder was found to have, and the rest are its arguments."""

    channels: list[str]
    columns: list[str] | None
    missing: float | None
    encoding: str
    quotes: bool | None
    empty_rows: str | None
    dtype: str | None

    def read(self, path: Path) -> np.ndarray:
        signal = self._read_array(path) if _is_npy(path) else self._read_table(path)
        if self.missing is not None:
            signal[np.isnan(signal)] = self.missing
        return signal

    def _read_array(self, path: Path) -> np.ndarray:
        array = _map_array(path)
        self._check_width(path, array.shape[1])
        return self._cast(path, array)

    def _read_table(self, path: Path) -> np.ndarray:
        table = self._table(path)
        positions = self._positions(table)
        _refuse_newest_first(table)
        signal = _parse_with_numpy(table, positions)
        if signal is None:
            values = (self._number(table, row, at) for row in self._time_steps(table) for at in positions)
            signal = np.fromiter(values, np.float64).reshape(-1, len(positions))
        if table.separator != ",":  # Where points separate thousands, commas do not separate cells.
            for position, channel in zip(positions, signal.T):
                _refuse_thousands(table, position, channel)
        if ends_with_sum(signal):
            last_line = max(row.line for row in table.rows())
            cause = "this row looks like a total, as it is the sum of those above. Delete it"
            raise bad_file(path, f"{cause}, or save the recording as NPY if the row is data", last_line)
        return self._cast(path, signal)

    def _time_steps(self, table: Table) -> Iterator[Row]:
        """The rows that each stand for a time. It raises if an empty row or the last row may not be what it seems."""
        filled_rows, last = 0, table.first_rows[0]
        empty_lines: list[int] = []
        for row in table.rows(with_empty=self.empty_rows != "skip"):
            if row.cells:
                filled_rows, last = filled_rows + 1, row
                yield row
            elif self.empty_rows == "gaps":
                yield Row(row.line, [""] * len(table.names))
            else:
                empty_lines.append(row.line)
        within = [line for line in empty_lines if line < last.line]  # Spreadsheets leave empty rows at the end.
        # On Windows, the csv module may leave a blank line after each row.
        is_double_spaced = len(table.names) == 1 and filled_rows > 2 and len(within) in (filled_rows - 1, filled_rows)
        if within and not is_double_spaced:
            cause = "this row is empty, and leaving it out would move the later rows up in time"
            cure = "Pass empty_rows='gaps' and missing= if it is a time without values, or else empty_rows='skip'"
            raise bad_file(table.path, f"{cause}. {cure}", within[0])
        word = last.cells[0]
        if word[:1].isalpha() and not (is_missing(word) or is_number(word)):
            above = [row.cells[0] for row in table.first_rows if row.line < last.line]
            if len(above) > 1 and all(map(is_number, above)):
                raise table.bad_total(f"it begins with {brief(word)}, and the others with a number", last.line)

    def _cast(self, path: Path, values: np.ndarray) -> np.ndarray:
        try:
            with np.errstate(over="raise", under="ignore"):
                signal = np.array(values, self.dtype or np.float32, order="C")
        except FloatingPointError:
            cause = f"it holds {np.nanmax(np.abs(values)):g}, which is too large for float32. Pass dtype='float64'"
            raise bad_file(path, cause) from None
        if self.dtype is None and (blurred := blurred_columns(values)):
            raise bad_file(path, needs_float64(self.channels[blurred[0]] or blurred[0] + 1))
        return signal

    def _table(self, path: Path) -> Table:
        if path.stat().st_size > MAX_CSV_BYTES:
            raise bad_file(path, f"the file is over the limit of {MAX_CSV_BYTES:,} bytes. Cut it up, or save it as NPY")
        wanted = set(map(column_key, self.columns or ()))
        if wanted:
            return Table(path, self.encoding, lambda cells: wanted <= set(map(column_key, cells)), self.quotes)
        return Table(path, self.encoding, lambda cells: not any(map(is_number, cells)), self.quotes)

    def _positions(self, table: Table) -> list[int]:
        """Where the source's channels are in this file."""
        if not table.header_line or not all(self.channels):
            positions = _channel_positions(table)
            self._check_width(table.path, len(positions))
            return positions
        positions = [table.position(name) for name in self.channels]
        if not self.columns and (extra := sorted(set(_channel_positions(table)).difference(positions))):
            names = brief([table.names[position] for position in extra])
            raise table.bad_header(f"the other files lack the column(s) {names}. Pass columns= to choose the channels")
        return positions

    def _check_width(self, path: Path, width: int) -> None:
        if width != len(self.channels):
            cause = f"it has {width} channel(s), not {len(self.channels)}, and no names to match them by"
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


def _parse_with_numpy(table: Table, positions: list[int]) -> np.ndarray | None:
    """The channels of a file of plain numbers, several times as fast as cell by cell.

    It returns None for any file that `Table.rows` might read otherwise or refuse, which then has the last word.
    """
    if table.has_decimal_commas:
        return None
    # A column of text that is no channel becomes 1 where it names a total, and 0 elsewhere.
    others = set(range(len(table.names))).difference(positions)
    texts = [at for at, cell in enumerate(table.first_rows[0].cells) if at in others and not is_number(cell)]
    converters: dict = dict.fromkeys(texts, _SUMMARY_CELLS.__contains__)
    lines: Iterator[str] = itertools.islice(read_lines(table.path, table.encoding, MAX_CELLS), table.header_line, None)
    if len(table.names) == 1:  # NumPy would pass over a blank line, which here may be a gap.
        lines = (line or "?" for line in lines)
    try:
        values = np.loadtxt(lines, delimiter=table.separator, comments=None, converters=converters, ndmin=2)
    except ValueError:
        return None
    if values.shape[1] != len(table.names) or values[:, texts].any():
        return None
    return values[:, positions]


def _first_cells(table: Table, position: int) -> list[str]:
    return [cells[position] for _, cells in table.first_rows if position < len(cells)]


def _first_numbers(table: Table, position: int) -> list[float]:
    return [float(cell.replace(",", ".")) for cell in _first_cells(table, position) if is_number(cell)]


def _refuse_thousands(table: Table, position: int, values: np.ndarray) -> None:
    """The first rows settle it, unless they hold whole numbers alone and a later row has a fraction."""
    are_fractions_late = not any("." in cell for cell in _first_cells(table, position)) and not table.has_decimal_commas
    rows = table.rows() if are_fractions_late and (np.modf(values)[0] > 0).any() else table.first_rows
    if doubt := doubtful_thousands((line, cells[position]) for line, cells in rows if position < len(cells)):
        cure = "Remove any thousands separators, or give each number of that column a decimal point"
        raise bad_file(table.path, f"{doubt[1]}. {cure}", doubt[0])


def _refuse_newest_first(table: Table) -> None:
    for position, name in enumerate(table.names):
        if not is_clock(name):
            continue
        numbers = _first_numbers(table, position)
        if first_step_back(np.array(numbers) if numbers else _first_cells(table, position)) is not None:
            cause = f"the times in column {brief(name)} fall, so the recording would run backwards"
            raise bad_file(table.path, f"{cause}. Sort the rows with the oldest first, or rename that column")


def _channel_names(table: Table) -> list[str]:
    """The channels that the file has if the user has named none."""
    positions = _channel_positions(table)
    for position in positions:
        if cause := why_no_channel(table.names[position], _first_numbers(table, position)):
            raise table.bad_header(cause)
    return [table.names[position] for position in positions]


def _channel_positions(table: Table) -> list[int]:
    """Every column but those that have no name and hold row numbers, or nothing."""
    positions = []
    for index, name in enumerate(table.names):
        if name:
            positions.append(index)
            continue
        filled = [(line, cells[index]) for line, cells in table.first_rows if index < len(cells) and cells[index]]
        if filled and not table.header_line:
            positions.append(index)
            continue
        for line, cell in filled:
            if whole_number(cell) is None:
                cause = f"column {index + 1} has no name, and holds {brief(cell)}, which is no row number"
                raise bad_file(table.path, f"{cause}. Name the column, or leave it out with columns=", line)
    if not positions:
        raise table.bad_header("no column has a name")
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
