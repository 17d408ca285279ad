"""How large items are, for those that wait in memory."""

import contextlib
from typing import Any

import cloudpickle
import numpy as np

from genloader.path_items import PATHS


def size_of(value: Any) -> int:
    """Roughly, and quickly for the usual kinds."""
    if (kind := type(value)) is int or kind is float or kind in PATHS:
        return 32
    if isinstance(value, str | bytes | bytearray):
        return 32 + len(value)
    if isinstance(value, tuple | list | dict):
        parts = list(value.values()) if isinstance(value, dict) else value
        sample = parts[:: len(parts) // 16 + 1] if isinstance(value, list) else parts
        return 32 + sum(map(size_of, sample)) * len(parts) // max(1, len(sample))
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return 128 + value.nbytes
    buffers: list = []
    with contextlib.suppress(Exception):  # threads take items that cannot be pickled
        return len(cloudpickle.dumps(value, 5, buffers.append)) + sum(memoryview(part).nbytes for part in buffers)
    return 128
