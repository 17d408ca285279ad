"""Entries in each version of the format are found and read by every later one."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import xxhash

from genloader.caching import cache

HERE = Path(__file__).parent


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return runpy.run_path(str(HERE / "cache_v1_source.py"))["build"]()


def epoch(source):
    return [sample for item in source.items() for sample in source.generate(item, np.random.default_rng(0))]


def contents(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("fixture", ["cache_v1", "cache_v2"])
def test_stored_entries_are_read_without_computing(source, monkeypatch, fixture):
    computed = epoch(source)
    monkeypatch.setenv("CACHE_MUST_BE_WARM", "1")
    stored = epoch(cache(source, shutil.copytree(HERE / fixture, "store"), version="one"))
    np.testing.assert_equal(stored, computed)
    np.testing.assert_equal(stored[2][0], [[3, 4], [6, 8]])
    assert (stored[2][1]["label"], list(stored[2][1]["words"])) == (1, ["Recording", "é", b"\xff"])


@pytest.fixture
def pinned_number(monkeypatch):
    monkeypatch.setattr("secrets.randbelow", lambda _: 0x12345677)


def test_version_2_is_written_byte_for_byte(source, pinned_number):
    epoch(cache(source, "store", version="one"))
    assert contents(Path("store")) == contents(HERE / "cache_v2")


def test_a_large_entry_of_version_2_is_as_in_version_1(source, monkeypatch):
    monkeypatch.setattr("genloader.caching.store._PACKED_BYTES", -1)
    epoch(cache(source, "store", version="one"))
    assert contents(Path("store/v2")) == contents(HERE / "cache_v1/v1")


def test_one_pass_packs_version_1_and_leaves_it_as_it_was(source, monkeypatch, pinned_number):
    monkeypatch.setenv("CACHE_MUST_BE_WARM", "1")
    for _ in range(2):
        epoch(cache(source, shutil.copytree(HERE / "cache_v1", "store", dirs_exist_ok=True), version="one"))
        assert contents(Path("store")) == contents(HERE / "cache_v1") | contents(HERE / "cache_v2")


def test_version_1_is_read_where_it_cannot_be_packed(source, monkeypatch):
    computed = epoch(source)
    monkeypatch.setenv("CACHE_MUST_BE_WARM", "1")
    shutil.copytree(HERE / "cache_v1", "store")
    Path("store/v2").write_text("in the way")
    np.testing.assert_equal(epoch(cache(source, "store", version="one")), computed)


def test_version_2_is_as_the_manual_describes_it():
    (path,) = HERE.glob("cache_v2/v2/*/*.pack")
    pack, counts = path.read_bytes(), []
    for row in np.fromfile(path.with_suffix(".index"), "<u4").reshape(-1, 6):
        assert np.bitwise_xor.reduce(row) == int(path.stem, 16)
        entry = pack[row[4] : row[4] + row[5]]
        assert entry[:8] == row[:2].tobytes()
        assert path.parent.name.startswith(f"Pinned-{entry[16:24].hex()}")
        assert xxhash.xxh3_64_intdigest(entry[:-8]).to_bytes(8, "little") == entry[-8:]
        parts, rest = [], entry[24:-8]
        while rest:
            end = 4 + int.from_bytes(rest[:4], "little")
            parts, rest = [*parts, rest[4:end]], rest[end:]
        stamps, drawer, *records = parts
        counts.append((stamps, drawer, len(records)))
    assert counts == [(b"5,1700000000000000000;", b"", 3), (b"", b"", 1), (b"", b"", 3), (b"", b"", 3)]
