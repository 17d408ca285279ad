"""The generator behind `from_generator`, and the accounts of what it has handed to TensorFlow."""

import threading
import weakref
from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np

from genloader.frameworks import interrupts
from genloader.frameworks.keras_calls import GrowthWatch, KerasCall, keras_call
from genloader.loading.epochs import Epochs, Pass
from genloader.runtime.production import Batch
from genloader.spec.layout import Layout
from genloader.spec.signature import Field, nominal_bytes
from genloader.stream import rows
from genloader.stream.cursor import Position
from genloader.stream.rows import Span

# A call of the generator takes a third of a millisecond, so small batches that are ready share one.
_SMALL_BATCH = 4 << 20
_TINY_BATCH = 1 << 16  # cheap enough to copy, and so gathered from several blocks
_CHUNK_BYTES = 16 << 20


class Handover:
    """One pass on its way through TensorFlow, which runs some batches ahead of the consumer."""

    def __init__(self) -> None:
        self.current: Pass | None = None
        self.receipts: deque[tuple[Position, int]] = deque()  # for batches made, and not yet delivered
        self.is_watched = False  # by an eager iterator, which delivers them and raises the error itself
        self.is_hushed = False  # TensorFlow has been told of an end, and not of the error
        self.is_dropped = False
        self.waited_s = 0.0  # since the last delivery
        self.error: BaseException | None = None
        self.interrupts = interrupts.count()

    def deliver(self) -> Position:
        """Counts the oldest batch as delivered, and returns the position after it."""
        assert self.current
        position, samples = self.receipts.popleft()
        waited_s, self.waited_s = self.waited_s, 0.0
        self.current.deliver(position, samples, waited_s)
        return position

    def drop(self) -> None:
        """Frees the generator from its wait, which TensorFlow would sit out before it lets go of an iterator."""
        self.is_dropped = True
        if self.current:
            self.current.close()

    def check(self) -> None:
        if self.is_dropped:
            raise GeneratorExit
        if interrupts.count() > self.interrupts:
            raise KeyboardInterrupt


class Bridge:
    def __init__(self, epochs: Epochs, layout: Layout, length: int | None, is_in_fit: bool = False) -> None:
        options = epochs.plan.options
        self.epochs, self.layout, self.length = epochs, layout, length
        self.claim: Handover | None = None  # of the eager iterator that is about to start the generator
        self.latest: Handover | None = None
        self.is_in_fit = is_in_fit  # genloader's own, which delivers each batch once it is trained on
        batch_bytes = (options.batch_size or 1) * nominal_bytes(layout.signature)
        is_fixed = not any(None in field.shape for field in layout.fields)
        self.is_chunked = is_fixed and batch_bytes <= _SMALL_BATCH and not options.batch_transforms
        self._is_tiny = batch_bytes <= _TINY_BATCH
        self._most_in_chunk = max(1, min(_CHUNK_BYTES, epochs.pace.memory_limit // 16) // batch_bytes)
        is_full = options.drop_remainder and not options.batch_transforms
        self.batch_axis = () if options.batch_size is None else (options.batch_size if is_full else None,)
        self._growth = GrowthWatch(epochs.notices)

    def generator(self) -> Any:
        reference = weakref.ref(self)  # as TensorFlow may keep the function for good
        return lambda: bridge._generate() if (bridge := reference()) else iter(())

    def _generate(self) -> Iterator[tuple]:
        handover, self.claim = self.claim or Handover(), None
        self.latest = handover
        try:
            call, start = keras_call(), self.epochs.upcoming()
            if call.purpose and start.batch == self.length:  # Keras has no use for the empty rest of an epoch
                self.epochs.seek(self.epochs.start_of(start.epoch + 1, start))
            handover.current = current = self.epochs.begin()
            if call.purpose == "build":
                self.epochs.seek(current.start)  # so that the look costs no epoch
            yield from self._hand_over(handover, current, call)
        except GeneratorExit:
            pass
        except BaseException as error:
            handover.error = error
            if handover.is_watched or handover.is_dropped or not threading.main_thread().is_alive():
                handover.is_hushed = True  # as TensorFlow would log it, and pass on only its text
                return
            if isinstance(error, KeyboardInterrupt) and self.batch_axis == (None,) and interrupts.awaits_one_element():
                # If its call fails while Ctrl-C is pending, TensorFlow raises RuntimeError instead.
                yield self._element([Batch([_no_rows(field) for field in self.layout.fields], Position())])
            raise
        finally:
            if handover.current:
                handover.current.close()

    def _hand_over(self, handover: Handover, current: Pass, call: KerasCall) -> Iterator[tuple]:
        may_be_capped = self.length is None and not self.is_in_fit
        handed, asked_at = 0, perf_counter()
        for chunk in self._chunks(handover, current):
            handover.receipts.extend([(batch.position, len(batch.columns[0])) for batch in chunk])
            handed += len(chunk)
            if may_be_capped:
                self._growth.reached(call, handed)
            if not handover.is_watched:
                handover.waited_s += perf_counter() - asked_at
            while handover.receipts and not (handover.is_watched or self.is_in_fit):  # nobody else can count them
                if handover.deliver().batch == self.length:
                    current.finish()
            yield self._element(chunk)
            asked_at = perf_counter()
        if may_be_capped:
            self._growth.ended(call, handed)
        if not (handover.is_watched or self.is_in_fit):
            current.finish()

    def _chunks(self, handover: Handover, current: Pass) -> Iterator[list[Batch]]:
        """Batches of one size: the next, and those that are ready behind it."""
        batch = None
        while batch := batch or current.next(check=handover.check):
            chunk, batch = [batch], None
            while self.is_chunked and len(chunk) < self._most_in_chunk and (batch := current.next(wait=False)):
                if len(batch.columns[0]) != len(chunk[0].columns[0]):
                    break
                if not (self._is_tiny or (batch.span and chunk[-1].span and rows.follows(batch.span, chunk[-1].span))):
                    break
                chunk, batch = [*chunk, batch], None
            yield chunk

    def _element(self, chunk: list[Batch]) -> Any:
        spans: list[Span] = []
        for batch in chunk:
            rows.append(spans, batch.span or Span(batch.columns, 0, len(batch.columns[0])))
        columns = rows.joined(spans) if len(chunk) > 1 else chunk[0].columns
        if self.batch_axis and self.is_chunked:
            columns = [column.reshape(len(chunk), len(column) // len(chunk), *column.shape[1:]) for column in columns]
        elif not self.batch_axis and not self.is_chunked:
            columns = [column[0, ...] for column in columns]
        return self.layout.pack(columns)


def _no_rows(field: Field) -> np.ndarray:
    return np.empty([0, *(n or 0 for n in field.shape)], object if field.dtype == "string" else field.dtype)
