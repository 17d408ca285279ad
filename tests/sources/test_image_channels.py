"""`channels` and `dtype` keep what RGB uint8 would lose, and without them such a file is refused."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

import genloader as gl
from genloader.sources import ImageFolder, MaskFolder

pytestmark = pytest.mark.filterwarnings("error")


def noise(top, *shape, dtype="uint16"):
    return np.random.default_rng(0).integers(0, top, (12, 10, *shape)).astype(dtype)


@pytest.fixture
def image(tmp_path, read):
    """The one image in the test's folder."""
    return lambda **options: read(ImageFolder(tmp_path, **options))[0]


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("name", "channels"), [("a.png", 1), ("a.png", 3), ("a.png", 4), ("a.tif", 1), ("a.tif", 3), ("a.ppm", 3)]
)
@pytest.mark.parametrize("lowest", [0, 30_000])
def test_twelve_bits_in_a_file_of_sixteen(tmp_path, image, name, channels, lowest):
    stored = noise(4096, channels) + lowest
    cv2.imwrite(str(tmp_path / name), stored[..., [2, 1, 0, 3][:channels]] if channels > 1 else stored)
    with pytest.raises(ValueError, match=r"16-bit values run only from.*dtype='uint16'"):
        image()
    assert_same(image(channels=None, dtype="uint16"), stored)
    assert_same(image(channels=channels, dtype=np.float32), stored.astype("float32"))
    np.testing.assert_allclose(image(channels=channels, dtype="uint8"), stored >> 8, atol=name == "a.ppm")


@pytest.mark.parametrize("stored", [noise(2**16), noise(9) * 257, noise(1)], ids=["full", "made from 8 bits", "black"])
def test_sixteen_bits_that_lose_no_picture_become_eight(tmp_path, image, stored):
    cv2.imwrite(str(tmp_path / "a.png"), stored)
    assert_same(image(), np.dstack([stored >> 8] * 3).astype("uint8"))


def test_a_pgm_gives_its_stored_levels(write, image):
    write("a.pgm", b"P5 10 12 4095\n" + noise(4096).astype(">u2").tobytes())
    assert_same(image(channels=1, dtype="uint16"), noise(4096, 1))
    assert image().max() > 250


@pytest.mark.parametrize("dtype", ["int16", "float32", "float64"])
def test_signed_and_floating_point_pixels_are_kept(tmp_path, image, dtype):
    tifffile.imwrite(tmp_path / "a.tif", stored := noise(2000, dtype=dtype) - 1000)
    with pytest.raises(ValueError, match="dtype='float32'"):
        image()
    assert_same(image(channels=1, dtype=dtype), stored[..., None])
    with pytest.raises(ValueError, match="uint16 cannot hold"):
        image(dtype="uint16")


BANDS = noise(256, 5, dtype="uint8")
PLANES = np.moveaxis(BANDS, -1, 0)


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (BANDS, {"photometric": "minisblack", "planarconfig": "contig"}),
        (BANDS, {"photometric": "rgb", "planarconfig": "contig", "extrasamples": [0, 0]}),
        (PLANES, {"photometric": "minisblack", "planarconfig": "separate", "compression": "zlib"}),
        (PLANES, {"metadata": None}),
        (PLANES, {"bigtiff": True}),
        (PLANES, {"imagej": True}),
        (BANDS, {}),
    ],
    ids=["bands", "beyond RGB", "planes", "pages", "BigTIFF", "ImageJ", "a page for each row"],
)
def test_the_bands_or_pages_of_a_tiff(tmp_path, image, stored, options):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    for channels in 1, 3, 4:
        with pytest.raises(ValueError, match=r"a.tif.*channels=None"):
            image(channels=channels)
    assert_same(image(channels=None), BANDS)
    assert ImageFolder(tmp_path, channels=None).signature.shape == (None, None, 5)


def test_pages_with_palettes_cannot_be_channels(tmp_path, image):
    Image.new("P", (8, 8)).save(tmp_path / "a.tif", save_all=True, append_images=[Image.new("P", (8, 8))])
    with pytest.raises(ValueError, match="2 pages are not plain grey or RGB"):
        image(channels=None)


def test_a_fourth_band_is_not_taken_for_alpha(tmp_path, image):
    tifffile.imwrite(tmp_path / "a.tif", BANDS[..., :4], photometric="rgb", extrasamples=[0])
    with pytest.raises(ValueError, match="4 bands"):
        image()
    assert_same(image(channels=4), BANDS[..., :4])


@pytest.mark.parametrize("channels", [1, None])
def test_the_previews_of_a_tiff_are_no_pages(tmp_path, image, channels):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(BANDS[..., 0])
        tiff.write(BANDS[::2, ::2, 0])
        tiff.write(BANDS[:9, :9, 0], subfiletype=1)
    assert_same(image(channels=channels), BANDS[..., :1])


def test_bands_are_turned_upright(tmp_path, image):
    options = {"photometric": "minisblack", "planarconfig": "contig", "extratags": [(274, "H", 1, 6)]}
    tifffile.imwrite(tmp_path / "a.tif", BANDS, **options)
    assert_same(image(channels=None), np.rot90(BANDS, -1))


