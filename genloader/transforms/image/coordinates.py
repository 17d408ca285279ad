"""The formats of boxes, and how boxes and keypoints move.

A move is a 2x3 matrix on coordinates in which the image spans (0, 0) to (width, height). Boxes are given in those
coordinates. Keypoints are pixel indices, which are half a pixel less. A move never drops a row: a box that
vanishes becomes padding.

Values that plainly are in another format are refused. No value is ever converted by a guess.
"""

from typing import Literal, get_args

import numpy as np

from genloader.errors import SignatureError
from genloader.spec.field import Field
from genloader.transforms.fields import Operand

# These are Keras' names. `rel_` means shares of the image's size instead of pixels.
BoxFormat = Literal["xyxy", "xywh", "center_xywh", "yxyx", "rel_xyxy", "rel_xywh", "rel_center_xywh", "rel_yxyx"]

_OVERHANG = 1.1  # annotations often reach a little past their image


def to_corners(boxes: np.ndarray, name: str) -> np.ndarray:
    """Rows of (x1, y1, x2, y2), in the same units."""
    place, other = boxes[:, :2], boxes[:, 2:]
    match name.removeprefix("rel_"):
        case "xywh":
            return np.hstack([place, place + other])
        case "center_xywh":
            return np.hstack([place - other / 2, place + other / 2])
        case "yxyx":
            return boxes[:, [1, 0, 3, 2]]
    return boxes


def from_corners(corners: np.ndarray, name: str) -> np.ndarray:
    start, end = corners[:, :2], corners[:, 2:]
    match name.removeprefix("rel_"):
        case "xywh":
            return np.hstack([start, end - start])
        case "center_xywh":
            return np.hstack([(start + end) / 2, end - start])
        case "yxyx":
            return corners[:, [1, 0, 3, 2]]
    return corners


def known_format(boxes: Operand) -> str | None:
    name = boxes.field.meta.get("box_format")
    return name if name in get_args(BoxFormat) else None


def require_corners(boxes: Operand) -> None:
    if (name := known_format(boxes)) not in (None, "xyxy"):
        raise SignatureError(
            f"{boxes.step} needs boxes as corners in pixels, but {boxes} holds {name}. "
            f"Put ConvertBoxes({name!r}, 'xyxy') before it, or convert to {name} only after it."
        )


def coordinate_dtype(slot: Operand) -> str:
    return slot.field.dtype if slot.holds("f") else "float32"


def has_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1])


