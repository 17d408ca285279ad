"""`backend="processes"`: the parent's side of joblib's worker processes."""

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from multiprocessing.process import BaseProcess

from genloader.backends import child, shared_memory
from genloader.backends.diagnosis import describe_ending, stack_in_dump, was_killed
from genloader.backends.host import pickle_request, shipment_of
from genloader.backends.loky import start_process, usable_cores
from genloader.backends.shared_memory import Arena, SharedFile, aligned
from genloader.runtime.messages import Job, Reply, Request
from genloader.runtime.notices import Notices
from genloader.runtime.pool import Link, Lost, Pool
from genloader.runtime.progress import IDLE
from genloader.runtime.surroundings import (
    Surroundings,
    are_prints_redirected,
    fill_standard_streams,
    make_room_for_worker,
    worker_variables,
)
from genloader.snapshot.pickling import Shipment

if sys.platform == "win32":
    from genloader.backends import windows

_SLACK = 1 << 12  # in a region, for aligning each column
_starting = threading.Lock()

default_workers = usable_cores


def open_pool(job: Job, workers: int, notices: Notices) -> Pool:
    """Writes the pickled job into a file that all the workers map. They start when they are first asked."""
    shipment, (body, buffers) = shipment_of(job)
    stored, parts = SharedFile(), []
    for part in memoryview(body), *buffers:
        parts.append((stored.file.seek(aligned(stored.file.tell())), part.nbytes))
        stored.file.write(part)
    stored.file.flush()
    arena = Arena(job.memory_limit)
    surroundings = Surroundings.now()._replace(variables=dict(os.environ) | worker_variables())
    briefing = child.Briefing(job.name, parts, surroundings, are_prints_redirected())
    links = [_ProcessLink(briefing, shipment, stored, arena, number / workers) for number in range(workers)]
    pool = Pool(links, job, notices, shipment)
    pool.resources.callback(stored.close)
    pool.resources.callback(arena.close)
    return pool


class _ProcessLink(Link):
    """One worker process, which is started again whenever it is lost. `home` is where it begins in the arena."""

    def __init__(
        self, briefing: child.Briefing, shipment: Shipment, job: SharedFile, arena: Arena, home: float
    ) -> None:
        self._briefing, self._shipment, self._job, self._arena, self._home = briefing, shipment, job, arena, home
        self._process: BaseProcess | None = None
        self._progress: Sequence[int] = [IDLE]

    def call(self, request: Request) -> Reply:
        message = pickle_request(self._shipment, request)
        size = max(request.reserve, sum(aligned(buffer.nbytes) for buffer in message.buffers))
        region = self._arena.reserve(size + _SLACK, self._home)
        try:
            if not self._process:
                with _starting:
                    self._start()
                self._connection.send(self._briefing)
            shared_memory.send(self._connection, message, region)
            message, _, _ = shared_memory.receive(self._connection, functools.partial(self._arena.settle, region))
        except (EOFError, OSError):
            if not self._process:
                raise
            raise self._end() from None
        return message.load()

    def progress(self) -> int:
        return self._progress[0]

    def where(self) -> str:
        if (process := self._process) and process.pid:
            with contextlib.suppress(OSError, ValueError):
                if sys.platform == "win32":
                    self._lifeline.send_bytes(b"?")
                else:
                    os.kill(process.pid, signal.SIGUSR1)
                for _ in range(20):
                    time.sleep(0.05)
                    if dump := self._new_dump():
                        return stack_in_dump(dump)
        return stack_in_dump("")

    def kill(self) -> None:
        if (process := self._process) and process.exitcode is None and process.pid:
            with contextlib.suppress(OSError):
                os.kill(process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def close(self) -> None:
        if self._process:
            self._end()

    def _start(self) -> None:
        fill_standard_streams()
        make_room_for_worker()
        self._dump, self._dump_read, progress = SharedFile(), 0, SharedFile()
        self._connection, theirs = multiprocessing.Pipe()
        lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        variables = self._briefing.surroundings.variables
        with theirs, lifeline, progress.file:
            progress.file.write(IDLE.to_bytes(8, sys.byteorder, signed=True))
            self._progress = memoryview(progress.map()).cast("q")
            shared = child.Shared(self._job, self._arena.shared, progress, self._dump)
            if sys.platform == "win32":
                arguments = os.getpid(), windows.Handed(theirs.fileno()), shared, windows.Handed(lifeline.fileno())
                with windows.roomy_pipes():
                    self._process = start_process(child.serve, arguments, variables)
                self._windows_job = windows.Job(self._process.sentinel)
            else:
                self._process = start_process(child.serve, (os.getpid(), theirs, shared, lifeline), variables)

    def _end(self) -> Lost:
        """Lets the process end by itself if it will, so that the user's files are flushed. Says how it ended."""
        assert self._process
        self._connection.close()
        deadline = time.monotonic() + 0.5
        while (code := self._process.exitcode) is None and time.monotonic() < deadline + 1:
            if time.monotonic() > deadline:
                self.kill()
            time.sleep(0.005)
        code, progress, dump = code or 0, self._progress[0], self._new_dump()
        self._kill_its_children(self._process.pid or 0)
        self._process, self._progress = None, [IDLE]
        self._dump.close()
        self._lifeline.close()
        how = describe_ending(code) + (f", in:\n{stack_in_dump(dump)}" if dump else ".")
        return Lost(how, progress, from_outside=was_killed(code))

    def _kill_its_children(self, pid: int) -> None:
        if sys.platform == "win32":
            self._windows_job.close()
        elif pid:
            with contextlib.suppress(OSError):  # It had none.
                os.killpg(pid, signal.SIGKILL)

    def _new_dump(self) -> str:
        """The stack traces that the worker has written since this was last called."""
        self._dump.file.seek(self._dump_read)
        text = self._dump.file.read()
        self._dump_read += len(text)
        return text.decode(errors="replace")


def _after_fork() -> None:
    global _starting
    _starting = threading.Lock()  # as another thread may have held it


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
