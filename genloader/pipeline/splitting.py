"""Divides a source by item."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from genloader.arguments import whole
from genloader.errors import brief
from genloader.pipeline.source import Source
from genloader.pipeline.wrapper import SourceWrapper

Key = str | Callable[[Any], Hashable] | Sequence[Hashable] | np.ndarray

_DRAW_KEY = (5,)  # apart from the loader's draws with the same seed. Changing it changes users' parts.


def split(
    source: Source, fractions: Mapping[str, float], seed: int = 0, stratify: Key | None = None, group: Key | None = None
) -> dict[str, Source]:
    """Divides the items at random, as in `split(source, {"train": 0.8, "validation": 0.2})`.

    All samples of an item fall on one side, and each part keeps the order of the items.

    Args:
        source: One whose items are a sequence.
        fractions: Each part's name and share. The shares add up to 1.
        seed: The same seed and items give the same parts.
        stratify: A function of the item, the name of its attribute or key, or a list with a value for each item.
            The items of each value are divided in those shares.
        group: The same kind of thing. Items with equal values, such as one speaker's, stay together.
    """
    shares, wrapped = _checked(fractions), SourceWrapper(source)
    name = wrapped.traits.name
    items: Any = wrapped.items()
    is_sequence = hasattr(items, "__len__") and hasattr(items, "__getitem__")
    if not is_sequence or hasattr(items, "of_cycle"):  # a weighted mix has other items in each epoch
        advice = (
            "Split its sources, and mix the parts"
            if is_sequence
            else "Return a list from items(), or divide a dataset with take() and skip()"
        )
        raise TypeError(f"split needs a fixed sequence of items, which {name} does not have. {advice}.")
    bits = np.random.PCG64(np.random.SeedSequence(whole("seed", seed, 0), spawn_key=_DRAW_KEY))
    order = np.argsort(bits.random_raw(len(items))).tolist()
    strata: list[Any] = _values(items, stratify, "stratify") if stratify is not None else [None] * len(items)
    if group is not None:
        sides = _divide_groups(order, strata, _values(items, group, "group"), shares)
    else:
        sides = _divide_items(order, strata, shares)
    parts = {part: np.flatnonzero(sides == number) for number, part in enumerate(fractions)}
    for part, indices in parts.items():
        if not len(indices):
            raise ValueError(
                f"{name} has too few {'items' if group is None else 'groups'} to give any to {brief(part)}."
            )
    return {part: Part(source, items, indices) for part, indices in parts.items()}


class Part(SourceWrapper):
    """Some of a source's items."""

    _parent_only = "_items", "positions"

    def __init__(self, source: Source, items: Sequence, positions: np.ndarray) -> None:
        super().__init__(source)
        self._items, self.positions = [items[at] for at in positions.tolist()], positions

    def items(self) -> list:
        return list(self._items)


def _checked(fractions: Any) -> list[float]:
    shares = list(fractions.values()) if isinstance(fractions, Mapping) else []
    if not all(isinstance(share, Real) and float(share) > 0 for share in shares) or not math.isclose(
        sum(shares), 1, abs_tol=1e-6
    ):
        raise ValueError(
            f"fractions must be positive and add up to 1, as in {{'train': 0.8, 'test': 0.2}}; got {brief(fractions)}."
        )
    return shares


def _values(items: Sequence, key: Key, argument: str) -> list[Hashable]:
    def named(item: Any, name: str) -> Any:
        try:
            return item[name] if isinstance(item, Mapping) else getattr(item, name)
        except (AttributeError, KeyError):
            raise ValueError(f"{argument}={brief(key)}, but item {brief(item)} has no such attribute or key.") from None

    if isinstance(key, str) or callable(key):
        values = [named(items[at], key) if isinstance(key, str) else key(items[at]) for at in range(len(items))]
    elif not np.iterable(key) or len(values := list(key)) != len(items):
        raise ValueError(f"{argument} takes a function, a name, or {len(items)} values; got {brief(key)}.")
    return [value if value == value else None for value in values]  # or every NaN would be a value of its own


def _divide_items(order: list[int], strata: list[Hashable], shares: list[float]) -> np.ndarray:
    """Divides each stratum in the shares. What rounding leaves goes to the parts that are furthest behind in all."""
    members = defaultdict(list)
    for index in order:
        members[strata[index]].append(index)
    sides, sizes, dealt = np.empty(len(order), int), np.zeros(len(shares)), 0
    for indices in members.values():
        dealt += len(indices)
        counts = np.floor(np.multiply(shares, len(indices)) + 1e-9).astype(int)
        behind = np.multiply(shares, dealt) - sizes - counts
        counts[np.argsort(-behind, kind="stable")[: max(0, len(indices) - counts.sum())]] += 1
        sides[indices] = np.repeat(np.arange(len(shares)), counts)[: len(indices)]
        sizes += counts
    return sides


def _divide_groups(order: list[int], strata: list[Hashable], groups: list[Hashable], shares: list[float]) -> np.ndarray:
    """Gives each group, the large ones first, to the part that has the least of its share of that group's strata."""
    members = defaultdict(list)
    for index in order:
        members[groups[index]].append(index)
    sides = np.empty(len(order), int)
    held: list[Counter] = [Counter() for _ in shares]
    sizes = [0] * len(shares)
    # Sizes within a factor of four keep their random order, so that the seed still decides.
    largest = max(map(len, members.values()), default=0)
    ranked = sorted(members.values(), key=lambda indices: len(indices) * 4 < largest)
    for left, indices in zip(range(len(ranked), 0, -1), ranked):
        mix = Counter(strata[index] for index in indices)
        empty = [part for part, size in enumerate(sizes) if not size]
        costs = {
            part: (sum(n * (held[part][stratum] + n / 2) for stratum, n in mix.items()) / shares[part], sizes[part])
            for part in (empty if left <= len(empty) else range(len(shares)))
        }
        part = min(costs, key=costs.__getitem__)
        sides[indices] = part
        held[part] += mix
        sizes[part] += len(indices)
    return sides
