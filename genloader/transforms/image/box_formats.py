"""The formats of boxes, by Keras' names. `rel_` before one means shares of the image instead of pixels."""

from typing import Literal, get_args

import numpy as np

from genloader.errors import SignatureError
from genloader.transforms.fields import Operand

BoxFormat = Literal["xyxy", "xywh", "center_xywh", "yxyx", "rel_xyxy", "rel_xywh", "rel_center_xywh", "rel_yxyx"]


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
    if (name := boxes.field.meta.get("box_format")) in get_args(BoxFormat):
        return name
    return "xyxy" if boxes.field.history.is_checked else None


def require_corners(boxes: Operand) -> None:
    if (name := known_format(boxes)) not in (None, "xyxy"):
        raise SignatureError(
            f"{boxes.user} needs boxes as corners in pixels, but {boxes} holds {name}. "
            f"Put ConvertBoxes({name!r}, 'xyxy') before it, or convert to {name} only after it."
        )
