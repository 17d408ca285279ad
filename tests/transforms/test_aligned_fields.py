"""A target for each step stays with its series, and a weight with its sample, or the pipe is refused."""

import re

import numpy as np
import pytest
from transforms.piping import Given, after, noise, read_only, run, run_all

import genloader as gl
from genloader import transforms as T

pytestmark = pytest.mark.filterwarnings("error::genloader.GenloaderWarning")

STEPS = np.arange(1, 11)
SERIES = STEPS.astype("float32")
FREE = gl.Field((None,), "float32"), gl.Field((None,), "int64", pad=-1)
MOVES = [
    *(
        lambda n=n, position=position, **named: T.PadOrTrim(n, position=position, **named)
        for n in (4, 17)
        for position in ("center", "random")
    ),
    lambda **named: T.TimeShift(0.5, **named),
    lambda **named: T.TimeShift((0.3, 0.3), **named),
    lambda **named: T.TimeShift(0.5, p=0.5, **named),
]


@pytest.mark.parametrize("move", [*MOVES, lambda **named: T.PadOrTrim(12, **named)])
def test_targets_move_with_the_series_and_get_their_own_pad(move):
    for seed in range(4):
        series, targets = run((SERIES, STEPS), move(aligned=[1]), signature=FREE, seed=seed)
        np.testing.assert_array_equal(targets, np.where(series, series, -1))
        np.testing.assert_array_equal(series, run((SERIES, STEPS), move(aligned=[]), signature=FREE, seed=seed)[0])


@pytest.mark.parametrize("before", [[], [T.OneHot("ACGT")]])
def test_targets_for_each_base_are_reversed_but_not_complemented(before):
    step, seen = T.ReverseComplement(p=0.5, aligned=["y", "quality"]), set()
    for seed in range(8):
        made = run({"x": "AAAC", "y": np.arange(4), "quality": "ACII"}, *before, step, seed=seed)
        text = "".join(np.array(list("ACGT"))[made["x"].argmax(axis=1)]) if before else made["x"]
        seen.add((text, tuple(made["y"]), made["quality"]))
    assert seen == {("AAAC", (0, 1, 2, 3), "ACII"), ("GTTT", (3, 2, 1, 0), "IICA")}


CUTS = [*MOVES, lambda **named: T.PadOrTrim(4, **named), lambda **named: T.Window(4, **named)]


@pytest.mark.parametrize("signature", [None, FREE])
@pytest.mark.parametrize("move", CUTS)
def test_an_unnamed_field_that_may_be_as_long_as_the_series_is_refused(move, signature):
    with pytest.raises(gl.SignatureError, match=r"pass aligned=\[1\]. If not, pass aligned=\[\]"):
        run_all((SERIES, STEPS), move(), signature=signature)


@pytest.mark.parametrize("named", [{"aligned": []}, {"field": 0}])
@pytest.mark.parametrize("move", CUTS)
def test_an_argument_says_that_unmarked_fields_stay(move, named):
    np.testing.assert_array_equal(run_all((SERIES, STEPS), move(**named))[0][1], STEPS)


@pytest.mark.parametrize("before", [[], [T.OneHot("ACGT")]])
def test_unnamed_targets_beside_a_text_are_refused(before):
    with pytest.raises(gl.SignatureError, match=r"aligned=\[1\]"):
        run(("AAAC", np.arange(4)), *before, T.ReverseComplement())


@pytest.mark.parametrize(
    "signature",
    [
        (FREE[0], gl.Field((), "int64")),
        (FREE[0], gl.Field((10,), "float32")),
        (FREE[0], gl.Field((None,), "int64", meta={"kind": "tokens"})),
        (gl.Field((10,), "float32"), gl.Field((3,), "float32")),
        (gl.Field((10,), "float32"), gl.Field((10,), "float32", meta={"kind": "one_hot"})),
    ],
)
def test_a_field_of_another_length_or_kind_stays_without_being_named(signature):
    assert after(signature, T.PadOrTrim(4))[1] == signature[1]


@pytest.mark.parametrize("named", [{}, {"aligned": []}, {"field": 0}])
@pytest.mark.parametrize("between", [T.Normalize(), T.OneHot(11, field=1), gl.Map(lambda x, y: (x, y))])
def test_targets_that_were_named_once_move_in_later_steps(between, named):
    series, targets = run((SERIES, STEPS), T.TimeShift((0.2, 0.2), aligned=[1]), between, T.PadOrTrim(4, **named))
    assert series.tolist() == (targets.argmax(axis=1) if targets.ndim == 2 else targets).tolist() == [0, 0, 1, 2]


def test_targets_follow_the_window_that_a_horizon_has_paired_with_its_target():
    (window, _), targets = run((SERIES, STEPS), T.Window(8, horizon=1, aligned=[1]), T.PadOrTrim(2))
    assert window.tolist() == targets.tolist() == [1, 2]


def test_targets_are_no_longer_aligned_with_a_sound_that_has_become_frames():
    steps = T.PadOrTrim(800, aligned=[1]), T.MFCC("python_speech_features", sample_rate=8000), T.PadOrTrim(4)
    assert [field.shape[0] for field in after(FREE, *steps)] == [4, 800]


