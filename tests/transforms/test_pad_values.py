"""A Map keeps the pad and meta that it does not restate, and nothing is padded with a pad that is unknown."""

import numpy as np
import pytest
from transforms.piping import Given, after

import genloader as gl
from genloader import transforms as T

SOUND = gl.Field((None,), "float32", meta={"sample_rate": 8000})
SOUNDS = [np.random.default_rng(0).normal(size=n) for n in (4000, 999)]
MEL = T.LogMel(n_mels=8, n_fft=256, hop_length=128)
BOXES = gl.Field((None, 4), "float32", -1, meta={"kind": "boxes", "mine": 1})


def standard(x):
    return (x - x.mean()) / x.std()


def first_batch(*steps, signature=SOUND, batch_size=2, **options):
    with gl.Batches(Given(signature, *SOUNDS).pipe(*steps), batch_size, workers=0, **options) as batches:
        return next(iter(batches))


@pytest.mark.parametrize("kind", [gl.Map, gl.FlatMap])
@pytest.mark.parametrize("shape", [(None, 4), (9, 5), (None, 4, 1)])
def test_a_function_keeps_the_pad_and_meta_that_it_does_not_restate(kind, shape):
    field = after(BOXES, kind(np.copy, gl.Field(shape, "float64")))
    assert (field.pad, field.meta) == (-1, BOXES.meta)


def test_what_a_map_restates_replaces_the_old_value():
    field = after(BOXES, gl.Map(np.copy, gl.Field((None, 4), "float32", pad=0, meta={"kind": None})))
    assert (field.pad, field.meta) == (0, {"kind": None, "mine": 1})


@pytest.mark.parametrize(
    "declared", [gl.Field((None,), "float32"), gl.Field((None, 4), "string"), {"boxes": gl.Field((None, 4), "float32")}]
)
def test_a_new_field_has_only_what_is_stated(declared):
    field = gl.Slot.find(after(BOXES, gl.Map(np.copy, declared))).field
    assert not field.pad
    assert not field.meta.keys() & BOXES.meta.keys()


@pytest.mark.parametrize(
    ("steps", "culprit"),
    [
        ([MEL, gl.Map(standard)], r"Map\(standard\)"),
        ([MEL, gl.Map(standard, gl.Field((None, 8), "float32")), T.SpecAugment()], r"Map\(standard\)"),
        ([MEL, gl.FlatMap(list)], r"FlatMap\(list\)"),
        ([MEL, gl.Map(standard), T.PadOrTrim(50)], r"Map\(standard\)"),
        ([T.PadOrTrim(4000), MEL, gl.Map(standard), T.TimeShift()], r"Map\(standard\)"),
        ([MEL, T.Normalize(std=80)], "Normalize"),
        ([gl.Map(abs, gl.Field((None,), "float32", -1)), gl.Map(round, gl.Field((None,), "uint8"))], r"Map\(round\)"),
    ],
)
def test_padding_with_an_unknown_pad_is_refused(steps, culprit):
    with pytest.raises(gl.SignatureError, match=f"after {culprit}. Give that step the pad"):
        first_batch(*steps)


@pytest.mark.parametrize(
    ("steps", "pad"),
    [
        ([MEL, gl.Map(standard, gl.Field((None, 8), "float32", pad=0))], 0),
        ([MEL, gl.Map(np.copy, gl.Field((None, 8), "float32", pad=-100))], -100),
        ([MEL, gl.Filter(np.any)], -100),
        ([MEL, gl.Map(np.copy), T.Normalize(-40, 20)], 0),
        ([MEL, T.Normalize(std=80, pad=-1.25)], -1.25),
    ],
)
def test_a_stated_pad_fills_the_batch(steps, pad):
    assert first_batch(*steps)[1, -1, 0] == pad


@pytest.mark.parametrize(
    ("steps", "batch_size"),
    [
        ([MEL, gl.Map(standard), T.Window(8)], 2),
        ([MEL, T.PadOrTrim(50), gl.Map(standard)], 2),
        ([MEL, gl.Map(standard)], None),
    ],
)
def test_an_unknown_pad_that_is_never_used_is_no_fault(steps, batch_size):
    assert first_batch(*steps, batch_size=batch_size).shape[-1] == 8


@pytest.mark.parametrize("step", [gl.Map(lambda x: x / 40), T.Normalize(std=40)])
def test_a_batch_transform_rescales_the_padding_too(step):
    assert first_batch(MEL, batch_transforms=[step])[1, -1, 0] == -2.5


def test_normalize_refuses_a_pad_that_is_no_number():
    with pytest.raises(ValueError, match="pad="):
        T.Normalize(pad="none")
