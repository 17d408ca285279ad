"""Masks, boxes and keypoints stay with their image, or the pipe is refused."""

import os
import re

import numpy as np
import pytest
from transforms.piping import Given, after, noise, run, signature_of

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


MOVING_STEPS = [T.RandomFlip(p=0), T.CenterCrop(4), T.Resize(3), T.RandomRotation(9), T.AppendFlipped()]
FIXED = signature_of(IMAGE)
UNDECIDED = {
    "plane of integers": ((FIXED, signature_of(MASK)), "mask=1"),
    "plane of floats": ((FIXED, gl.Field((8, 12, 1), "float32")), "mask=1"),
    "free plane": ((PHOTO, PLANE), "mask=1"),
    "target image": ((FIXED, FIXED), "mask=1"),
    "marked target image": ((marked(PHOTO, "image"),) * 2, "mask=1"),
    "one-hot mask": ((FIXED, marked(gl.Field((8, 12, 5), "float32"), "one_hot")), "mask=1"),
    "stack of masks": ((FIXED, gl.Field((5, 8, 12), "bool")), "mask=1"),
    "boxes": ((PHOTO, gl.Field((None, 5), "float32")), "boxes=1"),
    "one box by its name": ((PHOTO, {"bbox": gl.Field((4,), "float32")}), "boxes=(1, 'bbox')"),
    "keypoints": ((PHOTO, gl.Field((17, 3), "float32")), "keypoints=1"),
    "keypoints of each object": ((FIXED, gl.Field((None, 17, 3), "float32")), "keypoints=1"),
    "larger target image": ((FIXED, gl.Field((16, 24, 3), "uint8")), "mask=1"),
    "smaller heat maps": ((FIXED, gl.Field((2, 3, 17), "float32")), "mask=1"),
    "plane of another shape": ((FIXED, gl.Field((20, 50), "float32")), "mask=1"),
    "target frames": ((FIXED, gl.Field((5, 8, 12, 3), "uint8")), "mask=1"),
}


@pytest.mark.parametrize("step", MOVING_STEPS)
@pytest.mark.parametrize("case", UNDECIDED)
def test_an_unnamed_field_that_is_shaped_like_a_companion_is_refused(step, case):
    signature, cure = UNDECIDED[case]
    with pytest.raises(gl.SignatureError, match=f"Pass {re.escape(cure)} to move it, or field=0"):
        after(signature, step)


@pytest.mark.parametrize("case", UNDECIDED)
def test_naming_the_image_leaves_unmarked_fields_as_they_are(case):
    signature, _ = UNDECIDED[case]
    assert after(signature, T.Resize(3, field=0))[1] == signature[1]


def test_naming_a_mask_does_not_excuse_unnamed_boxes():
    with pytest.raises(gl.SignatureError, match="boxes=2"):
        run((IMAGE, MASK, BOXES), T.RandomFlip(mask=1))


@pytest.mark.parametrize(
    "other",
    [
        gl.Field((4,), "float32"),
        gl.Field((None,), "int64"),
        gl.Field((8, 12), "string"),
        marked(gl.Field((9, 4), "float32"), "one_hot"),
        marked(PLANE, "attention"),
        marked(PLANE, None),
    ],
)
def test_a_field_of_another_shape_or_kind_is_no_companion(other):
    assert after((FIXED, other), T.Resize(3))[1] == other


@pytest.mark.parametrize(
    "between",
    [
        T.Normalize(),
        gl.Map(same),
        gl.Map(same, (PHOTO, PLANE)),
        gl.Map(lambda mask: mask[..., None], gl.Field((8, 12, 1), "float32"), field=1),
        gl.Filter(same),
    ],
)
def test_a_mask_that_was_named_once_moves_in_later_steps(between):
    _, mask = run((IMAGE, MASK), T.RandomFlip(p=1, mask=1), between, T.RandomFlip("vertical", p=1, field=0))
    np.testing.assert_array_equal(mask.squeeze(), MASK[::-1, ::-1])


def into_dict(**meta):
    return gl.Map(lambda x, y: {"x": x, "y": y}, {"x": PHOTO, "y": gl.Field(PLANE.shape, "int32", meta=meta)})


