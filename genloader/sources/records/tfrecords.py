"""TFRecord files of `tf.train.Example`. protobuf parses them, so workers do not import TensorFlow.

Each record is framed by its length in 8 bytes, a checksum of that length, and, after its data, a checksum of the data.
"""

import functools
import itertools
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.pipeline.failures import Failed
from genloader.sources.adapters.foreign_samples import declared
from genloader.sources.adapters.guessed_signature import FEW_SAMPLES, missing_signature
from genloader.sources.files import GZIP_START, LocatedBytes, Location, bad_file, compression_of, decompressed
from genloader.sources.records.blocks import BadRecord, cast_exactly, in_runs, objects, sift_rows
from genloader.sources.records.index import Found, Spans, Unpacked
from genloader.sources.records.items import Record
from genloader.sources.records.pieces import Paths, Piece
from genloader.sources.records.source import RecordSource
from genloader.spec.field import Field

MAX_RECORD_BYTES = 2**31 - 1  # protobuf's own limit

_HEADER, _CHECKSUM_BYTES = struct.Struct("<QI"), 4
_MOST_BLOCK_ROWS = 1024
_KINDS = {1: "bytes_list", 2: "float_list", 3: "int64_list"}  # by their numbers in a Feature
_TENSOR_TYPES = {
    **{1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 8: "complex64", 9: "int64"},
    **{10: "bool", 17: "uint16", 18: "complex128", 19: "float16", 22: "uint32", 23: "uint64"},
}

# The parts of TensorFlow's messages that are needed, as each field's name, number and type. A star means repeated.
# An example's features stay bytes, so that only the wanted ones are parsed. `Packed` shows a Feature's lists of numbers
# as they are stored.
_MESSAGES = {
    "Example": [("features", 1, "Features")],
    "Features": [("feature", 1, "*Features.FeatureEntry")],
    "Feature": [("bytes_list", 1, "Bytes"), ("float_list", 2, "Floats"), ("int64_list", 3, "Integers")],
    "Packed": [("float_list", 2, "Bytes"), ("int64_list", 3, "Bytes")],
    "Bytes": [("value", 1, "*bytes")],
    "Floats": [("value", 1, "*float")],
    "Integers": [("value", 1, "*int64")],
    "Tensor": [("dtype", 1, "int64"), ("shape", 2, "Shape"), ("content", 4, "bytes")],
    "Shape": [("dim", 2, "*Dim")],
    "Dim": [("size", 1, "int64")],
}


