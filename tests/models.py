"""A small Keras model for the tests. Kept apart from `support`, which loads no TensorFlow."""

import keras
import pytest

on_tensorflow = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="its model is written for TensorFlow"
)
LOOKS = int(keras.backend.backend() != "tensorflow")  # batches that `model.fit` reads to build a model
IS_OLDEST = keras.__version__.startswith("3.10.")
never_runs_out = pytest.mark.filterwarnings("error:Your input ran out")


def classifier(is_built=True, **compile_arguments):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8), keras.layers.Dropout(0.2), keras.layers.Dense(2, activation="softmax")]
    model = keras.Sequential([keras.Input((4,))] * is_built + layers)
    model.compile(
        keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy", metrics=["accuracy"], **compile_arguments
    )
    return model


class StepCounter(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.steps = []

    def on_epoch_begin(self, epoch, logs=None):
        self.steps.append(0)

    def on_train_batch_end(self, batch, logs=None):
        self.steps[-1] += 1