@pytest.mark.parametrize("named", [{}, {"field": "x"}])
def test_a_mask_whose_mark_a_map_has_lost_is_refused(named):
    with pytest.raises(gl.SignatureError, match=r"mask='y'.*dropped a mark"):
        after((PHOTO, marked(PLANE, "mask")), into_dict(), T.RandomFlip(**named))


@pytest.mark.parametrize(
    ("meta", "named", "shape"),
    [({}, {"mask": "y"}, (4, 4)), ({"kind": "mask"}, {}, (4, 4)), ({"kind": None}, {}, PLANE.shape)],
)
def test_a_lost_mark_is_settled_by_naming_or_declaring_the_field(meta, named, shape):
    steps = into_dict(**meta), T.Resize(4, **named), T.RandomFlip()
    assert after((PHOTO, marked(PLANE, "mask")), *steps)["y"].shape == shape


def test_naming_one_mask_does_not_leave_a_marked_one_behind():
    signature = PHOTO, PLANE, marked(PLANE, "mask")
    for part in run((IMAGE, MASK, MASK), T.RandomFlip(p=1, mask=1), signature=signature)[1:]:
        np.testing.assert_array_equal(part, MASK[:, ::-1])


TWO_SCENES = (marked(PHOTO, "image"), marked(PLANE, "mask")) * 2


def test_among_several_images_a_mask_stays_with_the_one_that_it_was_named_for():
    steps = T.RandomFlip(p=1, field=0, mask=1), T.RandomFlip("vertical", p=1, field=2, mask=3), T.CenterCrop(8, field=0)
    _, first, _, second = run((IMAGE, MASK) * 2, *steps, signature=TWO_SCENES)
    np.testing.assert_equal((first, second), (MASK[:, 9:1:-1], MASK[::-1]))


def test_a_mask_can_declare_its_image():
    signature = PHOTO, PHOTO, gl.Field(PLANE.shape, "int32", meta={"kind": "mask", "belongs_to": 1})
    assert [after(signature, T.Resize(4, field=n))[2].shape for n in (0, 1)] == [(None, None), (4, 4)]


def test_a_mask_that_may_belong_to_either_image_is_refused():
    with pytest.raises(gl.SignatureError, match=r"which of several images sample\[1\] belongs to"):
        after(TWO_SCENES, T.RandomFlip(field=0))


def test_a_mask_that_has_moved_with_one_image_cannot_move_with_another():
    with pytest.raises(gl.SignatureError, match=r"belongs to sample\[0\]"):
        after((PHOTO, PHOTO, PLANE), T.RandomFlip(field=0, mask=2), T.RandomFlip(field=1, mask=2))


@pytest.mark.parametrize("step", [T.Resize(4), T.RandomFlip(), T.GaussianBlur(), T.RandomErasing(), T.ColorJitter()])
@pytest.mark.parametrize(
    ("sample", "key"),
    [({"boxes": BOXES, "images": IMAGE}, "'images'"), ((BOXES, IMAGE), "1"), ((POINTS, IMAGE[..., 0]), "1")],
)
def test_an_annotation_that_is_taken_for_the_image_is_refused(step, sample, key):
    with pytest.raises(gl.SignatureError, match=f"Pass field={key}"):
        Given(signature_of(sample)).pipe(step)


@pytest.mark.parametrize("step", [T.RandomFlip(), T.Normalize()])
def test_a_mask_that_comes_before_its_image_is_refused(step):
    with pytest.raises(gl.SignatureError, match="Pass field=1"):
        Given((marked(PLANE, "mask"), marked(PHOTO, "image"))).pipe(step)


@pytest.fixture(params=["built-in", "Albumentations"])
def flip(request):
    if request.param == "built-in":
        return lambda **named: T.RandomFlip(p=1, swap=[], **named)
    return lambda **named: T.Albumentations(pytest.importorskip("albumentations").HorizontalFlip(p=1), swap=[], **named)