class TFRecords(RecordSource):
    """Each `tf.train.Example` in some TFRecord files, plain or gzipped. Every checksum is verified.

    Args:
        paths: A path, a glob, a range such as `"train-{000..099}.tfrecord"`, an fsspec URL, or a list of those.
        signature: A dict of fields, named as the features are, or a tuple of such dicts. A list of values takes its
            field's shape, and bytes for a field of numbers are a tensor from `tf.io.serialize_tensor`. Leave it out,
            and the error prints one that fits the first records.
        stream: Whether to read each file from its start, with no index. By default only URLs are read so.
        storage_options: What fsspec needs to reach the URLs, such as credentials.
    """

    def __init__(
        self,
        paths: Paths,
        signature: Any = None,
        *,
        stream: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(paths, stream, storage_options)
        if signature is None:
            every = (example for file in self._whole_files() for example in self._first_examples(file))
            examples = list(itertools.islice(every, FEW_SAMPLES))
            lists = {name for example in examples for name, value in example.items() if isinstance(value, list)}
            for example in examples:  # A list may have one value by chance.
                example |= {name: [example[name]] for name in lists & example.keys() if type(example[name]) is not list}
            raise missing_signature(type(self).__name__, examples)
        self.signature = declared(signature)
        self._features = list(_named_fields(self.signature, ""))

    def _first_examples(self, file: Piece) -> Iterator[dict]:
        for row, (_, record) in enumerate(itertools.islice(self._framed(file), FEW_SAMPLES)):
            try:
                yield {name: _plain(feature) for name, feature in sorted(_features_in([record])[0].items())}
            except BadRecord as bad:
                raise self._bad_record(file, row, str(bad)) from None

    def _compression(self, file: Piece) -> str | None:
        """TensorFlow gzips a file under any name. A plain file may start with the same two bytes by chance."""
        if compression := compression_of(file.path):
            return compression
        with self._open(file, _HEADER.size) as opened:
            start = opened.read(_HEADER.size)
        return ".gz" if start.startswith(GZIP_START) and _length_in(start) is None else None

    def _framed(self, file: Piece, reads_data: bool = True) -> Iterator[tuple[int, bytes]]:
        """The size and the bytes of each record, with its checksum. Without `reads_data`, the bytes are left out."""
        compression = self._compression(file)
        with self._open(file) as opened, decompressed(file.path, opened, compression) as stream:
            for row in itertools.count():
                if not (header := stream.read(_HEADER.size)):
                    return
                if (length := _length_in(header)) is None:
                    cause = "or not a TFRecord file. Of TensorFlow's compressions, only GZIP is read"
                    raise bad_file(file.path, f"it is truncated or damaged {f'at row {row}' if row else cause}")
                if length > MAX_RECORD_BYTES:
                    raise bad_file(file.path, f"row {row} is over the limit of {MAX_RECORD_BYTES:,} bytes")
                size = length + _CHECKSUM_BYTES
                record = stream.read(size) if reads_data else b""
                if len(record) < size if reads_data else stream.seek(size, 1) > file.size:
                    raise bad_file(file.path, f"it is truncated in row {row}")
                yield size, record

    def _runs(self, file: Piece, reads_data: bool = True) -> Iterator[tuple[range, Sequence[int], Sequence[bytes]]]:
        """Some rows at a time, with their sizes and bytes."""
        rows = range(0)
        for run in in_runs(self._framed(file, reads_data), _MOST_BLOCK_ROWS, lambda framed: len(framed[1])):
            rows, (sizes, records) = range(rows.stop, rows.stop + len(run)), zip(*run)
            yield rows, sizes, records

    def _blocks(self, piece: Piece) -> Iterator[list | Failed]:
        for run, _, records in self._runs(piece):

            def columns_of(rows: range, first: int = run.start, records: Sequence[bytes] = records) -> list:
                return self._columns(records[rows.start - first : rows.stop - first], [piece.path] * len(rows), rows)

            yield from sift_rows(run, columns_of, functools.partial(self._bad_record, piece))

    def _recipe(self) -> str:
        return "tfrecord"

    def _scan(self, file: Piece) -> Iterator[Found]:
        is_in_place, position = self._is_in_place(file), 0
        for rows, sizes, records in self._runs(file, reads_data=not is_in_place):
            ends = position + np.cumsum(np.add(sizes, _HEADER.size))
            position = int(ends[-1])
            yield Spans(ends - sizes, sizes, rows) if is_in_place else Unpacked(records, rows)

    def _decode(self, records: list[bytes], items: Sequence[Record]) -> list:
        items = list(items)
        return self._columns(records, [item.path for item in items], [item.row for item in items])

    def _columns(self, records: Sequence[bytes], paths: Sequence[Location], rows: Sequence[int]) -> list:
        examples, columns = _features_in(records), []
        for name, field in self._features:
            features: list = [example.get(name) for example in examples]
            if None in features:
                raise BadRecord(f"the record has no feature {brief(name)}; it has {brief(sorted(examples[0]))}")
            try:
                column = _column(features, field)
            except BadRecord as bad:
                raise BadRecord(f"{brief(name)} {bad}") from None
            if field.dtype == "string" and not field.shape:
                column = [LocatedBytes.of(data, path, f"row {row}") for data, path, row in zip(column, paths, rows)]
            columns.append(column)
        return columns

    def _column_names(self, file: Piece) -> list[str]:
        return list(dict.fromkeys(name for example in self._first_examples(file) for name in example))

    def _values_in(self, records: list[bytes], name: str) -> list:
        features = [example.get(name) for example in _features_in(records)]
        values = {feature: None if feature is None else _plain(feature) for feature in set(features)}
        return list(map(values.__getitem__, features))


def _named_fields(signature: Any, name: str) -> Iterator[tuple[str, Field]]:
    """Each field with its feature. Nested keys are joined by slashes, as TensorFlow Datasets does it."""
    if isinstance(signature, dict):
        for key, part in signature.items():
            yield from _named_fields(part, f"{name}/{key}" if name else key)
    elif not isinstance(signature, Field):
        for part in signature:
            yield from _named_fields(part, name)
    elif name:
        yield name, signature
    else:
        raise SignatureError(
            "TFRecords finds features by name, so its signature must be a dict of fields or a tuple of such dicts, as "
            "in ({'image': gl.Field((), 'string')}, {'label': gl.Field((), 'int64')})."
        )


@functools.cache
def _messages() -> dict[str, Any]:
    """The classes, in a pool of their own, so that they do not clash with TensorFlow's."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="examples.proto", syntax="proto3")

    def declare(message: Any, fields: list[tuple[str, int, str]]) -> None:
        for name, number, kind in fields:
            field = message.field.add(name=name, number=number)
            field.label = field.LABEL_REPEATED if kind.startswith("*") else field.LABEL_OPTIONAL
            if (kind := kind.lstrip("*")).islower():
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            else:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"

    for name, fields in _MESSAGES.items():
        declare(message := file.message_type.add(name=name), fields)
        if name == "Features":
            entry = message.nested_type.add(name="FeatureEntry", options={"map_entry": True})
            declare(entry, [("key", 1, "string"), ("value", 2, "bytes")])
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


def _parsed(name: str, encoded: Sequence[bytes], cause: str) -> list:
    from google.protobuf.message import DecodeError

    try:
        return list(map(_messages()[name].FromString, encoded))
    except DecodeError:
        raise BadRecord(cause) from None


def _masked(checksum: Any) -> Any:
    """The format stores a CRC-32C that is rotated and then offset."""
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(4096)
def _length_in(header: bytes) -> int | None:
    """The length of a record, or None if its header is cut or damaged."""
    import google_crc32c

    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if _masked(google_crc32c.value(header[:8])) == checksum else None


def _features_in(records: Sequence[bytes]) -> list[Mapping[str, bytes]]:
    import google_crc32c

    data = [record[:-_CHECKSUM_BYTES] for record in records]
    stored = np.frombuffer(b"".join([record[-_CHECKSUM_BYTES:] for record in records]), "<u4")
    if (_masked(np.fromiter(map(google_crc32c.value, data), np.int64, len(data))) != stored).any():
        raise BadRecord("the record is damaged, as its checksum does not match")
    return [example.features.feature for example in _parsed("Example", data, "this is no tf.train.Example")]


def _list_in(feature: bytes) -> tuple[str | None, Any]:
    """The kind of a feature's list, and its values. An empty list has no kind."""
    (parsed,) = _parsed("Feature", [feature], "is no tf.train.Feature")
    lists = ((kind, getattr(parsed, kind).value) for kind in _KINDS.values())
    return next(((kind, values) for kind, values in lists if values), (None, []))


def _plain(feature: bytes) -> Any:
    values = list(_list_in(feature)[1])
    return values[0] if len(values) == 1 else values


def _lists_in(features: list[bytes]) -> tuple[str | None, np.ndarray, np.ndarray] | None:
    """The kind, all the values, and the length of each list. It is None unless all are stored in the usual way.

    protobuf parses joined messages as one, whose lists are joined. That is far quicker than a call for each.
    """
    if min(map(len, features)) <= 2 or len({feature[0] for feature in features}) > 1:  # Some are empty, or unlike.
        return None
    kind, values = _list_in(joined := b"".join(features))
    if kind is None or kind == "bytes_list":
        return (kind, objects(values), np.ones(len(values), int)) if len(values) == len(features) else None
    chunks = list(getattr(_parsed("Packed", [joined], "is no tf.train.Feature")[0], kind).value)
    sizes, packed = np.fromiter(map(len, chunks), int, len(chunks)), bytearray().join(chunks)
    if len(chunks) != len(features) or not sizes.all():
        return None
    if kind == "float_list":
        return kind, np.frombuffer(packed, "<f4"), sizes // 4
    is_last_byte = np.frombuffer(packed, np.uint8) < 128  # of an integer
    return kind, np.array(values, np.int64), np.add.reduceat(is_last_byte, np.cumsum(sizes) - sizes, dtype=int)


def _column(features: list[bytes], field: Field) -> Any:
    if (lists := _lists_in(features)) is None:
        arrays = [_array(*_list_in(feature), field) for feature in features]
    elif lists[0] == "bytes_list" and field.dtype != "string":
        arrays = [_tensor(data, field) for data in lists[1]]
    else:
        kind, values, lengths = lists
        values = _cast(kind, values, field)
        shapes = {length: _shape_for(length, field) for length in set(lengths.tolist())}
        if None not in field.shape:
            return values.reshape(len(features), *field.shape)
        spans = itertools.pairwise([0, *np.cumsum(lengths).tolist()])
        arrays = [values[start:stop].reshape(shapes[stop - start]) for start, stop in spans]
    return arrays if None in field.shape else np.stack(arrays)


def _array(kind: str | None, values: Sequence, field: Field) -> np.ndarray:
    if kind == "bytes_list" and field.dtype != "string" and len(values) == 1:
        return _tensor(values[0], field)
    array = objects(values) if kind == "bytes_list" else np.array(values, "float32" if kind == "float_list" else int)
    return _cast(kind, array, field).reshape(_shape_for(len(values), field))


def _cast(kind: str | None, values: np.ndarray, field: Field) -> np.ndarray:
    if kind is not None and (kind == "bytes_list") != (field.dtype == "string"):
        raise BadRecord(f"is a {kind}, but is declared as {field}")
    return values.astype(object) if field.dtype == "string" else cast_exactly(values, field.dtype)


def _shape_for(length: int, field: Field) -> tuple:
    """The shape that a flat list takes."""
    known = math.prod(size for size in field.shape if size is not None)
    if field.shape.count(None) > 1:
        raise BadRecord(f"is a flat list, which cannot tell the sizes of the several free axes of {field}")
    if length % max(1, known) if None in field.shape else length != known:
        raise BadRecord(f"has {length} value(s), but is declared as {field}")
    return tuple(length // max(1, known) if size is None else size for size in field.shape)


def _tensor(data: bytes, field: Field) -> np.ndarray:
    cause = (
        f"is declared as {field}, but its bytes are no tensor of numbers from tf.io.serialize_tensor. Declare it as "
        "gl.Field((), 'string'), and decode it with a step such as DecodeImage"
    )
    (tensor,) = _parsed("Tensor", [data], cause)
    shape, dtype = tuple(dim.size for dim in tensor.shape.dim), _TENSOR_TYPES.get(tensor.dtype)
    content = bytearray(tensor.content)
    if dtype is None or min(shape, default=0) < 0 or len(content) != math.prod(shape) * np.dtype(dtype).itemsize:
        raise BadRecord(cause)
    if len(shape) != len(field.shape) or any(size not in (None, found) for size, found in zip(field.shape, shape)):
        raise BadRecord(f"is a tensor of shape {shape}, but is declared as {field}")
    return cast_exactly(np.frombuffer(content, dtype).reshape(shape), field.dtype)
