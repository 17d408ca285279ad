import copy
import functools
import pickle

import numpy as np
import pytest
from support import INT, Numbers, epochs, flat

import genloader as gl
from genloader.sources import Arrays, FromGenerator


def test_map_with_a_field_sees_and_changes_that_field_alone():
    source = Arrays({"x": np.arange(3), "name": ["a", "b", "c"]}, np.arange(3.0))
    repeat = gl.Map(lambda x, rng: [x] * 2, gl.Field((2,), "int8"), field="x")
    piped = source.pipe(repeat, gl.Map(np.negative, field=1))
    assert piped.signature == ({"x": gl.Field((2,), "int8"), "name": gl.Field((), "string")}, gl.Field((), "float64"))
    ((inputs, y),) = gl.Batches(piped, workers=1)
    assert (inputs["x"].tolist(), inputs["name"].tolist()) == ([[0, 0], [1, 1], [2, 2]], [b"a", b"b", b"c"])
    assert y.tolist() == [0, -1, -2]


def test_map_with_a_field_serves_two_pipes_and_batches():
    negate, x = gl.Map(np.negative, field=-1), np.arange(3)
    short, long = Arrays(x, x).pipe(negate), Arrays(x, x, x).pipe(negate)
    assert (short.sample(2, gl.Rng()), long.sample(2, gl.Rng())) == ((2, -2), (2, 2, -2))
    ((_, y),) = gl.Batches(Arrays(x, x), batch_transforms=[negate], workers=0)
    assert y.tolist() == [0, -1, -2]
    with pytest.raises(gl.SignatureError, match="does not name one field"):
        Arrays(x).pipe(gl.Map(abs, field="y"))


def test_sample_draws_as_the_loader_does_and_refuses_other_counts():
    drawn = Numbers(1).pipe(gl.Map(lambda n, rng: rng.integers(1 << 40)))
    assert [drawn.sample(0, gl.Rng(5))] == flat(gl.Batches(drawn, seed=5, workers=0))
    assert gl.mix([Numbers(2)]).pipe(gl.Map(np.negative)).sample(gl.mix([Numbers(2)]).items()[1], gl.Rng()) == -1
    copies = Numbers().pipe(gl.FlatMap(lambda n: [n] * n))
    assert copies.sample(1, np.random.default_rng()) == 1
    for item, fault in (0, "no sample"), (2, "several samples"):
        with pytest.raises(ValueError, match=fault):
            copies.sample(item, gl.Rng())


def test_a_pipe_may_be_built_step_by_step():
    source = Numbers(1)
    for _ in range(50):
        source = source.pipe(gl.FlatMap(lambda n: [n + 1]))
    assert flat(gl.Batches(source, workers=0)) == flat(gl.Batches(source, workers=1)) == [50]


def ends(n):
    return next(iter(()))


def test_stop_iteration_in_any_step_is_an_error():
    class EndsWhenCast:
        def __array__(self, *_, **__):
            ends(0)

    for step in gl.Map(ends), gl.Filter(ends), gl.FlatMap(ends), gl.FlatMap(lambda n: [EndsWhenCast()]):
        with pytest.raises(gl.WorkerError, match="StopIteration"):
            list(gl.Batches(Numbers().pipe(step), workers=0))


def letters(word):
    yield from word.encode()


@pytest.mark.parametrize("twin", [copy.copy, copy.deepcopy, lambda source: pickle.loads(pickle.dumps(source))])
def test_a_source_survives_copying_and_pickling(twin, tmp_path):
    words = FromGenerator(letters, INT, items=["cat", "dog", "eel"])
    part = gl.split(Arrays(np.arange(10)), {"a": 0.8, "b": 0.2})["a"]
    both = gl.mix([words, part.pipe(gl.Map(np.negative))], [1, 2])
    for source in words, part, both, gl.SourceWrapper(both), gl.cache(both, tmp_path):
        assert epochs(twin(source), workers=0, count=2) == epochs(source, workers=0, count=2)


def test_workers_are_not_sent_the_items_of_others():
    class Tells(gl.SourceWrapper):
        def sample(self, item, rng):
            return len(pickle.dumps(self.source))

        def items(self):
            return [0]

    many = [f"item {n}" for n in range(10_000)]
    part = gl.split(FromGenerator(letters, INT, items=many), {"a": 0.5, "b": 0.5})["a"]
    assert flat(gl.Batches(Tells(part), workers=1)) < [2000] < flat(gl.Batches(Tells(part), workers=0))


