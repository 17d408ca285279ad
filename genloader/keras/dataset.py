"""A loader's batches as a `tf.data.Dataset`.

The dataset is a `from_generator` with a declared signature, and whatever reads it inside a graph goes through that op.
A Python loop and Keras' usual path take a shortcut: their iterator reads the same pass directly, in their own thread.
"""

import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from genloader.keras import fit_arguments, internals
from genloader.keras.passes import Passes, Reading, RecompileWarning
from genloader.loading.feeds import Feeds
from genloader.spec.signature import map_fields, nominal_bytes
from genloader.stream import rows
from genloader.stream.flow import Batch
from genloader.stream.rows import Columns

# A call of the generator takes a third of a millisecond, so small batches that are ready share one call, as a chunk.
_SMALL_BATCH_BYTES = 1 << 19
_CHUNK_BYTES = 4 << 20

_HOST = "CPU:0"  # A GPU is the default device where there is one, and `from_generator` cannot run on a GPU.
_TICKETS = itertools.count(1)

# AutoGraph would rewrite any Python that is called while a graph is traced, and warn where it cannot.
without_autograph = tf.autograph.experimental.do_not_convert


# The methods that choose batches by their position, or keep them. Behind one of these, a fit does not shuffle a loader:
# if it trained on a shuffled `loader.take(8)`, it would train on what `loader.skip(8)` holds out. The same goes
# for `zip`, which pairs batches by their position.
_RELY_ON_ORDER = {"take", "take_while", "skip", "shard", "enumerate", "window", "scan", "cache", "snapshot"}


class _NoticedDataset(internals.WrappedDataset):
    """A loader, or a dataset that a loader's methods have made. It tells the loader when Keras has come to read.

    Inside a graph a pass begins on one of TensorFlow's threads, where Keras is not on the stack. But Keras asks for
    the cardinality in its own thread, both before and after it looks at a batch.
    """

    _relies_on_order = False

    def cardinality(self) -> tf.Tensor:
        call = self._notice_reader()
        cardinality = self._cardinality()
        if call and call.moment == "opens":
            self._serve(call, int(cardinality) if cardinality >= 0 else None)
        return cardinality

    def __iter__(self) -> Any:
        call = self._notice_reader()
        iterator = super().__iter__()
        return _GraphIterator(self, iterator) if call is None and tf.executing_eagerly() else iterator

    def _cardinality(self) -> tf.Tensor:
        return super().cardinality()

    @without_autograph
    def _notice_reader(self) -> internals.KerasCall | None:
        call = internals.keras_call()
        if call and call.shuffles and _relies_on_order(self):
            call = call._replace(shuffles=False)
        for loader in loaders_in(self):
            loader._bridge.notice_reader(call, self.element_spec)
        return call

    def _catch_up(self) -> None:
        for loader in loaders_in(self):
            loader._bridge.passes.catch_up()

    def _serve(self, call: internals.KerasCall, length: int | None) -> None:
        """Checks the arguments of the call that is opening this dataset, and follows its epochs."""
        given = internals.arguments_of_keras_call()
        validation = given.get("val_x")
        if call.name == "fit":
            fit_arguments.check_fit(given["self"], given, feeds_in(given["x"]), feeds_in(validation))
        elif not given.get("use_cached_eval_dataset"):  # A fit passes on its own batch_size when it validates.
            fit_arguments.check_batch_size("batch_size", given["batch_size"], feeds_in(self))
            if call.name == "evaluate":
                fit_arguments.check_evaluation(given["self"], feeds_in(self))
        if call.trains:
            fit_arguments.check_steps(given, length)
        runs_out = fit_arguments.refuse_short_epoch if call.trains else None
        assert call.epoch_iterator
        internals.follow_epochs(call.epoch_iterator(), length, self._notice_reader, self._catch_up, runs_out)


def _relies_on_order(dataset: tf.data.Dataset) -> bool:
    if isinstance(dataset, LoaderDataset):
        return False
    is_marked = isinstance(dataset, _NoticedDataset) and dataset._relies_on_order
    return is_marked or internals.is_zip(dataset) or any(map(_relies_on_order, internals.inputs_of(dataset)))


