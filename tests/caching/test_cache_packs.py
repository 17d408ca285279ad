"""Packs lose no more than what was damaged, and neither they nor their index grow without bound."""

import errno
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import genloader as gl
from genloader.caching import packs
from genloader.caching.cached import Cached
from genloader.caching.packs import Packs


class Log(list):
    def __reduce__(self):
        """What it holds is no part of the cache's key."""
        return Log, ()


COMPUTED = Log()


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """These tests count the items that are computed, so they leave out the one that each run checks."""
    monkeypatch.setattr(Cached, "_is_checked", property(lambda self: True, lambda self, _: None), raising=False)


class Files(gl.Source):
    def __init__(self, root, shape=(2,)):
        self.root, self.signature = root, gl.Field(shape, "int64")

    def items(self):
        return sorted(self.root.glob("*.txt"))

    def sample(self, item, rng):
        COMPUTED.append(int(item.stem))
        return [int(item.stem), int(item.read_text())]


def write(root, numbers, value=0):
    for number in numbers:
        (path := root / f"{number:03}.txt").write_text(str(value))
        os.utime(path, (value, value))


def cached(root, **options):
    return gl.cache(Files(root, **options), root / "store")


def read(source):
    """The samples as a loader takes them, in a block if it can, and the items that were computed."""
    COMPUTED.clear()
    if (rows := source.sample_many(source.items(), None)) is NotImplemented:
        rows = [source.sample(item, np.random.default_rng(0)) for item in source.items()]
    return np.array(rows).tolist(), list(COMPUTED)


def only(root, kind):
    (path,) = root.rglob(f"*.{kind}")
    return path


@pytest.mark.parametrize("shape", [(2,), (None,)])
@pytest.mark.parametrize("read_into", [packs._read_into, packs._read_and_copy])
def test_stored_items_come_as_a_block_and_a_changed_one_does_not(tmp_path, monkeypatch, shape, read_into):
    monkeypatch.setattr(packs, "_read_into", read_into)
    write(tmp_path, range(3))
    source, other = cached(tmp_path, shape=shape), cached(tmp_path, shape=shape)
    assert source.sample_many(source.items(), None) is NotImplemented
    assert read(other)[1] == [0, 1, 2]
    np.testing.assert_array_equal(source.sample_many(source.items()[::-1], None), [[2, 0], [1, 0], [0, 0]])
    write(tmp_path, [1], 5)
    assert read(source) == ([[0, 0], [1, 5], [2, 0]], [1])
    assert read(other) == ([[0, 0], [1, 5], [2, 0]], [])


class Listed(gl.Source):
    """An item is its samples, and the files that it names."""

    def __init__(self, signature):
        self.signature = signature

    def items(self):
        return ()

    def generate(self, item, rng):
        yield from item[0]


@pytest.mark.parametrize("most_files", [0, 2, 40])
@pytest.mark.parametrize(
    ("signature", "make"),
    [
        (gl.Field((), "uint8"), lambda n: n),
        (gl.Field((0,), "int32"), lambda n: []),
        (gl.Field((), "string"), lambda n: chr(65 + n)),
        (gl.Field((), "string"), lambda n: "x" * 3**n),
        (gl.Field((None,), "int16"), lambda n: [n, n]),
        (gl.Field((None,), "int16"), lambda n: [n] * n),
        ((gl.Field((3,), "float64"), gl.Field((), "bool")), lambda n: ([n, 1, 2], n % 2 == 0)),
    ],
)
def test_a_block_has_the_items_own_samples_however_their_entries_differ_in_size(tmp_path, signature, make, most_files):
    write(tmp_path, range(most_files))
    files = sorted(tmp_path.glob("*.txt"))
    items = [([make(n)], n, files if n == 4 else files[: n % 2]) for n in range(9)]
    source, rng = gl.cache(Listed(signature), tmp_path / "store"), np.random.default_rng(0)
    samples = [list(source.generate(item, rng)) for item in items]
    for chosen in [4], [8, 0, 4, 3], range(9):
        block = source.sample_many([items[n] for n in chosen], None)
        for slot in gl.Slot.all(signature):
            np.testing.assert_equal(list(slot.get(block)), [slot.get(samples[n][0]) for n in chosen])
            assert all(np.asarray(part).flags.aligned for part in slot.get(block))


@pytest.mark.parametrize("others", [[], ["", ""]])
def test_an_entry_with_no_sample_or_two_is_not_taken_for_one_of_the_same_size(tmp_path, others):
    items = [(["x" * 13],), (others,)]  # an empty string's record and its size take 13 bytes
    source = gl.cache(Listed(gl.Field((), "string")), tmp_path)
    assert [list(source.generate(item, np.random.default_rng(0))) for item in items] == [["x" * 13], others]
    assert source.sample_many(items[:1], None) == ["x" * 13]
    assert source.sample_many(items, None) is source.sample_many(items[1:], None) is NotImplemented


