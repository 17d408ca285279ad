"""The options of `Loader` and `Batches`, and their checks."""

import dataclasses
import difflib
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, get_args

import numpy as np

from genloader.arguments import choice, flag, is_whole, positive, require, whole
from genloader.pipeline.sampler import Sampler
from genloader.pipeline.transform import Transform

OnError = Literal["raise", "skip"]
# Each names a module in backends. A stoppable one's `Link` can `kill`, which `timeout_s` needs.
Stoppable = Literal["processes", "ray"]
Backend = Literal[Stoppable, "threads"]

_CLASHES = [
    *(("pack", other, "packed rows have one length") for other in ("buckets", "batch_budget", "pad_to_multiple_of")),
    ("batch_budget", "drop_remainder", "a budget makes batches of any size"),
]


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments of `Loader` and `Batches`, which are also the top-level keys of a config.

    Attributes:
        batch_size: Samples in a batch. `None` gives single samples, without a batch axis.
        shuffle: Permutes the items afresh each epoch. Where an item yields many samples, it also interleaves 32
            items and permutes groups of `shuffle_buffer` samples. By default it is as a fit or a loaded state says,
            and the data is otherwise in order.
        shuffle_buffer: Samples, or lazy items, in such a group. By default what fits in 64 MiB, from 64 to 2,048.
        seed: Decides every draw, together with the epoch.
        workers: By default, the cores that this process may use. With 0, everything runs in this process.
        drop_remainder: Leaves out batches that are not full.
        steps: Batches in an epoch. Epochs are then cut, one after another, from the endlessly repeated source.
        buckets: Rising lengths that divide the samples by their first free axis; a batch draws on one bucket.
            `[50, 100]` makes three: below 50, 50 to 99, and the rest.
        batch_transforms: Transforms that run in workers on each assembled, padded batch.
        shard: `(index, count)`: this loader's share of the items. Without a shuffle, none is left out.
        on_error: `"skip"` goes on past an item that fails, and lists it in `skipped`.
        max_errors: How many different items may be skipped before the loader raises. By default, any number.
        timeout_s: The longest that user code may run between two samples. It needs worker processes or Ray.
        memory_limit: Bytes for reading ahead. By default 1 GiB, or more for many workers or very large batches.
        backend: What the workers are: joblib's `"processes"`, `"threads"`, or `"ray"` actors.
        sampler: Chooses and orders each epoch's items, in place of their shuffle.
        pack: Joins samples along their first axis into rows of this length, and adds `segment_ids` and `positions`.
        pack_split: Lets packed samples run on from row to row.
        batch_budget: The most that a batch's rows times its padded length may come to.
        pad_to_multiple_of: Pads each free axis up to a multiple of this.
    """

    batch_size: int | None = 32
    shuffle: bool | None = None
    shuffle_buffer: int | None = None
    seed: int = 0
    workers: int | None = None
    drop_remainder: bool = False
    steps: int | None = None
    buckets: Sequence[int] | None = None
    batch_transforms: Sequence[Transform] = ()
    shard: tuple[int, int] | None = None
    on_error: OnError = "raise"
    max_errors: int | None = None
    timeout_s: float | None = None
    memory_limit: int | None = None
    backend: Backend = "processes"
    sampler: Sampler | None = None
    pack: int | None = None
    pack_split: bool = False
    batch_budget: int | None = None
    pad_to_multiple_of: int | None = None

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
        if self.timeout_s is not None and (self.workers == 0 or self.backend not in get_args(Stoppable)):
            cause = "workers=0" if self.workers == 0 else f"backend={self.backend!r}"
            raise ValueError(f"timeout_s cannot be enforced with {cause}, as only a process can be stopped.")
        if self.max_errors is not None and self.on_error != "skip":
            raise ValueError("max_errors has no effect without on_error='skip'.")
        if self.pack_split and not self.pack:
            raise ValueError("pack_split has no effect without pack.")
        batched = self.given(["buckets", "batch_transforms", "batch_budget", "pad_to_multiple_of"])
        if self.batch_size is None and batched:
            raise ValueError(f"The option {batched[0]} needs batches, but batch_size is None.")
        for first, second, why in _CLASHES:
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"{first} and {second} cannot go together, as {why}.")

    def given(self, names: Iterable[str]) -> list[str]:
        """Those of these options that are not at their defaults."""
        return [name for name in names if getattr(self, name) != getattr(Options, name)]


def checked_option(name: str, value: Any) -> Any:
    """One option's value in its plain Python form, or a `ValueError` that says what it must be."""
    if value is None and (name == "batch_size" or getattr(Options, name) is None):
        return None
    return _CHECKS[name](name, value)


def _shard(name: str, value: Any) -> tuple[int, int]:
    suits = _are_whole(value) and len(value) == 2 and 0 <= value[0] < value[1]
    require(suits, name, "(index, count) with 0 <= index < count", value)
    return int(value[0]), int(value[1])


def _lengths(name: str, value: Any) -> tuple[int, ...]:
    suits = _are_whole(value) and len(value) and all(a < b for a, b in itertools.pairwise([0, *value]))
    require(suits, name, "a list of rising lengths, such as [50, 100]", value)
    return tuple(map(int, value))


def _transforms(name: str, value: Any) -> tuple:
    require(value is None or isinstance(value, Sequence), name, "a list of transforms, such as [Map(fn)]", value)
    return tuple(value or ())


def _sampler(name: str, value: Any) -> Sampler:
    suits = isinstance(value, Sampler) and type(value).order is not Sampler.order
    require(suits, name, "a gl.Sampler with an order() method, such as samplers.Balanced('label')", value)
    return value


def _are_whole(values: Any) -> bool:
    return isinstance(values, Sequence | np.ndarray) and all(map(is_whole, values))


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(["batch_size", "shuffle_buffer", "steps", "memory_limit"], whole),
    **dict.fromkeys(["pack", "batch_budget", "pad_to_multiple_of"], whole),
    **dict.fromkeys(["seed", "workers", "max_errors"], partial(whole, least=0)),
    **dict.fromkeys(["shuffle", "drop_remainder", "pack_split"], flag),
    "sampler": _sampler,
    "buckets": _lengths,
    "batch_transforms": _transforms,
    "shard": _shard,
    "on_error": partial(choice, literal=OnError),
    "timeout_s": positive,
    "backend": partial(choice, literal=Backend),
}
