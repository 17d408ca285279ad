"""Deals items to the parts of a split. Each function gives the number of each item's part.

Users' splits depend on every detail here, so a change to it is a break.
"""

import hashlib
import json
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from numbers import Real

import numpy as np

from genloader.pipeline.items import RowsOfFiles
from genloader.pipeline.kinship import Name, texts_in, without_folders

_DRAW_KEY = (5,)  # It keeps these draws apart from those of a loader with the same seed.
_ROWS_AT_ONCE = 1 << 16


def ranks_by_position(count: int, seed: int) -> np.ndarray:
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=_DRAW_KEY)).random_raw(count)


def ranks_by_name(names: list[Name], seed: int, others: np.ndarray) -> np.ndarray:
    """A hash of each name and of how often it came before. What has no name keeps its rank from `others`."""
    ranks, times = others.copy(), Counter[Name]()
    for position, name in enumerate(names):
        if name:
            text = json.dumps([seed, times[name], *name])
            ranks[position] = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")
            times[name] += 1
    return ranks


def ranks_by_row(items: RowsOfFiles, count: int, seed: int) -> np.ndarray:
    """The rank of each file's name seeds a SplitMix64 generator, whose draws are the ranks of the file's rows."""
    names = without_folders([(path,) for path in items._gl_paths()])
    of_files, ranks = ranks_by_name(names, seed, np.zeros(len(names), np.uint64)), np.empty(count, np.uint64)
    for start in range(0, count, _ROWS_AT_ONCE):
        files, rows = items._gl_rows(start, start + _ROWS_AT_ONCE)
        bits = of_files[files] + (rows + 1).astype(np.uint64) * 0x9E3779B97F4A7C15
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
        ranks[start : start + _ROWS_AT_ONCE] = bits ^ bits >> 31
    return ranks


