"""The kinds of column in a manifest: how each is recognised, declared and read."""

import os
import re
import typing
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from genloader.errors import brief
from genloader.sources.folders.audio import AUDIO_SUFFIXES, audio_field, read_audio
from genloader.sources.folders.images import IMAGE_FIELD, IMAGE_SUFFIXES, read_image
from genloader.sources.folders.masks import MASK_FIELD, read_mask
from genloader.sources.labels import label_field, whole_number
from genloader.sources.tables.cells import (
    LABEL_HEADINGS,
    as_text,
    doubtful_thousands,
    is_meant_as_number,
    is_missing,
    is_number,
    to_number,
)
from genloader.sources.tables.classes import MAX_CLASS_NUMBER, Classes
from genloader.sources.tables.manifest_table import Cells, ListCell
from genloader.sources.tables.table import bad_table
from genloader.spec.field import Field

Kind = Literal["image", "mask", "audio", "label", "multi_label", "number", "text"]
Fill = int | float | str
FILE_KINDS = ("image", "mask", "audio")
LABEL_KINDS = ("label", "multi_label")

_VOTING_CELLS = 1000  # About so many cells, spread over the column, decide its kind.
_LABEL_SEPARATOR = re.compile(r"[,;|]")
_QUOTED_NAME = re.compile(r"'([^']*)'|\"([^\"]*)\"")
_BRACKETED_NUMBERS = re.compile(r"[({][-\d\s,]*[)}]")


def find_kinds(cells: Cells, stated: Mapping[str, Kind]) -> dict[str, Kind]:
    """The kind of every column: the one that the user has stated, or else the one that its name and cells suggest."""
    if unknown := [kind for kind in stated.values() if kind not in typing.get_args(Kind)]:
        raise ValueError(f"A column's kind is one of {', '.join(typing.get_args(Kind))}; got {brief(unknown[0])}.")
    kinds = {key: stated.get(key) or _guess_kind(key, column) for key, column in cells.columns.items()}
    # Beside the files, a lone column of words can only be the labels, unless it gives each row a name of its own.
    others = [key for key, kind in kinds.items() if kind not in ("image", "audio")]
    if len(others) == 1:
        (key,) = others
        if kinds[key] == "text" and key not in (*stated, "id", "name") and any(cells.columns[key]):
            kinds[key] = "label"
    for key, kind in kinds.items():
        if kind == "label" and key not in stated and _are_lists_of_names(cells.columns[key]):
            kinds[key] = "multi_label"
    return kinds


