import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transforms.piping import after, noise, quick, run

import genloader as gl
from genloader import transforms as T

COMPANIONS = {"mask": 1, "boxes": 2, "keypoints": 3}
MOVES = [
    lambda **named: T.Resize((50, 130), **named),
    lambda **named: T.Resize(70, crop_to_aspect_ratio=True, interpolation="area", **named),
    lambda **named: T.CenterCrop((50, 61), **named),
    lambda **named: T.RandomResizedCrop((96, 64), scale=(0.6, 1), **named),
    lambda **named: T.RandomFlip(p=1, **named),
    lambda **named: T.RandomFlip("vertical", **named),
    lambda **named: T.RandomRotation(180, **named),
    lambda **named: T.RandomAffine(30, translate=0.1, scale=(0.8, 1.2), shear=15, **named),
]


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("mask_dtype", ["uint8", "int64"])
@pytest.mark.parametrize("seed", range(4))
def test_mask_box_and_keypoint_follow_the_image(move, mask_dtype, seed):
    image = np.zeros((80, 100, 3), "uint8")
    image[28:43, 36:57] = 255
    mask = np.where(image[..., 0], 9, 3).astype(mask_dtype)
    sample = image, mask, np.array([[36, 28, 57, 43, 7]]), np.array([[46, 35, 2]])
    image, mask, (box,), (point,) = run(sample, move(**COMPANIONS), seed=seed)
    bright = image[..., 0] > 127
    rows, columns = np.nonzero(mask == 9)
    assert set(np.unique(mask)) == {3, 9}
    assert (bright != (mask == 9)).sum() <= 0.08 * bright.sum()
    np.testing.assert_allclose(box, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1, 7], atol=1.5)
    centre = [(axis * image[..., 0]).sum() / image[..., 0].sum() for axis in np.indices(bright.shape)[::-1]]
    np.testing.assert_allclose(point, [*centre, 2], atol=0.15)


@quick
@given(
    st.tuples(st.integers(1, 20), st.integers(1, 20)),
    st.sampled_from([(), (1,), (3,), (5,), (9,)]),
    st.sampled_from(["uint8", "uint16", "int16", "float32", "float64"]),
    st.sampled_from(["bool", "uint8", "int32", "int64", "float16"]),
    st.sampled_from([move for move in MOVES if not isinstance(move(), T.CenterCrop)]),
    st.integers(0, 99),
)
def test_any_image_keeps_its_type_and_its_mask_gains_no_value(size, channels, dtype, mask_dtype, move, seed):
    image = noise(*size, *channels, dtype=dtype)
    mask = (noise(*size, *channels) % 3 * 50 + 1).astype(mask_dtype)
    moved, moved_mask = run((image, mask), move(mask=1), seed=seed)
    assert (moved.dtype, moved.shape[2:], moved_mask.shape) == (image.dtype, channels, moved.shape)
    assert set(moved_mask.flat) <= set(mask.flat)


@pytest.mark.parametrize("method", ["linear", "area", "cubic"])
def test_resize_is_opencvs(method):
    image = noise(31, 47, 3)
    expected = cv2.resize(image, (20, 10), interpolation=getattr(cv2, f"INTER_{method.upper()}"))
    np.testing.assert_array_equal(run(image, T.Resize((10, 20), interpolation=method)), expected)


def test_exact_moves():
    image = noise(6, 6, 3)
    np.testing.assert_array_equal(run(image, T.CenterCrop((2, 4))), image[2:4, 1:5])
    np.testing.assert_array_equal(run(image, T.Resize((2, 6), crop_to_aspect_ratio=True)), image[2:4])
    np.testing.assert_array_equal(run(image, T.RandomFlip(p=1)), image[:, ::-1])
    np.testing.assert_array_equal(run(image, T.RandomFlip("vertical", p=1)), image[::-1])
    np.testing.assert_array_equal(run(image, T.RandomRotation((90, 90))), np.rot90(image))


def test_a_flip_happens_as_often_as_asked():
    flips = sum(run(np.array([[0, 1]]), T.RandomFlip(p=0.25), seed=seed)[0, 0] for seed in range(400))
    assert 75 < flips < 125


