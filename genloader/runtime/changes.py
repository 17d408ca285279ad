"""Notices changes to the attributes of sources and transforms, where no worker has a copy that is safe from them.

It looks at numbers, text, and a few elements of each array and container, so that it can run for every request.
"""

import contextlib
import inspect
import itertools
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from genloader.pipeline.functions import FunctionTransform
from genloader.pipeline.modules import nested_code
from genloader.pipeline.nesting import within
from genloader.pipeline.source import Pipe
from genloader.runtime.messages import Job

_ELEMENTS, _DEPTH = 16, 3
_CALLED = "sample", "sample_many", "generate", "generate_blocks", "apply", "apply_many", "setup", "__call__"

# By an object's id, the attributes that its own methods change. They are a worker's state, whichever loader runs it.
_OWN: dict[int, set[str]] = {}


class Changes:
    """Since it was made."""

    def __init__(self, job: Job) -> None:
        sources = list(within(job.source))
        transforms = [transform for source in sources if isinstance(source, Pipe) for transform in source.transforms]
        transforms += [stage.actor for stage in job.batch_stages]
        functions = [transform.fn for transform in transforms if isinstance(transform, FunctionTransform)]
        self._first = [(actor, _glance_at(actor, _CALLED)) for actor in (*sources, *transforms, *functions)]
        for method in filter(inspect.ismethod, functions):
            self._first.append((method.__self__, _glance_at(method.__self__, [method.__name__])))
        self._first = [(actor, then) for actor, then in self._first if then and not isinstance(actor, Pipe)]

    def first(self) -> str:
        """The name of a changed attribute, if there is one."""
        return next((f"{type(actor).__name__}.{name}" for actor, name in self._changed()), "")

    def refuse(self) -> None:
        if name := self.first():
            raise ValueError(
                f"{name} was changed after the loader's first pass began, which its workers would not see. Make a new "
                "loader after the change. For what varies by epoch, use shuffle=True, a sampler or rng.epoch."
            )

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """While the user's own methods run."""
        try:
            yield
        finally:
            for actor, name in list(self._changed()):
                if id(actor) not in _OWN:
                    weakref.finalize(actor, _OWN.pop, id(actor), None)
                _OWN.setdefault(id(actor), set()).add(name)

    def _changed(self) -> Iterator[tuple[Any, str]]:
        for actor, then in self._first:
            own, now = _OWN.get(id(actor), ()), vars(actor)
            yield from ((actor, name) for name in then if name not in own and _glance(now.get(name)) != then[name])


def _glance_at(actor: Any, methods: Iterable[str]) -> dict[str, Any]:
    """What these methods may read, but for what is unset or empty at first, as connections, logs and memos are."""
    names = sorted(_mentioned(type(actor), methods) & getattr(actor, "__dict__", {}).keys())
    return {name: glance for name in names if (glance := _glance(vars(actor)[name])) not in (None, [])}


def _mentioned(kind: type, methods: Iterable[str]) -> set[str]:
    """The names in their code, and in that of the methods and properties which they name."""
    names, unread = set(methods), list(methods)
    while unread:
        name = unread.pop()
        for member in (vars(base)[name] for base in kind.__mro__ if name in vars(base)):
            if inspect.isfunction(function := member.fget if isinstance(member, property) else member):
                new = {found for code in nested_code(inspect.unwrap(function).__code__) for found in code.co_names}
                unread += new - names
                names |= new
    return names


def _glance(value: Any, depth: int = _DEPTH) -> Any:
    if isinstance(value, str | bytes | int | range | os.PathLike):
        return value
    if isinstance(value, float | np.generic):
        return repr(value)  # as NaN equals nothing
    if isinstance(value, np.ndarray) and value.ndim and value.size:
        some = value.flat[np.linspace(0, value.size - 1, 4 * _ELEMENTS, dtype=np.int64)]
        return value.shape, (_glance(some.tolist(), 1) if some.dtype.hasobject else some.tobytes())
    if depth and isinstance(value, list | tuple):
        return [_glance(part, depth - 1) for part in value[:: len(value) // _ELEMENTS + 1]]
    if depth and isinstance(value, dict):
        return [_glance(part, depth - 1) for part in list(itertools.islice(value.values(), _ELEMENTS))]
    return None
