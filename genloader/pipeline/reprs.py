"""One-line descriptions of steps and sources, for a prompt or a notebook."""

import inspect
import reprlib
from typing import Any

import numpy as np

from genloader.errors import printable
from genloader.user_code import is_ours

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
    """A source that adds steps to another one names them in `_gl_added_steps`, and is shown as a pipe."""
    name, inner = type(source).__name__, list(map(_outline, source._gl_inner_sources()))
    if hasattr(type(source), "_gl_added_steps"):
        return " | ".join([*inner, *source._gl_added_steps()])
    if not inner:
        return name
    # Users know our mixes and parts by the functions that make them, and not by their classes.
    return f"{name.lower() if is_ours(type(source)) else name}({', '.join(inner)})"


def _items_at_hand(source: Any) -> int | None:
    """Listing a folder or calling the user's `items()` may take long, so only a class that says so is asked."""
    if "_has_items_at_hand" in vars(type(source)):
        return len(source.items())
    return _items_at_hand(source.source) if hasattr(type(source), "_gl_added_steps") else None
