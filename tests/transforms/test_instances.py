"""Each object's mask and keypoints move with the image, and are filtered with its box."""

import numpy as np
import pytest
from transforms.piping import Given, after, noise, run

import genloader as gl
from genloader import transforms as T

IMAGE = gl.Field((None, None, 3), "uint8", meta={"kind": "image"})
OBJECTS = {
    "boxes": gl.Field((None, 4), "float32", -1, meta={"kind": "boxes", "box_format": "xyxy"}),
    "labels": gl.Field((None,), "int64", -1, meta={"kind": "label"}),
    "masks": gl.Field((None, None, None), "uint8", meta={"kind": "instance_masks"}),
    "keypoints": gl.Field((None, 3, 3), "float32", meta={"kind": "keypoints"}),
}
CORNERS = [[2, 2, 6, 6], [14, 8, 20, 14], [24, 14, 30, 22]]
STEPS = [
    T.Resize((48, 64)),
    T.Resize(64, pad_to_aspect_ratio=True),
    T.CenterCrop(12),
    T.RandomCrop(16, foreground=0.5),
    T.RandomFlip(p=1, swap=[(0, 1)]),
    T.RandomRot90(),
    T.RandomAffine((90, 90), fill=0),
]


def scene(corners=CORNERS):
    """Each mask fills its box. Two keypoints lie in its corners, and the third is missing."""
    masks = np.zeros((len(corners), 24, 32), "uint8")
    for mask, (left, top, right, bottom) in zip(masks, corners):
        mask[top:bottom, left:right] = 1
    points = [[[left, top, 2], [right - 1, bottom - 1, 1], [0, 0, 0]] for left, top, right, bottom in corners]
    objects = {"boxes": corners, "labels": list(range(len(corners))), "masks": masks, "keypoints": points}
    return noise(24, 32, 3), objects


def moved(sample, *steps, seed=0):
    return run(sample, *steps, signature=(IMAGE, OBJECTS), seed=seed)


def box_around(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("step", STEPS, ids=lambda step: type(step).__name__)
def test_each_box_keeps_its_own_mask_and_keypoints(step):
    for seed in range(12):
        image, objects = moved(scene(), step, T.FilterBoxes(), seed=seed)
        assert objects["masks"].shape == (len(objects["boxes"]), *image.shape[:2])
        for box, mask, points in zip(objects["boxes"], objects["masks"], objects["keypoints"], strict=True):
            np.testing.assert_allclose(box_around(mask), box, atol=1e-4)
            assert points[2].tolist() == [0, 0, 0]
            assert (points[:2, :2].min(axis=0) <= box[:2] + 0.5).all()
            assert (points[:2, :2].max(axis=0) >= box[2:] - 1.501).all()


@pytest.mark.parametrize("masks", [[], np.zeros((0, 24, 32), "uint8")])
@pytest.mark.parametrize("step", STEPS, ids=lambda step: type(step).__name__)
def test_an_image_without_objects_has_no_rows(step, masks):
    image, objects = scene([])
    image, objects = moved((image, {**objects, "masks": masks}), step, T.FilterBoxes())
    assert [one.shape for one in objects.values()] == [(0, 4), (0,), (0, *image.shape[:2]), (0, 3, 3)]


def test_the_keypoints_of_a_vanished_box_become_missing():
    _, objects = moved(scene(), T.CenterCrop(12))
    assert objects["keypoints"][:, :, 2].tolist() == [[0, 0, 0], [2, 1, 0], [0, 0, 0]]


def test_visibility_changes_places_with_its_point():
    _, objects = moved(scene(), T.RandomFlip(p=1, swap=[(0, 1)]))
    assert objects["keypoints"][0].tolist() == [[26, 5, 1], [29, 2, 2], [0, 0, 0]]


def test_a_batch_of_instance_masks_is_mirrored():
    source = Given((IMAGE, OBJECTS), scene(), scene([]))
    ((_, objects),) = gl.Batches(source, batch_transforms=[T.AppendFlipped(swap=[])], workers=0)
    np.testing.assert_array_equal(objects["masks"][2:], objects["masks"][:2, :, :, ::-1])


@pytest.mark.parametrize("step", [T.CenterCrop(12), T.FilterBoxes()])
def test_instance_masks_outside_the_dict_of_the_boxes_must_be_named(step):
    with pytest.raises(gl.SignatureError, match=r"pass aligned=\[2\]"):
        after((IMAGE, OBJECTS["boxes"], OBJECTS["masks"]), step)


def test_named_instance_masks_are_filtered():
    image, objects = scene()
    signature = IMAGE, OBJECTS["boxes"], OBJECTS["masks"]
    steps = T.CenterCrop(12, aligned=[2]), T.FilterBoxes()
    assert run((image, objects["boxes"], objects["masks"]), *steps, signature=signature)[2].shape == (1, 12, 12)


def test_fewer_masks_than_boxes_are_an_error():
    image, objects = scene()
    with pytest.raises(ValueError, match="rows"):
        moved((image, {**objects, "masks": objects["masks"][1:]}), T.Resize(8))


def test_mixing_refuses_instance_masks():
    with pytest.raises(gl.SignatureError, match="without masks"):
        after((IMAGE, gl.Field((2,), "float32"), OBJECTS["masks"]), T.MixUp(label=1))


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    return pytest.importorskip("albumentations")


@pytest.mark.parametrize("count", [0, 1, 6])
def test_albumentations_moves_instance_masks(library, count):
    sample = scene((CORNERS * 2)[:count])
    _, objects = moved(sample, T.Albumentations([library.HorizontalFlip(p=1), library.Resize(48, 64)], swap=[]))
    _, expected = moved(sample, T.RandomFlip(p=1, swap=[]), T.Resize((48, 64)))
    np.testing.assert_array_equal(objects["masks"], expected["masks"], strict=True)


@pytest.mark.parametrize("kind", ["video", "volume"])
def test_albumentations_refuses_clips_and_volumes(library, kind):
    with pytest.raises(gl.SignatureError, match="use the built-in steps"):
        after(gl.Field((4, 8, 8), "uint8", meta={"kind": kind}), T.Albumentations(library.HorizontalFlip()))
