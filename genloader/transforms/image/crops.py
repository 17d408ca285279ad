"""Steps that cut a part from an image, a video or a volume, scale it, and pad it."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from genloader.arguments import choice, flag, number, require
from genloader.errors import SignatureError
from genloader.extras import opencv
from genloader.transforms.attributes import Checked, Key, Sides, Size, Span, optional, positive_span, sides
from genloader.transforms.fields import Operand
from genloader.transforms.image.pixels import random_rectangle, require_fill, through_opencv
from genloader.transforms.image.scene import Geometric
from genloader.transforms.image.space import (
    MASKS,
    VOLUME,
    across_slices,
    each_plane,
    require_opencv_dtype,
    require_sides,
)

Interpolation = Literal["linear", "area", "cubic", "nearest"]


class Cut(NamedTuple):
    """A part of an image, the size that it is scaled to, and its corner in the result, which it may overhang."""

    start: Sequence[int]
    part: tuple[int, ...]  # its size
    scaled: tuple[int, ...]
    corner: Sequence[int] | None = None  # None if the scaled part is the whole result


class Cropping(Geometric):
    """Draws a `Cut` for each sample."""

    size = Checked(sides)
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

    def _moves_in_depth(self) -> bool:
        return True

    def _size_for(self, size: tuple[Any, ...]) -> Any:
        return self.size

    def _check(self, image: Operand) -> None:
        require_sides(image, self._space, "size", self.size)

    def _matrix(self, move: Cut) -> np.ndarray:
        (top, left), (height, width), (rows, columns) = move.start, move.part, move.scaled
        y, x = move.corner or (0, 0)
        down, across = rows / height, columns / width
        return np.array([[across, 0, x - left * across], [0, down, y - top * down]])

    def _move_image(self, image: np.ndarray, move: Cut, slot: Operand) -> np.ndarray:
        fill = slot.field.pad if self.fill is None else self.fill
        return _placed(_scaled(image, move, self.interpolation), self.size, move.corner, fill)

    def _move_mask(self, mask: np.ndarray, move: Cut, slot: Operand) -> np.ndarray:
        return _placed(_scaled(mask, move, "nearest"), self.size, move.corner, slot.field.pad)


def _scaled(image: np.ndarray, cut: Cut, interpolation: str) -> np.ndarray:
    if cut.part != image.shape[: len(cut.part)]:
        image = image[tuple([slice(start, start + side) for start, side in zip(cut.start, cut.part)])]
    if cut.part == cut.scaled:
        return image
    if interpolation == "nearest":
        # Indexing suits every dtype, and takes the pixel under each new centre; INTER_NEAREST is half a pixel off.
        for axis, (old, new) in enumerate(zip(cut.part, cut.scaled)):
            image = image.take(np.arange(1, 2 * new, 2) * old // (2 * new), axis)
        return image
    if len(cut.scaled) == 2:
        return _resized(image, cut.scaled, interpolation)
    depth, height, width = cut.scaled
    slices = each_plane(lambda plane: _resized(plane, (height, width), interpolation), image)
    return across_slices(lambda plane: _resized(plane, (depth, width), interpolation), slices)


def _resized(image: np.ndarray, size: tuple[int, ...], interpolation: str) -> np.ndarray:
    cv2 = opencv()
    method = getattr(cv2, f"INTER_{interpolation.upper()}")
    return through_opencv(lambda planes: cv2.resize(planes, size[::-1], interpolation=method), image)


def _placed(image: np.ndarray, size: tuple[int, ...], corner: Sequence[int] | None, fill: Any) -> np.ndarray:
    """An array of `size` that holds the image from `corner` on, and `fill` everywhere else."""
    if corner is None:
        return image
    taken, given, is_covered = [], [], True
    for at, old, new in zip(corner, image.shape, size):
        first, end = at if at > 0 else 0, at + old if at + old < new else new  # `max` and `min` take longer
        if end - first < new:
            is_covered, end = False, max(first, end)
        taken.append(slice(first - at, end - at))
        given.append(slice(first, end))
    if is_covered:
        return image[tuple(taken)]
    result = np.full(size + image.shape[len(size) :], fill, image.dtype)
    result[tuple(given)] = image[tuple(taken)]
    return result


def _margins(outer: Sequence[int], inner: Sequence[int]) -> list[int]:
    """Where the inner size starts when it lies in the middle of the outer one."""
    return [(large - small) // 2 for large, small in zip(outer, inner)]


class Resize(Cropping):
    """Scales an image to a fixed size. Each of three arguments keeps it from being stretched.

    Args:
        size: (height, width), or one number for a square. A volume takes (depth, height, width).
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
        size: Sides,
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
            require(len(set(self.size)) == 1, "With keep_aspect_ratio, size", "one number", self.size)

    def output_signature(self, signature: Any) -> Any:
        self._check_arguments()
        return super().output_signature(signature)

    def _may_crop(self) -> bool:
        return self.crop_to_aspect_ratio

    def _may_pad(self) -> bool:
        return self.pad_to_aspect_ratio

    def _check(self, image: Operand) -> None:
        if not self.keep_aspect_ratio:
            super()._check(image)
        if image.kind not in MASKS:
            require_opencv_dtype(image)

    def _size_for(self, size: tuple[Any, ...]) -> Any:
        if not self.keep_aspect_ratio:
            return self.size
        if not all(size):
            return (None,) * len(size)
        return tuple(self.size[0] * side // min(size) for side in size)

    def _draw(self, size: tuple[int, ...], rng: np.random.Generator) -> Cut:
        if self.crop_to_aspect_ratio:
            part = _fitted(self.size, size)
            return Cut(_margins(size, part), part, self.size)
        origin = (0,) * len(size)
        if self.pad_to_aspect_ratio:
            scaled = _fitted(size, self.size)
            return Cut(origin, size, scaled, _margins(self.size, scaled))
        return Cut(origin, size, self._size_for(size))


def _fitted(shape: tuple[int, ...], room: tuple[int, ...]) -> tuple[int, ...]:
    """The largest size of this shape that fits."""
    zoom = min(most / side for side, most in zip(shape, room))
    return tuple(max(1, round(zoom * side)) for side in shape)


class CenterCrop(Cropping):
    """Cuts a fixed size from the middle of an image or a volume, without scaling. A smaller one is an error."""

    def __init__(
        self,
        size: Sides,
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
        super()._check(image)
        fits = all(old is None or old >= new for old, new in zip(image.field.shape[self._axes], self.size))
        image.require(fits, f"an image of at least {self.size}", "Resize it first.")

    def _draw(self, size: tuple[int, ...], rng: np.random.Generator) -> Cut:
        start = _margins(size, self.size)
        if min(start) < 0:
            raise ValueError(
                f"CenterCrop cannot cut {self.size} from an image of {size}. "
                "Resize(size, crop_to_aspect_ratio=True) takes images of any size."
            )
        return Cut(start, self.size, self.size)

    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        if (images := self._images_alone(samples)) is None or self.p < 1:
            return self._row_by_row(samples, rngs)
        (top, left), (height, width) = self._draw(images.shape[1:3], rngs[0]).start, self.size
        return self._image.put(samples, images[:, top : top + height, left : left + width])


class RandomCrop(Cropping):
    """Cuts a fixed size from a random place in an image, without scaling. A smaller image is padded at random.

    Args:
        size: (height, width), or one number for a square. A volume takes (depth, height, width).
        padding: Pixels to add on every side first, or a pair for above and below, and left and right. A volume takes
            three numbers.
        foreground: The share of crops that are centred on a random pixel of the mask that is neither 0 nor padding,
            as far as the edges allow. If the mask has no such pixel, the crop is from a random place.
        fill: The value of added pixels; by default the field's `pad`. Masks get theirs.
    """

    padding = Checked(sides, 0)
    foreground = Checked(number, 0, 1)
    fill = Checked(optional(number))

    def __init__(
        self,
        size: Sides,
        padding: Sides = 0,
        *,
        foreground: float = 0.0,
        fill: float | None = None,
        field: Key | None = None,
        mask: Key | None = None,
        boxes: Key | None = None,
        keypoints: Key | None = None,
        aligned: Sequence[Key] | None = None,
    ) -> None:
        super().__init__(field, mask, boxes, keypoints, aligned)
        self.size, self.padding, self.foreground, self.fill = size, padding, foreground, fill

    def _check(self, image: Operand) -> None:
        super()._check(image)
        self._padding = self.padding if any(self.padding) else (0,) * self._rank
        require_sides(image, self._space, "padding", self._padding)
        if self.foreground and not self._masks:
            raise SignatureError(f"RandomCrop has foreground=, but moves no mask with {image}. Name one with mask=.")

    def _may_pad(self) -> bool:
        size = self._image.field.shape[self._axes]
        return any(self.padding) or any((old or 0) < new for old, new in zip(size, self.size))

    def _draw_for(self, sample: Any, size: tuple[int, ...], rng: np.random.Generator) -> Cut:
        if self.foreground and rng.random() < self.foreground:
            is_foreground = self._foreground_of(sample)
            if len(places := np.flatnonzero(is_foreground)):
                centre = np.unravel_index(places[rng.integers(len(places))], size)
                wanted = [new // 2 - int(at) for new, at in zip(self.size, centre)]
                ranges = map(_corner_range, size, self.size, self._padding)
                corner = [min(max(at, low), high) for at, (low, high) in zip(wanted, ranges)]
                return Cut((0,) * len(size), size, size, corner)
        return self._draw(size, rng)

    def _foreground_of(self, sample: Any) -> np.ndarray:
        """For each pixel, whether the first mask has a class there in any frame, object or channel."""
        slot = self._masks[0]
        mask, moved = self._get_mask(slot, sample, self._image.get(sample)), self._moved_axes(slot)
        if "categories" in slot.field.meta:  # after OneHot, the first channel is the background
            mask = mask[..., 1:]
        is_class = (mask != 0) & (mask != slot.field.pad) if slot.field.pad else mask != 0
        other_axes = (*range(moved.start), *range(moved.stop, mask.ndim))
        return np.asarray(is_class.any(axis=other_axes)) if other_axes else is_class

    def _draw(self, size: tuple[int, ...], rng: np.random.Generator) -> Cut:
        corner = []
        for old, new, padding, draw in zip(size, self.size, self._padding, rng.random(len(size)).tolist()):
            low, high = _corner_range(old, new, padding)
            corner.append(low + int(draw * (high - low + 1)))
        return Cut((0,) * len(size), size, size, corner)

    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        if (images := self._images_alone(samples)) is None or self.p < 1:
            return self._row_by_row(samples, rngs)
        cuts = [self._draw(images.shape[1:3], rng) for rng in rngs]
        crops = [self._move_image(image, cut, self._image) for image, cut in zip(images, cuts)]
        return self._image.put(samples, np.stack(crops))


def _corner_range(old: int, new: int, padding: int) -> tuple[int, int]:
    """The least and the greatest corner on one axis. At those, the padded image is flush with an end of the crop."""
    other = new - old - padding
    return (other, padding) if other < padding else (padding, other)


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

    def _check(self, image: Operand) -> None:
        image.require(self._space != VOLUME, "an image or a video", "For a volume, use RandomCrop and Resize.")
        super()._check(image)
        if image.kind not in MASKS:
            require_opencv_dtype(image)

    def _draw(self, size: tuple[int, ...], rng: np.random.Generator) -> Cut:
        top, left, height, width = random_rectangle(size[0], size[1], self.scale, self.ratio, rng)
        return Cut((top, left), (height, width), self.size)
