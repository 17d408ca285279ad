import numpy as np
import pytest
import tensorflow as tf
from stored_formats import FORMATS
from support import run_script

import genloader as gl
from genloader.sources import TFRecords
from genloader.transforms import DecodeImage

INT, TEXT = gl.Field((), "int64"), gl.Field((), "string")


def feature(values):
    if isinstance(values, np.ndarray):
        values = [tf.io.serialize_tensor(values).numpy()]
    kind = {bytes: "bytes_list", float: "float_list", int: "int64_list"}[type(values[0]) if values else int]
    return tf.train.Feature(**{kind: {"value": values}})


@pytest.fixture
def records(tmp_path):
    def records(rows, name="a.tfrecord", compression=""):
        with tf.io.TFRecordWriter(str(tmp_path / name), compression) as writer:
            for row in rows:
                features = {name: feature(values) for name, values in row.items()}
                writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
        return tmp_path / name

    return records


def whole(source):
    (batch,) = gl.Batches(source, 100, workers=0)
    return batch


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_a_file_that_tensorflow_wrote(records, compression, stream):
    rows = [
        {"text": [b"a"], "ids": [-1, 2**40, 300], "objects/box": [0.5] * 4, "tags": [b"x", b""], "y": [1], "more": [1]},
        {"text": [b""], "ids": [0], "objects/box": [1.5] * 8, "tags": [b"y"], "y": [0]},
    ]
    inputs = {"text": TEXT, "ids": gl.Field((None,), "int64"), "tags": gl.Field((None,), "string")}
    targets = {"objects": {"box": gl.Field((None, 4), "float32")}, "y": gl.Field((), "bool")}
    batch = whole(TFRecords(records(rows, compression=compression), (inputs, targets), stream=stream))
    expected = {"text": [b"a", b""], "ids": [[-1, 2**40, 300], [0, 0, 0]], "tags": [[b"x", b""], [b"y", b""]]}
    boxes = [[[0.5] * 4, [0] * 4], [[1.5] * 4] * 2]
    np.testing.assert_equal(batch, (expected, {"objects": {"box": boxes}, "y": [True, False]}))


def test_an_empty_list_among_others(records):
    source = TFRecords(records([{"x": [1, 2]}, {"x": []}]), {"x": gl.Field((None,), "int32")})
    assert whole(source)["x"].tolist() == [[1, 2], [0, 0]]


@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8", "int32", "bool", "complex64"])
@pytest.mark.parametrize("shape", [(), (2, 3), (0, 3)])
def test_bytes_for_numbers_are_a_serialized_tensor(records, dtype, shape):
    array = np.arange(1, 1 + np.prod(shape)).reshape(shape).astype(dtype)
    source = TFRecords(records([{"x": array}] * 2), {"x": gl.Field((None, 3) if shape else (), dtype)})
    np.testing.assert_array_equal(whole(source)["x"], np.stack([array] * 2), strict=True)


def test_a_bad_record_names_its_row_and_costs_only_itself(records, told, stream):
    bad = {
        "no feature 'x'; it has ['y']": {"y": [1]},
        "'x' has 3 value(s)": {"x": [1, 2, 3]},
        "'x' holds 300, which uint8 cannot hold": {"x": [1, 300]},
        "'x' holds 0.5": {"x": [0.5, 1.0]},
        "no tensor of numbers from tf.io.serialize_tensor": {"x": [b"raw"]},
        "'x' is a tensor of shape (3,)": {"x": np.ones(3)},
    }
    path = records([{"x": [1, 2]}, *bad.values(), {"x": [3, 4]}])
    first, *messages, last = told(TFRecords(path, {"x": gl.Field((2,), "uint8")}, stream=stream))
    assert (first["x"].tolist(), last["x"].tolist()) == ([1, 2], [3, 4])
    for row, (message, words) in enumerate(zip(messages, bad, strict=True), 1):
        assert f"a.tfrecord', row {row}: " in message
        assert words in message


def test_no_changed_byte_or_cut_goes_unnoticed(records, write, told, stream):
    data = records([{"n": [5]}, {"n": [6]}]).read_bytes()
    for at in range(len(data) // 2 + 1, len(data)):
        for name, damaged in ("cut", data[:at]), ("changed", data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            first, message = told(TFRecords(write(f"{name}{at}", damaged), {"n": INT}, stream=stream))
            assert first == {"n": 5}
            assert "row 1" in message


def test_another_compression_is_named_as_the_cause(records):
    with pytest.raises(ValueError, match=r"not a TFRecord file.* only GZIP"):
        TFRecords(records([{"n": [1]}], compression="ZLIB"))


def test_leaving_the_signature_out_prints_one_that_works(records):
    path = records([{"text": [b"a"], "ids": [1], "x": [0.5, 1.0]}, {"text": [b"b"], "ids": [2, 3], "x": [1.5, 2.0]}])
    with pytest.raises(gl.SignatureError, match="TFRecords needs a signature") as caught:
        TFRecords(path)
    batch = whole(eval(f"TFRecords(path, {str(caught.value).splitlines()[-1]})"))
    np.testing.assert_equal(batch, {"text": [b"a", b"b"], "ids": [[1, 0], [2, 3]], "x": [[0.5, 1], [1.5, 2]]})


def test_a_signature_without_names_is_refused(records):
    with pytest.raises(gl.SignatureError, match="must be a dict of fields"):
        TFRecords(records([{"n": [1]}]), (INT, INT))


def test_a_key_may_name_a_feature(records):
    items = TFRecords(records([{"n": [1], "user": [b"ann"]}, {"n": [2]}]), {"n": INT}).items()
    assert [(item.n, item.user) for item in items] == [(1, "ann"), (2, None)]


def test_an_image_that_does_not_decode_names_its_row(records):
    png = tf.io.encode_png(np.ones((2, 2, 3), "uint8")).numpy()
    source = TFRecords(records([{"image": [png]}, {"image": [b"junk"]}]), {"image": TEXT}).pipe(DecodeImage())
    with pytest.raises(ValueError, match=r"a.tfrecord', row 1: "):
        whole(source)


def test_reading_does_not_import_tensorflow(write, tmp_path):
    code = """
        import sys
        import genloader as gl
        list(gl.Batches(gl.sources.TFRecords("a", {"n": gl.Field((), "int64")}), workers=0))
        print("tensorflow" in sys.modules)
    """
    write("a", FORMATS["tfrecord"].encode([1]))
    assert run_script(tmp_path, code)[0].strip() == "False"
