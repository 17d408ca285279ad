"""Pickles the user's objects for another process, with their code and the globals that it names.

So a worker runs the code and the values that the program has now, whatever its files say. All the functions of one
module share its globals, and bring along only the parts of other modules that they use. `rebuilding.py` is the
receiving side, and `classes.py` has both sides for classes. cloudpickle adds small things such as properties.
"""

import enum
import functools
import importlib
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Collection, Iterable
from pathlib import PosixPath, WindowsPath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import numpy as np

from genloader import user_code
from genloader.snapshot import classes, libraries, rebuilding
from genloader.snapshot.digest import Digest
from genloader.snapshot.shared_data import LARGE_BYTES, packed_if_long, reduce_array

_FUNCTION_ATTRIBUTES = "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__"
_MODULE_ATTRIBUTES = "__name__", "__file__", "__package__", "__doc__"


class Pickled(NamedTuple):
    """A pickle, and the large buffers that were left out of it so that they can be shared."""

    body: Any
    buffers: list

    def load(self) -> Any:
        return pickle.loads(self.body, buffers=self.buffers)


def pickle_reply(value: Any, has_buffers: bool = True) -> Pickled:
    return _ReplyPickler(classes.RECEIVED, has_buffers=has_buffers).pickled(value)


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


class _Call(NamedTuple):
    """The receiver calls the function as soon as it has read the arguments, and holds the result in this place."""

    function: Callable
    arguments: tuple


class _Later(NamedTuple):
    """Stands for what the function returns when pickle gets to this place."""

    function: Callable[[], Any]


class _Pickler(cloudpickle.Pickler):
    """The receiver has the `known` classes already."""

    def __init__(self, known: Collection[type], actors: tuple[type, ...] = (), has_buffers: bool = True) -> None:
        self._file, self._known, self._actors = io.BytesIO(), known, actors
        self._buffers: list[memoryview] = []
        self._namespaces: dict[int, _Namespace] = {}
        self._waiting: list[list[user_code.Global]] = []  # for each class that has yet to be filled
        self.sent: set[type] = set()
        # cloudpickle's table is a ChainMap, and missing in that is much of the cost of pickling a small object.
        self.dispatch_table: dict[type, Callable] = {}
        for table in reversed(cloudpickle.Pickler.dispatch_table.maps):  # dict() would look each key up in the chain.
            self.dispatch_table |= table
        keep = functools.partial(_keep_apart_if_large, self._buffers) if has_buffers else None
        super().__init__(self._file, 5, buffer_callback=keep)

    def pickled(self, value: Any) -> Pickled:
        self.dump(value)
        return Pickled(self._file.getvalue(), self._buffers)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is PosixPath or kind is WindowsPath:  # One string is quicker to send and rebuild than its parts.
            return kind, (str(value),)
        if kind is _Call:
            return tuple(value)
        if kind is _Later:
            return rebuilding.first_of, (value.function(),)
        if issubclass(kind, np.ndarray):
            return reduce_array(value)
        if issubclass(kind, self._actors):
            return _reduce_actor(value)
        reduced = libraries.reduce_for_worker(value) or self._reduce_code(value)
        if reduced is NotImplemented and kind not in self.dispatch_table:
            return libraries.reduce_delegating(value) or NotImplemented
        return reduced

    def _reduce_code(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, type):
            return self._reduce_class(value)
        if issubclass(kind, enum.Enum) and self._is_sent_by_value(kind):
            make, arguments, attributes = classes.reduce_member(value)
            return make, arguments, None if kind in self._known else attributes, None, None, libraries.set_attributes
        if kind is FunctionType:
            return self._reduce_function(value) if self._is_sent_by_value(value) else NotImplemented
        if kind is libraries.LruCache and self._is_sent_by_value(value):
            return rebuilding.new_lru_cache, (value.__wrapped__, value.cache_parameters())
        if kind is CodeType:  # cloudpickle would drop the name of its file, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if kind is CellType:  # The functions that share it fill it.
            return rebuilding.new_cell, ()
        if kind is _Namespace:
            return self._reduce_namespace(value.variables)
        if kind is user_code.PartOfModule:
            return self._reduce_namespace(vars(value.module))
        if kind is user_code.Collector:
            return rebuilding.first_of, (value.container,)
        if user_code.is_module(value) and not user_code.is_library(namespace := user_code.namespace_of(value)):
            variables = self._assignments(user_code.variables_of(namespace))
            return *self._reduce_namespace(namespace), variables, None, None, rebuilding.first_of
        return NotImplemented

    def _is_sent_by_value(self, definition: Any) -> bool:
        return user_code.travels_by_value(definition)

    def _reduce_function(self, function: FunctionType) -> tuple:
        """Its annotations stay behind, as a worker would have to import whatever they name."""
        uses = user_code.uses_of(function)
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        attributes |= libraries.attributes_of(function)
        variables = self._assignments([*self._sent_with(function, uses.variables), *_own_variable(function)])
        arguments = function.__code__, self._namespace(function.__globals__), function.__closure__
        state = attributes, uses.cells, uses.submodules, variables, uses.imports
        return rebuilding.new_function, arguments, state, None, None, rebuilding.fill_function

    def _sent_with(self, function: FunctionType, variables: list[user_code.Global]) -> list[user_code.Global]:
        """The globals of a method follow its class, as an object of that class among them needs the class whole."""
        if not self._waiting:
            return variables
        self._waiting[-1] += variables
        return []

    def _reduce_class(self, kind: type) -> Any:
        if kind in self._known:
            return classes.known_class, (classes.token_of(kind),)
        if not self._is_sent_by_value(kind) or type(kind).__module__ == "_ctypes":  # C code lays its structures out.
            return NotImplemented
        if not classes.is_written_in_python(kind):
            return super().reducer_override(kind)
        self.sent.add(kind)
        self._waiting.append(_own_variable(kind))
        filling = _Call(classes.fill_class, (kind, *classes.contents_of(kind)))
        variables = _Later(lambda: self._assignments(self._waiting.pop()))
        return classes.new_class, classes.outline_of(kind), (filling, variables), None, None, rebuilding.first_of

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

    def _assignments(self, variables: Iterable[user_code.Global]) -> list[_Call]:
        """Objects come last, as their `__setstate__` may need the other variables."""
        ordered = sorted(variables, key=lambda variable: _is_an_object(variable.value))
        return [_Call(rebuilding.assign, (self._namespace(one.namespace), one.name, one.value)) for one in ordered]


