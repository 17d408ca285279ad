"""gl.predict(trim=True) gives what the model would give each sample alone."""

import keras
import numpy as np
import pytest
from keras import layers

import genloader as gl
from genloader import transforms as T
from genloader.sources import Arrays

RNG = np.random.default_rng(0)
SERIES = [RNG.random((length, 2), "float32") for length in (5, 2, 4, 5, 3, 1)]
SERIES[2][-2:] = 0  # which only looks like padding


def functional(inputs, outputs):
    model = keras.Model(inputs, outputs)
    model.compile(run_eagerly=True)  # as each length would be compiled
    return model


def predicted(model, source, batch_size=3, **options):
    with gl.Batches(source, batch_size, workers=0, **options) as batches:
        return dict(gl.predict(model, batches, trim=True))


def assert_as_alone(model, source, **options):
    found = predicted(model, source, **options)
    alone = dict(gl.predict(model, gl.Batches(source, 1, workers=0)))
    assert found.keys() == alone.keys()
    for item, wanted in alone.items():
        for ours, theirs in zip(keras.tree.flatten(found[item]), keras.tree.flatten(wanted), strict=True):
            assert ours.shape == theirs.shape
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True, "buckets": [3], "pad_to_multiple_of": 4}, {"batch_size": None}]
)
def test_steps_are_cut_and_classes_that_are_as_many_are_not(options):
    steps = keras.Input((None, 2))
    pooled = layers.Dense(5)(keras.ops.sum(steps, axis=1))
    outputs = {"tags": layers.Dense(5)(steps), "class": pooled, "flat": keras.ops.sum(steps, axis=2)}
    assert_as_alone(functional(steps, outputs), Arrays(SERIES, np.arange(6)), **options)


def test_a_stride_is_followed():
    steps = keras.Input((None, 2))
    assert_as_alone(functional(steps, layers.Conv1D(3, 1, strides=2)(steps)), Arrays(SERIES))


def test_each_axis_follows_its_own_input():
    first, second, unused = keras.Input((None, 2), name="b"), keras.Input((None, 2), name="a"), SERIES[1:] + SERIES[:1]
    model = functional([first, second], layers.Dot(2)([first, second]))
    assert_as_alone(model, Arrays({"a": SERIES, "b": SERIES[::-1], "c": unused}))


def test_images_are_cut_on_both_axes():
    images = [RNG.random((*size, 1), "float32") for size in [(4, 2), (2, 4), (3, 3)]]
    pixels = keras.Input((None, None, 1))
    assert_as_alone(functional(pixels, layers.UpSampling2D()(pixels)), Arrays(images))
    with pytest.raises(ValueError, match="joins several padded axes"):
        predicted(functional(pixels, layers.Reshape((-1, 1))(pixels)), Arrays(images))


class Subclassed(keras.Model):
    def call(self, steps):
        return steps * 2, keras.ops.tile(keras.ops.sum(steps, axis=(1, 2))[:, None], (1, 5))


def test_models_that_declare_no_free_axis():
    fixed = keras.Input((8, 2))
    cases = (
        (Subclassed(), {}),
        (keras.Sequential([layers.Dense(5)]), {}),
        (functional(fixed, fixed * 2), {"pad_to_multiple_of": 8}),
    )
    for model, options in cases:
        found = predicted(model, Arrays(SERIES), **options)
        assert [len(keras.tree.flatten(found[item])[0]) for item in range(6)] == list(map(len, SERIES))
    assert predicted(Subclassed(), Arrays(SERIES))[1][1].shape == (5,)


def test_packed_rows_are_taken_apart():
    class OfX(keras.Model):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def call(self, inputs):
            return self.function(inputs["x"])

    found = predicted(OfX(lambda x: x * 2), Arrays({"x": SERIES}), pack=8)
    np.testing.assert_equal(found, {item: series * 2 for item, series in enumerate(SERIES)})
    with pytest.raises(ValueError, match="each of a packed row's steps"):
        predicted(OfX(layers.Flatten()), Arrays({"x": SERIES}), pack=8)


def test_padding_that_a_step_added_is_refused():
    steps = keras.Input((6, 2))
    with pytest.raises(ValueError, match="PadOrTrim"):
        predicted(functional(steps, steps * 2), Arrays(SERIES).pipe(T.PadOrTrim(6)))
