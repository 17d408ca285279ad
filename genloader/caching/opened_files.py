"""Notes the files that Python opens for reading while the user's code computes a sample or runs `setup()`.

It listens to Python's audit event `open`, which sees the reads of `open()`, pathlib, NumPy and Pillow, but not those of
C code such as `cv2.imread`.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

from genloader.caching.item_key import names_in, stamp

_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_NOT_DATA = "/proc/", "/sys/"
_CODE = ".py", ".pyc"  # Warnings and tracebacks read these.

_LISTENERS: ContextVar[tuple["OpenedFiles", ...]] = ContextVar("listeners", default=())


class OpenedFiles:
    """Each file is kept by the name that the code gave, with its size and time before it was read."""

    def __init__(self) -> None:
        self._stamps: dict[str, bytes] = {}
        self._written: set[str] = set()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        _add_hook()
        token = _LISTENERS.set((*_LISTENERS.get(), self))
        try:
            yield
        finally:
            _LISTENERS.reset(token)

    def listed(self, known: Collection[str | bytes] = ()) -> bytes | None:
        """The files besides the `known` ones, in the form that `are_unchanged` takes. None if one has changed since.

        A file that the code wrote, or that is gone by now, was its own scratch file and does not count.
        """
        parts: list[bytes] = []
        for name in self._besides(known):
            then = self._stamps[name]
            if (now := stamp(name)) == then:
                parts += os.fsencode(name), then
            elif now:
                return None
        return b"\0".join(parts)

    def _besides(self, known: Collection[str | bytes]) -> list[str]:
        others = self._stamps.keys() - self._written - set(known)  # Most are known by the very name that opened them.
        left_out = {os.path.abspath(os.fsdecode(name)) for name in known if len(name) < 4096} if others else ()
        return sorted(name for name in others if os.path.abspath(name) not in left_out)

    def _note(self, name: str, is_written: bool) -> None:
        if is_written:
            self._written.add(name)
        elif name not in self._stamps:
            self._stamps[name] = stamp(name)  # That of a missing file is empty, so making the file is a change too.


class RememberedFiles:
    """Stands for the files that the user's code loads for its first sample and keeps, as under `lru_cache`.

    Later items use them without opening them. So an item that opens fewer files than the first depends on those too.
    """

    def __init__(self) -> None:
        self._stamps: dict[str, bytes] = {}
        self._opened_by_first: int | None = None

    def after_first_sample(self, item: Any, files: OpenedFiles) -> None:
        """Call it for each item, while `files` is listening."""
        if self._opened_by_first is None:
            self._opened_by_first = len(files._stamps)
            self._stamps = {name: files._stamps[name] for name in files._besides(names_in(item))}
        elif self._stamps and len(files._stamps) < self._opened_by_first:
            for listener in _LISTENERS.get():
                listener._stamps = self._stamps | listener._stamps


def are_unchanged(listed: bytes) -> bool:
    parts = listed.split(b"\0")
    return all(stamp(name) == then for name, then in zip(parts[::2], parts[1::2]))


def is_anyone_listening() -> bool:
    return bool(_LISTENERS.get())


def pass_on(names: Iterable[str | bytes], listed: bytes) -> None:
    """Tells the caches around this one of the files behind an entry that is read instead of computed."""
    for name in [*filter(stamp, names), *listed.split(b"\0")[:-1:2]]:
        for listener in _LISTENERS.get():
            listener._note(os.fsdecode(name), is_written=False)


@functools.cache
def _add_hook() -> None:
    """A hook cannot be removed, so it is added only to a process that computes entries."""
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not (listeners := _LISTENERS.get()) or isinstance(arguments[0], int):
        return
    name = os.fsdecode(arguments[0])
    if not (name.startswith(_NOT_DATA) or name.endswith(_CODE) or _is_for_an_import_or_a_cache(sys._getframe(1))):
        for listener in listeners:
            listener._note(name, is_written=bool(arguments[2] & _WRITING))


def _is_for_an_import_or_a_cache(opener: FrameType) -> bool:
    """A cache within this one opens its entries, and tells of the files behind them with `pass_on`."""
    if opener.f_globals.get("__package__") == __package__:
        return True
    frame: FrameType | None = opener
    while frame and frame.f_globals.get("__package__") != __package__:
        if frame.f_globals.get("__name__", "").startswith("importlib._bootstrap"):
            return True
        frame = frame.f_back
    return False
