"""Keras' own `fit`, `evaluate` and `predict` get the epochs that a plain loop would, however they read the loader."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from models import IS_OLDEST, StepCounter, classifier, on_tensorflow
from support import Pairs

import genloader as gl

on_jax = pytest.mark.skipif(keras.backend.backend() != "jax", reason="it is about Keras' JAX trainer")
with_xla = pytest.mark.skipif(keras.backend.backend() == "torch", reason="torch does not use XLA")

WAYS = {
    "itself": (lambda loader: loader, {}),
    "mapped": (lambda loader: loader.map(lambda x, y: (x, y)).prefetch(2), {}),
    "class_weight": (lambda loader: loader, {"class_weight": {0: 1, 1: 2}}),
}


def model_that_looks():
    """Keras looks at one batch to build it. On TensorFlow it does so only under a strategy."""
    if keras.backend.backend() != "tensorflow":
        return classifier()
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        return classifier()


def next_epoch_of(loader):
    """Reads that epoch."""
    list(loader)
    return loader.state_dict()["epoch"] - 1


class Places(keras.callbacks.Callback):
    """Keeps the loader's place after each step."""

    def __init__(self, loader):
        super().__init__()
        self.loader, self.places = loader, []

    def on_train_batch_end(self, batch, logs=None):
        state = self.loader.state_dict()
        self.places.append((state["epoch"], state["batch"]))


@pytest.mark.parametrize(("through", "arguments"), WAYS.values(), ids=WAYS)
def test_the_look_at_one_batch_costs_no_epoch(through, arguments):
    with gl.Loader(Pairs(32), 8, workers=1, backend="threads") as loader:
        loader.set_epoch(5)
        model_that_looks().fit(through(loader), epochs=2, verbose=0, shuffle=False, **arguments)
        assert next_epoch_of(loader) == 7


@pytest.mark.parametrize("way", ["itself", "mapped"])
def test_each_validation_is_the_next_epoch(way):
    through, _ = WAYS[way]
    train, validation = gl.Loader(Pairs(16), 8, workers=0), gl.Loader(Pairs(16), 8, workers=0)
    model_that_looks().fit(train, validation_data=through(validation), epochs=3, verbose=0, shuffle=False)
    assert next_epoch_of(validation) == 3


def test_one_loader_may_serve_training_and_validation():
    loader = gl.Loader(Pairs(16), 8, workers=0)
    model_that_looks().fit(loader, validation_data=loader, epochs=2, verbose=0, shuffle=False)
    assert next_epoch_of(loader) == 4


def test_the_look_keeps_a_loaded_state():
    loader = gl.Loader(Pairs(32), 8, workers=0)
    loader.load_state_dict([loader.state_dict() for _ in loader][0])  # noqa: RUF015
    counter = StepCounter()
    model_that_looks().fit(loader.map(lambda x, y: (x, y)), callbacks=[counter], verbose=0, shuffle=False)
    assert counter.steps == [3]


@pytest.mark.parametrize("way", ["mapped", "class_weight"])
def test_an_epoch_that_grows_inside_a_graph_is_not_cut_short(way):
    class Grows(Pairs):
        def generate(self, item, rng):
            yield from [self.sample(item, rng)] * (1 + 3 * rng.epoch)

    (through, arguments), loader = WAYS[way], gl.Loader(Grows(4), 2, workers=0)
    model = model_that_looks()
    model.fit(through(loader), epochs=2, verbose=0, shuffle=False, **arguments)
    assert model.optimizer.iterations >= 2 + 8  # Under a strategy, Keras 3.10 adds an empty step to each epoch.


def test_a_function_mapped_over_a_loader_still_gets_autograph():
    def clipped(x):
        if x > 1:
            x = tf.ones_like(x)
        return x

    loader = gl.Loader(gl.sources.Arrays(np.arange(4)), None, workers=0)
    assert list(loader.take(9).map(clipped).as_numpy_iterator()) == [0, 1, 1, 1]


