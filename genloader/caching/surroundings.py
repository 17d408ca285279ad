"""What a source's key takes for granted outside the process: the working folder, and the files that the key follows."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterable
from typing import Any

from genloader.caching.fingerprint import stamp
from genloader.caching.guard import working_folder
from genloader.caching.keys import names_in
from genloader.caching.pacing import Ration
from genloader.errors import brief, refusal

_FEW_FILES = 16


class Surroundings:
    """`names` are the source's strings, any of which may be a relative path."""

    def __init__(self, names: Iterable[str | bytes], files: Iterable[str | bytes]) -> None:
        self._home = self._sent_from = self._arrived_in = working_folder()
        self._relative = set(map(_first_part, names)) & {os.curdir, os.pardir, *_listed(self._home)}
        self.files = {os.path.abspath(file): found for file in files if (found := stamp(file))}
        self._file_drift, self._ration = b"", Ration()

    def __getstate__(self) -> dict:
        return vars(self) | {"_sent_from": self._folder, "_ration": Ration()}

    def __setstate__(self, state: dict) -> None:
        vars(self).update(state, _arrived_in=working_folder())

    @property
    def _folder(self) -> str:
        """The user's working folder. A cluster's worker has another, which stands for that."""
        folder = working_folder()
        return self._sent_from if folder == self._arrived_in else folder

    def drift(self) -> bytes:
        """Nothing while all is as it was. Otherwise it joins the key of new entries, so other runs pass them over."""
        if len(self.files) <= _FEW_FILES or self._ration.is_due:
            with self._ration.spending():
                found = list(map(stamp, self.files))
            self._file_drift = b"" if found == list(self.files.values()) else b"!" + b"".join(found)
        folder = self._folder
        drift = self._file_drift + (os.fsencode(folder) if _twofold(self._home, folder) else b"")
        return drift and b"!" + hashlib.sha256(drift).digest()[:16]

    def refuse_relative_paths(self, item: Any) -> None:
        if twofold := _twofold(self._home, self._folder):
            for name in sorted(twofold & {*self._relative, *map(_first_part, names_in(item))}):
                raise refusal(
                    f"The working folder has changed from {brief(self._home)} to {brief(self._folder)} since cache() "
                    f"was called, and {brief(name)} is another file or folder there. Give the source absolute paths."
                )


@functools.lru_cache(4)
def _twofold(home: str, folder: str) -> frozenset[str]:
    """The names that both folders have, for different things."""
    if home == folder:
        return frozenset()
    shared = _listed(home) & _listed(folder)
    names = [*shared, os.curdir, os.pardir] if shared else []
    return frozenset(
        name for name in names if len({os.path.realpath(os.path.join(f, name)) for f in (home, folder)}) > 1
    )


def _listed(folder: str) -> set[str]:
    with contextlib.suppress(OSError):
        return set(os.listdir(folder))
    return set()


def _first_part(name: str | bytes) -> str:
    """Of a path. It is empty for one that starts at the root."""
    text = name[:256].decode(errors="surrogateescape") if isinstance(name, bytes) else name[:256]
    return text.replace(os.sep, "/").removeprefix("./").partition("/")[0]
