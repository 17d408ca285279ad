"""The same numbers in each stored format, for the tests that all four sources share."""

import io
import tarfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from support import INT

from genloader.sources import JsonLines, Parquet, TarShards, TextLines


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


FORMATS = {
    "txt": Format(TextLines, _lines, {"type": "text_lines"}),
    "jsonl": Format(
        partial(JsonLines, signature=INT), _lines, {"type": "json_lines", "signature": {"shape": [], "dtype": "int64"}}
    ),
    "parquet": Format(partial(Parquet, columns=["n"]), _parquet, {"type": "parquet", "columns": ["n"]}),
    "tar": Format(partial(TarShards, columns=["cls"]), _tar, {"type": "tar_shards", "columns": ["cls"]}),
}


def numbers_in(batches):
    return [int(value) for batch in batches for value in batch]