@on_jax
def test_a_batch_that_jax_reads_ahead_for_an_accelerator_is_not_in_the_state(monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")  # This is all that Keras asks.
    loader = gl.Loader(Pairs(24), 8, workers=0)
    classifier().fit(loader, epochs=2, callbacks=[seen := Places(loader)], verbose=0, shuffle=False)
    assert seen.places == [(epoch, batch) for epoch in (0, 1) for batch in (1, 2, 3)]


@on_jax
def test_an_epoch_of_unknown_length_ends_when_jax_reads_ahead(monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    loader = gl.Loader(Pairs(24).pipe(gl.Filter(lambda x, y: True)), 8, workers=0)
    classifier().fit(loader, callbacks=[seen := Places(loader)], verbose=0, shuffle=False)
    assert seen.places == [(0, 1), (0, 2), (1, 0)]


@on_jax
def test_genloaders_fit_knows_the_trained_batch_when_jax_reads_ahead(monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    loader = gl.Loader(Pairs(24), 8, workers=0)
    gl.fit(classifier(), loader, epochs=2, callbacks=[seen := Places(loader)], verbose=0)
    assert seen.places == [(epoch, batch) for epoch in (0, 1) for batch in (1, 2, 3)]


def texts(longest, **options):
    rows = [np.ones(length, "int32") for length in range(1, longest + 1)]
    return gl.Loader(gl.sources.Arrays(rows, np.zeros(longest, "float32")), **{"batch_size": 1, "workers": 0} | options)


def text_model(**compile_arguments):
    model = keras.Sequential([keras.layers.Embedding(2, 1), keras.layers.GlobalAveragePooling1D()])
    model.compile("sgd", "mse", **compile_arguments)
    return model


def keras_fit(model, data, **arguments):
    model.fit(data, verbose=0, shuffle=False, **arguments)


def genloader_fit(model, data, **arguments):
    gl.fit(model, data, verbose=0, **arguments)


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="torch has no steps_per_execution")
@pytest.mark.parametrize("fit", [keras_fit, genloader_fit])
def test_full_batches_that_are_padded_train_several_steps_at_once(fit):
    model = text_model(steps_per_execution=2)
    fit(model, texts(8, batch_size=2, drop_remainder=True))
    assert model.optimizer.iterations == 4


@with_xla
@pytest.mark.parametrize("run", [keras_fit, genloader_fit, lambda model, data: list(gl.predict(model, data))])
def test_xla_compiling_for_many_shapes_is_told_once(run):
    model, loader = text_model(jit_compile=True), texts(12)
    with pytest.warns(gl.GenloaderWarning, match="pad_to_multiple_of") as warned:
        run(model, loader)
        run(model, loader)
    assert sum(warning.category is gl.GenloaderWarning for warning in warned) == 1


@with_xla
@pytest.mark.parametrize(
    ("jit_compile", "make_data"),
    [
        (False, lambda: texts(12)),
        (True, lambda: texts(3)),
        (True, lambda: texts(12, pad_to_multiple_of=8)),
        (True, lambda: texts(12).map(lambda x, y: (tf.ensure_shape(x[:, :1], (None, 1)), y))),
    ],
    ids=["no XLA", "few shapes", "padded to a multiple", "cut by a map"],
)
def test_nothing_is_said_of_xla_without_a_reason(jit_compile, make_data):
    with warnings.catch_warnings(action="error", category=gl.GenloaderWarning):
        keras_fit(text_model(jit_compile=jit_compile), make_data())


@on_tensorflow
@pytest.mark.skipif(IS_OLDEST, reason="Keras 3.10 reads inside a graph")
def test_the_state_is_exact_after_each_step_of_plain_fit():
    with gl.Loader(Pairs(24), 8, workers=1, backend="threads") as loader:
        classifier().fit(loader, callbacks=[seen := Places(loader)], verbose=0, shuffle=False)
    assert seen.places == [(0, 1), (0, 2), (1, 0)]
