"""Compiles the steps of a pipe into segments, which `runtime/reading.py` runs.

A `Chain` takes one item or sample through some steps. A `BlockCall` is one step that is called once for a *tile* of
items, and a `Fork` sends each item of a tile through the segments of its own source in a mix.

Where an item may give several samples, the whole pipe is one chain, and a block never spans two items.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from genloader.pipeline.draws import Rng, Rngs
from genloader.pipeline.steps import Forms, Step, every_step
from genloader.pipeline.watch import Watch, current_watch
from genloader.spec.block import RowBuffer, Rows

MOST_ROWS = 256  # in a tile for a step that has only a block form
PIECE_BYTES = 1 << 19  # A step that has both forms is quickest on blocks that stay in the processor's cache.
_LARGE_ROW_BYTES = 1 << 16  # From this size on, such a step gains nothing by blocks.
_GATHERED_ROWS, _GATHERED_BYTES = 64, 4 << 20  # They decide which of an item's rows share a call, and so the data.
_AFTER_A_FORK = 1 << 16  # as a chain's `stretch`, which no chain within the fork has

# Takes the values that come to a step and the item's generator, and yields samples and `Rows`.
_Link = Callable[[Iterable[Any], np.random.Generator, Watch], Iterator[Any]]


class Chain:
    """Steps that take one value after another. Each sample goes all the way through before the next is made.

    Attributes:
        is_straight: Whether every step returns one sample, so that `apply` may be used in the place of `run`.
        stretch: Tells this chain's draws from `np.random` from those of the chains before it in a tile.
    """

    def __init__(self, steps: Sequence[Step], stretch: int = 0) -> None:
        self.steps, self.stretch = steps, stretch
        self.is_straight = all(step.one_to_one for step in steps)
        self._links = [_link_for(step, steps[:at]) for at, step in enumerate(steps)]
        self._calls = [
            (step.single(), step.layout.conform, step.number if step.draws else 0, step.label)
            for step in (steps if self.is_straight else ())
        ]

    def apply(self, value: Any, rng: Rng, seconds: dict[str, float]) -> Any:
        """The one sample that comes of the value. Each step's time is added to `seconds`."""
        start = perf_counter()
        for call, conform, number, label in self._calls:
            value = conform(call(value, rng.for_stage(number) if number else rng))
            end = perf_counter()
            seconds[label] += end - start
            start = end
        return value

    def run(self, value: Any, rng: np.random.Generator) -> Iterator[Any]:
        """All that comes of the value, as samples and `Rows`."""
        values: Any = (value,)
        watch = current_watch()
        for link in self._links:
            values = link(values, rng, watch)
        return values


class BlockCall(NamedTuple):
    step: Step
    one_by_one: Chain  # for when the call fails, or declines


class Fork(NamedTuple):
    step: Step
    branches: list[list["Segment"]]


Segment = Chain | BlockCall | Fork


def segments_for_tiles(steps: Sequence[Step], prefers_blocks: bool = True) -> list[Segment]:
    """For a pipe whose items give one sample at most.

    A step that has both forms takes blocks, unless its rows are ragged or large, or it lies between single steps.
    """
    forms = [_form_in_tiles(step, steps, prefers_blocks) for step in steps]
    groups = [(form, [step for _, step in group]) for form, group in itertools.groupby(zip(forms, steps), _first)]
    segments: list[Segment] = []
    singles: list[Step] = []
    stretch = 0
    for at, (form, group) in enumerate(groups):
        is_between_singles = 0 < at < len(groups) - 1 and groups[at - 1][0] == groups[at + 1][0] == "single"
        if form == "single" or (form == "both" and is_between_singles):
            singles += group
            continue
        if singles:
            segments.append(Chain(singles, stretch))
            singles = []
        for step in group:
            if step.branches:
                segments.append(Fork(step, [segments_for_tiles(branch, prefers_blocks) for branch in step.branches]))
            else:
                segments.append(BlockCall(step, Chain([step])))
            if form == "block":
                stretch = _AFTER_A_FORK + len(list(every_step([step]))) if step.branches else step.number
    return [*segments, Chain(singles, stretch)] if singles else segments


def _first(pair: tuple) -> Any:
    return pair[0]


def _form_in_tiles(step: Step, pipe: Sequence[Step], prefers_blocks: bool) -> Forms:
    forms = {inner.forms for inner in every_step([step])}
    if "block" in forms:
        return "block"
    if not prefers_blocks or "both" not in forms or not _gains_by_blocks(step):
        return "single"
    # A mix may hold single steps, which share an item's `np.random` with the single steps after it.
    if step.branches and any(_form_in_tiles(later, (), True) == "single" for later in pipe[1:]):
        return "single"
    return "both"


