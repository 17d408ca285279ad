"""ConvertBoxes and FilterBoxes."""

import itertools
import typing

import numpy as np
import pytest
from transforms.piping import Given, after, run

import genloader as gl
from genloader import transforms as T
from genloader.transforms.image.coordinates import BoxFormat

pytestmark = pytest.mark.filterwarnings("error::genloader.GenloaderWarning")

FORMATS = typing.get_args(BoxFormat)
IMAGE = np.zeros((20, 50, 3), "uint8")
CORNERS = np.float32([[5, 2, 25, 12], [30, 0, 50, 20]])
PHOTO, BOXES, LABELS = (
    gl.Field((None, None, 3), "uint8"),
    gl.Field((None, 4), "float32", -1),
    gl.Field((None,), "int64", -1),
)
OBJECTS = PHOTO, {"boxes": BOXES, "labels": LABELS}


def test_every_conversion_agrees_with_keras():
    from keras.utils import bounding_boxes

    def by_keras(boxes, source, target):
        return np.asarray(bounding_boxes.convert_format(boxes[None], source, target, height=20, width=50))[0]

    for source, target in itertools.product(FORMATS, repeat=2):
        given = by_keras(CORNERS, "xyxy", source)
        _, converted = run((IMAGE, given), T.ConvertBoxes(source, target))
        np.testing.assert_allclose(converted, by_keras(CORNERS, "xyxy", target), atol=1e-5)


@pytest.mark.parametrize("pad", [-1, 0, -100, np.nan])
@pytest.mark.parametrize("target", FORMATS)
def test_padding_and_further_columns_stay(pad, target):
    boxes = np.float32([[5, 2, 20, 10, 7], [pad] * 4 + [8], [-1] * 4 + [9]])
    signature = PHOTO, gl.Field((None, 5), "float32", pad)
    steps = T.ConvertBoxes("xywh", target), T.ConvertBoxes(target, "xyxy")
    np.testing.assert_array_equal(run((IMAGE, boxes), steps[0], signature=signature)[1][1:], boxes[1:])
    np.testing.assert_allclose(run((IMAGE, boxes), *steps, signature=signature)[1][0], [5, 2, 25, 12, 7], atol=1e-5)


def test_one_box_no_box_and_whole_numbers():
    assert run(np.array([1, 2, 3, 4]), T.ConvertBoxes("xywh", "center_xywh", boxes=0)).tolist() == [2.5, 4, 3, 4]
    assert run((IMAGE, CORNERS[:0]), T.ConvertBoxes("xyxy", "rel_yxyx"), signature=(PHOTO, BOXES))[1].shape == (0, 4)


def test_converted_boxes_move_with_their_image():
    shares = CORNERS / [50, 20, 50, 20]
    _, boxes = run((IMAGE, shares), T.Resize((40, 100), field=0), T.ConvertBoxes("rel_xyxy", "xyxy"), T.RandomFlip(p=1))
    np.testing.assert_allclose(boxes, [[50, 4, 90, 24], [0, 0, 40, 40]], atol=1e-5)


def test_batches_are_converted_unless_padding_hides_the_images_size():
    source = Given((PHOTO, BOXES), (IMAGE, CORNERS), (IMAGE[:10], CORNERS[:1]))
    ((_, boxes),) = gl.Batches(source, batch_transforms=[T.ConvertBoxes("xyxy", "rel_xywh")], workers=0)
    np.testing.assert_allclose(boxes[1], [[0.1, 0.1, 0.4, 0.5], [-1] * 4])
    with pytest.raises(gl.SignatureError, match="single samples"):
        list(gl.Batches(source, batch_transforms=[T.ConvertBoxes("rel_xyxy", "xyxy")], workers=0))


@pytest.mark.parametrize("step", [T.RandomFlip(), T.Resize(8), T.RandomCrop(8), T.FilterBoxes(), T.AppendFlipped()])
@pytest.mark.parametrize("between", [[], [gl.Map(lambda *parts: parts)], [gl.Map(lambda *parts: parts, OBJECTS)]])
def test_a_step_that_needs_corners_refuses_another_format(step, between):
    with pytest.raises(gl.SignatureError, match=r"holds yxyx. Put ConvertBoxes\('yxyx', 'xyxy'\)"):
        after(OBJECTS, T.ConvertBoxes("xyxy", "yxyx"), *between, step)


