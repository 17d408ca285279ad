"""Predictions, paired with their items."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf


def predictions(model: keras.Model, pairs: Iterator[tuple[Any, Any]], is_batched: bool) -> Iterator[tuple[Any, Any]]:
    # Only TensorFlow takes its own tensors, and it needs them for text.
    convert = tf.convert_to_tensor if keras.backend.backend() == "tensorflow" else np.array
    for items, batch in pairs:
        if not is_batched:
            items, batch = [items], tf.nest.map_structure(lambda value: tf.constant(value)[np.newaxis], batch)
        inputs = keras.utils.unpack_x_y_sample_weight(batch)[0]
        outputs = model.predict_on_batch(tf.nest.map_structure(convert, inputs))
        columns = tf.nest.flatten(outputs)
        if any(np.shape(column)[:1] != (len(items),) for column in columns):
            shapes = [np.shape(column) for column in columns]
            raise ValueError(f"The model gave shapes {shapes} for {len(items)} samples, not a row for each.")
        for item, *row in zip(items, *columns):
            yield item, tf.nest.pack_sequence_as(outputs, row)
