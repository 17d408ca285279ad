"""Makes a block's column of lists within lists, which come as all their values and the lengths at each depth."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from genloader.spec.field import Field


class Unfit(Exception):
    """Why a record does not suit the signature. The text holds for a block of one."""


def exactly(values: np.ndarray, dtype: str) -> np.ndarray:
    """The numbers in a dtype that holds them. As in any sample, only floats are rounded."""
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        if values.dtype.kind == cast.dtype.kind == "f":
            is_kept = np.isfinite(cast) == np.isfinite(values)
        else:
            is_kept = (cast.real.astype(values.dtype) == values) & ((cast.real < 0) == (values < 0))
    if not is_kept.all():
        raise Unfit(f"holds {values[~is_kept][0]}, which {dtype} cannot hold")
    return cast


def column_of(values: np.ndarray, lengths: Sequence[np.ndarray], field: Field) -> Any:
    """An array or, if the field has a free axis, a list of them. `lengths` has those of the lists along each axis."""
    for sizes, declared in zip(lengths, field.shape):
        if declared is not None and (sizes != declared).any():
            raise Unfit(f"has a list of {sizes[sizes != declared][0]}, but is declared as {field}")
    parts: Any = values
    for axis in reversed(range(len(lengths))):
        if None not in field.shape[axis:]:
            parts = parts.reshape(len(lengths[axis]), *field.shape[axis:])
            continue
        spans = itertools.pairwise([0, *np.cumsum(lengths[axis]).tolist()])
        if isinstance(parts, np.ndarray):
            parts = [parts[start:stop] for start, stop in spans]
        else:
            nothing = np.empty([size or 0 for size in field.shape[axis:]], values.dtype)
            parts = [_stacked(parts[start:stop]) if stop > start else nothing for start, stop in spans]
    return parts


def _stacked(arrays: list[np.ndarray]) -> np.ndarray:
    if len({array.shape for array in arrays}) > 1:
        raise Unfit("has lists of unequal lengths within one list, which make no array")
    return np.stack(arrays)
