"""DataFrames, `root`, `path_templates`, `header` and several labels in a cell."""

import contextlib
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import epochs, frozen

import genloader as gl
from genloader.snapshot.pickling import Shipment
from genloader.sources import Manifest

pytestmark = pytest.mark.filterwarnings("error::genloader.GenloaderWarning")

MULTI = {"kinds": {"labels": "multi_label"}}


@pytest.fixture(autouse=True)
def files(tmp_path):
    with contextlib.chdir(tmp_path):
        Path("train").mkdir()
        for name, level in {"1": 1, "2": 2, "3": 3, "007": 7}.items():
            Image.new("L", (1, 1), level).save(f"train/{name}.png")
        yield


@pytest.fixture
def values(read):
    """With each image as its one level."""
    return lambda source: [(int(image.max()), np.asarray(other).tolist()) for image, other in read(source)]


def frame(**columns):
    return pd.DataFrame({"path": [f"train/{n}.png" for n in (1, 2, 3)], **columns})


@pytest.mark.parametrize(
    "columns",
    [
        {"label": ["dog", "cat", "dog"]},
        {"Species": pd.Categorical(["dog", "cat", "dog"])},
        {"label": [2, 0, 1], "age": [0.1, 1e-7, 3.0], "count": pd.array([1, 2**55 + 1, 3], "Int64"), "id": [5, 6, 7]},
        {"label": [1.0, 0.0, 1.0], "note": ["a, b", None, 'c"\nd']},
    ],
)
def test_a_dataframe_gives_what_its_csv_file_does(columns):
    (table := frame(**columns)).to_csv("list.csv")
    direct, saved = Manifest(table), Manifest("list.csv")
    assert (direct.signature, direct.class_names) == (saved.signature, saved.class_names)
    assert epochs(direct, workers=0) == epochs(saved, workers=0)


def test_a_dataframe_is_read_by_position_as_it_was_and_stays_in_the_parent(values):
    table = frame(target=[True, False, True]).iloc[::-1]
    table["path"] = table["path"].map(Path)
    source = Manifest(table.set_index("path"))
    table["target"] = False
    with contextlib.chdir("train"):
        assert values(source) == [(3, 1), (2, 0), (1, 1)]
    large, small = (Shipment().pickle_job(Manifest(pd.concat([table] * n)), (gl.Source,)).body for n in (50, 1))
    assert len(large) == len(small)
    assert values(pickle.loads(pickle.dumps(source))) == values(source)


def test_a_bad_cell_of_a_dataframe_names_its_row(outcomes):
    table = frame(label=[None, "a", "a"], age=[1, np.nan, 2])
    table.loc[2, "path"] = "gone.png"
    causes = "the label is missing", "column 'age' is empty", "there is no file"
    for row, (error, cause) in enumerate(zip(outcomes(Manifest(table)), causes, strict=True)):
        assert str(error).startswith(f"The DataFrame, row .iloc[{row}]: {cause}")


def test_a_cache_follows_a_dataframes_rows_and_classes():
    for labels, expected in ("abb", [0, 1, 1]), ("bba", [1, 1, 0]), ("bbc", [0, 0, 1]):
        (batch,) = gl.Batches(gl.cache(Manifest(frame(label=list(labels))), "cache"), workers=0)
        assert batch[1].tolist() == expected


def test_all_forms_together_run_in_workers_and_resume():
    table = pd.DataFrame({"id": [1, 2, 3] * 3, "labels": ["a b", "", "c"] * 3})
    source = Manifest(table, root="train", path_templates={"id": "{}.png"}, **MULTI)
    with gl.Batches(source, 2, shuffle=True, workers=1) as batches:
        first, state = next(iter(batches)), batches.state_dict()
    with gl.Batches(source, 2, shuffle=True, workers=0) as resumed:
        resumed.load_state_dict(state)
        assert [frozen([first, *resumed])] == epochs(source, 2, shuffle=True, workers=0)


def test_root_starts_from_the_working_folder_or_the_configs(write, values):
    path = write("lists/a.csv", "1.png,a\n2.png,b\n")
    assert values(Manifest(path, root="train", header=["file", "label"])) == [(1, 0), (2, 1)]
    write("lists/b.csv", "1,a|b\n2,b\n")
    arguments = "header: [id, labels], path_templates: {id: '{}.png'}, kinds: {labels: multi_label}"
    config = write("lists/a.yaml", f"source: {{type: manifest, path: b.csv, root: ../train, {arguments}}}")
    assert values(gl.Batches.from_config(config).source) == [(1, [1, 1]), (2, [0, 1])]


