"""The quick ways to read a JPEG and a WAV give what the general ones do."""

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageOps

from genloader.sources import AudioFolder, ImageFolder

PIXELS = np.random.default_rng(0).integers(0, 256, (131, 203, 3), "uint8")


def only(source):
    return source.sample(source.items()[0], None)


def save(folder, mode="RGB", orientation=1, **options):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(PIXELS).convert(mode).save(folder / "a.jpg", exif=exif if orientation != 1 else b"", **options)
    return folder / "a.jpg"


@pytest.mark.parametrize(
    "options",
    [
        *({"subsampling": n} for n in range(3)),
        *({"mode": mode} for mode in ("L", "CMYK")),
        {"progressive": True},
        {"keep_rgb": True},
        {"orientation": 6},
        {"orientation": 0},
        {"xmp": b'<x tiff:Orientation="3"/>'},
    ],
)
@pytest.mark.parametrize(("min_size", "scale"), [(None, 1), (500, 1), (67, 1), (66, 2), (33, 4), (17, 8), (1, 8)])
def test_a_jpeg_has_pillows_pixels_at_the_smallest_scale_that_is_large_enough(options, min_size, scale, tmp_path):
    with Image.open(save(tmp_path, **options)) as image:
        image.draft(None, (203 // scale, 131 // scale))
        expected = np.array(ImageOps.exif_transpose(image).convert("RGB"))
    assert min(expected.shape[:2]) == -(-131 // scale)
    np.testing.assert_array_equal(only(ImageFolder(tmp_path, min_size=min_size)), expected)


def test_real_photos_have_pillows_pixels(shared_data):
    source = ImageFolder(shared_data / "images" / "photos")
    for item in source.items():
        with Image.open(item.path) as image:
            np.testing.assert_array_equal(source.sample(item, None)[0], ImageOps.exif_transpose(image).convert("RGB"))


@pytest.mark.parametrize("min_size", [None, 20])
def test_a_cut_jpeg_is_still_refused(min_size, tmp_path):
    path = save(tmp_path)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(ValueError, match="truncated"):
        only(ImageFolder(tmp_path, min_size=min_size))


def test_min_size_leaves_other_formats_and_a_subclasss_names_alone(tmp_path):
    class Mine(ImageFolder):
        min_size = _min_size = 8

    save(tmp_path)
    assert only(Mine(tmp_path)).shape == PIXELS.shape
    Image.fromarray(PIXELS).save(tmp_path / "0.png")
    assert only(ImageFolder(tmp_path, min_size=8)).shape == PIXELS.shape


@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize("options", [{}, {"subtype": "PCM_24"}, {"format": "WAVEX"}, {"endian": "BIG"}])
def test_a_wav_has_libsndfiles_samples(channels, options, tmp_path):
    sound = np.random.default_rng(0).integers(-(2**15), 2**15, (500, channels), "int16")
    soundfile.write(tmp_path / "a.wav", sound, 8000, **options)
    found = only(AudioFolder(tmp_path))
    assert (found.dtype, found.flags.writeable) == (np.float32, True)
    np.testing.assert_array_equal(found, soundfile.read(tmp_path / "a.wav", dtype="float32", always_2d=True)[0].mean(1))
