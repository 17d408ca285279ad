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


def numbers_in(part):
    return [item.number for item in part.items()]


@pytest.mark.parametrize(
    "keep", [[3, 1, -1], np.isin(np.arange(200), [1, 3, 199]), lambda take: take.number in (1, 3, 199)]
)
def test_a_subset_keeps_its_length_and_names(keep):
    part = gl.subset(Takes(), keep)
    assert numbers_in(part) == ([3, 1, 199] if isinstance(keep, list) else [1, 3, 199])
    assert (len(gl.Batches(part, 2)), part.class_names) == (2, Takes.class_names)


@pytest.mark.parametrize(
    ("keep", "words"),
    [([], "none of"), ([200], "position 200"), ([True], "mask of 1"), ([0.5], "keep takes"), ([0, 1] * 100, "astype")],
)
def test_a_wrong_subset_is_refused(keep, words):
    with pytest.raises((ValueError, TypeError), match=words):
        gl.subset(Takes(), keep)


@pytest.mark.parametrize("options", [{}, {"stratify": "label"}, {"group": "speaker", "stratify": "label"}])
def test_each_item_is_validated_in_one_fold(options):
    pairs = gl.folds(Takes(), 5, **options)
    assert sorted(n for _, validation in pairs for n in numbers_in(validation)) == list(range(200))
    for train, validation in pairs:
        assert sorted(numbers_in(train) + numbers_in(validation)) == list(range(200)) and len(validation.items()) == 40
        if "stratify" in options:
            assert np.bincount([item.label for item in validation.items()]).tolist() == [4, 4, 4, 28]
        if "group" in options:
            assert len({item.speaker for item in validation.items()}) == 2
    assert numbers_in(gl.folds(Takes(), 5, 1, **options)[0][1]) != numbers_in(pairs[0][1])


def test_folds_need_enough_to_go_round():
    for k, options, words in (1, {}, "k must be"), (201, {}, "k must be"), (11, {"group": "speaker"}, "too few groups"):
        with pytest.raises(ValueError, match=words):
            gl.folds(Takes(), k, **options)


@pytest.mark.parametrize(("options", "ends"), [({}, [146, 198]), ({"group": "speaker"}, [140, 180])])
def test_without_a_shuffle_the_first_share_is_the_first_items(options, ends):
    parts = gl.split(Takes(), {"a": 0.73, "b": 0.26, "c": 0.01}, shuffle=False, **options)
    assert list(map(numbers_in, parts.values())) == [part.tolist() for part in np.split(np.arange(200), ends)]