def numbered(values: Sequence[Hashable] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A number for each value, from 0 in the order in which they first appear, and the position of each first."""
    numbers: dict[Hashable, int] = {}
    codes, firsts = np.empty(len(values), np.int32 if len(values) < 2**31 else np.int64), []
    for start in range(0, len(values), _ROWS_AT_ONCE):
        some, known = values[start : start + _ROWS_AT_ONCE], len(numbers)
        some = some.tolist() if isinstance(some, np.ndarray) else some
        for value in dict.fromkeys(some):
            numbers.setdefault(value, len(numbers))
        codes[start : start + len(some)] = own = np.fromiter(map(numbers.__getitem__, some), codes.dtype, len(some))
        firsts.append(start + np.maximum.accumulate(own).searchsorted(np.arange(known, len(numbers))))
    return codes.astype(np.min_scalar_type(-len(numbers))), np.concatenate(firsts)


def ranks_of_values(values: Sequence[Hashable], seed: int, others: np.ndarray) -> np.ndarray:
    """A rank for each item that follows from its value, such as its speaker or class, and not from the item."""
    firsts: dict[Hashable, int] = {}
    for position, value in enumerate(values):
        firsts.setdefault(value, position)
    names = [(repr(float(value)),) if isinstance(value, Real) else texts_in(value) for value in firsts]
    rank_of = dict(zip(firsts, ranks_by_name(without_folders(names), seed, others[list(firsts.values())])))
    return np.array([rank_of[value] for value in values], np.uint64)


def joined(count: int, ties: Iterable[tuple[int, Hashable]]) -> np.ndarray:
    """For each item, the position of the first item that it is tied to, directly or through others."""
    leaders, first_with = list(range(count)), dict[Hashable, int]()

    def leader_of(position: int) -> int:
        while leaders[position] != position:
            leaders[position] = leaders[leaders[position]]
            position = leaders[position]
        return position

    for position, key in ties:
        if (other := first_with.setdefault(key, position)) != position:
            earlier, later = sorted((leader_of(other), leader_of(position)))
            leaders[later] = earlier
    return np.array(list(map(leader_of, range(count))), np.int64)


def deal_by_rank(
    ranks: np.ndarray, leaders: np.ndarray, strata: Sequence[Hashable], offsets: np.ndarray, shares: list[float]
) -> np.ndarray:
    """Lines the items up and cuts the line, so that one item more moves only those beside a cut.

    Items with one leader form a *unit*, which has its leader's rank and the rarest stratum among its items. Each
    stratum is spread evenly along the line in the order of its ranks. Its offset, from 0 to 1, says how it is rounded.
    """
    units, unit_of, sizes = np.unique(leaders, return_inverse=True, return_counts=True)
    numbers: dict[Hashable, int] = {}
    stratum_of = np.array([numbers.setdefault(stratum, len(numbers)) for stratum in strata], np.int64)
    by_rarity = np.lexsort((np.bincount(stratum_of)[stratum_of], unit_of))
    rarest = by_rarity[np.cumsum(sizes) - sizes]  # an item of each unit
    return _deal_units(ranks[units], sizes, stratum_of[rarest], offsets[rarest], shares)[unit_of]


def deal_singly(ranks: np.ndarray, strata: np.ndarray | None, offsets: np.ndarray, shares: list[float]) -> np.ndarray:
    """As `deal_by_rank`, for items that are each a unit, and in far less time and memory. It overwrites `ranks`.

    `strata` are from `numbered`, and `offsets` has one for each stratum.
    """
    along = ranks  # the line
    if strata is not None:
        order = np.argsort(ranks)
        along, totals = ranks.view(np.float64), np.bincount(strata)
        before = np.zeros(len(totals), np.int64)  # items of each stratum so far
        for start in range(0, len(order), _ROWS_AT_ONCE):
            some = order[start : start + _ROWS_AT_ONCE]
            some = some[np.argsort(strata[some], kind="stable")]
            stratum = strata[some]
            earlier = before[stratum] + np.arange(len(some)) - stratum.searchsorted(stratum)
            along[some] = (earlier + offsets[stratum]) / totals[stratum]
            np.add.at(before, stratum, 1)
        del order
    cuts, left, wanted = [], len(along), 0.0
    for part in range(len(shares) - 1, 0, -1):
        wanted += shares[part] * len(along)
        taken = max(0, min(max(1, math.ceil(wanted - 0.5)), left - part))
        left, wanted = left - taken, wanted - taken
        cuts += [left] * (left < len(along))
    sides = np.zeros(len(along), np.min_scalar_type(-len(shares)))
    for first in np.partition(along, cuts)[cuts] if cuts else ():
        sides += along >= first
    return sides


def deal_groups(
    ranks: np.ndarray, groups: np.ndarray, strata: np.ndarray | None, offsets: np.ndarray, shares: list[float]
) -> np.ndarray:
    """As `deal_by_rank`, where the units are groups. `ranks` has one for each group, and `offsets` for each stratum."""
    sizes, of_units = np.bincount(groups), np.zeros(len(ranks), np.int64)
    if strata is not None:
        by_rarity = np.argsort(np.bincount(strata), kind="stable")
        rarity = np.argsort(by_rarity).astype(strata.dtype)
        rarest = np.full(len(ranks), len(by_rarity) - 1, strata.dtype)
        np.minimum.at(rarest, groups, rarity[strata])
        of_units = by_rarity[rarest]
    sides = _deal_units(ranks, sizes, of_units, offsets[of_units], shares)
    return sides.astype(np.min_scalar_type(-len(shares)))[groups]


def _deal_units(
    ranks: np.ndarray, sizes: np.ndarray, strata: np.ndarray, offsets: np.ndarray, shares: list[float]
) -> np.ndarray:
    order = np.lexsort((ranks, strata))
    stratum, size = strata[order], sizes[order]
    totals = np.bincount(stratum, size)
    before = np.cumsum(size) - size - (np.cumsum(totals) - totals)[stratum]
    line = order[np.argsort((before + offsets[order] * size) / totals[stratum], kind="stable")]
    return _cut(line.tolist(), sizes.tolist(), shares)


def _cut(line: list[int], sizes: list[int], shares: list[float]) -> np.ndarray:
    """Fills the parts from the end of the line. A part passes over a unit that would take it further from its share."""
    sides, waiting, total, wanted = np.zeros(len(line), int), line[::-1], sum(sizes), 0.0
    for part in range(len(shares) - 1, 0, -1):
        wanted += shares[part] * total
        taken: list[int] = []
        for unit in waiting:
            if wanted <= 0.5 or len(waiting) - len(taken) <= part:  # Each earlier part needs a unit too.
                break
            if sizes[unit] < 2 * wanted:
                taken.append(unit)
                wanted -= sizes[unit]
        if not taken and len(waiting) > part:
            taken = [min(waiting, key=sizes.__getitem__)]
            wanted -= sizes[taken[0]]
        sides[taken] = part
        waiting = [unit for unit in waiting if not sides[unit]]
    return sides


def deal_by_position(
    count: int,
    seed: int | None,
    strata: Sequence[Hashable] | None,
    groups: Sequence[Hashable] | None,
    shares: list[float],
) -> np.ndarray:
    """For items that are known only by their positions. Without a seed, they are dealt in their order."""
    if seed is None and groups is not None:
        return _divide_groups_in_order(groups, shares)
    order = list(range(count)) if seed is None else np.argsort(ranks_by_position(count, seed)).tolist()
    strata = [None] * count if strata is None else strata
    return _divide_items(order, strata, shares) if groups is None else _divide_groups(order, strata, groups, shares)


def _divide_groups_in_order(groups: Sequence[Hashable], shares: list[float]) -> np.ndarray:
    """The groups, as they first appear, are cut nearest to the shares. Each part gets one, if there are enough."""
    sizes = Counter(groups)
    ends, cuts = np.cumsum([0, *sizes.values()]), [0]
    for left, share in zip(range(len(shares) - 1, 0, -1), np.cumsum(shares)):
        nearest = int(np.argmin(np.abs(ends - share * len(groups))))
        cuts.append(max(cuts[-1] + 1, min(nearest, len(sizes) - left)))
    side_of = dict(zip(sizes, np.searchsorted(cuts[1:], np.arange(len(sizes)), side="right").tolist()))
    return np.array([side_of[group] for group in groups], int)


def _divide_items(order: list[int], strata: Sequence[Hashable], shares: list[float]) -> np.ndarray:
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


def _divide_groups(
    order: list[int], strata: Sequence[Hashable], groups: Sequence[Hashable], shares: list[float]
) -> np.ndarray:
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
