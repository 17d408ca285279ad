"""Runs a feed a few batches ahead of its consumer."""

import threading
from collections import deque
from concurrent.futures import CancelledError

from genloader.runtime.feed import Feed
from genloader.runtime.threads import is_engine_thread, start_thread, wait_for
from genloader.spec.block import bytes_of
from genloader.stream.flow import Batch

_MOST_BATCHES = 16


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
