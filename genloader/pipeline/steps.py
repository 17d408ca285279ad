"""The steps of a pipe: what is known of each one, and how it is called.

A source is step 0, and its transforms follow. A step has a *single form* (`sample`, `apply` or `generate`), a *block
form* (`sample_many` or `apply_many`), or both. A step that has both promises that they give the same samples.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import GeneratorType
from typing import Any, Literal

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.pipeline import own_arrays
from genloader.pipeline.draws import Rng, Rngs
from genloader.pipeline.failures import without_failed
from genloader.pipeline.functions import Filter, FlatMap, FunctionTransform, Map, is_vectorized
from genloader.pipeline.transform import Check, Transform
from genloader.snapshot.copying import shallow_copy
from genloader.snapshot.digest import Digest
from genloader.spec.block import Block, RowBuffer, Rows, with_blocks
from genloader.spec.layout import Layout
from genloader.spec.signature import Signature, as_fields, named_fields, nominal_bytes
from genloader.user_code import is_ours

Forms = Literal["single", "block", "both"]

_BASE_CLASSES = "Source", "SourceWrapper", "Transform"


def forms_of(actor: Any, single: str, block: str) -> Forms:
    """The last class to write either form decides, as a form that it only inherits would miss its change."""
    if not getattr(actor, "__dict__", {}).keys().isdisjoint([single, block, "generate"]):
        return "single"
    return _forms_of_class(type(actor), single, block)  # type: ignore[arg-type]


@functools.lru_cache(256)
def _forms_of_class(kind: type, single: str, block: str) -> Forms:
    for base in kind.__mro__:
        written = {name for name in (single, "generate", block) if _is_written(vars(base).get(name))}
        if block in written:
            return "both" if len(written) > 1 or is_ours(base) else "block"  # A built-in always has both.
        if written:
            break
    return "single"


def _is_written(method: Any) -> bool:
    """Whether it is a method of its own, and not the default of one of our base classes."""
    if not callable(method):
        return False
    owner = getattr(method, "__qualname__", "").partition(".")[0]
    return not (owner in _BASE_CLASSES and is_ours(method))


class Step:
    """A source, which takes items, or a transform, which takes samples.

    Attributes:
        actor: The source or transform whose methods are called.
        number: Its place in the pipe, which keys its draws.
        label: Its name in `stats()`. A source has none, as it is given all the time that is left over.
        input: The layout of the samples that it gets, or None for a source.
        layout: The layout of the samples that it gives.
        fan_out: How many samples it gives for each item or sample, if that is fixed.
        one_to_one: Whether it returns one sample. Otherwise it is called through `expand`.
        draws: Whether it may use `rng`. Otherwise it is not given a generator of its own.
        is_check: Whether it is a `Check`, which changes no sample and loses only the sample that it raises for.
        selects: Whether it is a vectorized `Filter`, which gets blocks through `kept` and leaves rows out.
        ragged_tile: How many rows of unknown size a block may have, if a call costs so much that it needs many.
        branches: For a mix, the steps of each of its sources.
    """

    actor: Any
    layout: Layout
    input: Layout | None = None
    number, label = 0, ""
    methods = "sample", "sample_many"
    forms: Forms = "single"
    fan_out: int | None = 1
    one_to_one = True
    draws = True
    ragged_tile = 0
    is_check = selects = False
    branches: Sequence[list["Step"]] = ()

    @property
    def row_bytes(self) -> int:
        return max(nominal_bytes(layout.signature) for layout in (self.input or self.layout, self.layout))

    def rng_from(self, rng: np.random.Generator) -> np.random.Generator:
        """Its own generator for the item that `rng` is for."""
        return rng.for_stage(self.number) if self.number and self.draws and isinstance(rng, Rng) else rng

    def single(self) -> Callable[[Any, Any], Any]:
        """The function of one value and its generator. What it gives has yet to be cast."""
        return self._block_of_one if self.forms == "block" else getattr(self.actor, self.methods[0])

    def many(self, values: Any, rngs: Sequence) -> Any:
        """The `Rows` for some items or rows. A source that has both forms may decline, with `NotImplemented`."""
        block = getattr(self.actor, self.methods[1])(values.block() if self.input else values, rngs)
        is_declined = block is NotImplemented and self.forms == "both" and not self.input
        return block if is_declined else Rows.of(self.layout, block, len(values))

    def many_untouched(self, values: Any, rngs: Sequence) -> Any:
        """As `many`, but the values can still be tried one by one if the user's code changes them and then fails."""
        return self.many(values if is_ours(type(self.actor)) and self.forms == "both" else values.copy(), rngs)

    def kept(self, rows: Rows, rngs: Sequence) -> np.ndarray:
        """Which rows a step that selects keeps. It gets a copy, as it may change them."""
        return self.actor._kept_rows(rows.copy(), rngs)

    def expand(self, value: Any, rng: np.random.Generator) -> Iterator[Any]:
        """What `generate` yields, as cast samples and `Rows`."""
        layout = self.layout
        for made in without_failed(self.generated(value, rng)):
            yield Rows.of(layout, made.columns, None) if type(made) is Block else layout.conform(made)

    def generated(self, value: Any, rng: np.random.Generator) -> Iterable[Any]:
        """What `generate` yields, as it is."""
        made = self.actor.generate(value, rng)
        if type(made) is GeneratorType:  # The checks below take longer than a cheap sample does.
            return made
        if isinstance(made, tuple | Mapping | str | bytes) or not np.iterable(made):
            raise SignatureError(
                f"{self.layout.maker} returned {brief(made)}. Use `yield` for each sample, or return a list."
            )
        return with_blocks(made)

    def _block_of_one(self, value: Any, rng: np.random.Generator) -> Any:
        values: Any = [value]
        if self.input:
            (buffer := RowBuffer(self.input, 1)).add(value)
            values = buffer.rows()
        return next(iter(self.many(values, Rngs.of(rng, 1))))


