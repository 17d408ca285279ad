"""Files behind URLs. fsspec reaches them, and tenacity tries again what fails.

fsspec's own `glob` and `open` lose data without a word when a server fails for a moment: a listing that fails counts
as an empty folder, and an answer that breaks off counts as the end of the file. So this module lists a folder at a
time, and checks every read against the file's size.
"""

import contextlib
import email.utils
import fnmatch
import functools
import io
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from genloader.errors import brief, refusal
from genloader.extras import require
from genloader.sources.files import FileChanged, compression_of

WAITS_S = 0.05, 0.2, 0.5, 1, 3  # before each further try
LONGEST_WAIT_S = 300  # that a server may ask for with Retry-After
SILENCE_S = 30  # A request to a web server fails once nothing has come for so long.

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
_PAST_THE_END = 416
_SKIPPED_BYTES = 2**20  # read at a time, to reach a place in a stream
_LOOKS_FOR_A_SIZE = 3  # An answer may lack it by a fault, and only the size shows that a stream has ended early.

# In other URLs, a name without a password may tell which file is meant, as in Azure's abfs://container@account.
_USER_INFO = re.compile(r"(?:(?<=http://)|(?<=https://))[^/?#\s]*@|(?<=://)[^/?#\s:]*:[^/?#\s]*@")
_QUERY = re.compile(r"\?([^?#\s'\"]*?=[^#\s'\"]*?)(?=::|[#\s'\"]|$)")
# Each parameter that is a secret, with those that are renewed together with it.
_SIGNATURES = {
    secret: re.compile(names)
    for secret, names in {
        "x-amz-signature": "x-amz-(signature|credential|security-token|date|expires|algorithm|signedheaders)",
        "x-goog-signature": "x-goog-(signature|credential|date|expires|algorithm|signedheaders)",
        "signature": "signature|expires|policy|key-pair-id|keyname|(aws|oss|google)access(key)?id|.*security-token",
        "sig": "sig|s[eiprstv]|sip|spr|srt|sk(oid|tid|[tesv])",  # Azure
        "access_token": "access_token",
        "token": "token",
    }.items()
}


class Unreachable(ConnectionError):
    """Every try has failed, which says nothing of the file's contents. So it is never skipped as bad data."""

    fatal = True


def without_secrets(text: str) -> str:
    """A URL, or a text that holds some, without user info and the known parameters of signatures."""

    def unsigned(query: re.Match) -> str:
        pairs = [(pair.partition("=")[0].lower(), pair) for pair in query[1].split("&")]
        secrets = [_SIGNATURES[name] for name, _ in pairs if name in _SIGNATURES]
        kept = [pair for name, pair in pairs if not any(secret.fullmatch(name) for secret in secrets)]
        return "?" + "&".join(kept) if kept else ""

    return _QUERY.sub(unsigned, _USER_INFO.sub("", text))


def by_public_url(urls: Iterable[str]) -> dict[str, str]:
    signed: dict[str, str] = {}
    for url in urls:
        if signed.setdefault(public := without_secrets(url), url) != url:
            raise ValueError(f"paths has {brief(public)} twice, with different passwords or signatures. Give it once.")
    return signed


class Access(NamedTuple):
    """What it takes to reach files. Everywhere else, a URL is public: it lacks its password and its signature."""

    options: Mapping[str, Any]
    signed_urls: Mapping[str, str]  # by public URL, which may be a glob or a folder

    def signed(self, url: str) -> str:
        if url in self.signed_urls:
            return self.signed_urls[url]
        first, chain = _first_link(url)
        for public, signed in self.signed_urls.items():
            pattern, same_chain = _first_link(public)
            magic = re.search(r"[*\[]|\?(?!.*=)", pattern)
            folder = pattern[: pattern.rfind("/", 0, magic.start()) + 1] if magic else f"{pattern.rstrip('/')}/"
            if first.startswith(folder) and chain == same_chain:  # The file was found there, so it has those secrets.
                signed_pattern, signed_chain = _first_link(signed)
                if user := _USER_INFO.search(signed_pattern):
                    first = first[: user.start()] + user[0] + first[user.start() :]
                return first + signed_chain
        return url


