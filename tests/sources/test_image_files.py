"""Masks of every depth, and images whose metadata or layout is unusual."""

import io
import itertools
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from genloader.sources import ImageFolder, Manifest

pytestmark = pytest.mark.filterwarnings("error")

MASK = np.uint8([[0, 1, 2, 3, 0, 1, 2, 3], [3, 3, 0, 0, 1, 1, 2, 0]])
DEEP = MASK.astype("uint16") * 301
PIXELS = np.zeros((16, 32, 3), "uint8")
PIXELS[:8, :8] = 255


def saved(pixels, format, palette=None, **options):
    image = Image.fromarray(pixels)
    if palette:
        image.putpalette(palette)
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def packed(values, bits):
    return np.packbits(np.unpackbits(values[..., None], axis=-1)[..., -bits:].reshape(len(values), -1), axis=1)


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png(rows, bits, colours, extra=b""):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 2, bits, colours, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + extra + pixels + chunk(b"IEND", b"")


def directory(*tags):
    """TIFF's list of tags, of which EXIF is made too. Each is a number, a type, a count and four bytes."""
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(struct.pack("<HHI4s", *t) for t in tags) + bytes(4)


def short(tag, *values):
    return tag, 3, len(values), struct.pack(f"<{len(values)}H", *values)


def tiff(rows, bits, photometric=1, *more):
    tags = [short(256, 8), short(257, 2), short(258, bits), short(262, photometric), short(273, 200), *more]
    return directory(*sorted([*tags, short(279, rows.nbytes)])).ljust(200, b"\0") + rows.tobytes()


def planar_tiff(planes):
    tags = short(256, 8), short(257, 2), short(258, 16), short(262, 2), (273, 3, 3, struct.pack("<I", 180))
    start = directory(*tags, short(277, 3), short(284, 2)).ljust(180, b"\0") + struct.pack("<3H", 200, 232, 264)
    return start.ljust(200, b"\0") + planes.astype("<u2").tobytes()


