"""Feed Keras from NumPy, SciPy and OpenCV code that runs in parallel worker processes."""

import importlib
from typing import TYPE_CHECKING, Any

from genloader.config.registry import register
from genloader.errors import ConfigError, GenloaderWarning, SignatureError, WorkerError
from genloader.keras.api import Loader, fit, predict
from genloader.loading.batches import Batches
from genloader.pipeline.draws import Rng
from genloader.pipeline.failures import Failed
from genloader.pipeline.functions import Filter, FlatMap, Map
from genloader.pipeline.mixing import mix
from genloader.pipeline.sampler import Sampler
from genloader.pipeline.source import Source
from genloader.pipeline.splitting import folds, split, subset
from genloader.pipeline.transform import Transform
from genloader.pipeline.wrapper import SourceWrapper
from genloader.spec.block import Block
from genloader.spec.field import Field
from genloader.spec.signature import Slot

if TYPE_CHECKING:
    from genloader import samplers, sources, transforms
    from genloader.caching import cache
    from genloader.serving.preprocessor import Preprocessor
    from genloader.tools.preview import preview
    from genloader.transforms.statistics import class_weights

__version__ = "2.0.0"

__all__ = [
    "Batches",
    "Block",
    "ConfigError",
    "Failed",
    "Field",
    "Filter",
    "FlatMap",
    "GenloaderWarning",
    "Loader",
    "Map",
    "Preprocessor",
    "Rng",
    "Sampler",
    "SignatureError",
    "Slot",
    "Source",
    "SourceWrapper",
    "Transform",
    "WorkerError",
    "cache",
    "class_weights",
    "fit",
    "folds",
    "mix",
    "predict",
    "preview",
    "register",
    "samplers",
    "sources",
    "split",
    "subset",
    "transforms",
]

_HOMES = {
    "Preprocessor": "serving.preprocessor",
    "cache": "caching",
    "class_weights": "transforms.statistics",
    "preview": "tools.preview",
}


def __getattr__(name: str) -> Any:
    """Imports the parts that most workers never need on first use, since every worker imports this module."""
    if name in ("samplers", "sources", "transforms"):
        return importlib.import_module(f"genloader.{name}")
    if module := _HOMES.get(name):
        return getattr(importlib.import_module(f"genloader.{module}"), name)
    raise AttributeError(f"module 'genloader' has no attribute {name!r}")
