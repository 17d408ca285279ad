"""Masks, as the values that their files store, and the source that pairs them with images.

Pillow prepares pixels for the eye: it stretches any depth to 8 or 16 bits, and inverts a TIFF in which white is zero.
A mask's values are classes, so `read_mask` undoes that.
"""

from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from genloader.errors import brief
from genloader.pipeline.source import Source
from genloader.sources.files import bad_file, full_path
from genloader.sources.folders import image_files
from genloader.sources.folders.image_files import (
    PHOTOMETRIC,
    PLANAR_CONFIGURATION,
    SAMPLE_FORMAT,
    SEPARATE_PLANES,
)
from genloader.sources.folders.images import IMAGE_SUFFIXES, UNREAD_IMAGE_SUFFIXES, read_image
from genloader.sources.folders.pairs import paired_files
from genloader.sources.folders.pixels import Channels, PixelType, check_channels, checked_form, image_field
from genloader.spec.field import Field

MASK_FIELD = Field((None, None), "int32", meta={"kind": "mask"})

_WHITE_IS_ZERO, _SIGNED = 0, 2  # values of a TIFF's tags


class MaskItem(NamedTuple):
    """The files of an image and of its mask."""

    path: Path
    mask: Path


class MaskFolder(Source):
    """Images with their masks, paired by the stems of their files' names.

    A sample is `(image, mask)`. The image is as in `ImageFolder`, and the mask is int32: the grey levels or palette
    indexes that its file stores. All the names in a folder may end in a suffix, such as `_mask`, that their partners
    lack. A file that has no partner is an error.

    Args:
        images: The folder of the images, which may lie at any depth.
        masks: The folder of the masks. Where stems repeat, partners must lie in subfolders of the same name.
        pad: What the mask gets wherever the image is padded or gets a `fill`, such as 255 for "ignore".
        channels: The image's channels, as in `ImageFolder`.
        dtype: The image's type, as in `ImageFolder`.
    """

    _parent_only = ("_items",)

    def __init__(
        self,
        images: str | Path,
        masks: str | Path,
        *,
        pad: int = 0,
        channels: Channels = 3,
        dtype: PixelType | None = None,
    ) -> None:
        self.images, self.masks, self.pad = full_path(images), full_path(masks), pad
        self.channels, self.dtype = checked_form(channels, dtype)
        if self.images.samefile(self.masks):
            raise ValueError(f"images and masks are both {brief(self.images)}. List such pairs in a Manifest.")
        cure = "To pair them otherwise, or to read only some, list them in a Manifest"
        pairs = paired_files(self.images, self.masks, IMAGE_SUFFIXES, UNREAD_IMAGE_SUFFIXES, cure)
        self._items = [MaskItem(*pair) for pair in pairs]
        image = image_field(self.channels, self.dtype, (self._read_image(item.path) for item in self._items))
        self.signature = image, Field(MASK_FIELD.shape, MASK_FIELD.dtype, pad, meta=MASK_FIELD.meta)

    def items(self) -> list[MaskItem]:
        return list(self._items)

    def sample(self, item: MaskItem, rng: np.random.Generator) -> Any:
        image, mask = self._read_image(item.path), read_mask(item.mask)
        check_channels(item.path, image, self.signature[0])
        if mask.shape != image.shape[:2]:
            raise bad_file(item.mask, f"the mask has shape {mask.shape}, but {brief(item.path)} has {image.shape[:2]}")
        return image, mask

    def _read_image(self, path: Path) -> np.ndarray:
        return read_image(path, None, self.channels, self.dtype)


def read_mask(path: Path, may_be_lossy: bool = False) -> np.ndarray:
    """The stored value of each pixel: its grey level, or its index in the palette."""
    with open(path, "rb") as file, image_files.open_image(path, file) as image:
        mode, tags = image.mode, image.tag_v2 if image.format == "TIFF" else None
        given_white = 65535 if mode.startswith("I") else 255
        stored_white = image_files.stored_white(image, file) or given_white
        is_lossy, pages = _is_lossy(image, file), image_files.count_pages(image, file)
        pixels = np.asarray(image_files.load_upright(image))  # This is done in any case, as Pillow notices truncation.
        has_lost_bits = stored_white > given_white
        has_planes = tags is not None and tags.get(PLANAR_CONFIGURATION) == SEPARATE_PLANES
        if has_lost_bits and not has_planes:
            pixels = _deep_channels(file, image_files.transposition_of(image))
    if is_lossy and not may_be_lossy:
        raise bad_file(
            path,
            "this mask has a lossy compression such as JPEG, which blurs each edge into other classes. Save masks as "
            "PNG. To take the values as they are, list it in a Manifest with kinds={'the column': 'mask'}",
        )
    if pages > 1:
        raise bad_file(path, f"the mask has {pages} pages. Save each as a file of its own")
    if has_lost_bits and has_planes:
        raise bad_file(path, "the mask has 16-bit colours in separate planes. Save it as grey levels")
    if mode == "F":
        raise bad_file(path, "a mask holds whole numbers, but this one has floating-point pixels")
    mask = _one_channel(path, pixels, mode) if pixels.ndim == 3 else pixels
    if tags is not None:
        mask = _as_tiff_stores(path, mask, mode, tags)
    if stored_white < given_white:
        mask = np.rint(mask * (stored_white / given_white))
    return mask.astype(np.int32)


def _is_lossy(image: Any, file: BinaryIO) -> bool:
    if image.format == "WEBP":
        return b"VP8 " in image_files.read_start(file, image_files.HEADER_BYTES)  # Lossless pixels follow "VP8L".
    return image.format in ("JPEG", "MPO") or "jpeg" in str(image.info.get("compression"))


def _deep_channels(file: BinaryIO, transposition: str | None) -> np.ndarray:
    """The three channels of an image that has more than 8 bits in each."""
    return image_files.transposed_pixels(image_files.decode_with_opencv(file), transposition)


def _as_tiff_stores(path: Path, mask: np.ndarray, mode: str, tags: Any) -> np.ndarray:
    """Undoes Pillow's inversion, and its taking all 8-bit values for unsigned and all 32-bit ones for signed."""
    is_signed = tags.get(SAMPLE_FORMAT, (1,))[0] == _SIGNED
    if mode in ("1", "L") and tags.get(PHOTOMETRIC, _WHITE_IS_ZERO) == _WHITE_IS_ZERO:
        mask = ~mask
    if mode == "L" and is_signed:
        return mask.view(np.int8)
    if mode == "I" and not is_signed and mask.min() < 0:
        raise bad_file(path, f"the mask holds {mask.view(np.uint32).max():,}, which is too large for int32")
    return mask


def _one_channel(path: Path, pixels: np.ndarray, mode: str) -> np.ndarray:
    if pixels.shape[2] > 2 and (pixels[..., 1:3] != pixels[..., :1]).any():
        raise bad_file(path, "the mask is in colour. Save it as grey levels or with a palette, a value to a class")
    if mode.endswith("A") and np.ptp(pixels[..., -1]) and not np.ptp(pixels[..., 0]):
        raise bad_file(path, "the mask has one value all over, as only its alpha varies. Save the alpha as grey levels")
    return pixels[..., 0]
