"""What a manifest's columns are taken to hold, and the warnings where that is in doubt."""

import typing
from collections.abc import Mapping, Sequence

import numpy as np

from genloader.errors import brief
from genloader.sources.files import bad_file, warn_of
from genloader.sources.folders.images import JPEG_SUFFIXES
from genloader.sources.labels import LABEL_HEADINGS, Classes
from genloader.sources.tables.manifest_columns import FILE_KINDS, Column, Kind, kind_of_column
from genloader.sources.tables.manifest_frames import FrameTable, Listed
from genloader.sources.tables.manifest_labels import are_lists_of_names, stray_mark
from genloader.sources.tables.precision import blurred, blurred_columns
from genloader.sources.tables.table import Headings, Table, are_commas_decimal, column_key, thousands_in_doubt

Cells = dict[str, Sequence[str]]  # by column


def key_of(table: Headings, cells: Cells, name: str) -> str:
    if column_key(name) not in cells:
        table.position(name)  # raises, with the names that there are
    return column_key(name)


def kinds_of(table: Headings, cells: Cells, given: Mapping[str, Kind], templates: Mapping[str, str]) -> dict[str, Kind]:
    kinds = {key: kind_of_column(key, cells[key]) for key in cells}
    stated = {key_of(table, cells, name): kind for name, kind in given.items()}
    if unknown := [kind for kind in stated.values() if kind not in typing.get_args(Kind)]:
        raise ValueError(f"A column's kind is one of {', '.join(typing.get_args(Kind))}; got {brief(unknown[0])}.")
    kinds |= stated
    for name, template in templates.items():
        if kinds[column_key(name)] not in FILE_KINDS:
            fix = f"Add the files' extension to it, or pass kinds={{{brief(name)}: 'image'}}"
            raise ValueError(f"The path template {brief(template)} gives no paths of images or audio. {fix}.")
    # Beside the files, a lone column of words can only be the labels, unless it gives each row a name of its own.
    rest = [key for key, kind in kinds.items() if kind not in ("image", "audio")]
    if len(rest) == 1 and kinds[rest[0]] == "text" and rest[0] not in (*stated, "id", "name") and any(cells[rest[0]]):
        kinds[rest[0]] = "label"
    labels = [key for key in kinds.keys() - stated.keys() if kinds[key] == "label"]
    return kinds | {key: "multi_label" for key in labels if are_lists_of_names(cells[key])}


def has_decimal_commas(table: Table | FrameTable, kinds: Mapping[str, Kind]) -> bool:
    """The commas between several labels, as in "1,2", are no sign of it."""
    if not isinstance(table, Table):
        return False
    lists = {at for at, name in enumerate(table.names) if kinds.get(column_key(name)) == "multi_label"}
    return are_commas_decimal(cell for row in table.first_rows for at, cell in enumerate(row.cells) if at not in lists)


def classes_of(column: Column, cells: Sequence[str], names: Sequence[str | int] | None, is_guessed: bool) -> Classes:
    if column.kind == "multi_label":
        classes = Classes(column.manifest, (name for cell in cells for name in column.value(cell)), names, None)
        if not classes.names:
            raise bad_file(column.manifest, f"column {brief(column.name)} has no label in any row. Pass class_names=")
        if names is None and (stray := stray_mark(cells)):
            cause = f"only {brief(stray)} parts its labels by a mark, so spaces part no others in {brief(column.name)}"
            warn_of(column.manifest, f"{cause}. Correct that cell, or pass class_names= if the names hold spaces")
        return classes
    fix = (
        f"Pass kinds={{{brief(column.name)}: 'text'}} to get them as written, 'multi_label' if a cell may list "
        "several, or 'label' if they are classes"
    )
    return Classes(column.manifest, cells, names, fix if is_guessed else None)


def warn_of_kind(table: Table | FrameTable, column: Column, cells: Sequence[str]) -> None:
    if column.kind == "mask" and (
        lossy := next((cell for cell in cells if cell.lower().endswith(JPEG_SUFFIXES)), None)
    ):
        cause = f"the mask {brief(lossy)} is a JPEG, which blurs the values at each edge into other classes"
        warn_of(table.path, f"{cause}. Save masks as PNG, or pass kinds={{{brief(column.name)}: 'mask'}} to use these")
    if column.kind == "number" and isinstance(table, Table) and (doubt := thousands_in_doubt(cells)):
        warn_of(table.path, f"{doubt}, or pass kinds={{{brief(column.name)}: 'number'}} if it is one")
    if column.kind == "text" and any(isinstance(cell, Listed) for cell in cells):
        fix = f"Pass kinds={{{brief(column.name)}: 'multi_label'}} for labels or 'text' for this, or use FromIndexable"
        warn_of(table.path, f"column {brief(column.name)} holds lists, which are given as text. {fix}")
    # Where commas are decimal marks, semicolons part the cells.
    has_semicolons = isinstance(table, Table) and table.delimiter == ";"
    may_be_labels = column.kind == "number" and column.name in LABEL_HEADINGS and not has_semicolons
    if may_be_labels and (listed := next((cell for cell in cells if "," in cell), None)):
        fix = f"Pass kinds={{{brief(column.name)}: 'multi_label'}} if so, or 'number' if it is one"
        warn_of(table.path, f"{brief(listed)} is read as one number, but may be several labels. {fix}")


def warn_of_blur(column: Column, cells: Sequence[str]) -> None:
    if column.kind == "number":
        numbers = [value for value in map(column.value, cells) if not isinstance(value, str)]
        if blurred_columns(np.array(numbers)[:, None]):
            warn_of(column.manifest, blurred(brief(column.name)))
