"""The splits of a config have one list of classes."""

import pytest

import genloader as gl


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def folder(root, classes, **options):
        for name in classes:
            (tmp_path / root / name).mkdir(parents=True)
            (tmp_path / root / name / "a.csv").write_text("x\n1\n")
        return {"type": "signal_folder", "root": root, **options}

    return folder


def loader(split, **sources):
    return gl.Batches.from_config(
        {"splits": {name: {"source": one} for name, one in sources.items()}}, split, workers=0
    )


def labels(split, **sources):
    return next(iter(loader(split, **sources)))[1].tolist()


@pytest.mark.parametrize("classes", ["abc", "012"])
def test_a_split_that_lacks_a_class_has_the_labels_of_the_training_data(folder, classes):
    assert labels("test", test=folder("t", classes[::2]), train=folder("r", classes)) == [0, 2]


def test_a_source_within_another_has_the_labels_of_the_training_data(folder):
    part = {"type": "subset", "source": folder("t", "bc"), "keep": [1]}
    assert labels("test", train=folder("r", "abc"), test=part) == [2]


def test_a_split_beside_fractions_has_the_labels_of_the_training_data(folder):
    splits = {"train": {"fraction": 0.5}, "validation": {"fraction": 0.5}, "test": {"source": folder("t", "c")}}
    ((_, found),) = gl.Batches.from_config({"source": folder("r", "abc"), "splits": splits}, "test", workers=0)
    assert found.tolist() == [2]


def test_a_list_that_one_split_states_holds_for_all(folder):
    test = {"type": "signal_folder", "root": "absent", "class_names": ["c", "b", "a"]}
    assert labels("train", train=folder("r", "ab"), test=test) == [2, 1]


def test_a_class_that_the_training_data_lacks_is_a_fault(folder):
    with pytest.raises(gl.ConfigError, match=r"class_names lacks: \['z'\]"):
        loader("test", train=folder("r", "ab"), test=folder("t", "az"))


def test_a_split_without_labels_needs_no_other(folder):
    assert next(iter(loader("test", train=folder("absent", ""), test=folder("t", [""])))).shape == (1, 1, 1)


def test_training_data_that_is_not_there_asks_for_the_list(folder):
    with pytest.raises(gl.ConfigError, match=r"takes its classes from the split 'train'.*State its class_names"):
        loader("test", train=folder("absent", ""), test=folder("t", "ab"))
