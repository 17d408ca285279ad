"""Built-in samplers, which choose and order each epoch's items. They draw only raw bits, which NumPy keeps stable."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from genloader.arguments import Key, optional_whole, per_item, whole
from genloader.errors import brief
from genloader.pipeline.draws import Rng
from genloader.pipeline.sampler import Sampler

__all__ = ["Balanced", "Grouped", "Weighted"]


class ByKey(Sampler):
    """Works the key out once, as a function of ten million items takes seconds."""

    def __init__(self, key: Key) -> None:
        self._key = copy.copy(key) if np.iterable(key) else key
        self._latest: tuple[Any, Any] = None, None

    def __deepcopy__(self, memo: dict) -> Self:
        twin = copy.copy(self)  # the key is our own, and is never changed
        vars(twin).update(copy.deepcopy(vars(self) | {"_key": None, "_latest": (None, None)}, memo), _key=self._key)
        return twin

    def _known(self, items: Sequence, rng: Rng) -> Any:
        if (latest := self._latest)[0] is not items:
            if hasattr(items, "of_cycle") and not (isinstance(self._key, str) or callable(self._key)):
                raise ValueError(
                    f"{type(self).__name__} has a list of values, but a weighted mix has other items in each epoch. "
                    "Give it a function or a name, or mix without weights."
                )
            latest = self._latest = items, self._learn(items, rng.in_epoch(0))
        return latest[1]

    def _learn(self, items: Sequence, rng: Rng) -> Any:
        """The items by value, in a random order that is the same in every epoch."""
        values = per_item("by", self._key, items)
        if isinstance(values, np.ndarray):
            _, firsts, codes = np.unique(values, return_index=True, return_inverse=True)
            codes = np.argsort(np.argsort(firsts))[codes]  # as they first appear, as for a list
        else:
            seen: dict[Any, int] = {}
            codes = np.array([seen.setdefault(value, len(seen)) for value in values])
        counts = np.bincount(codes)
        return _Values(shuffled_within(codes, rng), counts, np.cumsum(counts) - counts)


class _Values(NamedTuple):
    members: np.ndarray  # the positions of the first value's items, then the second's, and so on
    counts: np.ndarray
    starts: np.ndarray


def shuffled_within(piles: np.ndarray, rng: Rng) -> np.ndarray:
    """The indices that sort `piles`, with equal ones in a random order."""
    bits = np.uint64(max(1, int(piles.max()).bit_length()))
    keys = piles.astype(np.uint64) << (np.uint64(64) - bits) | rng.bit_generator.random_raw(len(piles)) >> bits
    return np.argsort(keys, kind="stable")


class Balanced(ByKey):
    """Gives each value an equal share, in every stretch. It goes through a value's items before it repeats any.

    A value with items to spare goes on in the next epoch where it left off.

    Args:
        by: A function of the item, the name of its attribute or key, or a list with a value for each item.
        size: The items in an epoch. By default, as many as there are.
    """

    def __init__(self, by: Key, size: int | None = None) -> None:
        super().__init__(by)
        self.size = optional_whole("size", size)

    def order(self, items: Sequence, rng: Rng) -> np.ndarray:
        members, counts, starts = self._known(items, rng)
        size, number = self.size or len(items), len(counts)
        # The values take turns without end, and an epoch is the next `size` of them.
        rounds, first = divmod(rng.epoch * size, number)
        turns, values = np.divmod(first + np.arange(size), number)
        behind = np.array([rounds % count for count in counts.tolist()])
        picks = members[starts[values] + (behind[values] + turns) % counts[values]]
        # Each value's picks are shuffled within each trip through its items, as counted from this epoch's start and
        # from the very first, and the values within each round.
        trips = (turns - (values < first)) // counts[values] + (behind[values] + turns) // counts[values]
        piles = values * (trips.max() + 1) + trips
        picks[np.argsort(values, kind="stable")] = picks[shuffled_within(piles, rng)]
        return picks[shuffled_within(turns, rng)]


class Grouped(ByKey):
    """Makes batches of `each` items of `groups` different values, as metric learning needs.

    The values take turns. One with fewer than `each` items repeats them. An epoch has as many whole batches as the
    items would fill, and the loader needs a `batch_size` of `groups * each`.

    Args:
        by: A function of the item, the name of its attribute or key, or a list with a value for each item.
        groups: Values in a batch.
        each: Items of each of them.
    """

    makes_batches = True

    def __init__(self, by: Key, groups: int, each: int) -> None:
        super().__init__(by)
        self.groups, self.each = whole("groups", groups), whole("each", each)
        self.together = self.groups * self.each

    def order(self, items: Sequence, rng: Rng) -> np.ndarray:
        members, counts, starts = self._known(items, rng)
        if (number := len(counts)) < self.groups:
            raise ValueError(f"Grouped needs at least groups={self.groups} different values, but `by` gives {number}.")
        members = members[shuffled_within(np.repeat(np.arange(number), counts), rng)]
        # Each round has the values in a new order, less those that would not fill a batch.
        wanted, in_round = max(1, len(items) // self.together) * self.groups, number - number % self.groups
        rounds = np.repeat(np.arange(-(-wanted // in_round)), number)
        is_used = np.zeros(len(rounds), bool)
        chosen = shuffled_within(rounds, rng).reshape(-1, number)[:, :in_round].ravel()[:wanted]
        is_used[chosen] = True
        earlier = np.cumsum(is_used.reshape(-1, number), axis=0).ravel()[chosen] - 1  # turns of the same value
        values = chosen[:, None] % number
        return members[starts[values] + (earlier[:, None] * self.each + np.arange(self.each)) % counts[values]].ravel()


class Weighted(ByKey):
    """Draws each item by its weight, with replacement.

    Args:
        weights: A function of the item, the name of its attribute or key, or a list with a number for each item.
        size: The items in an epoch. By default, as many as there are.
    """

    def __init__(self, weights: Key, size: int | None = None) -> None:
        super().__init__(weights)
        self.size = optional_whole("size", size)

    def _learn(self, items: Sequence, rng: Rng) -> np.ndarray:
        weights = np.asarray(per_item("weights", self._key, items))
        if weights.dtype.kind not in "biuf" or weights.ndim != 1 or not 0 <= weights.min() <= weights.max() < np.inf:
            raise ValueError(f"weights must be finite numbers of at least 0; got {brief(weights)}.")
        if not weights.any():
            raise ValueError("weights must not all be 0.")
        ends = np.cumsum(weights / weights.max(), dtype=np.float64)
        return ends / ends[-1]

    def order(self, items: Sequence, rng: Rng) -> np.ndarray:
        shares = (rng.bit_generator.random_raw(self.size or len(items)) >> np.uint64(11)) * 2.0**-53
        rising, positions = np.argsort(shares), np.empty(len(shares), np.int64)
        positions[rising] = np.searchsorted(self._known(items, rng), shares[rising], side="right")  # far quicker sorted
        return positions
