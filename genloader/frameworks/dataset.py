"""A loader's passes as a `tf.data.Dataset`. Every private name of TensorFlow's that feeding it takes is here.

- A `Dataset` subclass must pass on a `_variant_tensor` and list its `_inputs`: there is no public way to make one.
- `OwnedIterator` is subclassed, as Keras and `tf.function` take no other. Its inherited members read
  `_element_spec`, and a graph asks for its `_iterator_resource`.
- `_OptionalImpl` is subclassed, as the three ops of a real one add 450 µs to each of Keras' steps.
- `tf.__internal__.EagerTensor` wraps an array in 3 µs. `convert_to_tensor` copies it, in 18 to 235.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.data.ops.optional_ops import _OptionalImpl

from genloader.frameworks import interrupts
from genloader.frameworks.bridge import Bridge
from genloader.loading.epochs import Pass
from genloader.loading.feeds import Feeds
from genloader.spec.signature import map_fields

_TICKETS = itertools.count(1)
_plain = tf.autograph.experimental.do_not_convert


class BridgedDataset(tf.data.Dataset):
    """`cardinality` is what Keras is told. A pass may be shorter, as a resumed one is."""

    def __init__(self, feeds: Feeds, begin: Callable[[], Pass], cardinality: int | None) -> None:
        self._bridge = Bridge(feeds, begin)
        batches = _batches(self._bridge, 0)
        # For iterators that enter a graph. It is traced once, as building a dataset takes longer than many an epoch.
        self._direct = tf.function(
            functools.partial(_batches, self._bridge), [tf.TensorSpec((), tf.int64)], autograph=False
        )
        self._pipeline = _with_options(batches if cardinality is None else _told(batches, cardinality))
        interrupts.listen()
        tf.data.Dataset.__init__(self, self._pipeline._variant_tensor)

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._pipeline]

    @property
    def element_spec(self) -> Any:
        return self._pipeline.element_spec

    def __iter__(self) -> Any:
        interrupts.listen()  # again, as an event loop or another thread may have been in the way
        return _Iterator(self) if tf.executing_eagerly() else super().__iter__()


def loaders_in(dataset: Any) -> list[BridgedDataset]:
    """Those that the dataset is made from, as far as it tells."""
    if isinstance(dataset, BridgedDataset):
        return [dataset]
    inputs = dataset._inputs() if isinstance(dataset, tf.data.Dataset) else ()
    return [loader for earlier in inputs for loader in loaders_in(earlier)]


def _batches(bridge: Bridge, ticket: Any) -> tf.data.Dataset:
    reference = weakref.ref(bridge)  # as TensorFlow may keep the function for good

    def generate(ticket: int) -> Any:
        return living.generate(ticket) if (living := reference()) else ()

    def slices(*arguments: Any) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(arguments if type(specs) is tuple else arguments[0])

    axes = (None, *bridge.batch_axis) if bridge.is_chunked else bridge.batch_axis
    specs = map_fields(lambda field: tf.TensorSpec((*axes, *field.shape), field.dtype), bridge.layout.signature)
    batches = tf.data.Dataset.from_generator(generate, args=[ticket], output_signature=specs)
    if bridge.is_chunked:  # not unbatch(), which copies, and crashes TensorFlow 2.18 on an empty tensor
        batches = batches.flat_map(_plain(slices))
    return batches.prefetch(2) if bridge.may_prefetch else batches


def _told(dataset: tf.data.Dataset, cardinality: int) -> tf.data.Dataset:
    """Unlike `assert_cardinality`, this allows a short pass. An empty dataset that is repeated counts as endless."""
    return dataset.concatenate(dataset.take(0).filter(_plain(lambda *_: True)).repeat()).take(cardinality)


def _with_options(dataset: tf.data.Dataset, is_tuned: bool = True) -> tf.data.Dataset:
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF  # that is shard=
    options.experimental_optimization.inject_prefetch = False
    if not is_tuned:
        options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    return dataset.with_options(options)


class _Present(_OptionalImpl):
    """An optional that has a value. It becomes a real one only for a graph."""

    def __init__(self, value: Any, spec: Any, true: tf.Tensor) -> None:
        self._value, self._element_spec, self._true = value, spec, true

    def has_value(self, name: str | None = None) -> tf.Tensor:
        return self._true

    def get_value(self, name: str | None = None) -> Any:
        return self._value

    @functools.cached_property
    def _variant_tensor(self) -> tf.Tensor:
        with tf.init_scope():
            return tf.experimental.Optional.from_value(self._value)._variant_tensor


class _Iterator(OwnedIterator):
    """Reads its pass in the consumer's own thread, so that errors, Ctrl-C and the state are as with `Batches`.

    If it is taken into a graph, it hands the rest of the pass over to `from_generator`.
    """

    def __init__(self, dataset: BridgedDataset) -> None:
        self._owner = dataset  # whose workers would stop if it were collected
        self._bridge, self._element_spec = dataset._bridge, dataset.element_spec
        self._pass: Pass | None = None  # not begun until it is read, as Keras makes two iterators an epoch
        self._ticket, self._lock = 0, threading.Lock()
        with tf.device("CPU:0"):
            self._true = tf.constant(True)
        self._device = self._true.device
        self._dtypes = [tf.as_dtype(field.dtype).as_datatype_enum for field in self._bridge.layout.fields]

    def __del__(self) -> None:
        if self._pass and not self._ticket:  # a graph may have returned another iterator over it
            self._pass.close()

    def __next__(self) -> Any:
        if self._is_in_graph():
            return next(self._for_graphs)
        if (element := self._take(counts=False)) is None:
            raise StopIteration
        return element

    def get_next(self) -> Any:
        if self._is_in_graph():
            return self._for_graphs.get_next()
        if (element := self._take(counts=False)) is None:
            raise tf.errors.OutOfRangeError(None, None, "End of sequence")
        return element

    def get_next_as_optional(self) -> Any:
        """This is how Keras reads."""
        if self._is_in_graph():
            return self._for_graphs.get_next_as_optional()
        if (element := self._take(counts=True)) is None:
            return tf.experimental.Optional.empty(self.element_spec)
        return _Present(element, self._element_spec, self._true)

    def _take(self, counts: bool) -> Any:
        with self._lock:  # as threads may share an iterator
            self._pass = self._pass or self._bridge.begin()
            if (batch := self._pass.take(counts=counts)) is None:
                return None
        columns = batch.columns if self._bridge.batch_axis else [column[0, ...] for column in batch.columns]
        wrap = tf.__internal__.EagerTensor
        return self._bridge.layout.pack([wrap(c, self._device, dtype) for c, dtype in zip(columns, self._dtypes)])

    def _is_in_graph(self) -> bool:
        return bool(self._ticket) or not tf.executing_eagerly()

    @functools.cached_property
    def _for_graphs(self) -> OwnedIterator:
        self._ticket = next(_TICKETS)
        if self._pass:
            self._bridge.handed_over[self._ticket] = self._pass
        with tf.init_scope():  # It has nothing to tune, and the tuning thread can hold up the end of a pass.
            return iter(_with_options(self._owner._direct(self._ticket), is_tuned=False))

    @property
    def _iterator_resource(self) -> Any:
        return self._for_graphs._iterator_resource