def bmp(rows, bits, palette=b""):
    header = struct.pack("<IiiHH5I4x", 40, 8, -2, 1, bits, 0, 0, 0, 0, len(palette) // 4) + palette
    return b"BM" + struct.pack("<I4xI", 0, 14 + len(header)) + header + rows.tobytes()


def thrice(values):
    return np.dstack([values] * 3)


BLACK_AND_WHITE = [0, 0, 0, 255, 255, 255]
RESCALED = {
    "2 bits.png": (png(packed(MASK, 2), 2, 0), MASK),
    "4 bits.png": (png(packed(MASK, 4), 4, 0), MASK),
    "16 bits thrice.png": (png(thrice(DEEP).astype(">u2"), 16, 2), DEEP),
    "16 bits and alpha.png": (png(np.dstack([DEEP, DEEP * 0 + 9]).astype(">u2"), 16, 4), DEEP),
    "16 bits turned.png": (
        png(thrice(DEEP).astype(">u2"), 16, 2, chunk(b"eXIf", directory(short(274, 6)))),
        np.rot90(DEEP, -1),
    ),
    "2 bits.tif": (tiff(packed(MASK, 2), 2), MASK),
    "4 bits, white is zero.tif": (tiff(packed(MASK, 4), 4, 0), MASK),
    "1 bit, white is zero.tif": (tiff(packed(MASK % 2, 1), 1, 0), MASK % 2),
    "white is zero.tif": (tiff(MASK, 8, 0), MASK),
    "signed.tif": (tiff(MASK.astype("int8") - 1, 8, 1, short(339, 2)), MASK.astype(int) - 1),
    "16 bits thrice.tif": (cv2.imencode(".tif", thrice(DEEP))[1].tobytes(), DEEP),
    "up to 3.pgm": (b"P5 8 2 3\n" + MASK.tobytes(), MASK),
    "up to 1000.pgm": (b"P5 8 2 1000\n" + DEEP.astype(">u2").tobytes(), DEEP),
    "as text.pgm": (b"P2 8 2 200\n" + " ".join(map(str, MASK.flat)).encode(), MASK),
    "up to 20.ppm": (b"P6 8 2 20\n" + thrice(MASK).tobytes(), MASK),
    "16 bits.ppm": (b"P6 8 2 65535\n" + thrice(DEEP).astype(">u2").tobytes(), DEEP),
    "two colours.bmp": (saved(MASK % 2, "BMP", BLACK_AND_WHITE), MASK % 2),
    "4 bits of grey.bmp": (bmp(packed(MASK, 4), 4, np.arange(16, dtype="u1").repeat(4).tobytes()), MASK),
    "5 bits thrice.bmp": (bmp(MASK.astype("<u2") * 7 * 0x421, 16), MASK * 7),
}
UNCHANGED = {
    **{f"grey.{format}": (saved(MASK, format), MASK) for format in ("png", "tiff", "bmp", "ppm")},
    **{f"1 bit.{format}": (saved(MASK > 1, format), MASK > 1) for format in ("png", "tiff", "bmp", "ppm")},
    **{f"16 bits.{format}": (saved(DEEP, format), DEEP) for format in ("png", "tiff")},
    **{f"palette.{format}": (saved(MASK, format, list(range(12))), MASK) for format in ("png", "tiff", "bmp", "gif")},
    "16 bits.pgm": (b"P5 8 2 65535\n" + DEEP.astype(">u2").tobytes(), DEEP),
    "32 bits.tif": (saved(MASK.astype("int32") * 10**6 - 1, "tiff"), MASK.astype(int) * 10**6 - 1),
    "lossless.webp": (saved(MASK, "webp", lossless=True), MASK),
}


@pytest.fixture
def masks(write):
    return lambda name, data, **options: Manifest(write("a.csv", f'mask\n"{write(name, data)}"\n'), **options)


@pytest.mark.parametrize("name", RESCALED | UNCHANGED)
def test_a_mask_has_its_stored_values(masks, read, name):
    data, expected = (RESCALED | UNCHANGED)[name]
    source = masks(name, data)
    np.testing.assert_array_equal(read(source)[0], expected.astype("int32"), strict=True)


@pytest.mark.skipif(not cv2.haveImageWriter("a.avif"), reason="this OpenCV has no AVIF")
def test_a_deep_avif_mask_has_its_stored_values(masks, read):
    data = cv2.imencode(".avif", DEEP, [cv2.IMWRITE_AVIF_DEPTH, 10, cv2.IMWRITE_AVIF_QUALITY, 100])[1].tobytes()
    assert read(masks("a.avif", data))[0].tolist() == DEEP.tolist()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (png(np.dstack([MASK, MASK, MASK * 0]).astype(">u2"), 16, 2), "in colour"),
        (tiff(MASK.astype("<u4") << 30, 32), "too large for int32"),
        (planar_tiff(np.stack([DEEP] * 3)), "separate planes"),
    ],
    ids=["colour in the low bits", "32 bits", "planes"],
)
def test_a_mask_that_cannot_be_kept_is_refused(masks, read, data, cause):
    with pytest.raises(ValueError, match=cause):
        read(masks("a.png", data))


def test_a_mask_that_has_lost_its_classes_is_refused(masks, read):
    with pytest.raises(ValueError, match="only its alpha varies"):
        read(masks("a.png", saved(np.dstack([thrice(MASK * 0), MASK]), "png")))
    with pytest.raises(ValueError, match=r"such as JPEG.*kinds="):
        read(masks("a.jpg", saved(MASK, "jpeg")))
    assert read(masks("a.jpg", saved(MASK, "jpeg"), kinds={"mask": "mask"}))[0].shape == MASK.shape


def test_images_that_pillow_would_garble(tmp_path, write, read):
    planes = np.stack([MASK, MASK * 2, MASK * 3])
    write("bmp/a.bmp", saved(MASK % 2, "BMP", BLACK_AND_WHITE))
    write("tiff/a.tif", planar_tiff(planes.astype(int) * 256 + 7))
    for name, expected in ("bmp", thrice(MASK % 2 * 255)), ("tiff", np.dstack(planes)):
        assert read(ImageFolder(tmp_path / name, dtype="uint8"))[0].tolist() == expected.tolist()


