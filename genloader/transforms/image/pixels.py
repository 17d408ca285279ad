"""Transforms that change an image's values and leave everything in its place."""

import math
from typing import Any

import numpy as np

from genloader import arguments
from genloader.extras import opencv
from genloader.spec.field import Field
from genloader.transforms import spans
from genloader.transforms.fields import FieldTransform, Key, Operand
from genloader.transforms.image.images import (
    doubt_first_field,
    random_rectangle,
    require_fill,
    require_image,
    through_opencv,
)
from genloader.transforms.spans import Span

_LUMA = np.array([0.299, 0.587, 0.114])  # ITU-R BT.601, as in OpenCV's RGB2GRAY
_IDENTITY = np.eye(3)
_CROSS_GREY = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)  # the cross product with the grey axis


class PixelTransform(FieldTransform):
    def output_signature(self, signature: Any) -> Any:
        after = super().output_signature(signature)
        doubt_first_field(self, signature, self._slot)
        return after


class ColorJitter(PixelTransform):
    """Changes the brightness, contrast, saturation and hue of an RGB or grey image at random.

    Integers saturate, and a float image that lies within 0 to 1 stays there.

    Args:
        brightness: x multiplies the values by a factor from 1 - x to 1 + x.
        contrast: Likewise their distance from the image's mean grey.
        saturation: Likewise each pixel's distance from its own grey.
        hue: Turns the colours about the grey axis by up to this share of a full circle, at most 0.5.
        p: The probability that a sample is changed.
    """

    def __init__(
        self,
        brightness: float = 0.0,
        contrast: float = 0.0,
        saturation: float = 0.0,
        hue: float = 0.0,
        *,
        p: float = 1.0,
        field: Key | None = None,
    ) -> None:
        super().__init__(field, p)
        self.brightness = arguments.number("brightness", brightness, 0, 1)
        self.contrast = arguments.number("contrast", contrast, 0, 1)
        self.saturation = arguments.number("saturation", saturation, 0, 1)
        self.hue = arguments.number("hue", hue, 0, 0.5)

    def _prepare(self, slot: Operand) -> Field:
        require_image(slot, for_opencv=True)
        slot.require(slot.field.shape[2:] in ((), (1,), (3,)) and slot.kind != "mask", "an RGB or grey image")
        return slot.field

    def _change(self, value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        cv2 = opencv()
        draws = rng.uniform(-1, 1, 4).tolist()
        brightness, contrast = 1 + draws[0] * self.brightness, 1 + draws[1] * self.contrast
        saturation, angle = 1 + draws[2] * self.saturation, draws[3] * self.hue * math.tau
        means = cv2.mean(value) if self.contrast else (0, 0, 0)
        # All four changes are linear, so one matrix makes them in a single pass over the pixels.
        if value.shape[2:] == (3,):
            turn = math.cos(angle) * _IDENTITY + math.sin(angle) * _CROSS_GREY + (1 - math.cos(angle)) / 3
            colours, grey = turn @ (saturation * _IDENTITY + (1 - saturation) * _LUMA), _LUMA @ means[:3]
        else:
            colours, grey = _IDENTITY[:1, :1], means[0]
        offsets = np.full((len(colours), 1), (1 - contrast) * grey)
        matrix = brightness * np.concatenate([contrast * colours, offsets], axis=1)
        result = cv2.transform(value, matrix).reshape(value.shape)
        if value.dtype.kind == "f" and value.min() >= 0 and value.max() <= 1:
            result.clip(0, 1, out=result)
        return result


class GaussianBlur(PixelTransform):
    """Blurs an image with probability `p`. `sigma` is in pixels: one number, or a pair to draw from."""

    def __init__(self, sigma: Span = (0.1, 2.0), *, p: float = 1.0, field: Key | None = None) -> None:
        super().__init__(field, p)
        self.sigma = spans.positive_span("sigma", sigma)

    def _prepare(self, slot: Operand) -> Field:
        require_image(slot, for_opencv=True)
        slot.require(slot.kind != "mask", "an image")
        return slot.field

    def _change(self, value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        sigma = rng.uniform(*self.sigma)
        return through_opencv(lambda planes: opencv().GaussianBlur(planes, (0, 0), sigma), value)


class RandomErasing(PixelTransform):
    """Paints over a random rectangle of an image, with probability `p`.

    Args:
        scale: The rectangle's share of the image's area.
        ratio: Its width over its height.
        fill: Its value, in the image's own units.
    """

    def __init__(
        self,
        *,
        scale: Span = (0.02, 0.33),
        ratio: Span = (0.3, 3.3),
        fill: float = 0.0,
        p: float = 0.5,
        field: Key | None = None,
    ) -> None:
        super().__init__(field, p)
        self.scale, self.ratio = spans.positive_span("scale", scale, 1), spans.positive_span("ratio", ratio)
        self.fill = arguments.number("fill", fill)

    def _prepare(self, slot: Operand) -> Field:
        require_image(slot, for_opencv=False)
        require_fill(slot, self.fill)
        return slot.field

    def _change(self, value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        top, left, height, width = random_rectangle(value.shape[0], value.shape[1], self.scale, self.ratio, rng)
        erased = value.copy()
        erased[top : top + height, left : left + width] = self.fill
        return erased
