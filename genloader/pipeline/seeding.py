"""Seeds, for each item, the generators that the user's code may draw from besides `rng`.

Numba has no public way to read or set its generators from Python. So this uses `numba._helperlib` and the size of its
state, which `tests/runtime/test_global_generators.py` pins.
"""

import copy
import ctypes
import random
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

STRIDE = 0x9E3779B9  # It is odd, so its multiples give different 32-bit seeds.
_NUMBA_STATE_BYTES = 2516  # Its own `rnd_get_state` leaves out the second value that `normal` keeps.


class Seeder:
    """Seeds the generators that a worker's copy of the source holds. That is all that a thread can own.

    An item's seed is a 32-bit word. A held generator's first state counts too, so that its own seed still matters.
    """

    owns_globals = False

    def __init__(self) -> None:
        self._held: list[tuple[Any, int]] = []  # each with a number that stands for its first state

    def __bool__(self) -> bool:
        """Whether there is anything to seed."""
        return self.owns_globals or bool(self._held)

    def hold(self, generators: Iterable[Any]) -> None:
        distinct = {id(generator): generator for generator in generators}.values()
        self._held = [(generator, first_draw(generator)) for generator in distinct]

    def follow_imports(self) -> None:
        """Learns which libraries there are to seed. Looking for them at each item would slow cheap items down."""

    def seed(self, word: int) -> None:
        """Begins an item's draws."""
        for generator, own in self._held:
            seed_generator(generator, own ^ (word * 0x9E3779B97F4A7C15 & (1 << 63) - 1))

    def after_sample(self, word: int, samples: int) -> None:
        """Follows each sample of an item that may give more."""

    def save(self) -> dict[str, Any]:
        """The states of the generators, by name."""
        return {"held": [_state_of(generator) for generator, _ in self._held]} if self._held else {}

    def restore(self, saved: dict[str, Any]) -> None:
        for (generator, _), state in zip(self._held, saved.get("held", ())):
            _set_state(generator, state)

    def watch(self) -> Callable[[], bool]:
        """Gives a function that tells whether any of the generators has been drawn from since this call."""
        return self._watch_states()

    def _watch_states(self) -> Callable[[], bool]:
        before = self.save_all()
        return lambda: not are_same_states(before, self.save_all())

    def save_all(self) -> dict[str, Any]:
        """As `save`, for states that are put back without `seed` being called for the item first."""
        return self.save()


def are_same_states(before: Any, after: Any) -> bool:
    """States that only `after` has, as of a library that was imported meanwhile, do not count."""
    if isinstance(before, dict):
        return all(are_same_states(part, after[name]) for name, part in before.items())
    if isinstance(before, list) or (isinstance(before, tuple) and isinstance(before[0], str)):
        return all(map(are_same_states, before, after))
    return bool((before == after).all()) if hasattr(before, "all") else before == after


class GlobalSeeder(Seeder):
    """Also seeds `np.random` and `random`, and the generators of OpenCV, torch and Numba once those are imported."""

    owns_globals = True

    def __init__(self) -> None:
        super().__init__()
        self.follow_imports()

    def follow_imports(self) -> None:
        self._libraries, self._opencv = _loaded(), _OPENCV.loaded()

    def seed(self, word: int) -> None:
        np.random.seed(word)
        random.seed(word)
        self._seed_others(word)

    def after_sample(self, word: int, samples: int) -> None:
        """An item may be suspended after any sample, and OpenCV's state cannot be saved. So each sample gets a seed."""
        if self._opencv:
            _seed_opencv(self._opencv, word + STRIDE * samples & 0xFFFFFFFF)

    def save(self) -> dict[str, Any]:
        return {"numpy": np.random.get_state(legacy=False), "random": random.getstate(), **self._save_others()}

    def restore(self, saved: dict[str, Any]) -> None:
        """A library that was imported since the states were saved keeps its own."""
        super().restore(saved)
        if "numpy" in saved:
            np.random.set_state(saved["numpy"])
            random.setstate(saved["random"])
        for library in _LIBRARIES:
            if library.module in saved:
                library.restore(sys.modules[library.module], saved[library.module])

    def watch(self) -> Callable[[], bool]:
        """OpenCV's state cannot be read, so it goes back to its latest seed, and is then known by its next draw."""
        seed, has_drawn = _opencv_seed, super().watch()
        if not (cv2 := _OPENCV.loaded()):
            return has_drawn
        _seed_opencv(cv2, seed)
        next_draw = draw_from_opencv()
        _seed_opencv(cv2, seed)

        def has_any_drawn() -> bool:
            has_opencv_drawn = draw_from_opencv() != next_draw
            _seed_opencv(cv2, seed)
            return has_opencv_drawn or has_drawn()

        return has_any_drawn

    def save_all(self) -> dict[str, Any]:
        return GlobalSeeder.save(self)  # A subclass may leave out the generators that it has yet to seed.

    def _seed_others(self, word: int) -> None:
        if self._held:
            super().seed(word)
        for library, module in self._libraries:
            library.seed(module, word)

    def _save_others(self) -> dict[str, Any]:
        return super().save() | {library.module: library.save(module) for library, module in _loaded()}


