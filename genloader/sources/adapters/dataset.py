"""The elements of a `tf.data.Dataset`, for NumPy code to follow."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from genloader.pipeline.source import Source


class FromDataset(Source):
    """The elements of any `tf.data.Dataset`, as NumPy arrays, with strings as `bytes`.

    The dataset is read in the parent process, afresh for each epoch, and its elements are the items. The signature
    comes from its `element_spec`. A dataset that shuffles itself cannot be sharded or resumed: shuffle in the loader.
    """

    _parent_only = ("_elements",)

    def __init__(self, dataset: Any) -> None:
        # That module imports TensorFlow, which workers must not get by importing this one.
        from genloader.sources.adapters.dataset_elements import elements_of

        self._elements, self.signature = elements_of(dataset)

    def _cache_facts(self) -> dict[str, Any]:
        return {"dataset": None}  # Its elements are the items, and each of those has a key of its own.

    def _gl_arrays(self) -> list[np.ndarray]:
        return self._elements.arrays()

    def _why_order_varies(self) -> str:
        return self._elements.unrepeatable

    def items(self) -> Iterable[Any]:
        return self._elements

    def sample(self, item: Any, rng: np.random.Generator) -> Any:
        return item
