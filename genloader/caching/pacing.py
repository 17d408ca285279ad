"""Rations a check that would be made for every computed item, were it always cheap."""

import contextlib
from collections.abc import Iterator
from time import perf_counter

_REST = 20  # times as long as the check took


class Ration:
    def __init__(self) -> None:
        self._due = 0.0

    @property
    def is_due(self) -> bool:
        return perf_counter() >= self._due

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        start = perf_counter()
        yield
        self._due = start + (perf_counter() - start) * _REST
