"""The order of the samples in a cycle. It follows from the items' counts alone, never from how blocks were cut."""

import sys
from collections import deque

import numpy as np

from genloader.pipeline.draws import Purpose, permutation
from genloader.runtime.reader import OpenItem, Reader
from genloader.runtime.skips import Skips
from genloader.spec.signature import nominal_bytes
from genloader.stream import rows
from genloader.stream.cursor import Cursor
from genloader.stream.plan import Plan
from genloader.stream.rows import Columns, Span


def width_and_turn(plan: Plan) -> tuple[int, int]:
    """How many items are open at once, and how many samples each gives in its turn. One round fills a group."""
    if not plan.sample_group:
        return 1, sys.maxsize
    width = min(32, plan.sample_group)
    return width, plan.sample_group // width


class Interleaver:
    """Takes samples from open items in turns. A new item takes its turn as soon as there is room for it."""

    def __init__(self, plan: Plan, reader: Reader, skips: Skips, cursor: Cursor) -> None:
        self._plan, self._reader, self._skips = plan, reader, skips
        self._width, self._turn = width_and_turn(plan)
        self._open = deque(reader.start(cursor.cycle, cursor.position, cursor.open))
        self._is_barren = cursor.position == 0
        self._failed = 0
        self._last_failed: OpenItem | None = None

    def cursor(self) -> Cursor:
        return Cursor(self._reader.cycle, self._reader.position, tuple([(i.position, i.taken) for i in self._open]))

    def take(self, count: int) -> list[Span]:
        """So many samples, or fewer at the end of the cycle."""
        spans: list[Span] = []
        while count:
            found: Span | OpenItem | None = None
            if len(self._open) < self._width and not (self._open and self._open[0].taken % self._turn):
                found = self._reader.next_items(count)
                if isinstance(found, OpenItem):
                    self._open.appendleft(found)
                elif found is None and not self._open:
                    self._check_not_barren()
                    break
            if span := found if isinstance(found, Span) else self._take_turn(count):
                rows.append(spans, span)
                count -= span.size
                self._is_barren = self._is_barren and not spans
        return spans

    def next_cycle(self) -> None:
        self._reader.next_cycle()
        self._is_barren, self._failed = True, 0

    def _take_turn(self, count: int) -> Span | None:
        item = self._open[0]
        span = self._reader.next_rows(item, min(count, self._turn - item.taken % self._turn))
        if span is None:
            self._open.popleft()
            if item.failure:
                self._failed, self._last_failed = self._failed + 1, item
                self._skips.add(*item.entries[0], item.failure, all_so_far=self._failed * self._is_barren)
        elif item.taken % self._turn == 0:
            self._open.rotate(-1)
        return span

    def _check_not_barren(self) -> None:
        if self._failed and (self._is_barren or self._failed == self._reader.position):
            assert self._last_failed and self._last_failed.failure
            self._skips.give_up(self._last_failed.failure, f"Every item failed, all {self._failed:,} of them.")
        if self._is_barren:
            cause = "none of its items gave a sample" if self._reader.position else "its items() gave no items"
            advice = " It must start afresh each time it is called." if self._plan.sequence is None else ""
            raise ValueError(f"{self._plan.traits.name} is empty: {cause}.{'' if self._reader.position else advice}")


class Shuffler:
    """Permutes successive groups of the interleaved samples."""

    def __init__(self, plan: Plan, samples: Interleaver, cursor: Cursor) -> None:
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
        return permutation(filled, self._plan.options.seed, Purpose.SAMPLE_ORDER, self._start.cycle, self._start.group)

    def _make_room(self, model: Columns, size: int) -> None:
        """Grows the buffer in place and on demand, as `shuffle_buffer` may be far larger than the source."""
        self._buffer = self._buffer or [np.empty((0, *column.shape[1:]), column.dtype) for column in model]
        if size > len(self._buffer[0]):
            for column in self._buffer:
                column.resize((min(self._plan.sample_group, size + size // 2), *column.shape[1:]), refcheck=False)
