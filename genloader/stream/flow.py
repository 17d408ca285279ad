"""The loop that makes the stream, epoch after epoch, and the cursor from which it reaches a position soonest."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from genloader.spec.signature import named_fields
from genloader.stream.batching import Cut, Samples
from genloader.stream.cursor import Cursor, Position
from genloader.stream.lanes import REPEATS, due_before
from genloader.stream.ordering import Interleaver, Supply, ordered
from genloader.stream.plan import Plan
from genloader.stream.rows import Columns, Span
from genloader.stream.shards import batch_sizes


class Batch(NamedTuple):
    """A batch and the position after it. One without columns marks the end of an epoch."""

    columns: Columns
    position: Position
    # Only if the items were asked for: each row's item, and the shapes that its free fields had before padding.
    items: Any = None
    shapes: Any = None


def flow(plan: Plan, supply_for: Callable[[Plan], Supply], start: Position, max_bytes: int) -> Iterator[Batch]:
    """Yields batches without end from a position on, with a batch that has no columns after each epoch."""
    (epoch, number, _), steps, batcher = start, plan.options.steps, plan.batcher
    cursor, fields = nearest_cursor(plan, start), len(named_fields(batcher.signature))
    samples = ordered(plan, supply_for, cursor, max_bytes)
    cuts: Iterator[Cut] = itertools.islice(_cuts(plan, samples, cursor, number), cursor.replay, None)
    while True:
        for cut in itertools.islice(cuts, steps - number) if steps else _to_the_end(plan, cuts, number):
            number, cursor = number + 1, cut.cursor
            columns = batcher.assemble(cut, max_bytes)
            yield Batch(columns[:fields], Position(epoch, number, cursor), *columns[fields:])
        if not number:
            raise ValueError(f"{plan.traits.name} has {batcher.why_no_batch()}")
        epoch, number = epoch + 1, 0
        if not steps:
            samples.next_cycle()
            cuts = _cuts(plan, samples, cursor := Cursor(epoch), 0)
        yield Batch([], Position(epoch, 0, cursor))


def _cuts(plan: Plan, samples: Samples, cursor: Cursor, behind: int) -> Iterator[Cut]:
    """A shard that has fewer samples than the longest ends with smaller batches, so as to take as many steps."""
    if plan.common_length and plan.samples:
        for size in itertools.islice(batch_sizes(plan.samples, plan.common_length, plan.batcher.size), behind, None):
            yield from itertools.islice(plan.batcher.in_turn(samples, size), 1)
    yield from plan.batcher.cuts(samples, cursor)


def _to_the_end(plan: Plan, cuts: Iterator[Cut], behind: int) -> Iterator[Cut]:
    """Looks past the last batch before giving it out, as a consumer who knows the length would miss an error."""
    if length := plan.promised_batches:
        yield from itertools.islice(cuts, max(0, length - behind - 1))
        yield from list(itertools.islice(cuts, 2))
    yield from cuts


def start_of(plan: Plan, epoch: int, known: Position) -> Position:
    """The position at which an epoch begins.

    With `steps`, its cursor may say to pass over samples, or over batches from the `known` position if that is earlier.
    """
    steps, size, per_item = plan.options.steps, plan.batcher.rows_in_turn, plan.traits.per_item
    if not steps:
        return Position(epoch, 0, Cursor(epoch))
    if (known.epoch, known.batch) > (epoch, 0):
        known = Position()
    batches_between = (epoch - known.epoch) * steps - known.batch
    if batches_between and size and (per_cycle := plan.samples):
        cycle, sample = divmod(epoch * steps * size, per_cycle)
        if per_item and not (plan.sample_group or plan.lanes):
            return Position(epoch, 0, Cursor(cycle, sample // per_item, offset=sample % per_item))
        if sample < batches_between * size:  # the cycle's start is nearer than the known position
            return Position(epoch, 0, Cursor(cycle, offset=sample))
    return Position(epoch, 0, known.cursor._replace(replay=known.cursor.replay + batches_between))


def nearest_cursor(plan: Plan, start: Position) -> Cursor:
    """The same place, spelt so that little is made only to be passed over.

    This may walk over a cycle's counts, so it waits until a pass begins. It serves a loaded state too.
    """
    steps, size, cursor = plan.options.steps, plan.batcher.rows_in_turn, start.cursor
    is_far = cursor.replay or cursor.offset > (plan.sample_group or plan.traits.per_item or 0)
    if not (is_far and steps and size and plan.samples):
        return cursor
    return _place_of(plan, *divmod((start.epoch * steps + start.batch) * size, plan.samples))


def _place_of(plan: Plan, cycle: int, sample: int) -> Cursor:
    """The cursor before a sample of a cycle, worked out from the items' counts without computing any."""
    if plan.lanes:
        time, lanes = max(0, sample - len(plan.lanes)), []  # their weights add up to 1
        for lane in plan.lanes:
            repeat, within = divmod(taken := due_before(time, lane.weight), lane.samples or 1)
            lanes.append((taken, _place_of(lane, cycle * REPEATS + repeat, within)))
        return Cursor(cycle, offset=sample - sum(taken for taken, _ in lanes), lanes=tuple(lanes))
    group, offset = divmod(sample, plan.sample_group) if plan.sample_group else (0, 0)
    samples = Interleaver(plan, _Counts(cycle, plan.counts_in(cycle)), Cursor(cycle))
    samples.take(sample - offset)
    return samples.cursor()._replace(group=group, offset=offset)


@dataclass
class _Item:
    position: int
    count: int
    taken: int = 0


class _Counts:
    """A supply that knows only how many rows each item has. It lets an `Interleaver` find a place."""

    def __init__(self, cycle: int, counts: np.ndarray) -> None:
        self.cycle, self.position, self._counts, self._columns = cycle, 0, counts.tolist(), []  # type: ignore[var-annotated]
        self._rows = 0

    def start(self, cycle: int, position: int, taken: Sequence[tuple[int, int]]) -> list:
        return []

    def next_items(self, max_rows: int) -> _Item | None:
        if self.position == len(self._counts):
            return None
        self.position += 1
        return _Item(self.position - 1, self._counts[self.position - 1])

    def next_rows(self, item: _Item, max_rows: int) -> Span | None:
        size = min(max_rows, item.count - item.taken)
        item.taken, self._rows = item.taken + size, self._rows + size
        return Span(self._columns, self._rows - size, self._rows) if size else None

    def next_cycle(self) -> None:
        raise NotImplementedError

    cancel = next_cycle
