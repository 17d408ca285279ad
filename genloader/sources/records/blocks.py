"""Makes blocks of parsed records: gives each column its field's dtype and shape, and finds the records that fail."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from genloader.arguments import require
from genloader.pipeline.failures import Failed
from genloader.spec.field import Field

_RUN_BYTES = 2**19

Fill = bool | int | float | str
Missing = Fill | Mapping[str, Fill]


class BadRecord(Exception):
    """Some record of a block does not suit the signature. The message is exact once the block has only that record."""


def in_runs(records: Iterable[Any], most: int, size_of: Callable[[Any], int] | None = None) -> Iterator[list]:
    """Lists of up to `most` records, or of about 512 KiB by `size_of`. Those before any damage come first."""
    run, total = [], 0
    try:
        for record in records:
            run.append(record)
            if size_of:
                total += size_of(record)
            if len(run) == most or total > _RUN_BYTES:
                yield run
                run, total = [], 0
    except ValueError:
        if run:
            yield run
        raise
    if run:
        yield run


def sift_rows(
    rows: range, columns_of: Callable[[range], list], error_of: Callable[[int, str], Exception]
) -> Iterator[list | Failed]:
    """The rows as one block. If it has a bad record, each half is tried in the same way until that stands alone."""
    try:
        block = columns_of(rows)
    except BadRecord as bad:
        cause = str(bad)
    else:
        yield block
        return
    if len(rows) == 1:
        yield Failed(error_of(rows[0], cause))
    else:
        yield from sift_rows(rows[: len(rows) // 2], columns_of, error_of)
        yield from sift_rows(rows[len(rows) // 2 :], columns_of, error_of)


def cast_exactly(values: np.ndarray, dtype: str) -> np.ndarray:
    """The numbers in another dtype, which must hold them. As in any sample, only floats may be rounded."""
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        if values.dtype.kind == cast.dtype.kind == "f":
            is_kept = np.isfinite(cast) == np.isfinite(values)
        else:
            is_kept = (cast.real.astype(values.dtype) == values) & ((cast.real < 0) == (values < 0))
    if not is_kept.all():
        raise BadRecord(f"holds {values[~is_kept][0]}, which {dtype} cannot hold")
    return cast


def objects(values: Any) -> np.ndarray:
    """A column of strings."""
    return np.fromiter(values, object, len(values))


def checked_missing(missing: Any) -> Any:
    given = missing.values() if isinstance(missing, Mapping) else [] if missing is None else [missing]
    suits = all(isinstance(one, Real | str | bytes | np.bool_) for one in given)
    require(suits, "missing", "a number, a string, or a dict of those by column", missing)
    return missing


def fill_for(missing: Any, field: Field) -> Any:
    """`missing` as a value of the field, or None if it cannot be one."""
    if missing is None or (field.dtype == "string") != isinstance(missing, str | bytes):
        return None
    try:
        if field.dtype == "string":
            return missing
        return cast_exactly(np.array([missing]), field.dtype)[0]
    except (BadRecord, TypeError):
        return None


def column_of(values: np.ndarray, lengths: Sequence[np.ndarray], field: Field) -> Any:
    """A column of nested lists: an array or, if the field has a free axis, a list of arrays.

    `values` has the innermost elements of all records in a row. `lengths` has, for each axis, the lengths of all the
    lists at that depth. The records [[1, 2], [3]] come as the values [1, 2, 3] and the lengths [[2, 1]].
    """
    for sizes, declared in zip(lengths, field.shape):
        if declared is not None and (sizes != declared).any():
            raise BadRecord(f"has a list of {sizes[sizes != declared][0]}, but is declared as {field}")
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
        raise BadRecord("has lists of unequal lengths within one list, which make no array")
    return np.stack(arrays)
