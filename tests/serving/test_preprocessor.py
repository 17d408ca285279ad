"""A preprocessor gives the loader's bytes for new inputs, also once it has been saved and loaded."""

import functools
import json
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image
from support import INT, run_script

import genloader as gl
from genloader import sources as S
from genloader import transforms as T

HERE = sys.modules[__name__]
RNG = np.random.default_rng(0)
FLOATS = gl.Field((2,), "float32")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files(suffix, write):
    paths = [Path("data", name, f"{number}{suffix}") for name in ("cat", "dog") for number in range(2)]
    for size, path in enumerate(paths, 8):
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path, size)
    return paths


def photos(suffix=".jpg"):
    return files(suffix, lambda path, size: Image.fromarray(RNG.integers(0, 256, (size, 20, 3), "uint8")).save(path))


def sounds():
    return files(".wav", lambda path, size: soundfile.write(path, RNG.uniform(-1, 1, 100 * size), 8000))


def contents(batch):
    if isinstance(batch, dict | tuple):
        return {key: contents(part) for key, part in (batch.items() if isinstance(batch, dict) else enumerate(batch))}
    return batch.dtype, batch.shape, batch.tolist() if batch.dtype == object else batch.tobytes()


def check(source, inputs, **options):
    """Both the preprocessor and its saved form give the first part of the loader's one batch."""
    loader = gl.Batches(source, 999, workers=0, **options)
    (batch,), preprocessor = loader, gl.Preprocessor(loader if options else source)
    preprocessor.save("saved")
    for one in preprocessor, gl.Preprocessor.load("saved", imports=[HERE]):
        assert contents(one(inputs)) == contents(batch[0] if isinstance(batch, tuple) else batch)
    return preprocessor


def bytes_of(paths):
    return [path.read_bytes() for path in paths]


@pytest.mark.parametrize("given", [list, bytes_of, lambda paths: list(map(str, paths))])
def test_photos(given):
    paths = photos()
    source = S.ImageFolder("data", min_size=4).pipe(T.Resize(6), T.OneHot(2, field=1))
    assert check(source.pipe(T.Normalize.adapt(source, workers=0)), given(paths)).class_names == ["cat", "dog"]


@pytest.mark.parametrize("given", [list, bytes_of])
@pytest.mark.parametrize("rate", [None, 4000])
def test_sounds_are_padded_as_in_a_batch(given, rate):
    paths = sounds()
    check(S.AudioFolder("data", rate).pipe(T.MFCC(n_mfcc=4, n_mels=8, n_fft=128)), given(paths), pad_to_multiple_of=8)


@pytest.mark.parametrize("given", [list, bytes_of])
def test_signals_give_a_row_for_each_window(given):
    paths = files(".csv", lambda path, size: pd.DataFrame(RNG.random((size, 2)), columns=["x", "y"]).to_csv(path))
    check(S.SignalFolder("data").pipe(T.Window(4)), given(paths))


def centred(window):
    window -= window.mean()
    return window


def test_a_step_may_change_overlapping_windows_in_place():
    series = RNG.random((2, 9), "float32")
    check(S.Arrays(series, np.arange(2)).pipe(T.Window(4, 1), gl.Map(centred, field=0)), list(series))


def test_a_step_that_works_in_place_leaves_the_callers_arrays_alone():
    rows = np.float32([[1, 3], [2, 8]])
    check(S.Arrays(rows.copy(), np.arange(2)).pipe(gl.Map(centred, field=0)), list(rows))
    assert rows.tolist() == [[1, 3], [2, 8]]


def masked():
    for path in photos(".png"):
        (mask := Path("masks", *path.parts[1:])).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", Image.open(path).size, 1).save(mask)
    return S.MaskFolder("data", "masks")


def test_an_image_needs_no_mask():
    check(masked().pipe(T.CenterCrop(6)), sorted(Path("data").glob("*/*.png")))


def test_a_split_a_cache_and_a_filter_are_left_behind():
    paths = photos()
    part = gl.subset(gl.cache(S.ImageFolder("data").pipe(T.Resize(4)), "cache"), [0, 1])
    assert gl.Preprocessor(part.pipe(gl.Filter(lambda image, label: label == 0)))(paths).shape == (4, 4, 4, 3)


def test_a_loader_brings_its_batch_steps():
    values = RNG.random((5, 2))
    check(S.Arrays(values, np.arange(5)), values, batch_transforms=[T.Normalize(0.5, 2)])


TABLE = pd.DataFrame(
    {"age": [30, None, 50, 20], "Size": [1, 2, 3, 4], "city": ["a", "b", None, "a"], "label": ["no", "yes", "no", "no"]}
)
ROWS = TABLE.drop(columns="label").to_dict("records")


