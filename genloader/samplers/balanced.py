"""An equal share for each value, such as a label."""

from collections.abc import Sequence

import numpy as np

from genloader.arguments import Key, optional_whole
from genloader.pipeline.draws import Rng
from genloader.samplers.by_key import ByKey, shuffled_within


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
