"""Images with the boxes, masks and keypoints of their objects, from annotations in COCO's format."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from genloader.arguments import flag
from genloader.errors import brief
from genloader.extras import require
from genloader.pipeline.source import Source
from genloader.sources.files import bad_file, full_path
from genloader.sources.folders.images import IMAGE_FIELD, read_image
from genloader.sources.folders.objects import (
    LARGEST_COORDINATE,
    check_stated_size,
    choose_classes,
    listed_path,
    object_arrays,
    object_fields,
    plain_name,
    turned_box,
)
from genloader.sources.labels import whole_number
from genloader.spec.field import Field

MAX_BYTES = 2**32  # nine times COCO's own training file
MAX_MASK_BYTES = 2**31  # of all the masks of one image

_FURTHEST = 4  # times the image's longer side, that a polygon's corner may lie from the origin
_MOST_BITS = 40  # of one run's length

_MASKS = Field((None, None, None), "uint8", meta={"kind": "instance_masks"})
# Outlines are most of a file. Parsing them would take most of the time, and gigabytes as Python's lists. So they are
# left out, or are kept as text for the worker that draws them. This matches a list that has a number.
_OUTLINE = re.compile(rb'"segmentation"\s*:\s*(\[[\s\[\],]*[-\d][-+\d.eE,\s\[\]]*\])')


class CocoItem(NamedTuple):
    """An image's file and id, its stated (height, width) if any, and its objects' boxes as xyxy and their labels."""

    path: Path
    id: Any
    size: tuple[int, int] | None
    boxes: tuple[tuple[float, ...], ...]
    labels: tuple[int, ...]


class CocoShapesItem(NamedTuple):
    """A `CocoItem` that also has each object's annotation id and segmentation as JSON, and its keypoints."""

    path: Path
    id: Any
    size: tuple[int, int] | None
    boxes: tuple[tuple[float, ...], ...]
    labels: tuple[int, ...]
    outlines: tuple[tuple[Any, str], ...]
    keypoints: tuple[tuple[float, ...], ...]


class Coco(Source):
    """Images with their objects, from a file in COCO's format.

    A sample is `(image, {"boxes": (n, 4), "labels": (n,)})`. The image is as in `ImageFolder`, boxes are xyxy in
    pixels, labels index `class_names`, and both are padded with -1. Images without objects stay, and crowd regions
    are left out.

    Args:
        annotations: The JSON file.
        root: The folder from which its `file_name`s start.
        class_names: The classes in the order of their labels; by default that of the categories' ids.
        masks: Adds `"masks"`, of shape (n, height, width), with 1 on each object.
        keypoints: Adds `"keypoints"`, of shape (n, k, 3): x, y and the visibility, which is 0 for a missing point.
    """

    _parent_only = ("_items",)  # Each item carries its own annotations to the worker that needs them.

    def __init__(
        self,
        annotations: str | Path,
        root: str | Path,
        *,
        class_names: Sequence[str | int] | None = None,
        masks: bool = False,
        keypoints: bool = False,
    ) -> None:
        self.masks, self.keypoints = flag("masks", masks), flag("keypoints", keypoints)
        if masks:
            require("pycocotools.mask", "coco")
        self.annotations, self.root = full_path(annotations), full_path(root)
        if not self.root.is_dir():
            raise FileNotFoundError(f"root must be the folder of the images, but {brief(self.root)} is no folder.")
        file = _File(self.annotations, self.masks)
        names = file.category_names()
        self.class_names, numbers = choose_classes(list(names.values()), class_names)
        labels = {key: label for key, label in zip(names, numbers) if label is not None}
        fields = object_fields(self.class_names)
        if masks:
            fields["masks"] = _MASKS
        if keypoints:
            fields["keypoints"] = file.keypoints_field()
        self._points = (fields["keypoints"].shape[1] or 0) if keypoints else 0
        self._items = file.items(self.root, names, labels, self._points)
        self.signature = IMAGE_FIELD, fields

    def items(self) -> list[CocoItem | CocoShapesItem]:
        return list(self._items)

    def sample(self, item: CocoItem | CocoShapesItem, rng: np.random.Generator) -> Any:
        image = self._read(item.path)
        check_stated_size(self.annotations, f"image {brief(item.id)}", item.size, item.path, image)
        objects = object_arrays(item.boxes, item.labels)
        if isinstance(item, CocoShapesItem) and self.masks:
            objects["masks"] = self._masks(item, *image.shape[:2])
        if isinstance(item, CocoShapesItem) and self.keypoints:
            objects["keypoints"] = np.array(item.keypoints, np.float32).reshape(-1, self._points, 3)
        return image, objects

    def _read(self, path: Path) -> np.ndarray:
        return read_image(path)

    def _masks(self, item: CocoShapesItem, height: int, width: int) -> np.ndarray:
        if len(item.outlines) * height * width > MAX_MASK_BYTES:
            cause = f"its {len(item.outlines):,} masks are over the limit of {MAX_MASK_BYTES:,} pixels in all"
            raise bad_file(item.path, f"{cause}. Cut the image up, or scale it down")
        masks = np.empty((len(item.outlines), height, width), np.uint8)
        for mask, (annotation, outline) in zip(masks, item.outlines):
            name = f"annotation {brief(annotation)} of {brief(item.path)}"
            try:
                mask[:] = _mask_of(json.loads(outline), height, width)
            except (json.JSONDecodeError, RecursionError):
                raise bad_file(self.annotations, f"{name} has a segmentation that is not JSON") from None
            except ValueError as error:
                raise bad_file(self.annotations, f"{name} {error}") from None
        return masks


