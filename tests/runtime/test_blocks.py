"""Block steps keep every promise that single steps do."""

import functools
import os
import random
import time

import numpy as np
import pytest
from support import INT, Numbers, epochs, first_time, flat, frozen, log, logged, peak_below

import genloader as gl
from genloader.sources import Arrays
from genloader.transforms import Window

FLOAT = gl.Field((), "float64")
PAIR = INT, FLOAT


class Single(Numbers):
    signature = PAIR

    def sample(self, item, rng):
        return item, rng.random()


class Many(gl.Source):
    signature, items, __init__ = PAIR, Numbers.items, Numbers.__init__

    def sample_many(self, items, rngs):
        return np.array(items), [rng.random() for rng in rngs]


class Bursts(Single):
    def generate(self, item, rng):
        for k in range(item * 37 % 150):
            yield item * 1000 + k, rng.random() + np.random.rand()


def jitter(n, x, rng):
    return n, x + rng.random()


def jitter_many(n, x, rngs):
    return n, x + [rng.random() for rng in rngs]


def with_globals(n, x):
    return n, x * np.random.normal() + random.random() if n % 3 else x


def copies(n, x):
    for k in range(n % 4):
        yield n * 10 + k, x + np.random.rand()


def company(n, x):
    """Shows which rows shared the call."""
    return n, x + n.sum() + len(n) / 1000


COMPANY = gl.Map(company, vectorized=True)
STEPS = {
    "globals": gl.Map(with_globals),
    "rng": gl.Map(jitter),
    "filter": gl.Filter(lambda n, x: random.random() < 0.8),
    "copies": gl.FlatMap(copies),
    "globals by rng": gl.Map(lambda n, x, rng: (n, x * rng.normal())),
    "rng by rng": gl.Map(jitter),
    "filter by rng": gl.Filter(lambda n, x, rng: rng.random() < 0.8),
    "copies by rng": gl.FlatMap(lambda n, x, rng: [(n * 10 + k, x + rng.random()) for k in range(n % 4)]),
}


@pytest.mark.parametrize("seed", range(40))
def test_block_steps_give_the_data_of_single_ones_in_any_pipe(seed):
    draw = random.Random(seed)
    names = [*draw.choices([*STEPS, "block"], k=draw.randint(0, 4)), "block"]
    draw.shuffle(names)
    # A step that draws from np.random gets other numbers after a block step, so there it draws from `rng`.
    names[names.index("block") :] = [
        name if name == "block" else f"{name} by rng" for name in names[names.index("block") :]
    ]
    roots = draw.choice([(Single(70), Many(70)), (Single(70),) * 2, (Bursts(4),) * 2])
    cut, is_mixed = draw.randint(0, len(names)), draw.random() < 0.4

    def build(root, block):
        steps = [STEPS.get(name, block) for name in names]
        inner = root.pipe(*steps[:cut])
        return (gl.mix([inner, Single(9)]) if is_mixed else gl.SourceWrapper(inner)).pipe(*steps[cut:])

    options = {"batch_size": 7, "shuffle": draw.random() < 0.5, "count": 2}
    expected = epochs(build(roots[0], gl.Map(jitter)), workers=0, **options)
    assert (
        epochs(build(roots[1], gl.Map(jitter_many, vectorized=True)), workers=0 if seed % 8 else 2, **options)
        == expected
    )


class Lazy(Single):
    def items(self):
        return (time.sleep(0.03 * (item % 30 == 5)) or item for item in range(self.n))


SOURCES = {
    "items": Single(150),
    "lazy": Lazy(90),
    "filtered": Single(150).pipe(gl.Filter(lambda n, x: n % 5)),
    "bursts": Bursts(6).pipe(gl.Map(jitter)),
    "mix": gl.mix([Many(80).pipe(COMPANY), Single(30)]),
}


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize(
    "options",
    [pytest.param({}, marks=pytest.mark.slow), {"shuffle": True, "shuffle_buffer": 50, "shard": (1, 2), "steps": 7}],
)
def test_which_rows_share_a_call_depends_on_no_worker_limit_or_resume(name, options):
    source, options = SOURCES[name].pipe(COMPANY), {"batch_size": 10, **options}
    whole = epochs(source, workers=0, count=2, **options)
    if name != "bursts":  # which draws from np.random
        assert epochs(source, workers=3, backend="threads", count=2, **options) == whole
    assert epochs(source, workers=2, memory_limit=1000, count=2, **options) == whole
    first, second = gl.Batches(source, workers=0, **options), gl.Batches(source, workers=0, **options)
    for done, _ in enumerate(first, 1):
        if done % 3 == 1:
            second.load_state_dict(first.state_dict())
            assert frozen(second) == whole[0][done:]
    second.set_epoch(1)
    assert frozen(second) == whole[1]


