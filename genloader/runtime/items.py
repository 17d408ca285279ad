"""How large items are, for those that wait in memory."""

import contextlib
from typing import Any

import cloudpickle
import numpy as np

from genloader.path_items import PATHS

# Tuples, as a union would be built anew for every item.
_TEXTS, _ARRAYS = (str, bytes, bytearray), (np.ndarray, np.generic)


def size_of(value: Any) -> int:
    """Roughly, and quickly for the usual kinds."""
    if (kind := type(value)) is int or kind is float or kind in PATHS:
        return 32
    if isinstance(value, _TEXTS):
        return 32 + len(value)
    if isinstance(value, _ARRAYS) and not value.dtype.hasobject:
        return 128 + value.nbytes
    if isinstance(value, tuple):
        return 32 + sum(map(size_of, value))
    if isinstance(value, dict):
        return 32 + sum(map(size_of, value.values()))
    if isinstance(value, list):
        sample = value[:: len(value) // 16 + 1]
        return 32 + sum(map(size_of, sample)) * len(value) // max(1, len(sample))
    buffers: list = []
    with contextlib.suppress(Exception):  # threads take items that cannot be pickled
        return len(cloudpickle.dumps(value, 5, buffers.append)) + sum(memoryview(part).nbytes for part in buffers)
    return 128
