"""The keys of sources and items: all that must be unchanged for stored samples to be used."""

import copy
import functools
import hashlib
import inspect
import os
import stat
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import PurePath
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np

from genloader.caching.fingerprint import Fingerprint
from genloader.caching.function_text import function_text
from genloader.errors import GenloaderWarning, brief
from genloader.pipeline.functions import FunctionTransform
from genloader.pipeline.source import Pipe, Source, traits_of
from genloader.pipeline.splitting import Part
from genloader.pipeline.transform import Transform
from genloader.pipeline.wrapper import SourceWrapper
from genloader.spec.field import Field
from genloader.spec.signature import named_fields
from genloader.spec.slot import Slot

_LONGEST_PATH = 4096


def source_key(source: Source, version: Any) -> bytes:
    """Covers the source's attributes, the text of the user's classes and functions, the signature and `version`."""
    fingerprint = _CodeFingerprint()
    description = fingerprint.of((source, tuple(named_fields(traits_of(source).signature).items())))
    if fingerprint.opaque and version is None:
        warnings.warn(
            f"The cache cannot look into the {fingerprint.opaque[0]} that {traits_of(source).name} or its pipe holds, "
            "and will not notice a change in it. Pass version= to cache(), and change that when it changes.",
            GenloaderWarning,
            stacklevel=4,
        )
    return hashlib.sha256(description + b"".join(_data_key(version, "version"))).digest()


def item_key(item: Any) -> tuple[bytes, bytes]:
    """A digest of the item, and the size and time of the files that it names."""
    return _data_key(item, "item")


def _data_key(value: Any, role: str) -> tuple[bytes, bytes]:
    fingerprint = _DataFingerprint()
    description = fingerprint.of(value)
    if fingerprint.opaque:
        raise TypeError(
            f"The cache cannot tell the {role} {brief(value)} from others, as a {fingerprint.opaque[0]} cannot be "
            "pickled. Use plain data, such as paths, strings and numbers."
        )
    stamps = b"".join(map(_stamp, sorted(set(fingerprint.names), key=repr)))
    # Only a folder that is the whole item is listed. One within an item may be the root of all the data.
    if not stamps and isinstance(value, PurePath):
        stamps = _folder_stamp(value)
    return hashlib.sha256(description).digest(), stamps


def _stamp(name: str | bytes) -> bytes:
    """The size and time of a file, or nothing if there is no file of that name."""
    if len(name) < _LONGEST_PATH:
        try:
            status = os.stat(name)
        except (OSError, ValueError):
            return b""
        if stat.S_ISREG(status.st_mode):
            return b"%d,%d;" % (status.st_size, status.st_mtime_ns)
    return b""


def _folder_stamp(folder: PurePath) -> bytes:
    try:
        return b"".join(os.fsencode(name) + _stamp(os.path.join(folder, name)) for name in sorted(os.listdir(folder)))
    except (OSError, ValueError):
        return b""


class _DataFingerprint(Fingerprint):
    """For items. It takes a class by its name, as reading its text for every item would be slow."""

    def parts(self, value: Any) -> tuple:
        if isinstance(value, FunctionType):
            return "code", _CodeFingerprint().of(value)
        if isinstance(value, os.PathLike):
            self.names.append(os.fspath(value))
        return super().parts(value)


class _CodeFingerprint(Fingerprint):
    """For sources. It also looks into the user's classes and functions, and leaves out genloader's own wiring."""

    def parts(self, value: Any) -> tuple:
        if isinstance(value, Pipe):
            return "pipe", value.source, *value.transforms
        if isinstance(value, Part):
            return self.parts(value.source)  # it only chooses items
        if isinstance(value, SourceWrapper) and "cache_key" in vars(value):
            return "cache", value.cache_key
        if isinstance(value, FunctionTransform) and _is_ours(type(value)):
            return "transform", type(value), value.fn, value.signature, *filter(None, [getattr(value, "_slot", None)])
        if isinstance(value, Slot) and hasattr(value, "user"):
            return "object field path user", Slot, value.field, value.path, value.user
        if isinstance(value, Source) and (left_out := getattr(type(value), "_parent_only", ())):
            value = copy.copy(value)
            vars(value).update(dict.fromkeys(left_out))
        if isinstance(value, Field):
            return "field", value.shape, value.dtype, value.pad, value.meta
        if isinstance(value, type):
            return "class", value.__qualname__, *(_members(kind) for kind in value.__mro__ if _is_users(kind))
        if type(value) in (np.ndarray, np.memmap):
            return _mapped_file_parts(value) or super().parts(value)
        return _function_parts(value) or super().parts(value)


def _function_parts(value: Any) -> tuple | None:
    if isinstance(value, FunctionType):
        if _is_ours(value) and not hasattr(value, "__wrapped__"):
            return "function", value.__qualname__
        code = function_text(value.__code__) or value.__code__
        return "function", code, value.__defaults__, value.__kwdefaults__, value.__closure__
    if isinstance(value, CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars
        return "bytecode", sys.implementation.cache_tag, value.co_code, value.co_exceptiontable, value.co_consts, names
    if isinstance(value, CellType):
        return ("cell",) if value == CellType() else ("cell", value.cell_contents)
    if isinstance(value, functools.partial):
        return "partial", value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return "method", value.__func__, value.__self__
    if isinstance(value, property):
        return "property", value.fget
    if isinstance(value, functools.cached_property):
        return "property", value.func
    if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
        return "wrapper", value.__wrapped__
    if type(value).__module__.startswith("numba.") and hasattr(value, "py_func"):  # its pickle holds a random id
        return "wrapper", value.py_func
    return None


def _members(kind: type) -> tuple:
    """A class's constants and methods, without what Python adds to it, which varies with its version."""

    def written() -> Iterator[tuple[str, Any]]:
        for name, member in sorted(vars(kind).items()):
            if name.startswith("__") and name.endswith("__"):
                code = getattr(inspect.unwrap(member), "__code__", None)
                if code and code.co_qualname.endswith(f"{kind.__name__}.{name}"):
                    yield name, member
            elif name != "_abc_impl" and not inspect.ismemberdescriptor(member):
                yield name, member

    return tuple(written())


def _mapped_file_parts(view: np.ndarray) -> tuple | None:
    """A view of a read-only memmap by its file and its place there, as it may be far too large to read."""
    whole = view
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and whole.mode == "r" and whole.filename):
        return None
    name, start = os.fspath(whole.filename), whole.offset + view.ctypes.data - whole.ctypes.data
    return "memmap", name, _stamp(name), start, str(view.dtype), view.shape, view.strides


def _is_ours(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] == "genloader"


def _is_users(kind: type) -> bool:
    if _is_ours(kind):
        return False
    if issubclass(kind, Source | Transform):
        return True
    module = sys.modules.get(kind.__module__)
    if kind.__module__ == "__main__" or module is None:
        return True
    path = PurePath(getattr(module, "__file__", None) or sysconfig.get_path("stdlib"))
    return not (path.is_relative_to(sysconfig.get_path("stdlib")) or {"site-packages", "dist-packages"} & {*path.parts})
