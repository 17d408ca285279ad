"""A step may change its input in place, and no other sample or later epoch sees that."""

import cv2
import numpy as np
import pytest
from support import BACK_ENDS, INT, epochs

import genloader as gl
from genloader import transforms as T
from genloader.pipeline.own_arrays import COPIED_BYTES

SMALL, LARGE = 4, COPIED_BYTES // 4 + 1
TABLE = np.eye(3, dtype="float32")


class Held(gl.Source):
    """Gives the very arrays that it keeps, in a sample of any form."""

    def __init__(self, length, form=lambda x, y: (x, y)):
        self.rows, self.form = [np.full(length, row, "float32") for row in range(3)], form
        self.signature = form(gl.Field((length,), "float32"), INT)

    def items(self):
        return range(3)

    def sample(self, item, rng):
        return self.form(self.rows[item], item)


def add_one(x):
    x += 1
    return x


def add_to_first(x, y):
    return add_one(x), y


def add_and_yield(x, y):
    yield add_one(x), y


class AddOne(gl.Transform):
    def output_signature(self, signature):
        self.slot = gl.Slot.find(signature)
        return signature

    def apply(self, sample, rng):
        add_one(self.slot.get(sample))
        return sample


def with_opencv(x):
    return cv2.add(x, np.ones_like(x), dst=x).reshape(-1)


STEPS = {
    "Map": gl.Map(add_to_first),
    "Map of a field": gl.Map(add_one, field=0),
    "OpenCV": gl.Map(with_opencv, field=0),
    "FlatMap": gl.FlatMap(add_and_yield),
    "Filter": gl.Filter(lambda x, y: add_one(x) is x),
    "class": AddOne(),
}
PURE = gl.Map(lambda x: x + 1, field=0)


@pytest.mark.parametrize("length", [SMALL, LARGE])
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_every_epoch_starts_from_the_sources_own_values(step, length):
    source = Held(length)
    assert epochs(source.pipe(step, step), count=2, workers=0) == epochs(source.pipe(PURE, PURE), count=2, workers=0)
    assert [row.max() for row in source.rows] == [0, 1, 2]


@pytest.mark.parametrize("length", [SMALL, LARGE])
@pytest.mark.parametrize("options", BACK_ENDS.values(), ids=BACK_ENDS)
def test_it_holds_on_every_back_end(options, length):
    assert epochs(Held(length).pipe(AddOne()), count=4, **options) == epochs(Held(length).pipe(PURE), workers=0) * 4


@pytest.mark.parametrize("form", [lambda x, y: x, lambda x, y: {"x": x, "y": y}, lambda x, y: ({"x": x}, y)])
def test_it_holds_for_every_form_of_sample(form):
    first, second = epochs(Held(SMALL, form).pipe(AddOne(), gl.Map(first_array, gl.Field((4,), "float32"))), count=2)
    assert first == second == epochs(Held(SMALL, lambda x, y: x).pipe(PURE), workers=0)[0]


def first_array(part, *_):
    return part["x"] if isinstance(part, dict) else part


def test_overlapping_windows_do_not_share_a_change():
    windows = gl.sources.Arrays(np.zeros((1, 6), "float32")).pipe(T.Window(4, 1), gl.Map(add_one))
    assert next(iter(gl.Batches(windows, workers=0))).tolist() == [[1] * 4] * 3


def test_an_array_that_an_earlier_step_keeps_stays_as_it_is():
    one_hot = gl.Map(lambda x, y: TABLE[y], gl.Field((3,), "float32"))
    np.testing.assert_array_equal(*gl.Batches(Held(SMALL).pipe(one_hot, gl.Map(add_one)), workers=0), np.eye(3) + 1)
    np.testing.assert_array_equal(TABLE, np.eye(3))


def test_a_large_array_is_not_copied_for_a_step_that_only_reads_it():
    source = Held(LARGE)
    is_shared = gl.Map(lambda x, y: np.shares_memory(x, source.rows[y]), gl.Field((), "bool"))
    assert source.pipe(is_shared).sample(1, gl.Rng())


def add_noise(x, y, rng):
    x += np.float32(rng.random())
    return x, y


@pytest.mark.parametrize("step", [gl.Map(add_noise), gl.FlatMap(lambda x, y, rng: [add_noise(x, y, rng)])])
def test_a_step_that_is_called_again_draws_the_same_numbers(step):
    small, large = (next(iter(gl.Batches(Held(length).pipe(step), workers=0)))[0] for length in (SMALL, LARGE))
    np.testing.assert_array_equal(large[:, :SMALL], small)


def test_a_large_array_cannot_be_changed_after_the_first_yield():
    def late(x, y):
        yield x, y
        yield add_one(x), y

    with pytest.raises(ValueError, match=r"(?s)read-only.*x = x\.copy\(\)"):
        epochs(Held(LARGE).pipe(gl.FlatMap(late)), workers=0)


def test_another_error_for_a_large_array_comes_as_it_is():
    with pytest.raises(ZeroDivisionError) as raised:
        epochs(Held(LARGE).pipe(gl.Map(lambda x, y: 1 / 0)), workers=0)
    assert raised.value.__context__ is None