@pytest.mark.parametrize("source", [Many(70), Bursts(5)])
def test_which_rows_share_a_call_does_not_depend_on_what_a_cache_has(source, tmp_path):
    cached = gl.cache(source.pipe(COMPANY), tmp_path, freeze=True).pipe(COMPANY)
    cold = epochs(cached, 8, workers=0)
    assert epochs(cached, 8, workers=0) == cold
    for entry in sorted(path for path in tmp_path.rglob("*") if path.is_file())[::3]:
        entry.unlink()
    assert epochs(cached, 8, workers=0) == cold


def test_blocks_are_large_and_have_the_samples_structure():
    seen = []

    def look(sample, rngs):
        seen.append((sample, len(rngs), rngs[0] is rngs[-1]))
        return sample

    ragged = Arrays({"text": ["a", "bb", "c"], "free": [np.arange(n + 1) for n in range(3)], "x": np.ones((3, 2))})
    (batch,) = gl.Batches(ragged.pipe(gl.Map(look, vectorized=True)), workers=0)
    ((block, size, is_shared),) = seen
    assert (block["text"].tolist(), block["x"].shape, size, is_shared) == (["a", "bb", "c"], (3, 2), 3, False)
    assert type(block["free"]) is list
    assert [row.tolist() for row in block["free"]] == [[0], [0, 1], [0, 1, 2]]
    assert batch["free"].tolist() == [[0, 0, 0], [0, 1, 0], [0, 1, 2]]
    seen.clear()
    list(
        gl.Batches(Arrays(np.ones((1, 100))).pipe(Window(3, 1), gl.Map(look, vectorized=True), gl.Map(abs)), workers=0)
    )
    assert [entry[1:] for entry in seen] == [(64, True), (34, True)]


def test_a_vectorized_map_takes_a_field_and_batches():
    double = gl.Map(lambda x: x * 2, field=1, vectorized=True)
    ((n, x),) = gl.Batches(Arrays(np.arange(3), np.arange(3)).pipe(double), batch_transforms=[double], workers=0)
    assert (n.tolist(), x.tolist()) == ([0, 1, 2], [0, 4, 8])
    with pytest.raises(TypeError, match="rngs="):
        gl.Map(jitter, vectorized=True)


def test_the_last_class_to_write_either_form_decides():
    class Negated(Arrays):
        def sample(self, item, rng):
            return -super().sample(item, rng)

    class Both(Numbers):
        def sample_many(self, numbers, generators):
            return np.negative(numbers)

    class Shifted(gl.transforms.Normalize):
        def apply(self, sample, rng):
            return super().apply(sample, rng) + 1

    class Pairs(Arrays):
        def items(self):
            return [np.int64(2), 1]

    values = np.arange(3)
    found = [Negated(values), Both(3), Arrays(values).pipe(Shifted()), Pairs(values)]
    assert [flat(gl.Batches(one, workers=0)) for one in found] == [
        [0, -1, -2],
        [0, -1, -2],
        [1, 2, 3],
        [2, 1],
    ]
    assert Many().sample(5, gl.Rng()) == Single().sample(5, gl.Rng())


def test_a_wrapper_may_work_in_blocks_or_wrap_them():
    class InBlocks(gl.SourceWrapper):
        def sample_many(self, items, rngs):
            n, x = super().sample_many(items, rngs)
            return -n, x

    class Singly(gl.SourceWrapper):
        def sample(self, item, rng):
            n, x = super().sample(item, rng)
            return -n, x

    found = [epochs(wrapper(source), workers=0) for wrapper in (InBlocks, Singly) for source in (Single(), Many())]
    assert found == [found[-1]] * 4
    assert flat(gl.Batches(InBlocks(Many(3)), workers=0)) == [0, -1, -2]


def failing(action, n, x):
    x += 1  # in place, which a second try must not see
    if 41 in n:
        action()
    return n, x


def refuse():
    raise KeyError("refused")