class TransformStep(Step):
    """A transform that is bound to the signature of the samples that it gets.

    A transform may keep what `output_signature` tells it, and may serve several pipes. So the step calls a shallow
    copy of the user's `transform`, and makes that copy again when the transform has changed.
    """

    methods = "apply", "apply_many"

    def __init__(self, transform: Transform, signature: Signature, number: int) -> None:
        if not isinstance(transform, Transform):
            fix = "Add () to make one." if isinstance(transform, type) else "Wrap a function in Map, FlatMap or Filter."
            raise TypeError(f"Expected a Transform; got {brief(transform)}. {fix}")
        self.transform, self.number, self.name = transform, number, _name_of(transform)
        self.label, maker = f"{number}. {self.name}", f"Step {number}, {self.name}"
        if isinstance(transform, Map | FlatMap) and transform.signature is None:
            maker += ", given no signature= and so declared as its input"
        self.input = Layout(signature, maker)
        self.is_check = isinstance(transform, Check)
        self.one_to_one = type(transform).generate is Transform.generate
        self.forms = self._forms_of(transform)
        self.selects = self.forms == "block" and not self.one_to_one
        self.layout = Layout(as_fields(transform.output_signature(signature)), maker)
        self.fan_out = 1 if self.one_to_one else transform.fan_out(signature)
        self.at_most_one = self.fan_out == 1 or isinstance(transform, Filter)
        self._bind(shallow_copy(transform, _learns))

    def single(self) -> Callable[[Any, Any], Any]:
        assert self.input
        call = super().single()
        return own_arrays.applying(call, self.input.signature, self._exposed) if self._exposed else call

    def generated(self, value: Any, rng: np.random.Generator) -> Iterable[Any]:
        call = super().generated
        return own_arrays.generated(call, self._exposed, value, rng) if self._exposed else call(value, rng)

    def on_batch(self, batch: Any, size: int, rng: np.random.Generator) -> Any:
        """As a batch transform. The rows of a batch share one generator."""
        if self.forms == "block":
            return self.actor.apply_many(batch, Rngs.of(rng, size))
        return self.actor.apply(batch, rng)

    def _follow_changes(self) -> None:
        if Digest(self.transform) == self._digest:
            return
        assert self.input
        actor = shallow_copy(self.transform, _learns)
        signature = as_fields(actor.output_signature(self.input.signature))
        fan_out = 1 if self.one_to_one else actor.fan_out(self.input.signature)
        then = _described(self.layout.signature), self.fan_out, self.forms
        if (_described(signature), fan_out, self._forms_of(actor)) != then:
            difference = f"its samples were {self.layout.signature}, and would be {signature}"
            if fan_out != self.fan_out:
                difference = "it would give another number of samples"
            raise SignatureError(
                f"{self.name} was changed after its pipe was built, and {difference}. "
                "Build the pipe and its loader again."
            )
        self._bind(actor)

    def _bind(self, actor: Transform) -> None:
        self.actor, self._digest = actor, Digest(self.transform)
        is_plain_function = type(actor) in (Map, FlatMap, Filter) and self.forms == "single"
        self.draws = not is_plain_function or getattr(actor, "_takes_rng", True)
        assert self.input
        # The arrays that the user's code gets in a single sample. A block is always a copy.
        exposed = actor._gl_exposed(self.input.signature) if self.forms != "block" else []
        self._exposed = [slot for slot in exposed if slot.field.shape]

    def _forms_of(self, transform: Transform) -> Forms:
        kind = type(transform)
        forms = forms_of(transform, *self.methods) if self.one_to_one else "single"
        if is_vectorized(transform):
            if forms == "single" and kind.generate is not Filter.generate:
                raise TypeError(f"{kind.__name__} overrides a method for single samples, so it cannot be vectorized.")
            return "block"
        if getattr(kind, "apply_many", None) is Map.apply_many:  # which is for a vectorized function alone
            return "single"
        if self.one_to_one and forms == "single" and kind.apply is Transform.apply:
            raise TypeError(
                f"{kind.__name__} needs an apply(sample, rng) or a generate(sample, rng) method, "
                "or else apply_many(samples, rngs)."
            )
        return forms


def _name_of(transform: Transform) -> str:
    name = type(transform).__name__
    if isinstance(transform, FunctionTransform):
        return f"{name}({getattr(transform.fn, '__name__', type(transform.fn).__name__)})"
    return name


def _learns(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, Transform) and kind.output_signature is not Transform.output_signature


def _described(signature: Signature) -> str:
    """With the fields' meta, which later steps have learnt from, and which comparisons of fields ignore."""
    return repr([(name, field, field.meta) for name, field in named_fields(signature).items()])


def steps_for(transforms: Iterable[Transform], signature: Signature, first_number: int = 1) -> list[TransformStep]:
    steps = []
    for number, transform in enumerate(transforms, first_number):
        steps.append(TransformStep(transform, signature, number))
        signature = steps[-1].layout.signature
    return steps


def batch_steps_for(transforms: Iterable[Transform], signature: Signature) -> list[TransformStep]:
    steps = steps_for(transforms, signature)
    for step in steps:
        if not step.one_to_one:
            raise ValueError(f"A batch transform makes one batch of another with apply(), which {step.name} does not.")
    return steps


def every_step(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps, and those in the branches of their mixes."""
    for step in steps:
        for branch in step.branches:
            yield from every_step(branch)
        yield step
