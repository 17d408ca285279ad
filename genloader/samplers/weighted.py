"""Items drawn by weight."""

from collections.abc import Sequence

import numpy as np

from genloader.arguments import Key, optional_whole, per_item
from genloader.errors import brief
from genloader.pipeline.draws import Rng
from genloader.samplers.by_key import ByKey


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
