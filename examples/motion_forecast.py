"""Forecasts how a phone will turn and accelerate a tenth of a second ahead, for people not trained on.

FOLDER holds <activity>/<person>.csv: recordings at 50 Hz, with the columns rotationRate.x to userAcceleration.z.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

import genloader as gl
from genloader.sources import SignalFolder
from genloader.transforms import Normalize, Window

CHANNELS = [f"{sensor}.{axis}" for sensor in ("rotationRate", "userAcceleration") for axis in "xyz"]
PAST, AHEAD = 96, 5  # in rows


def turn(window, target, rng):
    """People carry a phone at other angles, and move more or less briskly."""
    matrix = Rotation.from_rotvec(rng.normal(0, 0.5, 3)).as_matrix() * rng.uniform(0.7, 1.6)
    return tuple((part.reshape(-1, 3) @ matrix).reshape(part.shape) for part in (window, target))


def make_loaders(folder):
    recordings = SignalFolder(folder, CHANNELS, class_names=[])
    parts = gl.split(recordings, {"train": 0.7, "validation": 0.3}, group=lambda item: item.path.stem)
    # Nothing is learnt from the held-out people, not even each sensor's scale.
    rows = np.concatenate(list(gl.Batches(parts["train"], batch_size=None)))
    scale = rows.reshape(-1, 2, 3).std(axis=(0, 2)).repeat(3)
    train, validation = (part.pipe(Normalize(0, scale), Window(PAST, 1, horizon=AHEAD)) for part in parts.values())
    return gl.Loader(train.pipe(gl.Map(turn)), 64, shuffle=True, shuffle_buffer=len(rows)), gl.Loader(validation, 256)


def main(folder, epochs):
    import keras

    keras.utils.set_random_seed(0)
    train, validation = make_loaders(folder)
    model = keras.Sequential(
        [
            keras.layers.Conv1D(64, 6, strides=2, activation="relu"),
            keras.layers.Conv1D(64, 4, strides=2, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(len(CHANNELS)),
        ]
    )
    model.compile("adam", "mae")
    history = gl.fit(model, train, validation_data=validation, epochs=epochs, verbose=2)

    windows, targets = map(np.concatenate, zip(*validation.as_numpy_iterator()))
    print(f"Mean error on held-out people, in standard deviations: {history.history['val_loss'][-1]:.3f}")
    print(f"Baseline, the last value: {np.abs(targets - windows[:, -1]).mean():.3f}")
    print(f"Baseline, the window's mean: {np.abs(targets - windows.mean(axis=1)).mean():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=12)
    main(**vars(parser.parse_args()))
