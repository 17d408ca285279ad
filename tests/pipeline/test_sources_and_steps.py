import itertools

import pytest
from support import INT, Draws, Numbers, flat

import genloader as gl


def test_a_wrong_structure_names_the_step():
    with pytest.raises(gl.SignatureError, match=r"Numbers, item 0: Step 1, Map\(divmod_\).*got a tuple of 2"):
        list(gl.Batches(Numbers().pipe(gl.Map(divmod_, (INT, INT, INT))), workers=1))


def divmod_(n):
    return divmod(n, 2)


@pytest.mark.parametrize(
    ("members", "error", "words"),
    [
        ({"signature": None}, gl.SignatureError, "Mistaken has no signature"),
        ({"generate": lambda self, item, rng: item}, gl.SignatureError, "`yield` instead of `return`"),
        ({"sample": lambda self, item, rng: (yield item)}, gl.SignatureError, "`yield` belongs in generate"),
        ({"items": lambda self: []}, ValueError, "Mistaken is empty"),
        ({"items": lambda self: iter([])}, ValueError, "Mistaken is empty"),
        ({"generate": lambda self, item, rng: iter([])}, ValueError, "none of its items gave a sample"),
        ({"items": lambda self: {1, 2}}, TypeError, "sorted"),
        ({"items": lambda self: None}, TypeError, "returned None"),
        ({"items": lambda self: [(n for n in ())]}, TypeError, "An item cannot be pickled"),
        (
            {"__init__": lambda self: vars(self).update(n=3, db={"rows": (n for n in ())})},
            TypeError,
            r"Mistaken.db\['rows'\] cannot be pickled.*setup",
        ),
    ],
)
def test_mistakes_in_a_source_are_named(members, error, words):
    with pytest.raises(error, match=words):
        list(gl.Batches(type("Mistaken", (Numbers,), members)().pipe(), workers=int(error is TypeError)))


@pytest.mark.parametrize("real", [3, 5])
def test_a_wrong_count_is_an_error_before_the_last_batch(real):
    class Lies(Draws):
        def count(self, item):
            return 4

    batches = gl.Batches(Lies([4, real]), 4, workers=0)
    with pytest.raises(gl.SignatureError, match=r"item 1: count\(\) promised 4"):
        list(zip(range(len(batches)), batches))


def test_pipes_and_registered_functions():
    @gl.register("countdown_for_a_test", INT)
    def countdown(start):
        yield from range(start, 0, -1)

    twice = gl.FlatMap(lambda n: [n, n]), gl.Filter(lambda n: n != 2), gl.Map(lambda n: -n)
    assert flat(gl.Batches(countdown(3).pipe(*twice), workers=1)) == [-3, -3, -1, -1]
    assert flat(gl.Batches(countdown(items=[2, 1]), workers=0)) == [2, 1, 1]


def test_an_iterator_that_rewinds_is_begun_once_however_many_blocks_it_fills():
    class Tape:
        def __iter__(self):
            self.numbers = iter(range(3000))
            return self

        def __next__(self):
            return next(self.numbers)

    class Taped(Numbers):
        def generate(self, item, rng):
            return Tape()

    batches = gl.Batches(Taped(1), 10, workers=0, memory_limit=10_000)
    assert flat(itertools.islice(batches, 301)) == list(range(3000))
