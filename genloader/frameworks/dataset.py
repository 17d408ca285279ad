"""The `tf.data.Dataset` over a bridge, and its iterator. Every private name of TensorFlow's that we use is here.

- A `Dataset` subclass must pass on a `_variant_tensor` and list its `_inputs`: there is no public way to make one.
- `OwnedIterator` is subclassed, since only code on the consumer's side can raise the user's own exception and count
  the batches that were really delivered. Its `_type_spec` is read when it is passed into a `tf.function`.
"""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator

from genloader.frameworks import interrupts
from genloader.frameworks.bridge import Bridge, Handover
from genloader.spec.signature import map_fields


class BridgedDataset(tf.data.Dataset):
    """`cardinality` is what Keras is told. A pass may be shorter, as a resumed one is."""

    def __init__(self, bridge: Bridge, cardinality: int | None) -> None:
        self._bridge = bridge
        batches = _batches(bridge)
        self._pipeline = _with_options(batches if cardinality is None else _told(batches, cardinality))
        # Read directly, it has nothing to tune, and the tuning thread can hold up the end of a pass.
        self._direct = _with_options(batches, is_tuned=False)
        interrupts.listen()
        tf.data.Dataset.__init__(self, self._pipeline._variant_tensor)

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._pipeline]

    @property
    def element_spec(self) -> Any:
        return self._pipeline.element_spec

    def __iter__(self) -> Any:
        if not tf.executing_eagerly():
            return super().__iter__()
        interrupts.listen()
        return _Iterator(self)


def _batches(bridge: Bridge) -> tf.data.Dataset:
    @tf.autograph.experimental.do_not_convert
    def slices(*arguments: Any) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(arguments if type(signature) is tuple else arguments[0])

    axes = (None, *bridge.batch_axis) if bridge.is_chunked else bridge.batch_axis
    signature = map_fields(lambda field: tf.TensorSpec((*axes, *field.shape), field.dtype), bridge.layout.signature)
    dataset = tf.data.Dataset.from_generator(bridge.generator(), output_signature=signature)
    if bridge.is_chunked:  # not unbatch(), which copies, and crashes TensorFlow 2.18 on an empty tensor
        dataset = dataset.flat_map(slices)
    # Without workers, reading ahead would seed np.random behind the back of the caller's own code.
    return dataset if bridge.epochs.plan.options.workers == 0 else dataset.prefetch(2)


def _told(dataset: tf.data.Dataset, cardinality: int) -> tf.data.Dataset:
    """Unlike `assert_cardinality`, this allows a short pass. An empty dataset that is repeated counts as endless."""
    nothing = dataset.take(0).filter(tf.autograph.experimental.do_not_convert(lambda *_: True)).repeat()
    return dataset.concatenate(nothing).take(cardinality)


def _with_options(dataset: tf.data.Dataset, is_tuned: bool = True) -> tf.data.Dataset:
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF  # that is shard=
    options.experimental_optimization.inject_prefetch = False
    if not is_tuned:
        options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    return dataset.with_options(options)


class _Iterator(OwnedIterator):
    def __init__(self, dataset: BridgedDataset) -> None:
        self._owner = dataset  # whose workers would stop if it were collected
        self._bridge, self._handover = dataset._bridge, Handover()
        super().__init__(dataset._direct)

    def __del__(self) -> None:
        self._handover.drop()

    @property
    def _type_spec(self) -> Any:
        self._handover.is_watched = False
        if self._handover.is_hushed:  # the graph would take it for the end of the data
            self._end()
        return super()._type_spec

    def __next__(self) -> Any:
        try:
            return self.get_next()
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    def get_next(self) -> Any:
        return self._watched(super().get_next, lambda _: True)

    def get_next_as_optional(self) -> Any:
        """This is how Keras reads. It does not ask beyond a known length, so the last batch ends the epoch."""
        return self._watched(super().get_next_as_optional, lambda optional: optional.has_value(), self._bridge.length)

    def _watched(self, fetch: Callable[[], Any], has_value: Callable[[Any], Any], last: int | None = None) -> Any:
        bridge, handover = self._bridge, self._handover
        if not tf.executing_eagerly():
            handover.is_watched = False
            return fetch()
        if handover.current is None and handover.error is None:
            bridge.claim, handover.is_watched = handover, True
        handover.interrupts, asked_at = interrupts.count(), perf_counter()  # earlier ones have been raised by now
        try:
            result = fetch()
            if not has_value(result):
                self._end()
                return result
        except tf.errors.OutOfRangeError:
            if handover.error is None:
                self._end()
                raise
        except RuntimeError as error:
            if "REPLACED BY KeyboardInterrupt" in str(error):  # Ctrl-C came while TensorFlow was reporting the end
                raise KeyboardInterrupt from None
            raise
        else:
            if handover.is_watched and handover.current:
                handover.waited_s += perf_counter() - asked_at
                if not bridge.is_in_fit and handover.deliver().batch == last:
                    handover.current.finish()
            return result
        finally:
            if bridge.claim is handover:  # the generator was not started by us after all
                bridge.claim = None
        raise handover.error

    def _end(self) -> None:
        if self._handover.error:
            raise self._handover.error
        if self._handover.current and not self._bridge.is_in_fit:
            self._handover.current.finish()
