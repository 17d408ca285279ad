import contextlib
import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from random_cases import random_case
from support import Does, Draws, Numbers, Single, flat, frozen, log, logged

import genloader as gl

PIPES = {
    "jitter": (gl.Map(lambda a, b, c, rng: (a, b + rng.random(), c)), lambda ids: ids),
    "twice": (gl.FlatMap(lambda a, b, c: [(a, b, c), (a, -b, c)]), lambda ids: [n for n in ids for _ in range(2)]),
    "even": (gl.Filter(lambda a, b, c: a % 2 == 0), lambda ids: [n for n in ids if n % 2 == 0]),
}


@st.composite
def cases(draw):
    """A source, the ids that the plain nested loop gives, and options."""
    counts = draw(st.lists(st.sampled_from([0, 1, 1, 2, 3, 8, 70, 300]), min_size=1, max_size=40))
    bad = draw(st.sets(st.integers(1, 40), max_size=3)) if draw(st.booleans()) else set()
    if is_single := draw(st.booleans()):
        counts = [int(item not in bad) for item in range(len(counts))]
    source = (Single if is_single else Draws)(counts, draw(st.booleans()), draw(st.booleans()), bad)
    ids = [item * 10_000 + k for item, count in enumerate(counts) for k in range(count)]
    for name in draw(st.lists(st.sampled_from(sorted(PIPES)), max_size=2)):
        source, ids = source.pipe(PIPES[name][0]), PIPES[name][1](ids)
    options = {
        "batch_size": draw(st.sampled_from([1, 3, 8, 50])),
        "shuffle": draw(st.booleans()),
        "shuffle_buffer": draw(st.sampled_from([None, 1, 5, 64, 100])),
        "seed": draw(st.integers(0, 2**64 - 1)),
        "drop_remainder": draw(st.booleans()),
        "buckets": draw(st.sampled_from([None, None, [3], [1, 6]])),
        "steps": draw(st.sampled_from([None, None, 1, 7, 40])),
        "on_error": "skip" if bad else "raise",
    }
    assume(len(ids) >= (options["batch_size"] * 3 if options["drop_remainder"] else 1))
    assume((options["steps"] or 0) * options["batch_size"] <= 100 * len(ids))  # more rounds an epoch only cost time
    return source, ids, options


def check(case, stop, elsewhere):
    source, ids, options = case
    reference = gl.Batches(source, workers=0, **options)
    first, states = list(reference), [reference.state_dict()]
    second = [states.append(reference.state_dict()) or batch for batch in reference]
    whole = [first, second, list(reference)]
    if not options["steps"] and not options["drop_remainder"]:
        assert all(sorted(flat(epoch)) == sorted(ids) for epoch in whole)
    if not options["shuffle"] and not options["buckets"]:
        run = flat(itertools.chain(*whole)) if options["steps"] else flat(whole[1])
        assert run == list(itertools.islice(itertools.cycle(ids), len(run)))
    stop %= len(whole[1]) + 1
    reference.set_epoch(1)
    head = list(itertools.islice(reference, stop))
    state = json.loads(json.dumps(reference.state_dict()))
    assert (state["epoch"], state["batch"]) == (1, stop)
    if options["steps"]:  # set_epoch() may spell a place differently, so the state that reading gave must resume too
        reference.load_state_dict(states[stop])
        assert frozen(reference) == frozen(whole[1][stop:])
    else:
        assert state == states[stop]
    with gl.Batches(source, **options, **elsewhere) as other:
        assert frozen(other) == frozen(whole[0])
        assert frozen(itertools.islice(other, stop)) == frozen(head)
        assert other.state_dict() == states[stop]
        other.load_state_dict(state)
        assert frozen([*head, *other]) == frozen(whole[1])
        assert frozen(other) == frozen(whole[2])


SEEDED = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
SEEDED["phases"] = [Phase.generate]  # shrinking would take the time limit for a failure, and go on without one


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::genloader.GenloaderWarning")
@settings(max_examples=80, **SEEDED)
@given(cases(), st.integers(0, 1000), st.sampled_from([20_000, 1 << 30]))
def test_head_and_resumed_tail_make_the_whole(case, stop, memory_limit):
    check(case, stop, {"workers": 0, "memory_limit": memory_limit})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::genloader.GenloaderWarning")
