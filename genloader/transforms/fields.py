"""How a built-in step finds the fields that it acts on, checks that they suit, and marks them for later steps."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from genloader.arguments import number
from genloader.errors import GenloaderWarning, SignatureError
from genloader.pipeline.transform import Transform
from genloader.spec.field import Field
from genloader.spec.signature import Slot
from genloader.transforms.attributes import Checked, Key

PICTURES = "image", "video", "volume"  # the kinds of field that others move with
COMPANIONS = "mask", "instance_masks", "boxes", "keypoints"  # the kinds of field that move with a picture

_KINDS_BY_NAME = {
    "mask": r"(.*_)?(mask|segmentation)s?",
    "boxes": r"(.*_)?b?box(es)?",
    "keypoints": r"(.*_)?(keypoint|landmark)s?",
    "image": r"(.*_)?(image|img|photo)s?",
}
MOST_COLUMNS = 6  # in a table of boxes or keypoints: the coordinates, a class and a score


@dataclasses.dataclass(frozen=True)
class Operand(Slot):
    """A field that a step acts on. It knows the name of the step, for error messages."""

    step: str

    @property
    def kind(self) -> str | None:
        """What the field's meta marks it as."""
        return self.field.meta.get("kind")

    @property
    def likely_kind(self) -> str | None:
        """What the field is marked as, or else what its name suggests. No field is moved because of its name."""
        if "kind" in self.field.meta:
            return self.kind
        return next((kind for kind, pattern in _KINDS_BY_NAME.items() if re.fullmatch(pattern, self.name)), None)

    @property
    def key(self) -> Key:
        """How the user would name the field in an argument."""
        return self.path[0] if len(self.path) == 1 else self.path

    @property
    def name(self) -> str:
        """The field's key in a dict, in lower case. It is empty for a field in a tuple."""
        return self.path[-1].lower() if self.path and isinstance(self.path[-1], str) else ""

    @property
    def is_table(self) -> bool:
        """Whether the field has rows of a few columns, as boxes and keypoints do."""
        return len(self.field.shape) == 2 and 2 <= (self.field.shape[1] or 0) <= MOST_COLUMNS

    def holds(self, kinds: str) -> bool:
        """Whether the dtype is of one of NumPy's kinds, such as "f" for floats."""
        return self.field.dtype != "string" and np.dtype(self.field.dtype).kind in kinds

    def require(self, suits: object, wanted: str, fix: str = "Name another field with field=.") -> None:
        if not suits:
            marked = f", marked as {self.kind}" if self.kind else ""
            raise SignatureError(f"{self.step} needs {wanted}, but {self} is {self.field}{marked}. {fix}")

    def changed(self, signature: Any, **changes: Any) -> Any:
        """The signature, with a new shape, dtype or meta for this field."""
        return self.put(signature, dataclasses.replace(self.get(signature), **changes))

    def marked(self, signature: Any, **marks: Any) -> Any:
        """The signature, with these entries added to the meta of this field."""
        return self.changed(signature, meta={**self.get(signature).meta, **marks})

    def padded(self, signature: Any) -> Any:
        """The signature after a step that may fill parts of this field with its pad."""
        self.get(signature).require_known_pad(f"{self.step}: {self}")
        return self.marked(signature, padded=True)

    def linked(self, signature: Any, mark: str) -> Slot | None:
        """The field that this one names in its meta under `mark`, if the signature still has that field."""
        if (key := self.field.meta.get(mark)) is None:
            return None
        try:
            return Slot.find(signature, key)
        except SignatureError:
            return None

    def get_single(self, sample: Any) -> Any:
        """As `get`, but it refuses a batch, whose first axis would be taken for time or height."""
        value = self.get(sample)
        if getattr(value, "ndim", 0) > len(self.field.shape):
            raise SignatureError(f"{self.step} acts on single samples. Pass it to pipe(), not to batch_transforms.")
        return value

    def get_batch(self, batch: Any) -> np.ndarray:
        """As `get`, but it refuses a single sample."""
        value = self.get(batch)
        if np.ndim(value) <= len(self.field.shape):
            raise SignatureError(f"{self.step} acts on whole batches. Pass it to batch_transforms, not to pipe().")
        return value

    def map_column(self, block: Any, change: Callable[[Any], Any]) -> Any:
        """Calls `change` on this field's column of a block. Rows with a free axis go to it as columns of one row."""
        column = self.get(block)
        return [change(row[np.newaxis])[0] for row in column] if isinstance(column, list) else change(column)


