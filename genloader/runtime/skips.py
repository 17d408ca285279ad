"""What becomes of an item that fails."""

from typing import Any, NamedTuple, NoReturn

from genloader.errors import brief
from genloader.pipeline.failures import Failure
from genloader.runtime.notices import Notices
from genloader.stream.plan import Plan

_HOPELESS = 1000  # failures with no success, after which a source that may be endless is given up on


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
