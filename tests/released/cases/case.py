"""What a case is."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple


class Tolerance(NamedTuple):
    """How far values may lie from the released ones. Fields of other dtypes must be exact."""

    floats: float = 1e-6  # as a share of the field's largest value
    pixels: int = 0  # levels of a uint8 field
    masks: float = 0  # the share of an int32 field's values that may differ


@dataclasses.dataclass(frozen=True)
class Case:
    """A source, built in the folder of `inputs.write_files`, and a loader's options."""

    source: Callable
    options: dict = dataclasses.field(default_factory=dict)
    tolerance: Tolerance | None = None  # without one, every byte is pinned
    built_in: functools.partial | None = None  # the call that the case is about
    loader: str = "Batches"


def case(source, **options):
    return Case(source, {"batch_size": 4, "workers": 0, **options})
