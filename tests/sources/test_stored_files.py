"""What the sources of records have in common."""

import contextlib
import gzip
import itertools
import json
import os
import pickle
from pathlib import Path

import fsspec
import pytest
from stored_formats import CUT_WHEN_STREAMED, FORMATS, numbers_in
from support import INT

import genloader as gl
from genloader.sources import TextLines
from genloader.sources.records import lines

each_format = pytest.mark.parametrize("suffix", FORMATS)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(lines, "LEAST_PIECE_BYTES", 256)


@pytest.fixture
def parts(write):
    """Writes the numbers below 300 to three files, and gives their pattern."""

    def parts(suffix, folder="data"):
        for n in range(3):
            path = write(f"{folder}/{n:02}.{suffix}", FORMATS[suffix].encode(range(100 * n, 100 * n + 100)))
        return path.with_name(f"*.{suffix}")

    return parts


def epoch(source, **options):
    with gl.Batches(source, **{"workers": 0, **options}) as batches:
        return numbers_in(batches)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("a/10.txt", "10"),
        ("a/*.txt", "08 09 10 9"),
        ("a/0?.txt", "08 09"),
        ("a/**/[9d].txt", "9 d"),
        ("a/**/**/d.txt", "d"),
        ("a/{08..10}.txt", "08 09 10"),
        ("a/{10..9}.txt", "10 9"),
        ("{b,a}/{9,1*}.txt", "b9 b1 9 10"),
        ("{{a..b}/9,a/{08..10..2}}.txt", "9 b9 08 10"),
        (["b/9.txt", "a/0*"], "b9 08 09"),
        ("b/[x]{1,2}", "odd"),
    ],
)
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_the_forms_of_paths(write, tmp_path, read, scheme, paths, expected):
    folder = tmp_path / ("plain" if scheme else "odd [1] {a,b}")
    contents = {f"a/{name}.txt": name for name in ("08", "09", "10", "9", ".hidden")}
    for name, line in (
        contents | {"a/c.txt/d.txt": "d", "b/9.txt": "b9", "b/1.txt": "b1", "b/[x]{1,2}": "odd"}
    ).items():
        write(folder / name, line)
    if scheme and expected == "odd":
        paths = "b/[[]x]*"  # in a URL, brackets are always a glob's
    if scheme:
        paths = [f"{scheme}{folder}/{one}" for one in ([paths] if isinstance(paths, str) else paths)]
    with contextlib.chdir(folder):
        source = TextLines(paths)
    assert read(source) == expected.split()


@pytest.mark.not_on_windows("needs symbolic links, which take a privilege there and which Wine does not make")
def test_a_glob_reads_a_folder_once_however_it_is_linked(write, tmp_path, read):
    write("v1/a.txt", "a")
    (tmp_path / "latest").symlink_to("v1")
    (tmp_path / "v1/again.txt").symlink_to("a.txt")  # a file's own link is a file
    assert read(TextLines(tmp_path / "**/*.txt")) == ["a", "a"]


@pytest.mark.not_on_windows("a backslash cannot be in a name there")
def test_a_backslash_in_a_pattern_is_an_ordinary_character(write, tmp_path, read):
    write("a\\1.txt", "one")
    assert read(TextLines(tmp_path / "a\\{1..1}.txt")) == ["one"]


def test_paths_in_no_order_are_sorted(parts):
    folder = parts("txt").parent
    assert epoch(TextLines(folder.glob("*"))) == epoch(TextLines(set(folder.iterdir()))) == list(range(300))


@pytest.mark.parametrize(
    ("paths", "error", "words"),
    [
        ("none.txt", FileNotFoundError, "No file matches .*none.txt"),
        (["data/*", "data/*.csv"], FileNotFoundError, r"No file matches .*\*.csv"),
        ("data/{00..03}.txt", FileNotFoundError, "03.txt"),
        ("data", IsADirectoryError, r"is a folder. Give a pattern, such as .*data.+\*.txt"),
        (".", IsADirectoryError, r"Give a pattern, such as .*\*\*.+\*.txt"),
        ("{0..9999}/{0..99999999999}", ValueError, "over the limit of 1,000,000 files"),
        (os.devnull, ValueError, "a pipe or a device"),
        ([], ValueError, "paths must be"),
        (3, ValueError, "paths must be"),
        ("memory://none/*.txt", FileNotFoundError, "No file matches 'memory://none"),
        ("memory://none.txt", FileNotFoundError, "There is no file 'memory://none.txt'"),
        ("file://data", IsADirectoryError, "is a folder"),
        ("nothing://a.txt", ValueError, "Protocol not known"),
    ],
)
def test_paths_that_name_nothing_to_read(parts, tmp_path, paths, error, words):
    parts("txt")
    with contextlib.chdir(tmp_path), pytest.raises(error, match=words):
        TextLines(paths).items()


