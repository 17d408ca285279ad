"""The index that makes each record an item: where it is kept, when it is built, and what keys it allows."""

import collections
import errno
import gzip
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import filelock
import numpy as np
import pandas as pd
import pytest
from stored_formats import FORMATS, numbers_in
from support import INT

import genloader as gl
from genloader.sources import Csv, JsonLines, Parquet, TarShards, TextLines


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("GENLOADER_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def indexes_in(home):
    return {path: path.stat().st_mtime_ns for path in home.glob("*/*") if not path.suffix}


def epoch(source, **options):
    with gl.Batches(source, **{"workers": 0, **options}) as batches:
        return numbers_in(batches)


def test_an_index_is_built_once_and_never_beside_the_data(write, home):
    path = write("data/a.txt", "1\n2\n")
    epoch(TextLines(path))
    built = indexes_in(home)
    assert (epoch(TextLines(path)), indexes_in(home), len(built)) == ([1, 2], built, 1)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.not_on_windows("a file has no time of change there that a program cannot set")
def test_a_changed_file_gets_a_new_index_even_with_its_old_size_and_date(write, home):
    for text, numbers in ("1\n234\n", [1, 234]), ("123\n4\n", [123, 4]):
        os.utime(path := write("a.txt", text), (1, 1))
        assert epoch(TextLines(path)) == numbers
    assert len(indexes_in(home)) == 1


@pytest.mark.parametrize("suffix", FORMATS)
def test_the_cache_folder_may_be_emptied_under_a_loader(write, home, suffix):
    with gl.Batches(FORMATS[suffix].source(write("a", FORMATS[suffix].encode(range(9)))), workers=0) as batches:
        shutil.rmtree(home)
        assert numbers_in(batches) == list(range(9))


def test_an_index_that_was_cut_short_is_built_again(write, home):
    epoch(source := TextLines(write("a.txt", "1\n2\n3\n")))
    (index,) = indexes_in(home)
    os.truncate(index, index.stat().st_size - 8)
    assert epoch(source) == [1, 2, 3]


def test_a_job_that_is_killed_while_it_builds_leaves_nothing_in_the_way(write, home):
    path = write("a.gz", gzip.compress(b"1\n2\n"))
    code = (
        "import os, sys, genloader as gl; os.fsync = lambda _: os._exit(9); gl.sources.TextLines(sys.argv[1]).items()"
    )
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == 9
    assert not indexes_in(home)
    assert (epoch(TextLines(path)), list(home.rglob("*.unfinished"))) == ([1, 2], [])


def test_jobs_that_start_together_build_an_index_once(write, monkeypatch):
    path, finished = write("a.gz", gzip.compress(b"1\n" * 100_000)), []
    monkeypatch.setattr(os, "fsync", finished.append)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: len(TextLines(path).items()), range(4))) == [100_000] * 4
    assert len(finished) == 1


@pytest.mark.parametrize("name", ["a.gz", "a.parquet"])
def test_what_would_not_fit_is_refused_before_anything_is_written(write, home, monkeypatch, name):
    if name == "a.gz":
        source = TextLines(write(name, gzip.compress(os.urandom(2**20).hex("\n", 1).encode(), 1)))
    else:
        source = Parquet(write(name, pd.DataFrame({"x": np.zeros(10**6)}).to_parquet()))
    usage = shutil.disk_usage(".")._replace(free=2_500_000)
    assert source.paths[0].stat().st_size < usage.free
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match=r"MB are free. Pass stream=True"):
        gl.Batches(source)
    assert not home.exists()


