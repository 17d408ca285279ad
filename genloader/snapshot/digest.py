"""Tells whether anything that a source's code can reach has changed, within one process.

The digest is that of a pickle which is never loaded. It holds the addresses of code and of what cannot be pickled, so
it differs from one process to the next, and is no key for a cache.
"""

import copyreg
import functools
import itertools
import pickle
import random
import sys
from collections.abc import Collection
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from genloader import user_code
from genloader.snapshot import libraries
from genloader.snapshot.shared_data import mapped_file_of

# Up to these sizes all of a value is compared. Beyond them, comparing all would slow down short epochs.
WHOLE_ARRAY_BYTES = 16 << 20
WHOLE_MEMBERS = 10_000
_SAMPLED_ELEMENTS, _SAMPLED_MEMBERS = 4096, 256

_SCALARS = frozenset([type(None), bool, int, float, str, bytes])
_CONTAINERS = frozenset([list, tuple, dict, set, frozenset])


class Digest:
    """The state of a value at one moment. Digests are equal if nothing in the value has changed between them.

    Attributes:
        generators: The random generators that the value holds, apart from the global ones.
        followers: The objects in it that have a `_follow_changes` method, with inner ones first.
    """

    def __init__(self, value: Any, leaving_out: tuple[type, ...] = ()) -> None:
        checksum = xxhash.xxh3_128()
        reader = _Reader(checksum, leaving_out)
        reader.read(value)
        self._checksum, self._kept = checksum.digest(), reader.kept
        self.generators, self.followers = reader.generators, reader.followers[::-1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Digest) and self._checksum == other._checksum

    def __reduce__(self) -> tuple:
        return object, ()  # Addresses mean nothing in a copy, so its digest equals no other.


def follow_changes(value: Any) -> Digest:
    """Lets each object in the value work out again what follows from the user's settings, and gives the digest then."""
    digest = Digest(value)
    for follower in digest.followers:
        follower._follow_changes()
    return Digest(value) if digest.followers else digest


def is_own_generator(value: Any) -> bool:
    """Whether it is a random generator that can be seeded, and is not one of the global ones."""
    kind, torch = type(value), sys.modules.get("torch")
    if issubclass(kind, (np.random.Generator, np.random.RandomState, random.Random)):
        return not libraries.is_global_generator(value) and not issubclass(kind, random.SystemRandom)
    return torch is not None and kind is getattr(torch, "Generator", None) and value is not torch.default_generator


