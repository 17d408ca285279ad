"""Cuts the ordered samples into batches, plainly or by length."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from genloader.spec.signature import Signature, named_fields
from genloader.stream import rows
from genloader.stream.cursor import Cursor
from genloader.stream.options import Options
from genloader.stream.ordering import Interleaver, Shuffler
from genloader.stream.rows import Span

_PATIENCE = 1024  # batches' worth of samples that a bucket waits to fill. Resuming recomputes back to its oldest row.


class Cut(NamedTuple):
    """The rows of a batch, and the place after it."""

    spans: list[Span]
    size: int
    cursor: Cursor


def cuts(samples: Interleaver | Shuffler, size: int, repeat: bool) -> Iterator[Cut]:
    """The batches of one cycle or, with `repeat`, of all cycles run together."""
    while True:
        spans = samples.take(size)
        while (found := sum([span.size for span in spans])) < size and repeat:
            samples.next_cycle()
            spans += samples.take(size - found)
        if found:
            yield Cut(spans, found, samples.cursor())
        if found < size:
            return


def free_axis(signature: Signature) -> tuple[int, int]:
    """The field and axis that buckets go by."""
    for number, (_, declared) in enumerate(named_fields(signature)):
        if None in declared.shape:
            return number, declared.shape.index(None)
    raise ValueError(f"buckets need a field with a free axis (None in its shape), but the signature is {signature}.")


class _Mark(NamedTuple):
    """A place from which the buckets can be filled again."""

    number: int  # of the cut that follows
    emitted: int
    cursor: Cursor


@dataclass
class _Bucket:
    size: int  # After a resume it counts rows that are not here; their batch is one of those replayed.
    born: int  # the cut that its oldest row came with
    since: _Mark | None = None
    spans: list[Span] = field(default_factory=list)


class Bucketer:
    """Regroups cuts, so that the samples of a batch lie between the same two boundaries."""

    def __init__(self, signature: Signature, options: Options, cursor: Cursor) -> None:
        self._field, self._axis = free_axis(signature)
        self._boundaries, self._size = list(options.buckets or ()), options.batch_size or 1
        self._drops_short = options.drop_remainder
        self._buckets = [_Bucket(size, -age) for size, age in cursor.buckets or [(0, 0)] * (len(self._boundaries) + 1)]
        self._emitted = 0
        self._mark = self._marked(0, cursor._replace(replay=0))

    def regroup(self, cuts: Iterator[Cut]) -> Iterator[Cut]:
        for cut in cuts:
            columns = rows.joined(cut.spans)
            lengths = [value.shape[self._axis] for value in columns[self._field]]
            choices = np.searchsorted(self._boundaries, lengths, side="right")
            for number, bucket in enumerate(self._buckets):
                chosen = np.flatnonzero(choices == number)
                while len(chosen):
                    if not bucket.size:
                        bucket.born, bucket.since = self._mark.number, self._mark
                    fitting, chosen = np.split(chosen, [self._size - bucket.size])
                    bucket.spans.append(rows.gathered(columns, fitting))
                    bucket.size += len(fitting)
                    if bucket.size == self._size:
                        yield self._emit(bucket)
                if bucket.size and self._mark.number - bucket.born >= _PATIENCE:
                    yield self._emit(bucket)
            self._mark = self._marked(self._mark.number + 1, cut.cursor)
        for bucket in self._buckets:
            if bucket.size:
                yield self._emit(bucket)

    def _marked(self, number: int, cursor: Cursor) -> _Mark:
        waiting = tuple((bucket.size, number - bucket.born if bucket.size else 0) for bucket in self._buckets)
        return _Mark(number, self._emitted, cursor._replace(buckets=waiting))

    def _emit(self, bucket: _Bucket) -> Cut:
        spans, size = bucket.spans, bucket.size
        bucket.spans, bucket.size, bucket.since = [], 0, None
        self._emitted += size == self._size or not self._drops_short
        mark = min([self._mark, *(other.since for other in self._buckets if other.since)])
        return Cut(spans, size, mark.cursor._replace(replay=self._emitted - mark.emitted))
