"""Finds the variables that a source's samples may depend on, and tells them from those that it changes itself."""

import contextlib
import dis
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from genloader.bytecode import nested_code, written_by
from genloader.caching.built_ins import built_in_of, keyed_attributes
from genloader.caching.definitions import is_users
from genloader.pipeline.source import Source
from genloader.pipeline.transform import Transform
from genloader.user_code import is_users_module

_CALLED = "items count setup sample sample_many generate apply apply_many __call__ __getitem__ __iter__"


class Variable(NamedTuple):
    owner: Any  # the class, code or module that has it
    label: str
    get: Callable[[], Any]


class Reach:
    """Follows the user's code from the methods that a loader calls, by the names in it.

    Attributes:
        written: The names that this code assigns to or changes in place, such as a counter's or what `setup()` loads.
        constants: The attributes that it reads from the classes of sources and transforms.
    """

    def __init__(self, values: Iterable[Any]) -> None:
        self.written: set[str] = set()
        self._read = set(_CALLED.split())
        self._met: dict[int, Any] = {}
        self._found: dict[tuple[int, str], Variable] = {}
        self._actors: list[Any] = []
        self._namespaces: list[type | ModuleType] = []
        self._waiting: list[FunctionType] = []
        for value in values:
            self._meet(value)
        known = None
        while known != (known := (len(self._met), len(self._read))):
            self._follow_names()
        self.constants = [
            (kind, name)
            for kind in self._namespaces
            if isinstance(kind, type) and issubclass(kind, Source | Transform)
            for name in sorted(vars(kind).keys() & self._read - self.written)
        ]

    def variables(self) -> Iterator[Variable]:
        yield from (variable for (_, name), variable in self._found.items() if name not in self.written)
        for actor in self._actors:  # a new attribute may hide the class's
            absent = self._read - self.written - vars(actor).keys()
            label = f"The set of attributes of {type(actor).__name__}"
            yield Variable(type(actor), label, functools.partial(_present, absent, actor))

    def _meet(self, value: Any) -> None:
        kind = type(value)
        if kind in (dict, list, str, int, float) or id(value) in self._met:
            return
        self._met[id(value)] = value
        if kind is FunctionType:
            self._waiting.append(value)
        elif issubclass(kind, type):
            self._namespaces += [value] if is_users(value) else []
            for base in value.__bases__:
                self._meet(base)
        elif issubclass(kind, ModuleType):
            self._namespaces += [value] if is_users_module(value.__name__) else []
        elif kind is MethodType:
            self._read.add(value.__name__)
            self._meet(value.__self__)
        elif kind is functools.cached_property:
            self.written.add(value.attrname)
        else:
            self._meet(kind)
        if issubclass(kind, Source | Transform):
            self._actors.append(value)
            for name in _attributes(value):
                get = functools.partial(getattr, value, name, None)
                self._add(value, name, Variable(kind, f"{kind.__name__}.{name}", get))
        elif issubclass(kind, property | functools.cached_property | functools.partial | staticmethod | classmethod):
            self._meet(next(filter(None, (getattr(value, name, None) for name in ("fget", "func", "__func__"))), None))
        elif callable(value):
            self._meet(inspect.getattr_static(value, "__wrapped__", None))

    def _add(self, holder: Any, name: str, variable: Variable) -> None:
        self._found.setdefault((id(holder), name), variable)
        self._meet(variable.get())

    def _follow_names(self) -> None:
        for space in list(self._namespaces):
            for name in vars(space).keys() & self._read:
                self._add(space, name, Variable(space, f"{space.__name__}.{name}", _getter(vars(space), name)))
        modules = {space.__module__ for space in self._namespaces if isinstance(space, type)}
        waiting, self._waiting = self._waiting, []
        for function in waiting:
            scope, _, name = function.__qualname__.rpartition(".")
            module = function.__globals__.get("__name__", "")
            if scope and not scope.endswith(">") and name.isidentifier() and name not in self._read:
                self._waiting.append(function)  # a method, such as a setter, that nothing has called so far
            elif module in modules or is_users_module(module):
                self._enter(function, module)

    def _enter(self, function: FunctionType, module: str) -> None:
        code, uses = function.__code__, f"which {function.__qualname__} uses,"
        for part in nested_code(code):
            self._read.update(part.co_names, (text for text in part.co_consts if type(text) is str))
            steps = list(dis.get_instructions(part))
            self.written |= written_by(part, code.co_freevars)
            for name in {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & function.__globals__.keys():
                label = f"The global {name}, {uses}"
                self._add(function.__globals__, name, Variable(module, label, _getter(function.__globals__, name)))
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            self._add(cell, name, Variable(code, f"The variable {name}, {uses}", functools.partial(_content, cell)))
        for name, default in _defaults(code, function):
            self._add(function, name, Variable(code, f"The default of {name}, {uses}", _getter({name: default}, name)))


def _attributes(actor: Any) -> list[str]:
    """Those that are in the key, so that `__getstate__` leaves one out of both."""
    state = vars(actor)
    with contextlib.suppress(Exception):
        given = actor.__getstate__()
        parts = given if isinstance(given, tuple) else (given,)  # two, if it has slots
        state = {name: part for some in parts for name, part in (some or {}).items() if part is getattr(actor, name)}
    return keyed_attributes(actor, state) if built_in_of(actor) else list(state)


def _defaults(code: CodeType, function: FunctionType) -> list[tuple[str, Any]]:
    positional = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()))
    return [*positional, *(function.__kwdefaults__ or {}).items()]


def _getter(namespace: Any, name: str) -> Callable[[], Any]:
    return functools.partial(namespace.get, name)


def _present(names: set[str], actor: Any) -> str:
    return " ".join(sorted(names.intersection(vars(actor))))


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
