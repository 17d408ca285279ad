"""Transforms fixed at their places in a pipe, and the one loop that runs them."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from time import perf_counter
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.pipeline.draws import Rng
from genloader.pipeline.functions import Filter, FlatMap, FunctionTransform, Map
from genloader.pipeline.transform import Transform
from genloader.spec.layout import Layout
from genloader.spec.signature import Signature, as_fields

STAGE_SECONDS: ContextVar[defaultdict[str, float]] = ContextVar("stage_seconds")  # by label, for the worker to report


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

    def expand(self, sample: Any, rng: np.random.Generator) -> Iterator[Any]:
        made = self.transform.generate(sample, rng)
        if isinstance(made, tuple | Mapping | str | bytes) or not np.iterable(made):
            raise SignatureError(
                f"{self.layout.maker} returned {brief(made)}. Use `yield` for each sample, or return a list."
            )
        return (self.layout.conform(one) for one in made)  # not map(), which would end at a StopIteration


def stages_of(transforms: Iterable[Transform], signature: Signature, first_number: int = 1) -> list[Stage]:
    stages = []
    for number, transform in enumerate(transforms, first_number):
        stages.append(Stage(transform, signature, number))
        signature = stages[-1].layout.signature
    return stages


def batch_stages(transforms: Iterable[Transform], signature: Signature) -> list[Stage]:
    stages = stages_of(transforms, signature)
    for stage in stages:
        if not stage.one_to_one:
            raise ValueError(f"A batch transform makes one batch of another with apply(), which {stage.name} does not.")
    return stages


def run_stages(stages: Sequence[Stage], samples: Iterator[Any], rng: np.random.Generator) -> Iterator[Any]:
    """What the stages make of one item's samples. Each sample goes all the way before the next is made."""
    seconds = STAGE_SECONDS.get(None)
    seconds = defaultdict(float) if seconds is None else seconds
    rngs = [rng.for_stage(stage.number) if isinstance(rng, Rng) else rng for stage in stages]
    unfinished = [(samples, 0)]  # the source and each one-to-many stage under way, with the place of the next stage
    while unfinished:
        made, first = unfinished[-1]
        start = perf_counter()
        for sample in made:
            if first:
                seconds[stages[first - 1].label] += perf_counter() - start
            for place in range(first, len(stages)):
                stage, start = stages[place], perf_counter()
                if stage.one_to_one:
                    sample = stage.layout.conform(stage.transform.apply(sample, rngs[place]))
                else:
                    unfinished.append((stage.expand(sample, rngs[place]), place + 1))
                seconds[stage.label] += perf_counter() - start
                if not stage.one_to_one:
                    break
            else:
                yield sample
                start = perf_counter()
                continue
            break
        else:
            unfinished.pop()
            if first:
                seconds[stages[first - 1].label] += perf_counter() - start
