"""The argument `columns`, which shapes a sample of named values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from genloader.errors import brief

Columns = Sequence[str | list[str] | dict[str, str | list[str]]]


def shaped(columns: Columns, single: Callable[[str], Any], vector: Callable[[list[str]], Any]) -> Any:
    """The sample's structure, with a function's result in place of each name and of each list of names."""

    def filled(part: Any) -> Any:
        if isinstance(part, str):
            return single(part)
        if isinstance(part, Mapping) and part:
            return {key: filled(inner) for key, inner in part.items()}
        if isinstance(part, tuple) and part:
            return tuple(map(filled, part))
        if not (isinstance(part, list) and part and all(isinstance(name, str) for name in part)):
            raise ValueError(f"A part of columns is a name, a list of names or a dict of those; got {brief(part)}.")
        return vector(part)

    if isinstance(columns, str | Mapping) or not len(columns):
        raise ValueError(f"columns is a list, such as ['image', 'label']; got {brief(columns)}.")
    parts = filled(tuple(columns))
    return parts if len(parts) > 1 else parts[0]
