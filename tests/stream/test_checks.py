"""What the loader verifies, or warns of, instead of giving wrong data."""

import dataclasses

import numpy as np
import pytest
from support import Draws, Numbers, flat, frozen

import genloader as gl
from genloader.sources import Arrays
from genloader.transforms import Window


@pytest.mark.parametrize(
    ("off_by", "words"), [(1, "promised 3 samples, but 2 came"), (-1, "promised 1 samples, but more")]
)
@pytest.mark.parametrize("options", [{}, {"steps": 3}, {"buckets": [3]}, {"shard": (0, 2), "shuffle": True}])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_wrong_count_is_an_error_even_without_a_length(off_by, words, options, lazy):
    class Miscounted(Draws):
        def count(self, item):
            return 2 + off_by

    with pytest.raises(gl.SignatureError, match=words):
        for _ in gl.Batches(gl.mix([Miscounted([2] * 7, lazy), Draws([1])]), workers=0, **options):
            pass


def test_a_wrappers_wrong_count_is_an_error():
    class Miscounted(gl.SourceWrapper):
        def count(self, item):
            return 2

    with pytest.raises(gl.SignatureError, match="promised 2 samples, but 1 came"):
        flat(gl.Batches(Miscounted(Numbers()), workers=0))


@dataclasses.dataclass
class Row:
    name: str


class Rows(Numbers):
    def items(self):
        return self.n


@pytest.mark.parametrize("make", [lambda n: object(), lambda n: Row(str(n)), lambda n: np.full(2, n), float])
def test_the_state_of_another_part_is_refused_whatever_the_items_are(make):
    def loader(seed, part):
        parts = gl.split(Rows([make(n) for n in range(40)]), {"a": 0.5, "b": 0.5}, seed)
        return gl.Batches(parts[part].pipe(gl.Map(abs)))

    state = loader(0, "a").state_dict()
    loader(0, "a").load_state_dict(state)
    for other in loader(1, "a"), loader(0, "b"):
        with pytest.raises(ValueError, match="checksum of the part"):
            other.load_state_dict(state)
    del state["loader"]["checksum of the part or its rows"]  # as the release wrote it
    loader(0, "a").load_state_dict(state)


def test_the_state_of_other_rows_is_refused():
    first, second = (gl.Batches(Rows([Row(name) for name in names])) for names in ("abc", "abd"))
    with pytest.raises(ValueError, match="checksum of the part or its rows"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize("series", [np.arange(9000)[None], [np.arange(9000), np.arange(30)]], ids=["counted", "not"])
def test_a_default_shuffle_of_a_few_long_items_is_refused(series):
    with pytest.raises(ValueError, match=r"hardly be shuffled.*TimeSeries.*shuffle_buffer"):
        list(gl.Batches(Arrays(series).pipe(Window(4, shift=1)), 512, shuffle=True, workers=0))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("shape", "options"),
    [((1, 9000), {"shuffle_buffer": 512}), ((1, 9000), {"shuffle": False}), ((1, 5000), {}), ((8, 9000), {})],
)
def test_other_shuffles_are_accepted(shape, options):
    assert list(
        gl.Batches(Arrays(np.zeros(shape)).pipe(Window(4, shift=1)), 512, workers=0, **{"shuffle": True, **options})
    )


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "shuffle_buffer": 70}, {"shard": (1, 2)}])
def test_set_epoch_finds_its_place_from_the_counts(options):
    made = []
    source = Draws([0, 30, 7, 1, 14] * 40, counted=True).pipe(gl.Map(lambda *sample: made.append(0) or sample))
    batches = gl.Batches(source, 16, steps=12, workers=0, memory_limit=200_000, **options)
    expected = [frozen(batches) for _ in range(12)]
    for epoch in 8, 3, 11:
        made.clear()
        batches.set_epoch(epoch)
        assert frozen(batches) == expected[epoch]
        assert len(made) < 1200


def test_a_default_shuffle_of_many_lazy_items_is_refused():
    class Lazy(Numbers):
        def items(self):
            yield from range(9000)

    with pytest.raises(ValueError, match=r"hardly be shuffled.*shuffle_buffer=2048"):
        flat(gl.Batches(Lazy(), 512, shuffle=True, workers=0))
    assert sorted(flat(gl.Batches(Lazy(), 512, shuffle=True, shuffle_buffer=2048, workers=0))) == list(range(9000))


def test_a_default_shuffle_of_lazy_items_that_carry_their_data_warns():
    class Carries(Numbers):
        def items(self):
            return ((n, bytes(1 << 16)) for n in range(3))

        def sample(self, item, rng):
            return item[0]

    with pytest.warns(gl.GenloaderWarning, match="holds 2,048 lazy items.*Set shuffle_buffer"):
        flat(gl.Batches(Carries(), shuffle=True, workers=0, memory_limit=1 << 20))
