"""Columns of named values: the arguments `columns` and `dtype`, and the checks that all readers of numbers share."""

import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from genloader import arguments
from genloader.errors import brief

Columns = Sequence[str | list[str] | dict[str, str | list[str]]]
FloatType = Literal["float32", "float64"]

_LEAST_SUMMED_VALUES = 6  # With fewer, a last row may well be their sum by chance.

# These match a column's words, in lower case and joined by spaces. A unit may follow the name of a clock.
_UNIT = r"( (in )?(s|secs?|seconds|[mnuµ]s|millis|milliseconds|nanos|min|h|utc|local|unix|iso))*"
_CLOCK = re.compile(rf"((unix|epoch|utc|elapsed) ?)?(time|(\w+ )?time ?stamp|date ?time|date){_UNIT}")
_COUNTER = re.compile(
    rf"(t|ts|zeit|temps|tiempo|secs?|seconds|ms|millis|epoch|(\w+ )?elapsed|index|frame|sample|step){_UNIT}"
)
_DESCRIPTION = re.compile(r"(\w+ )?(labels?|id)|class|target|category|activity|subject|user|participant")

_DATE_OR_TIME = re.compile(r"(\d{1,4})[-/.:, ]+(\d\d?)[-/.:, ]+(\d{1,4})(.*)")
_MONTHS = "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"
_MONTH_NAME = re.compile(rf"\b({'|'.join(_MONTHS)})[a-z]*")
_DATE_ORDERS = (0, 1, 2), (2, 1, 0), (2, 0, 1)  # the places of the year, the month and the day


def shaped(columns: Columns, single: Callable[[str], Any], vector: Callable[[list[str]], Any]) -> Any:
    """The sample's structure, with `single(name)` in place of each name, and `vector(names)` in place of each list."""

    def filled(part: Any) -> Any:
        if isinstance(part, str):
            return single(part)
        if isinstance(part, Mapping) and part:
            return {key: filled(inner) for key, inner in part.items()}
        if isinstance(part, tuple) and part:
            return tuple(map(filled, part))
        if not (isinstance(part, list) and part and all(isinstance(name, str) for name in part)):
            raise ValueError(f"A part of columns is a name, a list of names or a dict of those; got {brief(part)}.")
        return vector(part)

    if isinstance(columns, str | Mapping) or not len(columns):
        raise ValueError(f"columns is a list, such as ['image', 'label']; got {brief(columns)}.")
    parts = filled(tuple(columns))
    return parts if len(parts) > 1 else parts[0]


def float_type(dtype: object) -> FloatType | None:
    """Checks the argument `dtype`, and returns its name."""
    name = np.dtype(dtype).name if isinstance(dtype, np.dtype | type) else dtype
    return None if name is None else arguments.choice("dtype", name, FloatType)


@functools.lru_cache(1024)
def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def is_clock(name: object) -> bool:
    """Whether a column is named as the time of each row, such as "Time (s)". A "reaction_time" is not."""
    return _CLOCK.fullmatch(_words(str(name))) is not None


def first_step_back(times: Sequence[str] | np.ndarray, group_starts: Sequence[int] | np.ndarray = ()) -> int | None:
    """The first row that is earlier than the one before it in its group, if the times run backwards.

    The times are floats or text. They run backwards if they fall more than twice as often as they rise, so a time of
    day may start again at midnight. Dates such as 01/02/2024 must do so whichever part is taken for the month.
    """
    if isinstance(times, np.ndarray):
        rows = np.flatnonzero(~np.isnan(times))
        readings = [times[rows]]
    else:
        rows, readings = _readings_of_dates(times)
    goes_on = np.diff(np.searchsorted(group_starts, rows, side="right")) == 0
    for reading in readings:
        falls, rises = goes_on & (reading[1:] < reading[:-1]), goes_on & (reading[1:] > reading[:-1])
        if falls.sum() <= max(1, 2 * rises.sum()):
            return None
    return int(rows[1:][falls][0])