def is_fit_shuffled() -> bool:
    """Whether the caller is a fit that is opening its training data, and that data will come shuffled."""
    call = internals.keras_call()
    if not (call and call.shuffles and call.moment == "opens"):
        return False
    data = internals.arguments_of_keras_call()["x"]
    if isinstance(data, _NoticedDataset):
        data._notice_reader()
    orders = [loader._bridge.passes.plan().options for loader in loaders_in(data)]
    return bool(orders) and all(options.shuffle or options.sampler for options in orders)


def _with_noticed_result(name: str, method: Callable) -> Callable:
    @functools.wraps(method)
    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if name == "map" and arguments and internals.is_class_weighting(arguments[0]):
            model = internals.arguments_of_keras_call()["self"]
            arguments = without_autograph(fit_arguments.weighting_each_label(arguments[0], model)), *arguments[1:]
        result = method(self, *arguments, **keywords)
        if isinstance(result, tf.data.Dataset) and not isinstance(result, _NoticedDataset):
            result = _NoticedDataset(result)
            result._relies_on_order = name in _RELY_ON_ORDER
        return result

    return call


for _name, _method in vars(tf.data.Dataset).items():  # map, prefetch, repeat and the rest
    if inspect.isfunction(_method) and not _name.startswith("_") and _name not in vars(_NoticedDataset):
        setattr(_NoticedDataset, _name, _with_noticed_result(_name, _method))


class LoaderDataset(_NoticedDataset):
    """`cardinality` is the length for datasets made from this one. A pass may be shorter, as a resumed one is."""

    def __init__(self, feeds: Feeds, passes: Passes, cardinality: int | None) -> None:
        self._bridge = Bridge(feeds, passes)
        # This serves iterators that enter a graph. It is traced once, as building a dataset can outlast an epoch.
        self._dataset_for_ticket = tf.function(
            functools.partial(_from_generator, self._bridge), [tf.TensorSpec((), tf.int64)], autograph=False
        )
        with tf.device(_HOST):
            batches = _from_generator(self._bridge, 0)
            if cardinality is not None:
                batches = _with_cardinality(batches, cardinality)
            internals.WrappedDataset.__init__(self, _with_options(batches))

    def __iter__(self) -> Any:
        return _DirectIterator(self) if tf.executing_eagerly() else super().__iter__()

    @without_autograph
    def _cardinality(self) -> tf.Tensor:
        return tf.constant(self._bridge.passes.length() or tf.data.UNKNOWN_CARDINALITY, tf.int64)


def loaders_in(dataset: Any) -> list[LoaderDataset]:
    """The loaders that a dataset is made from. A loader that is only used inside a mapped function is not found."""
    if isinstance(dataset, LoaderDataset):
        return [dataset]
    if not isinstance(dataset, tf.data.Dataset):
        return []
    return [loader for earlier in internals.inputs_of(dataset) for loader in loaders_in(earlier)]


def notice_reader_of(dataset: Any) -> None:
    """Tells the loaders in a dataset who reads it, before Keras has asked for its cardinality."""
    if isinstance(dataset, _NoticedDataset):
        dataset._notice_reader()


def feeds_in(dataset: Any) -> list[Feeds]:
    return [loader._bridge.feeds for loader in loaders_in(dataset)]


