"""Each epoch runs the source, the steps and the sampler as they are when it begins, on every back end."""

import os
import types
from pathlib import Path

import numpy as np
import pytest
from support import BACK_ENDS, INT, Numbers, flat, frozen, log, logged, workers_of

import genloader as gl
from genloader import transforms as T
from genloader.snapshot import digest
from genloader.sources import Arrays

everywhere = pytest.mark.parametrize("options", BACK_ENDS.values(), ids=BACK_ENDS)

OFFSET = 0


class Lookup(Numbers):
    gain = 1

    def __init__(self, n=4):
        self.n, self.table, self.settings = n, np.arange(n), types.SimpleNamespace(scale={"x": 1})

    def setup(self):
        self.offset = OFFSET

    def sample(self, item, rng):
        return self.table[item] * self.gain * self.settings.scale["x"] + self.offset


@everywhere
def test_each_kind_of_change_takes_effect_at_the_next_epoch(options, monkeypatch):
    source = Lookup()
    with gl.Batches(source, 2, **options) as batches:
        assert flat(batches) == flat(batches) == [0, 1, 2, 3]  # The workers have now read ahead.
        source.table[0] = 5
        assert flat(batches) == flat(batches) == [5, 1, 2, 3]
        source.settings.scale["x"] = 2
        assert flat(batches) == flat(batches) == [10, 2, 4, 6]
        monkeypatch.setattr(Lookup, "gain", 10)
        assert flat(batches) == flat(batches) == [100, 20, 40, 60]
        monkeypatch.setitem(globals(), "OFFSET", 1)
        assert flat(batches) == [101, 21, 41, 61]


@everywhere
def test_a_change_within_an_epoch_waits_for_the_next(options):
    source, seen = Lookup(3000), []
    with gl.Batches(source, 10, **options) as batches:
        for batch in batches:
            source.gain = 2
            seen += batch.tolist()
        assert seen == list(range(3000))
        assert flat(batches) == list(range(0, 6000, 2))


@everywhere
def test_a_copy_and_its_setup_last_until_something_changes(options, tmp_path):
    class Logs(Numbers):
        def setup(self):
            log(tmp_path / "setups", self.n)
            self.memo = {}

        def sample(self, item, rng):
            return self.memo.setdefault(item, item)

    with gl.Batches(source := Logs(3), **options | {"workers": min(1, options["workers"])}) as batches:
        assert [flat(batches) for _ in range(3)] == [[0, 1, 2]] * 3
        source.n = 2
        assert [flat(batches) for _ in range(3)] == [[0, 1]] * 3
    assert logged(tmp_path / "setups") == ["3", "2"]
    assert not hasattr(source, "memo")


def test_what_setup_does_to_a_shared_global_is_no_change():
    class Counts(Numbers):
        def setup(self):
            setups.append(1)

    setups, batches = [], gl.Batches(Counts(), workers=0)
    for _ in range(3):
        flat(batches)
    assert setups == [1]


def test_what_lazy_items_do_to_their_source_is_no_change():
    class Draws(Numbers):
        def items(self):
            while True:
                self.n += 1
                yield self.n + int(self.generator.random())

    source = Draws(-1)
    source.generator = np.random.default_rng(0)
    with gl.Batches(source, 2, steps=2, workers=1) as batches:
        assert flat(batches) + flat(batches) + flat(batches) == list(range(12))


def test_the_workers_of_an_old_snapshot_end():
    with gl.Batches(source := Lookup(), workers=1) as batches:
        flat(batches)
        (old,) = workers_of()
        source.gain = 2
        flat(batches)
        (new,) = workers_of()
        assert new != old


def test_a_pass_that_is_under_way_keeps_its_snapshot():
    with gl.Batches(source := Lookup(), 1, workers=1) as batches:
        first = iter(batches)
        next(first)
        source.gain = 2
        assert (flat(batches), flat(first)) == ([0, 2, 4, 6], [1, 2, 3])


@everywhere
def test_a_built_in_step_follows_its_arguments(options):
    step = T.Normalize(0, 1)
    with gl.Batches(Arrays(np.float32([2, 4])).pipe(step), **options) as batches:
        assert flat(batches) == [2, 4]
        step.std = 2
        assert flat(batches) == [1, 2]


def test_a_batch_transform_follows_its_changes():
    step = gl.Map(abs)
    batches = gl.Batches(Numbers(2), batch_transforms=[step], workers=0)
    flat(batches)
    step.fn = np.negative
    assert flat(batches) == [0, -1]


