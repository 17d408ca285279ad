"""Warnings, prints and log records from workers and background threads, kept for the thread that reads the batches."""

import logging
import sys
import warnings
from collections import deque
from typing import NamedTuple

from genloader.errors import GenloaderWarning


class Warned(NamedTuple):
    text: str
    category: type[Warning] = GenloaderWarning
    filename: str = "genloader"
    lineno: int = 0


class Printed(NamedTuple):
    text: str
    stream: str  # "stdout" or "stderr"


class Logged(NamedTuple):
    attributes: dict[str, object]  # of a log record

    @classmethod
    def of(cls, record: logging.LogRecord) -> "Logged":
        """Keeps the record's arguments and exception as text, since they may not be picklable."""
        plain = str, int, float, type(None)
        attributes = {name: value if isinstance(value, plain) else str(value) for name, value in vars(record).items()}
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else record.exc_text
        return cls(attributes | {"msg": record.getMessage(), "args": None, "exc_info": None, "exc_text": trace})


Notice = Warned | Printed | Logged


class Notices:
    """A queue of notices that any thread may add to."""

    def __init__(self) -> None:
        self._waiting: deque[Notice] = deque()
        self._seen: set[Warned] = set()

    def warn(self, text: str) -> None:
        self.add(Warned(text))

    def add(self, notice: Notice) -> None:
        """Keeps the notice, unless it is a warning that some worker has given before."""
        if isinstance(notice, Warned):
            if notice in self._seen:
                return
            self._seen.add(notice)
        self._waiting.append(notice)

    def show(self) -> None:
        """Gives the waiting warnings, prints and log records, in the calling thread."""
        while self._waiting:
            try:
                notice = self._waiting.popleft()
            except IndexError:  # another pass took it
                return
            if isinstance(notice, Printed):
                if (stream := getattr(sys, notice.stream)) and not getattr(stream, "closed", False):
                    stream.write(notice.text)
            elif isinstance(notice, Logged):
                record = logging.makeLogRecord(notice.attributes)
                if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                    logger.handle(record)
            else:
                warnings.warn_explicit(*notice)
