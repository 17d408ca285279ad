"""Kills, interrupts, suspends and resumes loaders of random sources and options, then runs the long checks for leaks.

It fails on a hang, a changed byte, or anything left behind. It needs Linux.
"""

import argparse
import collections
import contextlib
import faulthandler
import gc
import json
import multiprocessing
import os
import random
import signal
import subprocess
import threading
import time
import warnings
from unittest import mock

import numpy as np
import psutil
from random_cases import random_case
from support import INT, Numbers, eventually, flat, frozen, workers_of

import genloader as gl

MB = 1 << 20
SHARES = {"kills": 25, "interrupts": 10, "suspensions": 25, "resumes": 40}
TIMEOUT_S = 3


def slowly(*fields):
    """So that a blow finds the workers at work."""
    if multiprocessing.parent_process():
        time.sleep(0.0005)
    return fields if len(fields) > 1 else fields[0]


def strike(blow, draw):
    """From a thread of its own, a moment after a batch, so that it lands anywhere in the loader."""
    time.sleep(draw.uniform(0, 0.03))
    workers, me = workers_of(), psutil.Process()
    if blow == "suspensions":  # of the whole job, and now and then for longer than timeout_s
        pids, seconds = " ".join(str(one.pid) for one in (me, *workers)), draw.choice([0.05] * 39 + [TIMEOUT_S + 0.5])
        subprocess.run(f"kill -STOP {pids}; sleep {seconds}; kill -CONT {pids}", shell=True, stderr=subprocess.DEVNULL)
        return True
    for process in [*workers, me] if blow == "interrupts" else draw.sample(workers, min(1, len(workers))):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGINT if blow == "interrupts" else signal.SIGKILL)
    return blow == "interrupts" or bool(workers)


class Run:
    """Two epochs of one case, read under blows."""

    def __init__(self, draw, tally):
        self.draw, self.tally, self.slowest = draw, tally, 0.0
        source, self.options = random_case(draw, scale=6)
        self.source, self.loader = source.pipe(gl.Map(slowly)), None
        reference = gl.Batches(self.source, workers=0, **self.options)
        self.expected = [frozen(reference), frozen(reference)]
        self.striker, self.struck_at = None, 0.0

    def new_loader(self):
        if self.loader:
            self.loader.close()
        chosen = {"workers": self.draw.randint(1, 2), "memory_limit": self.draw.choice([None, 60_000])}
        kind = self.draw.choice([gl.Batches, gl.Loader])
        self.loader = kind(self.source, timeout_s=TIMEOUT_S, **chosen, **self.options)

    def read(self):
        self.new_loader()
        for epoch, expected in enumerate(self.expected):
            self.loader.set_epoch(epoch)
            self.done = 0, json.dumps(self.loader.state_dict())
            while not self.reaches_the_end(expected):
                if self.draw.random() < 0.05:
                    self.new_loader()
                self.loader.load_state_dict(json.loads(self.done[1]))
        self.loader.close()

    def reaches_the_end(self, expected):
        """Or else it was interrupted, or has stopped in order to resume."""
        try:
            try:
                for batch in self.loader:
                    assert frozen([batch]) == [expected[self.done[0]]], f"batch {self.done[0]} changed"
                    self.done = self.done[0] + 1, json.dumps(self.loader.state_dict())
                    if self.draw.random() < 15 / len(expected) and self.begin_blow() == "resumes":
                        return False
                assert self.done[0] == len(expected), "batches were lost"
                return True
            finally:
                self.await_blow()
        except KeyboardInterrupt:
            self.slowest = max(self.slowest, time.monotonic() - self.struck_at)
            self.striker = None
            return False

    def begin_blow(self):
        self.await_blow()
        (blow,) = self.draw.choices(list(SHARES), SHARES.values())
        if blow == "resumes":
            self.tally[blow] += 1
        else:
            draw, self.struck_at = random.Random(self.draw.random()), time.monotonic()
            self.striker = threading.Thread(target=lambda: self.tally.update({blow: int(strike(blow, draw))}))
            self.striker.start()
        return blow

    def await_blow(self):
        if self.striker:
            while self.striker.is_alive():
                time.sleep(0.005)
            time.sleep(0.005)  # for a Ctrl-C to arrive
            self.striker = None


def sabotage(blows, seed):
    tally, cases, batches, slowest = collections.Counter(), 0, 0, 0.0
    while tally.total() < blows:
        faulthandler.dump_traceback_later(300, exit=True)
        print(f"  case {seed + cases}, after {dict(tally)}", flush=True)
        only_pipes = mock.patch("genloader.backends.shared_memory._file_in_memory", side_effect=OSError)
        with only_pipes if cases % 3 == 2 else contextlib.nullcontext():
            (run := Run(random.Random(seed + cases), tally)).read()
        cases, batches, slowest = cases + 1, batches + sum(map(len, run.expected)), max(slowest, run.slowest)
    faulthandler.cancel_dump_traceback_later()
    print(f"{tally.total()} blows, {dict(tally)}, over {cases} cases: {batches} batches unchanged")
    print(f"The slowest Ctrl-C took {slowest:.2f} s")
    assert slowest < 3


def held():
    gc.collect()
    me = psutil.Process()
    shared = sum("memfd:genloader" in part.path for part in me.memory_maps(grouped=False))
    return {"workers": len(workers_of()), "threads": threading.active_count(), "files": me.num_fds(), "maps": shared}


def twenty_loaders():
    sizes = []
    for _ in range(21):
        with gl.Loader(gl.sources.Arrays(np.ones((100, MB), np.uint8)), 8, workers=2) as loader:
            next(iter(loader))
        del loader
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss // MB)
    print(f"Twenty loaders of 100 MB grew the process by {sizes[-1] - sizes[0]} MB")
    assert sizes[-1] - sizes[0] < 200


def a_gigabyte_is_shared():
    with gl.Batches(gl.sources.Arrays(np.ones((1024, MB), np.uint8)).pipe(gl.Map(np.max, INT)), workers=3) as batches:
        assert flat(batches) + flat(batches) == [1] * 2048
        own = max(sum(part.anonymous for part in worker.memory_maps()) for worker in workers_of()) // MB
    print(f"With a source of 1 GB, a worker has {own} MB of its own")
    assert own < 200


def idling(seconds):
    pids = Numbers().pipe(gl.Map(lambda _: os.getpid()))
    with warnings.catch_warnings(action="error"), gl.Batches(pids, workers=1, timeout_s=5) as batches:
        assert len({*flat(batches), *(time.sleep(seconds) or flat(batches))}) == 1
    print(f"A worker that idled for {seconds} s was kept")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"blows": 2000, "idle-seconds": 180, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell leaves it ignored in background jobs
    warnings.filterwarnings("ignore", category=gl.GenloaderWarning)  # the cases skip items on purpose
    with gl.Loader(Numbers(), workers=1) as loader:  # what TensorFlow and loky start once is no leak
        flat(loader)
    before = held()
    sabotage(options.blows, options.seed)
    twenty_loaders()
    a_gigabyte_is_shared()
    idling(options.idle_seconds)
    assert eventually(lambda: held() == before), f"{before} became {held()}"
    print(f"Nothing was left behind: {held()}, as at the start")


if __name__ == "__main__":
    main()
