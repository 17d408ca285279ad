"""A manifest whose columns hold the corners of boxes. If it has a row for each object, a sample is an image's rows."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from genloader.errors import brief
from genloader.sources.columns import shaped
from genloader.sources.folders.objects import LARGEST_COORDINATE
from genloader.sources.tables.cells import is_missing
from genloader.sources.tables.manifest_columns import FILE_KINDS, Column, Kind
from genloader.sources.tables.manifest_table import Cells
from genloader.sources.tables.table import bad_table
from genloader.spec.field import Field
from genloader.spec.signature import Slot

_NAMED_CORNERS = ("xmin", "ymin", "xmax", "ymax"), ("minx", "miny", "maxx", "maxy"), ("left", "top", "right", "bottom")
_NUMBERED_CORNERS = ("x1", "y1", "x2", "y2"), ("x0", "y0", "x1", "y1")  # These may as well be two points.
_CORNERS = (*_NAMED_CORNERS, *_NUMBERED_CORNERS)
_FORMATS = {(0, 1, 2, 3): "xyxy", (1, 0, 3, 2): "yxyx"}  # by the order of the corners
_LARGEST_SHARE = 1.01  # Corners that are all below this are shares of the image, and not pixels.


def default_box_parts(kinds: Mapping[str, Kind], cells: Cells) -> tuple | None:
    """The parts of a sample as `Coco` gives it, if the table has corners and several rows for an image."""
    images = [key for key, kind in kinds.items() if kind == "image"]
    numbers = {_plain(key): key for key, kind in kinds.items() if kind == "number"}
    corners = next((names for names in _CORNERS if numbers.keys() >= set(names)), None)
    if corners is None or len(images) != 1 or not _has_repeats(cells.columns[images[0]]):
        return None
    labels = [key for key, kind in kinds.items() if kind == "label"]
    others = {"labels": labels[0]} if len(labels) == 1 else {key: key for key in labels}
    return images[0], {"boxes": [numbers[name] for name in corners], **others}


class Boxes:
    """The corners among a sample's parts. It keeps no cells, so its copy in a worker stays small.

    Attributes:
        gathers: Whether a sample holds all the rows of its image. Otherwise it has one box.
        object_keys: The columns that then have a value for each object: the corners, and the others in their dict.
    """

    def __init__(self, image: Column, corners: list[Column], beside: list[str], gathers: bool, cells: Cells) -> None:
        self.gathers, self._image, self._keys = gathers, image, [column.key for column in corners]
        self.object_keys = [*self._keys, *beside] if gathers else []
        order = _order_of(self._keys, _CORNERS)
        if order not in _FORMATS:
            wanted = [key for _, key in sorted(zip(order, self._keys))]
            raise ValueError(f"columns has the corners of a box as {brief(self._keys)}. List them as {brief(wanted)}.")
        largest = np.nanmax(np.abs([column.numbers(cells) for column in corners]), initial=0)
        self._format = ("rel_" if 0 < largest < _LARGEST_SHARE else "") + _FORMATS[order]

    @classmethod
    def among(cls, parts: Any, columns: Mapping[str, Column], cells: Cells) -> "Boxes | None":
        """The boxes of a sample that has one image and one vector of corners."""
        used: list[str] = []
        shaped([parts], used.append, used.extend)
        images = {key for key in used if columns[key].kind == "image"}
        found = [place for place in _vectors(parts) if _order_of(place[0], _CORNERS)]
        if len(images) != 1 or len(found) != 1:
            return None
        (keys, name, siblings), image = found[0], columns[images.pop()]
        if any(columns[key].kind != "number" for key in keys):
            return None
        gathers = name == "boxes" or _has_repeats(cells.columns[image.key])
        if not gathers and _order_of(keys, _NAMED_CORNERS) not in _FORMATS:
            return None
        beside: list[str] = []
        if siblings:
            shaped([siblings], beside.append, beside.extend)
        beside = [key for key in beside if key not in keys and columns[key].kind not in FILE_KINDS]
        return cls(image, [columns[key] for key in keys], beside, gathers, cells)

    def field(self, keys: list[str], field: Field) -> Field:
        """The field of a column or of a vector of columns, from the one that it has in a single row."""
        shape = (None, *field.shape) if keys[0] in self.object_keys else field.shape
        if len({key in self.object_keys for key in keys}) > 1:
            raise ValueError(f"{brief(keys)} has columns of each object and of the whole image. List them apart.")
        if keys == self._keys:
            return Field(shape, field.dtype, -1, meta={"kind": "boxes", "box_format": self._format})
        if keys[0] not in self.object_keys:
            return field
        return Field(shape, field.dtype, -1 if field.meta.get("kind") == "label" else None, meta=field.meta)

    def with_marks(self, parts: Any, signature: Any) -> Any:
        """The signature, in which the fields that have a value for each object are marked to follow the boxes.

        The `"labels"` beside the boxes follow them without a mark, and so still do after a `Map` has moved both.
        """
        slots = Slot.all(signature)
        boxes = next(slot for slot in slots if slot.field.meta.get("kind") == "boxes")
        for slot in slots:
            key = np.ravel(slot.get(parts))[0]
            if key in self.object_keys and slot.path not in (boxes.path, (*boxes.path[:-1], "labels")):
                meta = {**slot.field.meta, "aligned_with": boxes.path}
                signature = slot.put(signature, dataclasses.replace(slot.field, meta=meta))
        return signature

    def gathered(self, rows: Sequence[Any], used: Sequence[Column]) -> Iterator[tuple[int, dict, tuple[int, ...]]]:
        """For each image: the line of its first row, the values of its rows, and the lines of its objects.

        A column of the objects has a tuple of values, and so has an unused column in which the rows differ.
        """
        groups: dict[Any, list] = {}
        for row in rows:
            image = row._values[self._image.key]
            groups.setdefault(image if isinstance(image, Path) else row._line, []).append(row)
        of_the_image = {column.key for column in used} - set(self.object_keys)
        for group in groups.values():
            objects = [row for row in group if not self._is_blank(row)]
            values = {key: tuple(row._values[key] for row in objects) for key in self.object_keys}
            for key, first in group[0]._values.items():
                if key in self.object_keys:
                    continue
                other = next((row for row in group if _differ(row._values[key], first)), None)
                if other is not None and key in of_the_image:
                    raise self._differing(key, other._line)
                values[key] = first if other is None else tuple(row._values[key] for row in group)
            in_order = {key: values[key] for key in group[0]._values}
            yield group[0]._line, in_order, tuple(row._line for row in objects)

    def read(self, item: Any, used: Sequence[Column]) -> dict[str, Any]:
        """The values of an item that `gathered` has made, with an array for each column of its objects."""
        values = {}
        for column in used:
            if column.key in self.object_keys:
                cells = list(map(column.read, item._values[column.key], item._object_lines))
                values[column.key] = _stacked(cells, column.field("float64"))
            else:
                values[column.key] = column.read(item._values[column.key], item._line)
        for line, box in zip(item._object_lines, np.transpose([values[key] for key in self._keys])):
            if not ((box[:2] <= box[2:]).all() and (np.abs(box) < LARGEST_COORDINATE).all()):
                cause = f"{brief(self._keys)} are {box.tolist()}, which are not a box's first and last corner"
                raise bad_table(self._image.path, cause, line)
        return values

    def _is_blank(self, row: Any) -> bool:
        """A row that has no corners lists an image without objects."""
        return all(isinstance(value := row._values[key], str) and is_missing(value) for key in self._keys)

    def _differing(self, key: str, line: int) -> ValueError:
        cause = f"an image has several rows of boxes, which differ in {brief(key)}"
        objects = {"boxes": self._keys, "labels": key}
        cure = f"If each object has its own, put it beside the boxes: columns={[self._image.key, objects]}"
        return bad_table(self._image.path, f"{cause}. {cure}", line)


def _stacked(values: list, field: Field) -> np.ndarray:
    return np.array(values, object if field.dtype == "string" else field.dtype).reshape(-1, *field.shape)


def _differ(one: Any, other: Any) -> bool:
    return one != other and (one == one or other == other)  # Two NaNs are alike.


def _has_repeats(paths: Sequence[str]) -> bool:
    given = [path for path in paths if path]
    return len(set(given)) < len(given)


def _plain(key: str) -> str:
    """The name without marks and without a prefix such as "bbox_"."""
    return re.sub(r"^b?box|[\W_]", "", key)


def _order_of(keys: list[str], known: Sequence[tuple[str, ...]]) -> tuple[int, ...]:
    """Which corner each column holds, or nothing if they are not the four of a box."""
    names = [_plain(key) for key in keys]
    return next((tuple(map(corners.index, names)) for corners in known if sorted(corners) == sorted(names)), ())


def _vectors(part: Any, name: str = "", siblings: Any = None) -> Iterator[tuple[list[str], str, Any]]:
    """Each list of columns, with its key and the dict that holds it if it is in one."""
    if isinstance(part, list):
        yield part, name, siblings
    elif isinstance(part, dict):
        for key, inner in part.items():
            yield from _vectors(inner, key, part)
    elif isinstance(part, tuple):
        for inner in part:
            yield from _vectors(inner)