def _first_link(url: str) -> tuple[str, str]:
    """A chain such as "zip://a.txt::https://host/b.zip", cut after the link that names the file."""
    at = url.find("::", url.find("://"))
    return (url, "") if at < 0 else (url[:at], url[at:])


def is_folder(url: str, access: Access) -> bool:
    """A web server cannot tell, so there a folder must end in a slash."""
    fs, path = _retried(url, lambda: _file_system(url, access))
    if "::" in url or re.search(r"[*\[?]", path):
        return False
    return url.endswith("/") or (not _is_http(fs) and _retried(url, lambda: fs.isdir(path)))


def matches(url: str, access: Access) -> list[str]:
    """The sorted URLs of the files that a glob finds, or else the URL itself."""
    fs, path = _retried(url, lambda: _file_system(url, access))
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


def describe(url: str, access: Access) -> tuple[int | None, str, bool]:
    """The file's size if that is told, a text that changes with its contents, and whether it can be read anywhere."""

    def look() -> tuple[int | None, str, bool]:
        fs, path = _file_system(url, access)
        for _ in range(_LOOKS_FOR_A_SIZE):
            if (info := _info(fs, path))["size"] is not None:
                break
        return info["size"], _version(info), _is_seekable(fs, path, info["size"])

    return _retried(url, look)


