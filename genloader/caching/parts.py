"""Finds the parts of splits that must be in a source's key.

A part shares its source's entries, as equal items give equal samples. That no longer holds under a source that names
the part's items anew, as by their positions: its item 0 is then another in each part.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from genloader.caching.definitions import is_ours
from genloader.pipeline.source import Source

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
    """Whether each of the maker's items is one of these very objects, or a tuple with one.

    Numbers may be among them by chance, so they must stand alone, and in the part's order.
    """
    known, later = set(map(id, theirs)), map(id, theirs)

    def is_kept(item: Any) -> bool:
        values = item, *(item if isinstance(item, tuple) else ())
        return id(item) in later if type(item) is int else any(id(v) in known and type(v) is not int for v in values)

    return all(map(is_kept, itertools.islice(maker.items(), len(theirs))))
