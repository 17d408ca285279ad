"""`backend="threads"`: nothing is pickled, and nothing can be killed."""

import copy
import threading
import types
from typing import Any

from genloader.pipeline.source import Source
from genloader.pipeline.stage import Stage
from genloader.pipeline.transform import Transform
from genloader.runtime.backends.loky import usable_cores
from genloader.runtime.backends.stacks import stack_of_thread
from genloader.runtime.messages import Block, Job, Request
from genloader.runtime.notices import Notices
from genloader.runtime.pool import Link, Pool
from genloader.runtime.progress import IDLE
from genloader.runtime.worker import Worker

default_workers = usable_cores


def open_pool(job: Job, workers: int, notices: Notices) -> Pool:
    return Pool([_ThreadLink(_own_copy(job, {})) for _ in range(workers)], job, notices)


def _own_copy(value: Any, copies: dict[int, Any]) -> Any:
    """Shallow copies of the sources and transforms, so that what one thread's `setup()` opens is its own."""
    if type(value) in (list, tuple) and _holds_ours(value):
        return type(value)(_own_copy(part, copies) for part in value)
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, _own_copy(value.__self__, copies))
    if isinstance(value, Job | Source | Transform | Stage) and id(value) not in copies:
        copies[id(value)] = twin = copy.copy(value)
        vars(twin).update({name: _own_copy(part, copies) for name, part in vars(twin).items()})
    return copies.get(id(value), value)


def _holds_ours(values: Any) -> bool:
    first = values[0] if values else None
    return isinstance(first, Source | Transform | Stage) or (type(first) is list and _holds_ours(first))


class _ThreadLink(Link):
    def __init__(self, job: Job) -> None:
        self._job = job
        self._worker: Worker | None = None
        self._thread = 0

    def call(self, request: Request) -> Block:
        self._thread, self._worker = threading.get_ident(), self._worker or Worker(self._job, seeder=None)
        return self._worker.answer(request)

    def step(self) -> int:
        return self._worker.progress.cell[0] if self._worker else IDLE

    def where(self) -> str:
        return stack_of_thread(self._thread)

    def close(self) -> None:
        self._worker = None
