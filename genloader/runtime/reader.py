"""Keeps the workers busy a bounded way ahead, and hands out their rows in the order of the plan."""

import bisect
import itertools
import queue
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from time import perf_counter

from genloader.pipeline.failures import Failure
from genloader.runtime.messages import Loss, Read, Reply
from genloader.runtime.pace import Pace
from genloader.runtime.pool import Pool
from genloader.runtime.skips import Audit, Skips
from genloader.spec.block import objects
from genloader.stream.plan import Entries, Plan
from genloader.stream.rows import Span

_LAZY_SECONDS = 0.05  # spent on a slow items() before the rows that are ready get their turn


@dataclass(eq=False)
class _Work:
    """Some items in a row that a worker is asked for. `position` is the place of the first in its cycle."""

    cycle: int
    position: int
    keys: list[int]
    items: list
    nbytes: int = 0  # of the rows that it holds
    reserved: int = 0  # for the reply
    future: Future | None = None


@dataclass(eq=False)
class OpenItem(_Work):
    """One item whose rows are taken bit by bit."""

    made: int = 0
    taken: int = 0
    spans: deque[tuple[Span, int]] = field(default_factory=deque)  # each with its bytes
    worker: int | None = None
    is_done: bool = False
    failure: Failure | None = None
    losses: deque[Loss] = field(default_factory=deque)


@dataclass(eq=False)
class _Run(_Work):
    """Items asked for together. One without items marks the end of a cycle, or the error that items() raised."""

    error: Exception | None = None
    reply: Reply | None = None
    starts: Sequence[int] = ()  # each item's first row, and then the end
    singles: list[int] = field(default_factory=list)  # the places of the items that must be opened, and then the end
    last: OpenItem | None = None  # if the worker left it open
    place: int = 0  # of the first item not yet taken


def _unfinished(works: Sequence[_Run | OpenItem], is_starved: bool) -> Iterator[_Work]:
    """The work that needs a request: runs without a reply, and open items with fewer than two blocks in hand.

    If the consumer is waiting, each worker also runs further ahead on its next item. It does so only on that item, so
    that later ones cannot take up the memory.
    """
    engaged: set[int | None] = set()
    for work in works:
        if isinstance(work, _Run):
            if work.items and not work.reply:
                yield work
        elif not work.is_done:
            if len(work.spans) < 2 or (is_starved and work.worker not in engaged):
                yield work
            engaged.add(work.worker)


