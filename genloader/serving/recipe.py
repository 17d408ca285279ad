"""All that a `Preprocessor` consists of, and how it turns inputs into a batch.

The steps expect whole samples, but a new input has no label, and may lack columns that the model does not use. Each
such value is `Absent`, which raises if a step uses it. Only a label that the steps do use gets a *stand-in*, which
goes through the steps and is then dropped.
"""

import dataclasses
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from genloader.errors import refusal
from genloader.pipeline.draws import Rngs
from genloader.pipeline.failures import without_failed
from genloader.pipeline.steps import TransformStep, batch_steps_for, steps_for
from genloader.pipeline.transform import Transform
from genloader.serving.absent import Absent, PartialLayout, blank, is_absent, refuse_use, reporting_any_use
from genloader.spec.block import Block, RowBuffer, Rows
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
        return blank(field, shape)


@dataclasses.dataclass
class PassedOver(Transform):
    """Takes the place of a step that acts only on a label. What that step would give is absent, or a stand-in."""

    path: tuple
    result: Field
    stand_in: StandIn | None

    def output_signature(self, signature: Signature) -> Signature:
        self._slot, self._first = Slot(tuple(self.path), self.result), Slot.find(signature)
        return self._slot.put(signature, self.result)

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        if self.stand_in is None:
            return self._slot.put(sample, Absent(f"the label {self._slot}"))
        return self._slot.put(sample, self.stand_in.made(self.result, self._first.get(sample)))


class Reader:
    """Turns one input into the values of a source's samples."""

    def setup(self) -> None:
        """Runs once for each copy, before its first input."""

    def read(self, given: Any, layout: Layout, needed: Sequence[int]) -> Iterable[Values]:
        """For each sample of the input, at least the `needed` fields of the layout."""
        raise NotImplementedError

    def fields_read(self, layout: Layout) -> int | None:
        """How many of a sample's first fields every input gives. It is None if an input may give any of them."""
        return None

    def name_of(self, number: int, layout: Layout) -> str:
        """What an error calls the field with this number."""
        return layout.names[number]


