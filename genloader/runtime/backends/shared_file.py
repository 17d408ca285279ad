"""Files and memory that workers share, of which nothing is left behind however their processes end."""

import mmap
import os
import sys
import tempfile
from multiprocessing import reduction
from typing import IO, Any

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
