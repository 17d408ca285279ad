"""Every random draw, keyed so that it cannot depend on who computes it or when.

Changing anything here changes users' data, and breaks the resuming of their stored states.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from genloader.arguments import whole


class Purpose(enum.IntEnum):
    """Keeps apart the draws that share a seed. `split` has 5."""

    SAMPLE = 0
    BATCH = 1
    ITEM_ORDER = 2
    SAMPLE_ORDER = 3
    MIX = 4
    SETUP = 6
    SAMPLER = 7


def permutation(size: int, seed: int, purpose: Purpose, *key: int) -> np.ndarray:
    # NumPy promises stable output for its bit generators, but not for Generator.permutation.
    bits = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(purpose, *key)))
    return np.argsort(bits.random_raw(size))


class _Spawner(ISpawnableSeedSequence):
    """Draws the seeds of children from the generator itself, as a seed sequence for each item is slow to make."""

    bits: np.random.Philox

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.zeros(n_words, dtype)

    def spawn(self, n_children: int) -> list:
        return np.random.SeedSequence(self.bits.random_raw(4)).spawn(n_children)


class Rng(np.random.Generator):
    """The NumPy generator that your code gets. `Rng(seed, epoch)` draws as that epoch's first item does."""

    seeds_globals: bool = True
    """Whether `np.random` and `random` are this item's own, too. With `backend="threads"` they are shared."""

    was_asked_epoch: bool = False
    """Whether `epoch` has ever been read."""

    def __init__(self, seed: int = 0, epoch: int = 0) -> None:
        self._spawner = _Spawner()  # which SciPy's `qmc` asks the bit generator for
        self._spawner.bits = np.random.Philox(self._spawner)  # type: ignore[arg-type]
        super().__init__(self._spawner.bits)
        self._key = whole("seed", seed, 0), 0
        # Building this dict anew for each item would take longer than assigning it does.
        self._words: dict[str, tuple] = {}
        self._start = {"bit_generator": "Philox", "state": self._words, "buffer": (0, 0, 0, 0), "buffer_pos": 4}
        self._start |= {"has_uint32": 0, "uinteger": 0}
        self._stages: dict[int, Rng] = {}
        self._move_to((0, whole("epoch", epoch, 0)))

    @property
    def epoch(self) -> int:
        """The epoch, from 0. With `steps=`, the repeats of the source so far. Batch transforms get the epoch."""
        self.was_asked_epoch = True
        return self._place[1]

    @property
    def loader_seed(self) -> int:
        """The loader's `seed`, for draws that all items must share. Under a cache, each item has its own."""
        return self._key[0]

    def in_epoch(self, epoch: int) -> "Rng":
        """A new generator with the draws that this item gets in the given epoch. Use it for what must not vary."""
        twin = keyed_rng(self._key[0], self._key[1] >> 32, self.seeds_globals, self._key[1] & 0xFFFFFFFF)
        return twin._move_to((self._place[0], whole("epoch", epoch, 0)))

    def __reduce__(self) -> tuple:
        return _rebuilt, (list(self._key), self._place, self.seeds_globals, self.bit_generator.state)

    def for_stage(self, stage: int) -> "Rng":
        """The generator that a pipe gives its step of this number, from 1. No step's draws move another's."""
        if (rng := self._stages.get(stage)) is None:
            rng = self._stages[stage] = keyed_rng(self._key[0], self._key[1] >> 32, self.seeds_globals, stage)
        if rng._place is not self._place:
            rng._move_to(self._place)
        return rng

    def spawn(self, n_children: int) -> list[np.random.Generator]:
        return [np.random.default_rng(seed) for seed in self._spawner.spawn(n_children)]

    def _move_to(self, index_and_epoch: tuple[int, int]) -> "Rng":
        """Starts another item's draws, for a tenth of the cost of a new generator."""
        self._place = index, epoch = index_and_epoch
        words = self._words
        words["key"], words["counter"] = self._key, (0, 0, index, epoch)
        self._spawner.bits.state = self._start  # type: ignore[assignment]
        return self

    def _restart(self, seed: int, seeds_globals: bool) -> None:
        """Makes this generator, and those of its steps, draw as new ones of that seed would."""
        self._key, self.seeds_globals, self.was_asked_epoch = (seed, self._key[1]), seeds_globals, False
        self._move_to((0, 0))
        for rng in self._stages.values():
            rng._restart(seed, seeds_globals)

    def _aim_at(self, index_and_epoch: tuple[int, int]) -> None:
        """As `_move_to`, where only `for_stage` is going to be used."""
        self._place = index_and_epoch


class Rngs(Sequence):
    """A generator for each row of a block. Each is made when it is first asked for."""

    def __init__(self, size: int, make: Callable[[int], Any]) -> None:
        self._make, self._made = make, [None] * size

    @classmethod
    def of(cls, rng: Any, size: int) -> "Rngs":
        """For rows that share one generator."""
        return cls(size, lambda row: rng)

    @property
    def epoch(self) -> int:
        return self[0].epoch

    def __len__(self) -> int:
        return len(self._made)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[one] for one in range(len(self))[row]]
        if (rng := self._made[row]) is None:
            rng = self._made[row] = self._make(row % len(self._made))
        return rng


def keyed_rng(seed: int, purpose: int, seeds_globals: bool, stage: int = 0) -> Rng:
    rng = Rng(seed)
    rng._key, rng.seeds_globals = (rng._key[0], purpose << 32 | stage), seeds_globals
    return rng._move_to((0, 0))


def _rebuilt(key: list[int], place: tuple[int, int], seeds_globals: bool, state: Any) -> Rng:
    rng = keyed_rng(key[0], key[1] >> 32, seeds_globals, key[1] & 0xFFFFFFFF)._move_to(place)
    rng.bit_generator.state = state
    return rng


def global_seed(seed: int, purpose: Purpose, epoch: int, index: Any) -> Any:
    """The 32 bits that seed the global generators, for an index or an array of them. Within an epoch none repeats."""
    start = (seed * 8 + purpose) * 0x9E3779B97F4A7C15 + epoch * 0xD1B54A32D192ED03 >> 32
    word = (index + (start & 0xFFFFFFFF)) & 0xFFFFFFFF
    word = (word ^ word >> 16) * 0x45D9F3B & 0xFFFFFFFF
    return (word ^ word >> 16) * 0x45D9F3B & 0xFFFFFFFF
