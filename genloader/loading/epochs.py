"""Which epoch comes next, how far its consumer has got, and the workers that serve it."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from time import perf_counter

from genloader.runtime.notices import Notices
from genloader.runtime.pace import Pace
from genloader.runtime.pool import Pool
from genloader.runtime.prefetch import Feed, Prefetcher
from genloader.runtime.production import Batch, Stream
from genloader.runtime.skips import Skips
from genloader.stream.cursor import Cursor, Position
from genloader.stream.ordering import width_and_turn
from genloader.stream.plan import Plan

_POLL_SECONDS = 0.1
_TRAINING_STEP_SECONDS = 0.002  # a consumer that takes longer than this is taken for a training loop


class Epochs:
    def __init__(self, plan: Plan, workers: int, open_pool: Callable[[int, Notices], Pool]) -> None:
        self.plan, self.notices = plan, Notices()
        self.pace = Pace(plan, workers, open_items=width_and_turn(plan)[0])
        self.skips = Skips(plan, self.notices)
        self.position = Position()  # of the consumer of the latest pass
        self.latest: Pass | None = None
        self.samples = self.batches = self.passes = 0
        self.startup_s = self.waited_s = self.elapsed_s = 0.0
        self._open_pool = open_pool
        self._pool: Pool | None = None
        self._feeds: set[Feed] = set()
        self._parked: tuple[int, bool, Feed] | None = None  # the feed of a finished pass, reading into the next epoch
        self._lock = threading.RLock()

    def seek(self, position: Position) -> None:
        self.position, self.latest = position, None

    def upcoming(self) -> Position:
        """Where the next pass starts."""
        return self.start_of(self.latest.start.epoch + 1, self.position) if self.latest else self.position

    def start_of(self, epoch: int, known: Position) -> Position:
        """With `steps`, it may have to be reached by replaying batches, from a `known` position if that is earlier."""
        options, per_item = self.plan.options, self.plan.traits.per_item
        if not options.steps:
            return Position(epoch, 0, Cursor(epoch))
        known = known if known[:2] <= (epoch, 0) else Position()
        behind = (epoch - known.epoch) * options.steps - known.batch
        if behind and not options.buckets and (per_cycle := self.plan.samples):
            cycle, sample = divmod(epoch * options.steps * (options.batch_size or 1), per_cycle)
            if per_item and not self.plan.sample_group:
                return Position(epoch, 0, Cursor(cycle, sample // per_item, offset=sample % per_item))
            if sample < behind * (options.batch_size or 1):
                return Position(epoch, 0, Cursor(cycle, offset=sample))
        return Position(epoch, 0, known.cursor._replace(replay=known.cursor.replay + behind))

    def begin(self, with_items: bool = False) -> "Pass":
        with self._lock:
            start = self.upcoming()
            parked, self._parked = self._parked, None
            if parked and (*parked[:2], 0) == (start.epoch, with_items, start.batch):
                feed = parked[2]
            else:
                if parked:
                    self.drop(parked[2])
                feed = self._new_feed(start, with_items)
            self.passes += 1
            self.position, self.latest = start, Pass(self, feed, start, with_items)
            return self.latest

    def park(self, epoch: int, with_items: bool, feed: Feed) -> None:
        with self._lock:
            if self._parked:
                self.drop(self._parked[2])
            self._parked = (epoch, with_items, feed) if feed in self._feeds else None

    def drop(self, feed: Feed) -> None:
        self._feeds.discard(feed)
        feed.close()

    def close(self) -> None:
        pool, self._pool, self._parked = self._pool, None, None
        for feed in list(self._feeds):
            self.drop(feed)
        if pool:
            pool.close()

    def _new_feed(self, start: Position, with_items: bool) -> Feed:
        self._pool = pool = self._pool or self._open_pool(self.pace.memory_limit, self.notices)
        stream = Stream(self.plan, self.pace, pool, self.skips, start, with_items)
        feed = (
            Prefetcher(stream, start.epoch, min(self.pace.memory_limit // 8, 16 << 20)) if pool.size else Feed(stream)
        )
        self._feeds.add(feed)
        return feed


class Pass:
    """One epoch, or the rest of one. Batches are fetched with `next`, and count once they are `deliver`ed."""

    def __init__(self, epochs: Epochs, feed: Feed, start: Position, with_items: bool) -> None:
        self.start = self._delivered = start
        self._is_at_end = False
        self._epochs, self._with_items = epochs, with_items
        self._feed: Feed | None = feed
        self._fetched, self._away_s = 0, 0.0
        self._left_at = self._counted_to = perf_counter()
        # Work on the next epoch would be wasted on a loader that is read just once, so it waits for a sign of more.
        self._reads_on = epochs.passes > 1
        feed.allow(start.epoch + self._reads_on)

    def next(self, wait: bool = True, check: Callable[[], None] = lambda: None) -> Batch | None:
        """None at the end, or if nothing is ready and `wait` is false. `check` may raise to end a wait."""
        if self._is_at_end:
            return None
        try:
            if not (feed := self._feed):
                raise CancelledError
            self._watch_consumer(feed)
            while (batch := feed.get(_POLL_SECONDS if wait else 0)) is None and wait:
                self._epochs.notices.show()
                check()
            self._epochs.notices.show()
        except BaseException as error:
            self.close()
            if isinstance(error, KeyboardInterrupt):
                self._epochs.close()  # as the user may be interrupting a stuck worker
            with contextlib.suppress(Warning):  # when warnings are errors, one must not hide this error
                self._epochs.notices.show()
            if isinstance(error, CancelledError):
                raise ValueError("The loader was closed during this pass. Begin a new one.") from None
            raise
        self._left_at = perf_counter()
        if batch is None or batch.columns:
            self._fetched += batch is not None
            if batch and batch.position.batch == self._epochs.plan.options.steps:
                self.next()  # takes the end now, since Keras will not ask, and the stream must go on from here
            return batch
        self._is_at_end, self._feed = True, None
        self._epochs.park(batch.position.epoch, self._with_items, feed)
        return None

    def deliver(self, position: Position, samples: int, waited_s: float) -> None:
        epochs, now = self._epochs, perf_counter()
        if epochs.batches:
            epochs.waited_s += waited_s
        else:
            epochs.startup_s = waited_s
        epochs.samples += samples
        epochs.batches += 1
        epochs.elapsed_s += now - self._counted_to
        self._counted_to, self._delivered = now, position
        if epochs.latest is self:
            epochs.position = position

    def finish(self) -> None:
        """Says that the consumer has seen the end."""
        if self._epochs.latest is self:
            self._epochs.position = self._epochs.start_of(self.start.epoch + 1, self._delivered)

    def close(self) -> None:
        feed, self._feed = self._feed, None
        if feed:
            self._epochs.drop(feed)

    def _watch_consumer(self, feed: Feed) -> None:
        if not self._reads_on and self._fetched:
            self._away_s += perf_counter() - self._left_at
            self._left_at = perf_counter()
            if self._away_s > max(10, self._fetched) * _TRAINING_STEP_SECONDS:
                self._reads_on = True
                feed.allow(self.start.epoch + 1)
