import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transforms.piping import after, quick, run

import genloader as gl
from genloader import transforms as T

TEXT = gl.Field((), "string")
LABEL = gl.Field((), "int64", meta={"kind": "label", "class_names": ["cat", "dog", "eel"]})


@quick
@given(st.text("ACGTacgtN?éÉ", max_size=12), st.permutations("ACGT?é"), st.booleans(), st.booleans())
def test_text_is_encoded_in_the_users_order(text, categories, ignore_case, as_bytes):
    fold = str.lower if ignore_case else str
    expected = [[fold(symbol) == fold(category) for category in categories] for symbol in text]
    encoder = T.OneHot(categories, ignore_case=ignore_case, unknown="zeros")
    assert run(text.encode() if as_bytes else text, encoder, signature=TEXT).tolist() == expected


@quick
@given(st.lists(st.integers(-5, 400), max_size=9), st.sampled_from([[7], [3, -2, 0], range(300, 0, -1), [0.5, 2.0]]))
def test_numbers_are_encoded_in_the_users_order(values, categories):
    values, encoder = np.array(values, "int64"), T.OneHot(categories, unknown="zeros", dtype="uint8")
    expected = values[:, None] == np.array(categories)
    np.testing.assert_array_equal(run(values, encoder), expected)
    for value, row in zip(values[:2], expected):
        np.testing.assert_array_equal(run(value, encoder), row)


@pytest.mark.parametrize(
    ("options", "declared", "shape"),
    [
        ({}, (None, 4), (250, 4)),
        ({"length": 250}, (250, 4), (250, 4)),
        ({"flatten": True}, (None,), (1000,)),
        ({"flatten": True, "length": 250}, (1000,), (1000,)),
    ],
)
def test_shapes_of_250_bases(options, declared, shape):
    encoded = run(b"GA" * 125, T.OneHot(b"ACGT", **options), signature=TEXT)
    assert (after(TEXT, T.OneHot("ACGT", **options)).shape, encoded.shape) == (declared, shape)
    assert encoded.ravel()[:8].tolist() == [0, 0, 1, 0, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("value", "signature", "categories", "expected"),
    [
        (b"IE", TEXT, ["N", "IE", "EI"], [0, 1, 0]),
        ("F", gl.Field((), "string", meta={"kind": "label"}), ["M", "F"], [0, 1]),
        (["b", b"aa"], gl.Field((2,), "string"), np.array(["aa", "b"]), [[0, 1], [1, 0]]),
        (0, LABEL, ["eel", "cat", "dog"], [0, 1, 0]),
        (2, LABEL, 3, [0, 0, 1]),
        (True, gl.Field((), "bool"), 2, [0, 1]),
        (list(b"CA"), gl.Field((None,), "uint8"), "AC", [[0, 1], [1, 0]]),
    ],
)
def test_labels_and_arrays(value, signature, categories, expected):
    assert run(value, T.OneHot(categories), signature=signature).tolist() == expected


@pytest.mark.parametrize(
    ("value", "encoder", "message"),
    [
        ("ACNT", T.OneHot("ACGT"), "'N' at position 2 is not among .* unknown='zeros'"),
        (b"Ac", T.OneHot("ACGT"), "'c' at position 1 .* ignore_case=True"),
        (b"A\xff", T.OneHot("ACGT"), "at position 1"),
        ("cow", T.OneHot(["cat", "dog"]), "'cow' is not among"),
        (-1, T.OneHot(3), "-1 is not among"),
        (np.array([0, 3]), T.OneHot(3), "3 at position 1"),
        ("ACG", T.OneHot("ACGT", length=4), "has 3 symbols"),
        (1, T.OneHot("ACGT"), "give the number of classes"),
        ("1", T.OneHot(3), "needs numbers"),
        ("ACGU", T.ReverseComplement(), "'U' is not a code for DNA"),
    ],
)
def test_what_does_not_fit_is_named(value, encoder, message):
    with pytest.raises(ValueError, match=message):
        run(value, encoder)


def test_reverse_complement_keeps_case_and_type():
    assert run("AACgtRYKMBDHVSWN-", T.ReverseComplement()) == "-NWSBDHVKMRYacGTT"
    assert run(b"AAC", T.ReverseComplement()) == b"GTT"
    assert {run("AAC", T.ReverseComplement(p=0.5), seed=seed) for seed in range(9)} == {"AAC", "GTT"}


@quick
@given(st.text("ACGTN"), st.permutations("ACGT"))
def test_reverse_complement_is_the_same_before_and_after_encoding(text, categories):
    steps = T.ReverseComplement(), T.OneHot(categories, unknown="zeros")
    np.testing.assert_array_equal(run(text, *steps), run(text, *steps[::-1]))


@pytest.mark.parametrize("encoder", [T.OneHot("ACG"), T.OneHot("ACGT", flatten=True), T.OneHot("ACGTE")])
def test_reverse_complement_refuses_an_encoding_it_cannot_turn(encoder):
    with pytest.raises(gl.SignatureError, match="Put it before OneHot"):
        after(TEXT, encoder, T.ReverseComplement())
