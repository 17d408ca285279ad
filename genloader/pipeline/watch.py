"""What the running steps tell their worker."""

from collections import defaultdict
from contextvars import ContextVar


class Watch:
    """This base class serves code that is run by hand. A worker has a `Progress`.

    Attributes:
        seconds: The time spent in each step, by its label.
        losses: How many records have been skipped.
    """

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.losses = 0

    def gathered(self, rows: int) -> None:
        """So many rows wait for a call, which shows that the steps before it are not stuck."""

    def calling(self, rows: int) -> None:
        """A call for so many rows begins, or with 0 has ended."""

    def lost(self, error: Exception) -> None:
        """A record has failed, and the item could go on."""
        raise error


WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)


def current_watch() -> Watch:
    return WATCH.get() or Watch()
