"""Long lists of paths, text and numbers, as arrays that all workers share.

As Python objects, a million paths take 138 MB in each worker, which most often uses a few of them, or none.
"""

import operator
from collections.abc import Callable, Iterator
from pathlib import PosixPath, WindowsPath
from typing import Any

import numpy as np

from genloader.bytecode import reachable, used_whole
from genloader.runtime.changes import CALLED_IN_WORKERS

_LONG = 50_000
_TEXTS = str, PosixPath, WindowsPath


def with_shared_lists(kind: type, state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a source or transform. One that its code does more with than index stays a real list."""
    if not any(map(_holds_long, state.values())):
        return state
    codes = reachable(kind, CALLED_IN_WORKERS)
    named, whole = {name for code in codes for name in code.co_names}, set().union(*map(used_whole, codes))
    return {name: v if name in whole else shared(v) if name in named else _all_shared(v) for name, v in state.items()}


def _holds_long(value: Any) -> bool:
    parts = value.values() if type(value) is dict and len(value) < 16 else [value]
    return any(type(part) in (list, tuple) and len(part) >= _LONG for part in parts)


def _all_shared(value: Any) -> Any:
    is_small_dict = type(value) is dict and _holds_long(value)
    return {key: shared(part) for key, part in value.items()} if is_small_dict else shared(value)


def shared(value: Any) -> Any:
    """A `SharedList` for a long list or tuple of one immutable kind, and otherwise the value."""
    is_long = type(value) in (list, tuple) and len(value) >= _LONG
    return SharedList(type(value), len(value), column) if is_long and (column := _column(value)) else value


def _column(values: Any) -> tuple | None:
    """The kind of the values, and their parts."""
    kind, *others = set(map(type, values))
    if others:
        return None
    if kind in _TEXTS:
        texts = [str(value).encode(errors="surrogatepass") for value in values]
        return kind, np.frombuffer(b"".join(texts), np.uint8), np.cumsum([0, *map(len, texts)])
    if kind in (int, float):
        return (kind, numbers) if (numbers := np.array(values)).dtype == np.dtype(kind) else None
    is_record = kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make") and not kind.__dictoffset__)
    if is_record and len(lengths := set(map(len, values))) == 1 and 0 < max(lengths) <= 16:
        columns = [_column(list(map(operator.itemgetter(at), values))) for at in range(max(lengths))]
        return (kind, *columns) if all(columns) else None
    return None


def _element(column: tuple, at: int) -> Any:
    kind, *parts = column
    if kind in _TEXTS:
        return kind(parts[0][parts[1][at] : parts[1][at + 1]].tobytes().decode(errors="surrogatepass"))
    return parts[0][at].item() if kind in (int, float) else tuple.__new__(kind, [_element(part, at) for part in parts])


class SharedList:
    """Makes an element when it is asked for. For any other use, it makes the real list and passes that on."""

    def __init__(self, kind: type, size: int, column: tuple) -> None:
        self._kind, self._size, self._column, self._whole = kind, size, column, None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def __reduce_ex__(self, protocol: Any) -> tuple:
        if self._whole is None:
            return SharedList, (self._kind, self._size, self._column)
        return self._kind, (self._whole,)

    def __len__(self) -> int:
        return self._size if self._whole is None else len(self._whole)

    def __getitem__(self, at: Any) -> Any:
        if self._whole is not None:
            return self._whole[at]
        if isinstance(chosen := range(self._size)[at], range):
            return self._kind(_element(self._column, one) for one in chosen)
        return _element(self._column, chosen)

    def __iter__(self) -> Iterator[Any]:
        return iter(_real(self))

    def __getattr__(self, name: str) -> Any:
        getattr(self._kind, name)  # raises for what libraries only probe for
        return getattr(_real(self), name)

    def __radd__(self, other: Any) -> Any:
        return other + _real(self)


def _real(value: Any) -> Any:
    if type(value) is not SharedList:
        return value
    if value._whole is None:
        value._whole = value[:]
    return value._whole


def _passed_on(name: str) -> Callable:
    return lambda *arguments: getattr(_real(arguments[0]), name)(*map(_real, arguments[1:]))


for _name in "add mul rmul contains eq ne lt le gt ge hash repr setitem delitem".split():  # noqa: SIM905
    setattr(SharedList, f"__{_name}__", _passed_on(f"__{_name}__"))
