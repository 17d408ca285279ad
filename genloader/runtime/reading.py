"""A worker's work on one `Read`: the loop that takes each item through the segments of the pipe.

Where no item gives more than one sample, a tile of items goes through one segment after another. Otherwise the pipe is
one chain, and an item that does not fit in the reply is suspended until a later request asks for the rest.
"""

import contextlib
import functools
import inspect
import itertools
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from genloader.errors import SignatureError, WorkerError, brief
from genloader.pipeline.draws import Purpose, Rng, Rngs, global_seed, keyed_rng
from genloader.pipeline.failures import Failed, Failure
from genloader.pipeline.seeding import STRIDE, Seeder
from genloader.pipeline.segments import PIECE_BYTES, BlockCall, Chain, Fork, Segment, samples_in, segments_for_tiles
from genloader.pipeline.source import steps_of
from genloader.pipeline.steps import every_step
from genloader.runtime.messages import Job, Loss, Read, Reply
from genloader.runtime.progress import ITEM, MOST_ITEMS, SAMPLE, Progress
from genloader.spec.block import Block, RowBuffer, Rows
from genloader.user_code import is_our_module

_REPLY_SECONDS = 0.5  # after which a reply is sent as it is, since the parent may be waiting for its first rows
_LONE_PIECE_BYTES = 2 << 20  # With no later step to keep the rows in the cache for, fewer calls count for more.
_MOST_LOSSES_IN_A_ROW = 10_000  # after which an item that may be endless is given up on
_NOT_ONE = "One sample was promised, by `same_count` or `fan_out`, but {} came."
_NOT_SAMPLES = frozenset([Rows, Block, Failed])


class _Suspended(NamedTuple):
    """An item that has more samples to give."""

    values: Iterator[Any]
    rest: Rows | None  # of a block that did not fit
    made: int
    generator_states: dict[str, Any]


@dataclass(slots=True)
class _Tally:
    """What has come of an item so far."""

    made: int = 0
    lost: int = 0  # failed records
    lost_by_latest_sample: int = 0


class WorkerState:
    """What a worker keeps from one request to the next. Make it after `setup()`, which may replace methods."""

    def __init__(self, job: Job, progress: Progress, seeder: Seeder) -> None:
        self.job, self.progress, self.seeder, steps = job, progress, seeder, steps_of(job.source)
        self.chain = Chain(steps)
        self.segments, self.segments_for_lone_items = segments_for_tiles(steps), segments_for_tiles(steps, False)
        self.tile_size = job.tile or _quickest_tile(self.segments, is_lone_step=len(steps) == 1)
        self.rng = self.new_rng()
        self.suspended: dict[tuple[int, int, int], _Suspended] = {}  # by reader, epoch and the item's key
        self.tally = _Tally()  # of the item that is running, if its records may be skipped
        self._spare_rngs: defaultdict[int, list[Rng]] = defaultdict(list)

    def new_rng(self, purpose: Purpose = Purpose.SAMPLE, step: int = 0) -> Rng:
        return keyed_rng(self.job.seed, purpose, self.seeder.owns_globals, step)

    def spare_rngs(self, step: int) -> Iterator[Rng]:
        """As many different generators as a block asks for. They serve every block, as they are slow to make."""
        spares = self._spare_rngs[step]
        for number in itertools.count():
            if number == len(spares):
                spares.append(self.new_rng(step=step))
            yield spares[number]

    def drop_stale_items(self, request: Read) -> None:
        for key in list(self.suspended):
            is_displaced = request.is_alone and key[0] == request.reader and key[1:] != (request.epoch, request.keys[0])
            if is_displaced or key[0] not in request.live_readers:
                self.suspended.pop(key, None)


