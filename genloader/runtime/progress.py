"""Where a worker is, as one number that the parent can read after a crash or during a hang.

From the top, its bits are the item's place in the request, the sample's in the item, and the state of a block: how
many rows are gathered for it, or how many it is being called with.
"""

from collections.abc import Callable
from typing import Any

from genloader.pipeline.segments import MOST_ROWS
from genloader.pipeline.watch import Watch

IDLE = -1
SAMPLE = 2 * MOST_ROWS
ITEM = SAMPLE << 40
MOST_ITEMS = 16_000  # in a request, so that the number fits in 63 bits


def place_and_sample(progress: int) -> tuple[int, int]:
    return progress // ITEM, progress % ITEM // SAMPLE


def rows_in_call(progress: int | None) -> int:
    """How many rows the worker has given to a step that takes a block, or 0 if it is in no such call."""
    return 0 if progress is None or progress == IDLE else max(0, progress % SAMPLE - MOST_ROWS + 1)


class Progress(Watch):
    """Writes a worker's place into `cell`, which a back end replaces with memory that the parent can read."""

    def __init__(self) -> None:
        super().__init__()
        self.cell: Any = [IDLE]
        self.on_loss: Callable[[Exception], None] | None = None  # set while a request can report one

    def lost(self, error: Exception) -> None:
        if not self.on_loss:
            raise error
        self.losses += 1
        self.gathered(self.losses % MOST_ROWS)  # a sign of life
        self.on_loss(error)

    def gathered(self, rows: int) -> None:
        self.cell[0] = self.cell[0] // SAMPLE * SAMPLE + rows

    def calling(self, rows: int) -> None:
        self.gathered(rows and MOST_ROWS - 1 + min(rows, MOST_ROWS))
