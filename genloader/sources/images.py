"""Images and masks. Pillow opens them: it tells the size first, notices truncation and keeps palette indexes.

simplejpeg decodes the ordinary JPEGs, to the same pixels, as it writes them straight into an array.
"""

import contextlib
import os
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from genloader.arguments import optional_whole
from genloader.sources.files import bad_file, refuse_empty
from genloader.sources.folder import Folder
from genloader.spec.field import Field

MAX_PIXELS = 2**28  # a 200-megapixel photo fits

# Phones' HEIC files are listed although Pillow cannot decode them: an error is better than data left out unseen.
_HEIC_SUFFIXES = (".heic", ".heif")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".pbm", ".pgm", ".ppm"),
    *_HEIC_SUFFIXES,
)
IMAGE_FIELD = Field((None, None, 3), "uint8", meta={"kind": "image"})
MASK_FIELD = Field((None, None), "int32", meta={"kind": "mask"})

_JPEG_SUFFIXES, _SMALL = (".jpg", ".jpeg", ".jfif"), 1 << 20
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_BITS_PER_SAMPLE, _ORIENTATION, _SAMPLE_FORMAT, _FLOAT_SAMPLES = 258, 274, 339, 3  # from the TIFF standard
_NO_FIXED_RANGE = "which have no fixed range to scale to 0..255. Save it with 8 or 16 bits, or write a Source for it"


class ImageFolder(Folder):
    """Images from a folder, as RGB uint8, labelled by subfolder.

    A sample is `(image, label)`, or the image alone if there are no subfolders. Images keep their size and are turned
    as their EXIF orientation says. Alpha is dropped, 16 bits are scaled to 8, and an animation gives its first frame.

    Args:
        root: The folder.
        class_names: The classes in the order of their labels; by default the sorted subfolders. `[]` gives no labels.
        min_size: Lets a JPEG be decoded at 1/2, 1/4 or 1/8 of its size, if both sides are then at least this long.
    """

    _suffixes = IMAGE_SUFFIXES
    __min_size: int | None = None

    def __init__(
        self, root: str | Path, *, class_names: Sequence[str | int] | None = None, min_size: int | None = None
    ) -> None:
        self.__min_size = optional_whole("min_size", min_size)
        super().__init__(root, class_names)
        self._declare(IMAGE_FIELD)

    def _read(self, path: Path) -> np.ndarray:
        return read_image(path, self.__min_size)


def read_image(path: Path, min_size: int | None = None) -> np.ndarray:
    with open(path, "rb", buffering=0) as file:
        data = (
            file.read() if path.suffix.lower() in _JPEG_SUFFIXES and os.fstat(file.fileno()).st_size < _SMALL else b""
        )
    # Pillow takes a seventh of a small photo's time over its header, which is needed only to learn how it is turned.
    if _has_no_metadata(data) and (plain := _plain_jpeg(data, min_size)) is not None:
        return plain
    return _decode(path, _rgb, min_size)


def read_mask(path: Path) -> np.ndarray:
    """The stored value of each pixel: its grey level, or its index in the palette."""
    return _decode(path, _mask)


def _decode(path: Path, pixels: Callable[[Path, Any], np.ndarray], min_size: int | None = None) -> np.ndarray:
    from PIL import Image, ImageOps

    # Pillow's own limit is a global, and refuses the photos of today's phones.
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    refuse_empty(path)
    with path.open("rb") as file:
        try:
            image = Image.open(file, formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.format in ("JPEG", "MPO"):
                if pixels is _rgb and image.getexif().get(_ORIENTATION, 1) == 1:
                    file.seek(0)
                    if (plain := _plain_jpeg(file.read(), min_size)) is not None:
                        return plain
                if (scale := _scale(image.size, min_size)) > 1:
                    image.draft(None, (image.width // scale, image.height // scale))
            ImageOps.exif_transpose(image, in_place=True)
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise bad_file(path, f"the image is over the limit of {MAX_PIXELS:,} pixels") from None
        except Image.UnidentifiedImageError:
            raise bad_file(path, _why_unidentified(path)) from None
        except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error) as error:
            raise bad_file(path, f"the image is truncated or damaged ({error})") from None
        return pixels(path, image)


def _has_no_metadata(jpeg: bytes) -> bool:
    """Whether the scan begins before any APP1 segment, which is where EXIF and XMP keep an orientation."""
    at = 2
    while (marker := jpeg[at : at + 2]) > b"\xff\x00" and marker not in (b"\xff\xe1", b"\xff\xda"):
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4])
    return marker == b"\xff\xda"


def _scale(size: Sequence[int], min_size: int | None) -> int:
    return next((n for n in (8, 4, 2) if min_size and n <= min(size) and -(-min(size) // n) >= min_size), 1)


def _plain_jpeg(data: bytes, min_size: int | None) -> np.ndarray | None:
    """None if it is in CMYK, too large or has any flaw. Pillow deals with those."""
    import simplejpeg

    with contextlib.suppress(ValueError, KeyError):  # the latter for a rare subsampling
        *size, colours, _ = simplejpeg.decode_jpeg_header(data)
        height, width = (-(-side // _scale(size, min_size)) for side in size)
        # Of a tiny image, several of the decoder's sixteen scales give the same size.
        if colours in ("YCbCr", "Gray") and size[0] * size[1] <= MAX_PIXELS and min(height, width) >= 8:
            decoded = simplejpeg.decode_jpeg(
                data, fastdct=False, fastupsample=False, min_height=height, min_width=width
            )
            return decoded if decoded.shape[:2] == (height, width) else None
    return None


def _rgb(path: Path, image: Any) -> np.ndarray:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        bits = image.tag_v2[_BITS_PER_SAMPLE][0] if image.format == "TIFF" else 16
        grey = (np.asarray(image) >> (bits - 8)).astype(np.uint8)  # convert() would clip these, not scale them
        return np.repeat(grey[..., None], 3, axis=2)
    if image.mode in ("F", "I"):
        kind = "floating-point" if image.mode == "F" else "signed or 32-bit"
        raise bad_file(path, f"it has {kind} pixels, {_NO_FIXED_RANGE}")
    image.info.pop("transparency", None)  # or convert() warns of dropping it
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _mask(path: Path, image: Any) -> np.ndarray:
    if image.mode == "F":
        raise bad_file(path, "a mask holds whole numbers, but this one has floating-point pixels")
    mask = np.asarray(image.convert("L") if image.mode == "LA" else image)
    if mask.ndim == 3:
        if (mask[..., 1:3] != mask[..., :1]).any():
            raise bad_file(path, "the mask is in colour. Save it as grey levels or with a palette, a value to a class")
        mask = mask[..., 0]
    return mask.astype(np.int32)


def _why_unidentified(path: Path) -> str:
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    if path.suffix.lower() in _HEIC_SUFFIXES:
        return "HEIC images cannot be decoded. Convert them to JPEG or PNG"
    with path.open("rb") as file, contextlib.suppress(OSError, ValueError, SyntaxError, struct.error):
        tags = ImageFileDirectory_v2(file.read(8))
        file.seek(tags.next or 0)
        tags.load(file)
        if _FLOAT_SAMPLES in tags.get(_SAMPLE_FORMAT, ()):
            return f"it has floating-point pixels, {_NO_FIXED_RANGE}"
        if bits := tags.get(_BITS_PER_SAMPLE):
            return f"this TIFF is damaged, or its channels (of {bits} bits) are not grey, RGB or CMYK"
    return f"the file is truncated or damaged, or in none of the formats {', '.join(_FORMATS)}"
