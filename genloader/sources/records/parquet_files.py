"""Opens Parquet files with Arrow, so that it holds about a page of each column at a time."""

import bisect
import contextlib
import functools
import itertools
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from genloader.errors import brief
from genloader.extras import require
from genloader.sources.records.parquet_schema import Keys, Schema
from genloader.sources.records.patterns import bad_location
from genloader.sources.records.remote import FAILURES
from genloader.sources.records.stored import Piece

_BLOCK_BYTES, _MOST_BLOCK_ROWS = 2**19, 4096
_OPTIONS = {
    "buffer_size": 2**16,
    "pre_buffer": False,
    "page_checksum_verification": True,
    "coerce_int96_timestamp_unit": "us",  # Spark's. As nanoseconds, those outside 1677 to 2262 would wrap around.
}


class ParquetFile:
    def __init__(self, piece: Piece, file: BinaryIO, may_remember: bool) -> None:
        known = _footer_of(piece._replace(start=0, stop=None)) if may_remember else {}
        parquet = require("pyarrow.parquet", "parquet")
        self._reader = parquet.ParquetFile(file, metadata=known.get("metadata"), **_OPTIONS)
        if not known:
            metadata, schema = self._reader.metadata, Schema(piece.path, self._reader.schema_arrow)
            sizes = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
            known.update(metadata=metadata, schema=schema, bounds=[0, *itertools.accumulate(sizes)])
        self.schema: Schema = known["schema"]
        self.bounds: list[int] = known["bounds"]  # each row group's first row, and then the end

    def batches(self, start: int, stop: int | None, leaves: Iterable[Keys]) -> Iterator[Any]:
        """Those of the row groups from one row to another, with the columns that hold the leaves."""
        columns = list({keys[0]: 0 for keys in leaves})
        last = bisect.bisect_left(self.bounds, self.bounds[-1] if stop is None else stop)
        for group in range(bisect.bisect_left(self.bounds, start), last):
            if rows := (facts := self._reader.metadata.row_group(group)).num_rows:
                size = max(1, min(_MOST_BLOCK_ROWS, _BLOCK_BYTES * rows // max(1, facts.total_byte_size)))
                yield from filter(len, self._reader.iter_batches(size, [group], columns, use_threads=False))


@functools.lru_cache(8)
def _footer_of(file: Piece) -> dict[str, Any]:
    """What a process remembers of it, as parsing it for each row group would take longer the more there are."""
    return {}


@contextlib.contextmanager
def opened(piece: Piece, file: BinaryIO, may_remember: bool = False) -> Iterator[ParquetFile]:
    """Closes the file afterwards. Damage becomes a `ValueError` that names it."""
    pa = require("pyarrow", "parquet")
    with file, contextlib.nullcontext(file) if piece.is_seekable else tempfile.TemporaryFile() as copy:
        if copy is not file:  # The footer comes last.
            shutil.copyfileobj(file, copy)
        try:
            yield ParquetFile(piece, copy, may_remember)
        except FAILURES:
            raise
        except (pa.ArrowException, OSError) as error:
            raise bad_location(
                piece.path, f"it is truncated or damaged, or not Parquet ({brief(str(error))})"
            ) from None
