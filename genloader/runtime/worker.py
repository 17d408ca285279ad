"""Runs the user's code. Every back end carries the same requests to this class."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from genloader.errors import SignatureError, WorkerError, brief
from genloader.pipeline.draws import Purpose, global_seed, keyed_rng
from genloader.pipeline.failures import Failure
from genloader.pipeline.source import samples_of, traits_of
from genloader.pipeline.stage import STAGE_SECONDS
from genloader.runtime import seeding
from genloader.runtime.messages import IDLE, STEPS_PER_ITEM, Block, Job, Read, Request, TransformBatch
from genloader.spec.layout import Layout
from genloader.spec.signature import batched
from genloader.stream import rows

Allocate = Callable[[tuple, Any], np.ndarray]

_BLOCK_SECONDS = 0.5  # after which a block is sent as it is, since the parent may be waiting for its first rows
_OBJECT_BYTES = 128  # that Python spends on an array or string beside its contents
_NOT_ONE = "One sample was promised, by `same_count` or `fan_out`, but {} came."


class _Suspended(NamedTuple):
    samples: Iterator[Any]
    made: int
    global_state: tuple | None


class Worker:
    """Answers requests one at a time. It writes its step to `progress[0]`, where a crash or a hang can be traced.

    `seed_globals` is None where the global generators are shared with other workers.
    """

    def __init__(self, job: Job, seed_globals: Callable[[int], None] | None) -> None:
        self.progress: Any = [IDLE]
        self._job, self._seed_globals = job, seed_globals
        self._traits = traits = traits_of(job.source)
        self._layout = Layout(traits.signature, "")
        self._batch_layouts = [
            Layout(batched(s.layout.signature), f"Batch transform {s.name}") for s in job.batch_stages
        ]
        self._plain_bytes = sum(map(rows.plain_bytes, self._layout.fields))
        self._loose = [(n, f.dtype == "string") for n, f in enumerate(self._layout.fields) if not rows.is_plain(f)]
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._rng = keyed_rng(job.seed, Purpose.SAMPLE, bool(seed_globals))
        self._is_set_up = False
        self._suspended: dict[tuple[int, int, int], _Suspended] = {}

    def answer(self, request: Request, allocate: Allocate = rows.aligned_empty) -> Block:
        timing = STAGE_SECONDS.set(self._seconds)
        try:
            if not self._is_set_up and (failure := self._set_up()):
                return Block(fatal=failure)
            self._seconds.clear()
            if isinstance(request, Read):
                return self._read(request, allocate)
            assert isinstance(request, TransformBatch)
            return self._transform(request)
        finally:
            self.progress[0] = IDLE
            STAGE_SECONDS.reset(timing)

    def _set_up(self) -> Failure | None:
        try:
            if self._seed_globals:  # at once, so that a draw here does not count as one of an item's
                seeding.seed_globals(global_seed(self._job.seed, Purpose.SETUP, 0, 0))
            self._job.source.setup()
            for stage in self._job.batch_stages:
                stage.transform.setup()
        except (Exception, SystemExit) as error:
            return Failure.of(error, f"setup() of {self._traits.name}")
        self._is_set_up = True
        return None

    def _read(self, request: Read, allocate: Allocate) -> Block:
        """The loop that runs for every sample, and so is written out in one piece."""
        start = perf_counter()
        self._drop_stale(request)
        columns = [
            allocate((request.max_rows, *field.shape), field.dtype)
            if rows.is_plain(field)
            else np.empty((request.max_rows, *(() if None in field.shape else field.shape)), object)
            for field in self._layout.fields
        ]
        block = Block(columns)
        source, flatten, progress, counts = self._job.source, self._layout.flatten, self.progress, block.counts
        move_rng, seed_globals, epoch = self._rng._move_to, self._seed_globals, request.epoch
        words = global_seed(self._job.seed, Purpose.SAMPLE, epoch, np.array(request.indices, np.int64)).tolist()
        max_rows, max_bytes, deadline = request.max_rows, request.max_bytes, start + _BLOCK_SECONDS
        is_simple = not (request.skip or request.doomed or request.counts)
        at_most_one, is_one_each = self._traits.at_most_one, self._traits.per_item == 1
        row = nbytes = 0
        for place, (index, item, word) in enumerate(zip(request.indices, request.items, words)):
            first_row, skip = row, 0 if place else request.skip
            progress[0] = step = place * STEPS_PER_ITEM + skip
            try:
                move_rng((index, epoch))
                if seed_globals:
                    seed_globals(word)
                samples = samples_of(source, item, self._rng) if is_simple else self._open(request, place, skip)
                for sample in samples:
                    if at_most_one and row > first_row:
                        raise SignatureError(_NOT_ONE.format("more"))
                    values = flatten(sample)
                    nbytes += self._plain_bytes + (self._detach(values) if self._loose else 0)
                    for column, value in zip(columns, values):
                        column[row] = value
                    row += 1
                    progress[0] = step = step + 1
                    # An item that is late with its first sample may well have no other.
                    is_late = row > first_row + 1 and perf_counter() > deadline
                    if (row == max_rows or nbytes > max_bytes or is_late) and not at_most_one:
                        self._suspend(request, place, samples, skip + row - first_row)
                        block.is_open = True
                        break
                if is_one_each and row == first_row and not skip:
                    raise SignatureError(_NOT_ONE.format("none"))
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                block.failures[place] = Failure.of(error, f"{self._traits.name}, item {brief(item)}")
                if not self._job.skips_failures:
                    deadline = 0
            counts.append(row - first_row)
            if row == max_rows or nbytes > max_bytes or perf_counter() > deadline:
                break
        block.columns, block.nbytes = [column[:row] for column in columns], nbytes
        block.seconds = {self._traits.name: perf_counter() - start - sum(self._seconds.values()), **self._seconds}
        return block

    def _open(self, request: Read, place: int, skip: int) -> Iterator[Any]:
        """An item's samples after the first `skip`: where it was suspended, or else by computing those again."""
        index, doom = request.indices[place], request.doomed.get(place)
        if doom and doom[0] <= skip:
            raise WorkerError(doom[1])
        if skip and (held := self._suspended.pop((request.reader, request.epoch, index), None)) and held.made == skip:
            if held.global_state:
                seeding.restore_globals(held.global_state)
            samples = held.samples
        else:
            samples = samples_of(self._job.source, request.items[place], self._rng)
            if request.counts:
                samples = _counted(samples, request.counts[place])
            if skip:
                self.progress[0] = 0
                for made, _ in enumerate(itertools.islice(samples, skip), 1):
                    self.progress[0] = made
        return _doomed(samples, doom[0] - skip, doom[1]) if doom else samples

    def _drop_stale(self, request: Read) -> None:
        for key in list(self._suspended):
            is_displaced = (
                request.is_alone and key[0] == request.reader and key[1:] != (request.epoch, request.indices[0])
            )
            if is_displaced or key[0] not in request.live_readers:
                del self._suspended[key]

    def _suspend(self, request: Read, place: int, samples: Iterator[Any], made: int) -> None:
        state = seeding.save_globals() if self._seed_globals else None
        self._suspended[request.reader, request.epoch, request.indices[place]] = _Suspended(samples, made, state)
        self._rng = keyed_rng(self._job.seed, Purpose.SAMPLE, bool(self._seed_globals))  # the item keeps the old one

    def _detach(self, values: list) -> int:
        """Copies the values that a column will only refer to, as the user may reuse them. Returns their size."""
        nbytes = 0
        for n, is_text in self._loose:
            value = values[n] = rows.encoded(values[n]) if is_text else values[n].copy()
            if is_text:
                nbytes += len(value) if type(value) is bytes else sum(map(len, value.flat))
            nbytes += getattr(value, "nbytes", 0) + _OBJECT_BYTES
        return nbytes

    def _transform(self, request: TransformBatch) -> Block:
        rng = keyed_rng(self._job.seed, Purpose.BATCH, bool(self._seed_globals))
        rng._move_to((request.number, request.epoch))
        if self._seed_globals:
            self._seed_globals(global_seed(self._job.seed, Purpose.BATCH, request.epoch, request.number))
        self.progress[0] = 0
        # Copies, so that a transform which works in place gives the same batch if it has to run again.
        batch = self._layout.pack([column.copy() for column in request.columns])
        try:
            if request.doomed:
                raise WorkerError(request.doomed[0][1])
            for stage, layout in zip(self._job.batch_stages, self._batch_layouts):
                start = perf_counter()
                values = layout.flatten(stage.transform.apply(batch, rng.for_stage(stage.number)))
                if len(sizes := {len(value) for value in values}) > 1:
                    raise SignatureError(f"{layout.maker} gave fields of {sorted(sizes)} rows. All need as many.")
                batch = layout.pack(values)
                self._seconds[f"batch {stage.label}"] = perf_counter() - start
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            place = f"{self._traits.name}, batch {request.number} of epoch {request.epoch}"
            return Block(failures={0: Failure.of(error, place)})
        columns = [rows.encoded(value) if value.dtype == object else value.copy() for value in values]
        return Block(columns, dict(self._seconds))


def _counted(samples: Iterator[Any], promised: int) -> Iterator[Any]:
    made = 0
    for made, sample in enumerate(samples, 1):
        if made > promised:
            break
        yield sample
    if made != promised:
        raise SignatureError(f"count() promised {promised} samples, but {'more' if made > promised else made} came.")


def _doomed(samples: Iterator[Any], survivors: int, reason: str) -> Iterator[Any]:
    yield from itertools.islice(samples, survivors)
    raise WorkerError(reason)
