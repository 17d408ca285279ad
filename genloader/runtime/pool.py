"""Gives requests to workers, and sends them again when a worker is lost."""

import contextlib
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from genloader.errors import WorkerError, brief
from genloader.runtime.messages import Job, Read, Reply, Request
from genloader.runtime.notices import Notices
from genloader.runtime.progress import IDLE, place_and_sample, rows_in_call
from genloader.snapshot.pickling import Shipment

WARN_AFTER_S = 60.0
_TRIES = 3  # at one place, before the item is blamed
_TRIES_IF_KILLED = 8  # from outside, which is less often the item's fault
_TRIES_IN_ALL = 40

_THIS_THREAD = threading.local()


class Lost(Exception):
    """The worker is gone. `progress` is where it had got to, if that is known."""

    def __init__(self, how: str, progress: int | None, from_outside: bool) -> None:
        self.how, self.progress, self.from_outside = how, progress, from_outside


class Link:
    """One worker, as a back end reaches it. `call` and `close` run in one thread, and the rest in others."""

    def call(self, request: Request) -> Reply:
        """Starts the worker if there is none, and waits for its answer, or raises `Lost`."""
        raise NotImplementedError

    def progress(self) -> int | None:
        """The worker's progress, or None if it cannot be had."""
        raise NotImplementedError

    def where(self) -> str:
        """The calls that the worker is in, as lines of a traceback."""
        raise NotImplementedError

    def kill(self) -> None:
        """Makes `call` raise `Lost`, if that can be done."""

    def close(self) -> None:
        """Lets the worker go, if there is one."""


class _Task(NamedTuple):
    """A request that waits for a worker. The lowest rank is the most urgent, and `worker` is None if any will do."""

    rank: tuple[int, int]
    request: Request
    reader: int
    worker: int | None
    future: Future


@dataclass
class _Attempt:
    """A request that a worker is busy with, and what the watcher has seen of its progress."""

    request: Request
    stalled_s: float = 0  # since its progress was last seen to change
    progress: int | None = IDLE
    is_reported: bool = False
    timed_out: Lost | None = None


