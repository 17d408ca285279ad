"""What other libraries' datasets give, as NumPy arrays in the structure of a signature."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from genloader.pipeline.seeding import first_draw, seed_generator
from genloader.snapshot.copying import Copy
from genloader.spec.signature import Slot

_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})


def declared(signature: Any) -> Any:
    """The signature with a `Field` in place of any `tf.TensorSpec`, so that no worker needs TensorFlow for it."""
    return Slot.fill(signature, [slot.field for slot in Slot.all(signature)])


def fitted(signature: Any, value: Any, convert: Callable[[Any], Any]) -> Any:
    """The value in the signature's structure, with `convert` applied to each leaf, and without any further keys.

    A part that does not fit the signature stays as it is, for the loader's error to describe.
    """
    if isinstance(signature, dict):
        if isinstance(value, Mapping) and all(key in value for key in signature):
            return {key: fitted(part, value[key], convert) for key, part in signature.items()}
    elif isinstance(signature, tuple):
        if isinstance(value, Mapping) and all(isinstance(part, dict) for part in signature):
            return tuple(fitted(part, value, convert) for part in signature)
        if isinstance(value, tuple | list) and len(value) == len(signature):
            return tuple(fitted(*pair, convert) for pair in zip(signature, value))
    else:
        return convert(value)
    return value


def as_numpy(value: Any) -> Any:
    """The value with its tensors and images as NumPy arrays.

    The arrays are copies, as the dataset may keep or reuse its own, and a wrapper may work in place.
    """
    if type(value) in _PLAIN or isinstance(value, np.generic):
        return value
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, list | tuple):
        is_plain = _PLAIN.issuperset(map(type, value))
        return value if is_plain else (list if isinstance(value, list) else tuple)(map(as_numpy, value))
    if isinstance(value, Mapping):
        return {key: as_numpy(part) for key, part in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "requires_grad"):  # It is a tensor of PyTorch's, which NumPy may not take as it is.
        is_bfloat = str(value.dtype) == "torch.bfloat16"
        return (value.float() if is_bfloat else value).to_dense().numpy(force=True).copy()
    if hasattr(value, "toarray"):
        return value.toarray()
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return np.asarray(value).copy()
    return value


def is_a(value: Any, library: str, name: str) -> bool:
    """Whether the value is an instance of a library's class. It goes by names, so the library is not imported."""
    return any(kind.__name__ == name and kind.__module__.partition(".")[0] == library for kind in type(value).__mro__)


class SeededCopy:
    """A copy of a user's dataset, whose random generators get each item's own draws from `rng`."""

    def __init__(self, copy: Copy) -> None:
        self.dataset = copy.value
        # A generator's first state counts too, so that two datasets which differ only in a seed still differ.
        self._generators = [(generator, first_draw(generator)) for generator in copy.generators]

    def seed(self, rng: np.random.Generator) -> None:
        for generator, own in self._generators:
            seed_generator(generator, own ^ int(rng.integers(2**63)))
