"""What lies around the user's code in their process. However late a worker starts, it finds this as the epoch did."""

import contextlib
import logging
import os
import sys
from typing import NamedTuple


class Surroundings(NamedTuple):
    folder: str
    variables: dict[str, str]  # of the environment
    search_path: list[str]
    arguments: list[str]
    log_levels: dict[str, int]  # of the loggers that have their own, with the root's under ""

    @classmethod
    def now(cls) -> "Surroundings":
        folder = ""
        with contextlib.suppress(OSError):  # It may have been deleted.
            folder = os.getcwd()
        loggers = {**logging.root.manager.loggerDict, "": logging.root}
        levels = {name: one.level for name, one in loggers.items() if isinstance(one, logging.Logger) and one.level}
        return cls(folder, dict(os.environ), list(sys.path), list(sys.argv), {"": logging.NOTSET} | levels)

    def settings(self) -> tuple:
        """The part that calls for new workers when it changes. The rest changes with any import."""
        return self.folder, self.variables, self.log_levels[""]

    def enter(self) -> None:
        """In a worker's own process, which was started with the variables."""
        with contextlib.suppress(OSError):  # A Ray node need not have the folder.
            os.chdir(self.folder or ".")
        sys.path[:] = dict.fromkeys([*self.search_path, *sys.path])
        sys.argv = list(self.arguments)
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)
