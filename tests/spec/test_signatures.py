import collections
from pathlib import PurePosixPath

import numpy as np
import pytest
from support import INT, Draws

import genloader as gl
from genloader.sources import FromGenerator


def batch_of(signature, *samples, workers=0):
    (batch,) = gl.Batches(FromGenerator(lambda: iter(samples), signature), workers=workers)
    return batch


@pytest.mark.parametrize("workers", [0, 1])
def test_nested_structures_strings_and_free_axes(workers):
    Pair = collections.namedtuple("Pair", "name tags")
    signature = {
        "x": (gl.Field((None, None), "int8", pad=9), INT),
        "y": Pair(gl.Field((), "string"), gl.Field((None,), "string")),
    }
    samples = [{"y": ("é", ["a"]), "x": ([[1, 2]], 1)}, {"x": [[[3], [4]], True], "y": (b"\xff\0", ["b", b"c"])}]
    batch = batch_of(signature, *samples, workers=workers)
    assert batch["x"][0].tolist() == [[[1, 2], [9, 9]], [[3, 9], [4, 9]]]
    assert batch["x"][1].tolist() == [1, 1]
    assert batch["y"].name.tolist() == ["é".encode(), b"\xff\0"]
    assert batch["y"].tags.tolist() == [[b"a", b""], [b"b", b"c"]]


def test_no_batch_size_gives_single_unpadded_samples():
    samples = list(gl.Batches(Draws([3]), None, workers=0))
    assert [(int(a), b.shape, c.tolist()) for a, b, c in samples] == [(0, (3,), []), (1, (3,), [0]), (2, (3,), [0, 1])]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("float32", 0.1), ("float32", 3), ("uint8", 255), ("int8", True), ("bool", 1), ("float16", np.nan)],
)
def test_values_go_where_they_fit(dtype, value):
    np.testing.assert_array_equal(batch_of(gl.Field((), dtype), value), np.array([value], dtype), strict=True)


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        (INT, 1.0, "float64"),
        (gl.Field((), "uint8"), 300, "cannot hold"),
        (gl.Field((), "uint8"), -1, "cannot hold"),
        (gl.Field((), "bool"), 2, "cannot hold"),
        (gl.Field((), "float32"), 1e300, "cannot hold"),
        (gl.Field((), "float32"), None, "None"),
        (gl.Field((), "float32"), "1.5", "text"),
        (gl.Field((), "string"), 5, "str or bytes"),
        (gl.Field((3,), "float32"), np.zeros(1), r"shape \(1,\)"),
        (gl.Field((3,), "float32"), 0.0, r"shape \(\)"),
        (gl.Field((None, 2), "float32"), np.zeros((4, 3)), r"shape \(4, 3\)"),
    ],
)
def test_nothing_is_silently_altered(field, value, words):
    class Wrong(gl.Source):
        signature = INT, {"x": field}

        def items(self):
            return [PurePosixPath("some/file.wav")]

        def sample(self, item, rng):
            return 1, {"x": value}

    with pytest.raises(
        gl.SignatureError, match=rf"Wrong, item 'some/file.wav': sample\[1\]\['x'\] is declared as Field.*{words}"
    ):
        list(gl.Batches(Wrong(), workers=0))
