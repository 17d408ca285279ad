"""AddNoise(noise=)."""

import numpy as np
import pytest
from support import epochs
from transforms.piping import Given, after, run

import genloader as gl
from genloader import transforms as T
from genloader.caching.source_key import source_key
from genloader.sources import Arrays, FromGenerator

TONE = np.sin(np.arange(50, dtype="float32"))
RAMP = np.arange(1, 81, dtype="float32")


def added(sound, noise, seed=0, **options):
    return run(sound, T.AddNoise(10, noise=noise, **options), seed=seed) - sound


def decibels(sound, noise):
    return 10 * np.log10((sound**2).mean(axis=0) / (noise**2).mean(axis=0))


@pytest.mark.parametrize("length", [80, 50, 7])
def test_a_stretch_of_the_recording_is_added_at_the_ratio(length):
    starts = set()
    for seed in range(20):
        noise = added(TONE, Arrays([RAMP[:length]], ["hum"]), seed)
        steps = np.rint(noise / np.median(np.diff(noise)))
        np.testing.assert_array_equal(steps, RAMP[:length].take(np.arange(50) + int(steps[0]) - 1, mode="wrap"))
        assert length < 50 or (np.diff(steps) == 1).all()
        assert decibels(TONE, noise) == pytest.approx(10, abs=1e-3)
        starts.add(steps[0])
    assert len(starts) == 1 if length == 50 else len(starts) > 4


def test_every_recording_and_every_sample_of_one_is_used():
    signs = FromGenerator(lambda item: [[item], [-item]], gl.Field((1,), "float32"), items=[1, 0])
    assert {np.sign(added(TONE, signs, seed)[0]) for seed in range(30)} == {-1, 0, 1}


@pytest.mark.parametrize("recording", [RAMP, RAMP[:, None], np.stack([RAMP, -RAMP], 1), RAMP.astype("int16")])
def test_each_channel_gets_the_ratio(recording):
    stereo = np.stack([TONE, TONE / 9], 1)
    np.testing.assert_allclose(decibels(stereo, added(stereo, Arrays([recording]))), 10, atol=1e-3)


def test_silence_and_no_sound_stay():
    assert not added(TONE * 0, Arrays([RAMP])).any()
    assert added(TONE[:0], Arrays([RAMP])).shape == (0,)
    assert added(np.zeros((0, 2), "float32"), Arrays([RAMP])).shape == (0, 2)


def test_unsuitable_noise_is_refused():
    def at(rate):
        return gl.Field((None,), "float32", meta={"sample_rate": rate})

    with pytest.raises(gl.SignatureError, match="sample_rate=8000"):
        after(at(8000), T.AddNoise(noise=Given(at(16000), RAMP)))
    with pytest.raises(gl.SignatureError, match="mono or has the channels"):
        after(at(8000), T.AddNoise(noise=Arrays(np.ones((1, 9, 2)))))
    with pytest.raises(TypeError, match="takes a source"):
        T.AddNoise(noise="noise/")
    with pytest.raises(ValueError, match="at least one item"):
        after(at(8000), T.AddNoise(noise=Given(at(8000))))
    for recording, cause in (RAMP[:0], "no sound"), (RAMP * np.nan, "NaN"):
        with pytest.raises(ValueError, match=f"item 0 of noise= .*{cause}"):
            added(TONE, Given(at(8000), recording))


class Hiss(gl.Source):
    signature = gl.Field((None,), "float32")

    def items(self):
        return [30, 60, 90]

    def setup(self):
        self.gain = 2

    def sample(self, item, rng):
        return rng.normal(size=item) * self.gain + np.random.rand()


def test_a_source_that_draws_and_needs_setup_gives_the_same_on_any_workers():
    noise = gl.split(Hiss().pipe(T.TimeShift()), {"a": 0.7, "b": 0.3})["a"]
    source = Arrays(np.tile(TONE, (12, 1))).pipe(T.AddNoise(noise=noise))
    first, second = epochs(source, 4, count=2, workers=0)
    assert first != second
    assert epochs(source, 4, count=2, workers=2) == [first, second]


def test_a_cache_tells_the_parts_of_a_split_apart():
    parts = gl.split(Hiss(), {"a": 0.7, "b": 0.3}).values()
    assert len({source_key(Arrays([TONE]).pipe(T.AddNoise(noise=part)), None, False) for part in parts}) == 2


def test_a_config_names_the_recordings(tmp_path):
    np.save(sounds := tmp_path / "sounds.npy", np.ones((1, 4), "float32"))
    np.save(hum := tmp_path / "hum.npy", -np.ones((1, 9), "float32"))
    step = {"type": "add_noise", "snr_db": 20, "noise": {"type": "arrays", "arrays": [str(hum)]}}
    config = {"source": {"type": "arrays", "arrays": [str(sounds)]}, "transforms": [step]}
    np.testing.assert_allclose(list(gl.Batches.from_config(config, workers=0)), [[[0.9] * 4]])
