"""Transforms of boxes alone."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from genloader import arguments
from genloader.errors import SignatureError
from genloader.pipeline.transform import Transform
from genloader.transforms.fields import Key, Operand, all_operands, find_operand, key_list
from genloader.transforms.image.box_formats import BoxFormat, from_corners, known_format, require_corners, to_corners
from genloader.transforms.image.coordinates import check_boxes, coordinate_dtype, has_area
from genloader.transforms.image.images import likely_kind, require_image
from genloader.transforms.lags import Stragglers, Suspicion


def _find_boxes(user: Transform, signature: Any, key: Key | None) -> Operand:
    """The field that is named, or else the one that is marked, or else the one that looks like boxes."""
    if key is None:
        slots = [slot for slot in all_operands(user, signature) if slot.field.shape and slot.holds("iuf")]
        found = (
            [slot for slot in slots if slot.kind == "boxes"]
            or [slot for slot in slots if likely_kind(slot) == "boxes"]
            or [slot for slot in slots if slot.field.shape[1:] in ((4,), (5,)) and slot.kind is None]
        )
        if len(found) != 1:
            raise SignatureError(f"{type(user).__name__} cannot tell which field holds the boxes. Name it with boxes=.")
    boxes = found[0] if key is None else find_operand(user, signature, key)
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

    def __init__(
        self, source: BoxFormat, target: BoxFormat, *, boxes: Key | None = None, field: Key | None = None
    ) -> None:
        self.source = arguments.choice("source", source, BoxFormat)
        self.target = arguments.choice("target", target, BoxFormat)
        self.boxes, self.field = boxes, field

    def output_signature(self, signature: Any) -> Any:
        self._boxes = boxes = _find_boxes(self, signature, self.boxes)
        if (known := known_format(boxes)) not in (None, self.source):
            raise SignatureError(
                f"ConvertBoxes has source={self.source!r}, but an earlier step gave {boxes} as {known} or took it for "
                f"that. Pass source={known!r}, or convert before that step. If a step of your own has converted "
                f"them, declare its field with meta={{'box_format': {self.source!r}}}."
            )
        is_relative, will_be = self.source.startswith("rel_"), self.target.startswith("rel_")
        self._power, self._image = is_relative - will_be, None  # of the image's size
        if self._power:
            self._image = find_operand(self, signature, self.field)
            self._image.require(self._image.path != boxes.path, "an image, for its size")
            require_image(self._image, for_opencv=False)
        history = boxes.field.history.caught_up("scaling") if is_relative else boxes.field.history
        signature = boxes.put(signature, boxes.field.with_history(history))
        meta = {**boxes.field.meta, "kind": "boxes", "box_format": self.target}
        return boxes.changed(signature, dtype=coordinate_dtype(boxes), meta=meta)

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        boxes = self._boxes.get(sample)
        converted = boxes.astype(coordinate_dtype(self._boxes), order="C")
        rows = converted.reshape(-1, boxes.shape[-1])[:, :4]
        # Keras pads with -1, which is no box in any format.
        is_real = ~((rows == self._boxes.field.pad).all(axis=1) | (rows == -1).all(axis=1))
        corners = to_corners(rows[is_real].astype(float), self.source)
        if self._image:
            sides = self._size(self._image, sample)[::-1] * 2
            corners = corners * sides if self._power > 0 else corners / sides
        rows[is_real] = from_corners(corners, self.target)
        return self._boxes.put(sample, converted)

    def _size(self, image: Operand, sample: Any) -> tuple[int, ...]:
        """In a batch, it includes the padding. The model sees that too, but the given shares were not of it."""
        is_unknown_in_batch = self._power > 0 and None in image.field.shape[:2]
        pixels = image.get_single(sample) if is_unknown_in_batch else image.get(sample)
        return pixels.shape[-len(image.field.shape) :][:2]


class FilterBoxes(Transform):
    """Drops the boxes that are small, have vanished or are padding, and their rows in the aligned fields.

    Args:
        min_size: The least width and height of a box that stays, in pixels.
        boxes: Their field, unless it is marked or is the only one that could be.
        aligned: The fields with a row for each box. The `"labels"` in the boxes' own dict, as `Coco` gives them, need
            no naming.
    """

    def __init__(self, min_size: float = 1, *, boxes: Key | None = None, aligned: Sequence[Key] = ()) -> None:
        self.min_size = arguments.number("min_size", min_size, 0)
        self.boxes, self.aligned = boxes, key_list("aligned", aligned)

    def output_signature(self, signature: Any) -> Any:
        self._boxes = boxes = _find_boxes(self, signature, self.boxes)
        boxes.require(len(boxes.field.shape) == 2, "rows of boxes, (n, 4)", "Drop a whole sample with gl.Filter.")
        require_corners(boxes)
        named = [find_operand(self, signature, key) for key in self.aligned]
        for slot in named:
            fits = slot.field.shape and len({slot.field.shape[0], boxes.field.shape[0]} - {None}) < 2
            slot.require(fits, f"a row for each of the boxes, {boxes.field}", "Check aligned=.")
        self._aligned, self._stragglers = [], Stragglers(boxes)
        for slot in all_operands(self, signature):
            is_as_long = slot.field.shape[:1] == boxes.field.shape[:1]
            if slot == boxes:
                signature = slot.changed(signature, shape=_freed(slot), meta={**slot.field.meta, "kind": "boxes"})
            elif slot in named or (is_as_long and slot.path == (*boxes.path[:-1], "labels")):
                self._aligned.append(slot)
                signature = slot.changed(signature, shape=_freed(slot))
            elif is_as_long and _may_describe_boxes(slot):
                message = (
                    f"FilterBoxes drops rows of {boxes} but not of {slot}, which has as many. If it has a row for each "
                    f'box, pass aligned=[{slot.key!r}]; if not, declare another "kind" in its meta.'
                )
                signature = self._stragglers.leave(signature, slot, "random", Suspicion(message, axes=1))
        return signature

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        boxes = self._boxes.get_single(sample)
        check_boxes(self._boxes, boxes, (math.inf, math.inf))
        if self._stragglers:
            self._stragglers.check(sample)
        kept = has_area(boxes) & (boxes[:, 2:4] - boxes[:, :2] >= self.min_size).all(axis=1)
        for slot in self._boxes, *self._aligned:
            if len(rows := slot.get(sample)) != len(boxes):
                raise ValueError(f"FilterBoxes: {slot} has {len(rows)} rows, but {self._boxes} has {len(boxes)}.")
            sample = slot.put(sample, rows[kept])
        return sample


def _freed(slot: Operand) -> tuple:
    return None, *slot.field.shape[1:]


def _may_describe_boxes(slot: Operand) -> bool:
    if "kind" in slot.field.meta:
        return slot.kind in ("label", "one_hot", "boxes", "keypoints")
    comes_first = not any(slot.path) and len(slot.field.shape) > 1  # where the image is
    return likely_kind(slot) != "image" and not comes_first
