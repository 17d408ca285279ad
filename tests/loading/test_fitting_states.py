"""A state fits its data, or is refused."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import INT, flat

import genloader as gl
from genloader.sources import Arrays, FromGenerator, FromIndexable, TextLines, TimeSeries


class Items(gl.Source):
    """Each sample is its item's place."""

    signature = INT

    def __init__(self, make):
        self.make = make

    def items(self):
        return self.make()

    def sample(self, item, rng):
        return item if isinstance(item, int) else 0


@dataclasses.dataclass
class Record:
    name: str
    label: int


def batches(source, **options):
    return gl.Batches(source, 5, **{"workers": 0} | options)


def state_after(source, count=2, **options):
    loader = batches(source, **options)
    for _ in zip(range(count), loader):
        pass
    return json.loads(json.dumps(loader.state_dict()))


KINDS = {
    "numbers": int,
    "names": lambda n: f"{n}.txt",
    "bytes": lambda n: b"%d" % n,
    "paths": lambda n: Path(f"data/{n}.png"),
    "folders": lambda n: Path(f"data/{n}/0.png" if n > 0 else "data/1/0.png"),
    "labels": lambda n: (Path("a.png"), 1, 2, 3, n),
    "dicts": lambda n: {"text": "same", "score": n / 2},
    "records": lambda n: Record("same", n),
    "arrays": lambda n: np.full(3, n),
    "slices": lambda n: slice(n, n + 1),
    "lists of any length": lambda n: [n] * (1 + abs(n) % 2),
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_every_item_counts(make):
    def source(changed):
        return Items(lambda: [make(-n if n == changed else n) for n in range(1, 1000)])

    state = state_after(source(None))
    batches(source(None)).load_state_dict(state)
    with pytest.raises(ValueError, match=r"the items have changed.*strict=False"):
        batches(source(7)).load_state_dict(state)


@pytest.mark.parametrize("unit", ["item", "sample"])
def test_every_item_of_a_mix_counts(unit):
    def source(changed):
        return gl.mix([Items(lambda: [-n if n == changed else n for n in range(50_000)])] * 2, [1, 9], unit=unit)

    with pytest.raises(ValueError, match="the items have changed"):
        batches(source(7)).load_state_dict(batches(source(None)).state_dict())


class Holds(gl.Source):
    signature = INT

    def __init__(self, values):
        self.data = {"values": values}

    def items(self):
        return range(100)

    def sample(self, item, rng):
        return 0


HOLDERS = {
    "Arrays": Arrays,
    "a part of a pipe": lambda values: gl.subset(Arrays(values).pipe(gl.Map(abs)), range(50)),
    "text": lambda values: Arrays(list(map(str, values))),
    "ragged rows": lambda values: Arrays([np.full(1 + n % 2, value) for n, value in enumerate(values)]),
    "TimeSeries": lambda values: TimeSeries(values.astype(float), 4),
    "FromIndexable": lambda values: FromIndexable(values.tolist(), INT),
    "FromGenerator": lambda values: FromGenerator(iter, INT, args=[values]),
    "the user's array": Holds,
    "the user's table": lambda values: Holds(pd.DataFrame({"a": values, "b": "text"})),
}


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_the_values_of_arrays_count(make):
    values = np.arange(100)
    state = batches(make(values)).state_dict()
    batches(make(values.copy())).load_state_dict(state)
    with pytest.raises(ValueError, match=r"arrays have changed.*strict=False"):
        batches(make(np.where(values == 7, 0, values))).load_state_dict(state)


ODD_VALUES = {
    "no axes": np.array(1.0),
    "no values": np.zeros((0, 3)),
    "records": np.zeros(3, [("a", "i1"), ("b", "f8"), ("c", object)]),
    "dates": np.arange(3).astype("datetime64[D]"),
    "text": np.array(["a", "\udcff"]),
    "text of any length": np.array(["a", "b" * 99], np.dtypes.StringDType()),
    "repeated": np.broadcast_to(0, (10**6, 10**6)),
    "anything": [None, 2**70, "a", b"b", (), {}, {1}, object(), 1j, np.ones(2)] * 7,
    "an empty table": pd.DataFrame(),
}


@pytest.mark.parametrize("value", ODD_VALUES.values(), ids=ODD_VALUES)
def test_a_source_may_hold_any_data(value):
    (loader := batches(Holds(value))).load_state_dict(state := batches(Holds(value)).state_dict())
    assert loader.state_dict() == state


def test_a_large_array_counts_by_a_sample_whether_it_is_in_memory_or_not(tmp_path):
    np.save(tmp_path / "x.npy", values := np.arange(3_000_000).reshape(-1, 100))
    state = batches(Arrays(values)).state_dict()
    batches(Arrays(np.load(tmp_path / "x.npy", mmap_mode="r"))).load_state_dict(state)
    values[:, 7] = 0
    with pytest.raises(ValueError, match="arrays have changed"):
        batches(Arrays(values)).load_state_dict(state)


def test_the_values_in_an_hdf5_file_count(tmp_path):
    h5py = pytest.importorskip("h5py")

    def loader(name, scale):
        with h5py.File(tmp_path / name, "w") as file:
            return batches(Arrays(file.create_dataset("x", data=np.arange(20_000) * scale)))

    state = loader("first", 1).state_dict()
    loader("copy", 1).load_state_dict(state)
    with pytest.raises(ValueError, match="arrays have changed"):
        loader("other", 2).load_state_dict(state)


@pytest.mark.parametrize("make", [TextLines, lambda path: Arrays([path] * 3)], ids=["files", "an array of paths"])
def test_the_data_may_move(tmp_path, make):
    (tmp_path / "here").mkdir()
    (tmp_path / "here/a.txt").write_text("a\n" * 20)
    state = batches(make(tmp_path / "here/a.txt")).state_dict()
    shutil.copytree(tmp_path / "here", tmp_path / "over/there", copy_function=shutil.copyfile)
    (moved := batches(make(tmp_path / "over/there/a.txt"))).load_state_dict(state)
    assert moved.state_dict() == state


def test_a_state_describes_the_arrays_as_they_were_when_the_loader_was_made():
    first = batches(source := Holds(np.zeros(3)))
    source.data["values"] += 1
    (second := batches(Holds(np.zeros(3)))).load_state_dict(first.state_dict())
    assert len(flat(second)) == 100


@pytest.mark.parametrize("options", [{}, {"steps": 3}])
def test_grown_data_starts_its_epoch_again_if_strict_is_false(options):
    first = batches(Arrays(np.arange(20)), shuffle=True, **options)
    first.set_epoch(2)
    next(iter(first))
    second, fresh = (batches(Arrays(np.arange(30)), shuffle=True, **options) for _ in range(2))
    second.load_state_dict(first.state_dict(), strict=False)
    fresh.set_epoch(2)
    assert flat(second) == flat(fresh)


def lazy(order):
    return Items(lambda: iter(order))


LAZY = {
    "in order": (lazy, {}),
    "shuffled": (lazy, {"shuffle": True}),
    "on a thread": (lazy, {"workers": 1, "backend": "threads"}),
    "in steps": (lazy, {"steps": 40}),
    "a lane": (lambda order: gl.mix([lazy([0]), lazy(order)], [1, 9], unit="sample"), {}),
}


@pytest.mark.parametrize("order", [range(199, -1, -1), [*range(30), *range(31, 200)], range(20)], ids=str)
@pytest.mark.parametrize(("make", "options"), LAZY.values(), ids=LAZY)
def test_other_lazy_items_are_refused_before_the_first_batch_unless_strict_is_false(make, options, order):
    state = state_after(make(range(200)), 10, **options)
    (loader := batches(make(order), **options)).load_state_dict(state)
    with pytest.raises(ValueError, match=r"another order.*strict=False"):
        next(iter(loader))
    loader.load_state_dict(state, strict=False)
    assert flat(loader) == flat(batches(make(order), **options))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("make", "options"), LAZY.values(), ids=LAZY)
