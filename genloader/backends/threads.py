"""`backend="threads"`: each thread has a copy of the source within this process, and none can be killed."""

import dataclasses
import threading

from genloader.backends.diagnosis import stack_of_thread
from genloader.backends.loky import usable_cores
from genloader.pipeline.seeding import Seeder
from genloader.runtime.messages import Job, Reply, Request
from genloader.runtime.notices import Notices
from genloader.runtime.pool import Link, Pool
from genloader.runtime.progress import IDLE
from genloader.runtime.worker import Worker
from genloader.snapshot.copying import local_copy

default_workers = usable_cores


def open_pool(job: Job, workers: int, notices: Notices) -> Pool:
    return Pool([_ThreadLink(_own_copy(job)) for _ in range(workers)], job, notices)


def _own_copy(job: Job) -> Job:
    """A generator that is not copied, such as a module's, is shared by all threads, and so cannot be seeded."""
    copy = local_copy(dataclasses.replace(job, generators=[]))
    return dataclasses.replace(copy.value, generators=copy.generators)


class _ThreadLink(Link):
    def __init__(self, job: Job) -> None:
        self._job = job
        self._worker: Worker | None = None
        self._thread = 0

    def call(self, request: Request) -> Reply:
        self._thread = threading.get_ident()
        self._worker = worker = self._worker or Worker(self._job, Seeder())
        return worker.answer(request)

    def progress(self) -> int:
        return self._worker.progress.cell[0] if self._worker else IDLE

    def where(self) -> str:
        return stack_of_thread(self._thread)

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None
