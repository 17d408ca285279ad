import glob
import gzip
import itertools
import os
import signal
import subprocess
import sys
import types
import warnings
import zipfile

import joblib
import numpy as np
import psutil
import pytest
from runtime.user_code import LeavesFilesOpen, Megabytes
from support import Does, Numbers, eventually, flat, is_running, run_script, start_script

import genloader as gl
from genloader.backends import shared_memory

STUCK = """
    import os, re, sys, time, genloader as gl

    if sys.argv[2] == "pipes":
        from unittest import mock
        mock.patch("genloader.backends.shared_memory._file_in_memory", side_effect=OSError).start()
        mock.patch("genloader.backends.shared_memory.new_shared_memory", side_effect=OSError).start()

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


@pytest.mark.parametrize(
    "end", ["exit", "SIGKILL", pytest.param("SIGINT", marks=pytest.mark.not_on_windows("needs process groups"))]
)
def test_nothing_remains_and_nothing_is_printed(end, tmp_path, transport):
    with start_script(tmp_path, STUCK, end, transport) as script:
        assert script.stdout.readline() == "started False\n"
        family = psutil.Process(script.pid).children(recursive=True)
        if end == "SIGKILL":
            script.kill()
        elif end == "SIGINT":
            os.killpg(script.pid, signal.SIGINT)  # as a terminal does
        assert script.communicate(timeout=10) == ("", "")
    assert len(family) >= 3
    assert eventually(lambda: not any(map(is_running, family)), 5)


@pytest.mark.not_on_windows("needs POSIX shared memory")
def test_the_shared_memory_of_macos_carries_batches_without_a_copy(monkeypatch):
    monkeypatch.setattr(shared_memory, "sys", types.SimpleNamespace(platform="darwin"))
    test_batches_arrive_in_shared_memory()
    assert not glob.glob("/dev/shm/genloader*")


def test_a_python_without_memfd_create_gets_shared_memory(monkeypatch):
    """conda's Pythons have none."""
    monkeypatch.delattr(os, "memfd_create", raising=False)
    test_batches_arrive_in_shared_memory()


def test_batches_arrive_in_shared_memory():
    with gl.Batches(Megabytes(8), 1, workers=1) as batches:
        for number, batch in enumerate(batches):
            assert batch[0, -1] == number
            assert any(np.shares_memory(batch, one._memory) for one in shared_memory._ARENAS)


@pytest.mark.slow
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


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_opencv_is_told_to_heed_its_variable(is_imported_first, monkeypatch, tmp_path):
    """With a stand-in for its builds for Windows and macOS. The test above takes the real one."""
    (tmp_path / "cv2.py").write_text("told = []\nsetNumThreads = told.append")
    monkeypatch.syspath_prepend(tmp_path)
    run_as_workers_start("import cv2" if is_imported_first else "", tmp_path, monkeypatch)
    told = flat(gl.Batches(Numbers(100).pipe(gl.Map(lambda _: sum(__import__("cv2").told))), workers=1))
    assert told[0 if is_imported_first else -1] == -1


def run_as_workers_start(code, folder, monkeypatch):
    (folder / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def test_a_worker_that_dies_before_it_opens_its_pipe_is_an_error(tmp_path, monkeypatch):
    code = "import os, sys\nif 'popen_loky' in ' '.join(sys.orig_argv): os._exit(7)"
    run_as_workers_start(code, tmp_path, monkeypatch)
    # More than a pipe holds, of what a worker is told as it starts.
    monkeypatch.setattr(sys, "argv", [*sys.argv, "a" * 20_000])
    for name in "ABCD":
        monkeypatch.setenv(f"GENLOADER_{name}", name * 20_000)
    death = "as its worker started: its worker died 3 times, with exit code 7"
    with gl.Batches(Numbers(), workers=1) as batches:
        with pytest.raises(gl.WorkerError, match=death):
            list(batches)
        for name in "ABCD":  # which later workers still get, though they cannot inherit them
            monkeypatch.delenv(f"GENLOADER_{name}")
        with pytest.raises(gl.WorkerError, match=death):
            list(batches)


@pytest.mark.parametrize("place", ["attribute", "cycle", "global"])
def test_files_that_a_source_leaves_open_are_saved(place, tmp_path):
    with gl.Batches(LeavesFilesOpen(tmp_path, place), workers=1) as batches:
        assert flat(batches) == [0, 1, 2, 3, 4]
    assert (tmp_path / "text").read_text() == (tmp_path / "bytes").read_text() == "01234"
    assert gzip.decompress((tmp_path / "gzip").read_bytes()) == b"01234"
    with zipfile.ZipFile(tmp_path / "zip") as archive:
        assert archive.namelist() == list("01234")


def test_other_loaders_and_joblib_work_beside_a_loader():
    with gl.Batches(Numbers(), 50, workers=1) as outer, gl.Batches(Numbers(), 10, workers=1) as inner:
        for batch in outer:
            assert joblib.Parallel(2)(joblib.delayed(abs)(-n) for n in batch) == batch.tolist()
            assert flat(itertools.islice(inner, 1)) == list(range(10))
    joblib.externals.loky.get_reusable_executor().shutdown()


def test_a_warning_keeps_a_class_that_workers_cannot_import():
    class Homemade(UserWarning):
        pass

    source = Does(lambda item: warnings.warn("careful", Homemade, stacklevel=1), 3)
    with pytest.warns(Homemade, match="careful"):
        assert flat(gl.Batches(source, workers=1)) == [0, 1, 2]


@pytest.mark.slow
def test_a_notebook(tmp_path):
    nbclient, nbformat = (pytest.importorskip(name) for name in ("nbclient", "nbformat"))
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