def _version(info: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={info[key]}" for key in sorted(info) if _VERSION_KEY.search(key))


class RemoteFile(io.RawIOBase):
    """A file behind a URL.

    Each read of a seekable file asks for its own range. Any other file is read as one stream, which after a break is
    opened again and read up to the same place. After each request, the file is checked to be still the same.
    """

    def __init__(
        self,
        url: str,
        access: Access,
        size: int | None,
        version: str,
        is_seekable: bool,
        on_read: Callable[[int], None] | None = None,
    ) -> None:
        self._url, self._access, self._size, self._version = url, access, size, version
        self._is_seekable, self._on_read = is_seekable, on_read
        self._held: list[tuple[int, bytes]] = []  # ranges that were fetched ahead, by their first byte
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
        data = self._read(count) if count > 0 else b""
        if self._on_read:
            self._on_read(len(data))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._drop_stream()
        super().close()

    def hold(self, ranges: Sequence[tuple[int, int]]) -> None:
        """Fetches ranges that will be read in many small parts, and forgets those that it held before."""
        self._held = []
        for start, stop in ranges:
            self._held.append((start, _retried(self._url, functools.partial(self._read_range, start, stop - start))))

    def _read(self, count: int) -> bytes:
        if not self._is_seekable:
            return _retried(self._url, lambda: self._read_stream(count))
        for start, data in self._held:
            if start <= self._position < start + len(data):
                return data[self._position - start : self._position - start + count]
        return _retried(self._url, lambda: self._read_range(self._position, count))

    def _read_range(self, start: int, count: int) -> bytes:
        fs, path = _file_system(self._url, self._access)
        try:
            data = fs.cat_file(path, start=start, end=start + count)
        except Exception as error:
            if getattr(error, "status", None) == _PAST_THE_END:
                self._check_unchanged(fs, path)
            raise
        self._check_unchanged(fs, path)
        if len(data) != count:
            raise OSError(f"{len(data):,} bytes came of the {count:,} at {start:,}")
        return data

    def _check_unchanged(self, fs: Any, path: str) -> None:
        """An answer may lack the size or the version by a fault, which is no change."""
        fs.invalidate_cache()
        info = _info(fs, path)
        size, version = info["size"], _version(info)
        if (size != self._size and None not in (size, self._size)) or (
            version and self._version and version != self._version
        ):
            raise FileChanged.of(self._url, self._size, size)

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
        fs, path = _file_system(self._url, self._access)
        self._fs = fs  # An archive would be closed if its file system were freed.
        # Given a size, even a wrong one, fsspec makes no request but the one for the stream.
        self._stream = fs.open(path, "rb", **({"block_size": 0, "size": 1} if _is_http(fs) else {}))
        self._check_unchanged(fs, path)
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


def _file_system(url: str, access: Access) -> tuple[Any, str]:
    core = require("fsspec.core", "remote")
    # fsspec changes the dicts that hold the options of a chain's links.
    options = {name: dict(value) if isinstance(value, dict) else value for name, value in access.options.items()}
    last_link = url.rpartition("::")[2] if re.search(r"::https?://", url) else url
    if (protocol := last_link.partition("://")[0]) in ("http", "https"):
        own = options.setdefault(protocol, {}) if last_link != url or protocol in options else options
        own["client_kwargs"] = _session_options(last_link) | own.get("client_kwargs", {})
    return core.url_to_fs(access.signed(url), **options)


def _session_options(url: str) -> dict[str, Any]:
    """Ranges count bytes as they are sent, so the server is asked not to compress them.

    One that has the file stored compressed says so with Content-Encoding all the same, and it is then read as a stream.
    If the file's name tells of that compression too, the reader undoes it, and the session must not.
    """
    timeout = require("aiohttp", "remote").ClientTimeout(total=None, sock_connect=SILENCE_S, sock_read=SILENCE_S)
    return {"headers": {"Accept-Encoding": "identity"}, "auto_decompress": not compression_of(url), "timeout": timeout}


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
        wait=lambda state: max(
            WAITS_S[min(state.attempt_number, tries - 1) - 1], _asked_wait(state.outcome.exception())
        ),
        stop=tenacity.stop_after_attempt(tries),
        reraise=True,
    )
    try:
        return retrying(attempt)
    except Exception as error:
        if lasting := _lasting(url, error):
            raise lasting from None
        reason = without_secrets(f"{type(error).__name__}: {error}".removesuffix(": "))
        # The error itself is left out of the traceback, as it may show the URL's signature.
        raise Unreachable(f"{brief(url)} could not be read in {tries} tries ({brief(reason)}).") from None


def _asked_wait(error: BaseException) -> float:
    """The seconds in the answer's Retry-After, which is a number or a date."""
    asked = str((getattr(error, "headers", None) or {}).get("Retry-After", 0))
    try:
        seconds = (
            int(asked) if asked.isdecimal() else email.utils.parsedate_to_datetime(asked).timestamp() - time.time()
        )
    except ValueError:
        return 0
    return min(seconds, LONGEST_WAIT_S)


def _lasting(url: str, error: Exception) -> Exception | None:
    """The error to raise at once if trying again cannot help, or else None. It is never skipped as bad data."""
    if isinstance(error, FileChanged):
        return error
    status = getattr(error, "status", None)
    if status in (404, 410) or isinstance(error, FileNotFoundError):
        hint = " Workers do not share memory://, so pass workers=0." if url.startswith("memory://") else ""
        return refusal(f"There is no file {brief(url)}.{hint}", FileNotFoundError)
    if isinstance(status, int) and 400 <= status < 500 and status not in _PASSING_STATUSES:
        cure = "Check storage_options=, and whether the URL's signature has expired"
        return refusal(f"{brief(url)}: the server refuses it with status {status}. {cure}.", PermissionError)
    if isinstance(error, ValueError) and str(error).startswith("Protocol not known"):
        return ValueError(f"{brief(url)}: {error}.")
    kind = next((kind for kind in _LASTING_ERRORS if isinstance(error, kind)), None)
    return kind and refusal(f"{brief(url)}: {without_secrets(str(error)).rstrip('.')}.", kind)