def test_the_same_lazy_items_resume_exactly(make, options, strict):
    loader = batches(make(range(200)), **options)
    loader.load_state_dict(state := state_after(make(range(200)), 10, **options), strict=strict)
    assert loader.state_dict() == state
    assert flat(loader) == flat(batches(make(range(200)), **options))[50:]


@pytest.mark.parametrize("change", [{"version": 2}, {"cursor": {}}, {"lazy items": [["x"]]}])
def test_a_state_that_cannot_be_read_is_refused_even_if_strict_is_false(change):
    loader = batches(Arrays(np.arange(20)))
    with pytest.raises(ValueError, match="Not even strict=False"):
        loader.load_state_dict(loader.state_dict() | change, strict=False)


def as_release_1_wrote(state):
    for fact in "checksum of all items", "checksum of arrays":
        del state["loader"][fact]
    return state


def part(**arguments):
    return gl.split(Items(lambda: [f"{n}.png" for n in range(100)]), {"a": 0.8, "b": 0.2}, **arguments)["a"]


def weighted(**arguments):
    return gl.mix([FromGenerator(range, INT, items=[n, n]) for n in (9, 20)], [1, 1], **arguments)


@pytest.mark.parametrize(("make", "name", "value"), [(part, "by", "position"), (weighted, "unit", "item")])
def test_the_refusal_of_an_earlier_state_names_the_argument_that_gives_its_stream(make, name, value):
    state = as_release_1_wrote(state_after(make(**{name: value})))
    batches(make(**{name: value})).load_state_dict(state)
    with pytest.raises(ValueError, match=f'{name}="{value}".*strict=False'):
        batches(make()).load_state_dict(state)


def test_a_loaded_state_settles_a_shuffle_that_was_not_stated():
    source = Arrays(np.arange(20))
    (loader := batches(source)).load_state_dict(state_after(source, shuffle=True))
    whole = batches(source, shuffle=True)
    assert flat(loader) + flat(loader) == (flat(whole) + flat(whole))[10:]
