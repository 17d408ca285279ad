"""RandomCrop, and the ways in which Resize keeps an image's shape."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transforms.piping import Given, after, noise, quick, run

import genloader as gl
from genloader import transforms as T

SIDES = st.tuples(st.integers(1, 40), st.integers(1, 40))
SCENE = (
    gl.Field((None, None, 3), "uint8"),
    gl.Field((None, None), "int32", 255, meta={"kind": "mask"}),
    gl.Field((None, 4), "float32", -1, meta={"kind": "boxes"}),
    gl.Field((None, 2), "float32", -1, meta={"kind": "keypoints"}),
)


def scene(height, width):
    """The mask numbers the pixels from 1000, and the one box is the whole image."""
    mask = 1000 + np.arange(height * width, dtype="int32").reshape(height, width)
    return noise(height, width, 3) | 1, mask, np.float32([[0, 0, width, height]]), np.float32([[0, 0]])


def extent(is_image):
    rows, columns = np.nonzero(is_image)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else [-1] * 4


@quick
@given(SIDES, SIDES, st.tuples(st.integers(0, 9), st.integers(0, 9)), st.integers(0, 99))
def test_a_random_crop_is_a_window_on_the_padded_scene(shape, size, padding, seed):
    before = scene(*shape)
    image, mask, boxes, ((x, y),) = run(before, T.RandomCrop(size, padding), signature=SCENE, seed=seed)
    top, left = 50 - int(y), 50 - int(x)
    window = slice(top, top + size[0]), slice(left, left + size[1])
    np.testing.assert_array_equal(image, np.pad(before[0], [(50, 50), (50, 50), (0, 0)])[window])
    np.testing.assert_array_equal(mask, np.pad(before[1], 50, constant_values=255)[window])
    assert boxes.tolist() == [extent(mask != 255)]


@pytest.mark.parametrize(
    ("side", "size", "padding", "corners"),
    [(5, 3, 0, {-2, -1, 0}), (3, 3, 1, {-1, 0, 1}), (2, 5, 0, {0, 1, 2, 3}), (2, 5, 1, {1, 2}), (3, 3, 0, {0})],
)
def test_a_random_crop_reaches_every_place(side, size, padding, corners):
    source = Given(SCENE, scene(side, side)).pipe(T.RandomCrop(size, padding))
    found = {tuple(source.sample(0, gl.Rng(seed))[3][0]) for seed in range(150)}
    assert found == {(x, y) for x in corners for y in corners}


@quick
@given(SIDES, SIDES)
def test_padding_to_the_aspect_ratio_keeps_the_whole_scene_in_the_middle(shape, size):
    image, mask, boxes, _ = run(scene(*shape), T.Resize(size, pad_to_aspect_ratio=True), signature=SCENE)
    left, top, right, bottom = extent(mask != 255)
    assert image.shape == (*size, 3)
    assert (image.any(axis=2) == (mask != 255)).all()
    np.testing.assert_allclose(boxes, [[left, top, right, bottom]], atol=1e-4)
    assert (top, left) == ((size[0] - bottom + top) // 2, (size[1] - right + left) // 2)
    zoom = min(np.divide(size, shape))
    np.testing.assert_allclose([bottom - top, right - left], np.maximum(1, np.multiply(shape, zoom)), atol=0.501)


@quick
@given(SIDES, st.integers(1, 30))
def test_keeping_the_aspect_ratio_sets_the_shorter_side(shape, side):
    resize = T.Resize(side, keep_aspect_ratio=True)
    image, mask, boxes, _ = run(scene(*shape), resize, signature=SCENE)
    assert min(mask.shape) == side
    assert 0 <= side * max(shape) / min(shape) - max(mask.shape) < 1
    np.testing.assert_allclose(boxes, [[0, 0, *mask.shape[::-1]]], rtol=1e-6)
    assert after(gl.Field((*shape, 3), "uint8"), resize).shape == image.shape
    assert after(gl.Field((shape[0], None), "uint8"), resize).shape == (None, None)


@pytest.mark.parametrize(
    "make", [lambda **o: T.RandomCrop(8, **o), lambda **o: T.Resize(8, pad_to_aspect_ratio=True, **o)]
)
def test_the_image_is_padded_with_its_fields_pad_or_with_fill(make):
    image = np.ones((2, 8), "uint8")
    assert set(run(image, make(), signature=gl.Field((2, 8), "uint8", 9)).flat) == {1, 9}
    filled, mask = run((image, image), make(fill=114, mask=1))
    assert (set(filled.flat), set(mask.flat)) == ({1, 114}, {0, 1})
    with pytest.raises(gl.SignatureError, match="fill=300"):
        run(image, make(fill=300))


def test_bad_arguments():
    with pytest.raises(ValueError, match="only one of"):
        T.Resize(4, crop_to_aspect_ratio=True, pad_to_aspect_ratio=True)
    with pytest.raises(ValueError, match="one number"):
        T.Resize((4, 6), keep_aspect_ratio=True)
    with pytest.raises(ValueError, match="padding must be"):
        T.RandomCrop(4, -1)


def smooth(height, width):
    y, x = np.mgrid[:height, :width]
    return np.dstack([1 + y / height, 1 + x / width, np.ones_like(x)]).astype("float32")


@pytest.mark.parametrize(("shape", "size"), [((40, 80), (32, 32)), ((90, 30), (60, 48)), ((75, 100), (64, 64))])
def test_padding_agrees_with_keras(shape, size):
    import keras

    image, boxes = smooth(*shape), np.float32([[4, 6, 20, 30]])
    layer = keras.layers.Resizing(*size, pad_to_aspect_ratio=True, bounding_box_format="xyxy")
    theirs = layer({"images": image[None], "bounding_boxes": {"boxes": boxes[None], "labels": np.zeros((1, 1))}})
    ours = run((image, boxes), T.Resize(size, pad_to_aspect_ratio=True, boxes=1))
    np.testing.assert_allclose(ours[1], theirs["bounding_boxes"]["boxes"][0], atol=0.01)
    # Keras pads first, and so blends the edge with the padding.
    assert (np.abs(ours[0] - np.asarray(theirs["images"][0])).max(axis=2) < 0.02).mean() > 0.95


@pytest.mark.slow
def test_the_geometry_agrees_with_torchvision():
    torchvision = pytest.importorskip("torchvision")
    import torch
    from torchvision.transforms.v2 import functional

    def theirs(before, change):
        image, mask, boxes, _ = map(torch.from_numpy, before)
        kinds = torchvision.tv_tensors
        boxes = kinds.BoundingBoxes(boxes, format="XYXY", canvas_size=mask.shape)
        return change(kinds.Image(image.permute(2, 0, 1))).permute(1, 2, 0), change(kinds.Mask(mask)), change(boxes)

    for seed, shape in enumerate([(37, 50), (61, 23), (9, 14), (30, 30)]):
        before = (*scene(*shape)[:2], np.float32([[2, 1, 13, 8]]), np.float32([[0, 0]]))
        image, _, boxes, _ = run(before, T.Resize(17, keep_aspect_ratio=True), signature=SCENE)
        wanted = theirs(before, lambda part: functional.resize(part, [17], antialias=False))
        np.testing.assert_allclose(image, wanted[0].int(), atol=1)
        np.testing.assert_allclose(boxes, wanted[2], atol=1e-4)

        image, mask, boxes, ((x, y),) = run(before, T.RandomCrop(28, 3), signature=SCENE, seed=seed)
        wanted = theirs(before, lambda part, x=x, y=y: functional.crop(part, -int(y), -int(x), 28, 28))
        np.testing.assert_array_equal(image, wanted[0])
        np.testing.assert_array_equal(np.where(mask == 255, 0, mask), wanted[1])
        has_area = (wanted[2][0, 2:] > wanted[2][0, :2]).all()
        np.testing.assert_array_equal(boxes, wanted[2] if has_area else [[-1] * 4])
