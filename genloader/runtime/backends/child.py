"""The life of a worker process."""

import contextlib
import ctypes
import faulthandler
import mmap
import os
import pickle
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from genloader.pipeline.failures import Failure
from genloader.runtime.backends import shipping, wire
from genloader.runtime.backends.arena import Region
from genloader.runtime.backends.environment import Outbox
from genloader.runtime.backends.shared_file import SharedFile
from genloader.runtime.lazy_seeding import LazySeeder
from genloader.runtime.worker import Worker

_PR_SET_PDEATHSIG = 1


class Kit(NamedTuple):
    """What every worker of a pool starts with."""

    parent: int
    name: str
    job: SharedFile  # a pickle and its buffers
    job_parts: list[tuple[int, int]]
    arena: SharedFile | None
    takes_prints: bool


def serve(kit: Kit, connection: Connection, step: SharedFile, dump: SharedFile) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    _die_with(kit.parent)
    faulthandler.enable(dump.file, all_threads=False)
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR1, dump.file, all_threads=False)
        # The parent learns of our death from the pipe's end, so the user's own subprocesses must not hold it.
        os.set_inheritable(connection.fileno(), False)
        os.register_at_fork(after_in_child=connection.close)
    outbox = Outbox(kit.takes_prints)
    memory = np.frombuffer(kit.arena.map() if kit.arena else b"", np.uint8)
    worker = _started(kit, step)
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has let go
        while True:
            # Copies, since the reply is written to the same region, and an open item outlives it.
            body, buffers, *bounds = wire.receive(
                connection, lambda parts: [memory[a : a + n].copy() for a, n in parts]
            )
            region = Region(memory, *bounds)
            reply = worker if isinstance(worker, Failure) else _answer(worker, body, buffers, region, kit.name)
            wire.send(connection, *shipping.dumps((reply, outbox.empty())), region)
            del body, buffers, reply


def _started(kit: Kit, step: SharedFile) -> Worker | Failure:
    memory = memoryview(kit.job.map(mmap.ACCESS_COPY))  # shared, but for the pages that user code writes to
    body, *buffers = (memory[offset : offset + size] for offset, size in kit.job_parts)
    seeder = LazySeeder()
    try:
        worker = Worker(pickle.loads(body, buffers=buffers), seeder)
    except (Exception, SystemExit) as error:
        return Failure.of(error, f"the unpickling of {kit.name} in a worker")
    worker.progress = memoryview(step.map()).cast("q")
    return worker.setup() or worker


def _answer(worker: Worker, body: bytes, buffers: list, region: Region, name: str) -> Any:
    try:
        request = pickle.loads(body, buffers=buffers)
    except (Exception, SystemExit) as error:
        return Failure.of(error, f"the unpickling of an item of {name} in a worker")
    return worker.answer(request, region.allocate)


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
