"""Opens images and masks with Pillow, which tells the size first, notices truncation and keeps palette indexes.

Where Pillow alone would misread or refuse an ordinary file, the repair is here.
"""

import contextlib
import re
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from genloader.extras import opencv
from genloader.sources.files import File, bad_file

MAX_PIXELS = 2**28  # A photo of 200 megapixels fits.
MAX_METADATA_BYTES = 2**26  # in one chunk of a PNG

# Phones' HEIC files are listed although Pillow cannot decode them: an error is better than data left out unseen.
HEIC_SUFFIXES = (".heic", ".heif")
NO_FIXED_RANGE = "which have no fixed range to scale to 0..255. Save it with 8 or 16 bits, or write a Source for it"

# These are tags of the TIFF standard, which EXIF shares.
BITS_PER_SAMPLE, PHOTOMETRIC, ORIENTATION, PLANAR_CONFIGURATION, SAMPLE_FORMAT = 258, 262, 274, 284, 339
SEPARATE_PLANES, _FLOAT_SAMPLES = 2, 3

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_TRANSPOSITIONS = {  # by EXIF orientation
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_JPEG_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")  # the markers that begin one
_JPEG_METADATA, _JPEG_PIXELS = 0xE1, 0xDA
_EXIF_START = b"Exif\0\0"
_EXIF_INTEGERS = {3: "H", 4: "I", 6: "b", 8: "h", 9: "i"}  # struct's formats by EXIF's types
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error)


@contextlib.contextmanager
def open_image(path: File, file: BinaryIO) -> Iterator[Any]:
    """Pillow's image of an open file. Decode it within the block, where a failure gets the file's name and cause."""
    from PIL import Image, PngImagePlugin

    # Pillow's limits are globals. They refuse the photos of today's phones, and PNGs with an editor's long history.
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_METADATA_BYTES)
    try:
        image = Image.open(file, formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield _repaired(image, file)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise bad_file(path, f"the image is over the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise bad_file(path, _why_unidentified(path, file)) from None
    except _DECODING_ERRORS as error:
        raise bad_file(path, f"the image is truncated or damaged ({error})") from None


def transposition_of(image: Any) -> str | None:
    """The name of the transposition that turns the image upright, or None if it needs none or its EXIF is unreadable.

    `ImageOps.exif_transpose` is not used, as it also rewrites the EXIF, which fails on many cameras' odd tags.
    """
    try:
        return _TRANSPOSITIONS.get(image.getexif().get(ORIENTATION))
    except _DECODING_ERRORS:
        return None


def transposition_of_jpeg(jpeg: bytes) -> str | None:
    """The same for a JPEG, without Pillow, which gives up at an earlier tag that an editor has left dangling."""
    from_xmp, end = None, 2
    while (marker := _JPEG_SEGMENT.search(jpeg, end)) and marker[0][1] != _JPEG_PIXELS:
        start = marker.end() + 2  # Two bytes give the segment's size, and count themselves.
        end = marker.end() + int.from_bytes(jpeg[marker.end() : start])
        if marker[0][1] != _JPEG_METADATA:
            continue
        if jpeg.startswith(_EXIF_START, start):
            exif = jpeg[start + len(_EXIF_START) : end].removeprefix(_EXIF_START)  # Some programs write it twice.
            if (orientation := _exif_orientation(exif)) is not None:
                return _TRANSPOSITIONS.get(orientation)
        elif match := _XMP_ORIENTATION.search(jpeg, start, end):
            from_xmp = _TRANSPOSITIONS.get(int(match[1]))
    return from_xmp


def _exif_orientation(exif: bytes) -> int | None:
    order = "<" if exif.startswith(b"II") else ">"
    with contextlib.suppress(struct.error, KeyError):
        (start,) = struct.unpack_from(order + "I", exif, 4)
        (tags,) = struct.unpack_from(order + "H", exif, start)
        for index in range(tags):
            tag, kind, count, value = struct.unpack_from(order + "HHI4s", exif, start + 2 + 12 * index)
            if tag == ORIENTATION and count:
                return struct.unpack_from(order + _EXIF_INTEGERS[kind], value)[0]
    return None


def transposed_pixels(pixels: np.ndarray, transposition: str | None) -> np.ndarray:
    if transposition is None:
        return pixels
    from PIL import Image

    return np.array(Image.fromarray(pixels).transpose(Image.Transpose[transposition]))


def load_upright(image: Any) -> Any:
    from PIL import Image

    image.load()  # This comes first, as it turns a TIFF by itself, and finds the EXIF at the end of a PNG.
    transposition = transposition_of(image)
    return image.transpose(Image.Transpose[transposition]) if transposition else image


def read_start(file: BinaryIO, size: int = -1) -> bytes:
    """The file's first bytes, or all of them. Its position stays as it is."""
    position = file.tell()
    file.seek(0)
    data = file.read(size)
    file.seek(position)
    return data


def decode_with_opencv(file: BinaryIO) -> np.ndarray:
    """Three channels at the file's own depth, where Pillow has only 8 bits for each."""
    cv2 = opencv()
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    if (pixels := cv2.imdecode(np.frombuffer(read_start(file), np.uint8), flags)) is None:
        raise ValueError("OpenCV cannot decode it")
    return pixels


def _repaired(image: Any, file: BinaryIO) -> Any:
    from PIL import Image

    is_uncompressed = image.format in ("BMP", "TIFF") and image.tile[0].codec_name == "raw"
    if image.format == "BMP" and is_uncompressed and image.mode in ("1", "L"):
        # Pillow takes a grey palette to mean 8 bits a pixel, and a black and white one 1, whatever the header says.
        header = read_start(file, 32)
        bits = header[24] if header[14] == 12 else header[28]  # The oldest form of header has 12 bytes.
        if bits != (1 if image.mode == "1" else 8):
            grey = decode_with_opencv(file)[..., 0]
            return Image.fromarray(grey > 0 if image.mode == "1" else grey)
    if image.format == "TIFF":
        has_planes = image.mode in ("RGB", "RGBA") and image.tag_v2.get(PLANAR_CONFIGURATION) == SEPARATE_PLANES
        if is_uncompressed and has_planes and image.tag_v2[BITS_PER_SAMPLE][0] == 16:
            # Pillow would read each plane of 16 bits as one of 8, unless its raw mode, such as "R", gets the depth.
            depth = ";16B" if read_start(file, 2) == b"MM" else ";16L"
            image.tile = [tile._replace(args=(tile.args[0][0] + depth, *tile.args[1:])) for tile in image.tile]
        if not isinstance(xmp := image.info.get("xmp", b""), bytes):  # Some programs store it as text.
            image.info["xmp"] = str(xmp).encode()
    return image


def _why_unidentified(path: File, file: BinaryIO) -> str:
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    if not (start := read_start(file, 8)):
        return "the file is empty"
    if path.suffix.lower() in HEIC_SUFFIXES:
        return "HEIC images cannot be decoded. Convert them to JPEG or PNG"
    with contextlib.suppress(*_DECODING_ERRORS):
        tags = ImageFileDirectory_v2(start)
        file.seek(tags.next or 0)
        tags.load(file)
        if _FLOAT_SAMPLES in tags.get(SAMPLE_FORMAT, ()):
            return f"it has floating-point pixels, {NO_FIXED_RANGE}"
        if bits := tags.get(BITS_PER_SAMPLE):
            return f"this TIFF is damaged, or its channels (of {bits} bits) are not grey, RGB or CMYK"
    return f"the file is truncated or damaged, or in none of the formats {', '.join(_FORMATS)}"
