import datetime
import decimal
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import run_script

import genloader as gl
from genloader.sources import Parquet
from genloader.transforms import DecodeImage

INT, TEXT = gl.Field((), "int64"), gl.Field((), "string")

not_written_by_20 = pytest.mark.skipif(pa.__version__.startswith("20."), reason="pyarrow 20 cannot write this file")


@pytest.fixture
def table(tmp_path):
    def table(columns, name="a.parquet", **options):
        pq.write_table(pa.table(columns), tmp_path / name, **options)
        return tmp_path / name

    return table


def whole(source):
    (batch,) = gl.Batches(source, 10_000, workers=0)
    return batch


def skipping(source):
    with gl.Batches(source, 10_000, workers=0, on_error="skip") as batches, pytest.warns(gl.GenloaderWarning):
        (batch,) = batches
    return batch, [skipped[1] for skipped in batches.skipped]


def test_a_file_that_pandas_wrote(tmp_path):
    frame = pd.DataFrame(
        {
            "id": [2**53 + 1, 2],
            "x": np.array([0.5, 1], "float32"),
            "ok": [True, False],
            "kind": pd.Categorical(["b", "a"]),
            "text": ["é", ""],
            "small": pd.array([1, 2], "UInt8"),
            "when": pd.to_datetime(["1970-01-02", "1970-01-03"]).as_unit("ms"),
            "tokens": [[1], [2, 3]],
        },
        index=["r", "s"],
    )
    frame.to_parquet(tmp_path / "a.parquet.gz", compression="gzip")
    source = Parquet(tmp_path / "a.parquet.gz")
    dtypes = ["int64", "float32", "bool", "string", "string", "uint8", "int64", "int64"]
    assert source.signature == {name: gl.Field([None] * (name == "tokens"), to) for name, to in zip(frame, dtypes)}
    assert source.signature["when"].meta == {"unit": "ms"}
    expected = [2**53 + 1, 2], [0.5, 1], [1, 0], [b"b", b"a"], ["é".encode(), b""], [1, 2], [864e5, 1728e5]
    np.testing.assert_equal(whole(source), dict(zip(frame, [*expected, [[1, 0], [2, 3]]])))


def test_a_file_that_datasets_wrote():
    path = Path(__file__).with_name("written_by_peers") / "datasets.parquet"
    source = Parquet(path, missing="")
    assert source.signature["objects"] == {"box": gl.Field((None, 4), "float32"), "kind": gl.Field((None,), "int64")}
    batch = whole(source)
    assert batch["objects"]["kind"].tolist() == [[4, 0], [0, 0], [5, 5]]
    assert batch["objects"]["box"][0, 0].tolist() == [0.5, 1, 2, 3]
    assert batch["grid"][2].tolist() == [[2, 1], [2, 3]]
    images, labels = whole(Parquet(path, ["image.bytes", "label"]).pipe(DecodeImage()))
    assert (images[:, 0, 0].tolist(), labels.tolist()) == ([[0, 0, 0], [1, 2, 3], [2, 4, 6]], [0, 1, 0])


@pytest.mark.parametrize(
    ("array", "field", "expected"),
    [
        (pa.array(np.array([1.5], "float16")), gl.Field((), "float16"), 1.5),
        (pa.array([decimal.Decimal("1.15")]), gl.Field((), "float64"), 1.15),
        (pa.array([decimal.Decimal(2**60 + 1)], pa.decimal128(38, 0)), INT, 2**60 + 1),
        (pa.array([datetime.date(1970, 1, 5)]), INT, 4),
        (pa.array([b"a\0"], pa.binary(2)), TEXT, b"a\0"),
        pytest.param(pa.array(["a"], pa.string_view()), TEXT, b"a", marks=not_written_by_20),
        (pa.array([["a", "b"]], pa.large_list(pa.large_string())), gl.Field((None,), "string"), [b"a", b"b"]),
        (pa.array([[[1], [2]]], pa.list_(pa.list_(pa.int8()), 2)), gl.Field((2, None), "int8"), [[1], [2]]),
        (
            pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([np.eye(2)])),
            gl.Field((2, 2), "float64"),
            [[1, 0], [0, 1]],
        ),
    ],
)
def test_each_arrow_type_gives_its_field_and_values(table, array, field, expected, stream):
    source = Parquet(table({"a.b": array}), ["a.b"], stream=stream)
    assert (source.signature, whole(source).tolist()) == (field, [expected])


