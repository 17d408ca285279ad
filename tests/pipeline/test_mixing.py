import numpy as np
import pytest
from support import Draws, Endless, Numbers, Takes, flat

import genloader as gl


def negative(source):
    return source.pipe(gl.Map(lambda n: -1 - n))


def test_an_unweighted_mix_has_every_sample_once():
    assert sorted(flat(gl.Batches(gl.mix([Numbers(30), negative(Numbers(10))]), workers=1))) == list(range(-10, 30))


def test_a_weighted_mix_keeps_its_proportions_and_reaches_every_item():
    batches = gl.Batches(gl.mix([Numbers(90), negative(Numbers(10))], [1, 3]), 20, workers=0)
    values = np.array([flat(batches) for _ in range(4)])
    assert ((values.reshape(-1, 20) < 0).sum(1) == 15).all()
    assert set(values.flat) == set(range(-10, 90))


def test_a_mix_of_endless_and_finite_sources():
    values = np.array(flat(gl.Batches(gl.mix([Endless(), negative(Numbers(3))], [3, 1]), 40, steps=1, workers=0)))
    assert values[values >= 0].tolist() == list(range(30))
    assert values[values < 0].tolist() == ([-1, -2, -3] * 4)[:10]


def test_a_share_of_under_one_item_still_gets_its_turns():
    batches = gl.Batches(gl.mix([Numbers(99), negative(Numbers(1))], [0.996, 0.004]), workers=0)
    assert sum(flat(batches).count(-1) for _ in range(50)) in range(18, 23)


def test_unlike_sources_are_not_mixed():
    with pytest.raises(gl.SignatureError, match="one signature"):
        gl.mix([Numbers(), Draws([1])])
    with pytest.raises(gl.SignatureError, match="class_names"):
        gl.mix([Takes(), type("Others", (Takes,), {"class_names": ("x", "y")})()])


@pytest.mark.parametrize("key", ["class_names", "sample_rate", "categories"])
def test_later_sources_must_agree_with_each_other(key):
    def source(fact=None):
        made = Numbers()
        made.signature = gl.Field((), "int64", meta={key: fact} if fact and key != "class_names" else {})
        made.class_names = fact if key == "class_names" else None
        return made

    one, other = (8000, 16000) if key == "sample_rate" else (["cat", "dog"], ["dog", "cat"])
    with pytest.raises(gl.SignatureError, match=f"ources 1 and 3 .*{key}"):
        gl.mix([source(), source(one), source(one), source(other)])
    mixed = gl.mix([source(), source(one)])
    assert (mixed.class_names if key == "class_names" else mixed.signature.meta[key]) == one


def test_boxes_in_two_formats_are_not_mixed():
    boxes = gl.sources.Arrays(np.zeros((1, 16, 16, 3), "uint8"), {"boxes": np.float32([[[4, 4, 8, 8]]])})
    with pytest.raises(gl.SignatureError, match="formats, 'xyxy' and 'xywh'"):
        gl.mix([boxes.pipe(gl.transforms.ConvertBoxes("xyxy", target)) for target in ("xyxy", "xywh")])


def test_signals_whose_channels_are_in_other_orders_are_not_mixed(tmp_path):
    for folder, text in {"a": "x,y\n1,2\n3,5\n", "b": "y,x\n2,1\n5,3\n"}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "signal.csv").write_text(text)
    with pytest.raises(gl.SignatureError, match="same columns="):
        gl.mix([gl.sources.SignalFolder(tmp_path / folder) for folder in "ab"])
    mixed = gl.mix([gl.sources.SignalFolder(tmp_path / folder, columns=["x", "y"]) for folder in "ab"])
    assert next(iter(gl.Batches(mixed, workers=0))).tolist() == [[[1, 2], [3, 5]]] * 2


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], {0: 0.9, 1: 0.1}, 0.5])
def test_wrong_weights_are_refused_whenever_they_are_given(weights):
    with pytest.raises(ValueError, match="weights must be 2 numbers"):
        gl.mix([Numbers(), Numbers()], weights)
    (mixed := gl.mix([Numbers(), Numbers()])).weights = weights
    with pytest.raises(ValueError, match="weights must be 2 numbers"):
        gl.Batches(mixed)
