"""Files and memory that workers share, of which nothing is left behind however their processes end."""

import ctypes
import errno
import mmap
import os
import secrets
import sys
import tempfile
from multiprocessing import reduction
from typing import IO, Any, Protocol

if sys.platform == "win32":
    import msvcrt

    from genloader.runtime.backends import windows

_MFD_CLOEXEC = 1  # from <linux/memfd.h>: programs that this process starts do not inherit the file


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


def shared_memory(size: int) -> SharedMemory:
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
