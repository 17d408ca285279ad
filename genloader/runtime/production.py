"""Finished batches from a position on, epoch after epoch."""

import itertools
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

from genloader.runtime.messages import Block, TransformBatch
from genloader.runtime.pace import Pace
from genloader.runtime.pool import Pool
from genloader.runtime.reader import Reader
from genloader.runtime.skips import Skips
from genloader.spec.signature import named_fields
from genloader.stream import rows
from genloader.stream.batching import Bucketer, Cut, cuts
from genloader.stream.cursor import Cursor, Position
from genloader.stream.ordering import Interleaver, Shuffler, width_and_turn
from genloader.stream.plan import Plan
from genloader.stream.rows import Columns, Span


class Batch(NamedTuple):
    """A batch and the position after it. One without columns marks the end of an epoch."""

    columns: Columns  # with one more for the items, if they were asked for
    position: Position
    span: Span | None = None  # that the columns are views of, so that neighbours can be joined without a copy


class Stream:
    def __init__(self, plan: Plan, pace: Pace, pool: Pool, skips: Skips, start: Position, with_items: bool) -> None:
        self._plan, self._pace, self._pool, self._skips, self._start = plan, pace, pool, skips, start
        self._options = plan.options
        self._reader = Reader(plan, pace, pool, width_and_turn(plan)[1], with_items)
        fields = [field for _, field in named_fields(plan.traits.signature)]
        self._free = [(number, field) for number, field in enumerate(fields) if None in field.shape]

    def allow(self, epoch: int) -> None:
        """Lets the workers read ahead into an epoch."""
        self._reader.last_cycle = sys.maxsize if self._options.steps else epoch

    def cancel(self) -> None:
        self._reader.cancel()

    def __iter__(self) -> Iterator[Batch]:
        epoch, number, cursor = self._start
        samples = self._samples(cursor)
        batches, steps = self._cuts(samples, cursor), self._options.steps
        while True:
            of_epoch = itertools.islice(batches, steps - number) if steps else self._to_the_end(batches, number)
            finished = self._finished(of_epoch, epoch, number)
            for batch in self._transformed(finished) if self._options.batch_transforms else finished:
                yield batch
                _, number, cursor = batch.position
            if not number:
                raise ValueError(
                    f"{self._plan.traits.name} has too few samples for a batch of {self._options.batch_size}, "
                    "and drop_remainder=True drops them all. Lower batch_size."
                )
            epoch, number = epoch + 1, 0
            if not steps:
                samples.next_cycle()
                cursor = Cursor(epoch)
                batches = self._cuts(samples, cursor)
            yield Batch([], Position(epoch, 0, cursor))

    def _samples(self, cursor: Cursor) -> Interleaver | Shuffler:
        samples: Interleaver | Shuffler
        samples = interleaver = Interleaver(self._plan, self._reader, self._skips, cursor)
        if self._plan.sample_group:
            samples = Shuffler(self._plan, interleaver, cursor)
        size = self._options.batch_size or 1
        for passed in range(0, cursor.offset, size):
            samples.take(min(size, cursor.offset - passed))
        return samples

    def _cuts(self, samples: Interleaver | Shuffler, cursor: Cursor) -> Iterator[Cut]:
        size = self._options.batch_size or 1
        batches = cuts(samples, size, repeat=bool(self._options.steps))
        if self._options.buckets:
            batches = Bucketer(self._plan.traits.signature, self._options, cursor).regroup(batches)
        if self._options.drop_remainder:
            batches = (cut for cut in batches if cut.size == size)
        return itertools.islice(batches, cursor.replay, None)

    def _to_the_end(self, batches: Iterator[Cut], number: int) -> Iterator[Cut]:
        """Looks past the last batch before giving it out, as a consumer who knows the length would miss an error."""
        if length := self._plan.promised_batches:
            yield from itertools.islice(batches, max(0, length - number - 1))
            yield from list(itertools.islice(batches, 2))
        yield from batches

    def _finished(self, batches: Iterator[Cut], epoch: int, behind: int) -> Iterator[Batch]:
        for number, cut in enumerate(batches, behind + 1):
            columns = rows.joined(cut.spans)
            for at, field in self._free:
                columns[at] = rows.padded(columns[at], field, self._pace.memory_limit)
            self._reader.keep_up()
            span = cut.spans[0] if len(cut.spans) == 1 and not self._free else None
            yield Batch(columns, Position(epoch, number, cut.cursor), span)

    def _transformed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Has the workers transform several batches at once."""
        pending: deque[tuple[Future, Position]] = deque()
        while True:
            try:
                columns, position, _ = next(batches)
            except Exception as error:  # the batches before it arrive first
                while pending:
                    yield self._collect(*pending.popleft())
                if isinstance(error, StopIteration):
                    return
                raise
            nbytes = sum(column.nbytes for column in columns)
            request = TransformBatch(
                epoch=position.epoch, number=position.batch - 1, columns=columns, reserve=3 * nbytes
            )
            pending.append((self._pool.submit(request, self._reader.id, (-1, position.batch)), position))
            most = min(self._pool.size, self._pace.budget // (4 * nbytes + 1))
            while pending and (len(pending) > most or pending[0][0].done()):
                yield self._collect(*pending.popleft())

    def _collect(self, future: Future, position: Position) -> Batch:
        block: Block = future.result()
        if block.failures:
            raise block.failures[0].error
        self._pace.count_time(block)
        return Batch(block.columns, position)
