"""Steps that learn their arguments from a source, and class weights."""

import numpy as np
import pytest
from support import flat

import genloader as gl
from genloader import transforms as T
from genloader.sources import Arrays

HERE = {"workers": 0}
RNG = np.random.default_rng(0)


def all_of(source):
    return list(gl.Batches(source, None, workers=0))


def adapted(*arrays, **arguments):
    return T.Normalize.adapt(Arrays(*arrays), **HERE, **arguments)


@pytest.mark.parametrize("shape", [(700, 3), (300, 5, 3), (20, 4, 4, 3)])
def test_normalize_learns_each_channel(shape):
    values = RNG.normal([1, -5, 9], [1, 2, 3], shape)
    step = adapted(values)
    np.testing.assert_allclose(step.mean, values.reshape(-1, 3).mean(0))
    np.testing.assert_allclose(step.std, values.reshape(-1, 3).std(0))


def test_the_result_does_not_depend_on_the_workers():
    source = Arrays(RNG.normal(size=(3000, 2)), RNG.integers(0, 9, (3000, 2)))
    here, there = (T.Normalize.adapt(source, workers=workers) for workers in (0, 2))
    assert (here.mean, here.std) == (there.mean, there.std)
    assert T.Lookup.adapt(source, 1, workers=2).vocabulary == T.Lookup.adapt(source, 1, **HERE).vocabulary


@pytest.mark.parametrize("shape", [(1000,), (100, 10, 1)])
def test_a_large_offset_costs_no_accuracy(shape):
    noise = RNG.normal(size=shape)
    np.testing.assert_allclose(adapted(noise + 1e9).std, noise.std(), rtol=1e-6)


def test_bytes_are_scaled_first_and_a_grey_image_has_one_channel():
    images = RNG.integers(0, 256, (30, 8, 8), "uint8")
    step = adapted(images)
    normalized = np.stack(all_of(Arrays(images).pipe(step)))
    assert len(step.mean) == 1
    np.testing.assert_allclose([normalized.mean(), normalized.std()], [0, 1], atol=1e-5)


@pytest.mark.parametrize("steps", [(), (T.PadOrTrim(9),)])
def test_padding_does_not_count(steps):
    source = Arrays([np.float32([4, 0, 8]), np.float32([4])]).pipe(*steps)
    step = T.Normalize.adapt(source, **HERE)
    np.testing.assert_allclose([step.mean, step.std], [[4], [8**0.5]])


@pytest.mark.parametrize("shape", [(4, 2), (2, 2, 2)])
def test_gaps_do_not_count_and_a_constant_is_left_unscaled(shape):
    step = adapted(np.reshape([[1, 0.1], [np.nan, 0.1], [3, 0.1], [np.nan, 0.1]], shape))
    assert (step.mean, step.std) == ([2, 0.1], [1, 1])


@pytest.mark.parametrize(("values", "words"), [([np.nan, np.nan], "no values"), ([1, np.inf], "infinite")])
def test_values_that_have_no_mean_are_refused(values, words):
    with pytest.raises(ValueError, match=words):
        adapted(np.array(values))


def test_an_option_that_would_choose_samples_is_refused():
    with pytest.raises(TypeError, match="no option 'steps'"):
        adapted(np.ones(3), steps=1)


def test_lookup_has_numbers_for_padding_and_the_unknown():
    source = Arrays({"word": ["b", "é", "", "x"], "id": [7, 0, 9, 7]})
    looked_up = source.pipe(T.Lookup(["é", "b"], "word"), T.Lookup([0, 7], "id"))
    (batch,) = gl.Batches(looked_up, workers=0)
    assert {name: column.tolist() for name, column in batch.items()} == {"word": [3, 2, 0, 1], "id": [3, 2, 1, 3]}


SENTENCES = Arrays(["c a b", "b c", "d c"]).pipe(gl.Map(lambda text: text.split(), gl.Field((None,), "string")))


def test_lookup_orders_by_frequency_and_then_by_value():
    step = T.Lookup.adapt(SENTENCES, **HERE)
    assert (step.vocabulary, step.size) == (["c", "b", "a", "d"], 6)
    assert next(iter(gl.Batches(SENTENCES.pipe(step), workers=0))).tolist() == [[2, 4, 3], [3, 2, 0], [5, 2, 0]]


@pytest.mark.parametrize(("limit", "kept"), [({"max_size": 3}, "cba"), ({"min_count": 2}, "cb")])
def test_a_vocabulary_may_be_limited(limit, kept):
    assert T.Lookup.adapt(SENTENCES, **HERE, **limit).vocabulary == list(kept)


def test_the_padding_of_a_batch_is_no_id():
    assert T.Lookup.adapt(Arrays([np.array([5]), np.array([5, 6, 7])]), **HERE).vocabulary == [5, 6, 7]


@pytest.mark.parametrize("vocabulary", ["abc", {"a"}, ["a", 1], ["a", "a"], [""], [0.5]])
def test_a_bad_vocabulary_is_refused(vocabulary):
    with pytest.raises(ValueError, match="vocabulary"):
        T.Lookup(vocabulary)