@pytest.mark.parametrize(
    ("boxes", "cause"),
    [
        ([[1, 1, 4, 4], [5, 2, 2, 3]], "a width and a height"),
        ([[0.5, 0.5, 0.2, 0.3]], "format"),
        ([[0.25, 0.5, 0.75, 1], [-1, -1, -1, -1]], "shares"),
        ([[1, 6, 7, 12]], "y comes before x"),
        ([[1, 1, 4, 4], [100, 200, 300, 400]], "resized without them"),
    ],
)
def test_boxes_in_another_format_are_refused(flip, boxes, cause):
    with pytest.raises(gl.SignatureError, match=f"{cause}.*ConvertBoxes"):
        run((IMAGE, np.float32(boxes)), flip(boxes=1))


def test_boxes_that_are_declared_as_corners_may_reach_far_past_the_image(flip):
    _, boxes = run((IMAGE, np.float32([[1, 6, 7, 12]])), T.ConvertBoxes("xyxy", "xyxy"), flip())
    np.testing.assert_allclose(boxes, [[5, 6, 11, 8]], atol=1e-4)


def test_the_format_is_checked_again_after_a_map_and_in_batches():
    widths = gl.Map(lambda boxes: boxes - np.float32([0, 0, 5, 2]), field=1)
    source = Arrays(IMAGE[None], BOXES[None]).pipe(T.Resize((8, 12), boxes=1), widths)
    with pytest.raises(gl.SignatureError, match="AppendFlipped takes the boxes"):
        list(gl.Batches(source, batch_transforms=[T.AppendFlipped()], workers=0))


@pytest.mark.parametrize(
    "boxes", [[], [[0, 0, 0, 0]], [[np.nan] * 4], [[0, 0, 1, 1]], [[-2, 3, 13, 8.5], [4, 4, 4, 6]]]
)
def test_unusual_corners_are_no_other_format(flip, boxes):
    _, moved = run((IMAGE, boxes), flip(boxes=1), signature=(PHOTO, gl.Field((None, 4), "float32")))
    assert len(moved) == len(boxes)


def test_a_box_that_a_crop_has_cut_to_a_speck_is_no_other_format():
    _, boxes = run((IMAGE, np.float32([[0, 0, 4.5, 2.5]])), T.CenterCrop(4, boxes=1), T.RandomFlip(p=1))
    assert boxes.tolist() == [[3.5, 0, 4, 0.5]]


@pytest.mark.parametrize(
    ("points", "cause"),
    [
        (POINTS / 12, "shares"),
        (POINTS / 6 - 1, "shares"),
        ([[2, 11], [3, 4]], "y comes before x"),
        (range(2, 8), "reshape"),
    ],
)
def test_keypoints_in_another_format_are_refused(flip, points, cause):
    with pytest.raises(gl.SignatureError, match=cause):
        run((IMAGE, np.float32(points)), flip(keypoints=1))


@pytest.mark.parametrize("pad", [-1, np.nan])
def test_padding_among_keypoints_stays_padding(flip, pad):
    points, signature = np.float32([[3, 4, 2], [pad, pad, 0]]), (PHOTO, gl.Field((2, 3), "float32", pad))
    expected = [[8, 4, 2], [pad, pad, 0]]
    np.testing.assert_array_equal(run((IMAGE, points), flip(keypoints=1), signature=signature)[1], expected)
    with gl.Batches(
        Given(signature, (IMAGE, points)), batch_transforms=[T.AppendFlipped(keypoints=1, swap=[])], workers=0
    ) as b:
        np.testing.assert_array_equal(next(iter(b))[1][1], expected)


def test_zeros_that_a_step_has_added_to_keypoints_stay(flip):
    assert run((IMAGE, POINTS), T.PadOrTrim(3, field=1), flip(keypoints=1))[1].tolist() == [[8, 4], [6, 1], [0, 0]]


