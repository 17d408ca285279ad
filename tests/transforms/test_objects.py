"""A box that vanishes loses its label, and mirrored keypoints change places with all their values."""

import os

import numpy as np
import pytest
from transforms.piping import Given, after, noise, run, signature_of

import genloader as gl
from genloader import transforms as T
from genloader.sources import Arrays

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
pytestmark = pytest.mark.filterwarnings("error::genloader.GenloaderWarning")

IMAGE = noise(16, 32, 3)
CORNER_AND_MIDDLE = np.float32([[30, 14, 32, 16], [14, 6, 18, 10]])
PHOTO = gl.Field((None, None, 3), "uint8")
BOXES, LABELS = gl.Field((None, 4), "float32", -1), gl.Field((None,), "int64", -1)


def library():
    return pytest.importorskip("albumentations")


CROPS = {
    "CenterCrop": lambda **named: T.CenterCrop(8, **named),
    "RandomCrop": lambda **named: T.RandomCrop((16, 20), **named),
    "RandomResizedCrop": lambda **named: T.RandomResizedCrop(8, scale=0.5, ratio=1, **named),
    "Resize": lambda **named: T.Resize(8, crop_to_aspect_ratio=True, **named),
    "RandomAffine": lambda **named: T.RandomAffine(scale=2, **named),
    "RandomRotation": lambda **named: T.RandomRotation((90, 90), **named),
    "Albumentations": lambda **named: T.Albumentations(library().CenterCrop(8, 8), **named),
}


@pytest.fixture(params=CROPS)
def crop(request):
    """A step that, with seed 0, removes the box in the corner and keeps the one in the middle."""
    return CROPS[request.param]


def test_a_box_that_is_cropped_away_loses_the_label_beside_it(crop):
    sample, signature = (IMAGE, {"boxes": CORNER_AND_MIDDLE, "labels": [3, 4]}), {"boxes": BOXES, "labels": LABELS}
    _, found = run(sample, crop(boxes="boxes"), signature=(PHOTO, signature))
    assert (found["boxes"][0].tolist(), found["labels"].tolist()) == ([-1] * 4, [-1, 4])


def test_a_box_that_is_cropped_away_loses_its_further_columns(crop):
    signature = PHOTO, gl.Field((None, 5), "float32", -1)
    _, boxes = run((IMAGE, np.c_[CORNER_AND_MIDDLE, [3, 4]]), crop(boxes=1), signature=signature)
    assert boxes[:, 4].tolist() == [-1, 4]


@pytest.mark.parametrize("dtype", ["int32", "uint8", "float32"])
def test_a_lost_label_is_no_class_if_its_field_has_the_default_pad(crop, dtype):
    sample = IMAGE, {"boxes": CORNER_AND_MIDDLE, "labels": np.array([3, 0], dtype)}
    assert run(sample, crop(boxes="boxes"))[1]["labels"].tolist() == [-1, 0]


def test_a_lost_class_in_a_further_column_is_no_class_either(crop):
    _, boxes = run((IMAGE, np.c_[CORNER_AND_MIDDLE, [3, 0]]), crop(boxes=1))
    assert boxes[:, 4].tolist() == [-1, 0]


def test_a_batch_is_padded_with_the_label_of_a_lost_box():
    samples = [(IMAGE, CORNER_AND_MIDDLE[:count], [3, 4][:count]) for count in (1, 2)]
    source = Given((PHOTO, BOXES, gl.Field((None,), "int64")), *samples).pipe(T.CenterCrop(8, boxes=1, aligned=[2]))
    assert next(iter(gl.Batches(source, workers=0)))[2].tolist() == [[-1, -1], [-1, 4]]


def test_a_field_that_is_declared_to_be_padded_with_zeros_keeps_that_pad():
    signature = PHOTO, BOXES, gl.Field((2,), "uint8", meta={"padded": True})
    step = T.CenterCrop(8, boxes=1, aligned=[2])
    assert run((IMAGE, CORNER_AND_MIDDLE, [3, 4]), step, signature=signature)[2].tolist() == [0, 4]


