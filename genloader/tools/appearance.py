"""How a preview shows each field, and with which words. A field's meta decides, or else its shape and values."""

import os
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from genloader.errors import printable
from genloader.pipeline.mixing import Mixed
from genloader.pipeline.source import Source
from genloader.sources.folders.sequences import SequenceItem
from genloader.sources.tables.manifest import ManifestItem
from genloader.spec.field import Field
from genloader.spec.signature import Path
from genloader.transforms.fields import COMPANIONS, PICTURES
from genloader.transforms.image.space import MASKS, space_of_kind

Sample = tuple[Any, list[np.ndarray]]  # its item, or None if that cannot be told, and a value for each field

_MOST_NUMBERS_AS_TEXT = 6
_MOST_LABELS = 256
_MOST_CHANNELS = 12
_MOST_CATEGORIES = 32
_RANKS = {"image": (2, 3), "video": (3, 4), "volume": (3, 4), "spectrogram": (2, 3), "signal": (2,), "one_hot": (2,)}

AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # or a $ in a name would start a formula
_CAPTION_WIDTH = 34
_NAME_WIDTH = 18


def kinds_of(fields: Sequence[Field], columns: Sequence[Sequence[np.ndarray]], names: Sequence[Sequence]) -> list[str]:
    """How to show each field: as `text`, as `box_labels`, as an overlay on the first picture, or in a named panel."""
    kinds = list(map(_kind_alone, fields, columns, names))
    if (first := first_picture(kinds)) is not None:
        extent = columns[first][0].shape[: space_of_kind(kinds[first]).end]
        for index, (field, values) in enumerate(zip(fields, columns)):
            if index != first:
                kinds[index] = _overlay(field, values, extent) or kinds[index]
    if "boxes" in kinds and (labels := _labels_of_boxes(fields, columns, kinds)) is not None:
        kinds[labels] = "box_labels"
    return ["image" if kind in COMPANIONS and first is None else kind for kind in kinds]


def first_picture(kinds: Sequence[str]) -> int | None:
    """The field that the overlays are drawn on."""
    return next((index for index, kind in enumerate(kinds) if kind in PICTURES), None)


def _kind_alone(field: Field, values: Sequence[np.ndarray], class_names: Sequence) -> str:
    declared, shape = field.meta.get("kind"), values[0].shape
    if field.dtype == "string" or not shape:
        return "text"
    if len(shape) == 1:
        are_labels = declared in ("label", "one_hot") or (declared is None and _are_few_classes(field, values))
        if field.shape[0] == len(class_names) or are_labels:
            return "text"
        return "text" if declared != "signal" and max(map(len, values)) <= _MOST_NUMBERS_AS_TEXT else "signal"
    if declared in MASKS or (declared == "keypoints" and len(shape) == 3):
        return str(declared)
    if len(shape) in _RANKS.get(declared or "", ()):
        return str(declared)
    if len(shape) == 4 and shape[3] in (1, 3):
        return "video" if shape[3] == 3 else "volume"
    if len(shape) > 2:
        return "image"
    if shape[1] <= _MOST_CATEGORIES and _is_one_hot(values):
        return "one_hot"
    if shape[1] <= _MOST_CHANNELS and shape[0] != shape[1]:
        return "signal"
    return "image" if field.dtype in ("uint8", "uint16", "bool") or shape[0] == shape[1] else "spectrogram"


def _are_few_classes(field: Field, values: Sequence[np.ndarray]) -> bool:
    """Whether these are short vectors of whole numbers, such as tokens or labels, and not a sound of 16 bits."""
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


