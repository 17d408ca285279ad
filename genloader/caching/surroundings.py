"""What a source's key takes for granted outside the process: the working folder, and the files that the key follows."""

import hashlib
import os
from collections.abc import Iterable
from typing import Any

from genloader.caching.fingerprint import stamp
from genloader.caching.keys import names_in
from genloader.caching.pacing import Ration
from genloader.errors import brief, refusal
from genloader.watching.folders import first_part, listed, twofold, working_folder

_FEW_FILES = 16


class Surroundings:
    """`names` are the source's strings, any of which may be a relative path."""

    def __init__(self, names: Iterable[str | bytes], files: Iterable[str | bytes]) -> None:
        self._home = self._sent_from = self._arrived_in = working_folder()
        self._relative = set(map(first_part, names)) & {os.curdir, os.pardir, *listed(self._home)}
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
        drift = self._file_drift + (os.fsencode(folder) if twofold(self._home, folder) else b"")
        return drift and b"!" + hashlib.sha256(drift).digest()[:16]

    def refuse_relative_paths(self, item: Any) -> None:
        if shared := twofold(self._home, self._folder):
            for name in sorted(shared & {*self._relative, *map(first_part, names_in(item))}):
                raise refusal(
                    f"The working folder has changed from {brief(self._home)} to {brief(self._folder)} since cache() "
                    f"was called, and {brief(name)} is another file or folder there. Give the source absolute paths."
                )
