import io
import shutil
import struct
import sys
import warnings

import numpy as np
import pytest
import soundfile
from scipy.io import wavfile

from genloader.sources import AudioFolder


def tone(rate, seconds=1):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)


def encoded(sound, rate, format, **options):
    file = io.BytesIO()
    soundfile.write(file, sound, rate, format=format, **options)
    return file.getvalue()


@pytest.mark.parametrize(("format", "atol"), [("WAV", 1e-4), ("FLAC", 1e-4), ("OGG", 0.02), ("MP3", 0.02)])
def test_channels_are_averaged(tmp_path, write, read, format, atol):
    write(f"yes/größe.{format}", encoded(np.c_[tone(16000), tone(16000) / 2], 16000, format))
    source = AudioFolder(tmp_path)
    [(audio, label)] = read(source)
    assert (audio.dtype, audio.shape, label) == (np.float32, (16000,), 0)
    np.testing.assert_allclose(audio[1000:-1000], 0.75 * tone(16000)[1000:-1000], atol=atol)
    assert source.signature[0].meta["sample_rate"] == source.sample_rate == 16000


def test_mixed_rates_are_refused_or_resampled(tmp_path, write, read):
    write("a.wav", encoded(tone(8000), 8000, "WAV"))
    write("b.wav", encoded(tone(44100), 44100, "WAV"))
    with pytest.raises(ValueError, match=r"a.wav' is at 8000 Hz and .*b.wav' is at 44100 Hz.*sample_rate="):
        AudioFolder(tmp_path)
    for audio in read(AudioFolder(tmp_path, 16000)):
        np.testing.assert_allclose(audio[200:-200], tone(16000)[200:-200], atol=1e-3)


@pytest.mark.parametrize("rate", [0, -1, 16000.5, "16000", True])
def test_a_bad_rate_is_refused(tmp_path, write, rate):
    write("a.wav", encoded(tone(8000), 8000, "WAV"))
    with pytest.raises(ValueError, match="sample_rate must be a whole number"):
        AudioFolder(tmp_path, rate)


@pytest.mark.parametrize("format", ["WAV", "RF64", "AIFF", "FLAC", "OGG", "MP3"])
def test_a_truncated_or_empty_file_fails_alone(tmp_path, write, outcomes, format):
    data = encoded(np.random.default_rng(0).uniform(-0.5, 0.5, 48000), 16000, format)
    suffix = format.replace("RF64", "wav")
    for number, size in enumerate([0, 10, len(data) // 2, len(data) * 95 // 100, len(data)]):
        write(f"{number}.{suffix}", data[:size])
    *errors, whole = outcomes(AudioFolder(tmp_path))
    assert whole.shape == (48000,)
    for number, error in enumerate(errors):
        assert f"{number}.{suffix}" in str(error)
        assert ("truncated" if number else "empty") in str(error)


@pytest.mark.parametrize("size", [0xFFFFFFFF, 0x7FFFF000])
def test_a_wav_written_to_a_pipe_is_not_taken_for_truncated(tmp_path, write, read, size):
    wav, unknown = encoded(tone(8000), 8000, "WAV"), struct.pack("<I", size)
    write("a.wav", wav[:4] + unknown + wav[8:40] + unknown + wav[44:])
    np.testing.assert_allclose(read(AudioFolder(tmp_path))[0], tone(8000), atol=1e-4)


@pytest.mark.parametrize("rate", [44100, 48000])
def test_an_mp3_without_its_length_is_never_read_in_part(tmp_path, write, outcomes, rate):
    sound = np.r_[np.random.default_rng(0).uniform(-0.5, 0.5, 44100), np.zeros(3 * 44100)]
    for mode in "CONSTANT", "VARIABLE":
        mp3 = encoded(sound, rate, "MP3", bitrate_mode=mode, compression_level=0.5)
        write(f"{mode}.mp3", mp3[mp3.index(b"\xff\xfb", 100) :])  # all but the first frame, which gives the length
    constant, variable = outcomes(AudioFolder(tmp_path))
    assert len(constant) >= len(sound)
    assert "variable bit rate" in str(variable)


def test_valid_files_that_cannot_be_read_say_why(tmp_path, write, outcomes):
    write("a.wav", encoded(np.zeros(0), 44100, "WAV"))
    write("b.m4a", b"\0\0\0\x20ftypM4A " + bytes(100))
    write("c.wav", encoded(tone(8000), 8000, "WAV"))
    empty, m4a, _ = outcomes(AudioFolder(tmp_path))
    assert "no samples" in str(empty)
    assert "Convert them to WAV" in str(m4a)


def test_the_size_is_checked_before_decoding_and_resampling(tmp_path, write, outcomes):
    flac = encoded(tone(16000), 16000, "FLAC")
    write("a.flac", flac[:22] + struct.pack(">I", 2**31) + flac[26:])
    write("b.wav", encoded(np.zeros(100_000), 1, "WAV"))
    assert all("over the limit" in str(error) for error in outcomes(AudioFolder(tmp_path, 16000)))


def test_a_missing_extra_gives_the_command(tmp_path, write, monkeypatch):
    write("a.wav", encoded(tone(8000), 8000, "WAV"))
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(ImportError, match=r"pip install .*\[audio\]"):
        AudioFolder(tmp_path, 8000)


def test_real_files_match_scipy(shared_data, tmp_path):
    pytest.importorskip("scipy", "1.14")  # for RF64
    paths = sorted((shared_data / "formats/audio").glob("*/*.*"))
    compared = 0
    for number, path in enumerate(paths):
        folder = tmp_path / str(number)
        folder.mkdir()
        shutil.copy(path, folder)
        if path.name == "test1_empty.wav":
            with pytest.raises(ValueError, match="no samples"):
                AudioFolder(folder)
            continue
        source = AudioFolder(folder)
        audio = source.sample(source.items()[0], None)
        assert len(audio) and np.isfinite(audio).all()
        if path.suffix != ".wav" or "adpcm" in path.name or "mulaw" in path.name:  # SciPy reads only PCM and floats
            continue
        with warnings.catch_warnings(action="ignore", category=wavfile.WavFileWarning):
            rate, data = wavfile.read(path)
        scale = 1 if data.dtype.kind == "f" else 2 ** (8 * data.itemsize - 1)
        expected = (data.astype(float) - (128 if data.dtype == np.uint8 else 0)) / scale
        assert source.sample_rate == rate
        np.testing.assert_allclose(audio, expected.reshape(len(data), -1).mean(axis=1), atol=1e-6, err_msg=path.name)
        compared += 1
    assert (len(paths), compared) == (24, 15)


@pytest.mark.parametrize("tag_bytes", [0, 5, 40_000])
@pytest.mark.parametrize("frames", [100, 30_000])
def test_a_wav_gives_its_exact_samples_whatever_chunks_surround_them(tmp_path, write, read, tag_bytes, frames):
    samples = np.random.default_rng(0).integers(-(2**15), 2**15, frames, "int16")
    wav, tag = encoded(samples, 8000, "WAV"), b"JUNK" + struct.pack("<I", tag_bytes) + bytes(tag_bytes + tag_bytes % 2)
    content = wav[8:36] + tag + wav[36:] + tag
    write("a.wav", b"RIFF" + struct.pack("<I", len(content)) + content)
    np.testing.assert_array_equal(read(AudioFolder(tmp_path))[0], samples / 2**15)
