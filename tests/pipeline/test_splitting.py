import collections

import numpy as np
import pytest
from support import Endless, Numbers, Takes, flat

import genloader as gl


def test_split_divides_each_class_in_the_shares():
    parts = gl.split(Takes(), {"train": 0.8, "test": 0.2}, stratify="label")
    assert collections.Counter(item.label for item in parts["test"].items()) == {0: 4, 1: 4, 2: 4, 3: 28}
    assert sorted(flat(gl.Batches(parts["train"], workers=1)) + flat(gl.Batches(parts["test"], workers=0))) == list(
        range(200)
    )
    assert parts["train"].pipe().class_names == Takes.class_names
    assert parts["test"].items() == gl.split(Takes(), {"train": 0.8, "test": 0.2}, stratify="label")["test"].items()


@pytest.mark.parametrize("stratify", [None, "label"])
def test_split_keeps_each_speaker_on_one_side(stratify):
    held_out = set()
    for seed in range(5):
        parts = gl.split(Takes(), {"a": 0.7, "b": 0.2, "c": 0.1}, seed, stratify, group=lambda item: item.speaker)
        speakers = [{item.speaker for item in part.items()} for part in parts.values()]
        assert [len(part) for part in speakers] == [7, 2, 1]
        assert len(set.union(*speakers)) == 10
        held_out |= speakers[2]
    assert len(held_out) > 1


def test_split_takes_a_value_for_each_item():
    labels = np.arange(100) < 10
    assert labels[gl.split(Numbers(), {"a": 0.8, "b": 0.2}, stratify=labels)["b"].items()].sum() == 2


@pytest.mark.parametrize(
    ("source", "arguments", "words"),
    [
        (Takes(), ({"a": 0.8, "b": 0.3},), "add up to 1"),
        (Takes(), ({"a": 0.5, "b": 0.5}, 0, "lable"), "no such attribute"),
        (Numbers(1), ({"a": 0.5, "b": 0.5},), "too few items"),
        (Endless(), ({"a": 0.5, "b": 0.5},), "sequence"),
    ],
)
def test_an_impossible_split_is_refused(source, arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        gl.split(source, *arguments)
