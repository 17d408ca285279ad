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
from genloader.sources.files import MemoryFile
from genloader.sources.folders.audio import decode_audio, read_audio
from genloader.sources.folders.images import decode_image, read_image
from genloader.sources.folders.videos import even_places, read_clip
from genloader.sources.tables.cells import column_key, is_missing
from genloader.spec.casting import Mismatch, caster
from genloader.spec.field import Field
from genloader.spec.layout import Layout
from genloader.spec.signature import Slot
from genloader.user_code import is_ours

_GIVEN_BYTES = "The input's bytes"
_GZIP_START = b"\x1f\x8b"


class FileReader(Reader):
    """Reads a path, or a file's bytes, into the sample's first field."""

    def read(self, given: Any, layout: Layout, needed: Sequence[int]) -> Iterable[Values]:
        return [{0: value} for value in self.values_of(given)]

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
    """`channels` are those that the training data was found to have. The rest are `SignalFolder`'s arguments."""

    channels: list[str]
    columns: list[str] | None
    missing: float | None
    encoding: str
    quotes: bool | None
    empty_rows: str | None
    dtype: str | None

    def _from_path(self, path: Path) -> list:
        return [sources.folders.signals.SignalFormat(**vars(self)).read(path)]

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
    channels: int
    spacing: list[float] | None

    def _from_path(self, path: Path) -> list:
        return [sources.folders.volumes.VolumeFormat(**vars(self)).read(path)]

    def _suffix_of(self, data: bytes) -> str:
        return ".nii.gz" if data.startswith(_GZIP_START) else ".nii"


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
            # The source may fill the same arrays again for its next sample.
            yield dict(enumerate(map(copied, layout.flatten(sample))))


@dataclasses.dataclass
class RowReader(Reader):
    """Takes a dict by column, a tuple of the values that are needed, or the value itself if only one is.

    Attributes:
        columns: For each field, the name of its column, a list of names for a vector, or "" if it has no name.
        missing: What fills a gap, as the source's argument of that name says.
        files: The readers of the fields whose values are files, by the fields' numbers.
        holds_bytes: Whether a `Path` for a string field stands for the file's bytes, and not for its name.
        table: "Csv" or "Manifest" if text is to be read as that source reads a cell.
    """

    columns: list[str | list[str]]
    missing: Any = None
    files: dict[int, FileReader] = dataclasses.field(default_factory=dict)
    holds_bytes: bool = False
    table: str | None = None

    def read(self, given: Any, layout: Layout, needed: Sequence[int]) -> Iterable[Values]:
        if not isinstance(given, Mapping) and hasattr(given, "iloc") and given.ndim == 1 and self.columns[needed[0]]:
            given = given.to_dict()
        if isinstance(given, Mapping):
            found = [self._picked(given, self.columns[number], layout.fields[number]) for number in needed]
        elif len(needed) == 1:
            found = [self._filled(given, self.columns[needed[0]], layout.fields[needed[0]])]
        elif isinstance(given, tuple) and len(given) == len(needed):
            found = [self._filled(part, self.columns[at], layout.fields[at]) for at, part in zip(needed, given)]
        else:
            wanted = ", ".join(brief(self.columns[number] or layout.names[number]) for number in needed)
            raise TypeError(f"The input must be a dict or a tuple with {wanted}; got {brief(given)}.")
        values = {number: self._value(value, number, layout.fields[number]) for number, value in zip(needed, found)}
        return [values | self._others_in(given, layout, values) if isinstance(given, Mapping) else values]

    def _others_in(self, row: Mapping, layout: Layout, found: Values) -> Values:
        """The row's usable values for the fields that seemed not to be needed. A step may read one in rare rows."""
        others = {}
        for number, field in enumerate(layout.fields):
            if not (number in found or number in self.files or is_label(field)):
                with contextlib.suppress(KeyError, TypeError, ValueError, Mismatch):
                    value = self._value(self._picked(row, self.columns[number], field), number, field)
                    others[number] = caster(field)(value)
        return others

    def _picked(self, row: Mapping, column: str | list[str], field: Field) -> Any:
        if not column:
            raise TypeError(
                f"The model takes an array without the names of columns, but the input has the columns "
                f"{brief(list(row))}. Pass the values in the order of the training data, as in table[names].to_numpy()."
            )
        if isinstance(column, str):
            return self._filled(_cell(row, column), column, field)
        cells = [self._filled(_cell(row, name), name, field) for name in column]
        return [number for cell in cells for number in (cell.values() if isinstance(cell, Mapping) else [cell])]

    def _filled(self, cell: Any, name: Any, field: Field) -> Any:
        """A gap is None, NaN as pandas gives it, or text that the source takes for a gap."""
        if not isinstance(name, str):  # The field is a vector, with a number for each of these columns.
            is_listed = isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim == 1)
            if is_listed and len(cell) == len(name) and self.missing is not None:
                return [self._filled(number, column, field) for number, column in zip(cell, name)]
            return cell
        is_blank = False
        if self.table and isinstance(cell, str):
            cell = cell.strip()
            is_blank = not cell if self.table == "Manifest" and field.dtype == "string" else is_missing(cell)
        is_nan = isinstance(cell, float | np.floating) and cell != cell
        if not (cell is None or is_nan or is_blank or type(cell).__name__ == "NAType"):
            return cell
        fill = self.missing
        if isinstance(fill, Mapping):
            names = column_key(name), column_key(name).partition(".")[0]
            fill = next((value for key, value in fill.items() if column_key(key) in names), None)
        if fill is not None and isinstance(fill, str | bytes) == (field.dtype == "string"):
            return fill
        if is_blank or (is_nan and field.dtype.startswith("float")):
            return cell
        raise ValueError(f"The input has no value for {brief(name)}, and the source has no missing= that fills it.")

    def _value(self, value: Any, number: int, field: Field) -> Any:
        if number in self.files:
            return self.files[number].values_of(value)[0]
        if isinstance(value, os.PathLike) and field.dtype == "string":
            return Path(value).read_bytes() if self.holds_bytes else os.fspath(value)
        if field.meta.get("kind") in ("label", "multi_label") and not isinstance(value, np.ndarray):
            return _class_of(value, field)
        if isinstance(value, float) and value.is_integer() and "int" in field.dtype:
            return int(value)  # pandas makes floats of integers beside gaps.
        return copied(value)  # A step may work in place.