class Pool:
    """Has a thread for each link. Each takes the most urgent request that is for its own worker or for any."""

    def __init__(self, links: Sequence[Link], job: Job, notices: Notices, shipment: Shipment | None = None) -> None:
        self.size, self.shipment = len(links), shipment
        self.readers: frozenset[int] = frozenset()
        self.resources = contextlib.ExitStack()  # of the back end, freed once the workers have ended
        self._links, self._name, self._timeout_s, self._notices = links, job.name, job.timeout_s, notices
        self._tile, self._is_patient = job.tile, False
        self._reader_ids = itertools.count()
        self._tasks: list[_Task] = []
        self._held: dict[tuple[int, int], tuple[int, int]] = {}  # by worker and reader: the rank of its one open item
        self._attempts: dict[int, _Attempt] = {}
        self._lock = threading.RLock()  # as the garbage collector may close the pool from anywhere
        self._sleeping: dict[int, threading.Condition] = {}
        self._closed = threading.Event()
        self._threads = [start_thread(self._serve, number) for number in range(self.size)]
        self._watcher = start_thread(self._watch) if links else None

    @property
    def idle(self) -> int:
        """How many workers are waiting for a request, and have no open item."""
        return len(set(self._sleeping) - {worker for worker, _ in list(self._held)})

    def join(self) -> int:
        """Gives a new reader the number under which it submits requests."""
        with self._lock:
            self.readers |= {reader := next(self._reader_ids)}
        return reader

    def leave(self, reader: int) -> None:
        """Cancels the reader's waiting requests, and any that it submits later."""
        with self._lock:
            self.readers -= {reader}
            self._held = {key: rank for key, rank in self._held.items() if key[1] != reader}
            tasks, self._tasks = self._tasks, [task for task in self._tasks if task.reader != reader]
            for task in tasks:
                if task.reader == reader:
                    task.future.cancel()

    def submit(self, request: Request, reader: int, rank: tuple[int, int], worker: int | None = None) -> Future:
        future: Future = Future()
        with self._lock:
            if reader not in self.readers:
                future.cancel()
                return future
            self._tasks.append(_Task(rank, request, reader, worker, future))
            self._wake_one()
        return future

    def has_item_code_changed(self) -> bool:
        """Whether the workers have an outdated copy of code that only the items brought along."""
        return bool(self.shipment and self.shipment.has_later_code_changed())

    def end_batch(self) -> None:
        """Is called after each batch, in the thread that made its requests. A back end may override it."""

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            for reader in self.readers:
                self.leave(reader)
            while self._sleeping:
                self._sleeping.popitem()[1].notify()
        if is_engine_thread():  # which may hold what the others need in order to end
            start_thread(self._stop_workers)
        else:
            self._stop_workers()

    def _stop_workers(self) -> None:
        deadline = time.monotonic() + 1.5
        for thread in self._threads:
            while thread.is_alive() and time.monotonic() < deadline:
                for number in list(self._attempts):
                    self._links[number].kill()
                wait_for(thread, 0.05)
        if self._watcher:
            wait_for(self._watcher, 0.2)
        self.resources.close()

    def _suits(self, task: _Task, number: int) -> bool:
        """Whether the worker of this number may take the task now.

        A worker that has an open item keeps to it, unless an earlier task could otherwise never be done.
        """
        if task.worker not in (None, number):
            return False
        if (held := self._held.get((number, task.reader))) is None or not isinstance(task.request, Read):
            return True
        if task.worker == number:
            return task.rank <= held
        return all(task.rank < self._held.get((other, task.reader), task.rank) for other in range(self.size))

    def _wake_one(self) -> None:
        for number in self._sleeping:
            if any(self._suits(task, number) for task in self._tasks):
                self._sleeping.pop(number).notify()
                return

    def _next_task(self, number: int, wakeup: threading.Condition) -> _Task | None:
        with self._lock:
            while not self._closed.is_set():
                if mine := [task for task in self._tasks if self._suits(task, number)]:
                    task = min(mine, key=lambda task: task.rank)
                    self._tasks = [other for other in self._tasks if other is not task]
                    self._wake_one()  # as this thread may have been woken for another
                    return task
                self._sleeping[number] = wakeup
                wakeup.wait()
        return None

    def _note_open_item(self, number: int, task: _Task, reply: Reply) -> None:
        """Remembers which item a worker has left open, for `_suits`."""
        if isinstance(task.request, Read) and task.request.is_alone:
            with self._lock:
                self._held.pop((number, task.reader), None)
                if reply.is_open and task.reader in self.readers:
                    self._held[number, task.reader] = task.rank[0], task.rank[1] + len(reply.counts) - 1

    def _serve(self, number: int) -> None:
        wakeup = threading.Condition(self._lock)
        with contextlib.closing(self._links[number]):
            while task := self._next_task(number, wakeup):
                try:
                    task.future.set_result(self._answer(number, task))
                except BaseException as error:
                    task.future.cancel() if self._closed.is_set() else task.future.set_exception(error)
                del task  # or an idle thread would keep its rows

    def _answer(self, number: int, task: _Task) -> Reply:
        """Gets the reply to a task, and sends the request again each time that the worker is lost."""
        request = task.request
        losses: Counter[int | None] = Counter()  # by the progress at which the worker was lost
        while True:
            attempt = self._attempts[number] = _Attempt(request)
            try:
                reply = self._links[number].call(request)
                if reply.fatal:
                    self._links[number].close()  # so that the next pass tries afresh
                self._unpack(reply).worker = number
            except Lost as error:
                lost = error
            else:
                if isinstance(request, Read) and (tried := self._tried_apart(request, reply)):
                    self._clear(request, tried)
                    continue
                self._note_open_item(number, task, reply)
                return reply
            finally:
                del self._attempts[number]
            self._count_loss(task, attempt.timed_out or lost, bool(attempt.timed_out), losses)

    def _count_loss(self, task: _Task, lost: Lost, is_timeout: bool, losses: Counter[int | None]) -> None:
        """Blames the item once one place has lost enough workers, and raises if there is no item to blame."""
        losses[lost.progress] += 1
        tries = 1 if is_timeout else _TRIES_IF_KILLED if lost.from_outside else _TRIES
        how = lost.how if is_timeout else f"its worker died {losses[lost.progress]} times, {lost.how}"
        if task.reader not in self.readers:
            raise WorkerError(how)
        if lost.progress not in (None, IDLE) and losses[lost.progress] >= tries:
            self._blame(task.request, lost.progress or 0, how)
            losses.clear()
        elif losses.total() >= _TRIES_IN_ALL or (losses[lost.progress] >= _TRIES and not lost.from_outside):
            raise WorkerError(f"{self._describe(task.request, lost.progress)}: {how}")

    def _blame(self, request: Request, progress: int, how: str) -> None:
        """Marks the request so that the item fails at the next try. If several shared a call, it tries them apart."""
        place, sample = place_and_sample(progress)
        if isinstance(request, Read) and self._can_narrow(request, progress):
            if place in request.cleared:
                raise WorkerError(f"{self._describe(request, progress)}: {how}\nNone of these items does so alone.")
            request.apart |= set(range(place, place + rows_in_call(progress)))
        else:
            request.doomed[place] = sample, how

    def _can_narrow(self, request: Read, progress: int) -> bool:
        """Whether the worker was in a call for several items."""
        return request.is_tiled and rows_in_call(progress) > 1

    def _tried_apart(self, request: Read, reply: Reply) -> set[int]:
        """The places of the items that this reply has read one by one, though they must share a call.

        Their results may depend on that, so reading them apart only served to find any that kill or hang.
        """
        return {place for place in request.apart if self._tile and place < len(reply.counts)}

    def _clear(self, request: Read, tried: set[int]) -> None:
        """Lets the tried items share a call again. If none was to blame, the call may need the time of all its rows."""
        request.apart, request.cleared = request.apart - tried, request.cleared | tried
        self._is_patient |= tried.isdisjoint(request.doomed)

    def _unpack(self, reply: Reply) -> Reply:
        for notice in reply.notices:
            self._notices.add(notice)
        if reply.fatal:
            raise reply.fatal.error
        return reply

    def _describe(self, request: Request, progress: int | None) -> str:
        """Names the source and the item that a worker was at, for a message."""
        if progress is None:
            return self._name
        if progress == IDLE:
            return f"{self._name}, in setup() or as its worker started"
        if isinstance(request, Read):
            place, size = place_and_sample(progress)[0], rows_in_call(progress)
            if self._can_narrow(request, progress):
                return f"{self._name}, items {brief(request.items[place : place + size])}"
            return f"{self._name}, item {brief(request.items[place])}"
        return f"{self._name}, in a batch transform"

    def _samples_allowed(self, attempt: _Attempt) -> int:
        """A call for a block gets the time of all its rows, once trying them apart has shown that it needs that."""
        request = attempt.request
        uses_item_timeout = isinstance(request, Read) and self._tile and not (self._is_patient or request.cleared)
        return 1 if uses_item_timeout else max(1, rows_in_call(attempt.progress))

    def _watch(self) -> None:
        """Stops or reports a worker that stays at one place for too long."""
        tick, now = min(0.25, (self._timeout_s or 1) / 4), time.monotonic()
        while not self._closed.wait(tick):
            # A longer gap means that the whole job was suspended, which is no item's fault.
            before, now = now, time.monotonic()
            passed = min(now - before, 2 * tick)
            for number, attempt in list(self._attempts.items()):
                attempt.stalled_s += passed
                if attempt.is_reported or attempt.stalled_s < 1.5 * tick:
                    continue
                link = self._links[number]
                progress = link.progress()
                if self._attempts.get(number) is not attempt:
                    continue
                if progress != attempt.progress:
                    attempt.progress, attempt.stalled_s = progress, 0
                elif self._timeout_s and progress != IDLE:
                    if attempt.stalled_s > self._timeout_s * self._samples_allowed(attempt):
                        how = f"no sample came within timeout_s={self._timeout_s:g}. It was stuck in:\n{link.where()}"
                        attempt.timed_out, attempt.is_reported = Lost(how, progress, from_outside=False), True
                        link.kill()
                elif attempt.stalled_s > WARN_AFTER_S:
                    attempt.is_reported = True
                    self._notices.warn(
                        f"{self._describe(attempt.request, progress)}: no sample for {WARN_AFTER_S:g} seconds, and "
                        f"still waiting. With timeout_s, a stuck item is an error or a skip. It is in:\n{link.where()}"
                    )


def start_thread(target: Callable, *args: object) -> threading.Thread:
    """Starts a daemon thread that `is_engine_thread` knows as genloader's own."""

    def run() -> None:
        _THIS_THREAD.is_ours = True
        target(*args)

    thread = threading.Thread(target=run, name="genloader", daemon=True)
    thread.start()
    return thread


def is_engine_thread() -> bool:
    return hasattr(_THIS_THREAD, "is_ours")


def wait_for(thread: threading.Thread, seconds: float) -> None:
    """Waits for a thread to end, without `join()`.

    TensorFlow's threads call this too, and `join()` would register each of them with `threading` for good.
    """
    deadline = time.monotonic() + seconds
    while thread.is_alive() and time.monotonic() < deadline:
        time.sleep(0.001)
