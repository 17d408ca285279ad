"""With classes that have a PyDataset's methods. tests/keras_side/test_py_dataset.py has Keras' own."""

import itertools
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from sources.foreign_datasets import ROW, Counting, Given, InPlace, Shuffling
from support import INT, epochs, flat, frozen

import genloader as gl
from genloader.sources import FromPyDataset

PAIR = gl.Field((2,), "int64")
WIDE = gl.Field((4096,), "float64"), INT


def orders(source, count=3, **options):
    with gl.Batches(source, 5, **{"workers": 0, **options}) as batches:
        return [flat(batches) for _ in range(count)]


@pytest.mark.parametrize("how", ["np.random", "random", "held", "held Random"])
@pytest.mark.parametrize("options", [{}, {"workers": 3, "backend": "threads"}])
def test_one_that_shuffles_itself_loses_and_repeats_nothing(how, options):
    found = orders(FromPyDataset(Shuffling(how), ROW), 6, **options)
    assert found[0] == list(range(22))
    assert [sorted(order) for order in found] == [found[0]] * 6
    assert len(set(map(tuple, found))) == 6
    assert found == orders(FromPyDataset(Shuffling(how), ROW), 6)


def test_its_own_generator_shuffles_as_it_would_alone_and_the_global_ones_follow_the_seed():
    alone, source = Shuffling("held"), FromPyDataset(Shuffling(), ROW)
    for order in orders(FromPyDataset(alone, ROW)):
        assert order == alone.order.tolist()
        alone.on_epoch_end()
    assert orders(source, seed=1) != orders(source, seed=2) != orders(source, seed=1)


def test_each_hook_runs_once_an_epoch_however_the_epochs_are_reached():
    with gl.Batches(FromPyDataset(Counting(), PAIR), 6, workers=0) as batches:
        assert [flat(batches) for _ in range(3)] == [[[epoch + 1, epoch]] * 6 for epoch in range(3)]
        for epoch in 7, 1, 7, 0:
            batches.set_epoch(epoch)
            assert flat(batches) == [[epoch + 1, epoch]] * 6


def test_the_dataset_itself_is_left_alone():
    for dataset, signature in (Shuffling("held"), ROW), (InPlace(), WIDE):
        dataset.uniform = float  # or the global generator would be in its pickle
        before = pickle.dumps(dataset)
        orders(FromPyDataset(dataset, signature))
        with pytest.raises(gl.SignatureError):
            FromPyDataset(dataset)
        assert pickle.dumps(dataset) == before


def test_no_two_batches_or_seeds_share_their_draws():
    def draws(seed):
        with gl.Batches(FromPyDataset(Shuffling(seed=seed), ROW), 22, workers=0) as batches:
            return np.concatenate([noise for _ in range(2) for _, noise in batches])

    assert len(np.unique(draws(0))) == 44 * 4
    assert not np.isin(draws(0)[:, :3], draws(1)).any()


def test_arrays_that_it_writes_to_keep_their_labels():
    source = FromPyDataset(InPlace(), WIDE)
    options = {"shuffle": True, "shuffle_buffer": 4}
    with gl.Batches(source, 12, workers=0, **options) as batches:
        found = [batch for _ in range(3) for batch in batches]
    for x, y in found:
        assert x[:, 0].astype(int).tolist() == y.tolist()
        assert sorted(y) == list(range(12))
    assert frozen(found) == [batch for epoch in epochs(source, 12, count=3, workers=2, **options) for batch in epoch]


def test_rows_that_it_scales_in_place_are_scaled_once():
    class Scaling:
        num_batches = 2

        def __init__(self):
            self.x = np.ones((4, 4096))

        def __getitem__(self, number):
            batch = self.x[2 * number : 2 * number + 2]
            batch *= 3
            return batch

    assert np.unique(orders(FromPyDataset(Scaling(), WIDE[0]))).tolist() == [3]


def test_a_batch_outlasts_the_next_though_the_dataset_refills_one_buffer():
    class Refilling:
        num_batches = 2

        def __init__(self):
            self.buffer = np.zeros(2, "int64")

        def __getitem__(self, number):
            self.buffer[:] = number
            return (self.buffer,)

    source = FromPyDataset(Refilling(), (INT,))
    waiting = [source.generate(number, gl.Rng()) for number in range(2)]
    assert np.array(list(map(list, waiting))).ravel().tolist() == [0, 0, 1, 1]


def test_an_array_that_someone_else_shuffles_is_refused():
    source = FromPyDataset(dataset := InPlace(), WIDE)
    dataset.on_epoch_end()
    with pytest.raises(ValueError, match="InPlace was changed in place"):
        orders(source, on_error="skip")


def test_large_arrays_that_it_only_reads_are_not_copied():
    dataset = Shuffling()
    dataset.images = np.ones((64, 1 << 17))
    tracemalloc.start()
    orders(FromPyDataset(dataset, ROW))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < dataset.images.nbytes / 4


def test_a_closure_follows_the_copy():
    class Closing(Counting):
        def __init__(self):
            self.read = lambda: self.ended

        def __getitem__(self, number):
            return np.array([[self.read(), self.ended]])

    assert [order[0] for order in orders(FromPyDataset(Closing(), PAIR))] == [[0, 0], [1, 1], [2, 2]]


