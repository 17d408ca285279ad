"""Shards that are not shuffled have every item between them, and take equally many steps."""

import itertools
import random

import numpy as np
import pytest
import tensorflow as tf
from support import Draws, Numbers, flat, frozen

import genloader as gl
from genloader.sources import Arrays, FromDataset


def shards_of(source, count, size=4, **options):
    return [gl.Batches(source, size, shard=(index, count), workers=0, **options) for index in range(count)]


def test_a_short_shard_ends_with_smaller_batches():
    found = [[batch.tolist() for batch in shard] for shard in shards_of(Numbers(11), 4, size=2)]
    assert found == [[[0, 4], [8]], [[1, 5], [9]], [[2, 6], [10]], [[3], [7]]]


@pytest.mark.parametrize("seed", range(30))
def test_every_sample_comes_once_in_equally_many_steps(seed):
    draw = random.Random(seed)
    counts = [draw.randint(2, 4) for _ in range(draw.randint(8, 30))]
    source = draw.choice(
        [
            Numbers(len(counts)),
            Draws(counts, counted=True),
            gl.mix([Numbers(len(counts)), Arrays(np.arange(100, 107))]),
            FromDataset(tf.data.Dataset.range(len(counts))),
        ]
    )
    shards = shards_of(source, draw.randint(2, 4), draw.randint(4, 6))
    assert sorted(itertools.chain(*map(flat, shards))) == sorted(flat(gl.Batches(source, workers=0)))
    assert len({*map(len, shards), *(len(frozen(shard)) for shard in shards)}) == 1


@pytest.mark.parametrize("source", [Draws([1] * 11, lazy=True), Draws([2, 0, 3] * 4 + [1])])
@pytest.mark.parametrize("size", [1, 3])
def test_nothing_is_left_out_where_the_steps_cannot_be_equal(source, size):
    assert sorted(itertools.chain(*map(flat, shards_of(source, 4, size)))) == flat(gl.Batches(source, workers=0))


def test_drop_remainder_gives_equally_many_full_batches():
    assert [list(map(len, shard)) for shard in shards_of(Numbers(15), 4, 2, drop_remainder=True)] == [[2]] * 4


def test_shuffled_shards_that_leave_out_much_advise_smaller_items():
    with pytest.warns(gl.GenloaderWarning, match="2 shards leave out 1 of the 3 items"):
        shards_of(Draws([9] * 3), 2, shuffle=True)


def test_a_short_shard_resumes_among_its_smaller_batches():
    def short():
        return shards_of(Draws([9, 3] * 3, counted=True), 2)[1]

    whole, loader = frozen(short()), short()
    assert len(whole) == 7
    for done, _ in enumerate(loader, 1):
        (resumed := short()).load_state_dict(loader.state_dict())
        assert done == len(whole) or frozen(resumed) == whole[done:]


def test_the_shards_of_a_mix_by_sample_take_equally_many_steps():
    shards = shards_of(gl.mix([Numbers(21), Arrays(np.arange(100, 107))], [1, 2], unit="sample"), 2)
    assert len({len(frozen(shard)) for shard in shards}) == 1
    assert set(itertools.chain(*map(flat, shards))) == {*range(21), *range(100, 107)}


@pytest.mark.parametrize("sources", [2, 3, 4])
@pytest.mark.parametrize("count", [2, 3, 4])
def test_each_shard_of_a_mix_has_its_share_of_every_source(sources, count):
    mixed = gl.mix([Arrays(np.full(240, number)) for number in range(sources)])
    for shard in shards_of(mixed, count, 64):
        np.testing.assert_allclose(np.bincount(flat(shard)), [240 / count] * sources, rtol=0.1)


@pytest.mark.parametrize("noise", [lambda x, rng: rng.random(x.shape), lambda x: np.random.random(x.shape)])
def test_each_shard_has_its_own_draws_in_batch_steps(noise):
    shards = shards_of(Arrays(np.zeros(24)), 3, batch_transforms=[gl.Map(noise)])
    assert len(set(itertools.chain(*map(flat, shards)))) == 24


def test_items_that_shuffle_themselves_cannot_be_sharded():
    class Restless(Numbers):
        def items(self):
            return random.sample(range(100), 100)

    with pytest.raises(ValueError, match=r"another order.*shuffle=True"):
        shards_of(Restless().pipe(gl.Map(abs)), 2)


NUMBERS = tf.data.Dataset.range(20)


@pytest.mark.parametrize(
    "dataset",
    [
        lambda: NUMBERS.shuffle(20).map(abs),
        lambda: NUMBERS.shuffle(20, seed=1),
        lambda: NUMBERS.take(1).flat_map(lambda _: tf.data.Dataset.range(20).shuffle(20)),
        lambda: tf.data.Dataset.list_files(__file__).repeat(2),
    ],
)
def test_a_dataset_that_shuffles_itself_cannot_be_sharded(dataset):
    with pytest.raises(ValueError, match="shuffles itself"):
        shards_of(FromDataset(dataset()), 2)


def test_a_dataset_that_was_shuffled_once_with_a_seed_can():
    source = FromDataset(NUMBERS.shuffle(20, seed=1, reshuffle_each_iteration=False))
    assert sorted(itertools.chain(*map(flat, shards_of(source, 2)))) == list(range(20))
