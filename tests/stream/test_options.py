import pytest
from support import Draws, Numbers

import genloader as gl


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"workers": -1},
        {"seed": -1},
        {"shuffle": 1000},
        {"shard": (2, 2)},
        {"on_error": "ignore"},
        {"backend": "dask"},
        {"buckets": [5, 3]},
        {"buckets": [5]},
        {"timeout_s": 1, "workers": 0},
        {"timeout_s": 1, "backend": "threads"},
        {"max_errors": 3},
        {"memory_limit": 100},
    ],
)
def test_a_nonsensical_option_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        gl.Batches(Numbers(), **options)


def test_a_misspelt_option_gets_the_nearest_name():
    with pytest.raises(TypeError, match="Did you mean 'shuffle'"):
        gl.Batches(Numbers(), shufle=True)


def test_length_is_known_only_where_it_is_certain():
    assert len(gl.Batches(Numbers(100).pipe(gl.Map(abs)), 32)) == 4
    assert len(gl.Batches(Numbers(100), 32, drop_remainder=True)) == 3
    assert len(gl.Batches(Draws([10, 0, 11], counted=True), 10)) == 3
    assert len(gl.Batches(Draws([1], lazy=True), steps=7)) == 7
    for unknown in (
        gl.Batches(Draws([1])),
        gl.Batches(Numbers().pipe(gl.Filter(bool))),
        gl.Batches(Numbers(), on_error="skip"),
        gl.Batches(Draws([1], counted=True), buckets=[3]),
    ):
        with pytest.raises(TypeError, match="not known"):
            len(unknown)
