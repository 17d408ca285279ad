import io

import numpy as np
import pytest
import soundfile

from genloader.sources import AudioFolder, Manifest
from genloader.sources.folders import audio

pytestmark = pytest.mark.filterwarnings("error")

FORMATS = {
    "vorbis.ogg": {"format": "OGG"},
    "opus.opus": {"format": "OGG", "subtype": "OPUS"},
    "a.flac": {"format": "FLAC"},
    "variable.mp3": {"format": "MP3"},
    "constant.mp3": {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0.5},
    "16.wav": {"format": "WAV"},
    "8.wav": {"format": "WAV", "subtype": "PCM_U8"},
    "rf64.wav": {"format": "RF64"},
    "a.aiff": {"format": "AIFF"},
}
ID3V1, ID3V2 = b"TAG" + bytes(125), b"ID3\4\0\0\0\0\1\0" + b"\xff\xfb\x90\0" * 32


def part(name, *shape, rate=16000):
    soundfile.write(file := io.BytesIO(), np.random.default_rng(shape).normal(0, 0.1, shape), rate, **FORMATS[name])
    return file.getvalue()


@pytest.mark.parametrize("name", FORMATS)
def test_joined_parts_are_all_read(tmp_path, write, read, name):
    first = part(name, 4001)
    parts = [first, first, part(name, 3000, 2), part(name, 6000, rate=48000)]
    for number, data in enumerate(parts):
        write(f"apart/{number}{name}", data)
    apart = AudioFolder(tmp_path / "apart", 16000)
    path = write(f"joined/{name}", b"".join(parts))
    for source in AudioFolder(path.parent), Manifest(write("a.csv", f"audio\n{path}\n")):
        (found,) = read(source)
        assert len(found) == 2 * 4001 + 3000 + 2000
        np.testing.assert_array_equal(found, np.concatenate(read(apart)), strict=True)


@pytest.mark.parametrize("name", ["variable.mp3", "a.flac"])
def test_tags_are_no_parts(tmp_path, write, read, name):
    tagged = ID3V2 + part(name, 4000) + ID3V1
    write(f"one/{name}", tagged + b"APETAGEX" + np.random.default_rng(0).bytes(5000))
    write(f"two/{name}", tagged * 2)
    assert [len(sound) for sound, _ in read(AudioFolder(tmp_path))] == [4000, 8000]


def test_an_mp3_goes_on_past_the_length_that_it_states(tmp_path, write, read):
    mp3 = part("constant.mp3", 22050, rate=44100)
    write("a.mp3", mp3 + mp3[mp3.index(b"\xff\xfb", 100) :])
    assert len(read(AudioFolder(tmp_path))[0]) >= 44100


def test_an_mp3_that_changes_its_rate_midway_is_never_read_in_part(tmp_path, write, outcomes):
    parts = part("constant.mp3", 44100, rate=44100), part("constant.mp3", 48000, rate=48000)
    write("a.mp3", b"".join(mp3[mp3.index(b"\xff\xfb", 100) :] for mp3 in parts))  # None states its length.
    assert "only its start can be decoded" in str(outcomes(AudioFolder(tmp_path, 16000))[0])


@pytest.mark.parametrize("name", ["vorbis.ogg", "a.flac", "variable.mp3", "16.wav"])
def test_a_part_that_is_cut_is_an_error(tmp_path, write, read, name):
    data = part(name, 32000)
    write(name, data + data[: len(data) * 3 // 4])
    with pytest.raises(ValueError, match="truncated"):
        read(AudioFolder(tmp_path, 16000))


def test_sound_past_the_end_of_a_wav_is_refused_and_a_tag_is_not(tmp_path, write, read):
    wav = part("16.wav", 4000)
    for tail in ID3V2 * 9, b"LIST\0\4\0\0" + b"a" * 1024, bytes(4096):
        write("a.wav", wav + tail)
        assert len(read(AudioFolder(tmp_path, 16000))[0]) == 4000
    write("a.wav", wav + wav[44:])
    with pytest.raises(ValueError, match="8,000 bytes lie past the end"):
        read(AudioFolder(tmp_path, 16000))


@pytest.mark.parametrize(("whole", "samples"), [(0, 8000), (36, 8000), (4036, 8000), (8, 0)])
def test_a_wav_that_misstates_its_size_but_is_read_whole_is_not_refused(tmp_path, write, read, whole, samples):
    wav = part("16.wav", 4000)
    write("a.wav", wav[:4] + whole.to_bytes(4, "little") + wav[8:40] + samples.to_bytes(4, "little") + wav[44:])
    assert len(read(AudioFolder(tmp_path))[0]) == 4000


def test_the_limit_holds_for_the_parts_together(tmp_path, write, read, monkeypatch):
    monkeypatch.setattr(audio, "MAX_SAMPLES", 10_000)
    write("a.flac", part("a.flac", 4000) * 3)
    with pytest.raises(ValueError, match="over the limit"):
        read(AudioFolder(tmp_path))
