"""A CSV file or a DataFrame that lists the samples."""

import dataclasses
import functools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from genloader.arguments import flag
from genloader.errors import brief
from genloader.pipeline.source import Source
from genloader.sources.column_choice import Columns, shaped
from genloader.sources.files import bad_file, full_path
from genloader.sources.folders.audio import chosen_rate
from genloader.sources.tables.manifest_columns import FILE_KINDS, LABEL_KINDS, Column, Kind
from genloader.sources.tables.manifest_frames import DataFrame, FrameTable, with_row
from genloader.sources.tables.manifest_guesses import (
    Cells,
    classes_of,
    has_decimal_commas,
    key_of,
    kinds_of,
    warn_of_blur,
    warn_of_kind,
)
from genloader.sources.tables.manifest_header import csv_table, given_header
from genloader.sources.tables.manifest_labels import are_spaced
from genloader.sources.tables.manifest_paths import checked_templates, filled, given_root
from genloader.sources.tables.precision import FloatType, float_type
from genloader.sources.tables.table import Headings, Table, column_key
from genloader.spec.field import Field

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
    """Samples listed in a CSV file or a DataFrame: paths of images, masks or audio, with labels and numbers.

    By default a sample holds the files, then the labels and numbers: as a pair if there are two, or else as a dict by
    lower-case name. Items have every column as an attribute, for `split`.

    Args:
        path: The CSV file, or a pandas DataFrame, which is read as it is now.
        columns: The parts of the sample, such as `["image", "label"]`. A part is a column's name, a list of columns of
            numbers to make one vector of, or a dict of those two.
        kinds: What a column holds, where its name and cells do not tell, such as `{"species": "label"}`.
        sample_rate: The rate in Hz to resample audio to. Without it, the files' rates must agree.
        class_names: The classes of the first label, in order; by default those in the file.
        encoding: Of the CSV file.
        quotes: Whether quotation marks enclose cells, or are plain text. By default the file tells.
        dtype: Of fractions and vectors. By default it is float32, with a warning if that blurs time stamps or ids.
        root: Where paths start. By default it is the file's folder, or the working folder for a DataFrame.
        path_templates: Paths made of cells, such as `{"id": "train/{}.jpg"}`. A template may name other columns, and
            so make a new one, as in `{"mask": "masks/{id}.png"}`.
        header: The names of the columns, for a file that has none.
    """

    class_names: list[str]
    __quotes: bool | None = None
    __dtype: FloatType | None = None
    __root: Path | None = None
    __path_templates: dict[str, str] | None = None
    __header: list[str] | None = None
    __frame: FrameTable | None = None
    _parent_only = ("_Manifest__frame",)

    def __init__(
        self,
        path: str | Path | DataFrame,
        *,
        columns: Columns | None = None,
        kinds: Mapping[str, Kind] | None = None,
        sample_rate: int | None = None,
        class_names: Sequence[str | int] | None = None,
        encoding: str = "utf-8",
        quotes: bool | None = None,
        dtype: FloatType | None = None,
        root: str | Path | None = None,
        path_templates: Mapping[str, str] | None = None,
        header: Sequence[str] | None = None,
    ) -> None:
        self.__quotes, self.__dtype = None if quotes is None else flag("quotes", quotes), float_type(dtype)
        self.encoding, self.__root = encoding, given_root(root)
        self.__path_templates, self.__header = checked_templates(path_templates), given_header(header)
        if isinstance(path, str | os.PathLike):
            self.path = full_path(path)
        elif not isinstance(path, DataFrame):
            raise TypeError(f"Manifest takes the path of a CSV file, or a pandas DataFrame; got {brief(path)}.")
        elif header is not None:
            raise ValueError("header is for a CSV file that has none. Set the DataFrame's .columns instead.")
        else:
            self.__frame, self.__root = FrameTable(path), self.__root or full_path(".")
            self.path = self.__frame.path
        table = self._table()
        _, cells = self.__cells(table)
        found = kinds_of(table, cells, kinds or {}, self.__path_templates or {})
        commas, folder = has_decimal_commas(table, found), self.__root or self.path.parent
        self._columns = {key: Column(self.path, folder, key, kind, cells[key], commas) for key, kind in found.items()}
        self._parts = self._default_parts(table) if columns is None else _given_parts(table, cells, columns)
        keys, in_vectors = list[str](), list[str]()
        shaped([self._parts], keys.append, keys.extend)
        shaped([self._parts], str, in_vectors.extend)
        self._used = list(dict.fromkeys(keys))
        used = [self._columns[key] for key in self._used]
        for column in used:
            if column.kind == "audio":
                paths = (column.value(cell) for cell in cells[column.name] if cell)
                column.sample_rate = chosen_rate(sample_rate, paths)
        labels = [column for column in used if column.kind in LABEL_KINDS]
        guessed = self._columns.keys() - set(map(column_key, kinds or {}))
        for column in self._columns.values():
            names = class_names if labels and column is labels[0] else None
            column.is_spaced = column.kind == "multi_label" and are_spaced(cells[column.name], names)
            if column in labels:
                column.classes = classes_of(column, cells[column.name], names, column.name in guessed)
        if labels:
            self.class_names = labels[0].classes.names
        elif class_names is not None:
            raise ValueError("class_names is given, but the sample has no label. Pass kinds={'the column': 'label'}.")
        floats = self.__dtype or "float32"
        self.signature = shaped([self._parts], lambda key: self._columns[key].field(floats), self._vector_field)
        for column in used:
            if column.name in guessed:
                warn_of_kind(table, column, cells[column.name])
            if column.kind == "text" and isinstance(table, Table):
                table.check_quotes(table.position(column.name))
            if dtype is None and (column.name in in_vectors or column.field(floats).dtype == floats):
                warn_of_blur(column, cells[column.name])

    def items(self) -> list[ManifestItem]:
        lines, cells = self.__cells(self._table(), needed=self._columns)
        values = zip(*(map(column.value, cells[key]) for key, column in self._columns.items()))
        return [ManifestItem(line, dict(zip(self._columns, row))) for line, row in zip(lines, values)]

    def sample(self, item: ManifestItem, rng: np.random.Generator) -> Any:
        try:
            return self.__sample(item, item._line if isinstance(self.path, Path) else 0)
        except (ValueError, FileNotFoundError) as error:
            with_row(error, item._line)
            raise

    def __sample(self, item: ManifestItem, line: int) -> Any:
        values = {key: self._columns[key].read(item._values[key], line) for key in self._used}
        images = [key for key in values if self._columns[key].kind == "image"]
        for key in values:
            if self._columns[key].kind == "mask" and len(images) == 1:
                mask_size, image_size = values[key].shape, values[images[0]].shape[:2]
                if mask_size != image_size:
                    cause = f"the mask {brief(item._values[key])} has shape {mask_size}, but its image {image_size}"
                    raise bad_file(self.path, cause, line)
        return shaped([self._parts], values.__getitem__, lambda keys: self.__vector([values[k] for k in keys], line))

    def __vector(self, numbers: list[float], line: int) -> np.ndarray:
        if self.__dtype != "float64" and any(_LARGEST_FLOAT32 <= abs(number) < math.inf for number in numbers):
            raise bad_file(self.path, f"{brief(numbers)} is too large for float32. Pass dtype='float64'", line)
        return np.array(numbers, self.__dtype or "float32")

    def _cache_facts(self) -> dict[str, Any]:
        used = [self._columns[key] for key in self._used]
        kinds = [(column.kind, column.field("float32"), column.has_decimal_commas) for column in used]
        facts = {"columns": self._parts, "kinds": kinds, "sample_rate": None}  # the fields hold the rates and classes
        if self.__frame:
            return facts | {"path": "a DataFrame"}  # its rows are the items, and each has a key of its own
        return facts

    def _table(self) -> Table | FrameTable:
        return self.__frame or csv_table(self.path, self.encoding, self.__quotes, self.__header)

    def __cells(self, table: Table | FrameTable, needed: Iterable[str] = ()) -> tuple[Sequence[int], Cells]:
        """The rows' lines, and their cells by column, with the path templates filled in."""
        lines, rows = zip(*table.rows())
        by_position, templates = list(zip(*rows)), self.__path_templates or {}
        paths = set(map(column_key, templates))
        names = [*filter(None, table.names), *(key for key in needed if key not in paths)]  # the file may have changed
        cells: Cells = {column_key(name): by_position[table.position(name)] for name in names}
        return lines, cells | {column_key(name): filled(table, name, text, cells) for name, text in templates.items()}

    def _default_parts(self, table: Headings) -> Any:
        keys = [
            key
            for kinds in (("image", "audio"), ("mask",), LABEL_KINDS, ("number",))
            for key, column in self._columns.items()
            if column.kind in kinds and not (column.kind == "number" and _IDENTIFIER.fullmatch(key))
        ]
        if not any(self._columns[key].kind in FILE_KINDS for key in keys):
            cause = f"no column holds paths of images or audio; {table.describe()}. Pass kinds= or columns="
            raise bad_file(self.path, cause, table.header_line)
        # Keras would take the third part of a tuple for a sample weight.
        return {key: key for key in keys} if len(keys) > 2 else tuple(keys) if len(keys) == 2 else keys[0]

    def _vector_field(self, keys: list[str]) -> Field:
        if any(self._columns[key].kind != "number" for key in keys):
            raise ValueError(f"A list inside columns makes a vector, so it must name columns of numbers; got {keys}.")
        return Field((len(keys),), self.__dtype or "float32")


def _given_parts(table: Headings, cells: Cells, columns: Columns) -> Any:
    key = functools.partial(key_of, table, cells)
    return shaped(columns, key, lambda names: list(map(key, names)))