@pytest.mark.parametrize(
    ("text", "templates", "levels"),
    [
        ("ID,label\n007,a\n2,b\n", {"id": "train/{}.png"}, [7, 2]),
        ("id,label\n1.0,a\n3.0,b\n", {"id": "train/{}.png"}, [1, 3]),
        ("id,label\n7.0,a\n7,b\n", {"id": "train/{:03d}.png"}, [7, 7]),
        ("file,label\n1.png,a\n2.png,b\n", {"file": "train/{}"}, [1, 2]),
        ("part,Image Id,label\ntrain,3,a\ntrain,1,b\n", {"photo": "{part}/{image id}.png"}, [3, 1]),
    ],
)
def test_path_templates(write, values, text, templates, levels):
    assert values(Manifest(write("a.csv", text), path_templates=templates)) == list(zip(levels, [0, 1]))


def test_one_id_gives_an_image_and_its_mask_and_an_empty_one_fails_alone(write, outcomes):
    templates = {"id": "train/{}.png", "mask": "train/00{id}.png"}
    Image.new("L", (1, 1), 9).save("train/001.png")
    source = Manifest(write("a.csv", "id,fold\n1,0\n,1\n"), path_templates=templates, columns=["id", "mask"])
    (image, mask), error = outcomes(source)
    assert (image.tolist(), mask.tolist()) == ([[[1, 1, 1]]], [[9]])
    assert "line 3: column 'id' is empty" in str(error)


@pytest.mark.parametrize(
    "text",
    [
        "train/1.png,1\ntrain/2.png,0",
        "\ufeff\r\ntrain\\1.png;1;\r\n\r\ntrain\\2.png;0;\r\n",
        '"train/1.png"\t1\n"train/2.png"\t0\n',
        "train/1.png 1\ntrain/2.png 0\n",
        "Path,LABEL\ntrain/1.png,1\ntrain/2.png,0\n",
    ],
)
def test_header_names_the_columns(write, values, text):
    assert values(Manifest(write("a.csv", text), header=["path", "label"])) == [(1, 1), (2, 0)]


@pytest.mark.parametrize(
    ("text", "header", "expected"),
    [
        ("1,0.5\n2,1.5\n", ["id", "age"], [(1, 0.5), (2, 1.5)]),
        ("1;0,5\n2;1,5\n", ["id", "age"], [(1, 0.5), (2, 1.5)]),
        ("1,x,a\n", ["id", "", "label"], [(1, 0)]),
    ],
)
def test_the_first_row_is_data_even_if_it_is_all_numbers(write, values, text, header, expected):
    assert values(Manifest(write("a.csv", text), header=header, path_templates={"id": "train/{}.png"})) == expected


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        (["dog,cat", "emu", ""], ["cat", "dog", "emu"]),
        (["dog; cat;", "emu|emu", ""], ["cat", "dog", "emu"]),
        (["dog  cat", "emu", ""], ["cat", "dog", "emu"]),
        (["hot dog|cat", "red emu", ""], ["cat", "hot dog", "red emu"]),
        (["['hot dog', 'cat']", '["o\'hare"]', "[]"], ["cat", "hot dog", "o'hare"]),
        (["['dog' 'cat']", "['emu']", "[]"], ["cat", "dog", "emu"]),
        (["1,0", "2", ""], ["0", "1", "2"]),
        (["1 0", "2.0", ""], ["0", "1", "2"]),
        (["[1, 0]", "(2,)", "[]"], ["0", "1", "2"]),
        ([["hot dog", "cat"], np.array(["red emu"]), None], ["cat", "hot dog", "red emu"]),
        ([[1, 0], {2}, []], ["0", "1", "2"]),
    ],
)
def test_several_labels_make_a_multi_hot_vector(cells, names, values):
    (table := frame(labels=cells)).to_csv("a.csv")
    for source in Manifest(table, **MULTI), Manifest("a.csv", **MULTI):
        assert source.class_names == names
        assert source.signature[1] == gl.Field((3,), "float32")
        assert values(source) == [(1, [1, 1, 0]), (2, [0, 0, 1]), (3, [0, 0, 0])]


def test_lists_of_names_need_no_kind():
    source = Manifest(frame(labels=[["b", "a"], ["a"], []]))
    assert [item.labels for item in source.items()] == [("b", "a"), ("a",), ()]


