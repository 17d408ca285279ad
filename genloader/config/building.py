"""Makes sources, transforms and samplers from their parts of a config, and checks each argument by its annotation."""

import collections.abc
import dataclasses
import os
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import numpy as np

from genloader.config.catalog import (
    CacheStep,
    Parameter,
    PluginError,
    adapting_factory,
    load_plugin,
    parameters_of,
    types_by_noun,
    unloaded_plugins,
)
from genloader.config.reading import Faults, key_path, suggest
from genloader.errors import brief, explain
from genloader.extras import require
from genloader.pipeline.sampler import Sampler
from genloader.pipeline.source import Source, traits_of
from genloader.pipeline.transform import Transform
from genloader.sources import Arrays, TimeSeries
from genloader.spec.field import Field

UNBUILT: Any = object()  # takes the place of a part that has a fault, so that the other parts can still be checked

Steps = list[tuple[str, Any]]  # transforms, each with its key path

_EXAMPLES = {
    "source": "{type: image_folder, root: photos}",
    "transform": "{type: window, size: 128}",
    "sampler": "{type: balanced, by: label}",
}

pydantic = require("pydantic", "config")

_SEQUENCES = collections.abc.Iterable, collections.abc.Collection
_CONTAINERS = list, tuple, set, frozenset, dict, collections.abc.Sequence, collections.abc.Mapping
_HINTS = {
    "string_type": " (put it in quotes)",
    "path_type": " (put it in quotes)",
    "callable_type": " (write {import: module.function}, and list the module in imports)",
}


