"""Steps made of plain functions: `Map`, `FlatMap` and `Filter`."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from genloader.arguments import flag
from genloader.errors import SignatureError, brief
from genloader.pipeline.draws import Rngs
from genloader.pipeline.transform import Transform
from genloader.spec.block import RowBuffer, Rows
from genloader.spec.field import Field
from genloader.spec.layout import Layout
from genloader.spec.signature import Signature, Slot, as_fields, map_fields, placed_fields

_UNPREPARED = "must see the signature first. Call its output_signature() from yours."


def takes_rng(fn: Callable, name: str = "rng") -> bool:
    try:
        return name in inspect.signature(fn).parameters
    except (TypeError, ValueError):  # some functions written in C have no signature
        return False


class FunctionTransform(Transform):
    """Calls a function as `Dataset.map` does."""

    def __init__(self, fn: Callable, signature: Signature = None) -> None:
        if type(fn).__call__ is Transform.__call__:
            raise TypeError(f"{type(self).__name__} takes a function, but {brief(fn)} is a step. Pipe it by itself.")
        if not callable(fn):
            raise TypeError(f"{type(self).__name__} takes a function; got {brief(fn)}.")
        self.fn = fn
        self.signature = None if signature is None else as_fields(signature)
        self._takes_rng = takes_rng(fn)

    def output_signature(self, signature: Signature) -> Signature:
        self._takes_rng = takes_rng(self.fn)
        return self._signature_of_result(as_fields(signature))

    def _signature_of_result(self, given: Signature) -> Signature:
        """The signature of what the function returns, with the pads and meta that `signature` does not restate."""
        step = f"{type(self).__name__}({getattr(self.fn, '__name__', type(self.fn).__name__)})"
        given = map_fields(lambda field: _after_function(field, step), given)
        if self.signature is None:
            return given
        declared, before = as_fields(self.signature), dict(placed_fields(given))
        after = [_completed(new, before.get(path), step) for path, new in placed_fields(declared)]
        if _loses_a_companion(list(before.values()), after):
            after = [field if "kind" in field.meta else _with_meta(field, unmarked_by=step) for field in after]
        return Slot.fill(declared, after)

    def _gl_exposed(self, signature: Signature) -> list[Slot]:
        return Slot.all(signature)

    def _call(self, sample: Any, rng: np.random.Generator) -> Any:
        arguments = sample if type(sample) is tuple else (sample,)
        return self.fn(*arguments, rng=rng) if self._takes_rng else self.fn(*arguments)


def _with_meta(field: Field, **meta: Any) -> Field:
    return dataclasses.replace(field, meta={**field.meta, **meta})


def _loses_a_companion(before: list[Field], after: list[Field]) -> bool:
    """Whether a mask, boxes or keypoints may now be in a field that is not marked as such."""
    if any("unmarked_by" in field.meta and "kind" not in field.meta for field in before):
        return True
    old, new = ([field.meta.get("kind") for field in fields] for fields in (before, after))
    return any(new.count(kind) < old.count(kind) for kind in ("mask", "instance_masks", "boxes", "keypoints"))


def _after_function(field: Field, step: str) -> Field:
    """A spectrogram's pad is a level in decibels, which means nothing once a function has rescaled the values."""
    if field.pad and field.meta.get("kind") == "spectrogram":
        return _with_meta(field, pad_unknown_after=step)
    return field


def _completed(new: Field, old: Field | None, step: str) -> Field:
    """The declared field, with the pad and meta of the field that it replaces wherever it states none of its own.

    It replaces the field that was in its place if the two have equally many axes, or the same first two axes. For a
    video or a volume it takes the first three, so that one frame or slice is a new field.
    """
    if old is None or (old.dtype == "string") != (new.dtype == "string"):
        return new
    count = 3 if old.meta.get("kind") in ("video", "volume") else 2
    if len(old.shape) != len(new.shape) and old.shape[:count] != new.shape[:count]:
        return new
    meta = {**old.meta, **new.meta}
    if new.states_pad:
        meta.pop("pad_unknown_after", None)
        return Field(new.shape, new.dtype, new.pad, meta=meta)
    try:
        return Field(new.shape, new.dtype, old.pad, meta=meta)
    except SignatureError:  # the new dtype cannot hold the pad
        return Field(new.shape, new.dtype, meta={**meta, "pad_unknown_after": step})


