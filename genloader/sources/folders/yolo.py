"""Images with the boxes of their objects, in YOLO's layout."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from genloader.errors import brief
from genloader.extras import require
from genloader.pipeline.source import Source
from genloader.sources.files import bad_file, full_path
from genloader.sources.folders.folder import entries_of
from genloader.sources.folders.images import IMAGE_FIELD, IMAGE_SUFFIXES, UNREAD_IMAGE_SUFFIXES, read_image
from genloader.sources.folders.objects import (
    AnnotatedItem,
    annotation_text,
    choose_classes,
    listed_path,
    object_arrays,
    object_fields,
    refuse_strays,
)
from genloader.sources.folders.pairs import data_files
from genloader.sources.labels import composed, whole_number

_NOT_SPLITS = "path", "names", "nc", "download", "kpt_shape", "kpt_names", "flip_idx", "channels", "roboflow"
_NOT_LABELS = "classes.txt", "labels.txt"  # Labelling tools list the classes in these.
_OVERHANG = 0.5  # A share that lies further outside the image than this was written in pixels or per cent.


class Yolo(Source):
    """Images with their objects, from a YOLO dataset. A sample is as in `Coco`, with boxes as xyxy in pixels.

    The labels of `images/train/a.jpg` are in `labels/train/a.txt`, or else beside the image. An image that has no such
    file has no objects. An outline or a turned box gives the upright box around it.

    Args:
        path: The `data.yaml`, or the folder that holds it.
        split: Its key for the images to read, such as `"train"` or `"val"`.
        class_names: The classes in the order of their labels; by default the file's `names`.
    """

    _parent_only = ("_items",)

    def __init__(
        self, path: str | Path, split: str = "train", *, class_names: Sequence[str | int] | None = None
    ) -> None:
        self.path, self.split = full_path(path), split
        if self.path.is_dir():
            self.path /= "data.yaml"
        settings = _Settings(self.path)
        self._names, self._pose_values = settings.names(), settings.pose_values()
        self.class_names, self._labels = choose_classes(self._names, class_names)
        self._items = [item for place in settings.places(split) for item in _items_at(place, settings.root)]
        if not any(item.annotations for item in self._items) and split != "test":
            wanted = _label_paths(self._items[0].path)[0]
            raise bad_file(self.path, f"no image of {brief(split)} has a file of labels, such as {brief(wanted)}")
        self.signature = IMAGE_FIELD, object_fields(self.class_names)

    def items(self) -> list[AnnotatedItem]:
        return list(self._items)

    def sample(self, item: AnnotatedItem, rng: np.random.Generator) -> Any:
        boxes, labels = self._objects(item.annotations) if item.annotations else ([], [])
        image = self._read(item.path)
        height, width = image.shape[:2]
        return image, object_arrays(np.reshape(boxes, (-1, 4)) * [width, height, width, height], labels)

    def _read(self, path: Path) -> np.ndarray:
        return read_image(path)

    def _cache_facts(self) -> dict[str, Any]:
        return {"labels": self._labels, "pose_values": self._pose_values}

    def _objects(self, path: Path) -> tuple[list, list]:
        boxes, labels = [], []
        for line, text in enumerate(annotation_text(path).splitlines(), 1):
            if not (words := text.split()):
                continue
            number = whole_number(words[0])
            if number is None or not 0 <= number < len(self._names):
                raise bad_file(path, f"the class {brief(words[0])} is not from 0 to {len(self._names) - 1}", line)
            if self._labels[number] is None:
                raise bad_file(path, f"class_names lacks the class {brief(self._names[number])}", line)
            boxes.append(self._corners(words[1:], path, line))
            labels.append(self._labels[number])
        return boxes, labels

    def _corners(self, words: list[str], path: Path, line: int) -> list[float]:
        """The box of one line, in shares of the image."""
        try:
            values = [float(word) for word in words]
        except ValueError:
            raise bad_file(path, f"{brief(' '.join(words))} is not all numbers", line) from None
        is_box = len(values) in (4, 4 + self._pose_values)
        if not is_box and (self._pose_values or len(values) < 6 or len(values) % 2):
            cause = f"the class is followed by {len(values)} numbers, and not by a box's 4 or by an outline's points"
            raise bad_file(path, f"{cause}. Remove any confidence, or state kpt_shape for keypoints", line)
        shares = values[:4] if is_box else values
        if not all(-_OVERHANG <= share <= 1 + _OVERHANG for share in shares) or (is_box and min(shares[2:]) < 0):
            raise bad_file(path, f"{brief(shares)} are not shares of the image's size, from 0 to 1", line)
        if is_box:
            x, y, width, height = shares
            return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        return [min(shares[::2]), min(shares[1::2]), max(shares[::2]), max(shares[1::2])]


class _Settings:
    """A `data.yaml`. Every value is read as text, so that classes named `no` or `007` keep their names."""

    def __init__(self, path: Path) -> None:
        yaml = require("yaml", "yolo")
        try:
            content = yaml.load(annotation_text(path), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise bad_file(path, f"it is not YAML ({' '.join(str(error).split())})") from None
        if not isinstance(content, dict):
            raise bad_file(path, "it is not a YOLO dataset's file, which has the keys train and names")
        self.path = path
        self.content = {key: value for key, value in content.items() if value not in ("", "null", "~", [])}
        # `path` is often the place where the data lay on its maker's machine.
        stated = self.content.get("path")
        root = path.parent / _as_path(stated) if isinstance(stated, str) else path.parent
        self.root = root if root.is_dir() else path.parent

    def names(self) -> list[str]:
        names, stated = self.content.get("names"), whole_number(str(self.content.get("nc")))
        if isinstance(names, dict):
            by_number = {whole_number(key): name for key, name in names.items()}
            names = [by_number.get(number) for number in range(len(names))]
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise bad_file(self.path, "names must list the classes, or give one for each number from 0 on")
        if stated not in (None, len(names)):
            raise bad_file(self.path, f"nc is {stated}, but there are {len(names)} names")
        return names

    def pose_values(self) -> int:
        """How many numbers of keypoints follow each box."""
        if (shape := self.content.get("kpt_shape")) is None:
            return 0
        if not (isinstance(shape, list) and all(isinstance(size, str) and whole_number(size) for size in shape)):
            raise bad_file(self.path, "kpt_shape must be two whole numbers, such as [17, 3]")
        return math.prod(whole_number(size) or 0 for size in shape)

    def places(self, split: str) -> list[Path]:
        """The split's folders of images, and its files that list images."""
        splits = [key for key in self.content if key not in _NOT_SPLITS]
        if split not in splits:
            raise bad_file(self.path, f"it has no split {brief(split)}, but only {brief(splits)}")
        entries = self.content[split] if isinstance(self.content[split], list) else [self.content[split]]
        if not all(isinstance(entry, str) for entry in entries):
            raise bad_file(self.path, f"{split} must be a folder, a list of images in a file, or several of those")
        return [self._place(entry.replace("\\", "/")) for entry in entries]

    def _place(self, entry: str) -> Path:
        # Roboflow writes "../train/images" for a folder that lies beside the file.
        meanings = dict.fromkeys(self.root / _as_path(text) for text in (entry, entry.removeprefix("../")))
        found = [path for path in meanings if path.exists()]
        if not found:
            raise FileNotFoundError(f"{brief(self.path)} names {brief(entry)}, which is not in {brief(self.root)}.")
        if not found[0].samefile(found[-1]):
            raise bad_file(self.path, f"{brief(entry)} may mean either of {brief(found)}. Write the full path")
        return found[0]