class Unadapted(NamedTuple):
    """A step that says `adapt:`. It is made by `kind.adapt`, once the split that it learns from has been built."""

    kind: Any
    split: Any
    arguments: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Builder:
    """Builds the parts of a config, and records faults instead of raising them. If `dry`, it only checks arguments."""

    folder: Path
    modules: dict[str, ModuleType]
    faults: Faults
    dry: bool = False
    shared_classes: Callable[[], Any] | None = None  # gives the job's class names, None if it has none, or `UNBUILT`

    def source(self, spec: Any, path: str) -> Source:
        if isinstance(spec, Source):
            return spec
        factory, arguments = self._look_up(spec, path, "source")
        has_steps = factory is UNBUILT or "transforms" not in parameters_of(factory)
        steps = arguments.pop("transforms", None) if has_steps else None
        source = self._with_shared_classes(factory, arguments, path)
        if self.attempt(path, traits_of, source) is UNBUILT:
            source = UNBUILT
        return self.pipe(source, self.steps(steps, key_path(path, "transforms")))

    def transform(self, spec: Any, path: str) -> Transform:
        return spec if isinstance(spec, Transform) else self.call(*self._look_up(spec, path, "transform"), path)

    def sampler(self, spec: Any, path: str) -> Sampler:
        return self.call(*self._look_up(spec, path, "sampler"), path)

    def steps(self, specs: Any, path: str, may_adapt: bool = False) -> Steps:
        if not isinstance(specs, list | tuple | None):
            return [(path, self.fault(path, f"must be a list, with a dash before each step; got {brief(specs)}."))]
        build = self._step_that_may_adapt if may_adapt else self.transform
        return [(key_path(path, i), build(spec, key_path(path, i))) for i, spec in enumerate(specs or ())]

    def _step_that_may_adapt(self, spec: Any, path: str) -> Any:
        if not (isinstance(spec, Mapping) and "adapt" in spec):
            return self.transform(spec, path)
        kind, arguments = self._look_up(spec, path, "transform")
        if not (learning := adapting_factory(kind)):
            return self.call(kind, arguments, path)
        split = arguments.pop("adapt")
        checked = dataclasses.replace(self, dry=False).call(learning, arguments, path)
        return UNBUILT if checked is UNBUILT else Unadapted(kind, split, checked)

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
        """Returns `factory(**arguments)`, or `UNBUILT` if the arguments do not suit its parameters."""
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
                self.faults.add(key_path(path, name), "is required.")
        values = {}
        for name, value in arguments.items():
            if parameter := named.get(name, others):
                annotation = parameter.annotation
                if factory is Arrays:
                    value, annotation = self._arrays(value, key_path(path, name)), Any
                if factory is TimeSeries and name == "data":
                    value = self._memory_mapped(value, key_path(path, name))
                if parameter.kind is Parameter.VAR_POSITIONAL:
                    annotation = list[annotation]  # type: ignore[valid-type]
                values[name] = self.value(value, annotation, key_path(path, name))
        if len(self.faults) > faults_before or _has_unbuilt(values):
            return UNBUILT
        return self.attempt(path, _call_by_name, factory, named, values)

    def value(self, value: Any, annotation: Any, path: str) -> Any:
        """Checks an argument, and converts it to what the annotation asks for."""
        faults_before = len(self.faults)
        classes = [part for part in _parts_of(annotation) if isinstance(part, type)]
        value = self._objects(value, classes, path)
        if _has_unbuilt(value):
            return UNBUILT
        if classes != [Any] and isinstance(value, str | int | float | list | tuple | dict | os.PathLike | None):
            value = _checked(value, annotation, self.folder, path, self.faults)
        return value if len(self.faults) == faults_before else UNBUILT

    def attempt(self, path: str, function: Callable, *arguments: Any) -> Any:
        """Returns `function(*arguments)`. An exception becomes a fault at `path`."""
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
        """Returns False if there is a plug-in of this name and it cannot be imported."""
        try:
            load_plugin(name)
        except (Exception, SystemExit) as error:
            failure = f"the plug-in {brief(name)} cannot be imported. {explain(error)}"
            self.faults.cause = self.faults.cause or error
            self.fault(path, str(error) if isinstance(error, PluginError) else failure)
            return False
        return True

    def _with_shared_classes(self, factory: Callable, arguments: dict, path: str) -> Any:
        """Makes a source. If it has labels and states no `class_names`, it gets those of the job."""
        may_share = factory is not UNBUILT and "class_names" in parameters_of(factory)
        if self.dry or not (self.shared_classes and may_share) or arguments.get("class_names") is not None:
            return self.call(factory, arguments, path)
        # Only the source can tell whether it has labels. It may also refuse to find its classes alone.
        alone = dataclasses.replace(self, faults=Faults("")).call(factory, arguments, path)
        if alone is not UNBUILT and class_names_of(alone) is None:
            return alone
        names = self.shared_classes()
        if alone is not UNBUILT and names in (None, class_names_of(alone)):
            return alone
        return self.call(factory, arguments if names in (None, UNBUILT) else arguments | {"class_names": names}, path)

    def _look_up(self, spec: Any, path: str, noun: str) -> tuple[Callable, dict]:
        if not isinstance(spec, Mapping) or "type" not in spec:
            example = _EXAMPLES[noun]
            return self.fault(path, f"must be a mapping with a type, such as {example}; got {brief(spec)}."), {}
        arguments = dict(spec)
        name = arguments.pop("type")
        if isinstance(name, str) and not self.load_plugin(name, key_path(path, "type")):
            return UNBUILT, arguments
        types = types_by_noun()
        if isinstance(name, str) and name in types[noun]:
            return types[noun][name], arguments
        hint = suggest(name, [*types[noun], *unloaded_plugins()])
        if others := [other for other, known in types.items() if isinstance(name, str) and name in known]:
            hint = f"That is a {others[0]}."
        elif "?" not in hint:
            hint += " For one of your own, list the file that registers it in imports."
        return self.fault(key_path(path, "type"), f"there is no {noun} {brief(name)}. {hint}"), arguments

    def _objects(self, value: Any, classes: list[type], path: str) -> Any:
        """The value with Python objects in place of the mappings that describe them."""
        if type(value) in (list, tuple):
            return type(value)(self._objects(part, classes, key_path(path, i)) for i, part in enumerate(value))
        if not isinstance(value, dict):
            return value
        if list(value) == ["import"]:
            return self._imported(value["import"], key_path(path, "import"))
        for base, build in (Source, self.source), (Transform, self.transform), (Sampler, self.sampler):
            if any(issubclass(kind, base) for kind in classes) and "type" in value:
                return build(value, path)
        if Field in classes and not all(isinstance(part, dict) for part in value.values()) and _is_field(value):
            return self.call(_field, value, path)
        return {key: self._objects(part, classes, key_path(path, key)) for key, part in value.items()}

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
        if not isinstance(value, list):
            return value
        return [self._memory_mapped(part, key_path(path, index)) for index, part in enumerate(value)]

    def _memory_mapped(self, value: Any, path: str) -> Any:
        if isinstance(value, dict) and list(value) != ["import"]:
            return {key: self._memory_mapped(inner, key_path(path, key)) for key, inner in value.items()}
        if isinstance(value, str | os.PathLike):
            return self.attempt(path, np.lib.format.open_memmap, self.folder / Path(value).expanduser(), "r")
        return value


