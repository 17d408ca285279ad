import csv
import io

import pytest

from genloader.sources import Manifest, Sequences, SignalFolder

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def listing(write):
    def listing(cells, names=("image", "label")):
        csv.writer(text := io.StringIO()).writerows([names, *(("a.png", cell) for cell in cells)])
        return write("a.csv", text.getvalue())

    return listing


@pytest.mark.parametrize("name", ["label", "caption"])
@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["turn the lamp on", "what time is it", "call the office"], "free text"),
        (["Please call Stella and ask her to come.", "The rainbow is a division of white light."] * 9, "free text"),
        (["今天天气很好我们出去", "请把客厅的灯打开"], "free text"),
        ([f"word{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"], "free text"),
        (["cat", "cat;dog", "emu"] * 3, "several labels"),
        (["Mass|Nodule", "No Finding"] * 3, "several labels"),
        (["cat", "cat, dog", "emu"] * 3, "several labels"),
        (["cat", "dog", "cat dog"] * 3, "several labels"),
        (["['cat', 'dog']", "['cat']"] * 3, "several labels"),
        (["a b", "a b c", "b c", "a c"] * 3, "several labels"),
    ],
)
def test_what_is_not_one_class_to_a_cell_is_refused(listing, read, cells, cause, name):
    path = listing(cells, ["image", name])
    with pytest.raises(ValueError, match=f"{cause}.*kinds={{'{name}': 'text'}}"):
        Manifest(path)
    assert read(Manifest(path, columns=[name], kinds={name: "text"})) == cells
    assert Manifest(path, kinds={name: "label"}).class_names == sorted(set(cells))
    assert Manifest(path, class_names=sorted(set(cells))).class_names == sorted(set(cells))


def test_several_numbers_in_a_label_are_refused(listing):
    with pytest.raises(ValueError, match=r"several labels.*kinds="):
        Manifest(listing(["0", "1", "0 5"] * 3))


def test_a_label_that_may_be_a_fraction_or_two_labels_is_refused(listing):
    with pytest.raises(ValueError, match=r"line 3: column 'label' holds '1,2'.*'multi_label'"):
        Manifest(listing(["0", "1,2", "3"]))


@pytest.mark.parametrize(("cells", "cause"), [(["a", "a;b"], "several labels"), (["0.25", "1.5", "2"], "measurements")])
def test_labels_of_sequences_that_are_no_classes_are_refused(listing, cells, cause):
    with pytest.raises(ValueError, match=f"{cause}.*class_names="):
        Sequences(listing(cells, ["seq", "label"]))


@pytest.mark.parametrize(
    "cells",
    [
        ["golden retriever", "tabby cat"],
        ["dog", "hot dog", "cat"] * 3,
        ["very negative", "negative", "neutral", "positive", "very positive"] * 3,
        ["red car", "blue car", "red van", "blue van"] * 3,
        ["tench, Tinca tinca", "great white shark, white shark", "hen"] * 3,
        ["T-shirt/top", "Ankle boot", "Speed limit (20km/h)", "R&B"] * 3,
        [str(number) for number in range(30)],
        [f"class{number:02}" for number in range(12)] * 3,
        ["0", "1", "blank"] * 3,
        ["great white shark, white shark, man-eater, man-eating shark", "hammerhead, hammerhead shark, a fish"] * 9,
        ["a", "A", "b"] * 3,
        ["car", "train"] * 3,
        ["", ""],
    ],
)
def test_ordinary_classes_are_accepted(listing, cells):
    assert set(Manifest(listing(cells)).class_names) == set(cells) - {""}


@pytest.mark.parametrize("cells", [["0", "1", "1", "#DIV/0!"], ["0", "1"] * 50 + ["#DIV/0!"] * 3])
def test_a_stray_word_among_numbers_is_refused(listing, cells):
    line = cells.index("#DIV/0!") + 2
    with pytest.raises(ValueError, match=f"line {line}: .*whole numbers but for '#DIV/0!'.*class_names="):
        Manifest(listing(cells))


@pytest.mark.parametrize("gap", ["NA", "nan", "#N/A", "<NA>", "#REF!"])
def test_a_label_that_may_be_missing_is_refused(listing, gap):
    path = listing(["cat", "dog", gap])
    with pytest.raises(ValueError, match=f"line 4: the label '{gap}' may be a missing value.*class_names="):
        Manifest(path)
    assert Manifest(path, class_names=["cat", "dog", gap]).class_names[2] == gap


@pytest.mark.parametrize("cells", [[-1, 1], [250000, 180000], [-3, 12, 7]])
def test_numbers_that_would_lose_their_values_need_a_stated_kind(listing, read, cells):
    path = listing(cells, ["seq", "target"])
    for build in lambda: Manifest(path, columns=["target"]), lambda: Sequences(path):
        with pytest.raises(ValueError, match=r"would get the label 0.*class_names="):
            build()
    assert read(Manifest(path, columns=["target"], kinds={"target": "number"})) == cells
    assert Manifest(path, columns=["target"], kinds={"target": "label"}).class_names == [*map(str, sorted(cells))]


def test_scattered_targets_are_numbers(listing, read):
    source = Manifest(listing([23, 61, 45], ["id", "target"]), columns=["target"])
    assert read(source) == [23, 61, 45]
    assert not hasattr(source, "class_names")


@pytest.mark.parametrize("cells", [[*range(12), "other"], [1, 2, 3, "other"]])
def test_numbers_among_words_are_not_renumbered(listing, cells):
    with pytest.raises(ValueError, match=r"would get the label.*class_names="):
        Manifest(listing(cells * 2))


def test_a_lone_column_that_names_the_parts_of_a_dataset_is_refused(listing):
    with pytest.raises(ValueError, match="parts of a dataset"):
        Manifest(listing(["train", "train", "test"], ["image", "split"]))


@pytest.fixture
def folders(tmp_path, write):
    def folders(names, **options):
        for name in names:
            write(f"{name}/a.csv", "x\n1\n")
        return SignalFolder(tmp_path, **options)

    return folders


@pytest.mark.parametrize("form", ["{}", "{:03}"])
def test_numbered_folders_have_their_numbers_as_labels(folders, form):
    items = folders(map(form.format, range(12))).items()
    assert sorted((item.label, int(item.path.parent.name)) for item in items) == [(n, n) for n in range(12)]


@pytest.mark.parametrize(
    "names",
    [
        ["1", "2", "3"],
        ["0", "1", "3"],
        ["2019", "2020"],
        ["-1", "1"],
        [f"class_{number}" for number in range(12)],
        [f"{number}_things" for number in range(12)],
        ["train", "test"],
        ["seg_train", "seg_test", "seg_pred"],
        ["train2017", "val2017"],
    ],
)
def test_folders_whose_labels_are_in_doubt_need_class_names(folders, names):
    with pytest.raises(ValueError, match="class_names="):
        folders(names)
    assert folders(names, class_names=names).class_names == names


def test_a_range_keeps_the_numbers_of_folders(folders):
    assert [item.label for item in folders(["01", "03"], class_names=range(4)).items()] == [1, 3]


@pytest.mark.parametrize("names", [["a10", "b2", "cat"], ["n01440764", "n10148035"], ["car", "train"], ["0", "1", "x"]])
def test_ordinary_folders_are_sorted(folders, names):
    assert folders(names).class_names == names


def test_a_folder_that_only_wraps_the_classes_is_refused(folders):
    with pytest.raises(ValueError, match=r"'pets', would be the only class.*as the root"):
        folders(["pets/cat", "pets/dog"])
