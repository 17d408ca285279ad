import numpy as np
import pytest
from transforms.piping import after, noise, read_only, run

import genloader as gl
from genloader import transforms as T

IMAGE, ONE_HOT = gl.Field((12, 20, 3), "uint8"), gl.Field((6,), "float32")
SHADES = np.arange(6, dtype="uint8") * 40
BATCH = np.broadcast_to(SHADES[:, None, None, None], (6, *IMAGE.shape)), np.eye(6, dtype="float32")


def on_batch(transform, signature, batch, seed=0):
    transform.output_signature(signature)
    return transform.apply(read_only(batch), np.random.default_rng(seed))


@pytest.mark.parametrize("transform", [T.MixUp(5), T.CutMix(5)])
@pytest.mark.parametrize("seed", range(5))
def test_a_label_tells_how_much_of_each_image_is_there(transform, seed):
    images, labels = on_batch(transform, (IMAGE, ONE_HOT), BATCH, seed)
    assert ((labels > 0).sum(axis=1) == 2).all()
    np.testing.assert_allclose(labels.sum(axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(images.mean(axis=(1, 2, 3), dtype=float), labels @ SHADES, atol=1e-3)
    assert images.dtype == after((IMAGE, ONE_HOT), transform)[0].dtype


@pytest.mark.parametrize(("transform", "size"), [(T.MixUp(), 1), (T.CutMix(), 1), (T.MixUp(p=0), 6)])
def test_a_lone_or_unchosen_batch_is_unchanged(transform, size):
    batch = tuple(part[-size:] for part in BATCH)
    np.testing.assert_equal(on_batch(transform, (IMAGE, ONE_HOT), batch), batch)


@pytest.mark.parametrize(
    ("signature", "transform", "message"),
    [
        ((IMAGE, gl.Field((), "int64")), T.MixUp(), "OneHot"),
        (IMAGE, T.MixUp(), "label="),
        ((IMAGE, ONE_HOT, ONE_HOT), T.MixUp(), "label="),
        ((IMAGE, ONE_HOT), T.MixUp(label=0), "label="),
        ((gl.Field((None, None, 3), "uint8"), ONE_HOT), T.CutMix(), "Resize them first"),
        ((IMAGE, ONE_HOT, gl.Field((1, 4), "float32", meta={"kind": "boxes"})), T.CutMix(label=1), "without masks"),
    ],
)
def test_an_unsuitable_signature_is_refused(signature, transform, message):
    with pytest.raises(gl.SignatureError, match=message):
        after(signature, transform)


@pytest.mark.parametrize("transform", [T.MixUp(), T.CutMix(), T.AppendFlipped()])
def test_a_batch_transform_in_a_pipe_is_refused(transform):
    with pytest.raises(gl.SignatureError, match="Pass it to batch_transforms"):
        run((BATCH[0][0], BATCH[1][0]), transform)


@pytest.mark.parametrize(("direction", "axis"), [("horizontal", 2), ("vertical", 1)])
def test_flipped_copies_are_appended_and_the_rest_repeated(direction, axis):
    images, masks, names = noise(2, 12, 20, 3), noise(2, 12, 20, dtype="int64"), np.array([b"a", b"b"], object)
    signature = IMAGE, {"mask": gl.Field((12, 20), "int64"), "name": gl.Field((), "string")}
    transform = T.AppendFlipped(direction, mask="mask")
    doubled, rest = on_batch(transform, signature, (images, {"mask": masks, "name": names}))
    np.testing.assert_array_equal(doubled, np.append(images, np.flip(images, axis), axis=0))
    np.testing.assert_array_equal(rest["mask"], np.append(masks, np.flip(masks, axis), axis=0))
    assert rest["name"].tolist() == [b"a", b"b"] * 2


def test_padding_among_flipped_boxes_and_keypoints_stays_padding():
    signature = IMAGE, gl.Field((None, 4), "float32"), gl.Field((None, 2), "float32", pad=-1)
    batch = noise(1, 12, 20, 3), np.float32([[[1, 2, 5, 6], [0, 0, 0, 0]]]), np.float32([[[3, 4], [-1, -1]]])
    _, boxes, points = on_batch(T.AppendFlipped(boxes=1, keypoints=2, swap=[]), signature, batch)
    assert boxes[1].tolist() == [[15, 2, 19, 6], [0, 0, 0, 0]]
    assert points[1].tolist() == [[16, 4], [-1, -1]]
