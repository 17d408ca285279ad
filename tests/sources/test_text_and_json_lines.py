import bz2
import gzip
import io
import itertools
import json
import lzma
import re
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import genloader as gl
from genloader.sources import JsonLines, TextLines
from genloader.sources.records import lines as line_pieces

INT, TEXT = gl.Field((), "int64"), gl.Field((), "string")
PEERS = Path(__file__).with_name("written_by_peers")


def zipped(data, *names):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names or ["a.txt", "__MACOSX/._a.txt"]:
            archive.writestr(name, data)
    return file.getvalue()


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "XZ": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
    "zip": zipped,
}


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(line_pieces, "LEAST_PIECE_BYTES", 16)


@settings(max_examples=150, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([b"a", "é".encode(), b"\n", b"\r", b"\r\n", b"\xff", b"bcd"]), min_size=1, max_size=20),
    st.lists(st.integers(1, 4), min_size=4, max_size=4),
)
def test_every_line_comes_once_with_its_number_wherever_the_cuts_fall(tmp_path_factory, told, parts, sizes):
    path = tmp_path_factory.mktemp("cut") / "cut.txt"
    path.write_bytes(data := b"".join(parts))
    is_from_a_mac = b"\n" not in data and b"\r" in data.replace(b"\xff", b"")[:-1]
    *ended, last = re.split(rb"\r" if is_from_a_mac else rb"\r?\n", data)
    expected = [*ended, last.removesuffix(b"\r")] if last else ended
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("genloader.sources.text.CHUNK_BYTES", sizes[-1])
        for name, size in zip(["USUAL_PIECE_BYTES", "_OVERHANG_BYTES", "_COUNTED_BYTES", "_SCANNED_BYTES"], sizes):
            patch.setattr(line_pieces, name, size)
        found = told(TextLines(path, stream=True))
        assert told(TextLines(path)) == found
    assert len(found) == len(expected)
    for number, (line, got) in enumerate(zip(expected, found), 1):
        assert f"line {number}: this is not utf-8" in got if b"\xff" in line else got == line.decode()


def test_only_line_endings_part_lines(write, read):
    lines = ["a\N{LINE SEPARATOR}b\x0c\x85", "", " c\t", "\N{REPLACEMENT CHARACTER}"]
    assert read(TextLines(write("a.txt", "\r\n".join(lines)))) == lines


@pytest.mark.parametrize(
    ("saved", "given", "is_cut"),
    [
        ("utf-8-sig", "utf-8", True),
        ("shift_jis",) * 2 + (True,),
        ("utf-16",) * 2 + (False,),
        ("iso2022_jp",) * 2 + (False,),
    ],
)
def test_encodings(write, read, small_pieces, saved, given, is_cut):
    lines = [f"上{n}表" for n in range(30)]
    source = TextLines(write("a.txt", "\r\n".join(lines).encode(saved)), encoding=given, stream=True)
    assert read(source) == read(TextLines(source.paths, encoding=given)) == lines
    assert (len(source.items()) > 1) == is_cut


