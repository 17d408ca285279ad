"""What lies around the user's code in a process: its folder, variables, thread pools and standard streams."""

import contextlib
import errno
import functools
import logging
import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

_THREAD_COUNTS = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
    *("NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"),
)
_DEFAULTS = {
    # By default glibc hands large freed arrays back to the system, and every sample then pays to fault them in again.
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "PYTHONHASHSEED": "0",  # so that a set of strings has the same order in every worker
}

_FOR_A_WORKER = 16  # while it starts. It keeps six.
_SPARE = 64  # for the user's own files


class Surroundings(NamedTuple):
    """The user's process as an epoch found it, which is how a worker finds its own, however late it starts."""

    folder: str
    variables: dict[str, str]  # of the environment
    search_path: list[str]
    arguments: list[str]
    log_levels: dict[str, int]  # of the loggers that have their own, with the root's under ""

    @classmethod
    def now(cls) -> "Surroundings":
        folder, variables, _ = cls.settings_now()
        loggers = {**logging.root.manager.loggerDict, "": logging.root}
        levels = {name: one.level for name, one in loggers.items() if isinstance(one, logging.Logger) and one.level}
        return cls(folder, variables, list(sys.path), list(sys.argv), {"": logging.NOTSET} | levels)

    @staticmethod
    def settings_now() -> tuple[str, dict[str, str], int]:
        """The part that calls for new workers when it changes. The rest changes with any import."""
        folder = ""
        with contextlib.suppress(OSError):  # It may have been deleted.
            folder = os.getcwd()
        return folder, dict(os.environ), logging.root.level

    def enter(self) -> None:
        """In a worker's own process, which was started with the variables."""
        with contextlib.suppress(OSError):  # A Ray node need not have the folder.
            os.chdir(self.folder or ".")
        sys.path[:] = dict.fromkeys([*self.search_path, *sys.path])
        sys.argv = list(self.arguments)
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)


def is_single_threaded() -> bool:
    """Whether the user has left the size of BLAS thread pools to us."""
    return all(os.environ.get(name, "1") == "1" for name in _THREAD_COUNTS[:5])


def worker_variables(given: Mapping[str, str] = os.environ) -> dict[str, str]:
    defaults = dict.fromkeys(_THREAD_COUNTS, given.get("OMP_NUM_THREADS", "1")) | _DEFAULTS
    return {name: given.get(name, value) for name, value in defaults.items()} | {"CUDA_VISIBLE_DEVICES": "-1"}


def limit_opencv_threads() -> None:
    """OpenCV's builds for Windows and macOS heed OPENCV_FOR_THREADS_NUM only when told to go back to their default."""
    if hasattr(cv2 := sys.modules.get("cv2"), "setNumThreads"):
        _reset_threads_once(cv2)


@functools.cache
def _reset_threads_once(cv2: Any) -> None:
    cv2.setNumThreads(-1)


def are_prints_redirected() -> bool:
    """As in a notebook, where what a worker writes to the inherited descriptors would not be seen."""
    return sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__


def fill_standard_streams() -> None:
    """Or the next file that is opened would take a closed one's number, and whatever is printed would go into it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def make_room_for_worker() -> None:
    """Raises the soft limit on open files if it is near, as two loaders on a large machine pass the usual 1,024."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    taken = soft
    with contextlib.suppress(OSError):
        taken = len(os.listdir("/dev/fd"))
    if soft != resource.RLIM_INFINITY and taken + _SPARE > soft:
        wanted = taken + 4 * _SPARE
        soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        if taken + _FOR_A_WORKER > soft:
            raise OSError(
                errno.EMFILE,
                f"This process may have only {soft} open files, and each worker takes six. "
                "Lower workers, close other loaders, or raise the hard limit of `ulimit -n`",
            )
