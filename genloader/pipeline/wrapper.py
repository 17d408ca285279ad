"""What users subclass to make a source of another."""

import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from genloader.pipeline.items import Rotating, as_sequence, items_of
from genloader.pipeline.source import (
    MadeOfOthers,
    Source,
    SourceStep,
    Traits,
    count_of,
    only_sample,
    samples_of,
    steps_of,
    traits_of,
)
from genloader.pipeline.steps import Step
from genloader.spec.block import RowBuffer
from genloader.spec.signature import as_fields
from genloader.user_code import is_ours


class SourceWrapper(MadeOfOthers):
    """A source made of another. It passes on all that a subclass does not override, public attributes included.

    ```python
    class EveryOther(gl.SourceWrapper):
        def items(self):
            return super().items()[::2]
    ```

    A subclass with `sample` has one sample for each item. One with `generate` has an unknown number, unless it also
    has `count` or `same_count`. Set `signature` if the samples change in form.
    """

    source: Source
    """The source that is wrapped."""

    same_count: bool = False
    """Says that `generate` yields as many samples as the source's does. That keeps its length and its shuffle."""

    def __init__(self, source: Source) -> None:
        traits_of(source)  # raises now if it is no source
        self.source = source

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # A subclass that writes `sample` gets `Source.generate`, which calls it. That must not hide the `generate`
        # of another base class.
        if cls.generate is Source.generate and "generate" not in vars(cls):
            written = (vars(base).get("generate", Source.generate) for base in cls.__mro__)
            if (found := next(one for one in written if one is not Source.generate)) is not SourceWrapper.generate:
                cls.generate = found  # type: ignore[method-assign]
        is_one_each = cls.sample is not SourceWrapper.sample or cls.sample_many is not SourceWrapper.sample_many
        if is_one_each and cls.generate is SourceWrapper.generate:
            cls.generate = Source.generate  # type: ignore[method-assign]
            if cls.sample is SourceWrapper.sample:
                cls.sample = Source.sample  # type: ignore[method-assign]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "source" or hasattr(type(self), name):  # the last is a property that failed
            return object.__getattribute__(self, name)
        return traits_of(self.source).signature if name == "signature" else getattr(self.source, name)

    @property
    def traits(self) -> Traits:
        """What is known of the wrapped source: its `name`, its `stages`, and its samples `per_item`."""
        return traits_of(self.source)

    def items(self) -> Iterable[Any]:
        """The source's items. They are indexed by position, unless they are lazy."""
        items = items_of(self.source)
        if type(self).items is not SourceWrapper.items and isinstance(items, Rotating):
            advice = "would get only the first epoch's items of a weighted mix. Wrap its sources, and mix the wrappers."
            raise TypeError(f"{type(self).__name__}.items() {advice}")
        return items if (sequence := as_sequence(items)) is None else sequence

    def generate(self, item: Any, rng: np.random.Generator) -> Iterator[Any]:
        """The source's samples of the item."""
        return samples_of(self.source, item, rng)

    def sample(self, item: Any, rng: np.random.Generator) -> Any:
        """The source's only sample of the item, whatever our `generate` does. Raises `ValueError` unless it has one."""
        return only_sample(self.source, item, rng)

    def sample_many(self, items: Sequence, rngs: Sequence[np.random.Generator]) -> Any:
        """A block of the source's only samples of the items."""
        step = SourceStep(self.source)
        if step.forms == "single" or (rows := step.many(items, rngs)) is NotImplemented:
            buffer = RowBuffer(step.layout, len(items))
            for item, rng in zip(items, rngs):
                buffer.add(only_sample(self.source, item, rng))
            rows = buffer.rows()
        return rows.block()

    def count(self, item: Any) -> int | None:
        """How many samples the source has for the item, if that is known."""
        is_ours_too = _keeps_count(self) or _has_own_count(self)
        return count_of(self.source, item) if is_ours_too else None

    def setup(self) -> None:
        """Sets the source up."""
        self.source.setup()

    def _gl_traits(self) -> Traits:
        traits, kind = traits_of(self.source), type(self)
        if inspect.getattr_static(self, "signature", None) is not None:
            traits = dataclasses.replace(traits, signature=as_fields(self.signature))
        if not is_ours(kind):  # A split's part or a cache shares its source's states, and so its name.
            traits = dataclasses.replace(traits, name=f"{kind.__name__}({traits.name})")
        if kind.generate is Source.generate:
            return dataclasses.replace(traits, per_item=1, at_most_one=True)
        if _keeps_count(self) and not _has_own_count(self):
            return traits
        at_most_one = traits.at_most_one and kind.generate is SourceWrapper.generate
        return dataclasses.replace(traits, per_item=None, at_most_one=at_most_one)

    def _gl_steps(self) -> list[Step]:
        """A wrapper that only chooses items needs no step. One with its own `setup` may replace its source there."""
        is_idle = type(self).generate is SourceWrapper.generate and type(self).setup is SourceWrapper.setup
        if is_idle and as_fields(self.signature) == self.traits.signature:
            return steps_of(self.source)
        return [SourceStep(self)]

    def _gl_inner_sources(self) -> Sequence[Source]:
        return [self.source]


def _keeps_count(wrapper: SourceWrapper) -> bool:
    return wrapper.same_count or type(wrapper).generate is SourceWrapper.generate


def _has_own_count(wrapper: SourceWrapper) -> bool:
    return type(wrapper).count is not SourceWrapper.count and callable(type(wrapper).count)