@settings(max_examples=15, **SEEDED)
@given(cases(), st.integers(0, 1000), st.integers(1, 3), st.sampled_from([20_000, 1 << 30]))
def test_the_same_holds_on_worker_processes(case, stop, workers, memory_limit):
    check(case, stop, {"workers": workers, "memory_limit": memory_limit})


@pytest.mark.filterwarnings("ignore::genloader.GenloaderWarning")
@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 15)) for seed in range(60)])
def test_all_options_together_give_the_same_data_and_resume(seed):
    source, options = random_case(random.Random(seed))
    reference, whole, states = gl.Batches(source, workers=0, **options), [], []
    for _ in range(2):
        whole.append([states.append(reference.state_dict()) or frozen([batch]) for batch in reference])
    with contextlib.suppress(TypeError):
        assert len(whole[0]) == len(whole[1]) == len(reference)
    elsewhere = {"workers": 2} if seed % 15 == 0 else {"workers": 0, "memory_limit": 400_000}
    with gl.Batches(source, **options, **elsewhere) as other:
        assert [states[at] == other.state_dict() and frozen([batch]) for at, batch in enumerate(other)] == whole[0]
        for at, state in list(enumerate(states))[:: len(states) // 20 + 1]:
            other.load_state_dict(json.loads(json.dumps(state)))
            rest = [*whole[0], *whole[1]][at + 1 : len(whole[0]) if at < len(whole[0]) else None]
            assert [frozen([batch]) for batch in itertools.islice(other, 8)] == rest[:8]
        other.set_epoch(0)
        other.set_epoch(1)
        assert [frozen([batch]) for batch in itertools.islice(other, 8)] == whole[1][:8]


def test_a_state_taken_after_an_epoch_resumes_at_the_next():
    first, second = (gl.Batches(Numbers(), shuffle=True, workers=0) for _ in range(2))
    list(first)
    second.load_state_dict(first.state_dict())
    assert flat(second) == flat(first)


@pytest.mark.parametrize("shuffle", [False, True])
def test_resuming_late_does_not_recompute_earlier_items(tmp_path, shuffle):
    options = {"shuffle": shuffle, "batch_size": 1000}
    batches = gl.Batches(Does(abs, 1_000_000), workers=0, **options)
    next(iter(batches))
    state = batches.state_dict()
    state["batch"], state["cursor"]["position"] = 998, 998_000
    with gl.Batches(Does(lambda item: log(tmp_path / "log", item), 1_000_000), workers=2, **options) as resumed:
        resumed.load_state_dict(state)
        assert len(flat(resumed)) == 2000
    assert len(logged(tmp_path / "log")) < 20_000
    assert len(json.dumps(state)) < 1000


def test_set_epoch_with_steps_seeks_without_computing():
    seen = []
    batches = gl.Batches(Does(seen.append, 1000), 10, steps=7, workers=0)
    batches.set_epoch(1_000_001)
    assert flat(batches) == list(range(70, 140))
    assert len(seen) < 1000


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (Numbers(), {"seed": 1}, "seed was 0, and is 1"),
        (Numbers(), {"batch_size": 8}, "batch_size was 32, and is 8"),
        (Numbers(99), {}, "number of items was 100, and is 99"),
        (Does(abs), {}, "source was 'Numbers', and is 'Does'"),
        (Numbers().pipe(gl.Map(abs)), {}, "transforms"),
        (type("Numbers", (Numbers,), {"items": lambda self: range(1, 101)})(), {}, "checksum of items"),
    ],
)
def test_a_state_from_another_loader_is_refused(source, options, words):
    with pytest.raises(ValueError, match=words):
        gl.Batches(source, **options).load_state_dict(gl.Batches(Numbers()).state_dict())


@pytest.mark.parametrize(
    ("change", "words"), [({"version": 2}, "version 2"), ({"cursor": {}}, "damaged"), ({"epoch": -1}, "damaged")]
)
def test_a_damaged_or_newer_state_is_refused(change, words):
    batches = gl.Batches(Numbers())
    with pytest.raises(ValueError, match=words):
        batches.load_state_dict(batches.state_dict() | change)


def test_version_1_states_still_resume():
    for stored in json.loads((Path(__file__).parent / "state_v1.json").read_text()):
        batches = gl.Batches(Draws([5, 0, 30, 2, 11] * 4, stored["lazy"]), workers=0, **stored["options"])
        batches.load_state_dict(stored["state"])
        tail = list(batches)
        assert flat(tail) == stored["ids"]
        np.testing.assert_array_equal(tail[0][1][0], stored["draws"])
