"""The one owner of a loader's place: which epoch comes next, what has been delivered, and how long that took."""

import contextlib
import threading
from collections import defaultdict, deque
from collections.abc import Mapping
from concurrent.futures import CancelledError
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from genloader.loading.feeds import Feeds, plan_for
from genloader.stream import state
from genloader.stream.checksums import Mark
from genloader.stream.cursor import Cursor, Position
from genloader.stream.flow import Batch, start_of
from genloader.stream.plan import Plan
from genloader.stream.resharding import resharded

_CLOSED = "The loader was closed during this pass. Begin a new one."
_READ_AHEAD = (
    "The loader's state is not known, as TensorFlow has read ahead of you. It does so behind .map(), .prefetch() and "
    "the like, in a tf.function, and for Keras' class_weight, steps_per_execution and strategies. Loop over the loader "
    "itself, or train with gl.fit(checkpoint=). If epoch n is over, call set_epoch(n + 1) first."
)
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


class Place(NamedTuple):
    """A position in one of a loader's two streams. A loader with no stated `shuffle` can give either."""

    epoch: int
    batch: int
    cursor: Cursor
    shuffles: bool
    marks: tuple[Mark | None, ...] | None = None  # Only the place of a loaded state has these.

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.batch, self.cursor)

    @property
    def is_loaded(self) -> bool:
        return self.marks is not None


class Epochs:
    """Only the latest pass moves the place. The next pass begins the epoch after it, whether or not it ended."""

    def __init__(self, feeds: Feeds) -> None:
        self.feeds = feeds
        self._stated_shuffle = self.settled_shuffle = feeds.plan.options.shuffle  # A loaded state may settle it later.
        self._shuffle_in_training = self._stated_shuffle
        self.place = Place(*Position(), shuffles=bool(self._stated_shuffle))
        self._is_read_ahead = False  # whether the place has run ahead of the reader
        self._passes = 0
        self._leader: int | None = None  # the number of the pass that moves the place
        self._totals: dict[str, Any] = defaultdict(int)
        self._lock = threading.RLock()

    def plan_at(self, place: Place) -> Plan:
        return self.feeds.plan_in_order(place.shuffles)

    def length(self) -> int | None:
        """The batches that a loop over the loader would get in a whole epoch, if that is known."""
        if not self.feeds.must_keep_length:
            with self._lock:
                self.feeds.follow_source()
        return self.feeds.plan_in_order(bool(self.settled_shuffle)).promise_length()

    @property
    def can_follow_a_fit(self) -> bool:
        """Whether a fit's `shuffle` may decide the order.

        It may not for lazy items or a single item, which may be a series in time or endless, nor with a sampler.
        """
        plan = self.feeds.plan
        has_several = any(lane.sequence is not None and len(lane.sequence) > 1 for lane in plan.readers)
        return self._stated_shuffle is None and has_several and not plan.options.sampler

    def shuffle_for_training(self, fit_shuffles: bool) -> bool:
        if self.settled_shuffle is None:
            return fit_shuffles and self.can_follow_a_fit
        return self.settled_shuffle

    def note_training(self, shuffles: bool) -> None:
        self._shuffle_in_training = shuffles

    def begin(
        self,
        start: Place | None = None,
        *,
        with_items: bool = False,
        is_deferred: bool = False,
        is_read_ahead: bool = False,
    ) -> "Pass":
        """With `is_read_ahead`, there is no state until `catch_up` is called."""
        with self._lock:
            start = start or self.in_order(self.upcoming(), bool(self.settled_shuffle))
            current = Pass(self, self._passes, start, with_items, is_deferred)
            self.place, self._leader, self._passes = start, self._passes, self._passes + 1
            self._is_read_ahead = is_read_ahead
            return current

    def begin_aside(self) -> "Pass":
        """A pass over the whole of the upcoming epoch, which leaves the place where it is."""
        with self._lock:
            upcoming = self.upcoming()
            start = self.in_order(self.start_of(upcoming.epoch, upcoming), bool(self.settled_shuffle))
            return Pass(self, -1, start, with_items=False, is_deferred=False)

    def upcoming(self) -> Place:
        """Where the next pass starts."""
        with self._lock:
            return self.place if self._leader is None else self.after(self.place)

    def after(self, place: Place) -> Place:
        """The start of the next epoch."""
        return self.start_of(place.epoch + 1, place)

    def start_of(self, epoch: int, known: Place) -> Place:
        return Place(*start_of(self.plan_at(known), epoch, known.position), shuffles=known.shuffles)

    def in_order(self, place: Place, shuffles: bool) -> Place:
        """The place itself if it is in this order, and else the start of its epoch."""
        return place if place.shuffles == shuffles else self._from_scratch(place.epoch, shuffles)

    def _from_scratch(self, epoch: int, shuffles: bool) -> Place:
        return self.start_of(epoch, Place(*Position(), shuffles=shuffles))

    def has_none_left(self, place: Place) -> bool:
        """Whether the place is after its epoch's last batch. If the length is unknown, this begins a pass to see."""
        length = self.plan_at(place).promised_batches
        if not place.batch or length is not None:
            return place.batch >= (length or 1)
        with contextlib.closing(self.begin(place, is_deferred=True)) as rest:
            return rest.take() is None

    def seek(self, place: Place) -> None:
        with self._lock:
            self.place, self._leader, self._is_read_ahead = place, None, False

    def set_epoch(self, epoch: int) -> None:
        with self._lock:
            self.seek(self.start_of(epoch, self.place))

    def catch_up(self) -> None:
        """Records that a reader for whom batches were read ahead has come to the end of its data."""
        with self._lock:
            if self._is_read_ahead:
                self.seek(self.upcoming())

    def state(self) -> dict[str, Any]:
        with self._lock:
            place = self.place
            if self._is_read_ahead:
                raise ValueError(_READ_AHEAD)
        # Evaluating in order between two epochs must not make the state say that the training is in order.
        if (shuffles := self._shuffle_in_training) is not None and shuffles != place.shuffles:
            if place.batch == self.plan_at(place).promised_batches:
                place = self.after(place)
            if not place.batch:
                place = self.in_order(place, shuffles)
        return self.state_of(place)

    def state_of(self, place: Place) -> dict[str, Any]:
        marks = place.marks or state.marks_behind(self.plan_at(place), place.cursor)
        return state.to_state(state.Saved(place.position, self.feeds.identity(place.shuffles), marks))

    def load(self, stored: Mapping[str, Any], strict: bool) -> None:
        place = self.place_in(stored, strict)
        self.settled_shuffle = self._shuffle_in_training = place.shuffles
        self.seek(place)

    def place_in(self, stored: Mapping[str, Any], strict: bool, fit_shuffles: bool | None = None) -> Place:
        """Where a state goes on. If it does not fit and `strict` is false, that is the start of its epoch."""
        saved = state.from_state(stored)
        wishes = self._stated_shuffle, fit_shuffles, bool(saved.loader.get("shuffle"))
        shuffles = next(wish for wish in wishes if wish is not None)
        plan, identity = self.feeds.plan_in_order(shuffles), self.feeds.identity(shuffles)
        saved = resharded(saved, identity, plan)
        epoch, _, cursor = saved.position
        if misfit := state.misfit(saved, identity, plan):
            if strict:
                raise ValueError(misfit)
            return self._from_scratch(epoch, shuffles)._replace(marks=())
        try:
            state.check_order(plan, cursor)
            if not strict and any(saved.marks):  # Otherwise the pass checks them, which saves reading the items twice.
                state.check_marks(plan_for(self.feeds.source, plan.options), saved)
        except state.OtherItems:
            if strict:
                raise
            # With `steps`, the epoch began somewhere among the items, and no such place can be found again.
            return Place(epoch, 0, Cursor(cursor.cycle), shuffles, marks=())
        return Place(*saved.position, shuffles=shuffles, marks=saved.marks)

    def stats(self) -> Stats:
        with self._lock:
            totals = {name: self._totals[name] for name in ("samples", "batches", "startup_s", "waited_s", "elapsed_s")}
        return Stats(skipped=len(self.feeds.skips.items), stage_seconds=dict(self.feeds.pace.stage_seconds), **totals)

    def _delivered(self, number: int, place: Place, samples: int, waited_s: float, elapsed_s: float) -> None:
        with self._lock:
            totals = self._totals
            totals["waited_s" if totals["batches"] else "startup_s"] += waited_s
            totals["samples"] += samples
            totals["batches"] += 1
            totals["elapsed_s"] += elapsed_s
            if self._leader == number:
                self.place = place

    def _ended(self, number: int, place: Place) -> None:
        with self._lock:
            if self._leader == number:
                self.place, self._leader = place, None


