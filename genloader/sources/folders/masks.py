"""Masks, as the values that their files store. Pillow scales those of any depth to 8 or 16 bits, for the eye."""

from pathlib import Path
from typing import Any

import numpy as np

from genloader.sources.files import bad_file, warn_of
from genloader.sources.folders import image_files
from genloader.sources.folders.image_files import BITS_PER_SAMPLE, PHOTOMETRIC, PLANES, SAMPLE_FORMAT
from genloader.sources.folders.image_metadata import PNG_START, bare_png
from genloader.spec.field import Field

MASK_FIELD = Field((None, None), "int32", meta={"kind": "mask"})

_PNG_BITS = 24  # its place in the header
_WHITE_IS_ZERO, _SIGNED = 0, 2


def read_mask(path: Path) -> np.ndarray:
    """The stored value of each pixel: its grey level, or its index in the palette."""
    data = image_files.contents(path)
    with image_files.opened(path, data) as (image, turn):
        largest, is_inverted, sign = _largest(image, data), _is_inverted(image), _sign(image)
        is_deep = largest > _largest_given(image)
        is_planar = image.format == "TIFF" and image.tag_v2.get(PLANES) == 2
        pixels = np.asarray(image_files.upright(image, turn))  # even if it is too deep, as Pillow notices truncation
        if is_deep and not is_planar:
            pixels = _deep_pixels(path.read_bytes(), turn)
    if is_deep and is_planar:
        raise bad_file(path, "the mask has 16-bit colours in separate planes. Save it as grey levels")
    if image.mode == "F":
        raise bad_file(path, "a mask holds whole numbers, but this one has floating-point pixels")
    mask = _one_channel(path, pixels, image.mode) if pixels.ndim == 3 else pixels
    if is_inverted:
        mask = ~mask
    if largest < _largest_given(image):
        mask = np.rint(mask * (largest / _largest_given(image)))
    if sign == "signed":
        mask = mask.view(np.int8)
    if sign == "unsigned" and mask.min() < 0:
        raise bad_file(path, f"the mask holds {mask.view(np.uint32).max():,}, which is too large for int32")
    return mask.astype(np.int32)


def is_rescaled(path: Path) -> bool:
    """Whether Pillow's pixels, which release 1.0.0 gave, may differ from the stored values."""

    def differ(image: Any, start: bytes) -> bool:
        is_scaled = _largest(image, start) != _largest_given(image)
        return is_scaled or _is_inverted(image) or bool(_sign(image)) or image_files.is_misdecoded(image, start)

    return image_files.header_tells(path, differ)


def _largest_given(image: Any) -> int:
    return 65535 if image.mode.startswith("I") else 255


def _largest(image: Any, start: bytes) -> int:
    """The stored value that stands for white. Where Pillow scales nothing, it is Pillow's own."""
    if image.format == "PPM" and image.mode not in ("1", "F") and not isinstance(image.tile[0].args, str):
        return image.tile[0].args[-1]
    if image.mode not in ("L", "RGB", "RGBA"):
        return _largest_given(image)
    if image.format == "PNG":
        return 2 ** start[_PNG_BITS] - 1
    if image.format == "TIFF":
        return 2 ** image.tag_v2[BITS_PER_SAMPLE][0] - 1
    if image.format == "BMP" and image.tile[0].args[0] == "BGR;15":
        return 31
    if image.format == "AVIF" and (box := start.find(b"av1C")) > 0 and start[box + 6] & 0x40:
        return 4095 if start[box + 6] & 0x20 else 1023
    return 255


def _is_inverted(image: Any) -> bool:
    return image.format == "TIFF" and image.mode in ("1", "L") and image.tag_v2.get(PHOTOMETRIC, 0) == _WHITE_IS_ZERO


def _sign(image: Any) -> str | None:
    """That of a TIFF's values, if Pillow takes them for the other."""
    if image.format != "TIFF":
        return None
    is_signed = image.tag_v2.get(SAMPLE_FORMAT, (1,))[0] == _SIGNED
    return {("L", True): "signed", ("I", False): "unsigned"}.get((image.mode, is_signed))


def _deep_pixels(data: bytes, turn: int) -> np.ndarray:
    """Several channels of more than 8 bits."""
    from PIL import Image

    pixels = image_files.by_opencv(bare_png(data)[0] if data.startswith(PNG_START) else data)
    return np.dstack([image_files.upright(Image.fromarray(pixels[..., n]), turn) for n in range(3)])


def _one_channel(path: Path, pixels: np.ndarray, mode: str) -> np.ndarray:
    if pixels.shape[2] > 2 and (pixels[..., 1:3] != pixels[..., :1]).any():
        raise bad_file(path, "the mask is in colour. Save it as grey levels or with a palette, a value to a class")
    if mode.endswith("A") and np.ptp(pixels[..., -1]) and not np.ptp(pixels[..., 0]):
        warn_of(path, "the mask has one value all over, as only its alpha varies. Save the alpha as grey levels")
    return pixels[..., 0]
