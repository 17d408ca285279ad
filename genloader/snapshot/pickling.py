"""Pickles the user's objects for another process, with their code and the globals that it names.

So a worker runs the code and the values that the program has now, whatever its files say. cloudpickle takes classes
apart. Functions are handled here, as all those of one module must share its globals, and must bring along only the
parts of other modules that they use. `rebuilding.py` is the receiving side.
"""

import functools
import importlib
import io
import marshal
import pickle
import sys
import threading
import uuid
from collections.abc import Collection, Iterable
from pathlib import PosixPath, WindowsPath
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import numpy as np

from genloader import user_code
from genloader.snapshot import libraries, rebuilding
from genloader.snapshot.digest import Digest
from genloader.snapshot.shared_data import LARGE_BYTES, packed_if_long, reduce_array

_FUNCTION_ATTRIBUTES = "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__"
_MODULE_ATTRIBUTES = "__name__", "__file__", "__package__", "__doc__"
_REGISTERING = threading.RLock()


class Pickled(NamedTuple):
    """A pickle, and the large buffers that were left out of it so that they can be shared."""

    body: Any
    buffers: list

    def load(self) -> Any:
        return pickle.loads(self.body, buffers=self.buffers)


def pickle_reply(value: Any, has_buffers: bool = True) -> Pickled:
    """In a worker. The classes that it was sent go back as the user's own."""
    return _Pickler(rebuilding.RECEIVED, has_buffers=has_buffers).pickled(value)


class Shipment:
    """What a pool's workers are sent: one job for all of them, and then requests."""

    def __init__(self) -> None:
        self._classes: set[type] = set()  # that were in the job
        # What only the items brought along, such as their own class.
        self._later_classes: dict[type, bytes] = {}
        self._later_code: dict[Any, tuple[Any, Digest]] = {}

    def pickle_job(self, job: Any, actors: tuple[type, ...]) -> Pickled:
        """`actors` are the base classes of sources and steps, whose long lists the workers share."""
        try:
            pickled = (pickler := _Pickler((), actors)).pickled(job)
        except (RecursionError, pickle.PicklingError):  # cloudpickle turns the first into the second.
            pickled = (pickler := _FlatPickler((), actors)).pickled(job)
        self._classes = pickler.sent
        return pickled

    def pickle_request(self, request: Any) -> Pickled:
        return _RequestPickler(self).pickled(request)

    def has_later_code_changed(self) -> bool:
        return any(Digest(definition) != digest for definition, digest in list(self._later_code.values()))

    def _note_later_code(self, key: Any, definition: Any) -> None:
        if key not in self._later_code:
            self._later_code[key] = definition, Digest(definition)


class _Namespace(NamedTuple):
    """The globals of a function, which arrive as a module."""

    variables: dict[str, Any]