class Pass:
    """One epoch, or the rest of one.

    A batch counts as delivered when it is taken, and the epoch ends when its consumer finds no more. A deferred pass
    leaves both to its consumer, who calls `deliver` and `end`.
    """

    def __init__(self, epochs: Epochs, number: int, start: Place, with_items: bool, is_deferred: bool) -> None:
        self.start = self.place = start
        self._error: BaseException | None = None
        self.undelivered: deque[tuple[Position, int, float]] = deque()  # with each batch's samples and seconds
        self._epochs, self._feeds, self._number, self._is_deferred = epochs, epochs.feeds, number, is_deferred
        self._feed = self._feeds.open(start.position, start.shuffles, start.marks or (), with_items)
        self._plan = epochs.plan_at(start)
        self.is_read_out = self._is_dropped = False
        self._ahead: Batch | None = None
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
        is_last = batch is not None and batch.position.batch == self._plan.promised_batches
        if is_last:
            self._ahead = self._fetch(True)  # Reading the epoch's end now lets the workers go on to the next epoch.
        self._left_at = perf_counter()
        if batch:
            self.taken += 1
            self.undelivered.append((batch.position, len(batch.columns[0]), self._left_at - asked_at))
        if not self._is_deferred:
            if batch:
                self.deliver()
            if (is_last and counts) or (wait and not batch and not self._is_dropped):
                self.end()
        return batch

    def deliver(self) -> None:
        """Counts the oldest batch that was taken."""
        (position, samples, waited_s), now = self.undelivered.popleft(), perf_counter()
        self.place = Place(*position, self.start.shuffles)
        self._epochs._delivered(self._number, self.place, samples, waited_s, now - self._counted_to)
        self._counted_to = now

    def end(self) -> None:
        """Moves on to the next epoch, leaving out any rest of this one."""
        self.close()
        if self.place.epoch == self.start.epoch:
            self.place = self._epochs.after(self.place)
            self._epochs._ended(self._number, self.place)

    def close(self) -> None:
        """Any thread may call it, and so end a wait in `take`. It takes no lock, as the garbage collector may."""
        self._is_dropped = True
        if not self.is_read_out:  # A pass that is read out has parked its feed for the next pass.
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
        """A consumer that is slow between batches is training, so the workers may start on its next epoch."""
        if not self._reads_on and self.taken and not self.is_read_out:
            self._away_s += now - self._left_at
            if self._away_s > max(10, self.taken) * _TRAINING_STEP_SECONDS:
                self._reads_on = True
                self._feed.allow(self.start.epoch + 1)
