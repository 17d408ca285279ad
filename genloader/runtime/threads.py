"""The engine's background threads.

TensorFlow's threads call in here too, and `current_thread()` or `join()` would register each with `threading` for good.
"""

import contextlib
import gc
import operator
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
Frames = dict[int, FrameType]  # the innermost of each thread

_THIS_THREAD = threading.local()


def start_thread(target: Callable, *args: object) -> threading.Thread:
    def run() -> None:
        _THIS_THREAD.is_ours = True
        target(*args)

    thread = threading.Thread(target=run, name="genloader", daemon=True)
    thread.start()
    return thread


def is_engine_thread() -> bool:
    return hasattr(_THIS_THREAD, "is_ours")


def wait_for(thread: threading.Thread, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while thread.is_alive() and time.monotonic() < deadline:
        time.sleep(0.001)


def read_frames(read: Callable[[Frames], T]) -> T:
    """Calls `read` with the other threads' frames, of which it must keep nothing.

    A frame that returns meanwhile leaves its variables with us. One may be a TensorFlow iterator, whose end waits for
    its thread, and that may be this thread. So a new one lets go of them.
    """
    frames = _current_frames()
    del frames[threading.get_ident()]  # which refers to `frames`, and would leave them all to the collector
    try:
        return read(frames)
    finally:
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread at exit
            start_thread(frames.clear)


def _current_frames() -> Frames:
    """Python 3.11 deadlocks if it collects garbage while it lists them (gh-106883)."""
    results: list[Any] = []
    try:  # in one call, so that no other thread can turn the collector on again in between
        results.extend(map(operator.call, (gc.isenabled, gc.disable, sys._current_frames)))
        return results[2]
    finally:
        if results and results[0]:
            gc.enable()
