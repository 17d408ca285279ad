"""A CSV file or a DataFrame that lists the samples."""

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from genloader.arguments import flag, require
from genloader.errors import brief
from genloader.pipeline.source import Source
from genloader.sources.columns import (
    Columns,
    FloatType,
    blurred_columns,
    ends_with_sum,
    float_type,
    needs_float64,
    shaped,
)
from genloader.sources.files import full_path
from genloader.sources.folders.audio import chosen_rate
from genloader.sources.tables.cells import are_commas_decimal, column_key, first_code
from genloader.sources.tables.manifest_boxes import Boxes, default_box_parts
from genloader.sources.tables.manifest_columns import (
    FILE_KINDS,
    LABEL_KINDS,
    Column,
    Fill,
    Kind,
    are_quantities,
    find_kinds,
)
from genloader.sources.tables.manifest_table import (
    Cells,
    DataFrame,
    FrameTable,
    checked_header,
    checked_templates,
    csv_table,
    read_cells,
)
from genloader.sources.tables.table import Headings, Table, bad_table
from genloader.sources.text import checked_encoding
from genloader.spec.field import Field

_IDENTIFIER = re.compile(r"(.*[ _])?(id|index|fold)")  # A number by such a name describes the row, and is no data.
_LEAST_KEPT_ROWS = 50_000
_LARGEST_FLOAT32 = 2.0**128 - 2.0**103  # from here on, numbers round to infinity


@dataclasses.dataclass(frozen=True, repr=False)
class ManifestItem:
    """A row. Its columns are its attributes, in any letter case."""

    # These two names are in each item's cache key.
    _line: int
    _values: dict[str, Any] = dataclasses.field(hash=False)

    def __getattr__(self, name: str) -> Any:
        values = vars(self).get("_values", {})  # there are none yet while it is unpickled
        if (key := column_key(name)) in values:
            return values[key]
        # A split asks every item for attributes that most lack, and `brief` would take half of its time.
        raise AttributeError(f"The manifest has no column {name!r}; it has {list(itertools.islice(values, 50))}.")

    def __repr__(self) -> str:
        shown = {name: str(value) if isinstance(value, Path) else value for name, value in self._values.items()}
        return f"ManifestItem({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


@dataclasses.dataclass(frozen=True, repr=False)
class GatheredItem(ManifestItem):
    """The rows of one image. A column of its objects is a tuple, with a value for each."""

    _object_lines: tuple[int, ...]


class ManifestItems(Sequence):
    """The rows, which are kept as columns of text and made on demand. `pipeline/items.py` describes `_gl_` methods."""

    _is_shared_by_threads = True

    def __init__(self, columns: dict[str, Column], cells: Cells, chosen: np.ndarray | range) -> None:
        self._columns, self._cells, self._chosen = columns, cells, chosen

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self[place] for place in range(len(self))[at]]
        row, cells = self._chosen[at], self._cells.columns
        values = {key: column.value(cells[key][row]) for key, column in self._columns.items()}
        return ManifestItem(self._cells.lines[row], values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | ManifestItems) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<{len(self):,} rows of a manifest>"

    def _gl_take(self, places: np.ndarray) -> "ManifestItems":
        return ManifestItems(self._columns, self._cells, np.asarray(self._chosen)[places])

    def _gl_values(self, name: str) -> list | None:
        if (key := column_key(name)) not in self._columns:
            return None
        return self._columns[key].values(self._cells_of(key))

    def _gl_parts(self) -> list:
        return [self._cells_of(key) for key in self._columns]

    def _cache_facts(self) -> dict[str, Any]:
        return {"items": list(self)}

    def _cells_of(self, key: str) -> Sequence[str]:
        cells = self._cells.columns[key]
        return cells if isinstance(self._chosen, range) else [cells[row] for row in self._chosen.tolist()]


@dataclasses.dataclass
class _LatestReading:
    """The cells that the constructor read, so that `items()` need not parse an unchanged file again."""

    _is_shared_by_threads = True

    stamp: tuple
    table: Table | FrameTable
    cells: Cells


