"""Warns of fields that belong with an image or a series, and that a step moves it without."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from genloader.transforms.fields import Operand, warn

Move = Literal["scaling", "fixed", "random"]  # as in the fields' histories


class Suspicion(NamedTuple):
    """A warning, which holds if so many leading axes of the field and its leader have the same sizes."""

    message: str
    axes: int = 0
    can_be_explained: bool = False  # by a later step, even if the move is random


class Stragglers:
    """The suspicions that only a sample can confirm. It is false once they are settled."""

    def __init__(self, leader: Operand) -> None:
        self._leader = leader
        self._pending: list[tuple[Operand, Suspicion, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._pending)

    @property
    def slots(self) -> list[Operand]:
        return [slot for slot, _, _ in self._pending]

    def leave(self, signature: Any, slot: Operand, move: Move, suspicion: Suspicion | None) -> Any:
        """The signature, in which the slot has not made the leader's move."""
        field = slot.get(signature)
        if move != "random" and field.history.leader == slot.path:
            return signature  # it has had a step of its own, which may be the same
        history = field.history.left_behind(slot.user, self._leader.path, move)
        if suspicion:
            sizes = slot.field.shape[: suspicion.axes], self._leader.field.shape[: suspicion.axes]
            is_certain = sizes[0] == sizes[1] and None not in sizes[0] and len(sizes[0]) == suspicion.axes
            if is_certain and move == "random" and not suspicion.can_be_explained:
                warn(suspicion.message)
            else:
                self._pending.append((slot, suspicion, history.lags[-1].doubt))
        return slot.put(signature, field.with_history(history))

    def check(self, sample: Any, batch_axes: int = 0) -> None:
        unsettled = []
        for slot, suspicion, doubt in self._pending:
            ours, theirs = (_sizes(one.get(sample))[batch_axes:][: suspicion.axes] for one in (slot, self._leader))
            if doubt.stands and ours == theirs:
                if all(size > 1 for size in ours):
                    warn(suspicion.message)
                else:  # which may well be chance
                    unsettled.append((slot, suspicion, doubt))
        self._pending = unsettled


def _sizes(value: Any) -> tuple:
    return (len(value),) if isinstance(value, str | bytes) else value.shape


def led(signature: Any, leader: Operand) -> Any:
    """The signature, in which the leader has had a move of its own."""
    field = leader.get(signature)
    history = field.history.caught_up("scaling", "fixed")._replace(leader=leader.path)
    return leader.put(signature, field.with_history(history))


def joined(signature: Any, slot: Operand, leader: Operand, argument: str, harmless: Sequence[Move] = ()) -> Any:
    """The signature, in which the slot moves with the leader. It warns if that comes too late."""
    steps = [lag.step for lag in slot.field.history.lags if lag.leader == leader.path and lag.move not in harmless]
    steps += [lag.step for lag in leader.field.history.lags if lag.leader == slot.path and lag.move == "random"]
    if steps:
        warn(
            f"{slot.user} moves {slot} with {leader}, but {steps[0]} has already moved one of them without the other, "
            f"so they no longer match. Give {argument} to {steps[0]} too."
        )
    field = slot.get(signature)
    history = field.history.caught_up("scaling", "fixed", "random")._replace(leader=leader.path)
    return slot.put(signature, field.with_history(history))
