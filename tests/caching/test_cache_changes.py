"""What changes after `cache` was called is never stored under the key from before."""

import argparse
import importlib
import os
import sys
import tracemalloc
import types
from pathlib import Path

import numpy as np
import pytest
from support import run_script

import genloader as gl

WAYS = {"inline": {"workers": 0}, "threads": {"workers": 2, "backend": "threads"}, "processes": {"workers": 1}}

MODULE = """
import dataclasses, functools, random
import numpy as np
import genloader as gl

GAIN, TABLE = 1, np.ones(3)

def helper(x):
    return x * GAIN * TABLE[1]

@dataclasses.dataclass
class Options:
    gain: int = 1

class Numbers(gl.Source):
    signature = gl.Field((), "float64")
    OFFSET = 0

    def __init__(self):
        self.values, self.large, self.order = np.arange(6.0), np.arange(50_000.0), list(range(6))
        self.gain, self.options, self.nested = -1, Options(), {"gains": [1]}

    def set_gain(self, gain):
        self.gain = gain

    def items(self):
        return range(6)

    def sample(self, item, rng):
        gain = self.gain
        [gain for _ in "a local variable that shares a name"]
        value = self.values[self.order[item]] + self.large[item] - item + self.OFFSET
        return helper(value) * -self.gain * self.options.gain * self.nested["gains"][0]

class Step(gl.Transform):
    def __init__(self):
        self.weights = np.ones(2)

    def apply(self, sample, rng):
        return sample * self.weights[0]

def build():
    held, factor = [1], 1
    def times(x, by=np.ones(1)):
        return x * held[0] * factor * by[0]
    def set_factor(value):
        nonlocal factor
        factor = value
    source, step = Numbers(), Step()
    piped = source.pipe(step, gl.Map(times))
    return locals()
"""

CHANGES = {
    "source.gain = -2": "Numbers.gain",
    "source.set_gain(3)": "Numbers.gain",
    "source.values[2] = 9": "Numbers.values",
    "source.large[::-1].sort()": "Numbers.large",
    "source.order.reverse()": "Numbers.order",
    "source.options.gain = 2": "Numbers.options",
    "source.nested['gains'][0] = 2": "Numbers.nested",
    "source.OFFSET = 1": "The set of attributes of Numbers",
    "Numbers.OFFSET = 1": "Numbers.OFFSET",
    "Numbers.sample = lambda self, item, rng: 0": "Numbers.sample",
    "step.weights *= 2": "Step.weights",
    "piped.transforms[0].weights = np.zeros(2)": "Step.weights",
    "held[0] = 2": "The variable held",
    "set_factor(2)": "The variable factor",
    "times.__defaults__[0][0] = 2": "The default of by",
    "global GAIN; GAIN = 2": "The global GAIN, which helper uses",
    "TABLE[1] = 2": "The global TABLE",
    "global helper; helper = abs": "The global helper",
}


def built():
    """The module's namespace and `build`'s variables. It has no file, so workers get it by value."""
    namespace = {"__name__": "unimportable"}
    exec(MODULE, namespace)
    return namespace, namespace["build"]()


def values(source, **options):
    with gl.Batches(source, None, **{"workers": 0} | options) as samples:
        return [float(sample) for sample in samples]


def fresh_run(directory):
    return values(gl.cache(built()[1]["piped"], directory))


def one(source, item):
    return source.sample(item, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("way", "change"),
    [
        *((way, change) for way in ("inline", "threads") for change in CHANGES),
        *(("processes", change) for change in ("source.gain = -2", "source.large[3] = 0")),
        ("inline", "source.large[3] = 0"),
    ],
)
def test_a_change_before_the_pass_is_refused_and_poisons_nothing(tmp_path, way, change):
    namespace, parts = built()
    cached = gl.cache(parts["piped"], tmp_path)
    exec(change, namespace, parts)
    with pytest.raises(RuntimeError, match=rf"{CHANGES.get(change, 'Numbers.large')}.* has changed since cache\(\)"):
        values(cached, on_error="skip", **WAYS[way])
    assert fresh_run(tmp_path) == list(range(6))


