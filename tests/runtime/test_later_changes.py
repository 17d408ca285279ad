"""A loader uses its source as it was when its first pass began, or refuses."""

import array
import collections
import contextlib
import importlib
import itertools
import os
import sys
import threading
import time
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
from support import INT, Numbers, eventually, flat, workers_of

import genloader as gl

MODULE = """
import os
import genloader as gl
SCALE = {}

def scaled(n):
    return n * {}

class Reads(gl.Source):
    signature = gl.Field((4,), "int64")
    def items(self): return range(4)
    def sample(self, item, rng):
        with open("value.txt") as file:
            return SCALE, scaled(1), int(file.read()), int(os.environ.get("GENLOADER_TEST_LEVEL", 1))
"""

THREADS = {"workers": 2, "backend": "threads"}
in_the_parent = pytest.mark.parametrize("options", [{"workers": 0}, THREADS], ids=["inline", "threads"])


class Lookup(Numbers):
    def __init__(self):
        self.n, self.scale, self.table, self.calls, self.note = 50, 1, np.arange(50), 0, "unused"

    def looked_up(self, item):
        return self.table[item] * self.scale

    def sample(self, item, rng):
        self.calls += 1
        return self.looked_up(item)


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    for name, value in ("a", 1), ("b", 2):
        (tmp_path / name).mkdir()
        (tmp_path / name / "value.txt").write_text(str(value))
    monkeypatch.chdir(tmp_path / "a")
    yield tmp_path / "edited.py"
    sys.modules.pop("edited", None)


def test_late_workers_get_the_first_ones_code_folder_and_environment(module, monkeypatch):
    module.write_text(MODULE.format(1, 1))
    source = importlib.import_module("edited").Reads()
    module.write_text(MODULE.format(10, 1))  # even before the loader is made
    with gl.Batches(source, workers=1) as batches:
        assert flat(batches) == [[1] * 4] * 4
        module.write_text(MODULE.format(100, 100))
        monkeypatch.chdir("../b")
        monkeypatch.setenv("GENLOADER_TEST_LEVEL", "2")
        workers_of()[0].kill()
        assert flat(batches) == flat(batches) == flat(batches) == [[1] * 4] * 4
        batches.close()
        assert flat(batches) == [[1] * 4] * 4
    with gl.Batches(importlib.reload(sys.modules["edited"]).Reads(), workers=1) as batches:
        assert flat(batches) == [[100, 100, 2, 2]] * 4


def test_a_module_whose_text_is_lost_is_refused(module):
    module.write_text("def scaled(n): return n")
    function = importlib.import_module("edited").scaled
    module.write_text("def scaled(n): return n * 10")
    with pytest.raises(RuntimeError, match=r"edited\.py was edited while"):
        flat(gl.Batches(Numbers(3).pipe(gl.Map(function)), workers=1))


def test_a_module_that_only_workers_import_is_refused_once_edited(module):
    module.write_text("SCALE = 1")
    source = Numbers(3).pipe(gl.Map(lambda n: n * importlib.import_module("edited").SCALE))
    with gl.Batches(source, workers=1, on_error="skip") as batches:
        assert flat(batches) == [0, 1, 2]
        batches.close()
        module.write_text("SCALE = 10")
        with pytest.raises(RuntimeError, match="was edited while"):
            flat(batches)


def test_an_old_finder_of_modules_does_not_break_a_workers_imports():
    class Optional(Numbers):
        def setup(self):
            sys.meta_path.append(types.SimpleNamespace(find_module=lambda name, path=None: None))

        def sample(self, item, rng):
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(ImportError):
                return importlib.import_module("not_installed").SCALE * item
            return item

    assert flat(gl.Batches(Optional(3), workers=1)) == [0, 1, 2]


def opening(path, base=""):
    return int(Path(base, path).read_text())


def in_code(_):
    return int(Path("value.txt").read_text())


class Opens(Numbers):
    def sample(self, item, rng):
        return opening(self.path)


class Moves(Numbers):
    def setup(self):
        os.chdir(self.folder)

    def sample(self, item, rng):
        return in_code(item)


def having(source, **attributes):
    vars(source).update(attributes)
    return source


@in_the_parent
@pytest.mark.parametrize(
    "make",
    [
        lambda: having(Opens(3), path=Path("value.txt")),
        lambda: gl.sources.FromGenerator(lambda path: (yield opening(path)), INT, items=["value.txt"] * 3),
        lambda: gl.sources.Arrays(["./value.txt"] * 3).pipe(gl.Map(opening, INT)),
        lambda: Numbers(3).pipe(gl.Map(in_code)),
    ],
    ids=["attribute", "item", "array", "code"],
)
def test_a_relative_path_that_now_names_another_file_is_refused(options, make, module, monkeypatch):
    with gl.Batches(make(), on_error="skip", **options) as batches:
        seen = flat(batches)
        monkeypatch.chdir("../b")
        with pytest.raises(ValueError, match=r"working folder has changed .* 'value.txt' is another"):
            for _ in range(100):
                seen += flat(batches)
    assert set(seen) == {1}


