"""Trains on a table with categories and gaps, saves the model with its preprocessor, and predicts without the table.

`train TABLE FOLDER` reads a Parquet file with the columns age, visits, city, plan and left, of which the last is the
label. With --generate, it first writes such a file. `predict FOLDER` reads rows as JSON lines from standard input.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

import genloader as gl
from genloader.sources import Parquet
from genloader.transforms import Lookup, Normalize

CATEGORIES = "city", "plan"


def generate(path, rows=4000):
    """Young people on the basic plan leave more often, and so do those who seldom visit."""
    import pyarrow as pa
    import pyarrow.parquet

    rng = np.random.default_rng(0)
    age, visits, plan = rng.uniform(18, 80, rows), rng.poisson(6, rows), rng.choice(["basic", "plus", "pro"], rows)
    left = 3.0 * (plan == "basic") - (age - 45) / 8 - (visits - 6) / 2 + rng.logistic(size=rows) > 3
    city = rng.choice(["Oslo", "Rome", "Lima", "Pune"], rows)
    age, city = (pa.array(column, mask=rng.random(rows) < 0.05) for column in (age, city))
    pyarrow.parquet.write_table(
        pa.table({"age": age, "visits": visits, "city": city, "plan": plan, "left": left}), path
    )


def mark_gaps(numbers):
    """A gap becomes the mean, which is 0 by now, and the model is told where the gaps were."""
    return np.concatenate([np.nan_to_num(numbers), np.isnan(numbers)])


def make_sources(table):
    inputs = {"numbers": ["age", "visits"], **{name: name for name in CATEGORIES}}
    rows = Parquet(table, [inputs, "left"], missing={"age": np.nan, "city": ""})
    train, test = gl.split(rows, {"train": 0.8, "test": 0.2}, stratify="left").values()
    lookups = [Lookup.adapt(train, name) for name in CATEGORIES]
    steps = Normalize.adapt(train, "numbers"), gl.Map(mark_gaps, gl.Field((4,), "float32"), field="numbers"), *lookups
    return train.pipe(*steps), test.pipe(*steps), lookups


def train(table, folder, epochs):
    import keras

    keras.utils.set_random_seed(0)
    train, test, lookups = make_sources(table)
    inputs = {"numbers": keras.Input((4,), name="numbers")}
    inputs |= {name: keras.Input((), dtype="int64", name=name) for name in CATEGORIES}
    embedded = [keras.layers.Embedding(step.size, 4)(inputs[step.field]) for step in lookups]
    hidden = keras.layers.Dense(32, activation="relu")(keras.layers.Concatenate()([inputs["numbers"], *embedded]))
    model = keras.Model(inputs, keras.layers.Dense(1, activation="sigmoid")(hidden))
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
    with gl.Loader(train, 64, shuffle=True) as training, gl.Loader(test, 256) as testing:
        history = gl.fit(model, training, validation_data=testing, epochs=epochs, verbose=2)
    print(f"Area under the ROC curve on held-out rows: {history.history['val_auc'][-1]:.3f}")
    print("Baseline, any constant: 0.5")
    gl.Preprocessor(test).save(folder)
    model.save(folder / "model.keras")


def predict(folder):
    import keras

    preprocessor = gl.Preprocessor.load(folder, imports=[mark_gaps.__module__])
    model = keras.saving.load_model(folder / "model.keras")
    chances = model.predict_on_batch(preprocessor([json.loads(line) for line in sys.stdin]))
    print(json.dumps(chances.ravel().tolist()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    training = commands.add_parser("train")
    training.add_argument("table", type=Path)
    training.add_argument("--generate", action="store_true")
    training.add_argument("--epochs", type=int, default=5)
    for command in training, commands.add_parser("predict"):
        command.add_argument("folder", type=Path)
    given = parser.parse_args()
    if given.command == "predict":
        predict(given.folder)
    else:
        if given.generate:
            generate(given.table)
        train(given.table, given.folder, given.epochs)