@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change_in_use_stored_items_come_as_they_were_and_others_are_refused(tmp_path, change):
    namespace, parts = built()
    cached = gl.cache(parts["piped"], tmp_path)
    assert [one(cached, 1), one(cached, 2)] == [1, 2]
    exec(change, namespace, parts)
    assert one(cached, 2) == 2
    with pytest.raises(RuntimeError, match=CHANGES[change]):
        one(cached, 3)
    assert fresh_run(tmp_path) == list(range(6))


@pytest.mark.filterwarnings("ignore::genloader.GenloaderWarning")
@pytest.mark.parametrize("way", WAYS)
def test_a_change_between_epochs_never_reaches_the_data(tmp_path, way):
    namespace, parts = built()
    with gl.Batches(gl.cache(parts["piped"], tmp_path), None, **WAYS[way]) as samples:
        assert list(samples) == list(range(6))
        namespace["TABLE"] *= 2
        for path in tmp_path.rglob("*.pack"):
            path.unlink()
        try:
            assert [list(samples) for _ in range(3)] == [list(range(6))] * 3
        except RuntimeError as error:
            assert "The global TABLE" in str(error)
    assert fresh_run(tmp_path) == list(range(6))


def test_threads_that_copied_a_change_refuse_even_after_it_is_undone(tmp_path):
    parts = built()[1]
    cached = gl.cache(parts["piped"], tmp_path)
    parts["source"].gain = 5
    with gl.Batches(cached, None, **WAYS["threads"]) as samples:
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"Numbers\.gain"):
                list(samples)
            parts["source"].gain = -1
    assert values(cached) == list(range(6))


class Holding(gl.Source):
    signature = gl.Field((), "float64")

    def __init__(self, held):
        self.held = held

    def items(self):
        return range(3)

    def sample(self, item, rng):
        return item


def frame():
    table = pytest.importorskip("pandas").DataFrame({"x": [1, np.nan, 2] * 33, "name": ["a", "b", None] * 33})
    return table.assign(kind=table.name.astype("category"), count=table.x.astype("Int64"))


def sparse():
    return pytest.importorskip("scipy.sparse").eye(3, format="csr")


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (frame, "held.loc[50, 'name'] = 'z'"),
        (frame, "held['x'] *= 2"),
        (sparse, "held.data[1] = 2"),
        (lambda: argparse.Namespace(rate=1), "held.rate = 2"),
        (lambda: types.SimpleNamespace(), "held.rate = 2"),
        (lambda: [f"{n}.png" for n in range(999)], "held[1] = 'other.png'"),
        (lambda: [{"label": n} for n in range(999)], "held[1]['label'] = 0"),
        (lambda: dict.fromkeys(range(999), 0), "held[500] = 1"),
        (lambda: np.array(["a", "b"], object), "held[0] = 'b'"),
        (lambda: np.zeros((300, 300)).T[::2], "held[7, 7] = 1"),
        (lambda: np.zeros(9999, np.dtype("i1,f8", align=True)), "held['f1'][5] = 1"),
        (lambda: {1, 2}, "held.add(3)"),
        (lambda: bytearray(2), "held[0] = 1"),
    ],
)
def test_any_kind_of_value_is_watched(tmp_path, make, change):
    assert values(gl.cache(Holding(make()), tmp_path / "unchanged")) == [0, 1, 2]
    cached = gl.cache(Holding(held := make()), tmp_path)
    assert [one(cached, 0), one(cached, 1)] == [0, 1]
    exec(change, {"held": held})
    with pytest.raises(RuntimeError, match=r"Holding\.held has changed"):
        values(cached)


