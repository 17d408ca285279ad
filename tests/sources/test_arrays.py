import numpy as np
import pandas as pd
import pytest
from support import INT, flat

import genloader as gl
from genloader.sources import Arrays, FromGenerator


def test_one_array_gives_bare_samples_and_several_give_tuples():
    x = np.arange(12, dtype=np.float32).reshape(6, 2)
    np.testing.assert_array_equal(next(iter(gl.Batches(Arrays(x), workers=0))), x, strict=True)
    ((inputs, labels),) = gl.Batches(Arrays({"x": x, "name": np.array(list("abcdeé"))}, np.arange(6) > 2), workers=1)
    assert inputs["x"].tolist() == x.tolist()
    assert inputs["name"][-1] == "é".encode()
    assert labels.tolist() == [False] * 3 + [True] * 3


def test_pandas_columns_go_by_position():
    table = pd.DataFrame({"a": [1.5, 2.5], "b": [3, 4], "text": ["x", "y"], "tokens": [[1], [2, 3]]}, index=[1, 0])
    (batch,) = gl.Batches(
        Arrays(table[["a", "b"]], table["text"], table["b"].astype("category"), table["tokens"]), workers=0
    )
    assert [part.tolist() for part in batch] == [[[1.5, 3], [2.5, 4]], [b"x", b"y"], [3, 4], [[1, 0], [2, 3]]]


def test_unequal_lengths_are_refused_by_name():
    with pytest.raises(ValueError, match=r"arrays\[0\]\['x'\] has 3, arrays\[1\] has 2"):
        Arrays({"x": np.zeros(3)}, np.zeros(2))


def test_a_transform_that_works_in_place_leaves_the_data_alone():
    x = np.ones((4, 2))
    list(gl.Batches(Arrays(x).pipe(gl.Map(lambda row: np.negative(row, out=row))), workers=0))
    assert (x == 1).all()


def test_a_function_over_a_list_goes_parallel_unchanged():
    def lengths(paths, scale):
        for path in paths:
            yield len(path) * scale

    paths = ["a", "bb", "ccc"]
    serial = FromGenerator(lengths, INT, args=(paths, 10))
    parallel = FromGenerator(lengths, INT, args=(10,), items=[[path] for path in paths])
    assert flat(gl.Batches(serial, workers=0)) == flat(gl.Batches(parallel, workers=2)) == [10, 20, 30]