@pytest.mark.parametrize("saved", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_as_the_cause(write, saved):
    with pytest.raises(ValueError, match=r"a.txt', line 1: this is not utf-8 text.* Pass its encoding"):
        list(gl.Batches(TextLines(write("a.txt", "café\n".encode(saved))), workers=0))


@pytest.mark.parametrize("data", [b"a\0", gzip.compress(b"a", mtime=0)])
def test_a_nul_is_named_as_the_cause(write, told, data):
    assert re.search(r"line 1: .* holds a NUL.* must end in \.gz", told(TextLines(write("a.txt", data)))[0])


@pytest.mark.parametrize("encoding", ["utf-9", "hex", None])
def test_an_unknown_encoding_is_refused(write, encoding):
    with pytest.raises(ValueError, match="encoding must be"):
        TextLines(write("a.txt", "a"), encoding=encoding)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_file_never_ends_early(write, read, small_pieces, suffix, stream):
    lines = [str(n**5) for n in range(500)]
    whole = COMPRESSORS[suffix]("".join(f"{line}\n" for line in lines).encode())
    source = TextLines(write(f"a.txt.{suffix}", whole), stream=stream)
    assert (len(source.items()), read(source)) == (1 if stream else 500, lines)
    if suffix != "zip":
        assert read(TextLines(write(f"joined.{suffix}", whole * 2), stream=stream)) == lines * 2
    damaged_later = [] if suffix == "zip" else [whole + b"?" + whole[1:] + whole * 100]
    for broken in whole[:-2], whole[:300], whole[:2], b"", b"plain text\n", *damaged_later:
        with pytest.raises(ValueError, match=rf"b.{suffix}': the (file is empty|.* truncated or damaged)"):
            read(TextLines(write(f"b.{suffix}", broken), stream=stream))


@pytest.mark.parametrize("suffix", ["gz", "bz2", "XZ"])
def test_zeros_may_follow_a_compressed_file(write, read, suffix):
    assert read(TextLines(write(f"a.{suffix}", COMPRESSORS[suffix](b"a\n") + bytes(2**17)))) == ["a"]


@pytest.mark.parametrize("suffix", ["bz2", "XZ"])
def test_a_stream_that_python_would_pass_over_is_an_error(write, read, suffix):
    padded = COMPRESSORS[suffix](b"a\n") + bytes(2**18)
    with pytest.raises(ValueError, match="more follows the last stream"):
        read(TextLines(write(f"a.{suffix}", padded * 2)))


def test_one_compressed_file_is_too_few_for_shards(write):
    with pytest.raises(ValueError, match=r"for 2 shards\. Shards share whole items, so cut the data into more"):
        list(gl.Batches(TextLines(write("a.gz", gzip.compress(b"a\nb\n")), stream=True), shard=(0, 2), workers=0))


def test_a_zip_of_several_files_tells_how_to_choose(write, read):
    path = write("a.zip", zipped(b"x\n", "1.txt", "2.txt", "3.csv"))
    with pytest.raises(ValueError, match="zip://"):
        read(TextLines(path))
    assert read(TextLines(f"zip://*.txt::{path}")) == ["x", "x"]


def test_the_list_of_pieces_stays_short(write, monkeypatch):
    for name, value in {"USUAL_PIECE_BYTES": 4, "_MANY_PIECES": 100}.items():
        monkeypatch.setattr(line_pieces, name, value)
    assert len(TextLines(write("a.txt", bytes(10_000)), stream=True).items()) == 157


def test_the_cuts_are_pinned(tmp_path):
    """They are in users' states and splits."""
    counts = []
    for size in 1, 2**16, 2**16 + 1, 10**6, 10**8, 10**9:
        with open(tmp_path / "a.txt", "wb") as file:
            file.truncate(size)
        counts.append(len(items := TextLines(tmp_path / "a.txt", stream=True).items()))
        assert [0, *(item.stop for item in items)] == [*(item.start for item in items), size]
    assert counts == [1, 1, 2, 16, 191, 1908]


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_a_line_over_the_limit_costs_only_itself(write, told, monkeypatch, name, stream):
    monkeypatch.setattr(line_pieces, "MAX_LINE_CHARACTERS", 2**18)
    data = b"a\n" + b"x" * 2**23 + b"\n\0\n" + b"y" * 2**18 + b"\n" + b"z" * (2**18 + 1)
    source = TextLines(write(name, gzip.compress(data, 1) if name.endswith("gz") else data), stream=stream)
    tracemalloc.start()
    first, long, after, longest, last = told(source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (first, len(longest)) == ("a", 2**18)
    assert "line 2: the line is over the limit of 262,144" in long
    assert "line 3: this is not" in after
    assert "line 5: the line is over" in last
    assert peak < 1.5 * len(data)


def test_far_into_a_file_a_bad_line_is_named_by_a_byte(write, told, small_pieces, monkeypatch):
    monkeypatch.setattr(line_pieces, "_MOST_COUNTED_BYTES", 20)
    assert (
        "line 2 of those that start from byte 32"
        in told(TextLines(write("a", b"1234567\n" * 5 + b"\0" * 8), stream=True))[5]
    )


def test_empty_files_have_no_lines(write, read):
    empty, other = write("a.txt", ""), write("b.txt", "\N{BYTE ORDER MARK}b")
    assert read(TextLines([empty, other])) == ["b"]
    with pytest.raises(ValueError, match=r"a.txt': the file is empty"):
        gl.Batches(TextLines(empty))


def test_a_file_that_changes_under_a_loader_is_an_error(write):
    batches = gl.Batches(TextLines(write("a.txt", "a\nb\n")), workers=0)
    write("a.txt", "a\n")
    with pytest.raises(ValueError, match="changed from 4 to 2 bytes"):
        list(batches)


def test_the_signature_chooses_the_keys(write):
    text = (
        '\n{"x": [[1, 2]], "in": {"y": true, "z": 0}, "t": "é", "more": null}\n \t\n{"t": "", "in": {"y": 0}, "x": []}'
    )
    signature = {"t": TEXT, "x": gl.Field((None, 2), "float32", -1), "in": {"y": gl.Field((), "bool")}}
    (batch,) = gl.Batches(JsonLines(write("a.jsonl", text), signature), workers=0)
    np.testing.assert_equal(batch, {"t": ["é".encode(), b""], "x": [[[1, 2]], [[-1, -1]]], "in": {"y": [True, False]}})


@pytest.mark.parametrize(
    ("line", "signature", "expected"),
    [
        ('{"a": 1, "b": "x"}', ({"b": TEXT}, {"a": INT}), ({"b": "x"}, {"a": 1})),
        ('["x", 1]', [TEXT, INT], ("x", 1)),
        ("[[1, 2, 3], [4, 5, 6]]", gl.Field((None, None), "int8"), [[1, 2, 3], [4, 5, 6]]),
        ("[[1], [2]]", gl.Field((2, None), "int8"), [[1], [2]]),
        ('[["a"], ["b"]]', gl.Field((2, 1), "string"), [["a"], ["b"]]),
        ("[]", gl.Field((None, None, 2), "int8"), np.empty((0, 0, 2))),
        (f"{2**64 - 1}", gl.Field((), "uint64"), 2**64 - 1),
        (" [-0.0, 1E2, 5e-324, -Infinity] ", gl.Field((4,), "float64"), [-0.0, 100, 5e-324, -np.inf]),
        (f"{2**53 + 1}", INT, 2**53 + 1),
        (f"[3.0, {2**53 + 1}]", gl.Field((2,), "int64"), [3, 2**53 + 1]),
        ("[NaN, 1, 0.5]", gl.Field((3,), "float16"), [np.nan, 1, 0.5]),
    ],
)
def test_other_forms_of_record(write, read, line, signature, expected):
    np.testing.assert_equal(read(JsonLines(write("a.jsonl", f"{line}\n{line}"), signature)), [expected] * 2)


BAD = {
    '{"n": 1, "x": [': "not JSON",
    '{"n": 1} {"n": 2}': "not JSON (Extra data at column 10)",
    "[" * 100_000: "nested too deeply",
    '[{"n": 1}]': "the record is a list, but is declared as an object. Each line must hold",
    '{"x": [], "t": ""}': "no key 'n'; it has ['x', 't']",
    '{"n": null, "x": [], "t": ""}': "'n' holds null",
    '{"n": "1", "x": [], "t": ""}': "'n' holds text, '1'",
    '{"n": 1.5, "x": [], "t": ""}': "'n' holds a fraction",
    '{"n": 300, "x": [], "t": ""}': "300, which uint8 cannot hold",
    '{"n": 99999999999999999999, "x": [], "t": ""}': "99999999999999999999, which uint8 cannot hold",
    '{"n": 1, "x": [[1e39]], "t": ""}': "1e+39, which float32 cannot hold",
    '{"n": 1, "x": [[16777217]], "t": ""}': "16777217, which float32 cannot hold",
    '{"n": 1, "x": [1], "t": ""}': "'x' holds a number",
    '{"n": 1, "x": [[1], [1, 2]], "t": ""}': "'x' has lists of unequal lengths",
    '{"n": 1, "x": [], "t": 5}': "'t' holds a number",
    '{"n": 1, "x": [], "t": "\\ud83d"}': "half of a surrogate pair",
}


def test_a_bad_record_names_its_line_and_costs_only_itself(write, monkeypatch, stream):
    monkeypatch.setattr(line_pieces, "LEAST_PIECE_BYTES", 16)
    good = [json.dumps({"n": n, "x": [[0.5]], "t": "\N{GRINNING FACE}"}) for n in range(len(BAD))]
    path = write("a.jsonl", "".join(f"{one}\n\n{bad}\n" for one, bad in zip(good, BAD)))
    source = JsonLines(
        path, {"n": gl.Field((), "uint8"), "x": gl.Field((None, None), "float32"), "t": TEXT}, stream=stream
    )
    with pytest.raises(ValueError, match=r"a.jsonl', line 3: this is not JSON"):
        list(gl.Batches(source, workers=0))
    with gl.Batches(source, 100, workers=0, on_error="skip") as batches, pytest.warns(gl.GenloaderWarning):
        assert [batch["n"].tolist() for batch in batches] == [list(range(len(BAD)))]
    assert len(batches.skipped) == len(BAD)
    for line, skipped, words in zip(itertools.count(3, 3), batches.skipped, BAD.values()):
        assert f"a.jsonl', line {line}: " in skipped[1]
        assert words in skipped[1]


def test_a_list_of_the_wrong_length(write, told):
    found = told(JsonLines(write("a.jsonl", "[1, 2]\n[1]\n[1, 2, 3]"), gl.Field((2,), "int64")))
    assert found[0].tolist() == [1, 2]
    assert "line 2: the record has a list of 1" in found[1]
    assert "line 3: the record has a list of 3" in found[2]


def test_leaving_the_signature_out_prints_one_that_works(tmp_path):
    frame = pd.DataFrame({"text": ["a/é", "b"], "tokens": [[1], [2, 3]], "score": [0.5, 1], "gap": [None, 1]})
    frame.to_json(path := tmp_path / "a.jsonl.gz", orient="records", lines=True)
    with pytest.raises(gl.SignatureError, match="JsonLines needs a signature") as caught:
        JsonLines(path)
    source = eval(f"JsonLines(path, {str(caught.value).splitlines()[-1]})")
    (batch,) = gl.Batches(source, workers=0)
    np.testing.assert_equal(batch, {"text": ["a/é".encode(), b"b"], "tokens": [[1, 0], [2, 3]], "score": [0.5, 1]})


@pytest.mark.parametrize("signature", [None, {"a": INT}])
def test_a_json_document_is_told_from_json_lines(write, signature):
    path = write("a.json", json.dumps([{"a": 1, "b": 2}] * 9, indent=1))
    with pytest.raises(ValueError, match=r"line 1: .* one whole record"):
        list(gl.Batches(JsonLines(path, signature), workers=0))


@pytest.mark.parametrize("orient", ["columns", "index", "records"])
def test_no_signature_is_suggested_for_a_whole_table_on_one_line(tmp_path, orient):
    pd.DataFrame({"a": [1, 2], "b": [3, 4]}).to_json(tmp_path / "a.json", orient=orient)
    with pytest.raises(ValueError, match=r"a.json': its one record looks like a whole table. Each line must hold"):
        JsonLines(tmp_path / "a.json")


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_a_stray_carriage_return_is_part_of_its_line(write, read, small_pieces, name, stream):
    data = b"one\r two\nthree\r\r\nfour\r\n" * 3
    path = write(name, gzip.compress(data) if name.endswith("gz") else data)
    assert read(TextLines(path, stream=stream)) == ["one\r two", "three\r", "four"] * 3


def test_missing_fills_nulls_and_absent_keys(write, told, stream):
    path = write("a.jsonl", '{"n": null, "v": [null, 1], "in": {"t": "a"}}\n{"n": 2, "in": null}\n')
    signature = {"n": INT, "v": gl.Field((2,), "float32"), "in": {"t": TEXT}}
    rows = told(JsonLines(path, signature, missing={"n": -1, "v": np.nan, "in.t": "?"}, stream=stream))
    expected = [{"n": -1, "v": [np.nan, 1], "in": {"t": "a"}}, {"n": 2, "v": [np.nan] * 2, "in": {"t": "?"}}]
    np.testing.assert_equal(rows, expected)
    assert "line 2: 'in' has no key 't'" in told(JsonLines(path, signature, missing=0, stream=stream))[1]


@pytest.mark.parametrize(("missing", "words"), [({"m": 0}, "names 'm'"), ({"n": 0.5}, "gives 0.5"), ([0], "must be")])
def test_a_fill_that_does_not_suit_is_refused(write, missing, words):
    with pytest.raises(ValueError, match=f"missing {words}"):
        JsonLines(write("a.jsonl", "{}"), {"n": INT}, missing=missing)


def test_no_signature_is_suggested_for_a_very_deep_record(write):
    with pytest.raises(ValueError, match="over 32 levels"):
        JsonLines(write("a.jsonl", '{"a":' * 600 + "1" + "}" * 600))


def test_a_file_that_datasets_wrote(read):
    signature = {"text": TEXT, "tokens": gl.Field((None,), "int32"), "label": INT}
    rows = read(JsonLines(PEERS / "datasets.jsonl", signature))
    assert [row["text"] for row in rows] == ["a", "é/\N{LINE SEPARATOR}", "two\nlines"]
    assert [row["tokens"].tolist() for row in rows] == [[1, 2], [], [3]]
    assert [row["label"] for row in rows] == [0, 1, 0]
