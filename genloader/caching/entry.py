"""A file that holds one item's records: every entry in version 1 of the cache's format, and a large one in version 2.

A file is a series of frames: a 64-bit size and a CRC-32 of the content, both little-endian, then the content. The
first frame is the header, and each of the others is a record. The header has the format's name, the entry's key, the
total size of the other frames, and in UTF-8 what drew random numbers for them, if anything did.

An entry appears by a rename once it is whole, and is never changed in place. So nothing needs a lock.
"""

import contextlib
import os
import shutil
import struct
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator

_FORMAT = b"genloader cache 1\n"
_FRAME = struct.Struct("<QI")
_SIZE = struct.Struct("<Q")
_CRC_START = 1  # from 0, the zeros that a power cut leaves would pass for empty frames
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_RUN_BYTES = 256 * 1024
_SPOOL_BYTES = 256 * 1024  # in memory, for each item that is being computed


class Unusable(Exception):
    """The entry is out of date or damaged."""


def read_entry(path: str, key: bytes, on_drawer: Callable[[str], None]) -> Iterator[list[bytes]]:
    """Yields an entry's records in runs, each checked before it is given. Raises `OSError` or `Unusable`."""
    descriptor = os.open(path, _READ_FLAGS)
    try:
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
            if not is_header:
                run.append(content)
            elif not content.startswith(expected := _FORMAT + key + _SIZE.pack(left)):
                raise Unusable
            elif len(content) > len(expected):
                on_drawer(content[len(expected) :].decode())
            is_header = False
        if run:
            yield run
    finally:
        os.close(descriptor)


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

    def publish(self, drawer: str) -> None:
        partial = f"{self._path}.{uuid.uuid4().hex}.partial"
        try:
            with writing_to(self._directory):
                with open(partial, "xb") as file:
                    file.write(_framed(_FORMAT + self._key + _SIZE.pack(self._spool.tell()) + drawer.encode()))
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
