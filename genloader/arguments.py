"""Checks of constructors' arguments. Each returns the value in plain form, or says what it must be."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, get_args

import numpy as np

from genloader.errors import brief

Size = int | tuple[int, int]  # a square, or (height, width)
Span = float | tuple[float, float]  # one value, or the ends of a uniform draw


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {brief(value)}.")
    return int(value)


def optional_whole(name: str, value: Any) -> int | None:
    return None if value is None else whole(name, value)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not (isinstance(value, Real) and math.isfinite(value)):
        raise ValueError(f"{name} must be a finite number; got {brief(value)}.")
    if not low <= float(value) <= high:
        limits = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} must be {limits}; got {brief(value)}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    if number(name, value) <= 0:
        raise ValueError(f"{name} must be above 0; got {brief(value)}.")
    return float(value)


def choice(name: str, value: Any, literal: Any) -> Any:
    if not isinstance(value, str) or value not in get_args(literal):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, get_args(literal)))}; got {brief(value)}.")
    return value


def height_width(value: Any) -> tuple[int, int]:
    height, width = _pair("size", value)
    return whole("size", height), whole("size", width)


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