class _Pickler(cloudpickle.Pickler):
    """The receiver has the `known` classes already."""

    def __init__(self, known: Collection[type], actors: tuple[type, ...] = (), has_buffers: bool = True) -> None:
        self._file, self._known, self._actors = io.BytesIO(), known, actors
        self._buffers: list[memoryview] = []
        self._namespaces: dict[int, _Namespace] = {}
        self.sent: set[type] = set()
        # cloudpickle's table is a ChainMap, and missing in that is much of the cost of pickling a small object.
        self.dispatch_table = dict(cloudpickle.Pickler.dispatch_table)
        keep = functools.partial(_keep_apart_if_large, self._buffers) if has_buffers else None
        super().__init__(self._file, 5, buffer_callback=keep)

    def pickled(self, value: Any) -> Pickled:
        self.dump(value)
        return Pickled(self._file.getvalue(), self._buffers)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is PosixPath or kind is WindowsPath:  # One string is quicker to send and rebuild than its parts.
            return kind, (str(value),)
        if issubclass(kind, np.ndarray):
            return reduce_array(value)
        if issubclass(kind, self._actors):
            return _reduce_actor(value)
        return libraries.reduce_for_worker(value) or self._reduce_code(value)

    def _reduce_code(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, type):
            return self._reduce_class(value)
        if kind is FunctionType:
            return self._reduce_function(value) if user_code.travels_by_value(value) else NotImplemented
        if kind is libraries.LruCache and user_code.travels_by_value(value):
            return rebuilding.new_lru_cache, (value.__wrapped__, value.cache_parameters())
        if kind is CodeType:  # cloudpickle would drop the name of its file, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if kind is CellType:  # The functions that share it fill it.
            return rebuilding.new_cell, ()
        if kind is _Namespace:
            return self._reduce_namespace(value.variables)
        if kind is user_code.PartOfModule:
            return self._reduce_namespace(vars(value.module))
        if user_code.is_module(value) and not user_code.is_library(namespace := user_code.namespace_of(value)):
            variables = self._addressed(user_code.variables_of(namespace))
            return *self._reduce_namespace(namespace), variables, None, None, rebuilding.assign
        return NotImplemented

    def _reduce_function(self, function: FunctionType) -> tuple:
        """Its annotations stay behind, as a worker would have to import whatever they name."""
        uses = user_code.uses_of(function)
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        attributes |= libraries.attributes_of(function)
        variables = self._addressed([*self._sent_with(function, uses.variables), *_own_variable(function)])
        arguments = function.__code__, self._namespace(function.__globals__), function.__closure__
        state = attributes, uses.cells, variables, uses.imports, uses.submodules
        return rebuilding.new_function, arguments, state, None, None, rebuilding.fill_function

    def _sent_with(self, function: FunctionType, variables: list[user_code.Global]) -> list[user_code.Global]:
        return variables

    def _reduce_class(self, kind: type) -> Any:
        if kind in self._known:
            return rebuilding.known_class, (rebuilding.TOKENS[kind],)
        with _REGISTERING:
            reduced = self._taken_apart(kind)
            if reduced is NotImplemented or len(reduced) < 6:
                return reduced
            token = _token_of(kind)
        make, arguments, members, _, _, fill = reduced
        if "__slots__" in vars(kind):  # cloudpickle would give its objects a `__dict__` instead.
            arguments = tuple(
                one | {"__slots__": vars(kind)["__slots__"]} if type(one) is dict else one for one in arguments
            )
        self.sent.add(kind)
        state = fill, members, self._addressed(_own_variable(kind))
        return (
            rebuilding.new_class,
            (token, kind.__qualname__, make, arguments),
            state,
            None,
            None,
            rebuilding.fill_class,
        )

    def _taken_apart(self, kind: type) -> Any:
        """cloudpickle's list of modules that go by value is global, so the class's is on it for this call alone."""
        name = kind.__module__
        if not user_code.is_users_module(name) or name in cloudpickle.list_registry_pickle_by_value():
            return super().reducer_override(kind)
        cloudpickle.register_pickle_by_value(sys.modules[name])
        try:
            return super().reducer_override(kind)
        finally:
            cloudpickle.unregister_pickle_by_value(sys.modules[name])

    def _reduce_namespace(self, variables: dict[str, Any]) -> tuple:
        if user_code.is_library(variables):
            return importlib.import_module, (variables["__name__"],)
        attributes = {name: variables[name] for name in _MODULE_ATTRIBUTES if name in variables}
        if "__path__" in variables:
            attributes["__path__"] = list(variables["__path__"])
        module = user_code.module_of(variables)
        package_name, _, own_name = variables.get("__name__", "").rpartition(".")
        package = user_code.namespace_of(sys.modules.get(package_name)) if module else {}
        is_in_package = bool(package) and package.get(own_name) is module
        header = rebuilding.ModuleHeader(id(variables), attributes, list(variables) if module else None, is_in_package)
        return rebuilding.module_for, (header, self._namespace(package) if package else None)

    def _namespace(self, variables: dict[str, Any]) -> _Namespace:
        """The same object each time, so that pickle sends it once."""
        return self._namespaces.setdefault(id(variables), _Namespace(variables))

    def _addressed(self, variables: Iterable[user_code.Global]) -> list[tuple]:
        return [(self._namespace(namespace), name, value) for namespace, name, value in variables]


class _FlatPickler(_Pickler):
    """For a program whose functions nest too deeply for pickle. Their globals follow the value, round by round.

    Special methods such as `__setstate__` still bring theirs along, as unpickling calls them.
    """

    def pickled(self, value: Any) -> Pickled:
        self._unsent: list[user_code.Global] = []
        return super().pickled(_Round(value, is_first=True))

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not _Round:
            return super().reducer_override(value)
        if value.is_first:
            return rebuilding.first_of, (value.content, _Round(None, is_first=False))
        variables, self._unsent = self._addressed(self._unsent), []
        return rebuilding.assign_after, (variables, _Round(None, is_first=False) if variables else None)

    def _sent_with(self, function: FunctionType, variables: list[user_code.Global]) -> list[user_code.Global]:
        if function.__name__.startswith("__"):
            return variables
        self._unsent += variables
        return []


class _Round(NamedTuple):
    content: Any
    is_first: bool