def test_the_arrays_and_arguments_of_built_ins_are_watched_within_splits_and_mixes(tmp_path):
    rows = np.arange(8.0)
    part = gl.split(gl.sources.Arrays(rows), {"a": 0.5, "b": 0.5})["a"]
    plain, mixed = gl.cache(part, tmp_path), gl.cache(gl.mix([part.pipe(gl.Map(abs))]), tmp_path)
    np.random.default_rng(0).shuffle(rows)
    for cached in plain, mixed, gl.cache(plain, tmp_path):
        with pytest.raises(RuntimeError, match=r"Arrays\._arrays has changed"):
            values(cached)


def test_a_large_array_is_not_copied(tmp_path):
    rows = np.ones((4000, 500))  # 16 MB
    tracemalloc.start()
    try:
        one(gl.cache(Holding(rows), tmp_path), 0)
        assert tracemalloc.get_traced_memory()[1] < rows.nbytes / 2
    finally:
        tracemalloc.stop()


SEEN, TOTAL = [], 0


def note(memo, item):
    memo[item] = True


class Stateful(Holding):
    """It changes itself in every ordinary way."""

    def __init__(self):
        self.model, self.calls, self.log, self.memo, self.handed_over = None, 0, [], {}, {}
        self.rng, self.rows, self.left_out = np.random.default_rng(0), np.ones((40, 999)), 0

    def __getstate__(self):
        return {name: part for name, part in vars(self).items() if name != "left_out"}

    def setup(self):
        self.model, self.handle = "loaded", object()

    def items(self):
        self.listed = range(40)
        return self.listed

    def sample(self, item, rng):
        global TOTAL
        TOTAL, self.calls, self.memo[item] = TOTAL + 1, self.calls + 1, self.rng.random()
        self.log.append(item)
        SEEN.append(item)
        note(self.handed_over, item)
        row = self.rows[item]
        row[5] = 0
        return item


@pytest.mark.filterwarnings("ignore:.*Unless the source did that itself")
@pytest.mark.parametrize("way", ["inline", "threads"])
def test_what_a_source_changes_itself_is_no_cause_to_refuse(tmp_path, way):
    source, calls = Stateful(), []
    piped = source.pipe(gl.Map(lambda x: calls.append(x) or x))
    caches = [gl.cache(piped, tmp_path / name) for name in "abc"]
    for cached in caches:
        assert values(cached, **WAYS[way]) == values(piped) == list(range(40))
        source.calls, source.left_out, source.remark = 0, 1, "unused"
        calls.clear()
        SEEN.clear()


def test_an_equal_value_is_no_change(tmp_path):
    source = Holding([np.arange(3), Path("a"), float("nan"), {"b": 1}])
    cached = gl.cache(source, tmp_path)
    source.held = [np.arange(3), Path("a"), float("nan"), {"b": 1}]
    assert values(cached) == [0, 1, 2]


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def imported(text):
        (tmp_path / "edited.py").write_text(text)
        sys.modules.pop("edited", None)
        importlib.invalidate_caches()
        return importlib.import_module("edited")

    yield imported
    sys.modules.pop("edited", None)


@pytest.mark.parametrize(
    ("old", "new"),
    [("- item +", "- 0 * item +"), ("OFFSET = 0", "OFFSET = 7"), ("by=np.ones(1)", "by=np.ones(1) * 2")],
)
def test_a_module_edited_between_its_import_and_cache_is_keyed_as_it_runs(tmp_path, module, old, new):
    running = module(MODULE)
    (tmp_path / "edited.py").write_text(MODULE.replace(old, new))
    assert values(gl.cache(running.build()["piped"], tmp_path / "store")) == list(range(6))
    source = module(MODULE.replace(old, new)).build()["piped"]
    assert values(gl.cache(source, tmp_path / "store")) == values(source) != list(range(6))


def test_a_reload_after_cache_is_refused(tmp_path, module):
    running = module(MODULE)
    cached = gl.cache(running.build()["piped"], tmp_path / "store")
    (tmp_path / "edited.py").write_text(MODULE.replace("x * GAIN", "x * 2 * GAIN"))
    importlib.reload(running)
    with pytest.raises(RuntimeError, match="has changed since"):
        values(cached)


