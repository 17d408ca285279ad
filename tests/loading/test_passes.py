import time

import pytest
from support import Does, Draws, Numbers, epochs, eventually, first_time, flat, frozen, press_ctrl_c_after, workers_of

import genloader as gl

COUNTS = [0, 1, 900, 3, 1, 0, 2500, 40, 1, 1, 70] * 2


def test_two_passes_at_once_are_two_epochs():
    with gl.Batches(Draws(COUNTS), 64, shuffle=True, workers=2) as batches:
        first, second = zip(*zip(batches, batches))
    assert [frozen(first), frozen(second)] == epochs(Draws(COUNTS), 64, shuffle=True, workers=0, count=2)


def test_a_pass_takes_its_epoch_at_the_first_batch():
    expected = epochs(Draws(COUNTS), shuffle=True, workers=0, count=2)
    with gl.Batches(Draws(COUNTS), shuffle=True, workers=2) as batches:
        iter(batches)
        assert frozen([next(iter(batches))]) == expected[0][:1]
        assert frozen(batches) == expected[1]


def test_ctrl_c_stops_a_wait_and_the_loader_works_again(tmp_path):
    def hangs(item):
        if item == 20 and first_time(tmp_path / "once"):
            time.sleep(1000)

    press_ctrl_c_after(tmp_path / "once")
    with gl.Batches(Does(hangs), workers=1) as batches:
        with pytest.raises(KeyboardInterrupt):
            list(batches)
        assert flat(batches) == list(range(100))


def test_a_pass_that_outlives_close_says_so():
    batches = gl.Batches(Numbers(), 1, workers=1)
    running = iter(batches)
    next(running)
    ours = workers_of()
    batches.close()
    with pytest.raises(ValueError, match="closed"):
        next(running)
    assert eventually(lambda: len(workers_of()) < len(ours))
    assert len(flat(batches)) == 100
