import collections

import pytest

import genloader as gl

A, B, C = (gl.Field((n,), "float32") for n in (1, 2, 3))
Pair = collections.namedtuple("Pair", "left right")
NESTED = {"image": A, "mask": B}, C


@pytest.mark.parametrize(
    ("signature", "key", "path"),
    [
        (A, None, ()),
        (A, 0, ()),
        (NESTED, None, (0, "image")),
        (NESTED, "mask", (0, "mask")),
        (NESTED, [0, "mask"], (0, "mask")),
        (NESTED, -1, (1,)),
        (Pair(A, B), "right", (1,)),
    ],
)
def test_a_key_names_one_field(signature, key, path):
    slot = gl.Slot.find(signature, key)
    assert slot.path == path
    assert slot.field is slot.get(signature)


@pytest.mark.parametrize(("signature", "key"), [(NESTED, 0), (NESTED, 2), (A, "x"), (({"x": A}, {"x": B}), "x")])
def test_any_other_key_is_refused_with_the_choices(signature, key):
    with pytest.raises(gl.SignatureError, match=r"does not name one field\. The fields are"):
        gl.Slot.find(signature, key)


def test_put_makes_a_new_sample_of_the_same_kinds():
    sample = Pair({"x": 1, "y": 2}, 3)
    changed = gl.Slot.find(Pair({"x": A, "y": B}, C), "y").put(sample, 9)
    assert (type(changed), changed, sample) == (Pair, ({"x": 1, "y": 9}, 3), ({"x": 1, "y": 2}, 3))


def test_fill_is_the_inverse_of_all():
    sample = gl.Slot.fill(NESTED, "abc")
    assert sample == ({"image": "a", "mask": "b"}, "c")
    assert [slot.get(sample) for slot in gl.Slot.all(NESTED)] == list("abc")