def _overlay(field: Field, values: Sequence[np.ndarray], extent: tuple[int, ...]) -> str | None:
    """How a field is drawn on a picture whose axes before its channels have the sizes in `extent`."""
    shape, declared = values[0].shape, field.meta.get("kind")
    if declared not in (None, *COMPANIONS) or field.dtype == "string":
        return None
    if declared not in (None, "mask"):
        return declared
    if len(shape) <= len(extent) + 1 and shape[: len(extent)] == extent:
        has_one_channel = shape[len(extent) :] in ((), (1,))
        return "mask" if declared == "mask" or (has_one_channel and all(map(_has_few_values, values))) else None
    if declared == "mask":
        return "image"
    if len(shape) == 2 and shape[1] in (2, 4):
        return "boxes" if shape[1] == 4 else "keypoints"
    return None


def _has_few_values(value: np.ndarray) -> bool:
    return bool((value % 1 == 0).all()) and len(np.unique(value)) <= _MOST_CATEGORIES


def shorten(text: Any, width: int = _CAPTION_WIDTH) -> str:
    return _cut_to(printable(text.decode(errors="backslashreplace") if isinstance(text, bytes) else text), width)


def _cut_to(line: str, width: int) -> str:
    return line if len(line) <= width else f"{line[: width // 2 - 1]}…{line[-width // 2 :]}"


def item_caption(item: Any) -> str:
    if isinstance(item, Mixed):
        return item_caption(item.item)
    if isinstance(item, SequenceItem):
        return shorten(item.name)
    if isinstance(item, ManifestItem):
        item = next((value for value in item._values.values() if isinstance(value, PurePath)), item)
    path = getattr(item, "path", item)
    return shorten(PurePath(path).name if isinstance(path, os.PathLike) else item)


def label_names(fields: Sequence[Field], source: Source) -> list[Sequence]:
    """For each field, the names of its classes. The source's own go only to a field that alone could be the label."""
    shared = list(getattr(source, "class_names", None) or ())
    names = [list(field.meta.get("class_names", field.meta.get("categories", ()))) for field in fields]
    candidates = [
        index
        for index, field in enumerate(fields)
        if field.shape == (len(shared),) or (not field.shape and "int" in field.dtype)
    ]
    if shared and len(candidates) == 1 and names[candidates[0]] in ([], list(range(len(shared)))):
        names[candidates[0]] = shared
    return [*names]


def class_captions(labels: np.ndarray, names: Sequence) -> list[str]:
    """A caption for each label. The labels may be indexes, one-hot rows or text."""
    listed = (labels.argmax(axis=1) if labels.ndim == 2 else labels).tolist()
    return [shorten(names[int(one)] if one in range(len(names)) else one, 20) for one in listed]


def named_caption(path: Path, caption: str) -> str:
    """A value's caption after the key that its field has in a dict, if it has one."""
    if not (path and isinstance(path[-1], str)):
        return caption
    name = shorten(path[-1], _NAME_WIDTH)
    return f"{name}: {_cut_to(caption, _CAPTION_WIDTH - len(name) - 2)}"


def value_caption(value: np.ndarray, field: Field, names: Sequence) -> str:
    if field.dtype == "string":
        return shorten(" ".join(shorten(part) for part in value.ravel()[:_CAPTION_WIDTH].tolist()))
    if value.ndim == 0 and value.dtype.kind in "iu" and 0 <= value < len(names):
        return shorten(names[int(value)])
    if value.ndim == 1 and field.shape[0] is None and value.dtype.kind in "iu":
        value = value[: np.flatnonzero(value != field.pad).max(initial=-1) + 1] if field.pad else value
    if value.ndim == 1 and field.meta.get("kind") == "label" and field.shape != (len(names),):
        return shorten(", ".join(class_captions(value[:_CAPTION_WIDTH], names)))
    if value.shape == (len(names),) and value.any() and ((value >= 0) & (value <= 1)).all():
        ranked = [index for index in np.argsort(-value.astype(float))[:3] if value[index]]
        return shorten(", ".join(shorten(names[i]) + (f" ({value[i]:.0%})" if value[i] != 1 else "") for i in ranked))
    return shorten(
        ", ".join(f"{x:.4g}" if isinstance(x, float) else str(x) for x in value.ravel()[:_CAPTION_WIDTH].tolist())
    )
