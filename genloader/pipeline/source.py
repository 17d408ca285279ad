"""What users subclass, what is known of it, and the pipe that it makes."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.pipeline.draws import Rngs
from genloader.pipeline.failures import without_failed
from genloader.pipeline.reprs import described_source
from genloader.pipeline.segments import Chain, samples_in
from genloader.pipeline.steps import Step, TransformStep, forms_of, steps_for
from genloader.pipeline.transform import Transform
from genloader.spec.block import Block, Rows, with_blocks
from genloader.spec.layout import Layout
from genloader.spec.signature import Signature, as_fields
from genloader.user_code import is_ours

_WRAPPERS = "Arrays, FromIndexable, FromGenerator, FromDataset or FromPyDataset"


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

    There is no `super().__init__()` to call. Workers run a copy of the source as it is when each epoch begins.

    `sample_many(items, rngs)` may replace `sample`, or stand beside it if both give the same samples. It returns a
    block: the sample's structure with a leading axis, in which a field with a free axis is a list of arrays. `rngs[i]`
    is the generator of item i.
    """

    signature: Signature
    """A `Field` or `tf.TensorSpec`, or tuples and dicts of them: one sample, without the batch axis."""

    def items(self) -> Iterable[Any]:
        """Cheap descriptions of the work, in the same order every time. It runs in your own process.

        A sequence is read once, and again if the source has changed. It can be split and fully shuffled. Any other
        iterable, an endless one too, is read lazily and afresh for each epoch.
        """
        raise NotImplementedError

    def generate(self, item: Any, rng: np.random.Generator) -> Iterator[Any]:
        """Yields any number of samples for one item. It runs in a worker, and may reuse what it has yielded.

        It may yield several samples at once as a `Block`, and `Failed(error)` in the place of a bad record.
        """
        yield self.sample(item, rng)

    def sample(self, item: Any, rng: np.random.Generator) -> Any:
        """Returns the only sample of one item. Write it instead of `generate`, and the loader knows its length."""
        if not callable(many := getattr(type(self), "sample_many", None)):
            raise NotImplementedError
        layout = Layout(as_fields(self.signature), type(self).__name__)
        return next(iter(Rows.of(layout, many(self, [item], Rngs.of(rng, 1)), 1)))

    def count(self, item: Any) -> int | None:
        """How many samples `generate` yields for the item, if that is cheap to tell. It gives the loader a length."""
        return None

    def setup(self) -> None:
        """Runs once on each worker's copy, before its first item. Open files and connections, and load models, here.

        With `shuffle=True` a worker takes turns between several calls of `generate`, so what has a position, such as
        an open file or video, belongs inside `generate`.
        """

    def pipe(self, *transforms: Transform) -> "Source":
        """A new source, whose samples have gone through the transforms in turn."""
        return Pipe(self, transforms)

    def __repr__(self) -> str:
        try:
            return f"<{described_source(self)}>"
        except Exception:  # It is not complete yet, as within its constructor.
            return f"<{type(self).__name__}>"

    # A source that is made of others overrides the three methods below. Their prefix keeps them from users' names.

    def _gl_traits(self) -> "Traits":
        """Checks that the source is complete, and describes it."""
        kind = type(self)
        name, is_one_each = kind.__name__, _has_one_sample_each(self)
        if inspect.getattr_static(self, "signature", None) is None:
            raise SignatureError(
                f"{name} has no signature. Declare one sample, as in: "
                "signature = gl.Field((28, 28), 'float32'), gl.Field((), 'int64')"
            )
        for method in "items", "sample" if is_one_each else "generate", "setup":
            if not callable(getattr(self, method)):
                raise TypeError(f"{name}.{method} must be a method, but an attribute hides it. Rename the attribute.")
        if kind.items is Source.items:
            raise TypeError(f"{name} needs an items() method that returns the work to do, such as a list of paths.")
        if is_one_each and kind.sample is Source.sample and not hasattr(kind, "sample_many"):
            raise TypeError(
                f"{name} needs a generate(item, rng) or a sample(item, rng) method, or sample_many(items, rngs)."
            )
        signature = as_fields(self.signature)
        per_item = 1 if is_one_each else getattr(self, "_samples_per_item", None)
        return Traits(name, signature, signature, per_item, at_most_one=per_item == 1)

    def _gl_steps(self) -> list[Step]:
        """The source as one flat pipe."""
        return [SourceStep(self)]

    def _gl_inner_sources(self) -> Sequence["Source"]:
        return ()


@dataclasses.dataclass(frozen=True)
class Traits:
    """What can be known of a source without running it.

    Attributes:
        name: The name of the source that makes the items.
        signature: The signature, with a `Field` at every leaf.
        first_signature: The signature before any transform, which hints at the size of lazy items.
        per_item: How many samples every item yields, if that is fixed.
        at_most_one: Whether no item yields more than one sample, so that permuting the items is a full shuffle.
        stages: The names of the transforms so far.
    """

    name: str
    signature: Signature
    first_signature: Signature
    per_item: int | None
    at_most_one: bool
    stages: tuple[str, ...] = ()


def _has_one_sample_each(source: Source) -> bool:
    """Whether `sample` makes the samples. A built-in that has `generate` too may say so by a method of this name."""
    says = getattr(type(source), "_has_one_sample_each", None)
    return type(source).generate is Source.generate or (says is not None and says(source))


