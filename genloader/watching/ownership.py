"""Tells the user's own code, which may change under a loader, from ours and from installed libraries."""

import functools
import sys
import sysconfig
from pathlib import PurePath
from typing import Any

_NOT_THE_USERS = [str(PurePath(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))]


def is_ours(definition: Any) -> bool:
    """Whether the class or function is genloader's own."""
    return is_our_module(definition.__module__)


def is_our_module(name: str | None) -> bool:
    return str(name).partition(".")[0] == "genloader"


@functools.cache
def is_users_file(file: str) -> bool:
    path = PurePath(file)
    return not (any(map(path.is_relative_to, _NOT_THE_USERS)) or {"site-packages", "dist-packages"} & {*path.parts})


def is_users_module(name: str) -> bool:
    """One that is not loaded counts too, as a class that was pickled by value names such a module."""
    module = sys.modules.get(name)
    if is_our_module(name):
        return False
    if name == "__main__" or module is None:
        return True
    file = getattr(module, "__file__", None)
    return bool(file) and is_users_file(str(file))
