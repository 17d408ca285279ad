"""What becomes of items that fail, and of a cycle over the source that gives nothing or is hardly shuffled."""

import math
from typing import Any, NamedTuple, NoReturn

from genloader.errors import brief
from genloader.pipeline.failures import Failure
from genloader.runtime.messages import Loss
from genloader.runtime.notices import Notices
from genloader.stream.plan import LanePlan, Plan

_HOPELESS = 1000  # failures with no success, after which a source that may be endless is given up on

# With fewer items, and more shuffle groups in one of them, a batch is of a few short stretches.
_FEW_ITEMS, _MANY_GROUPS = 8, 4
_BARREN_REPEATS = 100  # in a row, that a lane may have: a small one repeats so often that a filter will empty some


class Skipped(NamedTuple):
    """An item that failed under `on_error="skip"`, and its exception's type and message."""

    item: Any
    reason: str


class Skips:
    """The items that a loader has skipped, in all its epochs."""

    def __init__(self, notices: Notices) -> None:
        self.notices = notices
        self.items: dict[Any, Skipped] = {}  # each once, however many epochs it fails in

    def add(self, plan: Plan, identity: Any, item: Any, failure: Failure, all_so_far: int) -> None:
        """Records the failure, or raises it. `all_so_far` counts the cycle's failures if it has had nothing else."""
        options = plan.options
        if options.on_error == "raise" or failure.is_fatal or getattr(failure.error, "fatal", False) is True:
            raise failure.error
        is_first = not self.items
        self.items[identity] = Skipped(item, failure.reason)
        if options.max_errors is not None and len(self.items) > options.max_errors:
            give_up(failure, f"{len(self.items):,} items have failed, more than max_errors={options.max_errors}.")
        if options.max_errors is None and plan.size is None and all_so_far >= _HOPELESS:
            give_up(failure, f"Every item failed, the first {all_so_far:,} of them. Set max_errors to go on.")
        if is_first:
            self.notices.warn(
                f"Skipped {failure.place}: {brief(failure.reason)}. "
                "There will be no more of these warnings; the loader's `skipped` lists every such item."
            )


def give_up(failure: Failure, why: str) -> NoReturn:
    failure.note(f"{why} The loader's `skipped` lists them.")
    raise failure.error


class Audit:
    """Follows one cycle of one reader, and raises if it gives no samples or would hardly be shuffled.

    A cycle *is barren* as long as it has given no sample.
    """

    def __init__(self, plan: Plan, skips: Skips, is_from_the_start: bool, barren_before: int = 0) -> None:
        self.barren_before = barren_before  # cycles in a row
        self._plan, self._skips = plan, skips
        self.is_barren = is_from_the_start
        self._failed = 0
        self._last: Failure | None = None
        self.check_lazy_shuffle(plan.total or 0)
        self.long_item = math.inf
        if plan.sample_group and not plan.options.shuffle_buffer and (plan.total or math.inf) < _FEW_ITEMS:
            items = [] if plan.sequence is None else list(plan.sequence)
            counts = plan.promised(list(range(len(items))), items)
            if counts or not plan.options.steps:  # or else it may be an endless stream of draws
                self.long_item = _MANY_GROUPS * plan.sample_group
            if any((count or 0) > self.long_item for count in counts or ()):
                self.refuse_long_item()

    def refuse_long_item(self) -> NoReturn:
        raise ValueError(
            f"{self._plan.traits.name} would hardly be shuffled: it has few items, and their many samples are permuted "
            f"only within groups of {self._plan.sample_group:,}. Make more items, as TimeSeries does of each window of "
            "a series. Or state a shuffle_buffer: one that holds all the samples if they are sorted, or "
            f"shuffle_buffer={self._plan.sample_group} if they are in no order. Or pass shuffle=False to the loader."
        )

    def check_lazy_shuffle(self, items: int) -> None:
        """Refuses a default shuffle that covers few of so many lazy items. With `steps` they may be endless."""
        plan, group = self._plan, self._plan.item_group
        if 0 < _MANY_GROUPS * group < items and not (plan.options.shuffle_buffer or plan.options.steps):
            raise ValueError(
                f"{plan.traits.name} would hardly be shuffled: its many items are lazy, and so are permuted only "
                f"within groups of {group:,}. Let items() return a list. Or state a shuffle_buffer: one that holds all "
                f"the items if they are sorted, or shuffle_buffer={group} if they are in no order."
            )

    def weigh_group(self, item_bytes: int, memory_limit: int) -> None:
        """Warns if a shuffle group of lazy items takes more than the memory limit.

        The default size of a group goes by the signature. It cannot follow the items' real size without changing the
        data.
        """
        if not self._plan.options.shuffle_buffer and item_bytes * self._plan.item_group > memory_limit + (64 << 20):
            self._skips.notices.warn(
                f"The shuffle holds {self._plan.item_group:,} lazy items of {self._plan.traits.name}, which take more "
                "than memory_limit, as they carry their data. Set shuffle_buffer, or let items() give descriptions."
            )

    def fail(self, key: int, item: Any, failure: Failure) -> None:
        """Deals with an item that has failed."""
        self._failed, self._last = self._failed + 1, failure
        self._skips.add(self._plan, self._plan.identify(key, item), item, failure, self._failed * self.is_barren)

    def lose(self, key: int, item: Any, loss: Loss) -> None:
        """Deals with one record of an item that was yielded as `Failed`."""
        self._last = loss.failure
        self._skips.add(self._plan, (self._plan.identify(key, item), "record", loss.number), item, loss.failure, 0)

    def next(self) -> "Audit":
        """The audit of the following cycle."""
        return Audit(self._plan, self._skips, True, (self.barren_before + 1) * self.is_barren)

    def end(self, items: int) -> None:
        """Raises if the cycle, which had so many items, has given nothing."""
        if isinstance(self._plan, LanePlan) and items and self.barren_before < _BARREN_REPEATS:
            return
        if self._last and (self.is_barren or self._failed == items):
            give_up(self._last, f"Every item failed, all {items:,} of them.")
        if self.is_barren:
            advice = " It must start afresh each time it is called." if self._plan.sequence is None else ""
            cause = "none of its items gave a sample." if items else f"its items() gave no items.{advice}"
            shard, shards = self._plan.options.shard or (0, 1)
            where = f" in shard {shard} of {shards}" if shards > 1 else ""
            raise ValueError(f"{self._plan.name} is empty{where}: {cause}")
