"""Cells that list several labels."""

import re
from collections.abc import Iterable, Sequence

from genloader.sources.tables.manifest_frames import Listed

_MARKS = re.compile(r"[,;|]")
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")


def are_lists_of_names(cells: Iterable[str]) -> bool:
    """Lists of numbers may as well be one-hot vectors, or boxes."""
    present = [cell for cell in cells if cell]
    are_names = (isinstance(cell, Listed) and all(isinstance(part, str) for part in cell.parts) for cell in present)
    return bool(present) and all(are_names)


def are_spaced(cells: Iterable[str], class_names: Sequence[str | int] | None) -> bool:
    """Whether spaces part the names. Given classes decide, as a small file may lack the marks that its peers have."""
    has_spaced_name = any(len(str(name).split()) > 1 for name in (() if class_names is None else class_names))
    return not (has_spaced_name or any(map(_MARKS.search, cells)))


def stray_mark(cells: Sequence[str]) -> str | None:
    """One of a few cells with a mark, where many more are lists of words that also stand alone."""
    marked, alone = [cell for cell in cells if _MARKS.search(cell)], set(cells)
    spaced = sum(len(words := cell.split()) > 1 and alone.issuperset(words) for cell in cells)
    return marked[0] if 0 < 2 * len(marked) <= spaced else None


def names_in(cell: str, is_spaced: bool) -> tuple[str, ...]:
    names: Iterable[str]
    if isinstance(cell, Listed):
        names = map(str, cell.parts)
    elif cell[:1] + cell[-1:] in ("[]", "()", "{}") and (quoted := _QUOTED.findall(cell)):  # as pandas saves a list
        names = map("".join, quoted)
    else:
        text = cell[1:-1] if cell[:1] + cell[-1:] == "[]" or re.fullmatch(r"[({][-\d\s,]*[)}]", cell) else cell
        names = text.split() if is_spaced else _MARKS.split(text)
    return tuple(filter(None, map(str.strip, names)))