@pytest.mark.parametrize("kind", ["pack", "index"])
def test_damage_at_any_byte_loses_only_the_entries_that_it_touches(tmp_path, kind):
    """Cutting a file short is also what killing its writer does."""
    write(tmp_path, range(2), 7)
    source = cached(tmp_path)
    rows, _ = read(source)
    path, sound = only(tmp_path, kind), {path: path.read_bytes() for path in tmp_path.glob("store/*/*/*")}
    whole = sound[path]
    for at in range(len(whole)):
        entry = 2 * at // len(whole)
        for damaged, lost in (
            (whole[:at] + bytes([whole[at] ^ 0x81]) + whole[at + 1 :], [entry]),
            (whole[:at], [0, 1][entry:]),
            (whole[:at] + b"\xff" * 99, None),
            (whole[:at].ljust(len(whole), b"\0"), None),
        ):
            for left in list(path.parent.iterdir()):
                left.unlink()
            for name, content in (sound | {path: damaged}).items():
                name.write_bytes(content)
            source._store._packs._start()  # as in a new run
            found, computed = read(source)
            assert found == rows
            assert computed == lost if lost else set(computed) <= {entry, 1}
            source._store._packs._start()
            assert read(source) == (rows, [])


@pytest.mark.parametrize("kind", ["pack", "index"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: os.truncate(path, 30)])
def test_a_file_that_is_deleted_or_cut_under_its_writer_is_made_good(tmp_path, kind, harm):
    write(tmp_path, range(3))
    read(source := cached(tmp_path))
    harm(only(tmp_path, kind))
    write(tmp_path, [3])
    rows = [[number, 0] for number in range(4)]
    assert read(source)[0] == read(cached(tmp_path))[0] == rows
    assert read(source) == read(cached(tmp_path)) == (rows, [])


def test_an_entry_is_found_though_another_thread_was_first_to_learn_of_it(tmp_path, monkeypatch):
    write(tmp_path, range(2))
    read(cached(tmp_path))
    refresh = Packs.refresh
    monkeypatch.setattr(Packs, "refresh", lambda *arguments: [refresh(*arguments), refresh(*arguments)][1])
    COMPUTED.clear()
    source, other = cached(tmp_path), cached(tmp_path)
    assert source.sample_many(source.items(), None) is not NotImplemented
    assert list(other.sample(other.items()[1], np.random.default_rng(0))) == [1, 0]
    assert COMPUTED == []


def test_another_sources_pack_is_not_used(tmp_path):
    write(tmp_path, range(2))
    read(cached(tmp_path))
    theirs = only(tmp_path, "pack").parent
    other = gl.cache(Files(tmp_path), tmp_path / "store", version=2)
    shutil.copytree(theirs, other._store.folder)
    assert read(other)[1] == [0, 1]


def test_a_full_set_is_read_without_writing_or_keeping_a_file_open(tmp_path):
    def state():
        files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
        return files, os.listdir("/dev/fd") if os.name == "posix" else None

    for number in range(5):
        write(tmp_path, [number])
        read(cached(tmp_path))
    before, source = state(), cached(tmp_path)
    assert read(source)[1] == []
    assert state() == before


def used_bytes(root):
    return sum(path.stat().st_size for path in root.glob("store/*/*/*"))


@pytest.mark.parametrize("changing", [1, 5])
def test_runs_that_change_files_use_bounded_disk_and_lose_no_other_entry(tmp_path, changing):
    write(tmp_path, range(20), 100)
    read(cached(tmp_path))
    first, rng = used_bytes(tmp_path), np.random.default_rng(0)
    for run in range(101, 125):
        write(tmp_path, changed := sorted(rng.choice(20, changing, replace=False)), run)
        assert read(cached(tmp_path))[1] == changed
        assert used_bytes(tmp_path) <= 3 * first


def test_one_long_run_sweeps_too(tmp_path, monkeypatch):
    monkeypatch.setattr(packs, "_FULL_WEIGHT", 8000)
    write(tmp_path, range(20), 100)
    read(source := cached(tmp_path))
    first = used_bytes(tmp_path)
    for epoch in range(101, 125):
        write(tmp_path, range(0, 20, 2), epoch)
        assert read(source)[1] == list(range(0, 20, 2))
        assert used_bytes(tmp_path) <= 3 * first


def entries_of(reader, tags):
    """Those that are there are read in one call, and the others are empty."""
    there = [tag for tag in tags if reader.read([tag], np.inf)]
    data, starts, stops, _ = reader.read(there, np.inf) if there else (b"", [], [], None)
    entries = {tag: bytes(data[start:stop]) for tag, start, stop in zip(there, starts, stops)}
    return [entries.get(tag, b"") for tag in tags]


