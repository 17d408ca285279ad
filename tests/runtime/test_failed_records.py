import itertools

import pytest
from support import INT, Numbers, flat

import genloader as gl

pytestmark = pytest.mark.filterwarnings("ignore:Skipped ")


class Records(Numbers):
    """Item i has the records 1000 * i to 1000 * i + 699, of which each hundredth is bad."""

    def count(self, item):
        return 700

    def generate(self, item, rng):
        for n in range(1000 * item, 1000 * item + 700):
            yield n if n % 100 != 99 else gl.Failed(KeyError("bad"))


class Doubled(gl.SourceWrapper):
    def generate(self, item, rng):
        yield from (2 * n // 2 for n in super().generate(item, rng))


GOOD = [n for n in range(3000) if n % 1000 < 700 and n % 100 != 99]
CHECKED = gl.FlatMap(lambda n: [n if n % 100 != 99 else gl.Failed(KeyError("bad"))])
WAYS = [
    Records(3),
    Doubled(Records(3)),
    gl.mix([Records(3).pipe(gl.Map(lambda ns: ns, vectorized=True))]),
    Numbers(3).pipe(gl.FlatMap(lambda item: range(1000 * item, 1000 * item + 700)), CHECKED),
]


@pytest.mark.parametrize("source", WAYS)
def test_it_is_raised_after_the_samples_before_it(source):
    seen = []
    with pytest.raises(KeyError, match="bad"):
        seen.extend(gl.Batches(source, None, workers=0))
    assert seen == list(range(99))


@pytest.mark.parametrize("source", WAYS)
@pytest.mark.parametrize("options", [{"memory_limit": 3000}, {"shuffle": True, "shuffle_buffer": 64}])
def test_skipping_costs_only_that_record_and_lists_each_once(source, options):
    batches = gl.Batches(source, on_error="skip", max_errors=21, workers=0, **options)
    assert sorted(flat(batches)) == sorted(flat(batches)) == GOOD
    assert sorted(getattr(item, "item", item) for item, _ in batches.skipped) == sorted([0, 1, 2] * 7)
    assert {reason for _, reason in batches.skipped} == {"KeyError: 'bad'"}


def test_max_errors_is_passed_at_the_same_sample_on_any_workers():
    for workers in 0, 1:
        seen = []
        with pytest.raises(KeyError, match="more than max_errors=8"):
            seen.extend(gl.Batches(Records(3), None, on_error="skip", max_errors=8, workers=workers))
        assert seen == GOOD[: GOOD.index(1198) + 1]


def test_it_resumes_exactly():
    first, second = (gl.Batches(Records(3), 150, on_error="skip", workers=0) for _ in range(2))
    head = flat(itertools.islice(first, 7))
    second.load_state_dict(first.state_dict())
    assert head + flat(second) == GOOD


@pytest.mark.parametrize("count", [3, None])
def test_nothing_but_failures_is_an_error_even_without_end(count):
    source = gl.sources.FromGenerator(lambda: itertools.islice(iter(lambda: gl.Failed(OSError()), 0), count), INT)
    with pytest.raises((OSError, ValueError), match="Every item failed"):
        flat(gl.Batches(source, on_error="skip", workers=0))
