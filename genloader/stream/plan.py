"""Which items make up each cycle over the source, in which order, and how many samples that comes to.

A cycle is one epoch, unless `steps` cuts the epochs elsewhere. An item's index is its place in `items()`, and keys its
draws. Its position is its place in the cycle, after shuffling and sharding.
"""

import functools
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from genloader.errors import brief
from genloader.pipeline.draws import Purpose, permutation
from genloader.pipeline.failures import Failure
from genloader.pipeline.items import Rotating, as_sequence, items_of
from genloader.pipeline.source import Source, count_of, traits_of
from genloader.spec.signature import Signature, nominal_bytes
from genloader.stream.options import Options, is_whole

Entry = tuple[int, Any]  # index and item


def default_group(signature: Signature) -> int:
    return min(2048, max(64, (64 << 20) // nominal_bytes(signature)))


class Plan:
    def __init__(self, source: Source, options: Options) -> None:
        self.source, self.options, self.traits = source, options, traits_of(source)
        items = items_of(source)
        self.sequence = as_sequence(items)
        # A generator has not begun, so it can serve the first cycle. A database cursor, say, is bound to this thread.
        self._unread = [items] if isinstance(items, Generator) else []
        self._shard, self._shards = options.shard or (0, 1)
        known = items if self.sequence is None else self.sequence
        self.total = len(known) if isinstance(known, Sized) else None
        self.size = None if self.total is None else self.total // self._shards
        if self.size == 0:
            shards = f"only {self.total} items for {self._shards} shards" if self.total else "no items"
            raise ValueError(f"{self.traits.name} is empty: its items() gave {shards}. Check its paths and patterns.")
        shuffles_samples = options.shuffle and not self.traits.at_most_one
        self.sample_group = (options.shuffle_buffer or default_group(self.traits.signature)) if shuffles_samples else 0
        shuffles_lazily = options.shuffle and self.sequence is None
        self.item_group = (
            (options.shuffle_buffer or default_group(self.traits.first_signature)) if shuffles_lazily else 0
        )
        self._counts: np.ndarray | None = None
        self.promised_batches: int | None = None  # the length, once someone has been told it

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
        order = self._order(cycle)
        chunks = (order[at : at + 4096] for at in range(start, len(order), 4096))
        for chunk in itertools.chain([[int(order[position]) for position in earlier]], chunks):
            indices = chunk.tolist() if isinstance(chunk, np.ndarray) else chunk
            yield from zip(indices, map(items.__getitem__, indices))

    def _order(self, cycle: int) -> Any:
        assert self.total and self.size
        seed, shuffle = self.options.seed, self.options.shuffle
        order = permutation(self.total, seed, Purpose.ITEM_ORDER, cycle) if shuffle else range(self.total)
        return order[self._shard : self.size * self._shards : self._shards]

    def _lazy_entries(self, cycle: int) -> Iterator[Entry]:
        entries: Iterator[Entry] = enumerate(self._unread.pop() if self._unread else items_of(self.source))
        if self.item_group:
            entries = self._shuffled(entries, cycle)
        if self._shards == 1:
            return entries
        return (one_each[self._shard] for one_each in zip(*[entries] * self._shards))

    def _shuffled(self, entries: Iterator[Entry], cycle: int) -> Iterator[Entry]:
        for number in itertools.count():
            if not (group := list(itertools.islice(entries, self.item_group))):
                return
            for at in permutation(len(group), self.options.seed, Purpose.ITEM_ORDER, cycle, number).tolist():
                yield group[at]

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
        if self.sequence is None or isinstance(self.sequence, Rotating):
            return None
        counts = np.fromiter(self._known_counts(self.sequence), np.int64)
        if len(counts) != self.total:
            return None
        if self._shards > 1 and self.options.shuffle and counts.min() < counts.max():
            return None  # a shard's share differs from cycle to cycle
        self._counts = counts
        return int(counts[self._shard : self.size * self._shards : self._shards].sum())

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
        if self.options.steps:
            return self.options.steps
        if self.options.buckets or self.samples is None:
            return None
        full, rest = divmod(self.samples, self.options.batch_size or 1)
        self.promised_batches = full + bool(rest and not self.options.drop_remainder)
        return self.promised_batches
