import pickle
import subprocess
import sys

import pytest

import genloader as gl
from genloader.sources import SignalFolder

CSV = "x\n1\n2\n"


def test_items_are_sorted_and_labelled_by_subfolder(tmp_path, write, read):
    for name in "dog/2.csv", "dog/1.CSV", "cat/z.csv", "cat/deep/a.csv", "émeu/日本.csv":
        write(name, CSV)
    source = SignalFolder(tmp_path)
    assert source.class_names == ["cat", "dog", "émeu"]
    assert [(item.path.relative_to(tmp_path).as_posix(), item.label) for item in source.items()] == [
        ("cat/deep/a.csv", 0),
        ("cat/z.csv", 0),
        ("dog/1.CSV", 1),
        ("dog/2.csv", 1),
        ("émeu/日本.csv", 2),
    ]
    assert [label for _, label in read(source)] == [0, 0, 1, 1, 2]
    assert source.signature[1] == gl.Field((), "int64")
    assert source.signature[1].meta == {"kind": "label", "class_names": source.class_names}


@pytest.mark.parametrize("data", ["a.csv", "cat/a.csv"])
def test_clutter_changes_nothing(tmp_path, write, data):
    write(data, CSV)
    clean = SignalFolder(tmp_path)
    expected = clean.items(), clean.signature
    for folder in {"", data.removesuffix("a.csv")}:
        for name in ".DS_Store", "._a.csv", ".ipynb_checkpoints/a.csv", "__MACOSX/a.csv", "~$a.csv", "notes.txt":
            write(folder + name, b"\0\5junk")
    cluttered = SignalFolder(tmp_path)
    assert (cluttered.items(), cluttered.signature) == expected
    assert getattr(cluttered, "class_names", None) == getattr(clean, "class_names", None)


def test_an_unlabelled_folder_gives_bare_data(tmp_path, write, read):
    write("a.csv", CSV)
    write("docs/notes.txt", "no data here")
    source = SignalFolder(tmp_path)
    assert read(source)[0].tolist() == [[1], [2]]
    assert source.items()[0].label is None
    assert not hasattr(source, "class_names")


def test_class_names_keep_labels_alike_where_a_class_is_absent(tmp_path, write):
    write("dog/a.csv", CSV)
    assert SignalFolder(tmp_path, class_names=["emu", "cat", "dog"]).items()[0].label == 2
    (tmp_path / "cat").mkdir()
    assert SignalFolder(tmp_path).items()[0].label == 1
    with pytest.raises(ValueError, match=r"class_names lacks.*dog"):
        SignalFolder(tmp_path, class_names=["cat", "dogs"])
    with pytest.raises(ValueError, match="distinct"):
        SignalFolder(tmp_path, class_names=["dog", "dog"])


@pytest.mark.parametrize("class_names", [None, ["dog"]])
def test_files_beside_the_classes_are_refused(tmp_path, write, class_names):
    write("dog/a.csv", CSV)
    write("loose.csv", CSV)
    with pytest.raises(ValueError, match=r"'loose.csv'. Pass ignore=\['/\*.csv'\]"):
        SignalFolder(tmp_path, class_names=class_names)
    assert [item.path.name for item in SignalFolder(tmp_path, ignore=["/*.csv"]).items()] == ["a.csv"]
    assert [item.label for item in SignalFolder(tmp_path, class_names=[]).items()] == [None, None]


@pytest.mark.parametrize("name", ["dog/b.xlsx", "dog/deep/b.CSV.gz", "emu/b.mat", "emu/b.txt"])
def test_data_that_is_not_read_is_refused_until_it_is_ignored(tmp_path, write, name):
    write("dog/a.csv", CSV)
    write(name, CSV)
    with pytest.raises(ValueError, match=rf"{name.rpartition('/')[2]}.*ignore="):
        SignalFolder(tmp_path).items()
    assert len(SignalFolder(tmp_path, ignore=["b.*"]).items()) == 1


def test_another_form_of_a_file_that_is_read_is_passed_over(tmp_path, write):
    for name in "a.csv", "a.xlsx", "a.csv.gz":
        write(name, CSV)
    assert len(SignalFolder(tmp_path).items()) == 1


def test_an_ignored_folder_is_no_class(tmp_path, write):
    for name in "cat/a.csv", "docs/a.txt", "dog/a.csv", "dog/docs/a.csv":
        write(name, CSV)
    source = SignalFolder(tmp_path, ignore=["/docs"])
    assert (source.class_names, len(source.items())) == (["cat", "dog"], 3)


def test_ignore_must_be_a_list(tmp_path):
    with pytest.raises(ValueError, match="ignore must be a list of patterns"):
        SignalFolder(tmp_path, ignore="*.txt")


@pytest.mark.not_on_windows("needs symbolic links, which take a privilege there and which Wine does not make")
def test_links_are_followed_but_not_in_circles(tmp_path, write):
    write("elsewhere/a.csv", CSV)
    (tmp_path / "root").mkdir()
    (tmp_path / "root/cat").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/again").symlink_to(tmp_path / "elsewhere")
    assert [item.path for item in SignalFolder(tmp_path / "root").items()] == [tmp_path / "root/cat/a.csv"]


def test_a_missing_or_empty_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        SignalFolder(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"No file in .* ends in \.csv"):
        SignalFolder(tmp_path)


def test_a_relative_root_survives_a_change_of_directory(tmp_path, write, read, monkeypatch):
    write("data/a.csv", CSV)
    monkeypatch.chdir(tmp_path)
    source = SignalFolder("data")
    monkeypatch.chdir("data")
    assert len(read(source)) == 1


def test_a_workers_copy_does_not_grow_with_the_files(tmp_path, write):
    write("cat/0.csv", CSV)
    size = len(pickle.dumps(SignalFolder(tmp_path)))
    for number in range(200):
        write(f"cat/{number}.csv", CSV)
    source = SignalFolder(tmp_path)
    assert len(source.items()) == 200
    assert len(pickle.dumps(source)) == size


def test_importing_the_sources_loads_no_heavy_library():
    heavy = "{'PIL', 'cv2', 'soundfile', 'soxr', 'Bio', 'pandas', 'scipy', 'tensorflow'}"
    code = f"import sys, genloader.sources; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.parametrize(("stored", "given"), [("caf\u00e9", "cafe\u0301"), ("cafe\u0301", "caf\u00e9")])
def test_a_folder_is_named_however_its_accents_are_encoded(tmp_path, write, stored, given):
    for name in stored, "tea":
        write(f"{name}/a.csv", CSV)
    assert [item.label for item in SignalFolder(tmp_path, class_names=["tea", given]).items()] == [1, 0]
    assert SignalFolder(tmp_path, ignore=[f"/{given}"]).class_names == ["tea"]
