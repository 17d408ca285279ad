"""Reads a pipe whose items give one sample at most, a tile of items at a time.

Each block stage is called once for the tile. Between them, the rows go one by one through a stretch of single stages.
"""

import itertools
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.pipeline.blocks import Rngs
from genloader.pipeline.failures import Failure
from genloader.pipeline.running import PIECE_BYTES, run_stages, samples_in
from genloader.pipeline.stage import Stage, every
from genloader.runtime.progress import ITEM, MOST_ITEMS
from genloader.runtime.reading import Reading, miscounted
from genloader.spec.block import Rows, Sheet

_LARGE_ROW = 1 << 16  # bytes, from which a rowwise stage gains nothing by blocks
_LONE_PIECE_BYTES = 2 << 20  # with no later stage to keep the rows warm for, fewer calls count for more
_NOT_ONE = "One sample was promised, by `same_count` or `fan_out`, but {} came."

Part = Stage | list[Stage]  # one that takes blocks, or a stretch of single ones


def parts_of(stages: Sequence[Stage], is_apart: bool) -> list[Part]:
    """A rowwise stage takes blocks, but not between single ones, apart, for large rows or to change ragged ones."""

    def form(stage: Stage) -> str:
        inner = list(every([stage]))
        if any(one.needs_blocks for one in inner):
            return "block"
        if is_apart or not _is_small(stage) or not any(one.takes_blocks for one in inner):
            return "single"
        # A mix may hold single stages, which must not be parted from those after it.
        return "single" if stage.branches and any(form(later) == "single" for later in stages[1:]) else "either"

    groups = [(kind, list(group)) for kind, group in itertools.groupby(stages, form)]
    parts: list[Part] = []
    for at, (kind, group) in enumerate(groups):
        is_between = 0 < at < len(groups) - 1 and groups[at - 1][0] == groups[at + 1][0] == "single"
        if kind == "block" or (kind == "either" and not is_between):
            parts += group
        elif parts and isinstance(parts[-1], list):
            parts[-1] += group
        else:
            parts.append(group)
    return parts


def _is_small(stage: Stage) -> bool:
    is_ragged = stage.layout.is_ragged or (stage.input and stage.input.is_ragged)
    may_change = (stage.input and not stage.is_check) or stage.branches
    return stage.row_bytes < _LARGE_ROW and not (is_ragged and may_change)