class Map(FunctionTransform):
    """Replaces each sample with `fn(sample)`.

    A tuple is unpacked into arguments, and `fn` gets `rng=` if it has that parameter.

    Args:
        fn: Returns the new sample.
        signature: The signature of the result, if it differs. Fields keep the pad and meta that it does not restate.
        field: Makes `fn` get and return this field alone, and `signature` describe it alone.
        vectorized: Makes `fn` get and return blocks, as `Transform.apply_many` does. It then gets `rngs=` if it has
            that parameter.
    """

    field: int | str | Sequence[int | str] | None = None
    vectorized = False
    _slot: Slot | None = None
    _layouts: tuple[Layout, Layout] | None = None  # of the blocks that a vectorized function gets and returns

    def __init__(
        self,
        fn: Callable,
        signature: Signature = None,
        *,
        field: int | str | Sequence[int | str] | None = None,
        vectorized: bool = False,
    ) -> None:
        super().__init__(fn, signature)
        self.field, self.vectorized = field, flag("vectorized", vectorized)
        if self.vectorized:
            _refuse_unfilled_rng(fn)
            self._takes_rng = takes_rng(fn, "rngs")

    def output_signature(self, signature: Signature) -> Signature:
        before = as_fields(signature)
        if self.vectorized:
            _refuse_unfilled_rng(self.fn)
        self._takes_rng = takes_rng(self.fn, "rngs" if self.vectorized else "rng")
        self._slot = None if self.field is None else Slot.find(before, self.field)
        if self._slot:
            after = self._slot.put(before, self._signature_of_result(self._slot.field))
        else:
            after = self._signature_of_result(before)
        self._layouts = (Layout(before, "Map"), Layout(after, "Map")) if self.vectorized else None
        return after

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        if self.vectorized:
            return self._apply_as_block(sample, rng)
        if self.field is not None:
            slot = self._found_slot()
            return slot.put(sample, self._call(slot.get(sample), rng))
        if self._takes_rng:
            return self._call(sample, rng)
        return self.fn(*sample) if type(sample) is tuple else self.fn(sample)

    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        slot = None if self.field is None else self._found_slot()
        value = slot.get(samples) if slot else samples
        arguments = value if type(value) is tuple else (value,)
        made = self.fn(*arguments, rngs=rngs) if self._takes_rng else self.fn(*arguments)
        return slot.put(samples, made) if slot else made

    def _apply_as_block(self, sample: Any, rng: np.random.Generator) -> Any:
        """Serves a user's step that holds this one and calls `apply`, with a sample or, in a loader, with a batch."""
        if not self._layouts:
            raise TypeError(f"A vectorized Map {_UNPREPARED}")
        before, after = self._layouts
        first = Slot.find(before.signature)
        if np.ndim(rows := first.get(sample)) > len(first.field.shape):
            return Map.apply_many(self, sample, Rngs.of(rng, len(rows)))
        (buffer := RowBuffer(before, 1)).add(sample)
        return next(iter(Rows.of(after, Map.apply_many(self, buffer.rows().block(), Rngs.of(rng, 1)), 1)))

    def _gl_exposed(self, signature: Signature) -> list[Slot]:
        return [self._slot] if self._slot and type(self) is Map else Slot.all(signature)

    def _found_slot(self) -> Slot:
        if not self._slot:
            raise TypeError(f"A Map with field= {_UNPREPARED}")
        return self._slot


def _refuse_unfilled_rng(fn: Callable) -> None:
    """Raises if a vectorized function would be left without the generator that it asks for."""
    if not takes_rng(fn):
        return
    default = inspect.signature(fn).parameters["rng"].default
    if default is inspect.Parameter.empty or (default is None and not takes_rng(fn, "rngs")):
        raise TypeError(
            "A vectorized function gets rngs=, with a generator for each row, instead of rng=. Give it that parameter, "
            "so that its draws can be repeated. If it draws nothing, wrap it in a function that has no rng."
        )


def is_vectorized(transform: Transform) -> bool:
    return isinstance(transform, Map | Filter) and transform.vectorized


class FlatMap(FunctionTransform):
    """Replaces each sample with all that `fn(sample)` yields, or returns as a list. It is called as in `Map`."""

    def generate(self, sample: Any, rng: np.random.Generator) -> Iterable[Any]:
        return self._call(sample, rng)


class Filter(FunctionTransform):
    """Keeps the samples for which `fn(sample)` is true. It is called as in `Map`.

    With `vectorized=True`, `fn` gets a block, and returns a truth value for each row.
    """

    vectorized = False

    def __init__(self, fn: Callable, *, vectorized: bool = False) -> None:
        super().__init__(fn)
        self.vectorized = flag("vectorized", vectorized)

    def output_signature(self, signature: Signature) -> Signature:
        if self.vectorized:
            _refuse_unfilled_rng(self.fn)
            self._layout = Layout(as_fields(signature), "Filter")
        self._takes_rng = takes_rng(self.fn, "rngs" if self.vectorized else "rng")
        return signature if self.signature is None else super().output_signature(signature)

    def generate(self, sample: Any, rng: np.random.Generator) -> Iterable[Any]:
        if not self.vectorized:
            return [sample] if self._call(sample, rng) else []
        (buffer := RowBuffer(self._layout, 1)).add(sample)
        return [sample] if self._kept_rows(buffer.rows(), Rngs.of(rng, 1))[0] else []

    def _kept_rows(self, rows: Rows, rngs: Sequence[np.random.Generator]) -> np.ndarray:
        block = rows.block()
        arguments = block if type(block) is tuple else (block,)
        kept = np.asarray(self.fn(*arguments, rngs=rngs) if self._takes_rng else self.fn(*arguments))
        if kept.shape != (len(rows),) or kept.dtype != bool:
            raise SignatureError(
                f"A vectorized Filter must return one bool for each of its {len(rows)} rows, but it gave "
                f"{kept.dtype} of shape {kept.shape}."
            )
        return kept
