"""Sources and helpers that many tests share. The tests' own scripts import it, so it loads no TensorFlow or pytest."""

import collections
import contextlib
import itertools
import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import psutil

import genloader as gl

INT = gl.Field((), "int64")
ON_WINDOWS = sys.platform == "win32"
KILLED = 9 if ON_WINDOWS else -9  # the exit status after `os.kill(pid, 9)`


class Numbers(gl.Source):
    """Item i is the sample i."""

    signature = INT

    def __init__(self, n=100):
        self.n = n

    def items(self):
        return range(self.n)

    def sample(self, item, rng):
        return item


class Draws(gl.Source):
    """Item i yields counts[i] samples: its id, a draw from each generator, and a ragged field."""

    signature = INT, gl.Field((3,), "float64"), gl.Field((None,), "int16", pad=-1)

    def __init__(self, counts, lazy=False, counted=False, bad=()):
        self.counts, self.lazy, self.counted, self.bad = counts, lazy, counted, bad

    def items(self):
        return iter(range(len(self.counts))) if self.lazy else range(len(self.counts))

    def count(self, item):
        return self.counts[item] if self.counted else None

    def generate(self, item, rng):
        for k in range(self.counts[item]):
            yield item * 10_000 + k, (rng.random(), np.random.rand(), random.random()), np.arange((item + k) % 7)
        if item in self.bad:
            raise KeyError(item)


class Single(Draws):
    """The first sample of each item, through `sample`."""

    generate = gl.Source.generate

    def sample(self, item, rng):
        if item in self.bad:
            raise KeyError(item)
        return next(Draws.generate(self, item, rng))


class Does(Numbers):
    """Calls `action(item)` before each sample."""

    def __init__(self, action, n=100):
        self.action, self.n = action, n

    def sample(self, item, rng):
        self.action(item)
        return item


class Endless(Numbers):
    def items(self):
        return itertools.count()


Take = collections.namedtuple("Take", "number label speaker")


class Takes(gl.Source):
    signature = INT
    class_names = ("a", "b", "c", "d")

    def items(self):
        return [Take(n, min(n % 10, 3), n // 20) for n in range(200)]

    def sample(self, item, rng):
        return item.number


class Pairs(gl.Source):
    """Something to learn."""

    signature = gl.Field((4,), "float32"), INT

    def __init__(self, n=100):
        self.n = n

    def items(self):
        return range(self.n)

    def sample(self, item, rng):
        return rng.normal(item % 2, 0.1, 4), item % 2


class Refused(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


class Fails(Pairs):
    def sample(self, item, rng):
        if item == 50:
            raise Refused("bad", "row")
        return super().sample(item, rng)


def flat(batches):
    """The first field of every sample."""
    return [value for batch in batches for value in np.asarray(batch[0] if type(batch) is tuple else batch).tolist()]


def fields_of(batch):
    return batch.values() if type(batch) is dict else batch if type(batch) is tuple else [batch]


def frozen(batches):
    """Batches in a form that compares byte for byte."""
    parts = (map(np.asarray, fields_of(batch)) for batch in batches)
    return [[(a.shape, a.dtype.str, a.tolist() if a.dtype == object else a.tobytes()) for a in part] for part in parts]


def epochs(source, *args, count=1, **options):
    with gl.Batches(source, *args, **options) as batches:
        return [frozen(batches) for _ in range(count)]


def log(path, value):
    with open(path, "a") as file:
        file.write(f"{value}\n")


def logged(path):
    return Path(path).read_text().split() if Path(path).exists() else []


def first_time(path):
    """True for exactly one caller, in whichever process."""
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def workers_of(pid=None):
    found = []
    for child in psutil.Process(pid).children():
        try:
            if ("--multiprocessing-fork" if ON_WINDOWS else "genloader") in child.cmdline():
                found.append(child)
        except (psutil.Error, OSError):  # Wine gives the second for a process that is dying
            pass
    return found


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@contextlib.contextmanager
def peak_below(limit):
    """Fails unless the memory that Python and NumPy allocate meanwhile stays below so many bytes."""
    tracemalloc.start()
    try:
        yield
        assert (peak := tracemalloc.get_traced_memory()[1]) < limit, f"The peak was {peak:,} bytes."
    finally:
        tracemalloc.stop()


def press_ctrl_c():
    """Windows runs the handler in whichever thread, and its `os.kill` would end the process."""
    signal.raise_signal(signal.SIGINT) if ON_WINDOWS else os.kill(os.getpid(), signal.SIGINT)


def press_ctrl_c_after(path, seconds=0):
    """Once the file exists, and from another thread."""
    threading.Thread(target=lambda: eventually(path.exists, 100) and (time.sleep(seconds), press_ctrl_c())).start()


def start_script(folder, code, *arguments, prefix=()):
    """Starts the code as a script with no main guard, which can import this module."""
    script = Path(folder) / "script.py"
    script.write_text(textwrap.dedent(code))
    paths = os.pathsep.join([str(Path(__file__).parent), str(Path(gl.__file__).parents[1])])
    return subprocess.Popen(
        [*prefix, sys.executable, script, *map(str, arguments)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": paths},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def run_script(folder, code, *arguments, status=0, prefix=()):
    with start_script(folder, code, *arguments, prefix=prefix) as process:
        try:
            out, err = process.communicate(timeout=500 if ON_WINDOWS else 100)  # Wine is slow to import
        finally:
            process.kill()
    assert process.returncode == status, err
    return out, err


BACK_ENDS = {"inline": {"workers": 0}, "processes": {"workers": 2}, "threads": {"workers": 2, "backend": "threads"}}
