"""Notices when a float type is too narrow for a column, as float32 is for time stamps and ids."""

from typing import Literal

import numpy as np

from genloader import arguments

FloatType = Literal["float32", "float64"]


def float_type(dtype: object) -> FloatType | None:
    name = np.dtype(dtype).name if isinstance(dtype, np.dtype | type) else dtype
    return None if name is None else arguments.choice("dtype", name, FloatType)


def blurred_columns(values: np.ndarray) -> list[int]:
    """The columns whose values float32 cannot tell apart. The rounding of measurements is no such loss."""
    if len(values) < 2 or np.can_cast(values.dtype, np.float32):
        return []
    by_column = np.ascontiguousarray(values.T)  # NumPy is slow to reduce a tall array along its rows
    with np.errstate(all="ignore"):
        low, high = np.fmin.reduce(by_column, axis=1).astype(float), np.fmax.reduce(by_column, axis=1).astype(float)
        step = np.spacing(np.maximum(-low, high).astype(np.float32))
        is_safe = (step < 2) & (high - low > step * max(100.0, 2.0 * len(values)))
        return [index for index in np.flatnonzero(~is_safe).tolist() if _is_blurred(by_column[index])]


def _is_blurred(column: np.ndarray) -> bool:
    column = column[np.isfinite(column)]
    if not column.size or (spread := float(column.max().item() - column.min().item())) == 0:
        return False
    largest, rounded = np.abs(column.astype(float)).max(), column.astype(np.float32)
    is_whole = largest < 2**64 and bool((column % 1 == 0).all())
    if not np.isfinite(rounded).all() or (spread < 1e-13 * largest and not is_whole):  # 0.1 + 0.2 is 0.3
        return False
    if np.abs(rounded - column).max() > spread / 100:
        return True
    if largest < 2**24 and not (column[1:] > column[:-1]).all():  # neither an id nor a clock
        return False
    distinct = len(np.unique(column))
    return distinct - len(np.unique(rounded)) > (0 if is_whole else distinct / 20)  # a few meet by chance


def blurred(column: str) -> str:
    return (
        f"float32 cannot tell the values of column {column} apart, as with time stamps or ids. Pass dtype='float64' "
        "to keep them, dtype='float32' to round them, or leave the column out with columns="
    )
