"""How a new input becomes the values that each kind of source would give for it.

A reader's attributes are plain, and are what a saved preprocessor stores. None refers to the training data.
"""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from genloader import sources
from genloader.errors import brief
from genloader.pipeline.source import Source, samples_of, traits_of
from genloader.serving.recipe import NoDraws, Reader, Values, copied, is_label
from genloader.sources.columns import shaped
from genloader.sources.files import GZIP_START, MemoryFile
from genloader.sources.folders.audio import decode_audio, read_audio
from genloader.sources.folders.images import decode_image, read_image
from genloader.sources.folders.signals import SignalFormat
from genloader.sources.folders.videos import even_places, read_clip
from genloader.sources.folders.volumes import VolumeFormat
from genloader.sources.records.blocks import fill_for
from genloader.sources.tables.cells import column_key, is_missing
from genloader.spec.casting import Mismatch, caster
from genloader.spec.field import Field
from genloader.spec.layout import Layout
from genloader.spec.signature import Slot
from genloader.user_code import is_ours

_GIVEN_BYTES = "The input's bytes"


class FileReader(Reader):
    """Reads a path, or a file's bytes, into the sample's first field."""

    def read(self, given: Any, layout: Layout, needed: Sequence[int]) -> Iterable[Values]:
        return [{0: value} for value in self.values_of(given)]

    def fields_read(self, layout: Layout) -> int:
        return 1

    def values_of(self, given: Any) -> list:
        if isinstance(given, bytes | bytearray | memoryview):
            return self._from_bytes(bytes(given))
        if not isinstance(given, str | os.PathLike):
            raise TypeError(f"The input must be the path or the bytes of a file; got {brief(given)}.")
        return self._from_path(Path(given))

    def _from_path(self, path: Path) -> list:
        raise NotImplementedError

    def _from_bytes(self, data: bytes) -> list:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, f"input{self._suffix_of(data)}")).write_bytes(data)
            return self._from_path(path)

    def _suffix_of(self, data: bytes) -> str:
        return ""


@dataclasses.dataclass
class ImageReader(FileReader):
    min_size: int | None = None
    channels: Any = 3
    dtype: Any = None

    def _from_path(self, path: Path) -> list:
        return [read_image(path, self.min_size, self.channels, self.dtype)]

    def _from_bytes(self, data: bytes) -> list:
        return [decode_image(MemoryFile(data, _GIVEN_BYTES), data, self.min_size, self.channels, self.dtype)]


@dataclasses.dataclass
class SoundReader(FileReader):
    sample_rate: int

    def _from_path(self, path: Path) -> list:
        return [read_audio(path, self.sample_rate)]

    def _from_bytes(self, data: bytes) -> list:
        return [decode_audio(MemoryFile(data, _GIVEN_BYTES), self.sample_rate)]


@dataclasses.dataclass
class SignalReader(FileReader):
    format: SignalFormat

    def _from_path(self, path: Path) -> list:
        return [self.format.read(path)]

    def _suffix_of(self, data: bytes) -> str:
        return ".npy" if data.startswith(np.lib.format.MAGIC_PREFIX) else ".csv"


@dataclasses.dataclass
class VideoReader(FileReader):
    """Where the source takes a clip at random, this takes the middle one."""

    frames: int
    fps: float | None
    clips: int | None

    def _from_path(self, path: Path) -> list:
        return [read_clip(path.absolute(), self.frames, self.fps, place) for place in even_places(self.clips or 1)]


@dataclasses.dataclass
class VolumeReader(FileReader):
    format: VolumeFormat

    def _from_path(self, path: Path) -> list:
        return [self.format.read(path)]

    def _suffix_of(self, data: bytes) -> str:
        return ".nii.gz" if data.startswith(GZIP_START) else ".nii"


