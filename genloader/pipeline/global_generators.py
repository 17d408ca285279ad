"""The generators that are global to a process: those of `np.random`, `random` and OpenCV."""

import importlib.machinery
import random
import sys
from typing import Any

import numpy as np


class Seeder:
    """Gives the global generators to one item after another."""

    def seed(self, word: int, saved: tuple | None = None) -> None:
        """Begins an item's draws, or goes on from where they were `saved`."""
        np.random.seed(word)
        random.seed(word)
        seed_opencv(word)
        if saved:
            restore_globals(saved)

    def save(self) -> tuple | None:
        return save_globals()


def save_globals() -> tuple:
    return np.random.get_state(legacy=False), random.getstate()


def restore_globals(state: tuple) -> None:
    np.random.set_state(state[0])
    random.setstate(state[1])


def seed_opencv(word: int) -> None:
    if set_seed := getattr(sys.modules.get("cv2"), "setRNGSeed", None):
        set_seed(word >> 1)
    else:
        if _SeedsOnImport.word is None:
            sys.meta_path.insert(0, _SeedsOnImport())
        _SeedsOnImport.word = word


class _SeedsOnImport:
    """For the item that imports OpenCV itself, which would otherwise be the one unseeded item of each worker."""

    word: int | None = None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == "cv2" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_seed(module: Any) -> None:
                execute(module)
                seed_opencv(self.word or 0)

            spec.loader.exec_module = execute_and_seed
        return spec
