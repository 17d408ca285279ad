"""Keeps the random numbers of what is cached apart from those of what follows it.

What is cached draws by the item alone, so an entry does not depend on the epoch or job that happened to compute it.
What follows finds its generators untouched, so it draws the same whether the entry was computed or read.
"""

import contextlib
import operator
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from genloader.pipeline.draws import Rng

_SWAPPING = threading.RLock()  # the user's own threads may call `generate` too


class FrozenRng(Rng):
    """The `rng` under a cache, for one item. It stands in for the global generators too, and notes who draws."""

    def __init__(self, item_digest: bytes, outer: np.random.Generator) -> None:
        super().__init__(int.from_bytes(item_digest[:8], "little"))
        self.seeds_globals = getattr(outer, "seeds_globals", True)
        self._global_seed = int.from_bytes(item_digest[8:12], "little")
        self._global_state: tuple | None = None
        self._untouched_draws: tuple = ()
        self._globals_were_used = False
        self._given: dict[int, Rng] = {}
        self.is_finished = False

    def for_stage(self, stage: int) -> Rng:
        self._given[stage] = super().for_stage(stage)
        return self._given[stage]

    @contextlib.contextmanager
    def own_globals(self) -> Iterator[None]:
        """Swaps this item's state into `np.random`, `random` and torch's generator for a while."""
        if not self.seeds_globals:  # others may be drawing from them just now
            yield
            return
        with _SWAPPING:
            outer = _saved_globals()
            try:
                if self._global_state:
                    _restore_globals(self._global_state)
                else:
                    self._seed_globals()
                    self._untouched_draws = _next_global_draws()
                    self._seed_globals()
                yield
                if self.is_finished:
                    self._globals_were_used = any(map(operator.ne, _next_global_draws(), self._untouched_draws))
                else:
                    self._global_state = _saved_globals()
            finally:
                _restore_globals(outer)

    def drawer(self, name: str, stages: tuple[str, ...]) -> str:
        """Names the first part of the pipe that drew a number for the finished item, or is empty."""
        for stage, rng in [(0, self), *sorted(self._given.items())]:
            if _was_used(rng):
                return (name, *stages)[stage] if stage <= len(stages) else name
        return f"{name}{' or its pipe' if stages else ''}" if self._globals_were_used else ""

    def _seed_globals(self) -> None:
        np.random.seed(self._global_seed)
        random.seed(self._global_seed)
        for generator in _of_torch():
            generator.manual_seed(self._global_seed)


def _was_used(rng: Rng) -> bool:
    """Whether it has given its stage anything that would differ from epoch to epoch without a cache."""
    return bool(rng.bit_generator.state["state"]["counter"][0])


def _of_torch() -> list[Any]:
    """Its global generator, if it has been imported."""
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    return [] if generator is None else [generator]


def _saved_globals() -> tuple:
    return np.random.get_state(legacy=False), random.getstate(), *(one.get_state() for one in _of_torch())


def _restore_globals(state: tuple) -> None:
    np.random.set_state(state[0])
    random.setstate(state[1])
    for generator, saved in zip(_of_torch(), state[2:]):
        generator.set_state(saved)


def _next_global_draws() -> tuple:
    """Far cheaper than comparing the states of the first two."""
    return np.random.random(), random.random(), *(one.get_state().numpy().tobytes() for one in _of_torch())
