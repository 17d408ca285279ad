"""Decodes images and sounds that a source gives as bytes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from genloader.arguments import optional_whole
from genloader.errors import SignatureError
from genloader.extras import require
from genloader.pipeline.failures import Failed
from genloader.sources.files import MemoryFile, bad_file
from genloader.sources.folders.audio import audio_field, decode_audio, rate_of
from genloader.sources.folders.images import decode_image
from genloader.sources.folders.pixels import Channels, PixelType, checked_form
from genloader.spec.field import Field
from genloader.transforms.attributes import Checked, Key
from genloader.transforms.fields import FieldTransform, Operand, all_operands


class Decode(FieldTransform):
    """A step that decodes bytes. A file that does not decode loses only its own sample, not the rest of its shard."""

    def generate(self, sample: Any, rng: np.random.Generator) -> Iterator[Any]:
        try:
            sample = self.apply(sample, rng)
        except ValueError as error:
            sample = Failed(error)
        yield sample

    def fan_out(self, signature: Any) -> int:
        return 1

    def _prepare(self, slot: Operand) -> Field:
        slot.require(slot.field.dtype == "string" and not slot.field.shape, "a file's bytes")
        return slot.field

    def _file(self, value: str | bytes) -> Any:
        if isinstance(value, str):
            raise ValueError(f"{self._slot.step} needs a file's bytes, but {self._slot} is text. Check field=.")
        file: Any = MemoryFile(value, str(self._slot))
        if not value:
            raise bad_file(file, "the file is empty")
        return file


class DecodeImage(Decode):
    """Turns the bytes of an image file into pixels, by default RGB uint8, exactly as `ImageFolder` would.

    Args:
        min_size: Lets a JPEG be decoded at 1/2, 1/4 or 1/8 of its size, if both sides are then at least this long.
            It is refused beside boxes or keypoints in pixels, which would not shrink with the image.
        channels: 1 for grey, 3 for RGB, 4 for RGBA, or None for those that the files store.
        bands: How many channels the files store. `channels=None` needs it, as no file is at hand when the pipe is
            built. A file with another number is an error.
        dtype: As in `ImageFolder`: any type but `"uint8"` gives the stored values, unscaled.
    """

    min_size = Checked(optional_whole)
    channels = Checked(lambda name, channels: checked_form(channels, None)[0])
    bands = Checked(optional_whole)
    dtype = Checked(lambda name, dtype: checked_form(None, dtype)[1])

    def __init__(
        self,
        *,
        min_size: int | None = None,
        channels: Channels = 3,
        bands: int | None = None,
        dtype: PixelType | None = None,
        field: Key | None = None,
    ) -> None:
        super().__init__(field)
        self.min_size, self.channels, self.bands, self.dtype = min_size, channels, bands, dtype

    def output_signature(self, signature: Any) -> Any:
        after = super().output_signature(signature)
        for slot in all_operands(self, signature) if self.min_size else ():
            if _may_be_in_pixels(slot):
                raise SignatureError(
                    f"DecodeImage(min_size=) may shrink the image, but not the coordinates in {slot}. Leave min_size "
                    "out, and use Resize. If they are shares of the image, declare that with ConvertBoxes first, or "
                    'give the field meta={"kind": None}.'
                )
        return after

    def _prepare(self, slot: Operand) -> Field:
        super()._prepare(slot)
        if (self.channels is None) == (self.bands is None):
            raise SignatureError(
                "DecodeImage takes channels=None and bands= only together. To get the channels that the files store, "
                "say how many they are, as in DecodeImage(channels=None, bands=13). To convert files that differ, pass "
                "channels=1, 3 or 4 alone."
            )
        return Field((None, None, self.channels or self.bands), self.dtype or "uint8", meta={"kind": "image"})

    def _change(self, value: Any, rng: np.random.Generator) -> np.ndarray:
        file = self._file(value)
        image = decode_image(file, value, self.min_size, self.channels, self.dtype)
        if self.bands not in (None, image.shape[2]):
            cause = f"it has {image.shape[2]} channel(s), but DecodeImage has bands={self.bands}"
            raise bad_file(file, f"{cause}. To convert files that differ, pass channels=1, 3 or 4 instead")
        return image


def _may_be_in_pixels(slot: Operand) -> bool:
    if not slot.holds("iuf") or str(slot.field.meta.get("box_format")).startswith("rel_"):
        return False
    return slot.likely_kind in ("boxes", "keypoints") or (slot.is_table and "kind" not in slot.field.meta)


class DecodeAudio(Decode):
    """Turns the bytes of a sound file into mono float32, exactly as `AudioFolder` would.

    Args:
        sample_rate: The rate in Hz to resample to. After `TarShards` it may be left out, and every file must then
            have the first one's rate.
    """

    sample_rate = Checked(optional_whole)

    def __init__(self, sample_rate: int | None = None, *, field: Key | None = None) -> None:
        super().__init__(field)
        self.sample_rate = sample_rate

    def _prepare(self, slot: Operand) -> Field:
        require("soundfile", "audio")
        field = super()._prepare(slot)
        self._rate = self.sample_rate or field.meta.get("sample_rate", 0)
        slot.require(self._rate, "to know the sample rate", "Pass sample_rate=.")
        return audio_field(self._rate)

    def _change(self, value: Any, rng: np.random.Generator) -> np.ndarray:
        file = self._file(value)
        if self.sample_rate is None and (rate := rate_of(file)) != self._rate:
            raise bad_file(file, f"it is at {rate} Hz, and the first at {self._rate}. Pass sample_rate= to resample")
        return decode_audio(file, self._rate)
