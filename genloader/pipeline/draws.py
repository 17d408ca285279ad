"""Every random draw, keyed so that it cannot depend on who computes it or when.

Changing anything here changes users' data, and breaks the resuming of their stored states.
"""

import enum
import importlib.machinery
import random
import sys
from collections import defaultdict
from typing import Any

import numpy as np


class Purpose(enum.IntEnum):
    """Keeps apart the draws that share a seed."""

    SAMPLE = 0
    BATCH = 1
    ITEM_ORDER = 2
    SAMPLE_ORDER = 3
    MIX = 4
    SPLIT = 5
    SETUP = 6


def permutation(size: int, seed: int, purpose: Purpose, *key: int) -> np.ndarray:
    # NumPy promises stable output for its bit generators, but not for Generator.permutation.
    bits = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(purpose, *key)))
    return np.argsort(bits.random_raw(size))


class ItemRng(np.random.Generator):
    """The `rng` of one item or batch. Moving it to the next costs a tenth of making a new generator.

    As the one object that travels down a pipe, it also holds the stages' own generators and the time that they took.
    """

    def __init__(self, seed: int, purpose: Purpose, stage: int = 0) -> None:
        super().__init__(np.random.Philox(key=0))
        self.stage_seconds: defaultdict[str, float] = defaultdict(float)
        self._seed, self._purpose = seed, purpose
        self._stages: dict[int, ItemRng] = {}
        self._counter = [0, 0, 0, 0]
        words = {"counter": self._counter, "key": [seed, purpose << 32 | stage]}
        self._start: Any = {**self.bit_generator.state, "state": words, "buffer": [0] * 4}

    def move_to(self, epoch: int, index: int) -> None:
        self._counter[2:] = index, epoch
        self.bit_generator.state = self._start
        for rng in self._stages.values():
            rng.move_to(epoch, index)

    def spawn(self, n_children: int) -> list[np.random.Generator]:
        """NumPy's own would need a seed sequence for each item, which is slow to make."""
        seeds = np.random.SeedSequence(self.bit_generator.random_raw(4)).spawn(n_children)
        return [np.random.default_rng(seed) for seed in seeds]

    def for_stage(self, stage: int) -> "ItemRng":
        if stage not in self._stages:
            self._stages[stage] = ItemRng(self._seed, self._purpose, stage)
            self._stages[stage].move_to(self._counter[3], self._counter[2])
        return self._stages[stage]


def global_seed(seed: int, purpose: Purpose, epoch: int, index: Any) -> Any:
    """The 32 bits that seed the global generators, for an index or an array of them. Within an epoch none repeats."""
    start = (seed * 8 + purpose) * 0x9E3779B97F4A7C15 + epoch * 0xD1B54A32D192ED03 >> 32
    word = (index + (start & 0xFFFFFFFF)) & 0xFFFFFFFF
    word = (word ^ word >> 16) * 0x45D9F3B & 0xFFFFFFFF
    return (word ^ word >> 16) * 0x45D9F3B & 0xFFFFFFFF


def seed_globals(word: int) -> None:
    np.random.seed(word)
    random.seed(word)
    seed_opencv(word)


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


def save_globals() -> tuple:
    return np.random.get_state(legacy=False), random.getstate()


def restore_globals(state: tuple) -> None:
    np.random.set_state(state[0])
    random.setstate(state[1])
