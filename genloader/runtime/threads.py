"""The engine's background threads.

TensorFlow's threads call in here too, and `current_thread()` or `join()` would register each with `threading` for good.
"""

import gc
import operator
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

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


def current_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame. Python 3.11 deadlocks if it collects garbage while it lists them (gh-106883)."""
    results: list[Any] = []
    try:  # in one call, so that no other thread can turn the collector on again in between
        results.extend(map(operator.call, (gc.isenabled, gc.disable, sys._current_frames)))
        return results[2]
    finally:
        if results and results[0]:
            gc.enable()
