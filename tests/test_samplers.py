import collections
import pickle
import zlib

import numpy as np
import pytest
from support import Draws, Numbers, Single, Takes, flat

import genloader as gl
from genloader.samplers import Balanced, Grouped, Weighted

LABELS = np.repeat([5, 0, 9, 2], [60, 25, 12, 3])


class Gives(gl.Sampler):
    def __init__(self, function, together=1):
        self.function, self.together = function, together

    def order(self, items, rng):
        return self.function(rng.epoch)


def loader(source, sampler, batch_size=8, **options):
    return gl.Batches(source, batch_size, sampler=sampler, **{"workers": 0, **options})


def test_an_order_may_repeat_and_omit_and_each_repeat_draws_afresh():
    batches = loader(Single([1] * 5), Gives(lambda epoch: iter([3, 3, epoch, 3])), shuffle=True)
    (ids, draws, _), (later, *_) = *batches, *batches
    assert (len(batches), ids.tolist(), later.tolist()) == (
        1,
        [30_000, 30_000, 0, 30_000],
        [30_000, 30_000, 10_000, 30_000],
    )
    assert len(np.unique(draws)) == draws.size
    assert np.array_equal(draws[0], next(iter(gl.Batches(Single([1] * 5), workers=0)))[1][3])


def test_repeats_of_one_long_item_are_open_at_once():
    options = {"shuffle": True, "shuffle_buffer": 64, "memory_limit": 20_000}
    (ids, draws, _), *_ = loader(Draws([300]), Gives(lambda _: [0, 0, 0]), 900, **options | {"memory_limit": 90_000})
    assert sorted(ids) == sorted([*range(300)] * 3) and len(np.unique(draws)) == draws.size


@pytest.mark.parametrize(
    ("order", "words"),
    [
        (lambda epoch: range(4 + epoch), "5 positions for epoch 1, and 4 for epoch 0"),
        (lambda _: [0, 100], "position 100, but there are 100 items"),
        (lambda _: [-1], "position -1"),
        (lambda _: [], "no positions"),
        (lambda _: [0.5], "positions, as integers"),
        (lambda _: [True, False], "positions, as integers"),
        (lambda _: None, "positions, as integers"),
        (lambda epoch: [1 // (1 - epoch)], r"Gives\.order\(\), for epoch 1"),
    ],
)
def test_a_wrong_order_is_an_error(order, words):
    with pytest.raises((ValueError, TypeError, ZeroDivisionError), match=words):
        batches = loader(Numbers(), Gives(order))
        flat(batches), flat(batches)


def test_an_order_that_cannot_be_repeated_is_refused():
    with pytest.raises(ValueError, match="two orders for one epoch"):
        loader(Numbers(), Gives(lambda _: np.random.permutation(100)))


@pytest.mark.parametrize("source", [Draws([1], lazy=True), gl.mix([Numbers()], unit="sample")])
def test_it_needs_a_sequence(source):
    with pytest.raises(ValueError, match="sampler needs a sequence"):
        loader(source, Balanced("label"))


def test_a_change_to_it_takes_effect_at_the_next_epoch():
    batches = loader(Numbers(), sampler := Weighted(np.arange(100.0)))
    assert len(flat(batches)) == 100
    sampler.size = 3
    assert len(flat(batches)) == 3


def test_it_is_part_of_the_state():
    batches, weights = loader(Numbers(), Weighted(np.arange(100.0))), np.ones(100)
    for other in Weighted(weights), Balanced(LABELS), None:
        with pytest.raises(ValueError, match="sampler was"):
            loader(Numbers(), other).load_state_dict(batches.state_dict())


def test_shards_keep_positions_together():
    sampler = Gives(lambda _: range(14), together=3)
    assert [flat(loader(Numbers(), sampler, shard=(n, 2))) for n in (0, 1)] == [
        [0, 1, 2, 6, 7, 8],
        [3, 4, 5, 9, 10, 11],
    ]
    assert len(flat(loader(Numbers(), sampler))) == 14


def test_a_repeated_bad_item_is_listed_once():
    with pytest.warns(gl.GenloaderWarning, match="Skipped"):
        flat(batches := loader(Single([1] * 3, bad={1}), Gives(lambda _: [1, 0, 1]), on_error="skip", max_errors=1))
    assert len(batches.skipped) == 1


def test_weighted_follows_its_weights():
    counts = np.bincount(flat(loader(Numbers(5), Weighted([0, 1, 3, 6, 0], size=20_000), 4096)), minlength=5)
    assert counts[0] == counts[4] == 0 and np.allclose(counts / 20_000, [0, 0.1, 0.3, 0.6, 0], atol=0.012)
    assert {Takes().items()[n].label for n in flat(loader(Takes(), Weighted("label")))} == {1, 2, 3}


@pytest.mark.parametrize("weights", [[1, -1], [0, 0], [1, np.nan], [1, np.inf], ["a", "b"], [1, None], [1]])
def test_wrong_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weights"):
        loader(Numbers(2), Weighted(weights))


@pytest.mark.parametrize("size", [None, 3, 37, 401])
def test_balanced_gives_equal_shares_and_goes_through_each_value(size):
    batches = loader(Numbers(), Balanced(LABELS, size))
    epochs = [np.array(flat(batches)) for _ in range(4)]
    assert epochs[0].tolist() != epochs[1].tolist()
    for order in *epochs, np.concatenate(epochs):
        shares = [(LABELS[order] == value).sum() for value in set(LABELS)]
        assert max(shares) - min(shares) <= 1 and sum(shares) in (size or 100, 4 * (size or 100))
        for value in set(LABELS):
            assert np.ptp(np.bincount(order, minlength=100)[value == LABELS]) <= 1
    for order in epochs:
        for value, count in collections.Counter(LABELS).items():
            first = order[LABELS[order] == value][:count]
            assert len(set(first)) == len(first)


@pytest.mark.parametrize("options", [{}, {"shard": (1, 3)}, {"steps": 40, "shuffle": True}])
def test_grouped_batches_stay_whole(options):
    batches = loader(Numbers(), Grouped(LABELS.tolist(), 3, 4), 12, **options)
    seen = [*batches, *batches]
    assert len(seen) == 2 * len(batches) == 2 * options.get("steps", 2 if options else 8)
    for batch in seen:
        assert sorted(collections.Counter(LABELS[batch]).values()) == [4, 4, 4]
        assert len(set(batch)) == 12 - (2 in LABELS[batch])  # that value has three items
    assert set(LABELS[np.concatenate(seen)]) == set(LABELS)


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (Single([1] * 100), {"batch_size": 4}, "batch_size=4 would break"),
        (Single([1] * 100), {"on_error": "skip"}, "on_error='skip' would break"),
        (Single([1] * 100), {"buckets": [3]}, "buckets would break"),
        (Single([1] * 100), {"batch_budget": 30}, "batch_budget would break"),
        (Numbers().pipe(gl.Filter(bool)), {}, "one sample each"),
        (Draws([1] * 100), {}, "one sample each"),
        (Numbers(), {"shard": (0, 13)}, "take 8 at a time"),
    ],
)
def test_grouped_refuses_what_would_break_its_batches(source, options, words):
    with pytest.raises(ValueError, match=words):
        loader(source, Grouped(LABELS, 2, 4), **options)


