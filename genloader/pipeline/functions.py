"""Transforms made of plain functions."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from genloader.arguments import flag
from genloader.errors import brief
from genloader.pipeline.transform import Transform
from genloader.spec.field import Field
from genloader.spec.signature import Signature, as_fields, placed_fields
from genloader.spec.slot import Slot

_COMPANIONS = "mask", "boxes", "keypoints"


def takes_rng(fn: Callable, name: str = "rng") -> bool:
    try:
        return name in inspect.signature(fn).parameters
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
        before = dict(placed_fields(signature))
        after = [_still_marked(field, before.get(path)) for path, field in placed_fields(self.signature)]
        return Slot.fill(self.signature, after)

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
    With `field`, `fn` gets and returns that field alone, `signature` describes it alone, and the others pass untouched.
    If `vectorized`, it gets and returns blocks, as `Transform.apply_many` does, and `rngs=` if it has that parameter.
    """

    # Private to this class, as released subclasses may use the plain names.
    __slot: Slot | None = None
    __vectorized = False

    def __init__(
        self,
        fn: Callable,
        signature: Signature = None,
        *,
        field: int | str | Sequence[int | str] | None = None,
        vectorized: bool = False,
    ) -> None:
        super().__init__(fn, signature)
        self.__field = field
        if flag("vectorized", vectorized):
            if self._takes_rng and inspect.signature(fn).parameters["rng"].default is inspect.Parameter.empty:
                raise TypeError("A vectorized function gets rngs=, with a generator for each row, instead of rng=.")
            self.__vectorized, self._takes_rng = True, takes_rng(fn, "rngs")

    def output_signature(self, signature: Signature) -> Signature:
        if self.__field is None:
            return super().output_signature(signature)
        self.__slot = slot = Slot.find(signature, self.__field)
        return slot.put(signature, super().output_signature(slot.field))

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        if slot := self.__slot:
            return slot.put(sample, self._call(slot.get(sample), rng))
        if self._takes_rng:
            return self._call(sample, rng)
        return self.fn(*sample) if type(sample) is tuple else self.fn(sample)

    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        value = self.__slot.get(samples) if self.__slot else samples
        made = self.fn(*(value if type(value) is tuple else (value,)), **({"rngs": rngs} if self._takes_rng else {}))
        return self.__slot.put(samples, made) if self.__slot else made


def is_vectorized(transform: Transform) -> bool:
    return getattr(transform, "_Map__vectorized", False)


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
