"""Items that hold paths, on their way to a worker process.

Pickling and rebuilding a path takes longer than reading a small cached sample. So they travel as columns of text, and a
worker reuses those that it has built before, which is safe as they cannot be changed.
"""

import functools
from pathlib import PosixPath, WindowsPath
from typing import Any

_PATHS = PosixPath, WindowsPath
_REMEMBERED = 1 << 14  # about 12 MB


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