@pytest.mark.parametrize("step", [T.RandomFlip(p=1, boxes="boxes"), T.Resize(8, boxes="boxes")])
def test_the_padding_that_a_source_gives_its_labels_does_not_become_a_class(step):
    objects = {"boxes": np.float32([[2, 2, 9, 9], [-1] * 4]), "labels": np.array([3, -1])}
    assert run((IMAGE, objects), step)[1]["labels"].tolist() == [3, -1]


def test_every_aligned_field_gets_its_own_pad(crop):
    sample = IMAGE, CORNER_AND_MIDDLE, np.eye(2), np.array([b"cat", b"dog"], object), [0.5, 0.25]
    signature = PHOTO, BOXES, gl.Field((2, 2), "float32"), gl.Field((None,), "string"), gl.Field((None,), "float32", -9)
    _, _, *found = run(sample, crop(field=0, boxes=1, aligned=[2, 3, 4]), signature=signature)
    assert [part.tolist() for part in found] == [[[0, 0], [0, 1]], [b"", b"dog"], [-9, 0.25]]


@pytest.mark.parametrize("named", [{}, {"field": 0}])
def test_a_field_that_may_have_a_value_for_each_box_is_refused(crop, named):
    with pytest.raises(gl.SignatureError, match=r"pass aligned=\[2\]"):
        after((PHOTO, BOXES, LABELS), crop(boxes=1, **named))


def test_a_field_that_is_said_to_be_unrelated_stays(crop):
    assert run((IMAGE, CORNER_AND_MIDDLE, np.array([3, 4])), crop(boxes=1, aligned=[]))[2].tolist() == [3, 4]


@pytest.mark.parametrize("step", [T.RandomFlip(boxes=1), T.Resize(8, boxes=1), T.AppendFlipped(boxes=1)])
def test_a_step_that_keeps_every_box_does_not_ask_about_labels(step):
    assert after((PHOTO, BOXES, LABELS), step)[2] == LABELS


def test_labels_that_were_named_once_follow_in_later_steps():
    steps = T.Resize((16, 32), boxes=1, aligned=[2]), T.CenterCrop(8), T.FilterBoxes()
    assert run((IMAGE, CORNER_AND_MIDDLE, np.array([3, 4])), *steps)[2].tolist() == [4]


@pytest.mark.parametrize("labels", [LABELS, gl.Field((2,), "int64")])
def test_a_lost_label_is_a_row_of_zeros_after_one_hot(labels):
    sample, signature = (IMAGE, CORNER_AND_MIDDLE, [0, 1]), (PHOTO, BOXES, labels)
    steps = T.CenterCrop(8, boxes=1, aligned=[2]), T.OneHot(2, field=2)
    assert run(sample, *steps, signature=signature)[2].tolist() == [[0, 0], [0, 1]]


def test_labels_follow_in_blocks_and_workers():
    source = Arrays([IMAGE] * 3, np.stack([CORNER_AND_MIDDLE] * 3), np.array([[3, 4]] * 3))
    with gl.Batches(source.pipe(T.CenterCrop(8, boxes=1, aligned=[2])), workers=1) as batches:
        assert next(iter(batches))[2].tolist() == [[-1, 4]] * 3


def test_the_label_of_a_single_box_can_be_aligned():
    signature = PHOTO, gl.Field((4,), "float32"), gl.Field((), "int64", -1)
    step = T.CenterCrop(8, boxes=1, aligned=[2])
    assert [run((IMAGE, box, 3), step, signature=signature)[2] for box in CORNER_AND_MIDDLE] == [-1, 3]


def test_the_keypoints_of_an_object_vanish_with_its_box():
    points = np.float32([[[1, 1], [2, 1]], [[15, 7], [16, 7]]])
    steps = T.CenterCrop(8, boxes=1, keypoints=2, aligned=[2]), T.RandomFlip(p=1, swap=[(0, 1)])
    assert run((IMAGE, CORNER_AND_MIDDLE, points), *steps)[2].tolist() == [[[0, 0], [0, 0]], [[3, 3], [4, 3]]]


