"""Images, as RGB. simplejpeg decodes the ordinary JPEGs, to Pillow's pixels, straight into an array."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from genloader.arguments import optional_whole
from genloader.sources.files import bad_file
from genloader.sources.folders import image_files
from genloader.sources.folders.folder import Folder
from genloader.sources.folders.image_files import BITS_PER_SAMPLE, HEIC_SUFFIXES, MAX_PIXELS, NO_FIXED_RANGE
from genloader.sources.folders.image_metadata import JPEG_START, jpeg_orientation
from genloader.spec.field import Field

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")
IMAGE_SUFFIXES = (
    *(*JPEG_SUFFIXES, ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".pbm", ".pgm", ".ppm"),
    *HEIC_SUFFIXES,
)
IMAGE_FIELD = Field((None, None, 3), "uint8", meta={"kind": "image"})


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
    return decode_image(path, image_files.contents(path), min_size)


def decode_image(path: Path, data: bytes, min_size: int | None) -> np.ndarray:
    is_jpeg = data.startswith(JPEG_START)
    if is_jpeg and not 2 <= jpeg_orientation(data) <= 8 and (plain := _plain_jpeg(data, min_size)) is not None:
        return plain
    with image_files.opened(path, data) as (image, turn):
        if is_jpeg and (scale := _scale(image.size, min_size)) > 1:
            image.draft(None, (image.width // scale, image.height // scale))
        is_deep = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
        bits = 8 if not is_deep else image.tag_v2[BITS_PER_SAMPLE][0] if image.format == "TIFF" else 16
        image = image_files.upright(image, turn)
    return _rgb(path, image, bits)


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


def _rgb(path: Path, image: Any, bits: int) -> np.ndarray:
    if bits > 8:
        grey = (np.asarray(image) >> (bits - 8)).astype(np.uint8)  # convert() would clip these, not scale them
        return np.repeat(grey[..., None], 3, axis=2)
    if image.mode in ("F", "I"):
        kind = "floating-point" if image.mode == "F" else "signed or 32-bit"
        raise bad_file(path, f"it has {kind} pixels, {NO_FIXED_RANGE}")
    image.info.pop("transparency", None)  # or convert() warns of dropping it
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
