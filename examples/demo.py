"""Trains on scikit-learn's bundled handwritten digits, which OpenCV augments in worker processes."""

import argparse

import cv2
import keras
import numpy as np
from sklearn.datasets import load_digits

import genloader as gl

SIZE = 16


class Digits(gl.Source):
    """The 8x8 digits, enlarged."""

    signature = gl.Field((SIZE, SIZE, 1), "float32"), gl.Field((), "int64")

    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def items(self):
        return range(len(self.labels))

    def sample(self, item, rng):
        return cv2.resize(self.images[item], (SIZE, SIZE))[..., None], self.labels[item]


def wobble(image, label, rng):
    """Turns, scales and shifts an image a little, differently in each epoch."""
    centre = (SIZE - 1) / 2
    matrix = cv2.getRotationMatrix2D((centre, centre), rng.uniform(-12, 12), rng.uniform(0.9, 1.1))
    matrix[:, 2] += rng.uniform(-1, 1, size=2)
    return np.atleast_3d(cv2.warpAffine(image, matrix, (SIZE, SIZE))), label


def main(epochs):
    keras.utils.set_random_seed(0)
    digits = load_digits()
    parts = gl.split(Digits(digits.images / 16, digits.target), {"train": 0.8, "validation": 0.2})
    train = gl.Loader(parts["train"].pipe(gl.Map(wobble)), batch_size=32, shuffle=True)
    validation = gl.Loader(parts["validation"], batch_size=128)
    model = keras.Sequential(
        [
            keras.layers.Conv2D(16, 3, activation="relu"),
            keras.layers.Conv2D(32, 3, strides=2, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(train, validation_data=validation, epochs=epochs, verbose=2)
    print(train.stats())
    print(f"Accuracy on held-out digits: {history.history['val_accuracy'][-1]:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    main(**vars(parser.parse_args()))
