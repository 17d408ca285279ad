"""Copies of a user's dataset object that share its data, but neither its state nor its random generators."""

import io
import pickle
import random
import sys
import threading
from collections.abc import Callable
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_SMALL = frozenset({int, float, bool, type(None)})
_CONTAINERS = list, tuple, dict, set
_IMMUTABLE = str, bytes, PurePath, type, ModuleType, CodeType, np.dtype

Share = Callable[[Any], Any]  # what a copy holds for an array, a tensor or a container, or None for a copy of it


class DatasetCopy:
    """It is made as a worker process's would be, by pickle. What cannot be pickled, such as an open file, is shared."""

    def __init__(self, dataset: Any, share: Share) -> None:
        copier = _Copier(file := io.BytesIO(), share)
        copier.dump(dataset)
        copier.dump(list(copier.generators.values()))
        file.seek(0)
        reader = _Reader(file, copier)
        self.dataset, self._generators = reader.load(), reader.load()
        self._own_seeds: list[int] | None = None

    def seed(self, rng: np.random.Generator) -> None:
        """Gives its generators an item's own draws, or every worker would repeat the same ones.

        Their first states count too, so that two datasets which differ only in a seed still differ.
        """
        if self._own_seeds is None:
            self._own_seeds = list(map(_drawn, self._generators))
        for generator, own in zip(self._generators, self._own_seeds):
            _seed(generator, own ^ int(rng.integers(2**63)))


def _drawn(generator: Any) -> int:
    if hasattr(generator, "manual_seed"):
        return int(sys.modules["torch"].randint(2**53, (), generator=generator, device=generator.device))
    return int(generator.random() * 2**53)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(divmod(seed, 2**32))
    else:
        getattr(generator, "manual_seed", generator.seed)(seed)


class _Copier(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, share: Share) -> None:
        self.buffers: list[pickle.PickleBuffer] = []  # such as an Arrow table's
        self.kept: dict[int, tuple[Any, Any]] = {}  # each value, which keeps its id taken, and what stands for it
        self.generators: dict[int, Any] = {}
        self._share, torch = share, sys.modules.get("torch")
        self._data = np.ndarray, *_CONTAINERS, *([torch.Tensor] if torch else [])
        self._drawing = np.random.Generator, np.random.RandomState, random.Random, *([torch.Generator] if torch else [])
        self._globals = np.random.rand.__self__, random.random.__self__  # type: ignore[attr-defined]
        self._picklable: dict[type, bool] = {}
        super().__init__(file, 5, buffer_callback=self.buffers.append)

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in _SMALL:
            return None
        if id(value) not in self.kept:
            if (stand_in := self._stand_in(value)) is None:
                return None
            self.kept[id(value)] = value, stand_in
        return id(value)

    def _stand_in(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, _IMMUTABLE) or value is self._globals[0] or value is self._globals[1]:
            return value
        if isinstance(value, self._data):
            shared = self._share(value)
            # Its pickle would share the memory.
            return (
                value.copy() if shared is None and isinstance(value, np.ndarray) and value.dtype != object else shared
            )
        if kind is FunctionType:  # a closure may hold the dataset, and must then hold the copy
            return None if value.__closure__ else value
        if kind in _LOCKS:
            return _LOCKS[kind]()
        if not self._is_picklable(value):
            return value
        if isinstance(value, self._drawing):
            self.generators[id(value)] = value
        return None

    def _is_picklable(self, value: Any) -> bool:
        if (kind := type(value)) not in self._picklable:
            try:
                self._picklable[kind] = kind.__name__ == "cell" or bool(value.__reduce_ex__(5))
            except Exception:  # each library refuses in its own way
                self._picklable[kind] = False
        return self._picklable[kind]


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, copier: _Copier) -> None:
        super().__init__(file, buffers=copier.buffers)
        self._kept = copier.kept

    def persistent_load(self, key: int) -> Any:
        return self._kept[key][1]
