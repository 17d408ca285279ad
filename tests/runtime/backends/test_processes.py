import itertools
import os
import signal
import subprocess
import sys

import joblib
import nbclient
import nbformat
import psutil
import pytest
from support import Numbers, eventually, flat, is_running, run_script, start_script

import genloader as gl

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
