"""The key of an item: a description of it that is the same in every process, and the state of the files that it names.

A pickle would not do: it varies with the versions of Python and NumPy, the order of sets and the sharing of strings.
Stored entries are filed under these descriptions, so a change here makes users compute their caches again.
"""

import copyreg
import enum
import functools
import hashlib
import os
import stat
import struct
from collections.abc import Sequence
from pathlib import PurePath
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from genloader.errors import brief
from genloader.path_items import PathItems
from genloader.user_code import travels_by_value

ItemKey = tuple[bytes, bytes]  # a digest of the item, and the sizes and times of the files that it names

_LONGEST_PATH = 4096

# Items come again each epoch, and describing one takes as long as reading its entry. Each is held, to keep its id.
_KNOWN: dict[int, tuple[Any, bytes, list]] = {}
_MOST_KNOWN, _LONGEST_KNOWN = 1 << 14, 512


def item_key(item: Any, role: str = "item") -> ItemKey:
    """It also serves for a cache's `version`, which `role` then names."""
    if known := _KNOWN.get(id(item)):
        _, digest, names = known
        return digest, stamp(names[0]) if len(names) == 1 else b"".join(map(stamp, names))
    fingerprint = _ItemFingerprint()
    description = fingerprint.of(item)
    if fingerprint.opaque:
        raise TypeError(
            f"The cache cannot tell the {role} {brief(item)} from others, as it holds a {fingerprint.opaque[0]}. "
            "Use plain data, such as paths, strings and numbers."
        )
    digest, names = hashlib.sha256(description).digest(), fingerprint.names
    if len(names) > 1:
        names = sorted(set(names), key=repr)
    stamps = b"".join(map(stamp, names))
    # Only a folder that is the whole item is listed. One within an item may be the root of all the data.
    if not stamps and isinstance(item, PurePath):
        return digest, _folder_stamp(item)
    # If the fingerprint has seen no object, the item is made of tuples, paths, text and numbers, and cannot change.
    if names and not fingerprint.seen and len(description) < _LONGEST_KNOWN:
        if len(_KNOWN) >= _MOST_KNOWN:
            _KNOWN.clear()
        _KNOWN[id(item)] = item, digest, names
    return digest, stamps


def item_keys(items: Sequence) -> list[ItemKey]:
    """Items that name one file each are described by the column, and their paths are never built."""
    if not isinstance(items, PathItems) or not (found := _described_columns(items)):
        return list(map(item_key, items))
    descriptions, names = found
    return [
        (hashlib.sha256(description).digest(), stamps) if stamps else item_key(items[row])
        for row, (description, stamps) in enumerate(zip(descriptions, map(stamp, names)))
    ]


def names_in(item: Any) -> list[str | bytes]:
    """The strings and paths in an item, any of which may name a file."""
    if known := _KNOWN.get(id(item)):
        return known[2]
    (fingerprint := _ItemFingerprint()).of(item)
    return fingerprint.names


