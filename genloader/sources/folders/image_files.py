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
HEADER_BYTES = 2**12

# The errors that name an argument also come from readers that lack it, such as `Manifest`.
WHERE_TO_PASS = "ImageFolder, MaskFolder and DecodeImage take that argument. For other readers, convert the file"
NO_FIXED_RANGE = f"which have no fixed range to scale to 0..255. Pass dtype='float32' to keep them. {WHERE_TO_PASS}"

# These are tags of the TIFF standard, which EXIF shares.
BITS_PER_SAMPLE, PHOTOMETRIC, ORIENTATION, PLANAR_CONFIGURATION, SAMPLE_FORMAT = 258, 262, 274, 284, 339
_SUBFILE_TYPE, _WIDTH, _HEIGHT, SAMPLES_PER_PIXEL = 254, 256, 257, 277
SEPARATE_PLANES, _FLOAT_SAMPLES = 2, 3
_PREVIEW_OR_MASK = 0b101  # the flags in a page's subfile type
_MOST_PAGES = 2**12  # that are counted

_PNG_DEPTH_AT = 24  # the place in a PNG's header that has the bits of each value

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
TRANSPOSITIONS = {  # by EXIF orientation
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
        return TRANSPOSITIONS.get(image.getexif().get(ORIENTATION))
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
                return TRANSPOSITIONS.get(orientation)
        elif match := _XMP_ORIENTATION.search(jpeg, start, end):
            from_xmp = TRANSPOSITIONS.get(int(match[1]))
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

    if pixels.ndim == 3 and (pixels.dtype, pixels.shape[2]) != (np.uint8, 3):  # Pillow can only move their numbers.
        numbers = np.arange(pixels[..., 0].size, dtype=np.int32).reshape(pixels.shape[:2])
        return pixels.reshape(-1, pixels.shape[2])[transposed_pixels(numbers, transposition)]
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


def stored_white(image: Any, file: BinaryIO) -> int | None:
    """The largest value that the file's depth allows, or None for a kind of image that Pillow never rescales."""
    if image.format == "PPM" and image.mode not in ("1", "F") and not isinstance(image.tile[0].args, str):
        return image.tile[0].args[-1]
    if image.mode not in ("L", "RGB", "RGBA"):
        return None
    header = read_start(file, HEADER_BYTES)
    if image.format == "PNG":
        return 2 ** header[_PNG_DEPTH_AT] - 1
    if image.format == "TIFF":
        return 2 ** image.tag_v2[BITS_PER_SAMPLE][0] - 1
    if image.format == "BMP" and image.tile[0].args[0] == "BGR;15":
        return 31
    if image.format == "AVIF" and (box := header.find(b"av1C")) > 0 and header[box + 6] & 0x40:  # over 8 bits
        return 4095 if header[box + 6] & 0x20 else 1023
    return None


def is_page(size: tuple[int, int], subfile_type: int, first_size: tuple[int, int]) -> bool:
    """Whether a later picture of a TIFF is data of its own. A preview is marked so, or is at most half as large."""
    is_small = all(2 * side <= first + 1 and side < first for side, first in zip(size, first_size))
    return not (is_small or subfile_type & _PREVIEW_OR_MASK)


def count_pages(image: Any, file: BinaryIO) -> int:
    """The pages of a TIFF, from their tags alone. Any other file counts as one, as an animation shows one scene."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    if image.format != "TIFF" or not image.tag_v2.next:
        return 1
    start, position = read_start(file, 16), file.tell()
    tags = ImageFileDirectory_v2(start if start[2] == ord("+") else start[:8])  # BigTIFF has the longer header.
    pages: dict[int, tuple[tuple[int, int], int]] = {}  # by their place in the file
    while tags.next and tags.next not in pages and len(pages) < _MOST_PAGES:
        place = file.seek(tags.next)
        tags.load(file)
        pages[place] = (tags.get(_WIDTH, 0), tags.get(_HEIGHT, 0)), tags.get(_SUBFILE_TYPE, 0)
    file.seek(position)
    (first_size, _), *later = pages.values()
    return 1 + sum(is_page(*page, first_size) for page in later)


def decode_with_opencv(file: BinaryIO, with_alpha: bool = False) -> np.ndarray:
    """Blue, green and red at the file's own depth, where Pillow has only 8 bits for each."""
    cv2 = opencv()
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    flags = cv2.IMREAD_UNCHANGED if with_alpha else flags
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
            cause = f"this TIFF is damaged, or its channels (of {bits} bits) are not grey, RGB or CMYK"
            return f"{cause}. Pass channels=None to get them as stored. {WHERE_TO_PASS}"
    return f"the file is truncated or damaged, or in none of the formats {', '.join(_FORMATS)}"
