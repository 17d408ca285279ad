import gzip

import numpy as np
import pandas as pd
import pytest

import genloader as gl
from genloader.sources import Csv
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