@pytest.fixture
def memory(tmp_path):
    yield f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").rm(f"/{tmp_path.name}", recursive=True)


@each_format
def test_the_file_systems_of_fsspec(parts, memory, tmp_path, suffix):
    pattern, archive = parts(suffix), tmp_path / "all.zip"
    with contextlib.closing(fsspec.filesystem("zip", fo=str(archive), mode="w", compression=8)) as zipped:
        for path in pattern.parent.iterdir():
            fsspec.filesystem("memory").pipe(f"{memory}/{path.name}", path.read_bytes())
            zipped.pipe_file(f"in/{path.name}", path.read_bytes())
    make = FORMATS[suffix].source
    sources = [
        make(f"{memory}/{{00..02}}.{suffix}"),
        make(f"simplecache::{memory}/*", storage_options={"simplecache": {"cache_storage": str(tmp_path / "kept")}}),
        make("dir://*", storage_options={"fs": fsspec.filesystem("file"), "fo": str(pattern.parent)}),
    ]
    shuffled = epoch(make(pattern, stream=True), shuffle=True)
    assert [epoch(source, shuffle=True) for source in sources] == [shuffled] * len(sources)
    assert epoch(make(f"zip://in/*::{archive}")) == list(range(300))
    assert epoch(make(f"zip://in/*::{archive}", stream=False), shuffle=True) == epoch(make(pattern), shuffle=True)


@each_format
def test_the_stream_resumes_exactly_even_after_the_files_have_moved(parts, suffix, stream):
    source, options = (
        FORMATS[suffix].source(parts(suffix), stream=stream),
        {"batch_size": 16, "shuffle": True, "shuffle_buffer": 64},
    )
    assert len(source.items()) == (300 if not stream else 12 if suffix in CUT_WHEN_STREAMED else 3)
    with gl.Batches(source, **options, workers=0) as batches:
        states = [json.dumps(batches.state_dict()) for _ in batches]
        first, second = epoch(source, **options), numbers_in(batches)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(300))
    moved = FORMATS[suffix].source(parts(suffix, "moved"), stream=stream)
    for stop in range(1, len(states), 4):
        with gl.Batches(moved, **options, workers=0) as batches:
            batches.load_state_dict(json.loads(states[stop - 1]))
            assert numbers_in(batches) + numbers_in(batches) == first[16 * stop :] + second


def test_the_stream_and_its_skips_are_the_same_on_any_workers(parts, write, stream):
    sources = [form.source(parts(suffix), stream=stream).pipe(gl.Map(int, INT)) for suffix, form in FORMATS.items()]
    write("data/01.jsonl", FORMATS["jsonl"].encode(range(100, 200)).replace(b"50", b"5o"))
    source, options = gl.mix(sources), {"shuffle": True, "shuffle_buffer": 64, "on_error": "skip"}
    with pytest.warns(gl.GenloaderWarning, match="01.jsonl', line 51"):
        expected = epoch(source, **options)
        with gl.Batches(source, **options, workers=2) as batches:
            start = numbers_in(itertools.islice(batches, 5))
            state = batches.state_dict()
            for loader in batches, gl.Batches(source, **options, workers=0):
                loader.load_state_dict(state)
                assert start + numbers_in(loader) == expected
    assert len(expected) == len(FORMATS) * 300 - 1


