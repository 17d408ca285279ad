import pandas as pd
import pytest
from PIL import Image

import genloader as gl
from genloader import transforms as T
from genloader.sources import Manifest

CORNERS = ["xmin", "ymin", "xmax", "ymax"]
OBJECTS = {"boxes": CORNERS, "labels": "class"}
ROWS = "a.png,ann,fox,1,2,11,12", "b.png,bob,fox,3,4,13,14", "a.png,ann,owl,20,5,35,25"


@pytest.fixture
def table(write, tmp_path):
    for name in "abc":
        Image.new("RGB", (40, 30)).save(tmp_path / f"{name}.png")
    return lambda *rows, corners=CORNERS: write("t.csv", "\n".join([",".join(["file,owner,class", *corners]), *rows]))


def objects_of(source, workers=0):
    with gl.Batches(source, None, workers=workers) as batches:
        return [{key: values.tolist() for key, values in objects.items()} for _, objects in batches]


@pytest.mark.parametrize(
    "corners", [CORNERS, ["X_Min", "Y_Min", "X_Max", "Y_Max"], ["bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2"]]
)
def test_the_rows_of_an_image_are_one_sample(corners, table):
    assert objects_of(Manifest(table(*ROWS, "c.png,cy,,,,,", corners=corners))) == [
        {"boxes": [[1, 2, 11, 12], [20, 5, 35, 25]], "labels": [0, 1]},
        {"boxes": [[3, 4, 13, 14]], "labels": [0]},
        {"boxes": [], "labels": []},
    ]


def test_a_dataframe_in_workers_gives_the_same(table, tmp_path):
    path = table(*ROWS, "c.png,cy,,,,,")
    assert objects_of(Manifest(pd.read_csv(path), root=tmp_path), workers=1) == objects_of(Manifest(path))


def test_gathered_boxes_move_and_vanish_with_their_labels(table):
    source = Manifest(table(*ROWS)).pipe(T.CenterCrop((30, 16)), T.FilterBoxes())
    assert objects_of(source)[0] == {"boxes": [[8, 5, 16, 25]], "labels": [1]}


@pytest.mark.parametrize("is_flat", [False, True], ids=["a pair", "one dict"])
def test_every_column_of_the_objects_vanishes_with_its_box(table, is_flat):
    objects = OBJECTS | {"kind": "class", "who": "owner"}
    source = Manifest(table(*ROWS), columns=[{"image": "file", **objects}] if is_flat else ["file", objects])
    sample = next(iter(gl.Batches(source.pipe(T.CenterCrop((30, 16)), T.FilterBoxes()), None, workers=0)))
    found = sample if is_flat else sample[1]
    assert [found[key].tolist() for key in ("labels", "kind", "who")] == [[1], [1], [b"ann"]]


def test_a_point_of_each_object_is_not_left_behind(table):
    path = table(*(f"{row},5,6" for row in ROWS), corners=[*CORNERS, "x", "y"])
    with pytest.raises(gl.SignatureError, match="keypoints="):
        Manifest(path, columns=["file", OBJECTS | {"centre": ["x", "y"]}]).pipe(T.CenterCrop(8))


def test_the_key_boxes_gathers_even_single_rows(table):
    source = Manifest(table(*ROWS[:2]), columns=["file", OBJECTS | {"who": "owner"}])
    assert objects_of(source)[0] == {"boxes": [[1, 2, 11, 12]], "labels": [0], "who": [b"ann"]}


def test_a_single_box_keeps_its_shape_and_moves(table):
    source = Manifest(table(*ROWS[:2]), columns=["file", CORNERS]).pipe(T.Resize((60, 80)))
    assert next(iter(gl.Batches(source, workers=0)))[1].tolist() == [[2, 4, 22, 24], [6, 8, 26, 28]]


def test_corners_keep_their_order_and_their_unit(table):
    path = table("a.png,ann,fox,0.1,0.2,0.5,1", "a.png,ann,fox,0.2,0.2,0.5,1")
    source = Manifest(path, columns=["file", ["ymin", "xmin", "ymax", "xmax"]])
    assert source.signature[1].meta["box_format"] == "rel_yxyx"


def test_a_column_of_the_image_must_be_the_same_in_its_rows(table):
    with pytest.raises(ValueError, match=r"line 4.*differ in 'class'.*beside the boxes"):
        Manifest(table(*ROWS), columns=["file", CORNERS, "class"]).items()


@pytest.mark.parametrize("corners", ["9,9,2,12", "1,,11,12", "1,2,x,12"])
def test_a_bad_box_fails_its_image_and_names_its_line(corners, table, outcomes):
    error, (_, objects) = outcomes(Manifest(table(*ROWS, f"a.png,ann,owl,{corners}")))
    assert "line 5" in str(error) and len(objects["boxes"]) == 1


def test_gathered_items_can_be_split_and_cached(table, tmp_path):
    source = Manifest(table(*ROWS))
    parts = gl.split(source, {"train": 0.5, "test": 0.5}, group="owner")
    assert sorted(len(part.items()[0].xmin) for part in parts.values()) == [1, 2]
    assert objects_of(gl.cache(source, tmp_path / "cache")) == objects_of(source)


def test_a_preprocessor_needs_only_the_image(table, tmp_path):
    preprocessor = gl.Preprocessor(
        Manifest(table(*ROWS), columns=["file", OBJECTS | {"who": "owner"}]).pipe(T.Resize(8))
    )
    preprocessor.save(tmp_path / "model")
    assert gl.Preprocessor.load(tmp_path / "model")([tmp_path / "c.png"]).shape == (1, 8, 8, 3)