@dataclasses.dataclass
class FunctionReader(FileReader):
    """Reads with the function of a `Folder`, whose result may have several fields."""

    function: Callable[[Path], Any]
    extensions: list[str]
    is_labelled: bool

    def read(self, given: Any, layout: Layout, needed: Sequence[int]) -> Iterable[Values]:
        (data,) = self.values_of(given)
        values = layout.flatten((data, 0))[:-1] if self.is_labelled else layout.flatten(data)
        return [dict(enumerate(map(copied, values)))]

    def fields_read(self, layout: Layout) -> int:
        return len(layout.fields) - self.is_labelled

    def _from_path(self, path: Path) -> list:
        return [self.function(path)]

    def _suffix_of(self, data: bytes) -> str:
        if len(self.extensions) > 1:
            raise TypeError(f"The input must be a path, as bytes do not tell which of {self.extensions} they are.")
        return self.extensions[0]


@dataclasses.dataclass
class ItemReader(Reader):
    """Gives each input to a source of the user's, as an item."""

    source: Source

    def setup(self) -> None:
        self._rng = NoDraws(traits_of(self.source).name)
        self.source.setup()

    def read(self, given: Any, layout: Layout, needed: Sequence[int]) -> Iterator[Values]:
        for sample in samples_of(self.source, given, self._rng):
            yield dict(enumerate(map(copied, layout.flatten(sample))))

    def fields_read(self, layout: Layout) -> int:
        return len(layout.fields)


@dataclasses.dataclass
class RowReader(Reader):
    """Takes a dict by column, a tuple of the values that are needed, or the value itself if only one is.

    Attributes:
        columns: For each field, the name of its column, a list of names for a vector, or "" if it has no name.
        missing: What fills a gap: one value for every column that can hold it, or a dict of values by column.
        files: The readers of the fields whose values are files, by the fields' numbers.
        holds_bytes: Whether a `Path` for a string field stands for the file's bytes, and not for its name.
        reads_cells: Whether text is read as a table's cell, where an empty one is a gap, as is NA among numbers.
        headings: For each array that was made of a DataFrame, the names of its columns, by the field's number.
        fills_absent_keys: Whether a key that a dict lacks is a gap, as it is in JSON.
    """

    columns: list[str | list[str]]
    missing: Any = None
    files: dict[int, FileReader] = dataclasses.field(default_factory=dict)
    holds_bytes: bool = False
    reads_cells: bool = False
    headings: dict[int, list[str]] = dataclasses.field(default_factory=dict)
    fills_absent_keys: bool = False

    def name_of(self, number: int, layout: Layout) -> str:
        return brief(self.columns[number]) if self.columns[number] else layout.names[number]

    def read(self, given: Any, layout: Layout, needed: Sequence[int]) -> Iterable[Values]:
        first = needed[0] if needed else 0
        shape = layout.fields[first].shape
        if _is_series(given) and (isinstance(self.columns[first], list) or (self.columns[first] and not shape)):
            given = given.to_dict()
        if isinstance(given, Mapping):
            return [self._named_values(given, layout, needed)]
        if len(needed) == 1 and (shape or not isinstance(given, tuple)):
            parts = {first: given}
        elif isinstance(given, tuple) and len(given) == len(needed):
            parts = dict(zip(needed, given))
        elif isinstance(given, tuple) and max(needed, default=0) < len(given) <= len(layout.fields):
            parts = dict(enumerate(given))
        else:
            wanted = ", ".join(self.name_of(number, layout) for number in needed)
            raise TypeError(f"The input must be a dict or a tuple with {wanted}; got {brief(given)}.")
        return [{at: self._value(self._unnamed(part, at, layout), at, layout) for at, part in parts.items()}]

    def _named_values(self, row: Mapping, layout: Layout, needed: Sequence[int]) -> Values:
        """The needed values, and the row's other values if they are usable, since a step may read one in rare rows."""
        values = {number: self._value(self._picked(row, number, layout), number, layout) for number in needed}
        keys = {column_key(str(key)) for key in row}
        for number, field in enumerate(layout.fields):
            column = self.columns[number]
            may_be_there = not isinstance(column, str) or "." in column or column_key(column) in keys
            if number not in values and (may_be_there or self.fills_absent_keys or number in self.headings):
                with contextlib.suppress(KeyError, TypeError, ValueError, OSError, Mismatch):
                    values[number] = caster(field)(self._value(self._picked(row, number, layout), number, layout))
        return values

    def _picked(self, row: Mapping, number: int, layout: Layout) -> Any:
        column, field = self.columns[number], layout.fields[number]
        if isinstance(column, list):
            cells = [pair for name in column for pair in _leaves_of(name, self._cell(row, name, field))]
            return [self._filled(cell, name, field) for name, cell in cells]
        if column:
            return self._filled(self._cell(row, column, field), column, field)
        if number in self.headings:
            return row
        raise TypeError(
            f"The model takes an array without the names of columns, but the input has the columns "
            f"{brief(list(row))}. Pass the values in the order of the training data, as in table[names].to_numpy()."
        )

    def _cell(self, row: Mapping, name: str, field: Field) -> Any:
        try:
            return _under(name, row)
        except KeyError:
            if self.fills_absent_keys and self._fill(name, field) is not None:
                return None
            raise

    def _unnamed(self, part: Any, number: int, layout: Layout) -> Any:
        """One field's value, which was given alone or in a tuple, with its gaps filled."""
        column, field = self.columns[number], layout.fields[number]
        if isinstance(column, str):
            return self._filled(part, column, field)
        if _is_series(part) or isinstance(part, Mapping):
            return self._picked(dict(part.items()), number, layout)
        if np.ndim(part) == 1 and len(part) == len(column):
            return [self._filled(cell, name, field) for name, cell in zip(column, part)]
        return part

    def _filled(self, cell: Any, name: str, field: Field) -> Any:
        """A gap is None, NaN or NA as pandas gives them, or text that the source takes for a gap."""
        is_gap_text = False
        if self.reads_cells and isinstance(cell, str):
            cell = cell.strip()
            is_gap_text = not cell if field.dtype == "string" else is_missing(cell)
        is_nan = isinstance(cell, float | np.floating) and cell != cell
        if not (cell is None or is_nan or is_gap_text or type(cell).__name__ == "NAType"):
            return cell
        if (fill := self._fill(name, field)) is not None:
            return fill
        if is_gap_text or (is_nan and field.dtype.startswith("float")):
            return cell
        raise ValueError(f"The input has no value for {brief(name)}, and the source has no missing= that fills it.")

    def _fill(self, name: str, field: Field) -> Any:
        fill = self.missing
        if isinstance(fill, Mapping):
            fill = next((value for key, value in fill.items() if column_key(key) == column_key(name)), None)
        return fill if is_label(field) else fill_for(fill, field)  # A label's fill is the name of a class.

    def _value(self, value: Any, number: int, layout: Layout) -> Any:
        """The value as the source would have given it."""
        field = layout.fields[number]
        if number in self.files:
            return self.files[number].values_of(value)[0]
        if number in self.headings and (isinstance(value, Mapping) or hasattr(value, "iloc")):
            return _in_order(value, self.headings[number], field)
        if isinstance(value, os.PathLike) and field.dtype == "string":
            return Path(value).read_bytes() if self.holds_bytes else os.fspath(value)
        if is_label(field) and not isinstance(value, np.ndarray):
            return _class_of(value, field)
        if isinstance(value, float) and value.is_integer() and "int" in field.dtype:
            return int(value)  # pandas makes floats of integers beside gaps.
        return value


