"""Decides how to show each field: by what it says of itself, or else by its shape, dtype and values."""

from collections.abc import Sequence

import numpy as np

from genloader.spec.field import Field

OVERLAYS = "mask", "boxes", "keypoints"
_MOST_NUMBERS_AS_TEXT = 6
_MOST_LABELS = 256
_MOST_CHANNELS = 12
_MOST_CATEGORIES = 32
_RANKS = {"image": (2, 3), "spectrogram": (2, 3), "signal": (2,), "one_hot": (2,)}


def kinds_of(fields: Sequence[Field], columns: Sequence[Sequence[np.ndarray]], names: Sequence[Sequence]) -> list[str]:
    """For each field: `text`, `box_labels`, an overlay on the first image, or the name of a panel."""
    kinds = list(map(_kind_alone, fields, columns, names))
    if "image" in kinds:
        first = kinds.index("image")
        for index, (field, values) in enumerate(zip(fields, columns)):
            if index != first:
                kinds[index] = _overlay(field, values, columns[first][0]) or kinds[index]
    if "boxes" in kinds and (labels := _labels_of_boxes(fields, columns, kinds)) is not None:
        kinds[labels] = "box_labels"
    return [kind if kind != "mask" or "image" in kinds else "image" for kind in kinds]


def _kind_alone(field: Field, values: Sequence[np.ndarray], class_names: Sequence) -> str:
    declared, shape = field.meta.get("kind"), values[0].shape
    if field.dtype == "string" or not shape:
        return "text"
    if len(shape) == 1:
        are_labels = declared in ("label", "one_hot") or (declared is None and _are_few_classes(field, values))
        if field.shape[0] == len(class_names) or are_labels:
            return "text"
        return "text" if declared != "signal" and max(map(len, values)) <= _MOST_NUMBERS_AS_TEXT else "signal"
    if declared == "mask" or len(shape) in _RANKS.get(declared or "", ()):
        return str(declared)
    if len(shape) > 2:
        return "image"
    if shape[1] <= _MOST_CATEGORIES and _is_one_hot(values):
        return "one_hot"
    if shape[1] <= _MOST_CHANNELS and shape[0] != shape[1]:
        return "signal"
    return "image" if field.dtype in ("uint8", "uint16", "bool") or shape[0] == shape[1] else "spectrogram"


def _are_few_classes(field: Field, values: Sequence[np.ndarray]) -> bool:
    """Short vectors of whole numbers, such as tokens or a label for each object, rather than a sound of 16 bits."""
    is_short = max(map(len, values)) <= _MOST_LABELS and "sample_rate" not in field.meta
    return is_short and values[0].dtype.kind in "biu" and all((value >= min(-1, field.pad)).all() for value in values)


def _labels_of_boxes(fields: Sequence[Field], columns: Sequence[Sequence[np.ndarray]], kinds: list[str]) -> int | None:
    """The field that has a class for each of the first boxes."""
    at = kinds.index("boxes")
    found = [
        index
        for index, (field, values) in enumerate(zip(fields, columns))
        if len(fields[at].shape) == 2
        and field.shape[:1] == fields[at].shape[:1]
        and all(len(value) == len(boxes) for value, boxes in zip(values, columns[at]))
        and (len(field.shape) == 2 if field.meta.get("kind") == "one_hot" else _names_classes(field))
    ]
    return min(found, key=lambda index: fields[index].meta.get("kind") is None, default=None)


def _names_classes(field: Field) -> bool:
    return len(field.shape) == 1 and (
        field.meta.get("kind") == "label" or field.dtype.startswith(("int", "uint", "str"))
    )


def _is_one_hot(values: Sequence[np.ndarray]) -> bool:
    rows_suit = all(np.isin(value, (0, 1)).all() and (value.sum(axis=1) <= 1).all() for value in values)
    return rows_suit and any(value.any() for value in values)


def _overlay(field: Field, values: Sequence[np.ndarray], image: np.ndarray) -> str | None:
    shape, declared = values[0].shape, field.meta.get("kind")
    if declared not in (None, *OVERLAYS) or field.dtype == "string":
        return None
    if len(shape) in (2, 3) and shape[:2] == image.shape[:2]:
        has_few_values = all(len(np.unique(value)) <= _MOST_CATEGORIES and (value % 1 == 0).all() for value in values)
        return "mask" if declared == "mask" or (shape[2:] in ((), (1,)) and has_few_values) else None
    if declared == "mask":
        return "image"
    if declared or (len(shape) == 2 and shape[1] in (2, 4)):
        return declared or ("boxes" if shape[1] == 4 else "keypoints")
    return None
