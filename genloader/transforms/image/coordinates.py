"""Moves boxes and keypoints, and notices those that are in another format.

A move is a 2x3 matrix on coordinates in which the image spans (0, 0) to (width, height), as boxes are given.
Keypoints are pixel indices, so half a pixel less. Rows are never dropped: labels in other fields stay aligned.
"""

import numpy as np

from genloader.transforms.fields import Operand, warn

_OVERHANG = 1.1  # annotations often reach a little past their image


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
    """Whether a point at the pad is no point. (0, 0) is a pixel, unless a step is known to have padded with it."""
    return bool(keypoints.field.pad) or keypoints.field.history.is_padded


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
    if (boxes[..., 2:4] < boxes[..., :2]).any():
        found = "some end before they start, so they become padding. If they hold a width and a height"
    elif slot.field.history.is_checked:  # a crop may have left only specks
        return
    elif _are_shares(real := boxes[has_area(boxes)][:, :4].astype(float), size):
        found = "they lie within its first pixel. If they are shares of its size"
    elif _are_transposed(real, size):
        found = "they reach far past it, so they are clipped. If y comes before x"
    else:
        return
    warn(
        f"{slot.user} takes the boxes in {slot} for corners in pixels of the image, (x1, y1, x2, y2), but {found}, "
        "convert them from that format first, with ConvertBoxes."
    )


def check_keypoints(slot: Operand, keypoints: np.ndarray, size: tuple[int, ...], is_batch: bool) -> None:
    rows = keypoints.reshape(-1, keypoints.shape[-1])
    points = rows[~is_padding(slot, rows), :2]
    if _are_shares(points[(points >= 0).all(axis=1)], size):
        warn(
            f"{slot.user} takes the keypoints in {slot} for pixels of the image, but they lie within its first one. "
            "If they are shares of its size, convert them from that format first, with gl.Map."
        )
    if slot.field.pad or not len(rows):
        return
    zeros_stay = has_padding(slot) or (is_batch and slot.field.shape[0] is None)
    # A point in the corner is likelier to be padding if it comes last, or if its further columns are 0 too.
    has_zeros = not rows.any(axis=1).all() if rows.shape[1] > 2 else len(rows) > 1 and not rows[-1].any()
    if (points == -1).all(axis=1).any() or (has_zeros and not zeros_stay):
        warn(
            f"{slot.user} moves keypoints of {slot} that lie at (0, 0) or (-1, -1) and look like padding. "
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
