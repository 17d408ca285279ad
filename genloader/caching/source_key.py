"""The key of a source: a digest of the snapshot that computes its samples, which is the same in every process.

It covers the user's objects and code, and the globals that this code names. Of a library it takes only names.

A built-in counts by its class's name and its public attributes, less those at their argument's default. So how it works
within is free to change. It may also have:

- `_cache_facts()`, a dict of what else decides its samples. A fact replaces the attribute of its name, and `None`
  leaves it out.
- `_cache_revision`, a number to raise when the same arguments give other samples than before.
"""

import dis
import enum
import functools
import hashlib
import inspect
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import xxhash

from genloader import user_code
from genloader.caching.item_key import Fingerprint, item_key, stamp
from genloader.pipeline.source import Source
from genloader.pipeline.transform import Transform
from genloader.pipeline.wrapper import SourceWrapper
from genloader.snapshot import libraries
from genloader.snapshot.digest import is_own_generator, wrapped_by
from genloader.snapshot.shared_data import mapped_file_of
from genloader.spec.field import Field
from genloader.spec.signature import Slot

_NOT_DATA = "storage_options"  # It holds credentials, which are renewed and must not be stored.
_AN_ADDRESS = "_stop_words_id"  # in scikit-learn's vectorizers


def source_key(source: Source, version: Any, freeze: bool) -> bytes:
    traits, walk = SourceWrapper(source).traits, _SourceFingerprint(freeze)
    fields = tuple((str(slot), slot.field) for slot in Slot.all(traits.signature))
    description = walk.of((_computing_part(source), fields, freeze)) + b"".join(item_key(version, "version"))
    description += walk.of_globals()
    if walk.opaque and version is None:
        raise TypeError(
            f"The cache cannot tell when the {walk.opaque[0]} that {traits.name} or its pipe holds has changed, as it "
            "cannot be pickled. Create it in setup(), or pass version= to cache() and change that when it changes."
        )
    return hashlib.sha256(description).digest()


def _computing_part(source: Any) -> Any:
    """The source without the splits and weights that only choose its items, so that all choices share entries.

    Within an object of the user's they do count, as its code may use the choice in any way.
    """
    name = type(source).__name__ if user_code.is_ours(type(source)) else ""
    if name in ("Part", "SourceWrapper") and not vars(source).keys() & {"signature", "generate"}:
        return _computing_part(source.source)
    if name == "Mix":
        return "mix", *map(_computing_part, source.sources)
    return _with_inner(source, _computing_part(source.source)) if name in ("Pipe", "Cached") else source


def _frozen_key(cache: Any) -> bytes:
    """A frozen cache's samples depend on the generators that it holds, even within a cache that is not frozen."""
    return source_key(cache.source, cache.version, freeze=True)


def _with_inner(source: Any, inner: Any) -> Any:
    """A pipe or a cache, around the given description of its source."""
    if type(source).__name__ == "Cached":
        return "cache", inner, item_key(source.version, "version"), source.freeze and _frozen_key(source)
    for step in source._added:  # A step may have learnt from the meta of its input, such as a sample rate.
        inner = "step", inner, step.actor, step.input.signature
    return (inner, source.generate) if "generate" in vars(source) else inner


class _SourceFingerprint(Fingerprint):
    def __init__(self, freeze: bool) -> None:
        super().__init__()
        self._freeze = freeze
        self._unread: list[tuple[FunctionType, user_code.Global]] = []

    def of_globals(self) -> bytes:
        """Describes the globals of the functions met so far, which nest too deeply to be described on the way."""
        descriptions = []
        while self._unread:
            function, variable = self._unread.pop()
            module = None if variable.namespace is function.__globals__ else variable.namespace.get("__name__")
            descriptions.append(self.of((function, module, variable.name, variable.value)))
        return b"".join(sorted(descriptions))

    def parts(self, value: Any) -> tuple:
        kind = type(value)
        if issubclass(kind, type):
            return _class_parts(value)
        if kind is FunctionType:
            return self._function_parts(value)
        if kind is CodeType:
            return "code", *_instructions(value)
        if kind is user_code.PartOfModule or kind is user_code.Collector:
            return (kind.__name__,)
        if user_code.is_module(value) and not user_code.is_library(vars(value)):
            return "module", *sorted((one.name, one.value) for one in user_code.variables_of(vars(value)))
        if issubclass(kind, enum.Enum):
            return *super().parts(value), kind
        if kind is Field:
            return "field", value.shape, value.dtype, value.pad, value.meta
        if kind is np.ndarray or kind is np.memmap:
            return _array_parts(value) or super().parts(value)
        if user_code.is_ours(kind) and (issubclass(kind, Source | Transform) or hasattr(kind, "_cache_facts")):
            return _built_in_parts(value)
        return self._library_parts(value) or super().parts(value)

    def tuple_opening(self, kind: type) -> bytes | None:
        """A named tuple of the user's may have methods."""
        if kind is tuple:
            return b"("
        opening = super().tuple_opening(kind)
        return opening and self.of(kind) + opening

    def object_parts(self, value: Any, state: dict) -> tuple:
        """A user's subclass of a built-in counts by all its attributes, as any may be the user's."""
        left_out = _NOT_DATA, _AN_ADDRESS, *getattr(type(value), "_parent_only", ())
        state = {name: part for name, part in state.items() if name not in left_out}
        return super().object_parts(value, state | _facts_of(value))

    def _function_parts(self, function: FunctionType) -> tuple:
        if not user_code.travels_by_value(function):
            return _named(function)
        if "__beartype_wrapper" in vars(function):  # Its code only checks types, and has addresses in its names.
            return "checked", function.__wrapped__  # type: ignore[attr-defined]
        uses = user_code.uses_of(function, imports_modules=True)
        self._unread += [(function, variable) for variable in uses.variables]
        attributes = libraries.attributes_of(function)
        # The bytecode of a library's inner function would change with each of its releases, and with Python's.
        code = function.__code__.co_qualname if user_code.is_library(function.__globals__) else function.__code__
        return "function", code, function.__defaults__, function.__kwdefaults__, uses.cells, attributes

    def _library_parts(self, value: Any) -> tuple | None:
        if contents := libraries.data_of(value) or wrapped_by(value):
            return f"holder {type(value).__name__}", *contents
        # Without `freeze`, no item may draw from a generator. If `setup()` does, the entries note its state.
        if libraries.is_global_generator(value) or (is_own_generator(value) and not self._freeze):
            return ("generator",)
        if libraries.is_opaque(value):
            self.opaque.append(type(value).__name__)
            return ("opaque",)
        if reduced := libraries.reduce_for_worker(value):
            files = [stamp(part) for part in reduced[1] if isinstance(part, str)]  # as an open HDF5 file has
            return f"rebuilt {type(value).__name__}", reduced[1], files
        return None


