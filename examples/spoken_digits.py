"""Recognises spoken digits from MFCCs that plain NumPy code computes in worker processes.

FOLDER holds <digit>/<name>.wav: mono, 16-bit recordings at 8 kHz.
"""

import argparse
import wave
from pathlib import Path

import numpy as np

import genloader as gl
from genloader.sources import AudioFolder
from genloader.transforms import MFCC

RATE, FRAME, HOP, BANDS, COEFFICIENTS = 8000, 256, 80, 26, 13


@gl.register("spoken_digits")
class SpokenDigits(gl.Source):
    """The MFCCs of each recording, and its digit."""

    signature = gl.Field((None, COEFFICIENTS), "float32"), gl.Field((), "int64")

    def __init__(self, root: Path):
        self.root = root

    def items(self):
        return sorted(self.root.glob("[0-9]/[!.]*.wav"))

    def setup(self):
        mels = np.linspace(0, np.log1p(RATE / 2 / 700), BANDS + 2)
        edges, hertz = 700 * np.expm1(mels), np.fft.rfftfreq(FRAME, 1 / RATE)
        self.filters = np.array([np.interp(hertz, edges[n : n + 3], [0, 1, 0]) for n in range(BANDS)]).T
        self.cosines = np.cos(np.pi / BANDS * np.outer(np.arange(BANDS) + 0.5, np.arange(COEFFICIENTS)))

    def sample(self, item, rng):
        with wave.open(str(item)) as file:
            if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, RATE):
                raise ValueError("expected mono, 16-bit sound at 8 kHz; --built-in reads any")
            sound = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
        frames = np.lib.stride_tricks.sliding_window_view(np.pad(sound, FRAME // 2), FRAME)[::HOP]
        power = np.abs(np.fft.rfft(frames * np.hanning(FRAME))) ** 2
        return np.log(power @ self.filters + 1e-8) @ self.cosines, int(item.parent.name)


def make_loaders(folder, built_in=False):
    source = AudioFolder(folder, RATE).pipe(MFCC("python_speech_features")) if built_in else SpokenDigits(folder)
    parts = gl.split(source, {"train": 0.8, "validation": 0.2})
    return gl.Loader(parts["train"], shuffle=True), gl.Loader(parts["validation"])


def main(folder, epochs, built_in):
    import keras  # here, so that workers that import this file for its class stay small

    keras.utils.set_random_seed(0)
    train, validation = make_loaders(folder, built_in)
    model = keras.Sequential(
        [
            keras.Input((None, COEFFICIENTS)),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.Conv1D(64, 5, strides=2, padding="same", activation="relu"),
            keras.layers.Conv1D(64, 5, padding="same", activation="relu"),
            keras.layers.GlobalMaxPooling1D(),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(train, validation_data=validation, epochs=epochs, verbose=2)
    print(f"Accuracy on held-out recordings: {history.history['val_accuracy'][-1]:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--built-in", action="store_true", help="use genloader's AudioFolder and MFCC instead")
    main(**vars(parser.parse_args()))