def test_keypoints_that_may_belong_to_each_box_are_refused():
    with pytest.raises(gl.SignatureError, match=r"pass aligned=\[2\]"):
        after((PHOTO, BOXES, gl.Field((None, 17, 3), "float32")), T.CenterCrop(8, boxes=1, keypoints=2))


def test_being_aligned_does_not_leave_unnamed_keypoints_behind():
    with pytest.raises(gl.SignatureError, match="keypoints=2"):
        after((PHOTO, BOXES, gl.Field((None, 2), "float32")), T.FilterBoxes(aligned=[2]), T.RandomFlip())


def test_labels_whose_boxes_a_map_has_renamed_are_refused():
    renamed = gl.Map(dict, {"image": PHOTO, "corners": BOXES, "classes": LABELS})
    steps = T.FilterBoxes(aligned=["classes"]), renamed, T.CenterCrop(8, boxes="corners")
    with pytest.raises(gl.SignatureError, match="pass aligned=\\['classes'\\]"):
        after({"image": PHOTO, "boxes": BOXES, "classes": LABELS}, *steps)


def test_labels_of_another_length_are_refused():
    with pytest.raises(ValueError, match=r"has the shape \(3,\)"):
        run(
            (IMAGE, CORNER_AND_MIDDLE, [1, 2, 3]),
            T.CenterCrop(8, boxes=1, aligned=[2]),
            signature=(PHOTO, BOXES, LABELS),
        )


FACE = np.float32([[15, 9, 2], [10, 4, 2], [20, 5, 1]])  # a nose and two eyes
MIRRORED_FACE = [[16, 9, 2], [11, 5, 1], [21, 4, 2]]


@pytest.fixture(params=["RandomFlip", "AppendFlipped", "Albumentations"])
def mirror(request):
    """Gives a sample as that step mirrors it."""

    def mirrored(sample, signature=None, **named):
        if request.param == "AppendFlipped":
            source = Given(signature or signature_of(sample), sample)
            (batch,) = gl.Batches(source, batch_transforms=[T.AppendFlipped(**named)], workers=0)
            return [part[1] for part in batch]
        if request.param == "RandomFlip":
            return run(sample, T.RandomFlip(p=1, **named), signature=signature)
        return run(sample, T.Albumentations(library().HorizontalFlip(p=1), **named), signature=signature)

    return mirrored


@pytest.mark.parametrize("shape", [(3, 3), (None, 3)])
def test_mirroring_several_keypoints_needs_swap(mirror, shape):
    with pytest.raises(gl.SignatureError, match=r"swap=\[\] for none"):
        mirror((IMAGE, FACE), (PHOTO, gl.Field(shape, "float32")), keypoints=1)


def test_pairs_change_places_with_their_further_columns(mirror):
    assert mirror((IMAGE, FACE), keypoints=1, swap=[(1, 2)])[1].tolist() == MIRRORED_FACE


def test_pairs_change_places_within_each_object(mirror):
    assert mirror((IMAGE, np.stack([FACE] * 2)), keypoints=1, swap=[(1, 2)])[1].tolist() == [MIRRORED_FACE] * 2


def test_a_missing_point_changes_places_too(mirror):
    signature = PHOTO, gl.Field((2, 2), "float32", -1)
    assert mirror((IMAGE, [[10, 4], [-1, -1]]), signature, keypoints=1, swap=[(0, 1)])[1].tolist() == [
        [-1, -1],
        [21, 4],
    ]


def test_a_value_for_each_keypoint_changes_places_or_is_refused(mirror):
    sample = IMAGE, FACE, np.array([7, 8, 9])
    with pytest.raises(gl.SignatureError, match=r"pass aligned=\[2\]"):
        mirror(sample, keypoints=1, swap=[(1, 2)])
    assert mirror(sample, keypoints=1, swap=[(1, 2)], aligned=[2])[2].tolist() == [7, 9, 8]


