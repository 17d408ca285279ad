"""What counts of a built-in, or of a user's subclass of one: the built-in's arguments, and the user's attributes.

A built-in keeps each argument in the attribute `name`, `_name` or `__name`, equal to the default if that was given.
The last is for new arguments of released classes, whose subclasses may own the others. It may have:

- `_cache_facts()`, a dict of what it learnt from its files, and of stand-ins for the arguments that it does not keep.
- `_cache_was_misread(item)`, which `corrections.py` describes.
- `_cache_revision`, a number to raise when the same arguments give other samples than before.
- `_parent_only`, the attributes that hold its items.

These are read from genloader's classes alone, as a subclass may use the same names for something else. The facts and
revisions of a built-in's bases count too, with no call of `super()`.

To correct a built-in, give it a new fact that is `None` (not `False`) wherever its samples are as before, or a revision
if none are. Either makes a new key, and no entry of an earlier release is then used. Leave the existing facts as they
are, and do not name the new one after an argument, which it would replace in the key.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from genloader.bytecode import nested_code
from genloader.pipeline.source import Source
from genloader.pipeline.transform import Transform
from genloader.user_code import is_ours


def built_in_of(value: Any) -> Any:
    """The class of genloader's that a source or transform is or extends, or `None`."""
    ours = (kind for kind in type(value).__mro__ if is_ours(kind) and kind not in (Source, Transform))
    return next(ours, None) if isinstance(value, Source | Transform) else None


def facts_of(value: Any) -> dict[str, Any]:
    kind, facts = built_in_of(value), dict[str, Any]()
    for base in reversed(kind.__mro__):
        try:
            facts |= base._cache_facts(value) if "_cache_facts" in vars(base) else {}
        except AttributeError:
            if type(value) is kind:  # a subclass need not call the built-in's constructor
                raise
    return facts


def arguments_of(value: Any, state: dict) -> dict[str, Any]:
    """The built-in's arguments and facts, without those at their default. A fact's default is `None`."""
    kind = built_in_of(value)
    stored, defaults = _stored_by(kind), _defaults(kind)
    found = facts_of(value)
    for name in defaults.keys() - found.keys():
        attribute = next((one for one in _keepers(kind, name) if one in stored), None)
        if attribute is None:
            raise TypeError(f"{kind.__name__} does not keep its argument {name}, so the cache would miss a change.")
        if attribute in state:
            found[name] = state[attribute]
    return {name: found[name] for name in sorted(found) if not _is_same(found[name], defaults.get(name))}


def users_part(value: Any, state: dict) -> dict[str, Any]:
    """The attributes that the built-in's methods do not store, or that a subclass's methods mention."""
    kind = built_in_of(value)
    ours = _stored_by(kind)
    if type(value) is kind:
        ours |= {name for name in state if name.startswith("_")}
    for base in set(type(value).__mro__) - set(kind.__mro__):
        ours.difference_update(*(code.co_names for code in _codes(base)))  # reading too, as it may change one in place
    ours.update(getattr(kind, "_parent_only", ()))
    return {name: part for name, part in state.items() if name not in ours}


def keyed_attributes(value: Any, state: dict) -> list[str]:
    """The attributes that hold the built-in's arguments, and the user's."""
    kind = built_in_of(value)
    keepers = {one for name in _defaults(kind) for one in _keepers(kind, name)} - {*getattr(kind, "_parent_only", ())}
    return sorted(keepers & state.keys() | users_part(value, state).keys())


def _keepers(kind: type, argument: str) -> tuple[str, ...]:
    return argument, f"_{argument}", f"_{kind.__name__}__{argument}"


def _defaults(kind: type) -> dict[str, Any]:
    """The constructor's parameters, and the optional ones of its bases, whose attributes work on it too."""
    defaults = {}
    for base in reversed(kind.__mro__):
        for name, parameter in inspect.signature(base).parameters.items():
            if base is kind or parameter.default is not parameter.empty:
                defaults[name] = parameter.default
    return defaults


def _is_same(value: Any, default: Any) -> bool:
    if isinstance(value, tuple | list) and isinstance(default, tuple | list):
        return len(value) == len(default) and all(map(_is_same, value, default))
    return value is default or (
        all(isinstance(one, str | int | float) for one in (value, default)) and value == default
    )


def _stored_by(kind: type) -> set[str]:
    lazy = {name for name, member in inspect.getmembers_static(kind) if isinstance(member, functools.cached_property)}
    return lazy.union(*(_stored_in(code) for base in kind.__mro__ for code in _codes(base)))


@functools.cache
def _stored_in(code: CodeType) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"]


def _codes(kind: type) -> Iterator[CodeType]:
    for member in vars(kind).values():
        function: Any = member.fget if isinstance(member, property) else member
        is_method = isinstance(function, FunctionType | classmethod | staticmethod)
        if is_method and (code := getattr(inspect.unwrap(function), "__code__", None)):
            yield from nested_code(code)
