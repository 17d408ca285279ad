"""Finds the items for which release 1.0.0 misread a file, so that only their entries are computed again.

A built-in whose reading was corrected has `_cache_was_misread(item)`. That may read the item's files through, and gives
`None` for anything that is not one of the built-in's own items.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from genloader.caching.built_ins import built_in_of
from genloader.pipeline.source import Source
from genloader.pipeline.wrapper import SourceWrapper

_DEPTH = 8


class Corrections:
    """`values` are all that the source's key was made of, so they hold the built-ins that the user's code does."""

    def __init__(self, source: Source, values: Iterable[Any]) -> None:
        self._source = source
        found = [inner for value in values if isinstance(value, Source) for inner in _within(value)]
        found += [held for one in found if _is(one, "Cached") for held in one._corrections.readers]
        self.readers = list({id(one): one for one in found if hasattr(built_in_of(one), "_cache_was_misread")}.values())
        self._of_any_item: dict[int, bool] = {}  # by the reader's place

    def touch(self, item: Any) -> bool:
        idle = _not_mixed_in(self._source, item)
        return any(self._misread(place, item) for place, reader in enumerate(self.readers) if id(reader) not in idle)

    def _misread(self, place: int, item: Any) -> bool:
        """If the item holds none of the reader's own, the user's code may have read any of them for it."""
        reader = self.readers[place]
        kind = built_in_of(reader)
        with contextlib.suppress(*[AttributeError] * (type(reader) is not kind)):  # a subclass need not call __init__
            if verdicts := {kind._cache_was_misread(reader, part) for part in _parts(item, _DEPTH)} - {None}:
                return True in verdicts
            if place not in self._of_any_item:
                self._of_any_item[place] = any(kind._cache_was_misread(reader, own) for own in kind.items(reader))
        return self._of_any_item.get(place, False)


def _is(source: Any, name: str) -> bool:
    return getattr(built_in_of(source), "__name__", "") == name


def _inner(source: Any) -> list:
    if _is(source, "Mix"):
        return source.sources
    return [source.source] if _is(source, "Pipe") or isinstance(source, SourceWrapper) else []


def _within(source: Any) -> Iterator[Any]:
    yield source
    for inner in _inner(source):
        yield from _within(inner)


def _not_mixed_in(source: Any, item: Any) -> set[int]:
    """The ids of the sources that a mix does not ask for this item."""
    if not _is(source, "Mix"):
        return {one for inner in _inner(source) for one in _not_mixed_in(inner, item)}
    if getattr(item, "_fields", None) != ("source", "item"):  # a wrapper has made items of its own
        return set()
    chosen = source.sources[item.source]
    return (set(map(id, _within(source))) - set(map(id, _within(chosen)))) | _not_mixed_in(chosen, item.item)


def _parts(item: Any, depth: int) -> Iterator[Any]:
    yield item
    if depth and isinstance(item, tuple | list | dict):
        for part in item.values() if isinstance(item, dict) else item:
            yield from _parts(part, depth - 1)
