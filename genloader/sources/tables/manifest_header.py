"""The header of a manifest's CSV file: found in it, or given for one that has none."""

from collections.abc import Sequence
from pathlib import Path

from genloader.errors import brief
from genloader.sources.files import bad_file
from genloader.sources.labels import LABEL_HEADINGS
from genloader.sources.tables.manifest_columns import FILE_KINDS, kind_of_cell
from genloader.sources.tables.table import Table, column_key

_USUAL_HEADINGS = {"path", "file", "filename", "filepath", "image", "img", "photo", "mask", "audio", *LABEL_HEADINGS}


def given_header(header: Sequence[str] | None) -> list[str] | None:
    if header is None:
        return None
    names = list(header) if hasattr(header, "__len__") and not isinstance(header, str) else []
    keys = [column_key(name) for name in names if isinstance(name, str) and name]
    if not (keys and all(isinstance(name, str) for name in names) and len(set(keys)) == len(keys)):
        raise ValueError(f"header is a list of distinct names, such as ['path', 'label']; got {brief(header)}.")
    return names


def csv_table(path: Path, encoding: str, quotes: bool | None, header: list[str] | None) -> Table:
    table = Table(path, encoding, _looks_like_header, quotes, header, _is_file_or_number)
    first, *others = table.first_rows
    if header is None:
        if not table.header_line or any(kind_of_cell(name) in FILE_KINDS for name in table.names):
            cause = "a header must come first, with a name for each column, such as: path,label"
            raise bad_file(path, f"{cause}. Or name them in header=['path', 'label']", table.header_line or first.line)
    elif _is_unlike(first.cells, [row.cells for row in others]):
        cause = f"{brief(first.cells)} looks like a header or a title, but header= makes every line a row"
        raise bad_file(path, f"{cause}. Remove the one or the other", first.line)
    return table


def _looks_like_header(cells: list[str]) -> bool:
    has_usual_name = any(column_key(cell).split("_")[-1] in _USUAL_HEADINGS for cell in cells)
    return has_usual_name and not any(map(_is_file_or_number, cells))


def _is_file_or_number(cell: str) -> bool:
    return kind_of_cell(cell) != "text"


def _is_unlike(first: list[str], others: list[list[str]]) -> bool:
    """Whether it is all words, even where the other rows have files or numbers. Its words would become classes."""
    if not others or any(map(_is_file_or_number, first)):
        return False
    if all(column_key(cell).split("_")[-1] in {*_USUAL_HEADINGS, "id"} for cell in first):
        return True
    columns = zip(first, zip(*others))
    return any(cell and all(map(_is_file_or_number, below)) for cell, below in columns)
