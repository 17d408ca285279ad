"""The kinds of column in a manifest: how each is recognised, declared and read."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from genloader.errors import brief
from genloader.sources.files import bad_file
from genloader.sources.folders.audio import AUDIO_SUFFIXES, audio_field, read_audio
from genloader.sources.folders.images import IMAGE_FIELD, IMAGE_SUFFIXES, read_image
from genloader.sources.folders.masks import MASK_FIELD, read_mask
from genloader.sources.labels import LABEL_HEADINGS, Classes, is_missing, label_field, whole_number
from genloader.sources.tables.manifest_labels import names_in
from genloader.sources.tables.table import column_key, is_number, to_number
from genloader.spec.field import Field

Kind = Literal["image", "mask", "audio", "label", "multi_label", "number", "text"]
FILE_KINDS = ("image", "mask", "audio")
LABEL_KINDS = ("label", "multi_label")

_CELLS_COMPARED = 1000


def kind_of_cell(cell: str) -> Kind:
    if cell.lower().endswith(IMAGE_SUFFIXES):
        return "image"
    if cell.lower().endswith(AUDIO_SUFFIXES):
        return "audio"
    return "number" if is_number(cell) else "text"


def kind_of_column(name: str, cells: Sequence[str]) -> Kind:
    """Most cells decide, so that a faulty one fails as its own row instead of changing what the column is."""
    present = [cell for cell in cells if not is_missing(cell)]
    votes = Counter(map(kind_of_cell, present[:: len(present) // _CELLS_COMPARED + 1]))
    kind: Kind = max(("image", "audio", "number", "text"), key=lambda kind: (votes[kind], kind == "text" and not votes))
    key = column_key(name)
    if kind == "image" and ("mask" in key or "segmentation" in key or key in LABEL_HEADINGS):
        return "mask"
    if key in LABEL_HEADINGS and (kind == "text" or (kind == "number" and _are_whole(present))):
        return "label"
    return kind


def _are_whole(cells: Sequence[str]) -> bool:
    return all(whole_number(cell) is not None for cell in cells if is_number(cell))


class Column:
    """A manifest's column. It keeps no cells, so its copy in a worker stays small."""

    # Set by the manifest, for the columns of labels and of audio that its samples use.
    classes: Classes
    sample_rate: int
    is_spaced = False  # whether spaces part a cell's several labels

    def __init__(
        self, manifest: Path, root: Path, name: str, kind: Kind, cells: Sequence[str], has_decimal_commas: bool
    ) -> None:
        self.manifest, self.name, self.kind, self.has_decimal_commas = manifest, name, kind, has_decimal_commas
        self._is_whole = kind == "number" and all(cell.lstrip("+-").isdigit() for cell in cells if _is_value(cell))
        self._folder = root

    def field(self, float_type: str) -> Field:
        if self.kind == "audio":
            return audio_field(self.sample_rate)
        if self.kind == "label":
            return label_field(self.classes.names)
        if self.kind == "multi_label":
            meta = {"kind": "multi_label", "class_names": list(self.classes.names)}
            return Field((len(self.classes.names),), "float32", meta=meta)
        if self.kind == "number":
            return Field((), "int64" if self._is_whole else float_type)
        return {"image": IMAGE_FIELD, "mask": MASK_FIELD, "text": Field((), "string")}[self.kind]

    def value(self, cell: str) -> Any:
        """The cell as an item holds it: a path, number, text or names. A faulty one stays text, to fail in `read`."""
        if self.kind in FILE_KINDS and cell:
            return self._folder / os.path.expanduser(cell.replace("\\", "/"))  # as written on Windows
        if self.kind == "number":
            number = whole_number(cell) if self._is_whole else None
            try:
                return to_number(cell, self.has_decimal_commas) if number is None else number
            except ValueError:
                return cell
        return names_in(cell, self.is_spaced) if self.kind == "multi_label" else str(cell)

    def read(self, value: Any, line: int) -> Any:
        """The item's value as the sample holds it."""
        if self.kind == "label":
            return self.classes.index(value, line)
        if self.kind == "multi_label":
            vector = np.zeros(len(self.classes.names), np.float32)
            vector[[self.classes.index(name, line) for name in value]] = 1
            return vector
        if self.kind == "text":
            return value
        try:
            if self.kind == "number":
                return self._number(value)
            if not value:
                raise ValueError("is empty")
        except ValueError as error:
            raise bad_file(self.manifest, f"column {brief(self.name)} {error}", line) from None
        if not value.is_file():
            cause = f"there is no file {brief(value)}. Paths start from {brief(self._folder)}, which root= sets"
            raise FileNotFoundError(*bad_file(self.manifest, cause, line).args)
        if self.kind == "audio":
            return read_audio(value, self.sample_rate)
        return read_image(value) if self.kind == "image" else read_mask(value)

    def _number(self, value: Any) -> Any:
        if isinstance(value, str):
            return to_number(value, self.has_decimal_commas)
        if self._is_whole and isinstance(value, float):
            raise ValueError(f"holds {value}, but the others are whole numbers of up to 18 digits")
        return value


def _is_value(cell: str) -> bool:
    return is_number(cell) and not is_missing(cell)
