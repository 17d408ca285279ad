"""Makes one source of several. A mix by item has a list of items. A mix by sample has a `Blend` for the loader."""

import dataclasses
import heapq
import itertools
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from genloader.arguments import choice
from genloader.errors import SignatureError, brief
from genloader.pipeline.draws import Purpose, permutation
from genloader.pipeline.items import Rotating, as_sequence, items_of
from genloader.pipeline.source import (
    MadeOfOthers,
    Pipe,
    Source,
    SourceStep,
    Traits,
    count_of,
    only_sample,
    samples_of,
    steps_of,
    traits_of,
)
from genloader.pipeline.steps import Step
from genloader.pipeline.wrapper import SourceWrapper
from genloader.spec.signature import Signature, Slot, named_fields

_CONFUSIONS = {
    "sample_rate": "Sources {} and {} have different sample rates, {} and {}. Give both the same sample_rate.",
    "class_names": "The labels of sources {} and {} would be confused: their class_names are {} and {}.",
    "categories": "The one-hot values of sources {} and {} would be confused: their categories are {} and {}.",
    "box_format": "Sources {} and {} have boxes in different formats, {} and {}. Pipe one through ConvertBoxes.",
}


Unit = Literal["item", "sample"]


class Mixed(NamedTuple):
    """An item of a mix. It also has the attributes, or keys, of the original item."""

    source: int
    item: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.item[name] if isinstance(self.item, Mapping) and name in self.item else getattr(self.item, name)


class Lane(NamedTuple):
    """One source of the mix, or of a mix within it."""

    source: Source
    numbers: tuple[int, ...]  # that lead to it, from the innermost mix
    weight: float

    def items(self) -> Iterable[Mixed]:
        if (sequence := as_sequence(items_of(self.source), is_kept=True)) is None:
            return self._lazily()
        return (_RotatingItems if isinstance(sequence, Rotating) else _Items)(self, sequence)

    def _lazily(self) -> Iterator[Mixed]:
        """It calls `items()` in the thread that reads, to which a database cursor is bound."""
        yield from map(self.mixed, items_of(self.source))

    def mixed(self, item: Any) -> Mixed:
        for number in self.numbers:
            item = Mixed(number, item)
        return item


class Blend:
    """What a mix by sample has in the place of items: a lane for each source that has a weight."""

    def __init__(self, mix: "Mix", is_uneven_later: bool = False) -> None:
        self.lanes: list[Lane] = []
        weights = mix._checked_weights() or [1] * len(mix.sources)
        for number, (source, weight) in itertools.compress(enumerate(zip(mix.sources, weights)), weights):
            found = items_or_blend(source, is_uneven_later)
            inner = found.lanes if isinstance(found, Blend) else [Lane(source, (), 1)]
            share = float(weight / sum(weights))
            self.lanes += [Lane(lane.source, (*lane.numbers, number), lane.weight * share) for lane in inner]

    def __iter__(self) -> Iterator[Any]:
        raise TypeError(
            "A mix by sample has no one order of items, so they cannot be split, sampled or mixed by item. "
            "Do that to its sources, and mix the results. Or give the mix unit='item'."
        )


def items_or_blend(source: Source, is_uneven_later: bool = False) -> Iterable[Any]:
    """The source's items. But a weighted mix goes by sample if the steps after it give unequal numbers of samples."""
    is_uneven = is_uneven_later or traits_of(source).per_item is None
    inner: Any = source
    while type(inner).items in (Pipe.items, SourceWrapper.items):
        inner = inner.source
    if isinstance(inner, Mix) and inner._goes_by_sample(is_uneven):
        return Blend(inner, is_uneven)
    return items_of(source)


class _Items(Sequence):
    def __init__(self, lane: Lane, items: Any) -> None:
        self._lane, self._items = lane, items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, at: Any) -> Any:
        return self._lane.mixed(self._items[at])

    def _gl_parts(self) -> list[Sequence]:
        return [self._items]


class _RotatingItems(_Items):
    def of_cycle(self, cycle: int) -> Sequence:
        return _Items(self._lane, self._items.of_cycle(cycle))


