"""What the running stages tell their worker."""

import contextlib
from collections import defaultdict
from contextvars import ContextVar


class Watch:
    """What a worker wants to know while stages run."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)  # by label
        self.losses = 0  # records that were skipped

    def gathered(self, rows: int) -> None:
        """So many rows wait for a call, which shows that the stages before it are not stuck."""

    def calling(self, rows: int) -> None:
        """A call for so many rows begins, or with 0 has ended."""

    def lost(self, error: Exception) -> None:
        """A record has failed, and the item could go on."""
        raise error

    def paused(self) -> contextlib.AbstractContextManager:
        """For work that is no sample's own."""
        return contextlib.nullcontext()


WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)  # None outside the work for a loader
