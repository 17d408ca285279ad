"""A cache gives what its source would give now, or an error."""

import dataclasses
import functools
import os
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from support import BACK_ENDS, Numbers, flat, log, logged, run_script

import genloader as gl
from genloader import transforms as T
from genloader.sources import Arrays

everywhere = pytest.mark.parametrize("options", BACK_ENDS.values(), ids=BACK_ENDS)

GAIN = 1


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def values(source, **options):
    with gl.Batches(source, **{"workers": 0} | options) as batches:
        return flat(batches)


def cached(function, items=3, **arguments):
    return gl.cache(Numbers(items).pipe(gl.Map(function)), "cache", **arguments)


class Scaled(Numbers):
    level = 1

    def sample(self, item, rng):
        return item * GAIN * self.level


@everywhere
def test_a_change_between_epochs_gets_entries_of_its_own(options, monkeypatch):
    with gl.Batches(gl.cache(source := Scaled(3), "cache"), **options) as batches:
        assert flat(batches) == flat(batches) == [0, 1, 2]
        source.level = 2
        assert flat(batches) == flat(batches) == [0, 2, 4]
        monkeypatch.setitem(globals(), "GAIN", 10)
        assert flat(batches) == [0, 20, 40]
    monkeypatch.setitem(globals(), "GAIN", 1)
    assert values(gl.cache(Scaled(3), "cache")) == [0, 1, 2]
    assert len(os.listdir("cache/v3")) == 3


def test_a_change_to_a_built_in_step_is_followed():
    source = gl.cache(Arrays(np.float32([2, 4])).pipe(step := T.Normalize(0, 1)), "cache")
    assert values(source) == [2, 4]
    step.std = 2
    assert values(source) == [1, 2]


def test_a_change_is_followed_by_hand_too():
    cache = gl.cache(source := Scaled(), "cache")
    assert cache.sample(1, gl.Rng()) == 1
    source.level = 5
    assert cache.sample(1, gl.Rng()) == 5


def test_every_back_end_has_the_same_key():
    for options in BACK_ENDS.values():
        values(gl.cache(Scaled(3), "cache"), **options)
    assert len(os.listdir("cache/v3")) == 1


JOB = """{comment}
import dataclasses, enum, functools, re, numpy as np, genloader as gl, helpers

class Mode(enum.Enum):
    FAST = "fast"

@dataclasses.dataclass
class Job(gl.Source):
    "{comment}"
    signature = gl.Field((), "int64")
    words = {{"a", "b", "c"}}
    mode: Mode = Mode.FAST

    def items(self):
        return range(3)

    def sample(self, item, rng):
        "{comment}"
        {comment}
        return helpers.scaled(item) + (item in {{"x", "y", "z"}}) + len(self.words) * bool(PATTERN.match("a"))

PATTERN = re.compile("a")
print(sum(gl.Batches(gl.cache(Job(), "cache"), None, workers=0)))
"""


def test_the_key_is_the_same_in_a_new_process_and_after_an_edit_to_comments(tmp_path, monkeypatch):
    def run(comment, gain, seed):
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        Path("helpers.py").write_text(
            f"{comment}\nimport functools\n@functools.cache\ndef scaled(n): return n * {gain}"
        )
        return int(run_script(tmp_path, JOB.format(comment=comment))[0]), len(os.listdir("cache/v3"))

    assert [run("", 1, "1"), run("# A comment.", 1, "2"), run("", 2, "1")] == [(12, 1), (12, 1), (15, 2)]


def key_in_a_new_process(tmp_path, text):
    """The draws are frozen, as beartype picks at random which member of a list it checks."""
    code = "import genloader as gl, os\n" + text + "\nsource = gl.sources.Arrays([1]).pipe(gl.Map(step))\n"
    run_script(tmp_path, code + "list(gl.Batches(gl.cache(source, 'cache', freeze=True), workers=0))")
    return os.listdir("cache/v3")


@pytest.mark.slow
def test_what_libraries_make_up_in_each_process_is_not_in_the_key(tmp_path, monkeypatch):
    for library in "attrs", "beartype", "sklearn":
        pytest.importorskip(library)
    text = """
from os import environ
from sys import stderr
import attrs, beartype, sklearn.feature_extraction.text as text
WORDS = text.CountVectorizer(stop_words="english").fit(["good day"])
@attrs.frozen
class Settings:
    gain: int = 1
@beartype.beartype
def count(words: list[str] | text.CountVectorizer) -> int:
    return len(words.vocabulary_)
def step(n):
    return n * Settings().gain * count(WORDS) * bool(environ and stderr)
"""
    first = key_in_a_new_process(tmp_path, text)
    monkeypatch.setenv("ANOTHER_VARIABLE", "1")
    assert key_in_a_new_process(tmp_path, text) == first


