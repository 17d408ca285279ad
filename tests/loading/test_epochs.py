import threading

import pytest
from support import Fails, Numbers, Refused, epochs, flat, frozen

import genloader as gl


def test_only_the_latest_pass_moves_the_position():
    batches = gl.Batches(Numbers(6), 2, workers=0)
    first, second = iter(batches), iter(batches)
    next(first), next(second)
    assert len(list(first)) == 2
    assert (batches.state_dict()["epoch"], batches.state_dict()["batch"]) == (1, 1)
    assert len(list(second)) == 2
    assert (batches.state_dict()["epoch"], batches.state_dict()["batch"]) == (2, 0)


def test_passes_that_begin_at_once_each_get_an_epoch_of_their_own():
    expected, seen, start = epochs(Numbers(), 10, shuffle=True, workers=0, count=24), [], threading.Barrier(4)

    def read():
        start.wait()
        seen.extend([frozen(batches) for _ in range(6)])

    with gl.Batches(Numbers(), 10, shuffle=True, workers=2, backend="threads") as batches:
        threads = [threading.Thread(target=read) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert sorted(seen) == sorted(expected)
        assert (batches.stats().samples, batches.state_dict()["epoch"]) == (2400, 24)


def test_items_beyond_a_wrong_length_are_not_lost():
    class Short:
        def __len__(self):
            return 4

        def __iter__(self):
            return iter(range(9))

    batches = gl.Batches(type("Longer", (Numbers,), {"items": lambda self: Short()})(), 2, workers=0)
    assert (len(batches), flat(batches)) == (2, list(range(9)))


def test_the_state_after_an_error_is_that_of_the_last_batch():
    batches = gl.Batches(Fails(), 10, workers=0)
    with pytest.raises(Refused):
        list(batches)
    assert (batches.state_dict()["epoch"], batches.state_dict()["batch"]) == (0, 5)
