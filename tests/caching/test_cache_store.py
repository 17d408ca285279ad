"""What is stored comes back as it was, once, whatever befalls the process or the disk."""

import errno
import itertools
import os
import pickle
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import KILLED, peak_below

import genloader as gl
from genloader.caching import cache


class Rows(gl.Source):
    """Notes each item that it begins in a file, which works from any process."""

    signature = gl.Field((None,), "int64")

    def __init__(self, log, items=4, rows=3, width=2):
        self.log, self.n, self.rows, self.width = Path(log), items, rows, width

    def items(self):
        return range(self.n)

    def generate(self, item, rng):
        with self.log.open("a") as log:
            print(item, file=log)
        row = np.empty(self.width, np.int64)
        for k in range(self.rows):
            row[:] = item * 1000 + k  # a source may reuse what it has yielded
            yield row


def epoch(source):
    rng = np.random.default_rng(0)
    return [sample for item in source.items() for sample in source.generate(item, rng)]


def firsts(source):
    return [int(row[0]) for row in epoch(source)]


def expected(items=4, rows=3):
    return [item * 1000 + k for item in range(items) for k in range(rows)]


def computed(log):
    return [int(line) for line in log.read_text().split()]


def files_in(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """These tests count the items that are computed, so they leave out the one that each run checks."""
    monkeypatch.setattr("genloader.caching.cached.Cached._agrees", lambda *_: True)


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_each_item_is_computed_once(log, store, rows):
    for _ in range(3):
        assert firsts(cache(Rows(log, rows=rows), store)) == expected(rows=rows)
    assert computed(log) == [0, 1, 2, 3]


def test_every_kind_of_field_comes_back_as_it_does_without_a_cache(store):
    class Kinds(gl.Source):
        signature = (
            {"free": gl.Field((None, 2, None), "float16"), "flag": gl.Field((), "bool")},
            gl.Field((None, 4), "float32"),
            gl.Field((2,), "complex64"),
            gl.Field((), "uint64"),
            gl.Field((), "string"),
            gl.Field((), "string"),
            gl.Field((None, 2), "string"),
        )

        def items(self):
            return range(3)

        def sample(self, n, rng):
            parts = {"flag": n == 1, "free": np.arange(n * 6.0).reshape(3, 2, n).T}
            return parts, [], [1j, np.nan], 2**64 - 1, "é\udc80" * n, b"a\0" * n, [["x", b"\xff\0"]] * n

    plain = epoch(Kinds().pipe())
    for samples in epoch(cache(Kinds(), store)), epoch(cache(Kinds(), store)):
        np.testing.assert_equal(samples, plain)
        for (parts, *rest), (plain_parts, *plain_rest) in zip(samples, plain, strict=True):
            for value, model in zip([*parts.values(), *rest], [*plain_parts.values(), *plain_rest], strict=True):
                assert type(value) is type(model)
                if isinstance(value, np.ndarray):
                    assert (value.dtype, value.shape, value.flags.writeable) == (model.dtype, model.shape, True)


@pytest.fixture
def unpacked(monkeypatch):
    """Treats every entry as a large one."""
    monkeypatch.setattr("genloader.caching.store._PACKED_BYTES", -1)


def test_any_damage_to_a_large_entry_is_recomputed_without_a_gap_or_a_repeat(log, store, unpacked):
    source = cache(Rows(log, items=1), store)
    epoch(source)
    (entry,) = files_in(store)
    whole = entry.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 0x81]) + whole[at + 1 :] for at in range(len(whole))]
    cut = [whole[:at] for at in range(len(whole))]
    zeroed = [whole[:at].ljust(len(whole), b"\0") for at in range(len(whole.rstrip(b"\0")))]
    for damaged in *flipped, *cut, *zeroed, whole + b"\0":
        entry.write_bytes(damaged)
        assert firsts(source) == expected(items=1)
        assert entry.read_bytes() == whole


def test_damage_late_in_a_large_entry_is_recomputed_too(log, store):
    source = cache(Rows(log, items=1, rows=20, width=2000), store)
    epoch(source)
    (entry,) = files_in(store)
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-1] + b"\1")
    np.testing.assert_array_equal(epoch(source), np.repeat(np.arange(20)[:, None], 2000, axis=1))
    assert entry.read_bytes() == whole


def test_a_large_sample_stays_whole_when_its_file_is_overwritten_after_it_was_read(log, store):
    source = cache(Rows(log, items=1, rows=1, width=50_000), store)
    (computed,) = source.generate(0, np.random.default_rng(0))
    (stored,) = source.generate(0, np.random.default_rng(0))
    (path,) = Path(store).glob("v3/*/??/*")
    path.write_bytes(b"!" * 1000)
    np.testing.assert_array_equal(stored, computed)


def test_a_later_step_may_change_a_large_sample_in_place(log, store):
    source = cache(Rows(log, items=2, rows=1, width=50_000), store).pipe(gl.Map(lambda x: np.add(x, 1, out=x)))
    loader = gl.Batches(source, workers=0)
    computed = list(loader)
    np.testing.assert_equal([list(loader), list(loader)], [computed, computed])


