"""Finds the files that `paths` stands for, on disk or behind URLs, and opens the pieces that are a source's items."""

import dataclasses
import functools
import glob
import io
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import bracex

from genloader.arguments import require
from genloader.errors import brief
from genloader.pipeline.source import Source
from genloader.sources.files import Location, bad_file, full_path
from genloader.sources.records import remote

MAX_NAMES = 1_000_000  # that the braces of one pattern stand for
REQUEST_BYTES = 2**22  # fetched at a time from a remote file

_URL = r"^[A-Za-z][A-Za-z0-9+_.-]+(://|::.*://)"
_LOCAL_BUFFER_BYTES = 2**16
_REQUESTS_AT_ONCE = 16


@dataclasses.dataclass(frozen=True)
class IsUrl:
    """Tells a config to pass a URL on as it is written. Any other text becomes a path from the config's folder."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> dict:
        return {**handler(source), "pattern": _URL}


Paths = str | Path | Annotated[str, IsUrl()] | Sequence[str | Path | Annotated[str, IsUrl()]]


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
        self.paths, self.storage_options = _checked_patterns(paths), dict(storage_options) if storage_options else None
        next(self._whole_files())

    def _whole_files(self) -> Iterator[Piece]:
        return map(self._whole, _find_files(self.paths, self.storage_options or {}))

    def _for_each_file(self, function: Callable[[Piece], Any]) -> list:
        """The function's result for each whole file, in order. Remote files are looked at several at a time."""
        found = list(_find_files(self.paths, self.storage_options or {}))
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


def _checked_patterns(paths: Any) -> list[Location]:
    """The argument as a list of URLs and absolute paths, which mean the same in any working folder."""
    is_one = isinstance(paths, str | bytes | os.PathLike) or not hasattr(paths, "__iter__")
    given = [paths] if is_one else list(paths)
    suits = given and all(isinstance(one, str | os.PathLike) and os.fspath(one) for one in given)
    require(suits, "paths", "a path, a pattern or a URL, or a list of them", paths)
    if isinstance(paths, set | frozenset | Iterator):  # as from Path.glob(), whose order differs between machines
        given.sort(key=os.fspath)
    return [one if isinstance(one, str) and re.match(_URL, one) else full_path(one) for one in given]


def _find_files(patterns: Sequence[Location], options: Mapping[str, Any]) -> Iterator[Location]:
    """The files, in the order of the list, then of the braces, and then of the sorted names that a glob finds."""
    for pattern in patterns:
        if isinstance(pattern, str):
            for url in _expand_braces(pattern):
                yield from _at_least_one(remote.matches(url, options), url)
        else:
            # What exists is meant as it is, even if its name has brackets or braces.
            root = next((path for path in (pattern, *pattern.parents) if os.path.exists(path)), Path())
            for rest in _expand_braces(pattern.relative_to(root).as_posix()):
                yield from _at_least_one(_local_matches(root, rest), root / rest)


def _local_matches(root: Path, rest: str) -> list[Path]:
    if os.path.exists(root / rest):
        return [root / rest]
    found = (root / name for name in glob.glob(rest, root_dir=root, recursive=True))
    # `**` reaches a folder again through a link to it, or through a second `**`.
    real_folder, first_names = functools.cache(os.path.realpath), dict[tuple, Path]()
    for path in sorted((path for path in found if not path.is_dir()), key=Path.as_posix):
        first_names.setdefault((real_folder(path.parent), path.name), path)
    return list(first_names.values())


def _at_least_one(found: list, pattern: Location) -> list:
    if not found:
        raise FileNotFoundError(f"No file matches {brief(pattern)}.")
    return found


def _expand_braces(pattern: str) -> list[str]:
    """Expands `{000..099}` and `{a,b}` as a shell does, except that a backslash is an ordinary character."""
    try:
        return bracex.expand(pattern.replace("\\", "\\\\"), limit=MAX_NAMES)
    except bracex.ExpansionLimitException:
        raise ValueError(f"{brief(pattern)} is over the limit of {MAX_NAMES:,} files for one pattern.") from None
