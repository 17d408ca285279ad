"""The keys and items at the positions of one cycle."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from genloader.stream.orders import REPEAT
from genloader.stream.plan import Entry, Plan
from genloader.user_code import is_ours


class Entries:
    """Positions must be asked for in rising order."""

    def __init__(self, plan: Plan, cycle: int) -> None:
        self._plan, self._cycle, self._position = plan, cycle, 0

    def at(self, position: int) -> tuple[list[int], list]:
        return next(self.between(position, position + 1), ([], []))

    def between(self, start: int, stop: int) -> Iterator[tuple[list[int], list]]:
        """In bulk where that is safe, and else one at a time, as a user's item may be slow to get, or may raise."""
        if self._plan.sequence is None:
            for index, item in itertools.islice(self._lazy, start - self._position, stop - self._position):
                self._position = start = start + 1
                yield [index], [item]
            return
        items, order = self._ordered
        chosen = order[start:stop]
        keys = chosen.tolist() if isinstance(chosen, np.ndarray) else list(chosen)
        indices = keys if self._plan.order.is_complete else (chosen % REPEAT).tolist()
        if type(items) in (range, list) and keys:
            yield keys, indices[:] if items == range(len(items)) else list(map(items.__getitem__, indices))
        elif hasattr(type(items), "__getitems__") and is_ours(type(items)) and keys:
            yield keys, items.__getitems__(indices)
        else:
            yield from (([key], [items[index]]) for key, index in zip(keys, indices))

    @functools.cached_property
    def _lazy(self) -> Iterator[Entry]:
        return self._plan.lazy_entries(self._cycle)

    @functools.cached_property
    def _ordered(self) -> tuple[Any, Any]:
        sequence: Any = self._plan.sequence
        items = sequence.of_cycle(self._cycle) if self._plan.rotates else sequence
        return items, self._plan.share(self._plan.order.keys(items, self._cycle))
