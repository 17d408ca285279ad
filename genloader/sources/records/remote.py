"""Files behind URLs. fsspec reaches them, and tenacity tries again what fails.

fsspec's own `glob` and `open` lose data without a word when a server fails for a moment: a listing that fails counts
as an empty folder, and an answer that breaks off counts as the end of the file. So this module lists a folder at a
time, and checks every read against the file's size.
"""

import contextlib
import fnmatch
import io
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from genloader.errors import brief
from genloader.extras import require

WAITS_S = 0.05, 0.2, 0.5, 1, 3  # before each further try

Result = TypeVar("Result")

# What the stores call the facts that change with a file's contents. Others, such as a signed address, change anyway.
_VERSION_KEY = re.compile(r"etag|md5|digest|crc|sha|blob|generation|version|modif|mtime|updated|created", re.IGNORECASE)
_LASTING_ERRORS = (
    FileNotFoundError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    ImportError,
    NotImplementedError,
)
_PASSING_STATUSES = 408, 429  # a time-out and "too many requests", which are worth another try
_SKIPPED_BYTES = 2**20  # read at a time, to reach a place in a stream
_LOOKS_FOR_A_SIZE = 3  # An answer may lack it by a fault, and only the size shows that a stream has ended early.


class Unreachable(ConnectionError):
    """Every try has failed, which says nothing of the file's contents."""


def matches(url: str, options: Mapping[str, Any]) -> list[str]:
    """The sorted URLs of the files that a glob finds, or else the URL itself."""
    fs, path = _retried(url, lambda: _file_system(url, options))
    fs.invalidate_cache()  # or a change since an earlier look would go unnoticed
    if not (magic := re.search(r"[*\[?]", path.partition("?")[0] if _is_http(fs) else path)):
        return [url]
    start = path.rfind("/", 0, magic.start()) + 1
    names = _glob(url, fs, path[:start], path[start:].split("/"))
    return [url.replace(path[start:], name[start:], 1) for name in sorted(set(names))]


def _glob(url: str, fs: Any, folder: str, parts: list[str]) -> Iterator[str]:
    """The files under a folder that match a glob. `parts` are those between the glob's slashes."""
    try:
        listing = _retried(url, lambda: fs.ls(folder if _is_http(fs) else folder[:-1] or folder, detail=True))
    except FileNotFoundError:
        return
    if is_any_depth := parts[0] == "**":
        yield from _glob(url, fs, folder, parts[1:] or ["*"])
    for info in listing:
        full_name = info["name"].rstrip("/")
        name = full_name.rpartition("/")[2]
        # Links that start with "?" sort a web server's index page.
        is_hidden = name.startswith((".", "?")) and not parts[0].startswith(".")
        if full_name != folder[:-1] and not is_hidden and fnmatch.fnmatchcase(name, parts[0]):
            if info["type"] != "directory":
                if len(parts) == 1:
                    yield folder + name
            elif rest := parts if is_any_depth else parts[1:]:
                yield from _glob(url, fs, f"{folder}{name}/", rest)


def describe(url: str, options: Mapping[str, Any]) -> tuple[int | None, str, bool]:
    """The file's size if that is told, a text that changes with its contents, and whether it can be read anywhere."""

    def look() -> tuple[int | None, str, bool]:
        fs, path = _file_system(url, options)
        for _ in range(_LOOKS_FOR_A_SIZE):
            if (info := _info(fs, path))["size"] is not None:
                break
        version = " ".join(f"{key}={info[key]}" for key in sorted(info) if _VERSION_KEY.search(key))
        return info["size"], version, _is_seekable(fs, path, info["size"])

    return _retried(url, look)


def size_of(url: str, options: Mapping[str, Any]) -> int | None:
    return _retried(url, lambda: _info(*_file_system(url, options))["size"])


