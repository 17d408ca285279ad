"""The shared memory that workers write their rows into. The parent alone decides who may use which part."""

import contextlib
import math
import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np

from genloader.runtime.backends.shared_file import SharedMemory, shared_memory
from genloader.stream.rows import ALIGNMENT, aligned_copy, aligned_empty

_MOST_LOANS = 1024
_ARENAS: weakref.WeakSet["Arena"] = weakref.WeakSet()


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
            shared = shared_memory(aligned(size))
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
