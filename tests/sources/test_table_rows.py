"""Which lines of a table are rows of data, and where their cells end."""

import bz2
import csv
import gzip
import io
import lzma
import math
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from genloader.sources import Csv, Manifest, Sequences, SignalFolder
from genloader.sources import text as text_reader
from genloader.sources.folders import sequences as sequence_files
from genloader.sources.tables import rows

pytestmark = pytest.mark.filterwarnings("error")

SAID = [
    ["Yes.", '"It is late.', "Two.", 'Go home."', "Four."],
    ['"It is late.', 'Go home."'],
    ['"Stop," he said.', '"No."', "Yes."],
    ['"No."', 'A 5" disk'],
    ["Yes.", '"Never closed'],
    ['"No."', *["Yes."] * 150, '"Stop," he said.'],
]
LAYOUTS = [("path", "said", "votes"), ("path", "said"), ("said", "path")]


def rows_of(said, names):
    rows = ({"path": f"{number}.wav", "said": text, "votes": "2"} for number, text in enumerate(said))
    return [names, *([row[name] for name in names] for row in rows)]


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize("names", LAYOUTS)
@pytest.mark.parametrize("said", SAID)
def test_bare_quotation_marks_are_text(write, read, said, names, delimiter):
    path = write("a.tsv", "".join(delimiter.join(row) + "\n" for row in rows_of(said, names)))
    assert read(Manifest(path, columns=["said"], kinds={"said": "text"})) == said
    assert read(Sequences(path, sequence_column="said", stream=True)) == said


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("names", LAYOUTS)
def test_quoting_is_still_undone(write, read, names, delimiter, quoting):
    for said in *SAID[:3], ["a\tb", "c,d"], ["one\ntwo", 'a "b"'], ["Hello\nyes, indeed"], ["def f():\n\t\tpass"]:
        csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(rows_of(said, names))
        assert read(Sequences(write("a.csv", text.getvalue()), sequence_column="said")) == said


@pytest.mark.parametrize("text", ['n,seq\n1,"a\n2,b\n3,c"\n', 'n\tseq\nx\t"a\ny\tb\nz\tc"\n'])
def test_quotes_that_may_have_swallowed_rows_are_refused(write, read, text):
    path = write("a.csv", text)
    with pytest.raises(ValueError, match=r"line 2: quotation marks make one row of 3 lines.*quotes=False"):
        Sequences(path)
    assert read(Sequences(path, quotes=False)) == ['"a', "b", 'c"']
    assert len(read(Sequences(path, quotes=True))) == 1


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize("names", LAYOUTS)
@pytest.mark.parametrize("said", [["Yes.", '"No."', "Two."], ["Yes, do.", '"No, never."']])
def test_a_cell_that_alone_is_in_quotation_marks_is_refused(write, read, said, names, delimiter):
    path = write("a.tsv", "".join(delimiter.join(row) + "\n" for row in rows_of(said, names)))
    for build in (
        lambda **options: Manifest(path, columns=["said"], kinds={"said": "text"}, **options),
        lambda **options: Sequences(path, sequence_column="said", **options),
    ):
        with pytest.raises(ValueError, match=r"line 3: '.No.* is in quotation marks.*quotes=False"):
            read(build())
        assert read(build(quotes=True)) == [text.strip('"') for text in said]
        assert read(build(quotes=False)) == said


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("said", [['"No."', "Yes."], ["a\tb", "c"], ["a\nb", "c"], ["No.", 7, None, "Yes, do."]])
def test_the_quotation_marks_that_pandas_writes_are_not_refused(write, read, said, quoting):
    path = write("a.tsv", pd.DataFrame({"said": said, "n": 1}).to_csv(sep="\t", quoting=quoting))
    assert read(Manifest(path, columns=["said"], kinds={"said": "text"})) == [str(text or "") for text in said]


@pytest.mark.parametrize(
    "cells", [['"Yes, do."', "No."], ['"Yes."', "NA", '"No."'], ['""', "No."]], ids=["Excel", "R", "PostgreSQL"]
)
def test_the_quotation_marks_of_other_writers_are_not_refused(write, read, cells):
    path = write("a.tsv", "n\tsaid\n" + "".join(f"1\t{cell}\n" for cell in cells))
    assert read(Manifest(path, columns=["said"], kinds={"said": "text"})) == [cell.strip('"') for cell in cells]


