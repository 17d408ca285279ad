"""The loop that makes the stream: batches from a position on, epoch after epoch."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from genloader.stream.batching import Cut
from genloader.stream.cursor import Cursor, Position
from genloader.stream.ordering import Supply, ordered
from genloader.stream.plan import Plan
from genloader.stream.rows import Columns
from genloader.stream.seeking import nearest_cursor


class Batch(NamedTuple):
    """A batch and the position after it. One without columns marks the end of an epoch."""

    columns: Columns  # if the items were asked for, then also those, and each row's shapes before padding
    position: Position


def flow(plan: Plan, supply_for: Callable[[Plan], Supply], start: Position, max_bytes: int) -> Iterator[Batch]:
    (epoch, number, _), steps, batcher = start, plan.options.steps, plan.batcher
    cursor = nearest_cursor(plan, start)
    samples = ordered(plan, supply_for, cursor, max_bytes)
    cuts: Iterator[Cut] = itertools.islice(batcher.cuts(samples, cursor), cursor.replay, None)
    while True:
        for cut in itertools.islice(cuts, steps - number) if steps else _to_the_end(plan, cuts, number):
            number, cursor = number + 1, cut.cursor
            yield Batch(batcher.assemble(cut, max_bytes), Position(epoch, number, cursor))
        if not number:
            raise ValueError(f"{plan.traits.name} has {batcher.why_no_batch()}")
        epoch, number = epoch + 1, 0
        if not steps:
            samples.next_cycle()
            cuts = batcher.cuts(samples, cursor := Cursor(epoch))
        yield Batch([], Position(epoch, 0, cursor))


def _to_the_end(plan: Plan, cuts: Iterator[Cut], behind: int) -> Iterator[Cut]:
    """Looks past the last batch before giving it out, as a consumer who knows the length would miss an error."""
    if length := plan.promised_batches:
        yield from itertools.islice(cuts, max(0, length - behind - 1))
        yield from list(itertools.islice(cuts, 2))
    yield from cuts