def _is_series(value: Any) -> bool:
    return hasattr(value, "iloc") and value.ndim == 1


def _under(name: str, row: Any) -> Any:
    """The value under a name, in any letter case. A name with points may lead into nested dicts."""
    if name in row:
        return row[name]
    for key, value in row.items():
        if column_key(str(key)) == column_key(name):
            return value
        if isinstance(value, Mapping) and name.startswith(f"{key}."):
            return _under(name.removeprefix(f"{key}."), value)
    raise KeyError(f"The model's inputs need {brief(name)}, but the input has only {brief(list(row.keys()))}.")


def _leaves_of(name: str, cell: Any) -> list[tuple[str, Any]]:
    """The cell under its name. A struct, which a vector may take whole, gives each of its members."""
    if not isinstance(cell, Mapping):
        return [(name, cell)]
    return [pair for key, member in cell.items() for pair in _leaves_of(f"{name}.{key}", member)]


def _in_order(table: Any, names: list[str], field: Field) -> Any:
    """A row or a window of a table as one array, with its columns in the order that they had in training."""
    is_one_column = _is_series(table) and len(names) == 1 and field.shape != (1,)
    if is_one_column:  # It is a window, and its index is the time.
        return np.reshape(table.to_numpy(copy=True), (-1, *field.shape[1:]))
    if len(set(names)) < len(names):
        raise TypeError("The training table has two columns of one name. Pass the input as an array, with .to_numpy().")
    columns = np.stack([np.asarray(_under(name, table)) for name in names], axis=-1)
    is_whole = "int" in field.dtype and columns.dtype.kind == "f" and (columns == columns.round()).all()
    columns = columns.astype(np.int64) if is_whole else columns  # pandas makes floats of integers beside fractions.
    return columns[..., 0] if columns.ndim > len(field.shape) else columns


