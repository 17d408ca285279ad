"""The steps that follow a source in a pipe."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from genloader.errors import brief
from genloader.spec.signature import Field, Signature, as_fields, map_fields, named_fields

_COMPANIONS = "mask", "boxes", "keypoints"


class Transform:
    """A step of a pipe. Write `apply` for one sample to one, or `generate` for one to many.

    A sample arrives cast to the signature of the step before: as NumPy arrays and scalars, and `str` or `bytes`.
    Its arrays may be views of the source's own, so make new ones instead of changing them in place.
    """

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        """Returns the new sample. As a batch transform, it gets and returns a whole batch."""
        raise NotImplementedError

    def generate(self, sample: Any, rng: np.random.Generator) -> Iterable[Any]:
        """Yields any number of new samples."""
        yield self.apply(sample, rng)

    def output_signature(self, signature: Signature) -> Signature:
        """Returns the signature after this step, or raises `SignatureError` if the one before does not suit.

        It runs when the pipe is built. The pipe then takes a shallow copy of the transform, so this method may
        keep what it learns in attributes, and one transform can still serve several pipes.
        """
        return signature

    def fan_out(self, signature: Signature) -> int | None:
        """How many samples `generate` yields for each that it gets, if that is fixed. It keeps `len()` known."""
        return None

    def setup(self) -> None:
        """Runs once in each worker, before the first sample."""


def takes_rng(fn: Callable) -> bool:
    try:
        return "rng" in inspect.signature(fn).parameters
    except (TypeError, ValueError):  # some functions written in C have no signature
        return False


class FunctionTransform(Transform):
    """Calls a function as `Dataset.map` does."""

    def __init__(self, fn: Callable, signature: Signature = None) -> None:
        if not callable(fn):
            raise TypeError(f"{type(self).__name__} takes a function; got {brief(fn)}.")
        self.fn = fn
        self.signature = None if signature is None else as_fields(signature)
        self._takes_rng = takes_rng(fn)

    def output_signature(self, signature: Signature) -> Signature:
        if self.signature is None:
            return signature
        before, names = dict(named_fields(signature)), (name for name, _ in named_fields(self.signature))
        return map_fields(lambda field: _still_marked(field, before.get(next(names))), self.signature)

    def _call(self, sample: Any, rng: np.random.Generator) -> Any:
        arguments = sample if type(sample) is tuple else (sample,)
        return self.fn(*arguments, rng=rng) if self._takes_rng else self.fn(*arguments)


def _still_marked(field: Field, before: Field | None) -> Field:
    """A mask, boxes or keypoints that keep their place and first two axes go on moving with their image."""
    kind = before.meta.get("kind") if before and before.shape[:2] == field.shape[:2] else None
    return dataclasses.replace(field, meta={"kind": kind, **field.meta}) if kind in _COMPANIONS else field


class Map(FunctionTransform):
    """Replaces each sample with `fn(sample)`.

    A tuple is unpacked into arguments, and `fn` gets `rng=` if it has that parameter. Give `signature` if it changes.
    """

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        return self._call(sample, rng)


class FlatMap(FunctionTransform):
    """Replaces each sample with all that `fn(sample)` yields, or returns as a list. It is called as in `Map`."""

    def generate(self, sample: Any, rng: np.random.Generator) -> Iterable[Any]:
        return self._call(sample, rng)


class Filter(FunctionTransform):
    """Keeps the samples for which `fn(sample)` is true. It is called as in `Map`."""

    def __init__(self, fn: Callable) -> None:
        super().__init__(fn)

    def generate(self, sample: Any, rng: np.random.Generator) -> Iterable[Any]:
        return [sample] if self._call(sample, rng) else []
