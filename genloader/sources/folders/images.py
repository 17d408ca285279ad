"""Images, as RGB. simplejpeg decodes the usual JPEGs, faster and to the same pixels as Pillow, which does the rest."""

import contextlib
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from genloader.arguments import optional_whole
from genloader.sources.files import File, bad_file
from genloader.sources.folders.folder import Folder
from genloader.sources.folders.image_files import (
    BITS_PER_SAMPLE,
    HEIC_SUFFIXES,
    MAX_PIXELS,
    NO_FIXED_RANGE,
    load_upright,
    open_image,
    transposed_pixels,
    transposition_of_jpeg,
)
from genloader.spec.field import Field

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")
IMAGE_SUFFIXES = (
    *(*JPEG_SUFFIXES, ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".pbm", ".pgm", ".ppm"),
    *HEIC_SUFFIXES,
)
IMAGE_FIELD = Field((None, None, 3), "uint8", meta={"kind": "image"})

_JPEG_START = b"\xff\xd8\xff"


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

    def __init__(
        self, root: str | Path, *, class_names: Sequence[str | int] | None = None, min_size: int | None = None
    ) -> None:
        self.min_size = optional_whole("min_size", min_size)
        super().__init__(root, class_names)
        self._declare(IMAGE_FIELD)

    def _read(self, path: Path) -> np.ndarray:
        return read_image(path, self.min_size)


def read_image(path: Path, min_size: int | None = None) -> np.ndarray:
    with open(path, "rb", buffering=0) as file:
        is_jpeg = file.read(len(_JPEG_START)) == _JPEG_START
        file.seek(0)
        if is_jpeg:
            return decode_image(path, file.read(), min_size)
        with io.BufferedReader(file) as buffered:  # Of a file with many pages, Pillow reads only the first.
            return _decode_with_pillow(path, buffered, min_size)


def decode_image(path: File, data: bytes, min_size: int | None) -> np.ndarray:
    """The image in `data`. `path` only names it in errors."""
    if data.startswith(_JPEG_START) and (pixels := _decode_with_simplejpeg(data, min_size)) is not None:
        return transposed_pixels(pixels, transposition_of_jpeg(data))
    return _decode_with_pillow(path, io.BytesIO(data), min_size)


def _reduction(size: Sequence[int], min_size: int | None) -> int:
    """The largest of a JPEG decoder's factors that leaves the shorter side at least `min_size` long."""
    for factor in 8, 4, 2:
        if min_size and factor <= min(size) and math.ceil(min(size) / factor) >= min_size:
            return factor
    return 1


def _decode_with_simplejpeg(data: bytes, min_size: int | None) -> np.ndarray | None:
    """Returns None for a JPEG that is in CMYK, is too large or has any flaw, to leave it to Pillow."""
    import simplejpeg

    with contextlib.suppress(ValueError, KeyError):  # A rare subsampling raises the KeyError.
        *size, colours, _ = simplejpeg.decode_jpeg_header(data)
        height, width = (math.ceil(side / _reduction(size, min_size)) for side in size)
        # For a tiny image, several of the decoder's sixteen scales give the same size.
        if colours in ("YCbCr", "Gray") and size[0] * size[1] <= MAX_PIXELS and min(height, width) >= 8:
            decoded = simplejpeg.decode_jpeg(
                data, fastdct=False, fastupsample=False, min_height=height, min_width=width
            )
            return decoded if decoded.shape[:2] == (height, width) else None
    return None


def _decode_with_pillow(path: File, file: BinaryIO, min_size: int | None) -> np.ndarray:
    with open_image(path, file) as image:
        if (factor := _reduction(image.size, min_size)) > 1:
            image.draft(None, (image.width // factor, image.height // factor))  # Only a JPEG heeds this.
        bits = _bits_of(image)
        image = load_upright(image)
    if bits > 8:
        grey = (np.asarray(image) >> (bits - 8)).astype(np.uint8)  # convert() would clip these, and not scale them.
        return np.repeat(grey[..., None], 3, axis=2)
    if image.mode in ("F", "I"):
        kind = "floating-point" if image.mode == "F" else "signed or 32-bit"
        raise bad_file(path, f"it has {kind} pixels, {NO_FIXED_RANGE}")
    image.info.pop("transparency", None)  # Otherwise convert() warns of dropping it.
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _bits_of(image: Any) -> int:
    """The bits of each value that Pillow gives. It reduces colours to 8, but leaves deep grey levels as they are."""
    if not (image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")):
        return 8
    return image.tag_v2[BITS_PER_SAMPLE][0] if image.format == "TIFF" else 16
