import json

import numpy as np
import pytest
from PIL import Image
from support import epochs

import genloader as gl
from genloader import transforms as T
from genloader.snapshot.pickling import Shipment
from genloader.sources import Coco

pytestmark = pytest.mark.filterwarnings("error::genloader.GenloaderWarning")

COLOURS = {"dog": 60, "cat": 120, "ant": 180}


@pytest.fixture
def content(tmp_path):
    """Twelve scenes, in which each object is a rectangle in its class's grey. The first has none."""
    rng, images, annotations = np.random.default_rng(0), [], []
    categories = [{"id": 90, "name": "ant"}, {"id": 3, "name": "dog"}, {"id": 17, "name": "cat"}]
    (tmp_path / "images").mkdir()
    for number in range(12):
        pixels = np.zeros((30 + number, 60), "uint8")
        for place in range(number % 4):
            category, x, y, size = (
                categories[rng.integers(3)],
                20 * place,
                int(rng.integers(15)),
                int(rng.integers(4, 15)),
            )
            pixels[y : y + size, x : x + 9] = COLOURS[category["name"]]
            one = {"image_id": 100 - number, "category_id": category["id"], "bbox": [x, y, 9, size], "iscrowd": 0}
            annotations.append({"id": 500 + len(annotations), **one, "segmentation": [[0, 0, 1, 1, 0, 1]]})
        Image.fromarray(pixels).save(tmp_path / f"images/{number}.png")
        images.append({"id": 100 - number, "file_name": f"{number}.png", "height": 30 + number, "width": 60})
    crowd = {"id": 7, "iscrowd": 1, "segmentation": {"counts": [1, 2], "size": [31, 60]}}
    return {"images": images, "annotations": [*annotations[::-1], annotations[0] | crowd], "categories": categories}


@pytest.fixture
def coco(tmp_path, write):
    return lambda content, **options: Coco(write("a.json", json.dumps(content)), tmp_path / "images", **options)


def test_it_agrees_with_pycocotools(content, coco, read):
    source = coco(content)
    theirs = pytest.importorskip("pycocotools.coco").COCO(source.annotations)
    ids = sorted(theirs.getCatIds())
    assert source.class_names == [category["name"] for category in theirs.loadCats(ids)] == ["dog", "cat", "ant"]
    assert [item.id for item in source.items()] == theirs.getImgIds()
    for item, (_, found) in zip(source.items(), read(source)):
        wanted = theirs.loadAnns(theirs.getAnnIds(item.id, iscrowd=False))
        assert found["boxes"].tolist() == [[x, y, x + w, y + h] for x, y, w, h in (one["bbox"] for one in wanted)]
        assert found["labels"].tolist() == [ids.index(one["category_id"]) for one in wanted]


def test_batches_are_padded_with_minus_one(content, coco):
    _, found = next(iter(gl.Batches(coco(content), 4, workers=0)))
    assert found["boxes"].shape == (4, 3, 4)
    assert (found["labels"] == -1).sum(axis=1).tolist() == [3, 2, 1, 0]
    assert ((found["boxes"] == -1).all(axis=2) == (found["labels"] == -1)).all()


def test_every_box_that_is_left_after_a_crop_holds_its_class(content, coco):
    source = coco(content).pipe(T.RandomCrop(32, 4), T.RandomFlip(), T.FilterBoxes())
    kept = 0
    for image, found in gl.Batches(source, None, steps=60, workers=0):
        painted = np.zeros((32, 32))
        for (left, top, right, bottom), label in zip(found["boxes"].astype(int), found["labels"], strict=True):
            painted[top:bottom, left:right] = COLOURS[source.class_names[label]]
            kept += 1
        np.testing.assert_array_equal(image[..., 0], painted)
    assert 20 < kept < 5 * 18


def test_workers_give_the_same_and_do_not_hold_the_annotations(content, coco):
    def flattened(source):
        return source.pipe(gl.Map(lambda image, found: found, source.signature[1]))

    source = coco(content)
    assert epochs(flattened(source), 5, shuffle=True, workers=1) == epochs(
        flattened(source), 5, shuffle=True, workers=0
    )
    assert b"11.png" not in Shipment().pickle_job(source, (gl.Source,)).body


def test_a_cache_notices_an_edited_box(content, coco, read, tmp_path):
    read(gl.cache(coco(content), tmp_path / "cache"))
    content["annotations"][0]["bbox"] = [1, 2, 3, 4]
    assert read(gl.cache(coco(content), tmp_path / "cache"))[-1][1]["boxes"][0].tolist() == [1, 2, 4, 6]