def test_columns_shape_the_sample(table):
    path = table({"a": [1, 2], "b": [0.5, 1.5], "t": ["x", "y"], "odd": pa.array([[], []], pa.map_("str", "int8"))})
    source = Parquet(path, [{"v": ["b", "a"], "t": "t"}, "a"])
    assert source.signature == ({"v": gl.Field((2,), "float32"), "t": TEXT}, INT)
    np.testing.assert_equal(whole(source), ({"v": [[0.5, 1], [1.5, 2]], "t": [b"x", b"y"]}, [1, 2]))
    for columns, words in [
        (None, "column 'odd' is map.* Name the others with columns="),
        (["c"], "no column 'c'. The columns are 'a', 'b', 't'"),
        ([["a", "t"]], "must name columns of numbers"),
        ("a", "columns is a list"),
        ([3], "A part of columns"),
    ]:
        with pytest.raises(ValueError, match=words):
            Parquet(path, columns)


@pytest.mark.parametrize("paths", ["{}", "{}/**/*.parquet", "file://{}"])
def test_a_folder_is_a_table_with_its_partitions_as_columns(tmp_path, write, paths):
    frame = pd.DataFrame({"x": [1, 2, 3], "year": [2023, 2024, 2024], "zip": ["01", "a/b", None]})
    frame.to_parquet(folder := tmp_path / "run=1" / "table", partition_cols=["year", "zip"])
    write(folder / "_SUCCESS", "")
    write(folder / "_temporary/0/part.parquet", "half written")
    batch = whole(Parquet(paths.format(folder.as_posix()), missing="?"))
    rows = sorted(zip(*(batch.pop(name).tolist() for name in frame)))
    assert (rows, batch) == ([(1, 2023, b"01"), (2, 2024, b"a/b"), (3, 2024, b"?")], {})


def test_the_partition_of_listed_files_can_be_named(tmp_path, stream):
    pd.DataFrame({"x": [1, 2], "label": [0, 1]}).to_parquet(tmp_path, partition_cols=["label"])
    assert whole(Parquet(sorted(tmp_path.rglob("*.parquet")), ["label"], stream=stream)).tolist() == [0, 1]


def test_a_table_whose_log_may_have_replaced_files_is_refused(table, write, tmp_path):
    table({"x": [1]})
    write("_delta_log/0.json", "{}")
    with pytest.raises(ValueError, match="has a log, _delta_log"):
        Parquet(tmp_path)


def test_sparks_vectors_are_dense(table, told, stream):
    parts = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
    rows = [(0, 3, [2], [9]), (1, None, None, [1, 2, 3]), (0, 3, [], []), None, (1, None, None, [1]), (0, 3, [3], [1])]
    source = Parquet(table({"v": pa.array(rows, pa.struct(parts))}), ["v"], missing=-1, stream=stream)
    *good, short, outside = told(source)
    assert source.signature == gl.Field((3,), "float64")
    assert np.array(good).tolist() == [[0, 0, 9], [1, 2, 3], [0, 0, 0], [-1, -1, -1]]
    assert "row 4: column 'v' has a vector of 1 values, but the first row's has 3" in short
    assert "row 5: column 'v' has a sparse vector with an index beyond its size" in outside


def test_a_tensor_keeps_the_order_of_its_axes(table):
    tensors = np.arange(48).reshape(2, 2, 3, 4).transpose(0, 2, 1, 3)
    array = pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)
    assert whole(Parquet(table({"x": array}), ["x"])).tolist() == tensors.tolist()


def test_a_subclass_may_declare_another_dtype_and_share_the_index(table):
    class Single(Parquet):
        def __init__(self, path):
            super().__init__(path, ["x"])
            self.signature = gl.Field((), "float32")

    path = table({"x": [0.5, 1.5]})
    assert whole(Parquet(path, ["x"])).tolist() == whole(Single(path)).tolist() == [0.5, 1.5]


