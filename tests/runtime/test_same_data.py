import random

import numpy as np
import pytest
from runtime.user_code import Reuses
from support import INT, Draws, Numbers, epochs, flat

import genloader as gl

COUNTS = [0, 1, 900, 3, 1, 0, 2500, 40, 1, 1, 70] * 2


@pytest.mark.parametrize("shuffle", [pytest.param(False, marks=pytest.mark.slow), True])
def test_any_number_of_workers_gives_the_same_bytes(shuffle, transport):
    expected = epochs(Draws(COUNTS), 16, shuffle=shuffle, workers=0, count=2)
    assert expected[0] != expected[1]
    for workers in 1, 3:
        assert epochs(Draws(COUNTS), 16, shuffle=shuffle, workers=workers, count=2) == expected


@pytest.mark.slow
def test_the_memory_limit_does_not_change_the_data():
    expected = epochs(Draws(COUNTS), 16, shuffle=True, workers=0)
    assert epochs(Draws(COUNTS), 16, shuffle=True, workers=2, memory_limit=30_000) == expected


def test_unshuffled_order_is_that_of_the_nested_loop():
    assert flat(gl.Batches(Draws(COUNTS), 7, workers=2)) == [
        item * 10_000 + k for item, count in enumerate(COUNTS) for k in range(count)
    ]


def test_opencv_and_functions_imported_from_random_are_seeded():
    import cv2

    uniform, rand = random.random, np.random.rand

    class Noise(Numbers):
        signature = gl.Field((3,), "float64")

        def sample(self, item, rng):
            return uniform(), rand(), cv2.randu(np.zeros(1), 0, 1).item()

    assert epochs(Noise(), workers=2) == epochs(Noise(), workers=0)


def test_the_callers_random_state_is_left_alone():
    np.random.seed(1)
    random.seed(1)
    seen = [(np.random.rand(), random.random()) for _ in gl.Batches(Draws([500, 500]), 100, workers=0)]
    np.random.seed(1)
    random.seed(1)
    assert seen == [(np.random.rand(), random.random()) for _ in range(10)]


@pytest.mark.parametrize("workers", [0, 2])
def test_kept_batches_never_change_though_the_generator_reuses_its_buffer(workers, transport):
    with gl.Batches(Reuses(), 4, workers=workers, memory_limit=8 << 20) as batches:
        kept = [batch for _ in range(2) for batch in batches]
    for column in zip(*kept):
        assert (np.concatenate(column) == np.tile(np.arange(300), 2)[:, None]).all()


def test_a_batch_may_be_written_to():
    for x, y in gl.Batches(Reuses(), 4, workers=1):
        assert x.min() >= 0
        x[:] = y[:] = -1


def test_threads_give_the_same_data_and_need_no_pickling():
    import threading

    class Local(gl.Source):
        signature = INT, gl.Field((), "float64")
        lock = threading.Lock()

        def setup(self):
            self.thread = threading.get_ident()

        def items(self):
            return range(60)

        def generate(self, item, rng):
            assert self.thread == threading.get_ident()
            yield from ((item, rng.random()) for _ in range(item * 10))

    source = Local().pipe(gl.Map(lambda a, b, rng: (a, b + rng.random())))
    assert epochs(source, shuffle=True, workers=3, backend="threads") == epochs(source, shuffle=True, workers=0)


@pytest.mark.parametrize("options", [{"workers": 1}, {"workers": 3}, {"workers": 2, "memory_limit": 20_000}])
def test_unshuffled_items_may_share_a_handle_that_setup_opened(options):
    counts = [1, 1, 5000, 2, 0, 700, 1, 1, 1, 1, 3000, 1] * 3

    class Seeks(Draws):
        signature = INT

        def generate(self, item, rng):
            self.position = item * 10_000
            for _ in range(counts[item]):
                self.position += 1
                yield self.position - 1

    with gl.Batches(Seeks(counts), **options) as batches:
        assert flat(batches) == flat(batches) == flat(gl.Batches(Draws(counts), workers=0))


def test_on_threads_a_piped_method_sees_what_setup_made():
    class Scales(Numbers):
        def setup(self):
            self.factor = 2

        def scale(self, n):
            return n * self.factor

    source = Scales(3)
    assert flat(gl.Batches(source.pipe(gl.Map(source.scale)), workers=2, backend="threads")) == [0, 2, 4]