class Bridge:
    """What both ways of reading share, and the generator behind `from_generator`."""

    def __init__(self, feeds: Feeds, passes: Passes) -> None:
        options = feeds.plan.options
        self.layout, self.passes, self.shard = feeds.layout, passes, options.shard
        self.handed_over: dict[int, Reading] = {}  # passes that a direct iterator began and a graph continues
        self.error: BaseException | None = None  # of the latest pass in a graph, as TensorFlow passes on only its text
        # Without workers, reading ahead would seed np.random while the caller's own code is using it.
        self.may_prefetch = options.workers != 0
        self.feeds = feeds
        self._recompiles: RecompileWarning | None = None

        has_free_axis = any(None in field.shape for field in self.layout.fields)
        batch_bytes = (options.batch_size or 1) * nominal_bytes(self.layout.signature)
        self.is_chunked = not has_free_axis and batch_bytes <= _SMALL_BATCH_BYTES and not options.batch_transforms
        chunk_bytes = min(_CHUNK_BYTES, feeds.pace.memory_limit // 16)
        self._most_in_chunk = chunk_bytes // batch_bytes if self.is_chunked else 1

        declares_size = feeds.plan.batcher.is_full and not options.batch_transforms
        if has_free_axis and keras.backend.backend() == "jax":
            # For `steps_per_execution`, Keras stacks batches that declare a size, and padded ones cannot be stacked.
            declares_size = False
        self.batch_axis = () if options.batch_size is None else (options.batch_size if declares_size else None,)

    def notice_reader(self, call: internals.KerasCall | None, element_spec: Any) -> None:
        """Is called in the reader's own thread. `element_spec` describes what it reads, after any `.map()`."""
        self.passes.notice(call)
        if not (call and call.uses_xla and _has_free_axis(element_spec)):
            self._recompiles = None
        elif self._recompiles is None:
            self._recompiles = RecompileWarning(self.feeds)

    def take(self, reading: Reading, wait: bool = True, counts: bool = False) -> Batch | None:
        batch = reading.take(wait, counts=counts)
        if batch and (recompiles := self._recompiles):
            recompiles.count(batch.columns)
        return batch

    def generate(self, ticket: int) -> Iterator[Any]:
        """Yields the rest of the pass that was handed over with the ticket, or else a new pass."""
        reading, self.error = None, None
        try:
            reading = self.handed_over.pop(ticket, None) or self.passes.begin(in_graph=True)
            yield from map(self._element, self._chunks(reading))
        except Exception as error:
            self.error = error
            if threading.main_thread().is_alive():  # At exit nobody is left to tell, and TensorFlow would log it.
                raise
        finally:
            if reading:
                reading.close()

    def _chunks(self, reading: Reading) -> Iterator[list[Columns]]:
        """A chunk is the next batch, with the batches of the same size that are ready behind it."""
        batch = self.take(reading, counts=True)
        while batch:
            chunk, batch = [batch.columns], None
            while len(chunk) < self._most_in_chunk:
                batch = self.take(reading, wait=False, counts=True)
                if not batch or len(batch.columns[0]) != len(chunk[0][0]):
                    break
                chunk.append(batch.columns)
                batch = None
            yield chunk
            batch = batch or self.take(reading, counts=True)

    def _element(self, chunk: list[Columns]) -> Any:
        columns = rows.joined([rows.Span(columns, 0, len(columns[0])) for columns in chunk])
        if self.batch_axis and self.is_chunked:
            columns = [column.reshape(len(chunk), len(column) // len(chunk), *column.shape[1:]) for column in columns]
        elif not self.batch_axis and not self.is_chunked:
            columns = [column[0, ...] for column in columns]
        return self.layout.pack(columns)


def _has_free_axis(element_spec: Any) -> bool:
    """Whether an axis other than the batch's has no fixed size."""
    specs = [spec for spec in tf.nest.flatten(element_spec) if isinstance(spec, tf.TensorSpec)]
    return any(spec.shape.rank != 0 and not spec.shape[1:].is_fully_defined() for spec in specs)


def _from_generator(bridge: Bridge, ticket: Any) -> tf.data.Dataset:
    reference = weakref.ref(bridge)  # TensorFlow may keep the function for good, and must not keep the workers too.

    def generate(ticket: int) -> Any:
        living = reference()
        return living.generate(ticket) if living else ()

    def batches_of_chunk(*arguments: Any) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(arguments if type(specs) is tuple else arguments[0])

    axes = (None, *bridge.batch_axis) if bridge.is_chunked else bridge.batch_axis
    specs = map_fields(lambda field: tf.TensorSpec((*axes, *field.shape), field.dtype), bridge.layout.signature)
    batches = tf.data.Dataset.from_generator(generate, args=[ticket], output_signature=specs)
    if bridge.is_chunked:  # unbatch() would copy, and crashes TensorFlow 2.18 on an empty tensor.
        batches = batches.flat_map(without_autograph(batches_of_chunk))
    return batches.prefetch(2) if bridge.may_prefetch else batches


def _with_cardinality(dataset: tf.data.Dataset, cardinality: int) -> tf.data.Dataset:
    """Unlike `assert_cardinality`, this allows a short pass. An empty dataset that is repeated counts as endless."""
    empty_but_endless = dataset.take(0).filter(without_autograph(lambda *_: True)).repeat()
    return dataset.concatenate(empty_but_endless).take(cardinality)


def _with_options(dataset: tf.data.Dataset, is_tuned: bool = True) -> tf.data.Dataset:
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF  # shard= does that.
    options.experimental_optimization.inject_prefetch = False
    if not is_tuned:
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
    return dataset.with_options(options)


class _GraphIterator(internals.IteratorBase):
    """An ordinary iterator over a dataset that is made from loaders. It tells them when a loop has reached its end."""

    def __init__(self, dataset: _NoticedDataset, iterator: tf.data.Iterator) -> None:
        super().__init__(dataset.element_spec)
        self._dataset, self._iterator = dataset, iterator

    def __next__(self) -> Any:
        try:
            return next(self._iterator)
        except StopIteration:
            self._dataset._catch_up()
            raise

    def graph_iterator(self) -> tf.data.Iterator:
        return self._iterator

    @without_autograph
    def get_next(self) -> Any:
        return self._iterator.get_next()

    @without_autograph
    def get_next_as_optional(self) -> Any:
        return self._iterator.get_next_as_optional()


class _DirectIterator(internals.IteratorBase):
    """Reads its pass in the reader's own thread, so that errors, Ctrl-C and the state are as with `Batches`.

    If it is taken into a graph, it hands the rest of the pass over to `from_generator`, under a ticket.
    """

    def __init__(self, dataset: LoaderDataset) -> None:
        super().__init__(dataset.element_spec)
        self._dataset = dataset  # Its workers would stop if it were collected.
        self._bridge = dataset._bridge
        self._reading: Reading | None = None  # It begins with the first batch, as Keras makes two iterators an epoch.
        self._in_graph: tf.data.Iterator | None = None
        self._lock = threading.Lock()  # Threads may share an iterator.
        with tf.device(_HOST):
            self._true = tf.constant(True)
        self._device = self._true.device
        self._dtypes = [tf.as_dtype(field.dtype).as_datatype_enum for field in self._bridge.layout.fields]

    def __del__(self) -> None:
        # A pass that was handed over stays open, as the graph may have returned another iterator over it.
        if self._reading and self._in_graph is None:
            self._reading.close()

    def __next__(self) -> Any:
        if self._needs_graph():
            return next(self.graph_iterator())
        if (element := self._take(counts=False)) is None:
            raise StopIteration
        return element

    @without_autograph
    def get_next(self) -> Any:
        if self._needs_graph():
            return self.graph_iterator().get_next()
        if (element := self._take(counts=False)) is None:
            raise tf.errors.OutOfRangeError(None, None, "End of sequence")
        return element

    @without_autograph
    def get_next_as_optional(self) -> Any:
        """This is how Keras reads. It counts the batches, and does not ask beyond a known length."""
        if self._needs_graph():
            return self.graph_iterator().get_next_as_optional()
        if (element := self._take(counts=True)) is None:
            return tf.experimental.Optional.empty(self.element_spec)
        return internals.PresentOptional(element, self.element_spec, self._true)

    def graph_iterator(self) -> tf.data.Iterator:
        if self._in_graph is None:
            ticket = next(_TICKETS)
            if self._reading:
                self._bridge.handed_over[ticket] = self._reading
            self._dataset._notice_reader()
            with tf.init_scope(), tf.device(_HOST):
                # There is nothing to tune, and TensorFlow's tuning thread can hold up the end of a pass.
                self._in_graph = iter(_with_options(self._dataset._dataset_for_ticket(ticket), is_tuned=False))
        return self._in_graph

    def _needs_graph(self) -> bool:
        return self._in_graph is not None or not tf.executing_eagerly()

    def _take(self, counts: bool) -> Any:
        bridge = self._bridge
        with self._lock:
            if self._reading is None:
                self._dataset._notice_reader()
                self._reading = bridge.passes.begin(in_graph=False)
            if (batch := bridge.take(self._reading, counts=counts)) is None:
                return None
        columns = batch.columns if bridge.batch_axis else [column[0, ...] for column in batch.columns]
        wrap, device = internals.tensor_without_copy, self._device
        return bridge.layout.pack([wrap(column, device, dtype) for column, dtype in zip(columns, self._dtypes)])
