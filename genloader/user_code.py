"""Tells the user's own code from installed libraries, and finds the globals that a function of it reads.

The user's code travels to workers by value and counts in a cache's key. A library is only ever named.
"""

import contextlib
import dis
import functools
import importlib.util
import itertools
import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple

_LIBRARY_FOLDERS = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_ATTRIBUTE_OPERATIONS = "LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"
_GLOBAL_LOADS = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"


def is_ours(definition: Any) -> bool:
    """Whether the class or function is genloader's own."""
    return is_our_module(definition.__module__)


def is_our_module(name: str | None) -> bool:
    return str(name).partition(".")[0] == "genloader"


def is_users_module(name: str | None) -> bool:
    """Whether the module is the main script, or a Python file that was not installed."""
    if name == "__main__":
        return True
    namespace = namespace_of(sys.modules.get(name or ""))
    file = namespace.get("__file__")
    if file is None and "." not in str(name):
        return _is_users_folder(namespace)
    if file is None:
        return "__path__" in namespace and is_users_module(str(name).partition(".")[0])
    return isinstance(file, str) and not is_our_module(name) and _is_users_file(file, str(name))


def _is_users_folder(package: dict[str, Any]) -> bool:
    """For a package that has no `__init__.py`."""
    files = [os.path.join(folder, "__init__.py") for folder in package.get("__path__", ())]
    return bool(files) and all(_is_users_file(file, package["__name__"]) for file in files)


@functools.cache
def _is_users_file(file: str, module: str) -> bool:
    path = Path(file).absolute()
    if path.suffix != ".py" or module.endswith("_pb2"):  # The classes that protobuf generates cannot be rebuilt.
        return False
    if any(map(path.is_relative_to, _LIBRARY_FOLDERS)) or {"site-packages", "dist-packages"} & set(path.parts):
        return False
    # `pip install --target` can put a library anywhere, but always with a record beside it.
    depth = module.count(".") + (path.stem == "__init__")
    return depth >= len(path.parents) or not _has_install_records(path.parents[depth])


@functools.cache
def _has_install_records(folder: Path) -> bool:
    return os.path.isdir(folder) and any(folder.glob("*.dist-info"))


def travels_by_value(definition: Any) -> bool:
    """Whether a class or function is the user's, or is one that no other process could find by its name."""
    return is_users_module(definition.__module__) or not is_found_by_name(definition)


