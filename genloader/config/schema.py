"""A JSON Schema of configs, made from the catalog. It is of draft 7, which editors know best."""

import collections.abc
import contextlib
import inspect
import json
import os
import re
import types
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Union, get_args, get_origin

from genloader.config.building import pydantic
from genloader.config.catalog import (
    Parameter,
    adapting_factory,
    package_of,
    parameters_of,
    purpose_of,
    types_by_noun,
    unloaded_plugins,
)
from genloader.config.loading import split_by
from genloader.pipeline.sampler import Sampler
from genloader.pipeline.source import Source
from genloader.pipeline.transform import Transform
from genloader.sources import Arrays
from genloader.spec.field import Field
from genloader.stream.options import Options, checked_option

Schema = dict[str, Any]

_BASES = {"source": Source, "transform": Transform, "sampler": Sampler}
_DESCRIBED = re.compile(r"^    \*{0,2}(\w+): (.+(?:\n {8}.+)*)", re.MULTILINE)  # under a docstring's "Args:"


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _mapping(properties: dict[str, Schema], *required: str) -> Schema:
    schema: Schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | ({"required": list(required)} if required else {})


_STEPS = {"type": ["array", "null"], "items": _ref("transform"), "description": "Steps that each sample goes through."}
_IMPORT = _mapping(
    {"import": {"type": "string", "pattern": r"\.", "description": "module.name, from one of the imports."}}, "import"
)
_FIELD = _mapping(
    {
        "shape": {
            "type": "array",
            "items": {"type": ["integer", "null"], "minimum": -1},
            "description": "Without the batch axis. A free axis is null or -1.",
        },
        "dtype": {"type": "string", "examples": ["float32", "int64", "uint8", "bool", "string"]},
        "pad": {"description": "The value that pads free axes."},
    },
    "shape",
    "dtype",
)
_SIGNATURE = {
    "anyOf": [
        _ref("field"),
        {"type": "array", "items": _ref("signature"), "minItems": 1},
        {"type": "object", "additionalProperties": _ref("signature"), "minProperties": 1},
        _ref("import"),
    ]
}
_BOOLEAN_WORD = {"type": "string", "pattern": "^([Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF)$"}  # text, in YAML 1.2


def config_schema() -> Schema:
    """The schema, with built-in and registered types and plug-ins. A plug-in not yet imported takes any arguments."""
    definitions: dict[str, Any] = {"import": _IMPORT, "field": _FIELD, "signature": _SIGNATURE}
    for noun, kinds in types_by_noun().items():
        definitions |= _definitions(noun, kinds)
    options = _options()
    own_source = {"source": _ref("source"), "transforms": _STEPS}
    fraction = {"type": "number", "minimum": 0, "maximum": 1, "description": "Its share of the source's items."}
    split = _mapping({"fraction": {"anyOf": [fraction, _ref("import")]}, **own_source, **options})
    split["oneOf"] = [{"required": ["fraction"]}, {"required": ["source"]}]
    keys: dict[str, Any] = {
        "$schema": {"type": "string", "description": "Where an editor finds this schema."},
        "imports": {
            "type": ["array", "string", "null"],
            "items": {"type": "string"},
            "description": "Python files or modules to run, which register types or hold functions.",
        },
        **own_source,
        "splits": {"type": ["object", "null"], "additionalProperties": split, "description": "Parts, by name."},
        "split_by": _arguments(split_by) | {"type": ["object", "null"], "description": "How fractions are chosen."},
        **options,
    }
    have_sources = {"type": "object", "minProperties": 1, "additionalProperties": {"required": ["source"]}}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "genloader config",
        **_mapping(keys),
        "if": {"required": ["splits"], "properties": {"splits": have_sources}},
        "else": {"required": ["source"]},
        "dependencies": {"split_by": ["splits"]},
        "definitions": definitions,
    }


def _definitions(noun: str, kinds: dict[str, Callable]) -> dict[str, Schema]:
    """The definitions of one noun's types. With `if` and `then`, an editor offers only the named type's arguments."""
    purposes = {name: purpose_of(kinds[name]) for name in sorted(kinds)}
    purposes |= {name: f"A plug-in of {package_of(entry)}." for name, entry in unloaded_plugins().items()}
    places = {name: f"{noun}.{_key(name)}" for name in sorted(kinds)}
    whole: Schema = {
        "type": "object",
        "required": ["type"],
        "properties": {"type": {"enum": list(purposes), "enumDescriptions": list(purposes.values())}},
        "allOf": [
            {"if": {"properties": {"type": {"const": name}}, "required": ["type"]}, "then": _ref(place)}
            for name, place in places.items()
        ],
    }
    definitions = {noun: whole}
    for name, place in places.items():
        schema: Schema = _arguments(kinds[name]) | {"description": purposes[name]}
        steps = {"transforms": _STEPS} if noun == "source" else {}
        definitions[place] = schema | {"properties": {"type": {"const": name}, **steps, **schema["properties"]}}
        if noun == "transform" and (learning := adapting_factory(kinds[name])):
            definitions[place] = _with_adapt(definitions[place], _arguments(learning)["properties"])
    return definitions


