"""What belongs together stays on one side of a split, and a split outlasts small changes to the data."""

import collections
import dataclasses
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import INT

import genloader as gl
from genloader.sources import Arrays, FromGenerator, ImageFolder, Manifest, TimeSeries

SHARES = {"train": 0.8, "test": 0.2}
THREE = {"train": 0.6, "validation": 0.2, "test": 0.2}


def source_of(items):
    return FromGenerator(lambda item: iter([0]), INT, items=items)


def divided(items, fractions=SHARES, **options):
    return [part.items() for part in gl.split(source_of(items), fractions, **options).values()]


def rows_of(part):
    """The values of a counting series that the part's windows and targets hold."""
    samples = gl.Batches(part, None, workers=0)
    return {int(row) for sample in samples for field in sample for row in np.ravel(field)}


def are_disjoint(sets):
    return len(set().union(*sets)) == sum(map(len, sets))


def save_picture(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (2, 2)).save(path)


def test_windows_are_cut_in_time_and_the_larger_part_gives_up_the_gap():
    parts = gl.split(TimeSeries(np.arange(105.0), 5, horizon=1), SHARES)
    assert [part.items() for part in parts.values()] == [list(range(75)), list(range(80, 100))]


def test_each_series_is_cut_on_its_own():
    source = TimeSeries(np.arange(210.0), 5, horizon=1, group=np.arange(210) // 105)
    assert gl.split(source, SHARES)["test"].items() == [*range(80, 100), *range(185, 205)]


@pytest.mark.parametrize("seed", range(20))
def test_no_two_parts_of_a_series_share_a_row(seed):
    draw = random.Random(seed)
    shape = {"size": draw.randint(1, 6), "shift": draw.randint(1, 8), "horizon": draw.choice([1, 3, [1, 4]])}
    source = TimeSeries(np.arange(900.0), **shape, group=draw.choice([None, np.arange(900) // 300]))
    if draw.random() < 0.5:
        other = TimeSeries(np.arange(1000.0, 1600.0), **shape)
        source = gl.mix([source.pipe(gl.Map(lambda *fields: fields)), gl.subset(other, lambda start: start % 50)])
    options = draw.choice([{}, {"shuffle": False}, {"group": np.arange(len(source.items())) // 40}])
    assert are_disjoint([rows_of(part) for part in gl.split(source, THREE, seed, **options).values()])


def test_a_fold_of_a_series_trains_on_no_row_that_it_tests_on():
    source = TimeSeries(np.arange(200.0), 6, horizon=2)
    pairs = gl.folds(source, 4)
    assert all(are_disjoint([rows_of(train), rows_of(test)]) for train, test in pairs)
    assert [start for _, test in pairs for start in test.items()] == list(source.items())


def test_series_too_short_for_a_gap_are_refused_unless_they_stay_whole():
    shops = np.arange(150) // 15
    source = TimeSeries(np.arange(150.0), 10, group=shops)
    with pytest.raises(ValueError, match=r"share rows.*group="):
        gl.split(source, SHARES)
    assert [len(part.items()) for part in gl.split(source, SHARES, group=shops.__getitem__).values()] == [48, 12]


@dataclasses.dataclass
class Scan:
    number: int


@pytest.mark.parametrize("make", [int, str, Scan, lambda n: {"id": [n]}, lambda n: np.array([n, 0])])
@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"stratify": [0, 1] * 40}])
def test_equal_items_stay_together(make, options):
    parts = divided([make(number % 10) for number in range(80)], **options)
    assert [len(part) for part in parts] == [64, 16]
    assert are_disjoint([set(map(repr, part)) for part in parts])


def test_items_that_are_all_equal_are_divided_only_on_request():
    with pytest.raises(ValueError, match=r"are equal.*by='position'"):
        divided([None] * 10)
    assert list(map(len, divided([None] * 10, by="position"))) == [8, 2]


def test_two_sources_of_one_array_do_not_leak():
    rows = np.arange(300.0)
    for make in Arrays, lambda data: TimeSeries(data, 5):
        parts = gl.split(gl.mix([make(rows), make(rows)]), SHARES)
        assert are_disjoint([set(np.concatenate([*gl.Batches(part, workers=0)], None)) for part in parts.values()])


def test_a_source_that_is_mixed_with_its_own_augmentation_does_not_leak():
    plain = Arrays(np.arange(50))
    parts = gl.split(gl.mix([plain, plain.pipe(gl.Map(np.negative))]), SHARES)
    assert are_disjoint([{item.item for item in part.items()} for part in parts.values()])


@pytest.mark.parametrize("group", [None, "caption"])
def test_the_rows_for_one_image_stay_together(tmp_path, group):
    for number in range(20):
        save_picture(tmp_path / f"{number}.png")
    rows = "".join(f"{number % 20}.png,words {number}\n" for number in range(100))
    (tmp_path / "list.csv").write_text(f"image,caption\n{rows}")
    source = Manifest(tmp_path / "list.csv", columns=["image", "caption"], kinds={"caption": "text"})
    parts = [part.items() for part in gl.split(source, SHARES, group=group).values()]
    assert list(map(len, parts)) == [80, 20]
    assert are_disjoint([{item.image for item in part} for part in parts])


NAMES = [f"data/2023/{number % 37}/{number:04}.wav" for number in range(1000)]


def label_of(name):
    return Path(name).parent.name


def speaker_of(name):
    return int(Path(name).stem) // 5


@pytest.mark.parametrize(
    ("options", "most"),
    [({}, 1), ({"stratify": label_of}, 2), ({"group": speaker_of}, 6), ({"group": speaker_of, "stratify": len}, 12)],
)
@pytest.mark.parametrize("added", ["data/2023/0/00000.wav", "data/2024/5/7777.wav"])
def test_a_new_file_moves_almost_nothing(added, options, most):
    before, after = divided(NAMES, **options)[1], divided([added, *NAMES], **options)[1]
    assert len(before) == 200
    assert len(set(before) - set(after)) <= most


def test_names_decide_whatever_their_order_and_folder():
    moved = [name.replace("data/", "C:\\other\\") for name in reversed(NAMES)]
    assert {name[-8:] for name in divided(moved)[1]} == {name[-8:] for name in divided(NAMES)[1]}


def test_files_that_all_have_one_name_are_told_apart_by_their_folders():
    names = [Path(f"scans/{number:03}/image.png") for number in range(100)]
    test = divided(names)[1]
    assert test not in (names[:20], names[80:])
    assert len(set(test) - set(divided(names[1:])[1])) <= 1


def test_the_seed_changes_a_split_by_name():
    assert len(set(divided(NAMES)[1]) & set(divided(NAMES, seed=1)[1])) < 80


def test_a_split_by_name_has_each_class_in_its_shares():
    found = collections.Counter(map(label_of, divided(NAMES, stratify=label_of)[1]))
    assert len(found) == 37
    assert set(found.values()) <= {5, 6}


def test_a_large_group_does_not_upset_the_shares():
    groups = [max(0, number // 50 - 9) for number in range(1000)]
    assert {len(divided(NAMES, seed=seed, group=groups)[1]) for seed in range(10)} == {200}


def test_every_named_item_is_in_one_fold():
    tests = [test.items() for _, test in gl.folds(source_of(NAMES), 7, stratify=label_of)]
    assert sorted(name for test in tests for name in test) == sorted(NAMES)
    assert set(map(len, tests)) == {142, 143}


def test_the_split_by_name_is_fixed():
    """Users' test sets depend on it."""
    assert divided([f"{letter}.png" for letter in "abcdefghijklmno"])[1] == ["e.png", "i.png", "n.png"]


def test_by_position_divides_files_as_it_does_numbers(tmp_path):
    for number in range(20):
        save_picture(tmp_path / "cat" / f"{number:02}.png")
    files = gl.split(ImageFolder(tmp_path), SHARES, by="position")["test"].items()
    assert [int(item.path.stem) for item in files] == gl.split(Arrays(np.arange(20)), SHARES)["test"].items()


class Named(gl.SourceWrapper):
    def items(self):
        return [f"from {start}" for start in super().items()]

    def sample(self, item, rng):
        return super().sample(int(item.removeprefix("from ")), rng)


def test_a_wrapper_with_items_of_its_own_is_split_by_those():
    source = Named(TimeSeries(np.arange(50.0), 5, shift=5))
    assert [len(part.items()) for part in gl.split(source, SHARES).values()] == [8, 2]


def test_a_wrapper_whose_items_hide_windows_that_share_rows_needs_a_group():
    source = Named(TimeSeries(np.arange(50.0), 5, group=np.arange(50) // 10))
    with pytest.raises(ValueError, match=r"share rows.*wrap each part"):
        gl.split(source, SHARES)
    assert are_disjoint([rows_of(part) for part in gl.split(source, SHARES, group=np.arange(30) // 6).values()])


def test_a_wrapper_that_chooses_windows_with_numpy_does_not_leak():
    class EveryOther(gl.SourceWrapper):
        def items(self):
            return np.array(super().items())[::2]

    parts = gl.split(EveryOther(TimeSeries(np.arange(200.0), 10)), SHARES)
    assert are_disjoint([rows_of(part) for part in parts.values()])
