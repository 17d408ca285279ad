"""What the sources of annotated objects share: the form of a sample, and the rules for an annotation file."""

import math
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from genloader.errors import brief
from genloader.sources.files import bad_file
from genloader.sources.folders.pairs import name_some
from genloader.sources.labels import composed, given_class_names
from genloader.spec.field import Field

BOXES_FIELD = Field((None, 4), "float32", -1, meta={"kind": "boxes", "box_format": "xyxy"})
LARGEST_COORDINATE = 2.0**31
MAX_ANNOTATION_BYTES = 2**26  # of the file of one image, a data.yaml or a list of images


class AnnotatedItem(NamedTuple):
    """An image's file, and that of its annotations. An image that has none shows no objects."""

    path: Path
    annotations: Path | None


def object_fields(class_names: list[str]) -> dict[str, Field]:
    labels = Field((None,), "int64", -1, meta={"kind": "label", "class_names": class_names})
    return {"boxes": BOXES_FIELD, "labels": labels}


def object_arrays(boxes: Any, labels: Sequence[int]) -> dict[str, np.ndarray]:
    return {"boxes": np.array(boxes, np.float32).reshape(-1, 4), "labels": np.array(labels, np.int64)}


def plain_name(name: str) -> str:
    """A name without the differences that nobody can see: in its spaces, and in how its accents are encoded."""
    return " ".join(composed(name).split())


def choose_classes(stated: list[str], class_names: Sequence[str | int] | None) -> tuple[list[str], list[int | None]]:
    """A source's classes, and the label of each class that its file states. That is None if `class_names` lacks it."""
    stated = [plain_name(name) for name in stated]
    if class_names is None or [plain_name(str(name)) for name in class_names] == stated:
        return stated, list(range(len(stated)))  # Some exports repeat a name, and each keeps its own label.
    given = given_class_names(class_names)
    labels = {plain_name(name): label for label, name in enumerate(given)}
    return given, [labels.get(name) for name in stated]


def listed_path(folder: Path, name: str | Path) -> Path:
    """The file that an annotation names. macOS writes an accent as a character of its own, and other systems do not."""
    if str(name).isascii():
        return folder / name
    spellings = [folder / name, *(folder / unicodedata.normalize(form, str(name)) for form in ("NFC", "NFD"))]
    return next((path for path in spellings if path.exists()), folder / name)


def check_stated_size(annotations: Path, name: str, stated: Any, path: Path, image: np.ndarray) -> None:
    """Refuses an image whose (height, width) is not that for which its boxes were drawn, if a size was stated."""
    if stated not in (None, size := image.shape[:2]):
        is_turned = stated == size[::-1]
        cause = "annotated without its EXIF orientation" if is_turned else "resized"
        sizes = f"{name} has height and width {stated}, but {brief(path)} has {size}"
        raise bad_file(annotations, f"{sizes}, so its boxes would not fit. It may have been {cause}")


def annotation_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_ANNOTATION_BYTES:
        raise bad_file(path, f"the file is over the limit of {MAX_ANNOTATION_BYTES:,} bytes")
    return path.read_bytes()


def annotation_text(path: Path) -> str:
    try:
        return annotation_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise bad_file(path, "it is not text in UTF-8. Save it so") from None


def refuse_strays(items: Sequence[AnnotatedItem], strays: list[Path]) -> None:
    """Annotations without an image may be meant for an image without annotations, whose objects would then be lost."""
    if strays and (bare := [item.path for item in items if item.annotations is None]):
        raise ValueError(
            f"{len(strays):,} annotation file(s) have no image: {name_some(strays)}; and {len(bare):,} image(s) have "
            f"no annotations: {name_some(bare)}. Give partners the same name, or remove the annotations that are left."
        )


def turned_box(left: float, top: float, right: float, bottom: float, degrees: float) -> tuple[float, ...]:
    """The upright box around a box that is turned about its centre."""
    cosine, sine = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    x, y, width, height = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
    half_width, half_height = (width * cosine + height * sine) / 2, (width * sine + height * cosine) / 2
    return x - half_width, y - half_height, x + half_width, y + half_height