@in_the_parent
@pytest.mark.filterwarnings("error")
def test_paths_that_mean_the_same_are_unmoved_by_a_new_folder(options, module, monkeypatch):
    home = Path.cwd()
    (home.parent / "empty").mkdir()
    joined = Numbers(3).pipe(gl.Map(lambda _: opening("value.txt", home)))
    for source in joined, having(Opens(3), path=home / "value.txt"), having(Opens(3), path="../a/value.txt"):
        monkeypatch.chdir(home)
        with gl.Batches(source, **options) as batches:
            flat(batches)
            monkeypatch.chdir("../empty")
            assert [flat(batches) for _ in range(20)] == [[1] * 3] * 20


@in_the_parent
@pytest.mark.filterwarnings("error")
def test_a_source_may_change_the_folder_itself(options, module):
    with gl.Batches(having(Moves(3), folder=module.parent / "b"), **options) as batches:
        assert flat(batches) == flat(batches) == [2] * 3


@pytest.mark.filterwarnings("error")
def test_a_thread_that_looks_just_before_the_sources_own_move_takes_it_for_no_fault(module, monkeypatch):
    looks = itertools.count()

    def held_up():
        folder = os.getcwd()
        if next(looks) == 0:  # until the other thread has moved, and is done
            eventually(lambda: os.getcwd() != folder, 10)
            time.sleep(0.3)
        return folder

    monkeypatch.setattr("genloader.runtime.relative_paths.working_folder", held_up)
    with gl.Batches(having(Moves(30), folder=module.parent / "b"), 1, **THREADS) as batches:
        assert flat(batches) == [2] * 30


@in_the_parent
def test_a_path_that_cannot_be_found_in_the_source_gets_a_warning(options, module, monkeypatch):
    with gl.Batches(Numbers(3).pipe(gl.Map(lambda _: opening("txt.eulav"[::-1]))), **options) as batches:
        flat(batches)
        monkeypatch.chdir("../b")
        with pytest.warns(gl.GenloaderWarning, match=r"working folder has changed .* opens 'value.txt'"):
            for _ in range(20):
                flat(batches)


@pytest.mark.parametrize("kind", [np.array, list, collections.deque, lambda values: array.array("q", values)])
@pytest.mark.parametrize("wrap", [lambda source: source, lambda source: gl.mix([source])])
def test_items_that_are_reordered_in_place_keep_their_order(kind, wrap):
    class Listed(Numbers):
        def items(self):
            return self.n

    source = Listed(kind(range(100)))
    batches = gl.Batches(wrap(source), workers=0)
    assert flat(batches) == list(range(100))
    source.n[0], source.n[99] = 99, 0
    assert flat(batches) == list(range(100))


@pytest.mark.parametrize("change", [lambda s: setattr(s, "scale", 2), lambda s: np.random.shuffle(s.table)])
@pytest.mark.parametrize("wrap", [lambda s: s, gl.SourceWrapper, lambda s: Numbers(50).pipe(gl.Map(s.looked_up))])
def test_without_workers_a_changed_attribute_is_refused(change, wrap):
    batches = gl.Batches(wrap(source := Lookup()), workers=0)
    source.scale = 3
    assert flat(batches) == list(range(0, 150, 3))
    change(source)
    with pytest.raises(ValueError, match=r"Lookup\.(scale|table) was changed after"):
        flat(batches)


def test_a_sources_own_state_and_what_it_does_not_read_may_change():
    first, second = (gl.Batches(source, workers=0) for source in [Lookup()] * 2)
    for _ in range(2):
        assert flat(first) == flat(second) == list(range(50))
        assert first.source.calls == 100
        first.source.calls, first.source.note = 0, "changed"


@pytest.mark.parametrize("backend", ["processes", "threads"])
def test_workers_keep_their_copy_and_new_ones_are_refused(backend):
    with gl.Batches(source := Lookup(), workers=1, backend=backend) as batches:
        flat(batches)
        source.scale = 2
        assert flat(batches) == flat(batches) == list(range(50))
    with pytest.raises(ValueError, match=r"Lookup\.scale was changed after"):
        flat(batches)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("pause_s", [0, 0.001], ids=["fast", "still reading ahead"])
