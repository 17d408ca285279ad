"""Segments 3-D scans with a small network that trains on patches, and scores it on whole held-out scans.

FOLDER holds images/ and masks/ with NIfTI files, in which 1 marks what is to be found. With --generate, noisy scans of
balls among rods are written there first, in several orientations and spacings.
"""

import argparse
from pathlib import Path

import nibabel
import numpy as np

import genloader as gl
from genloader import transforms as T
from genloader.sources import VolumeFolder

PATCH, SPACING_MM = (16, 16, 16), 2


def generate(folder, scans=40):
    """The rods are as bright as the balls, so that no threshold tells them apart."""
    rng = np.random.default_rng(0)
    for number in range(scans):
        spacing = np.array([1.5, 1.5, rng.uniform(2, 3)])
        places = np.moveaxis(np.indices((64 // spacing).astype(int)), 0, -1) * spacing
        balls = [np.linalg.norm(places - rng.uniform(10, 54, 3), axis=-1) < rng.uniform(6, 9) for _ in range(2)]
        rods = [np.linalg.norm(np.delete(places - rng.uniform(0, 64, 3), n % 3, -1), axis=-1) < 2.5 for n in range(6)]
        scan = np.any(balls + rods, axis=0) + rng.normal(0, 0.5, places.shape[:3])
        affine = np.diag([*spacing * rng.choice([-1, 1], 3), 1])
        for name, values in ("images", scan.astype("float32")), ("masks", np.any(balls, axis=0).astype("uint8")):
            (folder / name).mkdir(parents=True, exist_ok=True)
            nibabel.Nifti1Image(values, affine).to_filename(folder / name / f"{number}.nii.gz")


def make_sources(folder):
    scans = VolumeFolder(folder / "images", folder / "masks", spacing=SPACING_MM)
    parts = gl.split(scans, {"train": 0.8, "validation": 0.2})
    patches = parts["train"].pipe(T.RandomCrop(PATCH, foreground=0.6), T.RandomFlip("depth"), T.RandomRot90())
    return patches, parts["validation"]


def dice_score(guesses, truths):
    """Twice the voxels that both mark, over the sum of those that each marks."""
    return np.mean([2 * (guess & truth).sum() / (guess.sum() + truth.sum()) for guess, truth in zip(guesses, truths)])


def make_model(channels, steps):
    import keras

    x = patch = keras.Input((*PATCH, channels))
    for _ in range(3):
        x = keras.layers.Conv3D(8, 3, padding="same", use_bias=False)(x)
        x = keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.8)(x))
    model = keras.Model(patch, keras.layers.Dense(2, "softmax")(x))
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, steps))
    model.compile(optimizer, "sparse_categorical_crossentropy")
    return model


def main(folder, epochs, seed):
    import keras

    keras.utils.set_random_seed(seed)
    patches, validation = make_sources(folder)
    loader = gl.Loader(patches, batch_size=4, shuffle=True)
    model = make_model(patches.signature[0].shape[-1], steps=epochs * len(loader))
    model.fit(loader, epochs=epochs, verbose=2)

    tiles = gl.Batches(validation.pipe(T.Tiles(PATCH, overlap=(4, 4, 4))))
    guesses = [chances.argmax(axis=-1) == 1 for _, chances in gl.predict(model, tiles, combine="stitch")]
    scans, truths = zip(*((scan[..., 0], mask == 1) for scan, mask in gl.Batches(validation, batch_size=None)))
    thresholds = np.quantile(scans[0], [0.5, 0.8, 0.9, 0.95, 0.98, 0.99])
    baseline = max(dice_score([scan > threshold for scan in scans], truths) for threshold in thresholds)
    print(f"Dice score on held-out scans: {dice_score(guesses, truths):.3f}")
    print(f"Baseline, the best of six thresholds: {baseline:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--generate", action="store_true")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0, help="of the model's first weights")
    options = parser.parse_args()
    if options.generate:
        generate(options.folder)
    main(options.folder, options.epochs, options.seed)
