"""The order of the samples in a cycle. It follows from the items' counts alone, never from how blocks were cut."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from genloader.pipeline.draws import Purpose, permutation
from genloader.spec.block import bytes_of, is_plain, objects
from genloader.spec.signature import named_fields, nominal_bytes
from genloader.stream import rows
from genloader.stream.batching import Samples
from genloader.stream.cursor import Cursor
from genloader.stream.lanes import Blender
from genloader.stream.plan import Plan
from genloader.stream.rows import Columns, Span

_PIECE_BYTES = 4 << 20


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


def ordered(plan: Plan, supply_for: Callable[[Plan], Supply], cursor: Cursor, max_bytes: int) -> Samples:
    """The samples from a cursor on. Taking more than `max_bytes` of them at once is an error."""
    samples: Samples
    if lanes := plan.lanes:
        weights = [lane.weight for lane in lanes]
        samples = Blender(weights, lambda number, at: ordered(lanes[number], supply_for, at, max_bytes), cursor)
    else:
        samples = Interleaver(plan, supply_for(plan), cursor, math.inf if plan.sample_group else max_bytes)
        samples = Shuffler(plan, samples, cursor) if plan.sample_group else samples
    size = plan.batcher.size
    for passed in range(0, cursor.offset, size):
        samples.take(min(size, cursor.offset - passed))
    return samples


def _loose_columns(plan: Plan) -> list[int]:
    """The numbers of the fields whose size the signature does not tell: strings, and those with a free axis."""
    return [at for at, field in enumerate(named_fields(plan.traits.signature).values()) if not is_plain(field)]


class Interleaver:
    """Takes samples from open items in turns. A new item takes its turn as soon as there is room for it."""

    def __init__(self, plan: Plan, supply: Supply, cursor: Cursor, max_bytes: float = math.inf) -> None:
        self._max_bytes, self._loose = max_bytes, _loose_columns(plan) if max_bytes < math.inf else []
        self._supply, self._width, self._turn = supply, plan.width, plan.turn
        self._open = deque(supply.start(cursor.cycle, cursor.position, cursor.open))

    def cursor(self) -> Cursor:
        return Cursor(self._supply.cycle, self._supply.position, tuple([(i.position, i.taken) for i in self._open]))

    def take(self, count: int) -> list[Span]:
        spans: list[Span] = []
        nbytes = 0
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
                if self._loose and count:  # A batch of long strings is refused before all of it is in memory.
                    nbytes += sum([bytes_of(span.columns[at][span.start : span.stop]) for at in self._loose])
                    rows.check_fits(nbytes, self._max_bytes)
        return spans

    def next_cycle(self) -> None:
        self._supply.next_cycle()

    def close(self) -> None:
        self._supply.cancel()

    def _take_turn(self, count: int) -> Span | None:
        """Takes rows of the item whose turn it is, and passes the turn on when it is over."""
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
        self._loose = _loose_columns(plan)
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
        for at in self._loose if self._buffer else ():
            self._buffer[at].fill(None)  # Otherwise the last group's values would stay until they are overwritten.
        piece = 1 if self._loose else max(1, _PIECE_BYTES // nominal_bytes(self._plan.traits.signature))
        while spans := self._samples.take(min(piece, group - filled)):
            first = filled
            for span in spans:
                self._make_room(span.columns, filled + span.size)
                for column, part in zip(self._buffer, span.columns):
                    column[filled : filled + span.size] = part[span.start : span.stop]
                filled += span.size
            if self._loose:
                nbytes = sum([self._detach(self._buffer[at][first:filled]) for at in self._loose])
                piece = max(1, min(8 * piece, _PIECE_BYTES * (filled - first) // max(1, nbytes)))
        return permutation(filled, self._plan.seed, Purpose.SAMPLE_ORDER, self._start.cycle, self._start.group)

    @staticmethod
    def _detach(values: np.ndarray) -> int:
        """Copies arrays that are views, each of which would keep a whole reply alive. Gives the size of the values."""
        if values.ndim == 1 and isinstance(values[0], np.ndarray):
            values[:] = objects([value if value.base is None else value.copy() for value in values])
        return bytes_of(values)

    def _make_room(self, model: Columns, size: int) -> None:
        """Grows the buffer in place and on demand, as `shuffle_buffer` may be far larger than the source."""
        self._buffer = self._buffer or [np.empty((0, *column.shape[1:]), column.dtype) for column in model]
        if size > len(self._buffer[0]):
            for column in self._buffer:
                column.resize((min(self._plan.sample_group, size + size // 2), *column.shape[1:]), refcheck=False)
