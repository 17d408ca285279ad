"""Steps that cut a rectangle from an image, scale it, and pad it."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from genloader.arguments import choice, flag, number, require
from genloader.extras import opencv
from genloader.transforms.attributes import Checked, Key, Size, Span, height_width, optional, positive_span
from genloader.transforms.fields import Operand
from genloader.transforms.image.pixels import random_rectangle, require_fill, through_opencv
from genloader.transforms.image.scene import Geometric

Interpolation = Literal["linear", "area", "cubic", "nearest"]


class Cut(NamedTuple):
    """A part of an image, the size that it is scaled to, and its corner in the result, which it may overhang."""

    part: tuple[int, int, int, int]  # top, left, height, width
    scaled: tuple[int, int]
    corner: tuple[int, int] = (0, 0)


class Cropping(Geometric):
    """Draws a `Cut` for each sample."""

    size = Checked(height_width)
    interpolation: Any = "nearest"
    fill: Any = None  # what the image is padded with, if not its field's pad

    def output_signature(self, signature: Any) -> Any:
        signature = super().output_signature(signature)
        require_fill(self._image, self.fill or 0)
        if self._may_pad():
            for slot in (self._image, *self._masks) if self.fill is None else self._masks:
                signature = slot.padded(signature)
        return signature

    def _may_pad(self) -> bool:
        return False

    def _size_for(self, height: Any, width: Any) -> Any:
        return self.size

    def _matrix(self, move: Cut) -> np.ndarray:
        (top, left, height, width), (rows, columns), (y, x) = move
        down, across = rows / height, columns / width
        return np.array([[across, 0, x - left * across], [0, down, y - top * down]])

    def _move_image(self, image: np.ndarray, move: Cut, slot: Operand) -> np.ndarray:
        fill = slot.field.pad if self.fill is None else self.fill
        return _placed(_scaled(image, move, self.interpolation), self._size_for(*image.shape[:2]), move.corner, fill)

    def _move_mask(self, mask: np.ndarray, move: Cut, slot: Operand) -> np.ndarray:
        return _placed(_scaled(mask, move, "nearest"), self._size_for(*mask.shape[:2]), move.corner, slot.field.pad)


def _scaled(image: np.ndarray, cut: Cut, interpolation: str) -> np.ndarray:
    top, left, height, width = cut.part
    part = image[top : top + height, left : left + width]
    if (height, width) == cut.scaled:
        return part
    if interpolation == "nearest":
        # Indexing suits every dtype, and takes the pixel under each new centre; INTER_NEAREST is half a pixel off.
        rows, columns = (np.arange(1, 2 * new, 2) * old // (2 * new) for old, new in zip((height, width), cut.scaled))
        return image.take(top + rows, axis=0).take(left + columns, axis=1)
    cv2 = opencv()
    method = getattr(cv2, f"INTER_{interpolation.upper()}")
    return through_opencv(lambda planes: cv2.resize(planes, cut.scaled[::-1], interpolation=method), part)


def _placed(image: np.ndarray, size: tuple[int, int], corner: tuple[int, int], fill: Any) -> np.ndarray:
    """An array of `size` that holds the image from `corner` on, and `fill` everywhere else."""
    (y, x), (height, width) = corner, size
    seen = image[max(-y, 0) : max(height - y, 0), max(-x, 0) : max(width - x, 0)]
    if seen.shape[:2] == size:
        return seen
    result = np.full((*size, *image.shape[2:]), fill, image.dtype)
    result[max(y, 0) :, max(x, 0) :][: seen.shape[0], : seen.shape[1]] = seen
    return result


class Resize(Cropping):
    """Scales an image to a fixed size. Each of three arguments keeps it from being stretched.

    Args:
        size: (height, width), or one number for a square.
        crop_to_aspect_ratio: Takes the largest central part of the right shape.
        pad_to_aspect_ratio: Scales the whole image to fit, and pads it evenly on two sides.
        keep_aspect_ratio: Makes the shorter side `size`, and rounds the longer one down.
        fill: The value of the pixels that `pad_to_aspect_ratio` adds; by default the field's `pad`. Masks get theirs.
        interpolation: `"area"` is slower, but avoids aliasing when shrinking a lot. Masks always use `"nearest"`.
    """

    pad_to_aspect_ratio = Checked(flag)
    keep_aspect_ratio = Checked(flag)
    fill = Checked(optional(number))
    interpolation = Checked(choice, Interpolation)

    def __init__(
        self,
        size: Size,
        *,
        crop_to_aspect_ratio: bool = False,
        pad_to_aspect_ratio: bool = False,
        keep_aspect_ratio: bool = False,
        fill: float | None = None,
        interpolation: Interpolation = "linear",
        field: Key | None = None,
        mask: Key | None = None,
        boxes: Key | None = None,
        keypoints: Key | None = None,
        aligned: Sequence[Key] | None = None,
    ) -> None:
        super().__init__(field, mask, boxes, keypoints, aligned)
        self.size, self.fill, self.interpolation = size, fill, interpolation
        self.crop_to_aspect_ratio = crop_to_aspect_ratio
        self.pad_to_aspect_ratio = pad_to_aspect_ratio
        self.keep_aspect_ratio = keep_aspect_ratio
        self._check_arguments()

    def _check_arguments(self) -> None:
        if sum(map(bool, (self.crop_to_aspect_ratio, self.pad_to_aspect_ratio, self.keep_aspect_ratio))) > 1:
            raise ValueError(
                "Resize takes only one of crop_to_aspect_ratio, pad_to_aspect_ratio and keep_aspect_ratio."
            )
        if self.keep_aspect_ratio:
            require(self.size[0] == self.size[1], "With keep_aspect_ratio, size", "one number", self.size)

    def output_signature(self, signature: Any) -> Any:
        self._check_arguments()
        return super().output_signature(signature)

    def _may_crop(self) -> bool:
        return self.crop_to_aspect_ratio

    def _may_pad(self) -> bool:
        return self.pad_to_aspect_ratio

    def _size_for(self, height: Any, width: Any) -> Any:
        if not self.keep_aspect_ratio:
            return self.size
        if not (height and width):
            return None, None
        return tuple(self.size[0] * side // min(height, width) for side in (height, width))

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Cut:
        if self.crop_to_aspect_ratio:
            rows, columns = _fitted(self.size, (height, width))
            return Cut(((height - rows) // 2, (width - columns) // 2, rows, columns), self.size)
        if self.pad_to_aspect_ratio:
            rows, columns = _fitted((height, width), self.size)
            return Cut(
                (0, 0, height, width), (rows, columns), ((self.size[0] - rows) // 2, (self.size[1] - columns) // 2)
            )
        return Cut((0, 0, height, width), self._size_for(height, width))


def _fitted(shape: tuple[int, int], room: tuple[int, int]) -> tuple[int, int]:
    """The largest size of this shape that fits."""
    zoom = min(room[0] / shape[0], room[1] / shape[1])
    return max(1, round(zoom * shape[0])), max(1, round(zoom * shape[1]))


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
        aligned: Sequence[Key] | None = None,
    ) -> None:
        super().__init__(field, mask, boxes, keypoints, aligned)
        self.size = size

    def _check(self, image: Operand) -> None:
        fits = all(old is None or old >= new for old, new in zip(image.field.shape, self.size))
        image.require(fits, f"an image of at least {self.size}", "Resize it first.")

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Cut:
        rows, columns = self.size
        if height < rows or width < columns:
            raise ValueError(
                f"CenterCrop cannot cut {self.size} from an image of {(height, width)}. "
                "Resize(size, crop_to_aspect_ratio=True) takes images of any size."
            )
        return Cut(((height - rows) // 2, (width - columns) // 2, rows, columns), self.size)

    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        if (images := self._images_alone(samples)) is None or self.p < 1:
            return self._row_by_row(samples, rngs)
        top, left, height, width = self._draw(images.shape[1], images.shape[2], rngs[0]).part
        return self._image.put(samples, images[:, top : top + height, left : left + width])


class RandomCrop(Cropping):
    """Cuts a fixed size from a random place in an image, without scaling. A smaller image is padded at random.

    Args:
        size: (height, width), or one number for a square.
        padding: Pixels to add on every side first, or a pair for above and below, and left and right.
        fill: The value of added pixels; by default the field's `pad`. Masks get theirs.
    """

    padding = Checked(height_width, 0)
    fill = Checked(optional(number))

    def __init__(
        self,
        size: Size,
        padding: Size = 0,
        *,
        fill: float | None = None,
        field: Key | None = None,
        mask: Key | None = None,
        boxes: Key | None = None,
        keypoints: Key | None = None,
        aligned: Sequence[Key] | None = None,
    ) -> None:
        super().__init__(field, mask, boxes, keypoints, aligned)
        self.size, self.padding, self.fill = size, padding, fill

    def _check(self, image: Operand) -> None:
        pass  # nothing is interpolated, so any dtype will do

    def _may_pad(self) -> bool:
        return any(self.padding) or any((old or 0) < new for old, new in zip(self._image.field.shape, self.size))

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Cut:
        corner = []
        for old, new, padding, draw in zip((height, width), self.size, self.padding, rng.random(2).tolist()):
            low, high = sorted((padding, new - old - padding))  # with the padded image flush at either end
            corner.append(low + int(draw * (high - low + 1)))
        return Cut((0, 0, height, width), (height, width), (corner[0], corner[1]))

    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        if (images := self._images_alone(samples)) is None or self.p < 1:
            return self._row_by_row(samples, rngs)
        move = self._move_mask if self._image.kind == "mask" else self._move_image
        cuts = [self._draw(images.shape[1], images.shape[2], rng) for rng in rngs]
        return self._image.put(samples, np.stack([move(image, cut, self._image) for image, cut in zip(images, cuts)]))


class RandomResizedCrop(Cropping):
    """Scales a random part of an image to a fixed size.

    Args:
        size: (height, width), or one number for a square.
        scale: The part's share of the image's area.
        ratio: The part's width over its height. Where no part has both, `ratio` holds and `scale` gives way.
        interpolation: As in `Resize`.
    """

    scale = Checked(positive_span, 1)
    ratio = Checked(positive_span)
    interpolation = Checked(choice, Interpolation)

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
        aligned: Sequence[Key] | None = None,
    ) -> None:
        super().__init__(field, mask, boxes, keypoints, aligned)
        self.size, self.scale, self.ratio, self.interpolation = size, scale, ratio, interpolation

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Cut:
        return Cut(random_rectangle(height, width, self.scale, self.ratio, rng), self.size)
