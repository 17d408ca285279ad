"""What the samplers share that go by a value of each item."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from genloader.arguments import Key, per_item
from genloader.pipeline.draws import Rng
from genloader.pipeline.sampler import Sampler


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
