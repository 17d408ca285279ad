"""`workers=0`: the user's code runs on the source itself, in the thread that asks for a batch."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future

from threadpoolctl import ThreadpoolController

from genloader.pipeline.draws import restore_globals, save_globals, seed_globals
from genloader.runtime.backends.environment import is_single_threaded
from genloader.runtime.messages import Job, Request
from genloader.runtime.notices import Notices
from genloader.runtime.pool import Pool
from genloader.runtime.worker import Worker

_GLOBALS = threading.RLock()  # TensorFlow may read two loaders at once, and both seed np.random


class InlinePool(Pool):
    def __init__(self, job: Job, notices: Notices) -> None:
        super().__init__([], job, None, notices)
        self._worker = Worker(job, seed_globals)
        self._native = ThreadpoolController().select(user_api="blas" if is_single_threaded() else [])
        with self._as_in_a_worker():
            if failure := self._worker.setup():
                raise failure.error

    def submit(self, request: Request, reader: int, rank: tuple[int, int], worker: int | None = None) -> Future:
        future: Future = Future()
        with self._as_in_a_worker():
            future.set_result(self._worker.answer(request))
        return future

    @contextlib.contextmanager
    def _as_in_a_worker(self) -> Iterator[None]:
        """BLAS gets one thread, as it rounds differently on several, and the caller's random state is put back."""
        with _GLOBALS, self._native.limit(limits=1):
            callers = save_globals()
            try:
                yield
            finally:
                restore_globals(callers)
