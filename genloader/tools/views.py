"""Chooses the frames of a video and the slices of a volume that a preview shows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from genloader.tools.appearance import first_picture

_MOST_FRAMES = 6
_AXES_OF_A_VOLUME = "depth", "height", "width"


class View(NamedTuple):
    """What one panel shows: a sample in which a video or a volume, and its masks, are replaced by one plane."""

    values: list[np.ndarray]
    name: str = ""
    extremes: np.ndarray | None = None  # the least and greatest value of all the planes, so that they are shaded alike


def count_views(kind: str, column: Sequence[np.ndarray]) -> int:
    """The panels that a field needs in each sample."""
    if kind == "video":
        return min(_MOST_FRAMES, max(1, *map(len, column)))
    return len(_AXES_OF_A_VOLUME) if kind == "volume" else 1


def views_of(index: int, values: list[np.ndarray], kinds: list[str]) -> list[View]:
    """The views of the field at `index`, which must not be empty."""
    pixels = values[index]
    if kinds[index] not in ("video", "volume"):
        return [View(values)]
    masks = [at for at, kind in enumerate(kinds) if kind == "mask" and values[at].shape[:3] == pixels.shape[:3]]
    cut = [index, *masks] if index == first_picture(kinds) else [index]
    if kinds[index] == "video":
        frames = np.linspace(0, len(pixels) - 1, min(len(pixels), _MOST_FRAMES)).round().astype(int)
        planes = [(0, frame, f"frame {frame}") for frame in frames]
    else:
        point = _point_in(values[masks[0]]) if masks else None
        point = point or [side // 2 for side in pixels.shape[:3]]
        planes = [(axis, at, f"{name} {at}") for axis, (name, at) in enumerate(zip(_AXES_OF_A_VOLUME, point))]
    shown = np.concatenate([pixels.take(at, axis).real.ravel() for axis, at, _ in planes]).astype(float)
    finite = shown[np.isfinite(shown)]
    extremes = np.array([finite.min(), finite.max()]) if finite.size else None
    views = []
    for axis, at, name in planes:
        row_step = -1 if axis else 1  # Depth runs towards a patient's head, so it is drawn upwards.
        plane = [value.take(at, axis)[::row_step] if number in cut else value for number, value in enumerate(values)]
        if plane[index].ndim == 3 and plane[index].shape[2] != 3:  # of a scan's several channels, the first is shown
            plane[index] = plane[index][..., :1]
        views.append(View(plane, name, extremes))
    return views


def _point_in(mask: np.ndarray) -> list[int] | None:
    """A voxel of the foreground, in the slice and the row that have most of it. None if there is no foreground."""
    if mask.ndim == 4:
        mask = mask[..., 0] if mask.shape[3] == 1 else mask.argmax(axis=3)
    is_class = mask > 0
    if not is_class.any():
        return None
    depth = int(is_class.sum(axis=(1, 2)).argmax())
    row = int(is_class[depth].sum(axis=1).argmax())
    columns = np.flatnonzero(is_class[depth, row])
    return [depth, row, int(columns[len(columns) // 2])]
