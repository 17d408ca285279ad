"""Checks of arguments. Each returns the value in plain form, or says what it must be."""

import math
from numbers import Integral, Real
from typing import Any, get_args

import numpy as np

from genloader.errors import brief


def require(suits: object, name: str, wanted: str, value: Any) -> None:
    if not suits:
        raise ValueError(f"{name} must be {wanted}; got {brief(value)}.")


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def whole(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    wanted = f"of at least {least}" if most is None else f"from {least} to {most}"
    require(is_whole(value) and least <= value <= (most or 2**64 - 1), name, f"a whole number {wanted}", value)
    return int(value)


def optional_whole(name: str, value: Any) -> int | None:
    return None if value is None else whole(name, value)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    is_finite = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    require(is_finite, name, "a finite number", value)
    require(low <= value <= high, name, f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}", value)
    return float(value)


def positive(name: str, value: Any) -> float:
    require(number(name, value) > 0, name, "above 0", value)
    return float(value)


def flag(name: str, value: Any) -> bool:
    require(isinstance(value, bool | np.bool_), name, "True or False", value)
    return bool(value)


def choice(name: str, value: Any, literal: Any) -> Any:
    choices = get_args(literal)
    require(isinstance(value, str) and value in choices, name, f"one of {', '.join(map(repr, choices))}", value)
    return value
