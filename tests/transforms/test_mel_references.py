import functools
from unittest import mock

import numpy as np
import pytest
import threadpoolctl
from hypothesis import given
from hypothesis import strategies as st
from transforms.piping import after, noise, quick, run

import genloader as gl
from genloader import transforms as T

speech_features = pytest.importorskip("python_speech_features")
soundfile = pytest.importorskip("soundfile")

pytestmark = pytest.mark.filterwarnings("ignore:n_fft=.* is too large", "ignore:The 'warn' function")

PSF = "python_speech_features"
SOUNDS = {
    "noise": noise(40_001, dtype="float32") - 0.5,
    "tone": np.sin(np.arange(6000) * 0.3).astype("float32"),
    "silence": np.zeros(1000, "float32"),
    "click": np.float32([0.5]),
}


def on_first_call(compiler):
    def with_options(*arguments, **options):
        def decorate(function):
            compiled = functools.cache(lambda: compiler(*arguments, **options)(function))
            return lambda *values, **named: compiled()(*values, **named)

        return decorate

    return with_options


@pytest.fixture(scope="module")
def librosa():
    """Left alone, its import has Numba compile ufuncs that MFCCs never use, for most of a minute when it is new."""
    librosa, numba = pytest.importorskip("librosa"), pytest.importorskip("numba")
    lazy = {"vectorize": on_first_call(numba.vectorize), "guvectorize": on_first_call(numba.guvectorize)}
    with mock.patch.multiple(numba, **lazy):
        assert librosa.feature.mfcc  # which imports it
    return librosa


def ours(sound, transform, rate):
    return run(sound, transform, signature=gl.Field(sound.shape, sound.dtype, meta={"sample_rate": rate}))


def assert_matches(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", SOUNDS)
@pytest.mark.parametrize("rate", [8000, 16000, 22050])
def test_defaults_match_librosa(name, rate, librosa):
    sound = SOUNDS[name]
    assert_matches(ours(sound, T.MFCC("librosa"), rate), librosa.feature.mfcc(y=sound, sr=rate).T)
    decibels = librosa.power_to_db(librosa.feature.melspectrogram(y=sound, sr=rate))
    assert_matches(ours(sound, T.LogMel(), rate), decibels.T)


@pytest.mark.parametrize(
    "options",
    [
        {"n_mfcc": 13, "n_mels": 40, "n_fft": 512, "hop_length": 160, "win_length": 400, "window": "hamming"},
        {"n_mels": 24, "n_fft": 401, "hop_length": 100, "win_length": 300, "fmin": 1200, "fmax": 7000},
        {"n_mels": 20, "n_fft": 512, "hop_length": 700, "win_length": 255, "fmax": 900, "lifter": 22},
    ],
)
def test_options_match_librosa(options, librosa):
    sound = SOUNDS["noise"][:7000]
    assert_matches(ours(sound, T.MFCC(**options), 16000), librosa.feature.mfcc(y=sound, sr=16000, **options).T)


@pytest.mark.parametrize("name", SOUNDS)
@pytest.mark.parametrize("rate", [8000, 11025, 16000])
@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1), ("int16", 32000)])
def test_defaults_match_python_speech_features(name, rate, dtype, scale):
    sound = (SOUNDS[name] * scale).astype(dtype)
    assert_matches(ours(sound, T.MFCC(PSF), rate), speech_features.mfcc(sound, rate))


@quick
@given(st.integers(1, 3000), st.integers(20, 600), st.integers(2, 511), st.sampled_from([0, 10]), st.floats(0, 1))
def test_options_match_python_speech_features(length, hop, frame, lifter, preemphasis):
    sound = SOUNDS["noise"][:length]
    options = {"n_mfcc": 9, "n_mels": 20, "n_fft": 511, "fmin": 50, "fmax": 3000, "window": "hamming"}
    transform = T.MFCC(PSF, hop_length=hop, win_length=frame, lifter=lifter, preemphasis=preemphasis, **options)
    expected = speech_features.mfcc(
        sound, 8000, frame / 8000, hop / 8000, 9, 20, 511, 50, 3000, preemphasis, lifter, winfunc=np.hamming
    )
    assert_matches(ours(sound, transform, 8000), expected)


