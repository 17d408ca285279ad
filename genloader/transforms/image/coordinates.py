"""The formats of boxes, and how boxes and keypoints move.

A move is a 2x3 matrix on coordinates in which the image spans (0, 0) to (width, height). Boxes are given in those
coordinates. Keypoints are pixel indices, which are half a pixel less. A move never drops a row, so that labels in other
fields stay aligned.
"""

from typing import Literal, get_args

import numpy as np

from genloader.errors import SignatureError
from genloader.transforms.fields import Operand, warn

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
    """The upright boxes around the moved ones, clipped to the image. Those with no area become padding."""
    moved = boxes.astype(coordinate_dtype(slot))
    start, end = boxes[..., :2].astype(float), boxes[..., 2:4].astype(float)
    centre = (start + end) / 2 @ matrix[:, :2].T + matrix[:, 2]
    reach = (end - start) / 2 @ np.abs(matrix[:, :2].T)
    corners = np.concatenate([centre - reach, centre + reach], axis=-1)
    moved[..., :4] = np.minimum(np.maximum(corners, 0), (size[1], size[0]) * 2)
    moved[..., :4][~(has_area(boxes) & has_area(moved))] = slot.field.pad
    return moved


def has_padding(keypoints: Operand) -> bool:
    """Whether a point at the field's pad is padding. (0, 0) is a real pixel, unless the field is marked as padded."""
    return bool(keypoints.field.pad or keypoints.field.meta.get("padded"))


def is_padding(slot: Operand, keypoints: np.ndarray) -> np.ndarray:
    points, pad = keypoints[..., :2], slot.field.pad
    return (points == pad if pad == pad else np.isnan(points)).all(axis=-1)


def moved_keypoints(slot: Operand, keypoints: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    moved = keypoints.astype(coordinate_dtype(slot))
    moved[..., :2] = (keypoints[..., :2] + 0.5) @ matrix[:, :2].T + (matrix[:, 2] - 0.5)
    if has_padding(slot):
        moved[..., :2][is_padding(slot, keypoints)] = slot.field.pad
    return moved


def check_boxes(slot: Operand, boxes: np.ndarray, size: tuple[float, ...]) -> None:
    """Warns of boxes whose values show that they are not corners in pixels."""
    if (boxes[..., 2:4] < boxes[..., :2]).any():
        found = "some end before they start, so they become padding. If they hold a width and a height"
    elif _OVERHANG < boxes[..., 2:4].max(initial=0) <= min(size):  # most samples, which need no closer look
        return
    elif _are_shares(real := boxes[has_area(boxes)][:, :4], size) and real[:, :2].any():
        # Boxes that start at (0, 0) are no evidence, because a crop may leave a speck of a box in that corner.
        found = "they lie within its first pixel. If they are shares of its size"
    elif _are_transposed(real, size):
        found = "they reach far past it, so they are clipped. If y comes before x"
    else:
        return
    warn(
        f"{slot.step} takes the boxes in {slot} for corners in pixels of the image, (x1, y1, x2, y2), but {found}, "
        "convert them from that format first, with ConvertBoxes."
    )


def check_keypoints(slot: Operand, keypoints: np.ndarray, size: tuple[int, ...], is_batch: bool) -> None:
    """Warns of keypoints that look like shares of the image, or like padding that was not declared."""
    if not keypoints.size or keypoints[..., :2].min() > _OVERHANG:  # most samples, which need no closer look
        return
    rows = keypoints.reshape(-1, keypoints.shape[-1])
    points = rows[~is_padding(slot, rows), :2]
    if _are_shares(points[(points != -1).any(axis=1)], size):
        warn(
            f"{slot.step} takes the keypoints in {slot} for pixels of the image, but they lie within its first one. "
            "If they are shares of its size, convert them from that format first, with gl.Map."
        )
    if slot.field.pad or not len(rows):
        return
    zeros_stay = has_padding(slot) or (is_batch and slot.field.shape[0] is None)
    # A point in the corner is likelier to be padding if it comes last, or if its further columns are 0 too.
    has_zeros = not rows.any(axis=1).all() if rows.shape[1] > 2 else len(rows) > 1 and not rows[-1].any()
    if (points == -1).all(axis=1).any() or (has_zeros and not zeros_stay):
        warn(
            f"{slot.step} moves keypoints of {slot} that lie at (0, 0) or (-1, -1) and look like padding. "
            "Declare the field with pad=-1 and give missing points that value, and they stay as they are."
        )


def _are_transposed(boxes: np.ndarray, size: tuple[float, ...]) -> bool:
    (height, width), (right, bottom) = size, boxes[:, 2:].max(axis=0, initial=0)
    overhang = right > width * _OVERHANG or bottom > height * _OVERHANG
    return bool(overhang and right <= height and bottom <= width and boxes.min() >= 0)


def _are_shares(values: np.ndarray, size: tuple[float, ...]) -> bool:
    return bool(
        values.size and min(size) > 2 and values.min() > -0.5 and values.max() <= _OVERHANG and (values % 1).any()
    )
