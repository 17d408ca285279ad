"""Steps that convert and filter boxes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from genloader.arguments import choice, number
from genloader.errors import SignatureError
from genloader.pipeline.transform import Transform
from genloader.transforms.attributes import Checked, Key, key_list, optional
from genloader.transforms.fields import Operand, aligned_by_mark, all_operands, find_operand
from genloader.transforms.image.coordinates import (
    BoxFormat,
    check_boxes,
    coordinate_dtype,
    from_corners,
    has_area,
    known_format,
    require_corners,
    to_corners,
)
from genloader.transforms.image.objects import belongs_to_boxes, may_describe_rows
from genloader.transforms.image.space import VOLUME, find_space

_MOST_SHARE = 3  # of the image's size. A box that ends further out is given in pixels.


def _find_boxes(step: Transform, signature: Any, key: Key | None) -> Operand:
    """The field that is named, or else the one that is marked, or else the one that looks like boxes."""
    if key is None:
        slots = [slot for slot in all_operands(step, signature) if slot.field.shape and slot.holds("iuf")]
        found = (
            [slot for slot in slots if slot.kind == "boxes"]
            or [slot for slot in slots if slot.likely_kind == "boxes"]
            or [slot for slot in slots if slot.field.shape[1:] in ((4,), (5,)) and slot.kind is None]
        )
        if len(found) != 1:
            raise SignatureError(f"{type(step).__name__} cannot tell which field holds the boxes. Name it with boxes=.")
    boxes = found[0] if key is None else find_operand(step, signature, key)
    shape = boxes.field.shape
    boxes.require(
        len(shape) in (1, 2) and (shape[-1] or 0) >= 4 and boxes.holds("iuf"), "boxes, (n, 4)", "Check boxes=."
    )
    return boxes


class ConvertBoxes(Transform):
    """Converts boxes between Keras' formats. Rows of padding and further columns stay as they are.

    Args:
        source: `"xyxy"`, `"yxyx"`, `"xywh"` or `"center_xywh"`. With `rel_` before it, in shares of the image.
        target: The same for the result. Steps that move or filter boxes need `"xyxy"`.
        boxes: Their field, unless it is marked or is the only one that could be.
        field: The image, whose size the `rel_` formats need.
    """

    source = Checked(choice, BoxFormat)
    target = Checked(choice, BoxFormat)

    def __init__(
        self, source: BoxFormat, target: BoxFormat, *, boxes: Key | None = None, field: Key | None = None
    ) -> None:
        self.source, self.target, self.boxes, self.field = source, target, boxes, field

    def output_signature(self, signature: Any) -> Any:
        self._boxes = boxes = _find_boxes(self, signature, self.boxes)
        if (known := known_format(boxes)) not in (None, self.source):
            raise SignatureError(
                f"ConvertBoxes has source={self.source!r}, but an earlier step gave {boxes} as {known} or took it for "
                f"that. Pass source={known!r}, or convert before that step. If a step of your own has converted "
                f"them, declare its field with meta={{'box_format': {self.source!r}}}."
            )
        # The coordinates are multiplied by the image's size to this power, which is 1, 0 or -1.
        self._power = self.source.startswith("rel_") - self.target.startswith("rel_")
        self._image = None
        if self._power:
            self._image = find_operand(self, signature, self.field)
            self._image.require(self._image.path != boxes.path, "an image, for its size")
            self._space = find_space(self._image, signature)
            self._image.require(self._space != VOLUME, "an image or a video, as boxes have no depth")
        signature = boxes.changed(signature, dtype=coordinate_dtype(boxes))
        return boxes.marked(signature, kind="boxes", box_format=self.target)

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        boxes = self._boxes.get(sample)
        converted = boxes.astype(coordinate_dtype(self._boxes), order="C")
        rows = converted.reshape(-1, boxes.shape[-1])[:, :4]
        # Keras pads with -1, which is no box in any format.
        is_real = ~((rows == self._boxes.field.pad).all(axis=1) | (rows == -1).all(axis=1))
        corners = to_corners(rows[is_real].astype(float), self.source)
        sides = self._size(self._image, sample)[::-1] * 2 if self._image else None
        self._check_source(corners)
        if sides:
            corners = corners * sides if self._power > 0 else corners / sides
        rows[is_real] = from_corners(corners, self.target)
        return self._boxes.put(sample, converted)

    def _check_source(self, corners: np.ndarray) -> None:
        if (corners[:, 2:] < corners[:, :2]).any():
            found = "end before they start"
        elif self.source.startswith("rel_") and (corners > _MOST_SHARE).any():
            found = "are several times as large as the image"
        else:
            return
        raise SignatureError(
            f"ConvertBoxes has source={self.source!r}, but in that format some boxes of {self._boxes} {found}. "
            "Pass the format that they have, or correct them."
        )

    def _size(self, image: Operand, sample: Any) -> tuple[int, ...]:
        """The image's size. In a padded batch that includes the padding, so shares of it cannot become pixels."""
        is_unknown_in_batch = self._power > 0 and None in self._space.size(image.field.shape)
        pixels = image.get_single(sample) if is_unknown_in_batch else image.get(sample)
        return self._space.size(pixels.shape[-len(image.field.shape) :])