def _as_path(text: str) -> Path:
    return Path(text.replace("\\", "/")).expanduser()


def _items_at(place: Path, root: Path) -> list[AnnotatedItem]:
    """The images in a folder, or those that a file lists, each with its file of labels."""
    is_folder = place.is_dir()
    images = data_files(place, IMAGE_SUFFIXES, UNREAD_IMAGE_SUFFIXES) if is_folder else _listed_images(place, root)
    one_of_each_folder = {image.parent: image for image in images}.values()
    folders = {path.parent for image in one_of_each_folder for path in _label_paths(image)}
    labels = {
        _key(folder / name): folder / name
        for folder in sorted(filter(Path.is_dir, folders))
        for name in entries_of(folder, [".txt"]).files
    }
    items = []
    for image in images:
        found = [labels[key] for key in map(_key, _label_paths(image)) if key in labels]
        items.append(AnnotatedItem(image, found[0] if found else None))
    if is_folder:
        used = {item.annotations for item in items}
        strays = [path for path in labels.values() if path not in used and path.name not in _NOT_LABELS]
        refuse_strays(items, [path for path in strays if not path.name.startswith("README")])
    return items


def _listed_images(listing: Path, root: Path) -> list[Path]:
    """A line that starts with "./" starts from the list's folder, and any other from the dataset's."""
    lines = [line.strip().replace("\\", "/") for line in annotation_text(listing).splitlines() if line.strip()]
    if not lines:
        raise bad_file(listing, "it lists no images")
    # CVAT's lists start with "data/", the folder into which Darknet's users unpack the dataset.
    if all(line.startswith("data/") for line in lines) and not (root / "data").is_dir():
        lines = [line.removeprefix("data/") for line in lines]
    return [listed_path(listing.parent if line.startswith("./") else root, _as_path(line)) for line in lines]


def _label_paths(image: Path) -> list[Path]:
    """Where an image's labels may be: under "labels" in place of the last folder "images", or beside the image."""
    beside = image.with_suffix(".txt")
    for at in reversed(range(len(beside.parts) - 1)):
        if beside.parts[at].lower() in ("images", "jpegimages"):
            return [Path(*beside.parts[:at], "labels", *beside.parts[at + 1 :]), beside]
    return [beside]


def _key(path: Path) -> tuple[Path, str]:
    """What tells files of labels apart, whatever the letter case of the extension and the encoding of accents."""
    return path.parent, composed(path.stem)
