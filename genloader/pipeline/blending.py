"""What `items()` gives for a mix by sample, whose order only the loader can work out."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from genloader.pipeline.items import Rotating, as_sequence, items_of
from genloader.pipeline.source import Source


class Mixed(NamedTuple):
    """An item of a mix. It also has the attributes, or keys, of the original item."""

    source: int
    item: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.item[name] if isinstance(self.item, Mapping) and name in self.item else getattr(self.item, name)


class Lane(NamedTuple):
    """One source of the mix, or of a mix within it."""

    source: Source
    numbers: tuple[int, ...]  # that lead to it, from the innermost mix
    weight: float

    def items(self) -> Iterable[Mixed]:
        if (sequence := as_sequence(items_of(self.source), is_kept=True)) is None:
            return self._lazily()
        return (_RotatingItems if isinstance(sequence, Rotating) else _Items)(self, sequence)

    def _lazily(self) -> Iterator[Mixed]:
        """It calls `items()` in the thread that reads, to which a database cursor is bound."""
        yield from map(self.mixed, items_of(self.source))

    def mixed(self, item: Any) -> Mixed:
        for number in self.numbers:
            item = Mixed(number, item)
        return item


class Blend:
    def __init__(self, sources: Sequence[Source], weights: Sequence[float]) -> None:
        self.lanes: list[Lane] = []
        for number, (source, weight) in itertools.compress(enumerate(zip(sources, weights)), weights):
            inner = found.lanes if isinstance(found := items_of(source), Blend) else [Lane(source, (), 1)]
            share = float(weight / sum(weights))
            self.lanes += [Lane(lane.source, (*lane.numbers, number), lane.weight * share) for lane in inner]

    def __iter__(self) -> Iterator[Any]:
        raise TypeError(
            "A mix with unit='sample' has no one order of items, so they cannot be split, sampled or mixed by item. "
            "Do that to its sources, and mix the results."
        )


class _Items(Sequence):
    def __init__(self, lane: Lane, items: Any) -> None:
        self._lane, self._items = lane, items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, at: Any) -> Any:
        return self._lane.mixed(self._items[at])


class _RotatingItems(_Items):
    def of_cycle(self, cycle: int) -> Sequence:
        return _Items(self._lane, self._items.of_cycle(cycle))
