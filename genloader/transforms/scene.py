"""An image with the masks, boxes and keypoints that move with it.

A move is a 2x3 matrix on coordinates in which the image spans (0, 0) to (width, height), as boxes are given.
Keypoints are pixel indices, so half a pixel less. Rows are never dropped: labels in other fields stay aligned.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from genloader.errors import SignatureError
from genloader.pipeline.transform import Transform
from genloader.transforms.fields import Key, Operand, all_operands, find_operand
from genloader.transforms.images import require_image


class SceneTransform(Transform):
    """Finds the image and its companions: those that are named, or else those that `Field.meta` marks."""

    def __init__(self, field: Key | None, mask: Key | None, boxes: Key | None, keypoints: Key | None) -> None:
        self.field, self.mask, self.boxes, self.keypoints = field, mask, boxes, keypoints

    def _find_scene(self, signature: Any) -> None:
        self._image = image = find_operand(self, signature, self.field)
        require_image(image, for_opencv=False)
        keys = {"mask": self.mask, "boxes": self.boxes, "keypoints": self.keypoints}
        named = {kind: find_operand(self, signature, key) for kind, key in keys.items() if key is not None}
        taken = [slot.path for slot in (image, *named.values())]
        if len(set(taken)) < len(taken):
            raise SignatureError(f"{image.user}: field=, mask=, boxes= and keypoints= must name different fields.")
        others = [slot for slot in all_operands(self, signature) if slot.path not in taken]
        if image.kind == "mask" or any(slot.kind == "image" for slot in others):
            others = []  # a mark does not say which image it belongs to
        self._masks, self._boxes, self._keypoints = (
            [named[kind]] if kind in named else [slot for slot in others if slot.kind == kind] for kind in keys
        )
        for slot in self._masks:
            shape = slot.field.shape
            agrees = all(None in pair or pair[0] == pair[1] for pair in zip(shape[:2], image.field.shape))
            slot.require(len(shape) in (2, 3) and agrees, f"a mask of the size of {image.field}", "Check mask=.")
        for slots, columns, wanted in (self._boxes, 4, "boxes, (n, 4)"), (self._keypoints, 2, "keypoints, (n, 2)"):
            for slot in slots:
                shape = slot.field.shape
                suits = len(shape) in (1, 2) and (shape[-1] or 0) >= columns and slot.holds("iuf")
                slot.require(suits, wanted, "Further columns, such as a class, may follow the coordinates.")

    def _scene_signature(self, signature: Any, size: tuple[int | None, ...] | None) -> Any:
        """The signature with images and masks of a new size, if given, and every part marked for later steps."""
        for slot in self._image, *self._masks:
            kind = (slot.kind or "image") if slot is self._image else "mask"
            shape = (*size, *slot.field.shape[2:]) if size else slot.field.shape
            signature = slot.put(signature, replace(slot.field, shape=shape, meta={**slot.field.meta, "kind": kind}))
        for kind, slots in ("boxes", self._boxes), ("keypoints", self._keypoints):
            for slot in slots:
                meta = {**slot.field.meta, "kind": kind}
                signature = slot.put(signature, replace(slot.field, dtype=_coordinate_dtype(slot), meta=meta))
        return signature

    def _get_mask(self, slot: Operand, sample: Any, image: np.ndarray) -> np.ndarray:
        mask = slot.get(sample)
        if mask.shape[:2] != image.shape[:2]:
            raise ValueError(f"{slot.user}: the mask {slot} is {mask.shape[:2]}, but its image is {image.shape[:2]}.")
        return mask


def _coordinate_dtype(slot: Operand) -> str:
    return slot.field.dtype if slot.holds("f") else "float32"


def has_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1])


def moved_boxes(slot: Operand, boxes: np.ndarray, matrix: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """The upright boxes around the moved ones, clipped to the image. Those with no area become padding."""
    moved = boxes.astype(_coordinate_dtype(slot))
    start, end = boxes[..., :2].astype(float), boxes[..., 2:4].astype(float)
    centre = (start + end) / 2 @ matrix[:, :2].T + matrix[:, 2]
    reach = (end - start) / 2 @ np.abs(matrix[:, :2].T)
    corners = np.concatenate([centre - reach, centre + reach], axis=-1)
    moved[..., :4] = np.minimum(np.maximum(corners, 0), (size[1], size[0]) * 2)
    moved[..., :4][~(has_area(boxes) & has_area(moved))] = slot.field.pad
    return moved


def moved_keypoints(slot: Operand, keypoints: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    moved = keypoints.astype(_coordinate_dtype(slot))
    moved[..., :2] = (keypoints[..., :2] + 0.5) @ matrix[:, :2].T + (matrix[:, 2] - 0.5)
    return moved