def as_pair(row):
    return {"numbers": [row["age"], row["Size"]], "city": row["city"]}, ["no", "yes"].index(row["label"])


def test_the_rows_of_a_table_have_their_gaps_filled():
    TABLE.to_parquet("table.parquet")
    columns = [{"numbers": ["age", "Size"], "city": "city"}, "label"]
    source = S.Parquet("table.parquet", columns, missing={"age": -1, "city": ""})
    steps = T.Normalize.adapt(source, "numbers", workers=0), T.Lookup.adapt(source, "city", workers=0)
    preprocessor = check(source.pipe(*steps), ROWS)
    assert contents(preprocessor(TABLE)) == contents(preprocessor(ROWS))


@pytest.mark.parametrize("kind", [S.Csv, S.Manifest])
def test_text_is_read_as_the_cells_of_the_table_were(kind):
    cities = [" Rome", "", "NA", "Oslo "]
    Path("table.csv").write_text("city,label\n" + "".join(f"{city},{at % 2}\n" for at, city in enumerate(cities)))
    source = kind("table.csv", columns=["city", "label"], missing={"city": "none"})
    check(source, [{"city": city} for city in cities])


@pytest.mark.parametrize(("inputs", "row"), [(["a", "b"], [np.nan, 3]), ({"a": "a", "b": "b"}, (np.nan, 3))])
def test_gaps_are_filled_in_a_row_without_names(inputs, row):
    pd.DataFrame({"a": [np.nan], "b": [3], "label": [0]}).to_parquet("table.parquet")
    check(S.Parquet("table.parquet", [inputs, "label"], missing=-1), [row])


NUMBERS = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})
SWAPPED = NUMBERS[["b", "a"]]


@pytest.mark.parametrize(
    "inputs",
    [SWAPPED, SWAPPED.to_dict("records"), [SWAPPED.iloc[0], SWAPPED.iloc[1]], NUMBERS.to_numpy()],
    ids=["a DataFrame", "dicts", "Series", "arrays"],
)
def test_the_columns_of_a_table_of_numbers_are_matched_by_name(inputs):
    check(S.Arrays(NUMBERS, [0, 1]), inputs)


def test_a_series_under_a_key_is_matched_by_name():
    check(S.Arrays({"x": NUMBERS}, [0, 1]), [{"x": row} for _, row in SWAPPED.iterrows()])


def test_a_series_for_a_vector_of_a_parquet_file_is_matched_by_name():
    NUMBERS.assign(c=[5, 6], label=0).to_parquet("table.parquet")
    source = S.Parquet("table.parquet", [{"x": ["a", "b"], "c": "c"}, "label"])
    check(source, [(SWAPPED.iloc[0], 5), (SWAPPED.iloc[1], 6)])


def test_the_columns_of_a_window_are_matched_by_name():
    table = pd.DataFrame(RNG.random((4, 2)), columns=["a", "b"])
    check(S.TimeSeries(table, 3, horizon=1), [table[["b", "a"]][:3]])


@pytest.mark.parametrize("columns", ["a", ["a"]])
def test_a_window_of_one_column_may_be_a_series(columns):
    table = pd.DataFrame(RNG.random((4, 2)), columns=["a", "b"])
    check(S.TimeSeries(table, 3, horizon=1, columns=columns), [table["a"][:3]])


def test_a_table_is_refused_where_the_model_takes_a_plain_array():
    with pytest.raises(TypeError, match="to_numpy"):
        gl.Preprocessor(S.Arrays(NUMBERS.to_numpy(), [0, 1]))(NUMBERS)


def first_or_second(first, second, label):
    return second if first > 50 else first, label


def test_a_column_that_only_later_rows_depend_on_is_needed():
    source = S.Arrays(np.arange(100), np.arange(100) + 7, np.zeros(100, int))
    check(source.pipe(gl.Map(first_or_second, (INT, INT))), [(number, number + 7) for number in range(100)])


def test_a_column_that_only_becomes_the_label_is_not_needed():
    source = S.Arrays(TABLE.fillna({"age": 0, "city": "c"}))
    paired = source.pipe(gl.Map(as_pair, ({"numbers": FLOATS, "city": gl.Field((), "string")}, INT)))
    check(paired, TABLE.fillna({"age": 0, "city": "c"}).drop(columns="label").to_dict("records"))