class Reader:
    """The stream's `Supply` of rows. It sends runs of items to the pool, and keeps the replies until their turn.

    An item is *opened*, and then read bit by bit, if it is long, has failed, or did not fit in its run's reply.
    """

    def __init__(self, plan: Plan, pace: Pace, pool: Pool, skips: Skips, with_items: bool) -> None:
        self._plan, self._pace, self._pool, self._skips, self._with_items = plan, pace, pool, skips, with_items
        self.id = pool.join()
        self._replies: queue.SimpleQueue[_Work | None] = queue.SimpleQueue()
        self._runs: list[_Run] = []
        self._open: list[OpenItem] = []
        self._is_cancelled = False
        self.last_cycle = 0  # that may be read ahead into

    def start(self, cycle: int, position: int, taken: Sequence[tuple[int, int]]) -> list[OpenItem]:
        self._audit = Audit(self._plan, self._skips, is_from_the_start=position == 0)
        # The items of a tile that were given already are read again, as the others must share a call with them.
        self._given = position % self._pace.tile
        self.cycle = self._next_cycle = cycle
        self.position, self._next_position = position, position - self._given
        entries = Entries(self._plan, cycle)
        self._entries: Entries | None = entries
        found = {at: entries.at(at) for at in sorted(at for at, _ in taken)}
        if not all(keys for keys, _ in found.values()):
            raise ValueError(f"{self._plan.traits.name}.items() gives fewer items than when the state was saved.")
        self._open = [OpenItem(cycle, at, *found[at], made=count, taken=count) for at, count in taken]
        return list(self._open)

    def cancel(self) -> None:
        """Makes the thread that reads raise `CancelledError`. Any thread may call it."""
        self._is_cancelled = True
        self._replies.put(None)
        self._pool.leave(self.id)

    def drop_items(self) -> None:
        """Lets go of a lazy `items()`, once nothing more will be read."""
        self._entries = None

    def next_items(self, max_rows: int) -> Span | OpenItem | None:
        run = self._current_run()
        if not run.reply:
            if not self._open:
                self._audit.end(self.position)
            return None
        result: Span | OpenItem
        if (stop := self._end_of_whole_items(run, max_rows)) > run.place:
            result = Span(run.reply.columns, run.starts[run.place], run.starts[stop])
            self._audit.is_barren &= not result.size
        else:
            stop = run.place + 1
            result = run.last if run.last and stop == len(run.items) else self._opened(run, run.place)
            self._open.append(result)
        run.place, self.position = stop, run.position + stop
        self._audit.check_lazy_shuffle(self.position)
        if stop == len(run.items):
            self._runs.pop(0)
            self._ask()
        return result

    def _current_run(self) -> _Run:
        """The first run that has items left, or the mark of the cycle's end. It waits for the run's reply."""
        while True:
            while not self._runs or (self._runs[0].items and not self._runs[0].reply):
                self._wait(self._runs[0] if self._runs else None)
            run = self._runs[0]
            if run.error:
                raise run.error
            run.place, self._given = max(run.place, self._given), 0
            if not run.reply or run.place < len(run.items):
                return run
            self._runs.pop(0)

    def _end_of_whole_items(self, run: _Run, max_rows: int) -> int:
        """The place of the run's first item that does not fit in `max_rows`, or that must be opened."""
        fitting = bisect.bisect_left(run.starts, run.starts[run.place] + max_rows, run.place)
        # The item with the last row stays open, whether or not its end is known yet: states must not vary with timing.
        if not self._plan.traits.at_most_one:
            fitting -= 1
        return min(fitting, run.singles[bisect.bisect_left(run.singles, run.place)])

    def next_rows(self, item: OpenItem, max_rows: int) -> Span | None:
        while not item.spans:
            self._report_losses(item)
            if item.is_done:
                self._open.remove(item)
                if item.failure:
                    self._audit.fail(item.keys[0], item.items[0], item.failure)
                return None
            self._wait(item)
        if item.losses:
            max_rows = min(max_rows, self._report_losses(item))
        (columns, start, stop), nbytes = item.spans.popleft()
        if start + max_rows < stop:
            item.spans.appendleft((Span(columns, start + max_rows, stop), nbytes))
            stop = start + max_rows
        else:
            item.nbytes -= nbytes
            if not item.is_done:
                self._ask()
        item.taken, self._audit.is_barren = item.taken + stop - start, False
        if item.taken > self._audit.long_item:
            self._audit.refuse_long_item()
        return Span(columns, start, stop)

    def _report_losses(self, item: OpenItem) -> int:
        """Reports the item's skipped records whose turn has come. Returns how many rows lie before the next one."""
        while item.losses and item.losses[0].row <= item.taken:
            self._audit.lose(item.keys[0], item.items[0], item.losses.popleft())
        return item.losses[0].row - item.taken if item.losses else sys.maxsize

    def next_cycle(self) -> None:
        self._runs.pop(0)
        self.cycle, self.position = self.cycle + 1, 0
        self._audit = self._audit.next()

    def keep_up(self) -> None:
        """Takes in the replies that have come, without waiting for more."""
        if not self._replies.empty():
            while not self._replies.empty():
                self._receive(self._replies.get())
            self._ask()

    def _wait(self, needed: _Work | None) -> None:
        """Makes sure that the needed work was asked for, and waits for any one reply. With None, it plans a run."""
        if self._is_cancelled:
            raise CancelledError
        if needed is None:
            self._plan_run()
            return
        if needed.future is None:
            self._send(needed)  # whatever the budget, or nothing could ever free it
        self._ask(is_starved=self._replies.empty())
        self._receive(self._replies.get())

    def _ask(self, is_starved: bool = False) -> None:
        """Sends requests as far as the memory budget allows, first for the work in hand and then for new runs.

        `is_starved` says that the consumer is waiting.
        """
        if not self._pool.size:
            return
        works = [*self._open, *(work for run in self._runs for work in (run, run.last) if work)]
        room = self._pace.budget - sum(work.nbytes + work.reserved for work in works)
        for work in _unfinished(works, is_starved):
            if work.future is None and room > 0:
                room -= self._send(work)
        self._ask_for_new_runs(room, self._pool.idle if is_starved else 0)

    def _ask_for_new_runs(self, room: int, idle_workers: int) -> None:
        """Keeps just over two runs ahead for each worker.

        It asks for more if workers are idle, or if a shuffle is going to take a whole group of samples at once.
        """
        usual, most, deadline = 2 * self._pool.size, 8 * self._pool.size, perf_counter() + _LAZY_SECONDS
        lengths = [len(run.items) for run in self._runs if run.items]
        wanted = max(usual + 1, min(len(lengths) + idle_workers, most + 1))
        for_shuffle = sum(lengths[usual:]) * self._pace.rows_per_item
        while len(lengths) < wanted or for_shuffle < self._plan.sample_group:
            if room <= 0 or not self._may_plan_run() or perf_counter() > deadline:
                break
            if run := self._plan_run():
                room -= self._send(run)
                lengths.append(len(run.items))
                if len(lengths) > usual:
                    for_shuffle += len(run.items) * max(1, self._pace.rows_per_item)

    def _may_plan_run(self) -> bool:
        if self._next_cycle > max(self.cycle, self.last_cycle) or (self._runs and self._runs[-1].error):
            return False
        return self._next_position > 0 or not self._is_first_item_running()

    def _is_first_item_running(self) -> bool:
        """Whether a cycle's first item is still being computed, so that the next cycle must wait.

        The item may be a serial generator, even an endless one, which must not be started again beside itself.
        """
        if self._plan.traits.at_most_one:
            return False
        items = [*self._open, *(run.last for run in self._runs if run.last)]
        is_unanswered = any(run.position == 0 and run.items and not run.reply for run in self._runs)
        return is_unanswered or any(item.position == 0 and not item.is_done for item in items)

    def _plan_run(self) -> _Run | None:
        """Queues the next items as a run, and the mark of the cycle's end if they reach it. Returns the run."""
        run = _Run(self._next_cycle, self._next_position, [], [])
        end: _Run | None = None
        length, deadline = self._pace.run_length(run.position), perf_counter() + _LAZY_SECONDS
        self._entries = self._entries or Entries(self._plan, run.cycle)
        try:
            for keys, items in self._entries.between(run.position, run.position + length):
                if run.items:
                    run.keys += keys
                    run.items += items
                else:  # A built-in gives all at once, and may give a sequence that makes them only on demand.
                    run.keys, run.items = keys, items
                run.nbytes += self._pace.weight(items)
                is_due = perf_counter() > deadline or run.nbytes > self._pace.max_bytes
                if is_due and not len(run.items) % self._pace.tile:
                    break
            else:
                end = _Run(run.cycle, 0, [], []) if len(run.items) < length else None
        except Exception as error:  # raised in its turn, after the batches before it
            end = _Run(run.cycle, 0, [], [], error=Failure.of(error, f"items() of {self._plan.traits.name}").error)
        self._next_position += len(run.items)
        if self._plan.item_group and run.items:
            self._audit.weigh_group(run.nbytes // len(run.items), self._pace.memory_limit)
        if run.items:
            self._runs.append(run)
        if end:
            self._runs.append(end)
            self._entries, self._next_cycle, self._next_position = None, run.cycle + 1, 0
        return run if run.items else None

    def _send(self, work: _Work) -> int:
        """Submits the request for the work, and returns the bytes of the budget that it takes."""
        if isinstance(work, OpenItem):
            length, skip, worker = None, work.made, work.worker
        else:
            length, skip, worker = self._pace.run_length(work.position), 0, None
            if len(work.items) > 2 * length:  # left over from a run that proved too long
                assert isinstance(work, _Run)
                self._split(work, length)
            length = len(work.items)
        max_rows, max_bytes, work.reserved = self._pace.limits(length)
        request = Read(
            epoch=self._plan.epoch_of(work.cycle),
            reserve=work.reserved,
            reader=self.id,
            live_readers=self._pool.readers,
            is_alone=not self._plan.sample_group,
            is_tiled=self._plan.traits.at_most_one,
            keys=self._plan.keys_of(work.keys, work.cycle),
            items=work.items,
            counts=self._plan.promised(work.keys, work.items),
            skip=skip,
            max_rows=max_rows,
            max_bytes=max_bytes,
        )
        work.future = self._pool.submit(request, self.id, (work.cycle, work.position), worker)
        replies = self._replies
        work.future.add_done_callback(lambda _: replies.put(work))
        return work.reserved + work.nbytes

    def _split(self, run: _Run, length: int) -> None:
        """Moves the items after the first `length` into a run of their own."""
        rest = _Run(run.cycle, run.position + length, run.keys[length:], run.items[length:])
        rest.nbytes = self._pace.weight(rest.items)
        run.nbytes -= rest.nbytes
        run.keys, run.items = run.keys[:length], run.items[:length]
        self._runs.insert(self._runs.index(run) + 1, rest)

    def _receive(self, work: _Work | None) -> None:
        """Files the reply to a finished request. None is the sign that the reader was cancelled."""
        if work is None:
            raise CancelledError
        assert work.future
        reply: Reply = work.future.result()
        work.future, work.reserved = None, 0
        work.nbytes += reply.nbytes
        self._pace.count_time(reply)
        if self._with_items:
            items = objects(work.items[: len(reply.counts)])
            reply.columns.append(items.repeat(reply.counts))
        if isinstance(work, OpenItem):
            self._extend(work, Span(reply.columns, 0, reply.counts[0]), reply.nbytes)
            work.worker, work.is_done, work.failure = reply.worker, not reply.is_open, reply.failures.get(0)
            work.losses += reply.losses.get(0, ())
        else:
            assert isinstance(work, _Run)
            self._fill(work, reply)

    def _fill(self, run: _Run, reply: Reply) -> None:
        """Gives a run its reply. Items that the worker did not begin become a new run."""
        length = len(reply.counts)
        is_one_each = reply.counts.count(1) == length  # Adding up the counts would take longer than cheap samples do.
        run.reply, run.starts = reply, range(length + 1) if is_one_each else [0, *itertools.accumulate(reply.counts)]
        self._pace.observe(reply, rows=run.starts[-1])
        if length < len(run.items):
            self._split(run, length)
        singles = {*reply.failures, *reply.losses, length - reply.is_open, length}
        if (1 if is_one_each else max(reply.counts)) >= self._plan.turn:
            singles.update(place for place, count in enumerate(reply.counts) if count >= self._plan.turn)
        run.singles = sorted(singles)
        if reply.is_open:
            run.last = self._opened(run, length - 1)
            run.last.worker, run.last.is_done = reply.worker, False

    def _opened(self, run: _Run, place: int) -> OpenItem:
        """Takes one item out of a run that has its reply, with its share of the rows and of the memory."""
        assert run.reply
        span = Span(run.reply.columns, run.starts[place], run.starts[place + 1])
        nbytes = run.reply.nbytes * span.size // max(1, run.starts[-1])
        run.nbytes -= nbytes
        item = OpenItem(run.cycle, run.position + place, [run.keys[place]], [run.items[place]], nbytes, is_done=True)
        item.failure, item.losses = run.reply.failures.get(place), deque(run.reply.losses.get(place, ()))
        self._extend(item, span, nbytes)
        return item

    @staticmethod
    def _extend(item: OpenItem, span: Span, nbytes: int) -> None:
        if span.size:
            item.spans.append((span, nbytes))
            item.made += span.size
