import os
import pickle
import subprocess
import sys

import cv2
import numpy as np
import pytest
from transforms.piping import Given, after, noise, run, signature_of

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
    found = run(sample, T.Albumentations([A.CenterCrop(6, 6), A.HorizontalFlip(p=1)], swap=[], **named))
    for part, expected in zip(found, run(sample, T.CenterCrop(6, **named), T.RandomFlip(p=1, swap=[]))):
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
        made = run(sample, T.Albumentations(given, boxes="boxes", **declared))
        for name in "image", "after", "depth", "parts":
            np.testing.assert_array_equal(made[name], sample[name][3:9, 8:2:-1], strict=True)
        np.testing.assert_allclose(made["boxes"], [[2, 1, 6, 5], [0] * 4], atol=1e-4)
        np.testing.assert_array_equal(made["faces"], made["boxes"][::-1])
        assert made["eyes"].tolist() == [[4, 2]]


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
        ({"a": IMAGE, "b": IMAGE}, [T.Albumentations(PAIR), T.RandomFlip()], "mask='b'"),
        ({"a": IMAGE, "b": IMAGE}, [T.Albumentations(A.Compose([], additional_targets={"b": "volume"}))], "may be"),
        ({"image": IMAGE, "mask": IMAGE[..., 0]}, [T.Albumentations(A.OneOf([A.Rotate()]))], "mask='mask'"),
    ],
)
def test_a_field_that_would_be_left_behind_is_refused(sample, steps, cause):
    with pytest.raises(gl.SignatureError, match=cause):
        run(sample, *steps)


def test_a_pipeline_that_moves_no_pixel_leaves_an_unnamed_mask():
    _, mask = run((IMAGE, IMAGE[..., 0]), T.Albumentations([A.Blur(), A.CoarseDropout()]))
    np.testing.assert_array_equal(mask, IMAGE[..., 0])


def test_an_additional_target_that_no_field_could_be_is_ignored():
    assert run((IMAGE, 3), T.Albumentations(PAIR))[1] == 3


def test_keypoints_that_it_drops_stay_padding():
    pipeline = A.Compose([A.CenterCrop(4, 5)], keypoint_params=A.KeypointParams("xy"))
    steps = T.Albumentations(pipeline, keypoints=1), T.RandomFlip(p=1, swap=[])
    assert run((IMAGE, np.array([[1, 1], [3, 3]])), *steps)[1].tolist() == [[0, 0], [3, 1]]


def test_a_pad_in_the_old_units_is_refused():
    with pytest.raises(gl.SignatureError, match="still be padded with 114"):
        after(gl.Field((None, None, 3), "uint8", pad=114), T.Albumentations(A.ToFloat()))


def test_a_change_to_the_pipeline_takes_effect_when_the_step_is_bound_again():
    flip = A.VerticalFlip(p=0)
    step = T.Albumentations(pipeline := A.Compose([flip]))
    assert step.pipeline is pipeline
    np.testing.assert_array_equal(run(IMAGE, step), IMAGE)
    flip.p = 1
    np.testing.assert_array_equal(run(IMAGE, step), IMAGE[::-1])


def test_running_leaves_the_users_pipeline_as_it_was():
    pipeline = [A.ColorJitter(p=0.1), A.RandomCrop(4, 4)]
    before = pickle.dumps(pipeline)
    run((IMAGE, np.float32([[1, 1, 5, 5]])), T.Albumentations(pipeline, boxes=1))
    assert pickle.dumps(pipeline) == before


SIZE = {"height": 24, "width": 24}
ARGUMENTS = {
    **dict.fromkeys(["AtLeastOneBBoxRandomCrop", "CenterCrop", "CropNonEmptyMaskIfExists", "RandomCrop"], SIZE),
    **dict.fromkeys(["RandomSizedBBoxSafeCrop", "Resize"], SIZE),
    "LongestMaxSize": {"max_size": 24},
    "SmallestMaxSize": {"max_size": 24},
    "Crop": {"x_max": 24, "y_max": 24},
    "CropAndPad": {"px": 2},
    "GridElasticDeform": {"num_grid_xy": (2, 2), "magnitude": 2},
    "PadIfNeeded": {"min_height": 70, "min_width": 70},
    "RandomResizedCrop": {"size": (24, 24)},
    "RandomSizedCrop": {"min_max_height": (20, 30), "size": (24, 24)},
    "TextImage": {"font_path": "unused.ttf"},
}
# These take a further input with each call, such as a second image.
NEED_MORE = {"FDA", "HistogramMatching", "Mosaic", "OverlayElements", "PixelDistributionAdaptation", "TextImage"}
NEED_MORE.add("RandomCropNearBBox")


def is_for_images(kind):
    bases = A.ImageOnlyTransform, A.DualTransform
    return (
        isinstance(kind, type) and issubclass(kind, bases) and not issubclass(kind, A.Transform3D) and kind not in bases
    )


IMAGE_TRANSFORMS = sorted(name for name, kind in vars(A).items() if is_for_images(kind))


def wrapped(name, **named):
    return T.Albumentations(getattr(A, name)(**ARGUMENTS.get(name, {}), p=1), **named)


@pytest.mark.filterwarnings("ignore::UserWarning")  # the library's advice, as on transforms with better equivalents
@pytest.mark.parametrize("name", [name for name in IMAGE_TRANSFORMS if name not in NEED_MORE])
def test_every_image_transform_runs_on_a_scene_and_repeats_its_draws(name):
    mask = np.zeros((64, 60), "int32")
    mask[20:40, 10:30] = 3
    image = noise(64, 60, 3, dtype="float32" if name == "FromFloat" else "uint8")
    scene = image, mask, np.float32([[10, 20, 30, 40]]), np.float32([[20, 30]])
    boxes = None if name == "RandomGridShuffle" else 2  # it cuts a box into several, which is refused
    source = Given(signature_of(scene), scene).pipe(wrapped(name, field=0, mask=1, boxes=boxes, keypoints=3))
    (first,), (second,) = (source.generate(0, np.random.default_rng(1)) for _ in range(2))
    np.testing.assert_equal(first, second)
    assert first[0].shape[:2] == first[1].shape


@pytest.mark.parametrize("name", [*sorted(NEED_MORE), "CubicSymmetry"])
def test_a_transform_that_needs_a_further_input_is_refused_with_its_name(name):
    with pytest.raises(gl.SignatureError, match=r"needs '(\w+_metadata|cropping_bbox|volume)'"):
        run(IMAGE, wrapped(name))


@pytest.mark.parametrize(("name", "cure"), [("BBoxSafeRandomCrop", "boxes="), ("MaskDropout", "mask=")])
def test_a_transform_that_needs_a_companion_names_the_argument(name, cure):
    with pytest.raises(gl.SignatureError, match=f"Name that field with {cure}"):
        run(IMAGE, wrapped(name))
