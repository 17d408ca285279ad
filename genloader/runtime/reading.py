"""A worker's work on one `Read`: its draws, its limits, and the reply that is taking shape."""

import contextlib
import functools
import itertools
import traceback
from collections import defaultdict
from collections.abc import Iterator
from time import perf_counter

import numpy as np

from genloader.errors import SignatureError, WorkerError, brief
from genloader.pipeline.draws import Purpose, Rng, global_seed, keyed_rng
from genloader.pipeline.failures import Failure
from genloader.pipeline.global_generators import GlobalGenerators
from genloader.runtime.messages import Block, Job, Read
from genloader.runtime.progress import Progress
from genloader.spec.block import Sheet
from genloader.watching.ownership import is_our_module

_BLOCK_SECONDS = 0.5  # after which a block is sent as it is, since the parent may be waiting for its first rows


class Desk:
    """What a worker keeps from one request to the next. `seeder` is None where the global generators are shared."""

    def __init__(self, job: Job, seeder: GlobalGenerators | None) -> None:
        self.job, self.seeder, self.progress = job, seeder, Progress()
        self.rng = self.new_rng()
        self._spares: defaultdict[int, list[Rng]] = defaultdict(list)

    def new_rng(self, purpose: Purpose = Purpose.SAMPLE, stage: int = 0) -> Rng:
        return keyed_rng(self.job.seed, purpose, bool(self.seeder), stage)

    def spare_rngs(self, stage: int) -> Iterator[Rng]:
        """As many different generators as a block asks for. They serve every block, as they are slow to make."""
        spares = self._spares[stage]
        for number in itertools.count():
            if number == len(spares):
                spares.append(self.new_rng(stage=stage))
            yield spares[number]


class Reading:
    def __init__(self, desk: Desk, request: Read, sheet: Sheet) -> None:
        self.desk, self.request, self.sheet, self.block = desk, request, sheet, Block()
        self.deadline = perf_counter() + _BLOCK_SECONDS

    @functools.cached_property
    def words(self) -> list[int]:
        """What seeds the global generators for each item."""
        keys = np.array(self.request.keys, np.int64)
        return global_seed(self.desk.job.seed, Purpose.SAMPLE, self.request.epoch, keys).tolist()

    def is_due(self) -> bool:
        return self.sheet.nbytes > self.request.max_bytes or perf_counter() > self.deadline

    def failure(self, place: int, error: BaseException) -> Failure:
        return Failure.of(error, f"{self.desk.job.name}, item {brief(self.request.items[place])}")

    def fail(self, place: int, error: BaseException) -> None:
        self.block.failures[place] = self.failure(place, error)
        _let_go(error)
        if not self.desk.job.skips_failures:
            self.deadline = 0

    def is_doomed(self, place: int) -> bool:
        """Fails an item that has killed workers before."""
        if doom := self.request.doomed.get(place):
            self.fail(place, WorkerError(doom[1]))
        return bool(doom)


def _let_go(error: BaseException) -> None:
    """Our frames in its traceback would keep the item's generators open. The user's keep their variables, for pdb."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if is_our_module(frame.f_globals.get("__name__")):
            with contextlib.suppress(RuntimeError):  # for one that is still running
                frame.clear()


def miscounted(promised: int | None, made: int | str) -> SignatureError:
    return SignatureError(f"count() promised {promised} samples, but {made} came.")
