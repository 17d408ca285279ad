"""Compressed files, which their names tell."""

import bz2
import contextlib
import functools
import gzip
import io
import itertools
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any

from genloader.errors import brief
from genloader.extras import require
from genloader.sources.records.patterns import Location, bad_location
from genloader.sources.records.remote import FAILURES

_READ_BYTES = 2**16


def _by_arrow(codec: str) -> Callable[[Any], Any]:
    """Unlike the decoders that fsspec would take, Arrow's notice a file that is cut short."""
    return lambda file: require("pyarrow", "parquet").CompressedInputStream(file, codec)


class _Streams(io.RawIOBase):
    """One after another. `bz2.open` and `lzma.open` end silently at padding, or at a later one's damaged start."""

    def __init__(self, file: Any, new_decoder: Callable[[], Any]) -> None:
        self._chunks = iter(functools.partial(file.read, _READ_BYTES), b"")
        self._new_decoder, self._decoder = new_decoder, new_decoder()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self._decoder.eof:
                rest = (chunk.lstrip(b"\0") for chunk in itertools.chain([self._decoder.unused_data], self._chunks))
                if not (data := next(filter(None, rest), b"")):
                    return 0
                self._decoder = self._new_decoder()
            elif self._decoder.needs_input and not (data := next(self._chunks, b"")):
                raise EOFError("it ends too soon")
            if decoded := self._decoder.decompress(data, len(buffer)):
                buffer[: len(decoded)] = decoded
                return len(decoded)


def _by_streams(new_decoder: Callable[[], Any]) -> Callable[[Any], Any]:
    return lambda file: io.BufferedReader(_Streams(file, new_decoder))


def _only_member(file: Any) -> Any:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not (name.endswith("/") or name.startswith("__MACOSX/"))]
    if len(names) != 1:
        raise _SeveralMembers(f"it holds {brief(names)}. Choose among them with a URL such as 'zip://*.txt::data.zip'")
    return archive.open(names[0])


class _SeveralMembers(Exception):
    pass


_OPENERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys([".gz", ".gzip", ".tgz"], gzip.open),
    **dict.fromkeys([".bz2", ".tbz2"], _by_streams(bz2.BZ2Decompressor)),
    **dict.fromkeys([".xz", ".txz", ".lzma"], _by_streams(lzma.LZMADecompressor)),
    **dict.fromkeys([".zst", ".zstd"], _by_arrow("zstd")),
    ".lz4": _by_arrow("lz4"),
    ".zip": _only_member,
}
_DAMAGE = EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile


def compression_of(path: Location) -> str | None:
    """The suffix that says how the file is compressed, if it is."""
    if isinstance(path, str):  # The first link of a chain that has a path names the file.
        path = next(link for link in path.split("::") if "://" in link)
        path = re.sub(r"[?#].*", "", path) if path.startswith("http") else path
    suffix = PurePosixPath(path).suffix.lower()
    return suffix if suffix in _OPENERS else None


def compression_in(file: Any) -> str | None:
    """For tar files, which are often compressed under a plain name, as the programs that read them do not mind."""
    return ".gz" if file.peek(2).startswith(b"\x1f\x8b") else None


@contextlib.contextmanager
def decompressed(path: Location, file: Any, suffix: str | None) -> Iterator[Any]:
    """The contents, to be read in turn. Damage becomes an error that names the file."""
    if suffix is None:
        yield file
        return
    if not file.peek(1):
        raise bad_location(path, "the file is empty")
    try:
        with _OPENERS[suffix](file) as stream:
            yield stream
    except _SeveralMembers as error:
        raise bad_location(path, str(error)) from None
    except FAILURES:
        raise
    except _DAMAGE as error:
        raise bad_location(path, f"the {suffix} data is truncated or damaged ({error})") from None
