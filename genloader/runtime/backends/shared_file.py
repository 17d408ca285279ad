"""A file with no name, so that nothing is left behind however its processes end."""

import mmap
import os
import sys
import tempfile
from multiprocessing import reduction
from typing import IO, Any


class SharedFile:
    """It lies in memory on Linux, free of the limit on /dev/shm. It can be an argument of a new process."""

    def __init__(self, file: IO[bytes] | None = None) -> None:
        if file is None:
            in_memory = hasattr(os, "memfd_create")
            file = open(os.memfd_create("genloader"), "r+b") if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
        self.file = file

    def __reduce__(self) -> tuple:
        if sys.platform == "win32":
            import msvcrt

            return _reopen, (reduction.DupHandle(msvcrt.get_osfhandle(self.file.fileno()), 0xC0000000),)  # read, write
        return _reopen, (reduction.DupFd(self.file.fileno()),)

    def map(self, access: int = mmap.ACCESS_WRITE) -> mmap.mmap:
        self.file.flush()
        return mmap.mmap(self.file.fileno(), 0, access=access)


def _reopen(duplicate: Any) -> SharedFile:
    descriptor = duplicate.detach()
    if sys.platform == "win32":
        import msvcrt

        descriptor = msvcrt.open_osfhandle(descriptor, 0)
    os.set_inheritable(descriptor, False)
    return SharedFile(open(descriptor, "r+b"))
