"""One sample as bytes, in every version of the cache's format.

The fields follow one another in declared order. Each has the sizes of its free axes, then its elements in C order.
Sizes are 64-bit, and all numbers are little-endian. A string is a flag (1 for `str`, 0 for `bytes`), a size and
that many bytes; `str` is UTF-8. Shapes and dtypes are not stored, as the signature is part of the key.
"""

import math
import struct
from typing import Any

import numpy as np

from genloader.spec.signature import Slot

_SIZE = struct.Struct("<Q")
_STRING = struct.Struct("<?Q")

Record = bytes | memoryview  # A view is of memory that was read for it alone, and which its sample may keep.
Many = list | np.ndarray  # records, or a table of bytes with one in each row


class Records:
    """Encodes and decodes the samples of one signature."""

    def __init__(self, signature: Any) -> None:
        self._signature, self._slots = signature, Slot.all(signature)
        self._fields: list[tuple] = [
            (
                field.shape,
                [axis for axis, size in enumerate(field.shape) if size is None],
                None if field.dtype == "string" else np.dtype(field.dtype).newbyteorder("<").str,
            )
            for field in (slot.field for slot in self._slots)
        ]
        is_plain = all(dtype and not free_axes for _, free_axes, dtype in self._fields)
        self._row = np.dtype([("", dtype, shape) for shape, _, dtype in self._fields]) if is_plain else None

    def encode(self, sample: Any) -> bytes:
        """The sample must have been cast to the signature, as those of a pipe are."""
        pieces = []
        for slot, (_, free_axes, dtype) in zip(self._slots, self._fields):
            value = slot.get(sample)
            pieces += [_SIZE.pack(value.shape[axis]) for axis in free_axes]
            if dtype:
                pieces.append(np.asarray(value, dtype).tobytes())
                continue
            for string in np.asarray(value, object).flat:
                data = string.encode("utf-8", "surrogatepass") if isinstance(string, str) else string
                pieces += _STRING.pack(isinstance(string, str), len(data)), data
        return b"".join(pieces)

    def decode(self, record: Record) -> Any:
        """The sample, which may share a view's memory."""
        return Slot.fill(self._signature, self._values(record))

    def decode_many(self, records: Many) -> Any:
        """The samples as a block, which may share the memory of a table or of a view."""
        if self._row is None or not self._row.itemsize:
            return Slot.fill(self._signature, map(list, zip(*map(self._values, records))))
        if isinstance(records, list):
            rows = np.frombuffer(bytearray().join(records), self._row)
        else:
            rows = records.view(self._row)[:, 0]
        return Slot.fill(self._signature, [np.require(rows[name], requirements="A") for name in self._row.names or ()])

    def are_close(self, ours: list[Record], theirs: list[Record]) -> bool:
        """Whether the samples are the same, up to the rounding that differs from one machine to another."""
        if ours == theirs or list(map(len, ours)) != list(map(len, theirs)):
            return ours == theirs
        try:
            pairs = [pair for one, other in zip(ours, theirs) for pair in zip(self._values(one), self._values(other))]
        except (ValueError, TypeError, struct.error):  # They were stored under another signature.
            return False
        return all(_is_close(np.asarray(one), np.asarray(other)) for one, other in pairs)

    def _values(self, record: Record) -> list:
        values, offset = [], 0
        for shape, free_axes, dtype in self._fields:
            if free_axes:
                shape = list(shape)
                for axis in free_axes:
                    (shape[axis],) = _SIZE.unpack_from(record, offset)
                    offset += _SIZE.size
            if dtype:
                array: np.ndarray = np.ndarray(shape, dtype, record, offset)
                offset += array.nbytes
            else:
                array, offset = _decode_strings(shape, record, offset)
            is_worth_keeping = 2 * array.nbytes > len(record) and array.flags.behaved  # aligned and writable
            values.append(array[()] if not shape else array if is_worth_keeping else array.copy())
        return values


def _is_close(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape != other.shape:
        return False
    if one.dtype.kind in "fc":
        share = max(1e-4, 10 * float(np.finfo(one.dtype).eps))
    elif one.dtype == np.uint8 and one.ndim > 1:  # Pixels may differ by one level.
        one, share = one.astype(np.int16), 1 / 128
    else:
        return bool(np.array_equal(one, other))
    largest = float(np.abs(other[np.isfinite(other)]).max(initial=0))
    return bool(np.allclose(one, other, rtol=0, atol=share * largest, equal_nan=True))


def _decode_strings(shape: tuple[int, ...], record: Record, offset: int) -> tuple[np.ndarray, int]:
    strings = np.empty(math.prod(shape), object)
    for index in range(strings.size):
        is_str, size = _STRING.unpack_from(record, offset)
        offset += _STRING.size + size
        data = bytes(record[offset - size : offset])
        strings[index] = data.decode("utf-8", "surrogatepass") if is_str else data
    return strings.reshape(shape), offset
