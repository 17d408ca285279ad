import itertools

import cv2
import numpy as np
import pytest
from runtime.user_code import OpenCVDraws, other_libraries
from support import Numbers, epochs, flat

import genloader as gl


@pytest.mark.slow
def test_torch_opencv_and_numba_draw_alike_however_items_are_suspended():
    pytest.importorskip("torch"), pytest.importorskip("numba")
    source = gl.sources.FromGenerator(other_libraries, gl.Field((3,), "float64"), items=range(3))
    first, second = epochs(source, 7, shuffle=True, shuffle_buffer=64, workers=0, count=2)
    assert first != second
    assert epochs(source, 7, shuffle=True, shuffle_buffer=64, workers=1, memory_limit=40_000) == [first]
    values = np.concatenate(list(gl.Batches(source, workers=0)))
    assert len(set(values[:, 1])) == len(values)


@pytest.mark.parametrize("steps", [(), (gl.transforms.Window(1),)], ids=["samples", "blocks"])
def test_opencv_draws_alike_however_an_item_is_read(steps):
    def read(source, state=None, **options):
        with gl.Batches(source.pipe(*steps) if steps else source, 10, **{"workers": 0} | options) as batches:
            if state:
                batches.load_state_dict(state)
            return flat(batches)

    whole = read(OpenCVDraws())
    per_item = len(whole) // 3
    assert len(np.unique(whole)) == 3 * 700 * 3
    assert read(OpenCVDraws(is_counted=True), memory_limit=10_000) == whole
    assert read(OpenCVDraws(), on_error="skip", workers=1, memory_limit=10_000) == whole
    batches = gl.Batches(OpenCVDraws().pipe(*steps) if steps else OpenCVDraws(), 10, workers=0)
    list(itertools.islice(batches, 100))
    assert read(OpenCVDraws(), batches.state_dict()) == whole[1000:]
    with pytest.warns(UserWarning, match="item 1"):
        rest = read(OpenCVDraws(survivors=400), on_error="skip", workers=1)
    assert rest == whole[: per_item * 11 // 7] + whole[2 * per_item :]


def test_numbas_state_is_saved_whole_and_the_callers_is_left_alone():
    numba, torch = pytest.importorskip("numba"), pytest.importorskip("torch")
    normal, seed = numba.njit(lambda: np.random.normal()), numba.njit(lambda n: np.random.seed(n))

    class Normals(Numbers):
        signature = gl.Field((), "float64")

        def generate(self, item, rng):
            yield from (normal() + torch.rand(()).item() for _ in range(601))

    def callers(loader):
        seed(1), torch.manual_seed(1)
        return [(normal(), torch.rand(()).item()) for _ in zip(range(5), loader)]

    assert epochs(Normals(3), 1, workers=0) == epochs(Normals(3), 1, workers=0, memory_limit=1000)
    assert callers(gl.Batches(Normals(3), 300, workers=0)) == callers(range(5))


def test_the_size_of_numbas_state_is_as_we_copy_it():
    rnd_state_t = pytest.importorskip("numba.cpython.randomimpl").rnd_state_t
    assert str(rnd_state_t) == "{i32, [624 x i32], i32, double, i32}"


def test_the_callers_opencv_draws_follow_from_its_own_seed_however_the_items_are_asked_for():
    def draws(seed, **options):
        cv2.setRNGSeed(seed)
        return [cv2.randu(np.zeros(1), 0, 1).item() for _ in gl.Batches(Numbers(200), 4, workers=0, **options)]

    assert draws(1) == draws(1, memory_limit=256)
    assert len({*draws(1), *draws(2)}) == 100


def test_the_callers_opencv_draws_do_not_run_in_a_circle():
    cv2.setRNGSeed(1)
    with gl.Batches(Numbers(40_000), None, workers=0) as batches:
        assert len({cv2.randu(np.zeros(1), 0, 1).item() for _ in batches}) > 39_990


@pytest.mark.parametrize("engine", ["LatinHypercube", "Sobol", "Halton"])
def test_scipys_quasi_random_engines_take_rng(engine):
    from scipy.stats import qmc

    point = gl.Map(lambda _, rng: getattr(qmc, engine)(2, seed=rng).random(1)[0], gl.Field((2,), "float64"))
    (first,), (again,) = (gl.Batches(Numbers(5).pipe(point), workers=0) for _ in range(2))
    assert np.array_equal(first, again) and len(np.unique(first)) == 10
