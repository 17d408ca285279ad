"""Transforms made of plain functions."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from genloader.arguments import flag
from genloader.errors import GenloaderWarning, brief
from genloader.pipeline.blocks import Rngs
from genloader.pipeline.pad_watch import PadWatch, watched
from genloader.pipeline.redeclaring import redeclared, undeclared
from genloader.pipeline.transform import Transform
from genloader.spec.block import Rows, Sheet
from genloader.spec.layout import Layout
from genloader.spec.signature import Signature, as_fields
from genloader.spec.slot import Slot

_UNPREPARED = "must see the signature first. Call its output_signature() from yours."


def takes_rng(fn: Callable, name: str = "rng") -> bool:
    try:
        return name in inspect.signature(fn).parameters
    except (TypeError, ValueError):  # some functions written in C have no signature
        return False


class FunctionTransform(Transform):
    """Calls a function as `Dataset.map` does."""

    _pad_watch: PadWatch | None = None

    def __init__(self, fn: Callable, signature: Signature = None) -> None:
        if not callable(fn):
            raise TypeError(f"{type(self).__name__} takes a function; got {brief(fn)}.")
        self.fn = fn
        self.signature = None if signature is None else as_fields(signature)
        self._takes_rng = takes_rng(fn)

    def output_signature(self, signature: Signature) -> Signature:
        return self._signature_after(as_fields(signature), None)

    def _signature_after(self, signature: Signature, slot: Slot | None) -> Signature:
        """When the function gets this slot alone, or else the whole sample."""
        given = signature
        if slot:  # a function of this field alone may be giving it the move that another has had
            given = slot.field.with_history(slot.field.history.caught_up("fixed"))
        made = undeclared(given) if self.signature is None else redeclared(given, self.signature)
        signature, self._pad_watch = slot.put(signature, made) if slot else made, None
        if self.signature is None:
            step = f"{type(self).__name__}({getattr(self.fn, '__name__', type(self.fn).__name__)})"
            slots = [Slot(slot.path, made)] if slot else Slot.all(signature)
            signature, self._pad_watch = watched(step, signature, slots)
        return signature

    def _call(self, sample: Any, rng: np.random.Generator) -> Any:
        arguments = sample if type(sample) is tuple else (sample,)
        return self.fn(*arguments, rng=rng) if self._takes_rng else self.fn(*arguments)


class Map(FunctionTransform):
    """Replaces each sample with `fn(sample)`.

    A tuple is unpacked into arguments, and `fn` gets `rng=` if it has that parameter. Give `signature` if it changes.
    With `field`, `fn` gets and returns that field alone, `signature` describes it alone, and the others pass untouched.
    If `vectorized`, it gets and returns blocks, as `Transform.apply_many` does, and `rngs=` if it has that parameter.
    """

    # Private to this class, as released subclasses may use the plain names.
    __field: int | str | Sequence[int | str] | None = None
    __slot: Slot | None = None
    __vectorized = False
    __layouts: tuple[Layout, Layout] | None = None  # of what a vectorized one gets and gives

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
            if self._takes_rng:
                _check_unfilled_rng(inspect.signature(fn).parameters)
            self.__vectorized, self._takes_rng = True, takes_rng(fn, "rngs")

    def output_signature(self, signature: Signature) -> Signature:
        self.__slot = None if self.__field is None else Slot.find(signature, self.__field)
        after = self._signature_after(before := as_fields(signature), self.__slot)
        self.__layouts = (Layout(before, "Map"), Layout(after, "Map")) if self.__vectorized else None
        return after

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        if self.__vectorized:
            return self.__as_a_block(sample, rng)
        check = self._pad_watch.before(sample) if self._pad_watch else None
        if self.__field is not None:
            slot = self.__found_slot()
            made = slot.put(sample, self._call(slot.get(sample), rng))
        elif self._takes_rng:
            made = self._call(sample, rng)
        else:
            made = self.fn(*sample) if type(sample) is tuple else self.fn(sample)
        return check(made) if check else made

    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        check = self._pad_watch.before(samples) if self._pad_watch else None
        slot = None if self.__field is None else self.__found_slot()
        value = slot.get(samples) if slot else samples
        made = self.fn(*(value if type(value) is tuple else (value,)), **({"rngs": rngs} if self._takes_rng else {}))
        made = slot.put(samples, made) if slot else made
        return check(made) if check else made

    def __as_a_block(self, sample: Any, rng: np.random.Generator) -> Any:
        """For a transform that holds this one, and passes on a sample or, as a batch transform, a batch."""
        if not self.__layouts:
            raise TypeError(f"A vectorized Map {_UNPREPARED}")
        before, after = self.__layouts
        first = Slot.find(before.signature)
        if np.ndim(rows := first.get(sample)) > len(first.field.shape):
            return Map.apply_many(self, sample, Rngs.of(rng, len(rows)))
        (sheet := Sheet(before, 1)).add(sample)
        return next(iter(Rows.of(after, Map.apply_many(self, sheet.rows().block(), Rngs.of(rng, 1)), 1)))

    def __found_slot(self) -> Slot:
        if not self.__slot:
            raise TypeError(f"A Map with field= {_UNPREPARED}")
        return self.__slot


def _check_unfilled_rng(parameters: Mapping[str, inspect.Parameter]) -> None:
    advice = "A vectorized function gets rngs=, with a generator for each row, instead of rng=."
    if parameters["rng"].default is inspect.Parameter.empty:
        raise TypeError(advice)
    if parameters["rng"].default is None and "rngs" not in parameters:
        warnings.warn(f"{advice} What this one draws without them cannot be repeated.", GenloaderWarning, stacklevel=3)


def is_vectorized(transform: Transform) -> bool:
    return getattr(transform, "_Map__vectorized", False)


class FlatMap(FunctionTransform):
    """Replaces each sample with all that `fn(sample)` yields, or returns as a list. It is called as in `Map`."""

    def generate(self, sample: Any, rng: np.random.Generator) -> Iterable[Any]:
        check = self._pad_watch.before(sample) if self._pad_watch else None
        made = self._call(sample, rng)
        return map(check, made) if check and isinstance(made, list | Iterator) else made


class Filter(FunctionTransform):
    """Keeps the samples for which `fn(sample)` is true. It is called as in `Map`."""

    def __init__(self, fn: Callable) -> None:
        super().__init__(fn)

    def output_signature(self, signature: Signature) -> Signature:
        return signature if self.signature is None else super().output_signature(signature)

    def generate(self, sample: Any, rng: np.random.Generator) -> Iterable[Any]:
        return [sample] if self._call(sample, rng) else []
