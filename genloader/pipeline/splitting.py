"""Divides a source by item: into parts, into folds, or to keep some."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from genloader.arguments import Key, flag, per_item, whole
from genloader.errors import GenloaderWarning, brief
from genloader.pipeline.source import Source
from genloader.pipeline.wrapper import SourceWrapper

_DRAW_KEY = (5,)  # apart from the loader's draws with the same seed. Changing it changes users' parts.


def split(
    source: Source,
    fractions: Mapping[str, float],
    seed: int = 0,
    stratify: Key | None = None,
    group: Key | None = None,
    *,
    shuffle: bool = True,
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
        shuffle: With `False`, the first share is the first items, as a split in time needs.
    """
    shares, items = _checked(fractions), _fixed_items("split", source)
    drawn_by = whole("seed", seed, 0) if flag("shuffle", shuffle) else None
    sides = _sides(source, items, list(zip(map(brief, fractions), shares)), drawn_by, stratify, group)
    return {part: Part(source, items, np.flatnonzero(sides == number)) for number, part in enumerate(fractions)}


def folds(
    source: Source, k: int, seed: int = 0, stratify: Key | None = None, group: Key | None = None
) -> list[tuple[Source, Source]]:
    """`k` pairs of `(train, validation)`, for cross-validation. Each item is in one of the validation parts.

    The other arguments are those of `split`.
    """
    items = _fixed_items("folds", source)
    shares = [(f"fold {number}", 1 / k) for number in range(whole("k", k, 2, max(2, len(items))))]
    sides = _sides(source, items, shares, whole("seed", seed, 0), stratify, group)
    return [
        (Part(source, items, np.flatnonzero(sides != number)), Part(source, items, np.flatnonzero(sides == number)))
        for number in range(k)
    ]


def subset(source: Source, keep: Sequence[int] | Sequence[bool] | Callable[[Any], bool] | np.ndarray) -> Source:
    """Some of the items: those at these positions and in their order, or for which a mask or function is true."""
    items = _fixed_items("subset", source)
    if callable(keep):
        keep = [bool(keep(items[at])) for at in range(len(items))]
    chosen = np.asarray(sorted(keep) if isinstance(keep, set | frozenset) else keep)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "biu"):
        raise TypeError(f"keep takes positions, a boolean mask, or a function of the item; got {brief(keep)}.")
    if chosen.dtype == bool and len(chosen) != len(items):
        raise ValueError(f"keep is a mask of {len(chosen):,} values, but there are {len(items):,} items.")
    if not len(positions := np.flatnonzero(chosen) if chosen.dtype == bool else chosen.astype(np.int64)):
        raise ValueError(f"keep leaves none of the {len(items):,} items of {SourceWrapper(source).traits.name}.")
    if len(wrong := positions[(positions < -len(items)) | (positions >= len(items))]):
        raise ValueError(f"keep has position {wrong[0]}, but there are {len(items):,} items.")
    if chosen.dtype != bool and len(chosen) == len(items) > 2 and set(positions.tolist()) <= {0, 1}:
        raise ValueError("keep has a 0 or a 1 for each item. If it is a mask, make it one with .astype(bool).")
    return Part(source, items, positions % len(items))


class Part(SourceWrapper):
    """Some of a source's items."""

    _parent_only = "_items", "_positions"

    def __init__(self, source: Source, items: Sequence, positions: np.ndarray) -> None:
        super().__init__(source)
        self._items, self._positions = [items[at] for at in positions.tolist()], positions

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


def _fixed_items(caller: str, source: Source) -> Sequence:
    items: Any = (wrapped := SourceWrapper(source)).items()
    if warning := getattr(type(items), "split_warning", None):
        warnings.warn(warning, GenloaderWarning, stacklevel=3)
    is_sequence = hasattr(items, "__len__") and hasattr(items, "__getitem__")
    if is_sequence and not hasattr(items, "of_cycle"):  # a weighted mix has other items in each epoch
        return items
    advice = (
        "Split its sources, and mix the parts"
        if is_sequence or hasattr(items, "lanes")
        else "Return a list from items(), or divide a dataset with take() and skip()"
    )
    raise TypeError(f"{caller} needs a fixed sequence of items, which {wrapped.traits.name} does not have. {advice}.")


def _sides(
    source: Source,
    items: Sequence,
    parts: list[tuple[str, float]],
    seed: int | None,
    stratify: Key | None,
    group: Key | None,
) -> np.ndarray:
    """The number of each item's part. Without a seed, the items are dealt in their order."""
    order, shares = list(range(len(items))), [share for _, share in parts]
    if seed is not None:
        bits = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=_DRAW_KEY))
        order = np.argsort(bits.random_raw(len(items))).tolist()
    strata: Any = [None] * len(items) if stratify is None else per_item("stratify", stratify, items)
    if group is None:
        sides = _divide_items(order, strata, shares)
    elif seed is not None:
        sides = _divide_groups(order, strata, list(per_item("group", group, items)), shares)
    elif stratify is None:
        sides = _divide_groups_in_order(list(per_item("group", group, items)), shares)
    else:
        raise ValueError("With shuffle=False, stratify and group cannot go together.")
    for (part, _), size in zip(parts, np.bincount(sides, minlength=len(parts))):
        if not size:
            name, units = SourceWrapper(source).traits.name, "items" if group is None else "groups"
            raise ValueError(f"{name} has too few {units} to give any to {part}.")
    return sides


def _divide_groups_in_order(groups: list[Hashable], shares: list[float]) -> np.ndarray:
    """The groups, as they first appear, are cut nearest to the shares. Each part gets one, if there are enough."""
    sizes = Counter(groups)
    ends, cuts = np.cumsum([0, *sizes.values()]), [0]
    for left, share in zip(range(len(shares) - 1, 0, -1), np.cumsum(shares)):
        nearest = int(np.argmin(np.abs(ends - share * len(groups))))
        cuts.append(max(cuts[-1] + 1, min(nearest, len(sizes) - left)))
    side_of = dict(zip(sizes, np.searchsorted(cuts[1:], np.arange(len(sizes)), side="right").tolist()))
    return np.array([side_of[group] for group in groups], int)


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
