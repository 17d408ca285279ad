"""Trains a small transformer to predict the next character of Python's own help texts, packed into full rows."""

import argparse
from pydoc_data.topics import topics

import numpy as np

import genloader as gl
from genloader.sources import Arrays

ROW, WIDTH, CHARACTERS = 64, 64, 128
INPUTS = "characters", "segment_ids", "positions"
STEPS, ROW_OF_STEPS = gl.Field((None,), "int32"), gl.Field((ROW,), "int32")


def paragraphs():
    """Each once: topics share some, which would then be on both sides of the split."""
    found = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    return sorted({paragraph for paragraph in found if len(paragraph) > 20})


def encode(paragraph):
    codes = np.frombuffer(f"\n{paragraph}\n".encode("ascii", "replace"), "uint8")
    return {"characters": codes[:-1], "next": codes[1:]}


def for_keras(batch):
    return {name: batch[name] for name in INPUTS}, batch["next"], batch["segment_ids"] > 0


def make_loaders():
    source = Arrays(paragraphs()).pipe(gl.Map(encode, {"characters": STEPS, "next": STEPS}))
    parts = gl.split(source, {"train": 0.9, "validation": 0.1})
    signature = dict.fromkeys(INPUTS, ROW_OF_STEPS), ROW_OF_STEPS, gl.Field((ROW,), "float32")
    options = {"pack": ROW, "pack_split": True, "batch_transforms": [gl.Map(for_keras, signature)]}
    return gl.Loader(parts["train"], 16, shuffle=True, **options), gl.Loader(parts["validation"], **options)


def make_model():
    import keras
    from keras import layers

    inputs = {name: keras.Input((ROW,), dtype="int32", name=name) for name in INPUTS}
    ids = inputs["segment_ids"]
    same_paragraph = keras.ops.equal(ids[:, :, None], ids[:, None, :])
    x = layers.Embedding(CHARACTERS, WIDTH)(inputs["characters"]) + layers.Embedding(ROW, WIDTH)(inputs["positions"])
    for _ in range(2):
        y = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(2, WIDTH // 2)(y, y, attention_mask=same_paragraph, use_causal_mask=True)
        x += layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "relu")(layers.LayerNormalization()(x)))
    model = keras.Model(inputs, layers.Dense(CHARACTERS, "softmax")(layers.LayerNormalization()(x)))
    loss = "sparse_categorical_crossentropy"
    model.compile(keras.optimizers.Adam(0.003), loss, weighted_metrics=[loss])  # the metric leaves out the padding
    return model


def counts(loader):
    batches = loader.as_numpy_iterator()
    return sum(np.bincount(targets.ravel(), weights.ravel(), CHARACTERS) for _, targets, weights in batches)


def main(epochs):
    import keras

    keras.utils.set_random_seed(0)
    train, validation = make_loaders()
    history = gl.fit(make_model(), train, validation_data=validation, epochs=epochs, verbose=2)

    seen = counts(train) + 1
    bits = history.history["val_sparse_categorical_crossentropy"][-1] / np.log(2)
    baseline = np.average(-np.log2(seen / seen.sum()), weights=counts(validation))
    print(f"Bits for each character of held-out paragraphs: {bits:.3f}")
    print(f"Baseline, the characters' frequencies: {baseline:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=6)
    main(**vars(parser.parse_args()))
