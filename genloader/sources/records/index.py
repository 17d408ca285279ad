"""The index of a file: where each of its records lies, so that any of them can be read at once.

An index is one file in the user's cache folder, and a stored format. It has three parts:

1. The records, if they had to be unpacked, and the message of each record that is known to be bad.
2. The table, with three 64-bit integers for each record: its first byte, its size, and its *place*, such as the number
   of its line. A bad record has the size of its message, with all bits inverted.
3. The trailer, which says which version of the file was indexed.

An index is written under another name while a lock is held, and renamed once it is whole. So a job that is killed
leaves nothing that is taken for an index, and jobs that start together do the work once.
"""

import contextlib
import copy
import errno
import hashlib
import io
import itertools
import math
import operator
import os
import shutil
import struct
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from genloader.errors import brief, refusal
from genloader.pipeline.failures import Failed
from genloader.progress_bar import progress_bar
from genloader.sources.files import ACCESS_ERRORS
from genloader.sources.records.pieces import ON_READ, Piece, open_local

VERSION = 1  # Raise it when the layout changes, or when the same file and recipe would give other records.

ENTRY = struct.Struct("<qqq")
_TRAILER = struct.Struct("<16sqqq?")  # the file's stamp and time of change, the table's start and length, is_in_place
_CHEAPER_THAN_A_READ_BYTES = 2048  # To copy so many bytes that are not wanted costs less than a further read.
_LOCK_POLL_S = 0.2
_ELSEWHERE = "Pass stream=True to read the files without an index, or set GENLOADER_HOME to another folder."


# How many processes the scan in this thread may start. Files that are indexed together share the cores by size.
SPARE_CORES = ContextVar("SPARE_CORES", default=0)


class Spans(NamedTuple):
    """Records that can be read where they are in the file."""

    starts: Any
    sizes: Any
    places: Any


class Unpacked(NamedTuple):
    """Records that the index must hold itself."""

    records: Sequence[bytes]
    places: Sequence[int]


Found = Spans | Unpacked | Failed


class _Trailer(NamedTuple):
    stamp: bytes
    changed_ns: int
    table_start: int
    length: int
    is_in_place: bool


class NoIndex(Exception):
    """The index was never built on this machine, or has been deleted or replaced since."""


def index_folder() -> Path:
    if not (home := os.environ.get("GENLOADER_HOME")):
        import platformdirs

        home = platformdirs.user_cache_dir("genloader", appauthor=False)
    return Path(home).expanduser().absolute() / f"indexes-{VERSION}"


