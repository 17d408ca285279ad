"""A file that holds the records of one large entry.

It is a series of frames: a 64-bit size and the XXH3 of the content, both little-endian, then the content. The first
frame is the header, and each of the others is a record. The header has the format's name and the entry's key, the total
size of the other frames, and a note.

An entry appears by a rename once it is whole, and is never changed in place. So nothing needs a lock.

A record is read straight into the memory that its sample then uses. That is quicker than mapping the file, and unlike a
mapped file, that memory cannot change or vanish after its checksum has been checked.
"""

import contextlib
import io
import os
import shutil
import struct
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from genloader.caching.records import Record

_SIZE = struct.Struct("<Q")
_FIRST_READ_BYTES = 1024  # enough for most headers
_RUN_BYTES = 256 * 1024
_SPOOL_BYTES = 256 * 1024  # in memory, for each item that is being computed
_WRITE_BYTES = 2 << 20  # Linux caches what one call writes in large pages, which are then quicker to read.


class Unusable(Exception):
    """The entry is missing, out of date or damaged."""


class Framing(NamedTuple):
    """What precedes a frame's content: its size and its checksum. Earlier versions of the format had another kind."""

    prefix: struct.Struct
    checksum: Callable[[Any], int]


_FRAMING = Framing(struct.Struct("<QQ"), xxh3_64_intdigest)


def read_entry(path: str, key: bytes, framing: Framing = _FRAMING) -> tuple[bytes, Iterator[list[Record]]]:
    """An entry's note, and its records in runs. Both the call and the runs may raise `Unusable`."""
    runs = _runs_of_frames(path, framing)
    header, size = map(bytes, next(runs))
    if not header.startswith(key + size):
        raise Unusable
    return header[len(key + size) :], runs


def key_in_file(path: str, framing: Framing) -> tuple[bytes, bytes]:
    """The key and the note in a file's header."""
    header, size = map(bytes, next(_runs_of_frames(path, framing)))
    key, found, note = header.rpartition(size)
    if not found:
        raise Unusable
    return key, note


def _runs_of_frames(path: str, framing: Framing) -> Iterator[list[Record]]:
    """The frames' contents, each checked before it is given. The first run is the header and the others' size."""
    try:
        with open(path, "rb", buffering=0) as file:
            yield from _runs_in(file, framing)
    except OSError as error:
        raise Unusable from error


def _runs_in(file: io.FileIO, framing: Framing) -> Iterator[list[Record]]:
    """Each read begins at a frame. One that ends within a frame has at least learnt how much to read next."""
    prefix, end = framing.prefix, os.fstat(file.fileno()).st_size
    at, wanted = 0, _FIRST_READ_BYTES
    while at < end or not at:
        data = _read(file, at, min(wanted, end - at))
        run: list[Record] = []
        wanted = _RUN_BYTES
        while len(data) >= prefix.size:
            length, checksum = prefix.unpack_from(data)
            if (size := prefix.size + length) > end - at:
                raise Unusable
            if size > len(data):
                wanted = max(size + prefix.size, _RUN_BYTES)
                break
            content, data = data[prefix.size : size], data[size:]
            if framing.checksum(content) != checksum:
                raise Unusable
            if at:
                run.append(content)
            else:
                yield [content, _SIZE.pack(end - size)]
            at += size
        if run:
            yield run
        if not end or 0 < end - at < prefix.size:
            raise Unusable


def _read(file: io.FileIO, at: int, size: int) -> memoryview:
    data, filled = np.empty(size, np.uint8).data, 0
    file.seek(at)
    while filled < size:  # One read gives 2 GB at most.
        if not (count := file.readinto(data[filled:])):
            raise Unusable
        filled += count
    return data


class Writer:
    """Gathers an entry's records in a nameless file, so that a killed or abandoned item leaves nothing behind."""

    def __init__(self, directory: str, path: str, key: bytes) -> None:
        self._directory, self._path, self._key = directory, path, key
        with writing_to(directory):
            os.makedirs(os.path.dirname(path), exist_ok=True)
        self._spool = tempfile.SpooledTemporaryFile(_SPOOL_BYTES, dir=directory)  # noqa: SIM115

    def add(self, records: Iterable[Record]) -> None:
        with writing_to(self._directory):
            for record in records:
                self._spool.write(_framed(record))

    def publish(self, note: bytes) -> None:
        partial = f"{self._path}.{uuid.uuid4().hex}.partial"
        try:
            with writing_to(self._directory):
                with open(partial, "xb", buffering=_WRITE_BYTES) as file:
                    file.write(_framed(self._key + _SIZE.pack(self._spool.tell()) + note))
                    self._spool.seek(0)
                    shutil.copyfileobj(self._spool, file)
                # Windows refuses to replace an entry that another job has finished and is reading.
                with contextlib.suppress(*[PermissionError] if os.name == "nt" else []):
                    os.replace(partial, self._path)
        finally:
            with contextlib.suppress(OSError):
                os.remove(partial)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # on a full disk, closing fails to write what is being thrown away
            self._spool.close()


@contextlib.contextmanager
def writing_to(directory: str) -> Iterator[None]:
    """Says whose write failed, and keeps `on_error="skip"` from taking it for a bad item."""
    try:
        yield
    except OSError as cause:
        error = OSError(
            cause.errno,
            f"The cache cannot write to {directory}: {cause.strerror or cause}. "
            "Make room or allow writing there, or give cache() another directory. Finished items are kept.",
        )
        error.fatal = True  # type: ignore[attr-defined]
        raise error from cause


def _framed(content: Record) -> bytes:
    return _FRAMING.prefix.pack(len(content), _FRAMING.checksum(content)) + content
