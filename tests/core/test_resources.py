"""Loose guards against hangs, leaks and copies."""

import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import warnings

import joblib
import nbclient
import nbformat
import numpy as np
import psutil
import pytest
from support import INT, Does, Numbers, eventually, flat, is_running, log, logged, run_script, start_script, workers_of

import genloader as gl

MB = 1 << 20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory figures")


def memory():
    """Of this process and its workers, with shared pages counted once."""
    return sum(process.memory_full_info().pss for process in [psutil.Process(), *workers_of()])


class Megabytes(Numbers):
    signature = gl.Field((MB,), "uint8")

    def sample(self, item, rng):
        return np.full(MB, item % 256, np.uint8)


def test_reading_ahead_is_bounded_behind_a_slow_consumer(tmp_path):
    with gl.Batches(Does(lambda item: log(tmp_path / "log", item), 10**9), 4, workers=2) as batches:
        running = iter(batches)
        next(running)
        time.sleep(1.5)
        ahead = len(logged(tmp_path / "log"))
        time.sleep(0.5)
        assert ahead == len(logged(tmp_path / "log")) < 5000


@on_linux
@pytest.mark.parametrize("shuffle", [False, True])
def test_memory_stays_within_the_limit_whatever_an_item_yields(shuffle, transport):
    class Floods(Megabytes):
        def generate(self, item, rng):
            return itertools.repeat(np.ones(MB, np.uint8), 10**6)

    gc.collect()
    before, peak = memory(), 0
    with gl.Batches(Floods(50), 4, shuffle=shuffle, workers=2, memory_limit=64 * MB) as batches:
        for number, _ in zip(range(200), batches):
            if number % 40 == 0:
                time.sleep(0.2)
                peak = max(peak, memory())
    assert peak - before < (64 + 64 * shuffle + 2 * 90) * MB


def test_a_padded_batch_past_the_limit_is_refused():
    source = Numbers().pipe(gl.Map(lambda n: np.zeros(MB if n == 5 else 1, np.uint8), gl.Field((None,), "uint8")))
    with pytest.raises(ValueError, match=r"33,554,432 bytes, more than the memory_limit"):
        list(gl.Batches(source, 32, workers=1, memory_limit=8 * MB))


