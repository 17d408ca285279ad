"""The arguments `channels` and `dtype` of images: gives decoded pixels that form, unless the picture would be lost."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from genloader import arguments
from genloader.sources.files import File, bad_file
from genloader.sources.folders.image_files import NO_FIXED_RANGE, WHERE_TO_PASS
from genloader.spec.field import Field

Channels = Literal[1, 3, 4] | None
PixelType = Literal["uint8", "uint16", "int16", "int32", "float32", "float64"]

_GREY_WEIGHTS = np.array([19595, 38470, 7471]) / 2**16  # of ITU-R 601, as Pillow rounds them


class Pixels(NamedTuple):
    """An image as it is stored."""

    values: np.ndarray  # (height, width, channels)
    bits: int | None  # None for floats and signed numbers, which have no fixed range
    has_alpha: bool = False  # as its last channel

    @property
    def colours(self) -> np.ndarray:
        return self.values[..., :-1] if self.has_alpha else self.values


def checked_form(channels: Any, dtype: Any) -> tuple[Channels, PixelType | None]:
    suits = channels is None or (arguments.is_whole(channels) and channels in (1, 3, 4))
    arguments.require(suits, "channels", "1, 3, 4 or None", channels)
    name = np.dtype(dtype).name if isinstance(dtype, np.dtype | type) else dtype
    return channels, None if name is None else arguments.choice("dtype", name, PixelType)


def image_field(channels: Channels, dtype: PixelType | None, images: Iterable[np.ndarray]) -> Field:
    """The field of a source's images. The first of them is read only if `channels` is None."""
    return Field((None, None, channels or next(iter(images)).shape[2]), dtype or "uint8", meta={"kind": "image"})


def check_channels(path: File, image: np.ndarray, field: Field) -> np.ndarray:
    if image.shape[2] != field.shape[2]:
        cause = f"it has {image.shape[2]} channel(s), but the first image has {field.shape[2]}"
        raise bad_file(path, f"{cause}. Pass channels=1, 3 or 4 to convert them all")
    return image


def converted(path: File, pixels: Pixels, channels: Channels, dtype: PixelType | None) -> np.ndarray:
    if dtype in (None, "uint8") and pixels.bits != 8:
        pixels = _in_eight_bits(path, pixels, is_asked=dtype is not None)
    values = pixels.values if channels is None else _with_channels(path, pixels, channels)
    if values.dtype == (dtype or "uint8") and values.flags.c_contiguous and values.flags.writeable:
        return values
    with np.errstate(all="ignore"):
        cast = np.array(values, dtype or "uint8", order="C")
    if not np.can_cast(values.dtype, cast.dtype):
        is_kept = np.isinf(cast) == np.isinf(values) if cast.dtype.kind == "f" else cast == values
        if not is_kept.all():
            span = f"{np.nanmin(values):g} to {np.nanmax(values):g}"
            raise bad_file(path, f"{dtype} cannot hold its values, which are {values.dtype} from {span}. Change dtype=")
    return cast


def is_faint(pixels: Pixels) -> bool:
    """Whether the colours use less than a quarter of their range, as do 12 or 14 bits in a file of 16."""
    colours, quarter = pixels.colours, 2 ** (pixels.bits or 0) // 4
    return bool(colours.max() < quarter or 0 < np.ptp(colours) < quarter)


def _in_eight_bits(path: File, pixels: Pixels, is_asked: bool) -> Pixels:
    if pixels.bits is None:
        kind = "floating-point" if pixels.values.dtype.kind == "f" else "signed or 32-bit"
        raise bad_file(path, f"it has {kind} pixels, {NO_FIXED_RANGE}")
    shift = pixels.bits - 8
    if not is_asked and is_faint(pixels):
        colours = pixels.colours
        high, low = colours >> shift, colours & (2**shift - 1)
        if low.any() and (low != high).any():  # Otherwise it was made from 8 bits, and loses nothing.
            raise bad_file(
                path,
                f"its {pixels.bits}-bit values run only from {colours.min()} to {colours.max()}, which in 8 bits would "
                f"be {high.min()} to {high.max()}. Pass dtype='uint16' or 'float32' to keep them, or dtype='uint8' to "
                f"take the high 8 bits. {WHERE_TO_PASS}",
            )
    return Pixels((pixels.values >> shift).astype(np.uint8), 8, pixels.has_alpha)


def _with_channels(path: File, pixels: Pixels, channels: int) -> np.ndarray:
    values, colours = pixels.values, pixels.colours
    if values.shape[2] == channels:
        return values
    if colours.shape[2] not in (1, 3):
        raise bad_file(path, f"it has {values.shape[2]} bands. Pass channels=None to get them all. {WHERE_TO_PASS}")
    if pixels.has_alpha and channels != 4 and _is_drawn_in_alpha(colours, values[..., -1]):
        cause = "what it shows has the colour of its transparent ground, and would vanish without the alpha"
        raise bad_file(path, f"{cause}. Pass channels=4 to keep the alpha. {WHERE_TO_PASS}")
    if channels == 1 and colours.shape[2] == 3:
        grey = (colours @ _GREY_WEIGHTS)[..., None]
        return (grey if colours.dtype.kind == "f" else np.floor(grey + 0.5)).astype(colours.dtype)
    if channels > 1 and colours.shape[2] == 1:
        colours = np.dstack([colours] * 3)
    if channels < 4:
        return colours
    opaque = 2**pixels.bits - 1 if pixels.bits else 1
    return np.dstack([colours, values[..., -1] if pixels.has_alpha else np.full_like(values[..., 0], opaque)])


def _is_drawn_in_alpha(colours: np.ndarray, alpha: np.ndarray) -> bool:
    """Whether a good part of the image is transparent ground, and most of the rest has the ground's own colour."""
    if (least := alpha.min()) == alpha.max():
        return False
    is_shown = alpha > least
    ground = colours[np.unravel_index(alpha.argmin(), alpha.shape)]
    is_hidden = is_shown.copy()
    for channel, value in enumerate(ground):  # NumPy is slow to reduce a short last axis.
        is_hidden &= colours[..., channel] == value
    shown, hidden = np.count_nonzero(is_shown), np.count_nonzero(is_hidden)
    return bool(hidden == shown or (2 * hidden > shown and 4 * shown < 3 * alpha.size))
