"""Measures samples in the workers, before padding, and totals the measurements."""

import array
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from genloader.pipeline.transform import Transform
from genloader.spec.block import encoded
from genloader.spec.field import Field
from genloader.spec.layout import Layout
from genloader.spec.signature import Signature

_MOST_CLASSES = 25_000  # a field with more values than this holds no labels


class Measure(Transform):
    """Replaces each field with its shape, (least, greatest, NaNs, infinities), class and checksum."""

    def output_signature(self, signature: Signature) -> Signature:
        self.layout = Layout(signature, "check")
        return tuple(
            (
                Field((len(field.shape),), "int64"),
                Field((4,), "float64"),
                Field((), _class_dtype(field) or "bool"),
                Field((), "uint32"),
            )
            for field in self.layout.fields
        )

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        return tuple(map(_measure, self.layout.flatten(sample), self.layout.fields))


def _class_dtype(field: Field) -> str | None:
    if field.meta.get("kind") == "one_hot" and field.shape == (len(field.meta.get("categories", ())),):
        return "int64"
    is_discrete = field.dtype.startswith(("int", "uint", "bool")) or (
        field.dtype == "string" and field.meta.get("kind") == "label"
    )
    return field.dtype if is_discrete and not field.shape else None


def _measure(value: Any, field: Field) -> tuple:
    if field.dtype == "string":
        texts = np.asarray(value, object)
        numbers, shape = np.array([len(text) for text in texts.ravel()]), texts.shape
    else:
        numbers, shape = np.abs(value) if np.iscomplexobj(value) else np.asarray(value), np.shape(value)
    finite = numbers[np.isfinite(numbers)] if numbers.dtype.kind == "f" else numbers
    nans = np.isnan(numbers).sum() if finite.size < numbers.size else 0
    extremes = (finite.min(), finite.max()) if finite.size else (np.inf, -np.inf)
    label = False if not _class_dtype(field) else np.argmax(value) if field.shape else value
    content = b"\0".join(encoded(texts).flat) if field.dtype == "string" else np.asarray(value).tobytes()
    summary = np.array([*extremes, nans, numbers.size - finite.size - nans], float)
    return np.array(shape, np.int64), summary, label, zlib.crc32(content)


class Totals:
    """What `Measure` has found in one field so far."""

    def __init__(self, name: str, field: Field, class_names: Sequence) -> None:
        self.name, self.field, self.class_names = name, field, class_names
        self.shapes = np.empty((0, len(field.shape)), np.int64)  # the least and the greatest size of each axis
        self.least, self.greatest, self.nans, self.infinities = np.inf, -np.inf, 0, 0
        self.checksums = array.array("I")
        self.classes: Counter | None = Counter() if _class_dtype(field) else None

    def add(self, shapes: np.ndarray, numbers: np.ndarray, labels: np.ndarray, checksums: np.ndarray) -> np.ndarray:
        """Takes a batch of measurements, and returns the rows that are not finite."""
        self.checksums.extend(checksums.tolist())
        shapes = np.concatenate([self.shapes, shapes])
        self.shapes = np.stack([shapes.min(axis=0), shapes.max(axis=0)])
        self.least, self.greatest = min(self.least, numbers[:, 0].min()), max(self.greatest, numbers[:, 1].max())
        self.nans += int(numbers[:, 2].sum())
        self.infinities += int(numbers[:, 3].sum())
        if self.classes is not None:
            self.classes.update(labels.tolist())
            if len(self.classes) > _MOST_CLASSES:
                self.classes = None
        return np.flatnonzero(numbers[:, 2:].any(axis=1))

    def report(self) -> dict[str, Any]:
        number = float if self.field.dtype.startswith(("float", "complex")) else int
        least, greatest = (number(x) if np.isfinite(x) else None for x in (self.least, self.greatest))
        smallest, largest = self.shapes.tolist() or (None, None)
        return {
            "name": self.name,
            "dtype": self.field.dtype,
            "min_shape": smallest,
            "max_shape": largest,
            "min": least,
            "max": greatest,
            "nans": self.nans,
            "infinities": self.infinities,
            "classes": None if self.classes is None else self._named(self.classes),
        }

    def _named(self, classes: Counter) -> dict[str, int]:
        names = {} if self.field.dtype == "string" else dict(enumerate(self.class_names))
        labels = {label: names.get(label, label) for label in sorted({*names, *classes})}  # empty classes too
        return {
            name.decode(errors="backslashreplace") if isinstance(name, bytes) else str(name): classes[label]
            for label, name in labels.items()
        }
