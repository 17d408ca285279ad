"""Images with the boxes of their objects, from annotations in Pascal VOC's format."""

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from genloader.errors import brief, printable
from genloader.pipeline.source import Source
from genloader.progress_bar import progress_bar
from genloader.sources.files import bad_file, full_path
from genloader.sources.folders.folder import entries_of, in_order_of_labels
from genloader.sources.folders.images import IMAGE_FIELD, IMAGE_SUFFIXES, UNREAD_IMAGE_SUFFIXES, read_image
from genloader.sources.folders.objects import (
    LARGEST_COORDINATE,
    AnnotatedItem,
    annotation_bytes,
    annotation_text,
    check_stated_size,
    object_arrays,
    object_fields,
    plain_name,
    refuse_strays,
    turned_box,
)
from genloader.sources.folders.pairs import by_name, data_files, name_some
from genloader.sources.labels import composed, doubt_about_classes, given_class_names, whole_number

_CORNERS = "xmin", "ymin", "xmax", "ymax"
_OBJECTS = ".//object"  # at any depth, so that none is lost if a tool gathers them in a tag of its own


class Voc(Source):
    """Images with their objects, from Pascal VOC's XML files. A sample is as in `Coco`, with boxes as xyxy in pixels.

    An image and its XML file have the same stem. An image that has no such file has no objects. Objects that are marked
    as difficult stay, and the parts of an object are left out.

    Args:
        root: The folder that holds `Annotations` and `JPEGImages` or `images`, or the images and XML files themselves.
        split: The name of a list in `ImageSets/Main`, or else of a subfolder. By default all the images are read.
        class_names: The classes in the order of their labels; by default the sorted names in all splits' annotations.
    """

    _parent_only = ("_items",)

    def __init__(
        self, root: str | Path, split: str | None = None, *, class_names: Sequence[str | int] | None = None
    ) -> None:
        self.root, self.split = full_path(root), split
        self._items = _items_in(self.root) if split is None else _items_of_split(self.root, split)
        self.class_names = _find_classes(self.root) if class_names is None else given_class_names(class_names)
        self._labels = {plain_name(name): label for label, name in enumerate(self.class_names)}
        self.signature = IMAGE_FIELD, object_fields(self.class_names)

    def items(self) -> list[AnnotatedItem]:
        return list(self._items)

    def sample(self, item: AnnotatedItem, rng: np.random.Generator) -> Any:
        image = self._read(item.path)
        if (path := item.annotations) is None:
            return image, object_arrays([], [])
        annotation = _parse(path)
        height, width = (whole_number(annotation.findtext(f"size/{side}", "").strip()) for side in ("height", "width"))
        check_stated_size(path, "its image", (height, width) if height and width else None, item.path, image)
        objects = annotation.findall(_OBJECTS)
        names = [_name_of(path, one) for one in objects]
        if unknown := [name for name in names if name not in self._labels]:
            raise bad_file(path, f"class_names lacks the class {brief(unknown[0])}")
        return image, object_arrays([_corners(path, one) for one in objects], [self._labels[name] for name in names])

    def _read(self, path: Path) -> np.ndarray:
        return read_image(path)


def _subfolder(root: Path, *names: str) -> Path:
    """The first subfolder that has one of the names, in any letter case, or else `root` itself."""
    folders = {name.lower(): name for name in entries_of(root, ()).folders}
    return next((root / folders[name] for name in names if name in folders), root)


def _annotation_files(root: Path) -> list[Path]:
    return data_files(_subfolder(root, "annotations"), [".xml"], ())


def _pairs_in(root: Path) -> tuple[dict[str, AnnotatedItem], list[Path]]:
    """The items by name, and the annotations that have no image."""
    image_root, annotation_root = _subfolder(root, "jpegimages", "images"), _subfolder(root, "annotations")
    images, annotations = data_files(image_root, IMAGE_SUFFIXES, UNREAD_IMAGE_SUFFIXES), _annotation_files(root)
    deeper = [path for path in images if "JPEGImages" in path.relative_to(image_root).parts]
    if deeper:  # That dataset's masks would be taken for images without objects.
        raise bad_file(
            root, f"the dataset lies deeper, as {brief(deeper[0])} does. Pass the folder that holds JPEGImages"
        )
    stems_repeat = any(len({path.stem for path in paths}) < len(paths) for paths in (images, annotations))
    by_image = by_name(image_root, images, stems_repeat)
    by_annotation = by_name(annotation_root, annotations, stems_repeat)
    items = {name: AnnotatedItem(path, by_annotation.get(name)) for name, path in by_image.items()}
    return items, [path for name, path in by_annotation.items() if name not in items]


