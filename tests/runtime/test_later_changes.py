"""A loader uses its source as it was when its first pass began, or refuses."""

import array
import collections
import importlib
import os
import signal
import sys
import types

import numpy as np
import pytest
from support import INT, Numbers, flat, workers_of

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
        os.kill(workers_of()[0].pid, signal.SIGKILL)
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


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 1, "backend": "threads"}])
def test_a_new_working_folder_is_told_where_it_cannot_be_undone(options, module, monkeypatch):
    with gl.Batches(Numbers(), **options) as batches:
        flat(batches)
        monkeypatch.chdir("../b")
        with pytest.warns(gl.GenloaderWarning, match="working folder has changed"):
            flat(batches), flat(batches)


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


def test_threads_tell_of_a_change_in_place():
    with gl.Batches(source := Lookup(), workers=1, backend="threads") as batches:
        flat(batches)
        np.random.shuffle(source.table)
        with pytest.warns(gl.GenloaderWarning, match=r"Lookup\.table was changed in place"):
            flat(batches), flat(batches)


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
