"""The stream's batches, made by a pool's workers: when they are asked for, or in a thread that runs ahead."""

import sys
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future

from genloader.runtime.messages import Reply, TransformBatch
from genloader.runtime.pace import Pace
from genloader.runtime.pool import Pool, is_engine_thread, start_thread, wait_for
from genloader.runtime.reader import Reader
from genloader.runtime.skips import Skips
from genloader.spec.block import bytes_of
from genloader.stream.cursor import Position
from genloader.stream.flow import Batch, flow
from genloader.stream.plan import Plan

_MOST_BATCHES = 16


def _cancelled() -> Iterator[Batch]:
    raise CancelledError
    yield


class Feed:
    """Makes each batch when it is asked for, in the consumer's thread."""

    def __init__(self, plan: Plan, pace: Pace, pool: Pool, skips: Skips, start: Position, with_items: bool) -> None:
        self._plan, self._pace, self._pool, self._skips, self._with_items = plan, pace, pool, skips, with_items
        self._id, self._last_cycle = pool.join(), 0
        self._readers: dict[Plan, Reader] = {}  # one, or one for each lane
        batches = self._keeping_up(flow(plan, self._reader_for, start, pace.memory_limit))
        self.batches = self._ending_items(self._transformed(batches) if plan.options.batch_transforms else batches)

    def allow(self, epoch: int) -> None:
        """Lets the workers read ahead into an epoch."""
        self._last_cycle = sys.maxsize if self._plan.options.steps or self._plan.lanes else epoch
        for reader in list(self._readers.values()):
            reader.last_cycle = self._last_cycle

    def get(self, timeout: float) -> Batch | None:
        """The next batch, or None if it is not ready in time. Raises the stream's error in its turn."""
        return next(self.batches) if timeout else None

    def close(self) -> None:
        self._pool.leave(self._id)
        for reader in list(self._readers.values()):
            reader.cancel()
        self.batches = _cancelled()  # The old ones refer to this feed, and would keep their rows until a collection.

    def _reader_for(self, plan: Plan) -> Reader:
        pace = self._pace.lanes.get(plan, self._pace)
        self._readers[plan] = reader = Reader(plan, pace, self._pool, self._skips, self._with_items)
        reader.last_cycle = self._last_cycle
        if self._id not in self._pool.readers:  # closed meanwhile, by another thread
            reader.cancel()
        return reader

    def _ending_items(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Lets go of a lazy `items()` when the batches end.

        It may hold a lock or a database cursor, which an error's traceback would otherwise keep open.
        """
        try:
            yield from batches
        finally:
            for reader in self._readers.values():
                reader.drop_items()

    def _keeping_up(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Takes in the replies that have come after each batch, so that the workers get new requests in time."""
        for batch in batches:
            for reader in self._readers.values() if batch.columns else ():
                reader.keep_up()
            self._pool.end_batch()
            yield batch

    def _transformed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Has the workers transform several batches at once. Those before an error or an end arrive first."""
        pending: deque[tuple[Future, Position]] = deque()
        shard = (self._plan.options.shard or (0, 1))[0]
        while True:
            try:
                batch = next(batches)
            except Exception:
                yield from self._collect(pending, 0)
                raise
            columns, position = batch.columns, batch.position
            if not columns:
                yield from self._collect(pending, 0)
                yield batch
                continue
            nbytes = sum(map(bytes_of, columns))
            request = TransformBatch(
                epoch=position.epoch, number=position.batch - 1, shard=shard, columns=columns, reserve=3 * nbytes
            )
            pending.append((self._pool.submit(request, self._id, (-1, position.batch)), position))
            yield from self._collect(pending, min(self._pool.size, self._pace.budget // (4 * nbytes + 1)))

    def _collect(self, pending: deque[tuple[Future, Position]], most_left: int) -> Iterator[Batch]:
        """Yields the transformed batches that are ready, and waits until no more than `most_left` are pending."""
        while pending and (len(pending) > most_left or pending[0][0].done()):
            future, position = pending.popleft()
            reply: Reply = future.result()
            if reply.failures:
                raise reply.failures[0].error
            self._pace.count_time(reply)
            yield Batch(reply.columns, position)


class Prefetcher:
    """Makes the batches in a thread, so that shuffling and padding overlap with the training step."""

    def __init__(self, feed: Feed, epoch: int, max_bytes: int) -> None:
        self._feed = feed
        self._last_epoch, self._max_bytes = epoch, max_bytes
        self._ready: deque[tuple[Batch, int]] = deque()
        self._nbytes = 0
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._thread = start_thread(self._produce)

    def allow(self, epoch: int) -> None:
        self._feed.allow(epoch)
        with self._changed:
            self._last_epoch = epoch
            self._changed.notify_all()

    def get(self, timeout: float) -> Batch | None:
        with self._changed:
            if timeout and not self._ready and not self._error:
                self._changed.wait(timeout)
            if not self._ready:
                if self._error and timeout:
                    raise self._error
                return None
            batch, nbytes = self._ready.popleft()
            self._nbytes -= nbytes
            if len(self._ready) <= _MOST_BATCHES // 2:  # waking it for each batch would cost more than making one
                self._changed.notify_all()
            return batch

    def close(self) -> None:
        self._feed.close()
        with self._changed:
            self._error = CancelledError()
            self._ready.clear()
            self._changed.notify_all()
        if not is_engine_thread():
            wait_for(self._thread, 0.2)

    def _produce(self) -> None:
        try:
            for batch in self._feed.batches:
                nbytes = sum(map(bytes_of, batch.columns))
                with self._changed:
                    if not self._error:
                        self._ready.append((batch, nbytes))
                        self._nbytes += nbytes
                        self._changed.notify_all()
                    epoch = batch.position.epoch
                    while not self._error and (self._is_full() or epoch > self._last_epoch):
                        self._changed.wait()
                    if self._error:
                        return
        except BaseException as error:
            self._feed.close()
            with self._changed:
                self._error = self._error or error
                self._changed.notify_all()

    def _is_full(self) -> bool:
        return len(self._ready) >= _MOST_BATCHES or self._nbytes > self._max_bytes
