import numpy as np
import pytest
from support import INT, Draws, Numbers, epochs, flat

import genloader as gl

SOURCES = {
    "sample": Numbers(20),
    "counted": Draws([3, 0, 9, 4], counted=True),
    "lazy": Draws([3, 0, 9, 4], lazy=True),
    "pipe": Numbers(20).pipe(gl.Map(lambda n, rng: n + rng.integers(99)), gl.Filter(lambda n: n % 3)),
    "weighted mix": gl.mix([Numbers(20), Numbers(5)], [1, 2]),
}


def length(source):
    try:
        return len(gl.Batches(source, 1, workers=0))
    except TypeError:
        return None


def redrawn(*sample, rng):
    return sample if len(sample) > 1 else rng.integers(99)


class Same(gl.SourceWrapper):
    same_count = True

    def generate(self, item, rng):
        yield from super().generate(item, rng)


@pytest.mark.parametrize("wrapper", [gl.SourceWrapper, Same])
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_wrapper_that_changes_nothing_gives_the_same(wrapper, source):
    for after in (), (gl.Map(redrawn),):
        plain, wrapped = (
            epochs(s.pipe(*after), 4, shuffle=True, workers=0, count=2) for s in (source, wrapper(source))
        )
        assert wrapped == plain
    assert length(wrapper(source)) == length(source)


def test_it_works_on_processes_and_threads_and_passes_on_names_and_setup():
    class Late(Numbers):
        class_names = "a", "b"

        def setup(self):
            self.offset = 7

        def sample(self, item, rng):
            return item + self.offset

    wrapped = gl.SourceWrapper(Late(3))
    assert wrapped.class_names == wrapped.pipe().class_names == ("a", "b")
    assert not hasattr(gl.SourceWrapper(Numbers()), "class_names")
    for backend in "processes", "threads":
        assert flat(gl.Batches(wrapped, workers=1, backend=backend)) == [7, 8, 9]


def test_other_items_give_another_length():
    class EveryOther(gl.SourceWrapper):
        def items(self):
            return super().items()[::2]

    source = EveryOther(Draws([3, 0, 9, 4], counted=True))
    assert length(source) == len(flat(gl.Batches(source, workers=0))) == 12


def test_sample_makes_one_for_each_item():
    class Total(gl.SourceWrapper):
        signature = INT

        def sample(self, item, rng):
            return sum(1 for _ in self.source.generate(item, rng))

    class Negated(gl.SourceWrapper):
        def sample(self, item, rng):
            return -super().sample(item, rng)

    totals = Total(Draws([3, 0, 9], counted=True))
    assert (length(totals), flat(gl.Batches(totals, workers=0))) == (3, [3, 0, 9])
    assert flat(gl.Batches(Negated(totals.pipe(gl.Map(lambda n: n + 1))), workers=0)) == [-4, -1, -10]


class Twice(gl.SourceWrapper):
    def generate(self, item, rng):
        yield from [*super().generate(item, rng)] * 2


def test_generate_voids_the_length_and_has_its_samples_shuffled():
    class Counted(Twice):
        def count(self, item):
            return 2 * super().count(item)

    assert (length(Twice(Numbers(50))), length(Counted(Numbers(50)))) == (None, 100)
    values = np.array(flat(gl.Batches(Twice(Numbers(50)), shuffle=True, workers=0)))
    assert sorted(values) == np.repeat(range(50), 2).tolist()
    assert np.mean(values[::2] == values[1::2]) < 0.2


@pytest.mark.parametrize("source", [Numbers(5), Draws([2, 3], counted=True)])
@pytest.mark.parametrize("copies", [0, 2])
def test_a_false_claim_to_the_same_count_is_an_error(source, copies):
    class Liar(Same):
        def generate(self, item, rng):
            yield from [*super().generate(item, rng)] * copies

    batches = gl.Batches(Liar(source), workers=0)
    assert len(batches) == 1
    with pytest.raises(gl.SignatureError, match=r"item 0.*promised"):
        list(batches)


def test_only_a_source_can_be_wrapped():
    with pytest.raises(TypeError, match="Expected a Source"):
        gl.SourceWrapper([1, 2])


def test_a_wrapper_is_named_in_errors_and_states():
    with pytest.raises(ValueError, match=r"source was 'Numbers', and is 'Same\(Numbers\)'"):
        gl.Batches(Same(Numbers())).load_state_dict(gl.Batches(Numbers()).state_dict())


def test_a_count_of_its_own_outweighs_the_claim_and_a_number_is_no_count():
    class Counted(Twice):
        same_count = True

        def count(self, item):
            return 2

    assert flat(gl.Batches(Counted(Numbers(2)), workers=0)) == [0, 0, 1, 1]
    assert length(type("Kept", (gl.SourceWrapper,), {"count": 2})(Numbers(5))) == 5


def test_a_property_that_fails_is_not_passed_over():
    broken = type("Broken", (gl.SourceWrapper,), {"signature": property(lambda self: self.source.missing)})
    with pytest.raises(AttributeError, match="missing"):
        gl.Batches(broken(Numbers()))


def test_choosing_among_a_weighted_mixs_items_is_refused():
    class Half(gl.SourceWrapper):
        def items(self):
            return super().items()[::2]

    with pytest.raises(TypeError, match="Wrap its sources"):
        gl.Batches(Half(SOURCES["weighted mix"]))


def test_setup_may_put_another_source_in_place():
    class Swaps(gl.SourceWrapper):
        def setup(self):
            self.source = self.source.pipe(gl.Map(np.negative))

    assert flat(gl.Batches(Swaps(Numbers(3)).pipe(), workers=0)) == [0, -1, -2]


def test_generate_wins_over_sample_whichever_base_comes_first():
    class Same(gl.SourceWrapper):
        def sample(self, item, rng):
            return super().sample(item, rng)

    class Twice(gl.SourceWrapper):
        def generate(self, item, rng):
            yield from list(super().generate(item, rng)) * 2

    for bases in (Same, Twice), (Twice, Same):
        assert flat(gl.Batches(type("Both", bases, {})(Numbers(2)), workers=0)) == [0, 0, 1, 1]
    assert length(type("Child", (Same,), {})(Numbers(2))) == length(Same(Numbers(2))) is not None


def test_a_subclass_of_a_wrapper_with_both_forms_keeps_its_blocks():
    class Both(gl.SourceWrapper):
        def sample(self, item, rng):
            return 1

        def sample_many(self, items, rngs):
            sizes.append(len(items))
            return [1] * len(items)

    sizes = []
    assert flat(gl.Batches(type("Child", (Both,), {})(Numbers(300)), workers=0)) == [1] * 300
    assert sum(sizes) == 300 > len(sizes)
