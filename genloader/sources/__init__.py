"""Built-in sources."""

from genloader.pipeline.generators import FromGenerator
from genloader.sources.arrays import Arrays
from genloader.sources.audio import AudioFolder
from genloader.sources.coco import Coco
from genloader.sources.dataset import FromDataset
from genloader.sources.images import ImageFolder
from genloader.sources.indexable import FromIndexable
from genloader.sources.json_lines import JsonLines
from genloader.sources.manifest import Manifest
from genloader.sources.mask_folder import MaskFolder
from genloader.sources.parquet import Parquet
from genloader.sources.py_dataset import FromPyDataset
from genloader.sources.sequences import Sequences
from genloader.sources.series import TimeSeries
from genloader.sources.signals import SignalFolder
from genloader.sources.tar_shards import TarShards
from genloader.sources.text_lines import TextLines

__all__ = [
    "Arrays",
    "AudioFolder",
    "Coco",
    "FromDataset",
    "FromGenerator",
    "FromIndexable",
    "FromPyDataset",
    "ImageFolder",
    "JsonLines",
    "Manifest",
    "MaskFolder",
    "Parquet",
    "Sequences",
    "SignalFolder",
    "TarShards",
    "TextLines",
    "TimeSeries",
]
