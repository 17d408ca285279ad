"""Keeps the random numbers of what is cached apart from those of what follows it.

What is cached draws by the item alone, so an entry does not depend on the epoch or job that happened to compute it.
What follows finds its generators untouched, so it draws the same whether the entry was computed or read.
"""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np

from genloader.pipeline.draws import Rng

READS_EPOCH = " reads rng.epoch"
_SWAPPING = threading.RLock()  # the user's own threads may call `generate` too


class FrozenRng(Rng):
    """The `rng` under a cache, for one item. It stands in for the global generators too, and notes who draws."""

    def __init__(self, item_digest: bytes, outer: np.random.Generator) -> None:
        super().__init__(int.from_bytes(item_digest[:8], "little"))
        self.seeds_globals = getattr(outer, "seeds_globals", True)
        self._global_seed = int.from_bytes(item_digest[8:12], "little")
        self._global_state: dict | None = None
        self._untouched: dict = {}
        self._globals_were_used = False
        self._given: dict[int, Rng] = {}
        self.is_finished = False

    def for_stage(self, stage: int) -> Rng:
        self._given[stage] = super().for_stage(stage)
        return self._given[stage]

    @contextlib.contextmanager
    def own_globals(self) -> Iterator[None]:
        """Swaps this item's state into the global generators for a while."""
        if not self.seeds_globals:  # others may be drawing from them just now
            yield
            return
        generators = self.global_generators
        with _SWAPPING:
            outer = generators.save()
            try:
                if not self._global_state:
                    generators.seed(self._global_seed)
                    self._untouched = generators.probe()
                generators.seed(self._global_seed)
                generators.restore(self._global_state or {})
                yield
                if self.is_finished:
                    now = generators.probe()
                    self._globals_were_used |= any(now[name] != then for name, then in self._untouched.items())
                else:
                    self._global_state = generators.save()
            finally:
                generators.restore(outer)

    def end_sample(self, number: int) -> None:
        if self.seeds_globals:
            word = self._global_seed + number * 0x9E3779B9 & 0xFFFFFFFF
            self._globals_were_used |= self.global_generators.end_sample(word)

    def drawer(self, name: str, stages: tuple[str, ...]) -> str:
        """Names the first part of the pipe that drew a number or read the epoch for the finished item, or is empty."""
        for stage, rng in [(0, self), *sorted(self._given.items())]:
            if (drew := rng.bit_generator.state["state"]["counter"][0]) or rng.was_asked_epoch:
                return ((name, *stages)[stage] if stage <= len(stages) else name) + READS_EPOCH * (not drew)
        return f"{name}{' or its pipe' if stages else ''}" if self._globals_were_used else ""
