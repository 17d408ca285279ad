"""Checks one value against an annotation, with pydantic."""

import collections.abc
import os
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from genloader.config.faults import Faults, child, suggest
from genloader.errors import brief
from genloader.extras import require

pydantic = require("pydantic", "config")

_SEQUENCES = collections.abc.Iterable, collections.abc.Collection
_CONTAINERS = list, tuple, set, frozenset, dict, collections.abc.Sequence, collections.abc.Mapping
_HINTS = {
    "string_type": " (put it in quotes)",
    "path_type": " (put it in quotes)",
    "callable_type": " (write {import: module.function}, and list the module in imports)",
}


def checked(value: Any, annotation: Any, folder: Path, path: str, faults: Faults) -> Any:
    """The value as the annotation wants it, with relative paths starting from `folder`."""
    settings = pydantic.ConfigDict(arbitrary_types_allowed=True)
    try:
        # In a tuple, as pydantic takes no settings for a bare dataclass or model.
        adapter = pydantic.TypeAdapter(tuple[_for_configs(annotation, folder)], config=settings)  # type: ignore[misc]
        return adapter.validate_python((value,))[0]
    except pydantic.PydanticUserError:  # an annotation that pydantic cannot check is no fault of the config's
        return value
    except pydantic.ValidationError as error:
        _report(error.errors(), value, annotation, path, faults)
        return None


def parts_of(annotation: Any) -> Iterator[Any]:
    """The annotation and all that it is made of."""
    yield annotation
    if get_origin(annotation) is not collections.abc.Callable:
        for part in get_args(annotation):
            yield from parts_of(part)


def _for_configs(annotation: Any, folder: Path) -> Any:
    origin, parts = get_origin(annotation) or annotation, get_args(annotation)
    if _is_path(annotation):
        return Annotated[Path, pydantic.AfterValidator(lambda path: folder / path.expanduser())]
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


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _report(errors: list[dict], value: Any, annotation: Any, path: str, faults: Faults) -> None:
    """One fault for each wrong value. pydantic gives one for each member of a union that the value does not suit."""
    by_place: dict[str, list[dict]] = {}
    for error in errors:
        place, part = path, value
        for key in error["loc"][1:]:
            keys = part if isinstance(part, dict) else range(len(part)) if isinstance(part, list | tuple) else ()
            if key in keys:
                place, part = child(place, key), part[key]
        by_place.setdefault(place, []).append(error)
    if len(by_place) > 1:
        by_place.pop(path, None)
    choices = [c for part in parts_of(annotation) if get_origin(part) is Literal for c in get_args(part)]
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
