"""Sends large arrays and long lists in forms that all the worker processes can share."""

import mmap
import operator
import os
from collections.abc import Sequence
from pathlib import PosixPath, WindowsPath
from typing import Any, NoReturn

import numpy as np

LARGE_BYTES = 1 << 16
LONG_LIST = 50_000  # As Python objects, a million paths take 138 MB in each worker.


def mapped_file_of(array: np.ndarray) -> np.memmap | None:
    """The memmap that the array is, or is a view of."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) else None


def reduce_array(array: np.ndarray) -> Any:
    """Pickle would copy memmaps and strided views. They go as a file's name, or as views of what they lie in."""
    if type(array) not in (np.ndarray, np.memmap) or array.nbytes < LARGE_BYTES or array.dtype.hasobject:
        return NotImplemented
    root: Any = array
    link: Any = array
    while (link := getattr(link, "base", None)) is not None:  # A strided view's base is no array, but has one.
        root = link if isinstance(link, np.ndarray) else root
    file = mapped_file_of(root)
    is_in_file = file is not None and file.mode != "c" and os.path.isfile(file.filename or "")
    if is_in_file and file is array:
        mode, order = "r" if file.mode == "r" else "r+", "C" if file.flags.c_contiguous else "F"
        return np.memmap, (file.filename, file.dtype, mode, file.offset, file.shape, order)
    is_root_worth_sending = root.nbytes <= 2 * array.nbytes and root.dtype.kind in "biufcSU" and root.flags.forc
    if is_in_file or (root is not array and is_root_worth_sending):
        return np.ndarray, (array.shape, array.dtype, root, array.ctypes.data - root.ctypes.data, array.strides)
    return (np.asarray(array) if array.flags.forc else np.ascontiguousarray(array)).__reduce_ex__(5)


def packed_if_long(value: Any) -> Any:
    """A `PackedList` for a long list or tuple that can be packed, and otherwise the value itself."""
    is_long = type(value) in (list, tuple) and len(value) >= LONG_LIST
    return (is_long and PackedList.of(value)) or value


class PackedList(Sequence):
    """A list of text, paths, numbers or tuples of those, held in a few arrays. It cannot be changed."""

    def __init__(self, kind: Any, size: int, parts: list) -> None:
        self._kind, self._size, self._parts = kind, size, parts

    @classmethod
    def of(cls, values: Any) -> "PackedList | None":
        """None if the values are of several kinds, or could not be rebuilt exactly."""
        kind, *others = set(map(type, values))
        parts = None if others else _parts_for(kind, values)
        return cls(kind, len(values), parts) if parts else None

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, at: Any) -> Any:
        chosen = range(self._size)[at]
        return list(map(self._element, chosen)) if isinstance(chosen, range) else self._element(chosen)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple | PackedList) and list(self) == list(other)

    def __setitem__(self, *_: Any) -> NoReturn:
        raise TypeError(
            f"Workers share a list of {LONG_LIST:,} or more members, so they cannot change it. "
            "Give each worker its own with list(...) in setup()."
        )

    append = extend = insert = pop = sort = __setitem__

    def _element(self, at: int) -> Any:
        kind, parts = self._kind, self._parts
        if kind is int or kind is float:
            return parts[0][at].item()
        if issubclass(kind, tuple):
            return tuple.__new__(kind, [column._element(at) for column in parts])
        data = parts[0][parts[1][at] : parts[1][at + 1]].tobytes()
        return data if kind is bytes else kind(data.decode(errors="surrogatepass"))


def _parts_for(kind: Any, values: Any) -> list | None:
    if kind in (str, bytes, PosixPath, WindowsPath):
        texts = values if kind is bytes else [str(value).encode(errors="surrogatepass") for value in values]
        return [np.frombuffer(b"".join(texts), np.uint8), np.cumsum([0, *map(len, texts)])]
    if kind in (int, float):
        numbers = np.array(values)
        return [numbers] if numbers.dtype == np.dtype(kind) else None
    is_record = kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make") and not kind.__dictoffset__)
    if is_record and len(lengths := set(map(len, values))) == 1 and max(lengths) <= 16:
        columns = [PackedList.of(list(map(operator.itemgetter(at), values))) for at in range(max(lengths))]
        return columns if all(columns) else None
    return None
