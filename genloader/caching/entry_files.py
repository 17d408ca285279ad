"""A file that holds the records of one large entry.

It is a series of frames: a 64-bit size and a CRC-32 of the content, both little-endian, then the content. The first
frame is the header, and each of the others is a record. The header has the format's name and the entry's key, the total
size of the other frames, and a note.

An entry appears by a rename once it is whole, and is never changed in place. So nothing needs a lock.
"""

import contextlib
import os
import shutil
import struct
import tempfile
import uuid
import zlib
from collections.abc import Iterable, Iterator

_FRAME = struct.Struct("<QI")
_SIZE = struct.Struct("<Q")
_CRC_START = 1  # from 0, the zeros that a power cut leaves would pass for empty frames
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_RUN_BYTES = 256 * 1024
_SPOOL_BYTES = 256 * 1024  # in memory, for each item that is being computed


class Unusable(Exception):
    """The entry is missing, out of date or damaged."""


def read_entry(path: str, key: bytes) -> tuple[bytes, Iterator[list[bytes]]]:
    """An entry's note, and its records in runs. Both the call and the runs may raise `Unusable`."""
    runs = _runs_of_frames(path)
    header, size = next(runs)
    if not header.startswith(key + size):
        raise Unusable
    return header[len(key + size) :], runs


def key_in_file(path: str) -> tuple[bytes, bytes]:
    """The key and the note in a file's header."""
    header, size = next(_runs_of_frames(path))
    key, found, note = header.rpartition(size)
    if not found:
        raise Unusable
    return key, note


def _runs_of_frames(path: str) -> Iterator[list[bytes]]:
    """The frames' contents, each checked before it is given. The first run is the header and the others' size."""
    try:
        descriptor = os.open(path, _READ_FLAGS)
        try:
            yield from _runs_in(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise Unusable from error


def _runs_in(descriptor: int) -> Iterator[list[bytes]]:
    data = os.read(descriptor, _RUN_BYTES)
    left = len(data) if len(data) < _RUN_BYTES else os.fstat(descriptor).st_size
    is_header, start, run = True, 0, list[bytes]()
    while left or is_header:
        length, checksum = _FRAME.unpack_from(data, start) if start + _FRAME.size <= len(data) else (0, 0)
        if (size := _FRAME.size + length) > left:
            raise Unusable
        if start + size > len(data):
            if run:
                yield run
            if not (more := os.read(descriptor, min(left, max(size, _RUN_BYTES)))):
                raise Unusable
            data, start, run = data[start:] + more, 0, []
            continue
        content, start, left = data[start + _FRAME.size : start + size], start + size, left - size
        if zlib.crc32(content, _CRC_START) != checksum:
            raise Unusable
        if is_header:
            yield [content, _SIZE.pack(left)]
        else:
            run.append(content)
        is_header = False
    if run:
        yield run


class Writer:
    """Gathers an entry's records in a nameless file, so that a killed or abandoned item leaves nothing behind."""

    def __init__(self, directory: str, path: str, key: bytes) -> None:
        self._directory, self._path, self._key = directory, path, key
        with writing_to(directory):
            os.makedirs(os.path.dirname(path), exist_ok=True)
        self._spool = tempfile.SpooledTemporaryFile(_SPOOL_BYTES, dir=directory)  # noqa: SIM115

    def add(self, records: Iterable[bytes]) -> None:
        with writing_to(self._directory):
            for record in records:
                self._spool.write(_framed(record))

    def publish(self, note: bytes) -> None:
        partial = f"{self._path}.{uuid.uuid4().hex}.partial"
        try:
            with writing_to(self._directory):
                with open(partial, "xb") as file:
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


def _framed(content: bytes) -> bytes:
    return _FRAME.pack(len(content), zlib.crc32(content, _CRC_START)) + content
