"""Items that hold paths, as columns of text.

To pickle a path and build it again takes longer than to read a small cached sample. So they travel as text, and are
built only for whoever asks. Those built before are reused, which is safe as they cannot be changed.
"""

import functools
from collections.abc import Iterator, Sequence
from pathlib import PosixPath, WindowsPath
from typing import Any

PATHS = PosixPath, WindowsPath
_REMEMBERED = 1 << 14  # about 12 MB


class PathItems(Sequence):
    """Paths, or named tuples of the class `record`. `paths` has the class of each column of paths, and else None."""

    def __init__(self, record: Any, paths: tuple, columns: list[Sequence]) -> None:
        self.record, self.paths, self.columns = record, paths, columns

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, at: Any) -> Any:
        parts = [column[at] for column in self.columns]
        if isinstance(at, slice):
            return PathItems(self.record, self.paths, parts)
        return _item(self.record, self.paths, tuple(parts))

    def __iter__(self) -> Iterator[Any]:
        return map(functools.partial(_item, self.record, self.paths), zip(*self.columns))

    def copy(self) -> list:
        """As a list's, for block code that may work in place."""
        return list(self)


def for_pickling(items: Sequence) -> Sequence:
    """The same items, as `PathItems` if they suit."""
    kind = type(items[0])
    is_record = hasattr(kind, "_make") and issubclass(kind, tuple) and not hasattr(items[0], "__dict__")
    if not (is_record or kind in PATHS) or set(map(type, items)) != {kind}:
        return items
    columns = list(zip(*items)) if is_record else [items]
    kinds = [set(map(type, column)) for column in columns]
    paths = tuple(next((path for path in PATHS if found == {path}), None) for found in kinds)
    if not any(paths) or not all(path or found <= {str, int, type(None)} for path, found in zip(paths, kinds)):
        return items
    texts = [list(map(str, column)) if path else column for path, column in zip(paths, columns)]
    return PathItems(kind if is_record else None, paths, texts)


@functools.lru_cache(_REMEMBERED)
def _item(record: Any, paths: tuple, row: tuple) -> Any:
    parts = [path(part) if path else part for path, part in zip(paths, row)]
    return record._make(parts) if record else parts[0]