class _File:
    """The three lists of a COCO file. A fault names the entry's id."""

    def __init__(self, path: Path, keeps_outlines: bool) -> None:
        self.path, self.keeps_outlines = path, keeps_outlines
        if path.stat().st_size > MAX_BYTES:
            raise bad_file(path, f"the file is over the limit of {MAX_BYTES:,} bytes. Cut it up, and mix the parts")
        try:
            self.content = json.loads(
                _OUTLINE.sub(_as_text if keeps_outlines else b'"segmentation":1', path.read_bytes())
            )
        except json.JSONDecodeError as error:  # Its position would be wrong, as the outlines were replaced.
            near = error.doc[max(error.pos - 40, 0) : error.pos + 20]
            raise bad_file(path, f"it is truncated, or is not JSON ({error.msg}, in {brief(near)})") from None
        except (ValueError, RecursionError) as error:
            raise bad_file(path, f"it is not in COCO's format, which is JSON in UTF-8 ({error})") from None

    def category_names(self) -> dict[Any, str]:
        """The name of each category by its id, in the order of the ids."""
        found = self._by_id("categories", "category")
        for category in found.values():
            if not isinstance(category.get("name"), str | int):
                raise self._fault("category", category, "has no name")
        return {key: str(found[key]["name"]) for key in sorted(found, key=_rank)}

    def keypoints_field(self) -> Field:
        """Has room for the category with the most keypoints, and their names if all categories agree on them."""
        stated = [category.get("keypoints") for category in self._entries("categories")]
        lists = [names for names in stated if names and isinstance(names, list)]
        named = {tuple(plain_name(str(name)) for name in names) for names in lists}
        given = (one.get("keypoints") for one in self._annotations())
        counts = [len(names) for names in named] or [len(values) // 3 for values in given if isinstance(values, list)]
        if not any(counts):
            raise bad_file(self.path, "keypoints=True, but no category or annotation has keypoints")
        names = {"keypoint_names": list(next(iter(named)))} if len(named) == 1 else {}
        return Field((None, max(counts), 3), "float32", meta={"kind": "keypoints", **names})

    def items(self, root: Path, names: dict[Any, str], labels: dict[Any, int], points: int) -> list:
        """An item for each image. `names` and `labels` go by a category's id, and an object has `points` keypoints."""
        images, categories = self._by_id("images", "image"), self._by_id("categories", "category")
        objects: dict[Any, list[dict]] = {key: [] for key in images}
        for one in self._annotations():
            image, category = one.get("image_id"), one.get("category_id")
            if not _is_id(image) or image not in images:
                raise self._fault("annotation", one, f"has the image_id {brief(image)}, which no image has")
            if not _is_id(category) or category not in names:
                raise self._fault("annotation", one, f"has the category_id {brief(category)}, which no category has")
            if one.get("iscrowd") in (1, "1") and not _is_from_cvat(one):  # CVAT marks every painted mask so.
                continue
            if category not in labels:
                raise self._fault(
                    "annotation", one, f"is of the class {brief(names[category])}, which class_names lacks"
                )
            objects[image].append(one)
        items: list = []
        for key, image in images.items():
            own = objects[key]
            boxes, classes = tuple(map(self._corners, own)), tuple(labels[one["category_id"]] for one in own)
            item = CocoItem(self._image_path(root, image), image["id"], _stated_size(image), boxes, classes)
            if not (self.keeps_outlines or points):
                items.append(item)
                continue
            outlines = [self._outline(one) for one in own] if self.keeps_outlines else []
            keypoints = [self._keypoints(one, categories[one["category_id"]], points) for one in own] if points else []
            items.append(CocoShapesItem(*item, tuple(outlines), tuple(keypoints)))
        return items

    def _annotations(self) -> list[dict]:
        return self._entries("annotations") if "annotations" in self.content else []  # A test set has none.

    def _outline(self, annotation: dict) -> tuple[Any, str]:
        if not (outline := annotation.get("segmentation")) or outline == [[]]:
            raise self._fault("annotation", annotation, "has no segmentation, which masks=True needs")
        name = annotation["id"] if _is_id(annotation.get("id")) else None
        return name, outline if isinstance(outline, str) else json.dumps(outline)

    def _keypoints(self, annotation: dict, category: dict, points: int) -> tuple[float, ...]:
        """An object's x, y and visibility in turn. The points that it lacks are 0."""
        names = category.get("keypoints")
        count = len(names) if names and isinstance(names, list) else points
        written = annotation.get("keypoints") or [0] * (3 * count)
        values = _numbers(written)
        are_in_range = all(abs(value) < LARGEST_COORDINATE for value in values)
        if not (are_in_range and len(values) == 3 * count and set(values[2::3]) <= {0, 1, 2}):
            wanted = f"x, y and a visibility of 0, 1 or 2 for each of {count} points"
            raise self._fault("annotation", annotation, f"has the keypoints {brief(written)}, which are not {wanted}")
        return (*values, *[0] * (3 * (points - count)))

    def _corners(self, annotation: dict) -> tuple[float, ...]:
        box = annotation.get("bbox")
        numbers = _numbers(box)
        x, y, width, height = numbers if len(numbers) == 4 else [math.nan] * 4
        if not (width >= 0 and height >= 0 and abs(x) + abs(y) + width + height < LARGEST_COORDINATE):
            wanted = "[x, y, width, height] in pixels, with no negative size"
            raise self._fault("annotation", annotation, f"has the bbox {brief(box)}, which is not {wanted}")
        # CVAT stores a turned box as it lay before the turn. The box of an outline is around that outline already.
        degrees = annotation["attributes"].get("rotation") if _is_from_cvat(annotation) else None
        if not degrees or annotation.get("segmentation"):
            return x, y, x + width, y + height
        if not (type(degrees) in (int, float) and abs(degrees) < LARGEST_COORDINATE):
            raise self._fault("annotation", annotation, f"has the rotation {brief(degrees)}, which is no number")
        return turned_box(x, y, x + width, y + height, degrees)

    def _image_path(self, root: Path, image: dict) -> Path:
        if isinstance(name := image.get("file_name"), str) and name:
            return listed_path(root, name.replace("\\", "/"))
        # LVIS has only the address of each image, which ends in COCO's folder and the file's name.
        if not (isinstance(address := image.get("coco_url"), str) and "/" in address.strip("/")):
            raise self._fault("image", image, "has no file_name")
        folder, name = address.strip("/").split("/")[-2:]
        return root / folder / name if (root / folder).is_dir() else root / name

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


def _numbers(values: Any) -> list[float]:
    """The numbers in a list, which some tools write as text. It is empty if the list holds anything else."""
    try:
        return list(map(float, values)) if isinstance(values, list) else []
    except (TypeError, ValueError, OverflowError):
        return []


def _as_text(outline: re.Match) -> bytes:
    return b'"segmentation":"%b"' % b" ".join(outline[1].split())


def _is_from_cvat(annotation: dict) -> bool:
    """CVAT gives every annotation this attribute."""
    return isinstance(attributes := annotation.get("attributes"), dict) and "occluded" in attributes


def _stated_size(image: dict) -> tuple[int, int] | None:
    height, width = (whole_number(str(image.get(side))) for side in ("height", "width"))
    return (height, width) if height and width else None


def _is_id(value: Any) -> bool:
    return type(value) in (int, str, float)


def _rank(key: Any) -> tuple:
    """Sorts ids by their numbers, which some tools write as text. Other ids come last."""
    number = whole_number(str(key))
    return (0, number) if number is not None else (1, str(key))


def _mask_of(segmentation: Any, height: int, width: int) -> np.ndarray:
    """The boolean mask of one object, from polygons or run lengths. A `ValueError` says what is wrong with them.

    pycocotools draws the polygons, so that each pixel is the one that COCO's evaluation takes. It trusts its input, so
    polygons are checked first, and run lengths are expanded here.
    """
    if isinstance(segmentation, dict):
        if (size := segmentation.get("size")) != [height, width]:
            raise ValueError(f"has a mask of size {brief(size)}, but its image has {[height, width]}")
        return _mask_of_runs(segmentation.get("counts"), height, width)
    if not isinstance(segmentation, list):
        raise ValueError(f"has the segmentation {brief(segmentation)}, which is neither polygons nor run lengths")
    is_flat = not any(isinstance(part, list) for part in segmentation)  # Some tools write a single polygon so.
    given = [segmentation] if is_flat else segmentation
    polygons = [_checked_polygon(polygon, max(height, width)) for polygon in given]
    # Fewer than three corners enclose nothing, and pycocotools would take two for a box.
    if not (polygons := [polygon for polygon in polygons if len(polygon) >= 6]):
        return np.zeros((height, width), bool)
    tools = require("pycocotools.mask", "coco")
    return _mask_of_runs(tools.merge(tools.frPyObjects(polygons, height, width))["counts"].decode(), height, width)


def _checked_polygon(polygon: Any, side: int) -> list:
    is_numbers = isinstance(polygon, list) and all(type(value) in (int, float) for value in polygon)
    if not (is_numbers and len(polygon) % 2 == 0 and all(abs(value) <= _FURTHEST * side for value in polygon)):
        raise ValueError(f"has the polygon {brief(polygon)}, which is not x, y, x, y and so on within the image")
    return polygon


def _mask_of_runs(counts: Any, height: int, width: int) -> np.ndarray:
    """Runs of background and of the object take turns, down each column."""
    runs: Any = _unpacked_runs(counts) if isinstance(counts, str) else counts
    is_lengths = isinstance(runs, list) and all(type(run) in (int, float) and run >= 0 and run % 1 == 0 for run in runs)
    if not (is_lengths and sum(runs) == height * width):
        raise ValueError(f"has run lengths that do not add up to the {height * width:,} pixels of its image")
    return np.repeat(np.arange(len(runs)) % 2 == 1, np.array(runs, np.int64)).reshape(width, height).T


def _unpacked_runs(text: str) -> list[int] | None:
    """Each character holds five bits of a signed number, lowest first, and a bit that says whether more follow.

    From the fourth run on, the number is the difference from the run two before.
    """
    runs: list[int] = []
    value = bits = 0
    for character in text:
        if not 0 <= (code := ord(character) - ord("0")) < 64 or bits > _MOST_BITS:
            return None
        value, bits = value | (code & 31) << bits, bits + 5
        if not code & 32:
            signed = value - (1 << bits) if code & 16 else value
            runs.append(signed + runs[-2] if len(runs) > 2 else signed)
            value = bits = 0
    return None if bits else runs
