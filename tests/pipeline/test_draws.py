import numpy as np
from support import Draws, Numbers, epochs, flat

import genloader as gl


def test_every_generator_draws_afresh_for_each_item_epoch_and_seed():
    draws = []
    for seed in 0, 1:
        batches = gl.Batches(Draws([1] * 200), 200, seed=seed, workers=0)
        draws += [next(iter(batches))[1] for _ in range(3)]
    assert len(np.unique(draws)) == 2 * 3 * 200 * 3


def test_draws_are_pinned():
    """Stored states resume into the same stream only while these hold."""
    ids, draws, _ = next(iter(gl.Batches(Draws([3] * 9), 4, shuffle=True, seed=7, workers=0)))
    assert ids.tolist() == [60001, 30000, 50002, 60002]
    assert draws[0].tolist() == [0.4449379411683346, 0.46438725036683226, 0.07561847903864927]


def test_a_stage_does_not_disturb_the_draws_of_the_others():
    source = Draws([2] * 20)
    piped = source.pipe(gl.Map(lambda a, b, c, rng: (a + 0 * rng.integers(9), b, c)))
    assert epochs(piped, workers=0) == epochs(source, workers=0)


def test_spawned_generators_follow_the_item():
    source = Numbers(20).pipe(gl.Map(lambda _, rng: rng.spawn(2)[1].integers(1 << 60)))
    values = flat(gl.Batches(source, workers=0))
    assert len(set(values)) == 20
    assert flat(gl.Batches(source, 1, workers=2)) == values


def test_the_form_that_keys_a_cache_is_pinned():
    """A change orphans the entries of a source that holds an `Rng`."""
    assert gl.Rng(3, 5).__reduce__()[1][:3] == ([3, 0], (0, 5), True)
