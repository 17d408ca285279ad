"""`backend="threads"`: nothing is pickled, and nothing can be killed."""

import threading

from genloader.pipeline.copies import own_copy
from genloader.pipeline.source import Source
from genloader.pipeline.stage import Stage
from genloader.pipeline.transform import Transform
from genloader.runtime.backends.loky import usable_cores
from genloader.runtime.backends.stacks import stack_of_thread
from genloader.runtime.messages import Block, Job, Request
from genloader.runtime.notices import Notices
from genloader.runtime.pool import Link, Pool
from genloader.runtime.progress import IDLE
from genloader.runtime.relative_paths import RelativePaths
from genloader.runtime.shared_changes import SharedChanges
from genloader.runtime.worker import Worker

default_workers = usable_cores


def open_pool(job: Job, workers: int, notices: Notices) -> Pool:
    kinds = Job, Source, Transform, Stage
    changes, paths = SharedChanges(job, kinds, notices), RelativePaths(job, notices)
    return Pool([_ThreadLink(own_copy(job, kinds), changes, paths) for _ in range(workers)], job, notices)


class _ThreadLink(Link):
    def __init__(self, job: Job, changes: SharedChanges, paths: RelativePaths) -> None:
        self._job, self._changes, self._paths = job, changes, paths
        self._worker: Worker | None = None
        self._thread = 0

    def call(self, request: Request) -> Block:
        self._thread = threading.get_ident()
        self._worker = worker = self._worker or Worker(self._job, seeder=None)
        with self._paths.during(request, may_move=self._changes.is_starting), self._changes.during(request):
            return worker.answer(request)

    def step(self) -> int:
        return self._worker.progress.cell[0] if self._worker else IDLE

    def where(self) -> str:
        return stack_of_thread(self._thread)

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None
