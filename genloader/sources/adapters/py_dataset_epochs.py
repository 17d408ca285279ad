"""A `PyDataset` as it stands in each epoch, which every worker works out for itself and all find the same.

The copies that `on_epoch_end` runs on are never read from, so nothing that a worker happened to do can reach them.
"""

import contextlib
import pickle
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from genloader.errors import refusal
from genloader.pipeline.seeding import GlobalSeeder
from genloader.snapshot.copying import Copy, deep_copy
from genloader.sources.adapters.foreign_samples import is_a

Result = TypeVar("Result")

_HOOKS = "on_epoch_begin", "on_epoch_end"
_MANY_BYTES = 1 << 16
_WATCHED_ARRAYS, _WATCHED_VALUES = 8, 64
_PATIENCE_S = 10  # The longest wait for another thread's batch, which may be stuck for good.
_READ_ONLY = re.compile(r"read.?only|not write?able", re.IGNORECASE)


def batches_in(dataset: Any) -> int | None:
    """The number of batches, or None if the dataset is endless."""
    return dataset.num_batches if hasattr(type(dataset), "num_batches") else len(dataset)


class Epochs:
    """Makes the dataset of each epoch from that of the epoch before.

    Worker threads share one `Epochs`. Their draws from `np.random` may not repeat, so they could not each work out the
    same dataset.

    Attributes:
        first: The dataset as it was given. It shares the large arrays, which it cannot write to.
        varies: Whether it has an `on_epoch_begin` or `on_epoch_end` of its own.
    """

    _is_shared_by_threads = True

    def __init__(self, dataset: Any) -> None:
        shared: list[np.ndarray] = []
        self.first, generators = deep_copy(dataset, lambda data: _read_only(data, shared))
        # The loader seeds the generators that a source holds for each item, but `on_epoch_end` must not see that.
        self._first_generators = [(generator, pickle.dumps(generator)) for generator in generators]
        self.size, self.varies = batches_in(dataset), any(_has_own(dataset, hook) for hook in _HOOKS)
        self._watched = [(array, _glance(array)) for array in shared[:_WATCHED_ARRAYS] if self.varies]
        self._start()

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("first", "size", "varies", "_watched", "_first_generators")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def _start(self) -> None:
        self._latest: dict[tuple[int, int], Any] = {}  # The last two epochs are kept, as their requests overlap.
        self._turn, self._readers = threading.Condition(), 0

    def dataset_in(self, seed: int, epoch: int) -> Any:
        """The dataset as it stands in an epoch. Read only from a copy of it, which `copy_of` makes."""
        if not self.varies:
            return self.first
        if any(_glance(array) != then for array, then in self._watched):
            raise refusal(
                f"An array of {type(self.first).__name__} was changed in place after FromPyDataset was made of it, as "
                "when Keras runs its on_epoch_end. Make the source again, or give each a dataset of its own.",
                ValueError,
            )
        with self._turn:
            if key_of(seed, epoch) not in self._latest:
                self._turn.wait_for(lambda: not self._readers, _PATIENCE_S)  # Readers may draw from `np.random` too.
            done = max((at for _, at in self._latest if at <= epoch and key_of(seed, at) in self._latest), default=-1)
            dataset = self._latest.get(key_of(seed, done), self.first)
            for at in range(done + 1, epoch + 1):
                dataset = self._advanced(dataset, *key_of(seed, at))
                self._latest = dict([*self._latest.items(), (key_of(seed, at), dataset)][-2:])
            return dataset

    def copy_of(self, dataset: Any, may_write: bool) -> Copy:
        """A copy of the dataset. Without `may_write`, it shares the large arrays, and cannot write to them."""
        as_they_were = {id(generator): pickled for generator, pickled in self._first_generators}

        def stand_in(value: Any) -> Any:
            if id(value) in as_they_were:
                return pickle.loads(as_they_were[id(value)])
            return None if may_write and not _is_mapped(value) else _read_only(value, [])

        return deep_copy(dataset, stand_in)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with self._turn:
            self._readers += 1
        try:
            yield
        finally:
            with self._turn:
                self._readers -= 1
                self._turn.notify_all()

    def _advanced(self, before: Any, seed: int, epoch: int) -> Any:
        """A copy of the dataset `before`, on which the hooks that lead into this epoch have run."""

        def run(may_write: bool) -> Any:
            dataset = self.copy_of(before, may_write).value
            GlobalSeeder().seed(int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0]))
            # Keras' image iterators would otherwise shuffle within their first batch, and so in each worker anew.
            if epoch or is_image_iterator(dataset):
                getattr(dataset, "on_epoch_end", tuple)()
            getattr(dataset, "on_epoch_begin", tuple)()
            return dataset

        items_draws = GlobalSeeder().save()
        try:
            dataset = sharing_if_possible(run)
        except Exception as error:
            vars(error)["fatal"] = True  # Skipping is of no use, as every batch of the epoch would fail.
            raise
        finally:
            GlobalSeeder().restore(items_draws)
        if (size := batches_in(dataset)) != self.size:
            raise refusal(
                f"{type(dataset).__name__} has {size} batches in epoch {epoch}, but had {self.size}. FromPyDataset "
                "needs as many in every epoch: keep the length, and return empty batches for those to leave out.",
                ValueError,
            )
        return dataset


def sharing_if_possible(run: Callable[[bool], Result]) -> Result:
    """Calls `run(may_write=False)`, and calls it again with True if it has tried to write to a shared array."""
    draws = GlobalSeeder().save()
    try:
        return run(False)
    except Exception as error:
        if not _READ_ONLY.search(str(error)):
            raise
    GlobalSeeder().restore(draws)
    return run(True)


def is_image_iterator(dataset: Any) -> bool:
    """Whether the dataset comes from one of the `flow` methods of `ImageDataGenerator`."""
    return is_a(dataset, "keras", "Iterator")


def key_of(seed: int, epoch: int) -> tuple[int, int]:
    """What decides the dataset of an epoch. Epoch 0 ignores the seed, as a cache has another seed for each item."""
    return seed if epoch else 0, epoch


def _has_own(dataset: Any, hook: str) -> bool:
    method = getattr(dataset, hook, None)
    name = f"{getattr(method, '__module__', '')}.{getattr(method, '__qualname__', '')}"
    return method is not None and not (name.startswith("keras.") and name.endswith(f".PyDataset.{hook}"))


def _is_mapped(data: Any) -> bool:
    """Whether the data is mapped from a file that cannot be written to, and may be larger than memory."""
    return isinstance(data, np.ndarray) and (getattr(data, "mode", None) == "r" or _is_mapped(data.base))


def _read_only(data: Any, shared: list[np.ndarray]) -> Any:
    """A read-only view of a large array, which is also added to `shared`. It is None for any value to be copied.

    Arrays of indexes and names are copied, as they are what a dataset usually shuffles.
    """
    if not isinstance(data, np.ndarray) or data.nbytes < _MANY_BYTES:
        return None
    if data.ndim == 1 and data.dtype.kind != "f" and not _is_mapped(data):
        return None
    shared.append(view := data.view())
    view.flags.writeable = False
    return view


def _glance(array: np.ndarray) -> bytes:
    """A few scattered values of the array, which show if it has been shuffled in place."""
    some = array.flat[np.arange(_WATCHED_VALUES) * 0x9E3779B97 % array.size]
    return repr(some.tolist()).encode() if some.dtype.hasobject or some.dtype.names else some.tobytes()
