"""A worker in a process of its own, wherever that is: pickles come in, and pickles go out."""

import contextlib
import functools
import pickle
from collections.abc import Callable
from typing import Any

from genloader.pipeline.failures import Failure
from genloader.pipeline.global_generators import GlobalGenerators
from genloader.runtime.backends import shipping, stand_ins
from genloader.runtime.backends.environment import Outbox, limit_opencv_threads
from genloader.runtime.backends.shipping import Pickled
from genloader.runtime.messages import Block
from genloader.runtime.worker import Worker
from genloader.spec.block import Allocate


class Host:
    def __init__(self, name: str, seeder: GlobalGenerators, takes_prints: bool) -> None:
        self._name, self._seeder, self._outbox = name, seeder, Outbox(takes_prints)
        self._worker: Worker | None = None
        limit_opencv_threads()

    def answer(self, job: Callable[[], Pickled], request: Pickled, progress: Any, allocate: Allocate) -> Pickled:
        """The job is fetched for the first request only."""
        what, pickled = self._name, None if self._worker else job()
        try:
            if pickled:
                self._worker = stand_ins.with_imports_put_off(functools.partial(self._worker_for, pickled))
            assert self._worker
            what = f"an item of {what}"
            asked = pickle.loads(request[0], buffers=request[1])
        except (Exception, SystemExit) as error:
            block = Block(fatal=Failure.of(error, f"the unpickling of {what} in a worker"))
        else:
            self._worker.progress.cell = progress
            block = self._worker.answer(asked, allocate)
            if any(stand_ins.may_explain(failure.error) for failure in block.every_failure()):
                self._worker.close()
                with contextlib.suppress(ImportError):  # as on a node without them, where the first error stands
                    stand_ins.import_now()
                return self.answer(job, request, progress, allocate)
        block.notices = self._outbox.empty()
        return shipping.dumps(block)

    def _worker_for(self, job: Pickled) -> Worker:
        return Worker(pickle.loads(job[0], buffers=job[1])[1], self._seeder)