@on_linux
@pytest.mark.parametrize("kind", ["array", "strided", "memmap"])
def test_a_large_array_is_shared_and_not_copied_for_each_worker(kind, tmp_path):
    data = (
        np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "int32", (200, MB // 4))
        if kind == "memmap"
        else np.empty((200, MB // 4), "int32")
    )
    data[:] = np.arange(200)[:, None]
    data = data if kind == "array" else data[1:, 1:]
    with gl.Batches(gl.sources.Arrays(data).pipe(gl.Map(np.max, INT)), workers=2) as batches:
        assert flat(batches) == flat(batches) == data[:, 0].tolist()
        anonymous = [sum(part.anonymous for part in worker.memory_maps()) for worker in workers_of()[-2:]]
    assert max(anonymous) < 100 * MB


@on_linux
def test_a_million_items_do_not_grow_a_worker():
    class Named(Numbers):
        def items(self):
            return [f"recordings/{n}.wav" for n in range(self.n)]

        def sample(self, item, rng):
            return psutil.Process().memory_info().rss if item.endswith("0.wav") else 0

    few, many = (
        max(flat(itertools.islice(gl.Batches(Named(n), 1000, shuffle=True, workers=1), 20))) for n in (1000, 10**6)
    )
    assert many - few < 50 * MB


def test_a_worker_that_grows_keeps_its_state():
    class Hoards(Numbers):
        def setup(self):
            self.hoard = [np.ones(250 * MB, np.uint8)]

        def sample(self, item, rng):
            if item == 50 and len(self.hoard) == 1:
                self.hoard.append(np.ones(500 * MB, np.uint8))
            return os.getpid()

    with warnings.catch_warnings(action="error"), gl.Batches(Hoards(), workers=1) as batches:
        assert len({*flat(batches), *(time.sleep(1.2) or flat(batches))}) == 1


@on_linux
def test_many_loaders_leak_nothing():
    def use_one():
        with gl.Batches(gl.sources.Arrays(np.ones((100, MB), np.uint8)), 8, workers=1) as batches:
            next(iter(batches))

    def usage():
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds(), memory() // MB

    use_one()
    threads, descriptors, megabytes = usage()
    for _ in range(6):
        use_one()
    assert eventually(lambda: usage() <= (threads, descriptors, megabytes + 200))
    assert usage()[1] <= descriptors
    assert usage()[2] < megabytes + 200


def test_dropping_a_loader_stops_its_workers():
    earlier = set(workers_of())
    batches = gl.Batches(Numbers(), workers=2)
    list(batches)
    ours = set(workers_of()) - earlier
    del batches
    assert ours
    assert eventually(lambda: not any(map(is_running, ours)), 5)


STUCK = """
    import re, sys, time, genloader as gl

    class Stuck(gl.Source):
        signature = gl.Field((), "int64")
        def items(self):
            return range(9)
        def sample(self, item, rng):
            if item > 2:
                re.match("(a+)+$", "a" * 60 + "b")
            return item

    running = iter(gl.Batches(Stuck(), 1, workers=2))
    next(running)
    try:
        print("started", "tensorflow" in sys.modules, flush=True)
        time.sleep(1) if sys.argv[1] == "exit" else list(running)
    except KeyboardInterrupt:
        pass
"""


@pytest.mark.parametrize("end", ["exit", "SIGKILL", "SIGINT"])
def test_nothing_remains_and_nothing_is_printed(end, tmp_path, transport):
    hidden = "" if hasattr(os, "memfd_create") else "\n    import os; vars(os).pop('memfd_create', None)"
    with start_script(tmp_path, hidden + STUCK, end) as script:
        assert script.stdout.readline() == "started False\n"
        family = psutil.Process(script.pid).children(recursive=True)
        if end == "SIGKILL":
            script.kill()
        elif end == "SIGINT":
            os.killpg(script.pid, signal.SIGINT)  # as a terminal does
        assert script.communicate(timeout=10) == ("", "")
    assert len(family) >= 3
    assert eventually(lambda: not any(map(is_running, family)), 5)


def test_batches_larger_than_dev_shm_arrive(tmp_path):
    small_shm = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "-"]
    if sys.platform != "linux" or subprocess.run([*small_shm, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    code = """
        import numpy as np, genloader as gl
        megabyte = gl.Map(lambda n: np.full(1 << 17, n), gl.Field((1 << 17,), "int64"))
        source = gl.sources.Arrays(np.arange(300)).pipe(megabyte)
        print([int(batch.max()) for batch in gl.Batches(source, 100, workers=2)])
    """
    assert run_script(tmp_path, code, prefix=small_shm) == ("[99, 199, 299]\n", "")


def test_native_thread_pools_have_one_thread(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def threads(_):
        import cv2
        import threadpoolctl

        return max(cv2.getNumThreads(), *(library["num_threads"] for library in threadpoolctl.threadpool_info()))

    assert flat(gl.Batches(Numbers(1).pipe(gl.Map(threads)), workers=1)) == [1]


def test_other_loaders_and_joblib_work_beside_a_loader():
    with gl.Batches(Numbers(), 50, workers=1) as outer, gl.Batches(Numbers(), 10, workers=1) as inner:
        for batch in outer:
            assert joblib.Parallel(2)(joblib.delayed(abs)(-n) for n in batch) == batch.tolist()
            assert flat(itertools.islice(inner, 1)) == list(range(10))
    joblib.externals.loky.get_reusable_executor().shutdown()


def test_a_notebook(tmp_path):
    define = """
import warnings, genloader as gl
class FromCell(gl.Source):
    signature = gl.Field((), "int64")
    def items(self):
        return range(2)
    def sample(self, item, rng):
        print("printed", item)
        warnings.warn("careful")
        return item + {}
print([batch.tolist() for batch in gl.Batches(FromCell(), workers=2)])
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(define.format(n)) for n in (10, 20)])
    nbclient.NotebookClient(notebook, timeout=90, resources={"metadata": {"path": tmp_path}}).execute()
    first, second = ("".join(output["text"] for output in cell.outputs) for cell in notebook.cells)
    assert all(text in first for text in ("[[10, 11]]", "printed 0", "printed 1", "UserWarning: careful"))
    assert "[[20, 21]]" in second
