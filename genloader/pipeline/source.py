"""What users subclass, what is known of it, and the pipe that it makes."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.pipeline.blocks import Rngs, block_method, outranks_single
from genloader.pipeline.failures import without_failed
from genloader.pipeline.modules import remember_modules
from genloader.pipeline.running import run_item, samples_in
from genloader.pipeline.stage import Stage, TransformStage, stages_for
from genloader.pipeline.transform import Transform
from genloader.pipeline.wrapping_advice import wrapping_advice
from genloader.spec.block import Rows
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

    `sample_many(items, rngs)` may stand beside `sample` or replace it. It returns a block: the sample's structure with
    a leading axis, in which a field with a free axis is a list of arrays. `rngs[i]` is the generator of item i. Beside
    `generate`, a `generate_blocks(item, rng)` that is marked `rowwise` may yield the same samples in blocks.
    """

    signature: Signature
    """A `Field` or `tf.TensorSpec`, or tuples and dicts of them: one sample, without the batch axis."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        remember_modules()

    def items(self) -> Iterable[Any]:
        """Cheap descriptions of the work, in the same order every time. It runs in the parent process.

        A sequence is read once, and can be split and fully shuffled. Any other iterable, endless ones too, is read
        lazily and afresh for each epoch.
        """
        raise NotImplementedError

    def generate(self, item: Any, rng: np.random.Generator) -> Iterator[Any]:
        """Yields any number of samples for one item. It runs in a worker, and may reuse what it has yielded.

        It may yield `Failed(error)` in the place of a bad record.
        """
        yield self.sample(item, rng)

    def sample(self, item: Any, rng: np.random.Generator) -> Any:
        """Returns the only sample of one item. Write it instead of `generate`, and the loader knows its length."""
        if not (many := block_method(self, "sample_many", is_alone=True)):
            raise NotImplementedError
        layout = Layout(as_fields(self.signature), type(self).__name__)
        return next(iter(Rows.of(layout, many(self, [item], Rngs.of(rng, 1)), 1)))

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
        return Pipe(self, transforms)


@dataclasses.dataclass(frozen=True)
class Traits:
    """What can be known of a source without running it. It is kept off `Source`, whose names are the user's.

    Attributes:
        name: Of the source that makes the items.
        signature: With a `Field` at every leaf.
        first_signature: The same before any transform: a hint at the size of lazy items.
        per_item: How many samples every item yields, if that is fixed.
        at_most_one: Whether no item yields more than one, so that permuting the items is a full shuffle.
        stages: The names of the transforms so far.
    """

    name: str
    signature: Signature
    first_signature: Signature
    per_item: int | None
    at_most_one: bool
    stages: tuple[str, ...] = ()


@functools.singledispatch
def traits_of(source: Source) -> Traits:
    """Checks that a source is complete, and describes it. A source that is made of others registers its own way."""
    if not isinstance(source, Source):
        raise TypeError(f"Expected a Source; got {brief(source)}. {wrapping_advice(source)}")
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
    if single and kind.sample is Source.sample and not block_method(source, "sample_many", is_alone=True):
        raise TypeError(
            f"{name} needs a generate(item, rng) or a sample(item, rng) method, or sample_many(items, rngs)."
        )
    signature = as_fields(source.signature)
    return Traits(name, signature, signature, per_item=1 if single else None, at_most_one=single)


def samples_of(source: Source, item: Any, rng: np.random.Generator) -> Iterator[Any]:
    return without_failed(_generated(source, item, rng))


def _generated(source: Source, item: Any, rng: np.random.Generator) -> Iterator[Any]:
    if type(source).generate is Source.generate and outranks_single(source, "sample_many"):
        return iter([Source.sample(source, item, rng)])
    samples = source.generate(item, rng)
    if not hasattr(samples, "__next__"):
        raise SignatureError(
            f"{type(source).__name__}.generate() returned {brief(samples)}. Use `yield` instead of `return`, "
            "or name the method sample() if each item is one sample."
        )
    return samples


def only_sample(source: Source, item: Any, rng: np.random.Generator) -> Any:
    samples = samples_of(source, item, rng)
    for sample in samples:
        for _ in samples:
            raise ValueError(f"Item {brief(item)} has several samples. Use generate() instead of sample().")
        return sample
    raise ValueError(f"Item {brief(item)} has no sample. Use generate() instead of sample().")


def count_of(source: Source, item: Any) -> int | None:
    if type(source).generate is Source.generate:
        return 1
    count = type(source).count  # `self.count`, or a dataclass's default for it, may well be a number
    return count(source, item) if callable(count) else None


class SourceStage(Stage):
    def __init__(self, source: Source) -> None:
        traits, kind = traits_of(source), type(source)
        self.actor, self.layout, self.fan_out = source, Layout(traits.signature, traits.name), traits.per_item
        self.one_to_one = kind.generate is Source.generate
        self._find_block_forms(traits.per_item == 1, not self.one_to_one or kind.sample is not Source.sample)

    def single(self) -> Callable[[Any, Any], Any]:
        is_replaced = "generate" in getattr(self.actor, "__dict__", ())
        return functools.partial(only_sample, self.actor) if is_replaced else super().single()

    def raw(self, value: Any, rng: np.random.Generator) -> Iterable[Any]:
        return _generated(self.actor, value, rng)


@functools.singledispatch
def stages_of(source: Source) -> list[Stage]:
    """The source as one flat pipe. One that is made of others registers its own way."""
    return [SourceStage(source)]


class Pipe(Source):
    """`source.pipe(*transforms)`."""

    def __init__(self, source: Source, transforms: Iterable[Transform]) -> None:
        remember_modules()
        before = traits_of(source)
        added = stages_for(transforms, before.signature, len(before.stages) + 1)
        self.source, self.transforms = source, [stage.actor for stage in added]
        self.stages, self._added = [*stages_of(source), *added], added
        self.signature = added[-1].layout.signature if added else before.signature
        self.traits = dataclasses.replace(
            before,
            signature=self.signature,
            per_item=_fanned_out(before.per_item, added),
            at_most_one=before.at_most_one and all(stage.at_most_one for stage in added),
            stages=(*before.stages, *(stage.name for stage in added)),
        )
        if hasattr(source, "class_names"):
            self.class_names = source.class_names

    def items(self) -> Iterable[Any]:
        return self.source.items()

    def generate(self, item: Any, rng: np.random.Generator) -> Iterator[Any]:
        return samples_in(run_item(self.stages, item, rng))

    def sample(self, item: Any, rng: np.random.Generator) -> Any:
        return only_sample(self, item, rng)

    def count(self, item: Any) -> int | None:
        is_fixed = all(stage.fan_out is not None for stage in self._added)
        return _fanned_out(count_of(self.source, item), self._added) if is_fixed else None

    def setup(self) -> None:
        self.source.setup()
        for stage in self._added:
            stage.actor.setup()


stages_of.register(Pipe, lambda pipe: [SourceStage(pipe)] if "generate" in vars(pipe) else pipe.stages)
traits_of.register(Pipe, lambda pipe: pipe.traits)


def _fanned_out(count: int | None, stages: list[TransformStage]) -> int | None:
    for stage in stages:
        count = None if count is None or stage.fan_out is None else count * stage.fan_out
    return count
