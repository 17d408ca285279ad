"""The life of a worker process."""

import atexit
import contextlib
import ctypes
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

from genloader.runtime.backends import wire
from genloader.runtime.backends.arena import Region
from genloader.runtime.backends.host import Host
from genloader.runtime.backends.lazy_seeding import LazySeeder
from genloader.runtime.backends.open_files import save_open_files
from genloader.runtime.backends.shared_file import SharedFile, SharedMemory
from genloader.runtime.backends.shipping import Pickled
from genloader.runtime.backends.stacks import dump_of_thread
from genloader.runtime.descriptors import fill_standard_streams

_PR_SET_PDEATHSIG = 1


class Kit(NamedTuple):
    """A worker's first message. As an argument it could fill loky's pipe, where an early death hangs the parent."""

    name: str
    job_parts: list[tuple[int, int]]
    variables: dict[str, str]  # of the environment
    takes_prints: bool


class Shared(NamedTuple):
    """What a worker has in common with its parent."""

    job: SharedFile  # a pickle and its buffers
    arena: SharedMemory | None
    step: SharedFile
    dump: SharedFile  # of its stack


def serve(parent: int, connection: Connection, shared: Shared, asks: Connection | None) -> None:
    """A message on `asks` stands for SIGUSR1, on Windows."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    _die_with(parent)
    gc.freeze()  # what has been imported so far stays for good, and going through it would hold up the exit
    atexit.register(save_open_files)  # now, so that it runs after the user's own
    fill_standard_streams()
    faulthandler.enable(shared.dump.file, all_threads=False)
    if sys.platform == "win32":
        threading.Thread(target=_dump_when_asked, args=(asks, shared.dump, threading.get_ident()), daemon=True).start()
    else:
        faulthandler.register(signal.SIGUSR1, shared.dump.file, all_threads=False)
        # The parent learns of our death from the pipe's end, so the user's own subprocesses must not hold it.
        os.set_inheritable(connection.fileno(), False)
        os.register_at_fork(after_in_child=connection.close)
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has let go
        kit: Kit = connection.recv()
        for name in os.environ.keys() - kit.variables.keys():  # set in the parent since the first pass began
            del os.environ[name]
        job = functools.partial(_pickled_job, shared.job, kit.job_parts)
        host, progress = Host(kit.name, LazySeeder(), kit.takes_prints), memoryview(shared.step.map()).cast("q")
        memory = np.frombuffer(shared.arena.map() if shared.arena else b"", np.uint8)
        while True:
            # Copies, since the reply is written to the same region, and an open item outlives it.
            body, buffers, *bounds = wire.receive(
                connection, lambda parts: [memory[a : a + n].copy() for a, n in parts]
            )
            region = Region(memory, *bounds)
            wire.send(connection, *host.answer(job, (body, buffers), progress, region.allocate), region)
            del body, buffers


def _pickled_job(file: SharedFile, parts: list[tuple[int, int]]) -> Pickled:
    memory = memoryview(file.map(mmap.ACCESS_COPY))  # shared, but for the pages that user code writes to
    body, *buffers = (memory[offset : offset + size] for offset, size in parts)
    return body, buffers


def _dump_when_asked(asks: Connection, dump: SharedFile, thread: int) -> None:
    with contextlib.suppress(EOFError, OSError):
        while asks.recv_bytes():
            dump.file.write(dump_of_thread(thread).encode(errors="replace"))


def _die_with(parent: int) -> None:
    """On Windows the parent sees to it."""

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