def test_a_truncated_tiff_of_bands_is_named(tmp_path, image):
    tifffile.imwrite(path := tmp_path / "a.tif", BANDS, photometric="minisblack", planarconfig="contig")
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match=r"a.tif.*cannot be decoded"):
        image(channels=None)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_that_lies_in_the_alpha(tmp_path, image, mode, ink):
    stored = np.full((12, 10, 4), ink, "uint8")
    stored[..., 3] = np.eye(12, 10) * 255
    drawing = Image.fromarray(stored).convert(mode)
    if mode == "P":
        drawing = Image.fromarray(np.eye(12, 10, dtype="uint8"))
        drawing.putpalette([ink] * 6)
        drawing.info["transparency"] = 0
    drawing.save(tmp_path / "a.png")
    with pytest.raises(ValueError, match=r"without the alpha.*channels=4"):
        image()
    assert_same(image(channels=4), stored)


def test_a_white_page_with_transparent_corners_keeps_its_colours(tmp_path, image):
    stored = np.full((12, 10, 4), 255, "uint8")
    stored[0, 0, 3] = stored[5, 5, 0] = 0
    Image.fromarray(stored).save(tmp_path / "a.png")
    assert_same(image(), stored[..., :3])


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
@pytest.mark.parametrize("stored", ["L", "RGB"])
@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (4, "RGBA"), (None, None)])
def test_channels_convert_as_pillow_does(tmp_path, image, name, stored, channels, mode):
    Image.fromarray(BANDS[..., :3]).convert(stored).save(tmp_path / name)
    with Image.open(tmp_path / name) as saved:
        assert_same(image(channels=channels), np.atleast_3d(saved.convert(mode or stored)))


def test_stored_channels_must_be_equally_many(tmp_path, outcomes):
    Image.new("L", (4, 4)).save(tmp_path / "a.png")
    Image.new("RGB", (4, 4)).save(tmp_path / "b.png")
    assert "3 channel(s), but the first image has 1" in str(outcomes(ImageFolder(tmp_path, channels=None))[1])


@pytest.mark.parametrize("options", [{"channels": 2}, {"channels": True}, {"dtype": "bool"}])
def test_other_forms_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        ImageFolder(tmp_path, **options)


def test_scans_keep_their_bits_beside_masks_in_a_config_on_workers(tmp_path, write):
    cv2.imwrite(str(write("i/a.png", b"")), noise(4096))
    cv2.imwrite(str(write("m/a.png", b"")), noise(3))
    source = {"type": "mask_folder", "images": tmp_path / "i", "masks": tmp_path / "m"}
    with gl.Batches.from_config({"source": source | {"channels": None, "dtype": "uint16"}}, workers=1) as batches:
        assert_same(next(iter(batches))[0][0], noise(4096, 1))


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a.png", {"format": "JPEG"}, "lossy"),
        ("a.webp", {}, "lossy"),
        ("a.tif", {"compression": "jpeg"}, "lossy"),
        ("a.tif", {"save_all": True, "append_images": [Image.new("L", (8, 8), 1)]}, "2 pages"),
    ],
)
def test_a_mask_that_would_lose_values_is_refused(tmp_path, write, read, name, options, cause):
    Image.new("L", (8, 8)).save(write("i/a.png", b""))
    Image.new("L", (8, 8)).save(write(f"m/{name}", b""), **options)
    with pytest.raises(ValueError, match=cause):
        read(MaskFolder(tmp_path / "i", tmp_path / "m"))


@pytest.mark.parametrize(
    "form",
    [{"channels": 1, "dtype": "uint16"}, {"channels": 4, "dtype": "uint8"}, {"channels": None, "dtype": "float32"}],
)
def test_decode_image_gives_what_image_folder_does(tmp_path, form):
    Image.fromarray(np.arange(0, 4096, 128, dtype="uint16").reshape(4, 8)).save(tmp_path / "scan.png")
    (expected,) = gl.Batches(ImageFolder(tmp_path, **form), workers=0)
    step = gl.transforms.DecodeImage(**form, bands=None if form["channels"] else 1)
    decoded = gl.sources.Arrays([(tmp_path / "scan.png").read_bytes()]).pipe(step)
    np.testing.assert_array_equal(*gl.Batches(decoded, workers=0), expected, strict=True)


@pytest.mark.parametrize("form", [{"channels": None}, {"bands": 3}])
def test_decode_image_must_be_told_how_many_channels_the_files_store(form):
    with pytest.raises(gl.SignatureError, match="channels=None, bands="):
        gl.sources.Arrays([b"?"]).pipe(gl.transforms.DecodeImage(**form))


def test_a_grey_file_among_colour_files_is_not_padded_to_red(tmp_path):
    for mode in "RGB", "L":
        Image.new(mode, (4, 4), "white").save(tmp_path / f"{mode}.png")
    files = gl.sources.Arrays([path.read_bytes() for path in tmp_path.iterdir()])
    with pytest.raises(ValueError, match=r"1 channel\(s\), but DecodeImage has bands=3"):
        list(gl.Batches(files.pipe(gl.transforms.DecodeImage(channels=None, bands=3)), workers=0))