def test_a_disk_that_fills_up_gives_the_cure_and_keeps_no_part(write, home, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left on device. Pass stream=True"):
        TextLines(write("a.txt", "a")).items()
    assert {path.suffix for path in home.glob("*/*")} <= {".lock"}


def test_a_cache_folder_that_cannot_be_made_gives_the_cure(write):
    write("home", "a file is in the way")
    with pytest.raises(OSError, match="set GENLOADER_HOME to another folder"):
        TextLines(write("a.txt", "a")).items()


@pytest.fixture(params=["jsonl", "parquet", "csv"])
def visits(request, tmp_path):
    """600 rows in two files, sorted by label. The samples hold only their numbers."""
    frame = pd.DataFrame({"n": range(600), "label": [0] * 500 + [1] * 100, "user": [f"u{n // 10}" for n in range(600)]})
    for name, part in ("a", frame[:250]), ("b", frame[250:]):
        part.to_json(tmp_path / f"{name}.jsonl", orient="records", lines=True)
        part.to_parquet(tmp_path / f"{name}.parquet")
        part.to_csv(tmp_path / f"{name}.csv")
    paths = tmp_path / f"*.{request.param}"
    return (
        JsonLines(paths, {"n": INT})
        if request.param == "jsonl"
        else {"parquet": Parquet, "csv": Csv}[request.param](paths, ["n"])
    )


def test_a_split_is_stratified_by_a_column(visits):
    parts = gl.split(visits, {"a": 0.7, "b": 0.2, "c": 0.1}, stratify="label")
    numbers = [epoch(part) for part in parts.values()]
    assert [np.bincount(np.array(part) >= 500).tolist() for part in numbers] == [[350, 70], [100, 20], [50, 10]]
    assert sorted(np.concatenate(numbers)) == list(range(600))


def test_folds_keep_a_columns_groups_together(visits):
    for _, validation in gl.folds(visits, 5, stratify="label", group="user"):
        assert set(collections.Counter(item.user for item in validation.items()).values()) == {10}
        assert np.bincount([item.label for item in validation.items()]).tolist() == [100, 20]


def test_a_subset_and_a_sampler_see_the_columns(visits):
    later = gl.subset(visits, lambda item: item.n >= 400 and item.user != "u40")
    numbers = epoch(later, sampler=gl.samplers.Balanced("label"))
    assert (min(numbers), sum(number >= 500 for number in numbers)) == (410, 95)


def test_a_key_that_names_no_column_lists_those_that_there_are(visits):
    with pytest.raises(ValueError, match="no column 'lable'; they have 'n', 'label', 'user'"):
        gl.split(visits, {"a": 0.5, "b": 0.5}, stratify="lable")


def test_a_key_may_name_a_member_of_a_shard(write):
    items = TarShards(write("a.tar", FORMATS["tar"].encode([7, 8]))).items()
    assert [(item.cls, item.__key__) for item in items] == [(7, "7"), (8, "8")]


@pytest.mark.parametrize(
    "values", [[1, 127, 128], [-129, 0, 5], [1, 2, 2**63 - 1], [1, 2, 2**70], [1, 2, 0.5], [1, 0, True]]
)
def test_a_columns_values_stay_as_they_are(write, monkeypatch, values):
    monkeypatch.setattr("genloader.sources.records.source._VALUES_AT_ONCE", 2)
    path = write("a.jsonl", "".join(f'{{"n": 0, "v": {json.dumps(value)}}}\n' for value in values))
    assert repr([item.v for item in JsonLines(path, {"n": INT}).items()]) == repr(values)


def test_a_bad_record_has_no_value_and_shifts_no_other(write):
    path = write("a.jsonl.gz", gzip.compress(b'{"n": 1, "in": {"y": "a"}}\n\xff\n\n{"n\n{"n": 4, "in": {"y": "b"}}\n'))
    assert [getattr(item, "in.y") for item in JsonLines(path, {"n": INT}).items()] == ["a", None, None, "b"]


def test_a_new_file_moves_few_records_to_the_other_side(write):
    def validation():
        return set(epoch(gl.split(TextLines(path.with_name("*.txt")), {"a": 0.8, "b": 0.2})["b"]))

    path = write("b.txt", FORMATS["txt"].encode(range(2000)))
    before = validation()
    write("a.txt", FORMATS["txt"].encode(range(2000, 2100)))
    assert len(before) == 400
    assert len(before ^ (validation() - set(range(2000, 2100)))) < 20


def test_a_file_that_is_listed_twice_does_not_leak_across_a_split(write):
    path = write("a.txt", FORMATS["txt"].encode(range(50)))
    first, second = gl.split(TextLines([path, path]), {"a": 0.5, "b": 0.5}).values()
    assert set(epoch(first)).isdisjoint(epoch(second))


def test_shards_of_unequal_files_are_equally_long(write):
    paths = [write(name, FORMATS["txt"].encode(numbers)) for name, numbers in [("a", range(90)), ("b", range(90, 100))]]
    shards = [epoch(TextLines(paths), shuffle=True, shard=(index, 4)) for index in range(4)]
    assert (list(map(len, shards)), sorted(np.concatenate(shards))) == ([25] * 4, list(range(100)))


def test_a_split_and_its_cache_work_in_workers(visits, tmp_path):
    part = gl.split(visits, {"a": 0.9, "b": 0.1}, stratify="label")["b"]
    assert epoch(gl.cache(part, tmp_path / "cache"), shuffle=True, workers=1) == epoch(part, shuffle=True)


def test_an_earlier_state_is_told_how_to_get_its_pieces_back(write):
    path = write("a.txt", "1\n2\n")
    state = json.loads(json.dumps(gl.Batches(TextLines(path, stream=True)).state_dict()))
    del state["loader"]["checksum of all items"]
    with pytest.raises(ValueError, match="stream=True gives the earlier pieces"):
        gl.Batches(TextLines(path)).load_state_dict(state)


@pytest.mark.parametrize("group", [None, np.arange(997) // 3])
@pytest.mark.parametrize("stratify", [None, np.arange(997) % 7 // 2])
def test_records_are_dealt_in_their_shares_however_many_are_taken_at_once(write, monkeypatch, stratify, group):
    def rows():
        parts = gl.split(source, {"a": 0.6, "b": 0.3, "c": 0.1}, 3, stratify, group)
        return [[item.row for item in part.items()] for part in parts.values()]

    source = TextLines(write("a.txt", "\n" * 997))
    at_once = rows()
    monkeypatch.setattr("genloader.pipeline.dealing._ROWS_AT_ONCE", 100)
    assert rows() == at_once
    np.testing.assert_allclose(list(map(len, at_once)), [598, 299, 100], atol=0 if group is None else 2)


def test_all_the_earlier_indexes_of_a_changed_file_are_removed(write, home):
    path = write("a.csv", "n,label\n1,a\n2,b\n")
    assert Csv(path).items()[0].label == "a"
    epoch(Csv(path, ["n"]))
    assert len(indexes_in(home)) == 3
    write("a.csv", "n,label\n1.5,a\n")  # Another type makes another recipe.
    Csv(path).items()
    assert len(indexes_in(home)) == 1


def test_a_new_index_leaves_the_current_ones_and_those_of_other_files(write, home):
    path = write("a.csv", "n,label\n1,a\n2,b\n")
    Csv(path).items()
    Csv(other := write("b.csv", "n\n1\n")).items()
    other.write_text("n\n22\n")
    before = indexes_in(home)
    Csv(path, ["n"]).items()
    assert before.items() < indexes_in(home).items()


def test_an_unfinished_index_is_removed_only_once_its_job_has_gone(write, home):
    Csv(path := write("a.csv", "n,x\n1,2\n")).items()
    (index,) = indexes_in(home)
    unfinished = index.rename(f"{index}.unfinished")
    with filelock.FileLock(f"{index}.lock"):
        Csv(path, ["n"]).items()
        assert unfinished.exists()
    Csv(path, ["x"]).items()
    assert not unfinished.exists()


def test_a_key_means_the_column_named_path_and_not_the_records_file(write):
    paths = [write(f"{file}.csv", "path,n\n" + "".join(f"{n}.jpg,{n}\n" for n in range(10))) for file in "ab"]
    first, second = gl.split(Csv(paths, ["n"]), {"a": 0.5, "b": 0.5}, group="path").values()
    assert set(epoch(first)).isdisjoint(epoch(second))