@pytest.mark.parametrize(
    "step",
    [
        "    import project.helpers\n    return n * project.helpers.GAIN",
        "    from project import helpers\n    return n * helpers.GAIN",
        "    from project.helpers import GAIN\n    return n * GAIN",
    ],
)
def test_an_edit_to_a_module_that_a_function_imports_as_it_runs_is_followed(step, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    os.mkdir("project")
    for gain in 1, 2:
        Path("project/helpers.py").write_text(f"GAIN = {gain}")
        assert len(key_in_a_new_process(tmp_path, f"def step(n):\n{step}")) == gain


EDITED = {
    "named tuple": "class A(typing.NamedTuple):\n    k: int\n    def f(self): return {}\na = A(0)",
    "enum": "class A(enum.Enum):\n    X = 0\n    def f(self): return {}\na = A.X",
    "wrapped special method": "class A:\n    @functools.cache\n    def __call__(self): return {}\n"
    "    def f(self): return self()\na = A()",
}


@pytest.mark.parametrize("name", EDITED)
def test_an_edit_to_a_method_is_followed(name, write_module):
    for gain in 1, 2:
        text = f"import enum, functools, typing\n{EDITED[name].format(gain)}\ndef step(n): return n * a.f()"
        assert values(cached(write_module(f"steps_{gain}", text).step)) == [0, gain, 2 * gain]


def test_two_modules_that_swap_their_values_make_another_key(write_module):
    first, second = write_module("first", "GAIN = 1"), write_module("second", "GAIN = 2")
    source = cached(lambda n: n * (first.GAIN - second.GAIN))
    values(source)
    first.GAIN, second.GAIN = 2, 1
    assert values(source) == [0, 1, 2]


def test_the_rest_of_a_helpers_module_is_not_in_the_key(write_module):
    settings = write_module("settings", "import sqlite3\nGAIN, RATE, DATABASE = 1, 0.1, sqlite3.connect(':memory:')")
    values(cached(lambda n: n * settings.GAIN))
    settings.RATE = 0.2
    values(cached(lambda n: n * settings.GAIN))
    assert len(os.listdir("cache/v3")) == 1


def test_a_list_that_only_collects_is_not_in_the_key():
    calls = []
    with gl.Batches(cached(lambda n: calls.append(n) or n), workers=0) as batches:
        assert [flat(batches) for _ in range(3)] == [[0, 1, 2]] * 3
    assert calls == [0, 1, 2, 0]  # One stored item is checked.


def test_a_list_that_is_also_read_is_in_the_key():
    gains = [1]
    source = cached(lambda n: n * gains[0] if gains else gains.append(1))
    values(source)
    gains[0] = 2
    assert values(source) == [0, 2, 4]


def test_a_generator_that_is_never_drawn_from_is_not_in_the_key():
    for _ in range(2):
        source = Numbers(3)
        source.generator = np.random.default_rng()
        values(gl.cache(source, "cache"))
    assert len(os.listdir("cache/v3")) == 1


@everywhere
def test_the_seed_of_a_generator_that_setup_draws_from_counts(options):
    class Projects(Numbers):
        def setup(self):
            self.weight = self.generator.integers(1000)

        def sample(self, item, rng):
            return item * self.weight

    for seed in 1, 2:
        source = Projects(3)
        source.generator, weight = np.random.default_rng(seed), np.random.default_rng(seed).integers(1000)
        assert values(gl.cache(source, "cache"), **options) == [0, weight, 2 * weight]


def test_the_seed_of_a_generator_in_a_frozen_cache_counts_for_a_cache_around_it():
    def drawn(seed):
        generator = np.random.default_rng(seed)
        return values(gl.cache(cached(lambda n: generator.integers(1 << 40), freeze=True), "cache"))

    assert drawn(1) == drawn(1) != drawn(2)


def test_reading_a_table_does_not_change_its_key():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"day": pandas.date_range("2020", periods=3, tz="UTC"), "kind": list("aba")})
    table = table.astype({"kind": "category"}).assign(count=pandas.array([1, 2, 3], "Int64"))
    source = cached(lambda n: table.iloc[n].day.day + table["count"].sum() * (table.kind == "c").sum())
    assert values(source) == values(source) == [1, 2, 3]
    assert len(os.listdir("cache/v3")) == 1


