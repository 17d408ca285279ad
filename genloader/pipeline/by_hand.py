"""Lets a step be tried on one sample outside a pipe, where no signature has been declared for it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from genloader.snapshot.copying import shallow_copy
from genloader.spec.block import Block
from genloader.spec.field import Field
from genloader.spec.layout import Layout
from genloader.spec.signature import as_fields, branches, rebuilt


def tried_by_hand(transform: Any, sample: Any, rng: np.random.Generator, is_one_to_one: bool) -> Any:
    twin, before, after = _prepared_for(transform, sample)
    if is_one_to_one:
        return after.conform(twin.apply(before.conform(sample), rng))
    return list(map(after.conform, Block.samples(twin.generate(before.conform(sample), rng), after.signature)))


def _prepared_for(transform: Any, sample: Any) -> tuple[Any, Layout, Layout]:
    """A copy of the transform that is ready for the sample, with the layouts of what it takes and what it gives."""
    twin, name = shallow_copy(transform, lambda part: hasattr(part, "output_signature")), type(transform).__name__
    before = _signature_of(sample)
    after = as_fields(twin.output_signature(before))
    twin.setup()
    return twin, Layout(before, "The sample"), Layout(after, name)


def _signature_of(sample: Any) -> Any:
    if isinstance(sample, tuple | Mapping):
        return rebuilt(sample, [_signature_of(part) for _, part in branches(sample)])
    array = np.asarray(sample)
    return Field(array.shape, "string" if array.dtype.kind in "OSUT" else array.dtype)


def make_usable_by_hand(kind: type) -> None:
    """Has the class's `apply` and `generate` take the signature from the sample, if they have been told none."""
    if declare := vars(kind).get("output_signature"):
        kind.output_signature = _noting_the_call(declare)  # type: ignore[attr-defined]
    for name in "apply", "generate":
        if (method := vars(kind).get(name)) and hasattr(kind.output_signature, "__wrapped__"):  # type: ignore[attr-defined]
            setattr(kind, name, _preparing_if_need_be(method))


def _noting_the_call(declare: Callable) -> Callable:
    @functools.wraps(declare)
    def output_signature(self: Any, signature: Any) -> Any:
        self._knows_signature = True
        return declare(self, signature)

    return output_signature


def _preparing_if_need_be(method: Callable) -> Callable:
    @functools.wraps(method)
    def call(self: Any, sample: Any, rng: np.random.Generator) -> Any:
        if self._knows_signature:
            return method(self, sample, rng)
        twin, before, _ = _prepared_for(self, sample)
        return method(twin, before.conform(sample), np.random.default_rng(rng))

    return call
