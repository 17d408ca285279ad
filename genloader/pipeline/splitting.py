"""Divides a source by item: into parts, into folds, or to keep some."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np

from genloader.arguments import Key, choice, flag, per_item, whole
from genloader.errors import brief
from genloader.pipeline import dealing
from genloader.pipeline.items import RowsOfFiles, taken
from genloader.pipeline.kinship import Kinship, Windows
from genloader.pipeline.source import Source
from genloader.pipeline.wrapper import SourceWrapper

By = Literal["name", "position"]


def split(
    source: Source,
    fractions: Mapping[str, float],
    seed: int = 0,
    stratify: Key | None = None,
    group: Key | None = None,
    *,
    shuffle: bool = True,
    by: By = "name",
) -> dict[str, Source]:
    """Divides the items at random, as in `split(source, {"train": 0.8, "validation": 0.2})`.

    All samples of an item fall on one side, and each part keeps the order of the items. Equal items stay together, as
    do a manifest's rows for one image or sound. Windows that share rows are cut in time, with a gap.

    Args:
        source: One whose items are a sequence.
        fractions: Each part's name and share. The shares add up to 1.
        seed: The same seed and items give the same parts.
        stratify: A function of the item, the name of its attribute or key, or a list with a value for each item.
            The items of each value are divided in those shares.
        group: The same kind of thing. Items with equal values, such as one speaker's, stay together.
        shuffle: With `False`, the first share is the first items.
        by: With `"name"`, an item that holds a path or text is ranked by a hash of it, so that adding a file moves
            almost nothing. `"position"` looks only at the items' positions, and takes them to be unrelated.
    """
    shares, items = _checked(fractions), _fixed_items("split", source)
    drawn_by = whole("seed", seed, 0) if flag("shuffle", shuffle) else None
    division = _Division(source, items, dict(zip(map(brief, fractions), shares)), drawn_by, stratify, group, by)
    # The larger of two parts gives up the windows that lie in the gap between them.
    kept, parts = np.empty(0, np.int64), {}
    for number in sorted(range(len(shares)), key=lambda number: (shares[number], -number)):
        parts[number] = division.apart(division.part(number), kept, brief(list(fractions)[number]))
        kept = np.concatenate([kept, parts[number]])
    return {name: Part(source, items, parts[number]) for number, name in enumerate(fractions)}


def folds(
    source: Source, k: int, seed: int = 0, stratify: Key | None = None, group: Key | None = None, *, by: By = "name"
) -> list[tuple[Source, Source]]:
    """`k` pairs of `(train, validation)`, for cross-validation. Each item is in one of the validation parts.

    The other arguments are those of `split`.
    """
    items = _fixed_items("folds", source)
    shares = {f"fold {number}": 1 / k for number in range(whole("k", k, 2, max(2, len(items))))}
    division = _Division(source, items, shares, whole("seed", seed, 0), stratify, group, by)
    pairs: list[tuple[Source, Source]] = []
    for number, name in enumerate(shares):
        validation = division.part(number)
        train = division.apart(np.flatnonzero(division.sides != number), validation, f"the training part of {name}")
        pairs.append((Part(source, items, train), Part(source, items, validation)))
    return pairs


def subset(source: Source, keep: Sequence[int] | Sequence[bool] | Callable[[Any], bool] | np.ndarray) -> Source:
    """Some of the items: those at these positions and in their order, or for which a mask or function is true."""
    items = _fixed_items("subset", source)
    if callable(keep):
        keep = np.array(per_item("keep", lambda item, is_kept=keep: bool(is_kept(item)), items), bool)  # type: ignore[misc]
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
    _has_items_at_hand = True

    def __init__(self, source: Source, items: Sequence, positions: np.ndarray) -> None:
        super().__init__(source)
        self._items, self._positions = taken(items, positions), positions

    def items(self) -> Sequence:
        return list(self._items) if isinstance(self._items, list) else self._items


def _checked(fractions: Any) -> list[float]:
    shares = list(fractions.values()) if isinstance(fractions, Mapping) else []
    are_positive = all(isinstance(share, Real) and float(share) > 0 for share in shares)
    if not (are_positive and math.isclose(sum(shares), 1, abs_tol=1e-6)):
        raise ValueError(
            f"fractions must be positive and add up to 1, as in {{'train': 0.8, 'test': 0.2}}; got {brief(fractions)}."
        )
    return shares


def _fixed_items(caller: str, source: Source) -> Sequence:
    items: Any = (wrapped := SourceWrapper(source)).items()
    is_sequence = hasattr(items, "__len__") and hasattr(items, "__getitem__")
    if is_sequence and not hasattr(items, "of_cycle"):  # A weighted mix has other items in each epoch.
        return items
    advice = (
        "Split its sources, and mix the parts"
        if is_sequence or hasattr(items, "lanes")
        else "Return a list from items(), or divide a dataset with take() and skip()"
    )
    raise TypeError(f"{caller} needs a fixed sequence of items, which {wrapped.traits.name} does not have. {advice}.")


class _Division:
    """The number of each item's part, in `sides`. Without a seed, the items are dealt in their order."""

    def __init__(
        self,
        source: Source,
        items: Sequence,
        shares: dict[str, float],
        seed: int | None,
        stratify: Key | None,
        group: Key | None,
        by: By,
    ) -> None:
        if seed is None and stratify is not None and group is not None:
            raise ValueError("With shuffle=False, stratify and group cannot go together.")
        self._name, self._count, self._shares, self._seed = SourceWrapper(source).traits.name, len(items), shares, seed
        kinship = Kinship(source, items) if choice("by", by, By) == "name" and len(items) else None
        if kinship and (reason := kinship.refusal()):
            raise ValueError(f"{reason} If the items are unrelated all the same, pass by='position'.")
        if kinship and group is None and kinship.hides_windows():
            raise ValueError(
                f"The windows of {self._name} share rows, and its own items() hides where they lie. Split the source "
                "first and wrap each part, or pass a group= that keeps whole series together. If the items are "
                "unrelated all the same, pass by='position'."
            )
        self._strata: Any = None if stratify is None else per_item("stratify", stratify, items)
        self._groups: Any = None if group is None else per_item("group", group, items)
        self._windows: Windows | None = None
        self._has_ties = False
        if kinship is None:
            self.sides = self._by_position()
        elif isinstance(items, RowsOfFiles) and seed is not None and not items._gl_may_repeat():
            self.sides = self._by_rows(items, seed)
        else:
            self.sides = self._by_kinship(kinship)
        self._check_sizes()

    def part(self, number: int) -> np.ndarray:
        return np.flatnonzero(self.sides == number)

    def apart(self, chosen: np.ndarray, others: np.ndarray, name: str) -> np.ndarray:
        """The chosen positions, without the windows that share a row with one of the others."""
        kept = chosen if self._windows is None else self._windows.apart(chosen, others)
        if 2 * len(kept) < len(chosen):
            raise ValueError(
                f"The windows of {self._name} share rows, and a gap that keeps the parts apart leaves {name} only "
                f"{len(kept):,} of its {len(chosen):,}. Pass a group= that keeps whole series together, or use "
                "shorter windows."
            )
        return kept

    def _by_position(self) -> np.ndarray:
        return dealing.deal_by_position(self._count, self._seed, self._strata, self._groups, [*self._shares.values()])

    def _by_rows(self, items: RowsOfFiles, seed: int) -> np.ndarray:
        """As `_by_kinship`, in arrays. Such items are all different, and are no windows."""
        ranks, shares = dealing.ranks_by_row(items, self._count, seed), [*self._shares.values()]
        strata, offsets = None, np.array([0.5])
        if self._strata is not None:
            strata, firsts = dealing.numbered(self._strata)
            offsets = dealing.ranks_of_values([self._strata[at] for at in firsts], seed, ranks[firsts]) / 2.0**64
        if self._groups is None:
            return dealing.deal_singly(ranks, strata, offsets, shares)
        groups, firsts = dealing.numbered(self._groups)
        ranks = dealing.ranks_of_values([self._groups[at] for at in firsts], seed, ranks[firsts])
        return dealing.deal_groups(ranks, groups, strata, offsets, shares)

    def _by_kinship(self, kinship: Kinship) -> np.ndarray:
        count, seed, windows = self._count, self._seed, kinship.windows()
        by_group = dealing.joined(count, enumerate(() if self._groups is None else self._groups))
        leaders = dealing.joined(count, itertools.chain(enumerate(by_group.tolist()), kinship.ties()))
        self._windows, self._has_ties = windows, not np.array_equal(leaders, by_group)
        names = [] if seed is None else kinship.names()
        is_cut_in_time = seed is not None and self._groups is None and windows is not None
        if not (any(names) or self._has_ties or is_cut_in_time):
            return self._by_position()

        strata: Sequence = [None] * count if self._strata is None else self._strata
        ranks, offsets = np.arange(count, dtype=np.uint64), np.full(count, 0.5)
        if seed is not None:
            ranks = dealing.ranks_by_name(names, seed, dealing.ranks_by_position(count, seed))
            if self._strata is not None:
                offsets = dealing.ranks_of_values(strata, seed, ranks) / 2.0**64
            if self._groups is not None:
                ranks = dealing.ranks_of_values(self._groups, seed, ranks)
        if is_cut_in_time and windows:  # Each series is divided on its own, with its earliest windows first.
            ranks = np.where(windows.series < 0, ranks, windows.starts.astype(np.uint64))
            strata = list(zip(windows.series.tolist(), strata))
        return dealing.deal_by_rank(ranks, leaders, strata, offsets, [*self._shares.values()])

    def _check_sizes(self) -> None:
        for (part, share), size in zip(self._shares.items(), np.bincount(self.sides, minlength=len(self._shares))):
            if self._has_ties and 2 * size < share * self._count:
                raise ValueError(
                    f"So many items of {self._name} are equal, or share an image or a sound, that keeping each such "
                    f"group together leaves {part} {size:,} of the {self._count:,}. If they may be parted, pass "
                    "by='position'."
                )
            if not size:
                units = "items" if self._groups is None else "groups"
                raise ValueError(f"{self._name} has too few {units} to give any to {part}.")
