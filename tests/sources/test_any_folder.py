"""`Folder`, which reads files of any type."""

import numpy as np
import pytest

import genloader as gl
from genloader.sources import Folder

TEXT = gl.Field((), "string")


def text_of(path):
    return path.read_text()


@pytest.fixture
def notes(write, tmp_path):
    for name in "ham/a.txt", "ham/deep/b.TXT", "spam/c.txt", "spam/c.json":
        write(f"notes/{name}", name)
    return tmp_path / "notes"


@pytest.mark.parametrize("extensions", ["txt", [".TXT"], ("*.txt",)])
def test_files_are_read_and_labelled(extensions, notes, read):
    expected = [("ham/a.txt", 0), ("ham/deep/b.TXT", 0), ("spam/c.txt", 1)]
    assert read(Folder(notes, text_of, TEXT, extensions=extensions)) == expected


def test_a_lambda_with_a_structure_runs_in_workers(notes):
    signature = {"size": gl.Field((), "int64")}
    source = Folder(notes, lambda path: {"size": path.stat().st_size}, signature, extensions="txt", class_names=[])
    with gl.Batches(source, workers=1) as batches:
        np.testing.assert_equal(list(batches), [{"size": [9, 14, 10]}])


def test_an_error_of_the_function_names_the_file(notes):
    with pytest.raises(ZeroDivisionError, match=r"a\.txt"):
        list(gl.Batches(Folder(notes, lambda path: 1 / 0, TEXT, extensions="txt"), workers=0))


def test_a_cache_tells_functions_apart(notes, tmp_path):
    for function, first in (text_of, b"ham/a.txt"), (lambda path: path.name, b"a.txt"):
        cached = gl.cache(Folder(notes, function, TEXT, extensions="txt"), tmp_path / "cache")
        assert next(iter(gl.Batches(cached, workers=0)))[0][0] == first


def test_a_config_names_the_function(notes, write):
    write("note_reading.py", "def text_of(path):\n    return path.read_text()\n")
    config = """
    imports: [note_reading.py]
    source: {type: folder, root: notes, read: {import: note_reading.text_of}, extensions: [txt],
             signature: {shape: [], dtype: string}}
    """
    assert next(iter(gl.Batches.from_config(write("a.yaml", config), workers=0)))[1].tolist() == [0, 0, 1]


@pytest.mark.parametrize("extensions", [[], "", [3], None])
def test_extensions_must_be_given(extensions, notes):
    with pytest.raises(ValueError, match="extensions must be"):
        Folder(notes, text_of, TEXT, extensions=extensions)


def test_a_saved_preprocessor_reads_a_new_file(write, tmp_path):
    path = write("rows/a/1.txt", "1 2 3")
    source = Folder(tmp_path / "rows", np.loadtxt, gl.Field((3,), "float32"), extensions="txt")
    gl.Preprocessor(source).save(tmp_path / "model")
    batch = gl.Preprocessor.load(tmp_path / "model", imports=["numpy"])([path, b"4 5 6"])
    assert (batch.dtype, batch.tolist()) == ("float32", [[1, 2, 3], [4, 5, 6]])
