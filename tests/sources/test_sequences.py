import gzip
import itertools
import pickle
import textwrap
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from genloader.sources import Sequences
from genloader.sources import text as text_reader
from genloader.sources.folders import sequences as sequence_files

FASTA = ">one first\nACGT\nacgn\n>two\nTT\n"
FASTQ = "@one first\nACGT\nacgn\n+\n@III\n@III\n@two\nTT\n+two\n+I\n"
TABLE = "label,name,sequence\nyes,one,ACGT\nno,two,TT\n"


@pytest.mark.parametrize("text", [FASTA, FASTQ], ids=["fasta", "fastq"])
@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.txt", str),
        ("a.FA.GZ", lambda text: gzip.compress(text.encode())),
        ("größe", lambda text: "\ufeff\n" + text.replace("\n", "\r\n") + "\r\n"),
        ("a.seq", str.rstrip),
    ],
)
def test_records_as_people_save_them(write, read, text, name, save):
    source = Sequences(write(name, save(text)))
    assert read(source) == ["ACGTacgn", "TT"]
    assert [item.name for item in source.items()] == ["one first", "two"]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.text("ACGTn", min_size=1), min_size=1), st.integers(1, 9), st.sampled_from("@+>I"), st.booleans())
def test_any_wrapping_gives_the_sequences_and_their_lines(tmp_path_factory, sequences, width, quality, is_fastq):
    lines, expected = [], []
    for sequence in sequences:
        expected.append((len(lines) + 1, sequence))
        lines += ["@r" if is_fastq else ">r", *textwrap.wrap(sequence, width)]
        lines += ["+", *textwrap.wrap(quality * len(sequence), width)] if is_fastq else []
    path = tmp_path_factory.mktemp("wrapped") / "reads"
    path.write_text("\n".join(lines))
    assert [(item.line, item.sequence) for item in Sequences(path).items()] == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.fa", "", "a.fa': the file is empty"),
        ("a.fa", "\nACGT\n>one\nAC\n", "a.fa', line 2: FASTA starts with '>'"),
        ("a.fq", FASTQ[:-2], "a.fq', line 7: the record is truncated"),
        ("a.fq", FASTQ[:-8], "a.fq', line 7: the record is truncated"),
        ("a.fa.gz", gzip.compress(FASTA.encode() * 99)[:-12], "a.fa.gz'.*gz data is truncated"),
        ("a.csv", "yes,ACGT\nno,TT\n", "a.csv', line 1: no column is named 'sequence'.*sequence_column="),
        ("a.csv", "class,label,seq\na,b,TT\n", "line 1: .*'class' or 'label'.*label_column="),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_file_is_named(write, read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(Sequences(write(name, content)))


def test_a_faulty_record_fails_alone(write, outcomes):
    empty, joined, good = outcomes(Sequences(write("a.fa", ">a\n>b\nAC>c\nGT\n>d\nAC\n")))
    assert "line 1: the sequence is empty" in str(empty)
    assert "line 2: the record holds '>' at position 3" in str(joined)
    assert good == "AC"
    *_, unlabelled = outcomes(Sequences(write("a.csv", TABLE + ",three,GG\n")))
    assert "line 4: the label is missing" in str(unlabelled)


@pytest.mark.parametrize(
    "text",
    [TABLE, "\ufeffJunctions;;\r\n\r\n" + TABLE.replace(",", ";").replace("label;name;sequence", "Class;ID;SEQ")],
)
def test_a_table_gives_labels(write, read, text):
    source = Sequences(write("a.CSV", text))
    assert (source.class_names, read(source)) == (["no", "yes"], [("ACGT", 1), ("TT", 0)])
    assert [(item.name, item.label) for item in source.items()] == [("one", "yes"), ("two", "no")]


def test_columns_and_classes_can_be_chosen(write, read):
    long = "ACGT" * 50_000
    path = write("a.tsv.gz", gzip.compress(f"dna\tbound\n{long}\tyes\nTT\tno\n".encode()))
    assert read(Sequences(path, sequence_column="DNA")) == [long, "TT"]
    source = Sequences(path, sequence_column="dna", label_column="bound", class_names=["yes", "maybe", "no"])
    assert read(source) == [(long, 0), ("TT", 2)]
    assert read(Sequences(write("b.csv", TABLE), class_names=[])) == ["ACGT", "TT"]
    with pytest.raises(ValueError, match="for CSV files"):
        Sequences(write("a.fa", FASTA), label_column="label")


def test_a_stream_is_read_afresh_in_bounded_memory(write):
    source = Sequences(write("a.fa", (">r\n" + "ACGT" * 500 + "\n") * 5000), stream=True)
    tracemalloc.start()
    counts = [sum(1 for _ in source.items()) for _ in range(2)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts == [5000, 5000]
    assert peak < 1_000_000


def test_neither_a_workers_copy_nor_a_message_holds_the_sequences(write):
    source = Sequences(write("a.csv", "label,sequence\n" + f"yes,{'ACGT' * 500}\n" * 100))
    assert "ACGT" not in repr(source.items()[0])
    assert "a.csv', line=2" in repr(source.items()[0])
    assert b"ACGT" not in pickle.dumps(source)


def test_an_oversized_record_or_line_is_refused(write, monkeypatch):
    monkeypatch.setattr(sequence_files, "MAX_RECORD_CHARACTERS", 100)
    monkeypatch.setattr(text_reader, "MAX_LINE_CHARACTERS", 100)
    monkeypatch.setattr(text_reader, "CHUNK_BYTES", 8)
    assert len(Sequences(write("a.fa", FASTA * 50)).items()) == 100
    with pytest.raises(ValueError, match="line 1: the record is over the limit"):
        Sequences(write("a.fa", ">r\n" + "ACGT\n" * 30))
    with pytest.raises(ValueError, match="line 2: the line is over the limit"):
        Sequences(write("a.fa", ">r\n" + "ACGT" * 30))


@pytest.mark.parametrize(
    ("name", "count"), [("ls_orchid.fasta", 94), ("human_hg38_softmasked.fa", 2), ("zika_genomes.fasta.gz", 34)]
)
def test_real_fasta_matches_a_plain_split(shared_data, read, name, count):
    path = shared_data / "genomics" / name
    text = (gzip.decompress(path.read_bytes()) if name.endswith(".gz") else path.read_bytes()).decode()
    expected = ["".join(record.splitlines()[1:]) for record in text.split(">")[1:]]
    assert len(expected) == count
    assert read(Sequences(path)) == expected


@pytest.mark.parametrize("name", ["roche454.fastq", "roche454_wrapped.fastq"])
def test_real_fastq_matches_every_fourth_line(shared_data, read, name):
    lines = (shared_data / "genomics/roche454.fastq").read_text().splitlines()
    assert read(Sequences(shared_data / "genomics" / name)) == list(itertools.islice(lines, 1, None, 4))


def test_the_real_table_matches_numpy(shared_data, read):
    path = shared_data / "genomics/splice_junctions.csv"
    source = Sequences(path)
    expected = np.loadtxt(path, str, delimiter=",", skiprows=1, usecols=(2, 0)).tolist()
    assert [[sequence, source.class_names[label]] for sequence, label in read(source)] == expected
    assert (len(expected), source.class_names) == (3190, ["EI", "IE", "N"])
