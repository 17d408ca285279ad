"""A built-in step keeps its arguments as attributes, and assigning one does what passing it would have done."""

import inspect

import numpy as np
import pytest
from released.digests import leaves
from transforms.piping import noise, run_all

import genloader as gl
from genloader import transforms as T
from genloader.sources import Arrays

IMAGE, SOUND = noise(12, 16, 3), noise(900, dtype="float32")
OBJECTS = IMAGE, np.float32([[1, 2, 3, 4], [2, 1, 9, 8]])
MEL = {"sample_rate": 8000, "n_fft": 256, "n_mels": 16}
LEAST = {
    T.Lookup: {"vocabulary": ["a"]},
    **{kind: {"size": 8} for kind in (T.CenterCrop, T.RandomCrop, T.RandomResizedCrop, T.Resize, T.Tiles, T.Window)},
    T.ConvertBoxes: {"source": "xyxy", "target": "xywh"},
    T.LogMel: MEL,
    T.MFCC: MEL,
    T.OneHot: {"categories": "ACGT"},
    T.PadOrTrim: {"length": 8},
    T.RandomRotation: {"degrees": 5},
}
CHANGES = [
    (T.AddNoise, SOUND, {"snr_db": 3, "noise": Arrays(noise(2, 50, dtype="float32")), "p": 0}),
    (T.CenterCrop, IMAGE, {"size": 5}),
    (T.ColorJitter, IMAGE, {"brightness": 0.5, "hue": 0.2}),
    (T.ConvertBoxes, OBJECTS, {"source": "yxyx", "target": "rel_xyxy"}),
    (T.Features, SOUND, {"features": ["rms", np.ptp]}),
    (T.FilterBoxes, OBJECTS, {"min_size": 4}),
    (T.GaussianBlur, IMAGE, {"sigma": 3}),
    (T.LogMel, SOUND, {"n_mels": 8, "n_fft": 512, "window": "hamming", "fmax": 3000}),
    (T.MFCC, SOUND, {"convention": "python_speech_features", "n_mfcc": 5, "n_mels": 10, "lifter": 9}),
    (T.Normalize, IMAGE, {"mean": 0.5, "std": (0.1, 0.2, 0.3)}),
    (T.OneHot, "ACCA", {"categories": "CA", "dtype": np.uint8, "flatten": True}),
    (T.PadOrTrim, SOUND, {"length": 20, "position": "center"}),
    (T.RandomAffine, IMAGE, {"degrees": 30, "translate": 0.3, "scale": 2, "shear": [5, 20]}),
    (T.RandomCrop, IMAGE, {"size": [4, 6], "padding": 5}),
    (T.RandomErasing, IMAGE, {"p": 1}),
    (T.RandomFlip, IMAGE, {"p": 1}),
    (T.RandomGain, SOUND, {"gain_db": 20}),
    (T.RandomResizedCrop, IMAGE, {"size": 4, "scale": 0.1, "ratio": 2, "interpolation": "nearest"}),
    (T.RandomRotation, IMAGE, {"degrees": 30, "fill": 9}),
    (T.Resize, IMAGE, {"size": 5, "pad_to_aspect_ratio": True, "keep_aspect_ratio": True}),
    (T.ReverseComplement, "AAC", {"p": 0}),
    (T.SpecAugment, noise(40, 20, dtype="float32"), {"time_masks": 5, "fill": 7}),
    (T.Tiles, IMAGE, {"size": [4, 6], "overlap": 5}),
    (T.TimeShift, SOUND, {"fraction": 0.5}),
    (T.Window, SOUND, {"size": 100, "shift": 50, "horizon": 2}),
]


def contents(samples):
    return [(np.asarray(part).dtype, np.asarray(part).tolist()) for _, part in leaves(tuple(samples))]


@pytest.mark.parametrize("name", T.__all__)
def test_every_argument_is_a_public_attribute(name):
    kind = getattr(T, name)
    if kind is T.Albumentations:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
            step = kind(pytest.importorskip("albumentations").NoOp())
    else:
        step = kind(**LEAST.get(kind, {}))
    assert inspect.signature(kind.__init__).parameters.keys() - {"self"} <= vars(step).keys()


@pytest.mark.parametrize(
    ("kind", "sample", "name", "value"),
    [(kind, sample, *change) for kind, sample, changes in CHANGES for change in changes.items()],
)
def test_an_assigned_argument_acts_as_if_it_had_been_passed(kind, sample, name, value):
    arguments = LEAST.get(kind, {})
    before = run_all(sample, step := kind(**arguments))
    setattr(step, name, value)
    changed = run_all(sample, step)
    assert contents(changed) == contents(run_all(sample, kind(**arguments | {name: value})))
    assert contents(changed) != contents(before)


def test_a_bad_value_raises_when_it_is_assigned_and_the_old_one_stays():
    step = T.RandomRotation(5)
    with pytest.raises(ValueError, match=r"degrees must be \(lowest, highest\)"):
        step.degrees = 9, 1
    assert step.degrees == (-5, 5)


@pytest.mark.parametrize(
    ("step", "name", "value", "message"),
    [
        (T.PadOrTrim(8), "duration_s", 1, "either length or duration_s"),
        (T.Resize(8, keep_aspect_ratio=True), "size", (4, 6), "one number"),
        (T.MFCC(n_mfcc=20), "n_mels", 10, "more than n_mels"),
        (T.OneHot("aA"), "ignore_case", True, "must differ"),
    ],
)
def test_arguments_that_no_longer_go_together_are_refused_when_the_step_is_bound(step, name, value, message):
    setattr(step, name, value)
    with pytest.raises(ValueError, match=message):
        step.output_signature(gl.Field((8, 8), "float32"))
