import gc
import weakref

import numpy as np
import pytest

from genloader.pipeline import philox


def test_this_numpy_keeps_the_state_as_we_write_it():
    """If not, the draws are still right, but each item costs more."""
    assert philox._offset_of_state() is not None


@pytest.mark.parametrize("is_layout_known", [True, False])
def test_a_moved_generator_is_as_a_new_one_whatever_was_drawn_before(monkeypatch, is_layout_known):
    if not is_layout_known:
        monkeypatch.setattr(philox, "_offset_of_state", lambda: None)
    used, chance = np.random.Generator(np.random.Philox(1)), np.random.default_rng(0)
    move = philox.mover(used.bit_generator)
    for words in [[0] * 4, [2**64 - 1] * 4, *chance.integers(2**64, size=(50, 4), dtype=np.uint64).tolist()]:
        used.bit_generator.advance(1 << 70)
        used.random(chance.integers(9), np.float32)  # an odd number leaves half a word over
        move(*words)
        key, counter = np.array(words[:2], np.uint64), np.array([0, 0, *words[2:]], np.uint64)
        new = np.random.Generator(np.random.Philox(key=key, counter=counter))
        assert repr(used.bit_generator.state) == repr(new.bit_generator.state)
        assert used.random(9, np.float32).tolist() == new.random(9, np.float32).tolist()


def test_another_layout_is_not_written_to(monkeypatch):
    monkeypatch.setattr(philox, "_POINTERS", 8)
    assert philox._offset_of_state.__wrapped__() is None


def test_the_memory_lasts_as_long_as_what_writes_to_it():
    class Bits(np.random.Philox):
        pass

    bits = Bits(0)
    move, alive = philox.mover(bits), weakref.ref(bits)
    del bits
    gc.collect()
    assert alive()
    del move
    assert not alive()