def test_a_column_that_the_inputs_hardly_depend_on_is_needed():
    source = S.Arrays({"x": np.ones(4), "rare": np.zeros(4), "y": np.arange(4)})
    paired = source.pipe(gl.Map(lambda row: ([row["x"], row["rare"] > 500], row["y"]), (FLOATS, INT)))
    with pytest.raises(KeyError, match="need 'rare'"):
        gl.Preprocessor(paired)([{"x": 1}])


def test_a_gap_that_the_source_would_refuse_is_refused():
    with pytest.raises(ValueError, match="no value for 'x'"):
        gl.Preprocessor(S.Arrays({"x": np.ones(4)}))([{"x": None}])


def test_a_manifest_takes_rows_or_just_the_files():
    paths = photos()
    Path("list.csv").write_text("image,Weight,label\n" + "".join(f"{path},1.5,{path.parent.name}\n" for path in paths))
    check(S.Manifest("list.csv", columns=["image", "label"]).pipe(T.Resize(4)), bytes_of(paths))
    both = S.Manifest("list.csv", columns=[{"image": "image", "weight": "weight"}, "label"]).pipe(T.Resize(4))
    check(both, [{"image": path, "Weight": 1.5} for path in paths])


def test_nested_records():
    records = [{"user": {"age": age}, "stars": 1} for age in (3, 4)]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    check(S.JsonLines("a.jsonl", ({"user": {"age": INT}}, {"stars": INT})), [{"user": one["user"]} for one in records])


def test_a_window_of_a_series():
    check(S.TimeSeries(np.arange(6.0), 3, horizon=1), [np.arange(start, start + 3) for start in range(3)])


class Squares(gl.Source):
    signature = FLOATS, INT

    def __init__(self, scale):
        self.scale = np.float32(scale)

    def items(self):
        return range(3)

    def setup(self):
        self.square = lambda number: number * number

    def sample(self, item, rng):
        return [self.square(item), self.scale], item


class Shift(gl.Transform):
    def __init__(self, by):
        self.by = {"by": np.float32(by), "unused": (float("inf"), b"\xff", {1})}

    def output_signature(self, signature):
        self.slot = gl.Slot.find(signature)
        return signature

    def apply(self, sample, rng):
        return self.slot.put(sample, self.slot.get(sample) + self.by["by"])


def scaled(values, factor):
    return values * factor


def counting(item, step):
    yield [item, item + step]


def test_the_users_own_sources_steps_and_functions():
    check(Squares(2).pipe(Shift([1, 2]), gl.Map(functools.partial(scaled, factor=3), field=0)), [0, 1, 2])
    check(S.FromGenerator(counting, FLOATS, args=[5], items=[1, 2]), [1, 2])


def test_a_step_on_the_labels_is_passed_over_even_if_it_draws_and_has_no_name():
    noisy_labels = gl.Map(lambda label, rng: label + rng.random(), gl.Field((), "float64"), field=1)
    check(S.Arrays(np.ones((3, 2)), np.arange(3)).pipe(noisy_labels, T.Normalize(1)), np.ones((3, 2)))


HELD = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (T.RandomFlip(), "RandomFlip"),
        (gl.Map(lambda x, y, rng: (x + rng.epoch, y)), r"Map\(<lambda>\)"),
        (gl.Map(lambda x, y: (x + (np.random.random() > 2), y)), r"Map\(<lambda>\)"),
        (gl.Map(lambda x, y: (x + random.randrange(9), y)), r"Map\(<lambda>\)"),
        (gl.Map(lambda x, y: (x + int(HELD.integers(9)), y)), r"Map\(<lambda>\)"),
    ],
)
def test_a_step_that_draws_is_refused_by_name(step, name):
    photos()
    with pytest.raises(ValueError, match=f"^{name} draws.*validation pipe"):
        gl.Preprocessor(S.ImageFolder("data").pipe(T.Resize(4), step))


