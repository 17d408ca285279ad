"""Class names, and the field of a label that indexes them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from genloader.errors import brief
from genloader.sources.files import bad_file, warn_of
from genloader.sources.label_doubts import misordered, unlike_classes
from genloader.spec.field import Field

LABEL_HEADINGS = ("label", "labels", "class", "target", "category")

_MAX_CLASS_NUMBER = 100_000
_WHOLE = re.compile(r"([-+]?[0-9]{1,18})(?:[.,]0*)?")
_NO_VALUE = {"", "na", "n/a", "#n/a", "nan", "null"}


def label_field(class_names: Sequence[str]) -> Field:
    return Field((), "int64", meta={"kind": "label", "class_names": list(class_names)})


def given_class_names(class_names: Iterable[str | int]) -> list[str]:
    names = [str(name) for name in class_names]
    if isinstance(class_names, str) or len(set(names)) < len(names):
        raise ValueError(f"class_names is a list of distinct names; got {brief(class_names)}.")
    return names


def whole_number(cell: str) -> int | None:
    """The integer in `3` or `3.0`, which is how pandas writes a column of integers with gaps."""
    match = _WHOLE.fullmatch(cell)
    return int(match[1]) if match else None


def is_missing(cell: str) -> bool:
    return cell.lower() in _NO_VALUE


class Classes:
    """The classes of a table's label column: the given names, or else those that its cells hold.

    If the column is only guessed to hold classes, `other_reading` tells how to have it read as something else.
    """

    def __init__(
        self, path: Path, cells: Iterable[str], class_names: Iterable[str | int] | None, other_reading: str | None
    ) -> None:
        self.path = path
        if class_names is None:
            counts = Counter(map(_composed, cells))
            self.names = _found_names(counts)
            if other_reading and (unlike := unlike_classes(counts)):
                warn_of(
                    path, f"the labels are read as {len(self.names):,} classes, but look like {unlike}. {other_reading}"
                )
            elif doubt := self._lookalikes() or _stray_word(counts) or misordered(self.names):
                warn_of(path, doubt)
        else:
            self.names = given_class_names(class_names)
        self._indexes = {_composed(name): index for index, name in enumerate(self.names)}

    def index(self, cell: str, line: int) -> int:
        index = self._indexes.get(_composed(cell))
        if index is None and (number := whole_number(cell)) is not None:
            index = self._indexes.get(str(number))
        if index is None:
            unknown = f"the label {brief(cell)} is not one of the classes, {brief(self.names)}"
            raise bad_file(self.path, unknown if cell else "the label is missing", line)
        return index

    def _lookalikes(self) -> str | None:
        seen: dict[str, str] = {}
        for name in self.names:
            other = seen.setdefault(" ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip("."), name)
            if other != name:
                return (
                    f"the labels {brief(other)} and {brief(name)} count as two classes. If they are one, spell them "
                    "alike; if not, pass class_names= to say so"
                )
        return None


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS writes an accent as a character of its own


def _stray_word(counts: Mapping[str, int]) -> str | None:
    """One cell such as "#DIV/0!" makes names of all the numbers, which then need not keep their values."""
    numbers = [count for cell, count in counts.items() if whole_number(cell) is not None]
    words = {cell: count for cell, count in counts.items() if whole_number(cell) is None and not is_missing(cell)}
    rows, usual = sum(words.values()), sum(numbers) / max(1, len(numbers))
    if not (rows == 1 < usual or 0 < rows < usual / 10):
        return None
    return (
        f"the labels are whole numbers but for {brief(next(iter(words)))}, so all are sorted as text and numbered "
        "anew. Correct that cell, or pass class_names= if it is a class"
    )


def _found_names(cells: Collection[str]) -> list[str]:
    parsed = {whole_number(cell) for cell in cells if not is_missing(cell)}
    numbers = sorted(number for number in parsed if number is not None)
    if not numbers or None in parsed:
        return sorted(cell for cell in cells if cell)  # among words, "NA" may well be a class
    if numbers[0] >= 0 and numbers[-1] < _MAX_CLASS_NUMBER:
        # Labels that are already indexes stay as they are, whichever of them this file happens to hold.
        return [str(number) for number in range(numbers[-1] + 1)]
    return [str(number) for number in numbers]