class FilterBoxes(Transform):
    """Drops the boxes that are small, have vanished or are padding, and their rows in the aligned fields.

    Args:
        min_size: The least width and height of a box that stays, in pixels.
        boxes: Their field, unless it is marked or is the only one that could be.
        aligned: The fields with a row for each box. Fields that an earlier step has aligned with the boxes need no
            naming, and neither do the `"labels"`, instance masks and keypoints in the boxes' own dict, as `Coco` gives
            them. Without this argument, any other field with as many rows is refused.
    """

    min_size = Checked(number, 0)
    aligned = Checked(optional(key_list))

    def __init__(self, min_size: float = 1, *, boxes: Key | None = None, aligned: Sequence[Key] | None = None) -> None:
        self.min_size, self.boxes, self.aligned = min_size, boxes, aligned

    def output_signature(self, signature: Any) -> Any:
        self._boxes = boxes = _find_boxes(self, signature, self.boxes)
        boxes.require(len(boxes.field.shape) == 2, "rows of boxes, (n, 4)", "Drop a whole sample with gl.Filter.")
        require_corners(boxes)
        named = [find_operand(self, signature, key) for key in self.aligned or ()]
        named += aligned_by_mark(self, signature, [boxes, *named])
        for slot in named:
            fits = slot.field.shape and len({slot.field.shape[0], boxes.field.shape[0]} - {None}) < 2
            slot.require(fits, f"a row for each of the boxes, {boxes.field}", "Check aligned=.")
        self._aligned_slots = []
        for slot in all_operands(self, signature):
            if slot == boxes:
                signature = slot.marked(_with_free_rows(slot, signature), kind="boxes")
            elif slot in named or belongs_to_boxes(slot, boxes):
                self._aligned_slots.append(slot)
                signature = slot.marked(_with_free_rows(slot, signature), aligned_with=boxes.key)
            elif self.aligned is None and may_describe_rows(slot, boxes):
                raise SignatureError(
                    f"FilterBoxes drops rows of {boxes}, but was not told whether {slot}, a {slot.field}, has a row "
                    f"for each box. If it has, pass aligned=[{slot.key!r}]. If not, pass aligned=[]."
                )
        return signature

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        boxes = self._boxes.get_single(sample)
        check_boxes(self._boxes, boxes, (math.inf, math.inf))
        kept = has_area(boxes) & (boxes[:, 2:4] - boxes[:, :2] >= self.min_size).all(axis=1)
        for slot in self._boxes, *self._aligned_slots:
            if len(rows := slot.get(sample)) != len(boxes):
                raise ValueError(f"FilterBoxes: {slot} has {len(rows)} rows, but {self._boxes} has {len(boxes)}.")
            sample = slot.put(sample, rows[kept])
        return sample


def _with_free_rows(slot: Operand, signature: Any) -> Any:
    return slot.changed(signature, shape=(None, *slot.field.shape[1:]))
