"""How far a call of `fit` has got in its data, apart from the loader's own place, which callbacks may move."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from genloader.loading.epochs import Epochs, Pass
from genloader.stream.cursor import Position
from genloader.stream.flow import Batch


class Run:
    def __init__(self, epochs: Epochs, epoch: int) -> None:
        self.epochs, self.length = epochs, epochs.plan.promise_length()
        self.position: Position = epochs.upcoming()
        self.epoch, self.step = epoch, 0
        self.reading = threading.RLock()  # held while a batch is taken
        self._current: Pass | None = None

    def begin(self) -> Any:
        """A pass whose batches are delivered once they are trained on."""
        self.rewind()
        self._current = self.epochs.begin(self.position, is_deferred=True)
        return _Reading(self._current, self.reading, looks_ahead=self.length is None)

    def deliver(self, steps: int) -> None:
        """Says that so many of this epoch's batches have been trained on."""
        while (current := self._current) and current.undelivered and self.position.batch < steps:
            current.deliver()
            self.position, self.step = current.position, self.step + 1

    def has_trained_on_all(self) -> bool:
        if self.length is not None:
            return self.position.batch >= self.length
        return bool(self._current and self._current.is_read_out and not self._current.undelivered)

    def has_none_left(self) -> bool:
        """Before the epoch has begun."""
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


class _Reading:
    """A pass as Keras reads it. One that `looks_ahead` has found its end by the time it gives out its last batch."""

    def __init__(self, current: Pass, lock: Any, looks_ahead: bool) -> None:
        self._pass, self._lock, self._looks_ahead, self.close = current, lock, looks_ahead, current.close
        self._held: Batch | None = None

    def take(self, wait: bool = True, check: Callable[[], None] = lambda: None, counts: bool = False) -> Batch | None:
        with self._lock:
            batch, self._held = self._held or self._pass.take(wait, check), None
            if batch and self._looks_ahead:
                with contextlib.suppress(Exception):  # the pass raises it again, in its turn
                    self._held = self._pass.take(wait, check)
                    if not (self._held or wait or self._pass.is_read_out):
                        batch, self._held = None, batch
            return batch