@pytest.mark.parametrize(
    ("points", "declared"),
    [
        ([[3, 4], [0, 0], [3, 4]], {"meta": {"padded": True}}),
        ([[3, 4, 2], [0, 0, 0]], {"meta": {"padded": True}}),
        ([[3, 4], [-1, -1]], {"pad": -1}),
        ([[3, 4, 2], [-999, -999, 0]], {"pad": -999}),
    ],
)
def test_missing_keypoints_are_refused_until_they_are_declared(flip, points, declared):
    points = np.float32(points)
    with pytest.raises(gl.SignatureError, match=f"declare the field as .*pad={declared.get('pad', 0)}"):
        run((IMAGE, points), flip(keypoints=1))
    declare = gl.Map(np.asarray, gl.Field(points.shape, "float32", **declared), field=1)
    _, moved = run((IMAGE, points), declare, flip(keypoints=1))
    assert (moved[0, 0], moved[1].tolist()) == (8, points[1].tolist())


def test_keypoints_that_are_nan_need_no_declaring(flip):
    _, moved = run((IMAGE, np.float32([[3, 4], [np.nan, np.nan]])), flip(keypoints=1))
    np.testing.assert_array_equal(moved, [[8, 4], [np.nan, np.nan]])


def test_a_visible_keypoint_in_the_corner_moves_beside_missing_ones(flip):
    signature = PHOTO, gl.Field((2, 3), "float32", meta={"padded": True})
    _, moved = run((IMAGE, [[0, 0, 2], [0, 0, 0]]), flip(keypoints=1), signature=signature)
    assert moved.tolist() == [[11, 0, 2], [0, 0, 0]]


def test_keypoints_that_are_declared_as_pixels_are_never_missing(flip):
    signature = PHOTO, gl.Field((2, 2), "float32", meta={"keypoint_format": "xy"})
    assert run((IMAGE, [[-1, -1], [0, 0]]), flip(keypoints=1), signature=signature)[1].tolist() == [[12, -1], [11, 0]]


@pytest.mark.parametrize("point", [[4, 2], [3, 1], [4.5, 2.5]])
def test_a_keypoint_that_a_crop_takes_to_the_corner_is_still_a_point(flip, point):
    _, moved = run((IMAGE, np.float32([point] * 2)), T.CenterCrop(4, keypoints=1), flip())
    assert moved.tolist() == [[7 - point[0], point[1] - 2]] * 2


@pytest.mark.parametrize("signature", [None, (PHOTO, PHOTO)])
def test_a_target_at_another_scale_is_flipped(signature):
    large = noise(16, 24, 3)
    np.testing.assert_array_equal(
        run((IMAGE, large), T.RandomFlip(p=1, mask=1), signature=signature)[1], large[:, ::-1]
    )


@pytest.mark.parametrize("signature", [None, (PHOTO, PHOTO)])
@pytest.mark.parametrize(("step", "size"), [(T.CenterCrop(4, mask=1), (16, 24)), (T.RandomFlip(p=1, mask=1), (12, 8))])
def test_a_target_that_a_step_cannot_lay_on_its_image_is_refused(step, size, signature):
    with pytest.raises(ValueError, match="give both one size first"):
        run((IMAGE, noise(*size, 3)), step, signature=signature)


def test_a_larger_target_is_cropped_by_way_of_one_size():
    large = IMAGE.repeat(2, 0).repeat(2, 1)
    grow, shrink = T.Resize((16, 24), interpolation="nearest", field=0), T.Resize(4, interpolation="nearest", field=0)
    release = gl.Map(np.asarray, gl.Field((8, 8, 3), "uint8", meta={"kind": None}), field=1)
    small, target = run((IMAGE, large), grow, T.CenterCrop(8, mask=1), release, shrink)
    np.testing.assert_equal((small, target), (IMAGE[2:6, 4:8], large[4:12, 8:16]))


@pytest.mark.parametrize("other", [{"bbox": gl.Field((4,), "float32")}, gl.Field((None, 2), "float32")])
def test_decoding_at_a_smaller_size_is_refused_beside_coordinates(other):
    with pytest.raises(gl.SignatureError, match="Leave min_size out"):
        after((gl.Field((), "string"), other), T.DecodeImage(min_size=64))


def test_decoding_at_a_smaller_size_suits_boxes_that_are_shares():
    steps = T.ConvertBoxes("rel_yxyx", "rel_xyxy"), T.DecodeImage(min_size=64)
    assert after((gl.Field((), "string"), gl.Field((None, 4), "float32")), *steps)[0] == PHOTO
