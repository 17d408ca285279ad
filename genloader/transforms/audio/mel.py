"""Mel spectrograms and MFCCs that match other libraries' numbers.

Windows, filters and the DCT are worked out when the pipe is built, which is most of what makes them fast.
Spectra are computed in float64: the rounding of a float32 FFT shows in the quiet bands beside a pure tone.
Their powers are only added up, which float32 does well enough.

There is no block form. Each recording has its own FFT and products, so its bits cannot depend on its neighbours.
"""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from genloader.arguments import choice, number, optional_whole, positive
from genloader.errors import SignatureError
from genloader.extras import require
from genloader.spec.field import Field
from genloader.transforms.attributes import (
    Checked,
    Key,
    optional,
)
from genloader.transforms.fields import (
    FieldTransform,
    Operand,
    advise,
)

Convention = Literal["librosa", "python_speech_features"]
WindowName = Literal["hann", "hamming", "rectangular"]

_WINDOWS: dict[str, Callable] = {"hann": np.hanning, "hamming": np.hamming, "rectangular": np.ones}
_LEAST_POWER, _FLOOR_DB = 1e-10, -100.0  # librosa.power_to_db's amin, and the same in decibels
_LEAST_SHARE = 1e-8  # of the loudest band's power, which is that function's top_db of 80
_EPSILON = float(np.finfo(float).eps)  # what python_speech_features puts in the place of no power
_BLOCK_VALUES = 2**16  # long recordings go through the FFT in blocks that stay in the processor's cache