class _FlatPickler(_Pickler):
    """For a program whose functions nest too deeply for pickle. Their globals follow the value, round by round.

    Special methods such as `__setstate__` still bring theirs along, as unpickling calls them.
    """

    def pickled(self, value: Any) -> Pickled:
        self._unsent: list[user_code.Global] = []
        return super().pickled(_Call(rebuilding.first_of, (value, _Later(self._next_round))))

    def _next_round(self) -> tuple | None:
        variables, self._unsent = self._unsent, []
        return (self._assignments(variables), _Later(self._next_round)) if variables else None

    def _sent_with(self, function: FunctionType, variables: list[user_code.Global]) -> list[user_code.Global]:
        if function.__name__.startswith("__"):
            return super()._sent_with(function, variables)
        self._unsent += variables
        return []


class _ReplyPickler(_Pickler):
    """In a worker. The classes that it was sent go back as the user's own, and the user's modules go by name."""

    def _is_sent_by_value(self, definition: Any) -> bool:
        return not user_code.is_found_by_name(definition)

    def _reduce_namespace(self, variables: dict[str, Any]) -> tuple:
        if user_code.module_of(variables):
            return importlib.import_module, (variables["__name__"],)
        return super()._reduce_namespace(variables)

    def _assignments(self, variables: Iterable[user_code.Global]) -> list[_Call]:
        return super()._assignments(one for one in variables if not user_code.module_of(one.namespace))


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
        return classes.known_class, (classes.token_of(kind), later[kind])

    def _reduce_function(self, function: FunctionType) -> tuple:
        self._shipment._note_later_code(function.__code__, function)
        return super()._reduce_function(function)


def _keep_apart_if_large(buffers: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    """Gives whether pickle is to take the buffer in."""
    raw = buffer.raw()
    if raw.nbytes >= LARGE_BYTES:
        buffers.append(raw)
    return raw.nbytes < LARGE_BYTES


def _is_an_object(value: Any) -> bool:
    return not issubclass(type(value), (type, FunctionType, ModuleType, user_code.PartOfModule, str, int, float))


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
    reduced: Any = libraries.reduce_delegating(actor) or actor.__reduce_ex__(5)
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
    seen: dict[int, Any] = {}  # It holds the values, so that no other takes one of their addresses.
    while True:
        seen[id(value)] = value
        parts = ((label, part) for label, part in _named_parts(value, name).items() if id(part) not in seen)
        if not (found := next(((label, part) for label, part in parts if _fails_by_itself(part, seen)), None)):
            return name
        name, value = found


def _fails_by_itself(value: Any, holders: Collection[int]) -> bool:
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
