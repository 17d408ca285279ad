"""Copies the user's objects within one process, for `workers=0` and for threads.

Objects are copied as pickle would copy them, so `__getstate__` means the same on every back end. But functions and
classes are shared, and so are large data and whatever cannot be copied, such as an open connection.
"""

import argparse
import collections
import contextlib
import copy
import functools
import io
import pickle
from collections.abc import Callable, Iterable
from pathlib import PurePath
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from genloader import user_code
from genloader.snapshot import libraries
from genloader.snapshot.digest import WHOLE_MEMBERS, is_own_generator
from genloader.snapshot.shared_data import LARGE_BYTES

_SCALARS = frozenset([type(None), bool, int, float])
_CONTAINERS = list, tuple, dict, set, frozenset, collections.deque, bytearray
_HOLDERS = MethodType, functools.partial, SimpleNamespace, argparse.Namespace

StandIn = Callable[[Any], Any]  # What the copy is to hold in the place of a value, or None to follow the usual rule.


class Copy(NamedTuple):
    value: Any
    generators: list  # the random generators that were copied, in a fixed order


def local_copy(value: Any, shared: Iterable[Any] = ()) -> Copy:
    """A copy of the value, in which the `shared` objects are the originals."""
    copier = _Copier()
    copier.replacements |= {id(one): (one, one) for one in shared}
    return Copy(copier.copy(value), copier.generators)


def deep_copy(value: Any, stand_in: StandIn) -> Copy:
    """As `local_copy`, but large data and libraries' objects are copied too, unless `stand_in` says otherwise."""
    copier = _DeepCopier(stand_in)
    return Copy(copier.copy(value), copier.generators)


def shallow_copy(value: Any, is_wanted: Callable[[Any], bool]) -> Any:
    """A copy of the value and of the wanted objects in it, also within containers and methods. All else is shared."""
    return _ShallowCopier(lambda part: part is value or is_wanted(part)).copy(value)


class _Copier(pickle.Pickler):
    """Pickles the value with a number in the place of each part that pickle is not to copy, and loads it again."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self.replacements: dict[int, tuple[Any, Any]] = {}  # by address: a part, and what the copy holds for it
        self.generators: list[Any] = []
        self._copied: dict[int, Any] = {}
        self._self_contained: dict[int, Any] = {}
        super().__init__(self._file, 4)

    def copy(self, value: Any) -> Any:
        self.dump(value)
        self._file.seek(0)
        return _Loader(self._file, self.replacements).load()

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in _SCALARS or id(value) in self._copied:
            return None
        if id(value) not in self.replacements:
            if (replacement := self._replacement(value)) is None:
                self._copied[id(value)] = value
                return None
            self.replacements[id(value)] = value, replacement
        return id(value)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is MethodType:
            return MethodType, (value.__func__, value.__self__)
        if kind is FunctionType:
            return _with_new_cells, (_Kept(value), self._copied_cells(value))
        if kind is libraries.LruCache:
            return functools.lru_cache(**value.cache_parameters()), (value.__wrapped__,)
        return libraries.reduce_delegating(value) or NotImplemented

    def _replacement(self, value: Any) -> Any:
        """What the copy holds for the value, or None if pickle is to copy it."""
        kind: Any = type(value)
        if kind is str or kind is bytes or kind is _Kept:
            return value
        if is_own_generator(value):
            self.generators.append(copy.deepcopy(value))
            return self.generators[-1]
        if issubclass(kind, np.ndarray):
            return value if value.nbytes >= LARGE_BYTES else None if value.dtype.hasobject else value.copy("K")
        if issubclass(kind, _CONTAINERS) and len(value) > WHOLE_MEMBERS:
            return value
        return None if self._is_copied(value) else value

    def _is_copied(self, value: Any) -> bool:
        kind: Any = type(value)
        if kind is FunctionType:
            return bool(self._copied_cells(value))
        if kind is libraries.LruCache:
            return type(value.__wrapped__) is MethodType
        if kind in _CONTAINERS or kind in _HOLDERS:
            return True
        if _is_always_shared(value) or getattr(kind, "_is_shared_by_threads", False):
            return False
        if user_code.is_ours(kind) or user_code.is_users_module(kind.__module__) or issubclass(kind, _CONTAINERS):
            return _can_be_reduced(value)
        return self._is_self_contained(value)

    def _copied_cells(self, function: FunctionType) -> dict[str, Any]:
        """A closure that refers to `self`, a source or a step must reach the copy, as only that will be set up."""
        return {
            name: value
            for name, value in user_code.cells_of(function).items()
            if id(value) in self._copied and (name == "self" or hasattr(type(value), "setup"))
        }

    def _is_self_contained(self, value: Any) -> bool:
        """Whether a library's object is no more than its attributes. A queue, say, has locks and must stay one."""
        if id(value) not in self._self_contained:
            if not _is_plain_object(value) or libraries.is_opaque(value):
                return False
            with contextlib.suppress(Exception):
                (trial := _Trial(io.BytesIO(), 4)).dump(value)
                self._self_contained |= trial.seen
        return id(value) in self._self_contained


