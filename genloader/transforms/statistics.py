"""Learns from a source: the mean and deviation of a field's channels, how often its values occur, and class weights.

Workers reduce each sample to a summary. The summaries are added up here in the order of the samples, so the result
does not depend on the workers.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.loading.scans import scan
from genloader.pipeline.source import Source
from genloader.pipeline.transform import Transform
from genloader.spec.field import Field
from genloader.spec.signature import Slot
from genloader.transforms.attributes import Key
from genloader.transforms.fields import PICTURES
from genloader.transforms.image.space import space_of_kind

_IMAGE_SIDE = 16  # A square field that is smaller is hardly an image.


def moments_of(source: Source, slot: Slot, purpose: str, options: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of each channel. NaN is a gap, and does not count."""
    step, shape = _Moments(slot), slot.field.shape
    if step.channels >= _IMAGE_SIDE and shape == (step.channels,) * 2 and "kind" not in slot.field.meta:
        raise SignatureError(
            f"{purpose} cannot tell whether {slot}, of shape {shape}, is a grey image or a series of channels. Give an "
            "image a last axis of size 1, or declare the field with meta={'kind': 'image'} or meta={'kind': 'signal'}."
        )
    total = np.zeros((3, 1, step.channels))
    for summaries in scan(source.pipe(step), purpose, options):
        total = _pooled(*np.concatenate([total, summaries.transpose(1, 0, 2)], axis=1))
    count, mean, squares = total[:, 0]
    if not count.all():
        raise ValueError(f"{purpose} found no values in channel {int(np.argmin(count))} of {slot}.")
    if not np.isfinite(total).all():
        raise ValueError(f"{purpose} found infinite or enormous values in {slot}. Mend them with a Map first.")
    return mean, np.sqrt(squares / count)


