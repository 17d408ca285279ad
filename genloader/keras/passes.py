"""Where each pass over a `Loader` begins, and when a batch counts as delivered.

`PlainPasses` serves Python loops and Keras' own `fit`, `evaluate` and `predict`. `Run` serves `genloader.fit`.
"""

import contextlib
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from genloader.keras.internals import KerasCall
from genloader.loading.epochs import Epochs, Pass, Place
from genloader.loading.feeds import Feeds
from genloader.stream.flow import Batch
from genloader.stream.plan import Plan

NO_CAP = 1 << 40  # When Keras is told of this many batches, it runs each epoch to its real end.
_FEW_SHAPES = 10  # Compiling for this many shapes takes seconds, and is soon repaid.


class Reading(Protocol):
    """A `Pass`, or a wrapper of one."""

    def take(self, wait: bool = True, *, counts: bool = False) -> Batch | None: ...

    def close(self) -> None: ...


class Passes(Protocol):
    def notice(self, call: KerasCall | None) -> None:
        """Learns who is about to read: a call of Keras', or other code."""

    def begin(self, in_graph: bool) -> Reading: ...

    def catch_up(self) -> None:
        """Learns that the reader has come to the end of its data."""

    def plan(self) -> Plan:
        """The plan in the order that the reader who was noticed last will get."""

    def length(self) -> int | None:
        """The number of batches to tell that reader."""


class PlainPasses:
    """Each pass is the next epoch, with these allowances for Keras:

    - Keras' look at one batch, to build the model, does not use up an epoch. Nor does a layer's `adapt`.
    - Keras fails on an empty epoch, so a state that was saved at an epoch's last batch goes on with the next epoch.
    - A batch that Keras has only read ahead does not count as delivered.
    - A fit's `shuffle` and `initial_epoch` apply to its training data.
    """

    def __init__(self, epochs: Epochs) -> None:
        self._epochs = epochs
        self._call: KerasCall | None = None
        self._latest_start: Place | None = None
        self._opened_at: weakref.WeakKeyDictionary[Any, Place] = weakref.WeakKeyDictionary()  # by epoch iterator
        self._begins_a_fit = False  # whether the next pass that trains is the first of its fit

    def notice(self, call: KerasCall | None) -> None:
        self._call = call
        if call is None or (epoch_iterator := _epoch_iterator_of(call)) is None:
            return
        if call.moment == "opens":
            self._opened_at.setdefault(epoch_iterator, self._epochs.upcoming())
        elif call.moment == "resets":
            before_look = self._opened_at.pop(epoch_iterator, None)
            if before_look is None and call.looks_every_time:  # Validation data is opened only for the first epoch.
                before_look = self._latest_start
            if before_look is not None:
                self._epochs.seek(before_look)
        if call.trains and call.moment != "other":
            self._begins_a_fit = call.moment == "resets"

    def plan(self) -> Plan:
        return self._epochs.feeds.plan_in_order(self._shuffles())

    def length(self) -> int | None:
        # With a length of 0, TensorFlow would not even ask for the error that explains it.
        return self.plan().promise_length() or None

    def begin(self, in_graph: bool) -> Reading:
        if self._call and self._call.is_over():  # This reader has come unnoticed, as from inside `tf.data.Dataset.zip`.
            self._call = None
        epochs, call, length = self._epochs, self._call, self.length()
        if call and call.name == "adapt":
            self._call = None  # The next reader may not be noticed, and must not be taken for this one.
            return epochs.begin_aside()
        self._latest_start = start = self._start(in_graph)
        model = call and call.model()
        reads_one_ahead = call is not None and call.reads_ahead and not in_graph
        reads_more_ahead = in_graph or (reads_one_ahead and getattr(model, "steps_per_execution", 1) > 1)
        current = epochs.begin(start, is_deferred=reads_one_ahead, is_read_ahead=reads_more_ahead)
        return _DeliversOneLate(current, ends_epoch=length is None) if reads_one_ahead else current

    def catch_up(self) -> None:
        self._call = None  # Keras is noticed again when its next epoch begins.
        self._epochs.catch_up()

    def _shuffles(self) -> bool:
        epochs, call = self._epochs, self._call
        if call is None:
            return bool(epochs.settled_shuffle)
        return epochs.shuffle_for_training(call.shuffles) if call.trains else bool(epochs.feeds.plan.options.shuffle)

    def _start(self, in_graph: bool) -> Place:
        epochs, call = self._epochs, self._call
        start = epochs.upcoming()
        is_loaded = start.is_loaded
        if (call or in_graph) and epochs.has_none_left(start):  # A graph may be Keras' even if Keras was not noticed.
            start = epochs.after(start)
        start = epochs.in_order(start, self._shuffles())
        if call and call.trains:
            epochs.note_training(start.shuffles)
            first_epoch = call.first_epoch() if self._begins_a_fit else 0
            self._begins_a_fit = False
            if first_epoch and not is_loaded:  # A state knows the place better than the number of an epoch does.
                return epochs.start_of(first_epoch, start)
        return start


