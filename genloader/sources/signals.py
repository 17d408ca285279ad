"""Recordings of shape (time, channels), from CSV and NPY files."""

import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from genloader.arguments import positive
from genloader.errors import brief
from genloader.sources.files import bad_file, refuse_empty, text_lines
from genloader.sources.folder import Folder
from genloader.sources.labels import is_missing, whole_number
from genloader.sources.table import Row, Table, column_key, is_number, to_number
from genloader.spec.field import Field

MAX_CSV_BYTES = 2**31
MAX_NPY_VALUES = 2**30

_FILES_COMPARED = 5  # to find the channels, so that one odd file fails alone, even if it is the first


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
    """

    _suffixes = (".csv", ".tsv", ".npy")

    def __init__(
        self,
        root: str | Path,
        columns: Sequence[str] | None = None,
        *,
        sample_rate: float | None = None,
        missing: float | None = None,
        class_names: Sequence[str | int] | None = None,
        encoding: str = "utf-8",
    ) -> None:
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
        self._declare(Field((None, len(self._channels)), "float32", meta=meta))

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
        return _as_float32(path, array)

    def _read_table(self, path: Path) -> np.ndarray:
        table = self._table(path)
        positions = self._positions(table)
        signal = _parse_plain(table, positions)
        if signal is None:
            values = (self._number(table, row, index) for row in table.rows() for index in positions)
            signal = np.fromiter(values, np.float64).reshape(-1, len(positions))
        return _as_float32(path, signal)

    def _table(self, path: Path) -> Table:
        if path.stat().st_size > MAX_CSV_BYTES:
            raise bad_file(path, f"the file is over the limit of {MAX_CSV_BYTES:,} bytes. Cut it up, or save it as NPY")
        wanted = set(map(column_key, self.columns or ()))
        if wanted:
            return Table(path, self.encoding, lambda cells: wanted <= set(map(column_key, cells)))
        return Table(path, self.encoding, lambda cells: not any(map(is_number, cells)))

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
    lines = itertools.islice(text_lines(table.path, table.encoding), table.header_line, None)
    ignored: dict = {index: len for index in range(len(table.names)) if index not in positions}
    try:
        values = np.loadtxt(lines, delimiter=table.delimiter, comments=None, converters=ignored, ndmin=2)
    except ValueError:
        return None
    return values[:, positions] if values.shape[1] == len(table.names) else None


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
    except (ValueError, OverflowError) as error:
        raise bad_file(path, f"the file is truncated, or not an NPY array of numbers ({error})") from None
    if array.dtype.kind not in "biuf" or array.ndim not in (1, 2):
        found = f"{array.dtype} of shape {array.shape}"
        raise bad_file(path, f"it holds {found}, but a recording is real numbers of shape (time, channels) or (time,)")
    if not array.size:
        raise bad_file(path, f"the array is empty, with shape {array.shape}")
    if array.size > MAX_NPY_VALUES:
        raise bad_file(path, f"its shape {array.shape} is over the limit of {MAX_NPY_VALUES:,} values. Cut it up")
    return array.reshape(len(array), -1)


def _as_float32(path: Path, array: np.ndarray) -> np.ndarray:
    try:
        with np.errstate(over="raise", under="ignore"):
            return np.array(array, np.float32, order="C")
    except FloatingPointError:
        raise bad_file(path, f"it holds {np.nanmax(np.abs(array)):g}, which is too large for float32") from None
