"""Sound files, as mono float32."""

import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from genloader.arguments import whole
from genloader.errors import brief
from genloader.extras import require
from genloader.sources.files import File, MemoryFile, bad_file, refuse_empty
from genloader.sources.folders.audio_files import joined_parts, plain_wav_layout, why_incomplete
from genloader.sources.folders.folder import FileFolder
from genloader.spec.field import Field

MAX_SAMPLES = 2**30  # of all channels together: three hours of stereo at 48 kHz

# Listed although libsndfile cannot decode them: an error is better than data left out unseen.
_UNDECODABLE_SUFFIXES = (".m4a", ".aac", ".wma")
AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", *_UNDECODABLE_SUFFIXES)

_MOST_PLAIN_SAMPLES = 2**24  # In a longer WAV file, libsndfile's slow start no longer matters.
_FIRST_READ_BYTES = 2**15  # A short clip then takes one read.
_UNKNOWN_FRAMES = 2**63 - 1  # what libsndfile reports for a file that states no length


class AudioFolder(FileFolder):
    """Sound files from a folder, as mono float32, labelled by subfolder.

    A sample is `(audio, label)`, or the audio alone if there are no subfolders. Audio has shape `(time,)` and is the
    mean of the channels. Later transforms learn the rate from the signature.

    Args:
        root: The folder.
        sample_rate: The rate in Hz to resample to. Without it, every header is read at once, and the rates must agree.
        class_names: The classes in the order of their labels; by default the sorted subfolders. `[]` gives no labels.
        ignore: Patterns of the files and folders to leave out, such as `["*.webm", "/_background_noise_"]`.
    """

    _suffixes = AUDIO_SUFFIXES
    _unread_suffixes = (
        *(".3gp", ".ac3", ".aifc", ".amr", ".ape", ".au", ".caf", ".gsm", ".mka", ".mp2", ".mp4", ".pcm", ".snd"),
        *(".sph", ".w64", ".wave", ".webm", ".wv"),
    )

    def __init__(
        self,
        root: str | Path,
        sample_rate: int | None = None,
        *,
        class_names: Sequence[str | int] | None = None,
        ignore: Sequence[str] | None = None,
    ) -> None:
        super().__init__(root, class_names, ignore)
        self.sample_rate = chosen_rate(sample_rate, (item.path for item in self._walk()))
        self._declare(audio_field(self.sample_rate))

    def _read(self, path: Path) -> np.ndarray:
        return read_audio(path, self.sample_rate)


def audio_field(sample_rate: int) -> Field:
    return Field((None,), "float32", meta={"sample_rate": sample_rate})


def chosen_rate(sample_rate: int | None, paths: Iterable[Path]) -> int:
    """The given rate, or else the one that the files share. A file that cannot be opened fails later, as its item."""
    require("soundfile", "audio")
    if sample_rate is not None:
        return whole("sample_rate", sample_rate)
    examples: dict[int, Path] = {}
    first_error = None
    for path in paths:
        try:
            examples.setdefault(rate_of(path), path)
        except (OSError, ValueError) as error:
            first_error = first_error or error
        if len(examples) > 1:
            both = " and ".join(f"{brief(path)} is at {rate} Hz" for rate, path in examples.items())
            raise ValueError(f"The sample rates differ: {both}. Pass sample_rate= to resample them all.")
    if not examples:
        raise first_error or ValueError("There is no sound file to take the rate from. Pass sample_rate=.")
    return next(iter(examples))


def rate_of(path: File) -> int:
    try:
        sound = _open(path, None)
    except ValueError:  # libsndfile refuses some joined files whose parts it can open.
        if not (parts := joined_parts(path)):
            raise
        sound = _open(path, parts[0])
    with sound:
        return sound.samplerate


def read_audio(path: Path, sample_rate: int) -> np.ndarray:
    if plain := _read_plain_wav(path, sample_rate):
        return _mono(*plain, sample_rate)
    return decode_audio(path, sample_rate)