def all_operands(step: Transform, signature: Any) -> list[Operand]:
    return [Operand(slot.path, slot.field, type(step).__name__) for slot in Slot.all(signature)]


def find_operand(step: Transform, signature: Any, key: Key | None) -> Operand:
    try:
        slot = Slot.find(signature, key)
    except SignatureError as error:
        raise SignatureError(f"{type(step).__name__}: {error}") from None
    return Operand(slot.path, slot.field, type(step).__name__)


def aligned_by_mark(step: Transform, signature: Any, leaders: Sequence[Operand]) -> list[Operand]:
    """The other fields whose meta says that they have a row for each row of one of the leaders."""
    paths = [leader.path for leader in leaders]
    others = [slot for slot in all_operands(step, signature) if slot.path not in paths]
    return [slot for slot in others if (leader := slot.linked(signature, "aligned_with")) and leader.path in paths]


def refuse_annotation_as_default(step: Any, signature: Any, first: Operand, *, by_shape: bool = True) -> None:
    """Raises if a step takes a field only because it comes first, though it looks like the annotation of an image."""
    is_annotation = first.likely_kind in COMPANIONS
    if step.field is not None or not (is_annotation or (by_shape and first.likely_kind is None and first.is_table)):
        return
    for slot in all_operands(step, signature):
        is_flat = len(slot.field.shape) in (2, 3) and slot.holds("biuf") and not slot.is_table
        has_pixels = is_flat or slot.kind in ("video", "volume")
        differs = is_annotation or slot.field.shape[:2] != first.field.shape
        if has_pixels and differs and slot.path != first.path and slot.likely_kind in (*PICTURES, None):
            raise SignatureError(
                f"{first.step} would act on {first}, a {first.field}, because it comes first, but {slot} looks like "
                f"the image. Pass field={slot.key!r}, or field={first.key!r} if you mean the first field."
            )


def may_be_equal(sizes: Sequence[int | None], others: Sequence[int | None]) -> bool:
    """Whether two shapes agree in the axes that both have. A free axis matches any size."""
    return all(size is None or other is None or size == other for size, other in zip(sizes, others))


def advise(message: str) -> None:
    """Gives advice as a warning. Python shows each distinct message once."""
    warnings.warn(message, GenloaderWarning, stacklevel=2)


def row_by_row(step: Transform, block: Any, rngs: Sequence[np.random.Generator], slots: Sequence[Slot]) -> Any:
    """Runs `step.apply` on each row of a block. The step must read and change only the fields in `slots`."""
    rows = []
    for row, rng in enumerate(rngs):
        sample = block
        for slot in slots:
            sample = slot.put(sample, slot.get(block)[row])
        rows.append(step.apply(sample, rng))
    for slot in slots:
        block = slot.put(block, [slot.get(row) for row in rows])
    return block


class FieldTransform(Transform):
    """Changes one field of each sample, with probability `p`. Subclasses write `_prepare` and `_change`."""

    p = Checked(number, 0, 1)

    _suits_batches = False
    _keeps_first_axis = True  # if not, other fields can no longer be aligned with this one

    def __init__(self, field: Key | None, p: float = 1.0) -> None:
        self.field, self.p = field, p

    def output_signature(self, signature: Any) -> Any:
        self._slot = find_operand(self, signature, self.field)
        signature = self._slot.put(signature, self._prepare(self._slot))
        if not self._keeps_first_axis:
            for slot in aligned_by_mark(self, signature, [self._slot]):
                signature = slot.marked(signature, aligned_with=None)
        return signature

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        value = self._slot.get(sample) if self._suits_batches else self._slot.get_single(sample)
        if self.p < 1 and rng.random() >= self.p:
            return sample
        return self._slot.put(sample, self._change(value, rng))

    def _prepare(self, slot: Operand) -> Field:
        """Checks the field, works out once what every sample needs, and returns the field after this step."""
        raise NotImplementedError

    def _change(self, value: Any, rng: np.random.Generator) -> Any:
        """Returns the field's new value."""
        raise NotImplementedError