def _class_of(value: Any, field: Field) -> Any:
    """The number of a class that is given by its name, or a row of ones and zeros for several."""
    names = list(field.meta["class_names"])
    given = [str(one) for one in (value if field.shape else [value])]
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"The input has the class {brief(unknown[0])}, which is not among {brief(names)}.")
    return np.isin(names, given).astype(field.dtype) if field.shape else names.index(given[0])


READERS = ImageReader, SoundReader, SignalReader, VideoReader, VolumeReader, FunctionReader, ItemReader, RowReader
FORMATS = SignalFormat, VolumeFormat


def reader_for(source: Source) -> Reader:
    """A subclass of a built-in counts as the user's own source, as it may read in any way."""
    if not is_ours(type(source)):
        return ItemReader(source)
    slots = Slot.all(source.signature)
    match source:
        case sources.FromGenerator():
            return ItemReader(source)
        case sources.ImageFolder():
            return ImageReader(source.min_size, source.channels, source.dtype)
        case sources.MaskFolder():
            return ImageReader(None, source.channels, source.dtype)
        case sources.Coco() | sources.Yolo() | sources.Voc():
            return ImageReader()
        case sources.AudioFolder():
            return SoundReader(source.sample_rate)
        case sources.SignalFolder():
            return SignalReader(source._file_format(source._channels))
        case sources.VideoFolder():
            return VideoReader(source.frames, source.fps, source.clips)
        case sources.VolumeFolder():
            return VolumeReader(source._file_format())
        case sources.Folder():
            return FunctionReader(source.read, source.extensions, source._is_labelled)
        case sources.Manifest():
            files = {at: reader for at, slot in enumerate(slots) if (reader := _file_reader_for(slot.field))}
            return RowReader(_columns_of(slots, [source._parts]), source._fills_by_column(), files, reads_cells=True)
        case sources.Csv():
            return RowReader(_columns_of(slots, source.columns), source._fills_by_column(), reads_cells=True)
        case sources.Parquet():
            return RowReader(_columns_of(slots, source.columns), source._fills_by_column(), holds_bytes=True)
        case sources.JsonLines():
            return RowReader(_columns_of(slots, None), source.missing, holds_bytes=True, fills_absent_keys=True)
        case sources.TarShards() | sources.TFRecords():
            return RowReader(_columns_of(slots, None), holds_bytes=True)
        case sources.Arrays() | sources.TimeSeries():
            known = source._headings
            headings = {at: known[slot.path] for at, slot in enumerate(slots) if slot.path in known}
            return RowReader(_columns_of(slots, None), headings=headings)
    return RowReader(_columns_of(slots, None))


def _file_reader_for(field: Field) -> FileReader | None:
    if "sample_rate" in field.meta:
        return SoundReader(field.meta["sample_rate"])
    return ImageReader() if len(field.shape) == 3 else None


def _columns_of(slots: list[Slot], columns: Any) -> list[str | list[str]]:
    """The column of each field, from a source's `columns`. Without those, the keys of the fields are the columns."""
    found: list[str | list[str]] = []
    for slot in slots:
        part: Any = "" if columns is None else shaped(columns, str, list)
        path: list = list(slot.path)
        while isinstance(part, dict | tuple):
            part = part[path.pop(0)]
        keys = [key for key in path if isinstance(key, str)]  # of the fields within a struct
        found.append(part if isinstance(part, list) else ".".join(filter(None, [part, *keys])))
    return found
