"""What a worker process shares with its parent, of which nothing is left behind however they end.

A message's pickle goes through a pipe, and its large buffers through the *arena*: shared memory that workers write
their rows into. The parent alone decides who may use which part of the arena.
"""

import contextlib
import ctypes
import errno
import math
import mmap
import os
import secrets
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import IO, Any, Protocol

import numpy as np

from genloader.snapshot.pickling import Pickled
from genloader.stream.rows import ALIGNMENT, aligned_copy, aligned_empty

if sys.platform == "win32":
    import msvcrt

    from genloader.backends import windows

_MFD_CLOEXEC = 1  # from <linux/memfd.h>: programs that this process starts do not inherit the file

_MOST_LOANS = 1024
_ARENAS: weakref.WeakSet["Arena"] = weakref.WeakSet()

_PIECE = 1 << 18  # a Connection allocates the whole of a message anew for every read


class SharedFile:
    """A file without a name, which a new process can be given. On Linux it lies in memory, but not in /dev/shm."""

    def __init__(self, file: IO[bytes] | None = None) -> None:
        if file is None:
            try:
                file = _file_in_memory()
            except OSError:
                file = tempfile.TemporaryFile()  # noqa: SIM115
        self.file = file

    def __reduce__(self) -> tuple:
        if sys.platform == "win32":
            return _reopen, (windows.Handed(msvcrt.get_osfhandle(self.file.fileno()), int),)
        return _reopen, (reduction.DupFd(self.file.fileno()),)

    def map(self, access: int = mmap.ACCESS_WRITE) -> mmap.mmap:
        self.file.flush()
        return mmap.mmap(self.file.fileno(), os.fstat(self.file.fileno()).st_size, access=access)

    def close(self) -> None:
        self.file.close()


def _reopen(duplicate: Any) -> SharedFile:
    if sys.platform == "win32":
        descriptor = msvcrt.open_osfhandle(duplicate, 0)
    else:
        descriptor = duplicate.detach()
    os.set_inheritable(descriptor, False)
    return SharedFile(open(descriptor, "r+b", buffering=0))  # A buffer would seek, which macOS' shared memory cannot.


class SharedMemory(Protocol):
    def map(self) -> mmap.mmap: ...

    def close(self) -> None: ...


def new_shared_memory(size: int) -> SharedMemory:
    """Memory that is never written to disk, and takes room only as it is used. Raises `OSError` if there is none."""
    if sys.platform == "win32":
        return windows.Section(size)
    if sys.platform == "darwin":
        shared = _posix_memory()
    else:  # POSIX memory would lie in /dev/shm here, and a process that writes to a full /dev/shm gets SIGBUS.
        shared = SharedFile(_file_in_memory())
    os.ftruncate(shared.file.fileno(), size)
    return shared


def _file_in_memory() -> IO[bytes]:
    """Calls the C library, because conda's Pythons are built for an old one and so have no `os.memfd_create`."""
    libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
    if libc is None or not hasattr(libc, "memfd_create"):
        raise OSError(errno.ENOSYS, "This system has no memfd_create")
    descriptor = libc.memfd_create(b"genloader", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return open(descriptor, "r+b")


def _posix_memory() -> SharedFile:
    """`multiprocessing.shared_memory` makes the same call, but keeps the name, which a killed process would leave."""
    import _posixshmem

    name = f"/genloader-{secrets.token_hex(8)}"  # macOS allows 31 characters
    descriptor = _posixshmem.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode=0o600)
    _posixshmem.shm_unlink(name)
    return SharedFile(open(descriptor, "r+b", buffering=0))


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Region:
    """A part of the arena, filled from its start. What does not fit is left to travel through the pipe."""

    def __init__(self, memory: np.ndarray, start: int, stop: int) -> None:
        self.memory, self.start, self.stop = memory, start, stop
        self._free = start

    def allocate(self, shape: tuple, dtype: Any) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if not size or self._free + size > self.stop:
            return aligned_empty(shape, dtype)
        offset, self._free = self._free, aligned(self._free + size)
        return np.ndarray(shape, dtype, self.memory, offset)

    def place(self, buffer: memoryview) -> int | None:
        """The buffer's offset in the arena. It is copied there unless it is there already."""
        data = np.frombuffer(buffer, np.uint8)
        if self.start <= (offset := data.ctypes.data - self.memory.ctypes.data) < self.stop:
            return offset
        if (offset := self._free) + len(data) > self.stop:
            return None
        self.allocate(data.shape, np.uint8)[:] = data
        return offset


