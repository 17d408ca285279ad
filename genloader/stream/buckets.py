"""Batches whose samples are of about one length."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from genloader.spec.signature import Signature
from genloader.stream import rows
from genloader.stream.batching import Batcher, Cut, Samples
from genloader.stream.cursor import Cursor
from genloader.stream.options import Options
from genloader.stream.rows import Span

_PATIENCE = 1024  # batches' worth of samples that a bucket waits to fill. Resuming recomputes back to its oldest row.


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


class ByBucket(Batcher):
    """Goes by the first free axis. Its memo has the rows that wait in each bucket, and for how long they have."""

    def __init__(self, options: Options, signature: Signature) -> None:
        super().__init__(options, signature)
        if not self.free:
            raise ValueError(
                f"buckets need a field with a free axis (None in its shape), but the signature is {signature}."
            )
        self._field, self._boundaries = min(self.free), options.buckets or ()
        self._axis = self.free[self._field].shape.index(None)

    def cuts(self, samples: Samples, start: Cursor) -> Iterator[Cut]:
        buckets = [_Bucket(size, -age) for size, age in start.memo or [(0, 0)] * (len(self._boundaries) + 1)]
        emitted = 0

        def marked(number: int, cursor: Cursor) -> _Mark:
            memo = tuple((bucket.size, number - bucket.born if bucket.size else 0) for bucket in buckets)
            return _Mark(number, emitted, cursor._replace(memo=memo))

        def emptied(bucket: _Bucket) -> Iterator[Cut]:
            nonlocal emitted
            spans, size = bucket.spans, bucket.size
            bucket.spans, bucket.size, bucket.since = [], 0, None
            if size == self.size or (size and not self.options.drop_remainder):
                emitted += 1
                oldest = min([mark, *(other.since for other in buckets if other.since)])
                yield Cut(spans, size, oldest.cursor._replace(replay=emitted - oldest.emitted))

        mark = marked(0, start._replace(replay=0))
        for cut in self.in_turn(samples):
            columns = rows.joined(cut.spans)
            lengths = [value.shape[self._axis] for value in columns[self._field]]
            choices = np.searchsorted(self._boundaries, lengths, side="right")
            for number, bucket in enumerate(buckets):
                chosen = np.flatnonzero(choices == number)
                while len(chosen):
                    if not bucket.size:
                        bucket.born, bucket.since = mark.number, mark
                    fitting, chosen = np.split(chosen, [self.size - bucket.size])
                    bucket.spans.append(self.held(columns, fitting))
                    bucket.size += len(fitting)
                    if bucket.size == self.size:
                        yield from emptied(bucket)
                if mark.number - bucket.born >= _PATIENCE:
                    yield from emptied(bucket)
            mark = marked(mark.number + 1, cut.cursor)
        for bucket in buckets:
            yield from emptied(bucket)
