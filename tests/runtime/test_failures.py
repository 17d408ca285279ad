import ctypes
import functools
import hashlib
import itertools
import os
import sys
import time
import traceback
import warnings

import numpy as np
import pytest
from runtime.user_code import Frozen, Rewords, TwoArguments, explode, holds_the_gil, sleeps
from support import INT, ON_WINDOWS, Does, Draws, Numbers, first_time, flat, frozen, log, logged, workers_of

import genloader as gl
from genloader.runtime import pool


def raising(make, at=(50,)):
    def the_users_function(item):
        if item in at:
            raise make()

    return Does(the_users_function)


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2}, {"workers": 2, "backend": "threads"}])
def test_an_error_keeps_its_type_traceback_and_item_and_its_place_in_the_stream(options):
    seen = []
    with pytest.raises(TwoArguments, match="Does, item 50") as caught:
        seen.extend(gl.Batches(raising(lambda: TwoArguments("a.csv", 3)), 10, **options))
    assert flat(seen) == list(range(50))
    assert (str(caught.value), caught.value.line) == ("a.csv at 3", 3)
    assert "in the_users_function\n    raise make()" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "make", [lambda: Rewords("a.csv"), lambda: FileNotFoundError(2, "gone", "a.wav"), lambda: Frozen(4)]
)
def test_awkward_exceptions_arrive_as_they_were(make):
    with pytest.raises(type(make())) as caught:
        list(gl.Batches(raising(make), workers=1))
    assert str(caught.value) == str(make())


@pytest.mark.parametrize(
    ("make", "workers"),
    [(lambda: ValueError(n for n in ()), 1), (StopIteration, 0), (StopIteration, 1), (SystemExit, 1)],
)
def test_what_cannot_be_raised_as_it_is_becomes_a_worker_error(make, workers):
    with pytest.raises(gl.WorkerError, match=f"Does, item 50 raised {type(make()).__name__}"):
        list(gl.Batches(raising(make), workers=workers))


@pytest.mark.parametrize("method", ["setup", "items", "__setstate__"])
def test_a_source_that_cannot_start_raises_its_own_error(method):
    with pytest.raises(TwoArguments):
        list(gl.Batches(type("Broken", (Numbers,), {method: explode})(), workers=2, on_error="skip"))


def test_lazy_items_that_fail_do_so_after_the_batches_before():
    class Breaks(Numbers):
        def items(self):
            yield from range(40)
            explode()

    seen = []
    with pytest.raises(TwoArguments):
        seen.extend(gl.Batches(Breaks(), 10, workers=1))
    assert flat(seen) == list(range(40))


@pytest.mark.parametrize("workers", [0, 2])
def test_skipping_lists_the_bad_items_keeps_their_earlier_samples_and_warns_once(workers):
    batches = gl.Batches(Draws([2] * 50, bad=range(0, 50, 5)), on_error="skip", max_errors=10, workers=workers)
    with pytest.warns(gl.GenloaderWarning) as warned:
        assert [len(flat(batches)) for _ in range(2)] == [100, 100]
    assert [warning.category for warning in warned].count(gl.GenloaderWarning) == 1
    assert batches.skipped == [(item, f"KeyError: {item}") for item in range(0, 50, 5)]
    assert batches.stats().skipped == 10


@pytest.mark.filterwarnings("ignore::genloader.GenloaderWarning")
def test_skipping_gives_up():
    with pytest.raises(KeyError, match="max_errors=2"):
        list(gl.Batches(raising(KeyError, at=(1, 2, 3)), on_error="skip", max_errors=2, workers=0))
    with pytest.raises(TwoArguments, match="Every item failed"):
        list(gl.Batches(Does(explode), on_error="skip", workers=0))
    endless = type("Endless", (Does,), {"items": lambda self: itertools.count()})(explode)
    with pytest.raises(TwoArguments, match="Every item failed"):
        list(gl.Batches(endless, on_error="skip", steps=3, workers=1))


WIDE = Draws([3000, 1, 0, 900, 20] * 4).pipe(
    gl.Map(lambda a, b, c: (a, b.repeat(300), c), (INT, gl.Field((900,), "float64"), Draws.signature[2]))
)


def digests(batches):
    return [[(*form, hashlib.sha1(data).digest()) for *form, data in batch] for batch in frozen(batches)]


@functools.cache
def undisturbed(shuffle):
    return digests(gl.Batches(WIDE, 100, shuffle=shuffle, workers=0))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.slow
def test_killed_workers_change_no_byte(shuffle, transport):
    seen, kills = [], 0
    with gl.Batches(WIDE, 100, shuffle=shuffle, workers=2, memory_limit=32 << 20) as batches:
        for number, batch in enumerate(batches):
            seen.append(batch)
            if number % 30 == 0:
                for worker in workers_of()[: number % 4 + 1]:
                    worker.kill()
                    kills += 1
    assert kills >= 5
    assert digests(seen) == undisturbed(shuffle)


def test_a_worker_killed_while_it_sends_is_replaced(tmp_path, only_pipes):
    def is_write(call):
        return call is (sys.modules["_winapi"].WriteFile if ON_WINDOWS else os.write)

    class Large(Numbers):
        signature = gl.Field((1 << 20,), "int32")

        def sample(self, item, rng):
            log(tmp_path / "pids", os.getpid())
            if item == 3 and first_time(tmp_path / "once"):
                writes = itertools.count()
                sys.setprofile(lambda _, event, call: is_write(call) and next(writes) == 9 and os.kill(os.getpid(), 9))
            return np.full(1 << 20, item)

    assert [np.unique(batch).tolist() for batch in gl.Batches(Large(6), 1, workers=1)] == [[n] for n in range(6)]
    assert len(set(logged(tmp_path / "pids"))) == 2


