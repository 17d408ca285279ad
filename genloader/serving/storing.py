"""A recipe as JSON: version 1 of the saved preprocessor. docs/formats.md lays it out.

A file can name two kinds of code. One is a built-in step or a part of a recipe, which is made by its constructor. The
other is a function or class of a module that the caller has listed. Nothing else is imported or called.
"""

import base64
import dataclasses
import functools
import inspect
import json
import math
import os
import pickle
import re
import sys
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

import numpy as np

import genloader.transforms
from genloader.config.registry import import_entry, name_of_module
from genloader.errors import brief
from genloader.pipeline.functions import FlatMap, Map
from genloader.pipeline.generators import FromGenerator
from genloader.serving import readers
from genloader.serving.recipe import PassedOver, Recipe, StandIn
from genloader.sources.records.remote import without_secrets
from genloader.spec.field import Field
from genloader.spec.layout import Layout
from genloader.spec.signature import Slot
from genloader.user_code import is_ours, is_users_module

VERSION = 1
FILE_NAME = "preprocessor.json"

_FORMAT = "genloader preprocessor"
_MOST_ARRAY_BYTES = 64 << 20
_BUILT_INS: dict[str, Any] = {name: getattr(genloader.transforms, name) for name in genloader.transforms.__all__}
_BUILT_INS |= {kind.__name__: kind for kind in (Map, FlatMap, FromGenerator, Recipe, StandIn, PassedOver)}
_BUILT_INS |= {kind.__name__: kind for kind in (*readers.READERS, *readers.FORMATS)}
del _BUILT_INS["Albumentations"]  # It holds another library's objects.

_SECRET_NAME = re.compile(r"_*(.*_)?(password|passwd|secret|credentials?|(api|access|secret)_?key|(auth|access)_token)")
_LEAVE_IT_OUT = "Make it in setup(), or leave it out in __getstate__"


def text_of(recipe: Recipe) -> tuple[str, dict[str, ModuleType]]:
    """The file's text, and the modules that it names."""
    writer = _Writer()
    stored = {"format": _FORMAT, "version": VERSION, "recipe": writer.stored(recipe, "The pipe")}
    return json.dumps(stored | {"imports": sorted(writer.modules)}, indent=1, allow_nan=False), writer.modules


