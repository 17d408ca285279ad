"""The one use of `joblib.externals.loky`, which joblib does not list as public.

Its processes start afresh, take an environment, and need no main guard. Its executors are not used: they restart a
worker that has grown, and hang for good if one is killed while it sends a result.
"""

import contextlib
import io
import multiprocessing.resource_tracker
import signal
import sys
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess

from joblib.externals import loky
from joblib.externals.loky.backend import get_context, resource_tracker


def usable_cores() -> int:
    """Within this process's affinity and its container's quota."""
    return loky.cpu_count()


def start_process(target: Callable, args: tuple, env: dict[str, str]) -> BaseProcess:
    """Starts a process that is deaf to Ctrl-C from its first instruction, as this thread will then be."""
    if hasattr(signal, "pthread_sigmask"):
        resource_tracker.ensure_running()  # first, since starting these two unblocks the signal
        multiprocessing.resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    with _as_loky_expects():
        process = get_context("loky").Process(target=target, args=args, env=_UnsentDict(env), name="genloader")
        process.start()
    return process


class _UnsentList(list[str]):
    """loky writes `sys.argv` to the new process's pipe, and waits for ever if that fills it and nobody reads."""

    def __reduce__(self) -> tuple:
        return list, (["genloader"],)


class _UnsentDict(dict[str, str]):
    """The same holds for the environment's variables. A worker gets both with its first message instead."""

    def __reduce__(self) -> tuple:
        return dict, ()


@contextlib.contextmanager
def _as_loky_expects() -> Iterator[None]:
    """It flushes the standard streams, and refuses a daemonic parent lest the children outlive it. Workers never do."""
    parent = multiprocessing.current_process()
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, parent, "daemon", parent.daemon)
        parent.daemon = False
        undo.callback(setattr, sys, "argv", sys.argv)
        sys.argv = _UnsentList(sys.argv)
        for stream, redirect in (sys.stdout, contextlib.redirect_stdout), (sys.stderr, contextlib.redirect_stderr):
            if stream is None or getattr(stream, "closed", False):
                undo.enter_context(redirect(io.StringIO()))
        yield
