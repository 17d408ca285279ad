import functools
import typing
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from transforms.piping import Given, after, noise, quick, run, run_all

import genloader as gl
from genloader import transforms as T
from genloader.transforms.series.features import Statistic

REFERENCES = {
    **{name: getattr(np, name) for name in ("mean", "std", "var", "min", "max", "median")},
    **{name: getattr(stats, name) for name in ("iqr", "skew", "kurtosis")},
    "range": np.ptp,
    "rms": lambda x: np.linalg.norm(x) / np.sqrt(len(x)),
    "zero_crossings": lambda x: np.count_nonzero(np.diff(np.signbit(x))),
}


def test_horizon_pairs_each_window_with_a_later_step():
    pairs = [(window.tolist(), target) for window, target in run_all(np.arange(10), T.Window(3, 1, horizon=1))]
    assert pairs == [([n, n + 1, n + 2], n + 3) for n in range(7)]


@quick
@given(st.integers(0, 25), st.integers(1, 8), st.none() | st.integers(1, 9), st.none() | st.integers(1, 4))
def test_windows_are_those_of_a_plain_loop(length, size, shift, horizon):
    series, window = noise(length, 2), T.Window(size, shift, horizon)
    starts = [n for n in range(0, length, shift or size) if n + size + (horizon or 0) <= length]
    expected = [
        ((series[n : n + size], series[n + size - 1 + horizon]) if horizon else series[n : n + size], 5) for n in starts
    ]
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = run_all((series, 5), window, signature=(gl.Field((None, 2), "uint8"), gl.Field((), "int64")))
    np.testing.assert_equal(found, expected)
    assert [warning.category for warning in caught] == ([] if starts else [gl.GenloaderWarning])
    if starts:
        assert Given(gl.Field((length, 2), "uint8")).pipe(window).count(0) == len(starts)


def test_a_free_axis_has_no_count_and_a_short_fixed_one_is_refused():
    assert Given(gl.Field((None,), "uint8")).pipe(T.Window(3)).count(0) is None
    with pytest.raises(gl.SignatureError, match="at least 4 steps"):
        after(gl.Field((3,), "uint8"), T.Window(3, horizon=1))


def test_aligned_fields_are_cut_alike():
    free, window = gl.Field((None,), "int64"), T.Window(2, aligned=[1])
    np.testing.assert_equal(run_all((np.arange(5), -np.arange(5)), window), [([0, 1], [0, -1]), ([2, 3], [-2, -3])])
    with pytest.raises(ValueError, match=r"sample\[1\] has 3 steps, but sample\[0\] has 2"):
        run_all(([1, 2], [1, 2, 3]), window, signature=(free, free))


def test_text_has_windows():
    assert run_all("ACGTA", T.Window(2)) == ["AC", "GT"]
    assert run_all(b"ACGT", T.Window(2, 1, 1)) == [(b"AC", b"G"), (b"CG", b"T")]


@pytest.mark.parametrize("shape", [(31,), (50, 3), (4, 2, 2)])
def test_statistics_are_numpys_and_scipys(shape):
    window, names = noise(*shape, dtype="int16") * 200 - 25000, typing.get_args(Statistic)
    expected = [np.apply_along_axis(REFERENCES[name], 0, window.astype(float)) for name in names]
    np.testing.assert_allclose(run(window, T.Features(names)), np.ravel(expected), rtol=1e-5)


def test_a_constant_channel_gives_no_nan_and_a_nan_is_not_hidden():
    window = np.array([[0.1, 1], [0.1, np.nan], [0.1, 2]])
    found = run(window, T.Features(["skew", "kurtosis", "median"])).reshape(3, 2)
    np.testing.assert_allclose(found, [[0, np.nan], [0, np.nan], [0.1, np.nan]], rtol=1e-6)


def test_the_users_functions_run_along_time_on_a_copy():
    def spoiling(window):
        window[:] = 0
        return window.size

    window = noise(20, 3, dtype="float64")
    functions = [spoiling, integrate.trapezoid, functools.partial(np.sum, axis=1), "max"]
    expected = [60, *integrate.trapezoid(window.T), *window.sum(axis=1), *window.max(axis=0)]
    np.testing.assert_allclose(run(window, T.Features(functions)), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.cumsum, "cumsum gives more numbers for longer series"),
        (np.fft.rfft, "rfft must return real numbers"),
        (lambda window: None, "must return real numbers"),
        (lambda window: window[:, 7], "failed on a made-up window.*IndexError"),
    ],
)
def test_an_unsuitable_function_is_refused_when_the_pipe_is_built(function, message):
    with pytest.raises(gl.SignatureError, match=message):
        after(gl.Field((None, 3), "float32"), T.Features([function]))
