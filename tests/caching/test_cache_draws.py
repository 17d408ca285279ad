"""What is cached draws only if it is frozen; what follows draws as if nothing were cached."""

import random
import re
import sys
import time

import cv2
import numpy as np
import pytest

import genloader as gl
from genloader.caching import cache

HELD = np.random.default_rng(0)
DRAWS = {
    "rng": lambda rng: rng.random(),
    "np.random": lambda rng: np.random.normal(),
    "random": lambda rng: random.gauss(0, 1),
    "OpenCV": lambda rng: cv2.randu(np.zeros(1), 0, 1).item(),
    "held": lambda rng: HELD.random(),
    "none": lambda rng: 0.5,
}


class Draws(gl.Source):
    signature = gl.Field((), "float64")

    def __init__(self, how):
        self.how = how

    def items(self):
        return range(2)

    def generate(self, item, rng):
        for _ in range(3):
            time.sleep(0.003)  # so that the samples are not all computed in one go
            yield DRAWS[self.how](rng)


def with_draws(x, rng):
    return [x, *(DRAWS[how](rng) for how in ("rng", "np.random", "random"))]


def jitter(x, rng):
    return x + rng.random()


AFTER = gl.Map(with_draws, gl.Field((4,), "float64"))


def epoch(source, number=0):
    with gl.Batches(source, batch_size=None, workers=0) as samples:
        samples.set_epoch(number)
        return np.array(list(samples))


@pytest.mark.parametrize("how", DRAWS)
def test_later_steps_draw_afresh_and_the_same_cold_or_warm(tmp_path, how):
    source = cache(Draws(how), tmp_path / "a", freeze=True).pipe(AFTER)
    cold, warm, second = epoch(source), epoch(source), epoch(source, 1)
    np.testing.assert_array_equal(cold, warm)
    np.testing.assert_array_equal(cold[:, 1:], epoch(Draws("none").pipe(AFTER))[:, 1:])
    np.testing.assert_array_equal(cold[:, 0], second[:, 0])
    assert (cold[:, 1:] != second[:, 1:]).all()
    assert len(set(cold[:, 0])) == (1 if how == "none" else 6)
    first_computed_in_the_second_epoch = epoch(cache(Draws(how), tmp_path / "b", freeze=True).pipe(AFTER), 1)
    np.testing.assert_array_equal(first_computed_in_the_second_epoch, second)


@pytest.mark.parametrize(
    ("source", "culprit"),
    [
        (Draws("rng"), "Draws"),
        (Draws("np.random"), "Draws"),
        (Draws("OpenCV"), "Draws"),
        (Draws("held"), "Draws"),
        (Draws("random").pipe(gl.Map(abs)), "Draws or its pipe"),
        (Draws("none").pipe(gl.Map(abs), gl.Map(jitter)), "Map(jitter)"),
    ],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_caching_random_draws_is_refused_and_never_skipped(tmp_path, source, culprit, workers):
    with pytest.raises(ValueError, match=rf"^{re.escape(culprit)} draws random numbers.*freeze=True"):
        list(gl.Batches(cache(source, tmp_path), workers=workers, on_error="skip"))
    assert not list(tmp_path.rglob("*.pack"))


def test_an_unseeded_generator_shows_when_an_entry_is_first_read(tmp_path):
    source = Draws("none").pipe(gl.Map(lambda x: np.random.default_rng().random()))
    epoch(cache(source, tmp_path))
    with pytest.raises(ValueError, match=r"gives other samples each time.*freeze=True"):
        epoch(cache(source, tmp_path))
    frozen = cache(source, tmp_path, freeze=True)
    assert np.array_equal(epoch(frozen), epoch(frozen))


def test_taking_rng_or_reading_a_state_is_no_draw(tmp_path):
    source = Draws("none").pipe(gl.Map(lambda x, rng: x * bool(np.random.get_state())))
    assert len(next(iter(gl.Batches(cache(source, tmp_path).pipe(AFTER), workers=1)))) == 6


class ImportsLate(gl.Source):
    signature = gl.Field((), "float64")

    def __init__(self, order):
        self.order = order

    def items(self):
        return self.order

    def generate(self, item, rng):
        if item == 30:
            __import__("cv2")
        yield sys.modules["cv2"].randu(np.zeros(1), 0, 1).item() if item > 30 else 0.0


def test_frozen_draws_are_seeded_in_the_request_that_imports_their_library(tmp_path):
    def drawn(order, folder):
        source = cache(ImportsLate(order), tmp_path / folder, freeze=True)
        return dict(zip(order, gl.Batches(source, batch_size=None, workers=1)))

    assert drawn([*range(60)], "a") == drawn([30, *range(59, 30, -1), *range(30)], "b")


def test_torch_draws_by_the_item_alone_and_leaves_later_steps_theirs(tmp_path):
    torch = pytest.importorskip("torch")
    draw = gl.Map(lambda x: torch.rand(()).item())
    after = gl.Map(lambda x: [x, torch.rand(()).item()], gl.Field((2,), "float64"))
    with pytest.raises(ValueError, match="Draws or its pipe draws"):
        epoch(cache(Draws("none").pipe(draw), tmp_path))
    cold, warm, later = (
        epoch(cache(Draws("none").pipe(draw), tmp_path / name, freeze=True).pipe(after), number)
        for name, number in (("a", 0), ("a", 0), ("b", 1))
    )
    np.testing.assert_array_equal(cold, warm)
    np.testing.assert_array_equal(cold[:, 0], later[:, 0])
    assert len(set(cold[:, 0])) == 6


@pytest.mark.parametrize("vectorized", [False, True])
def test_reading_the_epoch_is_refused_and_gives_zero_if_frozen(tmp_path, vectorized):
    step = gl.Map(
        (lambda x, rngs: x + rngs.epoch) if vectorized else (lambda x, rng: x + rng.epoch), vectorized=vectorized
    )
    with pytest.raises(ValueError, match=r"Map\(<lambda>\) reads rng.epoch, but it is cached"):
        epoch(cache(Draws("none").pipe(step), tmp_path))
    assert epoch(cache(Draws("none").pipe(step), tmp_path, freeze=True), 5).tolist() == [0.5] * 6


def test_later_opencv_draws_are_the_same_whether_an_item_is_computed_or_read(tmp_path):
    source = cache(Draws("OpenCV"), tmp_path, freeze=True).pipe(gl.Map(lambda x, rng: x + DRAWS["OpenCV"](rng)))
    (computed,), (read,) = (gl.Batches(source, workers=0) for _ in range(2))
    assert np.array_equal(computed, read)


@pytest.mark.filterwarnings("ignore:Skipped ")
def test_a_failed_record_is_reported_in_every_run(tmp_path):
    source = cache(Draws("none").pipe(gl.FlatMap(lambda x: [gl.Failed(OSError()), x])), tmp_path)
    for _ in range(2):
        batches = gl.Batches(source, on_error="skip", workers=0)
        assert (len(next(iter(batches))), len(batches.skipped)) == (6, 6)
    with pytest.raises(OSError):
        list(gl.Batches(source, workers=0))