def mix(sources: Sequence[Source], weights: Sequence[float] | None = None, *, unit: Unit | None = None) -> Source:
    """The items of several sources with one signature, evenly interleaved. Each is a pair `(source, item)`.

    Without `weights`, an epoch has every item once. With them it has as many items in all, in those proportions: a
    source is repeated to fill its share, and one with items to spare goes on in the next epoch where it left off.
    If any source's items are lazy, a weighted epoch ends once every source has run out at least once.

    With `unit="sample"` the weights count samples, whatever each item yields, and are equal by default. Every stretch
    has the shares. An epoch ends once every source has run out, so an endless one needs `steps`.

    The weights are shares of the samples either way, unless `unit="item"` says otherwise. So by default a weighted mix
    goes by item only if all its items are known to give equally many samples, also after the steps that follow it.
    """
    if not isinstance(sources, Sequence) or not sources:
        raise TypeError(f"mix takes a list of sources; got {brief(sources)}.")
    stated_unit = None if unit is None else choice("unit", unit, Unit)
    return Mix(list(sources), _checked(weights, len(sources)), stated_unit)


def _checked(weights: Any, count: int) -> list[float] | None:
    if weights is None:
        return None
    listed = list(weights) if np.iterable(weights) and not isinstance(weights, Mapping | set) else []
    are_numbers = all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in listed)
    if len(listed) != count or not are_numbers or not sum(listed):
        raise ValueError(f"weights must be {count} numbers of at least 0, not all 0, in a list; got {brief(weights)}.")
    return listed


class Mix(MadeOfOthers):
    """What `mix` returns. The user may change its `weights` between epochs."""

    def __init__(self, sources: list[Source], weights: list[float] | None, unit: str | None) -> None:
        self.sources, self.weights, self._stated_unit = sources, weights, unit
        all_traits = [traits_of(source) for source in sources]
        _check_alike(sources)
        first = all_traits[0]
        for traits in all_traits:
            first = dataclasses.replace(
                first,
                per_item=first.per_item if traits.per_item == first.per_item else None,
                at_most_one=first.at_most_one and traits.at_most_one,
                stages=max(first.stages, traits.stages, key=len),  # so that later steps get numbers of their own
            )
        self.signature = _with_all_meta([traits.signature for traits in all_traits])
        name = f"mix({', '.join(traits.name for traits in all_traits)})"
        self.traits = dataclasses.replace(first, name=name, signature=self.signature)
        if named := [source.class_names for source in sources if hasattr(source, "class_names")]:
            self.class_names = next((names for names in named if names is not None and len(names)), named[0])

    @property
    def unit(self) -> str:
        """What the weights count, if no step follows the mix."""
        return "sample" if self._goes_by_sample(is_uneven_later=False) else "item"

    def _goes_by_sample(self, is_uneven_later: bool) -> bool:
        if self._stated_unit:
            return self._stated_unit == "sample"
        weighted = itertools.compress(self.sources, self._checked_weights() or ())
        counts = [traits_of(source).per_item for source in weighted]
        return len(counts) > 1 and (is_uneven_later or None in counts or len(set(counts)) > 1)

    def _checked_weights(self) -> list[float] | None:
        return _checked(self.weights, len(self.sources))

    def items(self) -> Iterable[Mixed]:
        if self.unit == "sample":
            return Blend(self)
        weights = self._checked_weights()
        found = [items_of(source) for source in self.sources]
        for blend in filter(lambda items: isinstance(items, Blend), found):
            iter(blend)  # which says why it cannot be
        sequences = [as_sequence(items, is_kept=True) for items in found]
        if any(sequence is None for sequence in sequences):
            return self._lazily(found, weights)
        known: list[Sequence] = sequences  # type: ignore[assignment]
        shares: list[float] = [len(sequence) for sequence in known]
        if weights:
            for number, (count, weight) in enumerate(zip(shares, weights)):
                if weight and not count:
                    raise ValueError(f"Source {number} of {self.traits.name} has a weight, but no items.")
            shares = [weight / sum(weights) * sum(shares) for weight in weights]
        is_fixed = not weights and not any(isinstance(sequence, Rotating) for sequence in known)
        return (_Interleaved if is_fixed else _RotatingMix)(known, shares)

    def _lazily(self, found: list[Iterable[Any]], stated: list[float] | None) -> Iterator[Mixed]:
        streams, weights = [iter(items) for items in found], stated or [1] * len(found)
        turns = [(0.5 / weight, number) for number, weight in enumerate(weights) if weight]
        heapq.heapify(turns)
        unfinished = {number for _, number in turns}
        while unfinished:
            time, number = heapq.heappop(turns)
            if not (taken := list(itertools.islice(streams[number], 1))):
                unfinished.discard(number)
                if not (stated and unfinished):
                    continue
                streams[number] = iter(items_of(self.sources[number]))
                if not (taken := list(itertools.islice(streams[number], 1))):
                    raise ValueError(f"Source {number} of {self.traits.name} has a weight, but no items.")
            yield Mixed(number, taken[0])
            heapq.heappush(turns, (time + 1 / weights[number], number))

    def generate(self, item: Mixed, rng: np.random.Generator) -> Iterator[Any]:
        return samples_of(self.sources[item.source], item.item, rng)

    def sample(self, item: Mixed, rng: np.random.Generator) -> Any:
        return only_sample(self, item, rng)

    def count(self, item: Mixed) -> int | None:
        return count_of(self.sources[item.source], item.item)

    def setup(self) -> None:
        for source in self.sources:
            source.setup()

    def _gl_traits(self) -> Traits:
        return self.traits

    def _gl_steps(self) -> list[Step]:
        step = SourceStep(self)
        step.branches = [steps_of(source) for source in self.sources]
        return [step]

    def _gl_inner_sources(self) -> Sequence[Source]:
        return self.sources


