"""The words on a preview."""

import os
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from genloader.config.faults import plain
from genloader.pipeline.mixing import Mixed
from genloader.pipeline.source import Source
from genloader.sources.folders.sequences import SequenceItem
from genloader.sources.tables.manifest import ManifestItem
from genloader.spec.field import Field

AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # or a $ in a name would start a formula
_WIDTH = 34


def shorten(text: Any, width: int = _WIDTH) -> str:
    line = plain(text.decode(errors="backslashreplace") if isinstance(text, bytes) else text)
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
    """For indexes, one-hot rows or text."""
    listed = (labels.argmax(axis=1) if labels.ndim == 2 else labels).tolist()
    return [shorten(names[int(one)] if one in range(len(names)) else one, 20) for one in listed]


def value_caption(value: np.ndarray, field: Field, names: Sequence) -> str:
    if field.dtype == "string":
        return shorten(" ".join(shorten(part) for part in value.ravel()[:_WIDTH].tolist()))
    if value.ndim == 0 and value.dtype.kind in "iu" and 0 <= value < len(names):
        return shorten(names[int(value)])
    if value.ndim == 1 and field.shape[0] is None and value.dtype.kind in "iu":
        value = value[: np.flatnonzero(value != field.pad).max(initial=-1) + 1] if field.pad else value
    if value.ndim == 1 and field.meta.get("kind") == "label" and field.shape != (len(names),):
        return shorten(", ".join(class_captions(value[:_WIDTH], names)))
    if value.shape == (len(names),) and value.any() and ((value >= 0) & (value <= 1)).all():
        ranked = [index for index in np.argsort(-value.astype(float))[:3] if value[index]]
        return shorten(", ".join(shorten(names[i]) + (f" ({value[i]:.0%})" if value[i] != 1 else "") for i in ranked))
    return shorten(", ".join(f"{x:.4g}" if isinstance(x, float) else str(x) for x in value.ravel()[:_WIDTH].tolist()))
