"""Notices changes to the attributes of sources and transforms, where no worker has a copy that is safe from them.

It samples each large array and container, so that it can run for every request.
"""

import contextlib
import functools
import inspect
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from genloader.bytecode import reachable, written_by
from genloader.pipeline.nesting import within
from genloader.pipeline.source import Pipe, Source
from genloader.pipeline.transform import Transform
from genloader.runtime.messages import Job
from genloader.watching.marks import Marker, is_open

_DEPTH = 3
CALLED_IN_WORKERS = frozenset(["sample", "sample_many", "generate", "generate_blocks", "apply", "apply_many", "setup"])
_IMPLICIT = frozenset(["__call__", "__getitem__", "__iter__"])

# By an object's id, the attributes that were seen to change as it ran. They are a worker's state, in whichever loader.
_OWN: dict[int, set[str]] = {}


class Attribute(NamedTuple):
    holder: Any
    name: str
    values: dict[str, Any]  # of all the holder's, as the workers see them
    marker: Marker
    first: Any
    mark: Any

    @property
    def is_own(self) -> bool:
        return self.name in _OWN.get(id(self.holder), ())

    @property
    def label(self) -> str:
        return f"{type(self.holder).__name__}.{self.name}"

    def refusal(self) -> ValueError:
        return ValueError(
            f"{self.label} was changed after the loader's first pass began, and a loader keeps its source as it was. "
            "Make a new loader after the change. For what varies by epoch, use shuffle=True, a sampler or rng.epoch."
        )


class Changes:
    """Since it was made. Of an object of the kinds that are `copied`, only changes in place count."""

    def __init__(self, job: Job, copied: tuple[type, ...] = ()) -> None:
        self._copied = copied
        self._watched: dict[tuple[int, str], Attribute] = {}
        for actor in actors_of(job):
            self._watch(actor, CALLED_IN_WORKERS, _DEPTH)

    def refuse(self) -> None:
        for attribute in self.changed():
            raise attribute.refusal()

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """While the user's own methods run."""
        try:
            yield
        finally:
            take_for_own(self.changed())

    def changed(self) -> list[Attribute]:
        return [
            one
            for one in self._watched.values()
            if not one.is_own
            and not ((value := one.values.get(one.name)) is one.first and one.marker.is_fixed(value))
            and _mark(value, one.marker) != one.mark
        ]

    def watches(self, attribute: Attribute) -> bool:
        return (id(attribute.holder), attribute.name) in self._watched

    def _watch(self, actor: Any, names: frozenset[str], depth: int) -> None:
        """What code with these names may read of an object, and of the user's own objects that it holds."""
        names, written, marker = _uses(type(actor), names)  # type: ignore[arg-type]
        values = dict(vars(actor)) if isinstance(actor, self._copied) else vars(actor)
        for name in sorted(names & values.keys() - written):
            value = values[name]
            if not isinstance(value, list | dict | set | deque) or value:  # an empty one is most likely a log
                self._watched[id(actor), name] = Attribute(actor, name, values, marker, value, _mark(value, marker))
            held, called = (value.__self__, {value.__name__}) if inspect.ismethod(value) else (value, names | _IMPLICIT)
            if depth and _is_plain_object(held):
                self._watch(held, frozenset(called) - written, depth - 1)


def actors_of(job: Job) -> Iterator[Any]:
    for source in within(job.source):
        yield from source.transforms if isinstance(source, Pipe) else [source]
    yield from (stage.actor for stage in job.batch_stages)


def take_for_own(attributes: Iterable[Attribute]) -> None:
    for holder, name, *_ in attributes:
        if id(holder) not in _OWN and type(holder).__weakrefoffset__:
            weakref.finalize(holder, _OWN.pop, id(holder), None)
        _OWN.setdefault(id(holder), set()).add(name)


@functools.lru_cache(256)
def _uses(kind: type, names: frozenset[str]) -> tuple[frozenset[str], set[str], Marker]:
    """The names that these methods read and write, and a marker for the attributes and columns that they only read."""
    codes = reachable(kind, names)
    read = names.union(*(code.co_names for code in codes))
    written = set[str]().union(*map(written_by, reachable(kind, {*names, "items", "count"})))
    texts = (text for code in codes for part in code.co_consts for text in (part if type(part) is tuple else [part]))
    named = read.union(text for text in texts if type(text) is str) - written
    return read, written, Marker((Source, Transform), named.__contains__)


def _is_plain_object(value: Any) -> bool:
    return is_open(type(value)) and hasattr(value, "__dict__") and not isinstance(value, type)  # type: ignore[arg-type]


def _mark(value: Any, marker: Marker) -> Any:
    if inspect.ismethod(value):
        return id(value.__func__), id(value.__self__)
    if inspect.isfunction(value) or (_is_plain_object(value) and not isinstance(value, list | tuple | dict)):
        return id(value)
    with contextlib.suppress(RuntimeError):  # another thread has just changed its size
        return marker.of(value)
