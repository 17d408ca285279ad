"""Tells the user's changes in place from a source's own, where threads run it beside the user's code."""

import contextlib
import enum
import os
import threading
from collections.abc import Iterator

from genloader.runtime.changes import Changes, take_for_own
from genloader.runtime.messages import Job, Read, Request
from genloader.runtime.notices import Notices
from genloader.stream.orders import REPEAT

_IN_DOUBT = (
    "{} was changed in place while threads were reading the source. Unless the source did that itself, the data now "
    "depends on timing. Use shuffle=True to reorder the items, or make a new loader after the change."
)


class _Call(enum.Enum):
    FIRST = enum.auto()  # which the user's code is waiting for
    NEW = enum.auto()  # for items that were not read before, so that a memo may take them in
    AGAIN = enum.auto()


_RUNNING: dict[int, tuple[Changes, _Call]] = {}  # by thread, in any loader, as two may share a source


class SharedChanges:
    """A change is refused if no thread was running, or if a whole round of the items had left that value alone."""

    def __init__(self, job: Job, copied: tuple[type, ...], notices: Notices) -> None:
        self._changes, self._notices = Changes(job, copied), notices
        self.is_starting = True
        self._first_epoch: int | None = None
        self._items_read = self._last_item = 0

    @contextlib.contextmanager
    def during(self, request: Request) -> Iterator[None]:
        self._judge()
        _RUNNING[threading.get_ident()] = self._changes, self._kind_of(request)
        try:
            yield
            self._judge()
        finally:
            self.is_starting = False
            _RUNNING.pop(threading.get_ident(), None)

    def _kind_of(self, request: Request) -> _Call:
        self._first_epoch = request.epoch if self._first_epoch is None else self._first_epoch
        # A resumed epoch is no whole round.
        is_again = request.epoch != self._first_epoch and self._items_read > self._last_item
        if isinstance(request, Read) and not request.skip and not is_again:
            self._items_read += len(request.keys)
            self._last_item = max([self._last_item, *(key % REPEAT for key in request.keys)])
        return _Call.FIRST if self.is_starting else _Call.AGAIN if is_again else _Call.NEW

    def _judge(self) -> None:
        """In this order it needs no lock: a call that made a change is still running, or has taken it for its own."""
        for attribute in self._changes.changed():
            calls = {call for changes, call in _RUNNING.copy().values() if changes.watches(attribute)}
            if attribute.is_own:
                continue
            if calls <= {_Call.AGAIN}:
                raise attribute.refusal()
            if _Call.FIRST not in calls:
                self._notices.warn(_IN_DOUBT.format(attribute.label))
            take_for_own([attribute])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_RUNNING.clear)
