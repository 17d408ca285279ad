"""Times genloader's MFCC against the libraries that it matches, on the same recordings and settings.

    python benchmarks/mfcc.py FOLDER

FOLDER has WAV files of one sample rate, at any depth. They are decoded beforehand. Everything runs on one thread, as
in a worker; the two sides take turns, and the best of several passes counts. It fails if their results differ by
more than 1e-3, or if genloader is not twice as fast as librosa.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import librosa
import numpy as np
import python_speech_features
import soundfile
from threadpoolctl import threadpool_limits

import genloader as gl
from genloader.transforms import MFCC

Function = Callable[[np.ndarray], np.ndarray]

SPEECH_SETTINGS = {"n_mfcc": 13, "n_mels": 40, "n_fft": 256, "hop_length": 80, "win_length": 200}


def with_genloader(transform: MFCC, rate: int) -> Function:
    transform.output_signature(gl.Field((None,), "float32", meta={"sample_rate": rate}))
    return partial(transform.apply, rng=np.random.default_rng(0))


def cases(rate: int) -> dict[str, tuple[Function, Function]]:
    return {
        "librosa, defaults": (
            with_genloader(MFCC("librosa"), rate),
            lambda sound: librosa.feature.mfcc(y=sound, sr=rate).T,
        ),
        "librosa, speech settings": (
            with_genloader(MFCC("librosa", **SPEECH_SETTINGS), rate),
            lambda sound: librosa.feature.mfcc(y=sound, sr=rate, **SPEECH_SETTINGS).T,
        ),
        "python_speech_features": (
            with_genloader(MFCC("python_speech_features"), rate),
            lambda sound: python_speech_features.mfcc(sound, rate),
        ),
    }


def seconds_for(function: Function, sounds: tuple[np.ndarray, ...]) -> float:
    start = time.perf_counter()
    for sound in sounds:
        function(sound)
    return time.perf_counter() - start


def main() -> None:
    warnings.filterwarnings("ignore", "n_fft=.* is too large")  # librosa says so for every short recording
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--passes", type=int, default=5)
    arguments = parser.parse_args()
    recordings = [soundfile.read(path, dtype="float32") for path in sorted(arguments.folder.rglob("*.wav"))]
    if len({rate for _, rate in recordings}) != 1:
        parser.error(f"{arguments.folder} needs WAV files of one sample rate")
    sounds, (rate, *_) = zip(*recordings)
    print(f"{len(sounds)} recordings at {rate} Hz; recordings a second")
    print(f"{'':26}{'genloader':>10}{'library':>10}{'ratio':>8}{'largest difference':>20}")
    missed = []
    for name, (ours, theirs) in cases(rate).items():
        difference = max(np.abs(ours(sound) - theirs(sound)).max() for sound in sounds)  # warms both up as well
        with threadpool_limits(1):
            passes = [(seconds_for(ours, sounds), seconds_for(theirs, sounds)) for _ in range(arguments.passes)]
        our_speed, their_speed = len(sounds) / np.min(passes, axis=0)
        print(f"{name:26}{our_speed:10,.0f}{their_speed:10,.0f}{our_speed / their_speed:8.1f}{difference:20.1e}")
        if difference > 1e-3 or (name.startswith("librosa") and our_speed < 2 * their_speed):
            missed.append(name)
    if missed:
        raise SystemExit(f"Short of the target: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
