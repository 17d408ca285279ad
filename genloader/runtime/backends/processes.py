"""`backend="processes"`: the parent's side of joblib's worker processes."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import sys
import time
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from genloader.pipeline.failures import Failure
from genloader.runtime.backends import child, shipping, wire
from genloader.runtime.backends.arena import Arena, aligned
from genloader.runtime.backends.environment import are_prints_redirected, worker_variables
from genloader.runtime.backends.loky import start_process
from genloader.runtime.backends.shared_file import SharedFile
from genloader.runtime.backends.stacks import stack_in_dump
from genloader.runtime.messages import IDLE, Block, Job, Request
from genloader.runtime.notices import Notices
from genloader.runtime.pool import Link, Lost, Pool

_SLACK = 1 << 12  # in a region, for aligning each column


def process_pool(job: Job, workers: int, timeout_s: float | None, memory_limit: int, notices: Notices) -> Pool:
    body, buffers = shipping.dump_job(job)
    stored, parts = SharedFile(), []
    for part in memoryview(body), *buffers:
        parts.append((stored.file.seek(aligned(stored.file.tell())), part.nbytes))
        stored.file.write(part)
    stored.file.flush()
    arena = Arena(memory_limit)
    kit = child.Kit(os.getpid(), job.name, stored, parts, arena.file, are_prints_redirected())
    pool = Pool(
        [_ProcessLink(kit, arena, number / workers, notices) for number in range(workers)], job, timeout_s, notices
    )
    pool.resources.callback(stored.file.close)
    pool.resources.callback(arena.close)
    return pool


class _ProcessLink(Link):
    def __init__(self, kit: child.Kit, arena: Arena, home: float, notices: Notices) -> None:
        self._kit, self._arena, self._home, self._notices = kit, arena, home, notices
        self._process: BaseProcess | None = None
        self._step_file, self._dump = SharedFile(), SharedFile()
        self._step_file.file.write(IDLE.to_bytes(8, sys.byteorder, signed=True))
        self._step = memoryview(self._step_file.map()).cast("q")
        self._dump_read = 0
        self._connection: Connection

    def call(self, request: Request) -> Block:
        body, buffers = shipping.dump_request(request)
        size = max(request.reserve, sum(aligned(buffer.nbytes) for buffer in buffers))
        region = self._arena.reserve(size + _SLACK, self._home)
        try:
            if not self._process:
                self._start()
            wire.send(self._connection, body, buffers, region)
            body, buffers, _, _ = wire.receive(self._connection, functools.partial(self._arena.settle, region))
        except (EOFError, OSError):
            if not self._process:
                raise
            raise self._autopsy() from None
        reply, notices = pickle.loads(body, buffers=buffers)
        for notice in notices:
            self._notices.add(notice)
        if isinstance(reply, Failure):
            self._end(patience_s=0.3)  # so that the next pass tries afresh
            raise reply.error
        return reply

    def step(self) -> int:
        return self._step[0]

    def where(self) -> str:
        if (process := self._process) and process.pid and sys.platform != "win32":
            with contextlib.suppress(OSError, ValueError):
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
            self._end(patience_s=0.5)
        self._step_file.file.close()
        self._dump.file.close()
        self._step = memoryview(IDLE.to_bytes(8, sys.byteorder, signed=True)).cast("q")

    def _start(self) -> None:
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            self._connection = ours
            self._process = start_process(
                child.serve, (self._kit, theirs, self._step_file, self._dump), worker_variables()
            )

    def _end(self, patience_s: float) -> int:
        """Lets the process end by itself if it will, so that the user's files are flushed. Returns its exit code."""
        assert self._process
        self._connection.close()
        deadline = time.monotonic() + patience_s
        while (code := self._process.exitcode) is None and time.monotonic() < deadline + 1:
            if time.monotonic() > deadline:
                self.kill()
            time.sleep(0.005)
        self._process = None
        return code or 0

    def _autopsy(self) -> Lost:
        code, step, dump = self._end(patience_s=0.5), self._step[0], self._new_dump()
        self._step[0] = IDLE
        name = {member.value: member.name for member in signal.Signals}.get(-code, f"signal {-code}")
        how = f"of {name}" if code < 0 else f"with exit code {code}"
        if name == "SIGKILL":
            how += ", which is what the system sends when memory runs out"
        how += f", in:\n{stack_in_dump(dump)}" if dump else "."
        return Lost(how, step, from_outside=name in ("SIGKILL", "SIGTERM"))

    def _new_dump(self) -> str:
        self._dump.file.seek(self._dump_read)
        text = self._dump.file.read()
        self._dump_read += len(text)
        return text.decode(errors="replace")