def test_an_entry_under_another_items_name_is_not_used(log, store, unpacked):
    source = cache(Rows(log, items=2), store)
    epoch(source)
    one, other = files_in(store)
    other.write_bytes(one.read_bytes())
    assert firsts(source) == expected(items=2)


def test_a_directory_that_is_deleted_in_use_is_filled_again(log, store):
    source = cache(Rows(log), store)
    epoch(source)
    store.rename(store.with_name("gone"))
    assert firsts(source) == firsts(cache(Rows(log), store)) == expected()
    assert computed(log) == [0, 1, 2, 3] * 2


def test_an_endless_item_streams_and_leaves_nothing_when_abandoned(log, store):
    samples = cache(Rows(log, rows=10**12, width=10_000), store).generate(0, np.random.default_rng(0))
    assert [row[0] for row in itertools.islice(samples, 20)] == list(range(20))
    samples.close()
    assert files_in(store) == []


def test_a_long_item_is_not_held_in_memory(log, store):
    source = cache(Rows(log, rows=400, width=10_000), store)  # 32 MB
    with peak_below(4_000_000):
        for _ in "cold", "warm":
            assert sum(1 for _ in source.generate(0, np.random.default_rng(0))) == 400
    assert computed(log) == [0]


def test_an_only_sample_is_stored_before_it_is_given(store):
    class Slow(gl.Source):
        signature = gl.Field((), "int64")

        def items(self):
            return [7]

        def sample(self, item, rng):
            time.sleep(0.02)
            return item

    assert next(cache(Slow(), store).generate(7, np.random.default_rng(0))) == 7
    assert [path.suffix for path in files_in(store)] == [".index", ".pack"]


def test_a_failed_item_gives_its_earlier_samples_and_its_own_error_and_is_not_stored(store):
    class Failing(Rows):
        def generate(self, item, rng):
            yield [1]
            raise FileNotFoundError("no such recording")

    samples = cache(Failing("unused"), store).generate(0, np.random.default_rng(0))
    assert next(samples) == [1]
    with pytest.raises(FileNotFoundError, match="no such recording") as caught:
        next(samples)
    assert not hasattr(caught.value, "fatal")
    assert files_in(store) == []


def test_a_wrong_sample_is_refused_in_the_sources_name(store):
    class Wrong(Rows):
        def generate(self, item, rng):
            yield [1.5]

    with pytest.raises(gl.SignatureError, match=r"Wrong: sample is declared"):
        epoch(cache(Wrong("unused"), store))


def test_threads_share_one_source(log, store):
    source = cache(Rows(log, items=30), store)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(firsts, [source] * 4)) == [expected(items=30)] * 4
    log.unlink()
    assert firsts(cache(Rows(log, items=30), store)) == expected(items=30)
    assert not log.exists()


@pytest.mark.parametrize("width", [200, 100_000])
def test_a_full_disk_is_a_clear_fatal_error_and_spoils_nothing(log, store, width):
    resource = pytest.importorskip("resource")
    source = cache(Rows(log, width=width), store)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"The cache cannot write to .*store.*Make room") as caught:
            epoch(source)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.errno, error.fatal) == (errno.EFBIG, True)
    assert files_in(store) == []
    assert firsts(source) == expected()


def test_bad_arguments_are_refused_at_once(log, store):
    log.write_text("a file")
    with pytest.raises(OSError, match="The cache cannot write to"):
        cache(Rows(log), log)
    assert log.read_text() == "a file"
    with pytest.raises(TypeError, match="needs a directory"):
        cache(Rows(log), None)
    with pytest.raises(TypeError, match="Expected a Source"):
        cache([1, 2], store)


JOB = """
    import os, signal, sys
    import numpy as np
    import genloader as gl
    from genloader.caching import cache

    class Job(gl.Source):
        signature = gl.Field((None,), "int64")

        def __init__(self):
            self.labels = {"cat", "dog", "bird"}  # in another order in each process

        def items(self):
            return range(12)

        def generate(self, item, rng):
            print(item, flush=True)
            for k in range(3):
                yield np.full(50_000 if item % 3 == 0 else 5, item * 3 + k)
                if os.environ.get("DIE_AT") == str(item):
                    os.kill(os.getpid(), 9)

    source = cache(Job().pipe(gl.Map(lambda row: row + 1)), sys.argv[1])
    rows = [row[-1] for item in source.items() for row in source.generate(item, np.random.default_rng())]
    assert rows == list(range(1, 37))
    assert "tensorflow" not in sys.modules
"""


def start_job(store, **environment):
    command = [sys.executable, "-c", textwrap.dedent(JOB), store]
    return subprocess.Popen(command, env={**os.environ, **environment}, stdout=subprocess.PIPE, text=True)


def outcome(job):
    return [int(item) for item in job.communicate()[0].split()], job.returncode


def test_a_killed_run_loses_only_the_unfinished_item(store):
    assert outcome(start_job(store, DIE_AT="5")) == (list(range(6)), KILLED)
    assert outcome(start_job(store)) == ([0, *range(5, 12)], 0)  # Item 0 is the one that it checks.


def test_two_jobs_share_a_directory(store):
    jobs = [start_job(store), start_job(store)]
    assert [outcome(job)[1] for job in jobs] == [0, 0]
    assert outcome(start_job(store)) == ([0], 0)
