"""Feed Keras from NumPy, SciPy and OpenCV code that runs in parallel worker processes."""

from genloader.errors import ConfigError, GenloaderWarning, SignatureError, WorkerError
from genloader.registry import register
from genloader.signature import Field
from genloader.source import Source
from genloader.transform import Filter, FlatMap, Map, Transform

__version__ = "1.0.0"

__all__ = [
    "ConfigError",
    "Field",
    "Filter",
    "FlatMap",
    "GenloaderWarning",
    "Map",
    "SignatureError",
    "Source",
    "Transform",
    "WorkerError",
    "register",
]
