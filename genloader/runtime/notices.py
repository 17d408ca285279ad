"""Warnings and prints from workers and background threads, kept for the thread that reads the batches."""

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


class Notices:
    def __init__(self) -> None:
        self._waiting: deque[Warned | Printed] = deque()
        self._seen: set[Warned] = set()

    def warn(self, text: str) -> None:
        self.add(Warned(text))

    def add(self, notice: Warned | Printed) -> None:
        """Keeps a print, or a warning that no worker has given before."""
        if isinstance(notice, Warned):
            if notice in self._seen:
                return
            self._seen.add(notice)
        self._waiting.append(notice)

    def show(self) -> None:
        while self._waiting:
            try:
                notice = self._waiting.popleft()
            except IndexError:  # another pass took it
                return
            if isinstance(notice, Printed):
                if (stream := getattr(sys, notice.stream)) and not getattr(stream, "closed", False):
                    stream.write(notice.text)
            else:
                warnings.warn_explicit(*notice)
