"""Which relative paths name something else once the working folder has changed."""

import contextlib
import functools
import os


def working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return ""


@functools.lru_cache(4)
def twofold(home: str, folder: str) -> frozenset[str]:
    """The names that both folders have, for different things."""
    if home == folder:
        return frozenset()
    shared = listed(home) & listed(folder)
    names = [*shared, os.curdir, os.pardir] if shared else []
    return frozenset(
        name for name in names if len({os.path.realpath(os.path.join(f, name)) for f in (home, folder)}) > 1
    )


def listed(folder: str) -> set[str]:
    with contextlib.suppress(OSError):
        return set(os.listdir(folder))
    return set()


def first_part(name: str | bytes) -> str:
    """Of a path. It is empty for one that starts at the root."""
    text = name[:256].decode(errors="surrogateescape") if isinstance(name, bytes) else name[:256]
    return text.replace(os.sep, "/").removeprefix("./").partition("/")[0]
