"""What worker processes need on Windows alone. Nothing imports it elsewhere."""

import _winapi
import contextlib
import ctypes
import mmap
import secrets
import sys
from collections.abc import Callable, Iterator
from multiprocessing.context import get_spawning_popen
from typing import Any

assert sys.platform == "win32"

from multiprocessing.connection import PipeConnection  # noqa: E402

_EXTENDED_LIMITS = 9  # JobObjectExtendedLimitInformation
_KILL_ON_JOB_CLOSE = 0x2000

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = ctypes.c_void_p


class Handed:
    """A handle, as an argument of a new process, where it becomes `rebuild(handle)`.

    It is put straight into that process. multiprocessing's own pickles leave a copy here for the process to take, so
    if it dies first, its pipe never ends and its files are never deleted.
    """

    def __init__(self, handle: int, rebuild: Callable[[int], Any] = PipeConnection) -> None:
        self._handle, self._rebuild = handle, rebuild

    def __reduce__(self) -> tuple:
        try:
            return self._rebuild, (get_spawning_popen().duplicate_for_child(self._handle),)
        except PermissionError:  # It is dead already, which its pipe will tell.
            return int, ()


class Section:
    """Shared memory that is in no file. Its name lasts only while a process has it mapped."""

    def __init__(self, size: int) -> None:
        self._size, self._name = size, f"genloader-{secrets.token_hex(16)}"

    def map(self) -> mmap.mmap:
        return mmap.mmap(-1, self._size, tagname=self._name)

    def close(self) -> None:
        """It holds nothing open."""


@contextlib.contextmanager
def roomy_pipes() -> Iterator[None]:
    """loky writes `sys.path` to a pipe of 4 KB, and waits for ever if that fills it and nobody reads."""
    create = _winapi.CreatePipe
    _winapi.CreatePipe = lambda attributes, size: create(attributes, size or 1 << 20)
    try:
        yield
    finally:
        _winapi.CreatePipe = create


class Job:
    """Has the system stop a process and its children on `close`, or when this process ends.

    If that is refused, as for a process that is dead already, a worker still ends when it next reads its pipe.
    """

    def __init__(self, process_handle: int) -> None:
        self._handle = ctypes.c_void_p(_kernel.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION on 64 bits, with LimitFlags at byte 16
        limits[4] = _KILL_ON_JOB_CLOSE
        _kernel.SetInformationJobObject(self._handle, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        _kernel.AssignProcessToJobObject(self._handle, ctypes.c_void_p(process_handle))

    def close(self) -> None:
        _kernel.CloseHandle(self._handle)
