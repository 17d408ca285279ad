"""For code that runs in the parent, whose working folder is not ours to put back."""

import contextlib
import functools
import inspect
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from genloader.bytecode import nested_code
from genloader.errors import brief
from genloader.pipeline.source import Source
from genloader.pipeline.transform import Transform
from genloader.runtime.changes import actors_of
from genloader.runtime.messages import Job, Read, Request
from genloader.runtime.notices import Notices
from genloader.watching.folders import first_part, listed, twofold, working_folder
from genloader.watching.marks import is_open
from genloader.watching.ownership import is_users_module

_MEMBERS, _VALUES = 256, 20_000  # that are searched, of each container and in all
_NOT_IN_WORKERS = "__init__", "__module__", "__doc__", "items", "count"


class RelativePaths:
    """Once the working folder has changed, it searches the source and the items for paths that start from it."""

    def __init__(self, job: Job, notices: Notices) -> None:
        self._job, self._notices, self._home = job, notices, job.surroundings.folder
        self._movers: list[Request] = []
        self._has_warned = False

    @contextlib.contextmanager
    def during(self, request: Request, may_move: bool) -> Iterator[None]:
        """With `may_move`, a change during the call is the source's own, as in `setup()`, and so is no fault."""
        before = self._checked(request)
        if not may_move:
            yield
            self._checked(request)
            return
        self._movers.append(request)
        try:
            yield
        finally:
            if (after := working_folder()) != before:
                self._home = after
            self._movers.pop()

    def _checked(self, request: Request) -> str:
        folder = working_folder()
        # In this order, as a mover sets the home before it leaves, and may have come and gone since the first look.
        if self._movers or folder == (home := self._home) or folder != working_folder():
            return folder
        texts = self._texts | _texts_in(request.items if isinstance(request, Read) else [])
        shared, bases = twofold(home, folder), [text for text in texts if os.path.isabs(text)]
        starts = (first_part(text) for text in texts if not _is_same(home, folder, text))
        # A name that lies in one of the source's absolute folders is most likely joined to it.
        names = {name for name in self._at_home.intersection(starts) if not any(_holds(base, name) for base in bases)}
        moved = f"The working folder has changed from {brief(home)} to {brief(folder)} since the first pass began"
        fix = "Give the source absolute paths, or make a new loader."
        if names & shared:
            raise ValueError(f"{moved}, and {brief(min(names & shared))} is another file or folder there. {fix}")
        if not self._has_warned and (doubts := names or {name for name in shared if name[0] not in "._"}):
            self._has_warned = True
            self._notices.warn(f"{moved}. If your code opens {brief(min(doubts))}, it is no longer the same. {fix}")
        return folder

    @functools.cached_property
    def _texts(self) -> set[str]:
        return _texts_in(actors_of(self._job))

    @functools.cached_property
    def _at_home(self) -> set[str]:
        return listed(self._home) | {os.curdir, os.pardir}


def _holds(folder: str, name: str) -> bool:
    return name not in (os.curdir, os.pardir) and os.path.exists(os.path.join(folder, name))


def _is_same(home: str, folder: str, path: str) -> bool:
    """As "../data" is from two folders side by side."""
    return os.path.normpath(os.path.join(home, path)) == os.path.normpath(os.path.join(folder, path))


def _texts_in(values: Iterable[Any]) -> set[str]:
    """The strings and paths in these values, the objects that they hold, and the user's code among those."""
    found, waiting, met = set[str](), list(values), dict[int, Any]()
    for value in itertools.islice(waiting, _VALUES):  # which grows meanwhile
        if isinstance(value, str | PurePath):
            found.add(os.fspath(value)[:4096])
        elif id(value) not in met:
            met[id(value)] = value
            waiting += itertools.islice(_held_by(value), _MEMBERS)
    return found


def _held_by(value: Any) -> Iterable[Any]:
    kind: Any = type(value)
    if issubclass(kind, dict):
        return list(itertools.islice(value.values(), _MEMBERS))
    if issubclass(kind, list | tuple | set | frozenset):
        return value
    if issubclass(kind, np.ndarray):
        return value.flat if value.dtype.kind in "OUT" else ()
    if hasattr(kind, "iloc") and kind.__module__.startswith("pandas"):
        return value.iloc[:1].to_numpy(object).flat
    if kind is FunctionType:
        return _used_by(value) if is_users_module(value.__module__) else ()
    if kind is MethodType:
        return value.__func__, value.__self__
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if issubclass(kind, type):
        if not is_users_module(value.__module__):
            return ()
        members = (member for name, member in vars(value).items() if name not in _NOT_IN_WORKERS)
        return [*value.__bases__, *(getattr(member, "__func__", member) for member in members)]
    held = list(getattr(value, "__dict__", {}).values())
    if is_open(kind) or issubclass(kind, Source | Transform):
        return [kind, *held]
    # Of a library's object, such as a dataset with a root, only its own strings.
    return [part for part in held if isinstance(part, str | PurePath) and not inspect.ismodule(value)]


def _used_by(function: FunctionType) -> Iterator[Any]:
    yield from (function.__defaults__, function.__kwdefaults__)
    yield from (cell.cell_contents for cell in function.__closure__ or () if cell != CellType())
    for code in nested_code(function.__code__):
        yield from map(function.__globals__.get, code.co_names)
        # A lone word in code is far more often a key, or a later part of a path.
        yield from (text for text in code.co_consts if type(text) is str and text.strip("./") and {*"./"} & {*text})