def test_bare_quotes_in_a_note_cost_a_signal_no_rows(tmp_path, write, read):
    write("a.tsv", 'note\tx\n"go\t1\non\t\nstop"\t3\n')
    source = SignalFolder(tmp_path, ["x"], missing=0, quotes=False)
    assert read(source)[0].tolist() == [[1], [0], [3]]


@pytest.mark.parametrize("above", [3, 150], ids=["in the first rows", "far down"])
@pytest.mark.parametrize(
    ("header", "row", "end"),
    [
        ("time,x", "0.5,1", "Total,7"),
        ("time,x", "12:00:01,1", "Subtotal,3\n12:00:03,4"),
        ("time,x", "12:00:01,1", '"GRAND TOTAL:",7\n'),
        ("x;time", "1;0,5", "7;Summe"),
        (",x", "0,1", "mean,2.33\nsum,7"),
        ("who,day,x", "ann,Mon,1", "Total,,7\nbob,Mon,1"),
        ("who,x", "ann,1", "Total,9"),
        ("who,x", "ann,1", "Total,9\nMean,2"),
        ("time,x", "1,1", "Yhteensä,9"),
    ],
)
def test_a_total_is_refused_with_its_line(tmp_path, write, read, header, row, end, above):
    write("a.csv", "\n".join([header, *[row] * above, end]))
    with pytest.raises(ValueError, match=f"a.csv', line {above + 2}: this row looks like a total.*Delete the row"):
        read(SignalFolder(tmp_path, ["x"]))


@pytest.mark.parametrize("text", ["phase,x\nmin,1\ntotal,2\ntotal,4\n", "x,peak\n1,\n2,\n4,max\n", "x\n1\n2\n4\n"])
def test_data_that_has_such_a_word_stays(tmp_path, write, read, text):
    write("a.csv", text)
    source = SignalFolder(tmp_path, ["x"])
    assert read(source)[0].tolist() == [[1], [2], [4]]


def test_a_last_row_that_is_the_sum_of_the_others_is_refused(tmp_path, write, read):
    write("a.csv", "x,y\n1,2\n3,4\n5,6\n9,12\n")
    with pytest.raises(ValueError, match=r"line 5: .*the sum of those above"):
        read(SignalFolder(tmp_path))


def test_a_manifests_last_row_that_is_the_sum_of_the_others_is_refused(write):
    with pytest.raises(ValueError, match=r"line 5: .*the sum of those above"):
        Manifest(write("a.csv", "who,x,y\na,1,2\nb,3,4\nc,5,6\n,9,12\n"), columns=[["x", "y"]])


def test_a_point_among_hundreds_is_refused_however_far_down(tmp_path, write, read):
    path = write("a.csv", "n;x\n" + "950;1\n" * 150 + "1.234;1\n")
    for attempt in lambda: Manifest(path, columns=["n"]), lambda: read(SignalFolder(tmp_path)):
        with pytest.raises(ValueError, match=r"line 152: '1.234' stands among whole numbers"):
            attempt()


def test_a_few_counts_may_add_up_by_chance(tmp_path, write, read):
    write("a.csv", "x\n1\n1\n1\n3\n")
    assert len(read(SignalFolder(tmp_path))[0]) == 4


def test_manifests_and_sequences_refuse_a_total_too(write):
    with pytest.raises(ValueError, match="line 5: this row looks like a total"):
        Manifest(write("a.csv", "image,label\na.png,1\nb.png,0\nc.png,1\nTotal,2\n"))
    with pytest.raises(ValueError, match="line 5: this row looks like a total"):
        Sequences(write("b.csv", "name,seq,label\na,AC,1\nb,GT,0\nc,TT,1\nTotal,,2\n"))


def test_a_peptide_named_like_a_statistic_stays(write):
    assert len(Sequences(write("c.csv", "seq,label\nACDE,1\nMEAN,0\n")).items()) == 2


def test_points_that_may_part_thousands_are_refused(tmp_path, write, read):
    path = write("a.csv", "n;x\n2;1.500\n1.500;2.250\n")
    with pytest.raises(ValueError, match=r"line 3: '1.500' stands among whole numbers.*kinds="):
        Manifest(path, columns=["n"])
    assert read(Manifest(path, columns=["n"], kinds={"n": "number"})) == [2, 1.5]
    with pytest.raises(ValueError, match=r"line 3: '1.500' stands among whole numbers"):
        read(SignalFolder(tmp_path, ["n"]))
    for text in "x;y\n1.500;1\n2.250;1\n0;1\n", "x;y\n1.125;1\n2;1\n", "x;y\n1.500;1\n2;1\n0.500;1\n":
        write("a.csv", text)
        assert read(Manifest(path, columns=["x"])) == read(SignalFolder(tmp_path))[0][:, 0].tolist()


