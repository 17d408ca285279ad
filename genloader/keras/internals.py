"""Every private name of TensorFlow's and Keras' that this folder uses, each with the reason why it is needed.

`tests/keras_side/test_internals.py` names the test that fails when one of them changes.
"""

import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Literal, NamedTuple

import keras
import tensorflow as tf
from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.data.ops.optional_ops import _OptionalImpl
from tensorflow.python.eager import context

# Takes an array, a device's name and a dtype's number. It needs 3 µs, where the copy that `convert_to_tensor` makes
# needs 18 to 235.
tensor_without_copy = tf.__internal__.EagerTensor

# What Keras' callbacks remember from one step to the next. They have no `state_dict` that would tell.
CALLBACK_ATTRIBUTES = {
    keras.callbacks.EarlyStopping: ("best", "wait", "best_weights", "best_epoch", "stopped_epoch"),
    keras.callbacks.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
    keras.callbacks.SwapEMAWeights: ("_ema_weights_in_model",),
    keras.callbacks.CSVLogger: ("keys",),
}


class WrappedDataset(tf.data.Dataset):
    """A dataset of our own class with the elements of another dataset. There is no public way to subclass `Dataset`."""

    def __init__(self, wrapped: tf.data.Dataset) -> None:
        self._wrapped = wrapped
        tf.data.Dataset.__init__(self, wrapped._variant_tensor)

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._wrapped]

    @property
    def element_spec(self) -> Any:
        return self._wrapped.element_spec


def inputs_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """The datasets that a dataset was made from. There is no other way to find a loader behind `.map()`."""
    return dataset._inputs()


def is_zip(dataset: tf.data.Dataset) -> bool:
    """Whether `tf.data.Dataset.zip` made it. The class of such datasets has no public name."""
    return type(dataset).__name__ == "_ZipDataset"


class IteratorBase(OwnedIterator):
    """Lets an iterator be written in Python. Keras and `tf.function` accept only subclasses of `OwnedIterator`."""

    def __init__(self, element_spec: Any) -> None:
        self._element_spec = element_spec  # The inherited members read this.

    def graph_iterator(self) -> tf.data.Iterator:
        """An ordinary iterator, which takes this one's place inside a graph."""
        raise NotImplementedError

    @property
    def _iterator_resource(self) -> Any:
        return self.graph_iterator()._iterator_resource


class PresentOptional(_OptionalImpl):
    """An optional that has a value. Keras asks for each batch as an optional, and a real one adds 450 µs to a step."""

    def __init__(self, value: Any, spec: Any, true: tf.Tensor) -> None:
        self._value, self._element_spec, self._true = value, spec, true

    def has_value(self, name: str | None = None) -> tf.Tensor:
        return self._true

    def get_value(self, name: str | None = None) -> Any:
        return self._value

    @functools.cached_property
    def _variant_tensor(self) -> tf.Tensor:
        """Only a graph asks for this, so only a graph pays for a real optional."""
        with tf.init_scope():
            return tf.experimental.Optional.from_value(self._value)._variant_tensor


class KerasCall(NamedTuple):
    """A call of a model's `fit`, `evaluate` or `predict`, or a layer's `adapt`. It keeps nothing alive."""

    name: str
    model: weakref.ref
    # Keras "opens" its data, may then look at one batch to build the model, and "resets" the data before it begins.
    moment: Literal["opens", "resets", "other"] = "other"
    epoch_iterator: weakref.ref | None = None  # Keras' reader of the data, which tells one call from another
    looks_every_time: bool = False  # Under a TensorFlow strategy, Keras looks at a batch even if the model is built.
    reads_ahead: bool = False  # On JAX, Keras may take the next batch before it trains on the current one.
    uses_xla: bool = False
    trains: bool = False  # whether this is the training data of a fit
    shuffles: bool = False  # whether that fit is to shuffle it
    initial_epoch: int = 0

    def is_over(self) -> bool:
        """Whether the call has returned. A fit that a callback has stopped may leave its reader to the collector."""
        is_stopped = self.trains and getattr(self.model(), "stop_training", True)
        return bool(is_stopped) or (self.epoch_iterator is not None and self.epoch_iterator() is None)

    def first_epoch(self) -> int:
        """`BackupAndRestore` overrides `initial_epoch` as training begins, by way of the model."""
        return getattr(self.model(), "_initial_epoch", None) or self.initial_epoch


