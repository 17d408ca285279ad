"""Transforms that cut a rectangle from an image, scale it, or both."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from genloader import arguments
from genloader.extras import opencv
from genloader.pipeline.blocks import rowwise
from genloader.transforms import spans
from genloader.transforms.fields import Key, Operand
from genloader.transforms.geometry import Geometric
from genloader.transforms.images import random_rectangle, through_opencv
from genloader.transforms.lags import Move
from genloader.transforms.spans import Size, Span

Interpolation = Literal["linear", "area", "cubic", "nearest"]


class Cropping(Geometric):
    """Scales a rectangle, drawn as (top, left, height, width), to `size`."""

    size: tuple[int, int]
    interpolation = "nearest"

    def _matrix(self, move: Any) -> np.ndarray:
        top, left, height, width = move
        down, across = self.size[0] / height, self.size[1] / width
        return np.array([[across, 0, -left * across], [0, down, -top * down]])

    def _move_image(self, image: np.ndarray, move: Any, slot: Operand) -> np.ndarray:
        top, left, height, width = move
        if self.interpolation == "nearest" or (height, width) == self.size:
            return self._move_mask(image, move, slot)
        cv2 = opencv()
        method = getattr(cv2, f"INTER_{self.interpolation.upper()}")
        part = image[top : top + height, left : left + width]
        return through_opencv(lambda planes: cv2.resize(planes, self.size[::-1], interpolation=method), part)

    def _move_mask(self, mask: np.ndarray, move: Any, slot: Operand) -> np.ndarray:
        top, left, height, width = move
        if (height, width) == self.size:
            return mask[top : top + height, left : left + width]
        # Indexing suits every dtype, and takes the pixel under each new centre; INTER_NEAREST is half a pixel off.
        rows, columns = (np.arange(1, 2 * new, 2) * old // (2 * new) for old, new in zip((height, width), self.size))
        return mask.take(top + rows, axis=0).take(left + columns, axis=1)


class Resize(Cropping):
    """Scales an image to a fixed size.

    Args:
        size: (height, width), or one number for a square.
        crop_to_aspect_ratio: Takes the largest central part of the right shape, so that nothing is stretched.
        interpolation: `"area"` is slower, but avoids aliasing when shrinking a lot. Masks always use `"nearest"`.
    """

    def __init__(
        self,
        size: Size,
        *,
        crop_to_aspect_ratio: bool = False,
        interpolation: Interpolation = "linear",
        field: Key | None = None,
        mask: Key | None = None,
        boxes: Key | None = None,
        keypoints: Key | None = None,
    ) -> None:
        super().__init__(field, mask, boxes, keypoints)
        self.size, self.crop_to_aspect_ratio = spans.height_width(size), crop_to_aspect_ratio
        self.interpolation = arguments.choice("interpolation", interpolation, Interpolation)

    def _kind_of_move(self) -> Move | None:
        return "fixed" if self.crop_to_aspect_ratio else "scaling"

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Any:
        if not self.crop_to_aspect_ratio:
            return 0, 0, height, width
        zoom = min(height / self.size[0], width / self.size[1])
        rows, columns = (max(1, round(zoom * side)) for side in self.size)
        return (height - rows) // 2, (width - columns) // 2, rows, columns


class CenterCrop(Cropping):
    """Cuts a fixed size from the middle of an image, without scaling. A smaller image is an error."""

    def __init__(
        self,
        size: Size,
        *,
        field: Key | None = None,
        mask: Key | None = None,
        boxes: Key | None = None,
        keypoints: Key | None = None,
    ) -> None:
        super().__init__(field, mask, boxes, keypoints)
        self.size = spans.height_width(size)

    def _check(self, image: Operand) -> None:
        fits = all(old is None or old >= new for old, new in zip(image.field.shape, self.size))
        image.require(fits, f"an image of at least {self.size}", "Resize it first.")

    def _kind_of_move(self) -> Move | None:
        return "fixed"

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Any:
        rows, columns = self.size
        if height < rows or width < columns:
            raise ValueError(
                f"CenterCrop cannot cut {self.size} from an image of {(height, width)}. "
                "Resize(size, crop_to_aspect_ratio=True) takes images of any size."
            )
        return (height - rows) // 2, (width - columns) // 2, rows, columns

    @rowwise
    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        if (images := self._lone_images(samples)) is None or self.p < 1:
            return self._row_by_row(samples, rngs)
        top, left, height, width = self._draw(images.shape[1], images.shape[2], rngs[0])
        return self._image.put(samples, images[:, top : top + height, left : left + width])


class RandomResizedCrop(Cropping):
    """Scales a random part of an image to a fixed size.

    Args:
        size: (height, width), or one number for a square.
        scale: The part's share of the image's area.
        ratio: The part's width over its height. Where no part has both, `ratio` holds and `scale` gives way.
        interpolation: As in `Resize`.
    """

    def __init__(
        self,
        size: Size,
        *,
        scale: Span = (0.08, 1.0),
        ratio: Span = (3 / 4, 4 / 3),
        interpolation: Interpolation = "linear",
        field: Key | None = None,
        mask: Key | None = None,
        boxes: Key | None = None,
        keypoints: Key | None = None,
    ) -> None:
        super().__init__(field, mask, boxes, keypoints)
        self.size = spans.height_width(size)
        self.scale, self.ratio = spans.positive_span("scale", scale, 1), spans.positive_span("ratio", ratio)
        self.interpolation = arguments.choice("interpolation", interpolation, Interpolation)

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Any:
        return random_rectangle(height, width, self.scale, self.ratio, rng)