def filed(folder, tags):
    (reader := Packs(folder)).refresh()
    return entries_of(reader, tags)


@pytest.fixture
def folder(tmp_path):
    return os.path.join(tmp_path, "")


def test_light_packs_are_merged_even_while_their_writers_live(folder):
    writers = [Packs(folder) for _ in range(40)]
    for tag in range(120):
        writers[tag % 40].write(tag, b"%d" % tag)
    Packs(folder).write(120, b"120")
    assert filed(folder, range(121)) == [b"%d" % tag for tag in range(121)]
    assert len(os.listdir(folder)) == 2


def test_a_pack_without_its_index_is_swept_and_a_strangers_file_is_not(folder, tmp_path):
    writer = Packs(folder)
    for tag in range(4):
        writer.write(tag, bytes(60_000))
    only(tmp_path, "index").unlink()
    (tmp_path / "notes.pack").write_bytes(bytes(200_000))
    Packs(folder).write(0, b"new")
    assert sorted(path.stat().st_size for path in tmp_path.iterdir()) == [3, 24, 200_000]


@pytest.mark.parametrize("kind", ["pack", "index"])
def test_a_sweep_leaves_a_pack_that_it_cannot_open_just_now(folder, monkeypatch, kind):
    def short_of_files(path, mode, **options):
        if path.endswith(kind) and mode == "rb":
            raise OSError(errno.EMFILE, "Too many open files")
        return open(path, mode, **options)

    writer = Packs(folder)
    for tag in 0, 1, 1, 1, 1, 1:
        writer.write(tag, bytes(60_000))
    with monkeypatch.context() as patch:
        patch.setattr(packs, "open", short_of_files, raising=False)
        Packs(folder).write(2, b"new")
    assert filed(folder, range(3)) == [bytes(60_000), bytes(60_000), b"new"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("turns", "least_kept"), [(1, 150), (4, 50)])
def test_forks_that_write_and_sweep_at_once_keep_apart(turns, least_kept, folder, monkeypatch):
    """One turn leaves nothing to sweep. A sweep that is held up loses what is written meanwhile, to be made again."""
    monkeypatch.setattr(packs, "_FULL_WEIGHT", 20_000)
    (writer := Packs(folder)).write(1000, b"before")
    children = []
    for child in range(3):
        if not (pid := os.fork()):
            try:
                for turn in range(turns):
                    for tag in range(child, 150, 3):
                        writer.write(tag, b"%d %d" % (tag, turn))
                os._exit(0)
            finally:
                os._exit(1)
        children.append(pid)
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
    assert filed(folder, [1000]) == [b"before"]
    found = filed(folder, range(150))
    assert all(entry.startswith(b"%d " % tag) for tag, entry in enumerate(found) if entry)
    assert sum(entry.endswith(b" %d" % (turns - 1)) for entry in found) >= least_kept


def test_the_index_agrees_with_a_dict(monkeypatch):
    monkeypatch.setattr(packs, "_MOST_RECENT", 20)
    rng, ours, model, offset = np.random.default_rng(0), packs.Index(), {}, 0
    tags = [0, 2**64 - 1, *rng.integers(2**64, size=98, dtype=np.uint64).tolist()]
    for _ in range(60):
        rows = [
            (tags[rng.integers(100)], [*rng.integers(1, 5, 2).tolist(), offset := offset + 1, 9])
            for _ in range(rng.integers(1, 30))
        ]
        ours.add(np.array(rows, packs.ROW))
        for tag, place in rows:
            model[tag] = max(place, model.get(tag, place))
        if rng.random() < 0.1:
            ours.drop({2})
            model = {tag: place for tag, place in model.items() if place[packs.PACK] != 2}
        wanted = [model.get(tag, packs.NOWHERE) for tag in tags]
        assert [ours.find([tag])[0] for tag in tags] == wanted
        assert rng.random() < 0.5 or ours.find(tags) == wanted


def test_an_item_costs_a_reader_24_bytes(folder):
    tags = np.random.default_rng(0).integers(2**63, size=50_000).tolist()
    Packs(folder)._append(tags, [1] * len(tags), [b"entry"] * len(tags))
    reader = Packs(folder)
    tracemalloc.start()
    try:
        reader.refresh()
        assert tracemalloc.get_traced_memory()[0] < 25 * len(tags)
    finally:
        tracemalloc.stop()
    assert entries_of(reader, [*tags[-2:], 1]) == [b"entry", b"entry", b""]


def test_a_new_pack_that_cannot_be_written_is_deleted(folder):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            Packs(folder).write(1, bytes(2 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(folder) == []
