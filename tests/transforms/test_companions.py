"""Masks, boxes and keypoints stay with their image, or there is a warning. Correct use gives none."""

import os

import numpy as np
import pytest
from transforms.piping import Given, noise, run, signature_of, told

import genloader as gl
from genloader import transforms as T
from genloader.sources import Arrays

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
pytestmark = pytest.mark.filterwarnings("error::genloader.GenloaderWarning")

IMAGE = noise(8, 12, 3)
MASK = IMAGE[..., 0].astype("int32")
BOXES, POINTS = np.float32([[1, 2, 5, 6]]), np.float32([[3, 4], [5, 1]])
PHOTO, PLANE = gl.Field((None, None, 3), "uint8"), gl.Field((None, None), "int32")


def marked(field, kind):
    return gl.Field(field.shape, field.dtype, field.pad, meta={"kind": kind})


def same(*parts):
    return parts


def cropping(**mask):
    signature = gl.Field((4, 8, 3), "uint8"), gl.Field((4, 8), "int32", **mask)
    return gl.Map(lambda image, mask: (image[:4, :8], mask[:4, :8]), signature)


def test_a_mask_that_is_named_late_warns_once_and_keeps_its_data():
    steps = T.RandomFlip(p=1), T.OneHot(256, field=1), T.CenterCrop(8, mask=1)
    (message,), (_, mask) = told((IMAGE, MASK), *steps)
    assert "Give mask=1 to RandomFlip" in message
    np.testing.assert_array_equal(mask.argmax(axis=-1), MASK[:, 2:10])


def test_a_users_transform_can_keep_the_history_of_a_field_that_it_changes():
    class Widened(gl.Transform):
        def output_signature(self, signature):
            self.slot = gl.Slot.find(signature, 1)
            return self.slot.put(signature, self.slot.field.becoming(gl.Field(MASK.shape, "int64")))

        def apply(self, sample, rng):
            return sample

    (message,), (_, mask) = told((IMAGE, MASK), T.RandomFlip(p=1), Widened(), T.CenterCrop(8, mask=1))
    assert "Give mask=1 to RandomFlip" in message
    assert mask.dtype == "int64"


def test_a_companion_that_is_first_named_in_a_batch_transform_warns():
    with pytest.warns(gl.GenloaderWarning, match="Give boxes=1 to RandomFlip"):
        source = Arrays(IMAGE[None], BOXES[None]).pipe(T.RandomFlip())
        list(gl.Batches(source, batch_transforms=[T.AppendFlipped(boxes=1)], workers=0))


def test_the_warning_comes_from_blocks_batches_and_workers():
    source = Arrays(np.stack([IMAGE] * 8), np.stack([MASK] * 8))
    ragged = Given((PHOTO, PLANE), (IMAGE, MASK))
    for piped, options in (
        (source.pipe(T.RandomFlip(p=1)), {"workers": 0}),
        (source.pipe(T.RandomFlip(p=1)), {"workers": 1}),
        (ragged, {"workers": 0, "batch_transforms": [T.AppendFlipped()]}),
    ):
        with pytest.warns(gl.GenloaderWarning, match="mask=1") as caught, gl.Batches(piped, 2, **options) as batches:
            list(batches)
        assert [warning.category for warning in caught].count(gl.GenloaderWarning) == 1


def test_naming_one_mask_does_not_leave_a_marked_one_behind():
    signature = PHOTO, PLANE, marked(PLANE, "mask")
    for part in run((IMAGE, MASK, MASK), T.RandomFlip(p=1, mask=1), signature=signature)[1:]:
        np.testing.assert_array_equal(part, MASK[:, ::-1])


def test_the_marked_mask_of_a_second_image_stays_with_that_one():
    steps = T.RandomFlip(p=1, mask=1), T.RandomFlip("vertical", p=1, field=2, mask=3)
    _, first, _, second = run((IMAGE, MASK) * 2, *steps, signature=(PHOTO, marked(PLANE, "mask")) * 2)
    np.testing.assert_equal((first, second), (MASK[:, ::-1], MASK[::-1]))


