"""Mixes by sample."""

import itertools

import numpy as np
import pytest
from support import INT, Draws, Endless, Numbers, Single, flat

import genloader as gl
from genloader.sources import Arrays, FromGenerator
from genloader.transforms import Window


def negatives():
    return itertools.count(-1, -1)


def loader(source, batch_size=32, **options):
    return gl.Batches(source, batch_size, **{"workers": 0, **options})


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "shuffle_buffer": 50}, {"workers": 1}])
def test_an_endless_serial_generator_gets_its_share_in_every_stretch(options):
    mixed = gl.mix([Numbers(70), FromGenerator(negatives, INT)], [9, 1], unit="sample")
    with loader(mixed, 50, steps=10, **options) as batches:
        values = np.array(flat(batches) + flat(batches))
    assert set(np.convolve(values < 0, np.ones(100, int), "valid")) == {10}
    assert sorted(values[values < 0]) == list(range(-100, 0))
    assert sorted(values[values >= 0][:140]) == sorted([*range(70)] * 2)


@pytest.mark.parametrize("batch_size", [1, 3, 64])
def test_an_epoch_ends_with_the_last_new_sample(batch_size):
    parts = Numbers(2), Arrays(np.arange(10, 14)), Endless()
    batches = loader(gl.mix(parts, [1, 1, 0], unit="sample"), batch_size)
    assert flat(batches) == flat(batches) == [0, 10, 1, 11, 0, 12, 1, 13]
    assert len(batches) == -(-8 // batch_size)


def test_no_two_sources_repeats_or_epochs_share_draws_or_orders():
    batches = loader(gl.mix([Single([1] * 30)] * 2 + [Draws([100])], unit="sample"), 999, shuffle=True)
    (ids, first, _), (_, second, _) = *batches, *batches
    assert len(np.unique([first, second])) == 2 * first.size
    assert len({tuple(ids[lane::3][start : start + 30]) for lane in (0, 1) for start in (0, 30)}) == 4


def test_items_say_their_source_through_nested_mixes_and_later_steps():
    inner = gl.mix([Numbers(1), Numbers(2).pipe(gl.Map(lambda n: n + 10))], unit="sample").pipe(gl.Map(lambda n: -n))
    source = gl.mix([Numbers(4), inner], unit="sample").pipe(gl.Map(lambda n: n * 2))
    ((items, batch),) = loader(source).with_items()
    assert (items[:4], batch[:4].tolist()) == ([(0, 0), (1, (0, 0)), (1, (1, 0)), (0, 1)], [0, 0, -20, 2])


def test_failures_are_told_apart_by_source():
    batches = loader(gl.mix([Single([1] * 3, bad={1}), Single([1] * 9, bad={1})], unit="sample"), on_error="skip")
    with pytest.warns(gl.GenloaderWarning, match="Skipped"):
        flat(batches)
    assert [entry.item for entry in batches.skipped] == [(0, 1), (1, 1)]


def test_a_source_without_samples_is_an_error():
    with pytest.raises(ValueError, match=r"Source 1 of .* is empty"):
        flat(loader(gl.mix([Draws([1]), Draws([0, 0])], unit="sample")))


def test_the_state_of_other_weights_is_refused():
    first, second = (loader(gl.mix([Numbers(), Numbers(5)], weights, unit="sample")) for weights in ([1, 1], [2, 1]))
    with pytest.raises(ValueError, match="mix was"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize("use", [lambda s: gl.split(s, {"a": 1}), lambda s: loader(gl.mix([s, Numbers()]))])
def test_what_needs_one_order_of_items_is_refused(use):
    with pytest.raises(TypeError, match="its sources, and mix"):
        use(gl.mix([Numbers(), Numbers()], unit="sample"))


def test_set_epoch_makes_no_earlier_samples_where_counts_tell():
    made = []
    source = gl.mix([Draws([7, 30] * 100, counted=True), Single([1] * 9)], [3, 1], unit="sample")
    batches = loader(source.pipe(gl.Map(lambda *sample: made.append(0) or sample)), steps=5, memory_limit=40_000)
    expected = [flat(batches) for _ in range(20)][-1]
    made.clear()
    batches.set_epoch(19)
    assert flat(batches) == expected and len(made) < 1000


@pytest.mark.parametrize(
    "ones",
    [
        FromGenerator(lambda: iter([1] * 100), INT),
        Arrays(np.ones((5, 20), int)).pipe(Window(1), gl.Map(np.sum, INT)),
        Arrays(np.arange(1000) % 10).pipe(gl.Filter(lambda n: n == 1)),
    ],
)
def test_weights_are_shares_of_the_samples_whatever_an_item_gives(ones):
    assert np.mean(flat(loader(gl.mix([Arrays(np.zeros(100, int)), ones], [3, 1])))) == pytest.approx(0.25, abs=0.01)


def test_weights_count_items_on_request():
    mixed = gl.mix([Arrays(np.zeros(1, int)), FromGenerator(lambda: iter([1] * 9), INT)], [1, 1], unit="item")
    assert flat(loader(mixed)) == [0] + [1] * 9


def test_a_small_source_may_give_nothing_in_some_repeats():
    rare = Arrays(np.array([1, 2])).pipe(gl.Filter(lambda n, rng: rng.random() < 0.5))
    assert np.count_nonzero(flat(loader(gl.mix([Arrays(np.zeros(60, int)), rare], unit="sample")))) == 59


def long_and_short_recordings(**arguments):
    long, short = ([np.full(length + n, value) for n in range(5)] for value, length in enumerate([1000, 10]))
    return gl.mix([Arrays(long), Arrays(short)], [1, 1], **arguments)


def test_weights_are_shares_of_the_samples_that_later_steps_give(tmp_path):
    mixed = long_and_short_recordings()
    for source in mixed, mixed.pipe(gl.Map(abs)), gl.cache(mixed, tmp_path):
        assert np.mean(flat(loader(source.pipe(Window(5))))) == pytest.approx(0.5, abs=0.01)


def test_that_holds_for_a_mix_within_a_mix():
    source = gl.mix([long_and_short_recordings(), Arrays([np.full(20, 2), np.full(21, 2)])], [2, 1]).pipe(Window(5))
    firsts = np.array(flat(loader(source)))[:, 0]
    assert np.bincount(firsts) / len(firsts) == pytest.approx([1 / 3] * 3, abs=0.01)


def test_later_steps_leave_a_mix_by_item_on_request():
    assert len(flat(loader(long_and_short_recordings(unit="item").pipe(Window(5))))) == 5 * 200 + 5 * 2


@pytest.mark.parametrize("unit", ["item", "sample"])
def test_new_weights_hold_from_the_first_batch_of_the_next_epoch(unit):
    mixed = gl.mix([Arrays(np.zeros(60, int)), Arrays(np.ones(60, int))], [1, 1], unit=unit)
    with loader(mixed, 20, steps=4, workers=1) as batches:
        for weights, ones in ([1, 1], 10), ([1, 3], 15), (np.array([0.9, 0.1]), 2), ([0, 1], 20), ([1, 1], 10):
            mixed.weights = weights
            assert [batch.sum() for batch in batches] == pytest.approx([ones] * 4, abs=1)


def test_the_sources_go_on_from_their_places_under_new_weights():
    mixed = gl.mix([Endless(), FromGenerator(negatives, INT)], [1, 1])
    batches = loader(mixed, 8, steps=1)
    flat(batches)
    mixed.weights = [3, 1]
    assert sorted(flat(batches)) == [-6, -5, 4, 5, 6, 7, 8, 9]


def test_weights_that_are_given_later_are_shares_of_the_samples_too():
    mixed = gl.mix([Arrays(np.zeros(100, int)), FromGenerator(lambda: iter([1] * 100), INT)])
    mixed.weights = [1, 1]
    assert np.mean(flat(loader(mixed))) == 0.5
