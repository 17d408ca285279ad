"""Loose guards against hangs, leaks and copies."""

import gc
import itertools
import os
import sys
import threading
import time
import tracemalloc
import types

import numpy as np
import psutil
import pytest
from runtime.user_code import MB, Megabytes, memory_of
from support import INT, Does, Numbers, eventually, flat, is_running, log, logged, peak_below, workers_of

import genloader as gl

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory figures")


def memory():
    """Of this process and its workers."""
    return sum(memory_of(process.pid) for process in [psutil.Process(), *workers_of()])


def test_reading_ahead_is_bounded_behind_a_slow_consumer(tmp_path):
    def has_paused():
        before = len(logged(tmp_path / "log"))
        time.sleep(0.5)
        return len(logged(tmp_path / "log")) == before

    with gl.Batches(Does(lambda item: log(tmp_path / "log", item), 10**9), 4, workers=2) as batches:
        running = iter(batches)
        next(running)
        assert eventually(has_paused)
        assert len(logged(tmp_path / "log")) < 20_000  # 17 runs may wait, of up to 1,024 items


@on_linux
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.slow
def test_memory_stays_within_the_limit_whatever_an_item_yields(shuffle, transport, tmp_path):
    class Floods(Megabytes):
        def setup(self):
            self.row = np.ones(MB, np.uint8)
            log(tmp_path / "idle", memory_of(os.getpid()))

        def generate(self, item, rng):
            return itertools.repeat(self.row, 10**6)

    def in_use():
        # Our own heap is traced, as the allocator may keep 50 MB that were freed, or hide growth in what it kept.
        heap, shared = tracemalloc.get_traced_memory()[1], memory_of(os.getpid(), "Shmem")
        return heap + shared + sum(memory_of(worker.pid) for worker in workers_of())

    # Beside the limit: six batches in transit and, to shuffle, a buffer of 64 rows and a row of each of 32 open items.
    limit = (64 + 6 * 4 + (64 + 32) * shuffle) * MB
    gc.collect()
    before, peak = in_use(), 0
    with peak_below(limit), gl.Batches(Floods(50), 4, shuffle=shuffle, workers=2, memory_limit=64 * MB) as batches:
        for number, _ in zip(range(200), batches):
            if shuffle and not number:  # NumPy 2.5 traces the shuffle buffer twice at the moment that it grows.
                tracemalloc.reset_peak()
            if number % 40 == 0:
                time.sleep(0.2)
                peak = max(peak, in_use())
    idle = sum(map(int, logged(tmp_path / "idle")))
    assert 8 * MB < peak - before - idle < limit


def test_a_padded_batch_past_the_limit_is_refused():
    source = Numbers().pipe(gl.Map(lambda n: np.zeros(MB if n == 5 else 1, np.uint8), gl.Field((None,), "uint8")))
    with pytest.raises(ValueError, match=r"takes at least .* bytes, more than the memory_limit"):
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


@pytest.mark.slow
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
    assert eventually(lambda: np.less_equal(usage(), (threads, descriptors, megabytes + 200)).all()), usage()


def test_dropping_a_loader_stops_its_workers():
    earlier = set(workers_of())
    batches = gl.Batches(Numbers(), workers=2)
    list(batches)
    ours = set(workers_of()) - earlier
    del batches
    assert ours
    assert eventually(lambda: not any(map(is_running, ours)), 5)


def test_rows_that_wait_in_a_bucket_do_not_keep_their_blocks():
    class Clips(Numbers):
        signature = gl.Field((None,), "float32")

        def sample(self, item, rng):
            return np.ones(12_000 + (item % 100 == 0), "float32")

    with gl.Batches(Clips(4000), 64, workers=1, buckets=[12_001], memory_limit=16 * MB) as batches, peak_below(40 * MB):
        assert sum(map(len, batches)) == 4000


@pytest.mark.parametrize("carry", [lambda data: data, lambda data: types.SimpleNamespace(x=data.tobytes())])
def test_lazy_items_that_carry_their_data_count_against_the_limit(carry):
    class Carries(Numbers):
        def items(self):
            return ({"number": n, "data": carry(np.ones(1 << 18, "uint8"))} for n in range(self.n))

        def sample(self, item, rng):
            return item["number"]

    with gl.Batches(Carries(1500), workers=1, backend="threads", memory_limit=8 * MB) as batches, peak_below(12 * MB):
        assert sum(map(len, batches)) == 1500


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 1, "backend": "threads"}])
@pytest.mark.parametrize(
    "ending", ["closed", "closed with its iterator kept", "dropped", "failed", "failed as a batch"]
)
def test_the_users_generators_end_with_the_loader(options, ending, no_collections):
    held = threading.Lock(), threading.Lock()

    class Holds(Numbers):
        def items(self):
            with held[0]:
                yield from itertools.count()

        def generate(self, item, rng):
            with held[1]:
                yield from (1 // (ending != "failed" or n < 5) for n in itertools.count())

    steps = [gl.Map(lambda batch: {}[0])] * (ending == "failed as a batch")
    batches = gl.Batches(Holds(), 10, batch_transforms=steps, **options)
    kept = [iter(batches)]
    try:
        next(kept[0])
        assert all(lock.locked() for lock in held)
    except (ZeroDivisionError, KeyError) as error:
        kept.append(error)
    if ending in ("closed", "dropped"):
        kept.clear()
    if ending == "dropped":
        del batches
    else:
        batches.close()
    assert eventually(lambda: not any(lock.locked() for lock in held), 3)
