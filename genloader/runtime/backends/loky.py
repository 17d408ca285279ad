"""The one use of `joblib.externals.loky`, which joblib does not list as public.

Its processes start afresh, take an environment, and need no main guard. Its executors are not used: they restart a
worker that has grown, and hang for good if one is killed while it sends a result.
"""

import multiprocessing.resource_tracker
import signal
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess

from joblib.externals import loky
from joblib.externals.loky.backend import get_context, resource_tracker

_STARTING = threading.Lock()


def usable_cores() -> int:
    """Within this process's affinity and its container's quota."""
    return loky.cpu_count()


def start_process(target: Callable, args: tuple, env: dict[str, str]) -> BaseProcess:
    """Starts a process that is deaf to Ctrl-C from its first instruction, as this thread will then be."""
    with _STARTING:
        if hasattr(signal, "pthread_sigmask"):
            resource_tracker.ensure_running()  # first, since starting these two unblocks the signal
            multiprocessing.resource_tracker.ensure_running()
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        process = get_context("loky").Process(target=target, args=args, env=env, name="genloader")
        process.start()
    return process
