import collections
import threading
from pathlib import Path

import numpy as np
import pytest
from support import INT, Draws, Numbers, flat

import genloader as gl
from genloader.sources import FromGenerator


def batch_of(signature, *samples, workers=0):
    (batch,) = gl.Batches(FromGenerator(lambda: iter(samples), signature), workers=workers)
    return batch


@pytest.mark.parametrize("workers", [0, 1])
def test_nested_structures_strings_and_free_axes(workers):
    Pair = collections.namedtuple("Pair", "name tags")
    signature = {
        "x": (gl.Field((None, None), "int8", pad=9), INT),
        "y": Pair(gl.Field((), "string"), gl.Field((None,), "string")),
    }
    samples = [{"y": ("é", ["a"]), "x": ([[1, 2]], 1)}, {"x": [[[3], [4]], True], "y": (b"\xff\0", ["b", b"c"])}]
    batch = batch_of(signature, *samples, workers=workers)
    assert batch["x"][0].tolist() == [[[1, 2], [9, 9]], [[3, 9], [4, 9]]]
    assert batch["x"][1].tolist() == [1, 1]
    assert batch["y"].name.tolist() == ["é".encode(), b"\xff\0"]
    assert batch["y"].tags.tolist() == [[b"a", b""], [b"b", b"c"]]


def test_no_batch_size_gives_single_unpadded_samples():
    samples = list(gl.Batches(Draws([3]), None, workers=0))
    assert [(int(a), b.shape, c.tolist()) for a, b, c in samples] == [(0, (3,), []), (1, (3,), [0]), (2, (3,), [0, 1])]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("float32", 0.1), ("float32", 3), ("uint8", 255), ("int8", True), ("bool", 1), ("float16", np.nan)],
)
def test_values_go_where_they_fit(dtype, value):
    np.testing.assert_array_equal(batch_of(gl.Field((), dtype), value), np.array([value], dtype), strict=True)


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        (INT, 1.0, "float64"),
        (gl.Field((), "uint8"), 300, "cannot hold"),
        (gl.Field((), "uint8"), -1, "cannot hold"),
        (gl.Field((), "bool"), 2, "cannot hold"),
        (gl.Field((), "float32"), 1e300, "cannot hold"),
        (gl.Field((), "float32"), None, "None"),
        (gl.Field((), "float32"), "1.5", "text"),
        (gl.Field((), "string"), 5, "str or bytes"),
        (gl.Field((3,), "float32"), np.zeros(1), r"shape \(1,\)"),
        (gl.Field((3,), "float32"), 0.0, r"shape \(\)"),
        (gl.Field((None, 2), "float32"), np.zeros((4, 3)), r"shape \(4, 3\)"),
    ],
)
def test_nothing_is_silently_altered(field, value, words):
    class Wrong(gl.Source):
        signature = INT, {"x": field}

        def items(self):
            return [Path("some/file.wav")]

        def sample(self, item, rng):
            return 1, {"x": value}

    with pytest.raises(
        gl.SignatureError, match=rf"Wrong, item 'some/file.wav': sample\[1\]\['x'\] is declared as Field.*{words}"
    ):
        list(gl.Batches(Wrong(), workers=0))


def test_a_wrong_structure_names_the_stage():
    with pytest.raises(gl.SignatureError, match=r"Numbers, item 0: Stage 1, Map\(divmod_\).*got a tuple of 2"):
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
        ({"items": lambda self: [threading.Lock()]}, TypeError, "An item cannot be pickled"),
        (
            {"__init__": lambda self: vars(self).update(n=3, db={"lock": threading.Lock()})},
            TypeError,
            r"Mistaken.db\['lock'\] cannot be pickled.*setup",
        ),
    ],
)
def test_mistakes_in_a_source_are_named(members, error, words):
    with pytest.raises(error, match=words):
        list(gl.Batches(type("Mistaken", (Numbers,), members)().pipe(), workers=int(error is TypeError)))


def test_a_function_that_cannot_be_pickled_is_traced_to_its_variable():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"lock, which .*<lambda> uses, cannot be pickled"):
        list(gl.Batches(Numbers().pipe(gl.Map(lambda n: lock and n)), workers=1))


@pytest.mark.parametrize("real", [3, 5])
def test_a_wrong_count_is_an_error_before_the_last_batch(real):
    class Lies(Draws):
        def count(self, item):
            return 4

    batches = gl.Batches(Lies([4, real]), 4, workers=0)
    with pytest.raises(gl.SignatureError, match=r"item 1: count\(\) promised 4"):
        list(zip(range(len(batches)), batches))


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


def test_pipes_and_registered_functions():
    @gl.register("countdown_for_a_test", INT)
    def countdown(start):
        yield from range(start, 0, -1)

    twice = gl.FlatMap(lambda n: [n, n]), gl.Filter(lambda n: n != 2), gl.Map(lambda n: -n)
    assert flat(gl.Batches(countdown(3).pipe(*twice), workers=1)) == [-3, -3, -1, -1]
    assert flat(gl.Batches(countdown(items=[2, 1]), workers=0)) == [2, 1, 1]
