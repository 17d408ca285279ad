"""An epoch's order of items. A new sampler is a subclass, and a line in `plan.sampler_for`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from genloader.pipeline.draws import Purpose, permutation


class Sampler:
    """Orders each cycle's items from the cycle's number alone, so that resuming needs nothing but its `facts`."""

    is_complete = False  # every item comes once in a cycle
    is_fixed = False  # every cycle has the same order

    def facts(self) -> dict[str, Any]:
        """Its settings, as JSON, which a stored state must match."""
        raise NotImplementedError

    def size(self, total: int) -> int:
        """The length of every order of so many items."""
        return total

    def order(self, items: Sequence, cycle: int) -> Any:
        """Indices of the items, as a range or an array."""
        raise NotImplementedError

    def arrange(self, entries: Iterator[Any], cycle: int) -> Iterator[Any]:
        """Lazy items, each paired with its index, in their order."""
        raise TypeError(f"{type(self).__name__} needs a sequence of items, but these are lazy.")


class InOrder(Sampler):
    is_complete = is_fixed = True

    def facts(self) -> dict[str, Any]:
        return {"shuffle": False}

    def order(self, items: Sequence, cycle: int) -> range:
        return range(len(items))

    def arrange(self, entries: Iterator[Any], cycle: int) -> Iterator[Any]:
        return entries


class Shuffled(Sampler):
    """Permutes a sequence whole, and lazy items a `group` at a time."""

    is_complete = True

    def __init__(self, seed: int, group: int) -> None:
        self._seed, self._group = seed, group

    def facts(self) -> dict[str, Any]:
        return {"shuffle": True}

    def order(self, items: Sequence, cycle: int) -> Any:
        return permutation(len(items), self._seed, Purpose.ITEM_ORDER, cycle)

    def arrange(self, entries: Iterator[Any], cycle: int) -> Iterator[Any]:
        for number in itertools.count():
            if not (group := list(itertools.islice(entries, self._group))):
                return
            for at in permutation(len(group), self._seed, Purpose.ITEM_ORDER, cycle, number).tolist():
                yield group[at]