TURNED = directory(short(274, 6))
EXIFS = {
    "resolution as text": (directory(short(274, 6), (282, 2, 3, b"72"), short(296, 3)), True),
    "a tag that points nowhere": (
        directory((271, 2, 50, b"\xff\xff"), short(274, 6), (34665, 4, 1, b"\xff\xff")),
        True,
    ),
    "cut short": (directory(short(274, 6), short(296, 2))[:-10], True),
    "two orientations": (directory(short(274, 6, 1)), True),
    "no such orientation": (directory(short(274, 99)), False),
    "noise": (b"\1\2\3\4\5\6\7\x08\x09", False),
}


def segment(marker, body):
    return bytes([255, marker]) + struct.pack(">H", len(body) + 2) + body


@pytest.mark.parametrize(
    ("format", "name"),
    [*(("JPEG", name) for name in EXIFS), *itertools.product(["PNG", "WEBP"], ["resolution as text", "noise"])],
)
def test_odd_exif_costs_neither_the_image_nor_its_orientation(tmp_path, write, read, name, format):
    exif, is_turned = EXIFS[name]
    write(f"a.{format}", saved(PIXELS, format, exif=b"Exif\0\0" + exif, quality=95, lossless=True))
    np.testing.assert_allclose(read(ImageFolder(tmp_path))[0], np.rot90(PIXELS, -is_turned).astype(int), atol=8)


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize(
    "extra",
    [
        segment(0xE2, b"MPF\0garbage!"),
        segment(0xE2, b"ICC_PROFILE\0"),
        segment(0xE0, b"JFIF\0"),
        segment(0xED, b"Photoshop 3.0\08BIM\3\xed"),
        segment(0xFE, b"\xff\xda" * 30_000) * 20,
        b"junk\xff\xff",
    ],
    ids=["MPF", "ICC", "JFIF", "Photoshop", "comments", "junk"],
)
def test_other_segments_of_a_jpeg_change_nothing(tmp_path, write, read, extra, is_turned):
    plain = saved(PIXELS, "JPEG")
    write("a.jpg", plain)
    write("b.jpg", plain[:20] + extra + segment(0xE1, b"Exif\0\0" + TURNED) * is_turned + plain[20:])
    first, second = read(ImageFolder(tmp_path))
    np.testing.assert_array_equal(second, np.rot90(first, -is_turned))


@pytest.mark.parametrize(
    ("extra", "is_turned"),
    [
        (chunk(b"zTXt", b"workflow\0\0" + zlib.compress(bytes(2**21))), False),
        (chunk(b"iCCP", b"profile\0\0" + zlib.compress(bytes(2**21))), False),
        (chunk(b"tEXt", b"Raw profile type exif\0\nexif\n9\nnot hex"), False),
        (chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(b"\nexif\n26\n" + TURNED.hex().encode())), True),
        (chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b'tiff:Orientation="6"' + bytes(2**21))), True),
    ],
    ids=["text", "profile", "no EXIF", "EXIF as text", "XMP"],
)
def test_large_or_odd_chunks_of_a_png_change_nothing(tmp_path, write, read, extra, is_turned):
    write("a.png", png(MASK, 8, 0, extra))
    write("b.png", png(MASK, 8, 0)[:-12] + extra + chunk(b"IEND", b""))
    assert [image[..., 0].tolist() for image in read(ImageFolder(tmp_path))] == [
        np.rot90(MASK, -is_turned).tolist()
    ] * 2


def test_a_tiff_may_have_its_xmp_as_text(tmp_path, write, read):
    write("a.tif", tiff(MASK, 8, 1, (700, 2, 4, b"<x>")))
    assert read(ImageFolder(tmp_path))[0][..., 0].tolist() == MASK.tolist()
