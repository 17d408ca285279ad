"""The elements of a `tf.data.Dataset`, for NumPy code to follow."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from genloader.pipeline.source import Source


class FromDataset(Source):
    """The elements of any `tf.data.Dataset`, as NumPy arrays, with strings as `bytes`.

    The dataset is read in the parent process, afresh for each epoch, and its elements are the items. The signature
    comes from its `element_spec`. A dataset that shuffles itself cannot be resumed exactly: shuffle in the loader.
    """

    def __init__(self, dataset: Any) -> None:
        from genloader.frameworks.elements import elements_of  # not at the top, as workers import this module

        self._elements, self.signature = elements_of(dataset)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_elements": None}

    def items(self) -> Iterable[Any]:
        return self._elements

    def sample(self, item: Any, rng: np.random.Generator) -> Any:
        return item
