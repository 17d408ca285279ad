"""Tells activities apart by SciPy features of windows of motion signals, and tests on people not trained on.

FOLDER holds <activity>/<person>.csv: recordings at 50 Hz, with a column for each channel.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import signal

import genloader as gl
from genloader.sources import SignalFolder
from genloader.transforms import Features, Window


def band_powers(window):
    """The log power of each channel below 1.5 Hz, up to 3 Hz, up to 6 Hz, and above."""
    hertz, power = signal.periodogram(window, fs=50, window="hann", axis=0)
    return np.log(np.add.reduceat(power, np.searchsorted(hertz, [0, 1.5, 3, 6])) + 1e-9)


def person(item):
    return item.path.stem


def make_loaders(folder):
    features = Features(["std", "iqr", "skew", "kurtosis", band_powers])
    source = SignalFolder(folder).pipe(Window(128, shift=32), features)
    parts = gl.split(source, {"train": 0.7, "validation": 0.3}, group=person)
    return gl.Loader(parts["train"], shuffle=True), gl.Loader(parts["validation"]), source.class_names


def main(folder, epochs):
    import keras  # here, so that workers that import this file for its functions stay small

    keras.utils.set_random_seed(0)
    train, validation, class_names = make_loaders(folder)
    model = keras.Sequential(
        [
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(len(class_names), activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(train, validation_data=validation, epochs=epochs, verbose=2)
    print(f"Accuracy on held-out people: {history.history['val_accuracy'][-1]:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    main(**vars(parser.parse_args()))
