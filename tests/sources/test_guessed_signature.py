import itertools

import numpy as np
import pytest

import genloader as gl
from genloader.sources.adapters.guessed_signature import missing_signature

INT, TEXT = gl.Field((), "int64"), gl.Field((), "string")


def pasted(samples):
    return eval(str(missing_signature("Rows", samples)).rpartition("signature=")[2], {"gl": gl})


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([1, 2], INT),
        ([1, 2**63 + 1], gl.Field((), "uint64")),
        ([1, 2.5], gl.Field((), "float32")),
        ([1.7e9, 0.5], gl.Field((), "float64")),
        ([np.zeros(2), np.ones(2)], gl.Field((2,), "float64")),
        ([[], [[1, 2]], [[3, 4]]], gl.Field((None, 2), "int64")),
        ([["a"], ["b", "c"]], gl.Field((None,), "string")),
        ([(np.zeros((n, 4, 3), "uint8"), n) for n in (2, 3)], (gl.Field((None, 4, 3), "uint8"), INT)),
        ([["a", 1], ["b", 2]], (TEXT, INT)),
        ([(b"a",)], (TEXT,)),
        ([{'é"\n': "a", "in": {"ok": True}}], {'é"\n': TEXT, "in": {"ok": gl.Field((), "bool")}}),
    ],
)
def test_the_printed_signature_takes_the_samples(samples, expected):
    assert pasted(samples) == expected
    source = gl.sources.FromGenerator(lambda: (yield from samples), expected)
    assert len(list(gl.Batches(source, None, workers=0))) == len(samples)


def test_what_fits_no_field_is_named_and_left_out():
    samples = [{"a": 1, "gap": None, "mixed": 1, "rare": 1, "deep": [{}]}, {"a": 2, "gap": 1, "mixed": "x", "deep": []}]
    assert pasted(samples) == {"a": INT}
    assert all(f"sample['{key}']" in str(missing_signature("Rows", samples)) for key in samples[0].keys() - {"a"})


def test_images_of_several_modes_are_named_as_the_cause():
    samples = [{"image": np.zeros(shape), "label": 1} for shape in [(2, 2), (2, 2, 3)]]
    assert """["sample['image']"], for being absent at times, no array, or of varying rank""" in str(
        missing_signature("Rows", samples)
    )


def test_a_config_is_given_one_to_paste_into_it(write):
    write("a.jsonl", '[{"é: \\"": [1]}, "a"]\n[{"é: \\"": [2, 3]}, "b"]\n')
    config = "source:\n  type: json_lines\n  paths: a.jsonl\n"
    with pytest.raises(gl.ConfigError, match="needs a signature") as caught:
        gl.Batches.from_config(write("a.yaml", config))
    mended = write("a.yaml", f"{config}  signature: {str(caught.value).rpartition('signature: ')[2]}")
    np.testing.assert_equal(
        list(gl.Batches.from_config(mended, workers=0)), [({'é: "': [[1, 0], [2, 3]]}, [b"a", b"b"])]
    )


def test_only_a_few_samples_are_read():
    assert pasted(itertools.count()) == INT


@pytest.mark.parametrize(("samples", "words"), [([], "no sample"), ([None], "None fits"), ([1, [1]], "None fits")])
def test_samples_that_tell_nothing(samples, words):
    assert words in str(missing_signature("Rows", samples))
