"""Checks of arguments. Each returns the value in plain form, or says what it must be."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, get_args

import numpy as np

from genloader.errors import brief

Key = str | Callable[[Any], Hashable] | Sequence[Hashable] | np.ndarray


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


def per_item(name: str, key: Key, items: Sequence) -> Sequence | np.ndarray:
    """A value for each item, from a function of it, the name of its attribute or key, or a list of the values."""

    def named(item: Any) -> Any:
        try:
            return item[key] if isinstance(item, Mapping) else getattr(item, str(key))
        except (AttributeError, KeyError):
            if is_whole(item):
                cause = "the items are only row numbers, as those of Arrays are"
                cure = f"Pass the values themselves, one for each row, as in {name}=labels"
            else:
                cause = f"item {brief(item)} has no such attribute or key"
                cure = "Pass a name that the items have, a function of the item, or a value for each item"
            raise ValueError(f"{name}={brief(key)}, but {cause}. {cure}.") from None

    values: Any
    has_columns = hasattr(type(items), "_gl_values")  # as pipeline/items.py describes
    if has_columns and isinstance(key, str) and (column := items._gl_values(key)) is not None:  # type: ignore[attr-defined]
        values = column
    elif isinstance(key, str) or callable(key):
        each = items if has_columns else map(items.__getitem__, range(len(items)))
        values = list(map(key if callable(key) else named, each))
    elif not np.iterable(key) or len(values := key if type(key) is np.ndarray else list(key)) != len(items):
        raise ValueError(f"{name} takes a function, a name, or {len(items)} values; got {brief(key)}.")
    if any(isinstance(value, np.ndarray | list) and np.ndim(value) for value in values[:1]):
        raise ValueError(f"{name} needs one value for each item, but has rows. For one-hot labels, pass argmax(1).")
    if isinstance(values, np.ndarray) and values.dtype != object and (values == values).all():
        return values
    return [value if value == value else None for value in values]  # or every NaN would be a value of its own
