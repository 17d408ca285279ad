"""Notices changes to the attributes of sources and transforms, where no worker has a copy that is safe from them.

It looks at numbers, text, and a few elements of each array and container, so that it can run for every request.
"""

import contextlib
import functools
import inspect
import itertools
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from genloader.bytecode import reachable, written_by
from genloader.pipeline.modules import is_users_file
from genloader.pipeline.nesting import within
from genloader.pipeline.source import Pipe
from genloader.runtime.messages import Job

_ELEMENTS, _DEPTH = 16, 3
CALLED_IN_WORKERS = frozenset(["sample", "sample_many", "generate", "generate_blocks", "apply", "apply_many", "setup"])
_IMPLICIT = frozenset(["__call__", "__getitem__", "__iter__"])

# By an object's id, the attributes that were seen to change as it ran. They are a worker's state, in whichever loader.
_OWN: dict[int, set[str]] = {}


class Changes:
    """Since it was made."""

    def __init__(self, job: Job) -> None:
        self._first: dict[int, tuple[Any, dict[str, Any]]] = {}
        for source in within(job.source):
            for actor in source.transforms if isinstance(source, Pipe) else [source]:
                self._watch(actor, CALLED_IN_WORKERS, _DEPTH)
        for stage in job.batch_stages:
            self._watch(stage.actor, CALLED_IN_WORKERS, _DEPTH)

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
                if id(actor) not in _OWN and type(actor).__weakrefoffset__:
                    weakref.finalize(actor, _OWN.pop, id(actor), None)
                _OWN.setdefault(id(actor), set()).add(name)

    def _watch(self, actor: Any, names: frozenset[str], depth: int) -> None:
        """What code with these names may read of an object, and of the user's own objects that it holds."""
        names, written = _read_and_written(type(actor), names)  # type: ignore[arg-type]
        then = self._first.setdefault(id(actor), (actor, {}))[1]
        for name in sorted(names & vars(actor).keys() - written):
            value = vars(actor)[name]
            if (glance := _glance(value)) != []:  # an empty container is most likely a log
                then[name] = glance
            held, called = (value.__self__, {value.__name__}) if inspect.ismethod(value) else (value, names | _IMPLICIT)
            if depth and _is_plain_object(held):
                self._watch(held, frozenset(called) - written, depth - 1)

    def _changed(self) -> Iterator[tuple[Any, str]]:
        for actor, then in self._first.values():
            own, now = _OWN.get(id(actor), ()), vars(actor)
            yield from ((actor, name) for name in then if name not in own and _glance(now.get(name)) != then[name])


@functools.lru_cache(256)
def _read_and_written(kind: type, names: frozenset[str]) -> tuple[frozenset[str], set[str]]:
    read = names.union(*(code.co_names for code in reachable(kind, names)))
    return read, set().union(*map(written_by, reachable(kind, {*names, "items", "count"})))


def _is_plain_object(value: Any) -> bool:
    module = type(value).__module__
    file = getattr(sys.modules.get(module), "__file__", None)
    is_open = module in ("__main__", "argparse", "types") or bool(file and is_users_file(file))
    return is_open and hasattr(value, "__dict__") and not isinstance(value, type)


def _glance(value: Any, depth: int = _DEPTH) -> Any:
    if value is None or isinstance(value, str | bytes | int | range | os.PathLike):
        return value
    if isinstance(value, float | np.generic):
        return repr(value)  # as NaN equals nothing
    if isinstance(value, np.ndarray) and value.ndim and value.size:
        some = value.flat[np.arange(4 * _ELEMENTS) * (value.size - 1) // (4 * _ELEMENTS - 1)]
        return value.shape, (_glance(some.tolist(), 1) if some.dtype.hasobject else some.tobytes())
    if isinstance(value, list | tuple):
        return [_glance(part, depth - 1) for part in value[:: len(value) // _ELEMENTS + 1] if depth]
    if isinstance(value, dict):
        return [_glance(part, depth - 1) for part in list(itertools.islice(value.values(), _ELEMENTS)) if depth]
    return (id(value.__func__), id(value.__self__)) if inspect.ismethod(value) else id(value)
