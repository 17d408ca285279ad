"""The generators that are global to a process. Those of other libraries count once the library has been imported.

Numba has no public way to reach its generators from Python, short of compiling a function in every worker. So this
uses `numba._helperlib` and the size of its state, which `tests/runtime/test_global_generators.py` pins.
"""

import ctypes
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from genloader.pipeline.import_hooks import after_import
from genloader.pipeline.watch import WATCH

_STRIDE = 0x9E3779B9
_NUMBA_STATE_BYTES = 2516  # its own `rnd_get_state` leaves out the second value that `normal` keeps


class Library(NamedTuple):
    """Each function takes the module."""

    module: str
    sign: str  # an attribute that it has once it has loaded
    seed: Callable[[Any, int], Any]
    save: Callable[[Any], Any]
    restore: Callable[[Any, Any], Any]
    probe: Callable[[Any], Any]  # something comparable that tells its state, which it may move on


def _numba_states(helpers: Any) -> tuple[int, int]:
    return helpers.rnd_get_np_state_ptr(), helpers.rnd_get_py_state_ptr()


def _save_numba(helpers: Any) -> list[bytes]:
    return [ctypes.string_at(at, _NUMBA_STATE_BYTES) for at in _numba_states(helpers)]


_LIBRARIES = (
    # OpenCV's state cannot be read, so it goes back to its latest seed.
    Library(
        "cv2",
        "setRNGSeed",
        lambda cv2, word: seed_opencv(word),
        lambda cv2: _opencvs_word,
        lambda cv2, word: seed_opencv(word),
        lambda cv2: None,
    ),
    Library(
        "torch",
        "default_generator",
        lambda torch, word: torch.default_generator.manual_seed(word),
        lambda torch: torch.default_generator.get_state(),
        lambda torch, state: torch.default_generator.set_state(state),
        lambda torch: torch.default_generator.get_state().numpy().tobytes(),
    ),
    Library(
        "numba._helperlib",
        "rnd_seed",
        lambda helpers, word: [helpers.rnd_seed(at, word) for at in _numba_states(helpers)],
        _save_numba,
        lambda helpers, states: [ctypes.memmove(at, s, len(s)) for at, s in zip(_numba_states(helpers), states)],
        _save_numba,
    ),
)
_latest_word: int | None = None
_opencvs_word = 0


class GlobalGenerators:
    """Gives `np.random`, `random` and the generators of OpenCV, torch and Numba to one item after another."""

    def seed(self, word: int, saved: dict | None = None) -> None:
        """Begins an item's draws, or goes on from where they were `saved`."""
        np.random.seed(word)
        random.seed(word)
        seed_libraries(word)
        if saved:
            self.restore(saved)

    def save(self) -> dict:
        """The state of them all."""
        return {"numpy": np.random.get_state(legacy=False), "random": random.getstate(), **save_libraries()}

    def probe(self) -> dict:
        """Values, by library, that tell states apart, but for OpenCV's. It moves the generators on, and so is quick."""
        others = {library.module: library.probe(module) for library, module in _loaded()}
        return {"numpy": np.random.random(), "random": random.random(), **others}

    def end_sample(self, word: int) -> bool:
        """Gives OpenCV the seed for an item's next sample, and tells whether it was drawn from for this one."""
        found = draw_from_opencv()
        seed_opencv(_opencvs_word)
        was_used = found != draw_from_opencv()
        seed_opencv(word)
        return was_used

    def restore(self, saved: dict) -> None:
        """Goes back to a state. A library that was imported since then keeps its own."""
        if "numpy" in saved:
            np.random.set_state(saved["numpy"])
            random.setstate(saved["random"])
        for library in _LIBRARIES:
            if library.module in saved:
                library.restore(sys.modules[library.module], saved[library.module])


def seed_libraries(word: int) -> None:
    """It runs for every item, so it does little where none of them is in use."""
    global _latest_word
    if _latest_word is None:
        after_import(_is_imported_by_an_item, _seed_imported)
    _latest_word = word
    seed_opencv(word)
    if "torch" in sys.modules or "numba._helperlib" in sys.modules:
        for library, module in _loaded():
            library.seed(module, word)


def save_libraries() -> dict:
    return {library.module: library.save(module) for library, module in _loaded()}


def seed_opencv(word: int) -> None:
    global _opencvs_word
    _set_opencvs_seed((_opencvs_word := word) >> 1)


def seed_opencv_after(word: int, samples: int) -> None:
    """An item may be suspended after any sample, and OpenCV's state cannot be saved, so each gets its own seed."""
    global _opencvs_word
    _set_opencvs_seed((_opencvs_word := word + _STRIDE * samples & 0xFFFFFFFF) >> 1)


def _look_for_opencv(seed: int) -> None:
    global _set_opencvs_seed
    if "cv2" in sys.modules and hasattr(sys.modules["cv2"], "setRNGSeed"):
        (_set_opencvs_seed := sys.modules["cv2"].setRNGSeed)(seed)


_set_opencvs_seed: Callable[[int], None] = _look_for_opencv


def draw_from_opencv() -> int:
    randu = getattr(sys.modules.get("cv2"), "randu", None)
    return int(randu(np.zeros(1), 0, 2.0**32).item()) if randu else 0  # as an int it overflows a C long on Windows


def _loaded() -> list[tuple[Library, Any]]:
    return [(one, module) for one in _LIBRARIES if hasattr(module := sys.modules.get(one.module), one.sign)]


def _is_imported_by_an_item(name: str) -> bool:
    return any(library.module == name for library in _LIBRARIES) and bool(WATCH.get())


def _seed_imported(name: str) -> None:
    """For the item that imports a library itself, which would otherwise be the one unseeded item of each worker."""
    for library, module in _loaded():
        if library.module == name:
            library.seed(module, _latest_word or 0)
