"""A number that tells whether a value has changed within one process, without a copy of it."""

import argparse
import array
import contextlib
import functools
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Collection
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from genloader.user_code import is_users_module

_ELEMENTS, _WHOLE_BYTES, _MEMBERS, _VALUES = 256, 16 << 10, 64, 256  # that a quick look takes in
_DEPTH = 16
_IMMUTABLE = type(None), str, bytes, int, float, PurePath


class Marker:
    """It looks into no class, module or object of the kinds `apart`, and only at attributes and columns that matter."""

    def __init__(self, apart: tuple[type, ...], matters: Callable[[str], bool]) -> None:
        self._apart, self._matters = (*apart, type, ModuleType), matters

    def of(self, value: Any, is_thorough: bool = False) -> int:
        """Unless it `is_thorough`, it samples what is large."""
        return _Look(self._apart, self._matters, is_thorough).of(value)

    def is_fixed(self, value: Any, *immutable: type) -> bool:
        """Whether it is enough to see that a variable still holds this very value."""
        if type(value) is tuple:
            return len(value) <= _MEMBERS and all(self.is_fixed(part, *immutable) for part in value)
        return issubclass(type(value), (*_IMMUTABLE, *immutable, *self._apart))


class _Look:
    def __init__(self, apart: tuple[type, ...], matters: Callable[[str], bool], is_thorough: bool) -> None:
        self._apart, self._matters, self._is_thorough = apart, matters, is_thorough
        self._entered: dict[int, Any] = {}
        self._count = 0

    def of(self, value: Any, depth: int = 0) -> int:
        kind = type(value)
        self._count += 1
        if value is None or kind is str or kind is bytes:
            return hash(value)
        if kind is int or kind is float:
            return hash((value, value == -1)) if value == value else 0  # -1 and -2 share a hash, and NaNs do not
        if issubclass(kind, PurePath):
            return hash(value)
        if kind is FunctionType:
            return hash(value.__code__)
        is_spent = self._count > _VALUES and not self._is_thorough
        if id(value) in self._entered or depth > _DEPTH or is_spent:
            return 0
        if issubclass(kind, self._apart):
            return id(value)
        self._entered[id(value)] = value
        try:
            return hash(tuple([self.of(part, depth + 1) for part in self._parts(value)]))
        finally:
            del self._entered[id(value)]

    def _parts(self, value: Any) -> Collection:
        kind: Any = type(value)
        if issubclass(kind, np.ndarray):
            return self._array_parts(value)
        if issubclass(kind, np.generic | bytearray | array.array):
            return self._array_parts(np.asarray(value))
        if issubclass(kind, dict):
            return self._members(value.keys()) + self._members(value.values())
        if issubclass(kind, list | tuple | set | deque):
            return self._members(value)
        if kind is MethodType:
            return value.__func__, value.__self__
        if kind is functools.partial:
            return value.func, value.args, value.keywords
        if hasattr(kind, "iloc") and kind.__module__.startswith("pandas"):
            return self._table_parts(value)
        attributes = dict(getattr(value, "__dict__", ()))
        if is_open(kind):
            slots = (name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__")
            attributes |= {name: getattr(value, name, None) for name in slots}
            return [pair for pair in attributes.items() if self._matters(pair[0])]
        # A library's object may well keep notes, but its arrays are its data, as a scaler's or a sparse matrix's are.
        arrays = [part for name, part in attributes.items() if type(part) is np.ndarray and name[:1] != "_"]
        with contextlib.suppress(Exception):
            return hash(value), *arrays
        return id(value), *arrays

    def _members(self, values: Any) -> list:
        if (size := len(values)) <= _MEMBERS:
            return [size, *values]
        whole = 0
        if self._is_thorough:
            try:
                whole = hash(tuple(values))
            except Exception:
                return list(values)
        is_indexed = isinstance(values, list | tuple)
        return [size, whole, *(values[:: size // _MEMBERS + 1] if is_indexed else itertools.islice(values, _MEMBERS))]

    def _array_parts(self, whole: np.ndarray) -> list:
        file, values = mapped_whole(whole), np.asarray(whole)
        if file is not None and file.mode == "r":
            return [values.ctypes.data, values.shape, values.strides]
        if values.dtype.names:  # the padding between them is arbitrary
            return [whole[name] for name in values.dtype.names]
        if values.nbytes > _WHOLE_BYTES and (file is not None or not self._is_thorough):
            values = values.flat[np.arange(_ELEMENTS) * 0x9E3779B97 % values.size]
        if values.dtype.hasobject or values.dtype.kind == "T":
            return [whole.shape, values.ravel().tolist()]
        checksum = 0
        for piece in np.nditer(values, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=1 << 16):
            checksum = zlib.crc32(piece.tobytes(), checksum)  # type: ignore[attr-defined]
        return [whole.shape, values.dtype.str, checksum]

    def _table_parts(self, table: Any) -> list:
        places = [at for at, name in enumerate(table.columns.tolist()) if self._matters(name)] if table.ndim > 1 else []
        if not self._is_thorough:
            rows = table.iloc[:: len(table) // 8 + 1]
            cells = rows.to_numpy(object)
            return [len(table), rows.index.tolist(), cells[:, places] if table.ndim > 1 else cells]
        columns = [table.iloc[:, at] for at in places] if table.ndim > 1 else [table]
        return [np.asarray(table.index), *((column.name, self.of(np.asarray(column))) for column in columns)]


def mapped_whole(view: np.ndarray) -> np.memmap | None:
    while isinstance(view.base, np.ndarray):
        view = view.base
    return view if isinstance(view, np.memmap) else None


@functools.lru_cache(256)
def is_open(kind: type) -> bool:
    """Whether its attributes are the user's to set."""
    return kind in (SimpleNamespace, argparse.Namespace) or is_users_module(kind.__module__)
