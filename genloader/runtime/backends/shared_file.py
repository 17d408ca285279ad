"""Files and memory that workers share, of which nothing is left behind however their processes end."""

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


class SharedFile:
    """It has no name, and on Linux lies in memory, free of the limit on /dev/shm. A new process can be given it."""

    def __init__(self, file: IO[bytes] | None = None) -> None:
        if file is None:
            in_memory = hasattr(os, "memfd_create")
            file = open(os.memfd_create("genloader"), "r+b") if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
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
    return SharedFile(open(descriptor, "r+b", buffering=0))  # as macOS' shared memory cannot seek


class SharedMemory(Protocol):
    def map(self) -> mmap.mmap: ...

    def close(self) -> None: ...


def shared_memory(size: int) -> SharedMemory:
    """Only the pages that are used take memory, and they are in no file. Raises `OSError` if there is none."""
    if sys.platform == "win32":
        return windows.Section(size)
    if sys.platform == "darwin":
        shared = _posix_memory()
    elif hasattr(os, "memfd_create"):
        shared = SharedFile()
    else:  # POSIX memory would lie in /dev/shm, and writing to that is SIGBUS once it is full
        raise OSError(errno.ENOSYS, "This Python has no memfd_create")
    os.ftruncate(shared.file.fileno(), size)
    return shared


def _posix_memory() -> SharedFile:
    """`multiprocessing.shared_memory` makes the same call, but keeps the name, which a killed process would leave."""
    import _posixshmem

    name = f"/genloader-{secrets.token_hex(8)}"  # macOS allows 31 characters
    descriptor = _posixshmem.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode=0o600)
    _posixshmem.shm_unlink(name)
    return SharedFile(open(descriptor, "r+b", buffering=0))
