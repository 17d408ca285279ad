"""The engine's background threads.

TensorFlow's threads call in here too, and `current_thread()` or `join()` would register each with `threading` for good.
"""

import threading
import time
from collections.abc import Callable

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
