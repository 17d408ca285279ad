import numpy as np
import pytest
from PIL import Image
from support import epochs

import genloader as gl
from genloader import transforms as T
from genloader.sources import MaskFolder

pytestmark = pytest.mark.filterwarnings("error::genloader.GenloaderWarning")


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Writes each file as one value all over: its place among the arguments, from 1. Masks have a palette."""
    monkeypatch.chdir(tmp_path)

    def save(*names, size=(8, 6)):
        for value, name in enumerate(names, 1):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            image = Image.new("L", size, value)
            if name.endswith(".png"):
                image.putpalette(range(255, 0, -1))
            image.save(name)

    return save


def pairs(source):
    return [(item.path.name, int(source.sample(item, None)[1][0, 0])) for item in source.items()]


def test_files_are_paired_by_stem(save):
    save("m/b.png", "m/a.1.png", "m/e\u0301.png", "i/deep/b.JPG", "i/a.1.bmp", "i/\xe9.jpg", "i/.hidden.jpg")
    assert pairs(MaskFolder("i", "m")) == [("a.1.bmp", 2), ("b.JPG", 1), ("\xe9.jpg", 3)]


def test_repeated_stems_are_told_apart_by_their_folders(save):
    save("i/masks/y/0.png", "i/masks/x/0.png", "i/x/0.jpg", "i/y/0.bmp")
    assert pairs(MaskFolder("i", "i/masks")) == [("0.jpg", 2), ("0.bmp", 1)]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["i/a.jpg", "i/b.jpg", "m/b.png", "m/c.png"], r"1 image\(s\) have no mask: 'a.jpg'; and 1 mask.* 'c.png'"),
        (["i/a.jpg", "i/a.bmp", "m/a.png"], r"a.bmp' and .*a.jpg' have one stem"),
        (["i/a.jpg", "m/a.png", "i/b.tga", "m/b.tga"], r"b.tga': files of this type are not read"),
        ([*(f"i/{n}.jpg" for n in range(13)), "m/0.png"], r"12 image\(s\) have no mask: '1.jpg', .* and more"),
    ],
)
def test_what_cannot_be_paired_is_named(save, names, message):
    save(*names)
    with pytest.raises(ValueError, match=message):
        MaskFolder("i", "m")


def test_unsuitable_folders_and_files(save, outcomes, tmp_path):
    save("i/a.jpg", "i/b.jpg", "m/a.png", "lossy/a.jpg", "lossy/b.jpg")
    save("m/b.png", size=(6, 8))
    (tmp_path / "empty").mkdir()
    fine, error = outcomes(MaskFolder("i", "m"))
    assert fine[1].dtype == np.int32
    assert "b.png': the mask has shape (8, 6), but" in str(error)
    assert "lossy compression such as JPEG" in str(outcomes(MaskFolder("i", "lossy"))[0])
    with pytest.raises(ValueError, match="Manifest"):
        MaskFolder("i", "i")
    for folder in "empty", "absent":
        with pytest.raises(FileNotFoundError, match=folder):
            MaskFolder("i", folder)


@pytest.mark.parametrize(
    "steps", [[], [T.RandomCrop(9)], [T.Resize(8, pad_to_aspect_ratio=True)], [T.RandomRotation((40, 50), fill=0)]]
)
def test_the_mask_gets_pad_wherever_the_image_is_padded_or_filled(save, steps):
    save("m/a.png", "i/a.bmp")
    save("m/b.png", "i/b.bmp", size=(4, 3))
    ((images, masks),) = gl.Batches(MaskFolder("i", "m", pad=255).pipe(*steps), workers=0)
    assert set(masks.flat) == {1, 255}
    assert (masks[images[..., 0] == 0] == 255).all()
    assert (masks[images[..., 0] == 2] == 1).all()


def test_a_config_on_workers_gives_the_same(save):
    save("m/a.png", "m/b.png", "i/a.bmp", "i/b.bmp")
    config = {"source": {"type": "mask_folder", "images": "i", "masks": "m", "pad": 255}}
    with gl.Batches.from_config(config | {"transforms": [{"type": "random_crop", "size": 7}]}, workers=1) as batches:
        assert epochs(batches.source, workers=1) == epochs(
            MaskFolder("i", "m", pad=255).pipe(T.RandomCrop(7)), workers=0
        )
