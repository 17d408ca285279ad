"""The classes of a table's column of labels."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from genloader.errors import brief
from genloader.sources.labels import composed, doubt_about_classes, given_class_names, whole_number
from genloader.sources.tables.cells import is_missing
from genloader.sources.tables.table import bad_table

MAX_CLASS_NUMBER = 100_000
_LONGEST_LABEL = 1000  # Only so many characters of a cell are examined.
_FRACTION = re.compile(r"[-+]?(\d*[.,]\d*[1-9]\d*(e[-+]?\d+)?|\d+(\.\d*)?e-\d+)", re.IGNORECASE)
_LIST = re.compile(r"\[.*,.*\]|\(.*,.*\)|\{.*,.*\}|.*\w\s*[;|]\s*\w.*")
_NO_LABEL = re.compile(r"<NA>|#[A-Z/0]+[!?]")  # pandas' missing value, and the errors of a spreadsheet
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\s\u3040-\u9fff]+")  # Chinese and Japanese have no spaces.


class Classes:
    """The given class names, or else those that the column's cells hold.

    Args:
        path: The table's file, for messages. It is None for a DataFrame.
        labels: The line and the text of each label. They are read only if `class_names` is None.
        class_names: The names that the user gave.
        other_reading: How to have the column read as something else, if it was only guessed to hold classes.
        has_label_name: Whether the column is named as one of labels, where long names are no sign of free text.
    """

    def __init__(
        self,
        path: Path | None,
        labels: Iterable[tuple[int, str]],
        class_names: Iterable[str | int] | None,
        other_reading: str | None = None,
        has_label_name: bool = True,
    ) -> None:
        self.path, self._has_label_name = path, has_label_name
        self.names = self._find(labels, other_reading) if class_names is None else given_class_names(class_names)
        self._indexes = {composed(name): index for index, name in enumerate(self.names)}

    def index(self, cell: str, line: int) -> int:
        index = self._indexes.get(composed(cell))
        if index is None and (number := whole_number(cell)) is not None:
            index = self._indexes.get(str(number))
        if index is None:
            unknown = f"the label {brief(cell)} is not one of the classes, {brief(self.names)}"
            raise bad_table(self.path, unknown if cell else "the label is missing", line)
        return index

    def _find(self, labels: Iterable[tuple[int, str]], other_reading: str | None) -> list[str]:
        written, lines = dict[str, int](), list[int]()  # how often each cell comes, and where it first does
        for line, cell in labels:
            if cell in written:
                written[cell] += 1
            else:
                written[cell] = 1
                lines.append(line)
        counts, first_lines = Counter[str](), dict[str, int]()
        for line, (cell, count) in zip(lines, written.items()):
            counts[composed(cell)] += count
            first_lines.setdefault(composed(cell), line)
        names = _sorted_names(counts)
        are_numbers = all(whole_number(name) is not None for name in names)
        if other_reading and (other := _other_contents(counts, self._has_label_name)):
            cause = f"the labels would be {len(names):,} classes, but look like {other}. {other_reading}"
            raise bad_table(self.path, cause)
        if word := _stray_word(counts):
            cause = (
                f"the labels are whole numbers but for {brief(word)}, so they would lose their values. "
                "Correct that cell, or pass class_names= if it is a class"
            )
            raise bad_table(self.path, cause, first_lines[word])
        if gap := next((name for name in names if is_missing(name) or _NO_LABEL.fullmatch(name)), None):
            cause = (
                f"the label {brief(gap)} may be a missing value. Pass class_names=, with it if it is a class, or "
                "without it to make such rows fail"
            )
            raise bad_table(self.path, cause, first_lines[gap])
        if are_numbers and not other_reading:  # The user has asked for these numbers as classes.
            return names
        if doubt := doubt_about_classes(names):
            raise bad_table(self.path, f"{doubt}. {other_reading}" if are_numbers else doubt)
        return names


def _sorted_names(cells: Collection[str]) -> list[str]:
    parsed = {whole_number(cell) for cell in cells if not is_missing(cell)}
    numbers = sorted(number for number in parsed if number is not None)
    if not numbers or None in parsed:
        return sorted(cell for cell in cells if cell)
    if numbers[0] >= 0 and numbers[-1] < MAX_CLASS_NUMBER:
        # Labels that are already indexes stay as they are, whichever of them this file happens to hold.
        return [str(number) for number in range(numbers[-1] + 1)]
    return [str(number) for number in numbers]


def _stray_word(counts: Mapping[str, int]) -> str | None:
    """A word such as "#DIV/0!" among numbered labels, which is in far fewer rows than a class usually has."""
    numbered = [count for cell, count in counts.items() if whole_number(cell) is not None]
    words = {cell: count for cell, count in counts.items() if whole_number(cell) is None and not is_missing(cell)}
    word_rows, usual_rows = sum(words.values()), sum(numbered) / max(1, len(numbered))
    is_rare = word_rows == 1 < usual_rows or 0 < word_rows < usual_rows / 10
    return next(iter(words)) if is_rare else None


def _other_contents(counts: Mapping[str, int], has_label_name: bool) -> str | None:
    """What the cells seem to hold, if it is not one class each. `counts` has the number of rows of each cell."""
    cells = [cell[:_LONGEST_LABEL] for cell in counts if cell]
    rows = sum(count for cell, count in counts.items() if cell)
    if all(cell.lstrip("+-").replace(".", "").isdigit() and not _FRACTION.fullmatch(cell) for cell in cells):
        return None
    fractions = [cell for cell in cells if _FRACTION.fullmatch(cell)]
    if 2 * len(fractions) > len(cells) and (len(cells) > 10 or 2 * len(cells) > rows):
        return f"measurements, such as {brief(fractions[0])}"
    if example := _several_labels(cells):
        return f"several labels in one cell, such as {brief(example)}"
    words = sum(len(_WORD.findall(cell)) for cell in cells) / len(cells)
    are_sentences = words >= 6 and (not has_label_name or all(cell.endswith((".", "?", "!")) for cell in cells))
    is_prose = len(cells) > 1 and (are_sentences or (words >= 3 and 2 * len(cells) > rows))
    if is_prose or (rows >= 20 and len(cells) > 0.9 * rows):
        return f"free text, such as {brief(cells[0])}"
    return None


def _several_labels(cells: Collection[str]) -> str | None:
    """A cell that seems to list several labels, if there is one."""
    if listed := next((cell for cell in cells if _LIST.fullmatch(cell) and len(cell.split()) < 6), None):
        return listed
    alone = set(cells)
    for mark in ",;|+/& ":
        cut = {cell: [part.strip() for part in cell.split(mark) if part.strip()] for cell in cells if mark in cell}
        joined = {cell: parts for cell, parts in cut.items() if len(parts) > 1}
        # The labels in a list also occur alone. So may one word of a name, as with "hot dog", but hardly all words.
        is_enough = any if mark in ",;|" else all
        found = [
            cell
            for cell, parts in joined.items()
            if is_enough(part in alone for part in parts) or (mark in ", " and all(map(str.isdigit, parts)))
        ]
        if 4 * len(found) > len(joined):
            return found[0]
        # Another sign is that a few labels combine into many cells, of different lengths.
        known, lengths = {part for parts in joined.values() for part in parts}, set(map(len, joined.values()))
        if len(lengths) > 1 and len(joined) >= len(known):
            return next(iter(joined))
    return None
