"""Transforms of whole batches, for the loader's `batch_transforms`."""

from dataclasses import replace
from typing import Any

import numpy as np

from genloader import arguments
from genloader.errors import SignatureError
from genloader.pipeline.transform import Transform
from genloader.transforms.fields import Key, Operand, all_operands, find_operand
from genloader.transforms.geometry import Direction, flip_matrix, flipped
from genloader.transforms.images import require_image
from genloader.transforms.scene import SceneTransform, moved_boxes, moved_keypoints


class Mixing(Transform):
    """Gives each sample a partner in its batch, and weighs their labels by what `_mix` kept of each."""

    def __init__(self, alpha: float, p: float, field: Key | None, label: Key | None) -> None:
        self.alpha, self.p = arguments.positive("alpha", alpha), arguments.number("p", p, 0, 1)
        self.field, self.label = field, label

    def output_signature(self, signature: Any) -> Any:
        self._data = find_operand(self, signature, self.field)
        others = [slot for slot in all_operands(self, signature) if slot.path != self._data.path]
        marked = [slot for slot in others if slot.kind in ("one_hot", "label")]
        labels = (marked or others) if self.label is None else [find_operand(self, signature, self.label)]
        if len(labels) != 1 or labels[0] not in others:
            raise SignatureError(f"{self._data.user} needs one label beside the data. Name it with label=.")
        self._label = label = labels[0]
        label.require(
            label.holds("f") or label.kind == "one_hot",
            "labels that can be blended",
            "Encode them in the pipe, as in OneHot(source.class_names, field=1), and use a categorical loss.",
        )
        for slot in others:
            suits = slot == label or slot.kind not in ("mask", "boxes", "keypoints")
            slot.require(suits, "samples without masks, boxes or keypoints", "They would no longer match the image.")
        return _as_floats(label, signature)

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        data, labels = self._data.get_batch(sample), self._label.get(sample)
        count = len(data)
        if count < 2 or rng.random() >= self.p:
            return sample
        order = rng.permutation(count)
        partners = np.empty_like(order)
        partners[order] = np.roll(order, 1)  # one cycle, so that none is its own partner
        mixed, kept = self._mix(data, partners, rng.beta(self.alpha, self.alpha, count), rng)
        return self._label.put(self._data.put(sample, mixed), _blend(labels, partners, kept))

    def _mix(
        self, data: np.ndarray, partners: np.ndarray, kept: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError


def _as_floats(slot: Operand, signature: Any) -> Any:
    return signature if slot.holds("f") else slot.put(signature, replace(slot.field, dtype="float32"))


def _blend(values: np.ndarray, partners: np.ndarray, kept: np.ndarray) -> np.ndarray:
    blended = values[partners].astype(values.dtype if values.dtype.kind == "f" else np.float32, copy=False)
    weights = (1 - kept).astype(blended.dtype).reshape(-1, *[1] * (values.ndim - 1))
    blended -= values
    blended *= weights
    blended += values
    return blended


class MixUp(Mixing):
    """Blends each sample of a batch, and its label, with another. Integer data becomes float32 in the same units.

    Args:
        alpha: Each sample's weight is drawn from Beta(alpha, alpha).
        p: The probability that a batch is changed.
        label: The field of one-hot or float labels, if there is more than one candidate.
    """

    def __init__(
        self, alpha: float = 0.2, *, p: float = 1.0, field: Key | None = None, label: Key | None = None
    ) -> None:
        super().__init__(alpha, p, field, label)

    def output_signature(self, signature: Any) -> Any:
        signature = super().output_signature(signature)
        self._data.require(self._data.holds("biuf"), "real numbers")
        return _as_floats(self._data, signature)

    def _mix(
        self, data: np.ndarray, partners: np.ndarray, kept: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        return _blend(data, partners, kept), kept


class CutMix(Mixing):
    """Pastes a rectangle of another image of the batch into each, and weighs their labels by area.

    The arguments are those of `MixUp`.
    """

    def __init__(
        self, alpha: float = 1.0, *, p: float = 1.0, field: Key | None = None, label: Key | None = None
    ) -> None:
        super().__init__(alpha, p, field, label)

    def output_signature(self, signature: Any) -> Any:
        signature = super().output_signature(signature)
        require_image(self._data, for_opencv=False)
        fixed = all(self._data.field.shape[:2])
        self._data.require(fixed, "images of one size", "Resize them first, or padding would count as image.")
        self._label.require(len(self._label.field.shape) < 2, "one label for the whole image", "Check label=.")
        return signature

    def _mix(
        self, data: np.ndarray, partners: np.ndarray, kept: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        whole = np.array(data.shape[1:3])
        sizes = np.rint(np.sqrt(1 - kept)[:, None] * whole).astype(int)
        corners = rng.integers(whole - sizes + 1)
        mixed = data.copy()
        for image, partner, (top, left), (bottom, right) in zip(mixed, partners, corners, corners + sizes):
            image[top:bottom, left:right] = data[partner, top:bottom, left:right]
        return mixed, 1 - sizes.prod(axis=1) / whole.prod()


class AppendFlipped(SceneTransform):
    """Doubles a batch by appending a mirrored copy of each image. Labels and other fields are repeated."""

    def __init__(
        self,
        direction: Direction = "horizontal",
        *,
        field: Key | None = None,
        mask: Key | None = None,
        boxes: Key | None = None,
        keypoints: Key | None = None,
    ) -> None:
        super().__init__(field, mask, boxes, keypoints)
        self.direction = arguments.choice("direction", direction, Direction)

    def output_signature(self, signature: Any) -> Any:
        self._find_scene(signature)
        self._slots = all_operands(self, signature)
        return self._scene_signature(signature, None)

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        size = self._image.get_batch(sample).shape[1:3]
        matrix = flip_matrix(self.direction, *size)
        for slot in self._slots:
            values = slot.get(sample)
            if slot == self._image or slot in self._masks:
                copies = [flipped(image, self.direction)[None] for image in values]
            elif slot in self._boxes:
                copies = [moved_boxes(slot, values, matrix, size)]
            elif slot in self._keypoints:
                copies = [moved_keypoints(slot, values, matrix)]
                if slot.field.shape[0] is None:
                    copies[0][(values == slot.field.pad).all(axis=-1)] = slot.field.pad
            else:
                copies = [values]
            sample = slot.put(sample, np.concatenate([values, *copies]))
        return sample