def test_threads_refuse_a_change_in_place(pause_s):
    source = Lookup()
    with gl.Batches(source.pipe(gl.Map(lambda n: time.sleep(pause_s) or n)), on_error="skip", **THREADS) as batches:
        epochs = [flat(batches)]
        np.random.shuffle(source.table)
        with pytest.raises(ValueError, match=r"Lookup\.table was changed after"):
            for _ in range(100):
                epochs.append(flat(batches))
    assert epochs == [list(range(50))] * len(epochs)


def test_threads_warn_of_a_change_that_may_be_the_sources_own():
    def change_from_outside(n):
        if n == 49:
            (other := threading.Thread(target=source.table.fill, args=[0])).start()
            other.join()
        return n

    batches = gl.Batches((source := Lookup()).pipe(gl.Map(change_from_outside)), workers=1, backend="threads")
    with batches, pytest.warns(gl.GenloaderWarning, match=r"Lookup\.table was changed in place"):
        flat(batches), flat(batches)


def note(memo, item):
    memo[item] = item


class Remembers(Numbers):
    """It changes itself in ways that its own code does not show."""

    def __init__(self):
        self.n, self.memo, self.table, self.stats = 40, [None] * 40, np.zeros(40), {"calls": 0}

    def sample(self, item, rng):
        note(self.memo, item), note(self.table, item)
        stats = self.stats
        stats["calls"] += 1
        return self.memo[item]


@in_the_parent
@pytest.mark.filterwarnings("ignore:Remembers.(memo|table) .* Unless the source did that itself")
def test_a_memo_or_a_counter_is_no_change_even_with_two_loaders(options):
    source = Remembers()
    for _ in range(2):
        with gl.Batches(source, **options) as one, gl.Batches(source, shuffle=True, seed=1, **options) as other:
            for _ in range(2):
                assert flat(one) == sorted(flat(other)) == list(range(40))
                one.close()


def test_of_a_table_the_columns_that_are_read_are_watched():
    class Rows(Numbers):
        def sample(self, item, rng):
            return self.table["x"].iloc[item]

    table = pytest.importorskip("pandas").DataFrame({"x": range(30), "loss": 0.0})
    batches = gl.Batches(having(Rows(30), table=table), workers=0)
    flat(batches)
    table["loss"], table["guess"] = 0.5, "cat"
    assert flat(batches) == list(range(30))
    table["x"] = table["x"].to_numpy()[::-1]
    with pytest.raises(ValueError, match=r"Rows\.table was changed"):
        flat(batches)


@pytest.mark.parametrize("hold", [lambda t: t, lambda t: [t], lambda t: {"only": (t,)}])
def test_a_transform_that_holds_others_serves_two_pipes(hold):
    class Holds(gl.Transform):
        def __init__(self, inner):
            self.held = hold(inner)

        def inner(self, held):
            return held if isinstance(held, gl.Transform) else self.inner(held["only" if "only" in held else 0])

        def output_signature(self, signature):
            return self.inner(self.held).output_signature(signature)

        def apply(self, sample, rng):
            return self.inner(self.held).apply(sample, rng)

    class Width(gl.Transform):
        def output_signature(self, signature):
            self.width = signature.shape[0]
            return INT

        def apply(self, sample, rng):
            return self.width

    step = Holds(Width())
    pipes = [gl.sources.Arrays(np.zeros((1, width))).pipe(step) for width in (2, 3)]
    assert [flat(gl.Batches(pipe, workers=0)) for pipe in pipes] == [[2], [3]]


class Configured(Numbers):
    def __init__(self):
        self.n, self.settings, self.extra, self.function = 3, types.SimpleNamespace(k=1, unread=0), None, abs
        self.counted, self.stats = [0] * 3, {"odd": 0}

    def count(self, item):
        self.counted[item] += 1
        return 1

    def generate(self, item, rng=None):
        if item % 2 and self.counted:
            self.stats["odd"] += 1
        yield (self.extra or self.function)(item) * self.settings.k


@pytest.mark.parametrize("wrap", [lambda s: s, lambda s: gl.sources.FromGenerator(s.generate, INT, items=range(3))])
@pytest.mark.parametrize(("name", "value"), [("k", 2), ("extra", abs), ("function", int)])
def test_settings_and_functions_are_watched_but_not_bookkeeping(wrap, name, value):
    batches = gl.Batches(wrap(source := Configured()), workers=0)
    assert flat(batches) == [0, 1, 2]
    source.count(0)
    source.settings.unread = 1
    assert flat(batches) == [0, 1, 2]
    setattr(source.settings if name == "k" else source, name, value)
    with pytest.raises(ValueError, match=rf"\.{name} was changed"):
        flat(batches)