@pytest.mark.parametrize("shape", [(3, 3), (None, 3)])
def test_a_pair_past_the_last_keypoint_is_refused(mirror, shape):
    with pytest.raises(ValueError, match="swap="):
        mirror((IMAGE, FACE), (PHOTO, gl.Field(shape, "float32")), keypoints=1, swap=[(2, 3)])


def test_swap_without_keypoints_is_refused():
    with pytest.raises(gl.SignatureError, match="Check keypoints="):
        after(PHOTO, T.RandomFlip(swap=[(0, 1)]))


@pytest.mark.parametrize("swap", [(1, 2), [(1, 1)], [(0, 1), (1, 2)], [(0, 1, 2)], [(-1, 0)], [(0.5, 1)], "", True])
def test_swap_takes_only_separate_pairs(swap):
    with pytest.raises(ValueError, match="a list of pairs"):
        T.RandomFlip(swap=swap)


def test_a_sample_that_is_not_flipped_keeps_its_order():
    np.testing.assert_array_equal(run((IMAGE, FACE), T.RandomFlip(p=0, keypoints=1, swap=[(1, 2)]))[1], FACE)


def turn(face):
    """Whether the way from the nose over the first eye to the second goes clockwise."""
    return np.linalg.det(face[1:, :2] - face[0, :2]) > 0


def across(keypoints, shape, **params):
    return np.c_[shape[1] - 1 - keypoints[:, 0], keypoints[:, 1:]]


PIPELINES = {
    "two flips": lambda A: [A.HorizontalFlip(), A.VerticalFlip()],
    "transposed": lambda A: [A.Transpose(), A.RandomRotate90()],
    "symmetries": lambda A: [A.D4(), A.SquareSymmetry()],
    "one of": lambda A: A.OneOf([A.HorizontalFlip(), A.Sequential([A.VerticalFlip(), A.Transpose()], p=1)], p=0.8),
    "repeated": lambda A: A.SomeOf([A.HorizontalFlip(), A.VerticalFlip()], n=2, replace=True),
    "negative scale": lambda A: A.Affine(scale={"x": (-1, -1), "y": (1, 1)}, keep_ratio=False),
    "own function": lambda A: A.Lambda(image=lambda image, **_: image[:, ::-1], keypoints=across, p=0.5),
}


@pytest.mark.filterwarnings("ignore:Using lambda")
@pytest.mark.parametrize("name", PIPELINES)
def test_albumentations_swaps_exactly_the_samples_that_end_up_mirrored(name):
    pipeline = PIPELINES[name](library())
    with pytest.raises(gl.SignatureError, match="swap="):
        run((IMAGE, FACE), T.Albumentations(pipeline, keypoints=1))
    source = Given(signature_of((IMAGE, FACE)), *[(IMAGE, FACE)] * 24)
    source = source.pipe(T.Albumentations(pipeline, keypoints=1, swap=[(1, 2)]))
    faces = [face for _, face in gl.Batches(source, None, workers=0, seed=0)]
    assert {turn(face) for face in faces} == {turn(FACE)}
    assert {face[1, 2] for face in faces} == {1, 2}


def test_albumentations_that_cannot_mirror_needs_no_swap():
    A = library()
    pipeline = [A.Rotate(), A.Affine(scale=(0.5, 2)), A.RandomRotate90(), A.Lambda()]
    assert run((IMAGE, FACE), T.Albumentations(pipeline, keypoints=1))[1][:, 2].tolist() == [2, 2, 1]


def test_a_field_that_fits_both_boxes_and_swapped_keypoints_is_refused():
    step = T.Albumentations(library().D4(), boxes=1, keypoints=2, swap=[(0, 1)], aligned=[3])
    with pytest.raises(gl.SignatureError, match="aligned_with"):
        after((PHOTO, BOXES, gl.Field((None, 2), "float32"), LABELS), step)
