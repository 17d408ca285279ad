import gzip

import numpy as np
import pandas as pd
import pytest

import genloader as gl
from genloader.sources import Csv, Manifest
from genloader.sources.records import csv_files

INT, FLOAT, TEXT = gl.Field((), "int64"), gl.Field((), "float32"), gl.Field((), "string")
ROWS = [{"id": 1, "price": 1.5, "name": "café"}, {"id": 2, "price": 2.25, "name": "two\nlines"}]


def test_a_file_that_pandas_wrote(tmp_path, read, stream):
    pd.DataFrame(ROWS).to_csv(tmp_path / "a.csv.gz")
    source = Csv(tmp_path / "a.csv.gz", stream=stream)
    assert (source.signature, read(source)) == ({"id": INT, "price": FLOAT, "name": TEXT}, ROWS)


@pytest.mark.parametrize(
    "text",
    [
        '\N{BYTE ORDER MARK}id;price;name\r\n1;1,5;café\r\n2;2,25;"two\r\nlines"\r\n;;\r\n',
        'Sales of 2024\n\nid\tprice\tname\n1\t1.5\tcafé\n2\t2.25\t"two\nlines"',
        'id, price, name,\r1, 1.5, café,\r2, 2.25, "two\rlines",\r',
    ],
)
def test_a_file_as_people_save_it(write, read, text):
    assert read(Csv(write("a.csv", text))) == ROWS


def test_columns_shape_the_sample_and_later_files_may_order_them_otherwise(write, read):
    paths = [write("1.csv", "a,b,y\n1,0.5,x\n"), write("2.csv.gz", gzip.compress(b"Y;more;B;A\nz;0;1,5;2\n"))]
    np.testing.assert_equal(read(Csv(paths, [["a", "b"], "y"])), [([1, 0.5], "x"), ([2, 1.5], "z")])


def test_ids_keep_their_digits(write, read):
    path = write("a.csv", f"zip,id,long\n01234,{2**53 + 1},{10**20}\n")
    assert read(Csv(path)) == [{"zip": "01234", "id": 2**53 + 1, "long": str(10**20)}]


def test_a_bad_row_names_its_line_and_costs_only_itself(write, told, monkeypatch, stream):
    monkeypatch.setattr(csv_files, "TYPED_ROWS", 2)
    bad = {"3": "1 cell(s) for 2", "x,1": "'x', which is not a number", "1.5,1": "Pass types={'n': 'float32'}"}
    bad |= {",1": "pass missing={'n': 0}", "1,1e99": "float32 cannot hold", "1_0,1": "not a number"}
    found = told(Csv(write("a.csv", "n,x\n1,0.5\n2,0.5\n" + "\n".join(bad) + "\n9,1\n"), stream=stream))
    assert [row["n"] for row in (*found[:2], found[-1])] == [1, 2, 9]
    for line, (message, words) in enumerate(zip(found[2:-1], bad.values(), strict=True), 4):
        assert f"a.csv', line {line}: " in message
        assert words in message


def test_missing_fills_gaps(write, read):
    path = write("a.csv", "n,x,t\n1,NA,a\n,2,\n")
    rows = read(Csv(path, missing={"n": -1, "x": np.nan, "t": "?"}))
    np.testing.assert_equal(rows, [{"n": 1, "x": np.nan, "t": "a"}, {"n": -1, "x": 2, "t": "?"}])
    np.testing.assert_equal(read(Csv(path, ["n", "x"], missing=np.nan)), [(1, np.nan), (np.nan, 2)])


def test_types_overrule_the_first_cells(write, read):
    source = Csv(write("a.csv", "a,b\n1,2\n"), types={"A": "string", "b": "float64"})
    assert (source.signature["b"].dtype, read(source)) == ("float64", [{"a": "1", "b": 2}])


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        ("1,2\n3,4\n", {}, "a header must come first"),
        ("", {}, "the file is empty"),
        ("a,b\n1,2\n", {"columns": ["c"]}, "no column is named 'c'; the header has 'a', 'b'"),
        ("a,b\n1,2\n3,?\n", {"columns": [["a", "b"]]}, r"vector of numbers, but 'b' holds '\?'"),
        ("a,b\n1,2\n", {"missing": {"a": "x"}}, "missing gives 'x' for 'a'"),
        ("a,b\n1,2\n", {"types": {"a": "int"}}, "types must be one of"),
        ("at,b\n1700000000.5,1\n1700000001.5,1\n", {}, "float32 cannot tell the values of column 'at' apart"),
        ("a;b\n950;x\n1.500;y\n", {}, "may separate thousands"),
        ("a,b\n1,2\n3,4\nTotal,6\n", {}, "line 4: this row looks like a total"),
        ("a,b\n1,x\na,b\n2,y\n", {}, "line 3: the header is repeated"),
    ],
)
def test_what_is_in_doubt_is_refused(write, read, text, arguments, words):
    with pytest.raises(ValueError, match=words):
        read(Csv(write("a.csv", text), **arguments))


