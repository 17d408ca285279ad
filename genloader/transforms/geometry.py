"""Transforms that move an image's pixels, and its masks, boxes and keypoints with them."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from genloader import arguments
from genloader.extras import opencv
from genloader.pipeline.blocks import rowwise
from genloader.transforms import spans
from genloader.transforms.fields import Key, Operand
from genloader.transforms.images import OPENCV_DTYPES, random_rectangle, require_fill, require_image, through_opencv
from genloader.transforms.scene import SceneTransform, moved_boxes, moved_keypoints
from genloader.transforms.spans import Size, Span

Interpolation = Literal["linear", "area", "cubic", "nearest"]
Direction = Literal["horizontal", "vertical"]


class Geometric(SceneTransform):
    """Draws one move for a sample. Subclasses say what it is as a matrix, and what it does to pixels."""

    p = 1.0
    size: tuple[int, int] | None = None

    def output_signature(self, signature: Any) -> Any:
        self._find_scene(signature)
        self._check(self._image)
        return self._scene_signature(signature, self.size)

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        image = self._image.get_single(sample)
        if self.p < 1 and rng.random() >= self.p:
            return sample
        if not image.size:
            raise ValueError(f"{self._image.user}: the image is empty; its shape is {image.shape}.")
        height, width = image.shape[:2]
        move = self._draw(height, width, rng)
        move_image = self._move_mask if self._image.kind == "mask" else self._move_image
        sample = self._image.put(sample, move_image(image, move, self._image))
        for slot in self._masks:
            sample = slot.put(sample, self._move_mask(self._get_mask(slot, sample, image), move, slot))
        if self._boxes or self._keypoints:
            matrix = self._matrix(move)
            for slot in self._boxes:
                sample = slot.put(sample, moved_boxes(slot, slot.get(sample), matrix, self.size or (height, width)))
            for slot in self._keypoints:
                sample = slot.put(sample, moved_keypoints(slot, slot.get(sample), matrix))
        return sample

    def _check(self, image: Operand) -> None:
        require_image(image, for_opencv=image.kind != "mask")

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Any:
        raise NotImplementedError

    def _matrix(self, move: Any) -> np.ndarray:
        return move

    def _move_image(self, image: np.ndarray, move: Any, slot: Operand) -> np.ndarray:
        raise NotImplementedError

    def _move_mask(self, mask: np.ndarray, move: Any, slot: Operand) -> np.ndarray:
        return self._move_image(mask, move, slot)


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

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Any:
        rows, columns = self.size
        if height < rows or width < columns:
            raise ValueError(
                f"CenterCrop cannot cut {self.size} from an image of {(height, width)}. "
                "Resize(size, crop_to_aspect_ratio=True) takes images of any size."
            )
        return (height - rows) // 2, (width - columns) // 2, rows, columns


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


def flip_matrix(direction: Direction, height: int, width: int) -> np.ndarray:
    return np.array([[-1.0, 0, width], [0, 1, 0]] if direction == "horizontal" else [[1.0, 0, 0], [0, -1, height]])


def flipped(image: np.ndarray, direction: Direction) -> np.ndarray:
    if direction == "vertical":
        return image[::-1]
    if image.dtype.name not in OPENCV_DTYPES or not image.size:
        return image[:, ::-1]
    # Copying a reversed view of interleaved channels takes NumPy many times as long.
    return through_opencv(lambda planes: opencv().flip(planes, 1), image)


class RandomFlip(Geometric):
    """Mirrors an image with probability `p`: `"horizontal"` swaps left and right, `"vertical"` top and bottom."""

    def __init__(
        self,
        direction: Direction = "horizontal",
        *,
        p: float = 0.5,
        field: Key | None = None,
        mask: Key | None = None,
        boxes: Key | None = None,
        keypoints: Key | None = None,
    ) -> None:
        super().__init__(field, mask, boxes, keypoints)
        self.direction, self.p = arguments.choice("direction", direction, Direction), arguments.number("p", p, 0, 1)

    def _check(self, image: Operand) -> None:
        pass  # nothing is interpolated, so any dtype will do

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Any:
        return height, width

    def _matrix(self, move: Any) -> np.ndarray:
        return flip_matrix(self.direction, *move)

    def _move_image(self, image: np.ndarray, move: Any, slot: Operand) -> np.ndarray:
        return flipped(image, self.direction)

    @rowwise
    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        images, slots = self._image.get(samples), (self._image, *self._masks, *self._boxes, *self._keypoints)
        if len(slots) > 1 or isinstance(images, list) or not images.size:
            return self._row_by_row(samples, rngs, slots)
        chosen = np.flatnonzero([rng.random() < self.p for rng in rngs] if self.p < 1 else [True] * len(images))
        picked, result = images[chosen], images.copy()
        if self.direction == "vertical":
            result[chosen] = picked[:, ::-1]
        else:  # as one tall image
            result[chosen] = flipped(picked.reshape(-1, *picked.shape[2:]), self.direction).reshape(picked.shape)
        return self._image.put(samples, result)

    def _row_by_row(self, samples: Any, rngs: Sequence[np.random.Generator], slots: Sequence[Operand]) -> Any:
        rows = []
        for row, rng in enumerate(rngs):
            sample = samples
            for slot in slots:
                sample = slot.put(sample, slot.get(samples)[row])
            rows.append(self.apply(sample, rng))
        for slot in slots:
            samples = slot.put(samples, [slot.get(row) for row in rows])
        return samples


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