def test_a_step_is_bound_again_only_when_it_has_changed():
    class Projects(gl.Transform):
        def output_signature(self, signature):
            self.weight = np.random.default_rng().integers(2**62)
            return signature

        def apply(self, sample, rng):
            return self.weight

    with gl.Batches((source := Lookup()).pipe(Projects()), 1, workers=2) as batches:
        first = flat(batches)
        source.gain = 2
        assert len({*first, *flat(batches)}) == 1


def test_one_step_serves_two_loaders_without_either_starting_again():
    step = T.Normalize(0, 2)
    loaders = [gl.Batches(Arrays(np.ones((2, width), "float32")).pipe(step), workers=1) for width in (2, 3)]
    found = [([np.shape(flat(loader)) for loader in loaders], set(workers_of())) for _ in range(3)]
    assert found == [([(2, 2), (2, 3)], found[0][1])] * 3


def test_a_step_that_now_gives_another_signature_is_refused():
    step = T.Resize(4)
    batches = gl.Batches(Arrays(np.zeros((1, 8, 8, 3), "uint8")).pipe(step), workers=0)
    step.size = 6, 6
    with pytest.raises(gl.SignatureError, match=r"Resize was changed.*Build the pipe and its loader again"):
        flat(batches)


def test_a_step_that_now_gives_another_number_of_samples_is_refused():
    batches = gl.Batches(Arrays(np.zeros((1, 8))).pipe(step := T.Window(2)), workers=0)
    step.shift = 1
    with pytest.raises(gl.SignatureError, match=r"Window was changed.*another number of samples"):
        flat(batches)


@pytest.mark.parametrize("name", ["gain", "table"])
@pytest.mark.parametrize(
    "make",
    [
        lambda source, folder: source.pipe(gl.Map(abs)),
        lambda source, folder: gl.split(source.pipe(), {"train": 0.5, "test": 0.5})["train"],
        lambda source, folder: gl.mix([Numbers(), source]),
        gl.cache,
    ],
)
def test_a_setting_is_refused_on_what_is_only_made_of_its_source(make, name, tmp_path):
    with pytest.raises(AttributeError, match=f"{name} belongs to the Lookup"):
        setattr(make(Lookup(), tmp_path), name, 2)


def test_a_source_that_now_has_another_signature_is_refused():
    batches = gl.Batches(source := Numbers(), workers=0)
    source.signature = gl.Field((), "float32")
    with pytest.raises(gl.SignatureError, match="Make a new loader"):
        flat(batches)


def test_the_length_follows_the_source():
    batches = gl.Batches(source := Numbers(4), 2, workers=0)
    assert len(list(batches)) == 2
    source.n = 5
    assert len(batches) == 3
    source.n = 7
    assert flat(batches) == list(range(7))


@pytest.mark.parametrize(("items", "expected"), [(8, [6, 7, 0, 1, 2, 3]), (4, [0, 1, 2, 3, 0, 1])])
def test_the_number_of_items_may_change_under_steps(items, expected):
    batches = gl.Batches(source := Numbers(7), 2, steps=3, workers=0)
    assert flat(batches) == list(range(6))
    source.n = items
    assert flat(batches) == expected


def test_a_change_to_a_step_does_not_list_the_items_again(tmp_path):
    class Lists(Numbers):
        def items(self):
            log(tmp_path / "listed", "once")
            return [1]

    batches = gl.Batches(Lists().pipe(step := gl.Map(abs)), workers=0)
    flat(batches)
    step.fn = np.negative
    assert (flat(batches), logged(tmp_path / "listed")) == ([-1], ["once"])


def test_a_state_saved_after_a_change_resumes_a_loader_that_is_made_and_changed_alike():
    def changed_loader():
        batches = gl.Batches(Numbers(20), 5, sampler=(sampler := gl.samplers.Weighted(np.ones(20))), workers=0)
        sampler.weights = np.arange(20.0)
        return batches

    first, second = changed_loader(), changed_loader()
    rest = iter(first)
    next(rest)
    second.load_state_dict(first.state_dict())
    assert frozen(second) == frozen(rest)


