"""Makes the recipe for a pipe, by running its steps on a few of the source's samples.

That shows which fields an input must give, and which stand-in the steps accept for a label. It cannot make a result
depend on a column that an input lacks, since such a column is `Absent` whatever these samples have shown.
"""

import contextlib
import dataclasses
import itertools
import pickle
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from genloader.pipeline.draws import Rng
from genloader.pipeline.functions import Filter, Map
from genloader.pipeline.items import as_sequence, items_of
from genloader.pipeline.mixing import Mix
from genloader.pipeline.seeding import first_draw
from genloader.pipeline.source import Pipe, Source, samples_of, traits_of
from genloader.pipeline.steps import TransformStep
from genloader.pipeline.transform import Transform
from genloader.pipeline.wrapper import SourceWrapper
from genloader.serving.absent import is_absent
from genloader.serving.readers import ItemReader, reader_for
from genloader.serving.recipe import (
    NoDraws,
    PassedOver,
    Recipe,
    Runner,
    StandIn,
    Values,
    copied,
    inputs_in,
    refuse_draws,
)
from genloader.snapshot.copying import local_copy
from genloader.snapshot.digest import Digest
from genloader.spec.field import Field
from genloader.spec.layout import Layout
from genloader.spec.signature import Slot, nominal_bytes
from genloader.transforms.fields import COMPANIONS, FieldTransform
from genloader.user_code import is_ours

StandIns = dict[int, StandIn | None]

# So many samples are read if each is under `_LARGE_BYTES`, as a table's row is, to find labels that differ.
_SMALL_SAMPLES = 64
_LARGE_BYTES = 1 << 12
_TRIED = 3  # The steps are run on so many samples.
_OTHER_VALUES = 4  # So many values from other samples are tried in the place of a label.


def recipe_for(source: Source, batch_steps: list[Transform], multiple: int | None) -> tuple[Recipe, list[Values]]:
    """The recipe, and the samples that it was tried on. It holds copies of the source's steps as they are now."""
    root, steps = _taken_apart(source)
    names = getattr(source, "class_names", None)
    signature, class_names = traits_of(root).signature, None if names is None else list(names)
    recipe = local_copy(Recipe(reader_for(root), signature, {}, steps, batch_steps, multiple, class_names)).value
    trial = _Trial(recipe, _examples_of(root, isinstance(recipe.reader, ItemReader)))
    labels = trial.labels()
    trial.pass_over_steps_on(labels)
    _refuse_random_steps(recipe, trial.examples)
    recipe.stand_ins = trial.stand_ins(labels)
    return recipe, trial.examples


def _taken_apart(source: Source) -> tuple[Source, list[Transform]]:
    """The source that reads, and the steps after it. What only chooses or stores samples is left out."""
    traits_of(source)  # It raises if this is no source.
    if type(source) is Pipe:
        root, steps = _taken_apart(source.source)
        return root, [*steps, *(step for step in source.transforms if type(step) is not Filter)]
    if isinstance(source, Mix):
        raise TypeError("A Preprocessor cannot tell which source of a mix an input is for. Make it from one of them.")
    if isinstance(source, SourceWrapper):
        only_chooses = type(source).generate is SourceWrapper.generate and type(source).setup is SourceWrapper.setup
        if is_ours(type(source)) or (only_chooses and "signature" not in vars(source) | dict(vars(type(source)))):
            return _taken_apart(source.source)
    return source, []


def _examples_of(root: Source, must_not_draw: bool) -> list[Values]:
    """The first samples of some items, from all over the source. An item that fails is passed over."""
    twin, traits = local_copy(root).value, traits_of(root)
    twin.setup()
    count = _SMALL_SAMPLES if nominal_bytes(traits.signature) < _LARGE_BYTES else _TRIED
    items: Any = items_of(twin)
    if (sequence := as_sequence(items)) is not None and len(sequence):
        items = (sequence[at] for at in np.unique(np.linspace(0, len(sequence) - 1, count, dtype=int)).tolist())
    layout, examples, errors = Layout(traits.signature, traits.name), [], list[Exception]()
    for item in itertools.islice(items, count):
        with _noting(errors), _no_other_draws(traits.name, twin):
            rng = NoDraws(traits.name) if must_not_draw else Rng()
            for sample in itertools.islice(samples_of(twin, item, rng), 1):
                examples.append(dict(enumerate(map(copied, layout.flatten(sample)))))
    if not examples:
        raise errors[0] if errors else ValueError(f"{traits.name} has no samples to try its steps on.")
    return examples


