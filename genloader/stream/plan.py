"""Which items make up each cycle over the source, in which order, and how many samples that comes to.

A cycle is one epoch, unless `steps` cuts the epochs elsewhere. An item's index is its place in `items()`, and keys its
draws. Its position is its place in the cycle, after shuffling and sharding.
"""

import functools
import itertools
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from genloader.arguments import is_whole
from genloader.errors import brief
from genloader.pipeline.failures import Failure
from genloader.pipeline.items import Rotating, as_sequence, items_of
from genloader.pipeline.source import Source, count_of, traits_of
from genloader.spec.signature import Signature, nominal_bytes
from genloader.stream.batching import Batcher, ByCount
from genloader.stream.buckets import ByBucket
from genloader.stream.cursor import Cursor, Position
from genloader.stream.options import Options
from genloader.stream.samplers import InOrder, Sampler, Shuffled

Entry = tuple[int, Any]  # index and item


def sampler_for(options: Options, item_group: int) -> Sampler:
    return Shuffled(options.seed, item_group) if options.shuffle else InOrder()


def batcher_for(options: Options, signature: Signature) -> Batcher:
    return (ByBucket if options.buckets else ByCount)(options, signature)


class Plan:
    def __init__(self, source: Source, options: Options) -> None:
        self.source, self.options, self.traits = source, options, traits_of(source)
        self.batcher = batcher_for(options, self.traits.signature)
        items = items_of(source)
        self.sequence = as_sequence(items)
        # A generator has not begun, so it can serve the first cycle. A database cursor, say, is bound to this thread.
        self._unread = [items] if isinstance(items, Generator) else []
        self._shard, self._shards = options.shard or (0, 1)
        known = items if self.sequence is None else self.sequence
        self.total = len(known) if isinstance(known, Sized) else None
        self.item_group = self._group(self.traits.first_signature) if self.sequence is None else 0
        self.sampler = sampler_for(options, self.item_group)
        self.size = None if self.total is None else self.sampler.size(self.total) // self._shards
        if self.size == 0:
            shards = f"only {self.total} items for {self._shards} shards" if self.total else "no items"
            raise ValueError(f"{self.traits.name} is empty: its items() gave {shards}. Check its paths and patterns.")
        self.sample_group = 0 if self.traits.at_most_one else self._group(self.traits.signature)
        # How many items are open at once, and how many samples each gives in its turn. One round fills a group.
        self.width = min(32, self.sample_group or 1)
        self.turn = self.sample_group // self.width or sys.maxsize
        self.rotates = isinstance(self.sequence, Rotating)
        self._counts: np.ndarray | None = None
        self.promised_batches = options.steps  # the length, once someone has been told it

    def _group(self, signature: Signature) -> int:
        """How many such things are shuffled together."""
        default = min(2048, max(64, (64 << 20) // nominal_bytes(signature)))
        return (self.options.shuffle_buffer or default) if self.options.shuffle else 0

    def entries(self, cycle: int, earlier: Sequence[int], start: int) -> Iterator[Entry]:
        """The entries at the `earlier` positions, which rise, and then all from `start` on."""
        if self.sequence is None:
            entries, position = self._lazy_entries(cycle), 0
            for wanted in earlier:
                yield from itertools.islice(entries, wanted - position, wanted - position + 1)
                position = wanted + 1
            yield from itertools.islice(entries, start - position, None)
            return
        items = self.sequence.of_cycle(cycle) if isinstance(self.sequence, Rotating) else self.sequence
        order = self._share(self.sampler.order(items, cycle))
        chunks = (order[at : at + 4096] for at in range(start, len(order), 4096))
        for chunk in itertools.chain([[int(order[position]) for position in earlier]], chunks):
            indices = chunk.tolist() if isinstance(chunk, np.ndarray) else chunk
            yield from zip(indices, map(items.__getitem__, indices))

    def _share(self, everyones: Any) -> Any:
        assert self.size
        return everyones[self._shard : self.size * self._shards : self._shards]

    def _lazy_entries(self, cycle: int) -> Iterator[Entry]:
        entries = self.sampler.arrange(enumerate(self._unread.pop() if self._unread else items_of(self.source)), cycle)
        if self._shards == 1:
            return entries
        return (one_each[self._shard] for one_each in zip(*[entries] * self._shards))

    def promised(self, indices: list[int]) -> list[int] | None:
        """The counts of these items that a length was worked out from, for the workers to verify."""
        if self._counts is not None:
            return self._counts[indices].tolist()
        return None if self.traits.per_item in (None, 1) else [self.traits.per_item] * len(indices)

    @functools.cached_property
    def samples(self) -> int | None:
        """How many samples every cycle has, if that can be known."""
        if self.size is None or self.options.on_error == "skip":
            return None
        if self.traits.per_item is not None:
            return self.size * self.traits.per_item
        if self.sequence is None or self.rotates:
            return None
        counts = np.fromiter(self._known_counts(self.sequence), np.int64)
        if len(counts) != self.total:
            return None
        has_same_items = self.sampler.is_fixed or (self.sampler.is_complete and self._shards == 1)
        if not has_same_items and counts.min() < counts.max():
            return None
        self._counts = counts
        return int(counts[self._share(self.sampler.order(self.sequence, 0))].sum())

    def _known_counts(self, items: Iterable[Any]) -> Iterator[int]:
        for item in items:
            try:
                count = count_of(self.source, item)
            except Exception as error:
                raise Failure.of(error, f"count() of {self.traits.name}, item {brief(item)}").error from error.__cause__
            if count is None:
                return
            if not is_whole(count) or count < 0:
                raise ValueError(f"{self.traits.name}.count() gave {brief(count)} for item {brief(item)}, not a count.")
            yield count

    def promise_length(self) -> int | None:
        """How many batches every epoch has, if that can be known. From then on, the source is held to it."""
        if not self.options.steps and (size := self.batcher.fixed_size) and self.samples is not None:
            full, rest = divmod(self.samples, size)
            self.promised_batches = full + bool(rest and not self.options.drop_remainder)
        return self.promised_batches

    def start_of(self, epoch: int, known: Position) -> Position:
        """With `steps`, it may have to be reached by replaying batches, from a `known` position if that is earlier."""
        steps, size, per_item = self.options.steps, self.batcher.fixed_size, self.traits.per_item
        if not steps:
            return Position(epoch, 0, Cursor(epoch))
        known = known if known[:2] <= (epoch, 0) else Position()
        behind = (epoch - known.epoch) * steps - known.batch
        if behind and size and (per_cycle := self.samples):
            cycle, sample = divmod(epoch * steps * size, per_cycle)
            if per_item and not self.sample_group:
                return Position(epoch, 0, Cursor(cycle, sample // per_item, offset=sample % per_item))
            if sample < behind * size:
                return Position(epoch, 0, Cursor(cycle, offset=sample))
        return Position(epoch, 0, known.cursor._replace(replay=known.cursor.replay + behind))
