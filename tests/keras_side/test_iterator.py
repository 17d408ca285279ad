"""How TensorFlow and Keras read a loader. These fail if a private name that genloader leans on changes."""

import concurrent.futures
import copy
import itertools
import pickle
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from models import StepCounter, classifier
from support import Does, Draws, Numbers, Pairs, epochs, flat, frozen

import genloader as gl
from genloader.sources import Arrays, FromDataset


def test_an_iterator_has_every_way_of_asking():
    loader = gl.Loader(Numbers(6), 2, workers=0)
    running = iter(loader)
    assert isinstance(running, tf.data.Iterator)
    assert running.element_spec == loader.element_spec
    assert flat([next(running), running.get_next(), running.get_next_as_optional().get_value()]) == list(range(6))
    assert not running.get_next_as_optional().has_value()
    with pytest.raises(tf.errors.OutOfRangeError):
        running.get_next()


def test_an_optional_can_enter_a_graph():
    optional = iter(gl.Loader(Numbers(), 2, workers=0)).get_next_as_optional()
    assert isinstance(optional, tf.experimental.Optional)
    assert flat([tf.function(lambda given: given.get_value())(optional)]) == [0, 1]


@pytest.mark.parametrize("batch_size", [None, 2])
def test_tensors_are_those_of_the_graph(batch_size):
    kinds = "bool", "uint8", "uint64", "float16", "float64", "complex64"
    empty = {"no text": np.empty((3, 0), object), "no numbers": np.empty((3, 0))}
    source = Arrays({kind: np.arange(3).astype(kind) for kind in kinds} | {"text": ["", "é", "a\0"]} | empty)
    loader = gl.Loader(source, batch_size, workers=0)
    for direct, through_graph in zip(list(loader), list(loader.take(9)), strict=True):
        for name, tensor in through_graph.items():
            assert (direct[name].dtype, direct[name].shape) == (tensor.dtype, tensor.shape)
            assert direct[name].device == tensor.device
            np.testing.assert_array_equal(direct[name], tensor)


@pytest.mark.parametrize("options", [{}, {"drop_remainder": True}, {"batch_size": None}, {"steps": 5}, {"workers": 1}])
@pytest.mark.parametrize(
    "source",
    [
        Pairs(30),
        Draws([0, 1, 90]),
        Arrays(["é" * n for n in range(30)], [np.arange(n) for n in range(30)]),
    ],
    ids=["fixed", "generated", "padded"],
)
def test_the_shortcut_and_from_generator_give_the_same_batches(source, options):
    options = {"batch_size": 8, "shuffle": True, "workers": 0} | options
    with gl.Loader(source, **options) as direct, gl.Loader(source, **options) as loader:
        through_the_op = loader.take(-1)
        assert type(iter(through_the_op)) is not type(iter(direct))
        assert [frozen(through_the_op) for _ in range(2)] == [frozen(direct) for _ in range(2)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_pass_goes_on_inside_a_graph(workers):
    loader = gl.Loader(Numbers(40), 4, shuffle=True, workers=workers, backend="threads")
    passed, seen = tf.function(lambda iterator: next(iterator)), []
    for _ in range(2):
        running = iter(loader)
        captured = tf.function(running.get_next)
        seen.append(frozen([next(running), captured(), passed(running), next(running), captured(), *running]))
    assert seen == epochs(Numbers(40), 4, shuffle=True, workers=0, count=2)


@pytest.mark.parametrize("steps", [None, 3])
def test_a_callback_may_peek_before_any_step(steps):
    def trained(peeks):
        model, loader = classifier(), gl.Loader(Pairs(32), 8, shuffle=True, steps=steps, workers=0)
        peek = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: peeks and next(iter(loader)))
        gl.fit(model, loader, epochs=2, verbose=0, callbacks=[peek])
        return [weight.tolist() for weight in model.get_weights()], loader.state_dict()

    assert trained(True) == trained(False)


def test_from_dataset_survives_copying_and_pickling_or_says_why_not():
    source = FromDataset(tf.data.Dataset.range(5).map(lambda n: {"b": n * 2, "a": tf.fill([n], "x")}))
    for twin in copy.deepcopy(source), pickle.loads(pickle.dumps(source)):
        (batch,) = batches = gl.Batches(twin, workers=0)
        assert (batch["b"].tolist(), batch["a"].shape, len(batches)) == ([0, 2, 4, 6, 8], (5, 4), 1)
    in_python = FromDataset(tf.data.Dataset.from_generator(lambda: [1, 2], output_signature=tf.TensorSpec((), "int64")))
    assert flat(gl.Batches(copy.deepcopy(in_python), workers=1)) == [1, 2]
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(in_python)


@pytest.mark.parametrize("workers", [0, 1])
def test_threads_may_share_an_iterator(workers):
    loader = gl.Loader(Does(lambda _: time.sleep(0.002), 20), 1, workers=workers, backend="threads")
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        for _ in range(5):
            assert sorted(itertools.chain(*threads.map(flat, [iter(loader)] * 3))) == list(range(20))


def test_an_iterator_that_a_graph_returns_lives_on():
    @tf.function
    def skipping(iterator):
        next(iterator)
        return iterator

    loader = gl.Loader(Numbers(400), 2, workers=1, backend="threads")
    assert flat(skipping(iter(loader))) == list(range(2, 400))
    begun = iter(loader)
    next(begun)
    begun = skipping(begun)
    assert flat(begun) == list(range(4, 400))


@pytest.mark.parametrize(
    "hidden",
    [lambda loader: tf.data.Dataset.range(1).flat_map(lambda _: loader), lambda loader: (batch for batch in loader)],
    ids=["in a mapped function", "in a generator"],
)
def test_keras_gets_no_empty_epoch_from_a_loader_that_it_cannot_see(hidden):
    loader, counter = gl.Loader(Pairs(), 25, workers=0), StepCounter()
    loader.load_state_dict([loader.state_dict() for _ in loader][-1])
    classifier().fit(hidden(loader), callbacks=[counter], verbose=0, shuffle=False)
    assert counter.steps == [4]
