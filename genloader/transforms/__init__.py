"""Ready-made steps for `Source.pipe` and `batch_transforms`.

Each acts on the first field of a sample unless `field=` names another, by position, by key, or by a path of both
such as `(0, "image")`. Time is the first axis, and images are (height, width) or (height, width, channels).
The image steps also take a field whose meta has the `kind` `"video"` or `"volume"`, with frames or depth first.

A step keeps each argument in an attribute of the same name, which takes whatever the constructor takes.
"""

from genloader.transforms.audio.augmentation import AddNoise, RandomGain, SpecAugment
from genloader.transforms.audio.mel import MFCC, LogMel
from genloader.transforms.categories import Lookup, OneHot
from genloader.transforms.decoding import DecodeAudio, DecodeImage
from genloader.transforms.image.albumentations import Albumentations
from genloader.transforms.image.boxes import ConvertBoxes, FilterBoxes
from genloader.transforms.image.crops import CenterCrop, RandomCrop, RandomResizedCrop, Resize
from genloader.transforms.image.pixels import ColorJitter, GaussianBlur, RandomErasing
from genloader.transforms.image.tiles import Tiles
from genloader.transforms.image.warps import AppendFlipped, RandomAffine, RandomFlip, RandomRot90, RandomRotation
from genloader.transforms.mixup import CutMix, MixUp
from genloader.transforms.normalize import Normalize
from genloader.transforms.series.features import Features
from genloader.transforms.series.shifts import PadOrTrim, ReverseComplement, TimeShift
from genloader.transforms.series.window import Window

__all__ = [
    "MFCC",
    "AddNoise",
    "Albumentations",
    "AppendFlipped",
    "CenterCrop",
    "ColorJitter",
    "ConvertBoxes",
    "CutMix",
    "DecodeAudio",
    "DecodeImage",
    "Features",
    "FilterBoxes",
    "GaussianBlur",
    "LogMel",
    "Lookup",
    "MixUp",
    "Normalize",
    "OneHot",
    "PadOrTrim",
    "RandomAffine",
    "RandomCrop",
    "RandomErasing",
    "RandomFlip",
    "RandomGain",
    "RandomResizedCrop",
    "RandomRot90",
    "RandomRotation",
    "Resize",
    "ReverseComplement",
    "SpecAugment",
    "Tiles",
    "TimeShift",
    "Window",
]
