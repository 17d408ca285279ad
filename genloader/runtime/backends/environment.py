"""The environment variables and thread pools of a worker process or actor."""

import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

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
