"""Which items make up each cycle over the source, in which order, and how many samples that comes to.

A cycle is one epoch, unless `steps` cuts the epochs elsewhere. An item's index is its place in `items()`, and its
position is its place in the cycle, after ordering and sharding. `orders.py` describes its key.
"""

import functools
import inspect
import itertools
import sys
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from typing import Any, NoReturn

import numpy as np

from genloader.arguments import is_whole
from genloader.errors import GenloaderWarning, brief
from genloader.pipeline.failures import Failure
from genloader.pipeline.items import Rotating, as_sequence, items_of
from genloader.pipeline.kinship import texts_in
from genloader.pipeline.mixing import Blend, Lane, Mix, items_or_blend
from genloader.pipeline.sampler import Sampler
from genloader.pipeline.segments import MOST_ROWS
from genloader.pipeline.source import Pipe, Source, count_of, steps_of, traits_of, within
from genloader.pipeline.steps import every_step
from genloader.pipeline.wrapper import SourceWrapper
from genloader.spec.signature import Signature, nominal_bytes
from genloader.stream.batching import Batcher, ByCount
from genloader.stream.buckets import ByBucket
from genloader.stream.checksums import Marks
from genloader.stream.lanes import REPEATS, samples_in_all
from genloader.stream.options import Options
from genloader.stream.orders import REPEAT, InOrder, Order, Sampled, Shuffled
from genloader.stream.packing import SplitPacker, WholePacker
from genloader.stream.shards import Shards
from genloader.user_code import is_ours

Entry = tuple[int, Any]  # index and item

BATCHERS: list[type[Batcher]] = [ByCount, ByBucket, WholePacker, SplitPacker]


def order_for(plan: "Plan") -> Order:
    options, items = plan.options, plan.sequence
    if not options.sampler:
        return Shuffled(plan.seed, plan.item_group) if options.shuffle else InOrder()
    if items is None:
        is_by_sample = any(isinstance(source, Mix) and source.unit == "sample" for source in within(plan.source))
        cure = " Give the mix unit='item'." * is_by_sample
        raise ValueError(f"sampler needs a sequence of items, which {plan.traits.name} does not have.{cure}")
    if options.sampler.makes_batches:
        _keep_batches_whole(plan, options.sampler)
    return Sampled(options.sampler, options.seed, items) if len(items) else InOrder()


def _keep_batches_whole(plan: "Plan", sampler: Sampler) -> None:
    def refuse(breaker: str) -> NoReturn:
        name, size = type(sampler).__name__, sampler.together
        raise ValueError(f"The sampler {name} makes batches of {size} items, and {breaker} would break them up.")

    if plan.options.batch_size != sampler.together:
        refuse(f"batch_size={plan.options.batch_size}")
    if plan.options.on_error == "skip":
        refuse("on_error='skip'")
    if plan.traits.per_item != 1:
        refuse(f"{plan.traits.name}, whose items are not known to give one sample each,")
    if not plan.batcher.rows_in_turn:
        refuse(plan.options.given(plan.batcher.takes)[0])


