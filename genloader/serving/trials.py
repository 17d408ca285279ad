"""Makes the recipe for a pipe. It tries the steps on a few samples, to learn which fields the model's inputs need."""

import contextlib
import dataclasses
import functools
import itertools
import pickle
import random
from collections.abc import Iterable, Iterator
from typing import Any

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
from genloader.serving.readers import FileReader, ItemReader, reader_for
from genloader.serving.recipe import NoDraws, PassedOver, Recipe, Runner, StandIn, Values, copied, refuse_draws
from genloader.snapshot.copying import local_copy
from genloader.snapshot.digest import Digest
from genloader.spec.field import Field
from genloader.spec.layout import Layout
from genloader.spec.signature import Slot, nominal_bytes
from genloader.transforms.fields import FieldTransform
from genloader.user_code import is_ours

_ROWS = 64  # How many samples are read if they are small, as a table's rows are.
_LARGE_SAMPLES = 3  # How many are read if each takes `_LARGE_BYTES` or more.
_LARGE_BYTES = 1 << 12
_TRIED = 3  # How many of those samples are tried with changed values.
_OTHER_VALUES = 8  # How many values from other samples are tried in a field.


def recipe_for(source: Source, batch_steps: list[Transform], multiple: int | None) -> tuple[Recipe, list[Values]]:
    """The recipe, and the samples that it was tried on. It holds copies of the source's steps as they are now."""
    root, steps = _taken_apart(source)
    names = getattr(source, "class_names", None)
    signature, class_names = traits_of(root).signature, None if names is None else list(names)
    recipe = local_copy(Recipe(reader_for(root), signature, {}, steps, batch_steps, multiple, class_names)).value
    examples = _examples_of(root, isinstance(recipe.reader, ItemReader))
    trial = _Trial(recipe, examples)
    if not isinstance(recipe.reader, ItemReader):
        recipe.stand_ins = trial.stand_ins()
    recipe.steps = trial.without_steps_on_labels()
    _Trial(recipe, trial.examples).refuse_random_steps()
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
    count = _ROWS if nominal_bytes(traits.signature) < _LARGE_BYTES else _LARGE_SAMPLES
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


def _shape_of(value: Any) -> tuple[int, ...]:
    return getattr(value, "shape", ())


def as_bytes(batch: Any, signature: Any) -> list:
    """What two batches must have in common to be the same."""
    columns = (np.asarray(slot.get(batch)) for slot in Slot.all(signature))
    return [(one.shape, one.tolist() if one.dtype == object else one.tobytes()) for one in columns]


def result_of(runner: Runner, values: Values, stand_ins: dict[int, StandIn]) -> list:
    """The model's inputs for one sample, in which the stand-ins replace their fields."""
    given = {number: copied(value) for number, value in values.items() if number not in stand_ins}
    return as_bytes(runner.batch_of_samples([runner.completed(given, stand_ins)]), runner.signature)


def _agrees(runner: Runner, stand_ins: dict[int, StandIn], expected: Iterable[tuple[Values, list]]) -> bool | None:
    """Whether each example still gives its result with the stand-ins. It is None if the steps fail for all of them."""
    verdict = None
    for example, result in expected:
        with _noting([]), np.errstate(all="ignore"):
            if result_of(runner, example, stand_ins) != result:
                return False
            verdict = True
    return verdict


