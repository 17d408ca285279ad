"""Opens images and masks. Pillow does it: it tells the size first, notices truncation and keeps palette indexes."""

import contextlib
import io
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from genloader.extras import opencv
from genloader.sources.files import bad_file
from genloader.sources.folders.image_metadata import (
    JPEG_START,
    PNG_START,
    bare_jpeg,
    bare_png,
    jpeg_orientation,
    orientation,
)

MAX_PIXELS = 2**28  # a 200-megapixel photo fits

# Phones' HEIC files are listed although Pillow cannot decode them: an error is better than data left out unseen.
HEIC_SUFFIXES = (".heic", ".heif")
NO_FIXED_RANGE = "which have no fixed range to scale to 0..255. Save it with 8 or 16 bits, or write a Source for it"
BITS_PER_SAMPLE, PHOTOMETRIC, PLANES, SAMPLE_FORMAT = 258, 262, 284, 339  # tags of the TIFF standard

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_FLOAT_SAMPLES, _PNG_HEADER_BYTES = 3, 33
_START_BYTES, _LARGE_BYTES = 2**12, 2**25
_TURNS = dict(
    enumerate(
        ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"], 2
    )
)
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error)


class _Start(bytes):
    """The first bytes of a file."""


def contents(path: Path) -> bytes:
    """The file's bytes. Of a large one, which may have a thousand pages, only a JPEG or PNG is read whole."""
    with open(path, "rb", buffering=0) as file:
        if not (size := os.fstat(file.fileno()).st_size):
            raise bad_file(path, "the file is empty")
        if size > _LARGE_BYTES:
            if not (start := file.read(_START_BYTES)).startswith((JPEG_START, PNG_START)):
                return _Start(start)
            with _explained(path), contextlib.suppress(*_DAMAGE):  # which may lie in its metadata alone
                _header(file)  # refuses too many pixels
            file.seek(0)
        return file.read()


@contextlib.contextmanager
def opened(path: Path, data: bytes) -> Iterator[tuple[Any, int]]:
    """Pillow's image, as a rule not decoded yet, and the orientation that is left to apply. Decode it within."""
    with _explained(path):
        if data.startswith(JPEG_START):
            yield _header(io.BytesIO(bare_jpeg(data))), jpeg_orientation(data)
        elif data.startswith(PNG_START):
            bare, turn = bare_png(data)
            yield _header(io.BytesIO(bare)), turn
        else:
            with path.open("rb") if isinstance(data, _Start) else io.BytesIO(data) as file:
                image = _mended(path, _header(file), data)
                is_turned = image.format == "TIFF"  # by Pillow, as it decodes it
                yield image, 1 if is_turned else orientation(image.info.get("exif"), image.info.get("xmp"))


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Turns what the decoders raise into an error that names the file and the cause."""
    from PIL import Image

    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise bad_file(path, f"the image is over the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise bad_file(path, _why_unidentified(path)) from None
    except _DAMAGE as error:
        raise bad_file(path, f"the image is truncated or damaged ({error})") from None


def _mended(path: Path, image: Any, start: bytes) -> Any:
    from PIL import Image

    if is_misdecoded(image, start):
        if image.format == "BMP":
            grey = by_opencv(path.read_bytes())[..., 0]
            return Image.fromarray(grey > 0 if image.mode == "1" else grey)
        depth = ";16B" if start.startswith(b"MM") else ";16L"
        image.tile = [tile._replace(args=(tile.args[0] + depth, *tile.args[1:])) for tile in image.tile]
    if not isinstance(xmp := image.info.get("xmp", b""), bytes):  # a TIFF may give it any type
        image.info["xmp"] = str(xmp).encode()
    return image


def is_misdecoded(image: Any, start: bytes) -> bool:
    """Whether Pillow would take the wrong number of bits for a pixel."""
    if image.format == "BMP" and image.mode in ("1", "L") and image.tile[0].codec_name == "raw":
        bits = start[24 if start[14] == 12 else 28]  # it goes by a grey palette instead
        return bits != (1 if image.mode == "1" else 8)
    if image.format == "TIFF" and image.mode in ("RGB", "RGBA") and image.tile[0].codec_name == "raw":
        return (
            image.tag_v2.get(PLANES) == 2 and image.tag_v2[BITS_PER_SAMPLE][0] == 16 and len(image.tile[0].args[0]) == 1
        )
    return False


def upright(image: Any, turn: int) -> Any:
    """The decoded image."""
    from PIL import Image

    image.load()
    return image.transpose(Image.Transpose[_TURNS[turn]]) if turn in _TURNS else image


def by_opencv(data: bytes) -> np.ndarray:
    """Three channels at the file's own depth, which Pillow does not have."""
    cv2 = opencv()
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    if (pixels := cv2.imdecode(np.frombuffer(data, np.uint8), flags)) is None:
        raise ValueError("OpenCV cannot decode it")
    return pixels


def header_tells(path: Path, question: Callable[[Any, bytes], bool]) -> bool:
    """The answer of `question(image, start)` from the file's header alone, or False if there is no such image."""
    from PIL import Image

    with contextlib.suppress(*_DAMAGE, Image.DecompressionBombError, Warning), path.open("rb") as file:
        if (start := file.read(_START_BYTES)).startswith(PNG_START):  # Pillow would read, and may refuse, its metadata
            return question(_header(io.BytesIO(start[:_PNG_HEADER_BYTES] + b"\0\0\0\0IDAT")), start)
        return question(_header(file), start)
    return False


def _header(file: BinaryIO) -> Any:
    from PIL import Image

    # Pillow's own limit is a global, and refuses the photos of today's phones.
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    image = Image.open(file, formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _why_unidentified(path: Path) -> str:
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    if path.suffix.lower() in HEIC_SUFFIXES:
        return "HEIC images cannot be decoded. Convert them to JPEG or PNG"
    with path.open("rb") as file, contextlib.suppress(OSError, ValueError, SyntaxError, struct.error):
        tags = ImageFileDirectory_v2(file.read(8))
        file.seek(tags.next or 0)
        tags.load(file)
        if _FLOAT_SAMPLES in tags.get(SAMPLE_FORMAT, ()):
            return f"it has floating-point pixels, {NO_FIXED_RANGE}"
        if bits := tags.get(BITS_PER_SAMPLE):
            return f"this TIFF is damaged, or its channels (of {bits} bits) are not grey, RGB or CMYK"
    return f"the file is truncated or damaged, or in none of the formats {', '.join(_FORMATS)}"
