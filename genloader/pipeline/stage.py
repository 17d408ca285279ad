"""A transform fixed at its place in a pipe."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from time import perf_counter
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.pipeline.draws import ItemRng
from genloader.pipeline.transform import Filter, FlatMap, FunctionTransform, Map, Transform
from genloader.spec.layout import Layout
from genloader.spec.signature import Signature, as_fields


class Stage:
    """A transform with its signature worked out. `number` counts from 1 after the source, and keys its draws."""

    def __init__(self, transform: Transform, signature: Signature, number: int) -> None:
        if not isinstance(transform, Transform):
            fix = "Add () to make one." if isinstance(transform, type) else "Wrap a function in Map, FlatMap or Filter."
            raise TypeError(f"Expected a Transform; got {brief(transform)}. {fix}")
        kind = type(transform)
        self.one_to_one = kind.generate is Transform.generate
        if self.one_to_one and kind.apply is Transform.apply:
            raise TypeError(f"{kind.__name__} needs an apply(sample, rng) or a generate(sample, rng) method.")
        self.number, self.name = number, kind.__name__
        if isinstance(transform, FunctionTransform):
            self.name += f"({getattr(transform.fn, '__name__', type(transform.fn).__name__)})"
        self.label = f"{number}. {self.name}"
        maker = f"Stage {number}, {self.name}"
        if isinstance(transform, Map | FlatMap) and transform.signature is None:
            maker += ", given no signature= and so declared as its input"
        self.layout = Layout(as_fields(transform.output_signature(signature)), maker)
        self.fan_out = 1 if self.one_to_one else transform.fan_out(signature)
        self.at_most_one = self.fan_out == 1 or isinstance(transform, Filter)
        self.transform = copy.copy(transform)

    def run(self, samples: Iterable[Any], rng: np.random.Generator) -> Iterator[Any]:
        """What the transform makes of one item's samples. An `rng` that is not a loader's is shared by all stages."""
        seconds = {self.label: 0.0}
        if isinstance(rng, ItemRng):
            seconds, rng = rng.stage_seconds, rng.for_stage(self.number)
        return (self._apply if self.one_to_one else self._generate)(samples, rng, seconds)

    def _apply(self, samples: Iterable[Any], rng: np.random.Generator, seconds: dict[str, float]) -> Iterator[Any]:
        for sample in samples:
            start = perf_counter()
            sample = self.layout.conform(self.transform.apply(sample, rng))
            seconds[self.label] += perf_counter() - start
            yield sample

    def _generate(self, samples: Iterable[Any], rng: np.random.Generator, seconds: dict[str, float]) -> Iterator[Any]:
        for sample in samples:
            start = perf_counter()
            made = self.transform.generate(sample, rng)
            if isinstance(made, tuple | Mapping | str | bytes) or not np.iterable(made):
                raise SignatureError(
                    f"{self.layout.maker} returned {brief(made)}. Use `yield` for each sample, or return a list."
                )
            for new in made:
                new = self.layout.conform(new)
                seconds[self.label] += perf_counter() - start
                yield new
                start = perf_counter()
            seconds[self.label] += perf_counter() - start


def batch_stages(transforms: Iterable[Transform], signature: Signature) -> list[Stage]:
    stages = []
    for number, transform in enumerate(transforms, 1):
        stage = Stage(transform, signature, number)
        if not stage.one_to_one:
            raise ValueError(f"A batch transform makes one batch of another with apply(), which {stage.name} does not.")
        stages.append(stage)
        signature = stage.layout.signature
    return stages
