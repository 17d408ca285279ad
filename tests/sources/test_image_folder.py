import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from genloader.sources import ImageFolder

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)


def encoded(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def test_every_mode_comes_out_as_rgb(tmp_path, read):
    grey = PIXELS[..., 0]
    palette = Image.fromarray(grey % 2)
    palette.putpalette([255, 0, 0, 0, 0, 255])
    Image.fromarray(PIXELS).save(tmp_path / "a.PNG")
    Image.fromarray(np.dstack([PIXELS, grey])).save(tmp_path / "b.png")
    Image.fromarray(PIXELS).convert("CMYK").save(tmp_path / "c.tif")
    Image.fromarray(grey).save(tmp_path / "d.bmp")
    for name in "e.png", "f.tiff", "g.pgm":
        cv2.imwrite(str(tmp_path / name), grey.astype(np.uint16) * 257)
    palette.save(tmp_path / "h.png", transparency=b"\x10\x20")
    expected = [PIXELS] * 3 + [np.dstack([grey] * 3)] * 4 + [np.uint8([[255, 0, 0], [0, 0, 255]])[grey % 2]]
    for image, wanted in zip(read(ImageFolder(tmp_path)), expected, strict=True):
        np.testing.assert_array_equal(image, wanted, strict=True)
        assert image.flags.writeable


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied(tmp_path, write, read, format):
    exif = Image.Exif()
    exif[0x0112] = 6
    write(f"a.{format}", encoded(Image.fromarray(PIXELS), format, exif=exif, lossless=True))
    np.testing.assert_array_equal(read(ImageFolder(tmp_path))[0], np.rot90(PIXELS, -1))


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP"])
def test_a_truncated_or_empty_file_fails_alone(tmp_path, write, outcomes, format):
    data = encoded(Image.fromarray(PIXELS), format)
    for number, size in enumerate([0, 5, 20, len(data) // 2, len(data) * 9 // 10, len(data)]):
        write(f"{number}.{format}", data[:size])
    *errors, whole = outcomes(ImageFolder(tmp_path))
    assert whole.shape == PIXELS.shape
    for number, error in enumerate(errors):
        assert f"{number}.{format}" in str(error)
        assert ("truncated" if number else "empty") in str(error)


def test_valid_files_that_cannot_be_read_say_why(tmp_path, write, outcomes):
    cv2.imwrite(str(tmp_path / "a.tif"), np.ones((4, 4), np.float32))
    cv2.imwrite(str(tmp_path / "b.tif"), np.ones((4, 4, 3), np.float32), [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    write("c.HEIC", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    for error, cause in zip(outcomes(ImageFolder(tmp_path)), ["floating-point"] * 2 + ["HEIC images"], strict=True):
        assert cause in str(error)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("side", "cause"), [(16_000, "truncated"), (17_000, "limit"), (100_000, "limit")])
def test_the_size_is_checked_before_decoding(tmp_path, write, read, side, cause):
    png = encoded(Image.new("1", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    write("huge.png", png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:43])
    with pytest.raises(ValueError, match=f"huge.png.*{cause}"):
        read(ImageFolder(tmp_path))


def test_real_files_match_opencv(shared_data):
    source = ImageFolder(shared_data / "formats/images", class_names=[], dtype="uint8")
    assert len(source.items()) == 49
    for item in source.items():
        if cause := {"rgb32f_color.tiff": "floating-point", "multipage.tiff": "pages"}.get(item.path.name):
            with pytest.raises(ValueError, match=cause):
                source.sample(item, None)
            continue
        expected = cv2.imdecode(np.fromfile(item.path, np.uint8), cv2.IMREAD_COLOR)
        if expected is None and item.path.suffix == ".gif":  # OpenCV reads GIF from 4.11
            continue
        if item.path.name == "hopper_orientation_6.webp":  # OpenCV does not see this file's orientation
            flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
            expected = np.rot90(cv2.imread(str(item.path), flags), -1)
        atol = 2 if "cmyk" in item.path.name else 0
        np.testing.assert_allclose(source.sample(item, None), expected[..., ::-1].astype(int), atol=atol, err_msg=item)