class RemoteFile(io.RawIOBase):
    """A file behind a URL.

    Each read of a seekable file asks for its own range. Any other file is read as one stream, which after a break is
    opened again and read up to the same place.
    """

    def __init__(self, url: str, options: Mapping[str, Any], size: int | None, is_seekable: bool) -> None:
        self._url, self._options, self._size, self._is_seekable = url, options, size, is_seekable
        self._position = 0
        self._stream: Any = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._is_seekable

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size or 0)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = len(buffer) if self._size is None else min(len(buffer), self._size - self._position)
        read = self._read_range if self._is_seekable else self._read_stream
        data = _retried(self._url, lambda: read(count)) if count > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._drop_stream()
        super().close()

    def _read_range(self, count: int) -> bytes:
        fs, path = _file_system(self._url, self._options)
        if len(data := fs.cat_file(path, start=self._position, end=self._position + count)) != count:
            raise OSError(f"{len(data):,} bytes came of the {count:,} at {self._position:,}")
        return data

    def _read_stream(self, count: int) -> bytes:
        try:
            if self._stream is None:
                self._open_stream()
            if not (data := self._stream.read(count)) and self._size is not None:
                raise OSError(f"it ended after {self._position:,} of its {self._size:,} bytes")
        except Exception:
            self._drop_stream()
            raise
        return data

    def _open_stream(self) -> None:
        fs, path = _file_system(self._url, self._options)
        self._fs = fs  # An archive would be closed if its file system were freed.
        # Given a size, even a wrong one, fsspec makes no request but the one for the stream.
        self._stream = fs.open(path, "rb", **({"block_size": 0, "size": 1} if _is_http(fs) else {}))
        left = self._position
        while left:
            if not (passed := len(self._stream.read(min(left, _SKIPPED_BYTES)))):
                raise OSError(f"it ended before the {self._position:,} bytes that were read already")
            left -= passed

    def _drop_stream(self) -> None:
        stream, self._stream = self._stream, None
        with contextlib.suppress(Exception):
            if stream is not None:
                stream.close()


def _file_system(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    # fsspec changes the dicts that hold the options of a chain's links.
    copied = {name: dict(value) if isinstance(value, dict) else value for name, value in options.items()}
    return require("fsspec.core", "remote").url_to_fs(url, **copied)


def _is_http(fs: Any) -> bool:
    return type(fs).__name__ == "HTTPFileSystem"


def _info(fs: Any, path: str) -> dict[str, Any]:
    try:
        info = fs.info(path)
    except FileNotFoundError as error:
        if _is_http(fs) and error.__cause__:  # fsspec reports any failure of a request as a missing file.
            raise error.__cause__ from None
        raise
    if info["type"] == "directory":
        raise IsADirectoryError("it is a folder. Give a pattern for its files, such as one that ends in /*")
    return info


def _is_seekable(fs: Any, path: str, size: int | None) -> bool:
    if size is None or isinstance(fs, require("fsspec.archive", "remote").AbstractArchiveFileSystem):
        return False  # an archive would be decompressed from its start for every range
    if not _is_http(fs):
        return True
    if size < 2:
        return False
    with fs.open(path, "rb", block_size=1, size=size, cache_type="none") as file:
        file.seek(1)
        try:
            if not file.read(1):
                raise OSError("an answer was empty")
        except ValueError:  # the server has answered with the whole file
            return False
    return True


def _retried(url: str, attempt: Callable[[], Result]) -> Result:
    tenacity = require("tenacity", "remote")
    tries = len(WAITS_S) + 1
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and not _lasting(url, error)),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, WAITS_S)),
        stop=tenacity.stop_after_attempt(tries),
        reraise=True,
    )
    try:
        return retrying(attempt)
    except Exception as error:
        if lasting := _lasting(url, error):
            raise lasting from None
        reason = f"{type(error).__name__}: {error}".removesuffix(": ")
        raise Unreachable(f"{brief(url)} could not be read in {tries} tries ({brief(reason)}).") from error


def _lasting(url: str, error: Exception) -> Exception | None:
    """The error to raise at once if trying again cannot help, or else None."""
    status = getattr(error, "status", None)
    if status in (404, 410) or isinstance(error, FileNotFoundError):
        hint = " Workers do not share memory://, so pass workers=0." if url.startswith("memory://") else ""
        return FileNotFoundError(f"There is no file {brief(url)}.{hint}")
    if isinstance(status, int) and 400 <= status < 500 and status not in _PASSING_STATUSES:
        return PermissionError(f"{brief(url)}: the server refuses it with status {status}. Check storage_options=.")
    if isinstance(error, ValueError) and str(error).startswith("Protocol not known"):
        return ValueError(f"{brief(url)}: {error}.")
    kind = next((kind for kind in _LASTING_ERRORS if isinstance(error, kind)), None)
    return kind and kind(f"{brief(url)}: {str(error).rstrip('.')}.")
