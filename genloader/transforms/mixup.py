"""`MixUp` and `CutMix`, which blend the samples of a batch. They go in the loader's `batch_transforms`."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from genloader.arguments import number, positive
from genloader.errors import SignatureError
from genloader.pipeline.transform import Transform
from genloader.transforms.attributes import Checked, Key, key_list, optional
from genloader.transforms.fields import (
    COMPANIONS,
    PICTURES,
    Operand,
    all_operands,
    find_operand,
    refuse_annotation_as_default,
)
from genloader.transforms.image.space import find_space

_ID_NAMES = r"(.*_)?(id|idx|index)"
_OUR_KINDS = "label", "one_hot", *PICTURES, "signal", "spectrogram"


class Mixing(Transform):
    """Gives each sample a partner in its batch, and weighs their labels by the share that `_mix` kept of each."""

    alpha = Checked(positive)
    p = Checked(number, 0, 1)
    aligned = Checked(optional(key_list))

    def __init__(
        self, alpha: float, p: float, field: Key | None, label: Key | None, aligned: Sequence[Key] | None
    ) -> None:
        self.alpha, self.p, self.field, self.label, self.aligned = alpha, p, field, label, aligned

    def _mixed_signature(self, signature: Any, most_axes: float) -> Any:
        """Finds the fields to blend. Apart from the data and the label, they may have `most_axes` axes at most."""
        self._data = find_operand(self, signature, self.field)
        others = [slot for slot in all_operands(self, signature) if slot.path != self._data.path]
        marked = [slot for slot in others if slot.kind in ("one_hot", "label")]
        named = [find_operand(self, signature, key) for key in self.aligned or ()]
        weights = [slot for slot in others if _is_weight(slot, signature, self._data)]
        if self.label is None:
            candidates = [slot for slot in marked or others if slot not in named]
            labels = [slot for slot in candidates if slot not in weights or slot.field.shape] or candidates
        else:
            labels = [find_operand(self, signature, self.label)]
        if len(labels) != 1 or labels[0] not in others:
            raise SignatureError(f"{self._data.step} needs one label beside the data. Name it with label=.")
        self._label = label = labels[0]
        label.require(
            label.holds("f") or label.kind == "one_hot",
            "labels that can be blended",
            "Encode them in the pipe, as in OneHot(source.class_names, field=1), and use a categorical loss.",
        )
        for slot in others:
            has_objects = slot.likely_kind in ("boxes", "keypoints", "instance_masks")
            suits = not has_objects if slot == label else slot.kind not in COMPANIONS
            slot.require(suits, "samples without masks, boxes or keypoints", "They would no longer match the image.")
        rest = [slot for slot in others if slot != label]
        if self.aligned is None:
            if label in weights and not label.name.startswith("sample_weight"):
                weights = []  # the label is the third part, so the sample is not Keras' (inputs, targets, weights)
            named = [one for one in rest if one in weights and len(one.field.shape) <= most_axes]
            # Whole numbers in third place may as well be ids, unless their name says that they are weights.
            named = [one for one in named if one.holds("f") or one.name.startswith("sample_weight")]
            _refuse_undecided([slot for slot in rest if slot not in named], named, label)
        elif len({slot.path for slot in named}) < len(named) or any(slot not in rest for slot in named):
            raise SignatureError(f"{label.step}: field=, label= and aligned= must name different fields.")
        self._blended = named
        for slot in named:
            slot.require(slot.holds("biuf"), "real numbers in aligned=", "Encode it with OneHot first.")
            slot.require(len(slot.field.shape) <= most_axes, "one value for the whole image", "Check aligned=.")
            slot.require(slot.kind != "label", "labels that can be blended", "Encode them with OneHot first.")
        for slot in label, *named:
            is_weightless = None not in slot.field.shape or not slot.field.pad
            fix = "Give that field pad=0, or its padding would be blended with its partner's values."
            slot.require(is_weightless, "padding that weighs nothing", fix)
            signature = _as_floats(slot, signature)
        return signature

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        data = self._data.get_batch(sample)
        count = len(data)
        if count < 2 or rng.random() >= self.p:
            return sample
        order = rng.permutation(count)
        partners = np.empty_like(order)
        partners[order] = np.roll(order, 1)  # one cycle through the batch, so that no sample is its own partner
        mixed, kept = self._mix(data, partners, rng.beta(self.alpha, self.alpha, count), rng)
        for slot in self._label, *self._blended:
            sample = slot.put(sample, _blend(slot.get(sample), partners, kept))
        return self._data.put(sample, mixed)

    def _mix(
        self, data: np.ndarray, partners: np.ndarray, kept: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError


def _is_weight(slot: Operand, signature: Any, data: Operand) -> bool:
    """Whether a field holds sample weights: it is named so, or it is the third part of a tuple of three."""
    is_third = isinstance(signature, tuple) and len(signature) == 3 and (data.path[0], slot.path[0]) == (0, 2)
    return slot.holds("biuf") and (is_third or slot.name in ("sample_weight", "sample_weights"))


def _refuse_undecided(unblended: list[Operand], blended: list[Operand], label: Operand) -> None:
    """Raises if a field of numbers would stay as it is, unless it is named as an id or has a kind of the user's."""
    numbers = [slot for slot in unblended if slot.holds("biuf") and not re.fullmatch(_ID_NAMES, slot.name)]
    if undecided := [slot for slot in numbers if "kind" not in slot.field.meta or slot.kind in _OUR_KINDS]:
        slot, keys = undecided[0], [one.key for one in blended]
        raise SignatureError(
            f"{slot.step} blends {label}, but was not told whether to blend {slot}, a {slot.field}. If it is a target, "
            f"an input or a sample weight, pass aligned={[*keys, slot.key]}. To leave it, pass aligned={keys}."
        )