def test_inputs_that_depend_on_the_label_are_refused():
    photos()
    with pytest.raises(ValueError, match=r"depend on sample\[1\]"):
        gl.Preprocessor(S.ImageFolder("data").pipe(gl.Map(lambda x, y: (x // (int(y) + 1), y))))


@pytest.mark.parametrize("inputs", ["a.jpg", b"a", {"x": 1}, 3])
def test_one_input_must_be_in_a_list(inputs):
    with pytest.raises(TypeError, match="list of inputs"):
        gl.Preprocessor(Squares(1))(inputs)


def test_threads_do_not_share_a_steps_scratch_space():
    class Scratch(gl.Transform):
        def apply(self, sample, rng):
            self.kept = sample
            Path("nothing").exists()  # Other threads run meanwhile.
            return self.kept

    preprocessor = gl.Preprocessor(S.Arrays(np.arange(3)).pipe(Scratch()))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda number: preprocessor([number]).item(), range(400))) == list(range(400))


def test_a_config_gives_one():
    paths = photos()
    config = {
        "source": {"type": "image_folder", "root": "data"},
        "transforms": [{"type": "resize", "size": 4}, {"type": "normalize", "adapt": "train"}],
        "splits": {"train": {"fraction": 0.5, "transforms": [{"type": "random_flip"}]}, "test": {"fraction": 0.5}},
        "workers": 0,
    }
    ((items, (images, _)),) = gl.Batches.from_config(config, "test").with_items()
    assert contents(gl.Preprocessor.from_config(config, "test")([item.path for item in items])) == contents(images)
    assert len(images) < len(paths)


def trained_and_saved(source, folder):
    """Trains a small model, saves it with its preprocessor, and returns what it predicts for the loader's batch."""
    import keras

    model = keras.Sequential([keras.Input(source.signature[0].shape), keras.layers.Flatten(), keras.layers.Dense(2)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    gl.fit(model, gl.Loader(source, 2, workers=0), epochs=2, verbose=0)
    gl.Preprocessor(source).save(folder)
    model.save(Path(folder, "model.keras"))
    return model.predict(gl.Loader(source, 4, workers=0), verbose=0)


@pytest.mark.parametrize(
    ("write", "make"),
    [
        (photos, lambda: S.ImageFolder("data").pipe(T.Resize(6))),
        (sounds, lambda: S.AudioFolder("data").pipe(T.PadOrTrim(900), T.MFCC(n_mfcc=4, n_mels=8, n_fft=128))),
    ],
    ids=["photos", "sound"],
)
def test_a_process_that_cannot_see_the_data_predicts_the_same_numbers(write, make, tmp_path):
    Path("new").mkdir()
    for number, path in enumerate(write()):
        Path("new", f"{number}{path.suffix}").write_bytes(path.read_bytes())
    expected = trained_and_saved(make().pipe(T.Normalize.adapt(make(), workers=0)), "shipped")
    shutil.rmtree("data")
    code = """
        import sys, numpy as np, genloader as gl
        from pathlib import Path

        batch = gl.Preprocessor.load("shipped")(sorted(Path("new").iterdir()))
        assert "tensorflow" not in sys.modules
        import keras

        np.save("predicted.npy", keras.saving.load_model("shipped/model.keras").predict(batch, verbose=0))
    """
    run_script(tmp_path, code)
    assert np.load("predicted.npy").tolist() == expected.tolist()
    assert len(np.unique(expected)) == expected.size


def saved(*steps):
    gl.Preprocessor(S.Arrays(np.ones((3, 2), "float32")).pipe(*steps)).save("saved")
    return Path("saved/preprocessor.json")


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"function": lambda x: x}, "Shift.function is .*no name"),
        ({"pattern": random.Random(0)}, "Shift.pattern is a Random"),
        ({"url": "https://me:secret@example.org/a"}, "Shift.url holds a URL with a credential"),
        ({"url": "https://example.org/a?X-Amz-Signature=1"}, "Shift.url holds a URL with a credential"),
        ({"url": "https://example.org/a?token=1"}, "Shift.url holds a URL with a credential"),
        ({"settings": {"api_key": "secret"}}, "Shift.settings holds a credential"),
    ],
)
def test_what_cannot_be_saved_is_named_and_leaves_the_earlier_file(attributes, words):
    earlier = saved().read_text()
    vars(step := Shift(1)).update(attributes)
    with pytest.raises((TypeError, ValueError), match=words):
        saved(step)
    assert [path.read_text() for path in Path("saved").iterdir()] == [earlier]


def test_a_library_function_is_stored_by_name():
    saved(gl.Map(np.log1p))
    assert gl.Preprocessor.load("saved", imports=["numpy"])([[0, 0]]).tolist() == [[0, 0]]