@pytest.mark.parametrize("cells", [["1.5", "#DIV/0!", "2"], ["800.5", '"1,200.5"', '"3,300.5"'], ["9", "$12", "$3"]])
def test_faulty_numbers_do_not_turn_a_column_into_text(write, cells):
    path = write("a.csv", "id,price\n" + "".join(f"{number},{cell}\n" for number, cell in enumerate(cells)))
    with pytest.raises(ValueError, match=r"line 3: the column 'price' seems to hold numbers.*types="):
        Csv(path)
    assert Csv(path, types={"price": "string"}).signature["price"] == TEXT


@pytest.mark.parametrize("source", [Csv, Manifest])
@pytest.mark.parametrize("code", ["01234", str(10**20)])
def test_one_code_makes_its_column_text(write, read, source, code):
    codes = source(write("a.csv", f"zip,n\n98765,0\n{code},10\n"), columns=["zip", "n"])
    assert read(codes) == [("98765", 0), (code, 10)]
    assert codes.items()[1].zip == code


@pytest.mark.parametrize("source", [Csv, Manifest])
def test_a_vector_asks_for_numbers_even_with_leading_zeros(write, read, source):
    assert read(source(write("a.csv", "month,day\n01,09\n"), columns=[["month", "day"]]))[0].tolist() == [1, 9]


@pytest.mark.parametrize("source", [Csv, Manifest])
def test_missing_fills_only_the_empty_cells_of_text(write, read, source):
    path = write("a.csv", "country,n\nNA,1\n,2\nDE,3\n")
    assert read(source(path, columns=["country"], missing="?")) == ["NA", "?", "DE"]


def test_a_code_after_the_first_rows_is_a_bad_record_unless_the_type_is_stated(write, told, monkeypatch):
    monkeypatch.setattr(csv_files, "TYPED_ROWS", 1)
    path = write("a.csv", "zip,n\n98765,1\n01234,2\n")
    assert "line 3: column 'zip' holds '01234', which would lose digits" in told(Csv(path, ["zip"]))[1]
    assert [item.zip for item in Csv(path, ["n"]).items()] == [98765, "01234"]
    assert told(Csv(path, ["zip"], types={"zip": "int64"})) == [98765, 1234]


@pytest.mark.parametrize("text", ["ann,3\nbob,4\n", "a,1.5,2\nb,2.5,3\n", "name,,city\nann,x,Rome\nbob,y,Oslo\n"])
def test_a_row_of_data_is_not_taken_for_the_header(write, text):
    with pytest.raises(ValueError, match=r"this row would be the header.*columns="):
        Csv(write("a.csv", text))


@pytest.mark.parametrize("header", ["country,2019,2020", "country,2019,size"])
def test_a_header_may_hold_years(write, header):
    assert list(Csv(write("a.csv", f"{header}\nPeru,1,5\n")).signature) == header.split(",")


@pytest.fixture
def in_workers(monkeypatch):
    """Has even a small file cut into many parts, for two workers. It returns the list of the tables that were."""
    tables, scan = [], csv_files.scan_in_workers
    monkeypatch.setattr(csv_files, "scan_in_workers", lambda table, *rest: tables.append(table) or scan(table, *rest))
    monkeypatch.setattr(csv_files, "BYTES_PER_WORKER", 1)
    monkeypatch.setattr(csv_files, "TYPED_ROWS", 2)
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    monkeypatch.setattr("genloader.sources.records.csv_parts.PART_CHARACTERS", 40)
    monkeypatch.setattr("genloader.sources.text.CHUNK_BYTES", 16)
    return tables


PLAIN_ROWS = "".join(f"{n},word\n" for n in range(120))


@pytest.mark.parametrize(
    "rest",
    [
        "".join(f'{n},"a ""b""{"c" * n}\n\n{"d" * n}"\n{n},5" disk\nx,bad\n\n' for n in range(60)),
        "".join(f"{n},sum\n{'1,a' * (n % 3 > 0)}\n" for n in range(60)) + "1,sum\n",
        "9,Total\n",
        '1,"never closed\n' + PLAIN_ROWS,
        "1,\0\n" + PLAIN_ROWS,
    ],
    ids=["quoted lines and bad rows", "a word like a total", "a total", "an open quote", "no text"],
)
def test_workers_index_a_large_file_as_one_reader_reads_it(write, told, in_workers, rest):
    path = write("a.csv", f"A title\nn,text\n{PLAIN_ROWS}{rest}")
    assert told(Csv(path)) == told(Csv(path, stream=True))
    assert len(in_workers) == 1


def test_a_file_that_changes_while_workers_index_it_is_an_error(write, in_workers, monkeypatch):
    path, parts = write("a.csv", f"n,text\n{PLAIN_ROWS}"), csv_files.FileTable.parts

    def after_a_change(table):
        path.write_text("n,text\n")
        return parts(table)

    monkeypatch.setattr(csv_files.FileTable, "parts", after_a_change)
    with pytest.raises(ValueError, match="it has changed"):
        Csv(path).items()
