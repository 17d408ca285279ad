"""Rotations, shifts, zooms and shears."""

import math
from typing import Any

import numpy as np

from genloader import arguments
from genloader.extras import opencv
from genloader.transforms import spans
from genloader.transforms.fields import Key, Operand
from genloader.transforms.image.geometry import Geometric
from genloader.transforms.image.images import require_fill, through_opencv
from genloader.transforms.spans import Span


class RandomAffine(Geometric):
    """Rotates, shifts, scales and shears an image about its centre, keeping its size.

    Args:
        degrees: Anticlockwise. Here and in `translate` and `shear`, one number x stands for (-x, x).
        translate: A share of the width, and apart from it of the height.
        scale: Above 1 enlarges.
        shear: Degrees, along the horizontal.
        fill: The value of uncovered pixels; masks then get their field's `pad`. By default the edge is repeated,
            so that a mask gains no new value.
        p: The probability that a sample is changed.
    """

    def __init__(
        self,
        degrees: Span = 0.0,
        *,
        translate: Span = 0.0,
        scale: Span = 1.0,
        shear: Span = 0.0,
        fill: float | None = None,
        p: float = 1.0,
        field: Key | None = None,
        mask: Key | None = None,
        boxes: Key | None = None,
        keypoints: Key | None = None,
    ) -> None:
        super().__init__(field, mask, boxes, keypoints)
        self.degrees = spans.centred_span("degrees", degrees)
        self.translate = spans.centred_span("translate", translate, 1)
        self.scale = spans.positive_span("scale", scale)
        self.shear = spans.centred_span("shear", shear, 89)
        self.fill = None if fill is None else arguments.number("fill", fill)
        self.p = arguments.number("p", p, 0, 1)

    def _check(self, image: Operand) -> None:
        super()._check(image)
        require_fill(image, self.fill or 0)

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Any:
        spans = self.degrees, self.translate, self.translate, self.scale, self.shear
        degrees, across, down, scale, shear = (a + u * (b - a) for (a, b), u in zip(spans, rng.random(5).tolist()))
        cos, sin = scale * math.cos(math.radians(degrees)), scale * math.sin(math.radians(degrees))
        slant = math.tan(math.radians(shear))
        linear = np.array([[cos, sin + cos * slant], [-sin, cos - sin * slant]])
        shift = (width * (0.5 + across), height * (0.5 + down)) - linear @ (width / 2, height / 2)
        return np.concatenate([linear, shift[:, None]], axis=1)

    def _move_image(self, image: np.ndarray, move: Any, slot: Operand) -> np.ndarray:
        return self._warp(image, move, opencv().INTER_LINEAR, self.fill or 0)

    def _move_mask(self, mask: np.ndarray, move: Any, slot: Operand) -> np.ndarray:
        if mask.dtype == np.uint8:
            return self._warp(mask, move, opencv().INTER_NEAREST, slot.field.pad)
        # OpenCV lacks most integer types, so it moves each pixel's number, and the values are looked up.
        height, width = mask.shape[:2]
        numbers = np.arange(height * width, dtype="float32" if height * width <= 2**24 else "float64")
        origins = self._warp(numbers.reshape(height, width), move, opencv().INTER_NEAREST, -1).astype(np.intp)
        moved = mask.reshape(height * width, *mask.shape[2:]).take(origins, axis=0)
        if self.fill is not None:
            moved[origins < 0] = slot.field.pad
        return moved

    def _warp(self, image: np.ndarray, matrix: np.ndarray, method: int, fill: float) -> np.ndarray:
        cv2 = opencv()
        on_indices = matrix.copy()
        on_indices[:, 2] += (matrix[:, 0] + matrix[:, 1] - 1) / 2
        border = cv2.BORDER_REPLICATE if self.fill is None else cv2.BORDER_CONSTANT
        options = {"flags": method, "borderMode": border, "borderValue": (float(fill),) * 4}
        return through_opencv(lambda planes: cv2.warpAffine(planes, on_indices, image.shape[1::-1], **options), image)


class RandomRotation(RandomAffine):
    """Rotates an image about its centre, by up to `degrees` either way or within a pair. See `RandomAffine`."""

    def __init__(
        self,
        degrees: Span,
        *,
        fill: float | None = None,
        p: float = 1.0,
        field: Key | None = None,
        mask: Key | None = None,
        boxes: Key | None = None,
        keypoints: Key | None = None,
    ) -> None:
        super().__init__(degrees, fill=fill, p=p, field=field, mask=mask, boxes=boxes, keypoints=keypoints)
