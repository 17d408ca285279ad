import pickle

import numpy as np
import pandas as pd
import pytest
from support import epochs, frozen

import genloader as gl
from genloader.sources import Arrays, TimeSeries

DATA = np.arange(60, dtype="float32").reshape(20, 3)
TABLE = pd.DataFrame({"a": np.arange(9), "shop": list("xxxxyyyxx"), "b": np.arange(9) / 2}, index=np.arange(9)[::-1])


def whole(source, **options):
    (batch,) = gl.Batches(source, 1000, **{"workers": 0} | options)
    return batch


@pytest.mark.parametrize("data", [DATA, DATA[:, 0], DATA[::-2], DATA.reshape(10, 2, 3), np.asfortranarray(DATA)])
@pytest.mark.parametrize("horizon", [None, 1, 3])
@pytest.mark.parametrize("shift", [1, 3])
def test_the_samples_are_those_that_window_gives(data, horizon, shift):
    windows = Arrays(data[None]).pipe(gl.transforms.Window(4, shift, horizon))
    source = TimeSeries(data, 4, shift, horizon)
    assert source.signature == windows.signature
    assert epochs(source, 5, workers=0) == epochs(windows, 5, workers=0)
    assert len(gl.Batches(source, 5)) == len(gl.Batches(windows, 5))


def test_several_steps_and_chosen_columns():
    x, y = whole(TimeSeries(DATA, 2, horizon=[3, 1], columns=[2, 0], targets=1))
    assert (x.shape, x[1].tolist(), y[1].tolist(), y[-1, 0]) == ((16, 2, 2), [[5, 3], [8, 6]], [16, 10], DATA[-1, 1])
    x, y = whole(TimeSeries(DATA, 2, horizon=1, columns=[-1]))
    assert (x[0].tolist(), y[0].tolist()) == ([[2], [5]], [8])


def test_a_table_by_names_and_groups():
    with pytest.warns(gl.GenloaderWarning, match="1 of 3 groups give no samples"):
        source = TimeSeries(TABLE, 2, horizon=1, targets="a", group="shop")
    x, y = whole(source)
    assert list(source.items()) == [0, 1, 4]
    assert (x[2].tolist(), y.tolist(), y.dtype) == ([[4, 2], [5, 2.5]], [2, 3, 6], np.int64)


@pytest.mark.parametrize("group", [[1] * 4 + [2] * 5, [np.nan] * 4 + [0] * 5, pd.Series([pd.NA] * 4 + ["a"] * 5)])
def test_each_group_starts_afresh(group):
    source = TimeSeries(np.arange(9), 2, 2, group=group)
    assert whole(source).tolist() == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert (source.items()[-1], source.items()[1:3]) == (6, [2, 4])


