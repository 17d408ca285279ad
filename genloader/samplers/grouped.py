"""Batches of several items each of several values."""

from collections.abc import Sequence

import numpy as np

from genloader.arguments import Key, whole
from genloader.pipeline.draws import Rng
from genloader.samplers.by_key import ByKey, shuffled_within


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