@dataclasses.dataclass
class Recipe:
    """What a saved preprocessor holds.

    Attributes:
        signature: That of the source, before any step.
        stand_ins: By their numbers, the source's fields that an input need not give. Each has its stand-in, or None
            if it is to be absent.
    """

    reader: Reader
    signature: Signature
    stand_ins: dict[int, StandIn | None]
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
    """Runs a recipe, in one thread at a time.

    Attributes:
        layout: That of the source's samples.
        final_signature: That of a sample after all the steps.
        signature: The part of `final_signature` that the model takes.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self.layout = recipe, Layout(recipe.signature, "The input")
        self.steps = steps_for(recipe.steps, recipe.signature)
        self._row_layout = self.steps[-1].layout if self.steps else self.layout
        self.batch_steps = batch_steps_for(recipe.batch_steps, self._row_layout.signature)
        self.final_signature = (self.batch_steps[-1].layout if self.batch_steps else self._row_layout).signature
        self.signature = inputs_in(self.final_signature, self.final_signature)
        self._input_slots = Slot.all(self.signature)
        self._needed = [number for number in range(len(self.layout.fields)) if number not in recipe.stand_ins]
        self._absent = [Absent(recipe.reader.name_of(at, self.layout)) for at in range(len(self.layout.fields))]

        # Each of these lists begins with the layout before its first step.
        self._sample_layouts = [PartialLayout(one) for one in (self.layout, *(step.layout for step in self.steps))]
        self._batch_layouts = [
            PartialLayout(Layout(batched(one.signature), one.maker))
            for one in (self._row_layout, *(step.layout for step in self.batch_steps))
        ]
        self._rngs = {step: NoDraws(step.name) for step in (*self.steps, *self.batch_steps)}
        recipe.reader.setup()
        for step in self._rngs:
            step.actor.setup()
        self._applies = {step: step.single() for step in self.steps}  # only now, as `setup()` may replace a method

    def batch_of_inputs(self, inputs: Iterable[Any]) -> Any:
        recipe = self._recipe
        read = (values for given in inputs for values in recipe.reader.read(given, self.layout, self._needed))
        batch = self.whole_batch([self.completed(values, recipe.stand_ins) for values in read])
        return inputs_in(batch, self.final_signature)

    def completed(self, values: Values, stand_ins: dict[int, StandIn | None]) -> Any:
        """The whole sample. Each value that is not given is its stand-in, or absent if it has none."""
        listed = []
        for number, field in enumerate(self.layout.fields):
            if number in values:
                listed.append(values[number])
            elif stand_in := stand_ins[number]:
                listed.append(stand_in.made(field, values.get(0)))
            else:
                listed.append(self._absent[number])
        return self._sample_layouts[0].conform(self.layout.pack(listed))

    def whole_batch(self, samples: list) -> Any:
        """The batch after all the steps. Its labels may be absent, but it raises if one of the model's inputs is."""
        with reporting_any_use():
            for step in self.steps:
                samples = list(self.through(step, samples))
            if not samples:
                raise ValueError("The inputs gave no samples, as when a series is shorter than its window.")
            batch = self._batched(samples)
            for step, layout in zip(self.batch_steps, self._batch_layouts[1:]):
                batch = layout.conform(step.on_batch(batch, len(samples), self.rng_for(step)))
            inputs = inputs_in(batch, self.final_signature)
            for slot in self._input_slots:
                if is_absent(column := slot.get(inputs)):
                    refuse_use(column)
        return batch

    def through(self, step: TransformStep, samples: list) -> Iterator[Any]:
        rng, layout = self.rng_for(step), self._sample_layouts[step.number]
        for sample in samples:
            if not step.one_to_one:
                for made in without_failed(step.generated(sample, rng)):
                    if type(made) is Block:
                        yield from Rows.of(step.layout, made.columns, None)
                    else:
                        yield layout.conform(made)
            elif step.forms == "block":
                yield layout.conform(self._as_block_of_one(step, sample, rng))
            else:
                yield layout.conform(self._applies[step](sample, rng))

    def rng_for(self, step: TransformStep) -> np.random.Generator:
        return self._rngs[step]

    def _as_block_of_one(self, step: TransformStep, sample: Any, rng: np.random.Generator) -> Any:
        """Serves a step that takes only blocks. An absent value becomes an absent column, and back."""
        assert step.input
        before, after = self._sample_layouts[step.number - 1 : step.number + 1]
        filled, absent = before.taken_apart(sample)
        (buffer := RowBuffer(step.input, 1)).add(filled)
        block = step.actor.apply_many(before.put_together(buffer.rows().block(), absent), Rngs.of(rng, 1))
        block, absent = after.taken_apart(block)
        for number in absent:
            slot = Slot.all(step.layout.signature)[number]
            block = slot.put(block, np.asarray(blank(slot.field))[np.newaxis])
        (row,) = Rows.of(step.layout, block, 1)
        return after.put_together(row, absent)

    def _batched(self, samples: list) -> Any:
        """A column is absent if it is so in any row."""
        layout, absent = self._row_layout, {}
        buffer = RowBuffer(layout, len(samples), encodes=True)
        for sample in samples:
            filled, absent_here = self._sample_layouts[-1].taken_apart(sample)
            buffer.add(filled)
            absent.update(absent_here)
        multiple = self._recipe.pad_to_multiple_of
        columns = [
            rows.padded(column, field, sys.maxsize, multiple) if None in field.shape else column
            for column, field in zip(buffer.rows().columns, layout.fields)
        ]
        return layout.pack([absent.get(number, column) for number, column in enumerate(columns)])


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
    """Copies an array, as the user's code may fill the same one again for its next sample."""
    return value.copy() if isinstance(value, np.ndarray) else value
