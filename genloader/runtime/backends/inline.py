"""`workers=0`: the user's code runs on the source itself, in the thread that asks for a batch."""

import threading
from concurrent.futures import Future

from threadpoolctl import ThreadpoolController

from genloader.runtime.backends.environment import is_single_threaded
from genloader.runtime.messages import Job, Request
from genloader.runtime.notices import Notices
from genloader.runtime.pool import Pool
from genloader.runtime.seeding import Seeder, restore_globals, save_globals
from genloader.runtime.worker import Worker

_GLOBALS = threading.RLock()  # TensorFlow may read two loaders at once, and both seed np.random


def open_pool(job: Job, workers: int, notices: Notices) -> Pool:
    return _InlinePool(job, notices)


class _InlinePool(Pool):
    def __init__(self, job: Job, notices: Notices) -> None:
        super().__init__([], job, notices)
        self._worker = Worker(job, Seeder())
        self._native = ThreadpoolController().select(user_api="blas" if is_single_threaded() else [])

    def submit(self, request: Request, reader: int, rank: tuple[int, int], worker: int | None = None) -> Future:
        """BLAS gets one thread, as it rounds differently on several, and the caller's random state is put back."""
        future: Future = Future()
        with _GLOBALS, self._native.limit(limits=1):
            callers = save_globals()
            try:
                future.set_result(self._unpack(self._worker.answer(request)))
            finally:
                restore_globals(callers)
        return future
