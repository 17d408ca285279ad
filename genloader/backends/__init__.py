"""Where does a worker run? Each back end carries requests to its workers.

These are the only modules that import loky and Ray.

A back end is a module with `default_workers()` and `open_pool(job, workers, notices)`, which makes a `Pool` of its
`Link`s. Its name in `stream.options.Backend` lets users choose it.
"""

import importlib
from typing import Any

from genloader.stream.options import Options


def backend_for(options: Options) -> Any:
    """It is imported on first use, so that workers and other back ends do not pay for it."""
    return importlib.import_module(f"{__name__}.{'inline' if options.workers == 0 else options.backend}")
