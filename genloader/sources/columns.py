"""The arguments `columns` and `dtype`, which shape a sample of named values and choose the type of its floats."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from genloader import arguments
from genloader.errors import brief

Columns = Sequence[str | list[str] | dict[str, str | list[str]]]
FloatType = Literal["float32", "float64"]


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
