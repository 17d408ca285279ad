"""Describes the user's classes and functions by their text, and genloader's by their names."""

import functools
import inspect
import os
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np

from genloader.caching.fingerprint import Fingerprint, stamp
from genloader.caching.function_text import function_text
from genloader.pipeline.source import Source
from genloader.pipeline.transform import Transform
from genloader.spec.field import Field
from genloader.user_code import is_ours, is_users_module
from genloader.watching.marks import mapped_whole


class CodeFingerprint(Fingerprint):
    """Both the keys of today and the released ones are built on this, so a change here orphans entries."""

    def parts(self, value: Any) -> tuple:
        if isinstance(value, Field):
            return "field", value.shape, value.dtype, value.pad, value.meta
        if isinstance(value, type):
            members = (_members(kind) for kind in value.__mro__ if is_users(kind))
            revisions = (vars(kind).get("_cache_revision") for kind in value.__mro__ if is_ours(kind))
            return "class", value.__qualname__, *members, *filter(None, revisions)
        if type(value) in (np.ndarray, np.memmap):
            return _mapped_file_parts(value) or super().parts(value)
        return _function_parts(value) or super().parts(value)


def _function_parts(value: Any) -> tuple | None:
    if isinstance(value, FunctionType):
        if is_ours(value) and not hasattr(value, "__wrapped__"):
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
    whole = mapped_whole(view)
    if whole is None or whole.mode != "r" or not whole.filename:
        return None
    name, start = os.fspath(whole.filename), whole.offset + view.ctypes.data - whole.ctypes.data
    return "memmap", name, stamp(name), start, str(view.dtype), view.shape, view.strides


def is_users(kind: type) -> bool:
    return not is_ours(kind) and (issubclass(kind, Source | Transform) or is_users_module(kind.__module__))
