"""Runs the user's code. Every back end carries the same requests to this class."""

from time import perf_counter
from typing import Any

import numpy as np

from genloader.errors import SignatureError, WorkerError
from genloader.pipeline.draws import Purpose, global_seed
from genloader.pipeline.failures import Failure
from genloader.pipeline.seeding import SEEDER, GlobalSeeder, Seeder, loaded_libraries
from genloader.pipeline.source import steps_of, traits_of, within
from genloader.pipeline.steps import every_step
from genloader.pipeline.watch import WATCH
from genloader.runtime.messages import Job, Read, Reply, Request, TransformBatch
from genloader.runtime.progress import IDLE, Progress
from genloader.runtime.reading import Reading, WorkerState
from genloader.snapshot.digest import is_own_generator
from genloader.spec.block import Allocate, RowBuffer, encoded
from genloader.spec.layout import Layout
from genloader.spec.signature import batched
from genloader.stream.orders import REPEAT
from genloader.stream.rows import aligned_empty


class Worker:
    """Answers requests one at a time, on its own copy of the job. Its `progress` lets a crash or a hang be traced."""

    def __init__(self, job: Job, seeder: Seeder) -> None:
        self._job, self._seeder, self.progress = job, seeder, Progress()
        self._layout = Layout(traits_of(job.source).signature, "")
        self._batch_layouts = [
            Layout(batched(step.layout.signature), f"Batch transform {step.name}") for step in job.batch_steps
        ]
        self._state: WorkerState | None = None  # once it is set up

    def answer(self, request: Request, allocate: Allocate = aligned_empty) -> Reply:
        watching, seeding = WATCH.set(self.progress), SEEDER.set(self._seeder)
        try:
            with np.errstate(**self._job.float_errors):
                if not self._state and (failure := self._set_up()):
                    return Reply(fatal=failure)
                while True:
                    libraries = loaded_libraries()
                    self._seeder.follow_imports()
                    reply = self._answer(request, allocate)
                    # The item that imported a library may have drawn from its generator before that was seeded.
                    if not self._seeder.owns_globals or loaded_libraries() == libraries:
                        return reply
                    self._forget(request)
        finally:
            self.progress.cell[0], self.progress.on_loss = IDLE, None
            WATCH.reset(watching)
            SEEDER.reset(seeding)

    def close(self) -> None:
        """Ends the items that are open, as a traceback may keep the worker alive. Any thread may call it."""
        if self._state:
            self._state.suspended.clear()

    def actors(self) -> list[Any]:
        """Its copies of the sources and transforms."""
        sources = list(within(self._job.source))
        steps = [*(step for source in sources for step in every_step(steps_of(source))), *self._job.batch_steps]
        return [*sources, *(step.actor for step in steps)]

    def _set_up(self) -> Failure | None:
        job = self._job
        try:
            if self._seeder.owns_globals:  # It is not lazy, so that a draw here does not count as one of an item's.
                GlobalSeeder().seed(global_seed(job.seed, Purpose.SETUP, 0, 0))
            job.source.setup()
            for step in job.batch_steps:
                step.actor.setup()
            attributes = (value for actor in self.actors() for value in getattr(actor, "__dict__", {}).values())
            self._seeder.hold([*job.generators, *filter(is_own_generator, attributes)])  # `setup()` may have made some.
            self._state = WorkerState(job, self.progress, self._seeder)
        except (Exception, SystemExit) as error:
            return Failure.of(error, f"setup() of {job.name}")
        return None

    def _answer(self, request: Request, allocate: Allocate) -> Reply:
        self.progress.seconds.clear()
        if isinstance(request, Read):
            return self._read(request, allocate)
        assert isinstance(request, TransformBatch)
        return self._transform(request)

    def _forget(self, request: Request) -> None:
        """Drops the item that the request left open, so that it is computed again from its start."""
        if self._state and isinstance(request, Read):
            for key in request.keys:
                self._state.suspended.pop((request.reader, request.epoch, key), None)

    def _read(self, request: Read, allocate: Allocate) -> Reply:
        assert self._state
        start = perf_counter()
        reply = Reading(self._state, request, RowBuffer(self._layout, request.max_rows, allocate, encodes=True)).reply()
        seconds = {label: spent for label, spent in self.progress.seconds.items() if label}
        reply.seconds = {self._job.name: perf_counter() - start - sum(seconds.values()), **seconds}
        return reply

    def _transform(self, request: TransformBatch) -> Reply:
        assert self._state
        job, seconds = self._job, {}
        key = request.number + REPEAT * request.shard
        rng = self._state.new_rng(Purpose.BATCH)._move_to((key, request.epoch))
        self._seeder.seed(global_seed(job.seed, Purpose.BATCH, request.epoch, key))
        self.progress.cell[0] = 0
        # These are copies, so that a transform which works in place gives the same batch if it has to run again.
        values = [column.copy() for column in request.columns]
        batch = (job.batch_steps[0].input or self._layout).pack(values)
        try:
            if request.doomed:
                raise WorkerError(request.doomed[0][1])
            for step, layout in zip(job.batch_steps, self._batch_layouts):
                start = perf_counter()
                values = layout.flatten(step.on_batch(batch, len(values[0]), rng.for_stage(step.number)))
                if len(sizes := {len(value) for value in values}) > 1:
                    raise SignatureError(f"{layout.maker} gave fields of {sorted(sizes)} rows. All need as many.")
                batch = layout.pack(values)
                seconds[f"batch {step.label}"] = perf_counter() - start
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            place = f"{job.name}, batch {request.number} of epoch {request.epoch}"
            return Reply(failures={0: Failure.of(error, place)})
        return Reply([encoded(value) if value.dtype == object else value.copy() for value in values], seconds)
