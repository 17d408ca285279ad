"""The windows of a long series, each an item of its own."""

import sys
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from genloader import arguments
from genloader.errors import GenloaderWarning, SignatureError, brief
from genloader.pipeline.source import Source
from genloader.sources.array_rows import RowReader, reader_for
from genloader.sources.columns import ends_with_sum, first_step_back, is_clock, why_no_channel
from genloader.spec.field import Field

_ROWS_EXAMINED = 100
_TEXT_DATES_EXAMINED = 20_000

Columns = str | int | Sequence[str | int]


class TimeSeries(Source):
    """Sliding windows over an array, in memory or on disk, or a DataFrame that has a row for each time.

    An item is the row at which a window starts, so one long series shuffles fully, has a length and runs on all
    workers. No window is stored. A sample is the window, or `(window, target)` if there is a `horizon`.

    Args:
        data: Numbers, with time on the first axis and any columns on the second. If a table has times, in its index
            or in a column, they must not fall within a group.
        size: Rows in a window.
        shift: Rows from the start of one window to the next.
        horizon: The target is the row that lies this far past the window's last. A list gives a row for each.
        columns: The names or positions of the window's columns; by default all. One outside a list gives no axis.
        targets: The same for the target; by default the window's.
        group: A column's name, or a value for each row. No window or target reaches across a change in it.
    """

    _has_items_at_hand = True

    def __init__(
        self,
        data: Any,
        size: int,
        shift: int = 1,
        horizon: int | Sequence[int] | None = None,
        *,
        columns: Columns | None = None,
        targets: Columns | None = None,
        group: Any = None,
    ) -> None:
        self.size, self.shift = arguments.whole("size", size), arguments.whole("shift", shift)
        self.horizon = _horizon(horizon)
        if targets is not None and horizon is None:
            raise ValueError("targets has no effect without horizon=.")
        self.columns, self.targets = _choice("columns", columns), _choice("targets", targets)
        self._headings: dict[tuple, list[str]] = {}  # the names of a window's columns, by the path of its field
        if hasattr(data, "columns") and hasattr(data, "iloc"):
            is_named = group is not None and not np.ndim(group)
            group = _column(data, group) if is_named else group
            channels = [name for name in data.columns if not (is_named and name == group.name)]
            window = channels if columns is None else columns
            self._data, self._picks = _from_table(data, window), (None, None)
            self._headings[(0,) if self.horizon else ()] = list(map(str, np.array(window, object, ndmin=1)))
            if columns is None:
                _check_channels(channels, self._data)
            self._ahead = self._data if targets is None else _from_table(data, targets)
        else:
            self._data = self._ahead = _numbers(data)
            self._picks = (
                _positions(self._data, columns),
                _positions(self._data, columns if targets is None else targets),
            )
        self._edges = _edges(group, len(self._data))
        if hasattr(data, "iloc") and len(data):
            _check_footer(data, self._data)
            _check_order(data, self._edges)
        self._check_lengths(group)
        example = self.sample(self.items()[0], None)  # type: ignore[arg-type]
        fields = [Field(np.shape(part), part.dtype) for part in (example if self.horizon else [example])]
        self.signature = tuple(fields) if self.horizon else fields[0]

    @property
    def _reach(self) -> int:
        """The rows from a window's first to its last target."""
        return self.size + int(np.max(self.horizon or 0))

    def items(self) -> Sequence[int]:
        if len(self._edges) == 2:
            return range(0, len(self._data) - self._reach + 1, self.shift)
        return _Starts(self._edges, self._reach, self.shift)

    def sample(self, item: int, rng: np.random.Generator) -> Any:
        block = self._windows(np.array([item]))
        return tuple(part[0] for part in block) if self.horizon else block[0]

    def sample_many(self, items: Sequence[int], rngs: Sequence[np.random.Generator]) -> Any:
        return self._windows(np.fromiter(items, np.int64, len(items)))

    def _windows(self, starts: np.ndarray) -> Any:
        data, (columns, targets) = self._data, self._picks
        if columns is None and isinstance(data, np.ndarray):  # A view of all windows is the quickest to copy from.
            shape, strides = (len(data) - self.size + 1, self.size, *data.shape[1:]), (data.strides[0], *data.strides)
            windows = np.lib.stride_tricks.as_strided(data, shape, strides, writeable=False)[starts]
        else:
            windows = _picked(data, np.add.outer(starts, np.arange(self.size)), columns)
        if not self.horizon:
            return windows
        return windows, _picked(self._ahead, np.add.outer(starts + self.size - 1, self.horizon), targets)

    def _check_lengths(self, group: Any) -> None:
        lengths = np.diff(self._edges)
        if (longest := lengths.max()) < self._reach:
            what = "the series has" if len(lengths) == 1 else "the longest group has"
            raise ValueError(f"TimeSeries needs {self._reach} rows for a sample, but {what} {longest}.")
        if short := int((lengths < self._reach).sum()):
            if 2 * (lengths == 1).sum() > len(lengths) > 2 * len(set(map(str, np.asarray(group)[self._edges[:-1]]))):
                raise ValueError(
                    "The rows of the groups alternate, so most give no window. Sort them by group, then by time."
                )
            warnings.warn(
                f"TimeSeries needs {self._reach} rows, so {short:,} of {len(lengths):,} groups give no samples.",
                GenloaderWarning,
                stacklevel=3,
            )

    def _rows_of(self, items: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        starts = np.array(items, np.int64)
        return self._edges.searchsorted(starts, side="right"), starts, starts + self._reach

    def _data_of_rows(self) -> Any:
        return self._data

    def _cache_facts(self) -> dict[str, Any]:
        return {"data": self._data, "group": self._edges, "targets": (self._ahead, self._picks)}


class _Starts(Sequence):
    """The rows at which the windows of several groups start, worked out on demand."""

    def __init__(self, edges: np.ndarray, reach: int, shift: int) -> None:
        self._firsts, self._shift = edges[:-1], shift
        self._before = np.cumsum([0, *np.maximum(0, (np.diff(edges) - reach) // shift + 1)])

    def __len__(self) -> int:
        return int(self._before[-1])

    def __getitem__(self, at: Any) -> Any:
        places = range(len(self))[at]
        return self.__getitems__(places) if isinstance(at, slice) else self.__getitems__([places])[0]

    def __getitems__(self, places: Any) -> list[int]:
        groups = self._before.searchsorted(places := np.array(places, int), side="right") - 1
        return (self._firsts[groups] + (places - self._before[groups]) * self._shift).tolist()


def _picked(data: Any, rows: np.ndarray, columns: np.ndarray | None) -> np.ndarray:
    """Some rows and columns. They are picked in one step, so that the other columns of a memmap are not read."""
    if isinstance(data, RowReader) and columns is not None:
        return data[rows].take(columns, axis=rows.ndim)
    return data[rows] if columns is None else data[rows[..., None] if columns.ndim else rows, columns]


def _horizon(horizon: Any) -> int | list[int] | None:
    if np.ndim(horizon) == 1 and len(horizon):
        return [arguments.whole("horizon", step) for step in horizon]
    return arguments.optional_whole("horizon", horizon)


def _choice(name: str, columns: Any) -> Any:
    """Checks a choice of columns. A set's order changes between runs, and a mask would pass for positions 0 and 1."""
    is_mask = isinstance(columns, Collection) and any(isinstance(part, bool | np.bool_) for part in columns)
    suits = not (is_mask or isinstance(columns, set | frozenset | slice))
    arguments.require(suits, name, "a column's name or position, or a list of them", columns)
    return columns


def _numbers(data: Any) -> Any:
    if isinstance(data, np.ndarray) and np.ma.is_masked(data):
        raise SignatureError("data is a masked array, whose mask would be lost. Use .filled().")
    array = np.asarray(data) if (reader := reader_for(data)) is None else reader
    if not array.ndim or array.dtype.kind not in "biufc":
        raise TypeError(
            f"TimeSeries takes an array of numbers with a row for each time, or a table; got {brief(data)}."
        )
    if hasattr(data, "iloc"):
        _check_integers(data, array)
    return array


def _check_integers(column: Any, stored: Any) -> None:
    """Refuses a pandas column whose integers have changed in `stored`, its values as floats. Gaps do not count."""
    if column.dtype.kind == "f" or stored.dtype.kind in "iu":
        return
    is_there = column.notna().to_numpy()
    exact = np.asarray(column[is_there])
    with np.errstate(invalid="ignore"):
        if exact.dtype.kind in "iu" and not np.array_equal(stored[is_there].real.astype(exact.dtype), exact):
            raise SignatureError(f"The column {brief(column.name)} has integers that {stored.dtype} cannot hold.")


def _positions(data: np.ndarray, columns: Any) -> Any:
    if columns is None:
        return None
    width, listed = data.shape[1] if data.ndim > 1 else 0, np.ravel(np.array(columns, object)).tolist()
    if not listed or not all(arguments.is_whole(at) and -width <= at < width for at in listed):
        raise ValueError(f"The data is an array of {width} columns, which go by position; got {brief(columns)}.")
    return np.array(columns)


def _column(table: Any, name: Any) -> Any:
    """The column of that name. A number is a position, unless some column's name is a number of the same sign."""
    numbers = filter(arguments.is_whole, table.columns)
    is_position = arguments.is_whole(name) and not any((number < 0) == (name < 0) for number in numbers)
    if is_position and -table.shape[1] <= name < table.shape[1]:
        return table.iloc[:, name]
    if (found := list(table.columns).count(name)) != 1:
        raise ValueError(f"The table has {found or 'no'} columns named {brief(name)}, among {brief(list(table))}.")
    return table[name]


def _from_table(table: Any, names: Any) -> np.ndarray:
    """The columns as one array in row order, of the least dtype that holds them all."""
    is_list = np.iterable(names) and not isinstance(names, str)
    found = [_column(table, name) for name in (names if is_list else [names])]
    arrays = [np.asarray(column) for column in found]
    arguments.require(arrays, "columns and targets", "at least one column", names)
    for column, array in zip(found, arrays):
        if array.dtype.kind not in "biufc":
            raise SignatureError(
                f"The column {brief(column.name)} holds {column.dtype}, not numbers. Leave it out with columns=, "
                "name it as group=, or convert it."
            )
    joined = np.stack(arrays, axis=1)
    for column, stored in zip(found, joined.T):
        _check_integers(column, stored)
    return joined if is_list else joined[:, 0]


def _check_channels(names: list, values: np.ndarray) -> None:
    """Refuses a column of times, labels or ids. The past of a "target" is a usual input of a forecast, and passes."""
    for name, column in zip(names, values[:_ROWS_EXAMINED].real.T.astype(float)):
        if str(name).lower() != "target" and (cause := why_no_channel(name, column.tolist())):
            raise ValueError(f"The table's {cause}.")


def _check_footer(table: Any, values: np.ndarray) -> None:
    """Refuses the rows that pandas keeps from a spreadsheet's file, but that are no times: a total, and empty rows."""
    as_they_are = "To take the rows as they are, pass an array of the columns."
    if ends_with_sum(values.reshape(len(values), -1)):
        raise ValueError(
            "The table's last row looks like a total, as it is the sum of those above. Drop it with table.iloc[:-1]. "
            + as_they_are
        )
    has_times = table.ndim == 2 and any(map(is_clock, table.columns))
    if has_times and len(empty := np.flatnonzero(table.isna().all(axis=1))):
        raise ValueError(
            f"The table's row .iloc[{empty[0]}] is empty, and lacks even its time. Drop such rows with "
            f"table.dropna(how='all'). {as_they_are}"
        )


def _check_order(table: Any, edges: np.ndarray) -> None:
    """Refuses a pandas table that has times out of order, unless one of its columns or indexes of dates is in order."""
    named = [table.index.get_level_values(level) for level in range(table.index.nlevels)]
    named += [column for _, column in table.items()] if table.ndim == 2 else []
    falls = [found for values in named if (found := _falling_rows(values, edges)) is not None]
    if falls and all(len(rows) for rows in falls):
        raise ValueError(
            f"The table is not in the order of time: row .iloc[{falls[0][0]}] is earlier than the row before it. Sort "
            "it with sort_index() or sort_values(), after pandas.to_datetime() if its dates are text, or pass group= "
            "if it holds several series. To take the rows as they are, pass table.to_numpy()."
        )


def _falling_rows(values: Any, edges: np.ndarray) -> np.ndarray | None:
    """Rows that are earlier than the one before them in their group, or None if the values tell no order.

    Dates that pandas reads without a guess must never fall. Other times are judged as those of a `SignalFolder` are.
    """
    pandas = sys.modules["pandas"]
    times = pandas.Series(values.array)
    row = None
    if isinstance(times.dtype, pandas.PeriodDtype):
        times = times.dt.to_timestamp()
    elif times.dtype.kind == "O" and (is_clock(values.name) or isinstance(values, pandas.Index)):
        texts, times = times, pandas.to_datetime(times, format="ISO8601", errors="coerce", utc=True)
        if times.nunique() < 2:
            row = first_step_back(list(map(str, texts.iloc[:_TEXT_DATES_EXAMINED])), edges)
    elif times.dtype.kind in "iuf" and is_clock(values.name):
        row = first_step_back(times.to_numpy(float, na_value=np.nan), edges)
    if times.dtype.kind not in "mM" or times.nunique() < 2:
        return None if row is None else np.array([row])
    before = times.ffill().shift()
    falls, rises = (np.flatnonzero(found.fillna(False)) for found in (times < before, times > before))
    falls, rises = np.setdiff1d(falls, edges, assume_unique=True), np.setdiff1d(rises, edges, assume_unique=True)
    return falls if len(falls) or len(rises) else None


def _edges(group: Any, rows: int) -> np.ndarray:
    """The first row of each run of equal values, and then the end."""
    if group is None:
        return np.array([0, rows])
    if np.shape(group) != (rows,):
        raise ValueError(
            f"group takes a table's column name, or a value for each of {rows:,} rows; got {brief(group)}."
        )
    values = group.factorize()[0] if hasattr(group, "factorize") else np.asarray(group)  # pandas' NA has no truth
    after, before = values[1:], values[:-1]
    changes = (after != before) & ((after == after) | (before == before))
    return np.concatenate([[0], np.flatnonzero(changes) + 1, [rows]])