SEEDER: ContextVar[Seeder | None] = ContextVar("seeder", default=None)


def current_seeder() -> Seeder:
    """That of the worker whose request is running, or else one for code that is run by hand."""
    seeder = SEEDER.get()
    return GlobalSeeder() if seeder is None else seeder


def loaded_libraries() -> list[str]:
    """The imported libraries that have a global generator of their own."""
    return [library.module for library, _ in _loaded()]


def first_draw(generator: Any) -> int:
    """A number that stands for the generator's state, which stays as it is."""
    twin = copy.deepcopy(generator)
    if hasattr(twin, "manual_seed"):
        return int(sys.modules["torch"].randint(2**53, (), generator=twin, device=twin.device))
    return int(twin.random() * 2**53)


def seed_generator(generator: Any, seed: int) -> None:
    """For a generator of NumPy's, Python's or torch's, and a seed below 2**63."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(divmod(seed, 2**32))
    else:
        getattr(generator, "manual_seed", generator.seed)(seed)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


_opencv_seed = 0  # the latest


def _seed_opencv(cv2: Any, word: int) -> None:
    global _opencv_seed
    _opencv_seed = word
    cv2.setRNGSeed(word >> 1)


def draw_from_opencv() -> int:
    randu = getattr(sys.modules.get("cv2"), "randu", None)
    return int(randu(np.zeros(1), 0, 2.0**32).item()) if randu else 0  # As an int, it would overflow on Windows.


class _Library(NamedTuple):
    """How to reach a library's global generator. Each function takes the module first."""

    module: str
    attribute: str  # that the module has once it has loaded
    seed: Callable[[Any, int], Any]
    save: Callable[[Any], Any]
    restore: Callable[[Any, Any], Any]

    def loaded(self) -> Any:
        """The module, or None if it has not been imported."""
        return module if hasattr(module := sys.modules.get(self.module), self.attribute) else None


def _numba_states(helpers: Any) -> tuple[int, int]:
    return helpers.rnd_get_np_state_ptr(), helpers.rnd_get_py_state_ptr()


def _save_numba(helpers: Any) -> list[bytes]:
    return [ctypes.string_at(address, _NUMBA_STATE_BYTES) for address in _numba_states(helpers)]


def _restore_numba(helpers: Any, states: list[bytes]) -> None:
    for address, state in zip(_numba_states(helpers), states):
        ctypes.memmove(address, state, len(state))


# OpenCV's state cannot be read, so it goes back to its latest seed.
_OPENCV = _Library("cv2", "setRNGSeed", seed=_seed_opencv, save=lambda cv2: _opencv_seed, restore=_seed_opencv)
_LIBRARIES = (
    _OPENCV,
    _Library(
        "torch",
        "default_generator",
        seed=lambda torch, word: torch.default_generator.manual_seed(word),
        save=lambda torch: torch.default_generator.get_state(),
        restore=lambda torch, state: torch.default_generator.set_state(state),
    ),
    _Library(
        "numba._helperlib",
        "rnd_seed",
        seed=lambda helpers, word: [helpers.rnd_seed(address, word) for address in _numba_states(helpers)],
        save=_save_numba,
        restore=_restore_numba,
    ),
)


def _loaded() -> list[tuple[_Library, Any]]:
    return [(library, module) for library in _LIBRARIES if (module := library.loaded())]
