"""Builds the user's modules and functions in a worker, from what `pickling.py` has sent.

A module is built from its variables, and its file is not run. It stands in `sys.modules`, so an import finds it.
"""

import builtins
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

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


def assign(module: ModuleType, name: str, value: Any) -> None:
    """A variable that the worker has already stays, as `setup()` may have assigned it."""
    vars(module).setdefault(name, value)


def first_of(value: Any, *_: Any) -> Any:
    """The other arguments are there for what unpickling them does."""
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
    attributes, cells, submodules, *_ = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        if name in cells:
            cell.cell_contents = cells[name]
    for name in submodules:
        importlib.import_module(name)


def new_lru_cache(function: Callable, parameters: dict[str, Any]) -> Callable:
    return functools.lru_cache(**parameters)(function)


def new_cell() -> CellType:
    return CellType()
