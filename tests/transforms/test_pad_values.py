"""A step that spoils the meaning of a field's pad warns, if anything is ever padded with it."""

import numpy as np
import pytest
from transforms.piping import Given, told

import genloader as gl
from genloader import transforms as T

pytestmark = pytest.mark.filterwarnings("error::genloader.GenloaderWarning")

SOUND = gl.Field((None,), "float32", meta={"sample_rate": 8000})
TIME = np.arange(4000)
SOUNDS = [np.random.default_rng(0).normal(size=4000), np.sin(TIME / 3) * np.exp(-TIME / 500) / 20]
MEL = T.LogMel(n_mels=8, n_fft=256, hop_length=128)


def standard(x):
    return (x - x.mean()) / x.std()


def in_place(x):
    x /= 40
    return x


def halves(x):
    yield from np.array_split(standard(x), 2)


@pytest.mark.parametrize("sound", SOUNDS)
@pytest.mark.parametrize(
    "steps",
    [
        [MEL, gl.Map(standard)],
        [MEL, gl.Map(standard, field=0), T.SpecAugment()],
        [MEL, gl.Map(in_place)],
        [MEL, gl.Map(lambda x: (x - x.min()) / np.ptp(x))],
        [MEL, gl.Map(lambda rows: list(map(standard, rows)), vectorized=True)],
        [MEL, gl.FlatMap(halves)],
        [MEL, gl.Map(standard), T.PadOrTrim(50), T.Window(50)],
        [T.PadOrTrim(4000), MEL, gl.Map(standard), T.TimeShift()],
    ],
)
def test_a_map_that_rescales_a_padded_field_warns(sound, steps):
    (message,), _ = told(sound, *steps, signature=SOUND)
    assert "still padded with -100" in message
    assert "pad=0" in message


def test_decibels_that_become_power_warn():
    assert told(SOUNDS[1], MEL, gl.Map(lambda x: 1e5 * 10 ** (x / 10)), signature=SOUND)[0]


@pytest.mark.parametrize("sound", [*SOUNDS, np.zeros(4000)])
@pytest.mark.parametrize(
    "steps",
    [
        [MEL, gl.Map(lambda x: x[2:] + 3)],
        [MEL, gl.Map(lambda x: np.maximum(x, -40))],
        [MEL, gl.Map(lambda x: (x[1:] + x[:-1]) / 2)],
        [MEL, gl.Map(in_place, gl.Field((None, 8), "float32"))],
        [MEL, gl.Map(in_place), T.Window(8)],
        [MEL, gl.Map(in_place), T.Features()],
        [MEL, gl.Map(in_place), T.Resize(8)],
        [MEL, gl.Map(in_place), gl.Map(np.transpose, gl.Field((8, None), "float32"))],
        [T.PadOrTrim(4000), MEL, gl.Map(in_place)],
        [MEL, T.PadOrTrim(50), gl.Map(in_place)],
        [MEL, T.Normalize(-40, 20)],
        [MEL, T.Normalize(std=80, pad=-1.25)],
        [MEL, T.Normalize(std=80), T.Window(8)],
        [T.Normalize(std=2), gl.Map(in_place)],
    ],
)
def test_a_pad_that_still_suits_or_is_never_used_gives_no_warning(sound, steps):
    assert told(sound, *steps, signature=SOUND)[0] == []


@pytest.mark.parametrize("step", [gl.Map(in_place), T.Normalize(std=40)])
def test_a_batch_transform_rescales_the_padding_too(step):
    source = Given(SOUND, SOUNDS[0], SOUNDS[0][:999]).pipe(MEL)
    assert next(iter(gl.Batches(source, batch_transforms=[step], workers=0)))[1, -1, 0] == -2.5


def test_a_wrong_result_of_a_watched_map_gets_the_usual_error():
    with pytest.raises(gl.SignatureError, match="None"):
        told(SOUNDS[0], MEL, gl.Map(lambda x: None), signature=SOUND)


@pytest.mark.parametrize(
    ("signature", "steps"),
    [
        (SOUND, [MEL, T.Normalize(std=80)]),
        (gl.Field((None,), "float32", pad=np.nan), [T.Normalize(1, 2)]),
        (gl.Field((4000,), "float32", pad=-9), [T.Normalize(1, 2), T.TimeShift()]),
    ],
)
def test_normalize_warns_when_it_drops_a_chosen_pad(signature, steps):
    with pytest.warns(gl.GenloaderWarning, match="Normalize replaces the pad.*pad="):
        list(gl.Batches(Given(signature, *SOUNDS).pipe(*steps), workers=0))


def test_normalize_takes_the_new_pad():
    source = Given(gl.Field((None,), "int16", pad=-1), [2, 4], [6]).pipe(T.Normalize(std=2, pad=-9))
    assert next(iter(gl.Batches(source, workers=0))).tolist() == [[1, 2], [3, -9]]
    with pytest.raises(ValueError, match="pad="):
        T.Normalize(pad="none")
