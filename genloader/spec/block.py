"""Samples in bulk: a column for each field, a row for each sample.

A column of strings is an object array. So is that of a field with a free axis, which holds an array in each row.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from genloader.spec.field import Field
from genloader.spec.layout import Layout
from genloader.spec.signature import Signature, as_fields

Allocate = Callable[[tuple, Any], np.ndarray]

LARGE_VALUE_BYTES = 1 << 16  # From this size on, a value with a free axis leaves its worker as an array of its own.
_OBJECT_BYTES = 128  # that Python spends on an array or string beside its contents


def is_plain(field: Field) -> bool:
    """Whether the field's column is an ordinary array of numbers."""
    return field.dtype != "string" and None not in field.shape


def plain_bytes(field: Field) -> int:
    return math.prod(n or 0 for n in field.shape) * np.dtype(field.dtype).itemsize if is_plain(field) else 0


def objects(values: Any) -> np.ndarray:
    """A column of the values themselves, even if they are arrays or tuples."""
    return np.fromiter(values, object, len(values))


def bytes_of(column: np.ndarray) -> int:
    """The size of a column, with the strings or arrays that it holds."""
    if column.dtype != object or not column.size:
        return column.nbytes
    values = column.ravel().tolist()
    if isinstance(values[0], np.ndarray):
        return sum(map(bytes_of, values)) if values[0].dtype == object else sum([value.nbytes for value in values])
    return sum(map(len, values))


def encoded(text: Any) -> Any:
    """A string, or a new array of them, as `bytes`. File names that are not valid UTF-8 keep their bytes."""
    if isinstance(text, np.ndarray):
        parts = [
            part.encode("utf-8", "surrogateescape") if isinstance(part, str) else bytes(part)
            for part in text.ravel().tolist()
        ]
        return objects(parts).reshape(text.shape)
    return text.encode(errors="surrogateescape") if isinstance(text, str) else bytes(text)


class Block:
    """Several samples that `generate` yields at once, which is far quicker where each takes only microseconds.

    ```python
    def generate(self, path, rng):
        table = np.load(path)
        yield gl.Block((table["features"], table["labels"]))
    ```

    Args:
        columns: The structure of one sample, with a leading axis in each field. A field with a free axis is a list of
            arrays. A wrapper of the source, and a step without a block form, still get the samples one by one.
    """

    def __init__(self, columns: Any) -> None:
        self.columns = columns

    @staticmethod
    def samples(values: Iterable[Any], signature: Signature) -> Iterator[Any]:
        """An iterator over the values, in which each `Block` is replaced by its samples.

        Return it from `generate` if other code calls that method itself. A loader still takes the blocks whole.
        """
        return _Samples(values, signature)


class _Samples(Iterator[Any]):
    def __init__(self, values: Iterable[Any], signature: Signature) -> None:
        self.values, self._signature = values, signature
        self.singles: Iterator[Any] | None = None  # once it has been asked for one

    def __iter__(self) -> Iterator[Any]:
        self.singles = self.singles or _without_blocks(self.values, self._signature)
        return self.singles

    def __next__(self) -> Any:
        return next(self.singles or iter(self))

    def close(self) -> None:
        self.values = self.singles = iter(())


def with_blocks(values: Iterable[Any]) -> Iterable[Any]:
    """Undoes `Block.samples`."""
    return values.values if type(values) is _Samples and values.singles is None else values


def _without_blocks(values: Iterable[Any], signature: Signature) -> Iterator[Any]:
    layout = None
    for value in values:
        if type(value) is Block:
            layout = layout or Layout(as_fields(signature), "")
            yield from Rows.of(layout, value.columns, None)
        else:
            yield value


