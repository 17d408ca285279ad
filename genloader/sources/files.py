"""What every reader does with a file: name it in a message, and decompress it if its name says so."""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from genloader.errors import brief
from genloader.extras import require

Location = Path | str  # A local file is always a Path, and a URL is always text.


class FileChanged(ValueError):
    """A file is no longer the one that a loader's items were made from. Skipping would lose its records."""

    fatal = True

    @classmethod
    def of(cls, path: Location, size: int | None, new_size: int | None) -> "FileChanged":
        sizes = f" from {size} to {new_size} bytes" if size != new_size and None not in (size, new_size) else ""
        return cls(f"{brief(path)}: it has changed{sizes} since the loader listed it. Make the loader again.")


class Unreadable(OSError):
    """The system has failed to read a file, which says nothing of the file's contents."""

    fatal = True


# These mean that a file could not be reached. A reader must not report them as damage to its contents.
ACCESS_ERRORS = ConnectionError, FileNotFoundError, PermissionError, FileChanged, Unreadable, MemoryError

GZIP_START = b"\x1f\x8b"  # Every gzipped file begins with these bytes.

_DECOMPRESSION_ERRORS = EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile


class LocatedBytes(bytes):
    """The bytes of a tar member or a Parquet cell. They know where they were stored, so a later step can name them."""

    file: Location
    place: str  # within the file, such as "row 7"

    @classmethod
    def of(cls, data: bytes, file: Location, place: str) -> "LocatedBytes":
        located = cls(data)
        located.file, located.place = file, place
        return located


class MemoryFile:
    """An encoded image or sound in memory, which the decoders take in place of a path.

    Messages name it by the place where its bytes were stored, or else by the field that holds them.
    """

    def __init__(self, data: bytes, field: str) -> None:
        self._data, self._field = data, field

    def __repr__(self) -> str:
        if isinstance(self._data, LocatedBytes):
            return f"{brief(os.fspath(self._data.file))}, {self._data.place}"
        return self._field

    @property
    def suffix(self) -> str:
        return PurePosixPath(repr(self).rstrip("'\"")).suffix

    def open(self, mode: str) -> io.BytesIO:
        return io.BytesIO(self._data)

    def read_bytes(self) -> bytes:
        return self._data


File = Path | MemoryFile


def full_path(path: str | Path) -> Path:
    """A path that still means the same in a worker, or after a change of directory."""
    return Path(path).expanduser().absolute()


def bad_file(path: File | Location, cause: str, line: int | None = None) -> ValueError:
    """The error for a file that cannot be read right. Lines count from 1."""
    place = f"{brief(path)}, line {line}" if line else brief(path)
    return ValueError(f"{place}: {cause}.")


def refuse_empty(path: Path) -> None:
    if path.stat().st_size == 0:
        raise bad_file(path, "the file is empty")


def compression_of(path: Location) -> str | None:
    """The suffix that says how the file is compressed, or None if its name has no such suffix."""
    if isinstance(path, str):
        # In a chain of URLs such as "zip://a.txt::https://host/b.zip", the first link with a path names the file.
        path = next(link for link in path.split("::") if "://" in link)
        path = re.sub(r"[?#].*", "", path) if path.startswith("http") else path
    suffix = os.path.splitext(path)[1].lower()
    return suffix if suffix in _DECOMPRESSORS else None


def format_suffix(path: Path) -> str:
    """The extension in lower case, without that of a compression: ".csv" for "sites.CSV.gz"."""
    return Path(path.stem if compression_of(path) else path).suffix.lower()


@contextlib.contextmanager
def decompressed(path: Location, file: io.BufferedReader, compression: str | None) -> Iterator[Any]:
    """The contents of an open file, to be read from start to end. Damage becomes an error that names the file."""
    if compression is None:
        yield file
        return
    if not file.peek(1):
        raise bad_file(path, "the file is empty")
    try:
        with _DECOMPRESSORS[compression](file) as stream:
            yield stream
            # Parallel compressors write many streams. At one whose start is damaged, these two modules just stop.
            if isinstance(stream, bz2.BZ2File | lzma.LZMAFile):
                rest = iter(functools.partial(file.read, 2**16), b"")
                if any(chunk.strip(b"\0") for chunk in rest):
                    raise OSError("more follows the last stream that can be decoded")
    except _NotOneMember as error:
        raise bad_file(path, str(error)) from None
    except ACCESS_ERRORS:
        raise
    except _DECOMPRESSION_ERRORS as error:
        raise bad_file(path, f"the {compression} data is truncated or damaged ({error})") from None


class _NotOneMember(Exception):
    """A zip file holds several files, or none."""


def _open_only_member(file: Any) -> Any:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not (name.endswith("/") or name.startswith("__MACOSX/"))]
    if len(names) != 1:
        raise _NotOneMember(
            f"it holds {brief(names)}. Unpack it or, where URLs are taken, choose as in 'zip://*.txt::data.zip'"
        )
    return archive.open(names[0])


def _open_with_arrow(codec: str, file: Any) -> Any:
    """Unlike the decoders that fsspec would take, Arrow's notice a file that is cut short."""
    return require("pyarrow", "parquet").CompressedInputStream(file, codec)


_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys([".gz", ".gzip", ".tgz"], gzip.open),
    **dict.fromkeys([".bz2", ".tbz2"], bz2.open),
    **dict.fromkeys([".xz", ".txz"], functools.partial(lzma.open, format=lzma.FORMAT_XZ)),
    ".lzma": lzma.open,
    **dict.fromkeys([".zst", ".zstd"], functools.partial(_open_with_arrow, "zstd")),
    ".lz4": functools.partial(_open_with_arrow, "lz4"),
    ".zip": _open_only_member,
}
