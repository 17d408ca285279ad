"""What the image transforms share: which fields are images, how OpenCV is called, and random rectangles."""

import math
from collections.abc import Callable

import numpy as np

from genloader.transforms.fields import Operand

OPENCV_DTYPES = "uint8", "uint16", "int16", "float32", "float64"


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
