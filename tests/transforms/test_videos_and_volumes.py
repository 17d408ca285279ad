"""A field's kind says which axes are space, so the image steps serve clips and volumes too."""

import numpy as np
import pytest
from scipy import ndimage
from transforms.piping import Given, after, noise, run

import genloader as gl
from genloader import transforms as T


def video(*shape, dtype="uint8"):
    return gl.Field(shape, dtype, meta={"kind": "video"})


def mask(*shape):
    return gl.Field(shape, "int32", meta={"kind": "mask"})


VOLUME = gl.Field((None, None, None, 1), "float32", meta={"kind": "volume"})
SCAN = VOLUME, mask(None, None, None)
VOXELS = noise(6, 8, 10, 1, dtype="float32")
LABELS = np.arange(480, dtype="int32").reshape(6, 8, 10)
NUMBERED = LABELS[..., None].astype("float32"), LABELS
MOVES = [
    T.Resize((6, 9)),
    T.Resize(7, pad_to_aspect_ratio=True),
    T.Resize(6, keep_aspect_ratio=True),
    T.CenterCrop(5),
    T.RandomCrop(11, padding=2),
    T.RandomResizedCrop(6),
    T.RandomFlip(p=1),
    T.RandomFlip("vertical", p=1),
    T.RandomRot90(),
    T.RandomAffine(30, translate=0.2, fill=9),
]


def name(step):
    return type(step).__name__


@pytest.mark.parametrize("channels", [(), (1,), (3,)])
@pytest.mark.parametrize("step", [*MOVES, T.GaussianBlur(), T.RandomErasing(p=1), T.ColorJitter(0.5, 0, 0.5)], ids=name)
def test_each_frame_changes_as_an_image_would_with_the_same_draws(step, channels):
    clip = noise(4, 10, 12, *channels)
    changed = run(clip, step, signature=video(4, None, None, *channels), seed=3)
    np.testing.assert_array_equal(changed, [run(frame, step, seed=3) for frame in clip])


@pytest.mark.parametrize("step", MOVES, ids=name)
def test_a_clips_mask_and_boxes_move_as_those_of_an_image(step):
    clip, masks, boxes = noise(2, 10, 12, 3), noise(2, 10, 12, dtype="int32"), np.float32([[3, 2, 9, 8]])
    corners = gl.Field((None, 4), "float32", meta={"kind": "boxes"})
    moved = run((clip, masks, boxes), step, signature=(video(2, 10, 12, 3), mask(2, 10, 12), corners), seed=3)
    of_image = gl.Field((10, 12, 3), "uint8"), mask(10, 12), corners
    _, last_mask, last_boxes = run((clip[1], masks[1], boxes), step, signature=of_image, seed=3)
    np.testing.assert_array_equal(moved[1][1], last_mask)
    np.testing.assert_array_equal(moved[2], last_boxes)


def test_contrast_turns_about_the_mean_of_the_whole_clip():
    clip = np.uint8([100, 140]).reshape(2, 1, 1, 1)
    changed = run(clip, T.ColorJitter(contrast=0.9), signature=video(2, 1, 1, 1))
    assert changed.sum() == 240 and changed[0] != 100


def test_a_clip_is_flipped_from_left_to_right_in_blocks_and_in_batches():
    clips = noise(2, 3, 4, 5)
    source = Given(video(3, 4, 5), *clips).pipe(T.RandomFlip(p=1), T.CenterCrop((4, 3)), T.RandomCrop((4, 3)))
    (batch,) = gl.Batches(source, 2, batch_transforms=[T.AppendFlipped()], workers=0)
    np.testing.assert_array_equal(batch, np.concatenate([clips[..., 3:0:-1], clips[..., 1:4]]))


def test_relative_boxes_are_shares_of_a_frame():
    signature = video(2, 10, 20, 3), gl.Field((1, 4), "float32")
    sample = noise(2, 10, 20, 3), np.float32([[0, 0, 0.5, 0.5]])
    assert run(sample, T.ConvertBoxes("rel_xyxy", "xyxy"), signature=signature)[1].tolist() == [[0, 0, 10, 5]]


@pytest.mark.parametrize(("direction", "axis"), [("depth", 0), ("vertical", 1), ("horizontal", 2)])
def test_a_volume_is_flipped_along_the_named_axis(direction, axis):
    source = Given(SCAN, NUMBERED).pipe(T.RandomFlip(direction, p=1))
    ((voxels, labels),) = gl.Batches(source, batch_transforms=[T.AppendFlipped(direction)], workers=0)
    np.testing.assert_array_equal(labels, [np.flip(LABELS, axis), LABELS])
    np.testing.assert_array_equal(voxels[..., 0], labels)