def test_a_whole_decimal_is_never_rounded(table):
    numbers, (reason,) = skipping(Parquet(table({"id": pa.array([1, 2**63, None], pa.decimal128(38, 0))}), missing=0))
    assert numbers["id"].tolist() == [1, 0]
    assert "row 1: column 'id' holds a whole number that int64 cannot hold" in reason


def test_the_far_dates_of_sparks_time_stamps_do_not_wrap_around(table):
    times = np.array(["0001-01-01", "9999-12-31T23:59:59.999999"], "datetime64[us]")
    source = Parquet(table({"at": times}, use_deprecated_int96_timestamps=True), ["at"])
    assert (source.signature.meta, whole(source).tolist()) == ({"unit": "us"}, times.view("int64").tolist())


@pytest.mark.filterwarnings("error::genloader.GenloaderWarning")
def test_a_vector_refuses_the_floats_that_it_would_blur(table):
    path = table({"x": [0.1, 0.2, 1e39], "at": [1.7e9 + 0.5, None, 1.7e9 + 1.5]})
    with pytest.raises(ValueError, match=r"a.parquet': float32 cannot tell the values of column 'at' apart"):
        Parquet(path, [["x", "at"]])
    Parquet(path, [["x"], "at"])
    with pytest.raises(ValueError, match=r"row 2: the vector of \['x', 'at'\] holds 1e\+39, which float32 cannot"):
        whole(Parquet(path, [["x", "at"]], missing=0, dtype="float32"))


def test_a_vector_rounds_integers_only_if_told_to(table):
    path = table({"id": [2**24 + 1]})
    with pytest.raises(ValueError, match="row 0: column 'id' holds 16777217, which float32 cannot hold"):
        whole(Parquet(path, [["id"]]))
    assert whole(Parquet(path, [["id"]], dtype="float64")).tolist() == [[2**24 + 1]]
    assert whole(Parquet(path, [["id"]], dtype="float32")).tolist() == [[2**24]]


def test_streamed_row_groups_are_the_items_and_give_the_length(table):
    table({"n": pa.array([], "int64")}, "0.parquet")
    source = Parquet(table({"n": range(10_000)}, row_group_size=4500).with_name("*.parquet"), ["n"], stream=True)
    assert [(item.start, item.stop) for item in source.items()] == [(0, 4500), (4500, 9000), (9000, 10_000)]
    assert len(gl.Batches(source, 64, shuffle=True)) == 157
    assert whole(source).tolist() == list(range(10_000))


NULLS = {
    "n": [2**53 + 1, None, 3, 4, 5, 6],
    "t": ["a", "b", None, "d", "e", "f"],
    "list": [[1], [2], [3], None, [None, 5], [6]],
}


def test_a_null_names_its_row_and_column_and_costs_only_that_row(table, stream):
    source = Parquet(table(NULLS, row_group_size=4), stream=stream)
    with pytest.raises(ValueError, match=r"a.parquet', row 1: column 'n' is null. To fill it, pass missing={'n': 0}"):
        whole(source)
    batch, reasons = skipping(source)
    assert batch["n"].tolist() == [2**53 + 1, 6]
    places = "row 1: column 'n'", "row 2: column 't'", "row 3: column 'list'", "row 4: column 'list'"
    assert [place in reason for place, reason in zip(places, reasons, strict=True)] == [True] * 4


def test_missing_fills_nulls(table, read):
    path = table(NULLS | {"in": [{"x": 0.5}, None, {"x": None}] * 2})
    rows = read(Parquet(path, missing={"n": -1, "t": "?", "list": 9, "in": np.nan}))
    assert [(row["n"], row["t"]) for row in rows[:3]] == [(2**53 + 1, "a"), (-1, "b"), (3, "?")]
    assert [row["list"].tolist() for row in rows[3:5]] == [[], [9, 5]]
    np.testing.assert_equal([row["in"]["x"] for row in rows[:3]], [0.5, np.nan, np.nan])
    assert len(skipping(Parquet(path, missing=0))[1]) == 1  # a number fills no text
    np.testing.assert_equal(whole(Parquet(table({"n": [1, None]}), [["n"]], missing=np.nan)), [[1], [np.nan]])
    for missing, words in ({"n": 0.5}, "gives 0.5 for 'n'"), ({"m": 0}, "no column 'm'"), ([0], "missing must be"):
        with pytest.raises(ValueError, match=words):
            Parquet(path, missing=missing)