@everywhere
def test_the_folder_and_the_environment_are_those_of_the_epochs_start(options, tmp_path, monkeypatch):
    for name in "12":
        (tmp_path / name).mkdir()
        (tmp_path / name / "value").write_text(name)
    monkeypatch.chdir(tmp_path / "1")
    step = gl.Map(lambda _: int(Path("value").read_text()) * int(os.environ.get("GAIN_IN_A_TEST", 1)))
    with gl.Batches(Numbers(1).pipe(step), **options) as batches:
        assert flat(batches) == flat(batches) == [1]
        monkeypatch.chdir(tmp_path / "2")
        assert flat(batches) == [2]
        monkeypatch.setenv("GAIN_IN_A_TEST", "10")
        assert flat(batches) == [20]


def test_a_worker_that_replaces_a_dead_one_gets_the_same_snapshot(monkeypatch):
    source = Lookup(5000)
    with gl.Batches(source, 1, workers=1, memory_limit=4000) as batches:
        rest = iter(batches)
        next(rest)
        source.gain = 2
        monkeypatch.setitem(globals(), "OFFSET", 1)
        workers_of()[0].kill()
        assert flat(rest) == list(range(1, 5000))


def test_a_change_to_what_only_the_items_class_reads_is_seen(write_module):
    records = write_module("records", "GAIN = 1\nclass Record:\n    def load(self): return GAIN")
    source = gl.sources.FromGenerator(lambda item: iter([item.load()]), INT, items=[records.Record()])
    with gl.Batches(source, workers=1) as batches:
        assert flat(batches) == [1]
        records.GAIN = 2
        assert flat(batches) == [2]


def holding(value):
    source = Numbers()
    source.held = value
    return source


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: np.zeros(digest.WHOLE_ARRAY_BYTES, "uint8"), lambda array: array.put(12345, 1)),
        (lambda: np.arange(1 << 22), np.random.default_rng(0).shuffle),
        (lambda: [f"{n}.png" for n in range(20_000)], lambda paths: paths.__setitem__(777, "new.png")),
        (lambda: {n: [n] for n in range(20_000)}, lambda table: [row.append(1) for row in table.values()]),
        (lambda: [{"label": 0} for _ in range(20_000)], lambda rows: rows[777].update(label=1)),
        (lambda: list(map(Path, map(str, range(20_000)))), lambda paths: paths.__setitem__(777, Path())),
        (lambda: np.arange(20_000).astype("T"), lambda array: array.__setitem__(777, "new")),
        (lambda: np.array(["a", "b"], object), lambda array: array.put(0, "c")),
        (lambda: pytest.importorskip("pandas").DataFrame({"x": [1, 2]}), lambda table: table.insert(0, "y", 3)),
        (lambda: pytest.importorskip("torch").zeros(3), lambda tensor: tensor.add_(1)),
    ],
    ids=[
        *("one element", "a huge array", "one of many names", "a large dict", "one of many rows", "one of many paths"),
        *("NumPy's strings", "strings", "a table", "a tensor"),
    ],
)
def test_a_change_in_place_is_seen_and_nothing_else_is(make, change):
    source = holding(make())
    before = digest.Digest(source)
    assert digest.Digest(source) == before
    change(source.held)
    assert digest.Digest(source) != before


@pytest.mark.parametrize("kind", ["text", "every other row"])
def test_a_large_table_whose_pickle_copies_it_has_not_changed(kind):
    pandas = pytest.importorskip("pandas")
    if kind == "text":
        table = pandas.DataFrame({"text": ["x" * 1000] * 20_000})
    else:
        table = pandas.DataFrame(np.zeros((1 << 20, 5))).iloc[::2]
    assert digest.Digest(table) == digest.Digest(table)


def test_a_large_array_that_is_replaced_by_a_near_copy_has_changed():
    source = holding(np.zeros(1 << 22))
    before = digest.Digest(source)
    source.held = source.held.copy()
    source.held[12345] = 1
    assert digest.Digest(source) != before


def test_a_list_that_only_collects_is_no_change(tmp_path):
    class Collects(Numbers):
        def setup(self):
            log(tmp_path / "setups", "once")

        def sample(self, item, rng):
            return seen.append(item) or item

    seen, batches = [], gl.Batches(Collects(200), 1, workers=0)
    for _ in range(3):
        flat(batches)
    assert (len(seen) >= 600, logged(tmp_path / "setups")) == (True, ["once"])


@pytest.mark.slow
def test_a_keras_model_counts_by_its_weights():
    import keras

    source = holding(model := keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]))
    before = digest.Digest(source)
    model.predict(np.ones((1, 1)), verbose=0)
    assert digest.Digest(source) == before
    model.set_weights([weight + 1 for weight in model.get_weights()])
    assert digest.Digest(source) != before
