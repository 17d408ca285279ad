"""Images. simplejpeg decodes the usual JPEGs, faster and to the same pixels as Pillow, which does most of the rest."""

import contextlib
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from genloader.arguments import optional_whole
from genloader.sources.files import File, bad_file
from genloader.sources.folders.folder import FileFolder
from genloader.sources.folders.image_files import (
    BITS_PER_SAMPLE,
    HEIC_SUFFIXES,
    MAX_PIXELS,
    SAMPLES_PER_PIXEL,
    TRANSPOSITIONS,
    WHERE_TO_PASS,
    count_pages,
    decode_with_opencv,
    is_page,
    load_upright,
    open_image,
    read_start,
    stored_white,
    transposed_pixels,
    transposition_of,
    transposition_of_jpeg,
)
from genloader.sources.folders.pixels import (
    Channels,
    Pixels,
    PixelType,
    check_channels,
    checked_form,
    converted,
    image_field,
    is_faint,
)

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".pbm", ".pgm", ".ppm"),
    *HEIC_SUFFIXES,
)
UNREAD_IMAGE_SUFFIXES = (
    *(".apng", ".dcm", ".dds", ".dib", ".exr", ".fits", ".hdr", ".j2k", ".jp2", ".jpe", ".jpf", ".jpx", ".jxl"),
    *(".mpo", ".nii", ".pam", ".pcx", ".pfm", ".pnm", ".psd", ".qoi", ".svg", ".svs", ".tga"),
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),
)
IMAGE_FIELD = image_field(3, None, ())

_JPEG_START = b"\xff\xd8\xff"
_TIFF_STARTS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_MAX_TIFF_VALUES = 4 * MAX_PIXELS  # in all bands and pages together


class ImageFolder(FileFolder):
    """Images from a folder, by default as RGB uint8, labelled by subfolder.

    A sample is `(image, label)`, or the image alone if there are no subfolders. Images keep their size and are turned
    as their EXIF orientation says, and an animation gives its first frame. If RGB uint8 would lose what a file shows,
    the error names the `channels` or the `dtype` that keeps it.

    Args:
        root: The folder.
        class_names: The classes in the order of their labels; by default the sorted subfolders. `[]` gives no labels.
        min_size: Lets a JPEG be decoded at 1/2, 1/4 or 1/8 of its size, if both sides are then at least this long.
        channels: 1 for grey, 3 for RGB, 4 for RGBA, or None for those that the files store, which must be equally
            many. A TIFF may then have any number of bands or pages.
        dtype: Any type but `"uint8"` gives the stored values, unscaled. `"uint8"` takes the high 8 of 16 bits. So does
            the default, unless an image uses so little of its range that it would come out nearly flat.
        ignore: Patterns of the files and folders to leave out, such as `["*.psd", "/cover.png"]`.
    """

    _suffixes = IMAGE_SUFFIXES
    _unread_suffixes = UNREAD_IMAGE_SUFFIXES

    def __init__(
        self,
        root: str | Path,
        *,
        class_names: Sequence[str | int] | None = None,
        min_size: int | None = None,
        channels: Channels = 3,
        dtype: PixelType | None = None,
        ignore: Sequence[str] | None = None,
    ) -> None:
        self.min_size = optional_whole("min_size", min_size)
        self.channels, self.dtype = checked_form(channels, dtype)
        super().__init__(root, class_names, ignore)
        self._field = image_field(self.channels, self.dtype, (self._decode(item.path) for item in self._walk()))
        self._declare(self._field)

    def _read(self, path: Path) -> np.ndarray:
        return check_channels(path, self._decode(path), self._field)

    def _decode(self, path: Path) -> np.ndarray:
        return read_image(path, self.min_size, self.channels, self.dtype)


