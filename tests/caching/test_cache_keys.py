"""A key changes with all that it is said to cover, and with nothing else."""

import collections
import contextlib
import dataclasses
import datetime
import enum
import functools
import inspect
import math
import os
import re
import runpy
import threading
from pathlib import Path

import numpy as np
import pytest
from released.cases import built_ins
from support import Numbers, flat

import genloader as gl
from genloader.caching import cache
from genloader.caching.item_key import item_key, item_keys
from genloader.caching.source_key import _facts_of, source_key
from genloader.path_items import PathItems, for_pickling
from genloader.pipeline.generators import FromGenerator

NUMBER = gl.Field((), "float64")
Pair = collections.namedtuple("Pair", "path label")


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass(frozen=True)
class Recording:
    path: Path
    label: int = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    path: Path


class Holder(gl.Source):
    signature = NUMBER

    def __init__(self, held=None):
        self.held = held

    def items(self):
        return range(2)

    def sample(self, item, rng):
        return item


def key(source, version=None):
    return source_key(source, version, False)


def assorted_values():
    loop = [1]
    loop.append(loop)
    return [
        *(None, True, False, 0, 1, -1, 2**70, 1.0, -0.0, 0.0, 1j, "1", b"1", Path("1"), "", b"", bytearray(b"1")),
        *((), [], {}, set(), (1, 2), [1, 2], ((1,), 2), ("a", "b"), ("ab",), {1, 2}, {1: 2}, {2: 1}, loop),
        *(((), ()), ((),), (1, (2,)), ((1, 2),), (")",), ("a", 1), collections.namedtuple("Pair", "x y")("a", 1)),
        *(range(3), range(4), slice(3), Colour.RED, Colour.BLUE, re.compile("a"), re.compile("b"), int, float),
        *(np.zeros(4), np.zeros((2, 2)), np.zeros(4, int), np.arange(8)[::2], np.zeros(0), np.float32(1), np.int8(1)),
        *(np.array(["a", "b"]), np.array([1, "a"], object), np.ma.array([1], mask=True), np.ma.array([1], mask=False)),
        *(np.datetime64("2020-01-01"), datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)),
        *(Pair("a", 1), Pair("a", 2), Recording(Path("a")), Recording(Path("a"), 1), Slotted("a"), Slotted("b")),
        *(collections.OrderedDict(a=1), collections.OrderedDict(a=2), collections.deque([1]), collections.deque([2])),
        *(np.log, np.exp, math.log, np.sum, np.mean, np.random.default_rng(1), np.random.default_rng(2)),
        *(functools.partial(round, ndigits=1), functools.partial(round, ndigits=2)),
    ]


@pytest.mark.parametrize(
    "key_of", [item_key, lambda value: source_key(Holder(value), None, freeze=True), lambda value: key(Holder(), value)]
)
def test_equal_values_share_a_key_and_others_do_not(key_of):
    keys = [key_of(value) for value in assorted_values()]
    assert keys == [key_of(value) for value in assorted_values()]
    assert len(set(keys)) == len(keys)


def test_a_table_is_keyed_by_its_content():
    pandas = pytest.importorskip("pandas")
    same, again, other = (key(Holder(pandas.DataFrame({"x": [1, n], "name": ["a", "b"]}))) for n in (2, 2, 3))
    assert same == again != other


@pytest.mark.parametrize(
    "naming",
    [Path, str, os.fsencode, np.str_, Recording, Slotted, lambda p: Pair(p, 1), lambda p: [{"at": p}], os.path.dirname],
)
def test_an_item_follows_the_size_and_time_of_the_files_it_names(tmp_path, naming):
    path = tmp_path / "data"
    item = tmp_path if naming is os.path.dirname else naming(path)
    keys = []
    for text, time in ("a", 100), ("a", 100), ("b", 200), ("bb", 200):  # Windows counts in 100 ns
        path.write_text(text)
        os.utime(path, ns=(time, time))
        keys.append(item_key(item))
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3


def test_a_named_tuple_that_is_a_path_follows_its_file(tmp_path):
    class Clip(collections.namedtuple("Clip", "number")):
        def __fspath__(self):
            return str(tmp_path / f"{self.number}.wav")

    before = item_key(Clip(1))
    Path(Clip(1)).write_text("sound")
    assert item_key(Clip(1))[0] == before[0] != item_key(Clip(2))[0]
    assert item_key(Clip(1)) != before