class _DeepCopier(_Copier):
    def __init__(self, stand_in: StandIn) -> None:
        super().__init__()
        self._stand_in = stand_in

    def _replacement(self, value: Any) -> Any:
        kind = type(value)
        if (given := self._stand_in(value)) is not None:
            if is_own_generator(value):
                self.generators.append(given)
            return given
        if issubclass(kind, np.ndarray):
            return None if value.dtype.hasobject else value.copy("K")
        if kind in libraries.LOCK_MAKERS:
            return libraries.LOCK_MAKERS[kind]()
        return None if issubclass(kind, _CONTAINERS) else super()._replacement(value)

    def _copied_cells(self, function: FunctionType) -> dict[str, Any]:
        cells = user_code.cells_of(function)
        return {name: one for name, one in cells.items() if id(one) in self._copied and type(one) is not FunctionType}

    def _is_self_contained(self, value: Any) -> bool:
        return _can_be_reduced(value)


class _ShallowCopier(_Copier):
    def __init__(self, is_wanted: Callable[[Any], bool]) -> None:
        super().__init__()
        self._is_wanted = is_wanted

    def reducer_override(self, value: Any) -> Any:
        if not (self._is_wanted(value) or type(value) is functools.partial):
            return super().reducer_override(value)
        reduced = libraries.reduce_delegating(value) or value.__reduce_ex__(4)
        for state in reduced[2:3]:  # the attributes, or a tuple that has them
            self._copied |= {id(part): part for part in (state, *(state if type(state) is tuple else ())) if part}
        return reduced

    def _replacement(self, value: Any) -> Any:
        return None if self._leads_to_wanted(value, depth=4) else value

    def _leads_to_wanted(self, value: Any, depth: int) -> bool:
        kind = type(value)
        if kind is FunctionType:
            return bool(self._copied_cells(value))
        if kind is MethodType or kind is libraries.LruCache:
            parts: Iterable = [value.__self__ if kind is MethodType else value.__wrapped__]
        elif kind is functools.partial:
            parts = value.func, value.args, value.keywords
        elif kind in (list, tuple, dict) and len(value) <= WHOLE_MEMBERS:
            parts = [*value, *value.values()] if kind is dict else value
        else:
            return self._is_wanted(value) and _can_be_reduced(value)
        return depth > 0 and any(self._leads_to_wanted(part, depth - 1) for part in parts)


class _Loader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, replacements: dict[int, tuple[Any, Any]]) -> None:
        super().__init__(file)
        self._replacements = replacements

    def persistent_load(self, address: int) -> Any:
        return self._replacements[address][1]


class _Trial(pickle.Pickler):
    """Raises if a library's object holds something that cannot be pickled."""

    def __init__(self, file: io.BytesIO, protocol: int) -> None:
        super().__init__(file, protocol)
        self.seen: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> int | None:
        kind = type(value)
        if kind in _CONTAINERS:
            return 0 if len(value) > WHOLE_MEMBERS else None
        if kind in _SCALARS or _is_always_shared(value) or _has_own_pickle(value):
            return 0
        self.seen[id(value)] = value
        return None


class _Kept:
    """Takes a function through the pickle as it is."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function


def _is_always_shared(value: Any) -> bool:
    is_code = issubclass(type(value), (type, FunctionType)) or user_code.is_module(value)
    return is_code or issubclass(type(value), (str, bytes, PurePath, np.dtype)) or libraries.is_global_generator(value)


def _has_own_pickle(value: Any) -> bool:
    """Such a pickle may be slow or may lose something, as that of a model or a tensor does."""
    kind: Any = type(value)
    return kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__


def _is_plain_object(value: Any) -> bool:
    return not _has_own_pickle(value) and not hasattr(type(value), "__del__")


def _can_be_reduced(value: Any) -> bool:
    try:
        return not isinstance(value.__reduce_ex__(4), str)
    except Exception:
        return False


def _with_new_cells(kept: _Kept, values: dict[str, Any]) -> FunctionType:
    old, code = kept.function, kept.function.__code__
    pairs = zip(code.co_freevars, old.__closure__ or ())
    cells = [CellType(values[name]) if name in values else cell for name, cell in pairs]
    new = FunctionType(code, old.__globals__, old.__name__, old.__defaults__, tuple(cells))
    new.__kwdefaults__, new.__qualname__ = old.__kwdefaults__, old.__qualname__
    vars(new).update(vars(old))
    return new
