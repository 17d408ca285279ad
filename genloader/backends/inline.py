"""`workers=0`: the user's code runs on a copy of the source, in the thread that asks for a batch."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future

from threadpoolctl import ThreadpoolController

from genloader.pipeline.seeding import GlobalSeeder, draw_from_opencv
from genloader.runtime.messages import Job, Request
from genloader.runtime.notices import Notices
from genloader.runtime.pool import Pool
from genloader.runtime.surroundings import is_single_threaded
from genloader.runtime.worker import Worker
from genloader.snapshot.copying import local_copy

_PATIENCE_S, _PATIENCE_IF_NESTED_S = 1.0, 0.02


def open_pool(job: Job, workers: int, notices: Notices) -> Pool:
    return _InlinePool(job, notices)


class _InlinePool(Pool):
    # TensorFlow may read two loaders at once, and both seed the global generators, so they take turns.
    lock, holder = threading.RLock(), None

    def __init__(self, job: Job, notices: Notices) -> None:
        super().__init__([], job, notices)
        # The generators stay the user's own, as a function may reach them too. They are put back after each request.
        self._worker = Worker(local_copy(job, shared=job.generators).value, GlobalSeeder())
        self._callers_generators = GlobalSeeder()
        self._callers_generators.hold(job.generators)
        self.resources.callback(self._worker.close)
        self._native = _controller(len(sys.modules)).select(user_api="blas" if is_single_threaded() else [])
        self._patience_s, self._requests, self._opencv = _PATIENCE_S, 0, _CallersOpenCV()

    def submit(self, request: Request, reader: int, rank: tuple[int, int], worker: int | None = None) -> Future:
        """BLAS gets one thread, as it rounds differently on several."""
        future: Future = Future()
        with self._turn(), self._native.limit(limits=1), self._callers_draws_kept():
            future.set_result(self._unpack(self._worker.answer(request)))
        return future

    def end_batch(self) -> None:
        self._opencv.settle()  # or the caller's draws would tell which batches needed a request, which is up to timing

    @contextlib.contextmanager
    def _callers_draws_kept(self) -> Iterator[None]:
        saved = self._callers_generators.save()
        self._opencv.settle()
        try:
            yield
        finally:
            self._callers_generators.restore(saved)
            self._opencv.resume()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """A holder that makes no progress may be waiting for this very loader, through a queue, so it is passed."""
        lock, before = _InlinePool.lock, _progress()
        while not (is_held := lock.acquire(timeout=self._patience_s)) and before != (before := _progress()):
            pass
        if not is_held:
            yield
            self._patience_s = _PATIENCE_IF_NESTED_S if _progress() == before else _PATIENCE_S
            return
        outer, _InlinePool.holder, self._requests = _InlinePool.holder, self, self._requests + 1  # type: ignore[assignment]
        try:
            yield
        finally:
            _InlinePool.holder = outer
            lock.release()


class _CallersOpenCV:
    """Its state cannot be read, so it goes on from a seed that is drawn from it: the same, until the caller draws."""

    _seed = _first_draw = _moves = -1

    def settle(self) -> None:
        if (found := draw_from_opencv()) != self._first_draw:
            self._moves += 1  # Seeds that followed from each other alone would soon run in a circle.
            self._seed = (found >> 1) + self._moves & 0x7FFFFFFF
            self.resume()
            self._first_draw = draw_from_opencv()
        self.resume()

    def resume(self) -> None:
        if set_seed := getattr(sys.modules.get("cv2"), "setRNGSeed", None):
            set_seed(self._seed)


@functools.lru_cache(1)
def _controller(modules: int) -> ThreadpoolController:
    """Finding the native libraries takes tens of milliseconds, and only an import brings new ones."""
    return ThreadpoolController()


def _progress() -> tuple | None:
    holder: _InlinePool | None = _InlinePool.holder
    return (id(holder), holder._requests, holder._worker.progress.cell[0]) if holder else None


def _after_fork() -> None:
    _InlinePool.lock, _InlinePool.holder = threading.RLock(), None  # as another thread may have held it


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
