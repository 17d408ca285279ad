"""The public attributes in which built-in steps keep their arguments, and the checks of their values."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from genloader.arguments import number, positive, require, whole
from genloader.errors import brief

Key = int | str | Sequence[int | str]  # names a field by its position, its key, or a path of them
Size = int | tuple[int, int]  # the side of a square, or (height, width)
Sides = int | tuple[int, int] | tuple[int, int, int]  # a `Size`, or a volume's (depth, height, width)
Span = float | tuple[float, float]  # one value, or the ends of a uniform draw

Value = TypeVar("Value")


class Checked(Generic[Value]):
    """An attribute that stores `check(name, value, *limits)` whenever a value is assigned to it.

    So `step.degrees = 30` means what `RandomRotation(30)` does, and a bad value raises on the line that assigns it.
    There is no `__get__` at run time, so Python reads the value straight from the instance's dict.
    """

    def __init__(self, check: Callable[..., Value], *limits: Any) -> None:
        self._check, self._limits = check, limits

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, step: object, value: Any) -> None:
        vars(step)[self._name] = self._check(self._name, value, *self._limits)

    if TYPE_CHECKING:

        def __get__(self, step: object, owner: type | None = None) -> Value: ...


def optional(check: Callable[..., Value]) -> Callable[..., Value | None]:
    """The same check, but it lets `None` pass."""
    return lambda name, value, *limits: None if value is None else check(name, value, *limits)


def key_list(name: str, value: Any) -> list[Key]:
    require(isinstance(value, tuple | list), name, "a list of fields, such as [1]", value)
    return list(value)


def sides(name: str, value: Any, least: int = 1) -> tuple[int, ...]:
    """(height, width), for which one number may stand, or (depth, height, width)."""
    if isinstance(value, str) or not isinstance(value, Sequence | np.ndarray):
        value = value, value
    require(len(value) in (2, 3), name, "one number or a pair, or three numbers for a volume", value)
    return tuple(whole(name, side, least) for side in value)


def span(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> tuple[float, float]:
    first, last = (number(name, end, low, high) for end in _pair(name, value))
    if first > last:
        raise ValueError(f"{name} must be (lowest, highest); got {brief(value)}.")
    return first, last


def positive_span(name: str, value: Any, high: float = math.inf) -> tuple[float, float]:
    first, last = span(name, value, 0, high)
    return positive(name, first), last


def centred_span(name: str, value: Any, limit: float = math.inf) -> tuple[float, float]:
    """As `span`, but one number x stands for (-x, x)."""
    if isinstance(value, Real) and not isinstance(value, bool):
        value = -abs(float(value)), abs(float(value))
    return span(name, value, -limit, limit)


def _pair(name: str, value: Any) -> Any:
    if isinstance(value, str) or not isinstance(value, Sequence | np.ndarray):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be one number or a pair; got {brief(value)}.")
    return value
