"""gl.predict(combine=) gives one prediction for each item."""

import keras
import numpy as np
import pytest

import genloader as gl
from genloader import transforms as T
from genloader.sources import Arrays, FromGenerator

RNG = np.random.default_rng(0)
IMAGES = [RNG.integers(0, 256, (*size, 3), "uint8") for size in [(19, 23), (8, 8), (5, 30), (3, 2)]]


class Calling(keras.Model):
    def __init__(self, function=lambda x: x):
        super().__init__()
        self.function = function
        self.compile(run_eagerly=True)

    def call(self, x):
        return self.function(x)


def combined(source, combine, model=None, **options):
    with gl.Batches(source, **{"batch_size": 5, "workers": 0, **options}) as batches:
        return list(gl.predict(model or Calling(), batches, combine=combine))


@pytest.mark.parametrize(
    ("overlap", "options"),
    [(0, {"batch_size": None}), (3, {"shuffle": True, "drop_remainder": True}), ((5, 0), {"workers": 1})],
)
def test_stitching_a_model_that_changes_nothing_gives_each_image_back(overlap, options):
    source = Arrays(IMAGES, np.arange(4)).pipe(T.Tiles(8, overlap)).pipe(T.Normalize())
    found = combined(source, "stitch", **options)
    assert [item for item, _ in found] == [0, 1, 2, 3]
    for (_, whole), image in zip(found, IMAGES):
        np.testing.assert_allclose(whole, image / np.float32(255), atol=1e-6, strict=True)


def test_a_step_that_works_in_place_changes_overlapping_tiles_once():
    source = Arrays(np.zeros((1, 1, 6), "float32")).pipe(T.Tiles((1, 4), (0, 2)), gl.Map(lambda x: np.add(x, 1, out=x)))
    assert [whole.tolist() for _, whole in combined(source, "stitch")] == [[[1] * 6]]


def test_every_output_for_a_volume_is_stitched():
    voxels, field = (
        RNG.random((5, 7, 9, 1), "float32"),
        gl.Field((None,) * 3 + (1,), "float32", meta={"kind": "volume"}),
    )
    source = FromGenerator(lambda: [voxels], field).pipe(T.Tiles((4, 4, 4), 1))
    ((_, whole),) = combined(source, "stitch", Calling(lambda x: {"same": x, "twice": 2 * x[..., 0]}))
    np.testing.assert_allclose(whole["same"], voxels, atol=1e-6)
    np.testing.assert_allclose(whole["twice"], 2 * voxels[..., 0], atol=1e-6)


def test_one_tile_fades_into_the_next():
    source = Arrays(np.float32([[[0, 9, 3, 9, 9, 9]]])).pipe(T.Tiles((1, 4), (0, 2)))
    ((_, whole),) = combined(source, "stitch", Calling(lambda x: 0 * x + x[:, :, :1]))
    np.testing.assert_allclose(whole, [[0, 0, 1, 2, 3, 3]])


def test_a_mix_is_stitched_unless_it_weighs_samples():
    sources, steps = [Arrays(IMAGES[:2]), Arrays(IMAGES[2:])], (T.Normalize(), T.Tiles(8))
    assert len(combined(gl.mix(sources).pipe(*steps), "stitch")) == 4
    with pytest.raises(ValueError, match="without weights"):
        combined(gl.mix(sources, [1, 1], unit="sample").pipe(*steps), "stitch")


def refuse_ones(tile):
    if tile.any():
        raise ValueError("A bad tile.")
    return tile


def test_an_image_with_a_skipped_tile_is_left_out_and_listed():
    source = Arrays(np.float32([[[0, 1, 0]], [[0, 0, 0]]])).pipe(T.Tiles(1), gl.Map(refuse_ones))
    batches = gl.Batches(source, workers=0, on_error="skip")
    with pytest.warns(gl.GenloaderWarning, match="Skipped"):
        assert [item for item, _ in gl.predict(Calling(), batches, combine="stitch")] == [1]
    assert [item for item, _ in batches.skipped] == [0]


@pytest.mark.parametrize("items", [[1, 2, 3], [[1], [2], [3]]])
def test_the_mean_is_over_each_items_samples_though_they_are_shuffled(items):
    source = FromGenerator(lambda item: np.arange(4 * np.sum(item)).tolist(), gl.Field((), "float32"), items=items)
    found = sorted(combined(source, "mean", shuffle=True))
    assert found == list(zip(items, [1.5, 3.5, 5.5]))


@pytest.mark.parametrize(
    ("steps", "function", "combine", "message"),
    [
        ([], None, "stitch", "a pipe with Tiles"),
        ([T.Tiles(8), T.RandomFlip()], None, "stitch", "cannot be stitched after RandomFlip"),
        ([T.Tiles(8), gl.Filter(np.any)], None, "stitch", "cannot be stitched after Filter"),
        ([T.Tiles(8)], lambda x: x[:, ::2, ::2], "stitch", "an output for each pixel"),
        ([T.Tiles(8)], lambda x: keras.ops.argmax(x, -1), "stitch", "probabilities"),
        ([T.Tiles(8)], lambda x: keras.ops.argmax(x, -1), "mean", "probabilities"),
        ([], None, "sum", "combine must be one of"),
    ],
)
def test_what_cannot_be_combined_is_refused(steps, function, combine, message):
    with pytest.raises((ValueError, gl.SignatureError), match=message):
        combined(Arrays(IMAGES).pipe(T.Normalize(), *steps), combine, function and Calling(function))