def _readings_of_dates(cells: Sequence[str]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The rows that hold a date or a time, and for each possible order of its parts, keys that sort by time."""
    rows, numbers, endings = [], [], []
    for row, cell in enumerate(cells):
        numbered = _MONTH_NAME.sub(lambda month: str(_MONTHS.index(month[1]) + 1), cell.lower())
        if date := _DATE_OR_TIME.match(numbered):
            rows.append(row)
            numbers.append((int(date[1]), int(date[2]), int(date[3])))
            endings.append(date[4])
    possible = [
        (year, month, day)
        for year, month, day in _DATE_ORDERS
        if all(1 <= parts[month] <= 12 and 1 <= parts[day] <= 31 for parts in numbers)
    ]
    readings = [
        np.fromiter(zip(map(operator.itemgetter(*order), numbers), endings), object)
        for order in possible or [(0, 1, 2)]  # What is no date is hours, minutes and seconds.
    ]
    return np.array(rows, int), readings


def why_no_channel(name: object, first_values: Sequence[float]) -> str | None:
    """The cause and the cure, if a column that was not asked for by name seems to hold no measurement.

    A name such as "t" may be a temperature, so it counts only if the values rise in every row.
    """
    is_rising = len(first_values) > 1 and bool((np.diff(first_values) > 0).all())
    if is_clock(name) or (is_rising and _COUNTER.fullmatch(_words(str(name)))):
        contents = "the time or the number of each row"
    elif _DESCRIPTION.fullmatch(_words(str(name))):
        contents = "a label or an id"
    else:
        return None
    return (
        f"column {brief(name)} seems to hold {contents}, and no measurement. Name the channels with columns=, "
        "and include this column only if the model should get it"
    )


def ends_with_sum(rows: np.ndarray) -> bool:
    """Whether the last row is the sum of the others, and stands out too far for that to be chance."""
    above, last = rows[:-1], rows[-1]
    with np.errstate(all="ignore"):
        if len(above) < 3 or not abs(above[:, -1].sum() - last[-1]) <= 1e-6 * abs(last[-1]):
            return False  # One channel settles it for nearly every file.
        stands_out = np.abs(last) > 1.5 * np.abs(above).max(axis=0)
        is_telling = np.count_nonzero(above[:, stands_out]) >= _LEAST_SUMMED_VALUES
        return bool(is_telling) and np.allclose(above.sum(axis=0), last, rtol=1e-6, atol=0)


def needs_float64(column_name: str | int) -> str:
    """The cause and the cure for a column that `blurred_columns` has found."""
    return (
        f"float32 cannot tell the values of column {brief(column_name)} apart, as with time stamps or ids. "
        "Pass dtype='float64' to keep them, dtype='float32' to round them, or leave the column out with columns="
    )


def blurred_columns(values: np.ndarray) -> list[int]:
    """The columns whose values float32 cannot tell apart. A measurement that loses its last digits is not one."""
    if len(values) < 2 or np.can_cast(values.dtype, np.float32):
        return []
    columns = np.ascontiguousarray(values.T)  # NumPy is slow to reduce a tall array along its rows.
    with np.errstate(all="ignore"):
        # Most columns span far more steps of float32 than they have rows, and need no closer look.
        low, high = np.fmin.reduce(columns, axis=1).astype(float), np.fmax.reduce(columns, axis=1).astype(float)
        step = np.spacing(np.maximum(-low, high).astype(np.float32))
        is_safe = (step < 2) & (high - low > step * max(100.0, 2.0 * len(values)))
        return [index for index in np.flatnonzero(~is_safe).tolist() if _is_blurred(columns[index])]


def _is_blurred(column: np.ndarray) -> bool:
    """Whether rounding moves a value by over 1% of the column's range, or makes ids or a clock's ticks equal."""
    column = column[np.isfinite(column)]
    if not column.size:
        return False
    spread = float(column.max().item() - column.min().item())
    largest, rounded = np.abs(column.astype(float)).max(), column.astype(np.float32)
    is_whole = largest < 2**64 and bool((column % 1 == 0).all())
    is_constant = spread == 0 or (spread < 1e-13 * largest and not is_whole)  # 0.1 + 0.2 counts as 0.3.
    if is_constant or not np.isfinite(rounded).all():  # A value that is too large has an error of its own.
        return False
    if np.abs(rounded - column).max() > spread / 100:
        return True
    is_id_or_clock = largest >= 2**24 or (column[1:] > column[:-1]).all()
    if not is_id_or_clock:
        return False
    distinct = len(np.unique(column))
    equal_by_chance = 0 if is_whole else distinct / 20
    return distinct - len(np.unique(rounded)) > equal_by_chance
