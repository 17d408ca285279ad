"""The surroundings of user code in a worker process or actor."""

import io
import os
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from genloader.pipeline.import_hooks import after_import
from genloader.runtime.notices import Printed, Warned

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
_TENSORFLOW_ADVICE = (
    "The workers have imported TensorFlow, which costs each of them hundreds of MB and seconds to start. Move your "
    "Source and its functions to a module that does not import TensorFlow or Keras, or into the main script."
)


def is_single_threaded() -> bool:
    """Whether the user has left the size of BLAS thread pools to us."""
    return all(os.environ.get(name, "1") == "1" for name in _THREAD_COUNTS[:5])


def worker_variables(given: Mapping[str, str] = os.environ) -> dict[str, str]:
    defaults = dict.fromkeys(_THREAD_COUNTS, given.get("OMP_NUM_THREADS", "1")) | _DEFAULTS
    return {name: given.get(name, value) for name, value in defaults.items()} | {"CUDA_VISIBLE_DEVICES": "-1"}


def limit_opencv_threads() -> None:
    """OpenCV's builds for Windows and macOS heed OPENCV_FOR_THREADS_NUM only when told to go back to their default."""

    def limit(name: str) -> None:
        if set_threads := getattr(sys.modules.get(name), "setNumThreads", None):
            set_threads(-1)

    limit("cv2")
    after_import("cv2".__eq__, limit)


def are_prints_redirected() -> bool:
    """As in a notebook, where what a worker writes to the inherited descriptors would not be seen."""
    return sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__


class Outbox:
    """Collects a worker's warnings, and its prints if asked, to be sent with its next reply."""

    def __init__(self, takes_prints: bool) -> None:
        self._notices: list[Warned | Printed] = []
        self._has_advised = False
        warnings.showwarning = self._keep_warning
        if takes_prints:
            sys.stdout, sys.stderr = _Capture(self._notices, "stdout"), _Capture(self._notices, "stderr")
        elif isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # or a worker that is stopped would lose them

    def empty(self) -> list[Warned | Printed]:
        if "tensorflow" in sys.modules and not self._has_advised:
            self._has_advised = True
            self._notices.append(Warned(_TENSORFLOW_ADVICE))
        notices = self._notices[:]
        del self._notices[: len(notices)]
        return notices

    def _keep_warning(self, message: Any, category: Any, filename: str, lineno: int, *_: Any, **__: Any) -> None:
        self._notices.append(Warned(str(message), category, filename, lineno))


class _Capture(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, notices: list[Warned | Printed], stream: str) -> None:
        self._notices, self._stream = notices, stream

    def write(self, text: str) -> int:
        self._notices.append(Printed(text, self._stream))
        return len(text)

    def fileno(self) -> int:
        return 1 if self._stream == "stdout" else 2
