"""Runs the user's code. Every back end carries the same requests to this class."""

from time import perf_counter

from genloader.errors import SignatureError, WorkerError
from genloader.pipeline.draws import Purpose, global_seed
from genloader.pipeline.failures import Failure
from genloader.pipeline.global_generators import GlobalGenerators
from genloader.pipeline.source import stages_of, traits_of
from genloader.pipeline.watch import WATCH
from genloader.runtime.messages import Block, Job, Read, Request, TransformBatch
from genloader.runtime.progress import IDLE
from genloader.runtime.reading import Desk, Reading
from genloader.runtime.streams import Streams
from genloader.runtime.tiles import Tiles
from genloader.spec.block import Allocate, Sheet, encoded
from genloader.spec.layout import Layout
from genloader.spec.signature import batched
from genloader.stream.rows import aligned_empty


class Worker:
    """Answers requests one at a time. It keeps its `progress` where a crash or a hang can be traced."""

    def __init__(self, job: Job, seeder: GlobalGenerators | None) -> None:
        self._job, self._desk, stages = job, Desk(job, seeder), stages_of(job.source)
        self.progress = self._desk.progress
        self._layout = Layout(traits_of(job.source).signature, "")
        self._batch_layouts = [
            Layout(batched(s.layout.signature), f"Batch transform {s.name}") for s in job.batch_stages
        ]
        self._tiles, self._streams = Tiles(stages, job.tile), Streams(stages)
        self._is_set_up = False

    def answer(self, request: Request, allocate: Allocate = aligned_empty) -> Block:
        watching = WATCH.set(self.progress)
        try:
            if not self._is_set_up and (failure := self._set_up()):
                return Block(fatal=failure)
            self.progress.seconds.clear()
            if isinstance(request, Read):
                return self._read(request, allocate)
            assert isinstance(request, TransformBatch)
            return self._transform(request)
        finally:
            self.progress.cell[0], self.progress.on_loss = IDLE, None
            WATCH.reset(watching)

    def close(self) -> None:
        """Ends the items that are open, as a traceback or an iterator may keep the worker alive."""
        self._streams.drop_all()

    def _set_up(self) -> Failure | None:
        try:
            if self._desk.seeder:  # at once, so that a draw here does not count as one of an item's
                GlobalGenerators().seed(global_seed(self._job.seed, Purpose.SETUP, 0, 0))
            self._job.source.setup()
            for stage in self._job.batch_stages:
                stage.actor.setup()
        except (Exception, SystemExit) as error:
            return Failure.of(error, f"setup() of {self._job.name}")
        self._is_set_up = True
        return None

    def _read(self, request: Read, allocate: Allocate) -> Block:
        start = perf_counter()
        reading = Reading(self._desk, request, Sheet(self._layout, request.max_rows, allocate, encodes=True))
        (self._tiles if request.is_tiled and not request.skip else self._streams).read(reading)
        block, seconds = reading.block, {label: spent for label, spent in self.progress.seconds.items() if label}
        block.columns, block.nbytes = reading.sheet.rows().columns, reading.sheet.nbytes
        block.seconds = {self._job.name: perf_counter() - start - sum(seconds.values()), **seconds}
        return block

    def _transform(self, request: TransformBatch) -> Block:
        rng, seconds = self._desk.new_rng(Purpose.BATCH)._move_to((request.number, request.epoch)), {}
        if self._desk.seeder:
            self._desk.seeder.seed(global_seed(self._job.seed, Purpose.BATCH, request.epoch, request.number))
        self.progress.cell[0] = 0
        # Copies, so that a transform which works in place gives the same batch if it has to run again.
        values = [column.copy() for column in request.columns]
        batch = (self._job.batch_stages[0].input or self._layout).pack(values)
        try:
            if request.doomed:
                raise WorkerError(request.doomed[0][1])
            for stage, layout in zip(self._job.batch_stages, self._batch_layouts):
                start = perf_counter()
                values = layout.flatten(stage.on_batch(batch, len(values[0]), rng.for_stage(stage.number)))
                if len(sizes := {len(value) for value in values}) > 1:
                    raise SignatureError(f"{layout.maker} gave fields of {sorted(sizes)} rows. All need as many.")
                batch = layout.pack(values)
                seconds[f"batch {stage.label}"] = perf_counter() - start
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            place = f"{self._job.name}, batch {request.number} of epoch {request.epoch}"
            return Block(failures={0: Failure.of(error, place)})
        return Block([encoded(value) if value.dtype == object else value.copy() for value in values], seconds)
