"""What users subclass to make a source of another."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from genloader.pipeline.items import as_sequence, items_of
from genloader.pipeline.source import Source, Traits, count_of, only_sample, samples_of, traits_of
from genloader.spec.signature import as_fields


class SourceWrapper(Source):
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
        if cls.sample is not SourceWrapper.sample and cls.generate is SourceWrapper.generate:
            cls.generate = Source.generate  # type: ignore[method-assign]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "source":
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return traits_of(self.source).signature if name == "signature" else getattr(self.source, name)

    @property
    def traits(self) -> Traits:
        """What is known of the wrapped source: its `name`, its `stages`, and its samples `per_item`."""
        return traits_of(self.source)

    def items(self) -> Iterable[Any]:
        """The source's items. They are indexed by position, unless they are lazy."""
        items = items_of(self.source)
        return items if (sequence := as_sequence(items)) is None else sequence

    def generate(self, item: Any, rng: np.random.Generator) -> Iterator[Any]:
        """The source's samples of the item."""
        return samples_of(self.source, item, rng)

    def sample(self, item: Any, rng: np.random.Generator) -> Any:
        """The source's only sample of the item. Raises `ValueError` if it has none or several."""
        return only_sample(self.source, item, rng)

    def count(self, item: Any) -> int | None:
        """How many samples the source has for the item, if that is known."""
        is_ours_too = _keeps_count(self) or type(self).count is not SourceWrapper.count
        return count_of(self.source, item) if is_ours_too else None

    def setup(self) -> None:
        """Sets the source up."""
        self.source.setup()


def _keeps_count(wrapper: SourceWrapper) -> bool:
    return wrapper.same_count or type(wrapper).generate is SourceWrapper.generate


@traits_of.register
def _traits_of_wrapper(wrapper: SourceWrapper) -> Traits:
    traits = dataclasses.replace(traits_of(wrapper.source), signature=as_fields(wrapper.signature))
    if type(wrapper).generate is Source.generate:
        return dataclasses.replace(traits, per_item=1, at_most_one=True)
    if not _keeps_count(wrapper):
        return dataclasses.replace(traits, per_item=None, at_most_one=False)
    return traits if type(wrapper).count is SourceWrapper.count else dataclasses.replace(traits, per_item=None)
