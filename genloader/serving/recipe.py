"""All that a `Preprocessor` consists of, and how it turns inputs into a batch.

New inputs have no labels, but the steps expect whole samples. So each field that the model's inputs do not depend on
gets a *stand-in*, which goes through the steps and is then dropped.
"""

import dataclasses
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from genloader.errors import refusal
from genloader.pipeline.segments import samples_in
from genloader.pipeline.steps import TransformStep, batch_steps_for, steps_for
from genloader.pipeline.transform import Transform
from genloader.spec.block import RowBuffer
from genloader.spec.field import Field
from genloader.spec.layout import Layout
from genloader.spec.signature import Signature, Slot, batched
from genloader.stream import rows

Values = dict[int, Any]  # some of a sample's values, by the numbers of their fields


@dataclasses.dataclass
class StandIn:
    """What takes the place of a label.

    Attributes:
        value: The value itself, or None for zeros or empty strings.
        axes: For each axis of a blank value, the axis of the sample's first field that it is as long as, or None.
    """

    value: Any = None
    axes: Sequence[int | None] = ()

    def made(self, field: Field, first: Any) -> Any:
        if self.value is not None:
            return self.value
        follows = [*self.axes, *[None] * len(field.shape)]
        shape = [size or (0 if axis is None else first.shape[axis]) for size, axis in zip(field.shape, follows)]
        return (np.full(shape, "", object) if field.dtype == "string" else np.zeros(shape, field.dtype))[()]


@dataclasses.dataclass
class PassedOver(Transform):
    """Takes the place of a step that acts only on a label. It gives a stand-in for what that step would give."""

    path: tuple
    result: Field
    stand_in: StandIn

    def output_signature(self, signature: Signature) -> Signature:
        self._slot, self._first = Slot(tuple(self.path), self.result), Slot.find(signature)
        return self._slot.put(signature, self.result)

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        return self._slot.put(sample, self.stand_in.made(self.result, self._first.get(sample)))


class Reader:
    """Turns one input into the values of a source's samples."""

    def setup(self) -> None:
        """Runs once for each copy, before its first input."""

    def read(self, given: Any, layout: Layout, needed: Sequence[int]) -> Iterable[Values]:
        """For each sample of the input, at least the `needed` fields of the layout."""
        raise NotImplementedError


@dataclasses.dataclass
class Recipe:
    """`signature` is that of the source before any step. `stand_ins` go by the numbers of its fields."""

    reader: Reader
    signature: Signature
    stand_ins: dict[int, StandIn]
    steps: list[Transform]
    batch_steps: list[Transform]
    pad_to_multiple_of: int | None
    class_names: list | None


class NoDraws(np.random.Generator):
    """The `rng` of a step in a preprocessor. Any use of it raises."""

    def __init__(self, name: str) -> None:
        super().__init__(np.random.PCG64(0))
        self._name = name

    def __getattribute__(self, name: str) -> Any:
        return super().__getattribute__(name) if name.startswith("_") else refuse_draws(self._name)


def refuse_draws(name: str) -> NoReturn:
    raise refusal(
        f"{name} draws random numbers or reads the epoch, so a Preprocessor could not give one result for one input. "
        "Make it from the validation pipe.",
        ValueError,
    )


class Runner:
    """Runs a recipe, in one thread at a time."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self.layout = recipe, Layout(recipe.signature, "The input")
        self.steps = steps_for(recipe.steps, recipe.signature)
        self._row_layout = self.steps[-1].layout if self.steps else self.layout
        self.batch_steps = batch_steps_for(recipe.batch_steps, self._row_layout.signature)
        self._batch_layouts = [Layout(batched(step.layout.signature), step.name) for step in self.batch_steps]
        self._whole = (self.batch_steps[-1].layout if self.batch_steps else self._row_layout).signature
        self.signature = inputs_in(self._whole, self._whole)
        self._rngs = {step: NoDraws(step.name) for step in (*self.steps, *self.batch_steps)}
        recipe.reader.setup()
        for step in self._rngs:
            step.actor.setup()

    def batch_of_inputs(self, inputs: Iterable[Any]) -> Any:
        recipe = self._recipe
        needed = [number for number in range(len(self.layout.fields)) if number not in recipe.stand_ins]
        read = (values for given in inputs for values in recipe.reader.read(given, self.layout, needed))
        return self.batch_of_samples([self.completed(values, recipe.stand_ins) for values in read])

    def completed(self, values: Values, stand_ins: dict[int, StandIn]) -> Any:
        """The whole sample, with a stand-in for each value that is not given."""
        listed = [
            values[number] if number in values else stand_ins[number].made(field, values.get(0))
            for number, field in enumerate(self.layout.fields)
        ]
        return self.layout.conform(self.layout.pack(listed))

    def batch_of_samples(self, samples: list) -> Any:
        for step in self.steps:
            samples = list(self.through(step, samples))
        if not samples:
            raise ValueError("The inputs gave no samples, as when a series is shorter than its window.")
        batch = self._batched(samples)
        for step, layout in zip(self.batch_steps, self._batch_layouts):
            batch = layout.conform(step.on_batch(batch, len(samples), self.rng_for(step)))
        return inputs_in(batch, self._whole)

    def through(self, step: TransformStep, samples: list) -> Iterator[Any]:
        rng = self.rng_for(step)
        for sample in samples:
            if step.one_to_one:
                yield step.layout.conform(step.single()(sample, rng))
            else:
                yield from samples_in(step.expand(sample, rng))

    def rng_for(self, step: TransformStep) -> np.random.Generator:
        return self._rngs[step]

    def _batched(self, samples: list) -> Any:
        layout = self._row_layout
        buffer = RowBuffer(layout, len(samples), encodes=True)
        for sample in samples:
            buffer.add(sample)
        multiple = self._recipe.pad_to_multiple_of
        columns = [
            rows.padded(column, field, sys.maxsize, multiple) if None in field.shape else column
            for column, field in zip(buffer.rows().columns, layout.fields)
        ]
        return layout.pack(columns)


def inputs_in(sample: Any, signature: Signature) -> Any:
    """The part that a model takes. Keras reads a tuple as `(x, y)`. Of a dict, it is all but the marked labels."""
    if isinstance(signature, tuple):
        return sample[0]
    if isinstance(signature, dict):
        return {key: sample[key] for key, part in signature.items() if not is_label(part)}
    return sample


def is_label(part: Signature) -> bool:
    return isinstance(part, Field) and part.meta.get("kind") in ("label", "multi_label")


def copied(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value
