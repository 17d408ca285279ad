"""What a user sees and tries in a notebook."""

import numpy as np
import pandas as pd
import pytest
from support import Numbers, Takes, flat

import genloader as gl
from genloader import transforms as T
from genloader.sources import Arrays

IMAGE = np.arange(8 * 8 * 3, dtype="uint8").reshape(8, 8, 3)


@pytest.mark.parametrize(
    ("step", "text"),
    [
        (T.Normalize(), "Normalize()"),
        (T.RandomFlip(p=0.2), "RandomFlip(p=0.2)"),
        (gl.Map(abs, field="x"), "Map(fn=abs, field='x')"),
        (T.Lookup(list(range(99))), "Lookup(vocabulary=[0, 1, 2, 3, 4, 5, ...])"),
    ],
)
def test_a_step_shows_the_arguments_that_were_given(step, text):
    assert repr(step) == text


def test_a_source_shows_its_steps_size_and_signature():
    source = Arrays(np.zeros((1200, 2))).pipe(T.Normalize())
    assert repr(source) == "<Arrays | Normalize(): 1,200 items, signature Field((2,), 'float32')>"


def test_showing_a_source_does_not_list_its_items():
    class Slow(Takes):
        def items(self):
            pytest.fail("the items were listed")

    assert repr(Slow()).startswith("<Slow: signature ")
    assert f"4 classes {list(Takes.class_names)}" in repr(Slow())


def test_a_source_that_is_not_complete_can_be_shown():
    assert repr(gl.Source()) == "<Source>"


@pytest.mark.parametrize("kind", [gl.Batches, gl.Loader])
def test_a_loader_shows_its_length_and_has_the_classes(kind):
    loader = kind(Takes(), 64, workers=0)
    assert repr(loader).startswith(f"<{kind.__name__} of Takes: 4 batches of 64, signature ")
    assert loader.class_names == Takes.class_names
    assert not hasattr(kind(Numbers(), workers=0), "class_names")


@pytest.mark.parametrize(
    ("step", "sample"),
    [
        *((step, IMAGE) for step in (T.Resize(4), T.CenterCrop(4), T.Normalize(), T.RandomFlip(p=1))),
        (T.PadOrTrim(4), np.ones(9, "float32")),
        (T.MFCC(sample_rate=8000), np.ones(900, "float32")),
        (T.OneHot("ACGT"), "GAT"),
        (T.Lookup(["a"]), "a"),
    ],
    ids=repr,
)
def test_a_step_gives_by_hand_what_it_gives_in_a_pipe(step, sample):
    called, applied = step(sample), step.apply(sample, np.random.default_rng(0))
    (piped,) = gl.Batches(Arrays([sample]).pipe(step), None, workers=0)
    np.testing.assert_array_equal(called, piped)
    np.testing.assert_array_equal(applied, piped)


def test_a_random_step_takes_a_seed_and_any_size_of_image():
    crop = T.RandomResizedCrop(3)
    np.testing.assert_array_equal(crop(IMAGE, 1), crop(IMAGE, 1))
    assert crop((IMAGE[:5, :, 0], 7))[0].shape == (3, 3)


def test_a_step_that_gives_several_samples_returns_a_list():
    assert [window.tolist() for window in T.Window(2)(np.arange(4))] == [[0, 1], [2, 3]]


def test_a_step_is_no_function_for_map():
    with pytest.raises(TypeError, match="is a step"):
        gl.Map(T.Resize(4))


def test_a_table_with_text_gives_dicts():
    table = pd.DataFrame({"age": [30, 40], "city": pd.Categorical(["Oslo", "Rome"]), "name": ["a", "b"]})
    assert next(iter(gl.Batches(Arrays(table), None, workers=0))) == {"age": 30, "city": b"Oslo", "name": b"a"}


def test_fill_stores_every_item(tmp_path):
    computed = []
    cached = gl.cache(Numbers(5).pipe(gl.Map(lambda n: computed.append(n) or n)), tmp_path).fill(workers=0)
    assert computed == [0, 1, 2, 3, 4]
    assert flat(gl.Batches(cached, workers=0)) == [0, 1, 2, 3, 4]
    assert computed[5:] == [0]  # the check


def test_a_loader_in_the_place_of_a_source_is_told_to_give_its_source():
    with pytest.raises(TypeError, match=r"got a loader.*loader\.source"):
        gl.class_weights(gl.Batches(Arrays(np.zeros(4), np.arange(4))))


def test_a_name_in_the_place_of_the_labels_of_arrays_is_told_to_give_the_values():
    with pytest.raises(ValueError, match=r"only row numbers.*stratify=labels"):
        gl.split(Arrays({"x": np.zeros(4), "label": np.arange(4) % 2}), {"a": 0.5, "b": 0.5}, stratify="label")
