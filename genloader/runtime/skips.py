"""What becomes of an item that fails, and of a cycle that cannot be what was meant."""

import math
from typing import Any, NamedTuple, NoReturn

from genloader.errors import brief
from genloader.pipeline.failures import Failure
from genloader.runtime.messages import Loss
from genloader.runtime.notices import Notices
from genloader.stream.plan import Plan

_HOPELESS = 1000  # failures with no success, after which a source that may be endless is given up on
_FEW_ITEMS, _MANY_GROUPS = (
    8,
    4,
)  # With fewer items, and more groups in one, a batch is of a few short stretches.


class Skipped(NamedTuple):
    """An item that failed under `on_error="skip"`, and its exception's type and message."""

    item: Any
    reason: str


class Skips:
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
            _give_up(failure, f"{len(self.items):,} items have failed, more than max_errors={options.max_errors}.")
        if options.max_errors is None and plan.size is None and all_so_far >= _HOPELESS:
            _give_up(failure, f"Every item failed, the first {all_so_far:,} of them. Set max_errors to go on.")
        if is_first:
            self.notices.warn(
                f"Skipped {failure.place}: {brief(failure.reason)}. "
                "There will be no more of these warnings; the loader's `skipped` lists every such item."
            )


class Audit:
    """Watches one cycle for a source that gives nothing, which would otherwise make empty epochs or an endless loop."""

    def __init__(self, plan: Plan, skips: Skips, is_from_the_start: bool) -> None:
        self._plan, self._skips = plan, skips
        self.is_barren = is_from_the_start
        self._failed = 0
        self._last: Failure | None = None
        self.long_item = math.inf
        if plan.sample_group and not plan.options.shuffle_buffer and (plan.total or math.inf) < _FEW_ITEMS:
            items = [] if plan.sequence is None else list(plan.sequence)
            counts = plan.promised(list(range(len(items))), items)
            if counts or not plan.options.steps:  # or else it may be an endless stream of draws
                self.long_item = _MANY_GROUPS * plan.sample_group
            if any((count or 0) > self.long_item for count in counts or ()):
                self.warn_of_long_item()

    def warn_of_long_item(self) -> None:
        self.long_item = math.inf
        self._skips.notices.warn(
            f"{self._plan.traits.name} is hardly shuffled: it has few items, and their many samples are permuted only "
            f"within groups of {self._plan.sample_group:,}. Make more items, as TimeSeries does of each window of a "
            "series, or set shuffle_buffer."
        )

    def fail(self, key: int, item: Any, failure: Failure) -> None:
        self._failed, self._last = self._failed + 1, failure
        self._skips.add(self._plan, self._plan.identify(key, item), item, failure, self._failed * self.is_barren)

    def lose(self, key: int, item: Any, loss: Loss) -> None:
        self._last = loss.failure
        self._skips.add(self._plan, (self._plan.identify(key, item), "record", loss.number), item, loss.failure, 0)

    def end(self, items: int) -> None:
        if self._last and (self.is_barren or self._failed == items):
            _give_up(self._last, f"Every item failed, all {items:,} of them.")
        if self.is_barren:
            advice = " It must start afresh each time it is called." if self._plan.sequence is None else ""
            cause = "none of its items gave a sample." if items else f"its items() gave no items.{advice}"
            raise ValueError(f"{self._plan.traits.name} is empty: {cause}")


def _give_up(failure: Failure, why: str) -> NoReturn:
    failure.note(f"{why} The loader's `skipped` lists them.")
    raise failure.error