@contextlib.contextmanager
def _noting(errors: list[Exception]) -> Iterator[None]:
    """Keeps an error in the list, unless it is a refusal that no other sample would escape."""
    try:
        yield
    except Exception as error:
        if getattr(error, "fatal", False):
            raise
        errors.append(error)


@contextlib.contextmanager
def _no_other_draws(name: str, actor: Any) -> Iterator[None]:
    """Raises if the block draws from `np.random`, from `random`, or from a generator that the actor holds."""
    held = Digest(actor).generators

    def states() -> tuple:
        return pickle.dumps(np.random.get_state()), random.getstate(), list(map(first_draw, held))

    before = states()
    yield
    if states() != before:
        refuse_draws(name)


def _refuse_random_steps(recipe: Recipe, examples: list[Values]) -> None:
    """Raises if a step draws from any generator for these samples."""
    runner = Runner(local_copy(recipe).value)
    so_far = samples = [runner.completed(one, {}) for one in examples]
    for step in runner.steps:
        with _no_other_draws(step.name, step.actor):
            so_far = list(runner.through(step, so_far))
    if runner.batch_steps:
        with _no_other_draws("A batch step", runner.batch_steps):
            runner.whole_batch(samples)


class Result(NamedTuple):
    """What the steps make of one sample, in a form that can be compared. `whole` has the labels too."""

    inputs: list
    whole: list


def result_of(runner: Runner, values: Values, stand_ins: StandIns) -> Result:
    """The result for one sample, from which the fields in `stand_ins` are left out."""
    given = {number: value for number, value in values.items() if number not in stand_ins}
    batch, signature = runner.whole_batch([runner.completed(given, stand_ins)]), runner.final_signature
    return Result(_contents(inputs_in(batch, signature), runner.signature), _contents(batch, signature))


def _contents(batch: Any, signature: Any) -> list:
    columns = (slot.get(batch) for slot in Slot.all(signature))
    arrays = (np.asarray(None if is_absent(column) else column) for column in columns)
    return [(one.shape, one.tolist() if one.dtype == object else one.tobytes()) for one in arrays]