def _epoch_iterator_of(call: KerasCall) -> Any:
    return call.epoch_iterator() if call.epoch_iterator else None


class _DeliversOneLate:
    """A deferred pass for a reader who asks for the next batch before it trains on the current one.

    Keras does not ask beyond a known length when it does not read ahead. So that the state is the same in both cases,
    finding the end moves on to the next epoch only with `ends_epoch`.
    """

    def __init__(self, current: Pass, ends_epoch: bool) -> None:
        self._pass, self._ends_epoch = current, ends_epoch

    def take(self, wait: bool = True, *, counts: bool = False) -> Batch | None:
        holds_one = bool(self._pass.undelivered)
        batch = self._pass.take(wait)
        if holds_one:
            self._pass.deliver()
        if batch is None and self._pass.is_read_out and self._ends_epoch:
            self._pass.end()
        return batch

    def close(self) -> None:
        self._pass.close()


class Run:
    """How far a call of `genloader.fit` has got. It is kept apart from the loader's place, which callbacks may move."""

    def __init__(self, epochs: Epochs, place: Place, epoch: int) -> None:
        self.epochs = epochs
        self.place = place  # after the latest batch that was trained on
        self.epoch = epoch  # as Keras counts them
        self.step = 0  # the batches trained on in all epochs
        self.reading = threading.RLock()  # held while a batch is taken
        self._current: Pass | None = None

    @property
    def steps(self) -> int | None:
        """The batches in an epoch, if that is known."""
        return self.plan().promise_length()

    def notice(self, call: KerasCall | None) -> None:
        """A run ignores who is reading, because each of its passes begins where the training has got to."""

    def catch_up(self) -> None:
        """A run has nothing to catch up on, because its place counts only the batches that were trained on."""

    def plan(self) -> Plan:
        return self.epochs.plan_at(self.place)

    def length(self) -> int:
        return NO_CAP

    def begin(self, in_graph: bool) -> Reading:
        """Begins a pass whose batches count as delivered only once they are trained on."""
        self.rewind()
        self._current = self.epochs.begin(self.place, is_deferred=True)
        return _RunReading(self._current, self.reading, looks_ahead=self.steps is None)

    def deliver(self, steps: int) -> None:
        """Records that this epoch's first `steps` batches have been trained on."""
        while (current := self._current) and current.undelivered and self.place.batch < steps:
            current.deliver()
            self.place = current.place
            self.step += 1

    def has_trained_on_all(self) -> bool:
        if (steps := self.steps) is not None:
            return self.place.batch >= steps
        return bool(self._current and self._current.is_read_out and not self._current.undelivered)

    def has_none_left(self) -> bool:
        """Like `has_trained_on_all`, but for use before the epoch's pass has begun."""
        return self.epochs.has_none_left(self.place)

    def next_epoch(self) -> None:
        self.place = self.epochs.after(self.place)
        self.rewind()

    def rewind(self) -> None:
        """Puts the loader where the training is."""
        if self._current:
            self._current.close()
        self._current = None
        self.epochs.seek(self.place)
        self.epochs.note_training(self.place.shuffles)


class _RunReading:
    """A pass of a `Run`. With `looks_ahead` it keeps one batch in hand, so that the last is known to be the last."""

    def __init__(self, current: Pass, lock: Any, looks_ahead: bool) -> None:
        self._pass, self._lock, self._looks_ahead = current, lock, looks_ahead
        self._in_hand: Batch | None = None

    def take(self, wait: bool = True, *, counts: bool = False) -> Batch | None:
        with self._lock:
            batch, self._in_hand = self._in_hand or self._pass.take(wait), None
            if batch and self._looks_ahead:
                with contextlib.suppress(Exception):  # The pass raises the error again when its turn comes.
                    self._in_hand = self._pass.take(wait)
                    is_undecided = not (self._in_hand or wait or self._pass.is_read_out)
                    if is_undecided:
                        batch, self._in_hand = None, batch
            return batch

    def close(self) -> None:
        self._pass.close()


class RecompileWarning:
    """Counts the shapes of the batches that a model gets, as XLA compiles the model again for each new shape."""

    def __init__(self, feeds: Feeds) -> None:
        self._feeds = feeds
        self._shapes: set[tuple] = set()
        self._is_done = feeds.plan.options.pad_to_multiple_of is not None  # The user has already made the choice.

    def count(self, columns: Sequence[np.ndarray]) -> None:
        if self._is_done:
            return
        self._shapes.add(tuple(column.shape[1:] for column in columns))
        if len(self._shapes) > _FEW_SHAPES:
            self._is_done = True
            self._feeds.notices.warn(
                f"The batches have been padded to more than {_FEW_SHAPES} different shapes, and XLA compiles the model "
                "again for each one, which is slow. Give the loader pad_to_multiple_of=, such as 32, so that there "
                "are few shapes, or pass jit_compile=False to model.compile."
            )
            self._feeds.notices.show()