def _guess_kind(key: str, cells: Sequence[str]) -> Kind:
    """Most cells decide, so that a faulty one fails as its own row instead of changing what the column is."""
    gaps = set(filter(is_missing, set(cells)))
    present = [cell for cell in cells if cell not in gaps] if gaps else cells
    votes = Counter(map(_kind_of_cell, present[:: len(present) // _VOTING_CELLS + 1]))
    candidates: tuple[Kind, ...] = "image", "audio", "number", "text"
    kind: Kind = max(candidates, key=votes.__getitem__) if votes else "text"
    if kind == "image" and ("mask" in key or "segmentation" in key or key in LABEL_HEADINGS):
        return "mask"
    if key in LABEL_HEADINGS and kind in ("number", "text"):
        has_fractions = kind == "number" and any(
            is_number(cell) and whole_number(cell) is None for cell in set(present)
        )
        are_prices = kind == "number" and any(sign in present[0] for sign in "$€£¥")
        return "number" if has_fractions or are_prices else "label"
    return kind


def are_quantities(key: str, cells: Iterable[str]) -> bool:
    """Whether a column named "target" holds whole numbers that are too scattered to be classes, such as ages.

    Such a column has the same values as numbers that it would have as labels, but no list of classes.
    """
    numbers = [whole_number(cell) for cell in set(cells) if not is_missing(cell)] if key == "target" else []
    whole = [number for number in numbers if number is not None and 0 <= number < MAX_CLASS_NUMBER]
    return bool(whole) and len(whole) == len(numbers) and 2 * len(whole) <= max(whole)


def _kind_of_cell(cell: str) -> Kind:
    if cell.lower().endswith(IMAGE_SUFFIXES):
        return "image"
    if cell.lower().endswith(AUDIO_SUFFIXES):
        return "audio"
    return "number" if is_meant_as_number(cell) else "text"


def _are_lists_of_names(cells: Sequence[str]) -> bool:
    """Lists of numbers do not count, as they may as well be one-hot vectors or boxes."""
    present = filter(None, cells)
    are_names = (isinstance(cell, ListCell) and all(isinstance(part, str) for part in cell.parts) for cell in present)
    return any(cells) and all(are_names)


class Column:
    """A manifest's column. It keeps no cells, so its copy in a worker stays small.

    Args:
        path: The manifest's file, for messages. It is None for a DataFrame.
        root: The folder from which paths start.
        key: The column's name, as `column_key` gives it.
        kind: What the column holds.
        cells: The whole table.
        has_decimal_commas: Whether the table's fractions are written with commas.
        class_names: The classes that the user has given for this column.
        fill: What stands in for a missing value.
    """

    classes: Classes  # set by `find_classes`, if the samples use this column of labels
    sample_rate: int  # set by the manifest, if the samples use this column of audio

    def __init__(
        self,
        path: Path | None,
        root: Path,
        key: str,
        kind: Kind,
        cells: Cells,
        has_decimal_commas: bool,
        class_names: Sequence[str | int] | None,
        fill: Fill | None,
    ) -> None:
        self.path, self.root, self.key, self.kind = path, root, key, kind
        self.has_decimal_commas = has_decimal_commas
        self._class_names = class_names
        self._fill = fill
        self._may_be_lossy = True  # for masks, if the user has stated their kind
        self._is_whole = kind == "number" and _are_integers(set(cells.columns[key]))
        if self._is_whole and isinstance(fill, float) and not fill.is_integer():
            self._is_whole = not any(map(is_missing, cells.columns[key]))
        self._is_spaced = kind == "multi_label" and _do_spaces_separate(cells.columns[key], class_names)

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
        cell = as_text(cell) if self.kind == "text" else cell
        if self._fill is not None and (not cell if self.kind == "text" else is_missing(cell)):
            cell = str(self._fill)
            if self.kind == "number" and self.has_decimal_commas:
                cell = cell.replace(".", ",")
        elif self.kind == "number" and is_missing(cell):
            return cell  # A written NaN is a gap like any other.
        if self.kind in FILE_KINDS and cell:
            return self.root / os.path.expanduser(cell.replace("\\", "/"))  # It may have been written on Windows.
        if self.kind == "number":
            number = whole_number(cell) if self._is_whole else None
            try:
                return to_number(cell, self.has_decimal_commas) if number is None else number
            except ValueError:
                return cell
        return _split_labels(cell, self._is_spaced) if self.kind == "multi_label" else str(cell)

    def values(self, cells: Sequence[str]) -> list:
        """The value of each cell. A cell that is repeated is worked out once."""
        if self.kind in ("multi_label", "text"):  # Equal cells may hold different lists, or different spaces.
            return list(map(self.value, cells))
        return list(map({cell: self.value(cell) for cell in set(cells)}.__getitem__, cells))

    def read(self, value: Any, line: int) -> Any:
        """The item's value as the sample holds it."""
        if self.kind == "label":
            return self.classes.index(value, line)
        if self.kind == "multi_label":
            vector = np.zeros(len(self.classes.names), np.float32)
            vector[[self.classes.index(name, line) for name in value]] = 1
            return vector
        if self.kind == "number":
            return self._read_number(value, line)
        return value if self.kind == "text" else self._read_file(value, line)

    def _read_number(self, value: str | float, line: int) -> float:
        if isinstance(value, str) and is_missing(value):
            gap = f"holds {brief(value)}, which is no value" if value else "is empty"
            raise self._error(f"{gap}. Pass missing= to fill such gaps with a number, or with math.nan", line)
        if isinstance(value, str):
            try:
                return to_number(value, self.has_decimal_commas)
            except ValueError as error:
                cure = f"If the column holds no numbers, pass {self._kinds_argument('text')} or 'label'"
                raise self._error(f"{error}. {cure}", line) from None
        if self._is_whole and isinstance(value, float):
            raise self._error(f"holds {value}, but the others are whole numbers of up to 18 digits", line)
        return value

    def _read_file(self, file: Path | str, line: int) -> np.ndarray:
        if isinstance(file, str):
            raise self._error("is empty", line)
        if not file.is_file():
            cause = f"there is no file {brief(file)}. Paths start from {brief(self.root)}, which root= sets"
            raise FileNotFoundError(str(bad_table(self.path, cause, line)))
        if self.kind == "audio":
            return read_audio(file, self.sample_rate)
        return read_image(file) if self.kind == "image" else read_mask(file, self._may_be_lossy)

    def find_classes(self, cells: Cells, is_guessed: bool) -> None:
        """Sets `classes`. `is_guessed` says that the user has not stated the column's kind."""
        if self.kind == "label":
            other_reading = (
                f"Pass {self._kinds_argument('text')} to get them as written, 'number' to keep their values, "
                "'multi_label' if a cell may list several, or 'label' if they are classes"
            )
            labels = zip(cells.lines, self.values(cells.columns[self.key]))
            advice = other_reading if is_guessed else None
            self.classes = Classes(self.path, labels, self._class_names, advice, self.key in LABEL_HEADINGS)
            return
        if self._class_names is None:
            self._refuse_stray_separator(cells)
        names = ((line, name) for line, cell in cells.with_lines(self.key) for name in self.value(cell))
        self.classes = Classes(self.path, names, self._class_names)
        if not self.classes.names:
            raise self._error("has no label in any row. Pass class_names=")

    def _refuse_stray_separator(self, cells: Cells) -> None:
        """One comma among many cells such as "cat dog" would make each of those a class of its own."""
        column = cells.columns[self.key]
        distinct = set(column)
        spaced = sum(len(cell.split()) > 1 and distinct.issuperset(cell.split()) for cell in column)
        marked = [(line, cell) for line, cell in cells.with_lines(self.key) if _LABEL_SEPARATOR.search(cell)]
        if 0 < 2 * len(marked) <= spaced:
            line, cell = marked[0]
            cause = f"holds {brief(cell)}, but its other cells separate their labels by spaces"
            raise self._error(f"{cause}. Correct that cell, or pass class_names= if the names hold spaces", line)

    def check_guessed_kind(self, cells: Cells, separator: str | None) -> None:
        """Asks for `kinds=` where the guessed kind may change values. `separator` is None for a DataFrame."""
        if self.kind == "mask":
            self._may_be_lossy = False
        elif self.kind == "text":
            for line, cell in cells.with_lines(self.key):
                if isinstance(cell, ListCell):
                    cure = f"Pass {self._kinds_argument('multi_label')} for labels, or 'text' to get it as text"
                    raise self._error(f"holds a list. {cure}. For arrays, use FromIndexable", line)
        elif self.kind == "number":
            if separator and (doubt := doubtful_thousands(cells.with_lines(self.key))):
                cure = f"Remove any thousands separators, or pass {self._kinds_argument('number')} for fractions"
                raise bad_table(self.path, f"{doubt[1]}. {cure}", doubt[0])
            if self.key in LABEL_HEADINGS and separator != ";":  # Files with decimal commas have semicolons.
                for line, cell in cells.with_lines(self.key):
                    if "," in cell:
                        cure = f"Pass {self._kinds_argument('multi_label')} if so, or 'number' if it is one number"
                        raise self._error(f"holds {brief(cell)}, which may be several labels. {cure}", line)

    def numbers(self, cells: Cells) -> np.ndarray:
        """The values of a column of numbers, with NaN for each faulty cell."""
        values = self.values(cells.columns[self.key])
        return np.array([np.nan if isinstance(value, str) else value for value in values])

    def _error(self, problem: str, line: int | None = None) -> ValueError:
        return bad_table(self.path, f"column {brief(self.key)} {problem}", line)

    def _kinds_argument(self, kind: Kind) -> str:
        return f"kinds={{{brief(self.key)}: {kind!r}}}"


def _are_integers(cells: Iterable[str]) -> bool:
    """Whether all the numbers among the cells are written without a decimal mark."""
    return all(cell.lstrip("+-").isdigit() or is_missing(cell) or not is_number(cell) for cell in cells)


def _do_spaces_separate(cells: Iterable[str], class_names: Sequence[str | int] | None) -> bool:
    """Whether spaces separate a cell's labels. They do not if a given class has a space, or a cell has a mark."""
    has_spaced_name = class_names is not None and any(len(str(name).split()) > 1 for name in class_names)
    return not (has_spaced_name or any(map(_LABEL_SEPARATOR.search, cells)))


def _split_labels(cell: str, is_spaced: bool) -> tuple[str, ...]:
    brackets = cell[:1] + cell[-1:]
    if isinstance(cell, ListCell):
        names = [str(part) for part in cell.parts]
    elif brackets in ("[]", "()", "{}") and (quoted := _QUOTED_NAME.findall(cell)):  # pandas saves a list so.
        names = [in_single + in_double for in_single, in_double in quoted]
    else:
        text = cell[1:-1] if brackets == "[]" or _BRACKETED_NUMBERS.fullmatch(cell) else cell
        names = text.split() if is_spaced else _LABEL_SEPARATOR.split(text)
    return tuple(name.strip() for name in names if name.strip())