class _SameDraws(Runner):
    """Gives each step the same draws from `rng` each time, as one that draws may turn out to act only on a label."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(local_copy(recipe).value)

    def rng_for(self, step: TransformStep) -> np.random.Generator:
        return Rng()


class _Trial:
    """Compares the results for a few real samples, the `examples`, with the results when a field is left out."""

    def __init__(self, recipe: Recipe, samples: list[Values]) -> None:
        self._recipe, self._samples, self._slots = recipe, samples, Slot.all(recipe.signature)
        self._runner, errors = _SameDraws(recipe), list[Exception]()
        self._fields_read = recipe.reader.fields_read(self._runner.layout)
        self.examples: list[Values] = []
        self._results: list[Result] = []
        for sample in samples:
            with _noting(errors):
                self._results.append(result_of(self._runner, sample, {}))
                self.examples.append(sample)
            if len(self.examples) == _TRIED:
                break
        if not self.examples:
            raise errors[0]

    def labels(self) -> list[int]:
        """The numbers of the source's fields that are labels, provided that the model's inputs do not change with them.

        A file's labels are all that does not come from the file. A row's are the `y` of `(x, y)`, with any mask,
        boxes or keypoints. Failing those, its label is the one column that the pipe's own labels are made from.
        """
        if self._fields_read is not None:
            found = list(range(self._fields_read, len(self._slots)))
        elif self._runner.signature == self._runner.final_signature:  # The pipe gives no labels.
            found = []
        else:
            found = [
                number
                for number, slot in enumerate(self._slots)
                if self._is_after_inputs(slot, self._recipe.signature) or slot.field.meta.get("kind") in COMPANIONS
            ]
            if not found:
                found = [number for number in range(len(self._slots)) if self._effect_of(number) == "labels"]
                return found if len(found) == 1 else []
        return [number for number in found if self._effect_of(number) != "inputs"]

    def pass_over_steps_on(self, labels: list[int]) -> None:
        """Puts `PassedOver` in the recipe for each step whose `field` is a label, unless that changes the inputs."""
        paths = [self._slots[number].path for number in labels]
        for step in reversed(self._runner.steps):  # Whether a result may be absent depends on the later steps.
            assert step.input
            if not isinstance(step.transform, Map | FieldTransform) or step.transform.field is None:
                continue
            slot = Slot.find(step.input.signature, step.transform.field)
            result = slot.get(step.layout.signature)
            is_label = slot.path in paths or self._is_after_inputs(slot, step.input.signature)
            is_last = all(isinstance(later, PassedOver) for later in self._recipe.steps[step.number :])
            if not ((is_label or is_last) and isinstance(result, Field)):
                continue
            blanks = [StandIn(), StandIn(None, tuple(range(len(result.shape))))] if is_label else []
            for stand_in in None, *blanks:
                steps = list(self._recipe.steps)
                steps[step.number - 1] = PassedOver(slot.path, result, stand_in)
                runner = _SameDraws(dataclasses.replace(self._recipe, steps=steps))
                if self._gives_same_inputs(runner, {}):
                    self._recipe.steps, self._runner = steps, runner
                    break

    def stand_ins(self, labels: list[int]) -> StandIns:
        """A field that the steps do not use is to be absent. A label that they use gets a blank, or else a real one."""
        optional = range(len(self._slots) == 1 if self._fields_read is None else self._fields_read, len(self._slots))
        found: StandIns = {number: None for number in optional if self._gives_same_inputs(self._runner, {number: None})}
        blanks = {number: self._blank(number) for number in labels if number not in found}
        scalars = [number for number in blanks if not self._slots[number].field.shape]
        for choice in blanks, blanks | {number: StandIn(self.examples[0][number]) for number in scalars}:
            if self._gives_same_inputs(self._runner, found | choice):
                found |= choice
                break
        if self._fields_read is not None and (lacking := [number for number in optional if number not in found]):
            raise ValueError(
                f"The model's inputs depend on {self._slots[lacking[0]]}, which a new file lacks. "
                "Make the Preprocessor from a pipe that leaves them independent of the labels."
            )
        return found

    def _is_after_inputs(self, slot: Slot, signature: Any) -> bool:
        """Whether the field is in the `y` of `(x, y)`, or in the `y` or `weight` of `(x, y, weight)`.

        Three parts may also be two inputs and a label, so they count only if the pipe ends with three too.
        """
        final = self._runner.final_signature
        sizes = 2, len(final) if isinstance(final, tuple) else 2
        return isinstance(signature, tuple) and len(signature) in sizes and slot.path[0] != 0

    def _gives_same_inputs(self, runner: Runner, stand_ins: StandIns) -> bool:
        with _noting([]), np.errstate(all="ignore"):
            tried = zip(self.examples, self._results)
            return all(result_of(runner, example, stand_ins).inputs == real.inputs for example, real in tried)
        return False

    def _effect_of(self, number: int) -> str | None:
        """Whether other values in this field change the "inputs", only the "labels", or nothing.

        A value that the steps fail for shows nothing.
        """
        example, real, effect = self.examples[0], self._results[0], None
        for value in self._other_values(number):
            with _noting([]), np.errstate(all="ignore"):
                result = result_of(self._runner, example | {number: value}, {})
                if result.inputs != real.inputs:
                    return "inputs"
                if result.whole != real.whole:
                    effect = "labels"
        return effect

    def _other_values(self, number: int) -> list:
        """Values that differ from the first example's: some from other samples, and for numbers also zeros and ones."""
        field, real = self._slots[number].field, self.examples[0][number]
        seen = [] if field.shape else list(dict.fromkeys(sample[number] for sample in self._samples))
        made = [] if field.dtype == "string" else [np.zeros_like(real)[()], np.ones_like(real)[()]]
        return [value for value in [*seen[: _OTHER_VALUES + 1], *made] if not np.array_equal(value, real)]

    def _blank(self, number: int) -> StandIn:
        """A free axis is as long as an equally long one of the first field, as with a mask, and is otherwise empty.

        The fields beside boxes have a row for each object, and a blank has no objects.
        """
        slot, example = self._slots[number], self.examples[0]
        holders = {one.path[:-1] for one in self._slots if one.field.meta.get("kind") == "boxes"}
        is_per_object = slot.path[:-1] in holders and slot.field.meta.get("kind") != "mask"
        free = {axis: example[0].shape[axis] for axis, size in enumerate(self._slots[0].field.shape) if size is None}
        axes: list[int | None] = []
        for at, size in enumerate(slot.field.shape):
            alike = [axis for axis, length in free.items() if length == example[number].shape[at] and axis not in axes]
            follows = size is None and alike and not (is_per_object and at == 0)
            axes.append(alike[0] if follows else None)
        return StandIn(None, axes)
