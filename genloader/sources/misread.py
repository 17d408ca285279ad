"""Whether release 1.0.0 read a file otherwise than today's readers do. The cache asks once for each entry it stored."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from genloader.sources import image_files
from genloader.sources.audio_parts import joined_parts
from genloader.sources.folder import FolderItem
from genloader.sources.masks import is_rescaled

_ORIENTATION, _TURNS = 274, range(2, 9)


def was_misread(path: Path, differs: Callable[[Path], bool]) -> bool:
    try:
        return differs(path)
    except (OSError, ValueError):
        return True  # computing it gives the error


def in_folder(root: Path, item: Any, differs: Callable[[Path], bool]) -> bool | None:
    """None if it is no item of that folder."""
    return was_misread(item.path, differs) if isinstance(item, FolderItem) and item.path.is_relative_to(root) else None


def image_differs(path: Path) -> bool:
    return _is_turned_otherwise(path) or image_files.header_tells(path, image_files.is_misdecoded)


def mask_differs(path: Path) -> bool:
    return _is_turned_otherwise(path) or is_rescaled(path)


def sound_differs(path: Path) -> bool:
    return bool(joined_parts(path))


def _is_turned_otherwise(path: Path) -> bool:
    """The release asked Pillow, which stops at the first broken tag."""
    from PIL import Image

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        with image_files.opened(path, image_files.contents(path)) as (image, turn), Image.open(path) as whole:
            then = 1 if image.format == "TIFF" else whole.getexif().get(_ORIENTATION)
    return then != turn and (then in _TURNS or turn in _TURNS)