def _gains_by_blocks(step: Step) -> bool:
    is_ragged = step.layout.is_ragged or (step.input and step.input.is_ragged)
    copies_rows = (step.input and not step.is_check) or step.branches
    return step.row_bytes < _LARGE_ROW_BYTES and not (is_ragged and copies_rows)


def samples_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if type(value) is Rows:
            yield from value
        else:
            yield value


def _link_for(step: Step, before: Sequence[Step]) -> _Link:
    if step.branches:
        return functools.partial(_through_branch, [Chain(branch) for branch in step.branches])
    if step.forms == "block" and not all(earlier.one_to_one for earlier in before):
        return functools.partial(_in_gathered_blocks, step)
    if step.one_to_one or (step.forms == "block" and not step.selects):
        return functools.partial(_one_to_one, step, step.single())
    return functools.partial(_one_to_many, step)


def _through_branch(branches: list[Chain], items: Iterable[Any], rng: np.random.Generator, _: Watch) -> Iterator[Any]:
    (item,) = items
    return branches[item.source].run(item.item, rng)


def _one_to_one(step: Step, call: Callable, values: Iterable, rng: np.random.Generator, watch: Watch) -> Iterator[Any]:
    conform, label, seconds = step.layout.conform, step.label, watch.seconds
    # Steps that share a plain generator must take turns with it, row by row.
    takes_blocks = step.forms == "both" and isinstance(rng, Rng)
    rng = step.rng_from(rng)
    for value in values:
        pieces = (value,) if type(value) is not Rows else _pieces(value, step) if takes_blocks else value
        for piece in pieces:
            if type(piece) is Rows and (rows := _tried_as_block(step, piece, rng, watch)) is not None:
                yield rows
                continue
            for sample in piece if type(piece) is Rows else (piece,):
                start = perf_counter()
                try:
                    made = conform(call(sample, rng))
                except Exception as error:
                    if not step.is_check:
                        raise
                    watch.lost(error)
                    continue
                seconds[label] += perf_counter() - start
                yield made


def _pieces(rows: Rows, step: Step) -> Iterator[Rows]:
    size = max(1, PIECE_BYTES // step.row_bytes)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def _tried_as_block(step: Step, rows: Rows, rng: np.random.Generator, watch: Watch) -> Rows | None:
    """None if the call fails. The rows then go one by one, so that those before the faulty one still arrive."""
    start, drawn = perf_counter(), rng.bit_generator.state
    try:
        return step.many_untouched(rows, Rngs.of(rng, len(rows)))
    except Exception:
        rng.bit_generator.state = drawn
        return None
    finally:
        watch.seconds[step.label] += perf_counter() - start


def _one_to_many(step: Step, values: Iterable[Any], rng: np.random.Generator, watch: Watch) -> Iterator[Any]:
    label, seconds, rng = step.label, watch.seconds, step.rng_from(rng)
    for sample in samples_in(values):
        start = perf_counter()
        for made in step.expand(sample, rng):
            seconds[label] += perf_counter() - start
            yield made
            start = perf_counter()
        seconds[label] += perf_counter() - start


def _in_gathered_blocks(step: Step, values: Iterable[Any], rng: np.random.Generator, watch: Watch) -> Iterator[Rows]:
    rng = step.rng_from(rng)
    for rows in filter(len, _gathered(values, step, watch)):
        watch.calling(len(rows))
        start = perf_counter()
        rngs = Rngs.of(rng, len(rows))
        made = rows[step.kept(rows, rngs)] if step.selects else step.many(rows, rngs)
        watch.seconds[step.label] += perf_counter() - start
        watch.calling(0)
        if len(made):
            yield made


def _gathered(values: Iterable[Any], step: Step, watch: Watch) -> Iterator[Rows]:
    """Blocks of one size from the item's start, however the rows come."""
    assert step.input
    size = max(1, min(_GATHERED_ROWS, _GATHERED_BYTES // step.row_bytes))
    buffer = RowBuffer(step.input, size)
    try:
        for value in values:
            while value is not None:
                value = buffer.fill(value)
                watch.gathered(buffer.size)
                if buffer.size == size:
                    full, buffer = buffer, RowBuffer(step.input, size)
                    yield full.rows()
    except Exception:
        yield buffer.rows()  # The samples before a failure still arrive.
        raise
    yield buffer.rows()
