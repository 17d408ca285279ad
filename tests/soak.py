"""Kills workers and interrupts loops at random over mixed pipelines, then runs the checks too long for `make test`.

It fails on a hang, a changed byte, or anything left behind. It needs Linux.
"""

import argparse
import faulthandler
import gc
import hashlib
import os
import random
import signal
import threading
import time
import warnings

import numpy as np
import psutil
from support import INT, Draws, Numbers, eventually, flat, workers_of

import genloader as gl

MB = 1 << 20


def slowly(a, b, c, rng):
    time.sleep(0.0005)
    return a, np.resize(b + rng.random(), 4000), c


def pipelines():
    wide = gl.Map(slowly, (INT, gl.Field((4000,), "float64"), Draws.signature[2]))
    noise = gl.Map(lambda a, b, c, rng: (a, b + rng.random() + np.random.rand(), c))
    long, short = Draws([700, 0, 1, 300, 40] * 3), Draws([1] * 3000, lazy=True)
    return [
        (long.pipe(wide), {}),
        (long.pipe(wide), {"shuffle": True, "memory_limit": 8 * MB}),
        (short.pipe(wide), {"shuffle": True, "buckets": [3], "steps": 80}),
        (gl.mix([long, Draws([2] * 500)], [1, 20]).pipe(wide), {"batch_transforms": [noise], "timeout_s": 20}),
        (Draws([30] * 100, bad=range(0, 100, 9)).pipe(wide), {"on_error": "skip", "shard": (1, 2)}),
    ]


def digest(batch):
    return hashlib.sha256(b"".join(np.asarray(part).tobytes() for part in batch)).hexdigest()


class Saboteur(threading.Thread):
    def __init__(self, seed):
        super().__init__(daemon=True)
        self.random, self.kills, self.interrupts = random.Random(seed), 0, 0
        self.may_interrupt, self.is_done, self.interrupted_at = threading.Lock(), threading.Event(), 0.0
        self.may_interrupt.acquire()
        self.progress = threading.Event()

    def run(self):
        while not self.is_done.is_set():
            self.progress.clear()
            if self.random.random() < 0.85:  # or nearly every blow would land on a worker that is still starting
                self.progress.wait(5)
            time.sleep(self.random.uniform(0, 0.4))
            if self.random.random() < 0.22 and self.may_interrupt.acquire(blocking=False):
                self.interrupts, self.interrupted_at = self.interrupts + 1, time.monotonic()
                for process in *workers_of(), psutil.Process():  # as a terminal does
                    self.send(process, signal.SIGINT)
            elif workers := workers_of():
                self.kills += self.send(self.random.choice(workers), signal.SIGKILL)

    @staticmethod
    def send(process, number):
        try:
            process.send_signal(number)
        except psutil.NoSuchProcess:
            return False
        return True


def one_epoch(loader, epoch, expected, saboteur):
    """Reads an epoch to its end, resuming after each Ctrl-C. Returns the longest that one took to stop the loop."""
    loader.set_epoch(epoch)
    done, slowest = (0, loader.state_dict()), 0.0
    while done[0] < len(expected):
        loader.load_state_dict(done[1])
        try:
            saboteur.may_interrupt.release()
            for batch in loader:
                assert digest(batch) == expected[done[0]], f"batch {done[0]} changed"
                done = done[0] + 1, loader.state_dict()
                saboteur.progress.set()
            assert done[0] == len(expected), "batches were lost"
            if not saboteur.may_interrupt.acquire(blocking=False):
                time.sleep(5)
                print("  a Ctrl-C was swallowed, as Python does when it lands in a finalizer")
        except KeyboardInterrupt:
            slowest = max(slowest, time.monotonic() - saboteur.interrupted_at)
    return slowest


def sabotage(kills, interrupts, seed):
    saboteur, rounds, batches, slowest = Saboteur(seed), 0, 0, 0.0
    saboteur.start()
    while saboteur.kills < kills or saboteur.interrupts < interrupts:
        faulthandler.dump_traceback_later(180, exit=True)
        source, options = pipelines()[rounds % 5]
        reference = gl.Batches(source, workers=0, **options | {"timeout_s": None})
        epoch = rounds // 5 % 2  # no later, as reaching an epoch of `steps` replays those before it
        reference.set_epoch(epoch)
        expected = [digest(batch) for batch in reference]
        memfd_create = vars(os).pop("memfd_create") if rounds % 3 == 2 else os.memfd_create  # the portable transport
        with (gl.Batches, gl.Loader)[rounds % 2](source, workers=2 + rounds % 4 // 2, **options) as loader:
            slowest = max(slowest, one_epoch(loader, epoch, expected, saboteur))
        os.memfd_create = memfd_create
        rounds, batches = rounds + 1, batches + len(expected)
        print(f"  {saboteur.kills} kills, {saboteur.interrupts} interrupts", flush=True)
    saboteur.is_done.set()
    saboteur.join()
    faulthandler.cancel_dump_traceback_later()
    print(
        f"{saboteur.kills} kills and {saboteur.interrupts} interrupts over {rounds} epochs: {batches} batches unchanged"
    )
    print(f"The slowest Ctrl-C took {slowest:.2f} s")
    assert slowest < 2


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
    for name, default in {"kills": 200, "interrupts": 50, "idle-seconds": 180, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell leaves it ignored in background jobs
    warnings.filterwarnings("ignore", "Skipped ")
    with gl.Loader(Numbers(), workers=1) as loader:  # what TensorFlow and loky start once is no leak
        flat(loader)
    before = held()
    sabotage(options.kills, options.interrupts, options.seed)
    twenty_loaders()
    a_gigabyte_is_shared()
    idling(options.idle_seconds)
    assert eventually(lambda: held() == before), f"{before} became {held()}"
    print(f"Nothing was left behind: {held()}, as at the start")


if __name__ == "__main__":
    main()
