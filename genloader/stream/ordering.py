"""The order of the samples in a cycle. It follows from the items' counts alone, never from how blocks were cut."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from genloader.pipeline.draws import Purpose, permutation
from genloader.spec.signature import nominal_bytes
from genloader.stream import rows
from genloader.stream.batching import Samples
from genloader.stream.cursor import Cursor
from genloader.stream.lanes import Blender
from genloader.stream.plan import Plan
from genloader.stream.rows import Columns, Span


class Supply(Protocol):
    """The rows of the plan's items, cycle after cycle. An open item has a `position`, and counts the rows `taken`."""

    cycle: int
    position: int  # of the first item not yet begun

    def start(self, cycle: int, position: int, taken: Sequence[tuple[int, int]]) -> list[Any]:
        """Begins at a position, and reopens the earlier ones from which so many rows were `taken`."""

    def next_items(self, max_rows: int) -> Any:
        """A `Span` of whole items that are shorter than a turn, or the next item, opened. None at the cycle's end."""

    def next_rows(self, item: Any, max_rows: int) -> Span | None:
        """Some more rows of an open item, or None at its end."""

    def next_cycle(self) -> None: ...

    def cancel(self) -> None: ...


def ordered(plan: Plan, supply_for: Callable[[Plan], Supply], cursor: Cursor) -> Samples:
    """The samples from a cursor on."""
    samples: Samples
    if lanes := plan.lanes:
        samples = Blender([lane.weight for lane in lanes], lambda n, at: ordered(lanes[n], supply_for, at), cursor)
    else:
        samples = Interleaver(plan, supply_for(plan), cursor)
        samples = Shuffler(plan, samples, cursor) if plan.sample_group else samples
    size = plan.batcher.size
    for passed in range(0, cursor.offset, size):
        samples.take(min(size, cursor.offset - passed))
    return samples


class Interleaver:
    """Takes samples from open items in turns. A new item takes its turn as soon as there is room for it."""

    def __init__(self, plan: Plan, supply: Supply, cursor: Cursor) -> None:
        self._supply, self._width, self._turn = supply, plan.width, plan.turn
        self._open = deque(supply.start(cursor.cycle, cursor.position, cursor.open))

    def cursor(self) -> Cursor:
        return Cursor(self._supply.cycle, self._supply.position, tuple([(i.position, i.taken) for i in self._open]))

    def take(self, count: int) -> list[Span]:
        spans: list[Span] = []
        while count:
            found = None
            if len(self._open) < self._width and not (self._open and self._open[0].taken % self._turn):
                found = self._supply.next_items(count)
                if found is None and not self._open:
                    break
                if found is not None and not isinstance(found, Span):
                    self._open.appendleft(found)
            if span := found if isinstance(found, Span) else self._take_turn(count):
                rows.append(spans, span)
                count -= span.size
        return spans

    def next_cycle(self) -> None:
        self._supply.next_cycle()

    def close(self) -> None:
        self._supply.cancel()

    def _take_turn(self, count: int) -> Span | None:
        item = self._open[0]
        span = self._supply.next_rows(item, min(count, self._turn - item.taken % self._turn))
        if span is None:
            self._open.popleft()
        elif item.taken % self._turn == 0:
            self._open.rotate(-1)
        return span


class Shuffler:
    """Permutes successive groups of the interleaved samples."""

    def __init__(self, plan: Plan, samples: Samples, cursor: Cursor) -> None:
        self._plan, self._samples = plan, samples
        self._buffer: Columns = []
        self._start = samples.cursor()._replace(group=cursor.group)
        self._order: np.ndarray | None = None
        self._offset = 0

    def cursor(self) -> Cursor:
        return self._start._replace(offset=self._offset)

    def take(self, count: int) -> list[Span]:
        spans = []
        while count:
            if self._order is None:
                self._order = self._fill()
            chosen = self._order[self._offset : self._offset + count]
            if not len(chosen):
                break
            spans.append(rows.gathered(self._buffer, chosen))
            self._offset, count = self._offset + len(chosen), count - len(chosen)
            if self._offset == self._plan.sample_group:
                self._begin_group(self._start.group + 1)
        return spans

    def next_cycle(self) -> None:
        self._samples.next_cycle()
        self._begin_group(0)

    def close(self) -> None:
        self._samples.close()

    def _begin_group(self, number: int) -> None:
        self._start, self._order, self._offset = self._samples.cursor()._replace(group=number), None, 0

    def _fill(self) -> np.ndarray:
        """Copies a group into the buffer, a few megabytes at a time so that its blocks are freed as it goes."""
        group, filled = self._plan.sample_group, 0
        piece = max(1, (4 << 20) // nominal_bytes(self._plan.traits.signature))
        while spans := self._samples.take(min(piece, group - filled)):
            for span in spans:
                self._make_room(span.columns, filled + span.size)
                for column, part in zip(self._buffer, span.columns):
                    column[filled : filled + span.size] = part[span.start : span.stop]
                filled += span.size
        return permutation(filled, self._plan.seed, Purpose.SAMPLE_ORDER, self._start.cycle, self._start.group)

    def _make_room(self, model: Columns, size: int) -> None:
        """Grows the buffer in place and on demand, as `shuffle_buffer` may be far larger than the source."""
        self._buffer = self._buffer or [np.empty((0, *column.shape[1:]), column.dtype) for column in model]
        if size > len(self._buffer[0]):
            for column in self._buffer:
                column.resize((min(self._plan.sample_group, size + size // 2), *column.shape[1:]), refcheck=False)