@each_format
def test_splits_and_shards_divide_the_records(parts, suffix):
    source = FORMATS[suffix].source(parts(suffix))
    shards = [epoch(source, shuffle=True, shard=(index, 3)) for index in range(3)]
    assert sorted(itertools.chain(*shards)) == list(range(300))
    by_file = gl.split(source, {"a": 0.34, "b": 0.66}, group="path")
    assert sorted(epoch(by_file["a"]) + epoch(by_file["b"])) == list(range(300))
    assert len({number // 100 for number in epoch(by_file["a"])}) == 1


@each_format
def test_each_record_is_an_item_with_its_path_and_row(parts, suffix):
    source = FORMATS[suffix].source(pattern := parts(suffix))
    item = source.items()[123]
    assert (item.path, item.row, len(gl.Batches(source, 7))) == (pattern.with_name(f"01.{suffix}"), 23, 43)
    with gl.Batches(source, 50, shuffle=True, workers=0) as batches:
        for items, numbers in batches.with_items():
            assert [100 * int(item.path.stem) + item.row for item in items] == numbers_in([numbers])


@each_format
def test_a_streamed_source_is_split_only_by_position(parts, suffix):
    source = FORMATS[suffix].source(parts(suffix), stream=True)
    with pytest.raises(ValueError, match=r"pieces of files.* stream=False.* by='position'"):
        gl.split(source, {"a": 0.7, "b": 0.3})
    divided = gl.split(source, {"a": 0.7, "b": 0.3}, by="position")
    assert sorted(epoch(divided["a"]) + epoch(divided["b"])) == list(range(300))


@each_format
@pytest.mark.parametrize("change", ["replace", "cut", "remove"])
def test_a_file_that_changes_while_it_is_read_is_never_skipped(parts, write, suffix, change, stream):
    source = FORMATS[suffix].source(parts(suffix), stream=stream)
    with gl.Batches(source, workers=0, on_error="skip") as batches:
        path = write(f"data/01.{suffix}", FORMATS[suffix].encode(range(200, 100, -1) if change == "replace" else [1]))
        path.unlink() if change == "remove" else os.utime(path, (1, 1))
        with pytest.raises((ValueError, FileNotFoundError), match=rf"01.{suffix}'(: it has changed| cannot be opened)"):
            list(batches)


def test_a_file_that_is_cut_under_an_open_piece_is_an_error(write):
    path = write("a.gz", gzip.compress(os.urandom(2**19).hex("\n", 32).encode(), 1))
    source = TextLines(path, stream=True)
    samples = iter(source.generate(source.items()[0], None))
    next(samples)
    os.truncate(path, 2**18)
    with pytest.raises(ValueError, match="it has changed from"):
        list(samples)


def test_a_subclass_may_give_any_number_of_samples_for_a_record(parts, stream):
    class Twice(TextLines):
        def generate(self, item, rng):
            for line in super().generate(item, rng):
                yield from (line, line)

    assert epoch(Twice(parts("txt"), stream=stream)) == sorted([*range(300)] * 2)


@each_format
def test_a_state_tells_the_parts_of_a_split_apart(write, suffix):
    for name in "abcd"[: 4 if suffix == "tar" else 1]:
        path = write(f"{name}.{suffix}", FORMATS[suffix].encode(range(100)))
    first, second = gl.split(FORMATS[suffix].source(path.with_name("*")), {"a": 0.5, "b": 0.5}).values()
    with pytest.raises(ValueError, match="checksum of items"):
        gl.Batches(second).load_state_dict(gl.Batches(first).state_dict())


@each_format
def test_a_config_keeps_urls_and_globs(parts, write, suffix):
    pattern = parts(suffix, "odd [1]/data")
    url = f"file://{parts(suffix).parent}/{{00..01}}.{suffix}"
    for paths, expected in [
        (f"data/{pattern.name}", range(300)),
        ([f"data/02.{suffix}", url], [*range(200, 300), *range(200)]),
        (url, range(200)),
    ]:
        config = write("odd [1]/a.json", json.dumps({"source": FORMATS[suffix].config | {"paths": paths}}))
        assert numbers_in(gl.Batches.from_config(config, workers=0)) == list(expected)


@each_format
@pytest.mark.parametrize("is_remote", [False, True])
def test_the_cache_notices_a_changed_file(tmp_path, memory, suffix, is_remote):
    def save(numbers, time):
        fsspec.filesystem("memory").pipe(f"{memory}/a", data := FORMATS[suffix].encode(numbers))
        (tmp_path / "a").write_bytes(data)
        os.utime(tmp_path / "a", (time, time))

    def cached():
        source = FORMATS[suffix].source(f"{memory}/a" if is_remote else tmp_path / "a")
        with gl.Batches(gl.cache(source, tmp_path / "cache"), workers=0) as batches:
            return numbers_in(batches), sum(path.stat().st_size for path in Path(tmp_path, "cache").rglob("*"))

    save([1, 2, 3], 1)
    assert cached() == cached()
    save([3, 2, 1], 2)
    assert cached()[0] == [3, 2, 1]


@each_format
def test_the_source_takes_no_list_of_files_to_the_workers(parts, write, suffix):
    before = len(pickle.dumps(FORMATS[suffix].source(pattern := parts(suffix))))
    write(f"data/03.{suffix}", FORMATS[suffix].encode([1]))
    (source := FORMATS[suffix].source(pattern)).items()
    assert len(pickle.dumps(source)) == before