class _Trial:
    """Compares the model's inputs for some real samples with those for changed ones.

    A step that draws may yet turn out to act only on labels, so here every step gets the same draws each time.
    """

    def __init__(self, recipe: Recipe, examples: list[Values]) -> None:
        self._recipe, self._all = recipe, examples
        self._runner, self._results, errors = _runner_of(recipe), [], list[Exception]()
        self.examples: list[Values] = []
        for example in examples:
            if len(self.examples) < _TRIED:
                with _noting(errors):
                    self._results.append(result_of(self._runner, example, {}))
                    self.examples.append(example)
        if not self.examples:
            raise errors[0]

    def refuse_random_steps(self) -> None:
        runner = Runner(local_copy(self._recipe).value)
        samples = [
            runner.completed({number: copied(value) for number, value in one.items()}, {}) for one in self.examples
        ]
        with _no_other_draws("A batch step", runner.batch_steps):
            so_far = samples
            for step in runner.steps:
                with _no_other_draws(step.name, step.actor):
                    so_far = list(runner.through(step, so_far))
            runner.batch_of_samples(samples)

    def stand_ins(self) -> dict[int, StandIn]:
        """One for each field that the model's inputs do not depend on."""
        fields, is_file = self._runner.layout.fields, isinstance(self._recipe.reader, FileReader)
        found = self._without_objects()
        for number in range(is_file or len(fields) == 1, len(fields)):
            if stand_in := found.get(number) or self._stand_in_for(number, fields[number]):
                found[number] = stand_in
            elif is_file:
                self.refuse_random_steps()  # That would be the likelier cause.
                raise ValueError(
                    f"The model's inputs depend on {self._runner.layout.names[number]}, which a new file lacks. "
                    "Make the Preprocessor from a pipe that leaves them independent of the labels."
                )
        return found

    def _without_objects(self) -> dict[int, StandIn]:
        """Blanks for the boxes and the fields beside them, which steps take only if all have equally many rows."""
        slots, example = Slot.all(self._runner.layout.signature), self.examples[0]
        boxes = (slot for slot in slots if slot.field.meta.get("kind") == "boxes")
        holders = {slot.path[:-1] for slot in boxes if len(slot.path) > 1}
        blanks = {
            number: self._blank(slot.field, example[number][:0], example[0])
            for number, slot in enumerate(slots)
            if number and slot.path[:-1] in holders and slot.field.shape[:1] == (None,)
        }
        return blanks if blanks and self._is_same(self._runner, blanks) else {}

    def _stand_in_for(self, number: int, field: Field) -> StandIn | None:
        """A blank one if the steps take it, and otherwise a real label. A change that makes them fail shows nothing."""
        blank, real = self._blank(field, self.examples[0][number], self.examples[0][0]), self.examples[0][number]
        others = [StandIn(value) for value in _other_values(field, real, [one[number] for one in self._all])]
        outcomes = []
        for stand_in in blank, *others:
            outcomes.append(self._is_same(self._runner, {number: stand_in}))
            if outcomes[-1] is False:
                return None
        chosen = blank if outcomes[0] else StandIn(real) if any(outcomes) and not field.shape else None
        return chosen if chosen and self._suits_all_examples({number: chosen}) else None

    def _suits_all_examples(self, stand_ins: dict[int, StandIn]) -> bool:
        """A step may read a field only in some rows, which need not be among the first few."""
        return _agrees(self._runner, stand_ins, self._all_results) is not False

    @functools.cached_property
    def _all_results(self) -> list[tuple[Values, list]]:
        results = []
        for example in self._all:
            with _noting([]):
                results.append((example, result_of(self._runner, example, {})))
        return results

    def _blank(self, field: Field, real: Any, first: Any) -> StandIn:
        """A free axis is as long as an equally long one of the first field, as with a mask, and is otherwise empty."""
        unused = [axis for axis, size in enumerate(self._runner.layout.fields[0].shape) if size is None]
        axes: list[int | None] = []
        for size, length in zip(field.shape, _shape_of(real)):
            alike = [axis for axis in unused if size is None and _shape_of(first)[axis] == length]
            axes.append(unused.pop(unused.index(alike[0])) if alike else None)
        return StandIn(None, axes)

    def _is_same(self, runner: Runner, stand_ins: dict[int, StandIn]) -> bool | None:
        """Whether the results stay as they are, or None if the steps fail for every example."""
        return _agrees(runner, stand_ins, zip(self.examples, self._results))

    def without_steps_on_labels(self) -> list[Transform]:
        """The steps, with `PassedOver` for each that is given a label as its `field`."""
        steps = list(self._recipe.steps)
        for at, step in enumerate(self._runner.steps):
            if slot := self._label_of(step):
                result = slot.get(step.layout.signature)
                if isinstance(result, Field):
                    changed = [*steps[:at], PassedOver(slot.path, result, StandIn()), *steps[at + 1 :]]
                    runner = _runner_of(dataclasses.replace(self._recipe, steps=changed))
                    steps = changed if self._is_same(runner, self._recipe.stand_ins) else steps
        return steps

    def _label_of(self, step: TransformStep) -> Slot | None:
        """The label that is the one field that the step changes, if there is one."""
        assert step.input
        if not isinstance(step.transform, Map | FieldTransform) or step.transform.field is None:
            return None
        slot = Slot.find(step.input.signature, step.transform.field)
        if isinstance(step.input.signature, tuple):
            return slot if slot.path[0] != 0 else None
        unneeded = [Slot.all(self._recipe.signature)[number].path for number in self._recipe.stand_ins]
        return slot if slot.path in unneeded else None


class _SameDraws(Runner):
    """Gives each step the same draws from `rng` each time."""

    def rng_for(self, step: TransformStep) -> np.random.Generator:
        return Rng()


def _runner_of(recipe: Recipe) -> Runner:
    return _SameDraws(local_copy(recipe).value)


def _other_values(field: Field, real: Any, found: list) -> list:
    """Values to try in the place of the real one: some from other samples, and some that are far from all of them."""
    others = list({value: None for value in found if value != real})[:_OTHER_VALUES] if not field.shape else []
    if field.dtype == "string":
        return [*others, np.full(_shape_of(real), "another text", object)[()]]
    dtype = np.dtype(field.dtype)
    far = [1] if dtype.kind == "b" else [1, np.iinfo(dtype).max // 2] if dtype.kind in "iu" else [1, 6e4, -6e4]
    return [*others, *(np.full(_shape_of(real), value, dtype)[()] for value in far)]
