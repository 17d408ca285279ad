"""The steps of a flat pipe: what is known of each, and how it is called."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import GeneratorType
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.pipeline.blocks import Rngs, block_method, outranks_single
from genloader.pipeline.copies import own_copy
from genloader.pipeline.failures import without_failed
from genloader.pipeline.functions import Filter, FlatMap, FunctionTransform, Map, is_vectorized
from genloader.pipeline.transform import Check, Transform
from genloader.spec.block import Rows, Sheet
from genloader.spec.layout import Layout
from genloader.spec.signature import Signature, as_fields, nominal_bytes


class Stage:
    """A source, which has `number` 0 and takes items, or a transform after it. The number keys its draws."""

    actor: Any
    layout: Layout  # of what it gives
    input: Layout | None = None
    number, label = 0, ""
    methods = "sample", "sample_many"
    fan_out: int | None = 1
    one_to_one = True  # or else it is called through `expand`
    draws = True  # or else it need not be given its own generator
    yields_blocks = False  # from `expand`
    takes_blocks = False
    is_rowwise = False
    is_check = False  # it changes no sample, and one that it raises for is lost as a `Failed` is
    branches: Sequence[list["Stage"]] = ()  # of a mix

    @property
    def needs_blocks(self) -> bool:
        """Its results may depend on which rows share a call, so that must be fixed."""
        return self.takes_blocks and not self.is_rowwise

    @property
    def row_bytes(self) -> int:
        return max(nominal_bytes(layout.signature) for layout in (self.input or self.layout, self.layout))

    def single(self) -> Callable[[Any, Any], Any]:
        """The function of one value and its generator. What it gives has yet to be cast."""
        return self._block_of_one if self.needs_blocks else getattr(self.actor, self.methods[0])

    def many(self, values: Any, rngs: Sequence) -> Any:
        """The `Rows` for some items or rows. A source may decline, with `NotImplemented`."""
        block = getattr(self.actor, self.methods[1])(values.block() if self.input else values, rngs)
        is_declined = block is NotImplemented and self.is_rowwise and not self.input
        return block if is_declined else Rows.of(self.layout, block, len(values))

    def expand(self, value: Any, rng: np.random.Generator) -> Iterator[Any]:
        """Cast samples, or `Rows` of them."""
        if self.yields_blocks:
            blocks = without_failed(self.actor.generate_blocks(value, rng))
            return (Rows.of(self.layout, block, None) for block in blocks)
        conform = self.layout.conform
        return (conform(one) for one in without_failed(self.raw(value, rng)))  # map() would end at a StopIteration

    def raw(self, value: Any, rng: np.random.Generator) -> Iterable[Any]:
        """What `generate` yields, as it is."""
        made = self.actor.generate(value, rng)
        if type(made) is GeneratorType:  # as the checks below take longer than a cheap sample does
            return made
        if isinstance(made, tuple | Mapping | str | bytes) or not np.iterable(made):
            raise SignatureError(
                f"{self.layout.maker} returned {brief(made)}. Use `yield` for each sample, or return a list."
            )
        return made

    def _find_block_forms(self, is_one_each: bool, has_single: bool) -> None:
        method = block_method(self.actor, self.methods[1], not has_single) if is_one_each else None
        self.takes_blocks, self.is_rowwise = bool(method), has_single and hasattr(method, "is_rowwise")
        self.yields_blocks = not self.one_to_one and hasattr(block_method(self.actor, "generate_blocks"), "is_rowwise")

    def _block_of_one(self, value: Any, rng: np.random.Generator) -> Any:
        if self.input:
            (sheet := Sheet(self.input, 1)).add(value)
        return next(iter(self.many(sheet.rows() if self.input else [value], Rngs.of(rng, 1))))


class TransformStage(Stage):
    methods = "apply", "apply_many"

    def __init__(self, transform: Transform, signature: Signature, number: int) -> None:
        if not isinstance(transform, Transform):
            fix = "Add () to make one." if isinstance(transform, type) else "Wrap a function in Map, FlatMap or Filter."
            raise TypeError(f"Expected a Transform; got {brief(transform)}. {fix}")
        kind, self.actor = type(transform), transform
        self.one_to_one, has_single = kind.generate is Transform.generate, kind.apply is not Transform.apply
        self._find_block_forms(self.one_to_one, has_single)
        if self.one_to_one and not (has_single or self.takes_blocks):
            raise TypeError(
                f"{kind.__name__} needs an apply(sample, rng) or a generate(sample, rng) method, "
                "or else apply_many(samples, rngs)."
            )
        self.number, self.name, self.is_check = number, kind.__name__, isinstance(transform, Check)
        if isinstance(transform, FunctionTransform):
            self.name += f"({getattr(transform.fn, '__name__', type(transform.fn).__name__)})"
            self.draws = kind not in (Map, FlatMap, Filter) or getattr(transform, "_takes_rng", True)
        if isinstance(transform, Map):
            if is_vectorized(transform) and not block_method(transform, "apply_many"):
                raise TypeError(f"{kind.__name__} overrides a method for single samples, so it cannot be vectorized.")
            if kind.apply_many is Map.apply_many:  # type: ignore[attr-defined]
                self.takes_blocks = self.one_to_one and is_vectorized(transform)
            self.draws = self.draws or self.takes_blocks
        self.label, maker = f"{number}. {self.name}", f"Stage {number}, {self.name}"
        if isinstance(transform, Map | FlatMap) and transform.signature is None:
            maker += ", given no signature= and so declared as its input"
        self.input, self.layout = (
            Layout(signature, maker),
            Layout(as_fields(transform.output_signature(signature)), maker),
        )
        self.fan_out = 1 if self.one_to_one else transform.fan_out(signature)
        self.at_most_one = self.fan_out == 1 or isinstance(transform, Filter)
        self.actor = own_copy(transform, (Transform,), _may_learn)
        self._is_block_only = not has_single or is_vectorized(transform) or outranks_single(transform, "apply_many")

    def on_batch(self, batch: Any, size: int, rng: np.random.Generator) -> Any:
        """As a batch transform. The rows of a batch share one generator."""
        return self.actor.apply_many(batch, Rngs.of(rng, size)) if self._is_block_only else self.actor.apply(batch, rng)


def _may_learn(transform: Transform) -> bool:
    """Other transforms stay shared, as a closure may refer to them too."""
    return type(transform).output_signature is not Transform.output_signature


def stages_for(transforms: Iterable[Transform], signature: Signature, first_number: int = 1) -> list[TransformStage]:
    stages = []
    for number, transform in enumerate(transforms, first_number):
        stages.append(TransformStage(transform, signature, number))
        signature = stages[-1].layout.signature
    return stages


def batch_stages(transforms: Iterable[Transform], signature: Signature) -> list[TransformStage]:
    stages = stages_for(transforms, signature)
    for stage in stages:
        if not stage.one_to_one:
            raise ValueError(f"A batch transform makes one batch of another with apply(), which {stage.name} does not.")
    return stages


def every(stages: Sequence[Stage]) -> Iterator[Stage]:
    """With those in the branches of mixes."""
    for stage in stages:
        yield from (inner for branch in stage.branches for inner in every(branch))
        yield stage