def _with_adapt(plain: Schema, learning: dict[str, Schema]) -> Schema:
    """With `adapt`, a step takes the arguments of its method of that name instead of those of its constructor."""
    adapt = {"type": ["string", "boolean"], "description": "The split to learn from, or true if there are none."}
    with_adapt = {"propertyNames": {"enum": ["type", "adapt", *learning]}}
    without = {"propertyNames": {"enum": list(plain["properties"])}, "required": plain.get("required", [])}
    either = {key: value for key, value in plain.items() if key != "required"}
    properties = {"adapt": adapt} | learning | plain["properties"]
    return either | {"properties": properties, "if": {"required": ["adapt"]}, "then": with_adapt, "else": without}


def _key(name: str) -> str:
    """Escapes the characters that a registered name may hold but a JSON reference may not."""
    return re.sub(r"\W", lambda found: f"-{ord(found[0]):x}-", name, flags=re.ASCII)


def _arguments(factory: Callable) -> Schema:
    parameters, with_items = parameters_of(factory), parameters_of(factory, has_items=True)
    descriptions = {name: " ".join(text.split()) for name, text in _DESCRIBED.findall(inspect.getdoc(factory) or "")}
    named = {name: one for name, one in parameters.items() if one.kind is not one.VAR_KEYWORD}
    required = [name for name, one in named.items() if one.default is one.empty and one.kind is not one.VAR_POSITIONAL]
    schema = _mapping(
        {name: _argument(factory, one, descriptions.get(name)) for name, one in named.items()},
        *(name for name in required if name in with_items),
    )
    for name in set(required) - with_items.keys():  # a registered function's first argument
        schema["anyOf"] = [{"required": [name]}, {"required": ["items"]}]
    for name in parameters.keys() - named.keys():
        schema["additionalProperties"] = _value(parameters[name].annotation)
    return schema


def _argument(factory: Callable, parameter: Parameter, description: str | None) -> Schema:
    annotation = Any if factory is Arrays else parameter.annotation
    schema = dict(_value(list[annotation] if parameter.kind is parameter.VAR_POSITIONAL else annotation))  # type: ignore[valid-type]
    with contextlib.suppress(TypeError, ValueError):  # it has no default, or none that JSON can hold
        schema["default"] = json.loads(json.dumps(parameter.default, allow_nan=False))
    return schema | ({"description": description} if description else {})


def _options() -> dict[str, Schema]:
    options = _arguments(Options)["properties"]
    for name, schema in options.items():
        for form in schema["anyOf"]:
            if form.get("type") in ("integer", "number") and not _takes(name, -1):
                is_above = not _takes(name, 0)
                form |= {"exclusiveMinimum" if is_above else "minimum": 0}
    cache = {"properties": {"type": {"const": "cache"}}, "required": ["type"]}
    steps = _STEPS | {"items": {"allOf": [_ref("transform")], "not": cache}}
    return options | {"batch_transforms": steps | {"description": options["batch_transforms"]["description"]}}


def _takes(option: str, value: int) -> bool:
    try:
        checked_option(option, value)
    except ValueError:
        return False
    return True


def _value(annotation: Any) -> Schema:
    """The schema of an argument. Any argument may also be given as `{import: ...}`."""
    forms = _forms(annotation)
    return {} if {} in forms else {"anyOf": [*forms, _ref("import")]}


def _forms(annotation: Any) -> list[Schema]:
    """The ways to write a value, as `building.py` reads them."""
    origin, parts = get_origin(annotation) or annotation, get_args(annotation)
    if origin in (Union, types.UnionType):
        if Field in parts and {tuple, dict} <= set(parts):
            return [_ref("signature"), {"type": "null"}] if type(None) in parts else [_ref("signature")]
        forms = [form for part in parts for form in _forms(part)]
        return [form for at, form in enumerate(forms) if form not in forms[:at]]
    if origin in (Any, object, collections.abc.Hashable):
        return [{}]
    if origin in (Path, os.PathLike, bytes):
        return [{"type": "string"}]
    if origin is bool:
        return [{"type": "boolean"}, _BOOLEAN_WORD]
    if origin is Field:
        return [_ref("field")]
    if origin is tuple and parts and ... not in parts:
        return [{"type": "array", "items": list(map(_value, parts)), "minItems": len(parts), "maxItems": len(parts)}]
    if isinstance(origin, type):
        if nouns := [noun for noun, base in _BASES.items() if issubclass(origin, base)]:
            return [_ref(nouns[0])]
        if origin.__module__ in ("builtins", "collections.abc") and origin is not str:
            if issubclass(origin, collections.abc.Mapping):
                return [{"type": "object", "additionalProperties": _value(parts[1] if parts else Any)}]
            if issubclass(origin, collections.abc.Iterable):
                return [{"type": "array", "items": _value(parts[0] if parts else Any)}]
    try:
        schema = pydantic.TypeAdapter(annotation).json_schema()
    except pydantic.PydanticUserError:  # a function, say
        return [{}] if get_origin(annotation) is Annotated else []
    return [{}] if "$defs" in schema else [schema]  # its references would lead nowhere here