@pytest.mark.parametrize("text", ["id,label\n1,0\n2,1\n3,sum\n4,sum\n", "label,id\n0,1\n1,2\nsum,3\nsum,4\n"])
def test_a_class_named_sum_is_no_total(write, text):
    path = write("a.csv", text)
    source = Manifest(path, path_templates={"id": "{}.png"})
    assert [item.label for item in source.items()] == ["0", "1", "sum", "sum"]


@pytest.mark.parametrize("columns", [["x"], ["x", "y"]])
def test_empty_rows_of_a_recording_may_be_gaps(tmp_path, write, read, columns):
    empty = "," * (len(columns) - 1)
    write(
        "a.csv", "\n".join([",".join(columns), ",".join("1" * len(columns)), empty, empty, "4" + ",4" * len(empty), ""])
    )
    with pytest.raises(ValueError, match=r"line 3: this row is empty.*empty_rows='gaps'"):
        read(SignalFolder(tmp_path, missing=0))
    assert read(SignalFolder(tmp_path, empty_rows="skip"))[0][:, 0].tolist() == [1, 4]
    gaps = read(SignalFolder(tmp_path, missing=math.nan, empty_rows="gaps"))[0]
    np.testing.assert_array_equal(gaps[:, -1], [1, math.nan, math.nan, 4])
    with pytest.raises(ValueError, match=r"line 3: .*missing="):
        read(SignalFolder(tmp_path, empty_rows="gaps"))


def test_a_double_spaced_column_has_no_gaps(tmp_path, write, read):
    write("a.csv", "x\r\r\n1\r\r\n2\r\r\n5\r\r\n")
    assert read(SignalFolder(tmp_path))[0].tolist() == [[1], [2], [5]]


@pytest.mark.parametrize(
    "column",
    [
        1.7e9 + np.arange(50) / 50,
        1_700_000_000_000 + 20 * np.arange(50),
        1_700_000_000 * 10**6 + np.arange(50),
        np.r_[5, 2**24, 2**24 + 1, 10**9],
        40_000 + np.arange(5000) / 1000,
        48.1 + np.arange(50) % 7 * 1e-6,
    ],
    ids=["seconds", "milliseconds", "microseconds", "ids", "a long clock", "latitudes"],
)
def test_values_that_float32_blurs_are_refused_and_can_be_kept(tmp_path, write, read, column):
    path = write("a.csv", pd.DataFrame({"t": column, "x": 0.1}).to_csv(index=False))
    np.save(write("npy/a.npy", b""), np.c_[column, column * 0])
    builds = (
        lambda **options: read(SignalFolder(tmp_path, class_names=[], **options))[0][:, 0],
        lambda **options: read(SignalFolder(tmp_path / "npy", **options))[0][:, 0],
        lambda **options: np.array(read(Manifest(path, columns=[["t", "x"]], **options)))[:, 0],
    )
    for build in builds:
        with pytest.raises(ValueError, match=r"cannot tell the values of column ('t'|1) apart.*dtype='float64'"):
            build()
        np.testing.assert_array_equal(build(dtype="float32"), column.astype("float32"), strict=True)
        np.testing.assert_array_equal(build(dtype=np.float64), column.astype("float64"), strict=True)


def test_a_manifests_lone_numbers_are_checked_too(write, read):
    path = write("a.csv", "id,at,unused\n16777217,1700000000.25,1700000000.25\n16777216,1700000000.5,1700000000.5\n")
    assert read(Manifest(path, columns=["id"])) == [16777217, 16777216]
    with pytest.raises(ValueError, match="column 'at'"):
        Manifest(path, columns=["at"])
    assert Manifest(path, columns=["at"], dtype="float64").signature.dtype == "float64"
    with pytest.raises(ValueError, match=r"line 2: .*too large for float32"):
        read(Manifest(write("b.csv", "x,y\n1e39,1\n"), columns=[["x", "y"]]))


def test_measurements_are_rounded_without_a_word(tmp_path, read):
    noise, steps = np.random.default_rng(0).normal(size=20_000), np.arange(20_000)
    columns = noise, 101_325 + noise, 1e9 * noise, steps / 50, np.exp(-steps / 100), 1 - np.exp(-steps / 100)
    np.save(tmp_path / "a.npy", np.c_[*columns, np.where(noise > 0, 0.1 + 0.2, 0.3), noise * np.nan, steps * 0 + 1e10])
    assert read(SignalFolder(tmp_path))[0].shape == (20_000, 9)


