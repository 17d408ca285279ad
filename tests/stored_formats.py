"""The same numbers in each stored format, for the tests that all sources of records share."""

import io
import operator
import struct
import tarfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import google_crc32c
import pyarrow as pa
import pyarrow.parquet as pq
from support import INT

import genloader as gl
from genloader.sources import Csv, JsonLines, Parquet, TarShards, TextLines, TFRecords


class Format(NamedTuple):
    source: Callable
    encode: Callable
    config: dict


def _lines(numbers):
    return b"".join(b"%7d\n" % number for number in numbers)


def _parquet(numbers):
    pq.write_table(pa.table({"n": numbers}), file := io.BytesIO(), row_group_size=25, compression="none")
    return file.getvalue()


def _tar(numbers):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for number in numbers:
            (info := tarfile.TarInfo(f"{number}.cls")).size = 8
            archive.addfile(info, io.BytesIO(_lines([number])))
    return file.getvalue()


def framed(records):
    """A TFRecord file. The tests of `TFRecords` itself use files that TensorFlow writes."""

    def checksum(data):
        value = google_crc32c.value(data)
        return struct.pack("<I", ((value >> 15 | value << 17) + 0xA282EAD8) % 2**32)

    parts = (part for record in records for part in (struct.pack("<Q", len(record)), record))
    return b"".join(part + checksum(part) for part in parts)


def _tfrecord(numbers):
    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    features = (field(3, field(1, bytes([number % 128 + 128, number // 128]))) for number in numbers)
    return framed(field(1, field(1, field(1, b"n") + field(2, feature))) for feature in features)


def _from_tfrecords(paths, **arguments):
    return TFRecords(paths, {"n": INT}, **arguments).pipe(gl.Map(operator.itemgetter("n"), INT))


FORMATS = {
    "csv": Format(
        partial(Csv, columns=["n"]), lambda numbers: b"n\n" + _lines(numbers), {"type": "csv", "columns": ["n"]}
    ),
    "tfrecord": Format(
        _from_tfrecords, _tfrecord, {"type": "tf_records", "signature": {"n": {"shape": [], "dtype": "int64"}}}
    ),
    "txt": Format(TextLines, _lines, {"type": "text_lines"}),
    "jsonl": Format(
        partial(JsonLines, signature=INT), _lines, {"type": "json_lines", "signature": {"shape": [], "dtype": "int64"}}
    ),
    "parquet": Format(partial(Parquet, columns=["n"]), _parquet, {"type": "parquet", "columns": ["n"]}),
    "tar": Format(partial(TarShards, columns=["cls"]), _tar, {"type": "tar_shards", "columns": ["cls"]}),
}


def numbers_in(batches):
    return [int(value) for batch in batches for value in (batch["n"] if isinstance(batch, dict) else batch)]


CUT_WHEN_STREAMED = "txt", "jsonl", "parquet"
