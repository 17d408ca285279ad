"""Joins, gathers and pads the columns that workers send, in which strings are `bytes`."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from genloader.spec.block import LARGE_VALUE_BYTES, objects
from genloader.spec.field import Field

Columns = list[np.ndarray]

ALIGNMENT = 64  # TensorFlow uses arrays aligned to this without copying them


class Span(NamedTuple):
    """Some rows, not yet cut out, so that neighbours can be joined without a copy."""

    columns: Columns
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


def aligned_empty(shape: tuple, dtype: Any) -> np.ndarray:
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or size < 1 << 16:  # too small for a copy to matter
        return np.empty(shape, dtype)
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def for_pickling(column: np.ndarray) -> Any:
    """Pickling a small array costs far more than copying it, so a column of them travels as one."""
    is_ragged = column.dtype == object and column.ndim == 1 and len(column) and isinstance(column[0], np.ndarray)
    if is_ragged and sum([value.nbytes for value in column]) < len(column) * LARGE_VALUE_BYTES:
        return _Flattened(np.concatenate(column.tolist(), axis=None), [value.shape for value in column])
    return column


class _Flattened:
    def __init__(self, values: np.ndarray, shapes: list[tuple]) -> None:
        self.values, self.shapes = values, shapes

    def __reduce__(self) -> tuple:
        return _unflattened, (self.values, self.shapes)


def _unflattened(values: np.ndarray, shapes: list[tuple]) -> np.ndarray:
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    return objects([values[start:end].reshape(shape) for start, end, shape in zip([0, *ends], ends, shapes)])


def append(spans: list[Span], span: Span) -> None:
    if spans and spans[-1].columns is span.columns and spans[-1].stop == span.start:
        span = Span(span.columns, spans.pop().start, span.stop)
    if span.stop > span.start:
        spans.append(span)


def joined(spans: list[Span]) -> Columns:
    """The rows of the spans: views if there is one, and otherwise copies."""
    if len(spans) == 1:
        columns, start, stop = spans[0]
        return [column[start:stop] for column in columns]
    size = sum(span.size for span in spans)
    parts = zip(*(joined([span]) for span in spans))
    return [np.concatenate(part, out=aligned_empty((size, *part[0].shape[1:]), part[0].dtype)) for part in parts]


def gathered(columns: Columns, rows: np.ndarray) -> Span:
    """A copy of the given rows."""
    new = [aligned_empty((len(rows), *column.shape[1:]), column.dtype) for column in columns]
    # The default mode would write to a temporary array first.
    return Span([column.take(rows, 0, out, mode="clip") for column, out in zip(columns, new)], 0, len(rows))


def rounded_up(length: Any, multiple: int | None) -> Any:
    """The length that one, or each of an array, is padded to."""
    return np.maximum(1, -(-length // multiple)) * multiple if multiple else length


def padded(column: np.ndarray, field: Field, max_bytes: int, multiple: int | None) -> np.ndarray:
    """The arrays of a free field as one, each padded at its ends."""
    shapes = [value.shape for value in column]
    longest = zip(map(max, zip(*shapes)), field.shape)
    shape = (len(column), *[int(rounded_up(found, multiple)) if fixed is None else fixed for found, fixed in longest])
    dtype = np.dtype(object if field.dtype == "string" else field.dtype)
    check_fits(math.prod(shape) * dtype.itemsize, max_bytes)
    batch = aligned_empty(shape, dtype)
    if shapes.count(shape[1:]) < len(shapes):
        batch.fill(field.pad)
    if None in field.shape[1:]:
        for row, value in enumerate(column):
            batch[row][tuple(slice(n) for n in value.shape)] = value
    else:
        for row, value in enumerate(column):
            batch[row, : len(value)] = value
    return batch


def check_fits(batch_bytes: int, max_bytes: float) -> None:
    if batch_bytes > max_bytes:
        raise ValueError(
            f"One batch takes at least {batch_bytes:,} bytes, more than the memory_limit of {max_bytes:,}. "
            "Raise memory_limit or lower batch_size."
        )
