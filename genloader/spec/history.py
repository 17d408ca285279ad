"""What the steps of a pipe have done to a field so far, so that a later step can tell what no single one can.

It is kept beside `Field.meta` and not in it, as `meta` is the user's and is part of every cache key. A step whose
results depend on the history must therefore say so in its `_cache_facts`.
"""

import dataclasses
from typing import Literal, NamedTuple

# A step of its own can give another field the same move, unless that is random. Scaling leaves a mask in register.
Move = Literal["scaling", "fixed", "random"]


@dataclasses.dataclass(eq=False)
class Doubt:
    """A suspected fault, which later steps may yet rule out or confirm. So it is told only once samples come."""

    stands: bool = True
    is_confirmed: bool = False

    def settle(self, stands: bool) -> None:
        self.stands = self.is_confirmed = stands or self.is_confirmed


class Lag(NamedTuple):
    """A move that `step` gave the field at `leader`, and not this one."""

    step: str
    leader: tuple
    move: Move
    doubt: Doubt


class History(NamedTuple):
    """A field's `history`. A method gives the one after a step, and settles the warnings that the step answers."""

    lags: tuple[Lag, ...] = ()
    leader: tuple | None = None  # the place of the field that it last moved with: its own, if it led the move
    lost_marks: tuple[str, ...] = ()  # the kinds of companion that went into a function, and came out unmarked
    is_checked: bool = False  # its coordinates come from a built-in step, and so are in the right format
    is_padded: bool = False  # a step may have added rows of the pad
    pad_doubts: tuple[Doubt, ...] = ()  # they stand for as long as something may be padded

    def left_behind(self, step: str, leader: tuple, move: Move) -> "History":
        """After a step that moved the field at the path `leader` without this one."""
        return self._replace(lags=(*self.lags, Lag(step, leader, move, Doubt())))

    def caught_up(self, *moves: Move) -> "History":
        """After a step that may have made up for such moves."""
        for lag in self.lags:
            if lag.move in moves:
                lag.doubt.settle(False)
        return self._replace(lags=tuple(lag for lag in self.lags if lag.move not in moves))

    def doubting_pad(self, shape: tuple) -> "History":
        """After a step that changed the values of a field of this shape, and not its pad."""
        return self._replace(pad_doubts=(*self.pad_doubts, Doubt(stands=None in shape)))

    def padded(self) -> "History":
        """After a step that may have added rows of the pad."""
        for doubt in self.pad_doubts:
            doubt.settle(True)
        return self._replace(is_padded=True)

    def reshaped(self, shape: tuple) -> "History":
        """After a step that gave the field this shape."""
        for doubt in () if None in shape else self.pad_doubts:
            doubt.settle(False)
        return self

    def with_new_pad(self) -> "History":
        """After a step that gave the field another pad."""
        return self.reshaped(())._replace(pad_doubts=(), is_padded=False)