def _cell(row: Mapping, name: str) -> Any:
    """The value under a name, in any letter case. A name with points may lead into nested dicts."""
    if name in row:
        return row[name]
    for key, value in row.items():
        if column_key(str(key)) == column_key(name):
            return value
        if isinstance(value, Mapping) and name.startswith(f"{key}."):
            return _cell(value, name.removeprefix(f"{key}."))
    raise KeyError(f"The model's inputs need {brief(name)}, but the input has only {brief(list(row))}.")


def _class_of(value: Any, field: Field) -> Any:
    """The number of a class that is given by its name, or a row of ones and zeros for several."""
    names = list(field.meta["class_names"])
    given = [str(one) for one in (value if field.shape else [value])]
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"The input has the class {brief(unknown[0])}, which is not among {brief(names)}.")
    return np.isin(names, given).astype(field.dtype) if field.shape else names.index(given[0])


READERS = ImageReader, SoundReader, SignalReader, VideoReader, VolumeReader, FunctionReader, ItemReader, RowReader


def reader_for(source: Any) -> Reader:
    """A subclass of a built-in counts as the user's own source, as it may read in any way."""
    kind = type(source).__name__
    if not is_ours(type(source)) or isinstance(source, sources.FromGenerator):
        return ItemReader(source)
    if kind in ("ImageFolder", "MaskFolder", "Coco", "Yolo", "Voc"):
        return ImageReader(**_attributes_for(ImageReader, source))
    if kind == "AudioFolder":
        return SoundReader(source.sample_rate)
    if kind == "SignalFolder":
        return SignalReader(source._channels, **_attributes_for(SignalReader, source))
    if kind == "VideoFolder":
        return VideoReader(source.frames, source.fps, source.clips)
    if kind == "VolumeFolder":
        return VolumeReader(source._channels, source.spacing)
    if kind == "Folder":
        return FunctionReader(source.read, source.extensions, source._is_labelled)
    slots = Slot.all(source.signature)
    if kind == "Manifest":
        files = {at: reader for at, slot in enumerate(slots) if (reader := _file_reader_for(slot.field))}
        return RowReader(_columns_of(slots, [source._parts]), source.missing, files, table=kind)
    if kind in ("Parquet", "Csv", "TarShards", "JsonLines", "TFRecords"):
        columns = _columns_of(slots, getattr(source, "columns", None))
        table = kind if kind == "Csv" else None
        return RowReader(columns, getattr(source, "missing", None), holds_bytes=True, table=table)
    return RowReader(_columns_of(slots, None))


def _attributes_for(reader: Any, source: Source) -> dict[str, Any]:
    return {field.name: vars(source)[field.name] for field in dataclasses.fields(reader) if field.name in vars(source)}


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
