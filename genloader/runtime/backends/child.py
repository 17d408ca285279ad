"""The life of a worker process."""

import contextlib
import ctypes
import faulthandler
import mmap
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np

from genloader.runtime.backends import wire
from genloader.runtime.backends.arena import Region
from genloader.runtime.backends.host import Host
from genloader.runtime.backends.lazy_seeding import LazySeeder
from genloader.runtime.backends.shared_file import SharedFile
from genloader.runtime.backends.shipping import Pickled
from genloader.runtime.descriptors import fill_standard_streams

_PR_SET_PDEATHSIG = 1


class Kit(NamedTuple):
    """What every worker of a pool starts with."""

    parent: int
    name: str
    job: SharedFile  # a pickle and its buffers
    job_parts: list[tuple[int, int]]
    arena: SharedFile | None
    variables: dict[str, str]  # of the environment
    takes_prints: bool

    def pickled_job(self) -> Pickled:
        memory = memoryview(self.job.map(mmap.ACCESS_COPY))  # shared, but for the pages that user code writes to
        body, *buffers = (memory[offset : offset + size] for offset, size in self.job_parts)
        return body, buffers


def serve(kit: Kit, connection: Connection, step: SharedFile, dump: SharedFile) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    _die_with(kit.parent)
    fill_standard_streams()
    for name in os.environ.keys() - kit.variables.keys():  # set in the parent since the first pass began
        del os.environ[name]
    faulthandler.enable(dump.file, all_threads=False)
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR1, dump.file, all_threads=False)
        # The parent learns of our death from the pipe's end, so the user's own subprocesses must not hold it.
        os.set_inheritable(connection.fileno(), False)
        os.register_at_fork(after_in_child=connection.close)
    host, progress = Host(kit.name, LazySeeder(), kit.takes_prints), memoryview(step.map()).cast("q")
    memory = np.frombuffer(kit.arena.map() if kit.arena else b"", np.uint8)
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has let go
        while True:
            # Copies, since the reply is written to the same region, and an open item outlives it.
            body, buffers, *bounds = wire.receive(
                connection, lambda parts: [memory[a : a + n].copy() for a, n in parts]
            )
            region = Region(memory, *bounds)
            wire.send(connection, *host.answer(kit.pickled_job, (body, buffers), progress, region.allocate), region)
            del body, buffers


def _die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform == "linux":
        # This works even while user code holds the GIL. It follows the thread that started us, which outlives us.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    elif sys.platform != "win32":
        threading.Thread(target=watch, daemon=True).start()
