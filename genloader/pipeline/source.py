"""What users subclass, and the sources that wrap one."""

import dataclasses
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.pipeline.stage import Stage
from genloader.pipeline.transform import Transform
from genloader.spec.layout import Layout
from genloader.spec.signature import Signature, as_fields


class Source:
    """Where samples come from. Declare `signature`, and write `items` and one of `generate` and `sample`.

    ```python
    class Recordings(gl.Source):
        signature = gl.Field((None, 13), "float32"), gl.Field((), "int64")

        def items(self):
            return sorted(Path("digits").glob("*/*.wav"))

        def sample(self, item, rng):
            return my_mfcc(item), int(item.parent.name)
    ```

    There is no `super().__init__()` to call. Each worker gets a copy of the source when the first pass begins.
    """

    signature: Signature
    """A `Field` or `tf.TensorSpec`, or tuples and dicts of them: one sample, without the batch axis."""

    def items(self) -> Iterable[Any]:
        """Cheap descriptions of the work, in the same order every time. It runs in the parent process.

        A sequence is read once, and can be split and fully shuffled. Any other iterable, endless ones too, is read
        lazily and afresh for each epoch.
        """
        raise NotImplementedError

    def generate(self, item: Any, rng: np.random.Generator) -> Iterator[Any]:
        """Yields any number of samples for one item. It runs in a worker, and may reuse what it has yielded."""
        yield self.sample(item, rng)

    def sample(self, item: Any, rng: np.random.Generator) -> Any:
        """Returns the only sample of one item. Write it instead of `generate`, and the loader knows its length."""
        raise NotImplementedError

    def count(self, item: Any) -> int | None:
        """How many samples `generate` yields for the item, if that is cheap to tell. It gives the loader a length."""
        return None

    def setup(self) -> None:
        """Runs once in each worker, before its first item. Open files and connections, and load models, here.

        With `shuffle=True` a worker takes turns between several calls of `generate`, so what has a position, such as
        an open file or video, belongs inside `generate`.
        """

    def pipe(self, *transforms: Transform) -> "Source":
        """A new source, whose samples have gone through the transforms in turn."""
        return Piped(self, transforms)


@dataclasses.dataclass(frozen=True)
class Traits:
    """What can be known of a source without running it. It is kept off `Source`, whose names are the user's."""

    name: str  # of the source that makes the items
    signature: Signature
    first_signature: Signature  # before any transform: a hint at the size of lazy items
    per_item: int | None  # samples, if every item yields equally many
    at_most_one: bool  # sample for an item, so that permuting the items is a full shuffle
    stages: tuple[str, ...] = ()


def traits_of(source: Source) -> Traits:
    """Checks that a source is complete, and describes it."""
    if isinstance(source, Derived):
        return source.traits
    if not isinstance(source, Source):
        fix = "Subclass Source, or wrap it in Arrays, FromGenerator or FromDataset from genloader.sources."
        raise TypeError(f"Expected a Source; got {brief(source)}. {'Add ().' if isinstance(source, type) else fix}")
    kind = type(source)
    name = kind.__name__
    if inspect.getattr_static(source, "signature", None) is None:
        raise SignatureError(
            f"{name} has no signature. Declare one sample, as in: "
            "signature = gl.Field((28, 28), 'float32'), gl.Field((), 'int64')"
        )
    single = kind.generate is Source.generate
    for method in "items", "sample" if single else "generate", "setup":
        if not callable(getattr(source, method)):
            raise TypeError(f"{name}.{method} must be a method, but an attribute hides it. Rename the attribute.")
    if kind.items is Source.items:
        raise TypeError(f"{name} needs an items() method that returns the work to do, such as a list of paths.")
    if single and kind.sample is Source.sample:
        raise TypeError(f"{name} needs a generate(item, rng) or a sample(item, rng) method.")
    signature = as_fields(source.signature)
    return Traits(name, signature, signature, per_item=1 if single else None, at_most_one=single)


def samples_of(source: Source, item: Any, rng: np.random.Generator) -> Iterator[Any]:
    samples = source.generate(item, rng)
    if not hasattr(samples, "__next__"):
        raise SignatureError(
            f"{type(source).__name__}.generate() returned {brief(samples)}. Use `yield` instead of `return`, "
            "or name the method sample() if each item is one sample."
        )
    return samples


def count_of(source: Source, item: Any) -> int | None:
    per_item = traits_of(source).per_item if isinstance(source, Derived) else None
    if per_item is not None:
        return per_item
    if type(source).generate is Source.generate:
        return 1
    count = type(source).count  # `self.count`, or a dataclass's default for it, may well be a number
    return count(source, item) if callable(count) else None


class Derived(Source):
    """A source made of another. It passes on all that a subclass does not override."""

    def __init__(self, base: Source) -> None:
        self.base = base
        self.traits = traits_of(base)
        self.signature = self.traits.signature
        if hasattr(base, "class_names"):
            self.class_names = base.class_names

    def items(self) -> Iterable[Any]:
        return self.base.items()

    def generate(self, item: Any, rng: np.random.Generator) -> Iterator[Any]:
        return samples_of(self.base, item, rng)

    def count(self, item: Any) -> int | None:
        return count_of(self.base, item)

    def setup(self) -> None:
        self.base.setup()


class Piped(Derived):
    """A source followed by transforms."""

    def __init__(self, base: Source, transforms: Iterable[Transform]) -> None:
        super().__init__(base)
        self._layout = Layout(self.signature, self.traits.name)
        self._fan_out: int | None = 1
        self.stages: list[Stage] = []
        for number, transform in enumerate(transforms, len(self.traits.stages) + 1):
            stage = Stage(transform, self.signature, number)
            self.stages.append(stage)
            self.signature = stage.layout.signature
            self._fan_out = _times(self._fan_out, stage.fan_out)
        self.traits = dataclasses.replace(
            self.traits,
            signature=self.signature,
            per_item=_times(self.traits.per_item, self._fan_out),
            at_most_one=self.traits.at_most_one and all(stage.at_most_one for stage in self.stages),
            stages=(*self.traits.stages, *(stage.name for stage in self.stages)),
        )

    def generate(self, item: Any, rng: np.random.Generator) -> Iterator[Any]:
        samples: Iterator[Any] = (self._layout.conform(sample) for sample in samples_of(self.base, item, rng))
        for stage in self.stages:
            samples = stage.run(samples, rng)
        return samples

    def count(self, item: Any) -> int | None:
        return None if self._fan_out is None else _times(count_of(self.base, item), self._fan_out)

    def setup(self) -> None:
        self.base.setup()
        for stage in self.stages:
            stage.transform.setup()


def _times(a: int | None, b: int | None) -> int | None:
    return None if a is None or b is None else a * b
