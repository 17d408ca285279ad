"""Puts a Philox generator at the start of an item's draws, which is done for every item and every stage that draws.

Assigning its `state` takes three times as long as writing the same values to its memory. NumPy gives the address of
that memory but not its layout, so the layout is compared with `state` once, and any other is left alone.
"""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

Move = Callable[[int, int, int, int], None]  # takes the key's two words, and the counter's upper two

_POINTERS = 2 * ctypes.sizeof(ctypes.c_void_p)  # to the counter and the key, which come first and must stay
_STATE = struct.Struct("=i44x2Q16x2Q")  # the place in the buffer, what is left to draw, the key, the counter
_USED_UP = 4  # that place, when the next draw must fill the buffer anew


def mover(bits: np.random.Philox) -> Move:
    if (offset := _offset_of_state()) is None:
        return functools.partial(_assign, bits)
    memory = (ctypes.c_char * _STATE.size).from_address(id(bits) + offset)
    memory.owner = bits  # type: ignore[attr-defined]  # which must outlive it
    return functools.partial(_STATE.pack_into, memory, 0, _USED_UP)


def _assign(bits: np.random.Philox, *words: int) -> None:
    state: Any = {
        "bit_generator": "Philox",
        "state": {"key": words[:2], "counter": (0, 0, *words[2:])},
        "buffer": (0,) * 4,
        "buffer_pos": _USED_UP,
        "has_uint32": 0,
        "uinteger": 0,
    }
    bits.state = state


@functools.cache
def _offset_of_state() -> int | None:
    """From the start of the generator, or None if this NumPy keeps it otherwise."""
    bits, words = np.random.Philox(0), [0x0123456789ABCDEF * n for n in (3, 5, 7, 11)]
    _assign(bits, *words)
    offset = bits.ctypes.state_address + _POINTERS - id(bits)
    is_inside = 0 < offset <= type(bits).__basicsize__ - _STATE.size
    is_known = is_inside and ctypes.string_at(id(bits) + offset, _STATE.size) == _STATE.pack(_USED_UP, *words)
    return offset if is_known else None
