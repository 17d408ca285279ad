"""Messages between the parent and a worker process: a pickle through a pipe, its large buffers through the arena."""

from collections.abc import Callable
from multiprocessing.connection import Connection

import numpy as np

from genloader.runtime.backends.arena import Region
from genloader.snapshot.pickling import Pickled
from genloader.stream.rows import aligned_empty

_PIECE = 1 << 18  # a Connection allocates the whole of a message anew for every read


def send(connection: Connection, message: Pickled, region: Region) -> None:
    body, buffers = message
    offsets = [region.place(buffer) for buffer in buffers]
    connection.send((body, region.start, region.stop, [(at, buffer.nbytes) for at, buffer in zip(offsets, buffers)]))
    for offset, buffer in zip(offsets, buffers):
        if offset is None:
            for start in range(0, buffer.nbytes, _PIECE):
                connection.send_bytes(buffer[start : start + _PIECE])


def receive(connection: Connection, claim: Callable[[list[tuple[int, int]]], list]) -> tuple[Pickled, int, int]:
    """The message, and the bounds of the sender's region. `claim` gives the buffers that lie in the arena."""
    body, start, stop, parts = connection.recv()
    piped = iter([_piped(connection, size) for offset, size in parts if offset is None])
    shared = iter(claim([part for part in parts if part[0] is not None]))
    return Pickled(body, [next(piped if offset is None else shared) for offset, _ in parts]), start, stop


def _piped(connection: Connection, size: int) -> memoryview:
    buffer = aligned_empty((size,), np.uint8).data
    for start in range(0, size, _PIECE):
        connection.recv_bytes_into(buffer, start)
    return buffer