def test_a_class_attribute_that_workers_do_not_see_is_refused(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)
    code = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import genloader as gl, mine

        mine.Numbers.OFFSET = 10
        cached = gl.cache(mine.Numbers(), {str(tmp_path / "store")!r})
        try:
            list(gl.Batches(cached, None, workers=1))
        except RuntimeError as error:
            print(error)
        print(*gl.Batches(cached, 6, workers=0))
    """
    refusal, batch = run_script(tmp_path, code)[0].splitlines()
    assert "Numbers.OFFSET has another value in this worker" in refusal
    assert batch == "[10. 11. 12. 13. 14. 15.]"


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Two with files of the same names, sizes and times, and an empty one. It starts in the first."""
    for name, first in ("home", 1), ("other", 5):
        (tmp_path / name / "data").mkdir(parents=True)
        for number in range(2):
            (path := tmp_path / name / "data" / f"{number}.txt").write_text(str(first + number))
            os.utime(path, (1, 1))
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    return tmp_path


def reader(kind):
    fn, items = {
        "item": (lambda path: (yield float(path.read_text())), [Path("data/0.txt"), Path("data/1.txt")]),
        "attribute": (lambda n, root: (yield float(Path(root, f"{n}.txt").read_text())), [0, 1]),
        "literal": (lambda n: (yield float(Path(f"data/{n}.txt").read_text())), [0, 1]),
    }[kind]
    return gl.sources.FromGenerator(fn, gl.Field((), "float64"), ["data"] if kind == "attribute" else [], items)


@pytest.mark.parametrize(("kind", "way"), [("item", "inline"), ("attribute", "threads"), ("attribute", "processes")])
def test_a_relative_path_that_names_another_file_after_chdir_is_refused(folders, kind, way):
    cached = gl.cache(reader(kind), "store")
    os.chdir(folders / "other")
    with pytest.raises(RuntimeError, match=r"working folder has changed .* 'data' is another"):
        values(cached, on_error="skip", **WAYS[way])
    os.chdir(folders / "home")
    assert values(cached) == [1, 2]


def test_what_a_path_in_the_code_reads_after_chdir_is_kept_from_other_runs(folders):
    cached = gl.cache(reader("literal"), "store")
    os.chdir(folders / "other")
    assert values(cached) == [5, 6]
    Path("data/0.txt").unlink()
    assert values(cached) == [5, 6]
    os.chdir(folders / "home")
    assert values(gl.cache(reader("literal"), "store")) == [1, 2]


def test_absolute_paths_and_a_relative_directory_are_unmoved_by_chdir(folders):
    def source():
        return gl.cache(Holding(folders / "home" / "data"), "store")

    cached = source()
    os.chdir(folders / "empty")
    assert values(cached) == [0, 1, 2]
    assert os.listdir() == []
    os.chdir(folders / "home")
    assert list(source().sample_many([0, 1, 2], None)) == [0, 1, 2]


def test_a_file_in_version_that_changes_before_setup_poisons_nothing(tmp_path):
    class Weighted(Holding):
        def setup(self):
            self.weight = float(self.held.read_text())

        def sample(self, item, rng):
            return item * self.weight

    (path := tmp_path / "weight").write_text("1")
    cached = gl.cache(Weighted(path), tmp_path / "store", version=path)
    path.rename(tmp_path / "kept")
    path.write_text("10")
    values(cached)
    (tmp_path / "kept").replace(path)
    assert values(gl.cache(Weighted(path), tmp_path / "store", version=path)) == [0, 1, 2]


def test_an_item_whose_file_changes_as_it_is_read_is_not_stored(tmp_path):
    def read(path):
        if os.environ.pop("SWAP", None):
            path.rename(tmp_path / "kept")
            path.write_text("10")
        yield float(path.read_text())

    (path := tmp_path / "a.txt").write_text("1")
    cached = gl.cache(gl.sources.FromGenerator(read, Holding.signature, items=[path]), tmp_path / "store")
    os.environ["SWAP"] = "1"
    assert values(cached) == [10]
    (tmp_path / "kept").replace(path)
    assert values(cached) == [1]