def test_one_long_memmap_shuffles_fully_on_workers_and_is_not_copied(tmp_path):
    np.save(tmp_path / "series.npy", np.arange(30_000).reshape(-1, 1))
    source = TimeSeries(np.load(tmp_path / "series.npy", mmap_mode="r"), 50, columns=0)
    starts = np.concatenate([batch[:, 0] for batch in gl.Batches(source, 512, shuffle=True, workers=2)])
    assert sorted(starts) == list(range(29_951))
    assert starts[:512].std() > 7000
    assert len(pickle.dumps(source)) < 2 * 30_000 * 8


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (DATA, {"size": 21}, "needs 21 rows for a sample, but the series has 20"),
        (DATA, {"horizon": []}, "horizon must be"),
        (DATA, {"horizon": [1, 0]}, "horizon must be"),
        (DATA, {"targets": 0}, "without horizon"),
        (DATA, {"columns": ["a"]}, "go by position"),
        (DATA, {"columns": [3]}, "3 columns"),
        (DATA, {"group": "a"}, "a value for each of 20 rows"),
        (np.ma.masked_less(DATA, 1), {}, "masked"),
        (["a", "b"], {}, "array of numbers"),
        (TABLE, {}, "'shop' holds .*not numbers"),
        (TABLE, {"columns": ["c"]}, "no columns named 'c'"),
        (TABLE.assign(a=2**60 + 1), {"columns": ["a", "b"]}, "cannot hold"),
    ],
)
def test_what_cannot_be_meant_is_refused(data, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TimeSeries(data, **{"size": 2} | arguments)


def test_a_number_is_a_name_where_columns_are_numbered_and_else_a_position():
    numbered = pd.DataFrame(DATA).drop(columns=0)
    with pytest.raises(ValueError, match="no columns named 0"):
        TimeSeries(numbered, 2, columns=[0, 1])
    np.testing.assert_equal(whole(TimeSeries(numbered, 2, columns=1)), whole(TimeSeries(DATA, 2, columns=1)))
    np.testing.assert_equal(whole(TimeSeries(numbered, 2, columns=-1)), whole(TimeSeries(DATA, 2, columns=2)))
    np.testing.assert_equal(whole(TimeSeries(TABLE, 2, group=1)), whole(TimeSeries(TABLE, 2, group="shop")))


@pytest.mark.parametrize("argument", ["columns", "targets"])
@pytest.mark.parametrize("choice", [{0, 1}, [True, False, True], np.array([True, False, True]), slice(1, None)])
def test_columns_that_are_no_list_of_names_are_refused(argument, choice):
    with pytest.raises(ValueError, match=f"{argument} must be a column's name or position"):
        TimeSeries(pd.DataFrame(DATA), 2, horizon=1, **{argument: choice})


@pytest.mark.parametrize("form", [lambda column: column, lambda column: column.to_frame()])
def test_integers_with_a_gap_are_kept_exactly_or_refused(form):
    kept = whole(TimeSeries(form(pd.Series([1, None, 3], dtype="Int64", name="t")), 3))
    np.testing.assert_equal(kept.ravel(), [1, np.nan, 3])
    with pytest.raises(gl.SignatureError, match="'t' has integers that float64 cannot hold"):
        TimeSeries(form(pd.Series([2**60 + 1, None, 3], dtype="Int64", name="t")), 3)


def test_a_config_names_a_file_of_data(tmp_path):
    np.save(tmp_path / "series.npy", DATA)
    (tmp_path / "c.yaml").write_text("source: {type: time_series, data: series.npy, size: 4}")
    assert epochs(TimeSeries(DATA, 4), workers=0) == [frozen(gl.Batches.from_config(tmp_path / "c.yaml", workers=0))]


DAYS = pd.date_range("2024-01-01", periods=6)
PRICES = pd.DataFrame({"price": np.arange(6.0)})


@pytest.mark.parametrize(
    "table",
    [
        PRICES.set_index(DAYS),
        PRICES.set_index(DAYS.tz_localize("UTC")),
        PRICES.set_index(DAYS.to_period()),
        PRICES.set_index(DAYS.astype(str)),
        PRICES.set_index([["a"] * 6, DAYS]),
        PRICES.assign(sold=DAYS, born=DAYS[0]),
        PRICES.assign(Date=DAYS.astype(str)),
        PRICES.assign(Date=DAYS.date),
        PRICES.assign(Date=DAYS.strftime("%m/%d/%Y")),
        PRICES.assign(Date=DAYS.strftime("%b %d, %Y")),
        PRICES.assign(Date=pd.date_range("2023-12-01", periods=6, freq="7D").strftime("%d-%b-%y")),
        PRICES.set_index(pd.date_range("2023-12-29", periods=6).strftime("%d.%m.%Y 09:00")),
        PRICES.assign(timestamp=range(6)),
    ],
)
def test_a_table_whose_newest_row_comes_first_is_refused(table):
    assert len(TimeSeries(table, 2, columns="price").items()) == 5
    with pytest.raises(ValueError, match=r"not in the order of time: row .iloc\[1\].*sort_index"):
        TimeSeries(table[::-1], 2, columns="price")


def test_a_lone_column_whose_newest_row_comes_first_is_refused():
    with pytest.raises(ValueError, match="not in the order of time"):
        TimeSeries(PRICES.set_index(DAYS)["price"][::-1], 2)


def test_dates_as_text_are_judged_within_each_group():
    table = PRICES.assign(date=["01/29/2024", "01/28/2024"] * 3)
    with pytest.raises(ValueError, match=r"iloc\[1\].*to_datetime"):
        TimeSeries(table, 2, columns="price", group=[*"aabbcc"])


def test_times_may_start_again_only_with_a_new_group():
    table = PRICES.set_index(DAYS[[0, 1, 2, 0, 1, 2]])
    with pytest.raises(ValueError, match=r"iloc\[3\].*group="):
        TimeSeries(table, 2)
    assert list(TimeSeries(table, 2, group=[*"aaabbb"]).items()) == [0, 1, 3, 4]


@pytest.mark.parametrize(
    "more",
    [
        {"time": [0, 8, 16] * 2},
        {"time": ["8:00:00", "9:00:00", "10:00:00"] * 2},
        {"day": DAYS, "delivered": DAYS[::-1]},
    ],
)
def test_other_times_need_not_be_in_order(more):
    assert len(TimeSeries(PRICES.assign(**more), 2, columns="price").items()) == 5


@pytest.mark.parametrize("name", ["label", "timestamp", "store_id"])
def test_a_column_that_is_no_measurement_must_be_asked_for(name):
    table = PRICES.assign(**{name: 1})
    with pytest.raises(ValueError, match=f"column '{name}'.*columns="):
        TimeSeries(table, 2)
    assert TimeSeries(table, 2, columns=["price", name]).signature.shape == (2, 2)


def test_groups_whose_rows_alternate_are_refused():
    with pytest.raises(ValueError, match=r"alternate.*Sort them by group"):
        TimeSeries(np.arange(15), 3, group=[*"ab" * 6, *"bbb"])


@pytest.mark.parametrize(("footer", "words"), [("Total,10,26", "looks like a total"), (",,", r"iloc\[4\] is empty")])
def test_a_spreadsheets_footer_is_not_taken_for_a_time(write, footer, words):
    rows = "".join(f"2024-01-0{day},{day},{day + 4}\n" for day in range(1, 5))
    table = pd.read_csv(write("a.csv", f"date,x,y\n{rows}{footer}\n"))
    with pytest.raises(ValueError, match=words):
        TimeSeries(table, 2, columns=["x", "y"])


def test_a_horizon_that_is_changed_later_stays_within_its_group():
    source = TimeSeries(np.arange(10), 2, horizon=1, group=np.arange(10) // 5)
    source.horizon = 3
    assert list(source.items()) == [0, 5]
