"""Encoded images and sounds that lie within a shard or a table, on their way to a decoder."""

import io
import os
from pathlib import Path, PurePosixPath

from genloader.errors import brief


class Located(bytes):
    """Bytes that know where they were stored, so that a later step can name a bad record."""

    file: Path | str
    place: str  # within it

    @classmethod
    def of(cls, data: bytes, file: Path | str, place: str) -> "Located":
        located = cls(data)
        located.file, located.place = file, place
        return located


class MemoryFile:
    """Stands for a path in the readers of images and sounds. It never touches the file system."""

    def __init__(self, data: bytes, field: str) -> None:
        self._data, self._field = data, field

    def __repr__(self) -> str:
        data = self._data
        return f"{brief(os.fspath(data.file))}, {data.place}" if isinstance(data, Located) else self._field

    @property
    def suffix(self) -> str:
        return PurePosixPath(repr(self).rstrip("'\"")).suffix

    def open(self, mode: str) -> io.BytesIO:
        return io.BytesIO(self._data)

    def read_bytes(self) -> bytes:
        return self._data