class Rows:
    """Samples that have been cast to a layout."""

    def __init__(self, layout: Layout, columns: list[np.ndarray]) -> None:
        self.layout, self.columns = layout, columns

    @classmethod
    def of(cls, layout: Layout, block: Any, size: int | None) -> "Rows":
        """From a block as users make it, which must have so many rows."""
        return cls(layout, [objects(c) if type(c) is list else c for c in layout.flatten_many(block, size)])

    def block(self) -> Any:
        """As users get it."""
        fields = self.layout.fields
        return self.layout.pack([list(c) if None in f.shape else c for c, f in zip(self.columns, fields)])

    def copy(self) -> "Rows":
        (buffer := RowBuffer(self.layout, len(self))).extend(self)
        return buffer.rows()

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, which: Any) -> "Rows":
        return Rows(self.layout, [column[which] for column in self.columns])

    def __iter__(self) -> Iterator[Any]:
        return map(self.layout.pack, zip(*self.columns))


class RowBuffer:
    """Room for so many rows. It copies what it is given, as the user may reuse that. `encodes` makes text `bytes`."""

    def __init__(self, layout: Layout, room: int, allocate: Allocate = np.empty, encodes: bool = False) -> None:
        self._layout, self._flatten, self._allocate, self._encodes = layout, layout.flatten, allocate, encodes
        self._columns = [
            allocate((room, *field.shape), field.dtype)
            if is_plain(field)
            else np.empty((room, *(() if None in field.shape else field.shape)), object)
            for field in layout.fields
        ]
        self._numbered = list(enumerate(self._columns))  # as making a zip takes as long as storing a sample does
        self._plain_bytes = sum(map(plain_bytes, layout.fields))
        self._loose = [(at, field.dtype == "string") for at, field in enumerate(layout.fields) if not is_plain(field)]
        self.room, self.size, self.nbytes = room, 0, 0

    def add(self, sample: Any) -> None:
        values, row = self._flatten(sample), self.size
        for at, is_text in self._loose:
            values[at] = self._detached(values[at], is_text)
        for at, column in self._numbered:
            column[row] = values[at]
        self.size = row + 1
        self.nbytes += self._plain_bytes

    def extend(self, rows: Rows) -> None:
        if rows.layout.names != self._layout.names:  # the sources of a mix may order their keys differently
            rows = Rows.of(self._layout, rows.block(), len(rows))
        values, size = list(rows.columns), len(rows)
        for at, is_text in self._loose:
            if None in self._layout.fields[at].shape:
                values[at] = objects([self._detached(value, is_text) for value in values[at]])
            else:
                values[at] = self._detached(values[at], is_text)
        for column, part in zip(self._columns, values):
            column[self.size : self.size + size] = part
        self.size += size
        self.nbytes += size * self._plain_bytes

    def fill(self, value: Any, max_bytes: float = math.inf) -> Rows | None:
        """Adds a sample, or as many of some rows as there is room for. Returns the rest, if any."""
        if type(value) is not Rows:
            self.add(value)
            return None
        room = self.room - self.size
        if self._loose and len(value) > 1:  # The size of such rows shows only as they are added.
            while value and self.size < self.room and self.nbytes <= max_bytes:
                fitting = self.size and (max_bytes - self.nbytes) * self.size / max(1, self.nbytes)
                piece = min(int(max(16, min(fitting / 8, 256))), self.room - self.size)
                self.extend(value[:piece])
                value = value[piece:]
            return value or None
        self.extend(value[:room])
        return value[room:] or None

    def rows(self) -> Rows:
        return Rows(self._layout, [column[: self.size] for column in self._columns])

    def _detached(self, value: Any, is_text: bool) -> Any:
        if is_text and self._encodes:
            value = encoded(value)
        elif not is_text and value.nbytes >= LARGE_VALUE_BYTES:
            original, value = value, self._allocate(value.shape, value.dtype)
            value[...] = original
        elif isinstance(value, np.ndarray):
            value = value.copy()
        if not is_text:
            self.nbytes += value.nbytes + _OBJECT_BYTES
        elif isinstance(value, np.ndarray):
            self.nbytes += sum(map(len, value.flat)) + (value.size + 1) * _OBJECT_BYTES // 2
        else:
            self.nbytes += len(value) + _OBJECT_BYTES
        return value