def test_a_random_crop_has_the_area_and_shape_asked_for():
    crop = T.RandomResizedCrop(10, scale=(0.1, 0.4), ratio=(0.5, 2), keypoints=1)
    shares = []
    for seed in range(100):
        _, (near, far) = run((noise(200, 300), np.array([[0, 0], [1, 1]])), crop, seed=seed)
        width, height = 10 / (far - near)
        shares.append(width * height / 60000)
        assert 0.49 < width / height < 2.03
    assert 0.098 < min(shares) < 0.13
    assert 0.36 < max(shares) < 0.405


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_fill_gives_the_mask_its_pad(dtype):
    signature = gl.Field((4, 4, 3), "uint8"), gl.Field((4, 4), dtype, pad=255)
    sample = np.ones((4, 4, 3), "uint8"), np.ones((4, 4), dtype)
    image, mask = run(sample, T.RandomAffine(translate=(0.5, 0.5), fill=9, mask=1), signature=signature)
    assert (image[0, 0].tolist(), mask[0, 0], image[3, 3].tolist(), mask[3, 3]) == ([9] * 3, 255, [1] * 3, 1)


def test_boxes_are_clipped_and_keep_their_rows():
    signature = gl.Field((10, 10), "uint8"), gl.Field((None, 4), "int32", pad=-1)
    boxes = [[0, 0, 2, 2], [0, 0, 5, 5], [-1, -1, -1, -1]]
    _, moved = run((noise(10, 10), boxes), T.CenterCrop(4, boxes=1), signature=signature)
    assert moved.tolist() == [[-1] * 4, [0, 0, 2, 2], [-1] * 4]
    assert run((noise(10, 10), []), T.RandomRotation(9, boxes=1), signature=signature)[1].shape == (0, 4)


def test_a_companion_is_named_once():
    image = noise(4, 6)
    moved = run({"image": image, "mask": image}, T.CenterCrop(4, mask="mask"), T.RandomFlip(p=1))
    np.testing.assert_array_equal(moved["mask"], image[:, 4:0:-1])


def test_a_marked_mask_follows_its_image_and_is_never_interpolated():
    image, mask = (gl.Field((None, None), "uint8", meta={"kind": kind}) for kind in ("image", "mask"))
    assert [field.shape for field in after((image, mask), T.Resize(4))] == [(4, 4)] * 2
    resized = run(np.array([[0, 200]], "uint8"), T.Resize((1, 6)), signature=mask)
    assert resized.tolist() == [[0, 0, 0, 200, 200, 200]]


@pytest.mark.parametrize(
    ("signature", "transform", "message"),
    [
        (gl.Field((None,), "float32"), T.Resize(4), r"Resize needs an image.*sample is Field\(\(None,\)"),
        (gl.Field((8, 8), "int64"), T.Resize(4), "one of uint8"),
        (gl.Field((8, 8), "uint8"), T.CenterCrop(9), "Resize it first"),
        (gl.Field((8, 8), "uint8"), T.RandomRotation(9, fill=0.5), "fill=0.5"),
        (gl.Field((8, 8), "uint8"), T.Resize(4, mask=0), "different fields"),
        ((gl.Field((8, 8), "uint8"), gl.Field((4, 4), "uint8")), T.Resize(4, mask=1), "a mask of the size"),
        ((gl.Field((8, 8), "uint8"), gl.Field((5, 3), "int32")), T.Resize(4, boxes=1), "boxes"),
    ],
)
def test_an_unsuitable_signature_is_refused(signature, transform, message):
    with pytest.raises(gl.SignatureError, match=message):
        after(signature, transform)


def test_an_unsuitable_sample_is_refused():
    free = gl.Field((None, None), "uint8")
    with pytest.raises(ValueError, match=r"the mask sample\[1\] is \(5, 4\), but its image is \(4, 4\)"):
        run((noise(4, 4), noise(5, 4)), T.Resize(2, mask=1), signature=(free, free))
    with pytest.raises(ValueError, match=r"cannot cut \(5, 5\) from an image of \(4, 9\)"):
        run(noise(4, 9), T.CenterCrop(5), signature=free)
