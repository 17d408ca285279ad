"""The rows of a table as bytes, one row after another, so that a shuffled row takes one read.

Parquet and CSV files are unpacked so. A row has a *head* of a fixed size, and then its values whose size varies. The
head holds the plain fields, and the size in bytes and the shape of each other field. This is part of an index's format.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from genloader.pipeline.failures import Failed
from genloader.sources.files import LocatedBytes
from genloader.sources.records.blocks import objects
from genloader.sources.records.index import Found, Unpacked
from genloader.sources.records.items import Record
from genloader.sources.records.pieces import Piece
from genloader.sources.records.source import RecordSource
from genloader.spec.field import Field
from genloader.spec.signature import Slot

_TEXT, _BINARY = b"t", b"b"  # One of them comes before each string.


class TableSource(RecordSource):
    """A source whose index holds its finished samples."""

    _fields: list[Field]

    def _declare_samples(self, signature: Any) -> None:
        """The index keeps to these fields, even if a subclass then declares other dtypes for the loader to cast to."""
        self.signature, self._fields = signature, [slot.field for slot in Slot.all(signature)]

    def _scan(self, file: Piece) -> Iterator[Found]:
        return packed_blocks(self._blocks(file), self._fields)

    def _decode(self, records: list[bytes], items: Sequence[Record]) -> list:
        fields = self._fields
        head = head_type(fields)
        size, columns = head.itemsize, list[Any]()
        heads = np.frombuffer(b"".join([record[:size] for record in records]), head)
        stops = np.full(len(records), size)
        for name, field in zip(head.names or (), fields):
            if is_plain(field):
                columns.append(heads[name].astype(field.dtype))
                continue
            starts, stops = stops, stops + heads[name][:, 0]
            parts = [record[start:stop] for record, start, stop in zip(records, starts.tolist(), stops.tolist())]
            columns.append(_unpacked(parts, heads[name][:, 1:], field, items))
        return columns


def is_plain(field: Field) -> bool:
    """Whether every value of the field has the same size."""
    return field.dtype != "string" and None not in field.shape


def head_type(fields: list[Field]) -> np.dtype:
    return np.dtype(
        [
            (f"f{at}", field.dtype, field.shape) if is_plain(field) else (f"f{at}", "<i8", (1 + len(field.shape),))
            for at, field in enumerate(fields)
        ]
    )


def packed_blocks(blocks: Iterable[list | Failed], fields: list[Field]) -> Iterator[Found]:
    for block in blocks:
        yield block if isinstance(block, Failed) else Unpacked(rows := _packed(block, fields), [0] * len(rows))


def _packed(columns: list, fields: list[Field]) -> list[bytes]:
    heads, tails = np.zeros(len(columns[0]), head_type(fields)), []
    for name, column, field in zip(heads.dtype.names or (), columns, fields):
        if is_plain(field):
            heads[name] = column
            continue
        if field.dtype != "string":
            parts = [array.tobytes() for array in column]
        else:
            parts = list(map(_packed_strings if field.shape else _packed_string, column))
        heads[name][:, 0] = list(map(len, parts))
        if field.shape:
            heads[name][:, 1:] = [array.shape for array in column]
        tails.append(parts)
    rows = heads.view(f"V{heads.itemsize}").tolist()
    return list(map(b"".join, zip(rows, *tails))) if tails else rows


def _packed_string(value: str | bytes) -> bytes:
    return _TEXT + value.encode(errors="surrogatepass") if isinstance(value, str) else _BINARY + value


def _packed_strings(array: np.ndarray) -> bytes:
    parts = list(map(_packed_string, array.flat))
    return b"".join([np.array(list(map(len, parts)), "<i8").tobytes(), *parts])


def _unpacked(parts: list[bytes], shapes: np.ndarray, field: Field, items: Sequence[Record]) -> Any:
    if field.dtype == "string" and not field.shape:
        return [
            part[1:].decode(errors="surrogatepass")
            if part[:1] == _TEXT
            else LocatedBytes.of(part[1:], (item := items[at]).path, f"row {item.row}")
            for at, part in enumerate(parts)
        ]
    counts = shapes.prod(axis=1)
    if field.dtype == "string":
        values = objects([one for part, count in zip(parts, counts.tolist()) for one in _strings(part, count)])
    else:
        values = np.frombuffer(bytearray().join(parts), field.dtype)
    if None not in field.shape:
        return values.reshape(len(parts), *field.shape)
    arrays = [values[start:stop] for start, stop in itertools.pairwise([0, *np.cumsum(counts).tolist()])]
    return arrays if len(field.shape) == 1 else list(map(np.ndarray.reshape, arrays, shapes.tolist()))


def _strings(data: bytes, count: int) -> Iterator[str | bytes]:
    ends = itertools.accumulate(np.frombuffer(data, "<i8", count).tolist(), initial=8 * count)
    for start, stop in itertools.pairwise(ends):
        value = data[start + 1 : stop]
        yield value.decode(errors="surrogatepass") if data.startswith(_TEXT, start) else value