def test_a_change_of_length_and_a_failing_hook_stop_even_a_loader_that_skips():
    class Growing(Counting):
        def __len__(self):
            return 3 + self.ended

    class Failing(Counting):
        def on_epoch_end(self):
            raise KeyError("no order")

    with pytest.raises(ValueError, match="has 4 batches in epoch 1, but had 3"):
        orders(FromPyDataset(Growing(), PAIR), on_error="skip")
    with pytest.raises(KeyError, match="no order"):
        orders(FromPyDataset(Failing(), PAIR), on_error="skip")


def test_an_endless_one_needs_no_length_but_can_have_no_epochs():
    class Endless:
        num_batches = None

        def __getitem__(self, number):
            return np.array([2 * number, 2 * number + 1])

    assert orders(FromPyDataset(Endless(), INT), 2, steps=1) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]
    with pytest.raises(ValueError, match="is endless"):
        FromPyDataset(type("Both", (Endless, Counting), {})(), INT)


X, Y = np.arange(6).reshape(3, 2), np.arange(3)
RAGGED = gl.Field((None,), "int64")


@pytest.mark.parametrize(
    ("batches", "signature", "last"),
    [
        ([X], PAIR, [4, 5]),
        ([(X,)], (PAIR,), ([4, 5],)),
        ([[X, Y]], (PAIR, INT), ([4, 5], 2)),
        ([([X, Y], Y.tolist())], ((PAIR, INT), INT), (([4, 5], 2), 2)),
        ([([X, X], Y, Y)], ((PAIR, PAIR), INT, INT), (([4, 5], [4, 5]), 2, 2)),
        ([(list(X), Y)], (PAIR, INT), ([4, 5], 2)),
        ([({"a": X, "epoch": None}, Y)], ({"a": PAIR}, INT), ({"a": [4, 5]}, 2)),
        ([(scipy.sparse.csr_array(X), ["a", "b", "é"])], (PAIR, gl.Field((), "string")), ([4, 5], "é".encode())),
        ([([Y, Y[:1], Y[:2]], Y)], (RAGGED, INT), ([0, 1], 2)),
        ([X, X[:0], X[:, :1]], RAGGED, [4]),
    ],
)
def test_the_forms_of_a_batch_and_their_suggested_signatures(batches, signature, last, read):
    with pytest.raises(gl.SignatureError, match="FromPyDataset needs a signature") as caught:
        FromPyDataset(Given(*batches))
    assert eval(str(caught.value).rpartition("signature=")[2]) == signature
    source = FromPyDataset(Given(*batches), signature)
    rows = list(gl.Batches(source, None, workers=0))
    np.testing.assert_equal(rows[-1], last)
    assert len(rows) == len(read(source)) == 3 * len(batches[::2])


@pytest.mark.parametrize("batch", [(X, Y[:2]), (X, Y, Y), X[:2], (X, 3), {"x": X}, None])
def test_a_batch_that_does_not_fit_is_described(batch):
    with pytest.raises(gl.SignatureError, match=r"FromPyDataset, item 0: Each field .* the dataset gave"):
        orders(FromPyDataset(Given(batch), (PAIR, INT)))


def test_other_things_are_refused():
    with pytest.raises(TypeError, match="use FromIndexable"):
        FromPyDataset([1, 2], INT)
    with pytest.raises(TypeError, match=r"Add \(\)"):
        FromPyDataset(Counting, INT)


def test_a_dataset_that_changes_between_epochs_is_cached_only_when_frozen(tmp_path):
    class Early(Shuffling):
        on_epoch_begin = Shuffling.on_epoch_end

    with pytest.raises(ValueError, match="freeze=True"):
        orders(gl.cache(FromPyDataset(Early(), ROW), tmp_path), 2)
    first, second = orders(gl.cache(FromPyDataset(Early(), ROW), tmp_path, freeze=True), 2)
    assert first == second != sorted(first) == list(range(22))


@pytest.mark.filterwarnings("error::genloader.GenloaderWarning")
def test_a_cache_follows_the_dataset(tmp_path):
    class Plain(Given):
        def __init__(self, *batches):
            self.batches = batches

        def __getitem__(self, number):
            return self.batches[number]

    for offset in itertools.chain(range(2), range(2)):
        assert orders(gl.cache(FromPyDataset(Plain(Y + offset), INT), tmp_path), 2) == [list(Y + offset)] * 2


@pytest.mark.parametrize(("kind", "dataset"), [("from_py_dataset", "Shuffling()"), ("from_indexable", "Noisy(22)")])
def test_both_wrappers_work_from_a_config(write, kind, dataset, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    write(f"{kind}_data.py", f"from sources.foreign_datasets import *\ntrain = {dataset}")
    signature = "[{shape: [], dtype: int64}, {shape: [4], dtype: float64}]"
    source = f"{{type: {kind}, dataset: {{import: {kind}_data.train}}, signature: {signature}}}"
    config = write("a.yaml", f"imports: [{kind}_data.py]\nsource: {source}\nworkers: 0")
    assert flat(gl.Batches.from_config(config)) == list(range(22))


def test_splitting_one_that_may_shuffle_itself_is_refused():
    source = FromPyDataset(Shuffling(), ROW).pipe(gl.Map(lambda *row: row))
    for divide in lambda: gl.split(source, {"a": 0.5, "b": 0.5}), lambda: gl.folds(source, 2):
        with pytest.raises(ValueError, match=r"on_epoch_end.*by='position'"):
            divide()
