"""Reads a pipe whose items give any number of samples, an item at a time. One may be left open for a later request."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from genloader.errors import WorkerError
from genloader.pipeline.draws import Rng
from genloader.pipeline.failures import Failed
from genloader.pipeline.global_generators import seed_opencv_after
from genloader.pipeline.running import run_item
from genloader.pipeline.stage import Stage
from genloader.pipeline.watch import WATCH, Watch
from genloader.runtime.messages import Loss
from genloader.runtime.progress import ITEM, SAMPLE
from genloader.runtime.reading import Desk, Reading, miscounted
from genloader.spec.block import Rows

_NO_SAMPLE = frozenset([Rows, Failed])
_HOPELESS = 10_000  # failed records in a row, after which an item that may be endless is given up on


class _Suspended(NamedTuple):
    values: Iterator[Any]
    rest: Rows | None  # of a block that did not fit
    made: int
    global_state: dict | None


@dataclass(slots=True)
class _Tally:
    made: int = 0
    lost: int = 0  # failed records
    lost_by_latest_sample: int = 0


class Streams:
    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = stages
        self._values: Callable[[Any, Rng], Iterator[Any]]  # looked up for each request, as setup() may replace it
        self._suspended: dict[tuple[int, int, int], _Suspended] = {}
        self._tally = _Tally()  # of the item that is running

    def read(self, reading: Reading) -> None:
        """The loop that runs for every sample. Each line and call in it shows in the speed of cheap ones."""
        request, sheet, desk, counts = reading.request, reading.sheet, reading.desk, reading.block.counts
        cell, seeder, rng, add = desk.progress.cell, desk.seeder, desk.rng, sheet.add
        epoch, room, max_bytes, skip, rest = request.epoch, sheet.room, request.max_bytes, request.skip, None
        self._drop_stale(reading)
        self._values = begin = _values_from(self._stages)
        if desk.job.skips_failures:
            begin, desk.progress.on_loss = self._counted, functools.partial(self._lose, reading)
        is_simple = not (skip or request.doomed or request.counts)
        for step, key, item, word in zip(itertools.count(0, ITEM), request.keys, request.items, reading.words):
            first_row, cell[0] = sheet.size, step
            try:
                rng._move_to((key, epoch))
                if seeder:
                    seeder.seed(word)
                if is_simple:
                    values = coming = begin(item, rng)
                else:
                    values, held = self._open(reading, len(counts), skip)
                    coming = itertools.chain([held], values) if held else values
                for value in coming:
                    if type(value) not in _NO_SAMPLE:
                        add(value)
                    elif type(value) is Rows:
                        rest = sheet.fill(value, max_bytes)
                    else:
                        raise value.error
                    made = sheet.size - first_row + skip
                    cell[0] = step + made * SAMPLE
                    if seeder:
                        seed_opencv_after(word, made)
                    # An item that is late with its first sample may well have no other.
                    if rest or sheet.size == room or sheet.nbytes > max_bytes or (made > 1 and reading.is_due()):
                        self._suspend(reading, key, values, rest, made)
                        break
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                values = coming = iter(())  # so that the user's `finally` runs now
                reading.fail(len(counts), error)
            counts.append(sheet.size - first_row)
            if perf_counter() > reading.deadline:
                break
            skip = 0

    def _suspend(self, reading: Reading, key: int, values: Iterator[Any], rest: Rows | None, made: int) -> None:
        request, desk = reading.request, reading.desk
        state = desk.seeder.save() if desk.seeder else None
        self._suspended[request.reader, request.epoch, key] = _Suspended(values, rest, made, state)
        desk.rng = desk.new_rng()  # as the item keeps the old one
        reading.block.is_open, reading.deadline = True, 0

    def _counted(self, item: Any, rng: Rng, promised: int | None = None) -> Iterator[Any]:
        """An item's values, less its failed records, and held to its count."""
        self._tally = tally = _Tally()
        for value in self._values(item, rng):
            if (kind := type(value)) is Failed:
                (WATCH.get() or Watch()).lost(value.error)
                continue
            tally.made += len(value) if kind is Rows else 1
            if promised is not None and tally.made > promised:
                raise miscounted(promised, "more")
            yield value
            self._tally, tally.lost_by_latest_sample = tally, tally.lost  # other items may have run meanwhile
        if promised is not None and tally.made < promised and not tally.lost:
            raise miscounted(promised, tally.made)

    def _lose(self, reading: Reading, error: Exception) -> None:
        tally, place = self._tally, len(reading.block.counts)
        tally.lost += 1
        if tally.lost - tally.lost_by_latest_sample >= _HOPELESS:
            raise ValueError(f"{_HOPELESS:,} records in a row have failed, the last with: {error}") from error
        reading.block.losses.setdefault(place, []).append(Loss(tally.made, tally.lost, reading.failure(place, error)))

    def _open(self, reading: Reading, place: int, skip: int) -> tuple[Any, Rows | None]:
        """What follows an item's first `skip` samples: where it was suspended, or else by computing those again."""
        request, desk, word = reading.request, reading.desk, reading.words[place]
        doom = request.doomed.get(place)
        if doom and doom[0] <= skip:
            raise WorkerError(doom[1])
        held = self._suspended.pop((request.reader, request.epoch, request.keys[place]), None) if skip else None
        if held and held.made == skip:
            values, rest, desk.progress.cell[0] = held.values, held.rest, skip * SAMPLE
            if desk.seeder:
                desk.seeder.seed(word, held.global_state)
                seed_opencv_after(word, skip)
        else:
            promised = request.counts[place] if request.counts else None
            values = self._counted(request.items[place], desk.rng, promised)
            rest = _pass_over(values, skip, desk, word) if skip else None
        if doom:
            return _doomed(itertools.chain([rest] if rest else [], values), doom[0] - skip, doom[1]), None
        return values, rest

    def drop_all(self) -> None:
        """Any thread may call it."""
        self._suspended.clear()

    def _drop_stale(self, reading: Reading) -> None:
        request = reading.request
        for key in list(self._suspended):
            is_displaced = request.is_alone and key[0] == request.reader and key[1:] != (request.epoch, request.keys[0])
            if is_displaced or key[0] not in request.live_readers:
                self._suspended.pop(key, None)


def _values_from(stages: Sequence[Stage]) -> Callable[[Any, Rng], Iterator[Any]]:
    """A bare source is the commonest case, and the sheet casts its samples anyway."""
    source = stages[0]
    if len(stages) > 1 or source.yields_blocks or source.takes_blocks or source.branches:
        return lambda item, rng: run_item(stages, item, rng, False)
    if inspect.isgeneratorfunction(source.actor.generate):
        return source.actor.generate
    return lambda item, rng: (value for value in source.raw(item, rng))  # as iter() may rewind the user's own iterator


def _pass_over(values: Iterator[Any], skip: int, desk: Desk, word: int) -> Rows | None:
    """Computes a request's first item up to a sample, as the loop would. Gives the rest of that sample's block."""
    made = 0
    for value in values:
        made += _size(value)
        desk.progress.cell[0] = min(made, skip) * SAMPLE
        if desk.seeder:
            seed_opencv_after(word, made)
        if made >= skip:
            return value[skip - made :] if made > skip else None
    return None


def _size(value: Any) -> int:
    return len(value) if type(value) is Rows else 1


def _doomed(values: Iterator[Any], survivors: int, reason: str) -> Iterator[Any]:
    for value in values:
        yield value[:survivors] if type(value) is Rows else value
        if (survivors := survivors - _size(value)) <= 0:
            break
    raise WorkerError(reason)
