"""Steps that change the values of an image and move no pixel, after the helpers that all image steps share."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from genloader.arguments import number
from genloader.extras import opencv
from genloader.spec.field import Field
from genloader.transforms.attributes import Checked, Key, Span, positive_span
from genloader.transforms.fields import FieldTransform, Operand, find_operand, refuse_annotation_as_default
from genloader.transforms.image.space import (
    IMAGE,
    MASKS,
    VOLUME,
    across_slices,
    as_one_tall_image,
    each_plane,
    find_space,
    require_opencv_dtype,
)

_LUMA = 0.299, 0.587, 0.114  # ITU-R BT.601, as in OpenCV's RGB2GRAY


def require_fill(slot: Operand, fill: float) -> None:
    with np.errstate(all="ignore"):
        fits = slot.holds("f") or np.array(fill).astype(slot.field.dtype) == fill
    slot.require(fits, f"a dtype that holds fill={fill:g}", "Give fill in the image's own units.")


def through_opencv(function: Callable[[np.ndarray], np.ndarray], image: np.ndarray) -> np.ndarray:
    """Calls an OpenCV function, which may take only four channels at a time, and drops a channel axis of size 1."""
    if image.ndim == 3 and image.shape[2] > 4:
        return np.dstack([function(image[..., first : first + 4]) for first in range(0, image.shape[2], 4)])
    result = function(image)
    return result if result.ndim == image.ndim else result[..., None]


def random_rectangle(
    height: int, width: int, scale: tuple[float, float], ratio: tuple[float, float], rng: np.random.Generator
) -> tuple[int, int, int, int]:
    """Draws (top, left, height, width). `scale` bounds its share of the area, and `ratio` its width over height."""
    share, shape, down, across = rng.random(4).tolist()
    aspect = ratio[0] * (ratio[1] / ratio[0]) ** shape
    # Drawing only from the areas that fit needs no retries. If no area fits, the ratio is kept and the area shrinks.
    largest = min(scale[1] * height * width, height * height * aspect, width * width / aspect)
    smallest = min(scale[0] * height * width, largest)
    area = smallest + share * (largest - smallest)
    rows, columns = max(1, round(math.sqrt(area / aspect))), max(1, round(math.sqrt(area * aspect)))
    return int(down * (height - rows + 1)), int(across * (width - columns + 1)), rows, columns


class PixelTransform(FieldTransform):
    """A step that changes the values of one image, video or volume. All frames of a video change alike."""

    def output_signature(self, signature: Any) -> Any:
        self._space = find_space(find_operand(self, signature, self.field), signature)
        after = super().output_signature(signature)
        refuse_annotation_as_default(self, signature, self._slot)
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

    brightness = Checked(number, 0, 1)
    contrast = Checked(number, 0, 1)
    saturation = Checked(number, 0, 1)
    hue = Checked(number, 0, 0.5)

    _cache_revision = 1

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
        self.brightness, self.contrast, self.saturation, self.hue = brightness, contrast, saturation, hue

    def _prepare(self, slot: Operand) -> Field:
        require_opencv_dtype(slot)
        channels = slot.field.shape[self._space.end :]
        slot.require(channels in ((), (1,), (3,)) and slot.kind not in MASKS, "an RGB or grey image")
        return slot.field

    def _change(self, value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        cv2, shape = opencv(), value.shape
        if self._space != IMAGE:
            value = as_one_tall_image(value, 1)
        draws = [2 * draw - 1 for draw in rng.random(4).tolist()]
        brightness, contrast = 1 + draws[0] * self.brightness, 1 + draws[1] * self.contrast
        saturation, angle = 1 + draws[2] * self.saturation, draws[3] * self.hue * math.tau
        means = cv2.mean(value) if self.contrast else (0, 0, 0)
        # All four changes are linear, so one matrix makes them in a single pass over the pixels.
        if value.shape[2:] == (3,):
            grey = _LUMA[0] * means[0] + _LUMA[1] * means[1] + _LUMA[2] * means[2]
            matrix = _colour_matrix(brightness * contrast, saturation, angle, brightness * (1 - contrast) * grey)
        else:
            matrix = np.array([[brightness * contrast, brightness * (1 - contrast) * means[0]]])
        result = cv2.transform(value, matrix).reshape(shape)
        if value.dtype.kind == "f" and value.min() >= 0 and value.max() <= 1:
            result.clip(0, 1, out=result)
        return result


def _colour_matrix(gain: float, saturation: float, angle: float, offset: float) -> np.ndarray:
    """Blends each pixel with its own grey, turns it about the grey axis, multiplies it by `gain` and adds `offset`.

    It is worked out in plain numbers, as NumPy would take longer over so few than OpenCV does over a small image.
    """
    colour, grey = gain * saturation, gain * (1 - saturation)
    cosine, sine = math.cos(angle), math.sin(angle) / math.sqrt(3)
    shared = (1 - cosine) / 3
    # What the turn gives a channel of itself, of the channel before it, and of the one after it. It leaves grey alone.
    own, before, after = colour * (shared + cosine), colour * (shared + sine), colour * (shared - sine)
    red, green, blue = grey * _LUMA[0], grey * _LUMA[1], grey * _LUMA[2]
    return np.array(
        [
            [red + own, green + after, blue + before, offset],
            [red + before, green + own, blue + after, offset],
            [red + after, green + before, blue + own, offset],
        ]
    )


class GaussianBlur(PixelTransform):
    """Blurs an image with probability `p`. `sigma` is in pixels: one number, or a pair to draw from.

    A volume is blurred along all three axes, and a video frame by frame.
    """

    sigma = Checked(positive_span)

    def __init__(self, sigma: Span = (0.1, 2.0), *, p: float = 1.0, field: Key | None = None) -> None:
        super().__init__(field, p)
        self.sigma = sigma

    def _prepare(self, slot: Operand) -> Field:
        require_opencv_dtype(slot)
        slot.require(slot.kind not in MASKS, "an image")
        return slot.field

    def _change(self, value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        sigma = rng.uniform(*self.sigma)
        if self._space == IMAGE:
            return _blurred(value, sigma)
        value = each_plane(lambda plane: _blurred(plane, sigma), value)
        if self._space == VOLUME:
            return across_slices(lambda plane: _blurred(plane, sigma, only_down=True), value)
        return value


def _blurred(image: np.ndarray, sigma: float, only_down: bool = False) -> np.ndarray:
    kernel = (1, 0) if only_down else (0, 0)  # its width and height. OpenCV works out a side of 0 from sigma.
    return through_opencv(lambda planes: opencv().GaussianBlur(planes, kernel, sigma), image)


class RandomErasing(PixelTransform):
    """Paints over a random rectangle of an image, with probability `p`.

    Args:
        scale: The rectangle's share of the image's area.
        ratio: Its width over its height.
        fill: Its value, in the image's own units.
    """

    scale = Checked(positive_span, 1)
    ratio = Checked(positive_span)
    fill = Checked(number)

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
        self.scale, self.ratio, self.fill = scale, ratio, fill

    def _prepare(self, slot: Operand) -> Field:
        slot.require(self._space != VOLUME, "an image or a video", "It cannot erase a part of a volume.")
        require_fill(slot, self.fill)
        return slot.field

    def _change(self, value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        rows, columns = self._space.size(value.shape)
        top, left, height, width = random_rectangle(rows, columns, self.scale, self.ratio, rng)
        erased = value.copy()
        planes = erased if self._space.first else erased[np.newaxis]
        planes[:, top : top + height, left : left + width] = self.fill
        return erased
