"""Reads a pipe whose items give any number of samples, an item at a time. One may be left open for a later request."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from genloader.errors import WorkerError
from genloader.pipeline.draws import Rng
from genloader.pipeline.failures import Failed
from genloader.pipeline.global_generators import seed_opencv
from genloader.pipeline.running import run_item, samples_in
from genloader.pipeline.stage import Stage
from genloader.pipeline.watch import WATCH, Watch
from genloader.runtime.messages import Loss
from genloader.runtime.progress import ITEM, SAMPLE
from genloader.runtime.reading import Reading, miscounted
from genloader.spec.block import Rows

_STRIDE = 0x9E3779B9
_HOPELESS = 10_000  # failed records in a row, after which an item that may be endless is given up on


class _Suspended(NamedTuple):
    values: Iterator[Any]
    rest: Rows | None  # of a block that did not fit
    made: int
    global_state: dict | None


class Streams:
    def __init__(self, stages: Sequence[Stage]) -> None:
        # A bare source is the commonest case, and the sheet casts its samples anyway.
        is_bare = len(stages) == 1 and not (stages[0].yields_blocks or stages[0].takes_blocks or stages[0].branches)
        self._samples = stages[0].raw if is_bare else lambda item, rng: run_item(stages, item, rng, False)
        self._suspended: dict[tuple[int, int, int], _Suspended] = {}
        self._tally = [0, 0, 0]  # of the item that is running: samples, failed records, and those at its latest sample

    def read(self, reading: Reading) -> None:
        """The loop that runs for every sample, and so is written out in one piece."""
        request, sheet, desk, counts = reading.request, reading.sheet, reading.desk, reading.block.counts
        cell, seeder, rng, add = desk.progress.cell, desk.seeder, desk.rng, sheet.add
        epoch, room, max_bytes = request.epoch, sheet.room, request.max_bytes
        is_simple = not (request.skip or request.doomed or request.counts)
        self._drop_stale(reading)
        if desk.job.skips_failures:
            desk.progress.on_loss = functools.partial(self._lose, reading)
        for place, (key, item, word) in enumerate(zip(request.keys, request.items, reading.words)):
            first_row, skip, rest = sheet.size, 0 if place else request.skip, None
            cell[0] = step = place * ITEM + skip * SAMPLE
            try:
                rng._move_to((key, epoch))
                if seeder:
                    seeder.seed(word)
                values, held = (self._begin(item, rng, word), None) if is_simple else self._open(reading, place, skip)
                for value in itertools.chain([held], values) if held else values:
                    if type(value) is Rows:
                        rest = sheet.fill(value, max_bytes)
                    else:
                        add(value)
                    cell[0] = step + (made := sheet.size - first_row) * SAMPLE
                    # An item that is late with its first sample may well have no other.
                    if rest or sheet.size == room or sheet.nbytes > max_bytes or (made > 1 and reading.is_due()):
                        state = seeder.save() if seeder else None
                        self._suspended[request.reader, epoch, key] = _Suspended(iter(values), rest, skip + made, state)
                        desk.rng, reading.block.is_open = desk.new_rng(), True  # the item keeps the old generator
                        break
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                reading.fail(place, error)
            counts.append(sheet.size - first_row)
            if reading.block.is_open or perf_counter() > reading.deadline:
                break

    def _begin(self, item: Any, rng: Rng, word: int, promised: int | None = None) -> Iterator[Any]:
        """An item may be suspended after any sample, and OpenCV's state cannot be saved, so each gets its own seed."""
        self._tally = tally = [0, 0, 0]
        for value in self._samples(item, rng):
            if (kind := type(value)) is Failed:
                (WATCH.get() or Watch()).lost(value.error)
                continue
            tally[0] = made = tally[0] + (len(value) if kind is Rows else 1)
            if promised is not None and made > promised:
                raise miscounted(promised, "more")
            yield value
            self._tally, tally[2] = tally, tally[1]
            if rng.seeds_globals:
                seed_opencv(word + _STRIDE * made & 0xFFFFFFFF)
        if promised is not None and tally[0] < promised and not tally[1]:
            raise miscounted(promised, tally[0])

    def _lose(self, reading: Reading, error: Exception) -> None:
        self._tally[1] += 1
        (made, lost, lost_before), place = self._tally, len(reading.block.counts)
        if lost - lost_before >= _HOPELESS:
            raise ValueError(f"{_HOPELESS:,} records in a row have failed, the last with: {error}") from error
        reading.block.losses.setdefault(place, []).append(Loss(made, lost, reading.failure(place, error)))

    def _open(self, reading: Reading, place: int, skip: int) -> tuple[Any, Rows | None]:
        """What follows an item's first `skip` samples: where it was suspended, or else by computing those again."""
        request, desk = reading.request, reading.desk
        doom = request.doomed.get(place)
        if doom and doom[0] <= skip:
            raise WorkerError(doom[1])
        held = self._suspended.pop((request.reader, request.epoch, request.keys[place]), None) if skip else None
        if held and held.made == skip:
            if desk.seeder:
                desk.seeder.seed(reading.words[place], held.global_state)
            values, rest = held.values, held.rest
        else:
            promised = request.counts[place] if request.counts else None
            values, rest = self._begin(request.items[place], desk.rng, reading.words[place], promised), None
            made = 0
            desk.progress.cell[0] = place * ITEM
            for value in values if skip else ():
                size = len(value) if type(value) is Rows else 1
                rest, made = value[skip - made :] if made + size > skip else None, made + size
                desk.progress.cell[0] = min(made, skip) * SAMPLE
                if made >= skip:
                    break
        if doom:
            return _doomed(samples_in(itertools.chain([rest] if rest else [], values)), doom[0] - skip, doom[1]), None
        return values, rest

    def _drop_stale(self, reading: Reading) -> None:
        request = reading.request
        for key in list(self._suspended):
            is_displaced = request.is_alone and key[0] == request.reader and key[1:] != (request.epoch, request.keys[0])
            if is_displaced or key[0] not in request.live_readers:
                del self._suspended[key]


def _doomed(samples: Iterator[Any], survivors: int, reason: str) -> Iterator[Any]:
    yield from itertools.islice(samples, survivors)
    raise WorkerError(reason)