def is_found_by_name(definition: Any) -> bool:
    found: Any = sys.modules.get(getattr(definition, "__module__", None) or "")
    for name in getattr(definition, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is definition


def members_of(kind: type) -> dict[str, Any]:
    """What a class does, without what Python adds to it, which varies with its version and with the class's use."""
    return {name: member for name, member in list(vars(kind).items()) if _is_written(name, member)}


def _is_written(name: str, member: Any) -> bool:
    if name.startswith("__") and name.endswith("__"):
        is_method = callable(member) or isinstance(member, classmethod | functools.partialmethod)
        is_added = type(member) is WrapperDescriptorType or name.startswith(("__annotate", "__pydantic"))
        return is_method and not is_added
    return name != "_abc_impl" and not is_made_with_class(member)


def is_made_with_class(member: Any) -> bool:
    """Whether it is the descriptor of a slot, or of a field of a ctypes structure."""
    return type(member).__name__ in ("member_descriptor", "getset_descriptor", "CField")


def namespace_of(module: Any) -> dict[str, Any]:
    """The module's attributes, without waking a module that loads on first use."""
    return object.__getattribute__(module, "__dict__") if is_module(module) else {}


def is_module(value: Any) -> bool:
    return issubclass(type(value), ModuleType)  # isinstance() would ask a proxy for its class


def module_of(namespace: dict[str, Any]) -> ModuleType | None:
    """The loaded module that has these very globals, if there is one."""
    module = sys.modules.get(namespace.get("__name__", ""))
    return module if namespace_of(module) is namespace else None


def is_library(namespace: dict[str, Any]) -> bool:
    return module_of(namespace) is not None and not is_users_module(namespace["__name__"])


@dataclass(frozen=True)
class PartOfModule:
    """Stands for a module of the user's, of which the code uses only the attributes that it names."""

    module: ModuleType


@dataclass(frozen=True)
class Collector:
    """Stands for a list or set that the code only adds to. What it holds cannot change a sample."""

    container: list | set


class Global(NamedTuple):
    """A variable of one of the user's modules."""

    namespace: dict[str, Any]
    name: str
    value: Any


class Uses(NamedTuple):
    """All that a function reads from outside itself, apart from its arguments."""

    variables: list[Global]
    cells: dict[str, Any]  # as `cells_of` gives them
    imports: list[PartOfModule]  # the user's modules that it imports as it runs
    submodules: list[str]  # of libraries. `PIL.Image` is no attribute of `PIL` until someone has imported it.


def uses_of(function: FunctionType, imports_modules: bool = False) -> Uses:
    """For `other.scale(x)`, the variables are `other` and `other.scale`, and not the rest of that module.

    A module that the code uses in any other way, as in `getattr(other, name)`, comes as itself and not as a
    `PartOfModule`. Whoever meets such a module must take all of `variables_of(module)`.

    A module of the user's that the function imports as it runs counts only once this process has it. With
    `imports_modules`, it is imported now.
    """
    namespace, code = function.__globals__, function.__code__
    walk = _Walk(cells_of(function))
    is_users = not is_library(namespace)
    for scope, name, attributes in _references_in(code):
        if scope == "closure" and name in walk.cells:
            walk.follow_cell(name, attributes)
        elif scope == "global" and is_users:
            walk.follow_global(namespace, (name, *attributes))
            if name in ("globals", "eval") and namespace.get("__name__") != "__main__":
                walk.variables |= {(id(namespace), one.name): one for one in variables_of(namespace)}
        elif scope == "import" and is_users:
            with contextlib.suppress(ImportError):  # A relative import may be there for another way to run the file.
                module = importlib.util.resolve_name(name, namespace.get("__package__"))
                if imports_modules:
                    _import_if_users(module, attributes)
                walk.follow_import(module, attributes)
    return Uses(list(walk.variables.values()), walk.cells, walk.imports, walk.submodules)


def _import_if_users(module: str, attributes: tuple[str, ...]) -> None:
    """Imports the module, and its submodules among the attributes. The function will report a failure when it runs."""
    top = module.partition(".")[0]
    with contextlib.suppress(Exception):
        if top not in sys.modules and (spec := importlib.util.find_spec(top)):
            folder = {"__name__": top, "__path__": spec.submodule_search_locations or ()}
            if _is_users_file(spec.origin, top) if spec.origin else _is_users_folder(folder):
                importlib.import_module(top)
        if is_users_module(top):
            found = importlib.import_module(module)
            for name in attributes:
                if name not in vars(found):
                    importlib.import_module(f"{found.__name__}.{name}")
                if not is_module(found := vars(found)[name]):
                    return


def variables_of(namespace: dict[str, Any]) -> list[Global]:
    """All of a module's own variables: not Python's, and not the libraries that it has imported."""
    return [
        Global(namespace, name, value)
        for name, value in list(namespace.items())
        if not name.startswith("__") and not (is_module(value) and is_library(namespace_of(value)))
    ]


def cells_of(function: FunctionType) -> dict[str, Any]:
    """The variables of the enclosing functions that it refers to, apart from those that have no value yet."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            values[name] = cell.cell_contents
    return values


class _Walk:
    """Follows dotted names through modules, and notes what they pass."""

    def __init__(self, cells: dict[str, Any]) -> None:
        self.cells, self._values_of_cells = dict(cells), cells
        self.variables: dict[tuple[int, str], Global] = {}
        self.imports: list[PartOfModule] = []
        self.submodules: list[str] = []
        self._cells_used_whole: set[str] = set()

    def follow_global(self, namespace: dict[str, Any], path: tuple[str, ...]) -> None:
        name, attributes = path[0], path[1:]
        if name not in namespace:
            name, attributes = "__getattr__", ()  # A module may make up its attributes.
        if name in namespace:
            key, value = (id(namespace), name), self._followed(namespace[name], attributes)
            if key not in self.variables or type(value) not in (PartOfModule, Collector):
                self.variables[key] = Global(namespace, name, value)

    def follow_cell(self, name: str, attributes: tuple[str, ...]) -> None:
        value = self._followed(self._values_of_cells[name], attributes)
        if name not in self._cells_used_whole:
            self.cells[name] = value
        if type(value) not in (PartOfModule, Collector):
            self._cells_used_whole.add(name)

    def follow_import(self, name: str, attributes: tuple[str, ...]) -> None:
        """A library that the function imports itself is left for it to import."""
        if is_users_module(name):
            module = sys.modules[name]
            self.imports.append(PartOfModule(module))
            for path in [attributes] if attributes else [(one.name,) for one in variables_of(vars(module))]:
                self.follow_global(vars(module), path)

    def _followed(self, value: Any, attributes: tuple[str, ...]) -> Any:
        if type(value) in (list, set) and attributes in [("append",), ("extend",), ("add",)]:
            return Collector(value)
        if not (is_module(value) and attributes):
            return value
        namespace = namespace_of(value)
        if not is_library(namespace):
            self.follow_global(namespace, attributes)
            return PartOfModule(value)
        name = f"{namespace['__name__']}.{attributes[0]}"
        if is_module(inner := namespace.get(attributes[0])) and inner is sys.modules.get(name):
            self.submodules.append(name)
            self._followed(inner, attributes[1:])
        return value


class _Reference(NamedTuple):
    scope: str  # "global", "closure" or "import"
    name: str
    attributes: tuple[str, ...]  # that the code takes from it, one from another


@functools.lru_cache(4096)
def _references_in(code: CodeType) -> tuple[_Reference, ...]:
    """Each dotted name that the code, or a function within it, loads from outside."""
    listings = [[one for one in dis.get_instructions(part) if one.opname != "EXTENDED_ARG"] for part in _nested(code)]
    imported = {variable: target for listing in listings for variable, target in _imports_in(listing)}
    found: list[_Reference] = []
    for listing in listings:
        for operation, name, attributes in _loads_in(listing):
            if name in imported:
                found.append(imported[name]._replace(attributes=imported[name].attributes + attributes))
            if operation in _GLOBAL_LOADS:
                found.append(_Reference("global", name, attributes))
            elif "DEREF" in operation:
                found.append(_Reference("closure", name, attributes))
    return tuple(dict.fromkeys(found))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _loads_in(listing: list[dis.Instruction]) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    """Each variable that is loaded, with the operation that loads it and the attributes that follow."""
    for at, instruction in enumerate(listing):
        operation = instruction.opname
        if operation in _GLOBAL_LOADS or "LOAD_FAST" in operation or ("LOAD" in operation and "DEREF" in operation):
            following = (listing[later] for later in range(at + 1, len(listing)))
            attributes = itertools.takewhile(lambda one: one.opname in _ATTRIBUTE_OPERATIONS, following)
            # From Python 3.13, one instruction may act on two variables.
            *first, last = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
            if first and operation.startswith("LOAD"):
                yield operation, first[0], ()
            yield operation, last, tuple(one.argval for one in attributes)


def _imports_in(listing: list[dis.Instruction]) -> Iterator[tuple[str, _Reference]]:
    """Each variable that an import statement assigns, with what it then holds."""
    for at, instruction in enumerate(listing):
        if instruction.opname == "IMPORT_NAME":
            level, members = listing[at - 2].argval, listing[at - 1].argval
            module = "." * level + instruction.argval if members else instruction.argval.partition(".")[0]
            attributes: tuple[str, ...] = ()
        elif instruction.opname == "IMPORT_FROM":
            attributes = (instruction.argval,) if members else (*attributes, instruction.argval)
        elif instruction.opname.startswith("STORE") and listing[at - 1].opname.startswith("IMPORT"):
            variable = instruction.argval[0] if isinstance(instruction.argval, tuple) else instruction.argval
            yield variable, _Reference("import", module, attributes)