def _check_same_in_every_process(whole: Source) -> None:
    """Each shard takes certain places of the items, so all must see them in one order."""

    def outline(source: Source) -> list:
        items = as_sequence(items_of(source)) if not inspect.isgeneratorfunction(source.items) else None
        some = [] if items is None else [items[at] for at in range(0, len(items), len(items) // 64 + 1)]
        return [item if is_whole(item) else texts_in(item) for item in some]

    for source in within(whole):
        reason = source._why_order_varies() if hasattr(type(source), "_why_order_varies") else ""  # type: ignore[attr-defined]
        if not is_ours(type(source).items) and outline(source) != outline(source):
            reason = "its items() gives another order each time it is called"
        if reason:
            raise ValueError(
                f"{traits_of(source).name} cannot be sharded, as {reason}. The shards would repeat some items and miss "
                "others. Keep the items in one order, and pass shuffle=True to the loader."
            )


def batcher_for(options: Options, signature: Signature) -> Batcher:
    """The first batcher that honours all the batching options that were given, so that none is ignored."""
    given = set(options.given(name for kind in BATCHERS for name in kind.takes))
    for kind in BATCHERS:
        if given <= set(kind.takes):
            return kind(options, signature)
    raise ValueError(f"{' and '.join(sorted(given))} cannot go together.")


class Plan:
    """All that follows from a source and the options before anything is computed.

    `sequence` is None if the items are lazy. `total` counts all the items and `size` those of one cycle in this shard,
    and both are None if that cannot be known.
    """

    def __init__(self, source: Source, options: Options, sequence: Sequence | None = None) -> None:
        """`sequence` is that of another plan of the same source, which saves reading the items again."""
        self.source, self.options, self.traits = source, options, traits_of(source)
        self.batcher = batcher_for(options, self.traits.signature)
        items = self._items() if sequence is None else sequence
        self.marks = Marks()
        self.sequence = as_sequence(items, is_kept=True)
        # A generator has not begun, so it can serve the first cycle. A database cursor, say, is bound to this thread.
        self._unread = [items] if isinstance(items, Generator) else []
        self._shard, self._shards = options.shard or (0, 1)
        known = items if self.sequence is None else self.sequence
        self.total = len(known) if isinstance(known, Sized) else None
        self.item_group = self._group(self.traits.first_signature) if self.sequence is None else 0
        self.order = order_for(self)
        self.shards = self._divided()
        self.size = None if self.total is None else self._share_of(self.order.size(self.total))
        lanes = items.lanes if isinstance(items, Blend) else []
        self.lanes = [LanePlan(source, options, lane, number, len(lanes)) for number, lane in enumerate(lanes)]
        self.sample_group = 0 if self.traits.at_most_one else self._group(self.traits.signature)
        # How many items are open at once, and how many samples each gives in its turn. One round fills a group.
        self.width = min(32, self.sample_group or 1)
        self.turn = self.sample_group // self.width or sys.maxsize
        self.tile = self._tile()
        self.rotates = isinstance(self.sequence, Rotating)
        self._counts: np.ndarray | None = None
        self.promised_batches = options.steps  # the length, once someone has been told it

    @property
    def name(self) -> str:
        return self.traits.name

    @property
    def seed(self) -> int:
        """The seed of the shuffles."""
        return self.options.seed

    @property
    def readers(self) -> Sequence["Plan"]:
        """The plans that read items: those of the lanes if there are any, and else this one."""
        return self.lanes or (self,)

    def epoch_of(self, cycle: int) -> int:
        """The value of `rng.epoch` in a cycle."""
        return cycle

    def keys_of(self, keys: list[int], cycle: int) -> list[int]:
        """The keys on which the workers' draws depend, for items that have these keys in the order."""
        return keys

    def identify(self, key: int, item: Any) -> Any:
        """A value that is the same each time that an item comes, so that it is listed as skipped only once."""
        return brief(item) if self.rotates else key % REPEAT

    def _items(self) -> Iterable[Any]:
        """A sampler chooses among items, so it keeps the steps after a mix from making that a mix by sample."""
        return items_of(self.source) if self.options.sampler else items_or_blend(self.source)

    def _divided(self) -> Shards:
        """How the items are dealt to the shards. Only an order that never changes must keep every item."""
        if self._shards == 1:
            return Shards(1)
        _check_same_in_every_process(self.source)
        if not isinstance(self.order, InOrder):
            return Shards(self._shards, self.order.together)
        has_mix = any(isinstance(source, Mix) and source.unit == "item" for source in within(self.source))
        return Shards(self._shards, keeps_all=not self.options.drop_remainder, turns=has_mix)

    def _share_of(self, size: int) -> int:
        """How many of a cycle's items this shard gets. It raises if some shard would get none."""
        if size < (unit := self.shards.together) * self._shards:
            in_groups = f", which take {unit} at a time" * (unit > 1)
            found = f"only {size} items for {self._shards} shards{in_groups}" if size else "no items"
            fix = "Shards share whole items, so cut the data into more" if size else "Check its paths and patterns"
            raise ValueError(f"{self.name} is empty: its items() gave {found}. {fix}.")
        share = self.shards.size(self._shard, size)
        left = 0 if self.shards.keeps_all else size - share * self._shards
        if left > size / 10 and not self.traits.at_most_one:
            warnings.warn(
                f"So that they get equally many, {self._shards} shards leave out {left} of the {size} items of "
                f"{self.traits.name} in each epoch. Make more and smaller items, or a multiple of {self._shards}.",
                GenloaderWarning,
                stacklevel=1,
            )
        return share

    def _group(self, signature: Signature) -> int:
        """How many samples or lazy items of this signature are shuffled together, or 0 without a shuffle."""
        default = min(2048, max(64, (64 << 20) // nominal_bytes(signature)))
        return (self.options.shuffle_buffer or default) if self.options.shuffle else 0

    def _tile(self) -> int:
        """How many items share a call, where the results may depend on that. Each tile begins at a multiple of it."""
        sizes = [step.row_bytes for step in every_step(steps_of(self.source)) if step.forms == "block"]
        if not (self.traits.at_most_one and sizes):
            return 0
        row_bytes, batch = max(sizes), self.batcher.size
        batches = max(1, min(-(-32 // batch), (1 << 20) // (batch * row_bytes)))
        return max(1, min(batches * batch, MOST_ROWS, (32 << 20) // row_bytes))

    def share(self, everyones: Any) -> Any:
        return self.shards.share(self._shard, everyones)

    def lazy_entries(self, cycle: int) -> Iterator[Entry]:
        items = self.marks.noting(self._unread.pop() if self._unread else self._items(), cycle)
        entries = self.order.arrange(enumerate(items), cycle)
        return entries if self._shards == 1 else self.shards.lazy_share(self._shard, entries)

    def promised(self, keys: list[int], items: list) -> list[int | None] | None:
        """The numbers of samples that these items promise, for the workers to verify, or None if there are none."""
        if self.traits.per_item is not None:
            return None if self.traits.per_item == 1 else [self.traits.per_item] * len(keys)
        if self._counts is not None:
            return self._counts[np.array(keys, np.int64) % REPEAT].tolist()
        counts = [self.count(item) for item in items] if self._has_counts_to_verify else []
        return counts if counts.count(None) < len(counts) else None

    @functools.cached_property
    def _has_counts_to_verify(self) -> bool:
        passing_on = Source.count, Pipe.count, Mix.count, SourceWrapper.count
        return self.options.on_error == "raise" and any(
            type(source).count not in passing_on or (traits_of(source).per_item or 1) > 1
            for source in within(self.source)
        )

    def count(self, item: Any) -> int | None:
        try:
            count = count_of(self.source, item)
        except Exception as error:
            raise Failure.of(error, f"count() of {self.traits.name}, item {brief(item)}").error from error.__cause__
        if count is not None and (not is_whole(count) or count < 0):
            raise ValueError(f"{self.traits.name}.count() gave {brief(count)} for item {brief(item)}, not a count.")
        return count

    @functools.cached_property
    def samples(self) -> int | None:
        """How many samples every cycle has, if that can be known."""
        if self.lanes:
            sizes: Any = [lane.samples for lane in self.lanes]
            return samples_in_all(sizes, [lane.weight for lane in self.lanes]) if all(sizes) else None
        if self.size is None or self.options.on_error == "skip":
            return None
        if self.traits.per_item is not None:
            return self.size * self.traits.per_item
        if self.sequence is None or self.rotates:
            return None
        counts = np.fromiter(itertools.takewhile(is_whole, map(self.count, self.sequence)), np.int64)
        if len(counts) != self.total:
            return None
        has_same_items = self.order.is_fixed or (self.order.is_complete and self._shards == 1)
        if not has_same_items and counts.min() < counts.max():
            return None
        self._counts = counts
        return int(self.counts_in(0).sum())

    def counts_in(self, cycle: int) -> np.ndarray:
        """The number of samples of the item at each position. Only call it where `samples` is known."""
        if self._counts is None or self.sequence is None:
            return np.full(self.size or 0, self.traits.per_item)
        return self._counts[self.share(np.asarray(self.order.keys(self.sequence, cycle))) % REPEAT]

    @functools.cached_property
    def samples_by_shard(self) -> list[int] | None:
        """How many samples a cycle has in each shard, where they may differ and that can be known."""
        if not self.shards.keeps_all or self.samples is None:
            return None
        if self.lanes:
            weights = [lane.weight for lane in self.lanes]
            by_lane: Any = [lane.samples_by_shard for lane in self.lanes]
            return [samples_in_all(sizes, weights) for sizes in zip(*by_lane)]
        assert self.total
        if self._counts is None:
            return [self.shards.size(shard, self.total) * (self.traits.per_item or 0) for shard in range(self._shards)]
        return [int(self.shards.share(shard, self._counts).sum()) for shard in range(self._shards)]

    @functools.cached_property
    def common_length(self) -> int | None:
        """The batches of the longest shard, if every shard has enough samples to make as many."""
        if self.options.steps or not (size := self.batcher.rows_in_turn) or not self.samples_by_shard:
            return None
        length = -(-max(self.samples_by_shard) // size)
        return length if min(self.samples_by_shard) >= length else None

    @property
    def shards_may_differ(self) -> bool:
        """Whether keeping every item may give another shard another number of batches."""
        return self.shards.keeps_all and not (self.options.steps or self.common_length)

    def length(self) -> int | None:
        """How many batches every epoch has, if that can be known."""
        if self.options.steps or not (size := self.batcher.rows_in_turn) or self.samples is None:
            return self.options.steps
        full, rest = divmod(self.samples, size)
        return self.common_length or full + bool(rest and not self.options.drop_remainder)

    def why_shards_are_unequal(self) -> str:
        """A source's own reason why equally many of its items give unequal numbers of samples, if that matters."""
        if self._shards == 1 or self.options.steps or self.common_length:
            return ""
        if self.samples is not None and not self.shards.keeps_all and not self.order.is_fixed:
            return ""  # All items have the same count.
        reasons = (getattr(type(source), "_why_pieces", lambda _: "")(source) for source in within(self.source))
        return next(filter(None, reasons), "")

    def promise_length(self) -> int | None:
        """As `length`, but from then on the source is held to it."""
        self.promised_batches = self.length()
        return self.promised_batches


class LanePlan(Plan):
    """The plan of one source in a mix by sample. Its items are the mix's, so they go through the steps after it."""

    def __init__(self, source: Source, options: Options, lane: Lane, number: int, lanes: int) -> None:
        self._lane, self.weight, self._number, self._lanes = lane, lane.weight, number, lanes
        super().__init__(source, options)

    @property
    def name(self) -> str:
        return f"Source {self._lane.numbers[-1]} of {self.traits.name}"

    @property
    def seed(self) -> int:
        return self.options.seed + (self._number << 64)

    def epoch_of(self, cycle: int) -> int:
        return cycle // REPEATS

    def keys_of(self, keys: list[int], cycle: int) -> list[int]:
        offset = REPEAT * (cycle % REPEATS * self._lanes + self._number)
        return [key + offset for key in keys]

    def identify(self, key: int, item: Any) -> Any:
        return self._number, super().identify(key, item)

    def _items(self) -> Iterable[Any]:
        return self._lane.items()


class Entries:
    """The keys and items of one cycle, by position. Positions must be asked for in rising order."""

    def __init__(self, plan: Plan, cycle: int) -> None:
        self._plan, self._cycle, self._position = plan, cycle, 0

    def at(self, position: int) -> tuple[list[int], list]:
        return next(self.between(position, position + 1), ([], []))

    def between(self, start: int, stop: int) -> Iterator[tuple[list[int], Any]]:
        """Yields lists of keys with lists of items.

        They come in bulk where that is safe. A user's sequence gives one at a time, as an item may be slow to get, or
        may raise.
        """
        if self._plan.sequence is None:
            for index, item in itertools.islice(self._lazy, start - self._position, stop - self._position):
                self._position = start = start + 1
                yield [index], [item]
            return
        items, order = self._ordered
        chosen = order[start:stop]
        keys = chosen.tolist() if isinstance(chosen, np.ndarray) else list(chosen)
        indices = keys if self._plan.order.is_complete else (chosen % REPEAT).tolist()
        if type(items) in (range, list) and keys:
            # Where the items are the keys, one list serves for both, and so is pickled only once.
            yield keys, indices if items == range(len(items)) else list(map(items.__getitem__, indices))
        elif hasattr(type(items), "__getitems__") and is_ours(type(items)) and keys:
            yield keys, items.__getitems__(indices)
        else:
            yield from (([key], [items[index]]) for key, index in zip(keys, indices))

    @functools.cached_property
    def _lazy(self) -> Iterator[Entry]:
        return self._plan.lazy_entries(self._cycle)

    @functools.cached_property
    def _ordered(self) -> tuple[Any, Any]:
        sequence: Any = self._plan.sequence
        items = sequence.of_cycle(self._cycle) if self._plan.rotates else sequence
        return items, self._plan.share(self._plan.order.keys(items, self._cycle))