class Named(collections.namedtuple("Named", "path label")):
    __slots__ = ()

    def __fspath__(self):
        return str(self.path.with_name("a"))


@pytest.mark.parametrize(
    "make",
    [
        lambda path, number: path,
        lambda path, number: Pair(path, -17 * number),
        lambda path, number: Pair(number % 2 or None, path),
        lambda path, number: Pair(path, str(path.with_name("a"))),
        lambda path, number: Pair(path, path.with_name("a")),
        Named,
    ],
)
def test_items_that_travel_as_columns_keep_their_keys(make, tmp_path):
    (tmp_path / "folder").mkdir()
    files = ["a", "é ü.wav", "folder/b"]
    for name in files:
        (tmp_path / name).write_text(name, encoding="utf-8")
    items = [make(tmp_path / name, number) for number, name in enumerate([*files, "folder", "missing", "\udcff"])]
    sent = for_pickling(items)
    assert isinstance(sent, PathItems)
    assert list(sent) == sent.copy() == [sent[at] for at in range(-len(sent), 0)] == items
    assert item_keys(sent) == [item_key(item) for item in items]
    assert item_keys(sent[1:3]) == [item_key(item) for item in items[1:3]]


def test_only_a_changed_file_is_recomputed_and_its_entry_is_replaced(tmp_path, capsys):
    def read(path):
        print(path.name)
        yield float(path.read_text())

    def run():
        source = cache(FromGenerator(read, NUMBER, items=sorted(tmp_path.glob("*.txt"))), tmp_path / "store")
        values = [value for item in source.items() for value in source.generate(item, np.random.default_rng(0))]
        return values, capsys.readouterr().out.split()

    (tmp_path / "a.txt").write_text("1")
    (tmp_path / "b.txt").write_text("2")
    assert run() == ([1, 2], ["a.txt", "b.txt"])
    (tmp_path / "b.txt").write_text("20")
    (tmp_path / "c.txt").write_text("3")
    assert run() == ([1, 20, 3], ["a.txt", "b.txt", "c.txt"])  # The first is the one that a run checks.
    assert run() == ([1, 20, 3], ["a.txt"])


def test_a_file_in_version_is_followed(tmp_path):
    path = tmp_path / "weights"
    path.write_text("a")
    before = key(Holder(), path)
    path.write_text("bb")
    assert key(Holder(), path) != before


def test_a_read_only_memmap_is_keyed_by_its_file_and_place(tmp_path):
    def keys():
        rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
        return {key(Holder(view)) for view in (rows, rows[:2], np.asarray(rows[2:]), rows[::2])}

    np.save(tmp_path / "rows.npy", np.zeros(4))
    before = keys()
    assert len(before) == 4
    assert keys() == before
    os.utime(tmp_path / "rows.npy", (1, 1))
    assert not keys() & before


SCRIPT = """
import dataclasses, functools
import genloader as gl

def helper(x):
    return x + 100

class Base(gl.Source):
    def items(self):
        return range(101)

@dataclasses.dataclass
class Mine(Base):
    signature = gl.Field((), "float64")
    RATE = 102
    gain: int

    @functools.cached_property
    def offset(self):
        return 103

    @staticmethod
    def scale():
        return 104

    def sample(self, item, rng):
        return helper(item) + 105

class Step(gl.Transform):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def apply(self, sample, rng):
        return sample + 106

def logged(fn):
    @functools.wraps(fn)
    def wrapper(*args):
        return fn(*args)
    return wrapper

@logged
def shift(x, by=107):
    return x + by + 108

def times(factor):
    return lambda x: x * factor

@gl.register("cache_keys_function", gl.Field((), "float64"))
def counting(n):
    yield n + 109

chosen = [lambda x: x + 110, lambda x: x - 200, lambda: lambda x: x + 111]
steps = Step(112), gl.Map(shift), gl.Map(times(113)), gl.Filter(chosen[0]), gl.Map(chosen[2]())
sources = Mine(114).pipe(*steps), counting(115)
"""


def script_keys(path, text):
    path.write_text(text)
    return [key(source) for source in runpy.run_path(str(path))["sources"]]


@pytest.mark.parametrize("number", range(100, 116))
def test_any_change_in_the_users_class_functions_or_arguments_changes_the_key(tmp_path, number):
    edited = SCRIPT.replace(str(number), "7")
    assert script_keys(tmp_path / "a.py", SCRIPT) != script_keys(tmp_path / "b.py", edited)