@pytest.mark.filterwarnings("ignore::genloader.GenloaderWarning")
@pytest.mark.parametrize(
    ("action", "error", "options"),
    [
        (refuse, KeyError, {"workers": 0}),
        (os.abort, gl.WorkerError, {"workers": 1}),
        (functools.partial(time.sleep, 1000), gl.WorkerError, {"workers": 1, "timeout_s": 0.5}),
    ],
)
@pytest.mark.slow
def test_a_failed_call_names_its_item_and_loses_no_other(action, error, options):
    source, seen = Many().pipe(gl.Map(functools.partial(failing, action), vectorized=True)), []
    with gl.Batches(source, 10, **options) as batches, pytest.raises(error, match="item 41"):
        seen.extend(batches)
    assert flat(seen) == list(range(40))
    others = Single().pipe(gl.Map(lambda n, x: (n, x + 1)), gl.Filter(lambda n, x: n != 41))
    with gl.Batches(source, 10, on_error="skip", **options) as batches:
        assert [frozen(batches)] == epochs(others, 10, workers=0)
        assert [item for item, _ in batches.skipped] == [41]


def test_a_worker_killed_in_a_call_changes_no_byte(tmp_path):
    def killed_once(n, x):
        if 41 in n and first_time(tmp_path / "killed"):
            os.kill(os.getpid(), 9)
        return company(n, x)

    assert epochs(Many().pipe(gl.Map(killed_once, vectorized=True)), workers=1) == epochs(
        Many().pipe(COMPANY), workers=0
    )


@pytest.mark.slow
@pytest.mark.parametrize("source", [Many(40), Many(1).pipe(gl.FlatMap(lambda n, x: [(n, x)] * 40))])
def test_the_timeout_is_for_each_sample(source):
    slow = gl.Map(lambda n, x: time.sleep(0.03 * len(n)) or company(n, x), vectorized=True)
    singly = gl.Map(lambda n, x: time.sleep(0.02) or (n, x))
    assert epochs(source.pipe(singly, slow), workers=1, timeout_s=0.4) == epochs(source.pipe(COMPANY), workers=0)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_code_that_fails_only_for_several_rows_is_an_error(on_error):
    first_only = gl.Map(lambda n, x: (n[:1], x[:1]), vectorized=True)
    with pytest.raises(gl.SignatureError, match=r"items \[0, 1.*has 1 rows in a block of 32"):
        list(gl.Batches(Many().pipe(first_only), workers=0, on_error=on_error))


@pytest.mark.filterwarnings("ignore::genloader.GenloaderWarning")
def test_a_single_step_that_fails_has_no_item_computed_twice(tmp_path):
    def load(n):
        log(tmp_path / "calls", n)
        return 1 / int(n % 10) and n

    source = Arrays(np.arange(100)).pipe(gl.Map(load), gl.transforms.Normalize())
    assert len(flat(gl.Batches(source, workers=0, on_error="skip"))) == 90
    assert logged(tmp_path / "calls") == list(map(str, range(100)))


@pytest.mark.filterwarnings("ignore::genloader.GenloaderWarning")
def test_the_windows_before_a_faulty_one_arrive():
    source = Arrays(["ACGT" * 50 + "N" + "ACGT", "ACGT"]).pipe(Window(4), gl.transforms.OneHot("ACGT", length=4))
    batches = gl.Batches(source, 100, workers=0, on_error="skip")
    assert [len(batch) for batch in batches] == [51]
    assert "'N' at position 0" in batches.skipped[0].reason


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2, "memory_limit": 4000}])
def test_blocks_from_one_item_are_cut_and_resumed_anywhere(options):
    class InBlocks(Numbers):
        def generate(self, item, rng):
            return iter(range(item * 1000, item * 1000 + 300))

        def count(self, item):
            return 300

    class Blocked(InBlocks):
        def generate(self, item, rng):
            yield item * 1000
            yield from map(gl.Block, np.split(np.arange(item * 1000 + 1, item * 1000 + 300), [0, 7, 250]))

    (whole,) = epochs(InBlocks(3), 64, shuffle=True, shuffle_buffer=100, workers=0)
    first, second = (gl.Batches(Blocked(3), 64, shuffle=True, shuffle_buffer=100, **options) for _ in range(2))
    assert len(first) == len(second) == len(whole)
    for done, batch in enumerate(first, 1):
        second.load_state_dict(first.state_dict())
        assert frozen([batch, *second]) == whole[done - 1 :]


