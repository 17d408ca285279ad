"""Finds splice junctions in DNA, with a one-hot encoder of your own as a step of the pipe.

FOLDER holds splice_junctions.csv, with the columns `label` and `sequence`, and 60 bases to a sequence.
"""

import argparse
from pathlib import Path

import numpy as np

import genloader as gl
from genloader.sources import Sequences

# The letters that stand for several bases, from IUPAC's code.
AMBIGUOUS = {"R": "AG", "Y": "CT", "S": "CG", "W": "AT", "K": "GT", "M": "AC"}
AMBIGUOUS |= {"B": "CGT", "D": "AGT", "H": "ACT", "V": "ACG", "N": "ACGT"}


@gl.register("encode_bases")
class EncodeBases(gl.Transform):
    """One-hot rows in the order ACGT. An ambiguous letter is shared among the bases that it stands for."""

    def __init__(self, length: int):
        self.length = length
        meanings = {base: base for base in "ACGT"} | AMBIGUOUS
        self.rows = {letter: [bases.count(b) / len(bases) for b in "ACGT"] for letter, bases in meanings.items()}

    def output_signature(self, signature):
        _, label = signature
        return gl.Field((self.length, 4), "float32", meta={"kind": "one_hot", "categories": list("ACGT")}), label

    def apply(self, sample, rng):
        sequence, label = sample
        return np.array([self.rows[letter] for letter in sequence.upper()], "float32"), label


def make_loaders(folder):
    source = Sequences(folder / "splice_junctions.csv").pipe(EncodeBases(60))
    parts = gl.split(source, {"train": 0.8, "validation": 0.2}, group="sequence")  # repeats stay on one side
    return gl.Loader(parts["train"], shuffle=True), gl.Loader(parts["validation"]), source.class_names


def main(folder, epochs):
    import keras  # here, so that workers that import this file for its class stay small

    keras.utils.set_random_seed(0)
    train, validation, class_names = make_loaders(folder)
    model = keras.Sequential(
        [
            keras.layers.Conv1D(32, 5, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.5),
            keras.layers.Dense(len(class_names), activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(train, validation_data=validation, epochs=epochs, verbose=2)
    print(f"Accuracy on held-out sequences: {history.history['val_accuracy'][-1]:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=6)
    main(**vars(parser.parse_args()))