def read_image(
    path: Path, min_size: int | None = None, channels: Channels = 3, dtype: PixelType | None = None
) -> np.ndarray:
    with open(path, "rb", buffering=0) as file:
        is_jpeg = file.read(len(_JPEG_START)) == _JPEG_START
        file.seek(0)
        if is_jpeg:
            return decode_image(path, file.read(), min_size, channels, dtype)
        with io.BufferedReader(file) as buffered:
            return _decode_file(path, buffered, min_size, channels, dtype)


def decode_image(
    path: File, data: bytes, min_size: int | None, channels: Channels = 3, dtype: PixelType | None = None
) -> np.ndarray:
    """The image in `data`. `path` only names it in errors."""
    if channels and data.startswith(_JPEG_START) and (rgb := _decode_with_simplejpeg(data, min_size)) is not None:
        rgb = transposed_pixels(rgb, transposition_of_jpeg(data))
        return rgb if (channels, dtype) == (3, None) else converted(path, Pixels(rgb, 8), channels, dtype)
    return _decode_file(path, io.BytesIO(data), min_size, channels, dtype)


def _decode_file(
    path: File, file: BinaryIO, min_size: int | None, channels: Channels, dtype: PixelType | None
) -> np.ndarray:
    wants_stored_values = dtype not in (None, "uint8")
    pixels = None
    if (wants_stored_values or channels in (4, None)) and read_start(file, 4) in _TIFF_STARTS:
        pixels = _decode_with_tifffile(path, file, may_stack=channels is None)
    if pixels is None:
        pixels = _decode_with_pillow(path, file, min_size, channels, dtype)
    return converted(path, pixels, channels, dtype)


def _reduction(size: Sequence[int], min_size: int | None) -> int:
    """The largest of a JPEG decoder's factors that leaves the shorter side at least `min_size` long."""
    for factor in 8, 4, 2:
        if min_size and factor <= min(size) and math.ceil(min(size) / factor) >= min_size:
            return factor
    return 1


def _decode_with_simplejpeg(data: bytes, min_size: int | None) -> np.ndarray | None:
    """Returns None for a JPEG that is in CMYK, is too large or has any flaw, to leave it to Pillow."""
    import simplejpeg

    with contextlib.suppress(ValueError, KeyError):  # A rare subsampling raises the KeyError.
        *size, colours, _ = simplejpeg.decode_jpeg_header(data)
        height, width = (math.ceil(side / _reduction(size, min_size)) for side in size)
        # For a tiny image, several of the decoder's sixteen scales give the same size.
        if colours in ("YCbCr", "Gray") and size[0] * size[1] <= MAX_PIXELS and min(height, width) >= 8:
            decoded = simplejpeg.decode_jpeg(
                data, fastdct=False, fastupsample=False, min_height=height, min_width=width
            )
            return decoded if decoded.shape[:2] == (height, width) else None
    return None


