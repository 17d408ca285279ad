"""What `type:` can name, and the arguments that each takes: built-ins, registered classes and installed plug-ins."""

import contextlib
import importlib.metadata
import inspect
import re
import typing
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import genloader.samplers
import genloader.sources
import genloader.transforms
from genloader.arguments import whole
from genloader.caching import cache
from genloader.config.registry import REGISTERED
from genloader.errors import brief
from genloader.pipeline.functions import Filter, FlatMap, Map
from genloader.pipeline.generators import FromGenerator
from genloader.pipeline.mixing import mix
from genloader.pipeline.sampler import Sampler
from genloader.pipeline.source import Source
from genloader.pipeline.splitting import By, folds, subset
from genloader.pipeline.transform import Transform
from genloader.spec.field import Field

Parameter = inspect.Parameter

_PLUGIN_GROUP = "genloader.plugins"

LOADED_PLUGINS: dict[str, type] = {}
_PLUGIN_CLASSES: dict[tuple[str, str], type] = {}  # all that importing a plug-in has registered, by package and name


class CacheStep:
    """Keeps each item's samples on disk as they are at this step. Later steps run afresh."""

    def __init__(self, directory: Path, version: str | int | float | None = None, freeze: bool = False) -> None:
        self.directory, self.version, self.freeze = directory, version, freeze

    def after(self, source: Source) -> Source:
        return cache(source, self.directory, self.version, freeze=self.freeze)


def _fold(
    source: Source,
    k: int,
    number: int,
    part: Literal["train", "validation"],
    seed: int = 0,
    stratify: Callable | str | None = None,
    group: Callable | str | None = None,
    by: By = "name",
) -> Source:
    """One part of one of k folds, which are numbered from 0."""
    pairs = folds(source, k, seed, stratify, group, by=by)
    return pairs[whole("number", number, 0, k - 1)][0 if part == "train" else 1]


def _subset(source: Source, keep: Any) -> Source:
    """Some of the items: those at a list of positions, or for which a mask or a function is true."""
    return subset(source, keep)


def sampler_types() -> dict[str, Callable]:
    return _with_users_types(Sampler, _built_in(Sampler))


def source_types() -> dict[str, Callable]:
    return _with_users_types(Source, {**_built_in(Source), "fold": _fold, "mix": mix, "subset": _subset})


def transform_types() -> dict[str, Callable]:
    return _with_users_types(Transform, {**_built_in(Transform), "cache": CacheStep})


def types_by_noun() -> dict[str, dict[str, Callable]]:
    return {"source": source_types(), "transform": transform_types(), "sampler": sampler_types()}


def unloaded_plugins() -> dict[str, importlib.metadata.EntryPoint]:
    taken = _names()
    return {name: entries[0] for name, entries in _installed_plugins().items() if name not in taken}


def purpose_of(factory: Callable) -> str:
    """The first paragraph of the docstring, as one line."""
    return " ".join(inspect.cleandoc(factory.__doc__ or "").split("\n\n")[0].split())


def adapting_factory(kind: Any) -> Callable | None:
    """For a step that can learn, a function that takes what a config may give beside `adapt:`, and returns it."""
    if not inspect.ismethod(adapt := getattr(kind, "adapt", None)):
        return None

    def arguments(**given: Any) -> dict[str, Any]:
        return given

    after_the_source = list(parameters_of(adapt).values())[1:]
    named = [one.replace(kind=one.KEYWORD_ONLY) for one in after_the_source if one.kind is not one.VAR_KEYWORD]
    vars(arguments).update(__signature__=inspect.Signature(named))
    arguments.__doc__ = adapt.__doc__
    return arguments


def _names() -> set[str]:
    return {name for types in types_by_noun().values() for name in types}


def _built_in(base: type) -> dict[str, Callable]:
    """The public subclasses of `base`, by their names in snake case."""
    modules = genloader.sources, genloader.transforms, genloader.samplers
    public = [getattr(module, name) for module in modules for name in module.__all__]
    return {
        re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", kind.__name__).lower(): kind
        for kind in [*public, Map, FlatMap, Filter]
        if isinstance(kind, type) and issubclass(kind, base)
    }