class Fingerprint:
    """Describes values by their content, and classes and functions by their names.

    Attributes:
        names: The strings and paths that it met, which may name files.
        opaque: The types of the values that it met and could not look into.
    """

    def __init__(self) -> None:
        self.names: list[str | bytes] = []
        self.opaque: list[str] = []
        self.seen: dict[int, tuple[Any, bytes]] = {}  # holds each value, so that its id is not reused

    def of(self, value: Any) -> bytes:
        kind: Any = type(value)
        if kind is int:
            return b"i%x;" % value
        if kind is str:
            return self._name(b"s", value)
        if isinstance(value, PurePath):
            return self._name(b"p", value.as_posix())
        if isinstance(value, tuple) and (opening := self.tuple_opening(kind)):
            return b"%b%b)" % (opening, b"".join(map(self.of, value)))
        if kind is bytes:
            return self._name(b"b", value)
        if kind is float:
            return b"f" + struct.pack("<d", value)
        if kind is bool or value is None:
            return b"N" if value is None else b"T" if value else b"F"
        if id(value) not in self.seen:
            self.seen[id(value)] = value, b"@"  # stands for the value wherever it contains itself
            self.seen[id(value)] = value, self._digest(*self.parts(value))
        return self.seen[id(value)][1]

    def parts(self, value: Any) -> tuple:
        """A label that tells the kind of value, followed by the values within it."""
        kind = type(value)
        if kind is list:
            return "list", *value
        if kind is dict or kind is MappingProxyType:
            return "dict", *value.items()
        if kind is set or kind is frozenset:
            return (f"set {b''.join(sorted(map(self.of, value))).hex()}",)
        if isinstance(value, np.generic) or kind in (np.ndarray, np.memmap):
            return _array_parts(np.asarray(value))
        if isinstance(value, type | ModuleType):
            return (f"named {getattr(value, '__qualname__', value.__name__)}",)
        if isinstance(value, enum.Enum):
            return f"enum {kind.__qualname__} {value.name}", value.value
        if isinstance(value, os.DirEntry):
            return "directory entry", value.path
        return self._pickled_parts(value)

    def tuple_opening(self, kind: type) -> bytes | None:
        """What precedes the elements of a tuple, or None for a kind of tuple that is more than its elements."""
        return _tuple_opening(kind)

    def object_parts(self, value: Any, state: dict) -> tuple:
        """As `parts`, for an object that is no more than its class and the attributes in `state`."""
        names = sorted(state, key=str)
        return f"object {' '.join(map(str, names))}", type(value), *(state[name] for name in names)

    def _digest(self, label: str, *values: Any) -> bytes:
        return b"#" + hashlib.sha256(b"".join([label.encode(), b"\0", *map(self.of, values)])).digest()

    def _name(self, tag: bytes, name: str | bytes) -> bytes:
        self.names.append(name)
        data = name if isinstance(name, bytes) else name.encode("utf-8", "surrogatepass")
        return b"%b%d:%b" % (tag, len(data), data)

    def _pickled_parts(self, value: Any) -> tuple:
        """Any other object is what it would send to a worker, so `__getstate__` can leave attributes out."""
        kind = type(value)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # each library refuses in its own way
            self.opaque.append(kind.__qualname__)
            return (f"opaque {kind.__qualname__}",)
        if isinstance(reduced, str):  # only some versions of NumPy give a ufunc a module
            return (f"named {'' if kind is np.ufunc else getattr(value, '__module__', '')} {reduced}",)
        maker, arguments, state, elements, pairs = (reduced + (None,) * 3)[:5]
        made_by = getattr(maker, "__qualname__", "")
        if (made_by, len(arguments), type(state), elements, pairs) == ("__newobj__", 1, dict, None, None):
            return self.object_parts(value, state)
        return f"made by {made_by}", kind, arguments, state, tuple(elements or ()), tuple(pairs or ())


class _ItemFingerprint(Fingerprint):
    def parts(self, value: Any) -> tuple:
        if isinstance(value, FunctionType):
            if travels_by_value(value):  # Its name would not tell of a change to its code.
                self.opaque.append("function of yours")
            return (f"named {value.__qualname__}",)
        if isinstance(value, os.PathLike):
            self.names.append(os.fspath(value))
        return super().parts(value)


def _folder_stamp(folder: PurePath) -> bytes:
    try:
        return b"".join(os.fsencode(name) + stamp(os.path.join(folder, name)) for name in sorted(os.listdir(folder)))
    except (OSError, ValueError):
        return b""


def _described_columns(items: PathItems) -> tuple[list[bytes], list[str]] | None:
    """What `Fingerprint.of` gives for each item, and the name in it. None unless a path is their only name."""
    opening = _tuple_opening(items.record) if items.record else b""
    if opening is None or sum(map(bool, items.paths)) > 1:
        return None
    fingerprint, parts = Fingerprint(), []
    for path, column in zip(items.paths, items.columns):
        if path:
            names = [text.replace(os.sep, "/") for text in column]
            parts.append([b"p%d:%b" % (len(data := name.encode("utf-8", "surrogatepass")), data) for name in names])
        else:
            parts.append(list(map({value: fingerprint.of(value) for value in set(column)}.__getitem__, column)))
    if fingerprint.names:
        return None
    return [b"%b%b)" % (opening, b"".join(row)) for row in zip(*parts)] if opening else parts[0], names


def stamp(name: str | bytes) -> bytes:
    """The size and time of a file, or nothing if there is no file of that name."""
    if len(name) < _LONGEST_PATH:
        try:
            status = os.stat(name)
        except (OSError, ValueError):
            return b""
        if stat.S_ISREG(status.st_mode):
            return b"%d,%d;" % (status.st_size, status.st_mtime_ns)
    return b""


@functools.lru_cache(64)
def _tuple_opening(kind: Any) -> bytes | None:
    """For tuples, named or not, that are no more than their elements. Most items are, so they are not digested."""
    if kind is tuple:
        return b"("
    if hasattr(kind, "_fields") and not issubclass(kind, enum.Enum | os.PathLike):
        return f"t{kind.__qualname__} {' '.join(kind._fields)}(".encode()
    return None


def _array_parts(array: np.ndarray) -> tuple:
    if array.dtype.hasobject or array.dtype.kind in "SUT":
        return f"array {array.shape}", array.tolist()
    content = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return (f"array {array.shape} {array.dtype} {content.hexdigest()}",)
