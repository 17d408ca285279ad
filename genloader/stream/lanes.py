"""A mix by sample. Each of its sources is a *lane*: a stream with its own plan and place, which repeats as need be.

Sample k of a lane is due at the time (k + 0.5) / weight, and the earlier lane goes first on a tie.
"""

import bisect
from collections.abc import Callable, Sequence

import numpy as np

from genloader.stream import rows
from genloader.stream.batching import Samples
from genloader.stream.cursor import Cursor
from genloader.stream.rows import Span

REPEATS = 1 << 32  # A lane's cycle is the mix's times this, plus how often the lane has run out in it.


def due_before(time: float, weight: float, with_tie: bool = False) -> int:
    """How many of a lane's samples are due before this time. `with_tie` counts one that is due just then."""
    search = bisect.bisect_right if with_tie else bisect.bisect_left
    return search(range(int(time * weight) + 2), time, key=lambda number: (number + 0.5) / weight)


def samples_in_all(sizes: Sequence[int], weights: Sequence[float]) -> int:
    """How many samples a cycle of the mix has. It ends with the last sample of the lane that runs out last."""
    time, last = max(((size - 0.5) / weight, number) for number, (size, weight) in enumerate(zip(sizes, weights)))
    return sum(due_before(time, weight, number <= last) for number, weight in enumerate(weights))


def _shares_of(total: int, weights: Sequence[float]) -> list[int]:
    """How many of the mix's first samples each lane gives. The weights add up to 1."""
    taken = [due_before(max(0, total - len(weights)), weight) for weight in weights]
    while sum(taken) < total:
        _, number = min(((taken[number] + 0.5) / weight, number) for number, weight in enumerate(weights))
        taken[number] += 1
    return taken


class Blender:
    """The samples of the mix. `open_lane` gives those of a lane, by its number, from a cursor on."""

    def __init__(self, weights: Sequence[float], open_lane: Callable[[int, Cursor], Samples], cursor: Cursor) -> None:
        self._weights, self._open_lane = weights, open_lane
        self._begin(cursor)

    def cursor(self) -> Cursor:
        return Cursor(self._cycle, lanes=tuple((lane.taken, lane.cursor) for lane in self._lanes))

    def take(self, count: int) -> list[Span]:
        if not count or all(lane.has_run_out for lane in self._lanes):
            return []
        most = [min(count, int(count * weight / sum(self._weights)) + len(self._lanes) + 2) for weight in self._weights]
        times = [(lane.taken + np.arange(n) + 0.5) / w for lane, n, w in zip(self._lanes, most, self._weights)]
        turns = np.repeat(np.arange(len(most)), most)[np.argsort(np.concatenate(times), kind="stable")[:count]]
        spans: list[Span] = []
        end = 0
        for number, lane in enumerate(self._lanes):
            if len(places := np.flatnonzero(turns == number)) and (fresh := lane.take(len(places), spans)):
                end = max(end, places[fresh - 1] + 1)
        order = np.argsort(np.argsort(turns, kind="stable"))  # of the rows, which lie lane by lane
        is_over = all(lane.has_run_out for lane in self._lanes)
        return [rows.gathered(rows.joined(spans), order[:end] if is_over else order)]

    def next_cycle(self) -> None:
        self.close()
        self._begin(Cursor(self._cycle + 1))

    def close(self) -> None:
        for lane in self._lanes:
            lane.samples.close()

    def _begin(self, cursor: Cursor) -> None:
        """With `steps`, the cursor may be from before the user changed the weights. The lanes go on from their places,
        but count as if the weights had always been these. Otherwise one would give all the samples until it caught up.
        """
        if cursor.lanes and len(cursor.lanes) != len(self._weights):  # A source has joined the mix, or has left it.
            cursor = Cursor(cursor.cycle + 1)
        self._cycle = cursor.cycle
        places = [at for _, at in cursor.lanes] or [Cursor(cursor.cycle * REPEATS)] * len(self._weights)
        shares = _shares_of(sum(taken for taken, _ in cursor.lanes), self._weights)
        self._lanes = [_Lane(self._open_lane(number, at), shares[number], at) for number, at in enumerate(places)]


class _Lane:
    """One source's samples. It looks a sample ahead until it has run out, so that an epoch ends with a new sample."""

    def __init__(self, samples: Samples, taken: int, cursor: Cursor) -> None:
        self.samples, self.taken, self.cursor = samples, taken, cursor
        self.has_run_out = bool(cursor.cycle % REPEATS)
        self._ahead: list[Span] = []

    def take(self, count: int, spans: list[Span]) -> int:
        """Adds so many samples to `spans`, and tells how many of them came before the lane had run out."""
        self.taken, fresh = self.taken + count, 0
        if not self.has_run_out:
            found = (self._ahead or self.samples.take(1)) + self.samples.take(count - 1)
            spans += found
            self.cursor, fresh = self.samples.cursor(), sum(span.size for span in found)
            self._ahead = self.samples.take(1) if fresh == count else []
            if self._ahead:
                return fresh
            self.has_run_out = True
            self.samples.next_cycle()
        left = count - fresh
        while left:
            spans += (found := self.samples.take(left))
            if left := left - sum(span.size for span in found):
                self.samples.next_cycle()
        self.cursor = self.samples.cursor()
        return fresh