def moved_boxes(slot: Operand, boxes: np.ndarray, matrix: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """The upright boxes around the moved ones, clipped to the image. A row with no area becomes padding."""
    moved = boxes.astype(coordinate_dtype(slot))
    start, end = boxes[..., :2].astype(float), boxes[..., 2:4].astype(float)
    centre = (start + end) / 2 @ matrix[:, :2].T + matrix[:, 2]
    reach = (end - start) / 2 @ np.abs(matrix[:, :2].T)
    corners = np.concatenate([centre - reach, centre + reach], axis=-1)
    moved[..., :4] = np.minimum(np.maximum(corners, 0), (size[1], size[0]) * 2)
    erase_boxes(slot, moved, ~(has_area(boxes) & has_area(moved)))
    return moved


def erase_boxes(slot: Operand, boxes: np.ndarray, is_gone: np.ndarray) -> None:
    """Turns the rows that are gone into padding, in place. A further column may hold a class, and so loses it."""
    if is_gone.any():
        boxes[..., :4][is_gone] = slot.field.pad
        boxes[..., 4:][is_gone] = no_label(slot.field)


def no_label(field: Field) -> float:
    """What a box that is gone has in place of a label. 0 is a class, unless the field is known to be padded with it."""
    return field.pad if field.pad or field.meta.get("padded") else -1


def is_missing(slot: Operand, keypoints: np.ndarray, is_batch: bool = False) -> np.ndarray:
    """Which keypoints are NaN or lie at the field's pad.

    (0, 0) is a real pixel. So a pad of 0 counts only in a field that is known to be padded, and in every column.
    In COCO's form, (objects, points, 3), a row of zeros has no visibility, and is always missing.
    """
    points, pad = keypoints[..., :2], slot.field.pad
    missing = np.isnan(points).any(axis=-1)
    if len(slot.field.shape) == 3 and slot.field.shape[2] == 3:
        missing |= ~keypoints.any(axis=-1)
    if pad:
        return missing | (points == pad).all(axis=-1)
    if slot.field.meta.get("padded") or (is_batch and None in slot.field.shape):
        return missing | ~keypoints.any(axis=-1)
    return missing


def moved_keypoints(slot: Operand, keypoints: np.ndarray, matrix: np.ndarray, is_batch: bool = False) -> np.ndarray:
    moved, missing = keypoints.astype(coordinate_dtype(slot)), is_missing(slot, keypoints, is_batch)
    moved[..., :2] = (keypoints[..., :2] + 0.5) @ matrix[:, :2].T + (matrix[:, 2] - 0.5)
    moved[missing] = keypoints[missing]
    return moved


def check_boxes(slot: Operand, boxes: np.ndarray, size: tuple[float, ...]) -> None:
    """Refuses boxes whose values show that they are not corners in pixels."""
    if (boxes[..., 2:4] < boxes[..., :2]).any():
        found = "some end before they start. If they hold a width and a height"
    elif _OVERHANG < boxes[..., 2:4].max(initial=0) <= min(size):  # most samples, which need no closer look
        return
    elif _are_shares(real := boxes[has_area(boxes)][:, :4], size) and real[:, :2].any():
        # Boxes that start at (0, 0) are no evidence, because a crop may leave a speck of a box in that corner.
        found = "they lie within its first pixel. If they are shares of its size"
    elif not known_format(slot) and (_are_transposed(real, size) or (real[:, :2] >= size[::-1]).any()):
        found = (
            "some lie far outside it. If that is right, put ConvertBoxes('xyxy', 'xyxy') first, and they are clipped. "
            "If the image was resized without them, name them in that step. If y comes before x"
        )
    else:
        return
    raise SignatureError(
        f"{slot.step} takes the boxes in {slot} for corners in pixels of the image, (x1, y1, x2, y2), but {found}, "
        "convert them from that format first, with ConvertBoxes."
    )


def check_keypoints(slot: Operand, keypoints: np.ndarray, size: tuple[int, ...], is_batch: bool) -> None:
    """Refuses keypoints that look as if they were not x and y in pixels, or were missing without being declared so."""
    coordinates = keypoints[..., :2]
    if not keypoints.size or (coordinates.min() > _OVERHANG and coordinates.max() <= min(size)):  # most samples
        return
    is_present = ~is_missing(slot, keypoints, is_batch)
    points = coordinates[is_present]
    # A move can take a real point anywhere, but it cannot squeeze many into the first pixel.
    is_known = slot.field.meta.get("keypoint_format") == "xy"
    if _are_shares(np.abs(points), size) and (not is_known or len(np.unique(points, axis=0)) > 2):
        found = "they lie within its first one. If they are shares of its size, convert that format with gl.Map."
    elif is_known:
        return
    elif (stand_in := _stand_in(keypoints, is_present)) is not None:
        declared = f"pad={stand_in:g}" if stand_in else 'pad=0, meta={"padded": True}'
        found = (
            f"some lie at ({stand_in:g}, {stand_in:g}), as missing points often do. If they are missing, declare the "
            f"field as gl.Field({slot.field.shape}, {slot.field.dtype!r}, {declared}), and they stay as they are."
        )
    elif _are_transposed(points, size):
        found = "they fit it only with x and y exchanged. If y comes before x, convert that format with gl.Map."
    else:
        return
    raise SignatureError(
        f"{slot.step} takes the keypoints in {slot} for x and y in pixels of the image, but {found} If they are such "
        f'pixels, declare meta={{"keypoint_format": "xy"}}. To declare a field, put gl.Map(np.asarray, the_field, '
        f"field={slot.key!r}) first."
    )


def _stand_in(keypoints: np.ndarray, is_present: np.ndarray) -> float | None:
    """The coordinate of a point that seems to stand for a missing one, such as (-1, -1) or COCO's (0, 0, 0)."""
    x, y = keypoints[..., 0], keypoints[..., 1]
    is_zero = np.array(~keypoints.any(axis=-1))
    if keypoints.shape[-1] == 2:  # an outline, as of a page, often starts in the corner
        np.atleast_1d(is_zero)[..., 0] = False
    suspects = x[is_present & (is_zero | ((x == y) & (x < 0) & (x % 1 == 0)))]
    return float(suspects[0]) if len(suspects) else None


def _are_transposed(rows: np.ndarray, size: tuple[float, ...]) -> bool:
    """Whether rows that end in x and y reach far past the image, but would fit if y came first."""
    (height, width), (right, bottom) = size, rows[:, -2:].max(axis=0, initial=0)
    overhang = right > width * _OVERHANG or bottom > height * _OVERHANG
    return bool(overhang and right <= height and bottom <= width and rows.min() >= 0)


def _are_shares(values: np.ndarray, size: tuple[float, ...]) -> bool:
    return bool(
        values.size and min(size) > 2 and values.min() > -0.5 and values.max() <= _OVERHANG and (values % 1).any()
    )