class MelTransform(FieldTransform):
    """The log-mel spectrogram in either convention. An argument of `None` takes that library's default."""

    convention = Checked(choice, Convention)
    n_mels = Checked(optional_whole)
    n_fft = Checked(optional_whole)
    hop_length = Checked(optional_whole)
    win_length = Checked(optional_whole)
    window = Checked(optional(choice), WindowName)
    fmin = Checked(number, 0)
    fmax = Checked(optional(positive))
    preemphasis = Checked(optional(number), 0, 1)
    sample_rate = Checked(optional(positive))

    _cache_revision = 1
    _keeps_first_axis = False

    def __init__(
        self,
        convention: Convention,
        n_mels: int | None,
        n_fft: int | None,
        hop_length: int | None,
        win_length: int | None,
        window: WindowName | None,
        fmin: float,
        fmax: float | None,
        preemphasis: float | None,
        sample_rate: float | None,
        field: Key | None,
    ) -> None:
        super().__init__(field)
        self.convention, self.n_mels, self.n_fft = convention, n_mels, n_fft
        self.hop_length, self.win_length, self.window = hop_length, win_length, window
        self.fmin, self.fmax, self.preemphasis, self.sample_rate = fmin, fmax, preemphasis, sample_rate

    def _take_defaults(self) -> None:
        """Fills in the convention's defaults, in private attributes, and checks that the arguments go together."""
        self._librosa = librosa = self.convention == "librosa"
        self._n_mels = self.n_mels or (128 if librosa else 26)
        self._n_fft = self.n_fft or (2048 if librosa else 512)
        self._window_name = self.window or ("hann" if librosa else "rectangular")
        self._preemphasis = _given(self.preemphasis, 0 if librosa else 0.97)
        if librosa and (self.win_length or 0) > self._n_fft:
            raise ValueError(f"win_length={self.win_length} is longer than n_fft={self._n_fft}. Raise n_fft.")

    def _prepare(self, slot: Operand) -> Field:
        self._take_defaults()
        require("scipy.fft", "audio")
        slot.require(len(slot.field.shape) == 1 and slot.holds("if"), "a mono waveform, (time,)")
        rate = self._rate(slot)
        fmax = self.fmax or rate / 2
        if not self.fmin < fmax <= rate / 2:
            raise ValueError(f"{slot.step} needs fmin < fmax <= {rate / 2:g}, half the rate; got {self.fmin}, {fmax}.")
        if self._librosa:
            self._hop, self._frame = self.hop_length or 512, self._n_fft
            length = self.win_length or self._n_fft
            periodic = _WINDOWS[self._window_name](length + 1)[:-1]
            self._window = np.pad(periodic, ((self._n_fft - length) // 2, (self._n_fft - length + 1) // 2))
            filters = _slaney_filters(rate, self._n_fft, self._n_mels, self.fmin, fmax)
        else:
            self._hop = self.hop_length or max(1, math.floor(0.01 * rate + 0.5))
            self._frame = self.win_length or max(1, math.floor(0.025 * rate + 0.5))
            self._window = _WINDOWS[self._window_name](self._frame)
            filters = _htk_filters(rate, self._n_fft, self._n_mels, self.fmin, fmax)
            if self._frame > self._n_fft:
                raise SignatureError(
                    f"{slot.step} has frames of {self._frame} samples at {rate:g} Hz, so n_fft={self._n_fft} would "
                    f"throw away the end of each. Pass n_fft={1 << (self._frame - 1).bit_length()} to use whole "
                    f"frames, or win_length={self._n_fft} for frames as short as python_speech_features cuts them."
                )
        if not filters.any(axis=1).all():
            advise(
                f"{slot.step} has mel bands that no frequency bin falls in. They are constant, as in "
                f"{self.convention}, and only take up room. Lower n_mels or raise n_fft to make use of every band."
            )
        if not self._librosa:  # its first coefficient needs the whole frame's energy, which one more band gives
            filters = np.vstack([filters, np.ones(filters.shape[1])]) / self._n_fft
        # python_speech_features has no floor, so its powers may be too small for float32.
        filters = filters.astype(np.float32 if self._librosa and slot.field.dtype != "float64" else np.float64)
        self._filters = require("scipy.sparse", "audio").csr_array(filters)
        samples = slot.field.shape[0]
        frames = None if samples is None else self._frame_count(samples)
        return Field((frames, self._n_mels), "float32", pad=_FLOOR_DB, meta={"kind": "spectrogram"})

    def _rate(self, slot: Operand) -> float:
        known = slot.field.meta.get("sample_rate")
        slot.require(known or self.sample_rate, "a sample rate", "Give sample_rate=, or put it in the field's meta.")
        fix = f"Its rate is {known} Hz. Leave sample_rate out, or resample in the source."
        slot.require(not known or self.sample_rate in (None, known), f"sound at {self.sample_rate} Hz", fix)
        return float(known or self.sample_rate or 0)

    def _frame_count(self, samples: int) -> int:
        if self._librosa:
            return 1 + max(0, samples - self._n_fft % 2) // self._hop
        return 1 + max(0, -((self._frame - samples) // self._hop))

    def _log_bands(self, sound: np.ndarray) -> np.ndarray:
        frames, first, last = self._frames(sound)
        bands = np.empty((len(frames), self._filters.shape[0]))
        frames, sounding = frames[first:last], bands[first:last]
        step = max(8, _BLOCK_VALUES // self._n_fft)
        for row in range(0, len(frames), step):
            sounding[row : row + step] = self._bands(frames[row : row + step])
        if self._librosa:
            floor = max(_LEAST_POWER, sounding.max(initial=0) * _LEAST_SHARE)
            bands[:first] = bands[last:] = 10 * math.log10(floor)
            np.log10(np.maximum(sounding, floor, out=sounding), out=sounding)
            sounding *= 10
        else:
            bands[:first] = bands[last:] = math.log(_EPSILON)
            sounding[sounding == 0] = _EPSILON
            np.log(sounding, out=sounding)
        return bands

    def _frames(self, sound: np.ndarray) -> tuple[np.ndarray, int, int]:
        """All the frames, and where those that hold sound start and stop.

        The others have nothing but zeros, as `PadOrTrim` and `TimeShift` add at either end, and need no FFT.
        """
        if self._preemphasis:
            sound = np.concatenate([sound[:1], sound[1:] - self._preemphasis * sound[:-1]])
        start, stop = _sounding(sound)
        if not np.isfinite(sound[start:stop]).all():
            raise ValueError(f"{self._slot.step}: the sound holds NaN or infinite values.")
        count, lead = self._frame_count(len(sound)), self._n_fft // 2 if self._librosa else 0
        padded = np.zeros(max(lead + len(sound), (count - 1) * self._hop + self._frame))
        padded[lead + start : lead + stop] = sound[start:stop]
        frames = np.ndarray((count, len(self._window)), float, padded, strides=(8 * self._hop, 8))
        return frames, max(0, (lead + start - self._frame) // self._hop + 1), -(-(lead + stop) // self._hop)

    def _bands(self, frames: np.ndarray) -> np.ndarray:
        """The power of each frame in each mel band."""
        if frames.shape[1] == self._n_fft:
            windowed = frames * self._window
        else:  # NumPy transforms several rows at once only if it need not pad them itself
            windowed = np.zeros((len(frames), self._n_fft))
            np.multiply(frames, self._window, out=windowed[:, : frames.shape[1]])
        parts = np.fft.rfft(windowed).view(float).astype(self._filters.dtype, copy=False)
        np.square(parts, out=parts)
        power = parts[:, ::2] + parts[:, 1::2]
        # The filters are sparse. A dense product in float32 would round differently with each number of BLAS threads.
        return (self._filters @ power.T).T


def _sounding(sound: np.ndarray) -> tuple[int, int]:
    """Where the part between the leading and the trailing zeros starts and stops."""
    if not len(sound) or (sound[0] and sound[-1]):
        return 0, len(sound)
    is_sounding = (sound != 0).tobytes()
    return max(0, is_sounding.find(1)), is_sounding.rfind(1) + 1


def _given(value: float | None, default: float) -> float:
    return default if value is None else value


def _slaney_filters(rate: float, n_fft: int, n_mels: int, fmin: float, fmax: float) -> np.ndarray:
    """Triangles of equal area, on a scale that is linear up to 15 mels at 1 kHz and logarithmic above."""
    per_mel = math.log(6.4) / 27
    low, high = (hz * 0.015 if hz < 1000 else 15 + math.log(hz / 1000) / per_mel for hz in (fmin, fmax))
    mels = np.linspace(low, high, n_mels + 2)
    edges = np.where(mels < 15, mels / 0.015, 1000 * np.exp((mels - 15) * per_mel))
    bins = np.fft.rfftfreq(n_fft, 1 / rate)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(bins, hz, [0, 2 / (hz[2] - hz[0]), 0]) for hz in corners])


def _htk_filters(rate: float, n_fft: int, n_mels: int, fmin: float, fmax: float) -> np.ndarray:
    """Triangles of height 1 on HTK's scale, with their corners rounded down to whole bins."""
    low, high = (2595 * np.log10(1 + hz / 700) for hz in (fmin, fmax))
    hertz = 700 * (10 ** (np.linspace(low, high, n_mels + 2) / 2595) - 1)
    edges = np.floor((n_fft + 1) * hertz / rate).astype(int)
    filters = np.zeros((n_mels, n_fft // 2 + 1))
    for row, start, peak, end in zip(filters, edges, edges[1:], edges[2:]):
        row[start:peak] = np.linspace(0, 1, peak - start, endpoint=False)
        row[peak:end] = np.linspace(1, 0, end - peak, endpoint=False)
    return filters


class LogMel(MelTransform):
    """Turns a waveform into a (frames, n_mels) spectrogram in decibels.

    It is librosa's `power_to_db(melspectrogram(...))`, transposed. Batches are padded with -100, which is silence.
    The arguments are those of `MFCC`.
    """

    def __init__(
        self,
        *,
        n_mels: int = 128,
        n_fft: int = 2048,
        hop_length: int = 512,
        win_length: int | None = None,
        window: WindowName = "hann",
        fmin: float = 0.0,
        fmax: float | None = None,
        sample_rate: float | None = None,
        field: Key | None = None,
    ) -> None:
        super().__init__("librosa", n_mels, n_fft, hop_length, win_length, window, fmin, fmax, 0, sample_rate, field)
        self._take_defaults()

    def _change(self, value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self._log_bands(value).astype(np.float32)


class MFCC(MelTransform):
    """Turns a waveform into (frames, n_mfcc) cepstral coefficients, as librosa or python_speech_features does.

    An argument of `None` takes the default of the library that `convention` names; both are given below, in order.

    Args:
        convention: Decides the framing, mel scale and logarithm as well as the defaults.
        n_mfcc: Coefficients: 20 or 13.
        n_mels: Mel bands: 128 or 26.
        n_fft: Length of the FFT: 2,048 or 512. It must not be shorter than a frame.
        hop_length: Samples from one frame to the next: 512, or those in 10 ms.
        win_length: Samples in a frame: `n_fft`, or those in 25 ms.
        window: `"hann"` or `"rectangular"`.
        fmin: The lowest frequency, in Hz.
        fmax: The highest. By default, half the sample rate.
        preemphasis: The share of each sample that is taken from the next: 0 or 0.97.
        lifter: The period of the weights that lift higher coefficients: 0 (none) or 22.
        sample_rate: In Hz, for a field that does not know its own. Nothing is resampled.
    """

    n_mfcc = Checked(optional_whole)
    lifter = Checked(optional(number), 0)

    def __init__(
        self,
        convention: Convention = "librosa",
        *,
        n_mfcc: int | None = None,
        n_mels: int | None = None,
        n_fft: int | None = None,
        hop_length: int | None = None,
        win_length: int | None = None,
        window: WindowName | None = None,
        fmin: float = 0.0,
        fmax: float | None = None,
        preemphasis: float | None = None,
        lifter: float | None = None,
        sample_rate: float | None = None,
        field: Key | None = None,
    ) -> None:
        super().__init__(
            convention, n_mels, n_fft, hop_length, win_length, window, fmin, fmax, preemphasis, sample_rate, field
        )
        self.n_mfcc, self.lifter = n_mfcc, lifter
        self._take_defaults()

    def _take_defaults(self) -> None:
        super()._take_defaults()
        self._n_mfcc = self.n_mfcc or min(20 if self._librosa else 13, self._n_mels)
        self._lifter = _given(self.lifter, 0 if self._librosa else 22)
        if self._n_mfcc > self._n_mels:
            raise ValueError(f"n_mfcc={self._n_mfcc} is more than n_mels={self._n_mels}, the bands that they sum up.")

    def _prepare(self, slot: Operand) -> Field:
        bands = super()._prepare(slot)
        cosines = require("scipy.fft", "audio").dct(np.eye(self._n_mels), norm="ortho")
        self._cosines = cosines[:, : self._n_mfcc].copy()
        if self._lifter:
            ranks = np.arange(self._n_mfcc) + (1 if self._librosa else 0)
            self._cosines *= 1 + self._lifter / 2 * np.sin(np.pi * ranks / self._lifter)
        return Field((bands.shape[0], self._n_mfcc), "float32", meta=bands.meta)

    def _change(self, value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        bands = self._log_bands(value)
        coefficients = (bands[:, : self._n_mels] @ self._cosines).astype(np.float32)
        if not self._librosa:
            coefficients[:, 0] = bands[:, -1]
        return coefficients