class Tiles:
    """With a `fixed` size, tiles are read whole. Without, any size gives the same data."""

    def __init__(self, stages: Sequence[Stage], fixed: int) -> None:
        self._parts, self._parts_apart, self._fixed = parts_of(stages, False), parts_of(stages, True), fixed
        blocks = every([part for part in self._parts if isinstance(part, Stage)])
        piece = PIECE_BYTES if len(stages) > 1 else _LONE_PIECE_BYTES
        sizes = [0 if stage.layout.is_ragged else piece // stage.row_bytes for stage in blocks]  # of unknown size
        self._size = fixed or (max(16, min(sizes)) if sizes else MOST_ITEMS)

    def read(self, reading: Reading) -> None:
        request, counts = reading.request, reading.block.counts
        while (start := len(counts)) < len(request.items) and not (start and reading.is_due()):
            size = min(self._size, len(request.items) - start)
            if size > (room := reading.sheet.room - reading.sheet.size) and (self._fixed or not room):
                return
            stop = start + min(size, room)
            if request.doomed and not self._fixed:  # so that the items before one come first, as it may end the reply
                stop = min([stop, *(max(place, start + 1) for place in request.doomed if place >= start)])
            if request.apart and not request.apart.isdisjoint(range(start, stop)):
                for place in range(start, stop):
                    counts += _Tile(reading, place, place + 1, may_stop_early=False).read(self._parts_apart)
            else:
                counts += _Tile(reading, start, stop, may_stop_early=not self._fixed).read(self._parts)


class _Tile:
    """The items from `start` to `stop`. If it `may_stop_early`, `stop` moves back once the reply is due."""

    def __init__(self, reading: Reading, start: int, stop: int, may_stop_early: bool) -> None:
        self._reading, self._start, self._stop, self._may_stop_early = reading, start, stop, may_stop_early
        self._global_states: dict[int, Any] = {}

    def read(self, parts: list[Part]) -> list[int]:
        """Adds the samples to the reading's sheet, and counts each item's."""
        reading, request = self._reading, self._reading.request
        places: Sequence[int] = range(self._start, self._stop)
        items = request.items[self._start : self._stop]
        if request.doomed:
            places = [place for place in places if not reading.is_doomed(place)]
            items = [request.items[place] for place in places]
        kept = self._through(parts, places, items, reading.sheet)
        given = set(kept) if request.counts else ()
        for place, promised in enumerate((request.counts or [])[self._start : self._stop], self._start):
            if promised not in (None, made := int(place in given)) and place not in reading.block.failures:
                reading.fail(place, miscounted(promised, made))
        if len(kept) == self._stop - self._start:
            return [1] * len(kept)
        return np.bincount(np.array(kept, int), minlength=self._stop)[self._start :].tolist()

    def _through(self, parts: list[Part], places: Sequence[int], values: Any, out: Sheet, more: bool = False) -> Any:
        """`more` says that single stages come after these."""
        for at, part in enumerate(parts):
            if not len(places):
                return places
            goes_on = more or any(isinstance(later, list) for later in parts[at + 1 :])
            if isinstance(part, Stage) and part.branches:
                places, values = self._mixed(part, places, values, goes_on)
            elif isinstance(part, Stage):
                places, values = self._as_a_block(part, places, values, goes_on)
            elif at == len(parts) - 1:
                return self._one_by_one(part, places, values, out, goes_on)
            else:
                sheet = Sheet(part[-1].layout, len(places))
                places, values = self._one_by_one(part, places, values, sheet, goes_on), sheet.rows()
        try:
            out.extend(values)
        except UnicodeError:  # to learn whose text it is
            return self._one_by_one([], places, values, out, False)
        return places

    def _as_a_block(self, stage: Stage, places: Sequence[int], values: Any, more: bool) -> tuple[Sequence[int], Rows]:
        """If the call fails, the stage gets the same rows one by one, which shows the items that are at fault."""
        reading, error = self._reading, None
        try:
            spare = values.copy() if stage.needs_blocks else values  # as it may work in place, and then fail
            if (made := self._at_once(stage, places, spare)) is not NotImplemented:
                return places, made
        except KeyboardInterrupt:
            raise
        except BaseException as caught:
            error = caught
        sheet = Sheet(stage.layout, len(places))
        kept = self._one_by_one([stage], places, values, sheet, more)
        if error and stage.needs_blocks and len(kept) == len(places):  # The code is at fault, so skipping is no cure.
            items = [reading.request.items[place] for place in places]
            failure = Failure.of(error, f"{reading.desk.job.name}, items {brief(items)}")
            failure.note("None of these items fails in a block of its own.")
            reading.block.failures[places[0]], failure.is_fatal, reading.deadline = failure, True, 0
            return [], sheet.rows()[:0]
        return kept, sheet.rows()

    def _at_once(self, stage: Stage, places: Sequence[int], values: Any) -> Any:
        reading, desk, request = self._reading, self._reading.desk, self._reading.request
        spare, progress = desk.spare_rngs(stage.number), desk.progress
        rngs = Rngs(len(places), lambda row: next(spare)._move_to((request.keys[places[row]], request.epoch)))
        if stage.needs_blocks and desk.seeder:  # It should not draw from them, but if it does, let that repeat.
            desk.seeder.seed(reading.words[places[0]])
        progress.cell[0] = self._start * ITEM
        progress.calling(self._stop - self._start)
        start, made = perf_counter(), stage.many(values, rngs)
        progress.seconds[stage.label] += perf_counter() - start
        return made

    def _mixed(self, stage: Stage, places: Sequence[int], items: list, more: bool) -> tuple[list[int], Rows]:
        self._may_stop_early, sheet, kept = False, Sheet(stage.layout, len(places)), []
        for number, branch in enumerate(stage.branches):
            if ours := [(place, item.item) for place, item in zip(places, items) if item.source == number]:
                its_places, its_items = map(list, zip(*ours))
                kept += self._through(parts_of(branch, is_apart=len(places) == 1), its_places, its_items, sheet, more)
        return sorted(kept), sheet.rows()[np.argsort(np.array(kept, int))]

    def _one_by_one(self, stages: list[Stage], places: Sequence[int], values: Any, sheet: Sheet, more: bool) -> list:
        """The loop that runs for every sample, and so is written out in one piece."""
        reading, kept, states, add = self._reading, [], self._global_states, sheet.add
        desk, request = reading.desk, reading.request
        cell, seeder, keys, epoch = desk.progress.cell, desk.seeder, request.keys, request.epoch
        words, max_bytes = reading.words if seeder else (), request.max_bytes
        stops, self._may_stop_early = self._may_stop_early, False  # later, that would waste the work done here
        is_straight, root = all(stage.one_to_one for stage in stages), desk.rng
        rngs = [root.for_stage(stage.number) if stage.number else root for stage in stages]
        calls = [(s.single(), s.layout.conform, rngs[at], at) for at, s in enumerate(stages)] if is_straight else []
        moving = [rng for rng, stage in zip(rngs, stages) if stage.draws] if is_straight else [root]
        spent = [0.0] * len(calls)
        for place, value in zip(places, values):
            cell[0], position, size = place * ITEM, (keys[place], epoch), sheet.size
            try:
                for rng in moving:
                    rng._move_to(position)
                if seeder:
                    seeder.seed(words[place], states.get(place))
                now = perf_counter()
                if is_straight:
                    for call, conform, rng, at in calls:
                        value, start = conform(call(value, rng)), now
                        spent[at] += (now := perf_counter()) - start
                    add(value)
                else:
                    self._add_at_most_one(stages, value, sheet)
                if sheet.size > size:
                    kept.append(place)
                    if more and seeder:
                        states[place] = seeder.save()
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                reading.fail(place, error)
                if sheet.size > size:  # the sample that came before the failure still counts
                    kept.append(place)
            if stops and (perf_counter() > reading.deadline or sheet.nbytes > max_bytes):
                self._stop = place + 1
                break
        for stage, seconds in zip(stages, spent):
            desk.progress.seconds[stage.label] += seconds
        return kept

    def _add_at_most_one(self, stages: list[Stage], value: Any, sheet: Sheet) -> None:
        desk, size = self._reading.desk, sheet.size
        for sample in samples_in(run_stages(stages, iter([value]), desk.rng, desk.progress)):
            if sheet.size > size:
                sheet.size = size
                raise SignatureError(_NOT_ONE.format("more"))
            sheet.add(sample)
        if sheet.size == size and all(stage.fan_out == 1 for stage in stages):
            raise SignatureError(_NOT_ONE.format("none"))