def test_a_map_with_its_own_apply_cannot_be_vectorized():
    class Shifted(gl.Map):
        def apply(self, sample, rng):
            return super().apply(sample, rng) + 100

    assert Numbers().pipe(Shifted(abs)).sample(1, gl.Rng()) == 101
    with pytest.raises(TypeError, match="cannot be vectorized"):
        Numbers().pipe(Shifted(abs, vectorized=True))


class Adds(gl.Transform):
    amount = 0

    def setup(self):
        self.amount = 5

    def apply(self, sample, rng):
        return sample + self.amount


class AddsAndLearns(Adds):
    def output_signature(self, signature):
        return signature


class Reaches(gl.Transform):
    """Sets a step up through its attribute, and calls it in another way."""

    def __init__(self, step, way):
        self.step, self.weights = step, {step: 1}
        self.call = functools.partial(step.apply) if way == "partial" else lambda x, rng: step.apply(x, rng)

    def setup(self):
        self.step.setup()

    def apply(self, sample, rng):
        return self.call(sample, rng) * self.weights[self.step]


@pytest.mark.parametrize(("kind", "way"), [(Adds, "closure"), (Adds, "partial"), (AddsAndLearns, "partial")])
def test_a_held_transform_stays_one_object_however_it_is_reached(kind, way):
    assert flat(gl.Batches(Numbers(3).pipe(Reaches(kind(), way)), workers=0)) == [5, 6, 7]


def test_threads_copy_what_a_partial_or_a_key_refers_to():
    assert flat(gl.Batches(Numbers(3).pipe(Reaches(Adds(), "partial")), workers=2, backend="threads")) == [5, 6, 7]


@pytest.mark.parametrize(("kind", "way"), [(Adds, lambda method: method), (AddsAndLearns, functools.partial)])
def test_a_map_of_a_method_sees_its_object_as_at_the_first_pass(kind, way):
    pipe = Numbers(3).pipe(gl.Map(way((step := kind()).apply)))
    step.amount = 10
    assert flat(gl.Batches(pipe, workers=0)) == [10, 11, 12]


def test_a_partial_may_hold_what_holds_itself():
    tree = {}
    tree["root"] = tree
    assert flat(gl.Batches(Numbers(2).pipe(gl.Map(functools.partial(lambda n, tree: n, tree=tree))), workers=0)) == [
        0,
        1,
    ]


def test_a_subclass_of_map_need_not_call_its_constructor():
    class Next(gl.Map):
        fn = signature = None

        def __init__(self):
            pass

        def apply(self, sample, rng):
            return sample + 1

    assert flat(gl.Batches(Numbers(3).pipe(Next()), workers=0)) == [1, 2, 3]


@pytest.mark.parametrize("method", ["apply", "apply_many"])
def test_a_map_that_has_not_found_its_field_says_so(method):
    with pytest.raises(TypeError, match=r"Call its output_signature\(\)"):
        getattr(gl.Map(lambda *parts: parts, field=0), method)((1, 2), None)


def test_a_field_may_be_a_numpy_integer():
    assert gl.Slot.find((INT, INT), np.int64(-1)).path == (1,)


@pytest.mark.parametrize("make", [Numbers, lambda n: Arrays(np.arange(n)), lambda n: Numbers(n).pipe(gl.Map(abs))])
def test_a_generate_that_is_set_on_the_instance_is_used(make):
    source = make(2)
    source.generate = lambda item, rng: iter([item + 100])
    assert flat(gl.Batches(source, workers=0)) == flat(gl.Batches(source.pipe(gl.Map(abs)), workers=0)) == [100, 101]


def test_a_worker_that_asks_for_items_that_it_was_not_sent_is_told_so():
    class Counts(gl.SourceWrapper):
        signature = INT

        def sample(self, item, rng):
            return len(self.source.items())

    table = gl.sources.Manifest(
        pytest.importorskip("pandas").DataFrame({"n": [1, 2]}), columns=["n"], kinds={"n": "label"}
    )
    sources = [FromGenerator(lambda n: [n], INT, items=[1, 2]), gl.subset(Numbers(), [1, 2]), table]
    with (
        pytest.warns(gl.GenloaderWarning),
        gl.Batches(gl.mix([*map(Counts, sources), Numbers(1)]), workers=1, on_error="skip") as batches,
    ):
        assert flat(batches) == [0]
    assert ["Keep what you need of them in __init__" in reason for _, reason in batches.skipped] == [True] * 6
