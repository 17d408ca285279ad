"""A CSV file that lists the samples."""

import dataclasses
import math
import re
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from genloader.arguments import flag
from genloader.errors import brief
from genloader.pipeline.source import Source
from genloader.sources.audio import chosen_rate
from genloader.sources.audio_parts import may_have_joined
from genloader.sources.files import bad_file, full_path, warn_of
from genloader.sources.images import JPEG_SUFFIXES, was_garbled
from genloader.sources.labels import LABEL_HEADINGS, Classes
from genloader.sources.manifest_columns import FILE_KINDS, Column, Kind, kind_of_cell, kind_of_column
from genloader.sources.masks import is_rescaled
from genloader.sources.precision import FloatType, blurred, blurred_columns, float_type
from genloader.sources.table import Table, column_key
from genloader.spec.field import Field

_USUAL_HEADINGS = {"path", "file", "filename", "filepath", "image", "img", "photo", "mask", "audio", *LABEL_HEADINGS}
_IDENTIFIER = re.compile(r"(.*[ _])?(id|index|fold)")  # a number by such a name describes the row, and is not data
_LARGEST_FLOAT32 = 2.0**128 - 2.0**103  # from here on, numbers round to infinity


@dataclasses.dataclass(frozen=True, repr=False)
class ManifestItem:
    """A row. Its columns are its attributes, in any letter case."""

    # These two names are in each item's cache key.
    _line: int
    _values: dict[str, Any] = dataclasses.field(hash=False)

    def __getattr__(self, name: str) -> Any:
        values = vars(self).get("_values", {})  # there are none yet while it is unpickled
        if column_key(name) not in values:
            raise AttributeError(f"The manifest has no column {brief(name)}; it has {brief(list(values))}.")
        return values[column_key(name)]

    def __repr__(self) -> str:
        shown = {name: str(value) if isinstance(value, Path) else value for name, value in self._values.items()}
        return f"ManifestItem({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


