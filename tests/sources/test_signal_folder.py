import csv
import io
import math
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from genloader.sources import SignalFolder

VALUES = [[0.5, -1.25], [2, 1000], [3.75, 4]]
CLEAN = "x,y\n0.5,-1.25\n2,1000\n3.75,4\n"
SAME = {
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'x,y\n"0,5","-1,25"\n2,1000\n"3,75",4\n',
    "empty rows": "\n,\n" + CLEAN.replace("\n", "\n\n") + ",\n,\n",
    "letter case and spaces": CLEAN.replace("x,y", " X , Y "),
    "title": "Walk 3\n\n" + CLEAN,
    "padded title": "Walk 3,\n,\n" + CLEAN,
    "title with commas": "Walk 3, uphill, fast\nRate,50\n" + CLEAN.replace(",", ";"),
    "settings above": "Rate,50\n" + CLEAN,
    "excel hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "trailing commas on data": "x,y\n0.5,-1.25,\n2,1000,\n3.75,4,",
    "other order": "y,x\n-1.25,0.5\n1e3,2\n4,3.75\n",
    "row numbers": ",x,y\n0,0.5,-1.25\n1,2,1000\n2,3.75,4\n",
    "row numbers in the middle": "x,,y\n0.5,0,-1.25\n2,1,1000\n3.75,2,4\n",
    "row numbers last": "x,y,\n0.5,-1.25,0\n2,1000,1\n3.75,4,2\n",
    "row numbers saved twice": ",Unnamed: 0,x,y\n0,0,0.5,-1.25\n1,1,2,1000\n2,2,3.75,4\n",
    "savetxt header": "# " + CLEAN,
    "no header": CLEAN.removeprefix("x,y\n"),
}
FAULTS = {
    "": "the file is empty",
    "x,y\n": "line 1: the table is empty",
    CLEAN + "5": "line 5: 1 cell.*truncated",
    CLEAN + "5,6,7\n": "line 5: 3 cell",
    CLEAN + "\n5,oops\n": "line 6: column 'y' holds 'oops', which is not a number",
    CLEAN + "5,\n": "line 5: column 'y' is empty.*missing=",
    CLEAN + '5,"6\n7,8\n': "line 5: a quote is unclosed",
    CLEAN + ",\nTotal,1002.75\nMean,334.25\n": "line 6: this row looks like a total",
    CLEAN + CLEAN: "line 5: the header is repeated",
    CLEAN + "5,1e39\n": "too large for float32",
    "x,y\nm,m\n1,2\n3,4\n": "line 2: column 'x' holds 'm'",
    "x;y\n1,234;2\n": "line 2: .*decimal mark is in doubt",
    "x;y\n0,5;2,5\n1.234;2\n": "line 3: .*decimal mark is in doubt",
    "x,z\n1,2\n": "line 1: no column is named 'y'; the header has 'x', 'z'",
    "x,y,z\n1,2,3\n": r"line 1: the other files lack the column\(s\) \['z'\]",
    "x,y,y\n1,2,3\n": "line 1: 2 columns are named 'y'",
    ",x,y\n0.5,1,2\n": "line 2: column 1 has no name, and holds '0.5'",
    "x,y\n0,1,2\n1,3,4\n": "line 2: line 1 is not a header for these columns",
    "1,2,3\n4,5,6\n": "3 channel",
}


@pytest.fixture
def among_clean(tmp_path, write, outcomes):
    """What comes of a file that sorts before two clean ones."""

    def outcome(content, name="a.csv", **options):
        write(name, content)
        write("y.csv", CLEAN)
        write("z.csv", CLEAN)
        first, *clean = outcomes(SignalFolder(tmp_path, **options))
        assert all(signal.shape == (3, 2) for signal in clean)
        return first

    return outcome


@pytest.mark.parametrize("form", SAME)
def test_files_as_people_save_them(among_clean, form):
    np.testing.assert_array_equal(among_clean(SAME[form], columns=["x", "y"]), np.float32(VALUES), strict=True)


@pytest.mark.parametrize("form", [form for form in SAME if form != "other order"])
def test_such_a_file_alone_gives_the_channels(tmp_path, write, read, form):
    write("a.csv", SAME[form])
    assert read(SignalFolder(tmp_path))[0].tolist() == VALUES


@pytest.mark.parametrize("content", FAULTS)
def test_a_faulty_file_fails_alone_with_its_line_and_cause(among_clean, content):
    error = among_clean(content)
    with pytest.raises(ValueError, match=f"a.csv'.*{FAULTS[content]}"):
        raise error


@pytest.mark.parametrize(
    "name", ["timestamp", "Time (s)", "time_ms", "TimeStamp", "seconds_elapsed", "t", "Label", "subject_id", "activity"]
)
def test_a_column_that_is_no_measurement_must_be_asked_for(tmp_path, write, read, name):
    write("a.csv", f"{name},x\n1,7\n2,7\n")
    with pytest.raises(ValueError, match=r"no measurement.*columns="):
        SignalFolder(tmp_path)
    assert read(SignalFolder(tmp_path, [name, "x"]))[0].tolist() == [[1, 7], [2, 7]]


@pytest.mark.parametrize("name", ["reaction_time", "T", "humid", "target_speed"])
def test_a_measurement_with_a_similar_name_is_a_channel(tmp_path, write, read, name):
    write("a.csv", f"{name},x\n2,7\n1,7\n")
    assert read(SignalFolder(tmp_path))[0].shape == (2, 2)