def test_a_module_that_is_not_listed_is_not_imported(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("unlisted.py").write_text("open('imported', 'w')")
    path = saved(Shift(1))
    path.write_text(path.read_text().replace(__name__, "unlisted"))
    with pytest.raises(ValueError, match=r"'unlisted'.*imports="):
        gl.Preprocessor.load("saved")
    assert not Path("imported").exists()


@pytest.mark.parametrize("name", ["run_script", "Path", "json.loads", "Shift.__base__", "scaled.__class__"])
def test_a_listed_module_lends_only_what_it_defines(name):
    path = saved(Shift(1))
    path.write_text(path.read_text().replace('"Shift"', json.dumps(name)))
    with pytest.raises(ValueError, match="defines no function or class"):
        gl.Preprocessor.load("saved", imports=[HERE])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[:99], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace("RowReader", "Parquet"), "damaged"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(change, words):
    path = saved()
    path.write_text(change(path.read_text()))
    with pytest.raises(ValueError, match=words):
        gl.Preprocessor.load("saved")


def test_version_1_opens():
    """The file was written by the first release that had this format. Never write it again."""
    preprocessor = gl.Preprocessor.load(Path(__file__).parent / "version_1")
    batch = preprocessor([{"age": None, "Size": 3, "city": "b"}])
    assert {name: column.tolist() for name, column in batch.items()} == {"numbers": [[-1, 0.5]], "city": [3]}


def with_spare(choose, **options):
    """The column "spare" matters only where "x" is 0, which it never is in the data."""
    source = S.Arrays({"x": np.ones(4), "spare": np.ones(4), "y": np.arange(4)})
    return gl.Preprocessor(source.pipe(gl.Map(lambda row: (choose(row), row["y"]), (FLOATS, INT), **options)))


def test_a_column_that_only_rare_rows_read_is_used_if_it_is_given():
    preprocessor = with_spare(lambda row: [row["x"] or row["spare"], 0])
    assert preprocessor([{"x": 0, "spare": 7, "y": "unknown"}, {"x": 2}]).tolist() == [[7, 0], [2, 0]]


def catching_all_errors(row):
    try:
        return [row["x"] or float(row["spare"]), 0]
    except BaseException:
        return [0, 0]


@pytest.mark.parametrize(
    "choose",
    [
        lambda row: [row["x"] or row["spare"], 0],
        lambda row: np.ones(2) if row["x"] else row["spare"],
        lambda row: [row["x"] or 2 * row["spare"], 0],
        lambda row: [row["x"] or np.log(row["spare"]), 0],
        lambda row: [row["x"] or isinstance(row["spare"], np.floating), 0],
        lambda row: [row["x"] or len(f"{row['spare']}"), 0],
        catching_all_errors,
    ],
)
def test_a_column_that_only_rare_rows_read_is_an_error_in_such_a_row_that_lacks_it(choose):
    preprocessor = with_spare(choose)
    with pytest.raises(KeyError, match="need 'spare'"):
        preprocessor([{"x": 1}, {"x": 0}])


def test_a_vectorized_step_needs_neither_labels_nor_unused_columns():
    preprocessor = with_spare(lambda block: np.stack([block["x"], -block["x"]], 1), vectorized=True)
    assert preprocessor([{"x": 2}]).tolist() == [[2, -2]]


def test_a_label_is_not_needed_though_a_step_computes_with_it():
    source = S.Arrays({"x": np.ones((4, 2)), "price": np.arange(1, 5)})
    paired = source.pipe(gl.Map(lambda row: (row["x"], int(np.log(row["price"]))), (FLOATS, INT)))
    assert gl.Preprocessor(paired)([{"x": [1, 2]}]).tolist() == [[1, 2]]


def test_neither_a_label_nor_a_weight_is_needed_though_a_step_computes_with_both():
    source = S.Arrays(np.ones((4, 2)), np.arange(4), np.ones(4))
    assert gl.Preprocessor(source.pipe(gl.Map(lambda x, y, w: (x, y + 1, w * 2))))([[1, 2]]).tolist() == [[1, 2]]


def test_a_column_that_the_label_shares_with_another_is_not_taken_for_the_label():
    source = S.Arrays({"area": np.arange(1, 5), "price": np.arange(4, 8)})
    paired = source.pipe(gl.Map(lambda row: ([1, row["area"] > 500], row["price"] // row["area"]), (FLOATS, INT)))
    with pytest.raises(KeyError, match="need 'area'"):
        gl.Preprocessor(paired)([{"price": 0}])


def test_a_step_on_a_mask_is_passed_over_though_the_mask_is_resized_later():
    check(masked().pipe(gl.Map(lambda mask: mask - 1, field=1), T.Resize(6)), sorted(Path("data").glob("*/*.png")))


def both_halves(path):
    return {"first": np.load(path)[:2], "rest": np.load(path)[-2:]}


def test_a_folders_function_may_give_several_fields():
    paths = files(".npy", lambda path, size: np.save(path, RNG.random(size)))
    check(S.Folder("data", both_halves, {"first": FLOATS, "rest": FLOATS}, extensions=".npy"), paths)


def test_a_key_that_a_record_lacks_is_filled_as_the_source_fills_it():
    records = [{"age": 3, "stars": 1}, {"stars": 2}]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    check(S.JsonLines("a.jsonl", ({"age": INT}, {"stars": INT}), missing={"age": -1}), [{"age": 3}, {}])
