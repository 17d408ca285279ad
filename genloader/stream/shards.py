"""Which places of a cycle's order each shard takes.

The order is cut into *rounds*, which have one item for each shard.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Shards:
    """A way to deal places to shards.

    Attributes:
        number: How many shards there are.
        together: How many places in a row go to one shard.
        keeps_all: Whether the last round is dealt though it is not complete. Otherwise all shards get equally many.
        turns: Whether the shards change seats from round to round. A mix repeats its sources in a short pattern,
            and would otherwise give each shard the same source in every round.
    """

    number: int
    together: int = 1
    keeps_all: bool = False
    turns: bool = False

    def places(self, shard: int, size: int) -> Any:
        """The shard's places among so many, as a slice or an array."""
        end = size if self.keeps_all else size - size % (self.number * self.together)
        if self.together > 1:
            return np.arange(end).reshape(-1, self.number, self.together)[:, shard].ravel()
        if not self.turns:
            return slice(shard, end, self.number)
        rounds = np.arange(-(-end // self.number))
        places = rounds * self.number + self._seat(shard, rounds)
        return places[places < end]

    def size(self, shard: int, size: int) -> int:
        places = self.places(shard, size)
        return len(range(size)[places] if isinstance(places, slice) else places)

    def share(self, shard: int, order: Any) -> Any:
        """The shard's part of a range or an array."""
        places = self.places(shard, len(order))
        return order[places] if isinstance(places, slice) else np.asarray(order)[places]

    def lazy_share(self, shard: int, order: Iterator[Any]) -> Iterator[Any]:
        for round_number in count():
            dealt, seat = list(islice(order, self.number)), self._seat(shard, round_number)
            if seat < len(dealt) and (self.keeps_all or len(dealt) == self.number):
                yield dealt[seat]
            if len(dealt) < self.number:
                return

    def _seat(self, shard: int, rounds: Any) -> Any:
        """The shard's place within each round. It moves by multiples of the golden ratio, so it repeats no pattern."""
        return (shard + ((rounds * 0x9E3779B9 & 0xFFFFFFFF) * self.number >> 32)) % self.number if self.turns else shard


def batch_sizes(samples: int, batches: int, size: int) -> Iterator[int]:
    """Spreads the samples over so many batches. They are full as long as that leaves a sample for each later one."""
    for later in reversed(range(batches)):
        yield (taken := min(size, samples - later))
        samples -= taken
