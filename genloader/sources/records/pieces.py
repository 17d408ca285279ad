"""Finds the files that `paths` stands for, on disk or behind URLs, and opens the pieces that are a source's items."""

import contextlib
import dataclasses
import fnmatch
import functools
import glob
import io
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import bracex

from genloader.arguments import require
from genloader.errors import brief, refusal
from genloader.pipeline.source import Source
from genloader.sources.files import FileChanged, Location, Unreadable, bad_file, full_path
from genloader.sources.records import remote

MAX_NAMES = 1_000_000  # that the braces of one pattern stand for
REQUEST_BYTES = 2**22  # fetched at a time from a remote file

_URL = r"^[A-Za-z][A-Za-z0-9+_.-]+(://|::.*://)"
_LOCAL_BUFFER_BYTES = 2**16
_REQUESTS_AT_ONCE = 16

# While a thread builds an index, this is told the size of each read.
ON_READ: ContextVar[Callable[[int], None] | None] = ContextVar("ON_READ", default=None)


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
    """A source that reads files. It keeps no list of them, so its copy in a worker stays small.

    `paths` and the items hold URLs without their passwords and signatures, so no message, state or key has those.
    """

    _reads_folders = False  # Whether a folder stands for the table in it, without the files that start with "_".

    def __init__(self, paths: Paths, storage_options: Mapping[str, Any] | None) -> None:
        require(isinstance(storage_options, Mapping | None), "storage_options", "a dict", storage_options)
        patterns = _checked_patterns(paths)
        self.paths = [remote.without_secrets(one) if isinstance(one, str) else one for one in patterns]
        self.storage_options = dict(storage_options) if storage_options else None
        signed = (given for given, public in zip(patterns, self.paths) if isinstance(given, str) and given != public)
        self._signed_urls = remote.by_public_url(url for pattern in signed for url in _expand_braces(pattern))
        next(self._whole_files())

    def _cache_facts(self) -> dict[str, Any]:
        return {"_signed_urls": None}

    @property
    def _access(self) -> remote.Access:
        return remote.Access(self.storage_options or {}, self._signed_urls)

    def _files(self) -> Iterator[Location]:
        return _find_files(self.paths, self._access, self._reads_folders)

    def _whole_files(self) -> Iterator[Piece]:
        return map(self._whole, self._files())

    def _listed_files(self) -> list[Piece]:
        return self._for_each_file(lambda file: file)

    def _for_each_file(self, function: Callable[[Piece], Any]) -> list:
        """The function's result for each whole file, in order. Remote files are looked at several at a time."""
        found = list(self._files())
        if all(isinstance(path, Path) for path in found):
            return [function(self._whole(path)) for path in found]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(lambda path: function(self._whole(path)), found))

    def _whole(self, path: Location) -> Piece:
        if isinstance(path, str):
            return Piece(path, 0, None, *remote.describe(path, self._access))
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
        if isinstance(piece.path, str):
            remote_file = remote.RemoteFile(piece.path, self._access, *piece[3:], ON_READ.get())
            return io.BufferedReader(remote_file, request_bytes)
        return io.BufferedReader(_LocalFile(piece), _LOCAL_BUFFER_BYTES)


class _LocalFile(io.FileIO):
    """A file that is checked when it is opened, and after each buffered read, to be still the one that was listed."""

    def __init__(self, piece: Piece) -> None:
        self._piece, self._on_read = piece, ON_READ.get()
        try:
            super().__init__(os.fspath(piece.path))
        except OSError as error:
            raise refusal(f"{brief(piece.path)} cannot be opened: {error.strerror}.", type(error)) from None
        try:
            self.check()
        except FileChanged:
            self.close()
            raise

    def check(self) -> None:
        status, piece = os.fstat(self.fileno()), self._piece
        if status.st_size != piece.size or str(status.st_mtime_ns) != piece.version:
            raise FileChanged.of(piece.path, piece.size, status.st_size)

    def readinto(self, buffer: Any) -> int:
        try:
            count = super().readinto(buffer) or 0
        except OSError as error:
            raise Unreadable(f"{brief(self._piece.path)} cannot be read: {error.strerror}.") from None
        self.check()
        if self._on_read:
            self._on_read(count)
        return count


@contextlib.contextmanager
def open_local(piece: Piece) -> Iterator[io.FileIO]:
    """A local file, without a buffer. It raises if the file has changed by the end of the block."""
    with _LocalFile(piece) as file:
        yield file
        file.check()


def _checked_patterns(paths: Any) -> list[Location]:
    """The argument as a list of URLs and absolute paths, which mean the same in any working folder."""
    is_one = isinstance(paths, str | bytes | os.PathLike) or not hasattr(paths, "__iter__")
    given = [paths] if is_one else list(paths)
    suits = given and all(isinstance(one, str | os.PathLike) and os.fspath(one) for one in given)
    if not suits:
        shown = remote.without_secrets(repr(paths if is_one else given))
        raise ValueError(f"paths must be a path, a pattern or a URL, or a list of them; got {shown[:400]}.")
    if isinstance(paths, set | frozenset | Iterator):  # as from Path.glob(), whose order differs between machines
        given.sort(key=os.fspath)
    return [one if isinstance(one, str) and re.match(_URL, one) else full_path(one) for one in given]


def _find_files(patterns: Sequence[Location], access: remote.Access, reads_folders: bool) -> Iterator[Location]:
    """The files, in the order of the list, then of the braces, and then of the sorted names that a glob finds."""
    for pattern in patterns:
        if isinstance(pattern, str):
            for url in _expand_braces(pattern):
                url = f"{url.rstrip('/')}/**/*" if reads_folders and remote.is_folder(url, access) else url
                found: list = remote.matches(url, access)
                yield from _at_least_one(_of_a_table(found, url) if reads_folders else found, url)
        else:
            # What exists is meant as it is, even if its name has brackets or braces.
            root = next((path for path in (pattern, *pattern.parents) if os.path.exists(path)), Path())
            for rest in _expand_braces(pattern.relative_to(root).as_posix()):
                base, rest = (root / rest, "**/*") if reads_folders and (root / rest).is_dir() else (root, rest)
                found = _local_matches(base, rest)
                yield from _at_least_one(_of_a_table(found, base / rest) if reads_folders else found, base / rest)


def parts_of(path: Location) -> list[str]:
    """The names of the folders in a path or a URL, and then the file's."""
    return list(path.parts) if isinstance(path, Path) else path.partition("::")[0].rstrip("/").split("/")


def _of_a_table(found: list, pattern: Location) -> list:
    """Leaves out what Spark keeps beside a table, such as `_SUCCESS` and `_temporary`, unless the pattern names it."""
    named = [part for part in parts_of(pattern) if part.startswith("_")]

    def is_aside(part: str) -> bool:
        is_named = part in named or any(fnmatch.fnmatchcase(part, one) for one in named)
        return part.startswith("_") and "=" not in part and not is_named

    for path in found:
        if logs := {"_delta_log", "_spark_metadata"}.intersection(parts_of(path)).difference(named):
            raise bad_file(
                pattern,
                f"this table has a log, {logs.pop()}, which alone tells its current files from those that were "
                "replaced. Pass the list of current files, as the table's own library gives it",
            )
    return [path for path in found if not any(map(is_aside, parts_of(path)))]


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