class Manifest(Source):
    """Samples listed in a CSV file: paths of images, masks or audio, with labels and numbers.

    Paths start from the file's folder. By default a sample holds the files, then the labels and numbers: as a pair if
    there are two, or else as a dict by lower-case name. Items have every column as an attribute, for `split`.

    Args:
        path: The CSV file, which needs a header.
        columns: The parts of the sample, such as `["image", "label"]`. A part is a column's name, a list of columns of
            numbers to make one vector of, or a dict of those two.
        kinds: What a column holds, where its name and cells do not tell, such as `{"species": "label"}`.
        sample_rate: The rate in Hz to resample audio to. Without it, the files' rates must agree.
        class_names: The classes of the first label, in order; by default those in the file.
        encoding: Of the CSV file.
        quotes: Whether quotation marks enclose cells, or are plain text. By default the file tells.
        dtype: Of fractions and vectors. By default it is float32, with a warning if that blurs time stamps or ids.
    """

    class_names: list[str]
    __quotes: bool | None = None
    __dtype: FloatType | None = None

    def __init__(
        self,
        path: str | Path,
        *,
        columns: Sequence[str | list[str] | dict[str, str | list[str]]] | None = None,
        kinds: Mapping[str, Kind] | None = None,
        sample_rate: int | None = None,
        class_names: Sequence[str | int] | None = None,
        encoding: str = "utf-8",
        quotes: bool | None = None,
        dtype: FloatType | None = None,
    ) -> None:
        self.__quotes, self.__dtype = None if quotes is None else flag("quotes", quotes), float_type(dtype)
        if columns is not None and (isinstance(columns, str | Mapping) or not len(columns)):
            raise ValueError(f"columns is a list, such as ['image', 'label']; got {brief(columns)}.")
        self.path, self.encoding = full_path(path), encoding
        table = self._table()
        by_position = list(zip(*(row.cells for row in table.rows())))
        cells = {column_key(name): by_position[table.position(name)] for name in table.names if name}
        self._columns = {
            key: Column(self.path, key, kind, cells[key], table.has_decimal_commas)
            for key, kind in _kinds(table, cells, kinds or {}).items()
        }
        self._parts = self._default_parts(table) if columns is None else _given_parts(table, columns)
        self._used = list(dict.fromkeys(_keys(self._parts)))
        used = [self._columns[key] for key in self._used]
        for column in used:
            if column.kind == "audio":
                paths = (column.value(cell) for cell in cells[column.name] if cell)
                column.sample_rate = chosen_rate(sample_rate, paths)
        labels = [column for column in used if column.kind == "label"]
        guessed = self._columns.keys() - set(map(column_key, kinds or {}))
        for column in labels:
            names = class_names if column is labels[0] else None
            fix = f"Pass kinds={{{brief(column.name)}: 'text'}} to get them as written, or 'label' if they are classes"
            column.classes = Classes(self.path, cells[column.name], names, fix if column.name in guessed else None)
        if labels:
            self.class_names = labels[0].classes.names
        elif class_names is not None:
            raise ValueError("class_names is given, but the sample has no label. Pass kinds={'the column': 'label'}.")
        floats = self.__dtype or "float32"
        self.signature = _assemble(self._parts, lambda key: self._columns[key].field(floats), self._vector_field)
        in_vectors: list[str] = []
        _assemble(self._parts, str, in_vectors.extend)
        for column in used:
            if column.name in guessed:
                _warn_of_kind(table, column, cells[column.name])
            if dtype is None and (column.name in in_vectors or column.field(floats).dtype == floats):
                _warn_of_blur(column, cells[column.name])

    def items(self) -> list[ManifestItem]:
        table = self._table()
        places = [(key, column, table.position(key)) for key, column in self._columns.items()]
        return [
            ManifestItem(line, {key: column.value(cells[index]) for key, column, index in places})
            for line, cells in table.rows()
        ]

    def sample(self, item: ManifestItem, rng: np.random.Generator) -> Any:
        values = {key: self._columns[key].read(item._values[key], item._line) for key in self._used}
        images = [key for key in values if self._columns[key].kind == "image"]
        for key in values:
            if self._columns[key].kind == "mask" and len(images) == 1:
                mask_size, image_size = values[key].shape, values[images[0]].shape[:2]
                if mask_size != image_size:
                    cause = f"the mask {brief(item._values[key])} has shape {mask_size}, but its image {image_size}"
                    raise bad_file(self.path, cause, item._line)
        return _assemble(self._parts, values.__getitem__, lambda keys: self.__vector([values[k] for k in keys], item))

    def __vector(self, numbers: list[float], item: ManifestItem) -> np.ndarray:
        if self.__dtype != "float64" and any(_LARGEST_FLOAT32 <= abs(number) < math.inf for number in numbers):
            raise bad_file(self.path, f"{brief(numbers)} is too large for float32. Pass dtype='float64'", item._line)
        return np.array(numbers, self.__dtype or "float32")

    def _cache_facts(self) -> dict[str, Any]:
        used = [self._columns[key] for key in self._used]
        kinds = [(column.kind, column.field("float32"), column.has_decimal_commas) for column in used]
        facts = {"columns": self._parts, "kinds": kinds, "sample_rate": None}  # the fields hold the rates and classes
        return facts | {"corrected": self.__was_misread(used) or None}

    def __was_misread(self, used: list[Column]) -> bool:
        """Whether release 1.0.0 gave other samples for some of the files. Other corrections change the items."""
        table = self._table()
        places = [(column, table.position(column.name)) for column in used if column.kind in FILE_KINDS]

        def paths(kind: Kind) -> Iterator[Path]:
            wanted = [(column, index) for column, index in places if column.kind == kind]
            for _, cells in table.rows() if wanted else ():
                yield from (column.value(cells[index]) for column, index in wanted if cells[index])

        return (
            any(map(is_rescaled, paths("mask")))
            or any(map(was_garbled, paths("image")))
            or may_have_joined(paths("audio"))
        )

    def _table(self) -> Table:
        table = Table(self.path, self.encoding, _looks_like_header, self.__quotes)
        if not table.header_line or any(kind_of_cell(name) in FILE_KINDS for name in table.names):
            cause = "a header must come first, with a name for each column, such as: path,label"
            raise bad_file(self.path, cause, table.header_line or table.first_rows[0].line)
        return table

    def _default_parts(self, table: Table) -> Any:
        keys = [
            key
            for kinds in (("image", "audio"), ("mask",), ("label",), ("number",))
            for key, column in self._columns.items()
            if column.kind in kinds and not (column.kind == "number" and _IDENTIFIER.fullmatch(key))
        ]
        if not any(self._columns[key].kind in FILE_KINDS for key in keys):
            cause = f"no column holds paths of images or audio; {table.describe()}. Pass kinds= or columns="
            raise bad_file(self.path, cause, table.header_line)
        # Keras would take the third part of a tuple for a sample weight.
        return {key: key for key in keys} if len(keys) > 2 else tuple(keys) if len(keys) == 2 else keys[0]

    def _vector_field(self, keys: list[str]) -> Field:
        if not keys or any(self._columns[key].kind != "number" for key in keys):
            raise ValueError(f"A list inside columns makes a vector, so it must name columns of numbers; got {keys}.")
        return Field((len(keys),), self.__dtype or "float32")


