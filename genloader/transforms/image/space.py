"""Which axes of a field are space. The field's `kind` says so, and every step that handles pixels asks here.

| Kind | Axes |
|---|---|
| `"image"`, or none | (height, width) |
| `"video"` | (frames, height, width) |
| `"volume"` | (depth, height, width), all three of which are space |
| `"instance_masks"` | (objects, height, width) |
| `"mask"` | Those of its image, video or volume |

Channels may follow, except in instance masks. A step is written for an array that begins with the axes that it moves.
Whatever comes before those axes is a stack of planes, and `each_plane` gives every plane the same change.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from genloader.spec.signature import Slot
from genloader.transforms.fields import Operand

MASKS = "mask", "instance_masks"  # the kinds that are never interpolated
OPENCV_DTYPES = "uint8", "uint16", "int16", "float32", "float64"


class Space(NamedTuple):
    """The axes from `first` up to `end`, which are space, and the words for such a field in messages."""

    first: int
    end: int
    noun: str
    axes: str

    @property
    def rank(self) -> int:
        return self.end - self.first

    def size(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(shape[self.first : self.end])


IMAGE = Space(0, 2, "an image", "height, width")
VIDEO = Space(1, 3, "a video", "frames, height, width")
VOLUME = Space(0, 3, "a volume", "depth, height, width")
INSTANCES = Space(1, 3, "instance masks", "objects, height, width")

_BY_KIND: dict[str | None, Space] = {"image": IMAGE, "video": VIDEO, "volume": VOLUME, "instance_masks": INSTANCES}


def space_of_kind(kind: str | None) -> Space:
    return _BY_KIND.get(kind, IMAGE)


def find_space(slot: Operand, signature: Any) -> Space:
    """The space of a field, which must hold pixels. A mask has the space of the field that it belongs to."""
    space = space_of_kind(slot.kind)
    if slot.kind == "mask":
        owner = slot.linked(signature, "belongs_to")
        kinds = {one.field.meta.get("kind") for one in ([owner] if owner else Slot.all(signature))}
        spaces = {_BY_KIND[kind] for kind in kinds & {"image", "video", "volume"}}
        fix = 'Declare it with the field of its image as "belongs_to" in its meta.'
        slot.require(len(spaces) < 2, "to know whether a mask is that of an image, a video or a volume", fix)
        space = spaces.pop() if spaces else IMAGE
    require_pixels(slot, space)
    return space


def require_pixels(slot: Operand, space: Space) -> None:
    wanted, fix = f"{space.noun}, ({space.axes})", "Name another field with field=."
    if space != INSTANCES:
        wanted += f" or ({space.axes}, channels)"
    if space == IMAGE and len(slot.field.shape) == 4:
        fix = 'If it is a clip or a volume, declare it with meta={"kind": "video"} or meta={"kind": "volume"}.'
    suits = has_axes(slot, space) and slot.holds("biuf") and slot.kind not in ("boxes", "keypoints", "signal")
    slot.require(suits, wanted, fix)


def has_axes(slot: Slot, space: Space) -> bool:
    """Whether a field has the axes of this space, with or without channels."""
    return len(slot.field.shape) in ((space.end,) if space == INSTANCES else (space.end, space.end + 1))


def require_opencv_dtype(slot: Operand) -> None:
    slot.require(slot.field.dtype in OPENCV_DTYPES, f"one of {', '.join(OPENCV_DTYPES)}", "Convert it first.")


def require_sides(slot: Operand, space: Space, name: str, sides: Sequence[int]) -> None:
    """Raises unless an argument such as `size` has a number for each axis of the space."""
    if space.rank == 3:
        slot.require(len(sides) == 3, f"three numbers in {name} for a volume", f"Pass {name}=(depth, height, width).")
    else:
        fix = f'Pass {name}=(height, width), or declare the field with meta={{"kind": "volume"}}.'
        slot.require(len(sides) == 2, f"a volume for three numbers in {name}", fix)


def each_plane(change: Callable[[np.ndarray], np.ndarray], stack: np.ndarray) -> np.ndarray:
    """Changes each frame, slice or object of a stack, which must not be empty."""
    return np.stack([change(plane) for plane in stack])


def across_slices(change: Callable[[np.ndarray], np.ndarray], volume: np.ndarray) -> np.ndarray:
    """Changes each plane of (depth, width), so that a function for images can act along a volume's depth."""
    return np.stack([change(volume[:, row]) for row in range(volume.shape[1])], axis=1)


def as_one_tall_image(pixels: np.ndarray, height_axis: int) -> np.ndarray:
    """All the planes of a stack, one below the other."""
    return pixels.reshape(math.prod(pixels.shape[: height_axis + 1]), *pixels.shape[height_axis + 1 :])
