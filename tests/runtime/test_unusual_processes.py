import queue
import threading
import time

import psutil
import pytest
from support import INT, Does, Numbers, flat, run_script, start_script, workers_of

import genloader as gl


@pytest.mark.not_on_windows("needs fork")
def test_a_forked_process_has_its_own_workers_and_keeps_its_batches(tmp_path):
    code = """
        import multiprocessing, numpy as np, genloader as gl
        context, rows = multiprocessing.get_context("fork"), np.arange(64).repeat(1 << 14).reshape(64, -1)
        batches, read_on = gl.Batches(gl.sources.Arrays(rows), 4, workers=1, memory_limit=8 << 20), context.Event()
        begun = iter(batches)
        held = [next(begun)]

        def child():
            read_on.wait(60)
            print(np.array_equal(held[0], rows[:4]), np.array_equal(np.concatenate(list(batches)), rows))
            try:
                next(begun)
            except ValueError as error:
                print(error)

        process = context.Process(target=child)
        process.start()
        held.clear()
        assert sum(1 for _ in begun) == 15 and np.array_equal(np.concatenate([b.copy() for b in batches]), rows)
        read_on.set()
        process.join(60)
        print(process.exitcode, sum(1 for _ in batches))
    """
    out, err = run_script(tmp_path, code)
    assert (out, err) == (
        "True True\nThis pass was begun before the process was forked. Loop over the loader again.\n0 16\n",
        "",
    )


def test_a_daemonic_process_may_have_workers(tmp_path):
    code = """
        import multiprocessing, genloader as gl, support
        def trial():
            return len(list(gl.Batches(support.Numbers(), workers=1))), multiprocessing.current_process().daemon
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn" if support.ON_WINDOWS else "fork").Pool(1) as pool:
                print(pool.apply(trial))
    """
    assert run_script(tmp_path, code)[0] == "(4, True)\n"


@pytest.mark.not_on_windows("needs bash, to close a standard stream")
def test_prints_to_closed_streams_go_nowhere(tmp_path):
    code = """
        import os, sys, numpy as np, genloader as gl
        def noisy(row):
            print("from Python")
            os.write(1, b"from C"), os.write(2, b"from C")
            return row
        assert sys.stdout is None
        files = [open("log", "w") for _ in range(2)]
        log = sys.stderr = files[1]
        files[0].close(), os.close(0), os.close(2)
        source = gl.sources.Arrays(np.zeros((16, 1 << 15), "uint8")).pipe(gl.Map(noisy))
        print([batch.any() for batch in list(gl.Batches(source, 8, workers=1))], file=log, flush=True)
    """
    run_script(tmp_path, code, prefix=["bash", "-c", 'exec "$@" >&-', "-"])
    assert (tmp_path / "log").read_text() == "[np.False_, np.False_]\n"


@pytest.mark.not_on_windows("needs a limit on open files")
def test_near_the_limit_of_open_files(tmp_path):
    code = """
        import os, resource, genloader as gl, support
        for hard in 1000, 16:
            resource.setrlimit(resource.RLIMIT_NOFILE, (16, hard))
            try:
                with gl.Batches(support.Numbers(), workers=2) as batches:
                    print(len(list(batches)))
            except OSError as error:
                print(error)
        assert not support.workers_of()
    """
    assert run_script(tmp_path, code)[0].startswith("4\n[Errno 24] This process may have only 16 open files")


@pytest.mark.slow
@pytest.mark.not_on_windows("needs SIGSTOP")
def test_a_suspended_job_fails_no_item(tmp_path):
    code = """
        import time, genloader as gl, support
        def works(item):
            print(flush=True)
            for _ in range(10):
                time.sleep(0.05)
        print(support.flat(gl.Batches(support.Does(works, 2), workers=1, timeout_s=2)))
    """
    with start_script(tmp_path, code) as job:
        job.stdout.readline()
        time.sleep(0.3)
        family = [psutil.Process(job.pid), *workers_of(job.pid)]  # Each worker is a process group of its own.
        for process in family:
            process.suspend()
        time.sleep(2.5)
        for process in family:
            process.resume()
        assert job.stdout.read() == "\n[0, 1]\n"  # No item was begun a second time.


@pytest.mark.filterwarnings("error")
def test_a_loader_without_workers_may_wait_for_another():
    def prefetched():
        ready, inner = queue.Queue(), gl.Batches(Numbers(40), None, workers=0)
        threading.Thread(target=lambda: [*map(ready.put, inner), ready.put(None)]).start()
        yield from iter(ready.get, None)

    def nested():
        yield from gl.Batches(Numbers(40), None, workers=0)

    for function in prefetched, nested:
        assert flat(gl.Batches(gl.sources.FromGenerator(function, INT), workers=0)) == list(range(40))


def test_a_loader_without_workers_does_not_wait_for_a_stuck_one():
    began, passed, ended = (threading.Event() for _ in range(3))
    slow = gl.Batches(Does(lambda _: began.set() or passed.wait(30), 1), workers=0)
    threading.Thread(target=lambda: (list(slow), ended.set())).start()
    began.wait(30)
    assert flat(gl.Batches(Does(lambda _: passed.set() or ended.wait(30), 1), workers=0)) == [0]
    assert ended.is_set()