@pytest.mark.parametrize(
    ("step", "shape"),
    [
        (T.Resize((3, 5, 14), interpolation="nearest"), (3, 5, 14)),
        (T.Resize((4, 4, 4), interpolation="nearest", crop_to_aspect_ratio=True), (4, 4, 4)),
        (T.Resize((5, 5, 5), interpolation="nearest", pad_to_aspect_ratio=True), (5, 5, 5)),
        (T.Resize(3, interpolation="nearest", keep_aspect_ratio=True), (3, 4, 5)),
        (T.RandomCrop((8, 4, 4), padding=(0, 1, 2)), (8, 4, 4)),
    ],
)
def test_a_volume_and_its_mask_stay_together(step, shape):
    voxels, labels = run(NUMBERED, step, signature=SCAN)
    assert labels.shape == shape
    np.testing.assert_array_equal(voxels[..., 0], labels)


def test_center_crop_takes_the_middle_of_a_volume():
    np.testing.assert_array_equal(run(NUMBERED, T.CenterCrop((2, 4, 6)), signature=SCAN)[1], LABELS[2:4, 2:6, 2:8])


def test_resizing_a_volume_is_trilinear():
    expected = ndimage.zoom(VOXELS, (1.5, 0.5, 2, 1), order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(run(VOXELS, T.Resize((9, 4, 20)), signature=VOLUME), expected, atol=1e-5)


def test_a_volume_is_blurred_along_all_its_axes():
    expected = ndimage.gaussian_filter(VOXELS, (1, 1, 1, 0), mode="mirror")
    np.testing.assert_allclose(run(VOXELS, T.GaussianBlur(1), signature=VOLUME), expected, atol=1e-5)


def test_a_volume_turns_about_its_depth_axis():
    turned = [run(NUMBERED, T.RandomRot90(), signature=SCAN, seed=seed)[1] for seed in range(20)]
    assert {one.tobytes() for one in turned} == {np.rot90(LABELS, k, (1, 2)).tobytes() for k in range(4)}


def test_a_quarter_turn_frees_the_sides_unless_they_are_equal():
    shapes = [after(video(2, 8, width, 3), T.RandomRot90()).shape for width in (8, 9)]
    assert shapes == [(2, 8, 8, 3), (2, None, None, 3)]


def test_a_mask_that_is_changed_alone_has_the_axes_of_its_volume():
    assert after(SCAN, T.Resize((2, 3, 4), field=1))[1].shape == (2, 3, 4)


def crops_of(labels, foreground, count):
    source = Given(SCAN, *[(labels[..., None].astype("float32"), labels)] * count)
    ((_, crops),) = gl.Batches(source.pipe(T.RandomCrop((3, 3, 3), foreground=foreground)), count, workers=0)
    return crops


def test_the_asked_share_of_crops_is_centred_on_the_mask():
    labels = np.zeros((12, 12, 12), "int32")
    labels[7, 2, 9] = 4
    assert np.mean(crops_of(labels, 0.6, 400)[:, 1, 1, 1] == 4) == pytest.approx(0.6, abs=0.07)


def test_a_crop_of_foreground_at_the_edge_stays_inside():
    labels = np.zeros((12, 12, 12), "int32")
    labels[0, 11, 5] = 4
    assert crops_of(labels, 1, 5)[:, 0, 2, 1].tolist() == [4] * 5


def test_an_empty_mask_gives_a_crop_from_anywhere():
    assert crops_of(np.zeros((5, 5, 5), "int32"), 1, 2).shape == (2, 3, 3, 3)


@pytest.mark.parametrize("steps", [[], [T.OneHot(2, field=1)]])
def test_padding_and_the_first_class_are_no_foreground(steps):
    labels = np.zeros((9, 9), "int32")
    labels[6, 6], labels[:3] = 1, -1
    signature = gl.Field((9, 9), "int32"), gl.Field((9, 9), "int32", -1, meta={"kind": "mask", "padded": True})
    steps = [*steps, T.RandomCrop(1, foreground=1)]
    assert [run((labels, labels), *steps, signature=signature, seed=seed)[0].item() for seed in range(5)] == [1] * 5


@pytest.mark.parametrize("kind", ["video", "volume"])
def test_cutmix_weighs_labels_by_the_share_that_it_pasted(kind):
    signature = gl.Field((4, 8, 8, 1), "float32", meta={"kind": kind}), gl.Field((1,), "float32")
    source = Given(signature, *[(np.full((4, 8, 8, 1), value), [value]) for value in (0.0, 1.0)])
    ((mixed, labels),) = gl.Batches(source, batch_transforms=[T.CutMix(50)], workers=0)
    np.testing.assert_allclose(mixed.mean(axis=(1, 2, 3)), labels, atol=1e-6)
    assert (mixed == mixed[:, :1]).all() == (kind == "video")


def test_a_slice_of_a_volume_is_no_volume():
    middle = gl.Map(lambda volume: volume[3], gl.Field((None, None, 1), "float32"))
    assert run(VOXELS, middle, T.CenterCrop(4), signature=VOLUME).shape == (4, 4, 1)


BOXES = gl.Field((None, 4), "float32", meta={"kind": "boxes"})
INSTANCES = gl.Field((None, None, None), "uint8", meta={"kind": "instance_masks"})
CLIP = video(4, None, None, 3)


@pytest.mark.parametrize(
    ("signature", "step", "message"),
    [
        (gl.Field((4, 8, 8, 3), "uint8"), T.RandomFlip(), '"kind": "video"'),
        (gl.Field((8, 8, 3), "uint8"), T.Resize((4, 4, 3)), r"Pass size=\(height, width\)"),
        (CLIP, T.RandomCrop((2, 4, 4)), "a volume for three numbers"),
        (CLIP, T.RandomFlip("depth"), 'a volume for direction="depth"'),
        (CLIP, T.AppendFlipped("depth"), 'a volume for direction="depth"'),
        (video(8, 8), T.RandomFlip(), r"a video, \(frames, height, width\)"),
        ((CLIP, mask(5, None, None)), T.RandomFlip(), "with frames, height, width first"),
        ((CLIP, mask(None, None)), T.Resize(4), "with frames, height, width first"),
        ((CLIP, INSTANCES), T.Resize(4), "an image for the instance masks"),
        ((CLIP, CLIP), T.Resize(4), "was not told whether"),
        (VOLUME, T.Resize(4), r"size=\(depth, height, width\)"),
        (VOLUME, T.RandomCrop((4, 4, 4), padding=1), r"padding=\(depth, height, width\)"),
        (VOLUME, T.RandomCrop((4, 4, 4), foreground=0.5), "moves no mask"),
        (VOLUME, T.RandomResizedCrop(4), "use RandomCrop and Resize"),
        (VOLUME, T.RandomErasing(), "an image or a video"),
        ((VOLUME, BOXES), T.RandomFlip(), "no depth"),
        ((VOLUME, BOXES), T.ConvertBoxes("rel_xyxy", "xyxy"), "no depth"),
        (SCAN[::-1], T.RandomFlip(), "looks like the image"),
    ],
)
def test_what_a_step_cannot_serve_is_refused_when_the_pipe_is_built(signature, step, message):
    with pytest.raises(gl.SignatureError, match=message):
        after(signature, step)


def test_a_mask_of_another_depth_is_an_error():
    with pytest.raises(ValueError, match=r"is \(5, 8, 10\), but its image is \(6, 8, 10\)"):
        run((VOXELS, LABELS[1:]), T.RandomRotation(10), signature=SCAN)


@pytest.mark.parametrize("named", [{}, {"field": 0}, {"aligned": []}])
@pytest.mark.parametrize(
    "step",
    [
        lambda **named: T.TimeShift((0.5, 0.5), **named),
        lambda **named: T.PadOrTrim(2, position="center", **named),
        lambda **named: T.Window(5, **named),
    ],
)
def test_a_clips_mask_moves_with_it_in_time(step, named):
    clip, moved = run(NUMBERED, step(**named), signature=(video(6, 8, 10, 1, dtype="float32"), mask(6, 8, 10)))
    np.testing.assert_array_equal(moved, clip[..., 0])


@pytest.mark.parametrize(("kind", "shape"), [("boxes", (6, 4)), ("keypoints", (None, 17, 2))])
def test_coordinates_that_may_belong_to_each_frame_are_not_left_behind_in_time(kind, shape):
    with pytest.raises(gl.SignatureError, match=r"pass aligned=\[1\]"):
        after((video(6, 8, 10), gl.Field(shape, "float32", meta={"kind": kind})), T.TimeShift())
