"""Keeps a source that has changed since its key was made from computing entries under that key."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from genloader.caching.fingerprint import Fingerprint
from genloader.caching.reach import Reach, Variable
from genloader.errors import refusal
from genloader.pipeline.source import Source
from genloader.pipeline.transform import Transform
from genloader.spec.field import Field
from genloader.watching.folders import working_folder
from genloader.watching.marks import Marker

# What sources have been seen to change themselves. It is shared, as several caches may hold one source.
_OWN: set[tuple] = set()
_NONE = object()  # which no variable holds


class Guard:
    """Watches what the source's code reads, given the `values` that its key was made of.

    What changes while that code runs is taken for its own doing. On other threads than the main one, that holds for
    the first item alone, as the user's code goes on beside them.
    """

    def __init__(self, values: Iterable[Any]) -> None:
        reach = Reach(values)
        self._constants, written = reach.constants, reach.written
        self._marker = marker = Marker((Source, Transform), lambda name: name not in written)
        self._watched = [
            (
                one,
                value if marker.is_fixed(value, Field) else _NONE,
                marker.of(value),
                marker.of(value, is_thorough=True),
            )
            for one in reach.variables()
            for value in [one.get()]
        ]
        self._learners: set[int] = set()
        self._has_learnt, self._is_new_pass = False, True

    def __reduce__(self) -> tuple:
        changed = self._changed(is_thorough=True)
        own = {label for owner, label in _OWN.copy()}
        constants = [
            (kind, name, digest)
            for kind, name in self._constants
            if f"{kind.__name__}.{name}" not in own and (digest := _plain_digest(vars(kind).get(name)))
        ]
        return _Sent, (_complaint(changed[0].label) if changed else "", constants, working_folder())

    def for_copy(self) -> "Guard | _Sent":
        """A shallow copy keeps a changed attribute, even if the original is put right."""
        changed = self._changed(is_thorough=False)
        return _Sent(_complaint(changed[0].label), [], "") if changed else self

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """For `items()` and `setup()`, which store nothing."""
        before, self._is_new_pass = self._changed(is_thorough=False), True
        try:
            yield
        finally:
            _OWN.update(one[:2] for one in self._changed(is_thorough=False) if one not in before)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        self._refuse_changes(is_thorough=self._is_new_pass)
        self._is_new_pass, is_learning = False, not self._has_learnt
        if is_learning:
            self._learners.add(threading.get_ident())
        try:
            yield
        finally:
            if is_trusted := is_learning or threading.current_thread() is threading.main_thread():
                _OWN.update(one[:2] for one in self._changed(is_thorough=is_learning))
            self._has_learnt = True
            self._learners.discard(threading.get_ident())
        if not is_trusted:
            self._refuse_changes(is_thorough=False)

    def _refuse_changes(self, is_thorough: bool) -> None:
        for variable in self._changed(is_thorough):
            if not self._learners and variable[:2] not in _OWN:  # asked last, as another thread may have just learnt
                raise refusal(_complaint(variable.label))

    def _changed(self, is_thorough: bool) -> list[Variable]:
        return [
            variable
            for variable, fixed, quick, thorough in self._watched
            if variable.get() is not fixed
            and variable[:2] not in _OWN
            and self._marker.of(variable.get(), is_thorough) != (thorough if is_thorough else quick)
        ]


class _Sent:
    """The guard of a worker's copy, which nobody else can change. Its classes are imported afresh, though."""

    def __init__(self, complaint: str, constants: list[tuple[type, str, bytes]], folder: str) -> None:
        self._complaint, self._constants, self._folder = complaint, constants, folder

    def for_copy(self) -> "_Sent":
        return self

    def preparing(self) -> contextlib.AbstractContextManager:
        constants, self._constants = self._constants, []
        # A cluster may run a copy of the project, in which paths differ.
        for kind, name, digest in constants if self._folder == working_folder() else ():
            if _plain_digest(vars(kind).get(name)) != digest:
                self._complaint = self._complaint or (
                    f"{kind.__name__}.{name} has another value in this worker, which imports the class, than when "
                    "cache() was called. Set it on the instance instead of the class, before you call cache()."
                )
        return contextlib.nullcontext()

    def computing(self) -> contextlib.AbstractContextManager:
        context = self.preparing()
        if self._complaint:
            raise refusal(self._complaint)
        return context


def _complaint(label: str) -> str:
    return (
        f"{label} has changed since cache() was called, so the cache would store its samples under the wrong key. "
        "Call cache() again after the change, or move what varies to a stage after the cache."
    )


def _plain_digest(value: Any) -> bytes | None:
    fingerprint = Fingerprint()
    digest = fingerprint.of(value)
    is_plain = all(
        isinstance(part, list | dict | set | frozenset | np.ndarray | np.generic)
        for part, _ in fingerprint.seen.values()
    )
    return digest if is_plain else None
