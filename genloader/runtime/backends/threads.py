"""`backend="threads"`: nothing is pickled, and nothing can be killed."""

import threading

from genloader.pipeline.copies import own_copy
from genloader.pipeline.source import Source
from genloader.pipeline.stage import Stage
from genloader.pipeline.transform import Transform
from genloader.runtime.backends.loky import usable_cores
from genloader.runtime.backends.stacks import stack_of_thread
from genloader.runtime.changes import Changes
from genloader.runtime.messages import Block, Job, Request
from genloader.runtime.notices import Notices
from genloader.runtime.pool import Link, Pool
from genloader.runtime.progress import IDLE
from genloader.runtime.surroundings import warn_of_new_folder
from genloader.runtime.worker import Worker

_SHARED = (
    "{} was changed in place after the loader's first pass began. Threads share it, so the data now depends on timing. "
    "Use shuffle=True to reorder the items, or make a new loader after the change."
)

default_workers = usable_cores


def open_pool(job: Job, workers: int, notices: Notices) -> Pool:
    copies = [own_copy(job, (Job, Source, Transform, Stage)) for _ in range(workers + 1)]
    changes = Changes(copies.pop())  # of a copy, so that only those in place show
    return Pool([_ThreadLink(copy, changes, notices) for copy in copies], job, notices)


class _ThreadLink(Link):
    def __init__(self, job: Job, changes: Changes, notices: Notices) -> None:
        self._job, self._changes, self._notices = job, changes, notices
        self._worker: Worker | None = None
        self._thread = 0

    def call(self, request: Request) -> Block:
        self._thread = threading.get_ident()
        warn_of_new_folder(self._job.surroundings, self._notices)
        if not self._worker:
            self._worker = Worker(self._job, seeder=None)
            with self._changes.allowed():  # which shows what the source changes itself
                return self._worker.answer(request)
        if name := self._changes.first():
            self._notices.warn(_SHARED.format(name))
        return self._worker.answer(request)

    def step(self) -> int:
        return self._worker.progress.cell[0] if self._worker else IDLE

    def where(self) -> str:
        return stack_of_thread(self._thread)

    def close(self) -> None:
        self._worker = None