class Arena:
    """A part stays taken for as long as the object that it was lent to lives. Nobody ever waits for one."""

    def __init__(self, size: int) -> None:
        self.shared: SharedMemory | None = None
        self._map: mmap.mmap | None = None
        self._loans: list[tuple[int, int, weakref.ref]] = []
        self._lock = threading.Lock()
        with contextlib.suppress(OSError, OverflowError):  # where the system refuses it, the arena has no room at all
            shared = new_shared_memory(aligned(size))
            self._map, self.shared = shared.map(), shared
        self._memory = np.frombuffer(self._map or b"", np.uint8)
        self._inherited: dict[int, np.ndarray] = {}
        _ARENAS.add(self)

    def reserve(self, size: int, home: float) -> Region:
        """The first gap that fits, or an empty region. A worker looks from its `home`, whose pages it has mapped."""
        size, end = aligned(size), len(self._memory)
        with self._lock:
            gaps = self._gaps()
            for earliest in aligned(int(home * end)), 0:
                for start, stop in gaps:
                    if (start := max(start, earliest)) + size <= stop:
                        region = Region(self._memory, start, start + size)
                        self._loans.append((start, start + size, weakref.ref(region)))
                        return region
        return Region(self._memory, 0, 0)

    def settle(self, region: Region, parts: list[tuple[int, int]]) -> list[memoryview]:
        """Ends a reservation, and lends out its parts, each an offset and a size. They are copied if room is short."""
        views = [np.frombuffer(self._memory.data, np.uint8, size, offset) for offset, size in parts]
        with self._lock:
            others = [loan for loan in self._loans if (holder := loan[2]()) is not None and holder is not region]
            taken = sum(stop - start for start, stop, _ in others) + sum(size for _, size in parts)
            if taken < len(self._memory) * 3 // 4 and len(others) + len(parts) < _MOST_LOANS:
                self._loans = others + [(at, aligned(at + n), weakref.ref(view)) for (at, n), view in zip(parts, views)]
                return [view.data for view in views]
        return [aligned_copy(view).data for view in views]

    def close(self) -> None:
        """What the user still holds goes when they let go of it. Only Linux can free the rest before then."""
        with self._lock:
            if self._map and self.shared:
                for start, stop in self._gaps() if hasattr(mmap, "MADV_REMOVE") else ():
                    start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
                    with contextlib.suppress(OSError, ValueError):
                        self._map.madvise(mmap.MADV_REMOVE, start, stop - start)
                self.shared.close()
            self.shared, self._map, self._memory = None, None, np.empty(0, np.uint8)
            self._inherited = {}

    def keep_loans(self) -> None:
        """A forked process holds the same batches, and nothing tells when it lets go, so their parts stay taken."""
        held = [holder for _, _, loan in list(self._loans) if isinstance(holder := loan(), np.ndarray)]
        self._inherited |= {id(holder): holder for holder in held}

    def _gaps(self) -> list[tuple[int, int]]:
        self._loans = sorted((loan for loan in self._loans if loan[2]() is not None), key=lambda loan: loan[0])
        starts = [0, *(stop for _, stop, _ in self._loans)]
        return list(zip(starts, [*(start for start, _, _ in self._loans), len(self._memory)]))


def _before_fork() -> None:
    for arena in list(_ARENAS):
        arena.keep_loans()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)


def send(connection: Connection, message: Pickled, region: Region) -> None:
    body, buffers = message
    offsets = [region.place(buffer) for buffer in buffers]
    connection.send((body, region.start, region.stop, [(at, buffer.nbytes) for at, buffer in zip(offsets, buffers)]))
    for offset, buffer in zip(offsets, buffers):
        if offset is None:
            for start in range(0, buffer.nbytes, _PIECE):
                connection.send_bytes(buffer[start : start + _PIECE])


def receive(connection: Connection, claim: Callable[[list[tuple[int, int]]], list]) -> tuple[Pickled, int, int]:
    """The message, and the bounds of the sender's region. `claim` gives the buffers that lie in the arena."""
    body, start, stop, parts = connection.recv()
    piped = iter([_piped(connection, size) for offset, size in parts if offset is None])
    shared = iter(claim([part for part in parts if part[0] is not None]))
    return Pickled(body, [next(piped if offset is None else shared) for offset, _ in parts]), start, stop


def _piped(connection: Connection, size: int) -> memoryview:
    buffer = aligned_empty((size,), np.uint8).data
    for start in range(0, size, _PIECE):
        connection.recv_bytes_into(buffer, start)
    return buffer
