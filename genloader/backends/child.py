"""The life of a worker process."""

import atexit
import contextlib
import faulthandler
import functools
import gc
import mmap
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np

from genloader.backends import shared_memory
from genloader.backends.diagnosis import dump_of_thread
from genloader.backends.host import Host
from genloader.backends.lazy_seeding import LazySeeder
from genloader.backends.shared_memory import Region, SharedFile, SharedMemory
from genloader.runtime.surroundings import Surroundings, fill_standard_streams
from genloader.snapshot.pickling import Pickled
from genloader.snapshot.rebuilding import release_variables


class Briefing(NamedTuple):
    """A worker's first message. As an argument it could fill loky's pipe, where an early death hangs the parent."""

    name: str
    job_parts: list[tuple[int, int]]
    surroundings: Surroundings
    takes_prints: bool


class Shared(NamedTuple):
    """What a worker has in common with its parent."""

    job: SharedFile  # a pickle and its buffers
    arena: SharedMemory | None
    progress: SharedFile
    dump: SharedFile  # of its stack


def serve(parent: int, connection: Connection, shared: Shared, lifeline: Connection) -> None:
    """The parent holds the other end of `lifeline`. On Windows, a message on it asks for a dump of the stack."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    _end_with(parent, lifeline)
    gc.freeze()  # what has been imported so far stays for good, and going through it would hold up the exit
    atexit.register(release_variables)  # now, so that it runs after the user's own handlers
    fill_standard_streams()
    faulthandler.enable(shared.dump.file, all_threads=False)
    if sys.platform == "win32":
        arguments = lifeline, shared.dump, threading.get_ident()
        threading.Thread(target=_dump_when_asked, args=arguments, daemon=True).start()
    else:
        faulthandler.register(signal.SIGUSR1, shared.dump.file, all_threads=False)
        # The parent learns of our death from the pipe's end, so the user's own subprocesses must not hold it.
        os.set_inheritable(connection.fileno(), False)
        os.register_at_fork(after_in_child=connection.close)
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has let go
        briefing: Briefing = connection.recv()
        for name in os.environ.keys() - briefing.surroundings.variables.keys():
            del os.environ[name]  # The parent has set it since the epoch began.
        host = Host(briefing.name, briefing.surroundings, LazySeeder(), briefing.takes_prints)
        with contextlib.closing(host):
            _answer_requests(host, connection, shared, briefing.job_parts)


def _answer_requests(host: Host, connection: Connection, shared: Shared, job_parts: list[tuple[int, int]]) -> None:
    job = functools.partial(_pickled_job, shared.job, job_parts)
    progress = memoryview(shared.progress.map()).cast("q")
    memory = np.frombuffer(shared.arena.map() if shared.arena else b"", np.uint8)

    def copied(parts: list[tuple[int, int]]) -> list[np.ndarray]:
        """The reply is written to the request's region, and an open item outlives that."""
        return [memory[offset : offset + size].copy() for offset, size in parts]

    while True:
        request, *bounds = shared_memory.receive(connection, copied)
        region = Region(memory, *bounds)
        shared_memory.send(connection, host.answer(job, request, progress, region.allocate), region)
        del request


def _pickled_job(file: SharedFile, parts: list[tuple[int, int]]) -> Pickled:
    memory = memoryview(file.map(mmap.ACCESS_COPY))  # shared, but for the pages that user code writes to
    body, *buffers = (memory[offset : offset + size] for offset, size in parts)
    return Pickled(body, buffers)


def _dump_when_asked(asks: Connection, dump: SharedFile, thread: int) -> None:
    with contextlib.suppress(EOFError, OSError):
        while asks.recv_bytes():
            dump.file.write(dump_of_thread(thread).encode(errors="replace"))


def _end_with(parent: int, lifeline: Connection) -> None:
    """Has this process, and all that the user's code starts in it, end when the parent does.

    They form a process group, which the parent kills when it lets a worker go. On Windows it uses a job instead.
    """
    if sys.platform == "win32":
        return
    os.setpgid(0, 0)
    # Only the terminal's foreground group may read from it, and by some settings write to it. Others would be stopped.
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    if sys.platform == "linux":
        import fcntl

        # The kernel kills the group when the pipe's other end is closed, even while user code holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.killpg(0, signal.SIGKILL)

    # This serves other systems, and Linux if a process that the parent forked still holds the pipe.
    threading.Thread(target=watch, daemon=True).start()
