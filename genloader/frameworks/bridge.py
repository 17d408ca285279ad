"""A pass as the generator behind `from_generator`, for whatever reads a loader inside a TensorFlow graph."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from genloader.frameworks import interrupts
from genloader.loading.epochs import Pass
from genloader.loading.feeds import Feeds
from genloader.spec.field import Field
from genloader.spec.signature import nominal_bytes
from genloader.stream import rows
from genloader.stream.rows import Columns

# A call of the generator takes a third of a millisecond, so small batches that are ready share one.
_SMALL_BATCH = 1 << 19
_CHUNK_BYTES = 4 << 20


class Bridge:
    def __init__(self, feeds: Feeds, begin: Callable[[], Pass]) -> None:
        options, self.layout, self.begin = feeds.plan.options, feeds.layout, begin
        self.shard = options.shard
        self.handed_over: dict[int, Pass] = {}  # by ticket: passes that an eager iterator began, for a graph to go on
        # Without workers, reading ahead would seed np.random behind the back of the caller's own code.
        self.may_prefetch = options.workers != 0
        self.error: BaseException | None = None  # of the latest pass, as TensorFlow passes on only its text
        batch_bytes = (options.batch_size or 1) * nominal_bytes(self.layout.signature)
        is_fixed = not any(None in field.shape for field in self.layout.fields)
        self.is_chunked = is_fixed and batch_bytes <= _SMALL_BATCH and not options.batch_transforms
        self._most_in_chunk = min(_CHUNK_BYTES, feeds.pace.memory_limit // 16) // batch_bytes if self.is_chunked else 1
        is_full = feeds.plan.batcher.is_full and not options.batch_transforms
        self.batch_axis = () if options.batch_size is None else (options.batch_size if is_full else None,)

    def generate(self, ticket: int) -> Iterator[Any]:
        """The rest of the pass that has the ticket, or else a new one."""
        current, self.error = None, None
        try:
            current = self.handed_over.pop(ticket, None) or self.begin()
            yield from map(self._element, self._chunks(current))
        except (Exception, KeyboardInterrupt) as error:
            self.error = error
            if not threading.main_thread().is_alive():  # nobody is left to tell, and TensorFlow would log it
                return
            if isinstance(error, KeyboardInterrupt) and self.batch_axis == (None,) and interrupts.awaits_one_element():
                # If its call fails while Ctrl-C is pending, TensorFlow raises RuntimeError instead.
                yield self._element([list(map(_no_rows, self.layout.fields))])
            raise
        finally:
            if current:
                current.close()

    def _chunks(self, current: Pass) -> Iterator[list[Columns]]:
        """Batches of one size: the next, and those that are ready behind it."""
        take, batch = functools.partial(current.take, check=interrupts.watch(), counts=True), None
        while batch := batch or take():
            chunk, batch = [batch.columns], None
            while len(chunk) < self._most_in_chunk and (batch := take(wait=False)):
                if len(batch.columns[0]) != len(chunk[0][0]):
                    break
                chunk, batch = [*chunk, batch.columns], None
            yield chunk

    def _element(self, chunk: list[Columns]) -> Any:
        columns = rows.joined([rows.Span(columns, 0, len(columns[0])) for columns in chunk])
        if self.batch_axis and self.is_chunked:
            columns = [column.reshape(len(chunk), len(column) // len(chunk), *column.shape[1:]) for column in columns]
        elif not self.batch_axis and not self.is_chunked:
            columns = [column[0, ...] for column in columns]
        return self.layout.pack(columns)


def _no_rows(field: Field) -> np.ndarray:
    return np.empty([0, *(n or 0 for n in field.shape)], object if field.dtype == "string" else field.dtype)
