"""What the sources of stored records share: finding the files, opening a piece of one, and giving blocks."""

import io
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from genloader.arguments import require
from genloader.errors import brief
from genloader.pipeline.failures import Failed
from genloader.pipeline.source import Source
from genloader.sources.files import Location, bad_file
from genloader.sources.records import remote
from genloader.sources.records.paths import Paths, checked_patterns, locations
from genloader.spec.block import Block
from genloader.spec.slot import Slot

REQUEST_BYTES = 2**22

_LOCAL_BUFFER_BYTES = 2**16
_REQUESTS_AT_ONCE = 16


class Piece(NamedTuple):
    """Part of a file: bytes of text, or rows of Parquet. `stop` is None for a file that is read as one.

    The first four fields are in a loader's state, and all of them in the item's cache key.
    """

    path: Location
    start: int
    stop: int | None
    size: int | None  # of the file, in bytes
    version: str  # a text that changes when the file does
    is_seekable: bool

    def whole_file(self) -> "Piece":
        return self._replace(start=0, stop=None)

    def __repr__(self) -> str:
        span = "" if self.stop is None else f", start={self.start}, stop={self.stop}"
        return f"Piece({os.fspath(self.path)!r}{span})"


class StoredFiles(Source):
    """A source whose items are pieces of files. It keeps no list of them, so its copy in a worker stays small."""

    def __init__(self, paths: Paths, storage_options: Mapping[str, Any] | None) -> None:
        require(isinstance(storage_options, Mapping | None), "storage_options", "a dict", storage_options)
        self.paths, self.storage_options = checked_patterns(paths), dict(storage_options) if storage_options else None
        next(self._whole_files())

    def _whole_files(self) -> Iterator[Piece]:
        return map(self._whole, locations(self.paths, self.storage_options or {}))

    def _for_each_file(self, function: Callable[[Piece], Any]) -> list:
        """The function's result for each whole file, in order. Remote files are looked at several at a time."""
        found = list(locations(self.paths, self.storage_options or {}))
        if all(isinstance(path, Path) for path in found):
            return [function(self._whole(path)) for path in found]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(lambda path: function(self._whole(path)), found))

    def _whole(self, path: Location) -> Piece:
        if isinstance(path, str):
            return Piece(path, 0, None, *remote.describe(path, self.storage_options or {}))
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            found = (f"{at}*{one.suffix}" for at in ("", "**/") for one in sorted(path.glob(f"{at}[!._]*.*")))
            example = next(found, "*")
            raise IsADirectoryError(f"{brief(path)} is a folder. Give a pattern, such as {brief(path / example)}.")
        if not stat.S_ISREG(status.st_mode):
            raise bad_file(path, "this is a pipe or a device, but every epoch must be able to read it again")
        return Piece(path, 0, None, status.st_size, str(status.st_mtime_ns), True)

    def _open(self, piece: Piece, request_bytes: int = REQUEST_BYTES) -> io.BufferedReader:
        """Opens the piece's whole file. A remote file is fetched `request_bytes` at a time."""
        path, options = piece.path, self.storage_options or {}
        size = remote.size_of(path, options) if isinstance(path, str) else path.stat().st_size
        if size != piece.size and None not in (size, piece.size):
            raise bad_file(path, f"it has changed from {piece.size} to {size} bytes. Make the loader again")
        if isinstance(path, str):
            return io.BufferedReader(remote.RemoteFile(path, options, piece.size, piece.is_seekable), request_bytes)
        return io.BufferedReader(io.FileIO(path), _LOCAL_BUFFER_BYTES)


class StoredRecords(StoredFiles):
    """A source that reads many records at a time. Subclasses write `_blocks`."""

    def generate(self, item: Piece, rng: np.random.Generator) -> Iterator[Any]:
        blocks = (
            one if isinstance(one, Failed) else Block(Slot.fill(self.signature, one)) for one in self._blocks(item)
        )
        return Block.samples(blocks, self.signature)

    def _blocks(self, piece: Piece) -> Iterator[list | Failed]:
        """Blocks of good records, as lists with a column for each field, and a `Failed` for each bad record."""
        raise NotImplementedError
