"""Classifies videos by their motion with a small 3-D network, and scores it on held-out videos.

FOLDER has a subfolder of videos for each class. With --generate, videos of a moving disc are written there first.
"""

import argparse
from pathlib import Path

import av
import cv2
import numpy as np

import genloader as gl
from genloader import transforms as T
from genloader.sources import VideoFolder

FRAMES, FPS, SIZE = 6, 8, 32
MOVES = {"rising": (0, -1), "falling": (0, 1), "sideways": (1, 0)}  # No single frame tells them apart.


def generate(folder, videos=120):
    rng = np.random.default_rng(0)
    for number in range(videos):
        name = list(MOVES)[number % len(MOVES)]
        (folder / name).mkdir(parents=True, exist_ok=True)
        scene = cv2.resize(rng.integers(0, 110, (6, 6, 3), "uint8"), (64, 64))
        start, colour = rng.uniform(0, 64, 2), rng.integers(150, 256, 3).tolist()
        step = np.multiply(MOVES[name], rng.uniform(1, 2))
        with av.open(str(folder / name / f"{number}.mp4"), "w") as file:
            stream = file.add_stream("libx264", 16, {"preset": "veryfast"}, width=64, height=64)
            for frame in range(32):
                centre = ((start + frame * step) % 64).astype(int).tolist()
                file.mux(stream.encode(av.VideoFrame.from_ndarray(cv2.circle(scene.copy(), centre, 9, colour, -1))))
            file.mux(stream.encode())


def make_loaders(folder):
    """A split goes by the files' names, so both sources are cut alike."""
    shares, fit = {"train": 0.75, "validation": 0.25}, T.Resize(SIZE)
    train = gl.split(VideoFolder(folder, FRAMES, fps=FPS), shares, stratify="label")["train"]
    validation = gl.split(VideoFolder(folder, FRAMES, fps=FPS, clips=3), shares, stratify="label")["validation"]
    augmented = train.pipe(fit, T.RandomCrop(SIZE, padding=2), T.RandomFlip(), T.Normalize())
    return gl.Loader(augmented, 8, shuffle=True), gl.Loader(validation.pipe(fit, T.Normalize()))


def make_model(classes, steps):
    import keras

    x = clip = keras.Input((FRAMES, SIZE, SIZE, 3))
    for filters in 16, 32:
        x = keras.layers.Conv3D(filters, (3, 5, 5), (1, 2, 2), use_bias=False)(x)
        x = keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.8)(x))
    model = keras.Model(clip, keras.layers.Dense(classes, "softmax")(keras.layers.GlobalAveragePooling3D()(x)))
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, steps))
    model.compile(optimizer, "sparse_categorical_crossentropy")
    return model


def main(folder, epochs, seed):
    import keras

    keras.utils.set_random_seed(seed)
    train, validation = make_loaders(folder)
    model = make_model(len(train.class_names), steps=epochs * len(train))
    model.fit(train, epochs=epochs, verbose=2)

    results = [(item.label, chances.argmax()) for item, chances in gl.predict(model, validation, combine="mean")]
    labels, guesses = np.transpose(results)
    commonest = np.bincount([item.label for item in train.source.items()]).argmax()
    print(f"Share of held-out videos that are right: {np.mean(guesses == labels):.3f}")
    print(f"Baseline, always the commonest class: {np.mean(labels == commonest):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--generate", action="store_true")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="of the model's first weights")
    options = parser.parse_args()
    if options.generate:
        generate(options.folder)
    main(options.folder, options.epochs, options.seed)
