"""Builds the user's modules, functions and classes in a worker, from what `pickling.py` has sent.

A module is built from its variables, and its file is not run. It stands in `sys.modules`, so an import finds it.
"""

import builtins
import functools
import importlib
import importlib.util
import pickle
import sys
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

# A class has the same token in the user's process and in its workers, so an object keeps its class in both directions.
TOKENS: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
CLASSES: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()

RECEIVED: set[type] = set()  # the classes that this process was sent
_complete: set[type] = set()
_modules: dict[int, "_ReceivedModule"] = {}  # by the address of the original's namespace


class ModuleHeader(NamedTuple):
    """What a worker needs to know of a module besides its variables."""

    address: int
    attributes: dict[str, Any]  # such as `__name__` and `__file__`
    names: list[str] | None  # of all its variables. None if it is not in `sys.modules`.
    is_in_package: bool  # its package has it as an attribute


class _ReceivedModule(ModuleType):
    """It has the variables that the code names. If it is asked for another, as by `pickle.load`, it runs its file."""

    __slots__ = ("_names_in_file",)

    def __getattr__(self, name: str) -> Any:
        if name not in self._names_in_file:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        self._names_in_file: frozenset[str] = frozenset()
        received = dict(vars(self))
        try:
            self.__spec__.loader.exec_module(self)  # type: ignore[union-attr]
        finally:
            vars(self).update(received)
        return getattr(self, name)


def module_for(header: ModuleHeader, package: ModuleType | None) -> ModuleType:
    if header.address in _modules:
        return _modules[header.address]
    name, file = header.attributes.get("__name__", ""), header.attributes.get("__file__")
    module = _modules[header.address] = _ReceivedModule(name)
    module._names_in_file = frozenset()
    vars(module).update(header.attributes, __builtins__=builtins)
    if header.names is not None:
        sys.modules[name] = module
        if file and name != "__main__":  # A script is never run again, as it may have no main guard.
            folders = header.attributes.get("__path__")
            module.__spec__ = importlib.util.spec_from_file_location(name, file, submodule_search_locations=folders)
            module._names_in_file = frozenset([*header.names, "__all__"])  # `import *` asks for that name first
        if header.is_in_package:
            setattr(package, name.rpartition(".")[2], module)
    return module


def assign(_: Any, variables: list[tuple[ModuleType, str, Any]]) -> None:
    """A variable that the worker has already stays, as `setup()` may have assigned it."""
    for module, name, value in variables:
        vars(module).setdefault(name, value)


def assign_after(variables: list[tuple[ModuleType, str, Any]], _: Any) -> None:
    assign(None, variables)


def first_of(value: Any, _: Any) -> Any:
    return value


def release_variables() -> None:
    """At exit. A module and its functions form a reference cycle, which would keep its open files from closing."""
    for module in _modules.values():
        for name, value in list(vars(module).items()):
            if not (name.startswith("__") or callable(value) or isinstance(value, ModuleType)):
                vars(module)[name] = None


def new_function(code: CodeType, module: ModuleType, cells: tuple[CellType, ...]) -> FunctionType:
    return FunctionType(code, vars(module), None, None, cells)


def fill_function(function: FunctionType, state: tuple) -> None:
    attributes, cells, variables, _, submodules = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        if name in cells:
            cell.cell_contents = cells[name]
    assign(None, variables)
    for name in submodules:
        importlib.import_module(name)


def new_lru_cache(function: Callable, parameters: dict[str, Any]) -> Callable:
    return functools.lru_cache(**parameters)(function)


def new_cell() -> CellType:
    return CellType()


def new_class(token: str, qualified_name: str, make: Callable[..., type], arguments: tuple) -> type:
    if token not in CLASSES:
        kind = CLASSES[token] = make(*arguments)
        kind.__qualname__, TOKENS[kind] = qualified_name, token
        RECEIVED.add(kind)
    return CLASSES[token]


def fill_class(kind: type, state: tuple) -> None:
    fill, members, variables = state
    if kind in RECEIVED and kind not in _complete:
        _complete.add(kind)
        fill(kind, members)
        assign(None, variables)


def known_class(token: str, pickled: bytes | None = None) -> type:
    """The class that has this token. If this process has not been sent it yet, `pickled` holds it."""
    return CLASSES[token] if pickled is None or token in CLASSES else pickle.loads(pickled)