def _items_in(root: Path) -> list[AnnotatedItem]:
    items, strays = _pairs_in(root)
    refuse_strays(list(items.values()), strays)
    return list(items.values())


def _items_of_split(root: Path, split: str) -> list[AnnotatedItem]:
    lists = _subfolder(_subfolder(root, "imagesets"), "main")
    if not (listing := lists / f"{split}.txt").is_file():
        if (root / split).is_dir():
            return _items_in(root / split)
        known = sorted(path.stem for path in lists.glob("*.txt") if "_" not in path.stem)
        cause = f"it has no list in ImageSets/Main and no subfolder named {brief(split)}"
        raise bad_file(root, f"{cause}, but only {brief(known or entries_of(root, ()).folders)}")
    items, strays = _pairs_in(root)
    image_root = _subfolder(root, "jpegimages", "images")
    by_path = {item.path: item for item in items.values()}  # A line may have the image's subfolder too.
    items |= {name: by_path[path] for name, path in by_name(image_root, list(by_path), True).items()}
    lines = composed(annotation_text(listing)).replace("\\", "/").splitlines()
    if not (names := [line.strip() for line in lines if line.strip()]):
        raise bad_file(listing, "it lists no images")
    if unknown := [Path(name) for name in names if name not in items]:
        raise bad_file(listing, f"{len(unknown):,} line(s) are not the stem of an image: {name_some(unknown)}")
    listed = [items[name] for name in names]
    refuse_strays(listed, strays)
    return listed


def _find_classes(root: Path) -> list[str]:
    """The names in every split, so that all splits have the same labels."""
    names: set[str] = set()
    with progress_bar(f"Finding the classes of {printable(root.name)}", unit="file") as bar:
        for path in _annotation_files(root):
            with contextlib.suppress(OSError, ValueError):  # A damaged file fails later, as its item.
                names.update(_name_of(path, one) for one in _parse(path).findall(_OBJECTS))
            bar.update()
    if not (ordered := in_order_of_labels(names)):
        raise bad_file(root, "no XML file there can be read and has an object. Pass class_names= if that is right")
    if doubt := doubt_about_classes(ordered):
        raise bad_file(root, doubt)
    return ordered


def _parse(path: Path) -> ElementTree.Element:
    data = annotation_bytes(path)
    try:
        annotation = ElementTree.fromstring(data)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise bad_file(path, f"it is truncated, or is not XML in UTF-8 ({error})") from None
    if annotation.tag != "annotation":
        raise bad_file(path, f"it is not in VOC's format, as its first tag is {brief(annotation.tag)}")
    return annotation


def _name_of(path: Path, one: ElementTree.Element) -> str:
    if not (name := plain_name(one.findtext("name", ""))):
        raise bad_file(path, "an object has no <name>")
    return name


def _corners(path: Path, one: ElementTree.Element) -> list[float]:
    texts = [one.findtext(f"bndbox/{corner}", "") for corner in _CORNERS]
    try:
        left, top, right, bottom = map(float, texts)
    except ValueError:
        left = top = right = bottom = math.nan
    if not (left <= right and top <= bottom and max(map(abs, (left, top, right, bottom))) < LARGEST_COORDINATE):
        raise bad_file(path, f"an object's <bndbox> has {brief(texts)}, which are not its {', '.join(_CORNERS)}")
    # VOC counts pixels from 1, and includes the last. Some tools write 0 for the image's edge.
    left, top = (max(edge - 1, 0) if edge >= 0 else edge - 1 for edge in (left, top))
    if turn := _rotation_of(path, one):
        return list(turned_box(left, top, right, bottom, turn))
    return [left, top, right, bottom]


def _rotation_of(path: Path, one: ElementTree.Element) -> float:
    """The degrees by which CVAT says that the box is turned."""
    text = one.findtext("attributes/attribute[name='rotation']/value", "0")
    with contextlib.suppress(ValueError):
        if math.isfinite(degrees := float(text)):
            return degrees
    raise bad_file(path, f"an object has the rotation {brief(text)}, which is no number of degrees")