def test_given_classes_fix_the_order_and_keep_their_spaces(outcomes):
    source = Manifest(frame(labels=["hot dog", "cat", "emu"]), class_names=["hot dog", "ant", "cat"], **MULTI)
    (_, first), (_, second), error = outcomes(source)
    assert (first.tolist(), second.tolist()) == ([1, 0, 0], [0, 0, 1])
    assert "the label 'emu' is not one of the classes" in str(error)


def test_commas_between_labels_are_no_decimal_marks(write, read):
    path = write("a.csv", 'path,labels,age\ntrain/1.png,"1,2",3\ntrain/2.png,"0,2",0.5\n')
    assert [sample["age"] for sample in read(Manifest(path, **MULTI))] == [3, 0.5]


def test_marks_between_labels_are_no_delimiters(write, values):
    path = write("a.csv", "train/1.png,a;b\ntrain/2.png,b;c\n")
    assert values(Manifest(path, header=["path", "labels"], **MULTI)) == [(1, [1, 1, 0]), (2, [0, 1, 1])]


def test_the_error_about_several_labels_names_the_kind():
    with pytest.raises(ValueError, match=r"several labels.*'multi_label'"):
        Manifest(frame(labels=["a", "a;b", "b"]))


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("train/1.png,a\ntrain/2.png,b\n", {}, "Or name them in header="),
        ("file,kind\ntrain/1.png,a\n", {"header": ["path", "label"]}, "line 1: .* looks like a header"),
        ("id,label\nx,a\n", {"header": ["name", "class"]}, "line 1: .* looks like a header"),
        ("train/1.png,a,1\n", {"header": ["path", "label"]}, "line 1: 3 cell"),
        ("x,a;b\n", {"header": ["id", "labels"]}, "each cut the rows into 2 cells"),
        ("x\n", {"header": "path"}, "header is a list"),
        ("x\n", {"header": True}, "header is a list"),
        ("x\n", {"header": ["a", "A"]}, "distinct"),
        ("id\n1\n", {"root": "nowhere"}, "root must be a folder"),
        ("id\n1\n", {"path_templates": "train/{}.png"}, "maps columns"),
        ("id\n1\n", {"path_templates": {"id": "train/%s.png"}}, "needs {} for the cell"),
        ("id\n1\n", {"path_templates": {"id": "train/{.png"}}, "needs {} for the cell"),
        ("id\n1\n", {"path_templates": {"id": "train/{}"}}, "Add the files' extension"),
        ("id\n1\n", {"path_templates": {"name": "{}.png"}}, "no column is named 'name'"),
        ("id\n1\n", {"path_templates": {"id": "{id.__class__}.png"}}, "no column is named 'id.__class__'"),
        ("path,labels\ntrain/1.png,\n", MULTI, "no label in any row"),
    ],
)
def test_faults_name_their_cause(write, text, arguments, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        Manifest(write("a.csv", text), **arguments)


def test_what_is_no_table_is_refused():
    with pytest.raises(ValueError, match="The DataFrame: it has no rows"):
        Manifest(frame()[:0])
    with pytest.raises(ValueError, match=r"\.columns instead"):
        Manifest(frame(), header=["a"])
    for value in frame()["path"], {"path": []}:
        with pytest.raises(TypeError, match="or a pandas DataFrame"):
            Manifest(value)


def test_a_stray_mark_among_spaced_labels_is_refused():
    cells = ["a b", "a", "b", "b a", "a,b"]
    with pytest.raises(ValueError, match=r"iloc\[4\]: column 'labels' holds 'a,b'.*class_names="):
        Manifest(pd.DataFrame({"labels": cells}), columns=["labels"], **MULTI)
    cells = ["hot dog", "hot dog", "dog", "hot dog", "dog, hot dog"]
    assert Manifest(pd.DataFrame({"labels": cells}), columns=["labels"], **MULTI).class_names == ["dog", "hot dog"]


def test_lists_become_text_only_if_asked():
    table = pd.DataFrame({"embedding": [[0.5, 1], [2, 3]], "age": [1, 2]})
    with pytest.raises(ValueError, match=r"'embedding' holds a list.*kinds="):
        Manifest(table, columns=["embedding", "age"])
    assert Manifest(table, columns=["embedding"], kinds={"embedding": "text"}).items()[1].embedding == "[2, 3]"
