"""The options of `Loader` and `Batches`, and their checks."""

import dataclasses
import difflib
import itertools
import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from genloader.errors import brief
from genloader.pipeline.transform import Transform

_LEAST = {"batch_size": 1, "shuffle_buffer": 1, "seed": 0, "workers": 0, "steps": 1, "max_errors": 0, "memory_limit": 1}
_CHOICES = {"on_error": ("raise", "skip"), "backend": ("processes", "threads", "ray")}


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments of `Loader` and `Batches`, which are also the top-level keys of a config.

    Attributes:
        batch_size: Samples in a batch. `None` gives single samples, without a batch axis.
        shuffle: Permutes the items afresh each epoch. Where an item yields many samples, it also interleaves 32
            items and permutes groups of `shuffle_buffer` samples.
        shuffle_buffer: Samples, or lazy items, in such a group. By default what fits in 64 MiB, from 64 to 2,048.
        seed: Decides every draw, together with the epoch.
        workers: By default, the cores that this process may use. With 0, everything runs in this process.
        drop_remainder: Leaves out batches that are not full.
        steps: Batches in an epoch. Epochs are then cut, one after another, from the endlessly repeated source.
        buckets: Rising lengths that divide the samples by their first free axis; a batch draws on one bucket.
            `[50, 100]` makes three: below 50, 50 to 99, and the rest.
        batch_transforms: Transforms that run in workers on each assembled, padded batch.
        shard: `(index, count)`: this loader's share of the items, `n // count` of them.
        on_error: `"skip"` goes on past an item that fails, and lists it in `skipped`.
        max_errors: How many different items may be skipped before the loader raises. By default, any number.
        timeout_s: The longest that user code may run between two samples. It needs worker processes or Ray.
        memory_limit: Bytes for reading ahead. By default 1 GiB, or more for many workers or very large batches.
        backend: What the workers are: joblib's `"processes"`, `"threads"`, or `"ray"` actors.
    """

    batch_size: int | None = 32
    shuffle: bool = False
    shuffle_buffer: int | None = None
    seed: int = 0
    workers: int | None = None
    drop_remainder: bool = False
    steps: int | None = None
    buckets: Sequence[int] | None = None
    batch_transforms: Sequence[Transform] = ()
    shard: tuple[int, int] | None = None
    on_error: Literal["raise", "skip"] = "raise"
    max_errors: int | None = None
    timeout_s: float | None = None
    memory_limit: int | None = None
    backend: Literal["processes", "threads", "ray"] = "processes"

    @classmethod
    def from_keywords(cls, **keywords: Any) -> "Options":
        names = [field.name for field in dataclasses.fields(cls)]
        for name in keywords.keys() - names:
            near = difflib.get_close_matches(name, names, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The options are {', '.join(names)}."
            raise TypeError(f"There is no option {name!r}. {hint}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            vars(self)[field.name] = checked_option(field.name, getattr(self, field.name))
        if self.timeout_s is not None and (self.workers == 0 or self.backend == "threads"):
            raise ValueError(
                "timeout_s cannot be enforced with workers=0 or backend='threads', as only a process can be stopped."
            )
        if self.batch_size is None and (self.buckets or self.batch_transforms):
            raise ValueError("buckets and batch_transforms need batches, but batch_size is None.")
        if self.max_errors is not None and self.on_error != "skip":
            raise ValueError("max_errors has no effect without on_error='skip'.")


def checked_option(name: str, value: Any) -> Any:
    """One option's value in its plain Python form, or a `ValueError` that says what it must be."""
    if value is None and (name == "batch_size" or getattr(Options, name) is None):
        return None
    if name in _LEAST:
        wanted = f"a whole number of at least {_LEAST[name]}"
        if is_whole(value) and _LEAST[name] <= value < 2**64:
            return int(value)
    elif name in _CHOICES:
        wanted = " or ".join(map(repr, _CHOICES[name]))
        if value in _CHOICES[name]:
            return value
    elif name == "timeout_s":
        wanted = "a positive number of seconds"
        if isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf:
            return float(value)
    elif name == "shard":
        wanted = "(index, count) with 0 <= index < count"
        if _are_whole(value) and len(value) == 2 and 0 <= value[0] < value[1]:
            return int(value[0]), int(value[1])
    elif name == "buckets":
        wanted = "a list of rising lengths, such as [50, 100]"
        if _are_whole(value) and len(value) and all(a < b for a, b in itertools.pairwise([0, *value])):
            return tuple(map(int, value))
    elif name == "batch_transforms":
        wanted = "a list of transforms, such as [Map(fn)]"
        if value is None or isinstance(value, Sequence):
            return tuple(value or ())
    else:
        wanted = "True or False"
        if isinstance(value, bool | np.bool_):
            return bool(value)
    raise ValueError(f"{name} must be {wanted}; got {brief(value)}.")


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _are_whole(values: Any) -> bool:
    return isinstance(values, Sequence | np.ndarray) and all(map(is_whole, values))
