"""What the image transforms share: which fields are images, how OpenCV is called, and random rectangles."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from genloader.transforms.fields import Operand, all_operands, warn

OPENCV_DTYPES = "uint8", "uint16", "int16", "float32", "float64"

_KINDS_BY_NAME = {
    "mask": r"(.*_)?(mask|segmentation)s?",
    "boxes": r"(.*_)?b?box(es)?",
    "keypoints": r"(.*_)?(keypoint|landmark)s?",
    "image": r"(.*_)?(image|img|photo)s?",
}
_MOST_COLUMNS = 6  # of a table of boxes or keypoints: the coordinates, a class and a score


def likely_kind(slot: Operand) -> str | None:
    """What it is marked as, or else what its name suggests. Only warnings rest on this."""
    if "kind" in slot.field.meta:
        return slot.kind
    return next((kind for kind, pattern in _KINDS_BY_NAME.items() if re.fullmatch(pattern, slot.name)), None)


def is_table(slot: Operand) -> bool:
    return len(slot.field.shape) == 2 and 2 <= (slot.field.shape[1] or 0) <= _MOST_COLUMNS


def doubt_first_field(user: Any, signature: Any, first: Operand, *, by_shape: bool = True) -> None:
    """Warns if a field is taken only because it comes first, when it looks like the annotation of another."""
    kind = likely_kind(first)
    is_annotation = kind in ("mask", "boxes", "keypoints")
    if user.field is not None or not (is_annotation or (by_shape and kind is None and is_table(first))):
        return
    for slot in all_operands(user, signature):
        shape = slot.field.shape
        has_pixels = len(shape) in (2, 3) and slot.holds("biuf") and not is_table(slot)
        differs = is_annotation or shape[:2] != first.field.shape
        if has_pixels and differs and slot.path != first.path and likely_kind(slot) in ("image", None):
            warn(
                f"{first.user} acts on {first}, a {first.field}, as it comes first, but {slot} looks like the image. "
                f"Pass field={slot.key!r}, or field={first.key!r} if you mean that one."
            )
            return


def require_image(slot: Operand, *, for_opencv: bool) -> None:
    slot.require(
        len(slot.field.shape) in (2, 3) and slot.holds("biuf") and slot.kind not in ("boxes", "keypoints", "signal"),
        "an image, (height, width) or (height, width, channels)",
    )
    if for_opencv:
        slot.require(slot.field.dtype in OPENCV_DTYPES, f"one of {', '.join(OPENCV_DTYPES)}", "Convert it first.")


def require_fill(slot: Operand, fill: float) -> None:
    with np.errstate(all="ignore"):
        fits = slot.holds("f") or np.array(fill).astype(slot.field.dtype) == fill
    slot.require(fits, f"a dtype that holds fill={fill:g}", "Give fill in the image's own units.")


def through_opencv(function: Callable[[np.ndarray], np.ndarray], image: np.ndarray) -> np.ndarray:
    """OpenCV drops a lone channel axis, and some of its functions take four channels at most."""
    if image.ndim == 3 and image.shape[2] > 4:
        return np.dstack([function(image[..., first : first + 4]) for first in range(0, image.shape[2], 4)])
    result = function(image)
    return result if result.ndim == image.ndim else result[..., None]


def random_rectangle(
    height: int, width: int, scale: tuple[float, float], ratio: tuple[float, float], rng: np.random.Generator
) -> tuple[int, int, int, int]:
    """(top, left, height, width), with a share of the area from `scale` and a width to height from `ratio`."""
    share, shape, down, across = rng.random(4).tolist()
    aspect = ratio[0] * (ratio[1] / ratio[0]) ** shape
    # Drawing from the areas that fit needs no retries. If none does, the shape counts for more than the area.
    largest = min(scale[1] * height * width, height * height * aspect, width * width / aspect)
    smallest = min(scale[0] * height * width, largest)
    area = smallest + share * (largest - smallest)
    rows, columns = max(1, round(math.sqrt(area / aspect))), max(1, round(math.sqrt(area * aspect)))
    return int(down * (height - rows + 1)), int(across * (width - columns + 1)), rows, columns
