"""The arguments of `model.fit` that mean nothing for a loader."""

import warnings
from typing import Any

import keras
import tensorflow as tf

from genloader.errors import GenloaderWarning
from genloader.stream.options import Options

_INSTEAD = {
    "steps_per_epoch": "Give the loader steps= instead.",
    "validation_split": "Divide the source with genloader.split, and pass a second loader as validation_data.",
    "sample_weight": "Have the source give (x, y, weight) instead.",
    "y": "Have the source give (x, y) instead.",
}


def check_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"fit needs a Keras 3 model, and does not work with tf_keras; got {type(model).__module__}."
            f"{type(model).__name__}. The model's own fit takes a Loader, without the checkpoint."
        )
    if not model.compiled:
        raise ValueError("Call model.compile() before fit.")


def checked(arguments: dict[str, Any], options: Options) -> dict[str, Any]:
    arguments, validation = {"epochs": 1, "verbose": "auto"} | arguments, arguments.get("validation_data")
    if not arguments.get("validation_split") or validation is not None:  # when Keras ignores it too
        arguments.pop("validation_split", None)
    for name, advice in _INSTEAD.items():
        if arguments.pop(name, None) is not None:
            raise ValueError(f"fit does not take {name}. {advice}")
    sizes_validation = validation is not None and not isinstance(validation, tf.data.Dataset)
    if arguments.get("batch_size") not in (None, options.batch_size) and not sizes_validation:
        _warn_ignored("batch_size", arguments)
    if arguments.get("shuffle") and not (options.shuffle or options.sampler):
        _warn_ignored("shuffle", arguments)
    return arguments | {"shuffle": False}


def _warn_ignored(name: str, arguments: dict[str, Any]) -> None:
    text = f"{name}={arguments[name]} has no effect in fit. Give it to the loader instead."
    warnings.warn(text, GenloaderWarning, stacklevel=5)
