import os
import pickle
import subprocess
import sys

import cv2
import numpy as np
import pytest
from transforms.piping import Given, after, noise, run, told

import genloader as gl
from genloader import transforms as T

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
A = pytest.importorskip("albumentations")

PHOTO = gl.Field((None, None, 3), "uint8")


@pytest.mark.slow
def test_the_draws_are_the_loaders_alone():
    steps = [A.RandomCrop(8, 8), A.OneOf([A.GaussNoise(), A.CoarseDropout()], p=1), A.HorizontalFlip()]
    source = Given(gl.Field((16, 16, 3), "uint8"), *[noise(16, 16, 3)] * 12)
    source = source.pipe(T.Albumentations(A.Compose(steps, seed=1)))
    epochs = []
    for options in {"workers": 0}, {"workers": 2}, {"workers": 2, "backend": "threads"}:
        with gl.Batches(source, 3, **options) as batches:
            epochs.append([np.concatenate(list(batches)) for _ in range(2)])
    np.testing.assert_equal(epochs[1:], epochs[:1] * 2)
    assert len({image.tobytes() for epoch in epochs[0] for image in epoch}) == 24


@pytest.mark.parametrize(
    ("before", "steps", "shape", "dtype"),
    [
        (PHOTO, [A.HorizontalFlip()], (None, None, 3), "uint8"),
        (PHOTO, [A.Resize(8, 9), A.Normalize()], (8, 9, 3), "float32"),
        (PHOTO, [A.SmallestMaxSize(20)], (None, None, 3), "uint8"),
        (gl.Field((8, 9, 1), "float32"), [A.Transpose(p=0.001)], (None, None, 1), "float32"),
    ],
)
def test_the_signature_is_learnt(before, steps, shape, dtype):
    assert after(before, T.Albumentations(steps)) == gl.Field(shape, dtype)


def test_a_pipeline_that_fails_its_trial_can_be_declared():
    crop = A.CenterCrop(1100, 4)
    with pytest.raises(gl.SignatureError, match="give shape="):
        after(PHOTO, T.Albumentations(crop))
    assert run(noise(1200, 5, 3), T.Albumentations(crop, shape=(1100, 4, 3)), signature=PHOTO).shape == (1100, 4, 3)


@pytest.mark.parametrize("mask_dtype", ["uint8", "int64", "bool"])
def test_companions_move_as_in_the_built_in_transforms(mask_dtype):
    boxes = np.array([[0, 0, 2, 2, 7], [3, 4, 9, 8, 8], [0, 0, 0, 0, 0]])
    sample = noise(12, 12, 3), (noise(12, 12) % 3).astype(mask_dtype), boxes, np.array([[0, 0, 1], [5, 6, 2]])
    named = {"mask": 1, "boxes": 2, "keypoints": 3}
    found = run(sample, T.Albumentations([A.CenterCrop(6, 6), A.HorizontalFlip(p=1)], **named))
    for part, expected in zip(found, run(sample, T.CenterCrop(6, **named), T.RandomFlip(p=1))):
        np.testing.assert_allclose(part, expected, atol=1e-4, strict=True)


def test_a_mask_gains_no_value_and_no_boxes_are_fine():
    signature = PHOTO, gl.Field((None, None), "int64"), gl.Field((None, 4), "float32")
    wrapper = T.Albumentations([A.Resize(30, 30), A.Rotate(p=1)], mask=1, boxes=2)
    _, mask, boxes = run((noise(9, 9, 3), noise(9, 9) % 2 * np.int64(2**40 + 1), []), wrapper, signature=signature)
    assert (set(mask.flat), boxes.shape) == ({0, 2**40 + 1}, (0, 4))


def test_mirrored_copies_of_a_keypoint_are_refused():
    wrapper = T.Albumentations(A.PadIfNeeded(30, 30, border_mode=cv2.BORDER_REFLECT_101), keypoints=1)
    with pytest.raises(ValueError, match="BORDER_CONSTANT"):
        run((noise(9, 9, 3), np.array([[4, 4]])), wrapper)


def test_a_pipeline_can_be_given_as_data():
    image = noise(4, 4, 3)
    for data in A.to_dict(A.Compose([A.VerticalFlip(p=1)])), {"__class_fullname__": "VerticalFlip", "p": 1}:
        np.testing.assert_array_equal(run(image, T.Albumentations(data)), image[::-1])


