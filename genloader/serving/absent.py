"""What takes the place of a value that a new input lacks.

A step may pass an `Absent` on, or drop it. Any other use of it is an error, so no result can depend on it.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from genloader.spec.field import Field
from genloader.spec.layout import Layout
from genloader.spec.signature import Slot

# The names of Python's special methods. "getattribute" also covers each way in which NumPy looks at an object.
_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHER_USES = (
    "getattribute call repr str format bytes fspath bool int float complex index round trunc floor ceil hash "
    "eq ne lt le gt ge neg pos abs invert len iter contains getitem setitem"
)

_THIS_THREAD = threading.local()


class Absent:
    """`name` is that of the column or the field, for the error."""

    def __init__(self, name: str) -> None:
        self.name = name


def refuse_use(absent: Absent, *arguments: Any, **keywords: Any) -> NoReturn:
    name = object.__getattribute__(absent, "name")
    _THIS_THREAD.error = KeyError(f"The model's inputs need {name}, but the input has no usable value for it.")
    raise _THIS_THREAD.error


for _use in [*_OTHER_USES.split(), *(side + name for name in _OPERATORS.split() for side in ("", "r"))]:
    setattr(Absent, f"__{_use}__", refuse_use)


def is_absent(value: Any) -> bool:
    return type(value) is Absent  # Even isinstance() would count as a use.


@contextlib.contextmanager
def reporting_any_use() -> Iterator[None]:
    """Raises if an `Absent` was used in the block, even if the code that used it has caught or replaced the error."""
    _THIS_THREAD.error = None
    try:
        yield
    finally:
        if error := _THIS_THREAD.error:
            _THIS_THREAD.error = None
            raise error


def blank(field: Field, shape: Any = None) -> Any:
    """Zeros or empty strings. Without a `shape`, the field's free axes are empty."""
    shape = [size or 0 for size in field.shape] if shape is None else shape
    return (np.full(shape, "", object) if field.dtype == "string" else np.zeros(shape, field.dtype))[()]


class PartialLayout:
    """A `Layout` for samples or batches in which some values may be absent."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._slots = layout, Slot.all(layout.signature)
        self._blanks = list(map(blank, layout.fields))

    def conform(self, sample: Any) -> Any:
        """The sample with every value cast to its field, apart from the absent ones."""
        filled, absent = self.taken_apart(sample)
        return self.put_together(self._layout.conform(filled), absent)

    def taken_apart(self, sample: Any) -> tuple[Any, dict[int, Absent]]:
        """The sample with a blank for each absent value, and those values by the numbers of their fields."""
        try:
            values = [slot.get(sample) for slot in self._slots]
        except (LookupError, TypeError):  # It lacks the declared structure, which the layout will explain.
            return sample, {}
        absent = {number: value for number, value in enumerate(values) if is_absent(value)}
        for number in absent:
            values[number] = self._blanks[number]
        return self._layout.pack(values) if absent else sample, absent

    def put_together(self, filled: Any, absent: dict[int, Absent]) -> Any:
        if not absent:
            return filled
        return self._layout.pack([absent.get(number, slot.get(filled)) for number, slot in enumerate(self._slots)])
