"""Every transform, written as a config, on real workers."""

import numpy as np
import pytest
from transforms.piping import Given, noise

import genloader as gl
from genloader import transforms as T
from genloader.sources import Arrays

pytest.importorskip("pydantic")

LABELS = np.arange(12) % 3
PIPES = {
    "images": (
        noise(12, 20, 30, 3),
        [
            ("resize", T.Resize, {"size": [24, 28]}),
            ("random_affine", T.RandomAffine, {"degrees": [0, 9], "translate": 0.1, "scale": [0.9, 1.1]}),
            ("random_rotation", T.RandomRotation, {"degrees": 9, "fill": 3}),
            ("center_crop", T.CenterCrop, {"size": 20}),
            ("random_resized_crop", T.RandomResizedCrop, {"size": 16}),
            ("random_flip", T.RandomFlip, {"direction": "vertical", "field": [0]}),
            ("color_jitter", T.ColorJitter, {"brightness": 0.2, "hue": 0.1}),
            ("gaussian_blur", T.GaussianBlur, {"p": 0.5}),
            ("random_erasing", T.RandomErasing, {}),
        ],
        [
            ("normalize", T.Normalize, {"mean": [0.4, 0.5, 0.6], "std": 0.2}),
            ("one_hot", T.OneHot, {"categories": 3, "field": 1}),
            ("cut_mix", T.CutMix, {"p": 0.7}),
            ("mix_up", T.MixUp, {"alpha": 1}),
            ("append_flipped", T.AppendFlipped, {}),
        ],
    ),
    "sounds": (
        noise(12, 900, dtype="float32"),
        [
            ("pad_or_trim", T.PadOrTrim, {"length": 1000, "position": "random"}),
            ("random_gain", T.RandomGain, {}),
            ("add_noise", T.AddNoise, {"snr_db": [5, 9]}),
            ("time_shift", T.TimeShift, {}),
            ("mfcc", T.MFCC, {"convention": "python_speech_features", "sample_rate": 8000}),
            ("spec_augment", T.SpecAugment, {}),
        ],
        [],
    ),
    "windows": (
        noise(12, 900, dtype="float32"),
        [
            ("log_mel", T.LogMel, {"sample_rate": 8000, "n_fft": 128, "n_mels": 8, "hop_length": 64}),
            ("window", T.Window, {"size": 5, "shift": 4}),
            ("features", T.Features, {"features": ["mean", "iqr"]}),
        ],
        [],
    ),
    "dna": (
        np.array(["ACGTTn", "GGA"] * 6, object),
        [
            ("reverse_complement", T.ReverseComplement, {"p": 0.5}),
            ("one_hot", T.OneHot, {"categories": "ACGT", "unknown": "zeros"}),
        ],
        [],
    ),
}


@pytest.mark.parametrize("name", PIPES)
def test_a_config_on_workers_gives_the_bytes_of_python_in_this_process(name):
    data, steps, batch_steps = PIPES[name]
    made = [[kind(**arguments) for _, kind, arguments in part] for part in (steps, batch_steps)]
    written = [[{"type": key, **arguments} for key, _, arguments in part] for part in (steps, batch_steps)]
    config = {"source": {"type": "arrays", "arrays": [data, LABELS]}, "transforms": written[0], "batch_size": 5}
    with (
        gl.Batches(Arrays(data, LABELS).pipe(*made[0]), 5, batch_transforms=made[1], workers=0) as from_python,
        gl.Batches.from_config({**config, "batch_transforms": written[1]}, workers=2) as from_config,
    ):
        expected = list(from_python)
        assert len(expected) == len(from_config) > 0
        np.testing.assert_equal(list(from_config), expected)


def test_a_series_that_is_too_short_is_reported_from_a_worker():
    source = Given(gl.Field((None,), "int64"), [1, 2, 3], [4], [5, 6]).pipe(T.Window(2))
    with gl.Batches(source, workers=1) as batches, pytest.warns(gl.GenloaderWarning, match="a series of 1"):
        assert [batch.tolist() for batch in batches] == [[[1, 2], [5, 6]]]


def test_a_mask_goes_on_moving_with_its_image_after_one_hot_or_a_map():
    masks = np.arange(12).reshape(1, 3, 4) % 3
    marked = gl.sources.Arrays(masks[..., None].astype(np.uint8), masks).pipe(gl.transforms.RandomFlip(p=0, mask=1))
    with_channel = gl.Map(lambda x, y: (x, y[..., None]), (marked.signature[0], gl.Field((3, 4, 1), "int64")))
    for step, classes in (gl.transforms.OneHot(3, field=1), np.argmax), (with_channel, np.max):
        ((image, mask),) = gl.Batches(marked.pipe(step, gl.transforms.RandomFlip(p=1)), workers=0)
        assert classes(mask, -1).tolist() == image[..., 0].tolist() == masks[:, :, ::-1].tolist()
