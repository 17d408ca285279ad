"""Built-in sources."""

from genloader.pipeline.generators import FromGenerator
from genloader.sources.adapters.dataset import FromDataset
from genloader.sources.adapters.indexable import FromIndexable
from genloader.sources.adapters.py_dataset import FromPyDataset
from genloader.sources.arrays import Arrays
from genloader.sources.folders.audio import AudioFolder
from genloader.sources.folders.coco import Coco
from genloader.sources.folders.folder import Folder
from genloader.sources.folders.images import ImageFolder
from genloader.sources.folders.masks import MaskFolder
from genloader.sources.folders.sequences import Sequences
from genloader.sources.folders.signals import SignalFolder
from genloader.sources.folders.videos import VideoFolder
from genloader.sources.folders.voc import Voc
from genloader.sources.folders.volumes import VolumeFolder
from genloader.sources.folders.yolo import Yolo
from genloader.sources.records.csv_files import Csv
from genloader.sources.records.json_lines import JsonLines
from genloader.sources.records.lines import TextLines
from genloader.sources.records.parquet import Parquet
from genloader.sources.records.tar_shards import TarShards
from genloader.sources.records.tfrecords import TFRecords
from genloader.sources.series import TimeSeries
from genloader.sources.tables.manifest import Manifest

__all__ = [
    "Arrays",
    "AudioFolder",
    "Coco",
    "Csv",
    "Folder",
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
    "TFRecords",
    "TarShards",
    "TextLines",
    "TimeSeries",
    "VideoFolder",
    "Voc",
    "VolumeFolder",
    "Yolo",
]
