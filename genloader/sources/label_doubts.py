"""Signs that the classes which were found are not the ones that were meant."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from genloader.errors import brief

_NUMBERED = re.compile(r"(\D*?)((?<!\w)-?\d{1,18}(?:\.\d+)?|\d{1,18})(\D*)")
_FRACTION = re.compile(r"[-+]?(\d*[.,]\d*[1-9]\d*(e[-+]?\d+)?|\d+(\.\d*)?e-\d+)", re.IGNORECASE)
_LIST = re.compile(r"\[.*,.*\]|\(.*,.*\)|\{.*,.*\}|.*\w\s*[;|]\s*\w.*")
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\s\u3040-\u9fff]+")  # Chinese and Japanese have no spaces
_LONGEST_LABEL = 1000


def misordered(names: Sequence[str]) -> str | None:
    """What to say of numbered classes that the alphabet puts in another order than their numbers."""
    matches = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    prefix = max(prefixes := Counter(match[1] for match in matches), key=prefixes.__getitem__, default="")
    numbered = [(float(match[2]), match[0]) for match in matches if match[1] == prefix]
    if 2 * len(dict(numbered)) > len(names):
        for (number, name), (following, next_name) in itertools.pairwise(numbered):
            if number > following:
                return (
                    f"the classes are sorted as text, so {brief(name)} comes before {brief(next_name)} and has the "
                    f"label {names.index(name)}. Pass class_names= in the order that you mean"
                )
    return None


def unlike_classes(counts: Mapping[str, int]) -> str | None:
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
    is_prose = len(cells) > 1 and (words >= 6 or (words >= 3 and 2 * len(cells) > rows))
    if is_prose or (rows >= 20 and len(cells) > 0.9 * rows):
        return f"free text, such as {brief(cells[0])}"
    return None


def _several_labels(cells: Collection[str]) -> str | None:
    if listed := next((cell for cell in cells if _LIST.fullmatch(cell) and len(cell.split()) < 6), None):
        return listed
    alone = set(cells)
    for mark in ",;|+/& ":
        cut = {cell: [part.strip() for part in cell.split(mark) if part.strip()] for cell in cells if mark in cell}
        joined = {cell: parts for cell, parts in cut.items() if len(parts) > 1}
        # A label of a list turns up alone too. So does a word of a name, as in "dog" and "hot dog", but not all do.
        is_enough = any if mark in ",;|" else all
        found = [
            cell
            for cell, parts in joined.items()
            if is_enough(part in alone for part in parts) or (mark in ", " and all(map(str.isdigit, parts)))
        ]
        if 4 * len(found) > len(joined):
            return found[0]
        # Or few labels make many cells, of different lengths.
        known, lengths = {part for parts in joined.values() for part in parts}, set(map(len, joined.values()))
        if len(lengths) > 1 and len(joined) >= len(known):
            return next(iter(joined))
    return None