@pytest.mark.parametrize("form", ["{}", "2024-01-0{}", "{}/31/2024", "{} Jan 2024", "0{}.01.2024 09:00", "12:00:0{}.5"])
def test_a_recording_whose_newest_row_comes_first_is_refused(tmp_path, write, read, form):
    write("a.csv", "time,x\n" + "".join(f"{form.format(n)},7\n" for n in (3, 2, 1)))
    with pytest.raises(ValueError, match=r"run backwards.*Sort"):
        read(SignalFolder(tmp_path, ["x"]))


@pytest.mark.parametrize("dates", ["03/01/2024 02/02/2024 01/03/2024", "12/31/2023 01/01/2024 01/02/2024"])
def test_dates_that_rise_in_one_reading_are_not_refused(tmp_path, write, read, dates):
    write("a.csv", "date,x\n" + "".join(f"{date},7\n" for date in dates.split()))
    assert read(SignalFolder(tmp_path, ["x"]))[0].shape == (3, 1)


def test_columns_choose_and_order_the_channels(tmp_path, write, read):
    write("a.csv", "time,x,y\n12:00:01,1,2\n12:00:02,3,4\n")
    with pytest.raises(ValueError, match=r"line 1: column 'time'.*columns="):
        read(SignalFolder(tmp_path))
    source = SignalFolder(tmp_path, ["Y", "x"], sample_rate=50)
    assert read(source)[0].tolist() == [[2, 1], [4, 3]]
    assert source.signature.meta == {"kind": "signal", "channels": ["Y", "x"], "sample_rate": 50}
    with pytest.raises(ValueError, match="list of names"):
        SignalFolder(tmp_path, "x")


@pytest.mark.parametrize(
    "content", ["x\n1\n2\n", "Walk 3\n\nx\n1\n2\n\n", ",x\n0,1\n1,2\n", "1\n2\n", ",0\n0,1\n1,2\n"]
)
def test_one_channel(tmp_path, write, read, content):
    write("a.csv", content)
    assert read(SignalFolder(tmp_path))[0].tolist() == [[1], [2]]


def test_the_numbered_header_of_pandas_is_not_data(tmp_path, write, read):
    write("a.csv", "0,1\n0.5,1.0\n2.0,3.0\n")
    write("b.csv", "0,1\n2,3\n")
    assert [signal.tolist() for signal in read(SignalFolder(tmp_path))] == [[[0.5, 1], [2, 3]], [[0, 1], [2, 3]]]


def test_gaps_can_be_filled(tmp_path, write, read):
    write("a.csv", 'x\n1\n""\nNA\nnan\n')
    np.testing.assert_array_equal(read(SignalFolder(tmp_path, missing=math.nan))[0][:, 0], [1] + [math.nan] * 3)
    np.testing.assert_array_equal(read(SignalFolder(tmp_path, missing=0))[0][:, 0], [1, 0, 0, 0])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_and_can_be_given(tmp_path, write, read, encoding):
    write("a.csv", "°C\n1\n".encode(encoding))
    with pytest.raises(ValueError, match=r"a.csv', line 1: this is not utf-8.*encoding="):
        SignalFolder(tmp_path)
    assert read(SignalFolder(tmp_path, ["°c"], encoding=encoding))[0].tolist() == [[1]]


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize("array", [np.array(VALUES), np.asfortranarray(VALUES), np.array(VALUES, ">f4")])
def test_arrays_are_matched_by_position(among_clean, array):
    np.testing.assert_array_equal(among_clean(npy(array), "a.NPY"), np.float32(VALUES), strict=True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (npy(np.ones((9, 2)))[:-8], "truncated"),
        (npy(np.ones((9, 2)))[:30], "truncated"),
        (npy(np.ones((0, 2))), "empty"),
        (npy(np.ones((2, 9))), "9 channel"),
        (npy(np.ones((2, 2, 2))), "of shape (2, 2, 2)"),
        (npy(np.ones((2, 2), complex)), "complex128"),
        (npy(np.array([{}])), "not an NPY array of numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_array_fails_alone(among_clean, content, cause):
    assert cause in str(among_clean(content, "a.npy"))


def test_the_size_is_checked_before_reading(tmp_path, write, outcomes):
    os.truncate(write("a.csv", ""), 2**31 + 1)
    np.lib.format.open_memmap(tmp_path / "b.npy", "w+", np.int8, (2**30 + 1,))
    assert all("over the limit" in str(error) for error in outcomes(SignalFolder(tmp_path, ["x"])))


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    values=arrays(np.float32, array_shapes(min_dims=2, max_dims=2), elements=st.floats(-1e6, 1e6, width=32)),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], ["Trial 4"], ["Left, then right; twice"]]),
    numbered=st.booleans(),
    mark=st.sampled_from(".,"),
)
def test_any_dialect_gives_the_values_back(tmp_path_factory, read, values, delimiter, quoting, title, numbered, mark):
    folder = tmp_path_factory.mktemp("dialect")
    with (folder / "a.csv").open("w", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter if values.shape[1] + numbered > 1 else ",", quoting=quoting)
        writer.writerows([title, [""] * numbered + [f"c{n}" for n in range(values.shape[1])]])
        for number, row in enumerate(values):
            writer.writerow([number] * numbered + [f"{value:.9e}".replace(".", mark) for value in row])
    np.testing.assert_array_equal(read(SignalFolder(folder))[0], values)


def test_real_files_match_numpy(shared_data):
    source = SignalFolder(shared_data / "signals")
    assert source.class_names == ["downstairs", "jogging", "upstairs", "walking"]
    assert len(source.items()) == 24
    for item in source.items():
        expected = np.loadtxt(item.path, delimiter=",", skiprows=1)[:, 1:].astype(np.float32)
        np.testing.assert_array_equal(source.sample(item, None)[0], expected, strict=True)
