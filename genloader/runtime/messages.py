"""What the parent and the workers say to each other. A request is complete in itself, so it can be sent again."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from genloader import path_items
from genloader.pipeline.failures import Failure
from genloader.pipeline.source import Source
from genloader.pipeline.steps import TransformStep
from genloader.runtime.notices import Notice
from genloader.stream.rows import Columns, for_pickling


@dataclass(frozen=True)
class Job:
    """What each worker is sent once."""

    name: str
    source: Source
    batch_steps: list[TransformStep]
    generators: list[Any]  # the random generators that the source and the steps hold
    seed: int
    skips_failures: bool
    timeout_s: float | None
    memory_limit: int
    float_errors: dict[str, Any]  # the arguments of `np.errstate`
    tile: int  # the items that share a call, or 0 if that does not matter


@dataclass(kw_only=True)
class Request:
    epoch: int  # for a Read it is the cycle, which differs from the epoch under `steps`
    reserve: int  # bytes that the reply is likely to fit in
    doomed: dict[int, tuple[int, str]] = field(default_factory=dict)  # item's place: the sample that killed, and how


@dataclass(kw_only=True)
class Read(Request):
    """Asks for the samples of a run of items. The worker may stop early, even within an item."""

    reader: int
    live_readers: frozenset[int]  # the open items of any other can be dropped
    is_alone: bool  # the reader takes items one after another, so a worker has one open at a time, as in a plain loop
    is_tiled: bool  # no item gives more than one sample, so that several can share a call
    keys: list[int]  # of the items' draws
    items: list[Any]
    counts: list[int | None] | None  # as promised by the source
    skip: int  # samples of the first item that the parent has already
    max_rows: int
    max_bytes: int
    apart: set[int] = field(default_factory=set)  # the places of items to read one by one, to find one that kills
    cleared: set[int] = field(default_factory=set)  # those that have been

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "items": path_items.for_pickling(self.items)}


@dataclass(kw_only=True)
class TransformBatch(Request):
    """Asks for a batch to be put through the batch transforms."""

    number: int
    shard: int
    columns: Columns


class Loss(NamedTuple):
    """A record that was skipped."""

    row: int  # how many of its item's came before it
    number: int  # among its item's losses
    failure: Failure


@dataclass
class Reply:
    """A worker's answer to either request."""

    columns: Columns = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # by step
    failures: dict[int, Failure] = field(default_factory=dict)  # by the item's place in the request
    losses: dict[int, list[Loss]] = field(default_factory=dict)  # likewise
    counts: list[int] = field(default_factory=list)  # rows of each item that was begun
    is_open: bool = False  # the last of them has more to come, best asked of the same worker
    nbytes: int = 0
    worker: int = 0
    notices: list[Notice] = field(default_factory=list)
    fatal: Failure | None = None  # the worker could not begin

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "columns": [for_pickling(column) for column in self.columns]}