def test_an_unsuitable_pipeline_is_refused():
    with pytest.raises(TypeError, match="made of Albumentations transforms"):
        T.Albumentations([np.flip])
    with pytest.raises(ValueError, match="to_dict"):
        T.Albumentations({"__class_fullname__": "Flop", "p": 1})
    pipeline = A.Compose([A.HorizontalFlip()], bbox_params=A.BboxParams("yolo"))
    with pytest.raises(gl.SignatureError, match="format='pascal_voc'"):
        after((PHOTO, gl.Field((None, 4), "float32")), T.Albumentations(pipeline, boxes=1))


@pytest.mark.slow
def test_a_fresh_worker_turns_the_update_check_off_before_the_import():
    wrapper = T.Albumentations(A.HorizontalFlip())
    wrapper.output_signature(gl.Field((2, 2), "uint8"))
    wrapper.apply(noise(2, 2), np.random.default_rng())
    # The check is replaced by one that only reports, so that a failure here reaches no server either.
    code = """
import pickle, sys, types, numpy as np
sys.modules["albumentations.check_version"] = types.SimpleNamespace(check_for_updates=lambda: print("checked"))
print(pickle.load(sys.stdin.buffer).apply(np.zeros((2, 2), "uint8"), np.random.default_rng()).shape)
"""
    environment = {name: value for name, value in os.environ.items() if name != "NO_ALBUMENTATIONS_UPDATE"}
    output = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(wrapper), env=environment)
    assert output.strip() == b"(2, 2)"


@pytest.mark.parametrize("declared", [{}, {"shape": (6, 6, 3)}])
def test_additional_targets_move_as_their_kind_does(declared):
    kinds = {"after": "image", "depth": "image", "parts": "mask", "faces": "bboxes", "eyes": "keypoints"}
    pipeline = A.Compose([A.CenterCrop(6, 6), A.HorizontalFlip(p=1)], additional_targets=kinds)
    image, boxes = noise(12, 12, 3), np.array([[3, 4, 7, 8], [0, 0, 2, 2]])
    sample = {"image": image, "after": image, "depth": noise(12, 12, dtype="float32"), "boxes": boxes}
    sample |= {"parts": noise(12, 12, dtype="int64"), "faces": boxes[::-1], "eyes": np.array([[4, 5]])}
    for given in pipeline, A.to_dict(pipeline):
        messages, made = told(sample, T.Albumentations(given, boxes="boxes", **declared))
        for name in "image", "after", "depth", "parts":
            np.testing.assert_array_equal(made[name], sample[name][3:9, 8:2:-1], strict=True)
        np.testing.assert_allclose(made["boxes"], [[2, 1, 6, 5], [0] * 4], atol=1e-4)
        np.testing.assert_array_equal(made["faces"], made["boxes"][::-1])
        assert (made["eyes"].tolist(), messages) == ([[4, 2]], [])


def test_a_second_image_shares_the_draws_and_the_conversion():
    pipeline = A.Compose([A.RandomCrop(4, 4), A.RandomGamma(p=1), A.Normalize()], additional_targets={"b": "image"})
    made = run(dict.fromkeys("ab", noise(9, 9, 3)), T.Albumentations(pipeline))
    np.testing.assert_array_equal(made["a"], made["b"], strict=True)


PAIR = A.Compose([A.HorizontalFlip()], additional_targets={"b": "image"})
IMAGE = noise(8, 9, 3)


@pytest.mark.parametrize(
    ("sample", "steps", "cause"),
    [
        ((IMAGE, IMAGE), [T.Albumentations(PAIR)], "no field has that name"),
        ({"a": IMAGE, "b": IMAGE}, [T.Albumentations(PAIR), T.RandomFlip()], "an earlier step moved with it"),
        ({"image": IMAGE, "mask": IMAGE[..., 0]}, [T.Albumentations(A.OneOf([A.Rotate()]))], "mask='mask'"),
        ({"image": IMAGE, "mask": IMAGE[..., 0]}, [T.Albumentations([A.Blur(), A.CoarseDropout()])], None),
        ((IMAGE, 3), [T.Albumentations(PAIR)], None),
    ],
)
def test_a_field_that_is_left_behind_warns(sample, steps, cause):
    assert [cause in message for message in told(sample, *steps)[0]] == [True] * bool(cause)


def test_keypoints_that_it_drops_stay_padding():
    pipeline = A.Compose([A.CenterCrop(4, 5)], keypoint_params=A.KeypointParams("xy"))
    steps = T.Albumentations(pipeline, keypoints=1), T.RandomFlip(p=1)
    assert run((IMAGE, np.array([[1, 1], [3, 3]])), *steps)[1].tolist() == [[0, 0], [3, 1]]


def test_a_pad_in_the_old_units_warns():
    with pytest.warns(gl.GenloaderWarning, match="still padded with 114"):
        after(gl.Field((None, None, 3), "uint8", pad=114), T.Albumentations(A.ToFloat()))
