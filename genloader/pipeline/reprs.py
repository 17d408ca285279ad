"""One-line descriptions of steps and sources, for a prompt or a notebook."""

import inspect
import reprlib
from typing import Any

import numpy as np

from genloader.errors import printable

_SHORT = reprlib.Repr()
_SHORT.maxlist = _SHORT.maxtuple = _SHORT.maxdict = 6
_SHORT.maxstring, _SHORT.maxother = 40, 120


def described_call(step: Any) -> str:
    """The step as the call that would make it, from those arguments that it keeps in attributes of their names."""
    try:
        parameters = list(inspect.signature(type(step)).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    given = [one for one in parameters if one.name in getattr(step, "__dict__", ())]
    shown = [one.name for one in given if not _is_default(vars(step)[one.name], one.default)]
    return f"{type(step).__name__}({', '.join(f'{name}={short(vars(step)[name])}' for name in shown)})"


def _is_default(value: Any, default: Any) -> bool:
    """A step may keep one number as a list or a pair of it."""
    if isinstance(value, list | tuple) and value and isinstance(default, int | float):
        return all(_is_default(one, default) for one in value)
    is_plain = isinstance(value, str | int | float | tuple | list) and not isinstance(default, np.ndarray)
    return value is default or (is_plain and repr(value).strip("[]()") == repr(default).strip("[]()"))


def short(value: Any) -> str:
    return printable(value.__name__ if inspect.isroutine(value) or isinstance(value, np.ufunc) else _SHORT.repr(value))


def described_source(source: Any, size: str | None = None) -> str:
    """Its steps, its signature and its classes. Without a `size`, it counts the items if they are at hand."""
    facts = [f"signature {printable(source._gl_traits().signature)}"]
    if (names := getattr(source, "class_names", None)) is not None and len(names):
        facts.append(f"{len(names):,} classes {short(list(names))}")
    if size is None and (count := _items_at_hand(source)) is not None:
        size = f"{count:,} items"
    return f"{_outline(source)}: {', '.join(filter(None, [size, *facts]))}"


def _outline(source: Any) -> str:
    inner, name = source._gl_inner_sources(), type(source).__name__
    if not inner:
        return name
    if name == "Pipe":
        return " | ".join([_outline(inner[0]), *map(repr, source.transforms)])
    if name == "Cached":
        return f"{_outline(inner[0])} | cache"
    return f"{name.lower() if name in ('Mix', 'Part') else name}({', '.join(map(_outline, inner))})"


def _items_at_hand(source: Any) -> int | None:
    """Listing a folder or calling the user's `items()` may take long, so only a class that says so is asked."""
    if "_has_items_at_hand" in vars(type(source)):
        return len(source.items())
    is_passed_on = type(source).__name__ in ("Pipe", "Cached")
    return _items_at_hand(source.source) if is_passed_on else None
