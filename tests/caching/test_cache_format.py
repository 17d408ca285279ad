"""Folders of versions 1 and 2 are adopted, and version 3 is written as the manual describes it."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import xxhash
from support import Numbers

import genloader as gl

HERE = Path(__file__).parent
old_versions = pytest.mark.parametrize("version", ["v1", "v2"])


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return runpy.run_path(str(HERE / "cache_v1_source.py"))["build"]


def old_folder(version):
    (folder,) = Path(shutil.copytree(HERE / f"cache_{version}", "store", dirs_exist_ok=True), version).iterdir()
    return folder


def epoch(source):
    return [sample for item in source.items() for sample in source.generate(item, np.random.default_rng(0))]


def contents(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@old_versions
@pytest.mark.parametrize("is_large", [False, True])
def test_adopted_entries_are_read_without_computing(version, is_large, build, monkeypatch):
    if is_large and version == "v1":
        monkeypatch.setattr("genloader.caching.store._PACKED_BYTES", -1)
    computed, folder = epoch(build()), old_folder(version)
    before = contents(folder)
    gl.cache(build(), "store").adopt(folder)
    monkeypatch.setenv("CACHE_MUST_BE_WARM", "1")
    np.testing.assert_equal(stored := epoch(gl.cache(build(), "store")), computed)
    assert (stored[2][1]["label"], list(stored[2][1]["words"])) == (1, ["Recording", "é", b"\xff"])
    assert contents(folder) == before


@old_versions
def test_the_entries_of_items_that_a_part_lacks_are_adopted_too(version, build, monkeypatch):
    gl.cache(gl.subset(build(), [3]), "store").adopt(old_folder(version))
    monkeypatch.setenv("CACHE_MUST_BE_WARM", "1")
    assert len(epoch(gl.cache(build(), "store"))) == 10


@old_versions
def test_an_adopted_entry_whose_file_has_changed_is_computed_again(version, build, monkeypatch):
    source = build()
    Path("recording.txt").write_text("another sound")
    gl.cache(source, "store").adopt(old_folder(version))
    monkeypatch.setenv("CACHE_MUST_BE_WARM", "1")
    with pytest.raises(RuntimeError, match=r"Recording.*was not found"):
        epoch(gl.cache(source, "store"))


@old_versions
def test_nothing_is_adopted_if_the_source_now_gives_other_samples(version, build):
    with pytest.raises(ValueError, match=r"differs from what Pinned gives now, so nothing was adopted"):
        gl.cache(build(factor=3), "store").adopt(old_folder(version))
    assert not Path("store/v3").exists()


def test_a_folder_of_other_items_is_refused(build):
    with pytest.raises(ValueError, match="has no entry for any item of Numbers"):
        gl.cache(Numbers(3), "store").adopt(old_folder("v2"))


@pytest.mark.parametrize("given", ["store", "store/v2"])
def test_a_folder_of_folders_names_one_within_it(given, build):
    folder = old_folder("v2")
    with pytest.raises(ValueError, match=f"the folder of one source, such as .*{folder.name}"):
        gl.cache(build(), "store").adopt(given)


def test_a_damaged_old_entry_is_passed_over(build):
    computed, folder = epoch(build()), old_folder("v1")
    entry = sorted(folder.glob("*/*"))[0]
    entry.write_bytes(entry.read_bytes()[:-1] + b"!")
    np.testing.assert_equal(epoch(gl.cache(build(), "store").adopt(folder)), computed)


def test_a_large_entry_is_as_the_manual_describes_it(tmp_path):
    row = np.arange(10_000, dtype="<i8")
    epoch(gl.cache(gl.sources.Arrays(row[np.newaxis]), tmp_path))
    (path,) = tmp_path.glob("v3/*/??/*")
    frames, rest = [], path.read_bytes()
    while rest:
        size, checksum = np.frombuffer(rest, "<u8", 2).tolist()
        frames, rest = [*frames, rest[16 : 16 + size]], rest[16 + size :]
        assert xxhash.xxh3_64_intdigest(frames[-1]) == checksum
    assert frames[0].startswith(b"genloader cache 3\n")
    assert frames[1:] == [row.tobytes()]


def test_version_3_is_as_the_manual_describes_it(build):
    class Reads(Numbers):
        def items(self):
            return [Path("recording.txt"), 7]

        def sample(self, item, rng):
            return len(Path("recording.txt").read_bytes())

    build()
    epoch(gl.cache(Reads(), "store"))
    (path,) = Path("store/v3").glob("*/*.pack")
    pack, found = path.read_bytes(), []
    for row in np.fromfile(path.with_suffix(".index"), "<u4").reshape(-1, 6):
        assert np.bitwise_xor.reduce(row) == int(path.stem, 16)
        entry = pack[row[4] : row[4] + row[5]]
        assert entry[:8] == row[:2].tobytes()
        assert path.parent.name.startswith(f"Reads-{entry[16:24].hex()}")
        assert xxhash.xxh3_64_intdigest(entry[:-8]).to_bytes(8, "little") == entry[-8:]
        parts, rest = [], entry[24:-8]
        while rest:
            end = 4 + int.from_bytes(rest[:4], "little")
            parts, rest = [*parts, rest[4:end]], rest[end:]
        found.append(parts)
    stamp, record = b"5,1700000000000000000;", (5).to_bytes(8, "little")
    assert found == [[stamp, b"", record], [b"", b"recording.txt\0" + stamp, record]]