def decode_audio(path: File, sample_rate: int) -> np.ndarray:
    if not (parts := joined_parts(path)):
        return _mono(*_read_with_libsndfile(path, None, sample_rate, 0), sample_rate)
    sounds, samples = [], 0
    for part in parts:
        channels, rate = _read_with_libsndfile(path, part, sample_rate, samples)
        sounds.append(_mono(channels, rate, sample_rate))
        samples += max(channels.size, len(sounds[-1]))
    return np.concatenate(sounds)


def _mono(channels: np.ndarray, rate: int, sample_rate: int) -> np.ndarray:
    mono = channels[:, 0] if channels.shape[1] == 1 else channels.mean(axis=1)
    return mono if rate == sample_rate else require("soxr", "audio").resample(mono, rate, sample_rate)


def _read_plain_wav(path: Path, sample_rate: int) -> tuple[np.ndarray, int] | None:
    """The channels and the rate of a whole, short 16-bit WAV, in a fraction of libsndfile's time, or else None."""
    if not os.fspath(path).lower().endswith(".wav"):
        return None
    with open(path, "rb", buffering=0) as file:
        data, size = file.read(_FIRST_READ_BYTES), os.fstat(file.fileno()).st_size
        if not (layout := plain_wav_layout(data, size)):
            return None
        start, frames, channels, rate = layout
        if frames * max(channels, sample_rate / rate) > _MOST_PLAIN_SAMPLES:
            return None
        if len(data) < size:
            file.seek(0)
            data = file.read()
    if len(data) != size:
        return None
    sound = np.frombuffer(data, "<i2", frames * channels, start).astype(np.float32)
    sound *= 2**-15
    return sound.reshape(frames, channels), rate


def _read_with_libsndfile(
    path: File, part: bytes | None, sample_rate: int, samples_before: int
) -> tuple[np.ndarray, int]:
    """The channels and the rate of the file, or of one part of it. `samples_before` counts those of earlier parts."""
    with _open(path, part) as sound, path.open("rb") if part is None else io.BytesIO(part) as file:
        if sound.frames == _UNKNOWN_FRAMES:
            raise bad_file(path, "the file is truncated, or was written as a stream and lacks its length. Re-encode it")
        if samples_before + sound.frames * max(sound.channels, sample_rate / sound.samplerate) > MAX_SAMPLES:
            length = "joined parts" if part else f"{sound.frames / sound.samplerate / 3600:,.1f} hours"
            raise bad_file(path, f"its {length} are over the limit of {MAX_SAMPLES:,} samples. Cut it up")
        try:
            # In one piece, as soundfile seeks between reads, which upsets the MP3 decoder.
            channels = sound.read(sound.frames, dtype="float32", always_2d=True)
        except RuntimeError as error:
            raise bad_file(path, f"the file is truncated or damaged ({str(error).rstrip('.')})") from None
        if cause := why_incomplete(file, sound, len(channels)):
            raise bad_file(path, cause)
        return channels, sound.samplerate


def _open(path: File, part: bytes | None) -> Any:
    soundfile = require("soundfile", "audio")
    if isinstance(path, MemoryFile):
        file: Any = io.BytesIO(part or path.read_bytes())
    else:
        refuse_empty(path)
        file = io.BytesIO(part) if part else os.fsencode(path) if os.name == "posix" else path
    try:
        sound = soundfile.SoundFile(file)
    except soundfile.LibsndfileError as error:
        if path.suffix.lower() in _UNDECODABLE_SUFFIXES:
            raise bad_file(path, f"{path.suffix} files cannot be decoded. Convert them to WAV or FLAC") from None
        reason = error.error_string.rstrip(".")
        raise bad_file(path, f"it is truncated or damaged, or not WAV, FLAC, Ogg, MP3 or AIFF ({reason})") from None
    if not (sound.frames or part):
        sound.close()
        raise bad_file(path, "the file is empty or truncated: it has a header, but no samples")
    return sound
