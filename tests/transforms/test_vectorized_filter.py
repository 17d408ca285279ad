"""`Filter(vectorized=True)`, whose function judges many rows at once."""

import numpy as np
import pytest
from support import INT, flat

import genloader as gl
from genloader.sources import Arrays


def is_even(numbers):
    return numbers % 2 == 0


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("before", [(), (gl.FlatMap(lambda n: range(n % 90), INT),)], ids=["tiles", "one to many"])
def test_a_vectorized_filter_keeps_what_a_plain_one_does(before, workers):
    numbers = Arrays(np.arange(600)).pipe(*before)
    plain, quick = (numbers.pipe(gl.Filter(is_even, vectorized=way), gl.Map(abs)) for way in (False, True))
    assert flat(gl.Batches(quick, workers=workers)) == flat(gl.Batches(plain, workers=0))


def test_a_vectorized_filter_gets_many_rows_at_once():
    sizes = []
    keep_none = gl.Filter(lambda n: sizes.append(len(n)) or n == 99, vectorized=True)
    assert flat(gl.Batches(Arrays(np.arange(100)).pipe(keep_none), workers=0)) == [99]
    assert sizes == [32, 32, 32, 4]


def test_a_row_that_fails_a_vectorized_filter_is_skipped_alone():
    def picky(numbers):
        assert 4 not in numbers
        return is_even(numbers)

    with pytest.warns(gl.GenloaderWarning, match="item 4"):
        batches = gl.Batches(Arrays(np.arange(9)).pipe(gl.Filter(picky, vectorized=True)), on_error="skip", workers=0)
        assert flat(batches) == [0, 2, 6, 8]


def test_a_vectorized_filter_must_give_a_bool_for_each_row():
    with pytest.raises(gl.SignatureError, match="one bool for each"):
        list(gl.Batches(Arrays(np.arange(4)).pipe(gl.Filter(np.any, vectorized=True)), workers=0))
