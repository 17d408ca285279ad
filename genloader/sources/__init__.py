"""Built-in sources."""

from genloader.pipeline.generators import FromGenerator
from genloader.sources.arrays import Arrays
from genloader.sources.audio import AudioFolder
from genloader.sources.dataset import FromDataset
from genloader.sources.images import ImageFolder
from genloader.sources.manifest import Manifest
from genloader.sources.sequences import Sequences
from genloader.sources.series import TimeSeries
from genloader.sources.signals import SignalFolder

__all__ = [
    "Arrays",
    "AudioFolder",
    "FromDataset",
    "FromGenerator",
    "ImageFolder",
    "Manifest",
    "Sequences",
    "SignalFolder",
    "TimeSeries",
]