def _quickest_tile(segments: list[Segment], is_lone_step: bool) -> int:
    """Where no step has only a block form, every size gives the same data."""
    steps = every_step([segment.step for segment in segments if not isinstance(segment, Chain)])
    piece_bytes = _LONE_PIECE_BYTES if is_lone_step else PIECE_BYTES
    sizes = [step.ragged_tile if step.layout.is_ragged else piece_bytes // step.row_bytes for step in steps]
    return max(16, min(sizes)) if sizes else MOST_ITEMS


class Reading:
    """Fills `out` with the samples of the request's items. A *place* is an item's position in the request."""

    def __init__(self, state: WorkerState, request: Read, out: RowBuffer) -> None:
        self._state, self._request, self._out, self._reply = state, request, out, Reply()
        self._job, self._progress = state.job, state.progress
        self._seeder: Seeder | None = state.seeder or None
        self._deadline = perf_counter() + _REPLY_SECONDS
        self._is_tiled = request.is_tiled and not request.skip
        self._tile = range(0)  # the places that are under way
        self._may_stop_early = True
        self._place = 0  # of the item that is running
        self._words_by_stretch: dict[int, list[int]] = {}

    def reply(self) -> Reply:
        request = self._request
        if self._is_tiled:
            self._read_tiles()
        else:
            self._state.drop_stale_items(request)
            self._progress.on_loss = self._lose if self._job.skips_failures else None
            self._reply.counts = self._each_item(self._state.chain, range(len(request.items)), request.items, self._out)
        self._reply.columns, self._reply.nbytes = self._out.rows().columns, self._out.nbytes
        return self._reply

    def _each_item(self, chain: Chain, places: Sequence[int], values: Iterable[Any], out: RowBuffer) -> list[int]:
        """Takes each value through the chain, and counts its samples. It may stop before the last if the reply is due.

        This is the loop that runs for every sample. Each line and call in it shows in the speed of cheap ones.
        """
        request, seeder, rng, counts = self._request, self._seeder, self._state.rng, []
        cell, seconds, add = self._progress.cell, self._progress.seconds, out.add
        keys, epoch, max_bytes, skip, rest = request.keys, request.epoch, request.max_bytes, request.skip, None
        words, may_suspend, may_stop = self._words(chain.stretch), not self._is_tiled, self._may_stop_early
        move = rng._aim_at if chain.steps and chain.steps[0].number else rng._move_to
        apply = chain.apply if chain.is_straight and self._is_tiled else None
        begin = self._beginner(chain)
        for place, value in zip(places, values):
            first_row = out.size
            cell[0] = progress = place * ITEM
            try:
                move((keys[place], epoch))
                if seeder is not None:
                    seeder.seed(words[place])
                if apply:
                    add(apply(value, rng, seconds))
                else:
                    self._place = place
                    coming = begin(value, rng)
                    for made in coming:
                        if type(made) not in _NOT_SAMPLES:
                            add(made)
                        else:
                            rest = out.fill(self._as_rows(made), max_bytes)
                        count = out.size - first_row + skip
                        cell[0] = progress + count * SAMPLE
                        if seeder is not None:
                            seeder.after_sample(words[place], count)
                        # An item that is late with its first sample may well have no other, so it is let finish.
                        is_full = rest or out.size == out.room or out.nbytes > max_bytes
                        if may_suspend and (is_full or (count > 1 and perf_counter() > self._deadline)):
                            self._suspend(keys[place], coming, rest, count)
                            break
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                coming = iter(())  # so that the user's `finally` runs now
                self._fail(place, error)
            counts.append(out.size - first_row)
            if may_stop and (perf_counter() > self._deadline or out.nbytes > max_bytes):
                break
            skip = 0
        return counts

    def _beginner(self, chain: Chain) -> Callable[[Any, Rng], Iterator[Any]]:
        """The function that begins a value's samples. It is the cheapest that will do for this request."""
        request = self._request
        if self._is_tiled:
            return functools.partial(_at_most_one, chain)
        if request.skip or request.doomed or request.counts or self._job.skips_failures:
            return self._opened
        source = chain.steps[0]
        is_bare = len(chain.steps) == 1 and not (source.one_to_one or source.branches or source.forms == "block")
        # A bare source is the commonest case, and the reply's buffer casts its samples anyway.
        return source.actor.generate if is_bare and inspect.isgeneratorfunction(source.actor.generate) else chain.run

    def _as_rows(self, value: Rows | Block | Failed) -> Rows:
        if isinstance(value, Failed):
            raise value.error
        return value if isinstance(value, Rows) else Rows.of(self._state.chain.steps[0].layout, value.columns, None)

    def _words(self, stretch: int) -> list[int]:
        """For each place, the seed of the generators besides `rng`."""
        if stretch not in self._words_by_stretch and self._seeder is not None:
            keys = np.array(self._request.keys, np.int64)
            words = global_seed(self._job.seed, Purpose.SAMPLE, self._request.epoch, keys)
            self._words_by_stretch[stretch] = (words ^ (stretch * STRIDE & 0xFFFFFFFF)).tolist()
        return self._words_by_stretch.get(stretch, [])

    def _fail(self, place: int, error: BaseException) -> None:
        self._reply.failures[place] = self._failure(place, error)
        # Our frames in the traceback would keep the item's generators open. The user's keep their variables, for pdb.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if is_our_module(frame.f_globals.get("__name__")):
                with contextlib.suppress(RuntimeError):  # for a frame that is still running
                    frame.clear()
        if not self._job.skips_failures:
            self._deadline = 0

    def _failure(self, place: int, error: BaseException) -> Failure:
        return Failure.of(error, f"{self._job.name}, item {brief(self._request.items[place])}")

    # Items that may give several samples.

    def _suspend(self, key: int, values: Iterator[Any], rest: Rows | None, made: int) -> None:
        request, state = self._request, self._state
        states = self._seeder.save() if self._seeder else {}
        state.suspended[request.reader, request.epoch, key] = _Suspended(_unwrapped(values), rest, made, states)
        state.rng = state.new_rng()  # as the item keeps the old one
        self._reply.is_open, self._deadline = True, 0

    def _opened(self, item: Any, rng: Rng) -> Iterator[Any]:
        """The item's values after those that the parent has: from where it was suspended, or else computed again."""
        request, place = self._request, self._place
        skip, doom = 0 if place else request.skip, request.doomed.get(place)
        if doom and doom[0] <= skip:
            raise WorkerError(doom[1])
        held = self._state.suspended.pop((request.reader, request.epoch, request.keys[place]), None) if skip else None
        if held and held.made == skip:
            values, rest, self._progress.cell[0] = held.values, held.rest, skip * SAMPLE
            if self._seeder:
                self._seeder.restore(held.generator_states)
                self._seeder.after_sample(self._words(0)[place], skip)
        else:
            values = _counted(self._state, item, rng, request.counts[place] if request.counts else None)
            rest = self._pass_over(values, skip) if skip else None
        coming = _Resumed(rest, values) if rest else values
        return _until_doom(coming, doom[0] - skip, doom[1]) if doom else coming

    def _pass_over(self, values: Iterator[Any], skip: int) -> Rows | None:
        """Computes the first item up to a sample, as the loop would, and gives the rest of that sample's block."""
        made = 0
        for value in values:
            made += _size(value)
            self._progress.cell[0] = min(made, skip) * SAMPLE
            if self._seeder:
                self._seeder.after_sample(self._words(0)[0], made)
            if made >= skip:
                return value[skip - made :] if made > skip else None
        return None

    def _lose(self, error: Exception) -> None:
        tally = self._state.tally
        tally.lost += 1
        if tally.lost - tally.lost_by_latest_sample >= _MOST_LOSSES_IN_A_ROW:
            raise ValueError(
                f"{_MOST_LOSSES_IN_A_ROW:,} records in a row have failed, the last with: {error}"
            ) from error
        loss = Loss(tally.made, tally.lost, self._failure(self._place, error))
        self._reply.losses.setdefault(self._place, []).append(loss)

    # Items that give one sample at most.

    def _read_tiles(self) -> None:
        """If the job fixes the size of tiles, they are read whole."""
        request, counts, out, is_fixed = self._request, self._reply.counts, self._out, bool(self._job.tile)
        while (start := len(counts)) < len(request.items):
            size, room = min(self._state.tile_size, len(request.items) - start), out.room - out.size
            is_due = start and (out.nbytes > request.max_bytes or perf_counter() > self._deadline)
            if is_due or not room or (is_fixed and size > room):
                return
            stop = start + min(size, room)
            if not is_fixed:  # The items before a doomed one come first, as its failure may end the reply.
                stop = min([stop, *(max(place, start + 1) for place in request.doomed if place >= start)])
            if request.apart and not request.apart.isdisjoint(range(start, stop)):
                for place in range(start, stop):
                    counts += self._read_tile(range(place, place + 1), self._state.segments_for_lone_items, False)
            else:
                counts += self._read_tile(range(start, stop), self._state.segments, may_stop_early=not is_fixed)

    def _read_tile(self, tile: range, segments: list[Segment], may_stop_early: bool) -> list[int]:
        """Adds the tile's samples to the reply, and counts those of each item that it got to."""
        request, self._tile, self._may_stop_early = self._request, tile, may_stop_early
        places: Sequence[int] = tile
        items = request.items[tile.start : tile.stop]
        if request.doomed:
            for place in sorted(request.doomed.keys() & tile):
                self._fail(place, WorkerError(request.doomed[place][1]))
            places = [place for place in tile if place not in request.doomed]
            items = [request.items[place] for place in places]
        kept = self._through(segments, places, items, self._out)
        if len(kept) == len(self._tile):
            counts = [1] * len(kept)
        else:
            counts = np.bincount(np.array(kept, int) - tile.start, minlength=len(self._tile)).tolist()
        for place, made in zip(self._tile, counts) if request.counts else ():
            if request.counts and request.counts[place] not in (None, made) and place not in self._reply.failures:
                self._fail(place, _miscounted(request.counts[place], made))
        return counts

    def _through(self, segments: list[Segment], places: Sequence[int], values: Any, out: RowBuffer) -> Sequence[int]:
        """Adds to `out` what comes of the values, and gives the places of the items that have a sample."""
        for segment in segments:
            if not len(places):
                return places
            if isinstance(segment, Fork):
                places, values = self._through_fork(segment, places, values)
            elif isinstance(segment, BlockCall):
                places, values = self._through_block_call(segment, places, values)
            elif segment is segments[-1]:
                return self._through_chain(segment, places, values, out)
            else:
                buffer = RowBuffer(segment.steps[-1].layout, len(places))
                places, values = self._through_chain(segment, places, values, buffer), buffer.rows()
        try:
            out.extend(values)
        except UnicodeError:  # The rows go one by one, to learn whose text it is.
            return self._through_chain(Chain([]), places, values, out)
        return places

    def _through_chain(self, chain: Chain, places: Sequence[int], values: Any, out: RowBuffer) -> list[int]:
        counts = self._each_item(chain, places, values, out)
        if len(counts) < len(places):
            self._tile = range(self._tile.start, places[len(counts) - 1] + 1)
        self._may_stop_early = False  # In a later chain, that would waste the work of this one.
        return list(itertools.compress(places, counts))

    def _through_block_call(self, call: BlockCall, places: Sequence[int], values: Any) -> tuple[Sequence[int], Rows]:
        """If the call fails, the step gets the same rows one by one, which shows the items that are at fault."""
        error = None
        try:
            if (made := self._called_at_once(call, places, values)) is not NotImplemented:
                return (list(itertools.compress(places, made)), values[made]) if call.step.selects else (places, made)
        except KeyboardInterrupt:
            raise
        except BaseException as caught:
            error = caught
        buffer = RowBuffer(call.step.layout, len(places))
        kept = self._through_chain(call.one_by_one, places, values, buffer)
        is_codes_fault = self._reply.failures.keys().isdisjoint(places) and places[-1] in self._tile
        if error and call.step.forms == "block" and is_codes_fault:
            items = [self._request.items[place] for place in places]
            failure = Failure.of(error, f"{self._job.name}, items {brief(items)}")
            failure.note("None of these items fails in a block of its own.")
            self._reply.failures[places[0]], failure.is_fatal, self._deadline = failure, True, 0
            return [], buffer.rows()[:0]
        return kept, buffer.rows()

    def _called_at_once(self, call: BlockCall, places: Sequence[int], values: Any) -> Any:
        step, request, progress = call.step, self._request, self._progress
        spare = self._state.spare_rngs(step.number)
        rngs = Rngs(len(places), lambda row: next(spare)._move_to((request.keys[places[row]], request.epoch)))
        if step.forms == "block" and self._seeder:  # It should draw from `rngs` alone, but other draws repeat too.
            self._seeder.seed(self._words(0)[places[0]])
        progress.cell[0] = self._tile.start * ITEM
        progress.calling(len(self._tile))
        start = perf_counter()
        made = step.kept(values, rngs) if step.selects else step.many_untouched(values, rngs)
        progress.seconds[step.label] += perf_counter() - start
        return made

    def _through_fork(self, fork: Fork, places: Sequence[int], items: list) -> tuple[list[int], Rows]:
        self._may_stop_early = False
        buffer, kept = RowBuffer(fork.step.layout, len(places)), list[int]()
        for number, segments in enumerate(fork.branches):
            if chosen := [(place, item.item) for place, item in zip(places, items) if item.source == number]:
                its_places, its_items = map(list, zip(*chosen))
                kept += self._through(segments, its_places, its_items, buffer)
        return sorted(kept), buffer.rows()[np.argsort(np.array(kept, int))]


def _at_most_one(chain: Chain, value: Any, rng: Rng) -> Iterator[Any]:
    samples = samples_in(chain.run(value, rng))
    for sample in samples:
        yield sample
        for _ in samples:
            raise SignatureError(_NOT_ONE.format("more"))
        return
    if all(step.fan_out == 1 for step in chain.steps):
        raise SignatureError(_NOT_ONE.format("none"))


def _counted(state: WorkerState, item: Any, rng: Rng, promised: int | None) -> Iterator[Any]:
    """An item's values, held to its count. It may go on in later requests, and so does not refer to this one."""
    state.tally = tally = _Tally()
    for value in state.chain.run(item, rng):
        tally.made += _size(value)
        if promised is not None and tally.made > promised:
            raise _miscounted(promised, "more")
        yield value
        state.tally, tally.lost_by_latest_sample = tally, tally.lost  # Other items may have run meanwhile.
    if promised is not None and tally.made < promised and not tally.lost:
        raise _miscounted(promised, tally.made)


class _Resumed(Iterator[Any]):
    """The rest of a block, and then the values that follow it."""

    def __init__(self, rest: Rows | None, values: Iterator[Any]) -> None:
        self.rest, self.values = rest, values

    def __next__(self) -> Any:
        rest, self.rest = self.rest, None
        return rest or next(self.values)


def _unwrapped(values: Iterator[Any]) -> Iterator[Any]:
    """Otherwise an item that is suspended often would gain a wrapper each time."""
    return values.values if isinstance(values, _Resumed) else values


def _until_doom(values: Iterator[Any], survivors: int, reason: str) -> Iterator[Any]:
    """Stops before the sample that has killed workers."""
    for value in values:
        yield value[:survivors] if type(value) is Rows else value
        if (survivors := survivors - _size(value)) <= 0:
            break
    raise WorkerError(reason)


def _size(value: Any) -> int:
    return len(value) if type(value) is Rows else 1


def _miscounted(promised: int | None, made: int | str) -> SignatureError:
    return SignatureError(f"count() promised {promised} samples, but {made} came.")
