"""The one owner of a loader's place: which epoch comes next, what has been delivered, and how long that took."""

import contextlib
import functools
import threading
from collections import defaultdict, deque
from collections.abc import Mapping
from concurrent.futures import CancelledError
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from genloader.loading.feeds import Feeds
from genloader.stream import state
from genloader.stream.cursor import Position
from genloader.stream.flow import Batch, start_of
from genloader.stream.plan import Plan

_CLOSED = "The loader was closed during this pass. Begin a new one."
_POLL_SECONDS = 0.1
_TRAINING_STEP_SECONDS = 0.002  # a consumer that takes longer than this is taken for a training loop


@dataclass(frozen=True)
class Stats:
    """A loader's figures since it was made. Printed, they say whether it is the bottleneck, and which stage is.

    Attributes:
        samples: Delivered so far.
        batches: Delivered so far.
        skipped: How many different items were skipped.
        stage_seconds: The workers' time in the source and in each transform, reading ahead included.
        startup_s: How long the consumer waited for the very first batch, while the workers started.
        waited_s: How long it has waited for batches since.
        elapsed_s: The time within passes, from the start of each to its latest batch.
    """

    samples: int
    batches: int
    skipped: int
    stage_seconds: dict[str, float]
    startup_s: float
    waited_s: float
    elapsed_s: float

    def __str__(self) -> str:
        if not self.batches:
            return "No batches yet."
        waited = min(1, self.waited_s / max(1e-9, self.elapsed_s - self.startup_s))
        worked = sum(self.stage_seconds.values())
        verdict = "is the bottleneck" if waited > 0.1 else "keeps up"
        slowest_first = sorted(self.stage_seconds.items(), key=lambda stage: -stage[1])
        return (
            f"{self.samples:,} samples in {self.batches:,} batches, {self.samples / self.elapsed_s:,.0f} a second; "
            f"{self.skipped:,} items skipped. The consumer waited {waited:.0%} of the time: the loader {verdict}.\n"
            f"Workers' time: {', '.join(f'{name} {seconds / worked:.0%}' for name, seconds in slowest_first)}."
        )


class Epochs:
    """Only the latest pass moves the position. The next pass begins the epoch after it, whether or not it ended."""

    def __init__(self, feeds: Feeds) -> None:
        self.feeds = feeds
        self.position = Position()
        self._passes = 0
        self._leader: int | None = None  # the number of the pass that moves the position
        self._totals: dict[str, Any] = defaultdict(int)
        self._lock = threading.RLock()

    @property
    def plan(self) -> Plan:
        return self.feeds.plan

    def begin(self, start: Position | None = None, *, with_items: bool = False, is_deferred: bool = False) -> "Pass":
        with self._lock:
            start = start or self.upcoming()
            current = Pass(self, self._passes, start, with_items, is_deferred)
            self.position, self._leader, self._passes = start, self._passes, self._passes + 1
            return current

    def upcoming(self) -> Position:
        """Where the next pass starts."""
        with self._lock:
            return self.position if self._leader is None else self.after(self.position)

    def after(self, position: Position) -> Position:
        """The start of the next epoch."""
        return start_of(self.plan, position.epoch + 1, position)

    def seek(self, position: Position) -> None:
        with self._lock:
            self.position, self._leader = position, None

    def set_epoch(self, epoch: int) -> None:
        with self._lock:
            self.seek(start_of(self.plan, epoch, self.position))

    def state_of(self, position: Position) -> dict[str, Any]:
        return state.to_state(position, self._identity)

    def position_in(self, stored: Mapping[str, Any]) -> Position:
        return state.from_state(stored, self._identity)

    def stats(self) -> Stats:
        with self._lock:
            totals = {name: self._totals[name] for name in ("samples", "batches", "startup_s", "waited_s", "elapsed_s")}
        return Stats(skipped=len(self.feeds.skips.items), stage_seconds=dict(self.feeds.pace.stage_seconds), **totals)

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        return state.identity(self.feeds.first_plan)

    def _delivered(self, number: int, position: Position, samples: int, waited_s: float, elapsed_s: float) -> None:
        with self._lock:
            totals = self._totals
            totals["waited_s" if totals["batches"] else "startup_s"] += waited_s
            totals["samples"] += samples
            totals["batches"] += 1
            totals["elapsed_s"] += elapsed_s
            if self._leader == number:
                self.position = position

    def _ended(self, number: int, position: Position) -> None:
        with self._lock:
            if self._leader == number:
                self.seek(position)


