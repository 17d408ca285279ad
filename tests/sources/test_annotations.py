"""YOLO's and VOC's layouts, COCO's masks and keypoints, and masks whose names have a suffix."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO

import genloader as gl
from genloader import transforms as T
from genloader.sources import Coco, MaskFolder, Voc, Yolo

Image.new("L", (200, 100)).save(_file := io.BytesIO(), "png")
PNG = _file.getvalue()
LINE, BOX = "1 0.25 0.5 0.25 0.5\n", [25, 25, 75, 75]
NAMES = "names: [cat, dog]\n"


@pytest.fixture
def lay_out(write, tmp_path):
    def lay_out(files):
        for name, content in files.items():
            write(name, content)
        return tmp_path

    return lay_out


def objects_of(samples):
    return [(objects["boxes"].round(3).tolist(), objects["labels"].tolist()) for _, objects in samples]


@pytest.mark.parametrize(
    ("settings", "image", "labels", "others"),
    [
        ("train: images/train", "images/train/a.png", "labels/train/a.txt", {}),
        ("path: set\ntrain: [images]", "set/images/a.b.PNG", "set/labels/a.b.txt", {}),
        ("path: ../datasets/gone\ntrain: images\\x", "images/x/images/a.png", "images/x/labels/a.txt", {}),
        ("train: ../train/images", "train/images/a.png", "train/labels/a.txt", {}),
        ("train: images", "images/a.png", "images/a.txt", {"images/classes.txt": "cat\ndog"}),
        ("train: images", "images/e\u0301.png", "labels/\xe9.TXT", {}),
        ("train: t.txt", "images/a.png", "labels/a.txt", {"t.txt": "./images/a.png\r\n\r\n"}),
        ("train: t.txt", "images/a.png", "labels/a.txt", {"t.txt": "data/images/a.png"}),
    ],
)
def test_yolo_finds_its_boxes_in_each_layout(settings, image, labels, others, lay_out, read):
    root = lay_out({"data.yaml": NAMES + settings, image: PNG, labels: LINE, **others})
    assert objects_of(read(Yolo(root / "data.yaml"))) == [([BOX], [1])]


def yolo(lay_out, line, settings=NAMES, **options):
    files = {"data.yaml": f"train: images\n{settings}", "images/a.png": PNG, "images/b.png": PNG, "labels/a.txt": line}
    return Yolo(lay_out(files), **options)


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("\ufeff1.0\t.25 .5  .25 .5 \r\n\r\n", ""),
        ("1 .125 .25 .375 .5 .25 .75", ""),
        ("1 .125 .5 .25 .25 .375 .5 .25 .75", ""),
        ("1 .25 .5 .25 .5 .1 .1 2 .2 .2 1", "kpt_shape: [2, 3]"),
    ],
)
def test_yolo_takes_the_box_of_each_kind_of_line(line, settings, lay_out, read):
    assert objects_of(read(yolo(lay_out, line, NAMES + settings))) == [([BOX], [1]), ([], [])]


@pytest.mark.parametrize(
    "line", ["2 .5 .5 .1 .1", "dog .5 .5 .1 .1", "1 50 50 9 9", "1 .5 .5 .1", "1 .5 .5 .1 .1 .9", "1 .5 nan .1 .1"]
)
def test_a_bad_yolo_line_fails_only_its_image(line, lay_out, outcomes):
    error, (_, objects) = outcomes(yolo(lay_out, LINE + line))
    assert "a.txt', line 2" in str(error) and objects["boxes"].shape == (0, 4)


def test_yolo_keeps_names_as_they_are_written(lay_out):
    assert yolo(lay_out, LINE, "names: {1: 007, 0: no}").class_names == ["no", "007"]


def test_yolo_takes_another_order_of_classes(lay_out, read):
    assert objects_of(read(yolo(lay_out, LINE, class_names=["dog", "cat"])))[0] == ([BOX], [0])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"elsewhere/a.txt": LINE}, "has a file of labels"),
        ({"labels/a.txt": LINE, "labels/b.png.txt": LINE}, "have no image"),
        ({"data.yaml": NAMES + "val: images"}, "no split 'train'"),
        ({"data.yaml": NAMES + "train: images\nnc: 3"}, "nc is 3"),
        ({"data.yaml": "names: {1: cat}\ntrain: images"}, "from 0 on"),
        ({"data.yaml": "names: ["}, "not YAML"),
    ],
)
def test_a_yolo_dataset_that_would_lose_objects_is_refused(files, cause, lay_out):
    root = lay_out({"data.yaml": NAMES + "train: images", "images/a.png": PNG, "images/b.png": PNG} | files)
    with pytest.raises(ValueError, match=cause):
        Yolo(root)


def xml(name="dog", corners=(26, 26, 75, 75), more="", width=200):
    box = "".join(f"<{key}>{value}</{key}>" for key, value in zip(["xmin", "ymin", "xmax", "ymax"], corners))
    size = f"<size><width>{width}</width><height>100</height></size>"
    return f"<annotation>{size}<object>{more}<name> {name} </name><bndbox>{box}</bndbox></object></annotation>"


@pytest.mark.parametrize(
    ("images", "annotations", "others"),
    [
        ("JPEGImages/", "Annotations/", {"ImageSets/Main/val.txt": "b\r\n", "SegmentationClass/b.png": PNG}),
        ("images/", "annotations/", {"ImageSets/Main/val.txt": "b"}),
        ("{}/", "{}/", {}),
        ("{}/images/", "{}/annotations/", {}),
    ],
)
def test_a_voc_split_has_the_classes_of_all_in_each_layout(images, annotations, others, lay_out, read):
    for split, stem, name in ("train", "a", "cat"), ("val", "b", "dog"):
        root = lay_out({f"{images.format(split)}{stem}.png": PNG, f"{annotations.format(split)}{stem}.xml": xml(name)})
    assert objects_of(read(Voc(lay_out(others), "val"))) == [([BOX], [1])]
    assert objects_of(read(Voc(root))) == [([BOX], [0]), ([BOX], [1])]


@pytest.mark.parametrize(
    ("annotation", "box"),
    [
        (xml(corners=(0, 1, 9.5, 9)), [0, 0, 9.5, 9]),
        (xml(more="<difficult>1</difficult><part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"), BOX),
        (
            xml(
                corners=(21, 46, 80, 55),
                more="<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>",
            ),
            [45, 20, 55, 80],
        ),
    ],
)
def test_voc_boxes_as_tools_write_them(annotation, box, lay_out, read):
    assert objects_of(read(Voc(lay_out({"a.png": PNG, "a.xml": annotation})))) == [([box], [0])]


@pytest.mark.parametrize("annotation", ["", xml()[:-9], "<svg/>", xml(corners=(9, 1, 2, 3)), xml(""), xml(width=50)])
def test_a_bad_voc_file_fails_only_its_image(annotation, lay_out, outcomes):
    error, sample = outcomes(Voc(lay_out({"a.png": PNG, "a.xml": annotation, "b.png": PNG, "b.xml": xml()})))
    assert "a.xml" in str(error) and objects_of([sample]) == [([BOX], [0])]


@pytest.mark.parametrize(
    ("files", "split", "cause"),
    [
        ({"b.png": PNG, "B_.xml": xml()}, None, "have no image"),
        ({"b.png": PNG, "b.xml": xml("Dog")}, None, "two classes"),
        ({"VOC2012/JPEGImages/b.png": PNG}, None, "lies deeper"),
        ({"ImageSets/Main/val.txt": "a -1"}, "val", "not the stem of an image"),
        ({"ImageSets/Main/val.txt": "a"}, "test", r"only \['val'\]"),
    ],
)
def test_a_voc_dataset_that_is_in_doubt_is_refused(files, split, cause, lay_out):
    with pytest.raises(ValueError, match=cause):
        Voc(lay_out({"a.png": PNG, "a.xml": xml()} | files), split)


def coco(lay_out, annotations, category=(), **options):
    content = {
        "images": [{"id": number, "file_name": "a.png", "height": 100, "width": 200} for number in (1, 2)],
        "categories": [{"id": 1, "name": "pen", **dict(category)}],
        "annotations": [
            {"id": number, "image_id": 1, "category_id": 1, "bbox": [20, 45, 60, 10], **annotation}
            for number, annotation in enumerate(annotations)
        ],
    }
    root = lay_out({"a.png": PNG, "a.json": json.dumps(content, indent=1)})
    return Coco(root / "a.json", root, **options)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_coco_masks_are_those_of_pycocotools(lay_out, read):
    rng = np.random.default_rng(0)
    outlines = [rng.uniform(-9, 150, (parts, 10)).round(2).tolist() for parts in (1, 1, 2, 3)]
    for share in 0.001, 0.5, 1:
        packed = coco_masks.encode(np.asfortranarray(rng.random((100, 200)) < share).astype("uint8"))
        outlines.append({"size": [100, 200], "counts": packed["counts"].decode()})
    outlines.append({"size": [100, 200], "counts": [0, 150, 19000, 850]})
    source = coco(lay_out, [{"segmentation": outline} for outline in outlines], masks=True)
    theirs = COCO(source.annotations)
    (_, objects), (_, no_objects) = read(source)
    np.testing.assert_array_equal(objects["masks"], [theirs.annToMask(one) for one in theirs.anns.values()])
    assert no_objects["masks"].shape == (0, 100, 200)


@pytest.mark.parametrize(
    "outline",
    [
        [[1, 2, 3, 4, 5]],
        [[1, 2, 3, 4, 5, 1e9]],
        {"size": [100, 200], "counts": [5, 10**12]},
        {"size": [100, 200], "counts": "o" * 99},
        {"size": [200, 100], "counts": [20000]},
    ],
)
def test_a_bad_outline_fails_only_its_image(outline, lay_out, outcomes):
    error, (_, objects) = outcomes(coco(lay_out, [{"segmentation": outline}], masks=True))
    assert "annotation 0 of" in str(error) and not len(objects["masks"])


def test_an_object_without_an_outline_gets_no_empty_mask(lay_out):
    with pytest.raises(ValueError, match="annotation 0 has no segmentation"):
        coco(lay_out, [{"segmentation": []}], masks=True)


def test_coco_keypoints_and_masks_reach_a_batch(lay_out):
    outline = {"segmentation": [[0, 0, 4, 0, 4, 2, 0, 2]]}
    annotations = [outline | {"keypoints": [3, 4, 2, 0, 0, 0]}, outline]
    source = coco(lay_out, annotations, {"keypoints": ["tip", "cap"]}, masks=True, keypoints=True)
    with gl.Batches(source, workers=1) as batches:
        ((_, objects),) = batches
    assert source.signature[1]["keypoints"].meta == {"kind": "keypoints", "keypoint_names": ["tip", "cap"]}
    assert objects["keypoints"][0].tolist() == [[[3, 4, 2], [0, 0, 0]], [[0, 0, 0], [0, 0, 0]]]
    assert objects["masks"].sum(axis=(2, 3)).tolist() == [[8, 8], [0, 0]]


@pytest.mark.parametrize("values", [[3, 4, 2], [3, 4, 5, 6, 7, 8], "none", [3, 4, 2, None, 0, 0]])
def test_keypoints_that_do_not_suit_their_category_are_refused(values, lay_out):
    with pytest.raises(ValueError, match="annotation 0 has the keypoints"):
        coco(lay_out, [{"keypoints": values}], {"keypoints": ["tip", "cap"]}, keypoints=True)


def test_cvats_painted_masks_stay_and_its_turned_boxes_are_turned(lay_out, read):
    painted = {"iscrowd": 1, "segmentation": {"counts": [20000], "size": [100, 200]}}
    turned = {"attributes": {"occluded": False, "rotation": 90.0}}
    annotations = [painted, painted | turned, turned | {"segmentation": [[1, 1, 2, 2, 1, 2]]}, turned]
    boxes, _ = objects_of(read(coco(lay_out, annotations)))[0]
    assert boxes == [[20, 45, 80, 55], [20, 45, 80, 55], [45, 20, 55, 80]]


@pytest.mark.parametrize("folder", ["", "val2017"])
def test_lvis_images_are_found_by_their_addresses(folder, lay_out):
    content = {"images": [{"id": 1, "coco_url": "http://images.example/val2017/a.png"}], "categories": []}
    root = lay_out({"val2017/a.png": PNG, "a.json": json.dumps(content)})
    assert Coco(root / "a.json", root / folder).items()[0].path == root / "val2017/a.png"


def mask_folder(lay_out, image, mask, numbers=(1, 2, 11)):
    root = lay_out(
        {f"{folder}/{name.format(n)}.png": PNG for folder, name in (("i", image), ("m", mask)) for n in numbers}
    )
    return MaskFolder(root / "i", root / "m")


@pytest.mark.parametrize(
    ("image", "mask"),
    [("{}", "{}_mask"), ("{}", "{}m"), ("{}_0000", "{}"), ("a_{}_leftImg8bit", "a_{}_gtFine_ids"), ("{}/a", "{}/a-gt")],
)
def test_masks_are_paired_across_a_common_suffix(image, mask, lay_out, tmp_path):
    expected = {(tmp_path / f"i/{image.format(n)}.png", tmp_path / f"m/{mask.format(n)}.png") for n in (1, 2, 11)}
    assert set(mask_folder(lay_out, image, mask).items()) == expected


@pytest.mark.parametrize(("image", "mask"), [("{}_1", "{}_2"), ("a{}", "a{}0"), ("a{}", "b{}")])
def test_other_names_are_not_taken_for_partners(image, mask, lay_out):
    with pytest.raises(ValueError, match="have no mask"):
        mask_folder(lay_out, image, mask)


def test_only_the_file_without_a_partner_is_named(lay_out):
    lay_out({"i/3.png": PNG})
    with pytest.raises(ValueError, match=r" 1 image\(s\) have no mask: '3.png'\."):
        mask_folder(lay_out, "{}", "{}_mask")


def test_a_preprocessor_needs_no_objects(lay_out, tmp_path):
    annotation = {"segmentation": [[0, 0, 4, 0, 4, 2]], "keypoints": [3, 4, 2]}
    source = coco(lay_out, [annotation], masks=True, keypoints=True).pipe(T.Resize(8), T.FilterBoxes())
    gl.Preprocessor(source).save(tmp_path / "model")
    assert gl.Preprocessor.load(tmp_path / "model")([PNG]).shape == (1, 8, 8, 3)


def with_class(kind, name, lay_out, **options):
    if kind == "coco":
        return coco(lay_out, [{}], {"name": name}, **options)
    if kind == "yolo":
        return yolo(lay_out, "0 .5 .5 .1 .1", f"names: ['{name}']", **options)
    return Voc(lay_out({"a.png": PNG, "a.xml": xml(name)}), **options)


@pytest.mark.parametrize("kind", ["coco", "yolo", "voc"])
@pytest.mark.parametrize("name", ["caf\xe9\xa0sign", "cafe\u0301 sign", " caf\xe9  sign "])
def test_a_class_is_the_same_whatever_its_spaces_and_the_encoding_of_its_accents(kind, name, lay_out, read):
    assert with_class(kind, name, lay_out).class_names == ["caf\xe9 sign"]
    for given in name, "caf\xe9 sign":
        assert objects_of(read(with_class(kind, name, lay_out, class_names=["other", given])))[0][1] == [1]


@pytest.mark.parametrize(("stored", "listed"), [("\xe9.png", "e\u0301.png"), ("e\u0301.png", "\xe9.png")])
def test_a_listed_image_is_found_whatever_the_encoding_of_its_accents(stored, listed, lay_out, read):
    content = json.dumps({"images": [{"id": 1, "file_name": listed}], "categories": []})
    lists = {"a.json": content, "data.yaml": NAMES + "train: t.txt", "t.txt": listed}
    root = lay_out({stored: PNG, "\xe9.txt": LINE, **lists})
    assert objects_of(read(Coco(root / "a.json", root)) + read(Yolo(root))) == [([], []), ([BOX], [1])]


def test_voc_objects_may_be_gathered_in_a_tag(lay_out, read):
    gathered = xml().replace("<object>", "<objects><object>").replace("</object>", "</object></objects>")
    assert objects_of(read(Voc(lay_out({"a.png": PNG, "a.xml": gathered})))) == [([BOX], [0])]


def test_coco_takes_run_lengths_with_a_point_and_keypoints_as_text(lay_out, read):
    annotation = {"segmentation": {"size": [100.0, 200.0], "counts": [9.0, 7.0, 19984.0]}, "keypoints": ["3", "4", "2"]}
    (_, objects), _ = read(coco(lay_out, [annotation], masks=True, keypoints=True))
    assert (objects["masks"].sum(), objects["keypoints"].tolist()) == (7, [[[3, 4, 2]]])