class Index:
    """The index of a whole file. `recipe` holds all else that decides its contents, such as the file's encoding.

    Its name starts with a hash of the file's path alone, by which all the indexes of one file are found.
    """

    def __init__(self, folder: Path, file: Piece, recipe: str) -> None:
        self.file, self._stamp = file, _digest(file.size, file.version)
        self._prefix = _digest(os.fspath(file.path)).hex()
        self._path = os.path.join(folder, f"{self._prefix}-{_digest(recipe).hex()}")

    def length(self) -> int | None:
        """The number of records, or None if the index has yet to be built."""
        try:
            with self._opened() as stored:
                trailer = self._trailer(stored)
        except NoIndex:
            return None
        return trailer.length if trailer.changed_ns == self._changed_ns() else None

    def read(self, rows: Sequence[int]) -> tuple[list[bytes], Sequence[int]]:
        """The bytes and the places of these records. A record that is known to be bad raises its error."""
        path = self.file.path
        with self._opened() as stored:
            trailer = self._trailer(stored)
            starts, sizes, places = _entries(stored, trailer.table_start, rows)
            if (least := min(sizes)) < 0:
                (message,) = _read_spans(stored, [starts[sizes.index(least)]], [~least])
                raise ValueError(message.decode(errors="surrogateescape"))
            with open_local(self.file) if isinstance(path, Path) else contextlib.nullcontext() as original:
                return _read_spans(original if trailer.is_in_place else stored, starts, sizes), places

    def build(self, scan: Callable[[Piece], Iterable[Found]], on_progress: Callable[[int], None]) -> int:
        """Writes the index unless another job has done so meanwhile, and returns the number of records."""
        import filelock

        folder, unfinished = Path(self._path).parent, Path(f"{self._path}.unfinished")
        with _explained(folder, self.file):
            folder.mkdir(0o700, parents=True, exist_ok=True)  # It may hold copies of private data.
            lock = filelock.FileLock(f"{self._path}.lock")
            while not lock.is_locked:
                on_progress(0)  # This raises if the user has interrupted the wait.
                with contextlib.suppress(filelock.Timeout):
                    lock.acquire(_LOCK_POLL_S)
        token = ON_READ.set(on_progress)
        try:
            if (length := self.length()) is None:
                with _explained(folder, self.file):
                    with (
                        open(unfinished, "wb") as stored,
                        tempfile.TemporaryFile(dir=folder) as table,
                        contextlib.closing(_ending_in_its_damage(scan(self.file))) as scanned,  # It may have workers.
                    ):
                        length = self._write(scanned, stored, table)
                    os.replace(unfinished, self._path)
            return length
        finally:
            ON_READ.reset(token)
            unfinished.unlink(missing_ok=True)
            lock.release()

    def remove_if_outdated(self, name: str) -> None:
        """Removes the index of that name, which is one of the same file, unless it is of the file as it is now.

        An index that another job is writing is left alone. If a job still wants a removed index, it builds it again.
        """
        import filelock

        other = copy.copy(self)
        other._path = os.path.join(os.path.dirname(self._path), name)
        with contextlib.suppress(OSError), filelock.FileLock(f"{other._path}.lock", timeout=0):  # Timeout is one too.
            Path(f"{other._path}.unfinished").unlink(missing_ok=True)
            if other.length() is None:
                os.unlink(other._path)

    def _write(self, scanned: Iterable[Found], stored: BinaryIO, table: BinaryIO) -> int:
        changed_ns, is_in_place = self._changed_ns(), False
        for found in scanned:
            if isinstance(found, Failed):
                message = str(found.error).encode(errors="surrogateescape")
                table.write(ENTRY.pack(stored.tell(), ~len(message), 0))
                stored.write(message)
                continue
            if isinstance(found, Spans):
                is_in_place = True
            else:
                sizes = np.fromiter(map(len, found.records), np.int64, len(found.records))
                starts = stored.tell() + np.cumsum(sizes) - sizes
                stored.writelines(found.records)
                found = Spans(starts, sizes, found.places)
            table.write(np.column_stack(found).astype("<i8").tobytes())
        trailer = _Trailer(self._stamp, changed_ns, stored.tell(), table.tell() // ENTRY.size, is_in_place)
        table.seek(0)
        shutil.copyfileobj(table, stored)
        stored.write(_TRAILER.pack(*trailer))
        stored.flush()
        os.fsync(stored.fileno())
        return trailer.length

    def _changed_ns(self) -> int:
        """This shows a file that was replaced by one of the same size and date, as archives with fixed dates do."""
        return self.file.path.stat().st_ctime_ns if isinstance(self.file.path, Path) else 0

    def _opened(self) -> io.FileIO:
        try:
            return io.FileIO(self._path)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            raise NoIndex from None

    def _trailer(self, stored: io.FileIO) -> _Trailer:
        if (end := stored.seek(0, io.SEEK_END) - _TRAILER.size) < 0:
            raise NoIndex
        stored.seek(end)
        trailer = _Trailer(*_TRAILER.unpack(stored.read(_TRAILER.size)))
        if trailer.stamp != self._stamp or trailer.table_start + trailer.length * ENTRY.size != end:
            raise NoIndex
        return trailer


def build_missing(
    indexes: Sequence[Index], scan: Callable[[Piece], Iterable[Found]], bytes_needed: Callable[[Piece], int]
) -> list[int]:
    """Builds those indexes that are not there yet, several at a time. Returns the number of records in each."""
    lengths: list[Any] = [index.length() for index in indexes]
    if not (missing := [at for at, length in enumerate(lengths) if length is None]):
        return lengths
    import joblib

    files = [indexes[at].file for at in missing]
    folder = Path(indexes[0]._path).parent
    _remove_outdated(folder, [indexes[at] for at in missing])
    _refuse_if_too_large(folder, sum(map(bytes_needed, files)))
    total, cores = sum(file.size or 0 for file in files), joblib.cpu_count()
    is_stopped, counting = threading.Event(), threading.Lock()

    def build(index: Index) -> int:
        left = index.file.size or 0
        SPARE_CORES.set(math.ceil(cores * left / total) if left and cores > 1 else 0)

        def on_progress(count: int) -> None:
            nonlocal left
            if is_stopped.is_set():
                raise KeyboardInterrupt
            with counting:
                bar.update(count := min(count, left))
                left -= count

        length = index.build(scan, on_progress)
        on_progress(left)
        return length

    with progress_bar("Indexing", total or None, "B") as bar, ThreadPoolExecutor(cores) as pool:
        try:
            futures = {pool.submit(build, indexes[at]): at for at in missing}
            for future in as_completed(futures):
                lengths[futures[future]] = future.result()
        finally:
            is_stopped.set()
            pool.shutdown(cancel_futures=True)
    return lengths


def _remove_outdated(folder: Path, indexes: Iterable[Index]) -> None:
    """Removes what was built for earlier versions of these indexes' files, by any recipe, and what kills have left."""
    by_prefix = {index._prefix: index for index in indexes}
    try:
        names = {name.removesuffix(".unfinished") for name in os.listdir(folder) if not name.endswith(".lock")}
    except OSError:  # There is no such folder yet, or the build will say what is wrong with it.
        return
    for name in names:
        if index := by_prefix.get(name.partition("-")[0]):
            index.remove_if_outdated(name)


def _refuse_if_too_large(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if os.path.exists(path))).free
    if needed > free:
        raise refusal(
            f"To read their records in any order, the files must be unpacked into {brief(folder)}. That takes about "
            f"{needed / 1e6:,.0f} MB, but {free / 1e6:,.0f} MB are free. {_ELSEWHERE}",
            OSError,
        )


