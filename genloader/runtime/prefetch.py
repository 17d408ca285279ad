"""Runs a stream a few batches ahead of its consumer."""

import threading
from collections import deque
from concurrent.futures import CancelledError

from genloader.runtime.production import Production
from genloader.runtime.threads import is_engine_thread, start_thread, wait_for
from genloader.stream.flow import Batch

_MOST_BATCHES = 16


class Feed:
    """Makes each batch when it is asked for, in the consumer's thread."""

    def __init__(self, stream: Production) -> None:
        self._stream, self._batches = stream, iter(stream)

    def allow(self, epoch: int) -> None:
        self._stream.allow(epoch)

    def get(self, timeout: float) -> Batch | None:
        """The next batch, or None if it is not ready in time. Raises the stream's error in its turn."""
        return next(self._batches) if timeout else None

    def close(self) -> None:
        self._stream.cancel()


class Prefetcher(Feed):
    """Makes them in a thread, so that shuffling and padding overlap with the training step."""

    def __init__(self, stream: Production, epoch: int, max_bytes: int) -> None:
        super().__init__(stream)
        self._last_epoch, self._max_bytes = epoch, max_bytes
        self._ready: deque[tuple[Batch, int]] = deque()
        self._nbytes = 0
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._thread = start_thread(self._produce)

    def allow(self, epoch: int) -> None:
        super().allow(epoch)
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
        super().close()
        with self._changed:
            self._error = CancelledError()
            self._ready.clear()
            self._changed.notify_all()
        if not is_engine_thread():
            wait_for(self._thread, 0.2)

    def _produce(self) -> None:
        try:
            for batch in self._batches:
                nbytes = sum([column.nbytes for column in batch.columns])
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
            self._stream.cancel()
            with self._changed:
                self._error = self._error or error
                self._changed.notify_all()
        finally:
            del self._batches  # and with it the rows that were read ahead

    def _is_full(self) -> bool:
        return len(self._ready) >= _MOST_BATCHES or self._nbytes > self._max_bytes
