"""Takes one item through a pipe. What flows is samples, or `Rows` of them where a stage gives or takes blocks."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from genloader.pipeline.blocks import Rngs
from genloader.pipeline.draws import Rng
from genloader.pipeline.stage import Stage, every
from genloader.pipeline.watch import WATCH, Watch
from genloader.spec.block import Rows, Sheet

MOST_ROWS = 256  # in a call whose rows must be fixed
_GATHERED_ROWS, _GATHERED_BYTES = 64, 4 << 20  # They decide which of an item's rows share a call, and so the data.
PIECE_BYTES = 1 << 19  # Rowwise stages are quickest on what stays in the processor's cache.


def run_item(stages: Sequence[Stage], item: Any, rng: np.random.Generator, is_followed: bool = True) -> Iterator[Any]:
    """`is_followed` says that code which may draw from `np.random` runs between the samples."""
    watch, first = WATCH.get() or Watch(), 0
    values: Iterator[Any] = iter([item])
    for place, stage in enumerate(stages):
        if stage.branches:
            is_followed_here = is_followed or _has_single(stages[1:])
            values, first = run_item(stage.branches[item.source], item.item, rng, is_followed_here), 1
        elif stage.needs_blocks and _may_gather(stages[:place], stages[place:], is_followed):
            blocks = _gathered(run_stages(stages[first:place], values, rng, watch), stage, watch)
            values, first = _each_called(stage, blocks, _rng_of(stage, rng), watch), place + 1
    return run_stages(stages[first:], values, rng, watch)


def samples_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if type(value) is Rows else [value]


def run_stages(stages: Sequence[Stage], values: Iterator[Any], rng: np.random.Generator, watch: Watch) -> Iterator[Any]:
    """One loop for all stages. Each sample, or piece of a block, goes all the way before the next is made."""
    rngs = [_rng_of(stage, rng) for stage in stages]
    unfinished = [(values, 0, "")]  # what yields values, the place of the stage that they go to, and whose time it is
    seconds, ended = watch.seconds, object()
    while unfinished:
        made, first, label = unfinished[-1]
        start = perf_counter()
        if (value := next(made, ended)) is ended:
            unfinished.pop()
            continue
        seconds[label] += (now := perf_counter()) - start
        for place in range(first, len(stages)):
            stage, start = stages[place], now
            rest: tuple[Iterator[Any], int] | None
            if type(value) is Rows:  # Stages that share a plain generator must take turns with it, row by row.
                is_whole = stage.is_rowwise and isinstance(rng, Rng)
                rest = (_in_pieces(stage, value, rngs[place]), place + 1) if is_whole else (iter(value), place)
            elif stage.one_to_one or stage.needs_blocks:
                try:
                    value, rest = stage.layout.conform(stage.single()(value, rngs[place])), None
                except Exception as error:
                    _lose_or_raise(stage, error)
                    break
            else:
                rest = stage.expand(value, rngs[place]), place + 1
            seconds[stage.label] += (now := perf_counter()) - start
            if rest:
                unfinished.append((*rest, stage.label))
                break
        else:
            yield value


def _may_gather(before: Sequence[Stage], after: Sequence[Stage], is_followed: bool) -> bool:
    """Not with code on both sides that may draw from `np.random`, as that would change the order of its draws."""
    repeated = list(itertools.dropwhile(lambda stage: stage.one_to_one, before))
    return bool(repeated) and not (_has_single(repeated) and (is_followed or _has_single(after)))


def _has_single(stages: Sequence[Stage]) -> bool:
    return any(not (stage.takes_blocks or stage.yields_blocks or stage.branches) for stage in every(stages))


def _rng_of(stage: Stage, rng: np.random.Generator) -> np.random.Generator:
    return rng.for_stage(stage.number) if stage.number and stage.draws and isinstance(rng, Rng) else rng


def _in_pieces(stage: Stage, rows: Rows, rng: np.random.Generator) -> Iterator[Any]:
    """A rowwise stage's work on a block."""
    size = max(1, PIECE_BYTES // stage.row_bytes)
    for piece in (rows[start : start + size] for start in range(0, len(rows), size)):
        drawn = rng.bit_generator.state
        with contextlib.suppress(Exception):
            yield stage.many(piece, Rngs.of(rng, len(piece)))
            continue
        # One by one, so that the samples before the faulty one still arrive.
        rng.bit_generator.state = drawn
        for sample in piece:
            try:
                yield stage.layout.conform(stage.single()(sample, rng))
            except Exception as error:
                _lose_or_raise(stage, error)


def _lose_or_raise(stage: Stage, error: Exception) -> None:
    if not stage.is_check:
        raise error
    (WATCH.get() or Watch()).lost(error)


def _each_called(stage: Stage, blocks: Iterator[Rows], rng: np.random.Generator, watch: Watch) -> Iterator[Rows]:
    for rows in filter(len, blocks):
        watch.calling(len(rows))
        start, made = perf_counter(), stage.many(rows, Rngs.of(rng, len(rows)))
        watch.seconds[stage.label] += perf_counter() - start
        watch.calling(0)
        yield made


def _gathered(values: Iterator[Any], stage: Stage, watch: Watch) -> Iterator[Rows]:
    """Blocks of one size from the item's start, however the rows come."""
    assert stage.input
    size = max(1, min(_GATHERED_ROWS, _GATHERED_BYTES // stage.row_bytes))
    sheet = Sheet(stage.input, size)
    try:
        for value in values:
            while value is not None:
                value = sheet.fill(value)
                watch.gathered(sheet.size)
                if sheet.size == size:
                    full, sheet = sheet, Sheet(stage.input, size)
                    yield full.rows()
    except Exception:
        yield sheet.rows()  # the samples before a failure still arrive
        raise
    yield sheet.rows()