@contextlib.contextmanager
def _explained(folder: Path, file: Piece) -> Iterator[None]:
    """Gives the cure when the cache folder is full, or cannot be written."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC))
        if not is_full and (error.filename is None or error.filename == os.fspath(file.path)):
            raise
        message = f"The index of {brief(file.path)} cannot be written in {brief(folder)}: {error.strerror}."
        raise refusal(f"{message} {_ELSEWHERE}", OSError) from None


def _ending_in_its_damage(found: Iterable[Found]) -> Generator[Found, None, None]:
    """Damage to a file becomes its last record, a bad one, so that `on_error="skip"` keeps the records before it."""
    try:
        yield from found
    except ACCESS_ERRORS:
        raise
    except ValueError as error:
        yield Failed(error)


def _entries(stored: io.FileIO, table_start: int, rows: Sequence[int]) -> Iterable[Sequence[int]]:
    """The three columns of these rows of the table."""
    first, count = min(rows), max(rows) - min(rows) + 1
    if len(rows) > 8 and count * ENTRY.size < _CHEAPER_THAN_A_READ_BYTES * len(rows):
        (data,) = _read_spans(stored, [table_start + ENTRY.size * first], [ENTRY.size * count])
        return np.frombuffer(data, "<i8").reshape(-1, 3)[np.subtract(rows, first)].T.tolist()
    starts = [table_start + ENTRY.size * row for row in rows]
    return zip(*ENTRY.iter_unpack(b"".join(_read_spans(stored, starts, [ENTRY.size] * len(rows)))))


def _read_spans(file: Any, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
    """Spans that lie close together, as without a shuffle, take one read for all."""
    if len(starts) > 1 and max(starts) - (first := min(starts)) < _CHEAPER_THAN_A_READ_BYTES * len(starts):
        (data,) = _read_spans(file, [first], [max(map(operator.add, starts, sizes)) - first])
        return [data[start - first : start - first + size] for start, size in zip(starts, sizes)]
    if hasattr(os, "pread") and max(sizes) < 2**30:  # One call gives at most 2 GiB.
        return list(map(os.pread, itertools.repeat(file.fileno()), sizes, starts))
    spans = []
    for start, size in zip(starts, sizes):
        file.seek(start)
        data = b""
        while more := file.read(size - len(data)):
            data += more
        spans.append(data)
    return spans


def _digest(*parts: object) -> bytes:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).digest()
