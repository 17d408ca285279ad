"""How much to ask of a worker at once. It follows the timings, and never affects the data."""

import contextlib
import math
import sys
from typing import Any

import cloudpickle
import numpy as np

from genloader.path_items import PATHS
from genloader.runtime.messages import Reply
from genloader.runtime.progress import MOST_ITEMS
from genloader.spec.block import is_plain, plain_bytes
from genloader.spec.signature import named_fields
from genloader.stream import rows
from genloader.stream.plan import Plan
from genloader.user_code import is_ours

_RUN_SECONDS = 0.06  # long enough that a message costs nothing beside it
_LAST_RUN_SECONDS = 0.008  # Runs shrink to this at the end of a cycle, so that the workers finish it together.
_WHOLE_BATCH_SECONDS = 0.2  # up to here a run is stretched to a whole batch, which then needs no copy
_LARGE_BATCH_BYTES = 4 << 20  # To join such a batch from two runs costs more than shrinking the runs gains.

# Tuples, as a union would be built anew for every item.
_TEXTS, _ARRAYS = (str, bytes, bytearray), (np.ndarray, np.generic)


class Pace:
    """Sizes the requests of one plan, from the memory limit and from how long the latest items took.

    `budget` is the memory that one reader may fill with rows read ahead, and `max_bytes` is the most for one reply.
    """

    def __init__(self, plan: Plan, workers: int, stage_seconds: dict[str, float] | None = None, lanes: int = 1) -> None:
        fields = named_fields(plan.traits.signature).values()
        self._batch_size = plan.batcher.size
        self._is_plain = all(map(is_plain, fields))
        self._row_bytes = sum(map(plain_bytes, fields))
        batch_bytes = self._batch_size * self._row_bytes
        # A run that has shrunk still ends at a multiple of this many items.
        self._shrinks_by = self._batch_size if batch_bytes >= _LARGE_BATCH_BYTES else 1
        self.memory_limit = plan.options.memory_limit or max(1 << 30, workers << 27, 8 * batch_bytes)
        rows.check_fits(min(self._batch_size, _samples_in_a_batch(plan)) * self._row_bytes, self.memory_limit)
        self.budget = self.memory_limit // (2 * lanes)  # the rest is for batches on their way to the consumer
        self.max_bytes = min(self.budget // (2 * (workers + plan.width)), max(32 << 20, batch_bytes))
        wanted_rows = max(self._batch_size, min(2048, max(256, 32 * self._batch_size)))
        if self._is_plain:  # Rows of a known size go in larger numbers, as a message costs as much as 1,000 cheap ones.
            wanted_rows = max(wanted_rows, min(8192, 256 * self._batch_size))
        self.tile = plan.tile or 1
        self._max_rows = max(self.tile, min(wanted_rows, self.max_bytes // max(1, self._row_bytes)))
        # Items that are made on demand, such as a dataset's elements, may be larger than samples.
        kind = type(plan.sequence)
        self._weighs_items = not is_ours(kind) and kind not in (list, tuple, range, np.ndarray)
        self.rows_per_item = float(plan.traits.per_item or self._max_rows)
        self._seconds_per_item, self._bytes_per_item, self._longest_run = _RUN_SECONDS, 0.0, 1
        # A short epoch is still shared among the workers, as no more than the next one is read ahead.
        self._size, self._workers = plan.size or sys.maxsize, max(1, workers)
        batches_each = math.ceil(self._size / (self._workers * self._batch_size))
        self._most_items = min(MOST_ITEMS // 2, batches_each * self._batch_size)
        self.stage_seconds = {} if stage_seconds is None else stage_seconds
        self.lanes: dict[Plan, Pace] = {
            lane: Pace(lane, workers, self.stage_seconds, len(plan.lanes)) for lane in plan.lanes
        }

    def count_time(self, reply: Reply) -> None:
        """Adds the time that each step took in the reply to the totals that `stats()` shows."""
        for stage, seconds in reply.seconds.items():
            self.stage_seconds[stage] = self.stage_seconds.get(stage, 0) + seconds

    def observe(self, reply: Reply, rows: int) -> None:
        """Learns from a run's first reply how much time, memory and how many rows an item takes."""
        items = len(reply.counts)
        self._longest_run = max(self._longest_run, items)
        self._seconds_per_item = max(1e-7, sum(reply.seconds.values()) / items)
        self._bytes_per_item = reply.nbytes / items
        self.rows_per_item = self._max_rows if reply.is_open and items == 1 else rows / items

    def weight(self, items: list) -> int:
        """The bytes that it takes to hold these items, or 0 if the source holds them anyway."""
        return size_of(items) if self._weighs_items else 0

    def run_length(self, position: int) -> int:
        """How many items to ask for, from `position` on."""
        share_of_rest = max((self._size - position) / self._workers, _LAST_RUN_SECONDS / self._seconds_per_item)
        end_of_share = math.ceil((position + share_of_rest) / self._shrinks_by) * self._shrinks_by
        return max(1, min(self._wanted_length(position), end_of_share - position) // self.tile) * self.tile

    def _wanted_length(self, position: int) -> int:
        """Enough items for `_RUN_SECONDS` of work. If it costs little, the run ends where a batch does."""
        by_bytes = self.max_bytes / max(1, self._bytes_per_item)
        most = int(
            min(self._max_rows / max(self.rows_per_item, 0.125), by_bytes, 16 * self._longest_run, self._most_items)
        )
        length = max(1, min(most, round(_RUN_SECONDS / self._seconds_per_item)))
        unit = self._batch_size // math.gcd(self._batch_size, round(self.rows_per_item) or 1)
        if unit <= most and unit * self._seconds_per_item < _WHOLE_BATCH_SECONDS:
            return max((position + length) // unit, position // unit + 1) * unit - position
        return length

    def limits(self, items: int | None) -> tuple[int, int, int]:
        """The most rows and bytes for a reply, and the bytes to set aside for it.

        `items` is the length of the run, or None if the request is for more rows of an open item.
        """
        likely = self._max_rows if items is None else math.ceil(2 * items * max(1, self.rows_per_item))
        max_rows = min(self._max_rows, likely) + 1  # the spare row lets the worker see that the last item has ended
        return max_rows, self.max_bytes, max_rows * self._row_bytes + (0 if self._is_plain else self.max_bytes)


def _samples_in_a_batch(plan: Plan) -> int:
    """The most samples that a batch can have, whatever `batch_size` is. A larger one need not fit in memory."""
    if plan.options.batch_budget:
        return 1
    per_item = 1 if plan.traits.at_most_one else plan.traits.per_item
    return plan.size * per_item if plan.size and per_item and not plan.options.steps else sys.maxsize


def size_of(value: Any) -> int:
    """Estimates the bytes that a value takes. It is quick for the usual kinds of item."""
    if (kind := type(value)) is int or kind is float or kind in PATHS:
        return 32
    if isinstance(value, _TEXTS):
        return 32 + len(value)
    if isinstance(value, _ARRAYS) and not value.dtype.hasobject:
        return 128 + value.nbytes
    if isinstance(value, tuple):
        return 32 + sum(map(size_of, value))
    if isinstance(value, dict):
        return 32 + sum(map(size_of, value.values()))
    if isinstance(value, list):
        sample = value[:: len(value) // 16 + 1]
        return 32 + sum(map(size_of, sample)) * len(value) // max(1, len(sample))
    buffers: list = []
    with contextlib.suppress(Exception):  # threads take items that cannot be pickled
        return len(cloudpickle.dumps(value, 5, buffers.append)) + sum(memoryview(part).nbytes for part in buffers)
    return 128