@pytest.mark.parametrize("values", [[1, 2], [0.5]])
def test_a_field_of_another_kind_than_the_vocabulary_is_refused(values):
    with pytest.raises(gl.SignatureError, match="Lookup needs"):
        Arrays(np.array(values)).pipe(T.Lookup(["1"]))


LABELS = np.array([0, 0, 0, 0, 2, 1])


@pytest.mark.parametrize("labels", [LABELS, LABELS.astype("float32"), np.eye(3)[LABELS], LABELS.reshape(2, 3, 1)])
def test_class_weights_make_the_classes_count_equally(labels):
    assert gl.class_weights(Arrays(np.zeros(len(labels)), labels), **HERE) == {0: 0.5, 1: 2, 2: 2}


@pytest.mark.parametrize(("labels", "words"), [([0.5, 1], "value 0.5"), (np.ones((2, 2)), "several")])
def test_class_weights_refuses_what_is_no_class(labels, words):
    with pytest.raises(ValueError, match=words):
        gl.class_weights(Arrays(np.zeros(2), labels), **HERE)


def test_class_weights_does_not_count_the_zeros_and_ones_of_one_hot_integers():
    with pytest.raises(ValueError, match="make them floats"):
        gl.class_weights(Arrays(LABELS, np.eye(3, dtype="uint8")[LABELS]), **HERE)


def test_class_weights_asks_for_the_field_where_it_cannot_tell():
    table = Arrays({"x": LABELS[::-1] * 0, "y": LABELS})
    with pytest.raises(gl.SignatureError, match="field="):
        gl.class_weights(table, **HERE)
    assert gl.class_weights(table, "y", **HERE)[0] == 0.5


def config_with(**keys):
    sources = {"train": np.float32([1, 3]), "test": np.float32([2, 102])}
    splits = {name: {"source": Arrays(values), **keys.pop(name, {})} for name, values in sources.items()}
    return {"splits": splits, "workers": 0, **keys}


ADAPT = {"type": "normalize", "adapt": "train"}


@pytest.mark.parametrize(
    "keys",
    [
        {"transforms": [ADAPT]},
        {"transforms": [ADAPT, ADAPT]},
        {"test": {"transforms": [ADAPT]}},
        {"train": {"transforms": [ADAPT]}, "test": {"transforms": [gl.Map(abs), ADAPT]}},
    ],
)
def test_a_step_in_a_config_learns_from_one_split_and_serves_all(keys):
    assert flat(gl.Batches.from_config(config_with(**keys), "test")) == [0, 100]


def test_a_step_in_a_config_learns_from_what_the_steps_before_it_give():
    config = config_with(train={"transforms": [gl.Map(lambda x: 2 * x), ADAPT]}, test={"transforms": [ADAPT]})
    assert flat(gl.Batches.from_config(config, "test")) == [-1, 49]


def test_a_config_without_splits_learns_from_all_its_data():
    config = {"source": Arrays(["b", "a", "b"]), "transforms": [{"type": "lookup", "adapt": True, "max_size": 1}]}
    assert flat(gl.Batches.from_config(config, workers=0)) == [2, 1, 2]


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (ADAPT | {"adapt": "trian"}, "no split 'trian'"),
        (ADAPT | {"mean": 1}, "mean"),
        ({"type": "resize", "size": 2, "adapt": "train"}, "adapt"),
    ],
)
def test_a_faulty_adapt_is_named(step, words):
    with pytest.raises(gl.ConfigError, match=words):
        gl.Batches.from_config(config_with(transforms=[step]), "test")


def test_a_square_of_floats_may_be_an_image_or_a_series_and_is_refused():
    with pytest.raises(gl.SignatureError, match="grey image or a series"):
        adapted(np.ones((2, 28, 28)))
    assert len(adapted(np.ones((2, 28, 28, 1))).mean) == 1


def test_an_empty_vocabulary_is_not_learnt():
    with pytest.raises(ValueError, match="min_count=9"):
        T.Lookup.adapt(SENTENCES, min_count=9, **HERE)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_class_weights_are_the_same_after_one_hot_of_a_mask(dtype):
    marked = gl.Map(np.asarray, gl.Field((2, 3), "int64", meta={"kind": "mask"}), field=1)
    source = Arrays([0], [[[0, 0, 0], [1, 1, 2]]]).pipe(marked, T.OneHot(3, dtype=dtype, field=1))
    assert gl.class_weights(source, workers=0) == pytest.approx({0: 2 / 3, 1: 1, 2: 2})


@pytest.mark.parametrize("kind", ["video", "volume"])
def test_the_width_of_a_grey_clip_or_volume_is_not_its_channels(kind):
    marked = gl.Map(np.asarray, gl.Field((2, 3, 4), "float32", meta={"kind": kind}))
    source = Arrays(np.arange(24, dtype="float32").reshape(1, 2, 3, 4)).pipe(marked)
    assert T.Normalize.adapt(source, workers=0).mean == [11.5]