def test_given_class_names_decide_the_labels(content, coco):
    plain, given = coco(content), coco(content, class_names=["owl", "ant", "cat", "dog"])
    for ours, theirs in zip(plain.items(), given.items()):
        assert [plain.class_names[n] for n in ours.labels] == [given.class_names[n] for n in theirs.labels]
    with pytest.raises(ValueError, match=r"annotation 5\d\d is of the class 'ant', which class_names lacks"):
        coco(content, class_names=["cat", "dog"])


def test_a_repeated_name_is_two_classes(content, coco):
    content["categories"].append({"id": 0, "name": "dog"})
    source = coco(content)
    assert source.class_names == ["dog", "dog", "cat", "ant"]
    assert coco(content, class_names=source.class_names).items() == source.items()


def test_files_as_tools_write_them(content, coco, write, tmp_path):
    plain = [(item.path, item.boxes, item.labels) for item in coco(content).items()]
    for one in content["annotations"]:
        one.update(bbox=list(map(str, one["bbox"])), category_id=str(one["category_id"]), area=float("nan"))
        one["iscrowd"] = str(one["iscrowd"])
    for category in content["categories"]:
        category["id"] = str(category["id"])
    for image in content["images"]:
        image.update(file_name=f"images\\{image['file_name']}", width=0, height=None)
    for encoding in "utf-8-sig", "utf-16":
        source = Coco(write("b.json", json.dumps(content, indent=1).encode(encoding)), tmp_path)
        assert [(item.path, item.boxes, item.labels) for item in source.items()] == plain
        assert source.sample(source.items()[0], None)[0].shape == (30, 60, 3)
    del content["annotations"]
    assert {item.boxes for item in coco(content).items()} == {()}


@pytest.mark.parametrize("outline", [[], [[]], [[1.5, -2e-9], [3, 4]], [[float("nan")]], None, ["a]"]])
@pytest.mark.parametrize("options", [{}, {"indent": 1}, {"sort_keys": True, "separators": (",", " : ")}])
def test_outlines_change_nothing(content, coco, write, tmp_path, outline, options):
    content["categories"][0]["name"] = name = 'the "segmentation": [1]'
    plain = coco(content).items()
    content["annotations"] = [{"segmentation": [], **one} | {"segmentation": outline} for one in content["annotations"]]
    source = Coco(write("b.json", json.dumps(content, **options)), tmp_path / "images")
    assert (source.items(), source.class_names[-1]) == (plain, name)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("annotations", {"image_id": 5}, "annotation 517 has the image_id 5, which no image has"),
        ("annotations", {"category_id": [3]}, r"annotation 517 has the category_id \[3\]"),
        *[
            ("annotations", {"bbox": box}, "annotation 517 has the bbox")
            for box in (
                [1, 2, 3],
                [1, 2, -3, 4],
                [float("nan"), 2, 3, 4],
                [1e60, 2, 3, 4],
                [1, 2, None, 4],
                "1234",
                None,
            )
        ],
        ("images", {"id": 99}, "image 99 has the id of an earlier image"),
        ("images", {"file_name": None}, "image 100 has no file_name"),
        ("images", {"id": None}, r"image .*0\.png.* has no id"),
        ("categories", {"id": 3}, "category 3 has the id of an earlier category"),
        ("categories", {"name": None}, "category 90 has no name"),
    ],
)
def test_a_bad_entry_names_the_file_and_the_id(content, coco, part, change, message):
    content[part][0].update(change)
    with pytest.raises(ValueError, match=rf"a\.json': {message}"):
        coco(content)


@pytest.mark.parametrize(
    "text", ["", '{"images": [', "[]", '{"images": []}', "[" * 5000, b"\xff\xfe\xfd"], ids=range(6)
)
def test_other_files_are_refused(write, tmp_path, text):
    with pytest.raises(ValueError, match=r"a\.json': it is (truncated|not in COCO's format)"):
        Coco(write("a.json", text), tmp_path)


def test_a_missing_or_resized_image_fails_alone(content, coco, outcomes, tmp_path):
    (tmp_path / "images/1.png").unlink()
    content["images"][2].update(height=60, width=32)
    content["images"][3].update(height=66, width=120)
    _, missing, turned, resized, fine, *_ = outcomes(coco(content))
    assert "1.png" in str(missing)
    assert "a.json': image 98 has height and width (60, 32)" in str(turned)
    assert "EXIF" in str(turned)
    assert "resized" in str(resized)
    assert fine[0].shape == (34, 60, 3)