@pytest.mark.slow
def test_a_keras_layer_counts_by_its_settings_and_not_by_its_name():
    import keras

    def scaled_by(scale):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Rescaling(scale)])
        return values(cached(lambda n: int(model(np.float32([[n]]))[0, 0])))

    assert [scaled_by(1), scaled_by(2), scaled_by(1)] == [[0, 1, 2], [0, 2, 4], [0, 1, 2]]
    assert len(os.listdir("cache/v3")) == 2


def write(name, value):
    Path(name).write_text(str(value))
    os.utime(name, (value, value))


@everywhere
@pytest.mark.parametrize("is_large", [False, True])
def test_only_the_item_whose_opened_file_has_changed_is_computed_again(options, is_large):
    def read(n):
        log("computed", n)
        return np.full(1 + 10_000 * is_large, int(Path(f"{n}.txt").read_text()))

    for n in range(40):
        write(f"{n}.txt", n)
    source = gl.cache(Numbers(40).pipe(gl.Map(read, gl.Field((None,), "int64"))), "cache")
    values(source, **options)
    write("30.txt", 99)
    os.remove("computed")
    assert [row[0] for row in values(source, **options)] == [*range(30), 99, *range(31, 40)]
    assert len(logged("computed")) <= 1 + max(1, options["workers"])  # Each worker checks one item.


def test_a_file_that_was_missing_counts_once_it_is_there():
    def optional(n):
        try:
            return int(Path(f"{n}.txt").read_text())
        except FileNotFoundError:
            return 0

    assert values(cached(optional)) == [0, 0, 0]
    write("2.txt", 7)
    assert values(cached(optional)) == [0, 0, 7]


@everywhere
def test_every_item_follows_the_files_that_setup_reads(options):
    class Loads(Numbers):
        def setup(self):
            self.gain = np.load("gain.npy")

        def sample(self, item, rng):
            return item * self.gain

    for gain in 1, 2:
        np.save("gain.npy", gain)
        os.utime("gain.npy", (gain, gain))
        assert values(gl.cache(Loads(3), "cache"), **options) == [0, gain, 2 * gain]


class LoadsLabelsOnce(Numbers):
    @functools.cached_property
    def labels(self):
        return list(map(int, Path("labels.txt").read_text().split()))

    def sample(self, item, rng):
        return self.labels[item]


@everywhere
@pytest.mark.parametrize("depth", [1, 2])
def test_a_file_that_is_loaded_once_counts_for_every_item(options, depth):
    def run(items):
        return values(functools.reduce(gl.cache, ["cache"] * depth, gl.subset(LoadsLabelsOnce(8), items)), **options)

    Path("labels.txt").write_text("0 1 2 3 4 5 6 7")
    assert run(range(6)) == [0, 1, 2, 3, 4, 5]
    assert run(range(8)) == [0, 1, 2, 3, 4, 5, 6, 7]  # Here it is the check that loads the file.
    Path("labels.txt").write_text("0 1 2 3 40 5 6 70")
    assert run([1, 4, 7]) == [1, 40, 70]


def test_the_files_of_later_samples_count_only_for_their_own_item():
    def frames(folder):
        log("computed", folder)
        yield from (int(Path(f"{folder}{number}.txt").read_text()) for number in range(2))

    for name in "a0", "a1", "b0", "b1", "c0", "c1":
        Path(f"{name}.txt").write_text("1")
    source = gl.sources.FromGenerator(frames, gl.Field((), "int64"), items=list("abc"))
    values(gl.cache(source, "cache"))
    Path("a1.txt").write_text("20")
    os.remove("computed")
    assert values(gl.cache(source, "cache")) == [1, 20, 1, 1, 1, 1]
    assert "c" not in logged("computed")


def test_a_cache_around_a_cache_follows_the_files_behind_the_inner_entries():
    inner = cached(lambda n: int(Path(f"{n}.txt").read_text()))
    for n in range(3):
        write(f"{n}.txt", n)
    values(inner)
    assert values(outer := gl.cache(inner.pipe(gl.Map(np.negative)), "cache")) == [0, -1, -2]
    write("2.txt", 9)
    assert values(outer) == [0, -1, -9]