class Pass:
    """One epoch, or the rest of one.

    A batch counts as delivered when it is taken, and the epoch ends when its consumer finds no more. A deferred pass
    leaves both to its consumer, who calls `deliver` and `end`.
    """

    def __init__(self, epochs: Epochs, number: int, start: Position, with_items: bool, is_deferred: bool) -> None:
        self.start = self.position = start
        self._error: BaseException | None = None
        self.undelivered: deque[tuple[Position, int, float]] = deque()  # with each batch's samples and seconds
        self._epochs, self._feeds, self._number, self._is_deferred = epochs, epochs.feeds, number, is_deferred
        self._feed = self._feeds.open(start, with_items)
        self.is_read_out = self._is_dropped = False
        self._ahead: Batch | None = None
        self._warning = -1, ""
        self.taken, self._away_s = 0, 0.0
        self._left_at = self._counted_to = perf_counter()
        # Work on the next epoch would be wasted on a loader that is read just once, so it waits for a sign of more.
        self._reads_on = number > 0
        self._feed.allow(start.epoch + self._reads_on)

    def take(self, wait: bool = True, *, counts: bool = False) -> Batch | None:
        """None at the end, or if nothing is ready and `wait` is false.

        A consumer that `counts` will not ask beyond a known length, so the last batch ends its epoch.
        """
        if self._error:
            raise self._error
        asked_at = perf_counter()
        self._watch_consumer(asked_at)
        batch, self._ahead = self._ahead or self._fetch(wait), None
        is_last = batch is not None and batch.position.batch == self._epochs.plan.promised_batches
        if is_last:
            self._ahead = self._fetch(True)  # the end, at once, so that the workers go on to the next epoch
        self._left_at = perf_counter()
        if batch:
            if self.taken == self._warning[0]:
                self._feeds.notices.warn(self._warning[1])
                self._feeds.notices.show()
            self.taken += 1
            self.undelivered.append((batch.position, len(batch.columns[0]), self._left_at - asked_at))
        if not self._is_deferred:
            if batch:
                self.deliver()
            if (is_last and counts) or (wait and not batch and not self._is_dropped):
                self.end()
        return batch

    def warn_beyond(self, batches: int, text: str) -> None:
        self._warning = batches, text

    def deliver(self) -> None:
        """Counts the oldest batch that was taken."""
        (self.position, samples, waited_s), now = self.undelivered.popleft(), perf_counter()
        self._epochs._delivered(self._number, self.position, samples, waited_s, now - self._counted_to)
        self._counted_to = now

    def end(self) -> None:
        """Moves on to the next epoch, leaving out any rest of this one."""
        self.close()
        if self.position.epoch == self.start.epoch:
            self.position = self._epochs.after(self.position)
            self._epochs._ended(self._number, self.position)

    def close(self) -> None:
        """Any thread may call it, and so end a wait in `take`. It takes no lock, as the garbage collector may."""
        self._is_dropped = True
        if not self.is_read_out:  # or else the feed has been handed on
            self._feeds.drop(self._feed)

    def _fetch(self, wait: bool) -> Batch | None:
        if self.is_read_out or self._is_dropped:
            return None
        if self._feed in self._feeds.of_parent:
            raise ValueError("This pass was begun before the process was forked. Loop over the loader again.")
        notices = self._feeds.notices
        try:
            while (batch := self._feed.get(_POLL_SECONDS if wait else 0)) is None and wait:
                notices.show()
            notices.show()
        except BaseException as error:
            if self._is_dropped:
                return None
            self._is_dropped = True
            self._feeds.drop(self._feed, has_failed=True)
            if isinstance(error, KeyboardInterrupt):
                self._feeds.close()  # as the user may be interrupting a stuck worker
            with contextlib.suppress(Warning):  # when warnings are errors, one must not hide this error
                notices.show()
            self._error = error if isinstance(error, Exception) else ValueError(_CLOSED)
            if isinstance(error, CancelledError):
                self._error = ValueError(_CLOSED)
                raise self._error from None
            raise
        if batch and not self.taken:
            self._feeds.note_first_batch()
        if batch and not batch.columns:
            self.is_read_out = True
            self._feeds.park(self._feed, batch.position)
            return None
        return batch

    def _watch_consumer(self, now: float) -> None:
        if not self._reads_on and self.taken and not self.is_read_out:
            self._away_s += now - self._left_at
            if self._away_s > max(10, self.taken) * _TRAINING_STEP_SECONDS:
                self._reads_on = True
                self._feed.allow(self.start.epoch + 1)
