"""Leaves the GPUs to the back end that trains."""

import contextlib

import keras
import tensorflow as tf


def hide_from_tensorflow_unless_it_trains() -> None:
    """Its first op, as in making a dataset, would set itself up on each GPU that it sees, and so take memory there."""
    gpus = tf.config.list_physical_devices("GPU")
    if keras.backend.backend() != "tensorflow" and gpus and tf.config.get_visible_devices("GPU") == gpus:
        with contextlib.suppress(RuntimeError):  # it has run already
            tf.config.set_visible_devices([], "GPU")
