"""Where a manifest's paths start, and the paths that its other cells stand for."""

import re
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from genloader.errors import brief
from genloader.sources.files import full_path
from genloader.sources.labels import whole_number
from genloader.sources.tables.table import Headings, column_key

_FLOAT_ID = re.compile(r"(\d+\.0)?")
_EXAMPLE = "{'id': 'train/{}.jpg'}"


def given_root(root: str | Path | None) -> Path | None:
    if root is None:
        return None
    if not (folder := full_path(root)).is_dir():
        raise FileNotFoundError(f"root must be a folder, but there is none at {brief(folder)}.")
    return folder


def checked_templates(templates: Any) -> dict[str, str] | None:
    if templates is None:
        return None
    if not isinstance(templates, Mapping) or not all(isinstance(name, str) for name in templates):
        raise ValueError(f"path_templates maps columns to templates, as in {_EXAMPLE}; got {brief(templates)}.")
    return {name: str(template) for name, template in templates.items()} or None


def filled(table: Headings, name: str, template: str, cells: Mapping[str, Sequence[str]]) -> list[str]:
    """A path for each row. It is empty where a cell that it needs is, and so fails as its own row."""
    try:
        pieces = list(string.Formatter().parse(template))
        places = [(field or name, spec) for _, field, spec, _ in pieces if field is not None]
        for _, spec in places:
            format(0, spec or "")
    except ValueError:
        places = []
    if not places:
        raise ValueError(
            f"A path template needs {{}} for the cell, as in {_EXAMPLE}, or {{:06d}} for a number with leading zeros; "
            f"got {brief(template)}."
        )
    columns = [_as_ids(cells[column_key(table.names[table.position(column)])]) for column, _ in places]
    plain = "".join(
        text.replace("{", "{{").replace("}", "}}") + "{}" * (field is not None) for text, field, _, _ in pieces
    )
    return [
        plain.format(*(_formatted(cell, spec) for cell, (_, spec) in zip(row, places))) if all(row) else ""
        for row in zip(*columns)
    ]


def _as_ids(cells: Sequence[str]) -> Sequence[str]:
    """One gap makes pandas hold and write a whole column of integers as 7.0."""
    return [cell.removesuffix(".0") for cell in cells] if all(map(_FLOAT_ID.fullmatch, cells)) else cells


def _formatted(cell: str, spec: str | None) -> str:
    return format(number, spec) if spec and (number := whole_number(cell)) is not None else cell
