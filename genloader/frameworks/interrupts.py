"""Lets TensorFlow's threads learn of Ctrl-C, which Python cannot act on while the main thread waits for them."""

import atexit
import contextlib
import signal
import socket
import sys
import threading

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


def count() -> int:
    """How many times Ctrl-C has come while it meant `KeyboardInterrupt`."""
    global _count
    with contextlib.suppress(OSError, IndexError):
        signals = _sockets[0].recv(4096)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            _count += signals.count(signal.SIGINT)
    return _count


def awaits_one_element() -> bool:
    """Whether the main thread is in an eager `next()`, and so would raise before it could use the result."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is not None and frame.f_code.co_name.startswith("iterator_get_next")


def _stop_listening() -> None:
    signal.set_wakeup_fd(-1)
    for end in _sockets:
        end.close()