def keras_call() -> KerasCall | None:
    """The innermost call of Keras' on the caller's own stack. Keras has no other way to tell its data what it does."""
    moment: Literal["opens", "resets", "other"] = "other"
    epoch_iterator, reads_ahead = None, False
    for frame in _frames_of_keras():
        function = frame.f_code.co_name
        if _module_of(frame) == "keras.src.trainers.epoch_iterator" and function in ("__init__", "reset"):
            moment = "resets" if function == "reset" else "opens"
            epoch_iterator = frame.f_locals["self"]
        elif function in ("_one_batch_ahead_iterator", "_prefetch_numpy_iterator"):  # the second is its older name
            reads_ahead = True
        elif function == "adapt":
            return KerasCall(name="adapt", model=weakref.ref(frame.f_locals["self"]))
        elif _is_call(frame):
            given = frame.f_locals
            model, main_iterator = given["self"], given.get("epoch_iterator")
            epoch_iterator = main_iterator if epoch_iterator is None else epoch_iterator
            trains = function == "fit" and (main_iterator is None or main_iterator is epoch_iterator)
            return KerasCall(
                name=function,
                moment=moment,
                epoch_iterator=None if epoch_iterator is None else weakref.ref(epoch_iterator),
                looks_every_time=getattr(model, "_distribute_strategy", None) is not None,
                reads_ahead=reads_ahead,
                uses_xla=uses_xla(model),
                trains=trains,
                shuffles=trains and bool(given["shuffle"]),
                initial_epoch=given["initial_epoch"] if trains else 0,
                model=weakref.ref(model),
            )
    return None


def arguments_of_keras_call() -> dict[str, Any]:
    """The arguments of the call that `keras_call` has found, by name, among its other variables."""
    return dict(next(filter(_is_call, _frames_of_keras())).f_locals)


def _frames_of_keras() -> Iterator[FrameType]:
    """Keras' frames on the stack, up to the first callback. A loader that a callback reads is not the fit's data."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if (module := _module_of(frame)).startswith("keras.src.callbacks."):
            return
        if module.startswith("keras."):
            yield frame


def _is_call(frame: FrameType) -> bool:
    return _module_of(frame).endswith(".trainer") and frame.f_code.co_name in ("fit", "evaluate", "predict")


def follow_epochs(
    epoch_iterator: Any, length: int | None, begins: Callable, ends: Callable, runs_out: Callable | None
) -> None:
    """Has one reader of Keras' tell when an epoch begins, when it is read to its end, and when it lacks steps.

    It also keeps Keras from taking the first epoch's length for that of all, which would cut a longer one short.
    """
    adapter, reference = getattr(epoch_iterator, "data_adapter", None), weakref.ref(epoch_iterator)
    if adapter is None or "on_epoch_begin" in vars(adapter):
        return
    steps = epoch_iterator.steps_per_epoch

    def on_epoch_begin() -> None:
        if living := reference():
            living._num_batches = length
        begins()

    adapter.on_epoch_begin = on_epoch_begin
    if not steps or steps == length:
        adapter.on_epoch_end = ends
    if not steps:  # Keras 3.10 warns that the input ran out of data whenever it finds an epoch's end.
        epoch_iterator._interrupted_warning = lambda: None
    elif length is None and runs_out:
        epoch_iterator._interrupted_warning = runs_out


def is_class_weighting(function: Any) -> bool:
    """Whether it is the function that Keras maps over a dataset for `class_weight`."""
    return getattr(function, "__qualname__", "") == "make_class_weight_map_fn.<locals>.class_weights_map_fn"


def uses_xla(model: keras.Model) -> bool:
    """On torch, `jit_compile` means another compiler, which copes with shapes that vary."""
    return keras.backend.backend() != "torch" and bool(model.jit_compile) and not model.run_eagerly


def has_tensorflow_cluster() -> bool:
    """Whether a `MultiWorkerMirroredStrategy` has joined other processes. The public functions tell only in its scope.

    TensorFlow requires that strategy to be made before any op, and so before any loader.
    """
    return bool(context.context()._collective_leader)


def exempt_from_distribution(is_exempt: Callable[[Any, Any], bool]) -> None:
    """Has Keras leave a dataset whole if `is_exempt(dataset, distribution)`. A dataset cannot ask for that itself."""
    original = TFDatasetAdapter.__init__

    @functools.wraps(original)
    def adapted(self: Any, dataset: Any, class_weight: Any = None, distribution: Any = None, **more: Any) -> None:
        if distribution is not None and is_exempt(dataset, distribution):
            distribution = None
        original(self, dataset, class_weight=class_weight, distribution=distribution, **more)

    TFDatasetAdapter.__init__ = adapted


def reduce_for_keras(strategy: Any, reduce_op: Any, value: Any, axis: Any) -> Any:
    """The `reduce` of a `MultiWorkerMirroredStrategy`, which Keras 3 calls in two ways that fail with any dataset."""
    caller = sys._getframe(1)
    if _module_of(caller).startswith("keras."):
        first = strategy.experimental_local_results(value)[0]
        if caller.f_code.co_name == "_maybe_symbolic_build":  # It passes a whole batch, and wants only the shapes.
            return first
        if caller.f_code.co_name == "_reduce" and first.shape.rank == 0:  # It names an axis that a scalar lacks.
            axis = None
    return type(strategy).reduce(strategy, reduce_op, value, axis)


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
