"""Lets TensorFlow's threads learn of Ctrl-C, which Python cannot act on while the main thread waits for them.

Without the wake-up descriptor, Ctrl-C does nothing to `list(loader.map(f))` for as long as an item is stuck.
"""

import atexit
import contextlib
import signal
import socket
import threading
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

from genloader.runtime.threads import read_frames

T = TypeVar("T")

_sockets: list[socket.socket] = []
_count = 0


def listen() -> None:
    """Has signals reported to us, unless an event loop has asked for them."""
    if threading.current_thread() is threading.main_thread():
        if not _sockets:
            _sockets.extend(socket.socketpair())
            for end in _sockets:
                end.setblocking(False)
            atexit.register(_stop_listening)
        ours = _sockets[1].fileno()
        if (previous := signal.set_wakeup_fd(ours, warn_on_full_buffer=False)) not in (-1, ours):
            signal.set_wakeup_fd(previous)


def watch() -> Callable[[], None]:
    """A function that raises `KeyboardInterrupt` once a Ctrl-C from now on is held up."""
    before = _read_main_frame(_count_held_up)

    def check() -> None:
        if _read_main_frame(_count_held_up) > before:
            raise KeyboardInterrupt

    return check


def awaits_one_element() -> bool:
    """Whether the main thread is in an eager `next()`, and so would raise before it could use the result."""
    return _read_main_frame(lambda frame: frame is not None and frame.f_code.co_name.startswith("iterator_get_next"))


def _count_held_up(frame: FrameType | None) -> int:
    """Counts a Ctrl-C if the main thread is in the same call of TensorFlow's as before it. Others have been raised."""
    global _count
    with contextlib.suppress(OSError, IndexError):
        signals = _sockets[0].recv(4096)
        if frame and not frame.f_trace_lines and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            _count += signals.count(signal.SIGINT)
    if frame and frame.f_globals.get("__name__", "").startswith("tensorflow."):
        frame.f_trace_lines = False  # as a mark. Keeping the frame would keep its iterator.
    return _count


def _read_main_frame(read: Callable[[FrameType | None], T]) -> T:
    return read_frames(lambda frames: read(frames.get(threading.main_thread().ident or 0)))


def _stop_listening() -> None:
    signal.set_wakeup_fd(-1)
    for end in _sockets:
        end.close()
