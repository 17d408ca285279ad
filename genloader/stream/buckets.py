"""Batches that go by their samples' lengths: of about one length, within a budget, or both."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from genloader.spec.signature import Signature
from genloader.stream import rows
from genloader.stream.batching import Batcher, Chunk, Cut, Samples
from genloader.stream.cursor import Cursor
from genloader.stream.options import Options
from genloader.stream.rows import Columns, Span

_PATIENCE = 1024  # batches' worth of samples that a bucket waits to fill. Resuming recomputes back to its oldest row.


class _Mark(NamedTuple):
    """A place from which the buckets can be filled again."""

    number: int  # of the cut that follows
    emitted: int
    cursor: Cursor


@dataclass
class _Bucket:
    """The rows of one range of lengths that wait for their batch."""

    size: int  # After a resume it counts rows that are not here; their batch is one of those replayed.
    born: int  # the cut that its oldest row came with
    longest: int = 0  # padded, under a budget
    since: _Mark | None = None
    spans: list[Span] = field(default_factory=list)


class _Waiting:
    """The rows in the buckets, and the latest place from which they could be gathered again.

    Its memo has the rows that wait in each bucket and for how long they have. Under a budget, pairs follow of the
    longest of each bucket's rows and the size of the next chunk.
    """

    def __init__(self, count: int, options: Options, start: Cursor) -> None:
        self._options, self._emitted, empty = options, 0, ((0, 0),) * count
        waiting, budgeted = start.memo[:count] or empty, start.memo[count:] or empty
        self.buckets = [_Bucket(size, -age, longest) for (size, age), (longest, _) in zip(waiting, budgeted)]
        _, self.first_chunk = budgeted[0]
        self.mark = self._marked(0, start._replace(replay=0), self.first_chunk)

    def advance(self, cursor: Cursor, chunk: int) -> None:
        """Moves the mark on. Call it after each chunk of samples, once all its rows are in the buckets."""
        self.mark = self._marked(self.mark.number + 1, cursor, chunk)

    def emptied(self, bucket: _Bucket) -> Iterator[Cut]:
        """Empties the bucket, and yields its batch unless that is empty or is dropped as a remainder."""
        spans, size = bucket.spans, bucket.size
        bucket.spans, bucket.size, bucket.longest, bucket.since = [], 0, 0, None
        if size == self._options.batch_size or (size and not self._options.drop_remainder):
            self._emitted += 1
            oldest = min([self.mark, *(other.since for other in self.buckets if other.since)])
            yield Cut(spans, size, oldest.cursor._replace(replay=self._emitted - oldest.emitted))

    def _marked(self, number: int, cursor: Cursor, chunk: int) -> _Mark:
        memo = tuple((bucket.size, number - bucket.born if bucket.size else 0) for bucket in self.buckets)
        memo += tuple((bucket.longest, chunk) for bucket in self.buckets if self._options.batch_budget)
        return _Mark(number, self._emitted, cursor._replace(memo=memo))


class ByBucket(Batcher):
    """Sorts samples into buckets by the length of their first free axis, and makes each batch of one bucket."""

    takes = "buckets", "batch_budget", "drop_remainder", "pad_to_multiple_of"

    def __init__(self, options: Options, signature: Signature) -> None:
        super().__init__(options, signature)
        self.need_free_axis("buckets" if options.buckets else "batch_budget")
        self._field, self._boundaries = min(self.free), options.buckets or ()
        self._axis = self.free[self._field].shape.index(None)

    def cuts(self, samples: Samples, start: Cursor) -> Iterator[Cut]:
        waiting = _Waiting(len(self._boundaries) + 1, self.options, start)
        if self.options.batch_budget:
            chunks = self.chunks(samples, waiting.first_chunk)
        else:
            cuts = self.in_turn(samples, self.size)
            chunks = (Chunk(rows.joined(cut.spans), cut.cursor, 0, False) for cut in cuts)
        for chunk in chunks:
            yield from self._deal(chunk.columns, waiting)
            waiting.advance(chunk.cursor, chunk.next_size)
        for bucket in waiting.buckets:
            yield from waiting.emptied(bucket)

    def _deal(self, columns: Columns, waiting: _Waiting) -> Iterator[Cut]:
        """Puts each row in its bucket, and gives the batches that are full or have waited too long."""
        lengths = np.array([value.shape[self._axis] for value in (columns[self._field] if columns else ())])
        choices = np.searchsorted(self._boundaries, lengths, side="right")
        for number, bucket in enumerate(waiting.buckets):
            chosen = np.flatnonzero(choices == number)
            while len(chosen):
                if not bucket.size:
                    bucket.born, bucket.since = waiting.mark.number, waiting.mark
                fitting, chosen = np.split(chosen, [self._admit(bucket, lengths[chosen])])
                bucket.spans.append(self.held(columns, fitting))
                if len(chosen) or bucket.size == self.size:
                    yield from waiting.emptied(bucket)
            if waiting.mark.number - bucket.born >= _PATIENCE:
                yield from waiting.emptied(bucket)

    def _admit(self, bucket: _Bucket, lengths: np.ndarray) -> int:
        """Counts in as many of these rows as fit, and tells how many."""
        lengths = lengths[: self.size - bucket.size]
        if budget := self.options.batch_budget:
            padded = np.maximum.accumulate(rows.rounded_up(lengths, self.options.pad_to_multiple_of))
            costs = np.maximum(padded, bucket.longest) * (bucket.size + 1 + np.arange(len(lengths)))
            lengths = padded[: max(int((costs <= budget).sum()), not bucket.size)]  # one that is over it goes alone
            bucket.longest = int(lengths.max(initial=bucket.longest))
        bucket.size += len(lengths)
        return len(lengths)
