"""A state from one shard resumes any shard of a job with another number of them."""

import random

import pytest
from support import Draws, Numbers

import genloader as gl

NOISY = gl.Map(lambda n, rng: n * 1000 + rng.integers(1000))


def job(source, count, **options):
    shards = [(index, count) for index in range(count)] if count > 1 else [None]
    return [gl.Batches(source, 12 // count, shard=shard, workers=0, **options) for shard in shards]


def steps_of(shards):
    return [sorted(int(value) for batch in step for value in batch) for step in zip(*map(list, shards), strict=True)]


def state_after(loader, batches):
    for _ in zip(range(batches), loader):
        pass
    return loader.state_dict()


@pytest.mark.parametrize("seed", range(30))
def test_every_later_step_has_the_same_samples_and_draws(seed):
    draw = random.Random(seed)
    plain = draw.choice([Numbers(60), gl.mix([Numbers(24), Numbers(48)])])
    source, (old, new) = plain.pipe(NOISY), draw.sample([1, 2, 3, 4, 6], 2)
    options = {"shuffle": draw.random() < 0.6, "steps": draw.choice([None, 4, 7])}
    before = job(source, old, **options)
    epochs = [steps_of(before) for _ in range(3)]
    (one := draw.choice(job(source, old, **options))).set_epoch(1)
    state, after = state_after(one, done := draw.randint(0, 3)), job(source, new, **options)
    for shard in after:
        shard.load_state_dict(state)
    assert [steps_of(after), steps_of(after)] == [epochs[1][done:], epochs[2]]


@pytest.mark.parametrize("done", [1, 2, 3])
def test_an_unshuffled_epoch_with_a_remainder_loses_nothing(done):
    state, after = state_after(job(Numbers(31), 2)[1], done), job(Numbers(31), 3)
    for shard in after:
        shard.load_state_dict(state)
    assert sorted(value for step in steps_of(after) for value in step) == list(range(12 * done if done < 3 else 0, 31))


@pytest.mark.parametrize(
    ("source", "size", "options"),
    [(Numbers(60), 4, {}), (Draws([2] * 30), 3, {}), (Numbers(62), 3, {"steps": 3}), (Numbers(13), 3, {})],
    ids=["another global size", "several samples an item", "cycles of other lengths", "a sample was kept back"],
)
def test_what_would_give_other_steps_is_refused(source, size, options):
    state = state_after(job(source, 2, **options)[0], 1)
    with pytest.raises(ValueError, match="shard was"):
        gl.Batches(source, size, shard=(0, 4), workers=0, **options).load_state_dict(state)
