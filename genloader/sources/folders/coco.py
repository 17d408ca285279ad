"""Images with the boxes of their objects, from annotations in COCO's format."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from genloader.errors import brief
from genloader.pipeline.source import Source
from genloader.sources.files import bad_file, full_path
from genloader.sources.folders.images import IMAGE_FIELD, read_image
from genloader.sources.labels import given_class_names, whole_number
from genloader.spec.field import Field

MAX_BYTES = 2**32  # nine times COCO's own training file

_BOXES = Field((None, 4), "float32", -1, meta={"kind": "boxes", "box_format": "xyxy"})
# Outlines are most of a file. Parsing them would take most of the time, and gigabytes as Python's lists.
_OUTLINE = re.compile(rb'"segmentation"\s*:\s*\[[-+\d.eE,\s\[\]]*\]')
_LARGEST = 2.0**31  # of a coordinate


class CocoItem(NamedTuple):
    """An image's file and id, its stated (height, width) if any, and its objects' boxes as xyxy and their labels."""

    path: Path
    id: Any
    size: tuple[int, int] | None
    boxes: tuple[tuple[float, ...], ...]
    labels: tuple[int, ...]


class Coco(Source):
    """Images with their objects, from a file in COCO's format.

    A sample is `(image, {"boxes": (n, 4), "labels": (n,)})`. The image is as in `ImageFolder`, boxes are xyxy in
    pixels, labels index `class_names`, and both are padded with -1. Images without objects stay, and crowd regions
    are left out.

    Args:
        annotations: The JSON file.
        root: The folder from which its `file_name`s start.
        class_names: The classes in the order of their labels; by default that of the categories' ids.
    """

    _parent_only = ("_items",)  # each item carries its own annotations to the worker that needs them

    def __init__(
        self, annotations: str | Path, root: str | Path, *, class_names: Sequence[str | int] | None = None
    ) -> None:
        self.annotations, self.root = full_path(annotations), full_path(root)
        if not self.root.is_dir():
            raise FileNotFoundError(f"root must be the folder of the images, but {brief(self.root)} is no folder.")
        file = _File(self.annotations)
        names = file.category_names()
        if class_names is None or list(class_names) == list(names.values()):  # some exports repeat a name
            self.class_names, labels = list(names.values()), {key: label for label, key in enumerate(names)}
        else:
            self.class_names = given = given_class_names(class_names)
            labels = {key: given.index(name) for key, name in names.items() if name in given}
        self._items = file.items(self.root, names, labels)
        label = Field((None,), "int64", -1, meta={"kind": "label", "class_names": self.class_names})
        self.signature = IMAGE_FIELD, {"boxes": _BOXES, "labels": label}

    def items(self) -> list[CocoItem]:
        return list(self._items)

    def sample(self, item: CocoItem, rng: np.random.Generator) -> Any:
        image = read_image(item.path)
        if item.size not in (None, size := image.shape[:2]):
            cause = (
                "It may have been annotated without its EXIF orientation"
                if item.size == size[::-1]
                else "It may have been resized"
            )
            stated = f"image {brief(item.id)} has height and width {item.size}, but {brief(item.path)} has {size}"
            raise bad_file(self.annotations, f"{stated}, so its boxes would not fit. {cause}")
        boxes = np.array(item.boxes, np.float32).reshape(-1, 4)
        return image, {"boxes": boxes, "labels": np.array(item.labels, np.int64)}


class _File:
    """The three lists of a COCO file. A fault names the entry's id."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.stat().st_size > MAX_BYTES:
            raise bad_file(path, f"the file is over the limit of {MAX_BYTES:,} bytes. Cut it up, and mix the parts")
        try:
            self.content = json.loads(_OUTLINE.sub(b'"":0', path.read_bytes()))
        except json.JSONDecodeError as error:  # its position would not count the outlines
            near = error.doc[max(error.pos - 40, 0) : error.pos + 20]
            raise bad_file(path, f"it is truncated, or is not JSON ({error.msg}, in {brief(near)})") from None
        except (ValueError, RecursionError) as error:
            raise bad_file(path, f"it is not in COCO's format, which is JSON in UTF-8 ({error})") from None

    def category_names(self) -> dict[Any, str]:
        """By id, in the ids' order."""
        found = self._by_id("categories", "category")
        for category in found.values():
            if not isinstance(category.get("name"), str | int):
                raise self._fault("category", category, "has no name")
        return {key: str(found[key]["name"]) for key in sorted(found, key=_rank)}

    def items(self, root: Path, names: dict[Any, str], labels: dict[Any, int]) -> list[CocoItem]:
        images = self._by_id("images", "image")
        objects: dict[Any, tuple[list, list]] = {key: ([], []) for key in images}
        for one in self._entries("annotations") if "annotations" in self.content else ():  # a test set has none
            image, category = one.get("image_id"), one.get("category_id")
            if not _is_id(image) or image not in images:
                raise self._fault("annotation", one, f"has the image_id {brief(image)}, which no image has")
            if not _is_id(category) or category not in names:
                raise self._fault("annotation", one, f"has the category_id {brief(category)}, which no category has")
            if one.get("iscrowd") in (1, "1"):
                continue
            if category not in labels:
                raise self._fault(
                    "annotation", one, f"is of the class {brief(names[category])}, which class_names lacks"
                )
            objects[image][0].append(self._corners(one))
            objects[image][1].append(labels[category])
        return [self._item(root, image, *objects[key]) for key, image in images.items()]

    def _corners(self, annotation: dict) -> tuple[float, ...]:
        box = annotation.get("bbox")
        try:
            x, y, width, height = map(float, box if isinstance(box, list) else ())
        except (TypeError, ValueError, OverflowError):
            x = y = width = height = math.nan
        if not (width >= 0 and height >= 0 and abs(x) + abs(y) + width + height < _LARGEST):
            wanted = "[x, y, width, height] in pixels, with no negative size"
            raise self._fault("annotation", annotation, f"has the bbox {brief(box)}, which is not {wanted}")
        return x, y, x + width, y + height

    def _item(self, root: Path, image: dict, boxes: list, labels: list) -> CocoItem:
        if not (isinstance(name := image.get("file_name"), str) and name):
            raise self._fault("image", image, "has no file_name")
        height, width = (whole_number(str(image.get(side))) for side in ("height", "width"))
        size = (height, width) if height and width else None
        return CocoItem(root / name.replace("\\", "/"), image["id"], size, tuple(boxes), tuple(labels))

    def _by_id(self, name: str, noun: str) -> dict[Any, dict]:
        found: dict[Any, dict] = {}
        for entry in self._entries(name):
            if not _is_id(entry.get("id")):
                raise self._fault(noun, entry, "has no id")
            if found.setdefault(entry["id"], entry) is not entry:
                raise self._fault(noun, entry, f"has the id of an earlier {noun}")
        return found

    def _entries(self, name: str) -> list[dict]:
        entries = self.content.get(name) if isinstance(self.content, dict) else None
        if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
            raise bad_file(self.path, f'it is not in COCO\'s format, which has a list of objects under "{name}"')
        return entries

    def _fault(self, noun: str, entry: dict, problem: str) -> ValueError:
        return bad_file(self.path, f"{noun} {brief(entry['id'] if _is_id(entry.get('id')) else entry)} {problem}")


def _is_id(value: Any) -> bool:
    return type(value) in (int, str, float)


def _rank(key: Any) -> tuple:
    """Some tools write numbers as text."""
    number = whole_number(str(key))
    return (0, number) if number is not None else (1, str(key))
