import pickle

import numpy as np
import pytest
import soundfile
from PIL import Image

import genloader as gl
from genloader.sources import Manifest

MASK = np.uint8([[0, 1, 2], [2, 1, 0]])
CLEAN = "path,label\nimg/a.png,dog\nimg/é b.PNG,cat\n"


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "img").mkdir()
    Image.new("RGB", (3, 2), (10, 20, 30)).save(tmp_path / "img/a.png")
    Image.new("RGB", (4, 5), (40, 50, 60)).save(tmp_path / "img/é b.PNG")
    mask = Image.fromarray(MASK)
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    mask.save(tmp_path / "mask.png")
    for rate in 8000, 16000:
        soundfile.write(tmp_path / f"{rate}.wav", np.full(rate // 10, 0.5), rate)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n").replace("/", "\\"),
        "Pets, 2024\n\n" + CLEAN.replace("path,label", "Path , LABEL"),
        "Pets, 2024\n" + CLEAN.replace("path,label", "image_path,species"),
        "Pets;\n;\n" + CLEAN.replace(",", ";") + ";\n",
        CLEAN.replace(",", "\t").replace("label", "species"),
        "id,path,owner_id,label\n7,img/a.png,1,dog\n8,img/é b.PNG,1,cat\n",
        "path,,label\nimg/a.png,0,dog\nimg/é b.PNG,1,cat\n",
        ',label,photo,note\n0,dog,img/a.png,"one,\ntwo"\n1,cat,img/é b.PNG,\n',
    ],
)
def test_files_as_people_save_them(write, read, text):
    source = Manifest(write("list.csv", text))
    assert source.class_names == ["cat", "dog"]
    assert source.signature == (gl.Field((None, None, 3), "uint8"), gl.Field((), "int64"))
    samples = [(image.shape, image[0, 0].tolist(), label) for image, label in read(source)]
    assert samples == [((2, 3, 3), [10, 20, 30], 1), ((5, 4, 3), [40, 50, 60], 0)]


def test_items_have_their_columns(tmp_path, write):
    source = Manifest(write("list.csv", "File,Speaker ID,count,label\n8000.wav,ann,3,yes\n"))
    [item] = source.items()
    assert (item.file, item.File, item.count, item.label) == (tmp_path / "8000.wav", item.file, 3, "yes")
    assert getattr(item, "Speaker ID") == "ann"
    assert {pickle.loads(pickle.dumps(item))} == {item}
    assert "8000.wav" in repr(item)
    assert b"8000.wav" not in pickle.dumps(source)
    with pytest.raises(AttributeError, match=r"no column 'speaker'.*speaker id"):
        _ = item.speaker


def test_masks_keep_their_values(tmp_path, write, outcomes):
    Image.fromarray(MASK.astype(np.uint16) * 1000).save(tmp_path / "deep.png")
    Image.fromarray(np.dstack([MASK] * 3)).save(tmp_path / "grey.png")
    pairs = ["a.png,mask.png", "a.png,deep.png", "a.png,grey.png", "a.png,img/a.png", "é b.PNG,mask.png"]
    source = Manifest(write("list.csv", "image,mask\n" + "".join(f"img/{pair}\n" for pair in pairs)))
    palette, deep, grey, colour, other_size = outcomes(source)
    assert palette[1].tolist() == grey[1].tolist() == (deep[1] / 1000).tolist() == MASK.tolist()
    assert [field.meta["kind"] for field in source.signature] == ["image", "mask"]
    assert "is in colour" in str(colour)
    assert "line 6: the mask" in str(other_size)


def test_audio_has_one_rate(write, read):
    path = write("list.csv", "audio\n8000.wav\n16000.wav\n")
    with pytest.raises(ValueError, match=r"8000\.wav.*16000\.wav"):
        Manifest(path)
    source = Manifest(path, sample_rate=4000)
    assert [len(audio) for audio in read(source)] == [400, 400]
    assert source.signature.meta["sample_rate"] == 4000


def test_more_than_two_parts_make_a_dict_unless_columns_are_chosen(write, read):
    path = write("list.csv", "Age;image;weight;Label;vet\n3;img/a.png;4,5;dog;ann\n")
    [sample] = read(Manifest(path))
    assert list(sample) == ["image", "label", "age", "weight"]
    assert (sample["age"], sample["weight"]) == (3, 4.5)
    assert [field.dtype for field in Manifest(path).signature.values()] == ["uint8", "int64", "int64", "float32"]
    source = Manifest(path, columns=[{"photo": "image", "extra": ["age", "weight"]}, "VET"], kinds={"vet": "label"})
    [(inputs, label)] = read(source)
    assert (inputs["photo"].shape, inputs["extra"].tolist(), source.class_names[label]) == ((2, 3, 3), [3, 4.5], "ann")
    assert read(Manifest(path, columns=["vet"])) == ["ann"]


@pytest.mark.parametrize(
    ("cells", "class_names", "labels"),
    [
        (["10", "2"], [str(n) for n in range(11)], [10, 2]),
        (["1.0", "0.0"], ["0", "1"], [1, 0]),
        (["\u00e9", "e\u0301"], ["\u00e9"], [0, 0]),
        (["0.5", "2"], None, [0.5, 2]),
    ],
)
def test_labels(write, read, cells, class_names, labels):
    source = Manifest(write("list.csv", "image,label\n" + "".join(f"img/a.png,{cell}\n" for cell in cells)))
    assert getattr(source, "class_names", None) == class_names
    assert [label for _, label in read(source)] == labels