def _as_floats(slot: Operand, signature: Any) -> Any:
    return signature if slot.holds("f") else slot.changed(signature, dtype="float32")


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
        aligned: Further fields that are blended as the label is, such as a second target. By default, sample weights
            of floats: the third part of a tuple of three, or a field named `sample_weight`. Without this argument,
            any other field of numbers is refused.
    """

    def __init__(
        self,
        alpha: float = 0.2,
        *,
        p: float = 1.0,
        field: Key | None = None,
        label: Key | None = None,
        aligned: Sequence[Key] | None = None,
    ) -> None:
        super().__init__(alpha, p, field, label, aligned)

    def output_signature(self, signature: Any) -> Any:
        signature = self._mixed_signature(signature, math.inf)
        refuse_annotation_as_default(self, signature, self._data, by_shape=False)
        self._data.require(self._data.holds("biuf"), "real numbers")
        return _as_floats(self._data, signature)

    def _mix(
        self, data: np.ndarray, partners: np.ndarray, kept: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        return _blend(data, partners, kept), kept


class CutMix(Mixing):
    """Pastes a rectangle of another image of the batch into each, and weighs their labels by area.

    Every frame of a video gets the same rectangle, and a volume gets a cuboid. The arguments are those of `MixUp`.
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        p: float = 1.0,
        field: Key | None = None,
        label: Key | None = None,
        aligned: Sequence[Key] | None = None,
    ) -> None:
        super().__init__(alpha, p, field, label, aligned)

    def output_signature(self, signature: Any) -> Any:
        signature = self._mixed_signature(signature, 1)
        self._space = find_space(self._data, signature)
        refuse_annotation_as_default(self, signature, self._data)
        fixed = all(self._data.field.shape[: self._space.end])
        self._data.require(fixed, "images of one size", "Resize them first, or padding would count as image.")
        self._label.require(len(self._label.field.shape) < 2, "one label for the whole image", "Check label=.")
        return signature

    def _mix(
        self, data: np.ndarray, partners: np.ndarray, kept: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        whole = np.array(self._space.size(data.shape[1:]))
        root = np.sqrt if len(whole) == 2 else np.cbrt
        sizes = np.rint(root(1 - kept)[:, None] * whole).astype(int)
        corners = rng.integers(whole - sizes + 1)
        mixed, all_frames = data.copy(), [slice(None)] * self._space.first
        for image, partner, start, end in zip(mixed, partners, corners.tolist(), (corners + sizes).tolist()):
            part = *all_frames, *map(slice, start, end)
            image[part] = data[partner][part]
        return mixed, 1 - sizes.prod(axis=1) / whole.prod()
