"""Nothing that a loader has started outlives its use, and nothing swells past the memory limit."""

import contextlib
import subprocess
import sys

import numpy as np
import psutil
import pytest
from support import Does, Numbers, eventually, flat, is_running, log, logged, peak_below, start_script, workers_of

import genloader as gl

MB = 1 << 20
SLEEP = [sys.executable, "-c", "import time; time.sleep(60)"]


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return eventually(lambda: not is_running(psutil.Process(int(pid))))
    return True


def test_the_workers_end_when_a_pass_fails(no_collections):
    batches = gl.Batches(Does(lambda item: 1 / (50 - item)), workers=1)
    with pytest.raises(ZeroDivisionError):
        flat(batches)
    assert workers_of() == []


@pytest.mark.parametrize("is_stuck", [False, True])
def test_a_program_that_an_item_started_ends_with_its_worker(is_stuck, tmp_path):
    def start(item):
        log(tmp_path / "pid", (program := subprocess.Popen(SLEEP)).pid)
        if is_stuck:
            program.wait()

    with contextlib.suppress(gl.WorkerError), gl.Batches(Does(start, 1), workers=1, timeout_s=1) as batches:
        flat(batches)
    assert has_ended(logged(tmp_path / "pid")[0])


def test_a_program_that_an_item_started_ends_when_the_users_process_is_killed(tmp_path):
    code = f"""
        import subprocess, genloader as gl
        from support import Does, log
        def start(item):
            log("pid", subprocess.Popen({SLEEP}).pid)
            sum(range(10**12))  # which holds the GIL
        list(gl.Batches(Does(start), workers=1))
    """
    with start_script(tmp_path, code) as process:
        assert eventually(lambda: logged(tmp_path / "pid"), 60)
        process.kill()
    assert has_ended(logged(tmp_path / "pid")[0])


def long_values(kind, count):
    if kind == "string":
        return Numbers(count).pipe(gl.FlatMap(lambda n: (b"%d" % k * MB for k in range(4)), gl.Field((), "string")))
    step = gl.FlatMap(lambda n: (np.ones(MB, "uint8") for _ in range(4)), gl.Field((None,), "uint8"))
    return Numbers(count).pipe(step)


@pytest.mark.parametrize("kind", ["string", "free axis"])
def test_a_batch_past_the_limit_is_refused_before_all_of_it_is_read(kind):
    with peak_below(24 * MB), pytest.raises(ValueError, match="memory_limit"):
        flat(gl.Batches(long_values(kind, 32), 128, workers=0, memory_limit=8 * MB))


@pytest.mark.parametrize("kind", ["string", "free axis"])
@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2, "backend": "threads"}], ids=["inline", "threads"])
def test_a_shuffle_holds_one_buffer(kind, options):
    batches = gl.Batches(long_values(kind, 96), 2, shuffle=True, shuffle_buffer=128, memory_limit=16 * MB, **options)
    with batches, peak_below((128 + 16 + 32 + 8) * MB):  # with a sample for each of the 32 open items
        assert sum(map(len, batches)) == 384
