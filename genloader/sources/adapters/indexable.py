"""Anything that has a length and gives a sample for an index."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from genloader.errors import brief
from genloader.pipeline.source import Source
from genloader.snapshot.copying import local_copy
from genloader.sources.adapters.foreign_samples import SeededCopy, as_numpy, declared, fitted, is_a
from genloader.sources.adapters.guessed_signature import missing_signature


class FromIndexable(Source):
    """`dataset[i]`, for anything with a length: a PyTorch or Hugging Face dataset, or a list.

    Tensors and PIL images become arrays, and a dict's keys outside the signature are left out. The items are the
    indexes. Each worker reads a copy of the dataset, whose random generators are seeded for each sample.

    Args:
        dataset: It needs `__len__` and `__getitem__`.
        signature: The signature of one sample. Leave it out, and the error prints one that fits the first samples.
    """

    _copy: SeededCopy | None = None

    def __init__(self, dataset: Any, signature: Any = None) -> None:
        if fix := _other_way(dataset):
            raise TypeError(f"FromIndexable needs a dataset with a length, whose [i] is a sample. {fix}.")
        if signature is None:
            raise missing_signature("FromIndexable", (as_numpy(dataset[index]) for index in range(len(dataset))))
        self._dataset, self.signature = dataset, declared(signature)
        self._given = self.signature  # A subclass may replace `signature` by what it makes of the samples.

    def items(self) -> range:
        return range(len(self._dataset))

    def setup(self) -> None:
        # The copy is made before the loader seeds the dataset's generators, so that it has their first states.
        self._copy = SeededCopy(local_copy(self._dataset))

    def sample(self, item: int, rng: np.random.Generator) -> Any:
        copy = self._copy = self._copy or SeededCopy(local_copy(self._dataset))
        copy.seed(rng)
        return fitted(self._given, copy.dataset[item], as_numpy)

    def _cache_facts(self) -> dict[str, Any]:
        """A Hugging Face dataset has a fingerprint of its data and its history, which saves reading the data."""
        is_theirs = type(self._dataset).__module__ == "datasets.arrow_dataset"
        return {"dataset": (is_theirs and getattr(self._dataset, "_fingerprint", None)) or self._dataset}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_copy"}


def _other_way(dataset: Any) -> str | None:
    """What to do instead, if `dataset[i]` is not a sample."""
    if is_a(dataset, "keras", "PyDataset"):
        return "A PyDataset gives batches: wrap it in FromPyDataset"
    if is_a(dataset, "torch", "DataLoader"):
        return "Pass this DataLoader's .dataset"
    if is_a(dataset, "torch", "IterableDataset") or is_a(dataset, "datasets", "IterableDataset"):
        return "This one can only be read in turn: use FromGenerator(lambda: iter(dataset), signature)"
    if is_a(dataset, "pyarrow", "Table") or is_a(dataset, "pyarrow", "RecordBatch"):
        return "An Arrow table's [i] is a column: pass its to_pylist()"
    if hasattr(dataset, "iloc"):
        return "A table's [i] goes by label: pass it to Manifest or Arrays"
    if isinstance(dataset, Mapping):
        return f"This is a dict with the keys {brief(list(dataset))}: pick one, or pass columns to Arrays"
    is_indexed = hasattr(type(dataset), "__len__") and hasattr(type(dataset), "__getitem__")
    return f"Got {brief(dataset)}" if isinstance(dataset, str | bytes | os.PathLike) or not is_indexed else None
