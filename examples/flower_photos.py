"""Classifies photos. Training images are augmented and each batch is doubled by flipping; validation is left plain.

FOLDER holds <class>/<name>.jpg, in any size and most formats.
"""

import argparse
from pathlib import Path

import keras

import genloader as gl
from genloader.sources import ImageFolder
from genloader.transforms import AppendFlipped, ColorJitter, Normalize, RandomResizedCrop, RandomRotation, Resize


def make_loaders(folder):
    photos = ImageFolder(folder)
    parts = gl.split(photos, {"train": 0.8, "validation": 0.2}, stratify="label")
    augmented = parts["train"].pipe(
        RandomResizedCrop(64, scale=(0.4, 1), interpolation="area"),
        RandomRotation(20),
        ColorJitter(brightness=0.2, contrast=0.2, saturation=0.2),
        Normalize(0.5, 0.25),
    )
    plain = parts["validation"].pipe(Resize(64, crop_to_aspect_ratio=True, interpolation="area"), Normalize(0.5, 0.25))
    train = gl.Loader(augmented, batch_size=16, shuffle=True, batch_transforms=[AppendFlipped()])
    return train, gl.Loader(plain), photos.class_names


def main(folder, epochs):
    keras.utils.set_random_seed(0)
    train, validation, class_names = make_loaders(folder)
    model = keras.Sequential(
        [
            *(keras.layers.Conv2D(filters, 3, strides=2, activation="relu") for filters in (16, 32, 64)),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(len(class_names), activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(train, validation_data=validation, epochs=epochs, verbose=2)
    print(f"Accuracy on held-out photos: {history.history['val_accuracy'][-1]:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=30)
    main(**vars(parser.parse_args()))
