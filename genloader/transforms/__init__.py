"""Ready-made steps for `Source.pipe` and `batch_transforms`.

Each acts on the first field of a sample unless `field=` names another, by position, by key, or by a path of both
such as `(0, "image")`. Time is the first axis, and images are (height, width) or (height, width, channels).
"""

from genloader.transforms.affine import RandomAffine, RandomRotation
from genloader.transforms.albumentations import Albumentations
from genloader.transforms.audio import PadOrTrim, RandomGain, SpecAugment, TimeShift
from genloader.transforms.batch import AppendFlipped, CutMix, MixUp
from genloader.transforms.boxes import ConvertBoxes, FilterBoxes
from genloader.transforms.crops import CenterCrop, RandomCrop, RandomResizedCrop, Resize
from genloader.transforms.decoding import DecodeAudio, DecodeImage
from genloader.transforms.dna import ReverseComplement
from genloader.transforms.features import Features
from genloader.transforms.flips import RandomFlip
from genloader.transforms.mel import MFCC, LogMel
from genloader.transforms.noise import AddNoise
from genloader.transforms.normalize import Normalize
from genloader.transforms.one_hot import OneHot
from genloader.transforms.pixels import ColorJitter, GaussianBlur, RandomErasing
from genloader.transforms.window import Window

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
    "RandomRotation",
    "Resize",
    "ReverseComplement",
    "SpecAugment",
    "TimeShift",
    "Window",
]
