"""Noise for waveforms: white, or cut from recordings."""

from collections.abc import Sized
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.pipeline.draws import Rng
from genloader.pipeline.source import Source
from genloader.pipeline.wrapper import SourceWrapper
from genloader.spec.field import Field
from genloader.spec.slot import Slot
from genloader.transforms import spans
from genloader.transforms.audio.augmentation import require_waveform
from genloader.transforms.fields import FieldTransform, Key, Operand
from genloader.transforms.spans import Span


class AddNoise(FieldTransform):
    """Adds noise to a waveform, in proportion to the power of each channel.

    Args:
        snr_db: The ratio of signal to noise: one number, or a pair to draw from.
        noise: A source whose first field is a recording, such as an `AudioFolder`. Each sample gets a random stretch of
            a random one, looped if it is too short. By default the noise is white and Gaussian.
        p: The probability that a sample is changed.
    """

    # Private to this class, as released subclasses may use the plain names.
    __noise: Source | None = None
    __items: Any = None

    def __init__(
        self, snr_db: Span = (10.0, 30.0), *, noise: Source | None = None, p: float = 1.0, field: Key | None = None
    ) -> None:
        super().__init__(field, p)
        self.snr_db = spans.span("snr_db", snr_db, -200, 200)
        if noise is not None:
            self.__noise, self.__items = noise, _listed(noise)

    def _cache_facts(self) -> dict[str, Any]:
        return {"recordings": self.__items}

    def setup(self) -> None:
        if self.__noise is not None:
            self.__noise.setup()

    def _prepare(self, slot: Operand) -> Field:
        require_waveform(slot)
        if self.__noise is not None:
            self.__recording = Slot.find(SourceWrapper(self.__noise).signature)
            _require_match(slot, self.__recording.field)
        return slot.field

    def _change(self, value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        level = _rms(value) * 10 ** (-rng.uniform(*self.snr_db) / 20)
        if self.__noise is None:
            return value + rng.standard_normal(value.shape, np.float32) * level.astype(np.float32)
        noise = self.__stretch(SourceWrapper(self.__noise), len(value), rng)
        noise = noise.reshape(len(value), -1) if value.ndim == 2 and len(value) else noise.reshape(value.shape)
        loudness = _rms(noise)
        return value + noise * (level / np.where(loudness > 0, loudness, 1))

    def __stretch(self, source: Source, length: int, rng: np.random.Generator) -> np.ndarray:
        item = self.__items[int(rng.integers(len(self.__items)))]
        # A generator of its own, or the steps of its pipe would draw what those of ours do.
        samples = list(source.generate(item, Rng(int(rng.integers(2**63)), getattr(rng, "epoch", 0))))
        recording = np.asarray(self.__recording.get(samples[rng.integers(len(samples))]) if samples else ())
        if not len(recording):
            raise ValueError(f"AddNoise: the item {brief(item)} of noise= has no sound.")
        start = int(rng.integers(len(recording) - length + 1 if len(recording) >= length else len(recording)))
        stretch = recording.take(np.arange(start, start + length), axis=0, mode="wrap")
        if not np.isfinite(stretch).all():
            raise ValueError(f"AddNoise: the item {brief(item)} of noise= holds NaN or infinity.")
        return stretch


def _rms(sound: np.ndarray) -> Any:
    return np.sqrt(np.square(sound, dtype=np.float64).sum(axis=0) / max(len(sound), 1))


def _listed(noise: Source) -> Any:
    if not isinstance(noise, Source):
        raise TypeError(f"noise takes a source, such as AudioFolder(folder) or Arrays(recordings); got {brief(noise)}.")
    items = SourceWrapper(noise).items()
    if not (isinstance(items, Sized) and len(items)):
        raise ValueError("noise must be a source whose items() gives a list or the like, with at least one item.")
    return items if isinstance(items, range) else list(items)


def _require_match(slot: Operand, noise: Field) -> None:
    is_sound = len(noise.shape) in (1, 2) and noise.dtype.startswith(("float", "int"))
    if (
        not is_sound
        or noise.meta.get("kind") == "spectrogram"
        or noise.shape[1:] not in ((), (1,), slot.field.shape[1:])
    ):
        raise SignatureError(
            f"AddNoise needs noise that is mono or has the channels of {slot.field}, but it is {noise}."
        )
    ours, theirs = slot.field.meta.get("sample_rate"), noise.meta.get("sample_rate")
    if ours and theirs and ours != theirs:
        raise SignatureError(
            f"AddNoise has noise at {theirs:g} Hz, but {slot} is at {ours:g} Hz. Give its source sample_rate={ours:g}."
        )