def test_grouped_needs_enough_values():
    with pytest.raises(ValueError, match=r"groups=8 .* gives 4"):
        loader(Numbers(), Grouped(LABELS, 8, 1))


def test_the_orders_are_stored_formats_and_ignore_the_form_of_the_key():
    found = []
    for make in Weighted, Balanced, lambda by: Grouped(by, 2, 4):
        keys = LABELS, LABELS.tolist(), LABELS.__getitem__
        (order,) = {tuple(make(key).order(range(100), gl.Rng(1, epoch=2))) for key in keys}
        found.append(zlib.crc32(bytes(order)))
    assert found == [3141130779, 4206441739, 3435677340]


def test_the_epoch_reaches_every_kind_of_step():
    class Epoch(Numbers):
        signature = gl.Field((None,), "int64")

        def sample(self, item, rng):
            return [rng.epoch]

    steps = gl.Map(lambda x, rng: [*x, rng.epoch]), gl.FlatMap(lambda x, rng: [[*x, rng.epoch]])
    block = gl.Map(lambda xs, rngs: [[*x, rngs.epoch] for x in xs], vectorized=True)
    on_batch = gl.Map(lambda x, rng: np.c_[x, np.full(len(x), rng.epoch)])
    batches = gl.Batches(Epoch(1).pipe(block, *steps, block), 1, steps=2, batch_transforms=[on_batch], workers=0)
    assert flat(batches) + flat(batches) == [[cycle] * 5 + [cycle // 2] for cycle in range(4)]
    twin = pickle.loads(pickle.dumps(rng := gl.Rng(3, 7)))
    assert (twin.epoch, twin.random()) == (7, rng.random())
    assert rng.in_epoch(0).random() == gl.Rng(3).random()
    assert rng.loader_seed == rng.for_stage(1).loader_seed == 3


def test_a_weighted_mix_takes_no_list_but_the_keys_of_its_items():
    class Rows(Numbers):
        def items(self):
            return [{"label": n % 2} for n in range(self.n)]

        def sample(self, item, rng):
            return item["label"]

    mixed = gl.mix([Rows(9), Rows(3)], [1, 1])
    with pytest.raises(ValueError, match="other items in each epoch"):
        loader(mixed, Balanced([0, 1] * 6))
    batches = loader(mixed, Balanced("label"))
    assert [sum(flat(batches)) for _ in range(3)] == [6, 6, 6]


@pytest.mark.parametrize(("one", "same", "other"), [(1, np.float32(1), np.int64(2)), ("a", "a", "b"), ([1], (1,), [2])])
def test_a_state_must_match_the_samplers_settings(one, same, other):
    def with_setting(value):
        (sampler := Gives(lambda _: [0])).setting = value
        return loader(Numbers(), sampler)

    with_setting(same).load_state_dict(state := with_setting(one).state_dict())
    with pytest.raises(ValueError, match="sampler was"):
        with_setting(other).load_state_dict(state)


def test_a_sampler_may_not_reorder_the_items_themselves():
    class Reverses(gl.Sampler):
        def order(self, items, rng):
            items.reverse()
            return [0]

    with pytest.raises(ValueError, match="changed its items"):
        loader(Takes(), Reverses())


def test_balanced_goes_through_a_values_items_across_epochs_too():
    batches = loader(Numbers(8), Balanced([0] * 3 + [1] * 5))
    picks = [n for _ in range(9) for n in flat(batches) if n < 3]
    assert all(sorted(picks[at : at + 3]) == [0, 1, 2] for at in range(0, 36, 3))
