"""Copies of sources and transforms that share their data, but not their attributes."""

import copy
import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

_LOOKED_AT = 32  # elements of a container, which may be the data itself


def own_copy(value: Any, is_copied: Callable[[Any], bool]) -> Any:
    """A shallow copy of the value, and of the chosen objects in it, also in containers, methods and partials."""
    copies: dict[int, Any] = {}

    def holds_one(part: Any) -> bool:
        if type(part) is types.MethodType:
            return holds_one(part.__self__)
        if type(part) is functools.partial:
            return holds_one((part.func, part.args, part.keywords))
        if type(part) in (list, tuple, dict):
            return any(map(holds_one, itertools.islice(part.items() if type(part) is dict else part, _LOOKED_AT)))
        return part is value or is_copied(part)

    def copied(part: Any) -> Any:
        if not holds_one(part):
            return part
        if type(part) is types.MethodType:
            return types.MethodType(part.__func__, copied(part.__self__))
        if type(part) is functools.partial:
            return functools.partial(copied(part.func), *copied(part.args), **copied(part.keywords))
        if type(part) in (list, tuple, dict):
            return type(part)(map(copied, part.items() if type(part) is dict else part))
        if id(part) not in copies:
            copies[id(part)] = twin = copy.copy(part)
            vars(twin).update({name: copied(inner) for name, inner in vars(twin).items()})
        return copies[id(part)]

    return copied(value)
