"""Steps of a config that say `adapt:`, and so learn their arguments from one split."""

from collections.abc import Callable
from typing import Any, NamedTuple

from genloader.config.building import UNBUILT, Builder, Steps, Unadapted
from genloader.config.reading import key_path, suggest
from genloader.errors import brief
from genloader.loading.scans import SCAN_OPTIONS
from genloader.pipeline.source import Source


class SplitRecipe(NamedTuple):
    """One split of a config, before its steps are joined to its source."""

    source: Source
    steps: Steps
    options: dict[str, Any]


class Adapter:
    """`recipe_of` builds the split of a name. `splits` are the names, and a config without splits has none."""

    def __init__(self, builder: Builder, splits: list[str], recipe_of: Callable[[str], SplitRecipe]) -> None:
        self._builder, self._splits, self._recipe_of = builder, splits, recipe_of
        self._learnt: dict[str, Any] = {}  # by the step's key path

    def adapted(self, steps: Steps, own: SplitRecipe) -> Steps:
        """These first steps of a split, with a real step in the place of each that has yet to learn."""
        for at, (path, step) in enumerate(steps):
            if isinstance(step, Unadapted) and path not in self._learnt:
                self._learnt[path] = UNBUILT  # Two splits that learn from each other end here.
                self._learnt[path] = self._learn(path, step, steps[:at], own)
        return [(path, self._learnt.get(path, step)) for path, step in steps]

    def _learn(self, path: str, step: Unadapted, before: Steps, own: SplitRecipe) -> Any:
        """It learns from what reaches the same step in the teaching split, so that all splits get one result.

        If that split has no such step, the steps before this one are applied to that split's source.
        """
        if self._splits and str(step.split) not in self._splits:
            problem = f"there is no split {brief(step.split)}. {suggest(step.split, self._splits)}"
            return self._builder.fault(key_path(path, "adapt"), problem)
        if not self._splits and step.split is not True:
            problem = "names a split, but there are none. Write adapt: true to learn from all the data."
            return self._builder.fault(key_path(path, "adapt"), problem)
        teacher = self._recipe_of(str(step.split)) if self._splits else own
        same = [at for at, (_, other) in enumerate(teacher.steps) if isinstance(other, Unadapted) and other == step]
        if (repeats := sum(isinstance(other, Unadapted) and other == step for _, other in before)) < len(same):
            before = teacher.steps[: same[repeats]]
        source = self._builder.pipe(teacher.source, self.adapted(before, teacher))
        options = {name: value for name, value in teacher.options.items() if name in SCAN_OPTIONS}
        if any(value is UNBUILT for value in options.values()):
            return UNBUILT
        return self._builder.attempt(path, lambda data: step.kind.adapt(data, **step.arguments, **options), source)
