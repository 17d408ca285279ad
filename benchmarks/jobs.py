"""Typical jobs as plain functions that know no loader, and the made-up data that they read."""

import dataclasses
import functools
import itertools
import re
import zlib
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import scipy.fft
import soundfile

cv2.setNumThreads(1)  # every loader already keeps each core busy

RATE, CLIPS, PHOTOS, ROWS = 8000, 1200, 48, 4096
BASES = np.frombuffer(b"ACGT", np.uint8)


def write_clips(folder: Path, count: int = CLIPS) -> None:
    """Noisy tones of 0.3 to 1 s."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    for number in range(count):
        time = np.arange(rng.integers(RATE * 3 // 10, RATE)) / RATE
        tone = np.sin(2 * np.pi * rng.uniform(100, 2000) * time)
        soundfile.write(folder / f"{number}.wav", 0.5 * tone + rng.normal(0, 0.05, len(time)), RATE)


def write_data(folder: Path) -> None:
    rng = np.random.default_rng(0)
    write_clips(folder / "clips")
    for number in range(PHOTOS):
        shapes = cv2.resize(rng.uniform(30, 225, (12, 16, 3)), (500, 375), interpolation=cv2.INTER_CUBIC)
        grain = rng.normal(0, 5, shapes.shape)
        cv2.imwrite(str(folder / f"{number}.jpg"), np.clip(shapes + grain, 0, 255).astype(np.uint8))
    np.save(folder / "signal.npy", rng.normal(size=(ROWS + 128, 6)))
    np.save(folder / "reads.npy", rng.choice(BASES, (ROWS, 250)))
    np.save(folder / "volume.npy", rng.random((160, 160, 160), np.float32))
    words = ["".join(rng.choice(list("etaoinshr"), rng.integers(2, 9))) for _ in range(2000)]
    lines = (" ".join(words[k] for k in rng.integers(len(words), size=200)).title() for _ in range(ROWS))
    (folder / "text.txt").write_text("\n".join(lines))


@functools.cache
def loaded(folder: Path, name: str) -> np.ndarray | list[str]:
    """Read once in each process, so that no loader pays for sending the data to its workers."""
    return np.load(folder / name) if name.endswith(".npy") else (folder / name).read_text().splitlines()


def read_second(path: Path) -> np.ndarray:
    audio = soundfile.read(path, frames=RATE)[0]
    return np.pad(audio, (0, RATE - len(audio)))


def power_spectra(audio: np.ndarray) -> np.ndarray:
    frames = np.lib.stride_tricks.sliding_window_view(audio, 200)[::80]
    return np.abs(np.fft.rfft(frames * np.hanning(200), 512)) ** 2


@functools.cache
def mel_filters() -> np.ndarray:
    mels = np.log1p(np.fft.rfftfreq(512, 1 / RATE) / 700)
    peaks, step = np.linspace(0, mels[-1], 28, retstep=True)
    return np.maximum(0, 1 - np.abs(mels[:, None] - peaks[1:-1]) / step)


def log_mels(spectra: np.ndarray) -> np.ndarray:
    return np.log(spectra @ mel_filters() + 1e-10)


def cepstra(mels: np.ndarray) -> np.ndarray:
    return scipy.fft.dct(mels, norm="ortho")[:, :13].astype(np.float32)


def mfcc_of(path: Path) -> np.ndarray:
    return cepstra(log_mels(power_spectra(read_second(path))))


def clip_path(folder: Path, index: int) -> Path:
    return folder / f"clips/{index % CLIPS}.wav"


def mfcc(folder: Path, index: int, rng: np.random.Generator) -> np.ndarray:
    """A WAV file to 13 coefficients a frame."""
    return mfcc_of(clip_path(folder, index))


def images(folder: Path, index: int, rng: np.random.Generator) -> np.ndarray:
    """A JPEG file, turned, zoomed and brightened at random: heavy work and large batches."""
    photo = np.asarray(cv2.imread(str(folder / f"{index % PHOTOS}.jpg")))
    warp = cv2.getRotationMatrix2D((250, 187), rng.uniform(-15, 15), rng.uniform(0.7, 1))
    warp[:, 2] -= 250 - 112, 187 - 112
    return cv2.warpAffine(photo, warp, (224, 224)) * np.float32(rng.uniform(0.8, 1.2) / 255)


def features(folder: Path, index: int, rng: np.random.Generator) -> np.ndarray:
    """Statistics of a window of six channels: many small NumPy calls, which hold the GIL."""
    window = np.asarray(loaded(folder, "signal.npy")[index % ROWS :][:128])
    crossings = np.diff(np.signbit(window), axis=0).mean(0)
    pitch = np.abs(np.fft.rfft(window, axis=0)).argmax(0)
    return np.array([window.mean(0), window.std(0), np.median(window, 0), crossings, pitch], np.float32)


def one_hot_of(read: np.ndarray) -> np.ndarray:
    return np.equal.outer(read, BASES).astype(np.float32)


def onehot(folder: Path, index: int, rng: np.random.Generator) -> np.ndarray:
    """250 bases in a few microseconds, which lays bare a loader's own cost."""
    return one_hot_of(np.asarray(loaded(folder, "reads.npy")[index % ROWS]))


def text(folder: Path, index: int, rng: np.random.Generator) -> np.ndarray:
    """A line to hashed word pairs, in pure Python."""
    words = re.findall(r"\w+", str(loaded(folder, "text.txt")[index % ROWS]).lower())
    return np.array([zlib.crc32(f"{a} {b}".encode()) % 50_000 for a, b in itertools.pairwise(words)], np.int32)


def patches(folder: Path, index: int, rng: np.random.Generator) -> np.ndarray:
    """A random cube out of one volume, standardised."""
    z, y, x = rng.integers(160 - 48, size=3)
    cube = np.asarray(loaded(folder, "volume.npy"))[z : z + 48, y : y + 48, x : x + 48]
    return (cube - cube.mean()) / cube.std()


@dataclasses.dataclass(frozen=True)
class Job:
    """Calling it gives a sample and its index, by which to check that each sample arrives once."""

    function: Callable[[Path, int, np.random.Generator], np.ndarray]
    shape: tuple[int, ...]
    dtype: str
    batch_size: int
    batches: int  # in an epoch
    folder: Path = Path()

    def __call__(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, np.int64]:
        return self.function(self.folder, index, rng), np.int64(index)

    @property
    def size(self) -> int:
        return self.batches * self.batch_size

    def at(self, folder: Path, scale: float) -> "Job":
        return dataclasses.replace(self, folder=folder, batches=max(1, round(self.batches * scale)))


JOBS = {
    "mfcc": Job(mfcc, (98, 13), "float32", batch_size=64, batches=24),
    "images": Job(images, (224, 224, 3), "float32", batch_size=32, batches=14),
    "features": Job(features, (5, 6), "float32", batch_size=64, batches=48),
    "onehot": Job(onehot, (250, 4), "float32", batch_size=128, batches=128),
    "text": Job(text, (199,), "int32", batch_size=64, batches=48),
    "patches": Job(patches, (48, 48, 48), "float32", batch_size=8, batches=128),
}
