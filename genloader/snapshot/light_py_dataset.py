"""What a worker puts in the place of `keras.utils.PyDataset`, so that it need not import Keras for a base class."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any


def base() -> type:
    """Keras' own class if that is loaded."""
    return getattr(sys.modules.get("keras.utils"), "PyDataset", LightPyDataset)


def join_keras() -> None:
    """Once Keras is loaded after all, its checks of type must pass."""
    if base() not in (LightPyDataset, *LightPyDataset.__bases__):
        LightPyDataset.__bases__ = (base(),)


class _Root:
    """Python lets no class swap `object` for another base."""


def _option(name: str, default: Any) -> property:
    return property(lambda self: getattr(self, name, default), lambda self, value: setattr(self, name, value))


class LightPyDataset(_Root):
    """It keeps the options in the attributes that Keras does, as instances come from the parent."""

    workers, max_queue_size = _option("_workers", 1), _option("_max_queue_size", 10)
    use_multiprocessing = _option("_use_multiprocessing", False)

    def __init__(self, workers: int = 1, use_multiprocessing: bool = False, max_queue_size: int = 10) -> None:
        self.workers, self.use_multiprocessing, self.max_queue_size = workers, use_multiprocessing, max_queue_size

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        size = self.num_batches if hasattr(self, "__len__") or type(self).num_batches is not _NUM_BATCHES else None
        return (self[index] for index in itertools.islice(itertools.count(), size))

    @property
    def num_batches(self) -> int | None:
        return len(self)  # type: ignore[arg-type]

    def on_epoch_begin(self) -> None:
        pass

    def on_epoch_end(self) -> None:
        pass


_NUM_BATCHES = vars(LightPyDataset)["num_batches"]
