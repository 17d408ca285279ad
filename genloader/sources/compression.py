"""Compressed files, which their names tell."""

import bz2
import contextlib
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any

from genloader.errors import brief
from genloader.extras import require
from genloader.sources.patterns import Location, bad_location
from genloader.sources.remote import FAILURES


def _by_arrow(codec: str) -> Callable[[Any], Any]:
    """Unlike the decoders that fsspec would take, Arrow's notice a file that is cut short."""
    return lambda file: require("pyarrow", "parquet").CompressedInputStream(file, codec)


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
    **dict.fromkeys([".bz2", ".tbz2"], bz2.open),
    **dict.fromkeys([".xz", ".txz", ".lzma"], lzma.open),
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
