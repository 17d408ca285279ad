import collections
import itertools

import numpy as np
import pytest
from support import INT, Does, Draws, Numbers, epochs, flat, log, logged

import genloader as gl
from genloader.stream import buckets


class Endless(Numbers):
    def items(self):
        return itertools.count()


@pytest.mark.parametrize("workers", [0, 2])
def test_steps_leave_no_gap_and_no_repeat(workers):
    with gl.Batches(Endless(), 4, steps=5, workers=workers) as batches:
        assert [flat(batches) for _ in range(3)] == [list(range(e * 20, e * 20 + 20)) for e in range(3)]
        next(iter(batches))
        assert flat(batches) == list(range(80, 100))
        batches.set_epoch(1)
        assert flat(batches) == list(range(20, 40))


def test_steps_repeat_a_finite_source_with_a_fresh_shuffle():
    batches = gl.Batches(Numbers(10), 4, steps=2, shuffle=True, workers=0)
    cycles = np.reshape([flat(batches) for _ in range(5)], (4, 10))
    assert (np.sort(cycles) == np.arange(10)).all()
    assert len(np.unique(cycles, axis=0)) == 4


def test_one_endless_item_is_streamed():
    source = gl.sources.FromGenerator(itertools.count, INT)
    with gl.Batches(source, 100, steps=30, workers=2) as batches:
        assert flat(batches) + flat(batches) == list(range(6000))


def test_lazy_items_are_shuffled_in_groups():
    values = flat(gl.Batches(Endless(), 10, steps=10, shuffle=True, shuffle_buffer=50, workers=0))
    assert values != sorted(values)
    assert sorted(values[:50]) + sorted(values[50:]) == list(range(100))


def test_a_batch_draws_on_many_recordings():
    class Recordings(Numbers):
        signature = INT, gl.Field((64,), "float32")

        def generate(self, item, rng):
            return itertools.repeat((item, np.zeros(64, np.float32)), 1000)

    batches = [ids for ids, _ in gl.Batches(Recordings(100), 32, shuffle=True, workers=2)]
    assert np.bincount(np.concatenate(batches)).tolist() == [1000] * 100
    assert np.mean([len(set(ids)) for ids in batches]) >= 16


def test_buckets_hold_similar_lengths_and_lose_nothing():
    batches = list(gl.Batches(Draws([50] * 10), 8, buckets=[2, 5], shuffle=True, workers=0))
    assert sorted(flat(batches)) == flat(gl.Batches(Draws([50] * 10), workers=0))
    assert all(len(set(np.digitize((ragged >= 0).sum(1), [2, 5]))) == 1 for _, _, ragged in batches)
    assert sum(len(ids) < 8 for ids, _, _ in batches) <= 3


@pytest.mark.parametrize("drop", [False, True])
def test_a_bucket_that_never_fills_is_let_go_and_resumes_exactly(drop, monkeypatch):
    monkeypatch.setattr(buckets, "_PATIENCE", 5)
    source = Endless().pipe(gl.Map(lambda n: [n] * (3 if n == 6 else 1), gl.Field((None,), "int64")))
    batches = gl.Batches(source, 4, buckets=[2], steps=12, drop_remainder=drop, workers=0)
    whole, states = zip(*[(batch.tolist(), batches.state_dict()) for batch in batches])
    assert ([[6, 6, 6]] in whole) != drop
    for done, state in enumerate(states, 1):
        batches.load_state_dict(state)
        assert tuple(batch.tolist() for batch in batches) == whole[done:]


def test_batch_transforms_may_double_the_batch(transport):
    images = np.random.default_rng(0).integers(0, 256, (20, 64, 64, 3), dtype=np.uint8)

    def doubled(x, y):
        return np.append(x, x[:, :, ::-1], axis=0), np.append(y, y)

    batches = list(
        gl.Batches(gl.sources.Arrays(images, np.arange(20)), 8, batch_transforms=[gl.Map(doubled)], workers=2)
    )
    for start, (x, y) in zip((0, 8, 16), batches, strict=True):
        part = images[start : start + 8]
        np.testing.assert_array_equal(x, np.concatenate([part, np.flip(part, 2)]))
        assert y.tolist() == list(range(start, start + len(part))) * 2


def test_batch_transforms_draw_by_epoch_and_batch():
    noise = [gl.Map(lambda x, rng: [[rng.random(), np.random.rand()]], gl.Field((2,), "float64"))]
    expected = epochs(Numbers(), 10, batch_transforms=noise, workers=0, count=2)
    assert len({str(batch) for epoch in expected for batch in epoch}) == 20
    assert epochs(Numbers(), 10, batch_transforms=noise, workers=2, count=2) == expected


