"""Keeps file descriptors from running out, and from landing where prints go."""

import contextlib
import errno
import os
import sys

_FOR_A_WORKER = 16  # while it starts. It keeps six.
_SPARE = 64  # for the user's own files


def fill_standard_streams() -> None:
    """Or the next file that is opened would take a closed one's number, and whatever is printed would go into it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def make_room_for_worker() -> None:
    """Raises the soft limit on open files if it is near, as two loaders on a large machine pass the usual 1,024."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    taken = soft
    with contextlib.suppress(OSError):
        taken = len(os.listdir("/dev/fd"))
    if soft != resource.RLIM_INFINITY and taken + _SPARE > soft:
        wanted = taken + 4 * _SPARE
        soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        if taken + _FOR_A_WORKER > soft:
            raise OSError(
                errno.EMFILE,
                f"This process may have only {soft} open files, and each worker takes six. "
                "Lower workers, close other loaders, or raise the hard limit of `ulimit -n`",
            )