@pytest.mark.parametrize(
    ("piece", "late"), [(b"AC,A", False), (b"AC,A", True), (b'"A",', False), (b"AC\tA,", False), (b'"A\n",', True)]
)
def test_a_row_of_countless_cells_is_refused_in_little_memory(write, monkeypatch, piece, late):
    monkeypatch.setattr(rows, "MAX_CELLS", 1000)
    path = write("a.csv.gz", gzip.compress(b"seq,label\n" + b"AC,a\n" * 200 * late + piece * 200_000, 1))
    tracemalloc.start()
    with pytest.raises(ValueError, match="over the limit"):
        Sequences(path, stream=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000


def test_every_reader_refuses_a_row_or_record_over_its_limit(tmp_path, write, read, monkeypatch):
    path = write("a.csv", "x,y\n" + "1,2\n" * 200 + "10," * 2**20)
    for attempt in lambda: Manifest(path, columns=["x"]), lambda: read(SignalFolder(tmp_path)):
        with pytest.raises(ValueError, match="line 202: the row is over the limit of 1,048,576 cells"):
            attempt()
    monkeypatch.setattr(sequence_files, "MAX_RECORD_LINES", 100)
    with pytest.raises(ValueError, match=r"line 1: the record is over the limit.*100 lines"):
        Sequences(write("a.fa", ">r\n" + "AC\n" * 102))


def test_long_lines_are_read_up_to_their_limit(write, read, monkeypatch):
    monkeypatch.setattr(text_reader, "CHUNK_BYTES", 8)
    monkeypatch.setattr(text_reader, "MAX_LINE_CHARACTERS", 100)
    sequences = ["A" * length for length in range(1, 101)]
    assert read(Sequences(write("a.csv", "seq\n" + "\n".join(sequences)))) == sequences


def test_an_unclosed_quote_is_refused_before_it_takes_the_whole_file(write, monkeypatch):
    monkeypatch.setattr(rows, "MAX_QUOTED_CHARACTERS", 50)
    with pytest.raises(ValueError, match=r"line 3: a quote is unclosed.*limit of 50 characters"):
        Sequences(write("a.csv", 'seq\nAC\n"' + "ACGT\n" * 100))


def test_a_quoted_header_is_no_title_even_if_every_row_has_more_tabs(write, read):
    path = write("a.tsv", '"seq"\t"n"\n"a\tb"\t1\n"c\td"\t2\n')
    assert read(Sequences(path)) == ["a\tb", "c\td"]


def test_marks_that_may_join_rows_do_not_hide_a_later_bare_one(write, read):
    said = ['"It is late.', 'Go home."', '"Stop," he said.']
    path = write("a.tsv", "who\tsaid\n" + "".join(f"ann\t{text}\n" for text in said))
    assert read(Sequences(path, sequence_column="said")) == said


@pytest.mark.parametrize(("suffix", "compress"), [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress)])
def test_a_table_may_be_compressed_like_any_text(write, read, suffix, compress):
    path = write(f"a.csv.{suffix}", compress(b"seq;n\nAC;1\nGT;2\n"))
    assert read(Sequences(path)) == read(Manifest(path, columns=["seq"])) == ["AC", "GT"]


@pytest.mark.parametrize("separator", ",;\t|")
def test_text_keeps_the_spaces_within_its_quotation_marks(write, read, separator):
    cells = ["a ", '" a"', ' "a "', '"a"', f'" ""b""{separator}\nc "', " a"]
    path = write("a.csv", f"n{separator}said\n" + "".join(f'"1"{separator}{cell}\n' for cell in cells))
    for source in (
        Csv(path, ["said"], quotes=True),
        Manifest(path, columns=["said"], kinds={"said": "text"}, quotes=True),
        Sequences(path, sequence_column="said", quotes=True),
    ):
        assert read(source) == ["a", " a", "a ", "a", f' "b"{separator}\nc ', "a"]


def test_spaces_within_quotation_marks_change_no_heading_number_class_or_path(write, read):
    path = write("a.csv", '" image"," x"," label"\n" a.png"," 1.5"," cat"\n"b.png ","2 ","cat"\n')
    source = Manifest(path, columns=["x", "label"])
    assert (read(source), source.class_names) == ([(1.5, 0), (2, 0)], ["cat"])
    assert [item.image.name for item in source.items()] == ["a.png", "b.png"]
    assert read(Csv(path, ["x"])) == [1.5, 2]
