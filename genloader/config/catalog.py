"""What `type:` can name, and the arguments that each takes."""

import contextlib
import importlib.metadata
import inspect
import re
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import genloader.samplers
import genloader.sources
import genloader.transforms
from genloader.arguments import whole
from genloader.caching import cache
from genloader.config import plugins
from genloader.config.registry import REGISTERED
from genloader.pipeline.functions import Filter, FlatMap, Map
from genloader.pipeline.generators import FromGenerator
from genloader.pipeline.mixing import mix
from genloader.pipeline.sampler import Sampler
from genloader.pipeline.source import Source
from genloader.pipeline.splitting import folds, subset
from genloader.pipeline.transform import Transform
from genloader.spec.field import Field

Parameter = inspect.Parameter


class CacheStep:
    """Keeps each item's samples on disk as they are at this step. Later steps run afresh."""

    def __init__(self, directory: Path, version: str | int | float | None = None) -> None:
        self.directory, self.version = directory, version

    def after(self, source: Source) -> Source:
        return cache(source, self.directory, self.version)


def _fold(
    source: Source,
    k: int,
    number: int,
    part: Literal["train", "validation"],
    seed: int = 0,
    stratify: Callable | str | None = None,
    group: Callable | str | None = None,
) -> Source:
    """One part of one of k folds, which are numbered from 0."""
    pairs = folds(source, k, seed, stratify, group)
    return pairs[whole("number", number, 0, k - 1)][part == "validation"]


def _subset(source: Source, keep: Any) -> Source:
    """Some of the items: those at a list of positions, or for which a mask or a function is true."""
    return subset(source, keep)


def sampler_types() -> dict[str, Callable]:
    return _with_added(Sampler, _named(Sampler))


def source_types() -> dict[str, Callable]:
    return _with_added(Source, {**_named(Source), "fold": _fold, "mix": mix, "subset": _subset})


def transform_types() -> dict[str, Callable]:
    return _with_added(Transform, {**_named(Transform), "cache": CacheStep})


def types_by_noun() -> dict[str, dict[str, Callable]]:
    return {"source": source_types(), "transform": transform_types(), "sampler": sampler_types()}


def load_plugin(name: str) -> None:
    """Makes a plug-in one of the types, unless the name already means something."""
    plugins.load(name, taken=_names())


def unloaded_plugins() -> dict[str, importlib.metadata.EntryPoint]:
    taken = _names()
    return {name: entries[0] for name, entries in plugins.installed().items() if name not in taken}


def purpose_of(factory: Callable) -> str:
    return " ".join(inspect.cleandoc(factory.__doc__ or "").split("\n\n")[0].split())


def _names() -> set[str]:
    return {name for types in types_by_noun().values() for name in types}


def _named(base: type) -> dict[str, Callable]:
    modules = genloader.sources, genloader.transforms, genloader.samplers
    public = [getattr(module, name) for module in modules for name in module.__all__]
    return {
        re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", kind.__name__).lower(): kind
        for kind in [*public, Map, FlatMap, Filter]
        if isinstance(kind, type) and issubclass(kind, base)
    }


def _with_added(base: type, built_in: dict[str, Callable]) -> dict[str, Callable]:
    return built_in | {name: kind for name, kind in (plugins.LOADED | REGISTERED).items() if issubclass(kind, base)}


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
