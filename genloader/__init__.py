"""Feed Keras from NumPy, SciPy and OpenCV code that runs in parallel worker processes."""

import importlib
from typing import TYPE_CHECKING, Any

from genloader.batches import Batches
from genloader.errors import ConfigError, GenloaderWarning, SignatureError, WorkerError
from genloader.mixing import mix
from genloader.registry import register
from genloader.signature import Field
from genloader.source import Source
from genloader.splitting import split
from genloader.tf.api import Loader, fit, predict
from genloader.transform import Filter, FlatMap, Map, Transform

if TYPE_CHECKING:
    from genloader import sources, transforms
    from genloader.caching import cache
    from genloader.previewing import preview

__version__ = "1.0.0"

__all__ = [
    "Batches",
    "ConfigError",
    "Field",
    "Filter",
    "FlatMap",
    "GenloaderWarning",
    "Loader",
    "Map",
    "SignatureError",
    "Source",
    "Transform",
    "WorkerError",
    "cache",
    "fit",
    "mix",
    "predict",
    "preview",
    "register",
    "sources",
    "split",
    "transforms",
]


def __getattr__(name: str) -> Any:
    """Imports the parts that most workers never need on first use, since every worker imports this module."""
    if name in ("sources", "transforms"):
        return importlib.import_module(f"genloader.{name}")
    if module := {"cache": "caching", "preview": "previewing"}.get(name):
        return getattr(importlib.import_module(f"genloader.{module}"), name)
    raise AttributeError(f"module 'genloader' has no attribute {name!r}")
