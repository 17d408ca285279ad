"""Finds the parts of splits that must be in a source's key.

A part shares its source's entries, as equal items give equal samples. That no longer holds under a source that names
the part's items anew, as by their positions: its item 0 is then another in each part.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from genloader.arguments import is_whole
from genloader.pipeline.source import Source
from genloader.user_code import is_ours

_PASSING_ON = "Pipe", "SourceWrapper", "Cached", "Part"


def renamed_items(source: Source, held_by: Callable[[Source], Iterable[Any]]) -> Iterator[list]:
    """The items of each such part. `held_by` gives the values in a source, at any depth."""
    for maker in _down_to(source, None):
        inner = (value for value in held_by(maker) if isinstance(value, Source))
        parts = {id(one): one for value in inner for one in _down_to(value, "Part") if _chooser(one) == "Part"}
        yield from (items for part in parts.values() if not _are_kept(items := list(part.items()), maker))


def _chooser(source: Source) -> str | None:
    """The name of the class of ours whose `items` it has."""
    method = type(source).items
    return method.__qualname__.partition(".")[0] if is_ours(method) else None


def _down_to(source: Any, last: str | None) -> Iterator[Source]:
    """The first sources, going inwards, that are of the class `last` or make their items themselves."""
    if (name := _chooser(source)) == "Mix" or (name in _PASSING_ON and name != last):
        for inner in source.sources if name == "Mix" else [source.source]:
            yield from _down_to(inner, last)
    else:
        yield source


def _are_kept(theirs: list, maker: Source) -> bool:
    """Whether each of the maker's items is one of these very objects or numbers, or a tuple with one."""
    numbers = [item for item in theirs if is_whole(item)]
    if sorted(numbers) == list(range(len(theirs))) != numbers:  # Positions would pass for these.
        return False
    known, known_numbers = {id(item) for item in theirs if not is_whole(item)}, set(numbers)

    def is_kept(item: Any) -> bool:
        values = item if isinstance(item, tuple) and item else [item]
        is_their_number = is_whole(values[0]) and values[0] in known_numbers  # a later one may be there by chance
        return is_their_number or not known.isdisjoint(map(id, [item, *values]))

    items = maker.items()
    return all(map(is_kept, itertools.islice(items, len(items if isinstance(items, Sized) else theirs))))
