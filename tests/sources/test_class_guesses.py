import csv
import io

import pytest

import genloader as gl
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
def test_what_is_not_one_class_to_a_cell_is_reported(listing, read, cells, cause, name):
    path = listing(cells, ["image", name])
    with pytest.warns(gl.GenloaderWarning, match=f"{cause}.*kinds={{'{name}': 'text'}}"):
        assert Manifest(path).class_names == sorted(set(cells))
    assert read(Manifest(path, columns=[name], kinds={name: "text"})) == cells
    assert Manifest(path, kinds={name: "label"}).class_names == sorted(set(cells))
    assert Manifest(path, class_names=sorted(set(cells))).class_names == sorted(set(cells))


def test_several_numbers_in_a_label_are_reported(listing):
    with pytest.warns(gl.GenloaderWarning, match="several labels.*kinds="):
        Manifest(listing(["0", "1", "0 5"] * 3))


def test_a_label_that_may_be_a_fraction_or_two_labels_is_refused(listing):
    with pytest.raises(ValueError, match=r"line 3: column 'label' holds '1,2'.*'multi_label'"):
        Manifest(listing(["0", "1,2", "3"]))


@pytest.mark.parametrize(("cells", "cause"), [(["a", "a;b"], "several labels"), (["0.25", "1.5", "2"], "measurements")])
def test_so_are_the_labels_of_sequences(listing, cells, cause):
    with pytest.warns(gl.GenloaderWarning, match=f"{cause}.*class_names="):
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
        ["", ""],
    ],
)
def test_ordinary_classes_give_no_warning(listing, cells):
    assert set(Manifest(listing(cells)).class_names) == set(cells) - {""}


@pytest.mark.parametrize("cells", [["0", "1", "1", "#DIV/0!"], ["0", "1"] * 50 + ["#DIV/0!"] * 3])
def test_a_stray_word_among_numbers_is_refused(listing, cells):
    line = cells.index("#DIV/0!") + 2
    with pytest.raises(ValueError, match=f"line {line}: .*whole numbers but for '#DIV/0!'.*class_names="):
        Manifest(listing(cells))


@pytest.mark.parametrize("form", ["{}", "class_{}", "{}_things", "-{}"])
def test_numbered_folders_keep_their_order_with_a_warning(tmp_path, write, form):
    names = [form.format(number) for number in range(12)]
    for name in names:
        write(f"{name}/a.csv", "x\n1\n")
    with pytest.warns(gl.GenloaderWarning, match="sorted as text.*class_names="):
        assert SignalFolder(tmp_path).class_names == sorted(names)
    assert SignalFolder(tmp_path, class_names=names).class_names == names


def test_so_do_numbered_labels(listing):
    with pytest.warns(gl.GenloaderWarning, match="'11' comes before '2' and has the label 3"):
        Manifest(listing([*range(12), "other"] * 2))


@pytest.mark.parametrize("names", [range(10), range(1, 6), ["08", "09", "10"], ["a10", "b2", "cat"]])
def test_folders_in_their_own_order_give_no_warning(tmp_path, write, names):
    for name in names:
        write(f"{name}/a.csv", "x\n1\n")
    assert SignalFolder(tmp_path).class_names == list(map(str, names))
