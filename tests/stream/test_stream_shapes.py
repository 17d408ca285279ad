import itertools

import numpy as np
import pytest
from support import INT, Does, Draws, Endless, Numbers, flat, log, logged

import genloader as gl
from genloader.stream import buckets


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


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.filterwarnings("ignore:.*3 shards leave out")
def test_shards_are_equal_and_disjoint(lazy):
    shards = [flat(gl.Batches(Draws([1] * 11, lazy), shuffle=True, shard=(i, 3), workers=0)) for i in range(3)]
    assert [len(shard) for shard in shards] == [3, 3, 3]
    assert len(set(itertools.chain(*shards))) == 9


def test_a_shard_opens_only_its_own_items(tmp_path):
    values = flat(gl.Batches(Does(lambda item: log(tmp_path / "log", item)), shard=(1, 4), workers=2))
    assert values == list(range(1, 100, 4))
    assert set(map(int, logged(tmp_path / "log"))) == set(values)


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
