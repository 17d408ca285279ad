"""Of the entries that release 1.0.0 stored, only those of the files that it misread are computed again."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import genloader as gl
from genloader.caching import store
from genloader.caching.entry import Writer
from genloader.caching.keys import item_key
from genloader.sources import ImageFolder, Manifest, SignalFolder, misread

pytestmark = pytest.mark.filterwarnings("error")

STORED = 99  # which no file holds
ROWS = "".join(f"{time},1\n" for time in range(2000))


def as_released(source, directory, shape=(1, 1), dtype="float32"):
    """A cache of the source that finds an entry of version 1 for each item, in which every value is `STORED`."""
    cached = gl.cache(source, directory)
    folder = f"{directory}/v1/{Path(cached._store._folder).name[:-25]}-{cached._released_key[:12].hex()}/"
    for item in cached.items():
        writer = Writer(str(directory), *store._file_of(item_key(item), folder, cached._released_key))
        writer.add([cached._records.encode(np.full(shape, STORED, dtype))])
        writer.publish("")
        writer.close()
    return gl.cache(source, directory)


def are_kept(cached, workers=0):
    with gl.Batches(cached, None, workers=workers) as samples:
        return [bool((sample == STORED).all()) for sample in samples]


@pytest.fixture
def signals(tmp_path):
    (root := tmp_path / "signals").mkdir()
    (root / "a.csv").write_text("time,x\n" + ROWS)
    (root / "b.csv").write_text("time,x\n" + ROWS + "Subtotal,2000\n" + ROWS)
    (root / "c.tsv").write_text('time\tx\n"go\t1\non\t1\nstop"\t1\n' + ROWS.replace(",", "\t"))
    np.save(root / "d.npy", np.ones(3))
    return SignalFolder(root, ["x"])


class Holder(gl.Source):
    def __init__(self, source):
        self.held, self.signature = source, source.signature

    def items(self):
        return [{"own": item} for item in self.held.items()]

    def sample(self, item, rng):
        return self.held.sample(item["own"], rng)


class ByNumber(Holder):
    def items(self):
        return range(2)

    def sample(self, item, rng):
        return self.held.sample(self.held.items()[item], rng)


class Ones(gl.Source):
    signature = gl.Field((None, 1), "float32")

    def items(self):
        return range(1)

    def sample(self, item, rng):
        return np.ones((1, 1))


@pytest.mark.parametrize("wrap", ["bare", "piped", "wrapped", "cached"])
def test_a_misread_file_costs_only_its_own_entry(signals, tmp_path, wrap):
    source = {
        "bare": lambda: signals,
        "piped": lambda: signals.pipe(gl.Map(np.abs)),
        "wrapped": lambda: Holder(signals),
        "cached": lambda: gl.cache(signals, tmp_path / "inner"),
    }[wrap]()
    cached = as_released(source, tmp_path / "cache")
    assert are_kept(cached, workers=int(wrap == "piped")) == are_kept(cached) == [True, False, False, True]


def test_parts_and_mixes_keep_the_other_entries(signals, tmp_path):
    for part in gl.split(as_released(signals, tmp_path / "cache").source, {"a": 0.5, "b": 0.5}).values():
        expected = [item.path.stem in "ad" for item in part.items()]
        assert are_kept(gl.cache(part, tmp_path / "cache")) == expected
    mixed = gl.mix([signals, Ones()])
    expected = [number == 1 or item.path.stem in "ad" for number, item in mixed.items()]
    assert are_kept(as_released(mixed, tmp_path / "mixed")) == expected


def test_items_that_do_not_tell_their_file_depend_on_all(signals, tmp_path):
    assert are_kept(as_released(ByNumber(signals), tmp_path / "one")) == [False, False]
    for name in "b.csv", "c.tsv":
        (signals.root / name).unlink()
    assert are_kept(as_released(ByNumber(signals), tmp_path / "two")) == [True, True]


@pytest.mark.parametrize("is_writable", [True, False])
@pytest.mark.parametrize("length", [1, 20_000])
def test_a_file_is_checked_once(signals, tmp_path, monkeypatch, length, is_writable):
    def full(*_):
        raise OSError

    for name in "b.csv", "c.tsv":
        (signals.root / name).unlink()
    checked, check = [], misread.was_misread
    monkeypatch.setattr(misread, "was_misread", lambda path, how: checked.append(path.name) or check(path, how))
    cached = as_released(signals, tmp_path / "cache", (length, 1))
    assert not checked
    if not is_writable:
        monkeypatch.setattr(store.Packs, "write", full)
    again = gl.cache(signals, tmp_path / "cache") if is_writable else cached
    assert are_kept(cached) == are_kept(again) == [True, True]
    assert checked == ["a.csv", "d.npy"]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_an_orientation_behind_a_broken_tag_is_computed_again(tmp_path, format):
    broken, turned = struct.pack("<HHII", 271, 2, 8, 0xFFFF), struct.pack("<HHII", 274, 3, 1, 6)
    for name, tags in ("a", []), ("b", [turned]), ("c", [broken, turned]), ("d", [broken]):
        exif = b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(tags)) + b"".join(tags) + bytes(4)
        Image.new("L", (4, 2)).save(file := io.BytesIO(), format, exif=exif)
        (tmp_path / f"{name}.{format}").write_bytes(file.getvalue())
    (table := tmp_path / "list.csv").write_text("file\n" + "".join(f"{name}.{format}\n" for name in "abcd"))
    expected = [True, True, False, True]
    for source in ImageFolder(tmp_path), Manifest(table):
        assert are_kept(as_released(source, tmp_path / ".cache", (1, 1, 3), "uint8")) == expected
    masks = Manifest(table, kinds={"file": "mask"})
    assert are_kept(as_released(masks, tmp_path / ".cache", dtype="int32")) == expected