def _pooled(counts: np.ndarray, means: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Joins summaries along the first axis. Each is a count, a mean, and the sum of the squared distances from it."""
    count = counts.sum(0)
    shift = np.take_along_axis(means, counts.argmax(0)[None], 0)[0]  # With it, a constant's mean is exact.
    with np.errstate(all="ignore"):
        mean = shift + (counts * (means - shift)).sum(0) / np.maximum(count, 1)
        return np.stack([count, mean, (squares + counts * (means - mean) ** 2).sum(0)])[:, None]


class _Moments(Transform):
    """Replaces each sample with the summary of one field's channels, as `_pooled` takes it."""

    def __init__(self, slot: Slot) -> None:
        self._slot, self._has_channels = slot, _has_channels(slot.field)
        self.channels = (slot.field.shape[-1] or 1) if self._has_channels else 1

    def output_signature(self, signature: Any) -> Any:
        return Field((3, self.channels), "float64")

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        return self._of_one(self._slot.get(sample))

    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        column = self._slot.get(samples)
        if isinstance(column, list) or column[0].size != self.channels or self._slot.field.meta.get("padded"):
            return np.stack(list(map(self._of_one, column)))
        values = column.reshape(len(column), self.channels).astype(np.float64)  # Each value is its own mean.
        is_there = ~np.isnan(values)
        return np.stack([is_there, np.where(is_there, values, 0), np.zeros(values.shape)], axis=1)

    def _of_one(self, value: Any) -> np.ndarray:
        value = np.asarray(value)
        if self._slot.field.meta.get("padded"):
            value = _without_padded_edges(value, self._slot.field.pad, value.ndim - self._has_channels)
        summary = np.zeros((3, self.channels))
        channels = np.array(value.reshape(-1, self.channels).T, np.float64, order="C")
        if not channels.size:
            return summary
        is_gap = np.isnan(channels)
        with np.errstate(all="ignore"):
            shift = np.nan_to_num(np.fmin.reduce(channels, axis=1))
            channels -= shift[:, None]
            channels[is_gap] = 0
            count = channels.shape[1] - is_gap.sum(1)
            mean = channels.sum(1) / np.maximum(count, 1)
            channels -= mean[:, None]
            channels[is_gap] = 0
            summary[:] = count, shift + mean, np.square(channels, out=channels).sum(1)
        return summary


def _has_channels(field: Field) -> bool:
    """Whether the last axis holds channels or features. In a sound it is time, and in grey pixels it is the width."""
    kind, axes = field.meta.get("kind"), len(field.shape)
    is_sound = axes == 1 and ("sample_rate" in field.meta or bool(field.meta.get("padded")))
    is_picture = kind in PICTURES or (kind is None and field.dtype == "uint8")
    is_grey = is_picture and axes == space_of_kind(kind).end
    return bool(axes and field.shape[-1] and not (is_sound or is_grey))


def _without_padded_edges(value: np.ndarray, pad: Any, axes: int) -> np.ndarray:
    """Cuts off the rows at either end of the first few axes that hold nothing but the pad."""
    for axis in range(axes):
        others = tuple(other for other in range(value.ndim) if other != axis)
        real = np.flatnonzero((value != pad).any(others))
        value = value.take(np.arange(real[0], real[-1] + 1) if len(real) else [], axis)
    return value


def counts_of(source: Source, slot: Slot, purpose: str, options: dict[str, Any]) -> Counter:
    """How often each value occurs in a field, apart from its padding. Strings are counted as `bytes`."""
    counts = Counter[Any]()
    for values, times in scan(source.pipe(_Counts(slot)), purpose, options):
        for value, count in zip(values.ravel().tolist(), times.ravel().tolist()):
            counts[value] += count
    if slot.field.meta.get("padded"):
        counts.pop(slot.field.pad, None)
    return +counts  # The padding of the batches was counted 0 times.


class _Counts(Transform):
    """Replaces each sample with the distinct values of one field, and how often each occurs there."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot

    def output_signature(self, signature: Any) -> Any:
        shape = (None,) if self._slot.field.shape else ()
        return Field(shape, self._slot.field.dtype), Field(shape, "int64")

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        value = self._slot.get(sample)
        if not self._slot.field.shape:
            return value, 1
        if value.dtype.kind in "biuf":
            return np.unique(value, return_counts=True)
        counts = Counter(value.ravel().tolist())
        return np.array(list(counts), object), np.array(list(counts.values()), np.int64)

    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        column = self._slot.get(samples)
        if not self._slot.field.shape:
            return column, np.ones(len(column), np.int64)
        pairs = [self.apply(self._slot.put(samples, row), rngs[0]) for row in column]
        return [values for values, _ in pairs], [times for _, times in pairs]


def class_weights(source: Source, field: Key | None = None, **options: Any) -> dict[int, float]:
    """The `class_weight` for `fit` that makes all classes count equally. It reads the source once.

    A class's weight is the number of labels, divided by the number of classes and by that class's count. A class that
    never occurs is left out, and so are negative labels.

    Args:
        source: The training data.
        field: The labels, as numbers of classes, as a mask of them, or one-hot. By default it is the second part
            of the sample, or else the field that is marked as labels.
        options: The loader's `workers`, `backend`, `memory_limit`, `timeout_s`, `on_error` and `max_errors`.
    """
    source = Source.pipe(source)  # It raises if this is no source, and makes each part of the signature a `Field`.
    slot = _labels_in(source.signature) if field is None else Slot.find(source.signature, field)
    if slot.field.dtype == "string":
        raise SignatureError(f"class_weights needs the numbers of classes, but {slot} holds strings.")
    if _is_one_hot(slot.field):
        source = source.pipe(_ClassNumbers(slot))
        slot = Slot.find(source.signature)
    counts = counts_of(source, slot, "class_weights", options)
    if fractions := [value for value in counts if not float(value).is_integer()]:
        raise ValueError(f"class_weights needs the numbers of classes, but {slot} has the value {fractions[0]}.")
    if _may_be_one_hot(slot.field, counts):
        raise ValueError(
            f"class_weights cannot tell whether the integers of {slot} are one-hot rows or a class for each place. "
            "If they are one-hot, make them floats. Otherwise declare the field with meta={'kind': 'mask'}."
        )
    found = {int(value): counts[value] for value in sorted(counts) if value >= 0}
    return {number: sum(found.values()) / (len(found) * count) for number, count in found.items()}


def _labels_in(signature: Any) -> Slot:
    slots = Slot.all(signature)
    second = [slot for slot in slots if slot.path[:1] == (1,)]
    marked = [slot for slot in slots if slot.field.meta.get("kind") == "label"]
    named = [slot for slot in slots if slot.path[-1:] in [("label",), ("labels",)]]
    for candidates in second, marked, named:
        if len(candidates) == 1:
            return candidates[0]
    raise SignatureError(f"class_weights cannot tell which field of {brief(signature)} has the labels. Pass field=.")


def _is_one_hot(field: Field) -> bool:
    """Whether `OneHot` made the field, or its last axis has several floats, which Keras takes for one of each class."""
    if "categories" in field.meta and field.shape[-1:] == (len(field.meta["categories"]),):
        return True
    is_float = np.dtype(field.dtype).kind in "fb"
    return bool(field.shape and (field.shape[-1] or 0) > 1 and is_float and field.meta.get("kind") != "mask")


def _may_be_one_hot(field: Field, counts: Counter) -> bool:
    """Whether it has only zeros and ones, with just as many ones as it has rows."""
    width = (field.shape[-1] or 0) if field.shape and field.meta.get("kind") != "mask" else 0
    return width > 1 and set(counts) == {0, 1} and counts[0] == counts[1] * (width - 1)


class _ClassNumbers(Transform):
    """Replaces each sample with the classes of its one-hot labels. A row of zeros gives -1."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot

    def output_signature(self, signature: Any) -> Any:
        return Field(self._slot.field.shape[:-1], "int64")

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        rows = self._slot.get(sample)
        if (rows.sum(-1) > 1.001).any():
            raise ValueError(f"class_weights needs one class for each label, but {self._slot} has several.")
        return np.where(rows.any(-1), rows.argmax(-1), -1)
