import subprocess
import sys

import numpy as np
import pytest

import genloader as gl
from genloader import transforms as T
from genloader.sources import Arrays, FromGenerator
from genloader.tools.appearance import kinds_of
from genloader.tools.preview import preview

RNG = np.random.default_rng(0)
PHOTO = RNG.integers(0, 256, (20, 30, 3), np.uint8)
MASK = (PHOTO[..., 0] > 100).astype(np.int32)


def draw(source, samples=12, **options):
    with gl.Batches(source, workers=0, **options) as batches:
        figure = preview(batches, samples)
    assert figure._repr_png_().startswith(b"\x89PNG")
    return figure


def titles(figure):
    return [axes.get_title("left") for axes in figure.axes]


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ((PHOTO, MASK, np.ones((2, 4)), np.ones((5, 2)), 1), ["image", "mask", "boxes", "keypoints", "text"]),
        ((PHOTO, PHOTO), ["image", "image"]),
        ((RNG.random((28, 28)), np.eye(10)[3]), ["image", "text"]),
        ((RNG.random(8000), RNG.random(3)), ["signal", "text"]),
        ((RNG.random((128, 6)),), ["signal"]),
        ((RNG.random((90, 13)),), ["spectrogram"]),
        ((np.eye(4)[RNG.integers(0, 4, 60)],), ["one_hot"]),
    ],
)
def test_fields_without_meta_are_judged_by_their_values(sample, expected):
    values = [np.asarray(value) for value in sample]
    assert kinds_of([gl.Field(v.shape, v.dtype) for v in values], [[v] for v in values], [range(10)] * 5) == expected


def test_mask_and_boxes_are_drawn_where_the_transform_moved_them():
    source = Arrays(PHOTO[None], MASK[None], np.array([[[2.0, 3, 10, 8], [0, 0, 0, 0]]]))
    (axes,) = draw(source.pipe(T.RandomFlip(p=1, mask=1, boxes=2))).axes
    picture, overlay = (image.get_array() for image in axes.images)
    np.testing.assert_allclose(picture * 255, PHOTO[:, ::-1])
    np.testing.assert_array_equal(overlay[..., 3] > 0, MASK[:, ::-1])
    assert [(box.get_xy(), box.get_width(), box.get_height()) for box in axes.patches] == [((19.5, 2.5), 8, 5)]


def test_names_stay_text():
    name = "$\\frac{$ [b]\n"
    signature = (
        gl.Field((9, 2), "float32", meta={"kind": "signal", "channels": [name, "y"]}),
        gl.Field((), "int64", meta={"class_names": [name]}),
    )
    figure = draw(FromGenerator(lambda item: [(np.ones((9, 2)), 0)], signature, items=[name]))
    assert titles(figure) == ["$\\frac{$ [b]\\n\n$\\frac{$ [b]\\n"]


def test_soft_labels_take_the_sources_class_names():
    source = Arrays(np.ones((1, 50)), np.array([[0.25, 0, 0.75]]))
    source.class_names = ["a", "b", "c"]
    assert titles(draw(source)) == ["0\nc (75%), a (25%)"]


def test_batch_transforms_apply():
    negate = gl.Map(lambda batch: -batch)
    figure = draw(Arrays(np.ones((8, 50))), 3, batch_transforms=[negate])
    assert [axes.lines[0].get_ydata().tolist() for axes in figure.axes] == [[-1] * 50] * 3


def test_samples_come_from_the_whole_source_and_the_loader_stays_put(tmp_path):
    with gl.Batches(Arrays(np.repeat([0, 1], 100)), workers=0) as batches:
        state = batches.state_dict()
        figure = preview(batches, output=tmp_path / "out.svg")
        assert batches.state_dict() == state
    assert {title[-1] for title in titles(figure)} == {"0", "1"}
    assert "<svg" in (tmp_path / "out.svg").read_text()


def test_one_hot_rows_are_named():
    source = FromGenerator(lambda: ["ACGTTA"], gl.Field((), "string")).pipe(T.OneHot("ACGT"))
    (axes,) = preview(source).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == list("ACGT")
    assert axes.images[0].get_array()[..., 3].argmax(axis=0).tolist() == [0, 1, 2, 3, 3, 0]


@pytest.mark.parametrize(
    "value", [np.full((8, 8, 3), np.nan), np.ones((2, 9, 9, 9)), np.ones((3, 9, 9), bool), np.full(50, 1j)]
)
def test_odd_arrays_are_drawn(value):
    (axes,) = draw(Arrays(value[None])).axes
    assert axes.images or axes.lines


def test_bad_arguments():
    with pytest.raises(ValueError, match="from 1 to 100"):
        preview(Arrays(np.ones(3)), 10**6)
    with pytest.raises(TypeError, match="Source"):
        preview([1, 2])


def test_importing_is_light():
    code = "import sys, genloader.tools.preview, genloader.cli; print({'matplotlib', 'pydantic'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