class _Reader(pickle.Pickler):
    def __init__(self, checksum: Any, leaving_out: tuple[type, ...]) -> None:
        super().__init__(SimpleNamespace(write=checksum.update), 5, buffer_callback=self._read_buffer)
        self._checksum, self._leaving_out = checksum, leaving_out
        self._summarised: set[int] = set()
        self.kept: list[Any] = []  # so that no other object takes an address that is in the digest
        self.generators: list[Any] = []
        self.followers: list[Any] = []
        self._unread: list[Any] = []

    def read(self, value: Any) -> None:
        """Globals are read in later rounds, as a large program's functions nest too deeply for pickle."""
        self.dump(value)
        while self._unread:
            variables, self._unread = self._unread, []
            self.dump(variables)

    def persistent_id(self, value: Any) -> Any:
        """Pickle shows lists and dicts to this method alone."""
        kind = type(value)
        if kind in _SCALARS:
            return None
        if kind in _CONTAINERS:
            return self._summary(value) if len(value) > WHOLE_MEMBERS else None
        return str(value) if issubclass(kind, PurePath) else None

    def reducer_override(self, value: Any) -> Any:
        if value is object:
            return NotImplemented
        # The parts go in as the state, which pickle reads after it has noted the value, so they may refer back to it.
        return object, (), self._parts(value)

    def _parts(self, value: Any) -> Any:
        kind: Any = type(value)
        if issubclass(kind, type):
            return self._class_parts(value)
        if kind is FunctionType:
            return self._function_parts(value)
        if user_code.is_module(value):
            namespace = user_code.namespace_of(value)
            is_library = user_code.is_library(namespace)
            return self._address(value), is_library or [one[1:] for one in user_code.variables_of(namespace)]
        if kind is user_code.PartOfModule:
            return self._address(value.module)
        if issubclass(kind, (Digest, *self._leaving_out)):
            return False
        if kind is CodeType or libraries.is_global_generator(value):
            return self._address(value)
        if kind is np.ndarray or kind is np.memmap:
            return self._array_parts(value)
        if is_own_generator(value):
            self.generators.append(value)
        if hasattr(kind, "_follow_changes"):
            self.followers.append(value)
        if contents := libraries.data_of(value) or wrapped_by(value):
            return contents
        # How far a library's iterator has got is no setting. Lazy items may be reading from it just now.
        is_stream = hasattr(kind, "__next__") and not user_code.travels_by_value(kind)
        return self._address(value) if is_stream or libraries.is_opaque(value) else self._object_parts(value)

    def _class_parts(self, kind: type) -> Any:
        if not user_code.travels_by_value(kind):
            return self._address(kind)
        # Python adds attributes such as __slotnames__ to a class as it is used.
        members = {name: one for name, one in vars(kind).items() if not name.startswith("__") or callable(one)}
        return self._address(kind), kind.__bases__, members

    def _function_parts(self, function: FunctionType) -> Any:
        if not user_code.travels_by_value(function):
            return self._address(function)
        uses = user_code.uses_of(function)
        defaults = function.__defaults__, function.__kwdefaults__
        attributes = libraries.attributes_of(function)
        self._unread += [one[1:] for one in uses.variables]
        return function.__code__, defaults, attributes, uses.cells

    def _object_parts(self, value: Any) -> Any:
        kind = type(value)
        try:
            reducer: Any = copyreg.dispatch_table.get(kind)
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(5)
            if isinstance(reduced, str):
                return self._address(value)
            _, arguments, state, elements, pairs = (*reduced, None, None, None)[:5]
            contents = list(elements or ()), dict(pairs or ())
        except Exception:  # Each library refuses in its own way.
            return self._address(value), user_code.travels_by_value(kind) and getattr(value, "__dict__", None)
        if type(state) is dict and (items := getattr(kind, "_parent_only", ())):
            state = {name: self._address(part) if name in items else part for name, part in state.items()}
        return kind, arguments, state, contents

    def _array_parts(self, array: np.ndarray) -> Any:
        layout = array.shape, str(array.dtype)
        if array.dtype.hasobject or array.dtype.kind == "T":
            return layout, array.ravel().tolist()
        file = mapped_file_of(array)
        if file is None and array.nbytes <= WHOLE_ARRAY_BYTES:
            parts = [array[name] for name in array.dtype.names or ()]  # as the padding between fields is arbitrary
            return layout, parts or xxhash.xxh3_128_digest(np.ascontiguousarray(array).ravel().view(np.uint8).data)
        self.kept.append(array)
        count = _SAMPLED_ELEMENTS if file is None else 0 if file.mode == "r" else _SAMPLED_MEMBERS
        sample = np.asarray(array).flat[np.arange(min(count, array.size)) * 0x9E3779B97 % max(1, array.size)]
        return layout, array.strides, array.ctypes.data, sample

    def _read_buffer(self, buffer: pickle.PickleBuffer) -> None:
        """Such as a column of an Arrow table."""
        self._checksum.update(Digest(np.frombuffer(buffer.raw(), np.uint8))._checksum)

    def _summary(self, container: Collection) -> Any:
        """The addresses of all the members of a large container, and the contents of some."""
        if id(container) in self._summarised:
            return "again"
        self._summarised.add(id(container))
        members = tuple(itertools.chain(container, container.values() if type(container) is dict else ()))
        self.kept += container, members
        addresses = np.fromiter(map(id, members), np.uint64, len(members))
        return xxhash.xxh3_128_digest(addresses.data), members[:: len(members) // _SAMPLED_MEMBERS]

    def _address(self, value: Any) -> int:
        self.kept.append(value)
        return id(value)


def wrapped_by(value: Any) -> tuple | None:
    """What lies within the wrappers of Python's own that pickle does not look into."""
    kind: Any = type(value)
    if kind is MethodType:
        return value.__func__, value.__self__
    if issubclass(kind, property):
        return value.fget, value.fset
    if issubclass(kind, functools.cached_property):
        return (value.func,)
    if issubclass(kind, (staticmethod, classmethod, libraries.LruCache)):
        return (value.__wrapped__,)
    return (dict(value),) if kind is MappingProxyType else None
