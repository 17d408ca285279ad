"""The arguments of Keras' `fit`, `evaluate` and `predict` that Keras would ignore or misread for a loader.

Each is refused here, or made to work. `shuffle` and `initial_epoch` choose the data, and so are in `passes.py`.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import keras
import tensorflow as tf

from genloader.errors import brief
from genloader.loading.feeds import Feeds
from genloader.pipeline.mixing import check_channel_orders
from genloader.sources.labels import composed
from genloader.spec.signature import named_fields

_STEPS_CURE = "Leave steps_per_epoch out, and give the loader steps= if you want epochs of another length."
_NOT_ONE_HOT = (
    "class_weight reads the last of the labels' axes as a one-hot class, but these labels are not one-hot. For a mask "
    "or a label for each step, use a sparse loss, or give the labels a last axis of size 1. Otherwise have the source "
    "give (x, y, weight)."
)

# For each model, the classes of its latest fit, as `_classes_of` gives them.
_TRAINED_ON: weakref.WeakKeyDictionary[keras.Model, dict[tuple[str, str], list]] = weakref.WeakKeyDictionary()


def check_fit(
    model: keras.Model, arguments: Mapping[str, Any], training: Sequence[Feeds], validation: Sequence[Feeds]
) -> None:
    """`training` and `validation` are the loaders that the fit's two datasets are made from, if any."""
    check_batch_size("batch_size", arguments.get("batch_size"), training)
    check_batch_size("validation_batch_size", arguments.get("validation_batch_size"), validation)
    roles = [("training", feeds) for feeds in training] + [("validation", feeds) for feeds in validation]
    check_channel_orders([feeds.layout.signature for _, feeds in roles])
    known: dict[tuple[str, str], tuple[str, list]] = {}
    for role, feeds in roles:
        for (field, key), names in _classes_of(feeds).items():
            first_role, first = known.setdefault((field, key), (role, names))
            if names != first:
                odd = [name for name in first + names if (name in first) != (name in names)]
                difference = f"Only one has {brief(odd)}" if odd else "Their orders differ"
                raise ValueError(
                    f"The fit's loaders disagree on their classes: {first_role} has {brief(first)}, and {role} has "
                    f"{brief(names)}. {difference}. Give both the same {key}=, so that each label has one meaning."
                )
    _TRAINED_ON[model] = {place: names for place, (_, names) in known.items()}


def check_evaluation(model: keras.Model, loaders: Sequence[Feeds]) -> None:
    """Refuses a loader that gives a class another label than the model's latest fit did, as when a folder lacks one."""
    trained_on = _TRAINED_ON.get(model, {})
    for (field, key), names in (pair for feeds in loaders for pair in _classes_of(feeds).items()):
        trained = trained_on.get((field, key), [])
        known = set(trained)
        for label, name in enumerate(names):
            if name in known and trained[label : label + 1] != [name]:
                raise ValueError(
                    f"The model was trained with the label {trained.index(name)} for {brief(name)}, but this loader "
                    f"gives it {label}. Give its source the {key}= of the training data."
                )


def _classes_of(feeds: Feeds) -> dict[tuple[str, str], list]:
    """The lists of classes that a loader's labels stand for, by the field and the argument that sets the list."""
    fields = named_fields(feeds.layout.signature)
    found = {
        (name, key): field.meta.get(key) for name, field in fields.items() for key in ("class_names", "categories")
    }
    # Where the labels have been dropped, as for an autoencoder, the source's classes no longer matter.
    if any(len(field.shape) <= 1 or field.dtype in ("int32", "int64") for field in fields.values()):
        found["the source", "class_names"] = getattr(feeds.source, "class_names", None)
    return {
        place: [composed(name) if isinstance(name, str) else name for name in names]
        for place, names in found.items()
        if names is not None and len(names)
    }


def check_batch_size(name: str, size: int | None, loaders: Sequence[Feeds]) -> None:
    for feeds in loaders:
        own = feeds.plan.options.batch_size
        if size is not None and own is not None and size != own:  # Single samples are batched by a later method.
            for_arrays = " Validation arrays take validation_batch_size=." if name == "batch_size" else ""
            raise ValueError(
                f"{name}={size} cannot be obeyed, as the loader makes batches of {own}. Leave it out, and give "
                f"batch_size={size} to the loader.{for_arrays}"
            )


def check_steps(arguments: Mapping[str, Any], length: int | None) -> None:
    """Keras goes on where the last epoch stopped, and cuts short the epoch in which the data ends."""
    steps, epochs = arguments["steps_per_epoch"], arguments["epochs"] - arguments["initial_epoch"]
    if steps and length and length % steps and steps * epochs > length:
        raise ValueError(
            f"steps_per_epoch={steps} does not divide the loader's {length:,} batches, so Keras would cut an epoch "
            f"short. {_STEPS_CURE}"
        )


def refuse_short_epoch() -> NoReturn:
    raise ValueError(f"The loader's batches ended before steps_per_epoch was reached. {_STEPS_CURE}") from None


def weighting_each_label(weighting: Callable, model: keras.Model) -> Callable:
    """Corrects Keras' function for `class_weight`, which takes any labels with a last axis above 1 for one-hot.

    Under a sparse loss they are the numbers of classes, as in a mask, and each gets its own weight.
    """
    losses = keras.tree.flatten(model.loss)
    is_sparse = any("sparse" in _name_of(loss).lower() for loss in losses)

    def weighted(*batch: Any) -> Any:
        labels = batch[1] if len(batch) == 2 else None
        if not isinstance(labels, tf.Tensor) or (labels.shape.rank or 0) < 2 or labels.shape[-1] == 1:
            return weighting(*batch)
        if is_sparse:
            return batch[0], labels, weighting(batch[0], labels[..., None])[2]
        shares = tf.cast(labels, tf.float32)  # Smoothed and blended labels add up to 1 too, and padding to 0.
        is_one_hot = tf.reduce_all(tf.reduce_sum(tf.abs(shares), -1) < 1.01) | (tf.shape(labels)[-1] == 1)
        with tf.control_dependencies([tf.Assert(is_one_hot, [_NOT_ONE_HOT])]):
            return weighting(batch[0], tf.identity(labels))

    return weighted


def _name_of(loss: Any) -> str:
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
