import numpy as np
import pytest
from transforms.piping import after, noise, run

import genloader as gl
from genloader import transforms as T

SOUND = gl.Field((None,), "float32", meta={"sample_rate": 8000})
TONE = np.sin(np.arange(8000, dtype="float32"))


@pytest.mark.parametrize(
    ("length", "position", "expected"),
    [
        (2, "start", {(1, 2)}),
        (2, "center", {(2, 3)}),
        (2, "random", {(1, 2), (2, 3), (3, 4)}),
        (4, "random", {(1, 2, 3, 4)}),
        (6, "start", {(1, 2, 3, 4, -1, -1)}),
        (6, "center", {(-1, 1, 2, 3, 4, -1)}),
        (5, "random", {(1, 2, 3, 4, -1), (-1, 1, 2, 3, 4)}),
    ],
)
def test_pad_or_trim(length, position, expected):
    signature, transform = gl.Field((None,), "int16", pad=-1), T.PadOrTrim(length, position=position)
    assert {tuple(run([1, 2, 3, 4], transform, signature=signature, seed=seed)) for seed in range(20)} == expected


def test_the_rate_reaches_later_steps():
    steps = T.RandomGain(), T.AddNoise(), T.TimeShift(), T.PadOrTrim(duration_s=0.5)
    assert after(SOUND, *steps, T.MFCC(hop_length=100), T.SpecAugment()) == gl.Field((41, 20), "float32")
    assert run([], *steps, signature=SOUND).tolist() == [0] * 4000


def test_time_shift_goes_both_ways_and_does_not_wrap():
    shifted = {tuple(run(np.arange(1, 5), T.TimeShift(0.25), seed=seed)) for seed in range(30)}
    assert shifted == {(0, 1, 2, 3), (1, 2, 3, 4), (2, 3, 4, 0)}
    assert not run(TONE, T.TimeShift((1, 1))).any()


def test_gain_is_in_decibels():
    np.testing.assert_allclose(run(TONE, T.RandomGain((20, 20))), TONE * 10, rtol=1e-6)
    gains = [20 * np.log10(run(np.ones(1), T.RandomGain(6), seed=seed)[0]) for seed in range(50)]
    assert -6 <= min(gains) < -4 < 4 < max(gains) <= 6


def test_noise_has_the_ratio_asked_for_in_each_channel():
    stereo = np.stack([TONE, TONE / 100], axis=1)
    added = run(stereo, T.AddNoise(12)) - stereo
    np.testing.assert_allclose(20 * np.log10(stereo.std(axis=0) / added.std(axis=0)), 12, atol=0.3)


@pytest.mark.parametrize("fill", [None, -5])
def test_spec_augment_hides_whole_frames_and_bands(fill):
    spectrogram, widths = noise(50, 20, dtype="float32"), []
    for seed in range(40):
        result = run(spectrogram, T.SpecAugment(time_masks=1, frequency_masks=1, fill=fill), seed=seed)
        hidden = result != spectrogram
        frames, bands = hidden.all(axis=1), hidden.all(axis=0)
        assert (hidden == (frames[:, None] | bands)).all()
        np.testing.assert_array_equal(result, np.where(hidden, fill or spectrogram.mean(axis=0), spectrogram))
        widths.append((frames.sum(), bands.sum()))
    assert np.max(widths, axis=0).tolist() == [5, 3]


@pytest.mark.parametrize(
    ("signature", "steps", "message"),
    [
        (SOUND, [T.SpecAugment()], "after LogMel or MFCC"),
        (SOUND, [T.LogMel(), T.AddNoise()], "before LogMel or MFCC"),
        (SOUND, [T.MFCC(), T.PadOrTrim(duration_s=1)], "Give length"),
        (gl.Field((None,), "int16"), [T.RandomGain()], "a waveform of floats"),
        (gl.Field((), "string"), [T.PadOrTrim(9)], "OneHot first"),
    ],
)
def test_an_unsuitable_signature_is_refused(signature, steps, message):
    with pytest.raises(gl.SignatureError, match=message):
        after(signature, *steps)