def traits_of(source: Source) -> Traits:
    if not isinstance(source, Source):
        if isinstance(getattr(source, "source", None), Source) and hasattr(source, "state_dict"):
            raise TypeError("Expected a Source, but got a loader. Pass the source that it reads, as in loader.source.")
        wrap = f"Subclass Source, or use a class from genloader.sources, such as {_WRAPPERS}."
        raise TypeError(f"Expected a Source; got {brief(source)}. {'Add ().' if isinstance(source, type) else wrap}")
    return source._gl_traits()


def steps_of(source: Source) -> list[Step]:
    return source._gl_steps()


def within(source: Source) -> Iterator[Source]:
    """The source, and then each source that it pipes, wraps or mixes, at any depth."""
    yield source
    for inner in source._gl_inner_sources():
        yield from within(inner)


def samples_of(source: Source, item: Any, rng: np.random.Generator) -> Iterator[Any]:
    """The item's samples one by one, for a source that is made of this one."""
    return _one_by_one(_generated(source, item, rng), source)


def _one_by_one(values: Iterator[Any], source: Source) -> Iterator[Any]:
    for value in without_failed(values):
        if type(value) is Block:
            yield from Rows.of(Layout(as_fields(source.signature), type(source).__name__), value.columns, None)
        else:
            yield value


def _generated(source: Source, item: Any, rng: np.random.Generator) -> Iterator[Any]:
    if type(source).generate is Source.generate and forms_of(source, "sample", "sample_many") == "block":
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
    if _has_one_sample_each(source):
        return 1
    count = type(source).count  # `self.count`, or a dataclass's default for it, may well be a number.
    return count(source, item) if callable(count) else None


class SourceStep(Step):
    def __init__(self, source: Source) -> None:
        traits = traits_of(source)
        self.actor, self.layout, self.fan_out = source, Layout(traits.signature, traits.name), traits.per_item
        self.one_to_one, self.ragged_tile = _has_one_sample_each(source), getattr(type(source), "_ragged_tile", 0)
        self.forms = forms_of(source, *self.methods) if traits.per_item == 1 else "single"

    def single(self) -> Callable[[Any, Any], Any]:
        is_replaced = "generate" in getattr(self.actor, "__dict__", ())
        return functools.partial(only_sample, self.actor) if is_replaced else super().single()

    def generated(self, value: Any, rng: np.random.Generator) -> Iterable[Any]:
        return with_blocks(_generated(self.actor, value, rng))


class MadeOfOthers(Source):
    """A pipe, a mix, a part of a split or a cache refuses the settings of its sources, as it would never read them."""

    def __setattr__(self, name: str, value: Any) -> None:
        kind: type = type(self)
        if not name.startswith("_") and is_ours(kind) and name not in self.__dict__ and name not in _own_names(kind):
            for inner in within(self):
                if name in getattr(inner, "__dict__", ()) or hasattr(type(inner), name):
                    raise AttributeError(
                        f"{name} belongs to the {type(inner).__name__} that this source is made of, so assigning it "
                        f"here would have no effect. Assign it on the {type(inner).__name__} itself. All the pipes and "
                        "parts that are made of it then follow."
                    )
        object.__setattr__(self, name, value)


@functools.cache
def _own_names(kind: type) -> set[str]:
    return {*dir(kind), *inspect.signature(kind).parameters, "signature", "traits", "class_names"}


class Pipe(MadeOfOthers):
    """`source.pipe(*transforms)`."""

    _chain: Chain | None = None  # for `generate`, which wrappers call. A loader compiles the steps itself.

    def __init__(self, source: Source, transforms: Iterable[Transform]) -> None:
        before = traits_of(source)
        self.source, self._added = source, steps_for(transforms, before.signature, len(before.stages) + 1)
        self.signature = self._added[-1].layout.signature if self._added else before.signature
        self.traits = dataclasses.replace(
            before,
            signature=self.signature,
            per_item=_fanned_out(before.per_item, self._added),
            at_most_one=before.at_most_one and all(step.at_most_one for step in self._added),
            stages=(*before.stages, *(step.name for step in self._added)),
        )
        if hasattr(source, "class_names"):
            self.class_names = source.class_names

    @property
    def transforms(self) -> tuple[Transform, ...]:
        """The transforms that were given."""
        return tuple(step.transform for step in self._added)

    def items(self) -> Iterable[Any]:
        return self.source.items()

    def generate(self, item: Any, rng: np.random.Generator) -> Iterator[Any]:
        self._chain = chain = self._chain or Chain([*steps_of(self.source), *self._added])
        return samples_in(chain.run(item, rng))

    def sample(self, item: Any, rng: np.random.Generator) -> Any:
        return only_sample(self, item, rng)

    def count(self, item: Any) -> int | None:
        is_fixed = all(step.fan_out is not None for step in self._added)
        return _fanned_out(count_of(self.source, item), self._added) if is_fixed else None

    def setup(self) -> None:
        self.source.setup()
        for step in self._added:
            step.actor.setup()
        self._chain = None  # as `setup()` may have replaced a method or a source

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_chain"}

    def _follow_changes(self) -> None:
        self._chain = None

    def _gl_traits(self) -> Traits:
        return self.traits

    def _gl_steps(self) -> list[Step]:
        return [SourceStep(self)] if "generate" in vars(self) else [*steps_of(self.source), *self._added]

    def _gl_inner_sources(self) -> Sequence[Source]:
        return [self.source]

    def _gl_added_steps(self) -> list[str]:
        return list(map(repr, self.transforms))


def _fanned_out(count: int | None, steps: list[TransformStep]) -> int | None:
    for step in steps:
        count = None if count is None or step.fan_out is None else count * step.fan_out
    return count