@pytest.mark.parametrize("step", [T.Resize(4), T.RandomFlip(), T.GaussianBlur(), T.RandomErasing(), T.ColorJitter()])
@pytest.mark.parametrize(
    ("sample", "key"),
    [({"boxes": BOXES, "images": IMAGE}, "'images'"), ((BOXES, IMAGE), "1"), ((POINTS, IMAGE[..., 0]), "1")],
)
def test_an_annotation_that_is_taken_for_the_image_warns(step, sample, key):
    with pytest.warns(gl.GenloaderWarning, match=f"Pass field={key}"):
        Given(signature_of(sample)).pipe(step)


@pytest.mark.parametrize("step", [T.RandomFlip(), T.Normalize()])
def test_a_mask_that_comes_before_its_image_warns(step):
    with pytest.warns(gl.GenloaderWarning, match="Pass field=1"):
        Given((marked(PLANE, "mask"), marked(PHOTO, "image"))).pipe(step)


@pytest.fixture(params=["built-in", "Albumentations"])
def flip(request):
    if request.param == "built-in":
        return lambda **named: T.RandomFlip(p=1, **named)
    return lambda **named: T.Albumentations(pytest.importorskip("albumentations").HorizontalFlip(p=1), **named)


@pytest.mark.parametrize(
    ("boxes", "cause"),
    [
        ([[1, 1, 4, 4], [5, 2, 2, 3]], "a width and a height"),
        ([[0.5, 0.5, 0.2, 0.3]], "format"),
        ([[0.25, 0.5, 0.75, 1], [-1, -1, -1, -1]], "shares"),
        ([[1, 6, 7, 12]], "y comes before x"),
    ],
)
def test_boxes_in_another_format_warn(flip, boxes, cause):
    (message,), _ = told((IMAGE, np.float32(boxes)), flip(boxes=1))
    assert cause in message
    assert "(x1, y1, x2, y2)" in message


def test_the_format_is_checked_again_after_a_map_and_in_batches():
    widths = gl.Map(lambda boxes: boxes - np.float32([0, 0, 5, 2]), field=1)
    source = Arrays(IMAGE[None], BOXES[None]).pipe(T.Resize((8, 12), boxes=1), widths)
    with pytest.warns(gl.GenloaderWarning, match="AppendFlipped takes the boxes"):
        list(gl.Batches(source, batch_transforms=[T.AppendFlipped()], workers=0))


@pytest.mark.parametrize(
    "boxes", [[], [[0, 0, 0, 0]], [[np.nan] * 4], [[0, 0, 1, 1]], [[-2, 3, 13, 8.5], [4, 4, 4, 6]]]
)
def test_unusual_corners_are_no_other_format(flip, boxes):
    assert told((IMAGE, boxes), flip(boxes=1), signature=(PHOTO, gl.Field((None, 4), "float32")))[0] == []


def test_a_box_that_a_crop_has_cut_to_a_speck_is_no_other_format():
    _, boxes = run((IMAGE, np.float32([[0, 0, 4.5, 2.5]])), T.CenterCrop(4, boxes=1), T.RandomFlip(p=1))
    assert boxes.tolist() == [[3.5, 0, 4, 0.5]]


def test_keypoints_that_are_shares_warn(flip):
    assert "shares" in told((IMAGE, POINTS / 12), flip(keypoints=1))[0][0]


@pytest.mark.parametrize("pad", [-1, np.nan])
def test_padding_among_keypoints_stays_padding(flip, pad):
    points, signature = np.float32([[3, 4, 2], [pad, pad, 0]]), (PHOTO, gl.Field((2, 3), "float32", pad))
    expected = [[8, 4, 2], [pad, pad, 0]]
    np.testing.assert_array_equal(run((IMAGE, points), flip(keypoints=1), signature=signature)[1], expected)
    with gl.Batches(Given(signature, (IMAGE, points)), batch_transforms=[T.AppendFlipped(keypoints=1)], workers=0) as b:
        np.testing.assert_array_equal(next(iter(b))[1][1], expected)


def test_zeros_that_a_step_has_added_to_keypoints_stay(flip):
    assert run((IMAGE, POINTS), T.PadOrTrim(3, field=1), flip(keypoints=1))[1].tolist() == [[8, 4], [6, 1], [0, 0]]


@pytest.mark.parametrize("points", [[[3, 4], [0, 0]], [[0, 0, 0], [3, 4, 2]], [[-1, -1], [3, 4]]])
def test_undeclared_padding_among_keypoints_warns(flip, points):
    (message,), _ = told((IMAGE, np.float32(points)), flip(keypoints=1))
    assert "pad=-1" in message