def _looks_like_header(cells: list[str]) -> bool:
    has_usual_name = any(column_key(cell).split("_")[-1] in _USUAL_HEADINGS for cell in cells)
    return has_usual_name and all(kind_of_cell(cell) == "text" for cell in cells)


def _kinds(table: Table, cells: Mapping[str, Sequence[str]], given: Mapping[str, Kind]) -> dict[str, Kind]:
    kinds = {key: kind_of_column(key, cells[key]) for key in cells}
    stated = {column_key(table.names[table.position(name)]): kind for name, kind in given.items()}
    if unknown := [kind for kind in stated.values() if kind not in typing.get_args(Kind)]:
        raise ValueError(f"A column's kind is one of {', '.join(typing.get_args(Kind))}; got {brief(unknown[0])}.")
    kinds |= stated
    # Beside the files, a lone column of words can only be the labels, unless it gives each row a name of its own.
    rest = [key for key, kind in kinds.items() if kind not in ("image", "audio")]
    if len(rest) == 1 and kinds[rest[0]] == "text" and rest[0] not in (*stated, "id", "name") and any(cells[rest[0]]):
        kinds[rest[0]] = "label"
    return kinds


def _warn_of_kind(table: Table, column: Column, cells: Sequence[str]) -> None:
    if column.kind == "mask" and (
        lossy := next((cell for cell in cells if cell.lower().endswith(JPEG_SUFFIXES)), None)
    ):
        cause = f"the mask {brief(lossy)} is a JPEG, which blurs the values at each edge into other classes"
        warn_of(table.path, f"{cause}. Save masks as PNG, or pass kinds={{{brief(column.name)}: 'mask'}} to use these")
    # Where commas are decimal marks, semicolons part the cells.
    may_be_labels = column.kind == "number" and column.name in LABEL_HEADINGS and table.delimiter != ";"
    if may_be_labels and (listed := next((cell for cell in cells if "," in cell), None)):
        fix = f"Pass kinds={{{brief(column.name)}: 'text'}} to get it as written, or 'number' if it is one"
        warn_of(table.path, f"{brief(listed)} is read as one number, but may be several labels. {fix}")


def _warn_of_blur(column: Column, cells: Sequence[str]) -> None:
    if column.kind == "number":
        numbers = [value for value in map(column.value, cells) if not isinstance(value, str)]
        if blurred_columns(np.array(numbers)[:, None]):
            warn_of(column.manifest, blurred(brief(column.name)))


def _given_parts(table: Table, columns: Sequence[Any]) -> Any:
    def key_of(name: str) -> str:
        return column_key(table.names[table.position(name)])

    parts = _assemble(tuple(columns), key_of, lambda names: [key_of(name) for name in names])
    return parts if len(parts) > 1 else parts[0]


def _keys(parts: Any) -> list[str]:
    keys: list[str] = []
    _assemble(parts, keys.append, keys.extend)
    return keys


def _assemble(parts: Any, single: Callable[[str], Any], vector: Callable[[list[str]], Any]) -> Any:
    """The structure of `parts`, with a function's result in place of each name and of each list of names."""
    if isinstance(parts, str):
        return single(parts)
    if isinstance(parts, Mapping):
        return {key: _assemble(part, single, vector) for key, part in parts.items()}
    if isinstance(parts, tuple):
        return tuple(_assemble(part, single, vector) for part in parts)
    if not (isinstance(parts, list) and all(isinstance(name, str) for name in parts)):
        raise ValueError(f"A part of columns is a name, a list of names or a dict of those; got {brief(parts)}.")
    return vector(parts)
