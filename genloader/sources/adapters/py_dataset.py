"""The rows of a Keras `PyDataset`'s batches."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.pipeline.draws import Rng
from genloader.pipeline.source import Source
from genloader.sources.adapters.foreign_samples import SeededCopy, as_numpy, declared, fitted
from genloader.sources.adapters.guessed_signature import FEW_SAMPLES, missing_signature
from genloader.sources.adapters.py_dataset_epochs import Epochs, is_image_iterator, key_of, sharing_if_possible
from genloader.spec.block import Block
from genloader.spec.signature import Slot


class FromPyDataset(Source):
    """The rows of the batches of a `keras.utils.PyDataset` or `Sequence`. The items are the batches' numbers.

    It works on copies of the dataset as it is now. Its `on_epoch_end` takes effect once an epoch and alike on every
    worker, so one that shuffles itself loses and repeats nothing. It resumes exactly if it is built alike in each run,
    and draws from `np.random`, `random` or a generator that it holds.

    Args:
        dataset: Its own `workers` and `use_multiprocessing` are not used.
        signature: The signature of one row, without the batch axis. Leave it out, and the error prints one.
    """

    def __init__(self, dataset: Any, signature: Any = None) -> None:
        kind = type(dataset)
        if not (hasattr(kind, "__getitem__") and (hasattr(kind, "num_batches") or hasattr(kind, "on_epoch_end"))):
            fix = "Add () to make one" if isinstance(dataset, type) else "If its [i] is one sample, use FromIndexable"
            raise TypeError(f"FromPyDataset takes a keras.utils.PyDataset; got {brief(dataset)}. {fix}.")
        if is_image_iterator(dataset):
            # Its own seed counts the batches that one copy has made, so the loader's seed must decide instead.
            dataset = copy.copy(dataset)
            vars(dataset).update(lock=None, index_generator=None, seed=None)
        self._epochs = Epochs(dataset)
        self._copies: dict[tuple[int, int], tuple[SeededCopy, set[int]]] = {}
        self._writes = False
        if self._epochs.size is None and self._epochs.varies:
            raise ValueError(
                f"{kind.__name__} is endless, so its on_epoch_end would never run. Give it a __len__, and set the "
                "length of an epoch with the loader's steps=."
            )
        if signature is None:
            raise missing_signature("FromPyDataset", self._first_rows())
        self.signature = self._given = declared(signature)  # A subclass may replace `signature`, but not `_given`.

    def items(self) -> Iterable[int]:
        if (size := self._epochs.size) is None:
            return itertools.count()
        return range(size)

    def generate(self, item: int, rng: np.random.Generator) -> Iterator[Any]:
        # The arrays are copied, as the dataset may fill them again while their rows wait.
        columns = [column.copy() if type(column) is np.ndarray else column for column in self._columns(item, rng)]
        return Block.samples([Block(Slot.fill(self._given, columns))] if len(columns[0]) else [], self._given)

    def _columns(self, item: int, rng: np.random.Generator) -> list:
        raw = self._batch(item, rng)
        batch = fitted(self._given, raw, lambda value: value if type(value) is np.ndarray else as_numpy(value))
        sizes = set(_sizes(self._given, batch))
        if len(sizes) > 1 or None in sizes:
            raise SignatureError(
                f"Each field of the signature, {self._given}, needs as many rows in a batch, but the dataset gave "
                f"{_outline(as_numpy(raw))}. Change the one or the other so that they agree."
            )
        return [slot.get(batch) for slot in Slot.all(self._given)]

    def _batch(self, item: int, rng: np.random.Generator) -> Any:
        """One batch, from this worker's copy of the dataset as it stands in the epoch."""
        key = key_of(rng.loader_seed, rng.epoch) if self._epochs.varies and isinstance(rng, Rng) else (0, 0)
        unused = rng.bit_generator.state  # A second try must draw what the first did.

        def read(may_write: bool) -> Any:
            if may_write and not self._writes:
                self._writes, self._copies, rng.bit_generator.state = True, {}, unused
            own, numbers_read = self._copies.get(key, (None, set()))
            if own is None or (self._writes and item in numbers_read):  # It may have changed those rows in place.
                own, numbers_read = SeededCopy(self._epochs.copy_of(self._epochs.dataset_in(*key), self._writes)), set()
                self._copies = dict([*self._copies.items(), (key, (own, numbers_read))][-2:])
            if self._writes:
                numbers_read.add(item)
            own.seed(rng)
            with self._epochs.reading():
                return own.dataset[item]

        return sharing_if_possible(read)

    def _first_rows(self) -> Iterator[Any]:
        """Rows to suggest a signature from. They come from several batches, as a padded axis varies only among them."""
        numbers = list(itertools.islice(self.items(), 4))
        for number in numbers:
            batch = as_numpy(self._batch(number, np.random.default_rng(0)))
            yield from itertools.islice(_rows(batch), FEW_SAMPLES // len(numbers))

    def _why_no_split(self) -> str:
        if not self._epochs.varies:
            return ""
        return (
            "FromPyDataset's items are batches, and its dataset has an on_epoch_end or on_epoch_begin. If that "
            "shuffles, rows would move between the parts. Make a dataset for each part."
        )

    def _cache_facts(self) -> dict[str, Any]:
        return {"dataset": self._epochs.first}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_copies": {}}


def _sizes(signature: Any, batch: Any) -> Iterator[int | None]:
    """How many rows each field has, or None where the batch has another structure."""
    if isinstance(signature, dict) and isinstance(batch, dict) and batch.keys() == signature.keys():
        yield from (size for key, part in signature.items() for size in _sizes(part, batch[key]))
    elif isinstance(signature, tuple) and isinstance(batch, tuple) and len(batch) == len(signature):
        yield from (size for pair in zip(signature, batch) for size in _sizes(*pair))
    else:
        has_rows = isinstance(batch, list | tuple) or (isinstance(batch, np.ndarray) and batch.ndim)
        yield len(batch) if has_rows and not isinstance(signature, dict | tuple) else None


def _outline(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{brief(key)}: {_outline(part)}' for key, part in value.items())}}}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_outline, value))})" if 0 < len(value) < 4 else f"a list of {len(value)}"
    return f"shape {value.shape}" if isinstance(value, np.ndarray) else brief(value)


def _rows(batch: Any, size: int | None = None) -> Iterable[Any]:
    """The rows of a batch that has no signature. A list of arrays is several inputs, unless it has one for each row."""
    if isinstance(batch, Mapping | tuple):
        parts = list(batch.values()) if isinstance(batch, Mapping) else batch
        size = next((len(part) for part in parts if isinstance(part, np.ndarray) and part.ndim), size)
        rows = zip(*(_rows(part, size) for part in parts))
        return (dict(zip(batch, row)) for row in rows) if isinstance(batch, Mapping) else rows
    if isinstance(batch, list) and batch and all(isinstance(part, list) or np.ndim(part) for part in batch):
        is_of_one_size = len(set(map(len, batch))) == 1
        if len(batch) != size and (is_of_one_size or (size is None and isinstance(batch[0], list))):
            return _rows(tuple(batch), size)
    return batch if isinstance(batch, list) or np.ndim(batch) else [None] * (size or 1)
