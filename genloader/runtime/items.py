"""Items on their way to a worker: how large they are, and how those that hold paths travel.

Pickling and rebuilding a path takes longer than reading a small cached sample. So they travel as columns of text, and a
worker reuses those that it has built before, which is safe as they cannot be changed.
"""

import contextlib
import functools
from pathlib import PosixPath, WindowsPath
from typing import Any

import cloudpickle
import numpy as np

_PATHS = PosixPath, WindowsPath
_REMEMBERED = 1 << 14  # about 12 MB


def size_of(value: Any) -> int:
    """Roughly, and quickly for the usual kinds."""
    if (kind := type(value)) is int or kind is float or kind in _PATHS:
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


def for_pickling(items: list) -> Any:
    """What unpickles as an equal list."""
    kind = type(items[0])
    is_record = hasattr(kind, "_make") and issubclass(kind, tuple) and not hasattr(items[0], "__dict__")
    if not (is_record or kind in _PATHS) or set(map(type, items)) != {kind}:
        return items
    columns = list(zip(*items)) if is_record else [items]
    kinds = [set(map(type, column)) for column in columns]
    paths = tuple(next((path for path in _PATHS if found == {path}), None) for found in kinds)
    if not any(paths) or not all(path or found <= {str, int, type(None)} for path, found in zip(paths, kinds)):
        return items
    texts = [list(map(str, column)) if path else column for path, column in zip(paths, columns)]
    return _Columns(kind if is_record else None, paths, texts)


class _Columns:
    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple:
        return _items, self._arguments


def _items(record: Any, paths: tuple, columns: list) -> list:
    return [_item(record, paths, row) for row in zip(*columns)]


@functools.lru_cache(_REMEMBERED)
def _item(record: Any, paths: tuple, row: tuple) -> Any:
    parts = [path(part) if path else part for path, part in zip(paths, row)]
    return record._make(parts) if record else parts[0]
