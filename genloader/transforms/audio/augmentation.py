"""Random changes to sound: its level, added noise, and hidden parts of its spectrogram."""

import math
from collections.abc import Sized
from typing import Any

import numpy as np

from genloader.arguments import number, whole
from genloader.errors import SignatureError, brief
from genloader.pipeline.draws import Rng
from genloader.pipeline.source import Source
from genloader.pipeline.wrapper import SourceWrapper
from genloader.spec.field import Field
from genloader.spec.signature import Slot
from genloader.transforms.attributes import Checked, Key, Span, centred_span, optional, span
from genloader.transforms.fields import FieldTransform, Operand


def require_waveform(slot: Operand) -> None:
    suits = len(slot.field.shape) in (1, 2) and slot.holds("f") and slot.kind != "spectrogram"
    slot.require(suits, "a waveform of floats, (time,) or (time, channels)", "Put it before LogMel or MFCC.")


class RandomGain(FieldTransform):
    """Makes a waveform louder or quieter at random, without clipping it.

    Args:
        gain_db: One number x stands for (-x, x).
        p: The probability that a sample is changed.
    """

    gain_db = Checked(centred_span, 200)

    def __init__(self, gain_db: Span = 6.0, *, p: float = 1.0, field: Key | None = None) -> None:
        super().__init__(field, p)
        self.gain_db = gain_db

    def _prepare(self, slot: Operand) -> Field:
        require_waveform(slot)
        return slot.field

    def _change(self, value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return value * 10 ** (rng.uniform(*self.gain_db) / 20)


def _source(name: str, noise: Any) -> Source:
    if not isinstance(noise, Source):
        raise TypeError(f"noise takes a source, such as AudioFolder(folder) or Arrays(recordings); got {brief(noise)}.")
    return noise


class AddNoise(FieldTransform):
    """Adds noise to a waveform, in proportion to the power of each channel.

    Args:
        snr_db: The ratio of signal to noise: one number, or a pair to draw from.
        noise: A source whose first field is a recording, such as an `AudioFolder`. Each sample gets a random stretch of
            a random one, looped if it is too short. By default the noise is white and Gaussian.
        p: The probability that a sample is changed.
    """

    snr_db = Checked(span, -200, 200)
    noise = Checked(optional(_source))

    _recordings: Any = None  # the items of `noise`

    def __init__(
        self, snr_db: Span = (10.0, 30.0), *, noise: Source | None = None, p: float = 1.0, field: Key | None = None
    ) -> None:
        super().__init__(field, p)
        self.snr_db, self.noise = snr_db, noise

    def _cache_facts(self) -> dict[str, Any]:
        return {"recordings": self._recordings}

    def setup(self) -> None:
        if self.noise is not None:
            self.noise.setup()

    def _prepare(self, slot: Operand) -> Field:
        require_waveform(slot)
        if self.noise is not None:
            self._recordings = _listed(self.noise)
            self._sound = Slot.find(SourceWrapper(self.noise).signature)
            _require_match(slot, self._sound.field)
        return slot.field

    def _change(self, value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        level = _rms(value) * 10 ** (-rng.uniform(*self.snr_db) / 20)
        if self.noise is None:
            return value + rng.standard_normal(value.shape, np.float32) * level.astype(np.float32)
        noise = self._stretch(SourceWrapper(self.noise), len(value), rng)
        noise = noise.reshape(len(value), -1) if value.ndim == 2 and len(value) else noise.reshape(value.shape)
        loudness = _rms(noise)
        return value + noise * (level / np.where(loudness > 0, loudness, 1))

    def _stretch(self, source: Source, length: int, rng: np.random.Generator) -> np.ndarray:
        item = self._recordings[int(rng.integers(len(self._recordings)))]
        # The noise source gets a new generator. With ours, its steps would repeat the draws of this pipe's steps.
        samples = list(source.generate(item, Rng(int(rng.integers(2**63)), getattr(rng, "epoch", 0))))
        recording = np.asarray(self._sound.get(samples[rng.integers(len(samples))]) if samples else ())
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


class SpecAugment(FieldTransform):
    """Hides random runs of frames and of bands in a (time, bands) spectrogram.

    Args:
        time_masks: How many runs of frames.
        time_fraction: The longest of them, as a share of the frames, rounded up.
        frequency_masks: How many runs of bands.
        frequency_fraction: The widest of them, as a share of the bands, rounded up.
        fill: The value of what is hidden. By default, each band's mean over time.
        p: The probability that a sample is changed.
    """

    time_masks = Checked(whole, 0)
    time_fraction = Checked(number, 0, 1)
    frequency_masks = Checked(whole, 0)
    frequency_fraction = Checked(number, 0, 1)
    fill = Checked(optional(number))

    def __init__(
        self,
        *,
        time_masks: int = 2,
        time_fraction: float = 0.1,
        frequency_masks: int = 2,
        frequency_fraction: float = 0.15,
        fill: float | None = None,
        p: float = 1.0,
        field: Key | None = None,
    ) -> None:
        super().__init__(field, p)
        self.time_masks, self.time_fraction = time_masks, time_fraction
        self.frequency_masks, self.frequency_fraction = frequency_masks, frequency_fraction
        self.fill = fill

    def _prepare(self, slot: Operand) -> Field:
        suits = len(slot.field.shape) in (2, 3) and slot.holds("f")
        slot.require(suits, "a spectrogram of floats, (time, bands)", "Put it after LogMel or MFCC.")
        return slot.field

    def _change(self, value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if not value.size:
            return value
        hidden = value.copy()
        fill = value.mean(axis=0) if self.fill is None else np.full(value.shape[1:], self.fill)
        for frames in _runs(value.shape[0], self.time_masks, self.time_fraction, rng):
            hidden[frames] = fill
        for bands in _runs(value.shape[1], self.frequency_masks, self.frequency_fraction, rng):
            hidden[:, bands] = fill[bands]
        return hidden


def _runs(length: int, count: int, fraction: float, rng: np.random.Generator) -> list[slice]:
    runs = []
    for width_draw, start_draw in rng.random((count, 2)).tolist():
        width = int(width_draw * (math.ceil(fraction * length) + 1))
        start = int(start_draw * (length - width + 1))
        runs.append(slice(start, start + width))
    return runs