def _named(definition: Any) -> tuple:
    """Libraries move their definitions among their modules, so only the top one counts."""
    return (f"named {str(definition.__module__).partition('.')[0]} {definition.__qualname__}",)


def _class_parts(kind: type) -> tuple:
    if user_code.is_ours(kind):
        return *_named(kind), *filter(None, (vars(base).get("_cache_revision") for base in kind.__mro__))
    if not user_code.travels_by_value(kind):
        return _named(kind)
    members = user_code.members_of(kind)
    members.pop("__hash__", None)  # The one that attrs writes has another number in it in each process.
    return f"class {kind.__name__}", kind.__bases__, *sorted(members.items())


def _instructions(code: CodeType) -> Iterator[Any]:
    """What the code does, without its file, its line numbers and its docstring."""
    yield sys.implementation.cache_tag, code.co_argcount, code.co_kwonlyargcount, code.co_varnames
    yield code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS), code.co_exceptiontable
    for instruction in dis.get_instructions(code):
        is_constant = instruction.opcode in dis.hasconst
        yield instruction.opname, code.co_consts[instruction.arg or 0] if is_constant else instruction.argval


def _array_parts(array: np.ndarray) -> tuple | None:
    """A read-only memmap counts by its file's size and time, as it may be far too large to read."""
    file = mapped_file_of(array)
    if file is not None and file.mode == "r" and file.filename:
        name, start = os.fspath(file.filename), file.offset + array.ctypes.data - file.ctypes.data
        return "memmap", name, stamp(name), start, str(array.dtype), array.shape, array.strides
    if array.dtype.kind not in "biufc":
        return None
    checksum = xxhash.xxh3_128()
    for piece in np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=1 << 18):
        checksum.update(np.ascontiguousarray(piece).view(np.uint8).data)
    return (f"array {array.shape} {array.dtype} {checksum.hexdigest()}",)


def _built_in_parts(value: Any) -> tuple:
    kind: Any = type(value)
    if kind.__name__ in ("Pipe", "Cached"):
        return "made of", _with_inner(value, value.source)
    if kind.__name__ == "Part":
        return "part", value.source, value.items()
    defaults = _defaults_of(kind)
    public = {name: part for name, part in vars(value).items() if name[0] != "_" and name not in (_NOT_DATA, "traits")}
    described = (public if isinstance(value, Source | Transform) else {}) | _facts_of(value)
    kept = [(name, part) for name, part in described.items() if not _is_same(part, defaults.get(name))]
    return "built-in", kind, *sorted(kept)


def _facts_of(value: Any) -> dict[str, Any]:
    """From each of genloader's classes that the value belongs to, so that none needs to call `super()`."""
    facts: dict[str, Any] = {}
    for base in reversed(type(value).__mro__):
        if user_code.is_ours(base) and "_cache_facts" in vars(base):
            try:
                facts |= vars(base)["_cache_facts"](value)
            except AttributeError:
                if user_code.is_ours(type(value)):  # A user's subclass need not call the built-in's constructor.
                    raise
    return facts


@functools.cache
def _defaults_of(kind: type) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(kind).parameters.items()}


def _is_same(value: Any, default: Any) -> bool:
    if isinstance(value, tuple | list) and isinstance(default, tuple | list):
        return len(value) == len(default) and all(map(_is_same, value, default))
    are_plain = all(isinstance(one, str | int | float) for one in (value, default))
    return value is default or (are_plain and value == default)
