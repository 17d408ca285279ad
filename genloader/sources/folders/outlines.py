"""The mask of one object from its `segmentation` in COCO's format: polygons, or run lengths.

pycocotools draws polygons, so that each pixel is the one that COCO's evaluation takes. It trusts its input, so that is
checked first, and run lengths are expanded here.
"""

from typing import Any

import numpy as np

from genloader.errors import brief
from genloader.extras import require

_FURTHEST = 4  # times the image's longer side, that a corner may lie from the origin
_MOST_BITS = 40  # of one run's length


def mask_of(segmentation: Any, height: int, width: int) -> np.ndarray:
    """A boolean (height, width) array. A `ValueError` says what the annotation has that is wrong."""
    if isinstance(segmentation, dict):
        if (size := segmentation.get("size")) != [height, width]:
            raise ValueError(f"has a mask of size {brief(size)}, but its image has {[height, width]}")
        return _expanded(segmentation.get("counts"), height, width)
    if not isinstance(segmentation, list):
        raise ValueError(f"has the segmentation {brief(segmentation)}, which is neither polygons nor run lengths")
    is_flat = not any(isinstance(part, list) for part in segmentation)  # Some tools write a single polygon so.
    polygons = [_checked(polygon, max(height, width)) for polygon in ([segmentation] if is_flat else segmentation)]
    # Fewer than three corners enclose nothing, and pycocotools would take two for a box.
    if not (polygons := [polygon for polygon in polygons if len(polygon) >= 6]):
        return np.zeros((height, width), bool)
    tools = require("pycocotools.mask", "coco")
    return _expanded(tools.merge(tools.frPyObjects(polygons, height, width))["counts"].decode(), height, width)


def _checked(polygon: Any, side: int) -> list:
    is_numbers = isinstance(polygon, list) and all(type(value) in (int, float) for value in polygon)
    if not (is_numbers and len(polygon) % 2 == 0 and all(abs(value) <= _FURTHEST * side for value in polygon)):
        raise ValueError(f"has the polygon {brief(polygon)}, which is not x, y, x, y and so on within the image")
    return polygon


def _expanded(counts: Any, height: int, width: int) -> np.ndarray:
    """Runs of background and of the object take turns, down each column."""
    runs: Any = _unpacked(counts) if isinstance(counts, str) else counts
    is_lengths = isinstance(runs, list) and all(type(run) in (int, float) and run >= 0 and run % 1 == 0 for run in runs)
    if not (is_lengths and sum(runs) == height * width):
        raise ValueError(f"has run lengths that do not add up to the {height * width:,} pixels of its image")
    return np.repeat(np.arange(len(runs)) % 2 == 1, np.array(runs, np.int64)).reshape(width, height).T


def _unpacked(text: str) -> list[int] | None:
    """Each character holds five bits of a signed number, lowest first, and a bit that says whether more follow.

    From the fourth run on, the number is the difference from the run two before.
    """
    runs: list[int] = []
    value = bits = 0
    for character in text:
        if not 0 <= (code := ord(character) - ord("0")) < 64 or bits > _MOST_BITS:
            return None
        value, bits = value | (code & 31) << bits, bits + 5
        if not code & 32:
            signed = value - (1 << bits) if code & 16 else value
            runs.append(signed + runs[-2] if len(runs) > 2 else signed)
            value = bits = 0
    return None if bits else runs