CORNERS = [np.float32([[2, 3, 10, 8], [12, 0, 30, 20]] * 4), np.float32([[2, 3, 10, 8]])]
CLASSES = [np.array([1, 0] * 4), np.array([1])]


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [T.ConvertBoxes("xyxy", "rel_center_xywh")],
        [T.ConvertBoxes("xyxy", "yxyx"), T.OneHot(["$x$", "dog"], field="labels")],
    ],
)
def test_boxes_carry_their_class_names_in_any_format(steps):
    labels = gl.Field((None,), "int64", -1, meta={"class_names": ["$x$", "dog"]})
    signature = gl.Field(PHOTO.shape, "uint8"), {"boxes": gl.Field((None, 4), "float32", -1), "labels": labels}
    source = FromGenerator(lambda n: [(PHOTO, {"boxes": CORNERS[n], "labels": CLASSES[n]})], signature, items=[0, 1])
    few, many = sorted(draw(source.pipe(*steps)).axes, key=lambda axes: len(axes.patches))
    assert [text.get_text() for text in many.texts] == ["dog", "$x$"] * 4
    assert not any(text.get_parse_math() for text in many.texts)
    ((box,), (text,)) = few.patches, few.texts
    np.testing.assert_allclose([*box.get_xy(), box.get_width(), box.get_height()], [1.5, 2.5, 8, 5], atol=1e-5)
    assert text.get_text() == "dog"


def test_a_fifth_column_takes_the_sources_class_names():
    source = Arrays(PHOTO[None], np.float32([[[2, 3, 10, 8, 1]]]))
    source.class_names = ["cat", "dog"]
    assert [text.get_text() for text in draw(source.pipe(T.RandomFlip(boxes=1))).axes[0].texts] == ["dog"]


def test_a_vector_of_labels_is_written_and_a_sound_of_integers_is_plotted():
    named = gl.Field((None,), "int64", -1, meta={"kind": "label", "class_names": ["a", "b"]})
    figure = draw(FromGenerator(lambda n: [CLASSES[n]], named, items=[0, 1]))
    assert sorted(titles(figure)) == ["0\nb, a, b, a, b, a, b, a", "1\nb"]
    assert not any(axes.lines for axes in draw(Arrays(np.arange(20)[None])).axes)
    assert draw(Arrays(RNG.integers(-99, 99, (1, 200), "int16"))).axes[0].lines


def declared(signature, *sample):
    return FromGenerator(lambda: [sample], signature)


def marked(kind, dtype, *shape):
    return gl.Field(shape, dtype, meta={"kind": kind})


def test_a_clip_is_a_strip_of_frames_that_are_shaded_alike():
    clip = np.linspace(-1, 1, 11)[:, None, None] * np.ones((11, 4, 5))
    strip = draw(declared((marked("video", "float32", 11, 4, 5),), clip)).axes
    assert [axes.get_xlabel() for axes in strip] == [f"frame {number}" for number in range(0, 11, 2)]
    np.testing.assert_allclose([axes.images[0].get_array().mean() for axes in strip], np.linspace(0, 1, 6), atol=1e-6)


@pytest.mark.parametrize("kinds", [("volume", "mask"), (None, None)])
def test_a_volume_is_three_slices_through_its_mask(kinds):
    labels = np.zeros((9, 10, 11), "uint8")
    labels[1, 8, 2] = 1
    signature = marked(kinds[0], "float32", 9, 10, 11, 1), marked(kinds[1], "uint8", 9, 10, 11)
    slices = draw(declared(signature, RNG.random((9, 10, 11, 1)), labels)).axes
    coloured = [np.argwhere(axes.images[1].get_array()[..., 3]).tolist() for axes in slices]
    assert coloured == [[[8, 2]], [[7, 2]], [[7, 8]]]


def test_a_volumes_depth_runs_upwards_so_that_a_patients_head_is_at_the_top():
    depths = np.linspace(0, 1, 5)[:, None, None, None] * np.ones((5, 3, 3, 1))
    _, *upright = draw(declared((marked("volume", "float32", 5, 3, 3, 1),), depths)).axes
    for axes in upright:
        assert axes.yaxis_inverted()  # The first row is at the top.
        assert axes.images[0].get_array()[:, 0].ravel().tolist() == [1, 0.75, 0.5, 0.25, 0]


def test_each_object_has_its_own_colour_and_its_present_keypoints():
    masks = np.zeros((2, 20, 30), "uint8")
    masks[0], masks[1, 2:5] = 1, 1
    points = [[[3, 4, 2], [0, 0, 0]], [[5, 6, 1], [7, 8, 0]]]
    objects = marked("instance_masks", "uint8", None, None, None), marked("keypoints", "float32", None, 2, 3)
    (axes,) = draw(declared((gl.Field(PHOTO.shape, "uint8"), *objects), PHOTO, masks, points)).axes
    colours = axes.images[1].get_array()
    assert colours[..., 3].all() and (colours[0, 0] != colours[3, 0]).any()
    assert axes.collections[0].get_offsets().tolist() == [[3, 4], [5, 6]]


def test_a_tables_values_are_named():
    assert titles(draw(Arrays({"age": [41], "$city$": ["Oslo"]}, [1]))) == ["0\nage: 41\n$city$: Oslo\n1"]


def test_a_wide_table_is_cut_short_before_its_label():
    (title,) = titles(draw(Arrays({f"c{number}": [number] for number in range(100)}, [7])))
    assert title.splitlines()[-3:] == ["c21: 21", "… and 78 more", "7"]