def write(folder: Path, text: str) -> None:
    """Replaces the file whole, so that a failed save leaves the earlier one."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{FILE_NAME}.{uuid.uuid4().hex}.partial"
    try:
        draft.write_text(text, encoding="ascii")
        draft.replace(folder / FILE_NAME)
    finally:
        draft.unlink(missing_ok=True)


def modules_of(imports: Iterable[str | os.PathLike | ModuleType]) -> dict[str, ModuleType]:
    if isinstance(imports, str | os.PathLike | ModuleType):
        imports = [imports]
    return dict(
        (name_of_module(one), one) if isinstance(one, ModuleType) else import_entry(os.fspath(one), Path.cwd())
        for one in imports
    )


def recipe_in(text: str | bytes, modules: Mapping[str, ModuleType], origin: str) -> Recipe:
    """`origin` names the file in errors."""
    try:
        stored = json.loads(text)
        if stored["format"] != _FORMAT:
            raise KeyError("format")
        if stored["version"] != VERSION:
            raise _Refused(f"it has version {brief(stored['version'])}, but this genloader reads only {VERSION}")
        if unlisted := [name for name in stored["imports"] if name not in modules]:
            raise _not_listed(unlisted)
        if not isinstance(recipe := _Loader(modules).value(stored["recipe"]), Recipe):
            raise KeyError("recipe")
    except _Refused as error:
        raise ValueError(f"{origin} cannot be loaded: {error}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{origin} is damaged, or is no saved preprocessor: {brief(error)}.") from error
    return recipe


class _Refused(Exception):
    """The file is sound, but may not be loaded."""


def _not_listed(modules: list[str]) -> _Refused:
    return _Refused(f"it uses code from {brief(modules)}. If you trust the file, list that in imports=")


class _Writer:
    """Lists and plain values stand for themselves. Anything else is a dict whose one key says what it is."""

    def __init__(self) -> None:
        self.modules: dict[str, ModuleType] = {}
        self._open: set[int] = set()

    def stored(self, value: Any, place: str) -> Any:
        if isinstance(value, str | PurePath) and _has_credential(str(value)):
            raise ValueError(f"{place} holds a URL with a credential, which is never saved. {_LEAVE_IT_OUT}.")
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if id(value) in self._open:
            raise TypeError(f"{place} cannot be saved, as it holds itself. {_LEAVE_IT_OUT}.")
        self._open.add(id(value))
        try:
            return self._composed(value, place)
        finally:
            self._open.remove(id(value))

    def _composed(self, value: Any, place: str) -> Any:
        kind = type(value)
        if kind is list:
            return [self.stored(part, place) for part in value]
        if kind in (tuple, set, frozenset):
            return {kind.__name__: self.stored(list(value) if kind is tuple else sorted(value, key=repr), place)}
        if kind is dict:
            return {"dict": [[self.stored(key, place), self._named(key, part, place)] for key, part in value.items()]}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, PurePath):
            return {"path": str(value)}
        if isinstance(value, np.ndarray | np.generic):
            return self._array(value, place)
        if kind is Field:
            pad = value.pad if value.states_pad else None
            return {"field": self.stored([list(value.shape), value.dtype, pad, dict(value.meta)], place)}
        if kind is functools.partial:
            return {"partial": self.stored([value.func, list(value.args), value.keywords], place)}
        if inspect.isroutine(value) or isinstance(value, type | np.ufunc):
            return {"code": self._name_of(value, place)}
        if _BUILT_INS.get(kind.__name__) is kind:
            return {"built-in": [kind.__name__, self._attributes(_arguments_of(value), kind.__name__)]}
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return {"named tuple": [self._name_of(kind, place), self.stored(list(value), place)]}
        return self._users_object(value, place)

    def _array(self, value: Any, place: str) -> Any:
        if isinstance(value, np.str_):
            return self.stored(str(value), place)
        if value.nbytes > _MOST_ARRAY_BYTES or value.dtype.kind not in "biufcOSU":
            raise TypeError(f"{place} is a large or unusual array, which cannot be saved. {_LEAVE_IT_OUT}.")
        little = value.dtype.newbyteorder("<")
        content = value.ravel().tolist() if value.dtype == object else np.asarray(value, little).tobytes()
        return {"array": [little.str, list(value.shape), self.stored(content, place)]}

    def _users_object(self, value: Any, place: str) -> Any:
        """It is its class and its attributes. What `output_signature` has worked out will be worked out again."""
        kind = type(value)
        is_plain = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__new__ is object.__new__
        is_own = is_users_module(kind.__module__) or hasattr(kind, "output_signature") or hasattr(kind, "signature")
        if is_ours(kind) or not (is_plain and is_own) or not isinstance(state := value.__getstate__() or {}, dict):
            raise TypeError(f"{place} is a {kind.__name__}, which cannot be saved. {_LEAVE_IT_OUT}.")
        is_step = hasattr(kind, "output_signature")
        kept = {name: part for name, part in state.items() if not (is_step and isinstance(part, Slot | Layout))}
        return {"object": [self._name_of(kind, place), self._attributes(kept, kind.__name__)]}

    def _attributes(self, attributes: Mapping[str, Any], owner: str) -> dict[str, Any]:
        return {name: self._named(name, part, f"{owner}.{name}") for name, part in attributes.items()}

    def _named(self, name: Any, value: Any, place: str) -> Any:
        if name == "storage_options":
            return None
        if isinstance(name, str) and isinstance(value, str | bytes) and value and _SECRET_NAME.fullmatch(name.lower()):
            raise ValueError(f"{place} holds a credential, which is never saved. {_LEAVE_IT_OUT}.")
        return self.stored(value, place)

    def _name_of(self, code: Any, place: str) -> list[str]:
        name = getattr(code, "__qualname__", None) or code.__name__
        module = sys.modules.get(pickle.whichmodule(code, name) if "<" not in name else "")  # type: ignore[attr-defined]
        if isinstance(code, np.ufunc) and getattr(np, name, None) is code:
            module = np  # Before NumPy 2.2, such a function does not know its public module.
        if module is None or _defined_in(module, name) is not code:
            raise TypeError(
                f"{place} is {brief(name)}, which cannot be saved, as it has no name to be imported by. Define it with "
                "def or class, at the top of a module."
            )
        self.modules[name_of_module(module)] = module
        return [name_of_module(module), name]


def _has_credential(text: str) -> bool:
    return "://" in text and without_secrets(text) != text


def _arguments_of(built_in: Any) -> dict[str, Any]:
    """The arguments that would make it again. The items of a generator are the training data, and stay behind."""
    if dataclasses.is_dataclass(built_in):
        return {field.name: getattr(built_in, field.name) for field in dataclasses.fields(built_in)}
    names = inspect.signature(type(built_in)).parameters
    arguments = {name: getattr(built_in, name) for name in names if name != "items"}
    return arguments | {"items": None if built_in._is_serial else []} if "items" in names else arguments


def _defined_in(module: ModuleType, name: str) -> Any:
    """The function or class of this name, unless the module has only imported it. Else None."""
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None) if found is module or isinstance(found, type) else None
    is_code = inspect.isroutine(found) or isinstance(found, type | np.ufunc)
    owner = getattr(found, "__module__", module.__name__ if isinstance(found, np.ufunc) else None)
    return found if is_code and owner == module.__name__ else None


class _Loader:
    def __init__(self, modules: Mapping[str, ModuleType]) -> None:
        self._modules = modules

    def value(self, stored: Any) -> Any:
        if isinstance(stored, list):
            return list(map(self.value, stored))
        if not isinstance(stored, dict):
            return stored
        ((kind, content),) = stored.items()
        if kind == "built-in":
            return _BUILT_INS[content[0]](**self._attributes(content[1]))
        if kind == "code":
            return self._code(content)
        if kind == "object":
            return self._object(self._code(content[0]), self._attributes(content[1]))
        if kind == "named tuple":
            return tuple.__new__(self._code(content[0]), self.value(content[1]))
        return _MAKERS[kind](self.value(content))

    def _attributes(self, stored: dict[str, Any]) -> dict[str, Any]:
        return {name: self.value(part) for name, part in stored.items()}

    def _code(self, names: list[str]) -> Any:
        module, name = names
        if module not in self._modules:
            raise _not_listed([module])
        if (code := _defined_in(self._modules[module], name)) is None:
            raise _Refused(f"{brief(module)} defines no function or class {brief(name)}")
        return code

    @staticmethod
    def _object(kind: type, state: dict[str, Any]) -> Any:
        made: Any = object.__new__(kind)
        getattr(made, "__setstate__", vars(made).update)(state)
        return made


def _array(parts: list) -> Any:
    dtype, shape, content = parts
    if np.dtype(dtype).hasobject:
        return np.fromiter(content, object).reshape(shape)
    return np.frombuffer(content, dtype).reshape(shape).copy()[()]


_MAKERS: dict[str, Any] = {
    **{kind.__name__: kind for kind in (tuple, set, frozenset, dict, float)},
    "bytes": base64.b64decode,
    "path": Path,
    "array": _array,
    "field": lambda parts: Field(*parts[:3], meta=parts[3]),
    "partial": lambda parts: functools.partial(parts[0], *parts[1], **parts[2]),
}