@pytest.mark.parametrize("options", [{}, {"n_fft": 512}, {"n_fft": 1024, "win_length": 1103}])
def test_frames_longer_than_the_fft_are_refused(options):
    with pytest.raises(gl.SignatureError, match="Pass n_fft=2048 to use whole frames, or win_length="):
        ours(SOUNDS["noise"], T.MFCC(PSF, **options), 44100)


@pytest.mark.parametrize("rate", [22050, 44100])
def test_a_longer_fft_takes_whole_frames(rate):
    expected = speech_features.mfcc(SOUNDS["noise"], rate, nfft=2048)
    assert_matches(ours(SOUNDS["noise"], T.MFCC(PSF, n_fft=2048), rate), expected)


@pytest.mark.parametrize("rate", [22050, 44100])
def test_short_frames_give_what_the_library_makes_of_frames_that_it_cuts(rate):
    expected = speech_features.mfcc(SOUNDS["noise"], rate)
    assert_matches(ours(SOUNDS["noise"], T.MFCC(PSF, win_length=512), rate)[: len(expected)], expected)


def test_spoken_digits_match_both(shared_data, librosa):
    paths = sorted((shared_data / "audio" / "spoken_digits").glob("*/*.wav"))[::15]
    assert paths
    for path in paths:
        sound, rate = soundfile.read(path, dtype="float32")
        assert_matches(ours(sound, T.MFCC("librosa"), rate), librosa.feature.mfcc(y=sound, sr=rate).T)
        assert_matches(ours(sound, T.MFCC(PSF), rate), speech_features.mfcc(sound, rate))


def test_log_mel_is_padded_with_silence():
    tone, silence = ours(SOUNDS["tone"], T.LogMel(), 8000), ours(SOUNDS["silence"], T.LogMel(), 8000)
    field = after(gl.Field((None,), "float32"), T.LogMel(sample_rate=8000))
    assert field.pad == silence.max() < tone.min()


def test_what_cannot_be_right_is_refused():
    sound = gl.Field((None,), "float32", meta={"sample_rate": 8000})
    with pytest.raises(gl.SignatureError, match="Give sample_rate="):
        after(gl.Field((None,), "float32"), T.MFCC())
    with pytest.raises(gl.SignatureError, match="Its rate is 8000 Hz"):
        after(sound, T.MFCC(sample_rate=16000))
    with pytest.raises(gl.SignatureError, match="a mono waveform"):
        after(gl.Field((None, 2), "float32"), T.MFCC(sample_rate=8000))
    with pytest.raises(ValueError, match="fmax <= 4000"):
        after(sound, T.LogMel(fmax=8000))
    with pytest.raises(ValueError, match="NaN"):
        run([0, np.nan], T.MFCC(), signature=sound)
    with pytest.warns(gl.GenloaderWarning, match="Lower n_mels"):
        after(sound, T.LogMel(n_fft=64))


@pytest.mark.parametrize("convention", ["librosa", "python_speech_features"])
@pytest.mark.parametrize(("start", "stop"), [(0, 1), (0, 801), (79, 80), (447, 1233), (1999, 2000), (0, 0)])
def test_skipping_the_zeros_around_a_sound_changes_nothing(convention, start, stop):
    sound = np.zeros(2000)
    sound[start:stop] = np.random.default_rng(0).uniform(0.5, 1, stop - start)
    mfcc = T.MFCC(convention, n_mels=20, n_fft=256, hop_length=80, preemphasis=0, sample_rate=8000)
    # Too faint for its square to be anything but 0, and yet no zero.
    np.testing.assert_allclose(run(sound, mfcc), run(sound + 1e-200, mfcc), atol=1e-5)


@pytest.mark.parametrize("step", [T.LogMel, T.MFCC])
def test_the_bits_do_not_depend_on_the_number_of_blas_threads(step):
    """A worker has one thread, while `workers=0` and a `Preprocessor` have as many as the program does."""
    results = []
    for threads in 1, 2, 5:
        with threadpoolctl.threadpool_limits(threads):
            results.append(ours(SOUNDS["noise"], step(n_mels=40, n_fft=256, hop_length=80), 8000).tobytes())
    assert len(set(results)) == 1
