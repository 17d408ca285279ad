"""A scene is an image with the masks, boxes and keypoints that move with it. These are its companions.

The rules are settled when the pipe is built:

- A companion moves if the step names it, or if its meta marks it with a `kind`. A step marks those that it names.
- Among several images, a marked companion moves with the one in its `belongs_to`, which the step sets too.
- Any other field that is shaped like a companion is refused, unless `field=` is given. Then it stays.
- `field=` does not excuse a field of a `Map` whose signature has dropped the mark of a companion.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from genloader.errors import SignatureError
from genloader.pipeline.transform import Transform
from genloader.transforms.attributes import Key
from genloader.transforms.fields import (
    COMPANIONS,
    Operand,
    all_operands,
    find_operand,
    refuse_annotation_as_default,
    row_by_row,
)
from genloader.transforms.image import coordinates
from genloader.transforms.image.pixels import require_image

_COLUMNS = {"boxes": 4, "keypoints": 2}  # that hold coordinates

Companion = tuple[str, Operand]  # a field, after the kind that it moves as


class SceneTransform(Transform):
    """A step that finds the image and its companions."""

    def __init__(self, field: Key | None, mask: Key | None, boxes: Key | None, keypoints: Key | None) -> None:
        self.field, self.mask, self.boxes, self.keypoints = field, mask, boxes, keypoints

    def _cache_facts(self) -> dict[str, Any]:
        return {"corrections": list(self._corrections) or None}

    def _find_scene(self, signature: Any, further: Sequence[Companion] = (), moves_pixels: bool = True) -> None:
        """Sets `_image`, `_masks`, `_boxes` and `_keypoints`. `further` holds fields that were named in another way."""
        self._image = image = find_operand(self, signature, self.field)
        require_image(image, for_opencv=False)
        keys = {"mask": self.mask, "boxes": self.boxes, "keypoints": self.keypoints}
        named = [(kind, find_operand(self, signature, key)) for kind, key in keys.items() if key is not None]
        named += further
        taken = [image.path, *(slot.path for _, slot in named)]
        if len(set(taken)) < len(taken):
            raise SignatureError(f"{image.step}: field=, mask=, boxes= and keypoints= must name different fields.")
        if "mask" not in dict(named):  # a user who names the mask has seen which field is which
            refuse_annotation_as_default(self, signature, image)
        others = [slot for slot in all_operands(self, signature) if slot.path not in taken]
        marked = _marked_companions(signature, image, named, others, moves_pixels)
        for kind, slot in *named, *marked:
            _require_fit(slot, kind, image)
        if moves_pixels and image.kind != "mask":
            for slot in others:
                _refuse_if_undecided(slot, image, is_image_named=self.field is not None)
        self._masks, self._boxes, self._keypoints = (
            [slot for its_kind, slot in (*named, *marked) if its_kind == kind] for kind in COMPANIONS
        )
        self._corrections = [f"{slot} moves" for kind, slot in marked if kind in dict(named)]
        self._corrections += [f"{slot} keeps its padding" for slot in self._keypoints if coordinates.has_padding(slot)]

    def _scene_signature(self, signature: Any, size: tuple[int | None, ...] | None) -> Any:
        """The signature in which the image and masks have the new size, if one is given, and every part is marked."""
        image = self._image
        for slot in (image, *self._masks) if size else ():
            signature = slot.changed(signature, shape=(*(size or ()), *slot.field.shape[2:]))
        for slot in *self._boxes, *self._keypoints:
            signature = slot.changed(signature, dtype=coordinates.coordinate_dtype(slot))
        for slot in self._boxes:
            signature = slot.marked(signature, box_format="xyxy")
        for kind, slots in zip(COMPANIONS, (self._masks, self._boxes, self._keypoints)):
            for slot in slots:
                signature = slot.marked(signature, kind=kind, belongs_to=image.key)
        return image.marked(signature, kind=image.kind or "image")

    def _check_coordinates(self, sample: Any, size: tuple[int, ...], is_batch: bool = False) -> None:
        for slot in self._boxes:
            coordinates.check_boxes(slot, slot.get(sample), size)
        for slot in self._keypoints:
            coordinates.check_keypoints(slot, slot.get(sample), size, is_batch)

    def _get_mask(self, slot: Operand, sample: Any, image: np.ndarray) -> np.ndarray:
        mask = slot.get(sample)
        if mask.shape[:2] != image.shape[:2]:
            raise ValueError(f"{slot.step}: the mask {slot} is {mask.shape[:2]}, but its image is {image.shape[:2]}.")
        return mask


def _marked_companions(
    signature: Any, image: Operand, named: list[Companion], others: list[Operand], moves_pixels: bool
) -> list[Companion]:
    """The marked fields among `others` that belong to this image."""
    images = [slot for slot in others if len(slot.field.shape) in (2, 3) and slot.kind not in COMPANIONS]
    other_images = [slot.path for slot in images]
    moving = [image.path, *(slot.path for _, slot in named)]
    for _, slot in named:
        if (owner := slot.linked(signature, "belongs_to")) and owner.path in other_images:
            raise SignatureError(
                f"{slot.step} would move {slot} with {image}, but it belongs to {owner}. If that is wrong, declare "
                f'it with "belongs_to": {image.key!r} in its meta, so that no earlier step moves it.'
            )
    found = []
    for slot in others:
        if slot.kind not in COMPANIONS or image.kind == "mask":
            continue
        owner = slot.linked(signature, "belongs_to")
        if owner and owner.path in other_images:
            continue
        if (owner and owner.path in moving) or all(other.kind != "image" for other in images):
            found.append((str(slot.kind), slot))
        elif moves_pixels and slot.kind not in dict(named):  # a step that names one mask leaves the other masks
            raise SignatureError(
                f"{slot.step} cannot tell which of several images {slot} belongs to. Pass {slot.kind}={slot.key!r} to "
                f'move it with {image}, or declare it with the field of its image as "belongs_to" in its meta.'
            )
    return found


def _require_fit(slot: Operand, kind: str, image: Operand) -> None:
    if kind == "image":
        require_image(slot, for_opencv=False)
    elif kind == "mask":
        fits = len(slot.field.shape) in (2, 3) and _may_be_equal(slot.field.shape, image.field.shape[:2])
        slot.require(fits, f"a mask of the size of {image.field}", "Check mask=.")
    else:
        fix = "Further columns, such as a class, may follow the coordinates."
        slot.require(_has_columns_for(slot, kind), f"{kind}, (n, {_COLUMNS[kind]})", fix)
    if kind == "boxes":
        coordinates.require_corners(slot)


def _may_be_equal(sizes: Sequence[int | None], others: Sequence[int | None]) -> bool:
    return all(size is None or other is None or size == other for size, other in zip(sizes, others))


def _has_columns_for(slot: Operand, kind: str) -> bool:
    shape = slot.field.shape
    return len(shape) in (1, 2) and (shape[-1] or 0) >= _COLUMNS[kind] and slot.holds("iuf")


def _refuse_if_undecided(slot: Operand, image: Operand, is_image_named: bool) -> None:
    if not (kind := _companion_by_shape(slot, image)):
        return
    if "unmarked_by" in slot.field.meta and "kind" not in slot.field.meta:
        step = slot.field.meta["unmarked_by"]
        to_leave = f'leave it by giving it meta={{"kind": None}} in {step}, whose signature dropped a mark'
    elif is_image_named:
        return
    else:
        to_leave = f"field={image.key!r} to leave every unmarked field where it is"
    raise SignatureError(
        f"{slot.step} moves {image}, but was not told whether {slot}, a {slot.field}, moves with it. "
        f"Pass {kind}={slot.key!r} to move it, or {to_leave}."
    )


def _companion_by_shape(slot: Operand, image: Operand) -> str | None:
    """The kind of companion that an unmarked field could be, if any."""
    shape, size = slot.field.shape, image.field.shape[:2]
    # A target image and a mask after OneHot have marks, but those do not say whether the field moves.
    is_undecided = "kind" not in slot.field.meta or slot.kind == "image" or (slot.kind == "one_hot" and len(shape) == 3)
    if not (is_undecided and slot.holds("biuf")):
        return None
    if slot.likely_kind in _COLUMNS and _has_columns_for(slot, str(slot.likely_kind)):
        return slot.likely_kind
    if slot.is_table and shape != size and slot.kind is None:
        return "boxes" if _has_columns_for(slot, "boxes") else "keypoints"
    if len(shape) in (2, 3) and _may_be_equal(shape, size):
        return "mask"
    if len(shape) == 3 and _may_be_equal(shape[1:], size):  # a mask for each object or class
        return "mask"
    return None


class Geometric(SceneTransform):
    """Draws one move for each sample, and gives it to the whole scene.

    A subclass writes `_draw`, `_move_image` for pixels and, unless the move is itself a matrix, `_matrix`.
    """

    p: Any = 1.0

    def output_signature(self, signature: Any) -> Any:
        self._find_scene(signature)
        self._check(self._image)
        return self._scene_signature(signature, self._size_for(*self._image.field.shape[:2]))

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        image = self._image.get_single(sample)
        self._check_coordinates(sample, image.shape[:2])
        if self.p < 1 and rng.random() >= self.p:
            return sample
        if not image.size:
            raise ValueError(f"{self._image.step}: the image is empty; its shape is {image.shape}.")
        height, width = image.shape[:2]
        move = self._draw(height, width, rng)
        move_image = self._move_mask if self._image.kind == "mask" else self._move_image
        sample = self._image.put(sample, move_image(image, move, self._image))
        for slot in self._masks:
            sample = slot.put(sample, self._move_mask(self._get_mask(slot, sample, image), move, slot))
        if self._boxes or self._keypoints:
            matrix, size = self._matrix(move), self._size_for(height, width) or (height, width)
            for slot in self._boxes:
                sample = slot.put(sample, coordinates.moved_boxes(slot, slot.get(sample), matrix, size))
            for slot in self._keypoints:
                sample = slot.put(sample, coordinates.moved_keypoints(slot, slot.get(sample), matrix))
        return sample

    def _check(self, image: Operand) -> None:
        """Raises if the image does not suit this step."""
        require_image(image, for_opencv=image.kind != "mask")

    def _size_for(self, height: Any, width: Any) -> Any:
        """The size of the result, or `None` if the image keeps its size. A side may be `None`, as in a signature."""
        return None

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Any:
        """The move for an image of this size, in whatever form the other methods take."""
        raise NotImplementedError

    def _matrix(self, move: Any) -> np.ndarray:
        """The move as a 2x3 matrix on coordinates."""
        return move

    def _move_image(self, image: np.ndarray, move: Any, slot: Operand) -> np.ndarray:
        raise NotImplementedError

    def _move_mask(self, mask: np.ndarray, move: Any, slot: Operand) -> np.ndarray:
        """As `_move_image`, but it must not interpolate."""
        return self._move_image(mask, move, slot)

    def _images_alone(self, block: Any) -> np.ndarray | None:
        """The images of a block, if they are one array and have no companions. They can then move all at once."""
        images = self._image.get(block)
        has_companions = self._masks or self._boxes or self._keypoints
        return None if has_companions or isinstance(images, list) or not images.size else images

    def _row_by_row(self, block: Any, rngs: Sequence[np.random.Generator]) -> Any:
        return row_by_row(self, block, rngs, [self._image, *self._masks, *self._boxes, *self._keypoints])
