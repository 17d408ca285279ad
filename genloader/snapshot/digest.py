"""Tells whether anything that a source's code can reach has changed, within one process.

The digest is that of a pickle which is never loaded. It holds the addresses of code and of what cannot be pickled, so
it differs from one process to the next, and is no key for a cache.
"""

import contextlib
import copyreg
import functools
import itertools
import pickle
import random
import sys
import weakref
from collections.abc import Collection
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import xxhash

from genloader import user_code
from genloader.snapshot import libraries
from genloader.snapshot.shared_data import mapped_file_of

# Up to these sizes all of a value is compared. Beyond them, comparing all would slow down short epochs.
WHOLE_ARRAY_BYTES = 16 << 20
WHOLE_MEMBERS = 10_000
_SAMPLED_ELEMENTS, _SAMPLED_MEMBERS = 4096, 256
_FEW_MEMBERS = 64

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
        self._summarised: dict[int, tuple[Any, int]] = {}  # by address: a container, and its number
        self._ordinary_kinds: set[type] = set()  # of the user's, to which no rule applies
        self.kept: list[Any] = []  # so that no other object takes an address that is in the digest
        self.generators: list[Any] = []
        self.followers: list[Any] = []
        self._unread: list[Any] = []
        self._large_arrays: list[tuple[weakref.ref, int]] = []  # what owns the memory of each, and its address

    def read(self, value: Any) -> None:
        """Globals are read in later rounds, as a large program's functions nest too deeply for pickle."""
        self.dump(value)
        while self._unread:
            variables, self._unread = self._unread, []
            self.dump(variables)
        self.clear_memo()
        self._summarised.clear()
        # A large array that is gone by now was a copy that some object made for pickle, so its address says nothing.
        self.kept += (owners := [reference() for reference, _ in self._large_arrays])
        self.dump([owner is not None and address for owner, (_, address) in zip(owners, self._large_arrays)])

    def persistent_id(self, value: Any) -> Any:
        """Pickle shows lists and dicts to this method alone."""
        kind = type(value)
        if kind in _SCALARS:
            return None
        if kind in _CONTAINERS:
            return self._summary(value) if len(value) > _FEW_MEMBERS else None
        return str(value) if issubclass(kind, PurePath) else None

    def reducer_override(self, value: Any) -> Any:
        if value is object:
            return NotImplemented
        # The parts go in as the state, which pickle reads after it has noted the value, so they may refer back to it.
        return object, (), self._parts(value)

    def _parts(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in self._ordinary_kinds:
            return self._object_parts(value)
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
        if issubclass(kind, (Digest, user_code.Collector, *self._leaving_out)):
            return False
        if kind is CodeType or libraries.is_global_generator(value):
            return self._address(value)
        if kind is np.ndarray or kind is np.memmap:
            return self._array_parts(value)
        if is_own_generator(value):
            self.generators.append(value)
        elif hasattr(kind, "_follow_changes"):
            self.followers.append(value)
        elif contents := libraries.data_of(value) or wrapped_by(value):
            return contents
        elif libraries.is_opaque(value):
            return self._address(value)
        elif hasattr(kind, "__next__") and not user_code.travels_by_value(kind):
            # How far a library's iterator has got is no setting. Lazy items may be reading from it just now.
            return self._address(value)
        elif user_code.is_users_module(kind.__module__):
            self._ordinary_kinds.add(kind)
        return self._object_parts(value)

    def _class_parts(self, kind: type) -> Any:
        if not user_code.travels_by_value(kind):
            return self._address(kind)
        return self._address(kind), kind.__bases__, user_code.members_of(kind)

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
        return (kind, arguments, state, contents) if any(contents) else (kind, arguments, state)

    def _array_parts(self, array: np.ndarray) -> Any:
        layout = array.shape, str(array.dtype)
        if array.dtype.hasobject or array.dtype.kind == "T":
            return layout, array.ravel().tolist()
        file = mapped_file_of(array)
        if file is None and array.nbytes <= WHOLE_ARRAY_BYTES:
            parts = [array[name] for name in array.dtype.names or ()]  # as the padding between fields is arbitrary
            return layout, parts or xxhash.xxh3_128_digest(np.ascontiguousarray(array).ravel().view(np.uint8).data)
        owner = array.base if type(array.base) is np.ndarray else array
        if not owner.flags.owndata:
            self.kept.append(owner)
        self._large_arrays.append((weakref.ref(owner), array.ctypes.data))
        count = _SAMPLED_ELEMENTS if file is None else 0 if file.mode == "r" else _SAMPLED_MEMBERS
        return layout, array.strides, np.asarray(array).flat[_scattered(count, array.size)]

    def _read_buffer(self, buffer: pickle.PickleBuffer) -> None:
        """Such as a column of an Arrow table."""
        self._checksum.update(Digest(np.frombuffer(buffer.raw(), np.uint8))._checksum)

    def _summary(self, container: Collection) -> Any:
        """What stands for a container that has many members, or None if they are to be read one by one."""
        if id(container) in self._summarised:
            return self._summarised[id(container)][1]
        self._summarised[id(container)] = container, len(self._summarised)
        if checksum := _checksum_if_plain(container):
            return checksum
        if len(container) <= WHOLE_MEMBERS:
            return None
        # Of very many objects, all count by their addresses, and some by their contents.
        members = tuple(itertools.chain(container, container.values() if type(container) is dict else ()))
        self.kept.append(members)
        addresses = np.fromiter(map(id, members), np.uint64, len(members))
        return xxhash.xxh3_128_digest(addresses.data), members[:: len(members) // _SAMPLED_MEMBERS]

    def _address(self, value: Any) -> int:
        self.kept.append(value)
        return id(value)


@functools.lru_cache(16)
def _scattered(count: int, size: int) -> np.ndarray:
    """So many places in an array. Working them out gives up the interpreter's lock, which may delay an epoch."""
    return np.arange(min(count, size)) * 0x9E3779B97 % max(1, size)


class _PlainDataPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> NoReturn:
        raise TypeError


def _checksum_if_plain(container: Collection) -> bytes | None:
    """Text, numbers and containers of those are read whole, as pickle is quick where it need not call Python."""
    checksum = xxhash.xxh3_128()
    pickler = _PlainDataPickler(SimpleNamespace(write=checksum.update), 5)
    members = itertools.chain(container, container.values() if type(container) is dict else ())
    pickler.fast = _SCALARS.issuperset(map(type, members))  # It then need not look for what it has met before.
    with contextlib.suppress(TypeError):
        pickler.dump(container)
        return checksum.digest()
    return None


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