@not_written_by_20
def test_a_null_list_of_a_fixed_size_is_filled(table):
    path = table({"v": pa.array([[1, 2], None, [None, 4]], pa.list_(pa.int8(), 2))})
    assert whole(Parquet(path, ["v"], missing=-1)).tolist() == [[1, 2], [-1, -1], [-1, 4]]


def test_later_files_are_read_as_the_first_where_nothing_is_lost(table, tmp_path):
    table({"n": pa.array([1], "int8"), "v": [[1]], "at": pa.array([1], pa.timestamp("ms"))}, "1.parquet")
    table({"v": [None] * 4, "n": [2.0, None, 2.5, 300], "at": pa.array([1] * 4, pa.timestamp("us"))}, "2.parquet")
    table({"n": ["3"], "v": [[1]]}, "3.parquet")
    table({"v": [[1]]}, "4.parquet")
    (numbers, lists), reasons = skipping(Parquet(tmp_path / "*", ["n", "v"], missing=0))
    assert (numbers.tolist(), lists.tolist()) == ([1, 2, 0], [[1], [0], [0]])
    causes = "row 2: column 'n' holds 2.5", "row 3: column 'n' holds 300", "but in the first file", "no column 'n'"
    assert [cause in reason for cause, reason in zip(causes, reasons, strict=True)] == [True] * 4
    with pytest.raises(ValueError, match=r"us, but in the first file .* ms"):
        whole(Parquet(tmp_path / "[12].parquet", ["at"]))


def test_a_damaged_file_costs_only_itself(table, write, tmp_path, stream):
    options = {"write_page_checksum": True, "compression": "none", "use_dictionary": False, "write_statistics": False}
    data = table({"t": ["first", "second"]}, "1.parquet", **options).read_bytes()
    for name, damaged in enumerate([data[:-9], b"", data.replace(b"second", b"secant"), data], 2):
        write(f"{name}.parquet", damaged)
    batch, reasons = skipping(Parquet(tmp_path / "*.parquet", ["t"], stream=stream))
    assert batch.tolist() == [b"first", b"second"] * 2
    assert [f"{n}.parquet': it is truncated or damaged" in one for n, one in enumerate(reasons, 2)] == [True] * 3
    with pytest.raises(ValueError, match="not Parquet"):
        Parquet(write("a.csv", "a,b\n1,2\n3,4\n"))


def test_an_image_that_does_not_decode_names_its_row(table):
    Image.new("RGB", (2, 2)).save(png := io.BytesIO(), "PNG")
    path = table({"image": [png.getvalue(), b"junk", None, png.getvalue()]}, row_group_size=3)
    images, reasons = skipping(Parquet(path, ["image"], missing="").pipe(DecodeImage()))
    assert len(images) == 2
    assert "a.parquet', row 1: the file is truncated or damaged" in reasons[0]
    assert "a.parquet', row 2: the file is empty" in reasons[1]


def test_a_large_row_group_is_not_held_whole(table):
    values = np.random.default_rng(0).random(2**22)
    source = Parquet(table({"x": values}, row_group_size=len(values), compression="none"), ["x"], stream=True)
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in gl.Batches(source, 2**16, workers=0)]
    assert 0 < max(held) < values.nbytes / 4


def test_reading_does_not_import_pandas(table, tmp_path):
    code = """
        import sys
        import genloader as gl
        list(gl.Batches(gl.sources.Parquet("a.parquet", missing={"n": 0, "t": "", "list": 0}), workers=0))
        print("pandas" in sys.modules)
    """
    table(NULLS | {"ok": [True] * 6})
    assert run_script(tmp_path, code)[0].strip() == "False"
