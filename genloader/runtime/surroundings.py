"""What lies around the user's code. However late a worker starts, it finds this as the first pass did."""

import contextlib
import importlib.machinery
import os
import sys
import time
from typing import Any, NamedTuple

from genloader.pipeline.import_hooks import spec_after
from genloader.pipeline.modules import is_users, remember_modules
from genloader.watching.folders import working_folder


class Surroundings(NamedTuple):
    folder: str
    search_path: list[str]
    variables: dict[str, str]
    texts: dict[str, bytes | None]  # of the user's modules
    since: float

    @classmethod
    def now(cls) -> "Surroundings":
        return cls(working_folder(), list(sys.path), dict(os.environ), remember_modules(), time.time())

    def __reduce__(self) -> tuple:
        return Surroundings, tuple(self._replace(variables={}))  # They may be secret, and Ray's nodes have their own.

    def enter(self) -> None:
        """In a worker's own process."""
        with contextlib.suppress(OSError):  # a Ray node need not have it
            os.chdir(self.folder or ".")
        sys.path[:] = dict.fromkeys([*self.search_path, *sys.path])
        if self not in sys.meta_path:  # as a job may be loaded twice
            sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Imports the user's modules from their remembered text, and refuses those that have none and were edited."""
        spec = spec_after(self, name, path)
        if not is_users(spec):
            return spec
        if (text := self.texts.get(name)) is not None:
            if text != spec.loader.get_data(spec.origin):
                spec.loader.get_code = lambda _: compile(text, spec.origin, "exec", dont_inherit=True)
        elif name in self.texts or self._was_edited(spec.origin):
            raise EditedError(
                f"{spec.origin} was edited while this program ran, so workers would run other code than it does. "
                "Reload that module and make a new loader, or start the program again."
            )
        return spec

    def _was_edited(self, file: str) -> bool:
        """Not a module that a library has generated since, in a folder of its own."""
        folders = tuple(os.path.join(self.folder, entry, "") for entry in self.search_path)
        return file.startswith(folders) and self.since < os.path.getmtime(file) <= time.time()


class EditedError(RuntimeError):
    """Not an `ImportError`, which the user's code might take for a missing package."""

    fatal = True  # so that it is never skipped
