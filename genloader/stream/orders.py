"""A cycle's order of items: as they are, shuffled, or as a `Sampler` says.

An order is of *keys*, on which the draws depend. An item's is its index, plus `REPEAT` for each time it came before.
"""

import copy
import itertools
import operator
import zlib
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np

from genloader.arguments import whole
from genloader.errors import brief
from genloader.pipeline.draws import Purpose, keyed_rng, permutation
from genloader.pipeline.failures import Failure
from genloader.pipeline.sampler import Sampler
from genloader.user_code import is_ours

REPEAT = 0x1_9E37_79B9  # Above any index. Its low 32 bits, which seed the global generators, are odd.


class Order:
    """An order of items. It follows from the cycle's number alone, so resuming needs nothing but its `facts`."""

    is_complete = False  # every item comes once in a cycle
    is_fixed = False  # every cycle has the same order
    together = 1  # keys in a row that go to one shard

    def facts(self) -> dict[str, Any]:
        """Its settings, as JSON, which a stored state must match."""
        return {}

    def size(self, total: int) -> int:
        """The length of every order of so many items."""
        return total

    def keys(self, items: Sequence, cycle: int) -> Any:
        """The keys of a cycle's items in their order, as a range or an array."""
        raise NotImplementedError

    def arrange(self, entries: Iterator[Any], cycle: int) -> Iterator[Any]:
        """Puts lazy items in their order. Each entry is an item's index and the item."""
        raise NotImplementedError


class InOrder(Order):
    is_complete = is_fixed = True

    def keys(self, items: Sequence, cycle: int) -> range:
        return range(len(items))

    def arrange(self, entries: Iterator[Any], cycle: int) -> Iterator[Any]:
        return entries


class Shuffled(Order):
    """Permutes a sequence whole, and lazy items a `group` at a time."""

    is_complete = True

    def __init__(self, seed: int, group: int) -> None:
        self._seed, self._group = seed, group

    def keys(self, items: Sequence, cycle: int) -> Any:
        return permutation(len(items), self._seed, Purpose.ITEM_ORDER, cycle)

    def arrange(self, entries: Iterator[Any], cycle: int) -> Iterator[Any]:
        for number in itertools.count():
            if not (group := list(itertools.islice(entries, self._group))):
                return
            for at in permutation(len(group), self._seed, Purpose.ITEM_ORDER, cycle, number).tolist():
                yield group[at]


class Sampled(Order):
    """The order that a `Sampler` gives. Its order for cycle 0 fixes the length, and stands for it in a state."""

    def __init__(self, sampler: Sampler, seed: int, items: Sequence) -> None:
        self._seed, self._name = seed, type(sampler).__name__
        try:
            self._sampler = copy.deepcopy(sampler)
        except Exception as error:
            raise TypeError(f"The loader must copy its sampler, but {self._name} cannot be copied: {error}") from error
        self._is_ours = is_ours(type(sampler).order)
        self.together = whole(f"{self._name}.together", sampler.together)
        self._settings = {name: _plain(value) for name, value in vars(sampler).items() if name[0] != "_"}
        self._first = self._positions(items, 0)
        if not len(self._first):
            raise ValueError(f"{self._name}.order() gave no positions.")
        if not self._is_ours and not np.array_equal(self._first, self._positions(items, 0)):
            raise ValueError(
                f"{self._name}.order() gave two orders for one epoch, so resuming and shards would repeat some items "
                "and miss others. Draw only from rng, and go by rng.epoch."
            )

    def facts(self) -> dict[str, Any]:
        return {"sampler": [self._name, self._settings, zlib.crc32(self._first.astype("<i8").data)]}

    def size(self, total: int) -> int:
        return len(self._first)

    def keys(self, items: Sequence, cycle: int) -> np.ndarray:
        positions = self._positions(items, cycle) if cycle else self._first
        if len(positions) != len(self._first):
            raise ValueError(
                f"{self._name}.order() gave {len(positions):,} positions for epoch {cycle}, and {len(self._first):,} "
                "for epoch 0. Its length must not change between epochs."
            )
        return positions + REPEAT * _times_before(positions)

    def _positions(self, items: Sequence, cycle: int) -> np.ndarray:
        lent: Any = items if self._is_ours or not isinstance(items, list | np.ndarray) else items[:]
        if isinstance(lent, np.ndarray) and lent is not items:
            lent.flags.writeable = False
        try:
            given = self._sampler.order(lent, keyed_rng(self._seed, Purpose.SAMPLER, False).in_epoch(cycle))
            positions = np.array(list(given) if isinstance(given, Iterator) else given)
        except Exception as error:
            raise Failure.of(error, f"{self._name}.order(), for epoch {cycle}").error from error.__cause__
        if isinstance(lent, list) and lent is not items and not all(map(operator.is_, lent, items)):
            raise ValueError(f"{self._name}.order() changed its items. Leave them be, and return their positions.")
        if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
            raise TypeError(f"{self._name}.order() must give a list of positions, as integers; got {brief(given)}.")
        if len(wrong := positions[(positions < 0) | (positions >= len(items))]):
            raise ValueError(f"{self._name}.order() gave position {wrong[0]}, but there are {len(items):,} items.")
        return positions.astype(np.int64, copy=False)


def _plain(value: Any) -> Any:
    """A setting as JSON, or None. A path is left out, as the data may move."""
    if isinstance(value, Real | np.bool_):
        return repr(float(value))
    if isinstance(value, list | tuple) and len(value) <= 16:
        return list(map(_plain, value))
    return value if isinstance(value, str) and len(value) < 64 and "/" not in value and "\\" not in value else None


def _times_before(positions: np.ndarray) -> np.ndarray:
    """How often each position has come before in the list."""
    size, counts = len(positions), np.bincount(positions)
    times = np.zeros(size, np.int64)
    if counts.max() > 1:
        by_item = np.sort(positions * size + np.arange(size)) % size  # as a stable argsort, in a tenth of its time
        times[by_item] = np.arange(size) - np.repeat(np.cumsum(counts) - counts, counts)
    return times