def test_a_failing_batch_transform_is_raised_after_the_batches_before_it():
    seen = []
    with pytest.raises(ZeroDivisionError, match="batch 3 of epoch 0"):
        seen.extend(gl.Batches(Numbers(), 10, batch_transforms=[gl.Map(lambda x: x + 1 // int(x[0] - 30))], workers=2))
    assert len(seen) == 3


@pytest.mark.parametrize("lazy", [False, True])
def test_shards_are_equal_and_disjoint(lazy):
    shards = [flat(gl.Batches(Draws([1] * 11, lazy), shuffle=True, shard=(i, 3), workers=0)) for i in range(3)]
    assert [len(shard) for shard in shards] == [3, 3, 3]
    assert len(set(itertools.chain(*shards))) == 9


def test_a_shard_opens_only_its_own_items(tmp_path):
    values = flat(gl.Batches(Does(lambda item: log(tmp_path / "log", item)), shard=(1, 4), workers=2))
    assert values == list(range(1, 100, 4))
    assert set(map(int, logged(tmp_path / "log"))) == set(values)


Take = collections.namedtuple("Take", "number label speaker")


class Takes(gl.Source):
    signature = INT
    class_names = ("a", "b", "c", "d")

    def items(self):
        return [Take(n, min(n % 10, 3), n // 20) for n in range(200)]

    def sample(self, item, rng):
        return item.number


def test_split_divides_each_class_in_the_shares():
    parts = gl.split(Takes(), {"train": 0.8, "test": 0.2}, stratify="label")
    assert collections.Counter(item.label for item in parts["test"].items()) == {0: 4, 1: 4, 2: 4, 3: 28}
    assert sorted(flat(gl.Batches(parts["train"], workers=1)) + flat(gl.Batches(parts["test"], workers=0))) == list(
        range(200)
    )
    assert parts["train"].pipe().class_names == Takes.class_names
    assert parts["test"].items() == gl.split(Takes(), {"train": 0.8, "test": 0.2}, stratify="label")["test"].items()


@pytest.mark.parametrize("stratify", [None, "label"])
def test_split_keeps_each_speaker_on_one_side(stratify):
    held_out = set()
    for seed in range(5):
        parts = gl.split(Takes(), {"a": 0.7, "b": 0.2, "c": 0.1}, seed, stratify, group=lambda item: item.speaker)
        speakers = [{item.speaker for item in part.items()} for part in parts.values()]
        assert [len(part) for part in speakers] == [7, 2, 1]
        assert len(set.union(*speakers)) == 10
        held_out |= speakers[2]
    assert len(held_out) > 1


@pytest.mark.parametrize(
    ("source", "arguments", "words"),
    [
        (Takes(), ({"a": 0.8, "b": 0.3},), "add up to 1"),
        (Takes(), ({"a": 0.5, "b": 0.5}, 0, "lable"), "no such attribute"),
        (Numbers(1), ({"a": 0.5, "b": 0.5},), "too few items"),
        (Endless(), ({"a": 0.5, "b": 0.5},), "sequence"),
    ],
)
def test_an_impossible_split_is_refused(source, arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        gl.split(source, *arguments)


def negative(source):
    return source.pipe(gl.Map(lambda n: -1 - n))


def test_an_unweighted_mix_has_every_sample_once():
    assert sorted(flat(gl.Batches(gl.mix([Numbers(30), negative(Numbers(10))]), workers=1))) == list(range(-10, 30))


def test_a_weighted_mix_keeps_its_proportions_and_reaches_every_item():
    batches = gl.Batches(gl.mix([Numbers(90), negative(Numbers(10))], [1, 3]), 20, workers=0)
    values = np.array([flat(batches) for _ in range(4)])
    assert ((values.reshape(-1, 20) < 0).sum(1) == 15).all()
    assert set(values.flat) == set(range(-10, 90))


def test_a_mix_of_endless_and_finite_sources():
    values = np.array(flat(gl.Batches(gl.mix([Endless(), negative(Numbers(3))], [3, 1]), 40, steps=1, workers=0)))
    assert values[values >= 0].tolist() == list(range(30))
    assert values[values < 0].tolist() == ([-1, -2, -3] * 4)[:10]


def test_unlike_sources_are_not_mixed():
    with pytest.raises(gl.SignatureError, match="one signature"):
        gl.mix([Numbers(), Draws([1])])
    with pytest.raises(gl.SignatureError, match="class_names"):
        gl.mix([Takes(), type("Others", (Takes,), {"class_names": ("x", "y")})()])


def test_stats_name_the_slow_stage():
    import time

    def slow(n):
        time.sleep(0.005)
        return n

    with gl.Batches(Numbers(50).pipe(gl.Map(abs), gl.Map(slow)), 8, workers=1) as batches:
        list(batches)
        stats = batches.stats()
    assert (stats.samples, stats.batches, stats.skipped) == (50, 7, 0)
    assert "is the bottleneck.\nWorkers' time: 2. Map(slow)" in str(stats)


def test_an_endless_generator_is_started_only_once(tmp_path):
    def feed():
        log(tmp_path / "log", "started")
        yield from itertools.count()

    with gl.Batches(gl.sources.FromGenerator(feed, INT), steps=300, workers=2) as batches:
        assert flat(batches) + flat(batches) == list(range(19_200))
    assert logged(tmp_path / "log") == ["started"]


def test_items_from_a_database_cursor_or_groups_of_a_table():
    import sqlite3

    import pandas as pd

    rows = type("Rows", (Numbers,), {"items": lambda _: sqlite3.connect(":memory:").execute("values (1), (2)")})
    groups = type("Groups", (Numbers,), {"items": lambda _: pd.DataFrame({"k": [2, 1, 2]}).groupby("k")})
    for kind in rows, groups:
        kind.sample = lambda self, item, rng: item[0]
        assert flat(gl.Batches(kind(), workers=1, backend="threads")) == [1, 2]


def test_a_share_of_under_one_item_still_gets_its_turns():
    batches = gl.Batches(gl.mix([Numbers(99), negative(Numbers(1))], [0.996, 0.004]), workers=0)
    assert sum(flat(batches).count(-1) for _ in range(50)) in range(18, 23)


def test_split_takes_a_value_for_each_item():
    labels = np.arange(100) < 10
    assert labels[gl.split(Numbers(), {"a": 0.8, "b": 0.2}, stratify=labels)["b"].items()].sum() == 2


def test_a_batch_transform_must_keep_its_fields_equally_long():
    lopsided = gl.Map(lambda a, b, c: (np.append(a, a), b, c))
    with pytest.raises(gl.SignatureError, match=r"fields of \[4, 8\] rows"):
        list(gl.Batches(Draws([4]), batch_transforms=[lopsided], workers=0))
