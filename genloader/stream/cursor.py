"""Exact places in the stream. They are stored in users' states, so their meaning is fixed."""

from typing import NamedTuple


class Cursor(NamedTuple):
    """What it takes to make the rest of the stream."""

    cycle: int = 0
    position: int = 0  # of the first item not yet begun
    open: tuple[tuple[int, int], ...] = ()  # position and rows taken of each item that was, in the order of turns
    group: int = 0  # the number of the shuffle group that starts there
    offset: int = 0  # samples to pass over from there
    memo: tuple[tuple[int, int], ...] = ()  # what the batcher had to remember by then, as pairs of counts
    replay: int = 0  # batches to pass over after that
    lanes: tuple = ()  # of a mix by sample: how many samples each has given in this cycle, and its own cursor


class Position(NamedTuple):
    epoch: int = 0
    batch: int = 0  # how many of the epoch's are behind
    cursor: Cursor = Cursor()