@pytest.mark.filterwarnings("ignore::genloader.GenloaderWarning")
def test_the_steps_before_a_failed_call_are_not_run_again():
    class Changes(Numbers):
        signature = INT, gl.Field((), "string")

        def items(self):
            return ({"n": n, "label": "zebra" if n == 12 else "cat"} for n in range(20))

        def sample(self, item, rng):
            return item.pop("n"), item["label"]

    batches = gl.Batches(Changes().pipe(gl.transforms.OneHot(["cat", "dog"], field=1)), workers=0, on_error="skip")
    assert flat(batches) == [n for n in range(20) if n != 12]


@pytest.mark.filterwarnings("ignore::genloader.GenloaderWarning")
def test_a_slow_call_beside_a_skipped_item_keeps_its_rows():
    source = Single(20).pipe(gl.Map(lambda n, x: refuse() if n == 3 else (n, x)))
    slow = gl.Map(lambda n, x: time.sleep(0.04 * len(n)) or company(n, x), vectorized=True)
    timed = epochs(source.pipe(slow), workers=1, timeout_s=0.4, on_error="skip")
    assert timed == epochs(source.pipe(COMPANY), workers=0, on_error="skip")


class Tables(Numbers):
    signature = PAIR

    def generate(self, item, rng):
        yield gl.Block((np.arange(3) + 10 * item, np.ones(3)))


def test_a_wrapper_gets_the_samples_of_a_block_one_by_one():
    class Negated(gl.SourceWrapper):
        def generate(self, item, rng):
            for n, x in super().generate(item, rng):
                yield -int(n), x

    assert flat(gl.Batches(Negated(Tables(2)), workers=0)) == [0, -1, -2, -10, -11, -12]


def test_a_step_may_yield_blocks():
    repeated = gl.FlatMap(lambda n: [gl.Block([n] * 2), -1])
    assert flat(gl.Batches(Numbers(2).pipe(repeated, gl.Map(lambda n: 2 * n)), workers=0)) == [0, 0, -2, 2, 2, -2]


def test_a_block_is_checked_against_the_signature():
    source = Tables(1)
    source.signature = INT, INT
    with pytest.raises(gl.SignatureError, match=r"Tables, item 0: sample\[1\] is declared as a block of"):
        list(gl.Batches(source, workers=0))


def test_a_subclass_of_a_built_in_that_yields_blocks_gets_single_samples():
    class Sums(Window):
        def output_signature(self, signature):
            super().output_signature(signature)
            return INT

        def generate(self, sample, rng):
            return (window.sum() for window in super().generate(sample, rng))

    assert flat(gl.Batches(Arrays(np.arange(6)[None]).pipe(Sums(2)), workers=0)) == [1, 5, 9]


def test_draws_from_np_random_differ_on_the_two_sides_of_a_block_step():
    before = gl.Map(lambda n, x: (n, np.random.rand()))
    after = gl.Map(lambda n, x: (n, x - np.random.rand()))
    ((_, differences),) = gl.Batches(
        Single(9).pipe(before, gl.Map(lambda *row: row, vectorized=True), after), workers=0
    )
    assert differences.all()


def test_single_steps_in_and_after_a_mix_go_item_by_item():
    order = []
    inner, outer = (gl.Map(lambda n, name=name: order.append(name) or n) for name in "io")
    list(gl.Batches(gl.mix([Arrays(np.arange(40)).pipe(inner)]).pipe(outer), workers=0))
    assert order == list("io" * 40)


def test_steps_that_share_a_plain_generator_take_turns_with_it():
    flips = gl.transforms.RandomFlip(), gl.transforms.RandomFlip("vertical")
    series = Arrays(np.arange(200).reshape(1, 100, 2))
    in_blocks, singly = series.pipe(Window(2), *flips), series.pipe(Window(2), gl.Map(np.copy), *flips)
    np.testing.assert_array_equal(*(list(pipe.generate(0, np.random.default_rng(0))) for pipe in (in_blocks, singly)))


@pytest.mark.parametrize("wrap", [lambda source, folder: gl.mix([source.pipe(gl.transforms.Normalize())]), gl.cache])
@pytest.mark.slow
def test_rows_that_turn_out_large_keep_to_the_memory_limit(wrap, tmp_path):
    grows = gl.Map(lambda n: np.zeros(1 << 18 if n > 500 else 1, "float32"), gl.Field((None,), "float32"))
    batches = gl.Batches(wrap(Numbers(600).pipe(grows), tmp_path), 1, workers=0, memory_limit=16 << 20)
    with batches, peak_below(32 << 20):
        assert [sum(1 for _ in batches) for _ in range(2)] == [600, 600]