class _RequestPickler(_Pickler):
    def __init__(self, shipment: Shipment) -> None:
        super().__init__(shipment._classes)
        self._shipment = shipment

    def _reduce_class(self, kind: type) -> Any:
        """A class that was not in the job is pickled once, and goes along for the workers that lack it."""
        if kind in self._known or not user_code.is_users_module(kind.__module__):
            return super()._reduce_class(kind)
        later = self._shipment._later_classes
        if kind not in later:
            self._shipment._note_later_code(kind, kind)
            later[kind] = _Pickler(self._known, has_buffers=False).pickled(kind).body
        return rebuilding.known_class, (rebuilding.TOKENS[kind], later[kind])

    def _reduce_function(self, function: FunctionType) -> tuple:
        self._shipment._note_later_code(function.__code__, function)
        return super()._reduce_function(function)


def _keep_apart_if_large(buffers: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    """Gives whether pickle is to take the buffer in."""
    raw = buffer.raw()
    if raw.nbytes >= LARGE_BYTES:
        buffers.append(raw)
    return raw.nbytes < LARGE_BYTES


def _token_of(kind: type) -> str:
    token = rebuilding.TOKENS.setdefault(kind, uuid.uuid4().hex)
    rebuilding.CLASSES[token] = kind
    return token


def _own_variable(definition: Any) -> list[user_code.Global]:
    """The variable that holds a class or function in its module, so that a worker can pickle it by name too."""
    namespace = user_code.namespace_of(sys.modules.get(definition.__module__ or ""))
    is_there = namespace.get(definition.__qualname__) is definition and not user_code.is_library(namespace)
    return [user_code.Global(namespace, definition.__qualname__, definition)] if is_there else []


class _LeftInParent:
    """Stands for a built-in's items in a worker, which is sent only those that it is to read."""

    _ADVICE = "A worker process cannot call this source's items(). Keep what you need of them in __init__."

    def __iter__(self, *_: Any) -> NoReturn:
        raise RuntimeError(self._ADVICE)

    __len__ = __getitem__ = __iter__

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(self._ADVICE)


def _reduce_actor(actor: Any) -> Any:
    """A built-in names the attributes that hold its items in `_parent_only`, and may have `_state_for_workers`."""
    reduced: Any = actor.__reduce_ex__(5)
    if type(reduced) is not tuple or len(reduced) < 3 or type(reduced[2]) is not dict:
        return reduced
    kind, state = type(actor), reduced[2]
    items = [name for name in getattr(kind, "_parent_only", ()) if state.get(name) is not None]
    state = state | dict.fromkeys(items, _LeftInParent())
    if hasattr(kind, "_state_for_workers"):
        state = actor._state_for_workers(state)
    return *reduced[:2], {name: packed_if_long(value) for name, value in state.items()}, *reduced[3:]


def unpicklable_part(value: Any, name: str) -> str:
    """The name of the innermost attribute or variable within the value that cannot be pickled."""
    seen: set[int] = set()
    while True:
        seen.add(id(value))
        parts = ((label, part) for label, part in _named_parts(value, name).items() if id(part) not in seen)
        if not (found := next(((label, part) for label, part in parts if _fails_by_itself(part, seen)), None)):
            return name
        name, value = found


def _fails_by_itself(value: Any, holders: set[int]) -> bool:
    """Whether pickling fails for another reason than that the value refers back to one of its holders."""

    class Trial(_Pickler):
        def persistent_id(self, part: Any) -> int | None:
            return 0 if id(part) in holders else None

    try:
        Trial(()).pickled(value)
    except Exception as error:
        return not isinstance(error.__cause__ or error, RecursionError)
    return False


def _named_parts(value: Any, name: str) -> dict[str, Any]:
    kind = type(value)
    if kind is FunctionType:
        uses = user_code.uses_of(value)
        named = uses.cells | {one.name: one.value for one in uses.variables}
        return {f"{key}, which {value.__qualname__} uses,": part for key, part in named.items()}
    if kind in (MethodType, staticmethod, classmethod):
        return {name: value.__func__, f"{name}.__self__": getattr(value, "__self__", None)}
    if kind in (list, tuple, dict):
        return {f"{name}[{key!r}]": part for key, part in (value.items() if kind is dict else enumerate(value))}
    if issubclass(kind, type):
        members = {f"{value.__name__}.{key}": part for key, part in vars(value).items() if key[:2] != "__"}
        methods = {f"{value.__name__}.{key}": part for key, part in vars(value).items() if type(part) is FunctionType}
        return members | methods | {base.__name__: base for base in value.__bases__}
    if user_code.is_module(value):
        return {f"{value.__name__}.{one.name}": one.value for one in user_code.variables_of(vars(value))}
    if not (user_code.travels_by_value(kind) or user_code.is_ours(kind) or kind.__module__ in ("types", "argparse")):
        return {}
    attributes = getattr(value, "__dict__", {})
    return {f"{kind.__name__}.{key}": part for key, part in attributes.items()} | {kind.__name__: kind}