class Manifest(Source):
    """Samples listed in a CSV file or a DataFrame: paths of images, masks or audio, with labels and numbers.

    By default a sample holds the files, then the labels and numbers: as a pair if there are two, or else as a dict by
    lower-case name. Items have every column as an attribute, for `split`. If four columns are the corners of boxes, a
    sample holds all the rows of its image.

    Args:
        path: The CSV file, or a pandas DataFrame, which is read as it is now.
        columns: The parts of the sample, such as `["image", "label"]`. A part is a column's name, a list of columns of
            numbers to make one vector of, or a dict of those two.
        kinds: What a column holds, where its name and cells do not tell, such as `{"species": "label"}`.
        sample_rate: The rate in Hz to resample audio to. Without it, the files' rates must agree.
        class_names: The classes of the first label, in order; by default those in the file.
        encoding: The encoding of the CSV file.
        quotes: Whether quotation marks enclose cells, or are plain text. By default the file tells.
        dtype: The type of fractions and vectors. By default it is float32, and values that float32 cannot tell apart,
            such as time stamps or ids, are an error.
        root: Where paths start. By default it is the file's folder, or the working folder for a DataFrame.
        path_templates: Paths made of cells, such as `{"id": "train/{}.jpg"}`. A template may name other columns, and
            so make a new one, as in `{"mask": "masks/{id}.png"}`.
        header: The names of the columns, for a file that has none.
        missing: What fills a gap: a number for the empty or `NA` cells of numbers, a string for the empty cells of
            text, or a dict of values by column, which may name labels too. Without it, a missing number is an error.
    """

    class_names: list[str]
    _parent_only = "_frame", "_latest"
    _latest: _LatestReading | None = None
    _boxes: Boxes | None = None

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
        missing: Fill | Mapping[str, Fill] | None = None,
    ) -> None:
        fills = missing.values() if isinstance(missing, Mapping) else [] if missing is None else [missing]
        suits = all(isinstance(fill, Real | str) and not isinstance(fill, bool) for fill in fills)
        require(suits, "missing", "a number, a string, or a dict of those by column", missing)
        self.missing = missing
        self.columns, self.kinds, self.sample_rate = columns, kinds, sample_rate
        self.encoding, self.dtype = checked_encoding(encoding), float_type(dtype)
        self.quotes = None if quotes is None else flag("quotes", quotes)
        self.path_templates, self.header = checked_templates(path_templates), checked_header(header)
        self.root = None if root is None else full_path(root)
        if self.root and not self.root.is_dir():
            raise FileNotFoundError(f"root must be a folder, but there is none at {brief(self.root)}.")
        self.path: Path | None = None  # It stays None for a DataFrame, of which `_frame` is a copy.
        self._frame: FrameTable | None = None
        if isinstance(path, str | os.PathLike):
            self.path = full_path(path)
        elif not isinstance(path, DataFrame):
            raise TypeError(f"Manifest takes the path of a CSV file, or a pandas DataFrame; got {brief(path)}.")
        elif header is not None:
            raise ValueError("header is for a CSV file that has none. Set the DataFrame's .columns instead.")
        else:
            self._frame = FrameTable(path)
        self._declare(class_names)

    def items(self) -> Sequence[ManifestItem]:
        latest = self._latest if self._latest and self._latest.stamp == self._stamp() else self._read()
        for key in self._columns:  # A file that has changed may have lost a column.
            _key(latest.table, latest.cells, key)
        items = ManifestItems(self._columns, latest.cells, range(len(latest.cells.lines)))
        if self._boxes and self._boxes.gathers:
            return [GatheredItem(*parts) for parts in self._boxes.gathered(items, self._used)]
        return items if type(self).items is Manifest.items else list(items)  # A subclass may well sort or extend them.

    def _stamp(self) -> tuple:
        """It changes with the file, and with the arguments that say how the file is read."""
        status = self.path and self.path.stat()
        version = status and (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        return self.path, version, repr((self.encoding, self.quotes, self.header, self.path_templates))

    def _read(self) -> _LatestReading:
        table, stamp = self._table(), self._stamp()
        return _LatestReading(stamp, table, read_cells(table, self.path_templates or {}))

    def sample(self, item: ManifestItem, rng: np.random.Generator) -> Any:
        if self._boxes and self._boxes.gathers:
            values = self._boxes.read(item, self._used)
        else:
            values = {column.key: column.read(item._values[column.key], item._line) for column in self._used}
        images = [values[column.key] for column in self._used if column.kind == "image"]
        for key in (column.key for column in self._used if column.kind == "mask" and len(images) == 1):
            mask_size, image_size = values[key].shape, images[0].shape[:2]
            if mask_size != image_size:
                cause = f"the mask {brief(item._values[key])} has shape {mask_size}, but its image {image_size}"
                raise bad_table(self.path, cause, item._line)

        def vector(keys: list[str]) -> np.ndarray:
            numbers = [values[key] for key in keys]
            if self._boxes and keys[0] in self._boxes.object_keys:
                return np.array(numbers, self.dtype or "float32").T
            if self.dtype != "float64" and any(_LARGEST_FLOAT32 <= abs(number) < math.inf for number in numbers):
                cause = f"{brief(numbers)} is too large for float32. Pass dtype='float64'"
                raise bad_table(self.path, cause, item._line)
            return np.array(numbers, self.dtype or "float32")

        return shaped([self._parts], values.__getitem__, vector)

    def _files_of(self, item: ManifestItem) -> list[Path]:
        files = (item._values[column.key] for column in self._used if column.kind in ("image", "audio"))
        return [file for file in files if isinstance(file, Path)]

    def _cache_facts(self) -> dict[str, Any]:
        kinds = [(column.kind, column.field("float32"), column.has_decimal_commas) for column in self._used]
        return {"columns": self._parts, "kinds": kinds, "sample_rate": None}  # The fields hold the rates and classes.

    def _table(self) -> Table | FrameTable:
        if self.path is not None:
            return csv_table(self.path, self.encoding, self.quotes, self.header)
        assert self._frame is not None  # Only workers lack it, and they do not list the items.
        return self._frame

    def _declare(self, class_names: Sequence[str | int] | None) -> None:
        """Reads the whole table, to find what each column holds, and from that the signature."""
        latest = self._read()
        table, cells = latest.table, latest.cells
        # A small file is read again. It may be rewritten within one tick of the clock, which no stamp would show.
        self._latest = latest if len(cells.lines) >= _LEAST_KEPT_ROWS else None
        stated = {_key(table, cells, name): kind for name, kind in (self.kinds or {}).items()}
        kinds = find_kinds(cells, stated)
        if class_names is None:
            kinds |= {key: "number" for key in kinds.keys() - stated if are_quantities(key, cells.columns[key])}
        for name, template in (self.path_templates or {}).items():
            if kinds[column_key(name)] not in FILE_KINDS:
                cure = f"Add the files' extension to it, or pass kinds={{{brief(name)}: 'image'}}"
                raise ValueError(f"The path template {brief(template)} gives no paths of images or audio. {cure}.")

        # This is the sample's structure, with the key of a column in place of each value.
        self._parts = _default_parts(table, kinds) if self.columns is None else _given_parts(table, cells, self.columns)
        if self.columns is None:
            self._parts = default_box_parts(kinds, cells) or self._parts
        used_keys, vector_keys = list[str](), set[str]()
        shaped([self._parts], used_keys.append, used_keys.extend)
        shaped([self._parts], str, vector_keys.update)
        for key, kind in kinds.items():
            is_guessed_number = kind == "number" and key not in stated and key not in vector_keys
            if is_guessed_number and (code := first_code(cells.columns[key])):
                if self.columns is None and key in used_keys:
                    raise self._number_or_code(key, code, cells)
                kinds[key] = "text"
        first_label = next((key for key in used_keys if kinds[key] in LABEL_KINDS), None)
        if class_names is not None and first_label is None:
            raise ValueError("class_names is given, but the sample has no label. Pass kinds={'the column': 'label'}.")

        root = self.root or (self.path.parent if self.path else full_path("."))
        commas = _has_decimal_commas(table, kinds)
        fills, names = self._fills(table, cells, kinds), {first_label: class_names}
        self._columns = {
            key: Column(self.path, root, key, kind, cells, commas, names.get(key), fills.get(key))
            for key, kind in kinds.items()
        }
        self._used = [self._columns[key] for key in dict.fromkeys(used_keys)]
        for column in self._used:
            self._prepare(column, table, cells, is_guessed=column.key not in stated)
        floats = self.dtype or "float32"
        self.signature = shaped([self._parts], lambda key: self._columns[key].field(floats), self._vector_field)
        if boxes := Boxes.among(self._parts, self._columns, cells):
            self._boxes = boxes
            fields = shaped(
                [self._parts],
                lambda key: boxes.field([key], self._columns[key].field(floats)),
                lambda keys: boxes.field(keys, self._vector_field(keys)),
            )
            self.signature = boxes.with_marks(self._parts, fields)
        if first_label is not None:
            self.class_names = self._columns[first_label].classes.names
        self._check_numbers(cells, vector_keys)

    def _fills_by_column(self) -> dict[str, Any]:
        """What `missing` gives for each column, for a `Preprocessor` to fill the gaps of new rows with."""
        return {key: column._fill for key, column in self._columns.items()}

    def _number_or_code(self, key: str, code: str, cells: Cells) -> ValueError:
        """A default sample holds numbers but no text, so a guess would either change this column or drop it."""
        cause = f"column {brief(key)} holds {brief(code)}, which would lose digits as a number"
        cure = f"Pass kinds={{{brief(key)}: 'number'}} for numbers or 'text' for codes, or name the parts with columns="
        return bad_table(self.path, f"{cause}. {cure}", cells.lines[cells.columns[key].index(code)])

    def _fills(self, table: Headings, cells: Cells, kinds: Mapping[str, Kind]) -> dict[str, Any]:
        """What `missing` gives for each column. One value for all fills no labels, as that would make up a class."""
        if isinstance(self.missing, Mapping):
            fills: dict[str, Any] = {_key(table, cells, name): fill for name, fill in self.missing.items()}
        else:
            suiting = "text" if isinstance(self.missing, str) else "number"
            fills = {key: self.missing for key, kind in kinds.items() if kind == suiting}
        return {key: fill.item() if isinstance(fill, np.generic) else fill for key, fill in fills.items()}

    def _check_numbers(self, cells: Cells, vector_keys: set[str]) -> None:
        """Refuses numbers that float32 cannot tell apart, and a file whose last row adds up the others."""
        numeric = [column for column in self._used if column.kind == "number"]
        for column in numeric:
            is_float = column.key in vector_keys or column.field("float32").dtype == "float32"
            if self.dtype is None and is_float and blurred_columns(column.numbers(cells)[:, None]):
                raise bad_table(self.path, needs_float64(column.key))
        names_a_file = any(column.kind in FILE_KINDS and cells.columns[column.key][-1] for column in self._used)
        if not (self.path and numeric) or names_a_file:
            return
        if ends_with_sum(np.column_stack([column.numbers(cells) for column in numeric])):
            cause = "this row looks like a total, as it is the sum of those above. Delete it"
            raise bad_table(self.path, f"{cause}, or pass the table as a DataFrame if the row is data", cells.lines[-1])

    def _prepare(self, column: Column, table: Table | FrameTable, cells: Cells, is_guessed: bool) -> None:
        """Gives a column that the samples use its rate or its classes, and refuses one whose reading is in doubt."""
        if column.kind == "audio":
            paths = (column.value(cell) for cell in cells.columns[column.key] if cell)
            column.sample_rate = chosen_rate(self.sample_rate, paths)
        if column.kind in LABEL_KINDS:
            column.find_classes(cells, is_guessed)
        if column.kind == "text" and isinstance(table, Table):
            table.check_quotes(table.position(column.key))
        if is_guessed:
            column.check_guessed_kind(cells, table.separator if isinstance(table, Table) else None)

    def _vector_field(self, keys: list[str]) -> Field:
        if any(self._columns[key].kind != "number" for key in keys):
            raise ValueError(f"A list inside columns makes a vector, so it must name columns of numbers; got {keys}.")
        return Field((len(keys),), self.dtype or "float32")


def _key(table: Headings, cells: Cells, name: str) -> str:
    """The key of a column of the table, or of one that a path template has made."""
    if column_key(name) not in cells.columns:
        raise table.bad_header(f"no column is named {brief(name)}; {table.describe()}")
    return column_key(name)


def _given_parts(table: Headings, cells: Cells, columns: Columns) -> Any:
    return shaped(columns, lambda name: _key(table, cells, name), lambda names: [_key(table, cells, n) for n in names])


def _default_parts(table: Headings, kinds: Mapping[str, Kind]) -> Any:
    """The files, then the labels, and then the numbers that are no identifiers."""
    keys = [
        key
        for group in (("image", "audio"), ("mask",), LABEL_KINDS, ("number",))
        for key, kind in kinds.items()
        if kind in group and not (kind == "number" and _IDENTIFIER.fullmatch(key))
    ]
    if not any(kinds[key] in FILE_KINDS for key in keys):
        raise table.bad_header(f"no column holds paths of images or audio; {table.describe()}. Pass kinds= or columns=")
    if len(keys) > 2:  # Keras would take the third part of a tuple for a sample weight.
        return {key: key for key in keys}
    return tuple(keys) if len(keys) == 2 else keys[0]


def _has_decimal_commas(table: Table | FrameTable, kinds: Mapping[str, Kind]) -> bool:
    """Unlike `Table.has_decimal_commas`, this ignores the commas between several labels, as in "1,2"."""
    if not isinstance(table, Table):
        return False
    lists = {at for at, name in enumerate(table.names) if kinds.get(column_key(name)) == "multi_label"}
    return are_commas_decimal(cell for row in table.first_rows for at, cell in enumerate(row.cells) if at not in lists)