def _check_alike(sources: list[Source]) -> None:
    """What a source says of its data must agree with every other that says it, not only with the first."""
    check_channel_orders([traits_of(source).signature for source in sources])
    said: dict[tuple[str, str], tuple[int, Any]] = {}
    first = traits_of(sources[0]).signature
    for number, source in enumerate(sources):
        if (fields := named_fields(signature := traits_of(source).signature)) != named_fields(first):
            raise SignatureError(
                f"Mixed sources need one signature, but source 0 has {first} and source {number} has {signature}."
            )
        facts = {(name, key): field.meta.get(key) for name, field in fields.items() for key in _CONFUSIONS}
        for place, fact in (facts | {("", "class_names"): getattr(source, "class_names", None)}).items():
            if fact := list(fact) if np.iterable(fact) and not isinstance(fact, str) else fact:
                other, theirs = said.setdefault(place, (number, fact))
                if fact != theirs:
                    raise SignatureError(_CONFUSIONS[place[1]].format(other, number, brief(theirs), brief(fact)))


def check_channel_orders(signatures: Sequence[Signature]) -> None:
    """Raises if one field has the same named channels in two orders. Other names may well mean the same channels."""
    orders: dict[tuple[str, frozenset], list] = {}
    for name, field in (pair for signature in signatures for pair in named_fields(signature).items()):
        if isinstance(channels := field.meta.get("channels"), list | tuple):
            first = orders.setdefault((name, frozenset(channels)), list(channels))
            if first != list(channels):
                raise SignatureError(
                    f"Two sources have their channels in different orders, {brief(first)} and {brief(channels)}. "
                    "Give both the same columns=."
                )


def _with_all_meta(signatures: list[Signature]) -> Signature:
    """So that a mask or a sample rate is known, whichever source tells of it."""
    everyones = [named_fields(signature) for signature in signatures]
    merged = [
        dataclasses.replace(field, meta=dict(ChainMap(*(dict(one[name].meta) for one in everyones))))
        for name, field in everyones[0].items()
    ]
    return Slot.fill(signatures[0], merged)


class _Interleaved(Sequence):
    """So many items of each sequence in each cycle, spread evenly over it."""

    def __init__(self, sequences: list[Sequence], shares: list[float], cycle: int = 0) -> None:
        self._sequences, self._shares = sequences, shares
        # The rounding shifts from cycle to cycle, so that a share of under one item still gets its turns.
        shift = (0.5 + cycle * 0.6180339887498949) % 1
        counts = np.diff(np.floor(np.round(np.cumsum([0, *shares]), 6) + shift)).astype(int).tolist()
        self._now = [items.of_cycle(cycle) if isinstance(items, Rotating) else items for items in sequences]
        order = np.argsort(np.concatenate([(np.arange(n) + 0.5) / max(1, n) for n in counts]), kind="stable")
        self._source = np.repeat(np.arange(len(counts)), counts)[order]
        picks = [_picks(len(items), round(cycle * shares[n]), counts[n], n) for n, items in enumerate(sequences)]
        self._index = np.concatenate(picks)[order]

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self[one] for one in range(len(self))[at]]
        number = int(self._source[at])
        return Mixed(number, self._now[number][int(self._index[at])])

    def _gl_parts(self) -> list[Sequence]:
        """The sequences that these items come from, all of which count in a state."""
        return self._sequences


class _RotatingMix(_Interleaved):
    def of_cycle(self, cycle: int) -> Sequence:
        return _Interleaved(self._sequences, self._shares, cycle)


def _picks(size: int, start: int, count: int, number: int) -> np.ndarray:
    if count in (0, size):
        return np.arange(count)
    # In a fixed random order, or a source sorted by class would give each epoch a few of its classes.
    return permutation(size, 0, Purpose.MIX, number)[(start % size + np.arange(count)) % size]
