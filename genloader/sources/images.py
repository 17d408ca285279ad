"""Images and masks. Pillow decodes them: it tells the size first, notices truncation and keeps palette indexes."""

import contextlib
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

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

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_BITS_PER_SAMPLE, _SAMPLE_FORMAT, _FLOAT_SAMPLES = 258, 339, 3  # from the TIFF standard
_NO_FIXED_RANGE = "which have no fixed range to scale to 0..255. Save it with 8 or 16 bits, or write a Source for it"


class ImageFolder(Folder):
    """Images from a folder, as RGB uint8, labelled by subfolder.

    A sample is `(image, label)`, or the image alone if there are no subfolders. Images keep their size and are turned
    as their EXIF orientation says. Alpha is dropped, 16 bits are scaled to 8, and an animation gives its first frame.

    Args:
        root: The folder.
        class_names: The classes in the order of their labels; by default the sorted subfolders. `[]` gives no labels.
    """

    _suffixes = IMAGE_SUFFIXES

    def __init__(self, root: str | Path, *, class_names: Sequence[str | int] | None = None) -> None:
        super().__init__(root, class_names)
        self._declare(IMAGE_FIELD)

    def _read(self, path: Path) -> np.ndarray:
        return read_image(path)


def read_image(path: Path) -> np.ndarray:
    return _decode(path, _rgb)


def read_mask(path: Path) -> np.ndarray:
    """The stored value of each pixel: its grey level, or its index in the palette."""
    return _decode(path, _mask)


def _decode(path: Path, pixels: Callable[[Path, Any], np.ndarray]) -> np.ndarray:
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
            ImageOps.exif_transpose(image, in_place=True)
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise bad_file(path, f"the image is over the limit of {MAX_PIXELS:,} pixels") from None
        except Image.UnidentifiedImageError:
            raise bad_file(path, _why_unidentified(path)) from None
        except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error) as error:
            raise bad_file(path, f"the image is truncated or damaged ({error})") from None
        return pixels(path, image)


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