@pytest.mark.parametrize("earlier", [T.ConvertBoxes("xywh", "xyxy"), T.RandomFlip(boxes="boxes")])
def test_a_source_format_that_is_known_to_be_wrong_is_refused(earlier):
    with pytest.raises(gl.SignatureError, match="Pass source='xyxy'"):
        after(OBJECTS, earlier, T.ConvertBoxes("xywh", "xyxy"))
    declared = gl.Field((None, 4), "float32", meta={"box_format": "xywh"})
    after(OBJECTS, earlier, gl.Map(np.asarray, declared, field="boxes"), T.ConvertBoxes("xywh", "xyxy"))


def test_bad_arguments_and_fields():
    with pytest.raises(ValueError, match="source must be one of"):
        T.ConvertBoxes("coco", "xyxy")
    with pytest.raises(gl.SignatureError, match="Name it with boxes="):
        after((PHOTO, BOXES, BOXES), T.FilterBoxes())
    with pytest.raises(gl.SignatureError, match="an image, for its size"):
        after((BOXES, PHOTO), T.ConvertBoxes("xyxy", "rel_xyxy"))
    with pytest.raises(gl.SignatureError, match="a row for each of the boxes"):
        run((IMAGE, CORNERS, np.arange(3)), T.FilterBoxes(aligned=[2]))
    with pytest.raises(ValueError, match="has 3 rows, but"):
        run((IMAGE, {"boxes": CORNERS, "labels": np.arange(3)}), T.FilterBoxes(), signature=OBJECTS)


MIXED = np.float32([[0, 0, 9, 9], [3, 3, 3.5, 9], [-1] * 4, [4, 4, 4, 4], [1, 1, 3, 3], [0, 0, 9, 1]])


@pytest.mark.parametrize(("min_size", "kept"), [(0, [0, 1, 4, 5]), (1, [0, 4, 5]), (2, [0, 4]), (10, [])])
def test_small_boxes_go_with_their_rows(min_size, kept):
    names, outlines = np.array(list("abcdef"), object), np.arange(24).reshape(6, 2, 2)
    signature = PHOTO, gl.Field((6, 4), "float32"), gl.Field((6,), "string"), gl.Field((6, 2, 2), "int64")
    step = T.FilterBoxes(min_size, aligned=[2, 3])
    _, *found = run((IMAGE, MIXED, names, outlines), step, signature=signature)
    np.testing.assert_equal(found, [MIXED[kept], names[kept], outlines[kept]])
    assert [field.shape[0] for field in after(signature, step)[1:]] == [None] * 3


@pytest.mark.parametrize("before", [[], [T.OneHot(6, field="labels")], [gl.Map(lambda *parts: parts, OBJECTS)]])
def test_the_labels_beside_the_boxes_need_no_naming(before):
    _, found = run((IMAGE, {"boxes": MIXED, "labels": np.arange(6)}), *before, T.FilterBoxes(), signature=OBJECTS)
    assert (found["labels"].argmax(axis=1) if found["labels"].ndim == 2 else found["labels"]).tolist() == [0, 4, 5]


def test_a_field_that_may_have_a_row_for_each_box_is_refused():
    with pytest.raises(gl.SignatureError, match=r"pass aligned=\[2\]"):
        after((PHOTO, BOXES, LABELS), T.FilterBoxes())


@pytest.mark.parametrize(("meta", "aligned"), [({"kind": "tokens"}, None), ({}, [])])
def test_a_field_that_is_declared_unrelated_keeps_its_rows(meta, aligned):
    signature = PHOTO, BOXES, gl.Field((None,), "int64", meta=meta)
    assert len(run((IMAGE, MIXED, np.arange(6)), T.FilterBoxes(aligned=aligned), signature=signature)[2]) == 6


def test_a_second_filter_drops_the_rows_that_the_first_was_told_of():
    sample = IMAGE, np.float32([[0, 0, 0, 0], [1, 1, 3, 3], [1, 1, 9, 9]]), np.arange(3)
    assert run(sample, T.FilterBoxes(aligned=[2]), T.FilterBoxes(5))[2].tolist() == [2]


@pytest.mark.parametrize("boxes", [CORNERS / 50, np.float32([[30, 5, 10, 10]])])
def test_filtering_boxes_in_an_undeclared_format_is_refused(boxes):
    with pytest.raises(gl.SignatureError, match="with ConvertBoxes"):
        run((IMAGE, boxes), T.FilterBoxes())


@pytest.mark.parametrize(("source", "boxes"), [("xyxy", [[30, 5, 10, 10]]), ("rel_xyxy", CORNERS)])
def test_a_source_format_that_the_values_contradict_is_refused(source, boxes):
    with pytest.raises(gl.SignatureError, match="Pass the format that they have"):
        run((IMAGE, np.float32(boxes)), T.ConvertBoxes(source, "xywh"))