def class_names_of(source: Any) -> list | None:
    names = getattr(source, "class_names", None)
    return list(names) if names is not None and len(names) else None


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


def _checked(value: Any, annotation: Any, folder: Path, path: str, faults: Faults) -> Any:
    """Checks and converts a value with pydantic. Relative paths start from `folder`."""
    settings = pydantic.ConfigDict(arbitrary_types_allowed=True)
    try:
        # The value is wrapped in a tuple, because pydantic takes no settings for a bare dataclass or model.
        adapter = pydantic.TypeAdapter(tuple[_for_configs(annotation, folder)], config=settings)  # type: ignore[misc]
        return adapter.validate_python((value,))[0]
    except pydantic.PydanticUserError:  # an annotation that pydantic cannot check is no fault of the config's
        return value
    except pydantic.ValidationError as error:
        _report(error.errors(), value, annotation, path, faults)
        return None


def _parts_of(annotation: Any) -> Iterator[Any]:
    """The annotation and all that it is made of."""
    yield annotation
    if get_origin(annotation) is not collections.abc.Callable:
        for part in get_args(annotation):
            yield from _parts_of(part)


def _for_configs(annotation: Any, folder: Path) -> Any:
    """The annotation as pydantic must see it: paths are resolved, and a bool is no number."""
    origin, parts = get_origin(annotation) or annotation, get_args(annotation)
    if _is_path(annotation):
        resolved = pydantic.AfterValidator(lambda path: folder / path.expanduser())
        return Annotated[Path, pydantic.BeforeValidator(_refuse_empty_path), resolved]
    if annotation in (int, float):
        return Annotated[annotation, pydantic.BeforeValidator(_refuse_bool)]
    if origin in (Union, types.UnionType):
        kept = [part for part in parts if part is not str or not any(map(_is_path, parts))]
        return Union[tuple(_for_configs(part, folder) for part in kept)]  # noqa: UP007
    if origin is Annotated and parts[0] not in (int, float):
        return Annotated[(_for_configs(parts[0], folder), *parts[1:])]
    if origin in _SEQUENCES:  # pydantic would hand over an iterator, which lasts for one epoch
        return list[_for_configs(parts[0], folder)] if parts else list  # type: ignore[misc]
    if origin in _CONTAINERS and parts:
        return origin[tuple(_for_configs(part, folder) for part in parts)]
    return annotation


def _is_path(annotation: Any) -> bool:
    return (get_origin(annotation) or annotation) in (Path, os.PathLike)


def _refuse_empty_path(value: Any) -> Any:
    """Python would take it for the config's own folder."""
    if isinstance(value, str) and not value.strip():
        raise ValueError("Input should not be empty (write . for the config's own folder)")
    return value


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _report(errors: list[dict], value: Any, annotation: Any, path: str, faults: Faults) -> None:
    """Adds one fault for each wrong value. pydantic gives an error for each member of a union, so those are joined."""
    by_place: dict[str, list[dict]] = {}
    for error in errors:
        place, part = path, value
        for key in error["loc"][1:]:
            keys = part if isinstance(part, dict) else range(len(part)) if isinstance(part, list | tuple) else ()
            if key in keys:
                place, part = key_path(place, key), part[key]
        by_place.setdefault(place, []).append(error)
    if len(by_place) > 1:
        by_place.pop(path, None)
    choices = [c for part in _parts_of(annotation) if get_origin(part) is Literal for c in get_args(part)]
    for place, group in by_place.items():
        first = group[0]
        wanted = dict.fromkeys(_wanted(error) for error in group)
        hint = _HINTS.get(first["type"], "") if isinstance(first["input"], str | int | float) else ""
        problem = f"{', or '.join(wanted).replace(', or must be', ' or')}; got {brief(first['input'])}{hint}."
        if any(error["type"] == "literal_error" for error in group) and "?" in (
            near := suggest(first["input"], choices)
        ):
            problem += f" {near}"
        faults.add(place, problem)


def _wanted(error: dict) -> str:
    if error["type"] == "missing":
        key = error["loc"][-1]
        return "needs more values" if isinstance(key, int) else f"needs the key {key!r}"
    if error["type"] in ("tuple_type", "list_type", "sequence_str") or error.get("ctx") == {"class": "Sequence"}:
        return "must be a list"
    if error["type"] == "path_type":
        return "must be a path"
    return error["msg"].removeprefix("Value error, ").replace("Input should", "must").split(", unable to")[0]