ABORT = "(an abort|exit code 3)" if ON_WINDOWS else "SIGABRT"


def crash_at(bad, how):
    def crashes(item):
        if item == bad:
            how()

    return Does(crashes)


@pytest.mark.parametrize(
    ("how", "words"),
    [
        (os.abort, ABORT),
        (lambda: ctypes.c_char.from_address(8).value, "an access violation" if ON_WINDOWS else "SIGSEGV"),
        (lambda: os._exit(3), "exit code 3"),
    ],
)
def test_an_item_that_always_crashes_is_named_with_the_signal(how, words):
    seen = []
    with pytest.raises(gl.WorkerError, match=f"Does, item 57: .*{words}"):
        seen.extend(gl.Batches(crash_at(57, how), 10, workers=2))
    assert flat(seen) == list(range(50))


@pytest.mark.filterwarnings("ignore::genloader.GenloaderWarning")
def test_an_item_that_crashes_is_skipped_alone_and_keeps_its_earlier_samples():
    source = Draws([5] * 20).pipe(gl.Map(lambda a, b, c: os.abort() if a == 70_003 else (a, b, c)))
    batches = gl.Batches(source, on_error="skip", workers=1)
    assert flat(batches) == [i * 10_000 + k for i in range(20) for k in range(3 if i == 7 else 5)]
    assert [item for item, _ in batches.skipped] == [7]


def test_a_crash_in_setup_is_not_retried_for_ever():
    with pytest.raises(gl.WorkerError, match=rf"in setup\(\).*{ABORT}"):
        list(gl.Batches(type("Crashes", (Numbers,), {"setup": lambda self: os.abort()})(), workers=1, on_error="skip"))


@pytest.mark.parametrize(
    ("action", "line"), [(sleeps, r"time.sleep\(1000\)"), (holds_the_gil, "unknown" if ON_WINDOWS else "re.match")]
)
def test_a_timeout_names_the_item_and_the_line(action, line):
    with pytest.raises(gl.WorkerError, match=f"(?s)item 20: .*timeout_s=0.5.*{line}"):
        list(gl.Batches(Does(action), workers=2, timeout_s=0.5))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::genloader.GenloaderWarning")
def test_a_timeout_counts_neither_setup_nor_a_whole_item_nor_the_consumer():
    class Steady(Numbers):
        def setup(self):
            time.sleep(1.2)

        def generate(self, item, rng):
            for k in range(8):
                time.sleep(1000 if (item, k) == (1, 2) else 0.15)
                yield item * 10 + k

    batches = gl.Batches(Steady(2), 8, workers=2, timeout_s=1, on_error="skip")
    assert flat(time.sleep(1.2) or batch for batch in batches) == [*range(8), 10, 11]
    assert [item for item, _ in batches.skipped] == [1]


@pytest.mark.parametrize("backend", ["processes", "threads"])
def test_a_long_wait_warns_with_the_item_and_the_line(backend, monkeypatch, tmp_path):
    monkeypatch.setattr(pool, "WARN_AFTER_S", 0.5)
    shown = []

    def waits_for_the_warning(item):
        while item == 20 and not (tmp_path / "warned").exists():
            time.sleep(0.2)

    def show(message, *_):
        shown.append(str(message))
        if "item 20" in shown[-1]:
            (tmp_path / "warned").touch()

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show
        assert flat(gl.Batches(Does(waits_for_the_warning), workers=1, backend=backend)) == list(range(100))
    assert "in waits_for_the_warning" in shown[-1]


@pytest.mark.filterwarnings("ignore::genloader.GenloaderWarning")
@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("second", [gl.Failed(ValueError("cut")), "no number", 0])
@pytest.mark.parametrize("wrapping", ["bare", "counted", "piped", "wrapped", "cached"])
def test_a_failed_items_generator_is_closed_before_another_begins(wrapping, second, on_error, tmp_path):
    """It may hold a lock that the next needs, and the error's traceback would keep it alive."""

    class Holds(Numbers):
        def count(self, item):
            return 1 if wrapping == "counted" else None

        def generate(self, item, rng):
            log(tmp_path / "log", "open")
            try:
                yield 1
                if not item:
                    yield second
            finally:
                log(tmp_path / "log", "closed")

    class Passes(gl.SourceWrapper):
        def generate(self, item, rng):
            yield from super().generate(item, rng)

    source = Holds(2) if wrapping in ("bare", "counted") else Holds(2).pipe(gl.Map(lambda n: 1 // int(n)))
    source = Passes(source) if wrapping == "wrapped" else source
    source = gl.cache(source, tmp_path / "cache") if wrapping == "cached" else source
    kept = None
    try:
        list(gl.Batches(source, workers=0, on_error=on_error))
    except (ValueError, gl.SignatureError, ZeroDivisionError) as error:
        kept = error
    assert logged(tmp_path / "log") == ["open", "closed"] * (1 if kept else 2)


def test_the_users_variables_stay_for_a_debugger():
    with pytest.raises(KeyError) as caught:
        list(gl.Batches(raising(KeyError), workers=0))
    assert caught.traceback[-1].locals["item"] == 50