def test_imports_warnings_and_scratch_files_are_no_cause_to_compute_again(write_module):
    def busy(n):
        import only_in_a_step

        log("computed", n)
        warnings.warn("careful", stacklevel=1)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "scratch").write_text("1")
            return int(Path(folder, "scratch").read_text()) * only_in_a_step.ONE

    write("read_on_import.txt", 1)
    os.mkdir("only_in_a_step-1.0.dist-info")  # which makes it a library
    write_module("only_in_a_step", "import pathlib\nONE = int(pathlib.Path('read_on_import.txt').read_text())", False)
    with pytest.warns(UserWarning):
        values(cached(busy), workers=1)
        os.utime("read_on_import.txt", (2, 2))
        values(cached(busy), workers=1)
    assert logged("computed") == ["0", "1", "2", "0"]
    assert "only_in_a_step" not in sys.modules


def test_an_item_whose_file_changes_while_it_is_read_is_not_stored():
    def racing(n):
        value = int(Path("value.txt").read_text())
        os.utime("value.txt", (value + 1, value + 1))
        return value

    write("value.txt", 1)
    values(cached(racing, items=1))
    assert not list(Path("cache").rglob("*.pack"))


@everywhere
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_change_that_no_key_can_see_is_an_error_that_names_version(options, on_error, monkeypatch):
    def by_variable(n):
        return n + int(os.environ.get("OFFSET_IN_A_TEST", 0))

    assert values(cached(by_variable)) == [0, 1, 2]
    monkeypatch.setenv("OFFSET_IN_A_TEST", "10")
    with pytest.raises(ValueError, match="Pass a new version="):
        values(cached(by_variable), on_error=on_error, **options)
    assert values(cached(by_variable, version=2)) == [10, 11, 12]
    monkeypatch.delenv("OFFSET_IN_A_TEST")
    assert values(cached(by_variable)) == [0, 1, 2]  # No entry was deleted.


@pytest.mark.parametrize(
    ("dtype", "stored", "now", "agrees"),
    [
        ("float32", [[100, np.nan]], [[100.001, np.nan]], True),
        ("float32", [[100, 0]], [[100, 0.1]], False),
        ("uint8", [[200, 0]], [[201, 1]], True),
        ("uint8", [[200, 0]], [[200, 2]], False),
        ("uint8", [[1, 0]], [[1, 1]], False),
        ("int32", [[2000, 0]], [[2001, 0]], False),
    ],
)
def test_a_difference_within_rounding_is_none(dtype, stored, now, agrees, monkeypatch):
    step = gl.Map(lambda _: np.array(now if "IS_LATER" in os.environ else stored, dtype), gl.Field((1, 2), dtype))
    values(source := gl.cache(Numbers(1).pipe(step), "cache"))
    monkeypatch.setenv("IS_LATER", "1")
    if agrees:
        np.testing.assert_array_equal(values(source), [stored])
    else:
        with pytest.raises(ValueError, match="version="):
            values(source)


def test_stored_items_are_given_while_the_source_cannot_compute(monkeypatch):
    source = cached(lambda n: n if "IS_DOWN" not in os.environ else 1 // 0)
    values(source)
    monkeypatch.setenv("IS_DOWN", "1")
    assert values(source) == [0, 1, 2]


def test_a_failed_check_fails_again_though_a_newer_entry_comes_first(monkeypatch):
    def run(items=(0, 1, 2)):
        return values(gl.subset(cached(lambda n: (n + 1) * int(os.environ["GAIN"])), items))

    monkeypatch.setenv("GAIN", "1")
    assert run([1, 2]) == [2, 3]
    monkeypatch.setenv("GAIN", "10")
    for _ in range(3):
        with pytest.raises(ValueError, match="version="):
            run()


def test_a_doubt_is_lifted_once_the_entry_agrees_again(monkeypatch):
    def run(gain):
        monkeypatch.setenv("GAIN", gain)
        return values(cached(lambda n: (n + 1) * int(os.getenv("GAIN"))))

    assert run("1") == [1, 2, 3]
    with pytest.raises(ValueError, match="version="):
        run("2")
    assert run("1") == [1, 2, 3]
    assert not list(Path("cache").glob("*/*/doubted/*"))


def test_the_methods_of_given_items_count(monkeypatch):
    @dataclasses.dataclass
    class Job:
        number: int

        def result(self):
            return self.number * GAIN

    def run():
        jobs = gl.sources.FromGenerator(lambda job: iter([job.result()]), Numbers.signature, items=[Job(0), Job(1)])
        return values(gl.cache(jobs, "cache"))

    assert run() == [0, 1]
    monkeypatch.setitem(globals(), "GAIN", 5)
    assert run() == [0, 5]
