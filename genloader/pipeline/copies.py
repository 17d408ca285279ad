"""Copies of sources and transforms that share their data, but not their attributes."""

import copy
import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

_LOOKED_AT = 4  # elements of a container, which may be the data itself


def own_copy(value: Any, kinds: tuple[type, ...], is_wanted: Callable[[Any], bool] = lambda _: True) -> Any:
    """A shallow copy of the value, and of each wanted object of these kinds in it, also in a container or a method."""
    copies: dict[int, Any] = {}

    def holds_one(part: Any) -> bool:
        if type(part) not in (list, tuple, dict):
            return isinstance(part, kinds)
        return any(map(holds_one, itertools.islice(part.values() if type(part) is dict else part, _LOOKED_AT)))

    def copied(part: Any) -> Any:
        if isinstance(part, types.MethodType):
            return types.MethodType(part.__func__, copied(part.__self__))
        if isinstance(part, kinds) and id(part) not in copies and (part is value or is_wanted(part)):
            copies[id(part)] = twin = copy.copy(part)
            vars(twin).update({name: copied(inner) for name, inner in vars(twin).items()})
        elif type(part) is dict and holds_one(part):
            return {key: copied(inner) for key, inner in part.items()}
        elif type(part) in (list, tuple) and holds_one(part):
            return type(part)(map(copied, part))
        return copies.get(id(part), part)

    whole = copied(value)
    for twin in copies.values():
        vars(twin).update({name: _relinked(inner, copies) for name, inner in vars(twin).items()})
    return whole


def _relinked(part: Any, copies: dict[int, Any]) -> Any:
    """A dict's keys and a partial follow the copies that were made, but cause none."""

    def followed(one: Any) -> Any:
        if isinstance(one, types.MethodType) and id(one.__self__) in copies:
            return types.MethodType(one.__func__, copies[id(one.__self__)])
        return copies.get(id(one), one)

    if type(part) is dict and any(id(key) in copies for key in itertools.islice(part, _LOOKED_AT)):
        return {followed(key): inner for key, inner in part.items()}
    if type(part) is functools.partial:
        keywords = {name: followed(one) for name, one in part.keywords.items()}
        twin = functools.partial(followed(part.func), *map(followed, part.args), **keywords)
        vars(twin).update(vars(part))
        return twin
    return part
