"""Flips, rotations, shifts, zooms and shears. Only a flip acts on a volume's depth: the others move each slice."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from genloader.arguments import choice, number
from genloader.extras import opencv
from genloader.transforms.attributes import Checked, Key, Span, centred_span, optional, positive_span
from genloader.transforms.fields import Operand, all_operands
from genloader.transforms.image.coordinates import moved_boxes, moved_keypoints
from genloader.transforms.image.objects import Pairs, index_pairs
from genloader.transforms.image.pixels import require_fill, through_opencv
from genloader.transforms.image.scene import Geometric, SceneTransform
from genloader.transforms.image.space import OPENCV_DTYPES, VOLUME, as_one_tall_image

Direction = Literal["horizontal", "vertical", "depth"]


def flip_matrix(direction: Direction, height: int, width: int) -> np.ndarray:
    return np.array([[-1.0, 0, width], [0, 1, 0]] if direction == "horizontal" else [[1.0, 0, 0], [0, -1, height]])


_FLIPPED_BY_OPENCV = frozenset(map(np.dtype, OPENCV_DTYPES))  # Asking a dtype for its name takes longer than a flip.


def flipped(image: np.ndarray, direction: Direction) -> np.ndarray:
    """Mirrors an array that begins with (height, width), or for `"depth"` with depth."""
    if direction != "horizontal":
        return image[::-1]
    if image.dtype not in _FLIPPED_BY_OPENCV or not image.size:
        return image[:, ::-1]
    # Copying a reversed view of interleaved channels takes NumPy many times as long.
    return through_opencv(lambda planes: opencv().flip(planes, 1), image)


def _all_flipped(images: np.ndarray, direction: Direction, first_axis: int = 1) -> np.ndarray:
    """As `flipped`, for an array in which those axes begin at `first_axis`."""
    if direction != "horizontal":
        return np.flip(images, first_axis)
    return flipped(as_one_tall_image(images, first_axis), direction).reshape(images.shape)


class Flipping(SceneTransform):
    """A step that mirrors a whole scene."""

    direction = Checked(choice, Direction)
    swap = Checked(optional(index_pairs))

    _moves_masks_of_any_scale = True

    def _may_crop(self) -> bool:
        return False

    def _may_mirror(self) -> bool:
        return True

    def _moves_in_depth(self) -> bool:
        return self.direction == "depth"

    def _check(self, image: Operand) -> None:
        """Nothing is interpolated, so any dtype will do."""
        fix = 'Choose another direction, or declare the field with meta={"kind": "volume"}.'
        image.require(self.direction != "depth" or self._space == VOLUME, 'a volume for direction="depth"', fix)


class RandomFlip(Flipping, Geometric):
    """Mirrors an image with probability `p`.

    Args:
        direction: `"horizontal"` swaps left and right, `"vertical"` top and bottom, and `"depth"` reverses the
            slices of a volume.
        swap: The pairs of keypoints that change places, such as the two eyes, or `[]` for none. Several keypoints
            need it.
        aligned: Fields with a value for each keypoint, which change places too.
    """

    p = Checked(number, 0, 1)

    def __init__(
        self,
        direction: Direction = "horizontal",
        *,
        p: float = 0.5,
        field: Key | None = None,
        mask: Key | None = None,
        boxes: Key | None = None,
        keypoints: Key | None = None,
        aligned: Sequence[Key] | None = None,
        swap: Pairs | None = None,
    ) -> None:
        super().__init__(field, mask, boxes, keypoints, aligned)
        self.direction, self.p, self.swap = direction, p, swap

    def _draw(self, size: tuple[int, ...], rng: np.random.Generator) -> Any:
        return size

    def _matrix(self, move: Any) -> np.ndarray:
        return flip_matrix(self.direction, *move)

    def _move_image(self, image: np.ndarray, move: Any, slot: Operand) -> np.ndarray:
        return flipped(image, self.direction)

    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        if (images := self._images_alone(samples)) is None:
            return self._row_by_row(samples, rngs)
        chosen = np.flatnonzero([rng.random() < self.p for rng in rngs] if self.p < 1 else [True] * len(images))
        picked, result = images[chosen], images.copy()
        result[chosen] = _all_flipped(picked, self.direction)
        return self._image.put(samples, result)


class AppendFlipped(Flipping):
    """Doubles a batch by appending a mirrored copy of each image. Labels and other fields are repeated.

    The arguments are those of `RandomFlip`.
    """

    def __init__(
        self,
        direction: Direction = "horizontal",
        *,
        field: Key | None = None,
        mask: Key | None = None,
        boxes: Key | None = None,
        keypoints: Key | None = None,
        aligned: Sequence[Key] | None = None,
        swap: Pairs | None = None,
    ) -> None:
        super().__init__(field, mask, boxes, keypoints, aligned)
        self.direction, self.swap = direction, swap

    def output_signature(self, signature: Any) -> Any:
        self._find_scene(signature)
        self._check(self._image)
        self._slots = all_operands(self, signature)
        return self._scene_signature(signature, None)

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        size = self._image.get_batch(sample).shape[1:][self._moved_axes(self._image)][-2:]
        self._check_coordinates(sample, size, is_batch=True)
        matrix = flip_matrix(self.direction, *size)
        copies = sample
        for slot in self._masks:
            masks = slot.get(sample)
            if slot.kind == "instance_masks" and masks.size and not self._covers(slot, masks.shape[1:], size):
                raise ValueError(
                    f"AppendFlipped: the masks in {slot} are {masks.shape[2:]} in this batch, but the images are "
                    f"{size}. Give an image without objects masks of the shape (0, height, width)."
                )
        for slot in self._image, *self._masks:
            first_axis = 1 + self._moved_axes(slot).start
            copies = slot.put(copies, _all_flipped(slot.get(sample), self.direction, first_axis))
        for slot in self._boxes:
            copies = slot.put(copies, moved_boxes(slot, slot.get(sample), matrix, size))
        for slot in self._keypoints:
            copies = slot.put(copies, moved_keypoints(slot, slot.get(sample), matrix, is_batch=True))
        copies = self._follow_rows(copies, is_mirrored=True)
        for slot in self._slots:
            sample = slot.put(sample, np.concatenate([slot.get(sample), slot.get(copies)]))
        return sample


class RandomRot90(Geometric):
    """Turns an image by none, one, two or three quarters of a circle, each as often. Nothing is interpolated.

    A volume turns about its depth axis. An image that is not square gets a free height and width in the signature.
    """

    def __init__(
        self,
        *,
        field: Key | None = None,
        mask: Key | None = None,
        boxes: Key | None = None,
        keypoints: Key | None = None,
        aligned: Sequence[Key] | None = None,
    ) -> None:
        super().__init__(field, mask, boxes, keypoints, aligned)

    def _may_crop(self) -> bool:
        return False

    def _check(self, image: Operand) -> None:
        """Nothing is interpolated, so any dtype will do."""

    def _size_for(self, size: tuple[Any, ...]) -> Any:
        return size if size[0] == size[1] else (None, None)

    def _size_after(self, size: tuple[int, ...], move: Any) -> tuple[int, ...]:
        quarters, _ = move
        return size[::-1] if quarters % 2 else size

    def _draw(self, size: tuple[int, ...], rng: np.random.Generator) -> Any:
        return int(rng.integers(4)), size

    def _matrix(self, move: Any) -> np.ndarray:
        quarters, (height, width) = move
        anticlockwise = (
            [[1, 0, 0], [0, 1, 0]],
            [[0, 1, 0], [-1, 0, width]],
            [[-1, 0, width], [0, -1, height]],
            [[0, -1, height], [1, 0, 0]],
        )
        return np.array(anticlockwise[quarters], float)

    def _move_image(self, image: np.ndarray, move: Any, slot: Operand) -> np.ndarray:
        quarters, _ = move
        return np.rot90(image, quarters)


class RandomAffine(Geometric):
    """Rotates, shifts, scales and shears an image about its centre, keeping its size.

    Every slice of a volume gets the same move, so a volume turns about its depth axis.

    Args:
        degrees: Anticlockwise. Here and in `translate` and `shear`, one number x stands for (-x, x).
        translate: The shift, as a share of the width and of the height. The two directions are drawn separately.
        scale: Above 1 enlarges.
        shear: Degrees, along the horizontal.
        fill: The value of uncovered pixels; masks then get their field's `pad`. By default the edge is repeated,
            so that a mask gains no new value.
        p: The probability that a sample is changed.
    """

    degrees = Checked(centred_span)
    translate = Checked(centred_span, 1)
    scale = Checked(positive_span)
    shear = Checked(centred_span, 89)
    fill = Checked(optional(number))
    p = Checked(number, 0, 1)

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
        aligned: Sequence[Key] | None = None,
    ) -> None:
        super().__init__(field, mask, boxes, keypoints, aligned)
        self.degrees, self.translate, self.scale, self.shear = degrees, translate, scale, shear
        self.fill, self.p = fill, p

    def _check(self, image: Operand) -> None:
        super()._check(image)
        require_fill(image, self.fill or 0)

    def _draw(self, size: tuple[int, ...], rng: np.random.Generator) -> Any:
        height, width = size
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
        aligned: Sequence[Key] | None = None,
    ) -> None:
        super().__init__(
            degrees, fill=fill, p=p, field=field, mask=mask, boxes=boxes, keypoints=keypoints, aligned=aligned
        )
