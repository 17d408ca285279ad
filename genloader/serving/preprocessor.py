"""Applies a pipe to new inputs, as a deployed model needs."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np

from genloader.errors import brief
from genloader.loading.batches import Feeder
from genloader.pipeline.source import Source
from genloader.serving import storing
from genloader.serving.recipe import PassedOver, Recipe, Runner, Values
from genloader.serving.trials import recipe_for, result_of
from genloader.snapshot.copying import local_copy
from genloader.spec.signature import Signature
from genloader.stream.options import Options


class Preprocessor:
    """Turns a list of new inputs into one batch for the model, with exactly the bytes that a loader would give.

    ```python
    preprocessor = gl.Preprocessor(validation)
    scores = model.predict(preprocessor(["new.jpg"]))
    ```

    It needs no labels, runs in the calling process, and may be called from several threads at once. It reads a
    few samples when it is made, to learn which fields an input must give.

    Args:
        source: The validation pipe, as no step may draw random numbers. A loader also brings its `batch_transforms`
            and its `pad_to_multiple_of`.
    """

    class_names: list | None
    """The source's classes in the order of their labels, or None if it has none."""

    signature: Signature
    """The `Field`s of the model's inputs, without the batch axis."""

    def __init__(self, source: Source | Feeder) -> None:
        if isinstance(source, Feeder):
            self._use(*_recipe_for(source.source, source._settings))
        else:
            self._use(*_recipe_for(source, Options()))

    @classmethod
    def from_config(cls, path_or_dict: str | os.PathLike | Mapping[str, Any], split: str | None = None) -> Self:
        """Builds it from one split of a config. That opens the data, so do it where you train, and `save` it."""
        from genloader.config.loading import load  # It needs the `config` extra, which a saved one does not.

        source, options = load(path_or_dict, split)
        return cls.__new__(cls)._use(*_recipe_for(source, Options(**options)))

    @classmethod
    def load(cls, folder: str | os.PathLike, imports: Iterable[str | os.PathLike | ModuleType] = ()) -> Self:
        """Opens what `save` wrote. It needs neither the training data nor TensorFlow.

        Args:
            folder: The folder that was given to `save`.
            imports: The modules that define the pipe's own functions and classes, as names, modules or `.py` files.
                The file can call what they define, and nothing else.
        """
        path = Path(folder).expanduser() / storing.FILE_NAME
        return cls.__new__(cls)._use(storing.recipe_in(path.read_bytes(), storing.modules_of(imports), brief(path)), [])

    def __call__(self, inputs: Iterable[Any]) -> Any:
        """The batch for a list of inputs.

        An input is a path or a file's bytes for a source of files, a dict for a row of a table, an array for `Arrays`,
        and an item for a source of your own.
        """
        if isinstance(inputs, str | bytes | os.PathLike | Mapping) or not np.iterable(inputs):
            raise TypeError(f"A Preprocessor takes a list of inputs, even of one; got {brief(inputs)}.")
        if hasattr(inputs, "iterrows"):
            inputs = inputs.to_dict("records")  # type: ignore[attr-defined]
        if not (inputs := list(inputs)):
            raise ValueError("A Preprocessor needs at least one input.")
        try:
            runner = self._idle.pop()
        except IndexError:  # Other threads are using them all.
            runner = self._new_runner()
        try:
            return runner.batch_of_inputs(inputs)
        finally:
            self._idle.append(runner)

    def save(self, folder: str | os.PathLike) -> None:
        """Writes `preprocessor.json` into the folder, which is made if need be, and may hold the model too.

        Your own functions and classes are stored by name. What cannot be stored, such as a lambda, is an error.
        """
        text, modules = storing.text_of(self._recipe)
        stored = Runner(storing.recipe_in(text, modules, "The preprocessor"))
        if self._inputs_for_examples(stored) != self._inputs_for_examples(self._new_runner()):
            raise ValueError(
                "The preprocessor would give other results once it is loaded, so it was not saved. A step's "
                "attributes must hold all that it needs, apart from what its setup() makes."
            )
        storing.write(Path(folder).expanduser(), text)

    def __repr__(self) -> str:
        steps = [repr(step) for step in self._recipe.steps + self._recipe.batch_steps if type(step) is not PassedOver]
        return f"<Preprocessor of {' | '.join([type(self._recipe.reader).__name__, *steps])}: {self.signature}>"

    def _use(self, recipe: Recipe, examples: list[Values]) -> Self:
        self._recipe, self._examples, self.class_names = recipe, examples, recipe.class_names
        self._idle = [self._new_runner()]
        self.signature = self._idle[0].signature
        return self

    def _inputs_for_examples(self, runner: Runner) -> list:
        return [result_of(runner, example, self._recipe.stand_ins).inputs for example in self._examples]

    def _new_runner(self) -> Runner:
        """Each runner has its own copy of the steps, so that the steps need not be safe for threads."""
        return Runner(local_copy(self._recipe).value)


def _recipe_for(source: Source, options: Options) -> tuple[Recipe, list[Values]]:
    if options.pack:
        raise ValueError("A Preprocessor gives a row for each sample, so it cannot pack. Make it from the source.")
    return recipe_for(source, list(options.batch_transforms), options.pad_to_multiple_of)
