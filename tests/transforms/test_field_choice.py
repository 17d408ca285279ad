import collections
import inspect
import subprocess
import sys

import numpy as np
import pytest
from transforms.piping import Given, after, noise, read_only, run

import genloader as gl
from genloader import transforms as T

NUMBER = gl.Field((), "int64")


@pytest.mark.parametrize("key", ["y", (1, "y"), [-1, "y"]])
def test_a_nested_field_is_found_by_name_or_path(key):
    first, rest = run((1, {"x": 0, "y": 2}), T.OneHot(3, field=key))
    assert (first, rest["x"], rest["y"].tolist()) == (1, 0, [0, 0, 1])


def test_a_named_tuple_stays_one():
    Pair = collections.namedtuple("Pair", "x y")
    result = run((1, 2), T.OneHot(3, field="y"), signature=Pair(NUMBER, NUMBER))
    assert (result.x, result.y.tolist()) == (1, [0, 0, 1])


@pytest.mark.parametrize("key", [2, "z", 0, "x", (0, "x", 0), 1.5])
def test_a_key_that_names_no_field_or_several_lists_the_fields(key):
    with pytest.raises(gl.SignatureError, match=r"OneHot: .* The fields are \(0, 'x'\), \(1, 'x'\)"):
        after(({"x": NUMBER}, {"x": NUMBER}), T.OneHot(3, field=key))


def test_one_transform_serves_several_pipes():
    normalize = T.Normalize()
    scaled = Given(gl.Field((), "uint8"), 51).pipe(normalize)
    plain = Given({"x": NUMBER}, {"x": 51}).pipe(normalize)
    assert next(scaled.generate(0, np.random.default_rng())) == pytest.approx(0.2)
    assert next(plain.generate(0, np.random.default_rng())) == {"x": 51}


@pytest.mark.parametrize("transform", [T.RandomFlip(), T.GaussianBlur(), T.TimeShift(), T.Window(2)])
def test_a_transform_of_samples_refuses_a_batch(transform):
    transform.output_signature(gl.Field((4, 4), "uint8"))
    with pytest.raises(gl.SignatureError, match="not to batch_transforms"):
        list(transform.generate(read_only(noise(3, 4, 4)), np.random.default_rng()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.Resize(0), "size must be a whole number of at least 1"),
        (lambda: T.Resize((4, 4, 4, 3)), "size must be one number or a pair"),
        (lambda: T.Resize(4, interpolation="bilinear"), "one of 'linear'"),
        (lambda: T.RandomFlip(p=50), "p must be from 0 to 1"),
        (lambda: T.RandomResizedCrop(4, scale=(1, 0.5)), r"\(lowest, highest\)"),
        (lambda: T.RandomRotation(float("nan")), "finite"),
        (lambda: T.Normalize(std=[1, 0]), "std must be above 0"),
        (lambda: T.MixUp(0), "alpha must be above 0"),
        (lambda: T.PadOrTrim(), "either length or duration_s"),
        (lambda: T.PadOrTrim(1.5), "whole number"),
        (lambda: T.MFCC("kaldi"), "'librosa', 'python_speech_features'"),
        (lambda: T.MFCC(n_mfcc=40, n_mels=20), "more than n_mels"),
        (lambda: T.LogMel(n_fft=256, win_length=400), "Raise n_fft"),
        (lambda: T.Window(3, shift=0), "shift must be"),
        (lambda: T.Window(3, aligned="y"), "a list of fields"),
        (lambda: T.Features(["average"]), "one of 'mean'"),
        (lambda: T.Features("mean"), "must be a list"),
        (lambda: T.OneHot("ACGA"), "must differ"),
        (lambda: T.OneHot("Aa", ignore_case=True), "must differ"),
        (lambda: T.OneHot({"a", "b"}), "a list of names"),
        (lambda: T.OneHot(["a", 1]), "a list of names"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("name", T.__all__)
def test_each_constructor_can_be_checked_by_pydantic(name):
    pydantic = pytest.importorskip("pydantic")
    for parameter in inspect.signature(getattr(T, name)).parameters.values():
        assert parameter.annotation is not parameter.empty
        adapter = pydantic.TypeAdapter(parameter.annotation, config={"arbitrary_types_allowed": True})
        if parameter.default is not parameter.empty:
            assert adapter.validate_python(parameter.default) == parameter.default


def test_importing_loads_no_heavy_library():
    heavy = "{'cv2', 'scipy', 'tensorflow', 'albumentations', 'pandas'}"
    code = f"import sys, genloader.transforms; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
