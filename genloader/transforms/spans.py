"""Checks of the arguments that are one number or a pair."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from genloader.arguments import number, positive, whole
from genloader.errors import brief

Size = int | tuple[int, int]  # a square, or (height, width)
Span = float | tuple[float, float]  # one value, or the ends of a uniform draw


def height_width(value: Any, name: str = "size", least: int = 1) -> tuple[int, int]:
    height, width = _pair(name, value)
    return whole(name, height, least), whole(name, width, least)


def span(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> tuple[float, float]:
    first, last = (number(name, end, low, high) for end in _pair(name, value))
    if first > last:
        raise ValueError(f"{name} must be (lowest, highest); got {brief(value)}.")
    return first, last


def positive_span(name: str, value: Any, high: float = math.inf) -> tuple[float, float]:
    first, last = span(name, value, 0, high)
    return positive(name, first), last


def centred_span(name: str, value: Any, limit: float = math.inf) -> tuple[float, float]:
    """As `span`, but a lone number x stands for (-x, x)."""
    if isinstance(value, Real) and not isinstance(value, bool):
        value = -abs(float(value)), abs(float(value))
    return span(name, value, -limit, limit)


def _pair(name: str, value: Any) -> Any:
    if isinstance(value, str) or not isinstance(value, Sequence | np.ndarray):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be one number or a pair; got {brief(value)}.")
    return value
