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
from genloader.loading.epochs import Epochs, Pass
from genloader.loading.feeds import Feeds
from genloader.stream.cursor import Position
from genloader.stream.flow import Batch

_EPOCH_HAS_GROWN = (
    "This epoch has more batches than the first, and model.fit stops every epoch at about the first one's length when "
    "that is not known beforehand. To lose no batch, train with genloader.fit(model, loader, ...), or set steps=."
)
_FEW_SHAPES = 10  # Compiling for this many shapes takes seconds, and is soon repaid.


class Reading(Protocol):
    """A `Pass`, or a wrapper of one."""

    def take(self, wait: bool = True, *, counts: bool = False) -> Batch | None: ...

    def close(self) -> None: ...


class Passes(Protocol):
    def notice(self, call: KerasCall | None) -> None:
        """Learns who is about to read: a call of Keras', or other code."""

    def begin(self, in_graph: bool) -> Reading: ...


class PlainPasses:
    """Each pass is the next epoch, with these allowances for Keras:

    - Keras' look at one batch, to build the model, does not use up an epoch.
    - Keras fails on an empty epoch, so a state that was saved at an epoch's last batch goes on with the next epoch.
    - A batch that Keras has only read ahead does not count as delivered.
    - Keras cuts short an epoch that is longer than the first, and says nothing, so the loader warns.
    """

    def __init__(self, epochs: Epochs) -> None:
        self._epochs = epochs
        self._call: KerasCall | None = None
        self._latest_start: Position | None = None
        # The keys of these two are Keras' epoch iterators.
        self._opened_at: weakref.WeakKeyDictionary[Any, Position] = weakref.WeakKeyDictionary()
        self._first_passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()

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

    def begin(self, in_graph: bool) -> Reading:
        epochs, call = self._epochs, self._call
        length = epochs.plan.promised_batches
        start = epochs.upcoming()
        if start.batch == length and (call or in_graph):  # A graph may be Keras' even if Keras was not noticed.
            start = epochs.after(start)
        self._latest_start = start
        reads_ahead = call is not None and call.reads_ahead and not in_graph
        current = epochs.begin(start, is_deferred=reads_ahead)
        if call and call.name == "fit" and length is None:
            self._warn_if_longer_than_first(current, _epoch_iterator_of(call))
        return _DeliversOneLate(current, ends_epoch=length is None) if reads_ahead else current

    def _warn_if_longer_than_first(self, current: Pass, epoch_iterator: Any) -> None:
        is_look = epoch_iterator in self._opened_at
        if epoch_iterator is not None and not is_look:
            first = self._first_passes.setdefault(epoch_iterator, current)
            if first.is_read_out:
                current.warn_beyond(first.taken, _EPOCH_HAS_GROWN)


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

    def __init__(self, epochs: Epochs, epoch: int) -> None:
        self.epochs = epochs
        self.length = epochs.plan.promise_length()
        self.position: Position = epochs.upcoming()  # after the latest batch that was trained on
        self.epoch = epoch  # as Keras counts them
        self.step = 0  # the batches trained on in all epochs
        self.reading = threading.RLock()  # held while a batch is taken
        self._current: Pass | None = None

    def notice(self, call: KerasCall | None) -> None:
        """It does not matter who reads, as every pass begins where the training is."""

    def begin(self, in_graph: bool) -> Reading:
        """Begins a pass whose batches count as delivered only once they are trained on."""
        self.rewind()
        self._current = self.epochs.begin(self.position, is_deferred=True)
        return _RunReading(self._current, self.reading, looks_ahead=self.length is None)

    def deliver(self, steps: int) -> None:
        """Records that this epoch's first `steps` batches have been trained on."""
        while (current := self._current) and current.undelivered and self.position.batch < steps:
            current.deliver()
            self.position = current.position
            self.step += 1

    def has_trained_on_all(self) -> bool:
        if self.length is not None:
            return self.position.batch >= self.length
        return bool(self._current and self._current.is_read_out and not self._current.undelivered)

    def has_none_left(self) -> bool:
        """Like `has_trained_on_all`, but for use before the epoch's pass has begun."""
        if self.length is not None:
            return self.has_trained_on_all()
        with contextlib.closing(self.epochs.begin(self.position, is_deferred=True)) as rest:
            return rest.take() is None

    def next_epoch(self) -> None:
        self.position = self.epochs.after(self.position)
        self.rewind()

    def rewind(self) -> None:
        """Puts the loader where the training is."""
        if self._current:
            self._current.close()
        self._current = None
        self.epochs.seek(self.position)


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
