"""Puts off seeding `np.random` and `random` for an item until it touches them, in a process that is wholly ours.

Seeding both takes longer than many a sample, and most code uses neither. The numbers are exactly those of seeding at
once, which is what each generator goes back to after its first use. `tests/runtime/test_lazy_seeding.py` pins the facts
about NumPy that this leans on: a draw takes the bit generator's `lock` or, from C, asks for its `capsule`, `ctypes` or
`cffi`, and `seed` calls `_legacy_seeding`.
"""

import random
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from genloader.pipeline.seeding import GlobalSeeder, are_same_states


class _Trap:
    def __init__(self, seed: Callable[[int], None]) -> None:
        self.seed = seed
        self.pending: int | None = None
        self.is_sprung = False

    def spring(self, is_overwritten: bool = False) -> None:
        if (word := self.pending) is not None:
            self.pending, self.is_sprung = None, True
            if not is_overwritten:
                self.seed(word)


class LazySeeder(GlobalSeeder):
    """Make it before the user's code arrives, as that may take its own references to `random.random`."""

    def __init__(self) -> None:
        super().__init__()
        self._numpy, self._python = _Trap(np.random.seed), _Trap(random.seed)
        self._removers = {self._numpy: _trap_numpy(self._numpy), self._python: _trap_python(self._python)}
        self._numpy.pending = 1
        # With a NumPy that works otherwise, the trap counts as sprung from the start.
        self._numpy.is_sprung = np.random.rand() != np.random.RandomState(1).rand()

    def seed(self, word: int) -> None:
        if self._numpy.is_sprung or self._python.is_sprung:
            self._seed_now(word)
        else:
            self._numpy.pending = self._python.pending = word
        self._seed_others(word)

    def save(self) -> dict:
        return super().save() if self._numpy.is_sprung or self._python.is_sprung else self._save_others()

    def _watch_states(self) -> Callable[[], bool]:
        """Reading the two states is slow, and would spring the traps. While they are set, the seed stands for both."""
        if (word := self._numpy.pending) is None or self._numpy.is_sprung or self._python.is_sprung:
            return super()._watch_states()
        others = self._save_others()

        def has_drawn() -> bool:
            if not (self._numpy.is_sprung or self._python.is_sprung):
                return not are_same_states(others, self._save_others())
            numpy, python = np.random.RandomState(word).get_state(legacy=False), random.Random(word).getstate()
            return not are_same_states({"numpy": numpy, "random": python, **others}, self.save_all())

        return has_drawn

    def _seed_now(self, word: int) -> None:
        for trap in self._numpy, self._python:
            trap.pending = None if trap.is_sprung else word
            if trap.is_sprung:
                if remove := self._removers.pop(trap, None):
                    remove()
                trap.seed(word)


def _trap_numpy(trap: _Trap) -> Callable[[], None]:
    plain, real_lock = np.random.MT19937, threading.RLock()

    class Lock:
        def __enter__(self) -> None:
            trap.spring()
            real_lock.acquire()

        def __exit__(self, *_: object) -> None:
            real_lock.release()

    def guarded(name: str) -> property:
        def get(self: Any) -> Any:
            trap.spring()
            return getattr(plain, name).__get__(self)

        return property(get)

    def set_state(self: Any, state: Any) -> None:
        trap.spring(is_overwritten=True)
        plain.state.__set__(self, state)  # type: ignore[attr-defined]

    def seed(self: Any, value: Any) -> None:
        trap.spring(is_overwritten=True)
        plain._legacy_seeding(self, value)

    def reduce(self: Any) -> tuple:
        (twin := plain()).state = self.state
        return twin.__reduce__()

    members: dict[str, Any] = {name: guarded(name) for name in ("capsule", "ctypes", "cffi")}
    members |= {"lock": Lock(), "state": guarded("state").setter(set_state), "_legacy_seeding": seed}
    members |= {"__reduce__": reduce}  # A pickle of it is that of a plain generator.
    install = np.random.set_bit_generator  # type: ignore[attr-defined]
    install(type("MT19937", (plain,), members)())  # its states carry the class's name
    return lambda: install(plain())


def _trap_python(trap: _Trap) -> Callable[[], None]:
    generator = random.random.__self__  # type: ignore[attr-defined]
    functions = {name: f for name, f in vars(random).items() if getattr(f, "__self__", None) is generator}

    def guarded(name: str) -> Callable:
        def method(self: random.Random, *args: Any, **kwargs: Any) -> Any:
            trap.spring()
            return getattr(random.Random, name)(self, *args, **kwargs)

        method.__name__ = name  # by which pickle finds it
        return method

    names = "random", "getrandbits", "gauss", "getstate", "setstate", "seed"  # all others go through these
    members = {name: guarded(name) for name in names}
    members["__reduce__"] = lambda self: (random.Random, (), self.getstate())
    generator.__class__ = type("Random", (random.Random,), members)
    vars(random).update({name: getattr(generator, name) for name in functions})

    def remove() -> None:
        """The module keeps the guarded functions, as Numba knows `random.random` by its identity."""
        generator.__class__ = random.Random

    return remove
