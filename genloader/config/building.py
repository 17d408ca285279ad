"""Makes sources and transforms from their parts of a config."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from genloader.config.catalog import CacheStep, Parameter, load_plugin, parameters_of, types_by_noun, unloaded_plugins
from genloader.config.checking import checked, parts_of
from genloader.config.faults import Faults, child, explain, suggest
from genloader.config.plugins import PluginError
from genloader.errors import brief
from genloader.pipeline.sampler import Sampler
from genloader.pipeline.source import Source, traits_of
from genloader.pipeline.transform import Transform
from genloader.sources import Arrays, TimeSeries
from genloader.spec.field import Field

UNBUILT: Any = object()  # stands for what has a fault, so that the rest can still be checked

Steps = list[tuple[str, Any]]  # transforms, each with its key path

_EXAMPLES = {
    "source": "{type: image_folder, root: photos}",
    "transform": "{type: window, size: 128}",
    "sampler": "{type: balanced, by: label}",
}


@dataclasses.dataclass(frozen=True)
class Builder:
    """Records faults instead of raising them. A `dry` one checks arguments, but runs no constructor."""

    folder: Path
    modules: dict[str, ModuleType]
    faults: Faults
    dry: bool = False

    def source(self, spec: Any, path: str) -> Source:
        if isinstance(spec, Source):
            return spec
        factory, arguments = self._look_up(spec, path, "source")
        has_steps = factory is UNBUILT or "transforms" not in parameters_of(factory)
        steps = arguments.pop("transforms", None) if has_steps else None
        source = self.call(factory, arguments, path)
        if self.attempt(path, traits_of, source) is UNBUILT:
            source = UNBUILT
        return self.pipe(source, self.steps(steps, child(path, "transforms")))

    def transform(self, spec: Any, path: str) -> Transform:
        return spec if isinstance(spec, Transform) else self.call(*self._look_up(spec, path, "transform"), path)

    def sampler(self, spec: Any, path: str) -> Sampler:
        return self.call(*self._look_up(spec, path, "sampler"), path)

    def steps(self, specs: Any, path: str) -> Steps:
        if not isinstance(specs, list | tuple | None):
            return [(path, self.fault(path, f"must be a list, with a dash before each step; got {brief(specs)}."))]
        return [(child(path, i), self.transform(spec, child(path, i))) for i, spec in enumerate(specs or ())]

    def pipe(self, source: Source, steps: Steps) -> Source:
        run: list[Transform] = []
        start = source
        for path, step in steps:
            if isinstance(step, CacheStep):
                run, start = [], self.attempt(path, step.after, source)
                source = start
            else:
                # Each longer run is tried in turn, so that a step that does not suit is named by its own key path.
                run.append(step)
                source = UNBUILT if source is UNBUILT else self.attempt(path, Source.pipe, start, *run)
        return source

    def call(self, factory: Callable, arguments: dict, path: str) -> Any:
        """`factory(**arguments)`, if they suit its parameters."""
        if factory is UNBUILT:
            return UNBUILT
        faults_before = len(self.faults)
        parameters = parameters_of(factory, has_items=arguments.get("items") is not None)
        others = next((p for p in parameters.values() if p.kind is p.VAR_KEYWORD), None)
        named = {name: p for name, p in parameters.items() if p is not others}
        if others is None:
            self.faults.add_unknown(path, arguments, named, "argument")
        for name, p in named.items():
            if name not in arguments and p.default is p.empty and p.kind is not p.VAR_POSITIONAL:
                self.faults.add(child(path, name), "is required.")
        values = {}
        for name, value in arguments.items():
            if parameter := named.get(name, others):
                annotation = parameter.annotation
                if factory is Arrays:
                    value, annotation = self._arrays(value, child(path, name)), Any
                if factory is TimeSeries and name == "data":
                    value = self._opened(value, child(path, name))
                if parameter.kind is Parameter.VAR_POSITIONAL:
                    annotation = list[annotation]  # type: ignore[valid-type]
                values[name] = self.value(value, annotation, child(path, name))
        if len(self.faults) > faults_before or _has_unbuilt(values):
            return UNBUILT
        return self.attempt(path, _call_by_name, factory, named, values)

    def value(self, value: Any, annotation: Any, path: str) -> Any:
        """An argument as the annotation wants it."""
        faults_before = len(self.faults)
        classes = [part for part in parts_of(annotation) if isinstance(part, type)]
        value = self._objects(value, classes, path)
        if _has_unbuilt(value):
            return UNBUILT
        if classes != [Any] and isinstance(value, str | int | float | list | tuple | dict | os.PathLike | None):
            value = checked(value, annotation, self.folder, path, self.faults)
        return value if len(self.faults) == faults_before else UNBUILT

    def attempt(self, path: str, function: Callable, *arguments: Any) -> Any:
        if self.dry or any(argument is UNBUILT for argument in arguments):
            return UNBUILT
        try:
            return function(*arguments)
        except (Exception, SystemExit) as error:
            self.faults.add_exception(path, error)
            return UNBUILT

    def fault(self, path: str, problem: str) -> Any:
        self.faults.add(path, problem)
        return UNBUILT

    def load_plugin(self, name: str, path: str) -> bool:
        """False if there is one of this name, and it fails."""
        try:
            load_plugin(name)
        except (Exception, SystemExit) as error:
            failure = f"the plug-in {brief(name)} cannot be imported. {explain(error)}"
            self.faults.cause = self.faults.cause or error
            self.fault(path, str(error) if isinstance(error, PluginError) else failure)
            return False
        return True

    def _look_up(self, spec: Any, path: str, noun: str) -> tuple[Callable, dict]:
        if not isinstance(spec, Mapping) or "type" not in spec:
            example = _EXAMPLES[noun]
            return self.fault(path, f"must be a mapping with a type, such as {example}; got {brief(spec)}."), {}
        arguments = dict(spec)
        name = arguments.pop("type")
        if isinstance(name, str) and not self.load_plugin(name, child(path, "type")):
            return UNBUILT, arguments
        types = types_by_noun()
        if isinstance(name, str) and name in types[noun]:
            return types[noun][name], arguments
        hint = suggest(name, [*types[noun], *unloaded_plugins()])
        if others := [other for other, known in types.items() if isinstance(name, str) and name in known]:
            hint = f"That is a {others[0]}."
        elif "?" not in hint:
            hint += " For one of your own, list the file that registers it in imports."
        return self.fault(child(path, "type"), f"there is no {noun} {brief(name)}. {hint}"), arguments

    def _objects(self, value: Any, classes: list[type], path: str) -> Any:
        """The value with Python objects in place of the mappings that describe them."""
        if type(value) in (list, tuple):
            return type(value)(self._objects(part, classes, child(path, i)) for i, part in enumerate(value))
        if not isinstance(value, dict):
            return value
        if list(value) == ["import"]:
            return self._imported(value["import"], child(path, "import"))
        for base, build in (Source, self.source), (Transform, self.transform), (Sampler, self.sampler):
            if any(issubclass(kind, base) for kind in classes) and "type" in value:
                return build(value, path)
        if Field in classes and not all(isinstance(part, dict) for part in value.values()) and _is_field(value):
            return self.call(_field, value, path)
        return {key: self._objects(part, classes, child(path, key)) for key, part in value.items()}

    def _imported(self, name: Any, path: str) -> Any:
        module_name, _, attribute = str(name).rpartition(".")
        if module_name not in self.modules:
            listed = f"Those are {', '.join(self.modules)}." if self.modules else "There are none."
            return self.fault(path, f"must be module.name, from one of the imports; got {brief(name)}. {listed}")
        module = self.modules[module_name]
        if not hasattr(module, attribute):
            public = [known for known in dir(module) if not known.startswith("_")]
            return self.fault(path, f"{module_name} has no {brief(attribute)}. {suggest(attribute, public)}")
        return getattr(module, attribute)

    def _arrays(self, value: Any, path: str) -> Any:
        """The arguments of `Arrays`, with each name of a file replaced by its array."""
        return [self._opened(v, child(path, i)) for i, v in enumerate(value)] if isinstance(value, list) else value

    def _opened(self, value: Any, path: str) -> Any:
        if isinstance(value, dict) and list(value) != ["import"]:
            return {key: self._opened(inner, child(path, key)) for key, inner in value.items()}
        if isinstance(value, str | os.PathLike):
            return self.attempt(path, np.lib.format.open_memmap, self.folder / Path(value).expanduser(), "r")
        return value


def _is_field(mapping: dict) -> bool:
    return "shape" in mapping or "dtype" in mapping


def _field(shape: list[int | None], dtype: str, pad: Any = None) -> Field:
    return Field([None if size == -1 else size for size in shape], dtype, pad)


def _has_unbuilt(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_has_unbuilt, value.values() if isinstance(value, dict) else value))
    return value is UNBUILT


def _call_by_name(factory: Callable, parameters: dict[str, Parameter], values: dict) -> Any:
    """A config names every argument, even those that Python takes only by position."""
    has_star = any(p.kind is p.VAR_POSITIONAL for p in parameters.values())
    positional = []
    for name, p in parameters.items():
        if p.kind is p.VAR_POSITIONAL:
            positional.extend(values.pop(name, ()))
        elif p.kind is p.POSITIONAL_ONLY or (has_star and p.kind is p.POSITIONAL_OR_KEYWORD):
            positional.append(values.pop(name, p.default))
    return factory(*positional, **values)