def test_the_files_name_and_other_code_do_not(tmp_path):
    edited = "# a new first line\n" + SCRIPT.replace("200", "12345")
    assert script_keys(tmp_path / "a.py", SCRIPT) == script_keys(tmp_path / "b.py", edited)


def test_old_code_does_not_take_the_key_of_a_file_edited_since_it_ran(tmp_path):
    path = tmp_path / "a.py"
    path.write_text(SCRIPT)
    old = runpy.run_path(str(path))["sources"][0]
    new_key = script_keys(path, SCRIPT.replace("105", "7"))[0]
    assert key(old) != new_key


def test_a_function_without_a_file_is_keyed_by_its_bytecode():
    same, again, other = (key(Holder().pipe(gl.Map(eval(f"lambda x: x + {n}")))) for n in (1, 1, 2))
    assert same == again != other


def test_a_numba_function_is_keyed_by_its_code():
    numba = pytest.importorskip("numba")
    same, again = (key(Holder(numba.njit(lambda x: x + 1))) for _ in range(2))
    assert same == again != key(Holder(numba.njit(lambda x: x + 2)))


def test_a_cache_of_a_cache_follows_the_inner_version(tmp_path):
    same, again, other = (key(cache(Holder(), tmp_path, version)) for version in (1, 1, 2))
    assert same == again != other


def test_what_cannot_be_looked_into_is_refused_until_a_version_is_given(tmp_path):
    with pytest.raises(TypeError, match=r"cannot tell when the generator that Holder.*version="):
        cache(Holder(n for n in ()), tmp_path)
    assert flat(gl.Batches(cache(Holder(n for n in ()), tmp_path, version=1), workers=0)) == [0, 1]


def test_a_lock_and_storage_options_do_not_count(tmp_path):
    (path := tmp_path / "a.txt").write_text("line")
    lines = [gl.sources.TextLines(path, storage_options={"token": token}) for token in "ab"]
    assert key(lines[0]) == key(lines[1])
    assert key(Holder(threading.Lock())) == key(Holder(threading.Lock()))


@pytest.mark.parametrize("module", [gl.sources, gl.transforms])
def test_each_argument_of_a_built_in_counts(module, among_inputs):
    """It is kept in a public attribute of its name, or a fact stands for it. Unlabelled data has no classes."""
    missing = set()
    for call in filter(None, (case.built_in for case in built_ins.CASES.values())):
        if call.func.__name__ in module.__all__:
            made = call()
            with contextlib.suppress(AttributeError):  # Some facts are known only within a pipe.
                kept = {"class_names", *vars(made), *_facts_of(made)}
                missing |= {
                    (call.func.__name__, name) for name in inspect.signature(call.func).parameters.keys() - kept
                }
    assert missing == set()


def test_a_subclass_of_a_built_in_counts_by_its_own_attributes():
    class Scaled(gl.sources.Arrays):
        def __init__(self, values, gain):
            super().__init__(values)
            self._gain = gain

    assert len({key(Scaled([value], gain)) for value in (1, 1, 2) for gain in (1, 2)}) == 4


def test_an_item_that_cannot_be_looked_into_is_refused():
    with pytest.raises(TypeError, match="cannot tell the item"):
        item_key((1, lambda: 2))


class Renamed(gl.SourceWrapper):
    def __init__(self, source, name):
        super().__init__(source)
        self.name = name

    def items(self):
        return self.name(list(self.source.items()))

    def sample(self, item, rng):
        return super().sample(self.source.items()[item if type(item) is int else item[0]], rng)


@pytest.mark.parametrize("between", [lambda part, _: part, lambda part, _: part.pipe(gl.Map(abs)), gl.cache])
@pytest.mark.parametrize("name", [lambda items: range(len(items)), lambda items: [(n, 0) for n in range(len(items))]])
def test_parts_that_a_source_numbers_anew_share_no_entries(tmp_path, between, name):
    for positions in [0, 1, 2], [3, 4, 5], [0, 1, 5], [2, 1, 0], [0, 1, 2, 3]:
        part = between(gl.subset(Numbers(6), positions), tmp_path)
        assert flat(gl.Batches(cache(Renamed(part, name).pipe(gl.Map(abs)), tmp_path), workers=0)) == positions


def test_the_parts_of_a_split_share_one_key():
    parts = gl.split(Numbers(8), {"a": 0.5, "b": 0.5}).values()
    assert len({key(source.pipe(gl.Map(abs))) for source in [Numbers(8), *parts]}) == 1