@pytest.mark.filterwarnings("ignore::genloader.GenloaderWarning")
def test_text_that_cannot_be_encoded_loses_only_its_item():
    assert flat(gl.Batches(Arrays(["a"] * 40 + ["\ud800", "b"]), workers=0, on_error="skip")) == [b"a"] * 40 + [b"b"]


def test_an_item_that_kills_is_tried_three_times_wherever_it_lies(tmp_path):
    source = Numbers().pipe(gl.Map(lambda n: n if n != 50 else log(tmp_path / "tries", n) or os._exit(1)))
    with pytest.raises(gl.WorkerError, match="item 50"):
        list(gl.Batches(source, workers=1))
    assert len(logged(tmp_path / "tries")) == 3


def test_a_block_method_that_overrides_a_built_ins_wins_on_every_route():
    class Shifted(Arrays):
        def sample_many(self, items, rngs):
            return super().sample_many(items, rngs) + 10

    class Passes(gl.SourceWrapper):
        def generate(self, item, rng):
            yield from super().generate(item, rng)

    class Halves(gl.transforms.Normalize):
        def apply_many(self, samples, rngs):
            return samples / 2

    source = Shifted(np.float32([0, 2]))
    for route in source, Passes(source), Passes(gl.mix([source])):
        assert flat(gl.Batches(route, workers=0)) == [10, 12]
    assert flat(gl.Batches(source, workers=0, batch_transforms=[Halves(0, 1)])) == [5, 6]


@pytest.mark.filterwarnings("error")
def test_a_vectorized_map_that_another_step_calls_gets_blocks():
    class Calls(gl.Transform):
        def __init__(self, step):
            self.step = step

        def output_signature(self, signature):
            return self.step.output_signature(signature)

        def apply(self, sample, rng):
            return self.step.apply(sample, rng)

    source = Arrays(np.arange(12).reshape(3, 2, 2))
    step = gl.Map(lambda block, rngs: block[:, ::-1] + rngs[-1].integers(1, 2), vectorized=True)
    expected = epochs(source.pipe(step), workers=0)
    for options in {"workers": 0}, {"workers": 2, "backend": "threads"}:
        assert epochs(source.pipe(Calls(step)), count=3, **options) == expected * 3
    assert epochs(source, workers=0, batch_transforms=[Calls(step)]) == expected
    with pytest.raises(TypeError, match="must see the signature first"):
        gl.Map(abs, vectorized=True).apply(1, gl.Rng())
    with pytest.raises(NotImplementedError, match=r"Call its apply_many\(\)"):
        type("Only", (gl.Transform,), {"apply_many": lambda self, samples, rngs: samples})().apply(1, gl.Rng())


def test_a_vectorized_function_whose_rng_would_stay_none_is_refused():
    with pytest.raises(TypeError, match="gets rngs="):
        gl.Map(lambda x, rng=None: x, vectorized=True)


def test_a_map_that_is_made_vectorized_later_is_refused_too():
    step = gl.Map(lambda x, rng=None: x)
    step.vectorized = True
    with pytest.raises(TypeError, match="gets rngs="):
        step.output_signature(gl.Field((), "int64"))


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_list_of_samples_is_no_block_even_if_it_is_square(size):
    class Listed(Many):
        def sample_many(self, items, rngs):
            return [(item, 100 + item) for item in items]

    with pytest.raises(gl.SignatureError, match="got a list of samples"):
        list(gl.Batches(Listed(size), workers=0))


@pytest.mark.parametrize("gather", [tuple, lambda columns: list(map(np.array, columns))])
def test_a_tuple_of_columns_is_a_block_and_so_is_a_list_of_arrays(gather):
    class Zipped(Many):
        def sample_many(self, items, rngs):
            return gather(zip(*[(item, 100 + item) for item in items]))

    assert flat(gl.Batches(Zipped(34), workers=0)) == list(range(34))


def test_masked_rows_in_a_list_are_refused():
    step = gl.Map(lambda block: [np.ma.masked_equal(row, 3) for row in block], vectorized=True)
    with pytest.raises(gl.SignatureError, match=r"item 1.*mask would be lost"):
        list(gl.Batches(Arrays(np.arange(8.0).reshape(4, 2)).pipe(step), workers=0))