@pytest.mark.parametrize("make", [T.TimeShift, lambda **named: T.PadOrTrim(4, **named)])
def test_unsuitable_aligned_fields_are_refused(make):
    with pytest.raises(ValueError, match=r"sample\[1\] has 9 steps, but sample\[0\] has 10"):
        run((SERIES, STEPS[1:]), make(aligned=[1]), signature=FREE)
    for other, keys, message in (STEPS[1:], [1], "one length"), (3, [1], "first axis"), (STEPS, [1, 1], "different"):
        with pytest.raises(gl.SignatureError, match=message):
            run((SERIES, other), make(aligned=keys))
    with pytest.raises(gl.SignatureError, match=r"OneHot|an array"):
        run((SERIES, "text"), make(aligned=[1]))
    with pytest.raises(ValueError, match="a list of fields"):
        make(aligned=1)


def test_windows_of_text_and_their_targets_are_cut_alike_past_a_block():
    text = b"ACGT" * 600
    windows = run_all((text, np.arange(2400)), T.Window(3, 2, 2, aligned=[1]))
    assert [(*pair, steps[0]) for pair, steps in windows] == [
        (text[n : n + 3], text[n + 4 : n + 5], n) for n in range(0, 2396, 2)
    ]


IMAGES, LABELS, WEIGHTS = noise(4, 8, 8, 3), np.eye(4, dtype="float32"), np.float32([1, 10, 100, 1000])


def mixed(transform, batch):
    slots = gl.Slot.all(signature := gl.sources.Arrays(*batch if isinstance(batch, tuple) else [batch]).signature)
    declared = transform.output_signature(signature)
    made = transform.apply(read_only(batch), np.random.default_rng(0))
    assert [slot.get(made).dtype for slot in slots] == [slot.get(declared).dtype for slot in slots]
    return made


@pytest.mark.parametrize("kind", [T.MixUp, T.CutMix])
def test_sample_weights_are_blended_as_the_labels_are(kind):
    for transform, batch, keys in (
        (kind(5), (IMAGES, LABELS, WEIGHTS), (1, 2)),
        (kind(5, label=1), (IMAGES, LABELS, WEIGHTS), (1, 2)),
        (kind(5, aligned=[2]), (IMAGES, LABELS, WEIGHTS.astype(int)), (1, 2)),
        (kind(5), {"x": IMAGES, "y": LABELS, "sample_weight": WEIGHTS}, ("y", "sample_weight")),
        (kind(5, aligned=["age"]), {"x": IMAGES, "y": LABELS, "age": WEIGHTS}, ("y", "age")),
    ):
        labels, weights = map(mixed(transform, batch).__getitem__, keys)
        assert labels.max() < 1
        np.testing.assert_allclose(weights, labels @ WEIGHTS, rtol=1e-5)


@pytest.mark.parametrize("kind", [T.MixUp, T.CutMix])
def test_what_may_be_a_weight_or_a_target_is_refused(kind):
    for batch, label, key in (
        ((IMAGES, LABELS, np.arange(4)), 1, 2),
        ((IMAGES, (LABELS, WEIGHTS)), (1, 0), (1, 1)),
        ({"x": IMAGES, "y": LABELS, "weight": WEIGHTS}, "y", "weight"),
        ({"x": IMAGES, "y": LABELS, "age": np.arange(4)}, "y", "age"),
        (((IMAGES, WEIGHTS), LABELS), 1, (0, 1)),
    ):
        with pytest.raises(gl.SignatureError, match=re.escape(f"aligned={[key]}. To leave it, pass aligned=[]")):
            mixed(kind(5, label=label), batch)


@pytest.mark.parametrize("kind", [T.MixUp, T.CutMix])
def test_whole_numbers_that_are_named_as_sample_weights_are_blended(kind):
    made = mixed(kind(5), {"x": IMAGES, "y": LABELS, "sample_weight": WEIGHTS.astype(int)})
    np.testing.assert_allclose(made["sample_weight"], made["y"] @ WEIGHTS, rtol=1e-5)


@pytest.mark.parametrize("name", ["boxes", "keypoints"])
def test_coordinates_are_no_label_to_blend(name):
    with pytest.raises(gl.SignatureError, match="without masks, boxes or keypoints"):
        mixed(T.MixUp(), {"x": IMAGES, name: LABELS})


def test_names_ids_and_fields_that_are_left_out_are_not_blended():
    names = np.array(list("abcd"), object)
    pair = gl.Field((8, 8, 3), "uint8"), gl.Field((4,), "float32")
    assert after((*pair, gl.Field((), "string")), T.MixUp(label=1))[2].dtype == "string"
    assert mixed(T.MixUp(label=1, aligned=[]), ((IMAGES, WEIGHTS), LABELS))[0][1].tolist() == WEIGHTS.tolist()
    assert mixed(T.MixUp(label="y"), {"x": IMAGES, "y": LABELS, "id": np.arange(4)})["id"].tolist() == [0, 1, 2, 3]
    with pytest.raises(gl.SignatureError, match="real numbers"):
        mixed(T.MixUp(label=1, aligned=[2]), (IMAGES, LABELS, names))
    with pytest.raises(gl.SignatureError, match="different fields"):
        mixed(T.MixUp(label=1, aligned=[1]), (IMAGES, LABELS))


def test_padding_that_would_be_blended_is_refused():
    with pytest.raises(gl.SignatureError, match="Give that field pad=0"):
        Given((FREE[0], gl.Field((None,), "float32", pad=-1))).pipe(T.MixUp())


@pytest.mark.parametrize("shape", [(25, 3), (3, 100)], ids=["at a lower rate", "with time last"])
@pytest.mark.parametrize("step", [T.TimeShift(), T.PadOrTrim(50), T.Window(50)])
def test_a_target_of_several_axes_is_not_left_behind(step, shape):
    with pytest.raises(gl.SignatureError, match="was not told whether"):
        after((gl.Field((100,), "float32"), gl.Field(shape, "float32")), step)
