"""The order of the data, with lists in place of workers."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
from support import INT, Numbers

import genloader as gl
from genloader.stream import plan as planning
from genloader.stream import rows
from genloader.stream.batching import Batcher, Cut
from genloader.stream.checksums import ArraySample
from genloader.stream.cursor import Position
from genloader.stream.flow import flow, start_of
from genloader.stream.options import Options
from genloader.stream.plan import Entries, Plan
from genloader.stream.state import Saved, from_state, identity, misfit, to_state


class Counts(gl.Source):
    signature = INT, gl.Field((None,), "int64")

    def __init__(self, counts):
        self.counts = counts

    def items(self):
        return list(self.counts)

    def count(self, item):
        return item

    def generate(self, item, rng):
        raise AssertionError("the order needs no samples")


@dataclasses.dataclass
class Item:
    position: int
    index: int
    count: int
    taken: int = 0


class Lists:
    """A supply that gives rows in pieces of random size, as timing does. Row k of item i is `100 * i + k`."""

    def __init__(self, plan, seed):
        self.plan, self.random = plan, random.Random(seed)

    def start(self, cycle, position, taken):
        self.cycle, self.position, self.entries = (
            cycle,
            position,
            list(zip(*next(Entries(self.plan, cycle).between(0, 99)))),
        )
        return [Item(at, *self.entries[at], count) for at, count in taken]

    def next_items(self, max_rows):
        if self.position == len(self.entries):
            return None
        self.position += 1
        return Item(self.position - 1, *self.entries[self.position - 1])

    def next_rows(self, item, max_rows):
        size = min(self.random.randint(1, max_rows), item.count - item.taken)
        ids = 100 * item.index + item.taken + np.arange(size)
        item.taken += size
        return rows.Span([ids, rows.objects([np.arange(n % 7) for n in ids])], 0, size) if size else None

    def next_cycle(self):
        self.start(self.cycle + 1, 0, ())


def read(plan, start=Position(), seed=0):  # noqa: B008
    """The ids in each batch and the position after it, to the end of epoch 1."""
    batches = itertools.takewhile(
        lambda b: b.position.epoch < 2, flow(plan, lambda plan: Lists(plan, seed), start, 1 << 20)
    )
    return [(columns[0].tolist() if columns else None, position) for columns, position, *_ in batches]


def random_plan(seed):
    draw = random.Random(seed)
    options = Options(
        batch_size=draw.randint(1, 5),
        shuffle=draw.random() < 0.6,
        shuffle_buffer=draw.choice([None, 3, 40]),
        seed=seed,
        steps=draw.choice([None, None, 4]),
        buckets=draw.choice([None, None, [2, 5]]),
        shard=draw.choice([None, (1, 2)]),
    )
    return Plan(Counts([draw.randint(n < 2, 9) for n in range(draw.randint(4, 10))] + [3] * 6), options)


@pytest.mark.parametrize("seed", range(60))
def test_the_stream_ignores_how_rows_arrive_and_resumes_anywhere(seed):
    plan = random_plan(seed)
    whole = read(plan)
    assert read(plan, seed=1) == whole
    for done, (_, position) in enumerate(whole, 1):
        stored = from_state(to_state(Saved(position, {}))).position
        assert read(plan, stored, seed=done) == whole[done:]
    second_epoch = [ids for ids, position in whole if ids and position.epoch == 1]
    assert [ids for ids, _ in read(plan, start_of(plan, 1, Position()))] == second_epoch


@pytest.mark.parametrize("seed", range(60))
def test_each_sample_comes_once_and_the_length_is_true(seed):
    plan = random_plan(seed)
    plan = Plan(plan.source, dataclasses.replace(plan.options, steps=None, shard=None))
    first = [ids for ids, position in read(plan) if position.epoch == 0]
    assert sorted(itertools.chain(*first)) == [100 * i + k for i, n in enumerate(plan.source.counts) for k in range(n)]
    assert plan.promise_length() == (None if plan.options.buckets else len(first))


@pytest.fixture
def with_growth(monkeypatch):
    """Makes plans with all that a new batcher needs: its class, its place in the list, and its option."""

    class Growing(Batcher):
        takes = ("growth",)

        def cuts(self, samples, start):
            for size in itertools.count(start.memo[0][0] if start.memo else 1, self.options.growth):
                if not (spans := samples.take(size)):
                    return
                cursor = samples.cursor()._replace(memo=((size + self.options.growth, 0),))
                yield Cut(spans, sum(span.size for span in spans), cursor)

    def plan(source, growth, **options):
        vars(made := Options(**options))["growth"] = growth
        return Plan(source, made)

    monkeypatch.setattr(planning, "BATCHERS", [*planning.BATCHERS, Growing])
    monkeypatch.setattr(Options, "growth", None, raising=False)
    return plan


@pytest.mark.parametrize("growth", [None, 2])
def test_a_new_batchers_state_is_refused_under_other_settings(with_growth, growth):
    then, now = (with_growth(Counts([4, 6]), n) for n in (1, growth))
    arrays = ArraySample(then.source)
    assert f"growth was 1, and is {growth}" in misfit(
        Saved(Position(), identity(then, arrays)), identity(now, arrays), now
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop_remainder": True}, "drop_remainder and growth cannot go together"),
        ({"pack": 8}, "growth and pack cannot go together"),
        ({"batch_size": 4, "sampler": gl.samplers.Grouped(lambda n: n % 2, 2, 2)}, "growth would break them up"),
    ],
)
def test_a_new_batcher_ignores_no_other_option(with_growth, options, message):
    with pytest.raises(ValueError, match=message):
        with_growth(Numbers(8), 1, **options)


def test_a_new_batcher_resumes_from_its_own_memo(with_growth):
    plan = with_growth(Counts([4, 6]), 1)
    whole = read(plan)
    assert [len(ids) for ids, _ in whole[:4]] == [1, 2, 3, 4]
    assert read(plan, from_state(to_state(Saved(whole[1][1], {}))).position) == whole[2:]
