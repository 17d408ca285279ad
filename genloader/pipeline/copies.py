"""Copies of sources and transforms that share their data, but not their attributes."""

import copy
import itertools
import types
from typing import Any


def own_copy(value: Any, kinds: tuple[type, ...]) -> Any:
    """A shallow copy of the value, and of each object of these kinds that it holds, also in a container or a method."""
    copies: dict[int, Any] = {}

    def holds_one(part: Any) -> bool:
        if type(part) not in (list, tuple, dict):
            return isinstance(part, kinds)
        return any(map(holds_one, itertools.islice(part.values() if type(part) is dict else part, 4)))

    def copied(part: Any) -> Any:
        if isinstance(part, types.MethodType):
            return types.MethodType(part.__func__, copied(part.__self__))
        if isinstance(part, kinds) and id(part) not in copies:
            copies[id(part)] = twin = copy.copy(part)
            vars(twin).update({name: copied(inner) for name, inner in vars(twin).items()})
        elif type(part) is dict and holds_one(part):
            return {key: copied(inner) for key, inner in part.items()}
        elif type(part) in (list, tuple) and holds_one(part):
            return type(part)(map(copied, part))
        return copies.get(id(part), part)

    return copied(value)
