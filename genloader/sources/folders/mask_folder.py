"""Images and their masks, from two folders."""

import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from genloader.errors import brief
from genloader.pipeline.source import Source
from genloader.sources.files import bad_file, full_path, warn_of
from genloader.sources.folders.folder import files_in
from genloader.sources.folders.images import IMAGE_FIELD, IMAGE_SUFFIXES, JPEG_SUFFIXES, read_image
from genloader.sources.folders.masks import MASK_FIELD, read_mask
from genloader.spec.field import Field

_MOST_NAMED = 10


class MaskItem(NamedTuple):
    """The files of an image and of its mask."""

    path: Path
    mask: Path


class MaskFolder(Source):
    """Images with their masks, paired by the stems of their files' names.

    A sample is `(image, mask)`. The image is as in `ImageFolder`, and the mask is int32: the grey levels or palette
    indexes that its file stores. A file that has no partner is an error.

    Args:
        images: The folder of the images, which may lie at any depth.
        masks: That of the masks. Where stems repeat, partners must lie in subfolders of the same name.
        pad: What the mask gets wherever the image is padded or gets a `fill`, such as 255 for "ignore".
    """

    _parent_only = ("_items",)

    def __init__(self, images: str | Path, masks: str | Path, *, pad: int = 0) -> None:
        self.images, self.masks, self.pad = full_path(images), full_path(masks), pad
        self.signature = IMAGE_FIELD, Field(MASK_FIELD.shape, MASK_FIELD.dtype, pad, meta=MASK_FIELD.meta)
        if self.images.samefile(self.masks):
            raise ValueError(f"images and masks are both {brief(self.images)}. List such pairs in a Manifest.")
        self._items = _paired(self.images, self.masks)
        if lossy := next((item.mask for item in self._items if item.mask.suffix.lower() in JPEG_SUFFIXES), None):
            warn_of(
                lossy, "JPEG does not keep a mask's values. Save masks as PNG, or check that masks= is their folder"
            )

    def items(self) -> list[MaskItem]:
        return list(self._items)

    def sample(self, item: MaskItem, rng: np.random.Generator) -> Any:
        image, mask = read_image(item.path), read_mask(item.mask)
        if mask.shape != image.shape[:2]:
            raise bad_file(item.mask, f"the mask has shape {mask.shape}, but {brief(item.path)} has {image.shape[:2]}")
        return image, mask


def _paired(images: Path, masks: Path) -> list[MaskItem]:
    files = {images: _files(images, masks), masks: _files(masks, images)}
    stems_repeat = any(len({path.stem for path in paths}) < len(paths) for paths in files.values())
    by_image, by_mask = (_by_name(root, paths, stems_repeat) for root, paths in files.items())
    lonely = {
        "image(s) have no mask": [path.relative_to(images) for name, path in by_image.items() if name not in by_mask],
        "mask(s) have no image": [path.relative_to(masks) for name, path in by_mask.items() if name not in by_image],
    }
    if faults := [f"{len(paths):,} {fault}: {_some(paths)}" for fault, paths in lonely.items() if paths]:
        raise ValueError(
            f"In {brief(images)} and {brief(masks)}, {'; and '.join(faults)}. Partners have the same name but for the "
            "extension. To pair them otherwise, or to read only some, list them in a Manifest."
        )
    return [MaskItem(path, by_mask[name]) for name, path in by_image.items()]


def _files(root: Path, other: Path) -> list[Path]:
    """Without those of the other folder, if that lies within."""
    paths = list(files_in(root, IMAGE_SUFFIXES))
    if other.is_relative_to(root):
        paths = [path for path in paths if not path.is_relative_to(other)]
    if not paths:
        raise FileNotFoundError(f"No file in {brief(root)} ends in {', '.join(IMAGE_SUFFIXES)}.")
    return paths


def _by_name(root: Path, paths: list[Path], with_folders: bool) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in paths:
        name = str(path.relative_to(root).with_suffix("")) if with_folders else path.stem
        # macOS writes an accent as a character of its own.
        if (twin := found.setdefault(unicodedata.normalize("NFC", name), path)) != path:
            raise ValueError(f"{brief(twin)} and {brief(path)} have one stem, so neither can be paired. Remove one.")
    return found


def _some(paths: list[Path]) -> str:
    return ", ".join(map(brief, paths[:_MOST_NAMED])) + (" and more" if len(paths) > _MOST_NAMED else "")