def _with_users_types(base: type, built_in: dict[str, Callable]) -> dict[str, Callable]:
    return built_in | {name: kind for name, kind in (LOADED_PLUGINS | REGISTERED).items() if issubclass(kind, base)}


def parameters_of(factory: Callable, has_items: bool = False) -> dict[str, Parameter]:
    """The arguments that a config can give, with annotations evaluated."""
    function = _registered_function(factory)
    declared = list(inspect.signature(function or factory).parameters.values())
    owner = function or (factory.__init__ if isinstance(factory, type) else factory)  # type: ignore[misc]
    namespace = getattr(inspect.unwrap(owner), "__globals__", {})
    found = {parameter.name: parameter.replace(annotation=_annotation(parameter, namespace)) for parameter in declared}
    if function:
        found.pop("rng", None)
        if "items" not in found:
            first = found.pop(declared[0].name, None) if has_items and declared else None
            each = first.annotation if first else Any
            found["items"] = Parameter("items", Parameter.KEYWORD_ONLY, default=None, annotation=list[each] | None)  # type: ignore[valid-type]
    return found


def _registered_function(factory: Callable) -> Callable | None:
    is_made_of_function = isinstance(factory, type) and issubclass(factory, FromGenerator)
    return vars(factory).get("function") if is_made_of_function else None


def _annotation(parameter: Parameter, namespace: dict) -> Any:
    annotation: Any = Any
    if parameter.annotation is not Parameter.empty:
        holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
        with contextlib.suppress(NameError):  # a name that is imported only for type checkers
            annotation = typing.get_type_hints(holder, namespace, namespace, include_extras=True)["value"]
    elif isinstance(parameter.default, bool):
        annotation = bool  # or `flip: no` would arrive as text, which is true
    if annotation is Any and parameter.name == "signature":
        return Field | tuple | dict | None
    return annotation


class PluginError(Exception):
    """A plug-in is installed wrongly."""


def _installed_plugins() -> dict[str, list[importlib.metadata.EntryPoint]]:
    """The entry points of plug-ins, by the name of their type. This reads package metadata, and imports nothing."""
    found: dict[str, dict] = {}
    for entry in importlib.metadata.entry_points(group=_PLUGIN_GROUP):
        found.setdefault(entry.name, {}).setdefault(entry.value, entry)
    return {name: list(entries.values()) for name, entries in sorted(found.items())}


def package_of(entry: importlib.metadata.EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module


def load_plugin(name: str) -> None:
    """Imports the plug-in of this name and makes it one of the types, unless the name already means something."""
    taken = _names()
    if name in taken or not (entries := _installed_plugins().get(name)):
        return
    if len(entries) > 1:
        packages = " and ".join(sorted(map(package_of, entries)))
        raise PluginError(f"{packages} each have a plug-in {brief(name)}. Uninstall one, or register the one you mean.")
    entry, before = entries[0], dict(REGISTERED)
    try:
        target: Any = entry.load()
    finally:
        # The plug-in's module may call `register`. That must not replace a name in use, or another package's plug-in.
        others = {
            one for one, offers in _installed_plugins().items() if package_of(entry) not in map(package_of, offers)
        }
        for new in [new for new, kind in REGISTERED.items() if before.get(new) is not kind]:
            _PLUGIN_CLASSES[package_of(entry), new] = REGISTERED[new]
            if new in taken or new in others:
                del REGISTERED[new]
        REGISTERED.update(before)
    if isinstance(target, ModuleType):
        target = _PLUGIN_CLASSES.get((package_of(entry), name), target)
    if not (isinstance(target, type) and issubclass(target, Source | Transform | Sampler)):
        raise PluginError(
            f"{package_of(entry)} gives {entry.value} for its plug-in {brief(name)}, which must be a Source, Transform "
            "or Sampler class, or a module that registers that name."
        )
    LOADED_PLUGINS[name] = target