@pytest.mark.parametrize("spelling", ["CAT", "cat."])
def test_labels_that_look_alike_are_refused(write, spelling):
    with pytest.raises(ValueError, match="would be two classes"):
        Manifest(write("list.csv", f"{CLEAN}img/a.png,{spelling}\n"))


GAPS = "n;x;note;label\n1;0,5;NA;cat\n;NA;;NA\n"


@pytest.mark.parametrize(
    ("missing", "column", "expected"),
    [
        (0, "n", [1, 0]),
        (0.5, "n", [1, 0.5]),
        (np.nan, "n", [1, np.nan]),
        (np.float32(-1.5), "x", [0.5, -1.5]),
        ("none", "note", ["NA", "none"]),
        ({"X": 2, "n": 3}, "x", [0.5, 2]),
        ({"label": "unknown"}, "label", [0, 1]),
    ],
)
def test_missing_fills_gaps(write, read, missing, column, expected):
    source = Manifest(write("a.csv", GAPS), columns=[column], missing=missing)
    np.testing.assert_array_equal(next(iter(gl.Batches(source, workers=0))).astype(np.array(expected).dtype), expected)


@pytest.mark.parametrize("cell", ["$12.50", "12 €", "45%", "70 kg", "1,200.50", "1 200"])
def test_numbers_with_units_are_not_taken_for_text_and_left_out(write, read, cell):
    path = write("list.csv", f'image,label,price\nimg/a.png,cat,"{cell}"\n')
    with pytest.raises(ValueError, match=r"line 2: column 'price' holds.*kinds="):
        read(Manifest(path))
    assert read(Manifest(path, columns=["price"], kinds={"price": "text"})) == [cell]


def test_a_gap_without_missing_names_that_argument(write, read):
    with pytest.raises(ValueError, match=r"line 3: column 'n' is empty. Pass missing="):
        read(Manifest(write("a.csv", GAPS), columns=["n"]))


def test_one_value_for_all_gaps_makes_up_no_label(write, outcomes):
    source = Manifest(write("a.csv", "n,label\n1,1\n2,\n"), columns=["label"], missing=0)
    assert "the label is missing" in str(outcomes(source)[1])


def test_a_faulty_row_fails_alone(write, outcomes):
    faults = {
        "img/gone.png,dog,1": "line 2: there is no file",
        ",dog,1": "line 3: column 'image' is empty",
        "img/a.png,,1": "line 4: the label is missing",
        "img/a.png,emu,1": "line 5: the label 'emu' is not one of",
        "img/a.png,dog,old": "line 6: column 'age' holds 'old'",
        "img/a.png,dog,": "line 7: column 'age' is empty",
    }
    path = write("list.csv", "\n".join(["image,label,age", *faults, "img/a.png,dog,2"]))
    *errors, good = outcomes(Manifest(path, class_names=["cat", "dog"]))
    assert (good["label"], good["age"]) == (1, 2)
    for error, message in zip(errors, faults.values(), strict=True):
        assert f"list.csv', {message}" in str(error)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.removeprefix("path,label\n"), {}, "line 1: a header must come first"),
        (CLEAN + "img/a.p", {}, "line 4: 1 cell"),
        ("id,label\n1,dog\n", {}, "no column holds paths"),
        (CLEAN, {"columns": ["pth"]}, "no column is named 'pth'; the header has 'path', 'label'"),
        (CLEAN, {"columns": "path"}, "columns is a list"),
        (CLEAN, {"columns": [["path", "label"]]}, "columns of numbers"),
        (CLEAN, {"kinds": {"path": "photo"}}, "kind is one of"),
        (CLEAN, {"columns": ["path"], "class_names": ["cat"]}, "no label"),
    ],
)
def test_a_faulty_table_or_argument_is_refused(write, text, options, message):
    with pytest.raises(ValueError, match=message):
        Manifest(write("list.csv", text), **options)


def test_a_default_sample_neither_changes_nor_drops_a_column_of_codes(write, read):
    path = write("list.csv", "image,month\nimg/a.png,12\nimg/a.png,07\n")
    with pytest.raises(ValueError, match=r"line 3: column 'month' holds '07'.*kinds="):
        Manifest(path)
    assert [month for _, month in read(Manifest(path, kinds={"month": "number"}))] == [12, 7]


def test_ids_that_differ_in_their_zeros_stay_apart(write):
    source = Manifest(write("list.csv", "image,owner_id\nimg/a.png,007\nimg/a.png,7\n"))
    assert [item.owner_id for item in source.items()] == ["007", "7"]


def test_a_written_nan_is_a_gap(write, read):
    path = write("a.csv", "x,n\n0.5,1\nNaN,2\n")
    with pytest.raises(ValueError, match=r"line 3: column 'x' holds 'NaN'.*missing="):
        read(Manifest(path, columns=["x"]))
    np.testing.assert_array_equal(read(Manifest(path, columns=["x"], missing=np.nan)), [0.5, np.nan])