def _decode_with_pillow(
    path: File, file: BinaryIO, min_size: int | None, channels: Channels, dtype: PixelType | None
) -> Pixels:
    with open_image(path, file) as opened:
        if (factor := _reduction(opened.size, min_size)) > 1:
            opened.draft(None, (opened.width // factor, opened.height // factor))  # Only a JPEG heeds this.
        bits, white, pages = _bits_of(opened), stored_white(opened, file), count_pages(opened, file)
        bands = opened.tag_v2.get(SAMPLES_PER_PIXEL, 1) if opened.format == "TIFF" else 0
        image = load_upright(opened)
    if pages > 1 and channels is None:
        raise bad_file(path, f"the TIFF's {pages} pages are not plain grey or RGB. Save each as a file of its own")
    if pages > 1:
        raise _too_many(path, f"{pages} pages")
    if bands > len(image.mode.removesuffix("X") if image.mode.startswith("RGB") else image.getbands()):
        raise _too_many(path, f"{bands} bands")
    if image.mode in ("F", "I") or bits > 8:
        pixels = Pixels(np.asarray(image)[..., None], bits if bits > 8 else None)
    else:
        mode = _plain_mode(image, channels)
        values = np.array(image if image.mode == mode else image.convert(mode))
        pixels = Pixels(np.atleast_3d(values), 8, has_alpha=mode.endswith("A"))
    if white is None or white <= 255 or dtype == "uint8":
        return pixels
    # Pillow has cut deep colours to 8 bits, or stretched the levels of a PGM to 16.
    if bits > 8:
        return pixels if dtype is None else Pixels(np.rint(pixels.values * (white / 65535)), white.bit_length())
    if dtype is None and not (white == 65535 and is_faint(pixels)):
        return pixels
    if opened.format == "TIFF":
        return _decode_with_tifffile(path, file, may_stack=False) or pixels
    with open_image(path, file):  # It names the file if OpenCV fails.
        values = np.atleast_3d(decode_with_opencv(file, with_alpha=True))
    values = values[..., [2, 1, 0, 3][: values.shape[2]]] if values.shape[2] > 2 else values
    return Pixels(transposed_pixels(values, transposition_of(opened)), white.bit_length(), values.shape[2] == 4)


def _plain_mode(image: Any, channels: Channels) -> str:
    """Pillow's mode that has the image's values as plain channels. A palette's colours are looked up."""
    if image.mode == "CMYK" and channels is None:
        return "CMYK"
    colours = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return colours + "A" if image.has_transparency_data else colours


def _decode_with_tifffile(path: File, file: BinaryIO, may_stack: bool) -> Pixels | None:
    """Every band of a TIFF at its own depth. Returns None for palettes, inks and the like, to leave them to Pillow.

    With `may_stack`, the bands of all pages follow each other.
    """
    import tifffile

    file.seek(0)
    try:
        with tifffile.TiffFile(file, name="image.tif") as tiff:
            first, *later = (page.aspage() for page in tiff.pages)
            size = first.imagewidth, first.imagelength
            pages = [first, *(p for p in later if is_page((p.imagewidth, p.imagelength), p.subfiletype, size))]
            is_plain = first.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
            if not is_plain or first.bitspersample < 8 or (len(pages) > 1 and not may_stack):
                file.seek(0)
                return None
            if sum(page.size for page in pages) > _MAX_TIFF_VALUES or math.prod(size) > MAX_PIXELS:
                raise ValueError(f"it is over the limit of {MAX_PIXELS:,} pixels or {_MAX_TIFF_VALUES:,} values")
            if len({(page.shape, page.dtype) for page in pages}) > 1:
                raise ValueError("its pages differ in size or type. Save each as a file of its own")
            bands = [np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else page.asarray() for page in pages]
            # tifffile saves an array of (height, width, bands) with a page for each row, unless it is told otherwise.
            are_rows = tiff.is_shaped and tiff.series[0].axes == "QYX" and size[0] < len(pages)
            values = np.stack(bands) if are_rows else np.dstack(bands)
            transposition = TRANSPOSITIONS.get(first.tags.valueof("Orientation"))
            has_alpha = len(pages) == 1 and values.shape[2] in (2, 4) and any(first.extrasamples)
    except Exception as error:  # Each of its codecs has an error of its own.
        cure = '. In your clone of genloader, run: pip install ".[tiff]"' if "imagecodecs" in str(error) else ""
        raise bad_file(path, f"the TIFF cannot be decoded ({error}){cure}") from None
    bits = first.bitspersample if values.dtype in (np.uint8, np.uint16) else None
    return Pixels(transposed_pixels(values, transposition), bits, has_alpha)


def _too_many(path: File, parts: str) -> ValueError:
    return bad_file(path, f"the TIFF has {parts}. Pass channels=None to get them all as channels. {WHERE_TO_PASS}")


def _bits_of(image: Any) -> int:
    """The bits of each value that Pillow gives. It reduces colours to 8, but leaves deep grey levels as they are."""
    if not (image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")):
        return 8
    return image.tag_v2[BITS_PER_SAMPLE][0] if image.format == "TIFF" else 16
