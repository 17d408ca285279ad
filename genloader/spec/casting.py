"""Turns a value into a field's dtype and shape, or refuses it. Nothing is altered but by rounding floats."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from genloader.errors import brief
from genloader.spec.field import Field


class Mismatch(Exception):
    """What came instead of the declared field, and what to do about it."""


def caster(field: Field) -> Callable[[Any], Any]:
    """A function that gives a value as `field` declares it: a NumPy array or scalar, or `str` or `bytes`.

    It runs for every field of every sample, so values that are already right take a short path.
    """
    shape = field.shape
    if field.dtype == "string":
        return lambda value: value if not shape and type(value) in (str, bytes) else _shaped(_text(value), shape)
    dtype = np.dtype(field.dtype)
    scalar, ndarray = dtype.type, np.ndarray
    integers = range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1) if dtype.kind in "iu" else range(2)

    def cast_scalar(value: Any) -> Any:
        if type(value) is scalar:
            return value
        if type(value) is int and value in integers:
            return scalar(value)
        return _shaped(_numbers(value, dtype), shape)

    def cast_array(value: Any) -> Any:
        if type(value) is not ndarray or value.dtype != dtype:
            value = _numbers(value, dtype)
        return value if value.shape == shape else _shaped(value, shape)

    return cast_array if shape else cast_scalar


def _shaped(array: np.ndarray, shape: tuple[int | None, ...]) -> Any:
    if array.ndim == len(shape):
        for found, declared in zip(array.shape, shape):
            if declared is not None and found != declared:
                raise Mismatch(f"shape {array.shape}. Fix the shape, or declare an axis that varies as None")
        return array if shape else array[()]
    if array.shape == (0,) and shape and shape[0] is None:  # [] for "no boxes"
        return array.reshape([n or 0 for n in shape])
    raise Mismatch(f"shape {array.shape}. Add or remove an axis, such as the channels; a signature has no batch axis")


def _text(value: Any) -> np.ndarray:
    array = np.asarray(value, dtype=object)
    for element in () if {str, bytes}.issuperset(map(type, array.flat)) else array.flat:
        if not isinstance(element, str | bytes):
            raise Mismatch(f"{type(element).__name__} {brief(element)}. A string field takes str or bytes")
    return array


def _numbers(value: Any, dtype: np.dtype) -> np.ndarray:
    array = _as_array(value)
    kind = array.dtype.kind
    if array.dtype == dtype or array.size == 0:
        return array.astype(dtype, copy=False)
    if kind not in "biufc":
        raise Mismatch(f"{'text' if kind in 'SU' else type(value).__name__} {brief(value)}. Convert it to numbers")
    if (kind == "f" and dtype.kind not in "fc") or (kind == "c" and dtype.kind != "c"):
        raise Mismatch(f"{array.dtype}. Declare that dtype, or convert it yourself, with .astype({dtype.name!r})")
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            result = array.astype(dtype)
            if kind not in "iu" or _holds_integers(result, array):
                return result
    except FloatingPointError:
        pass
    low, high = np.nanmin(array), np.nanmax(array)
    values = low if low == high else f"values from {low} to {high}"
    raise Mismatch(f"{array.dtype} {values}, which {dtype} cannot hold. Declare a wider dtype")


def _holds_integers(result: np.ndarray, array: np.ndarray) -> bool:
    if result.itemsize > array.itemsize and result.dtype.kind in "if":
        return True
    # A change of sign survives the way there and back, so it is checked apart.
    return bool(((result.real.astype(array.dtype) == array) & ((result.real < 0) == (array < 0))).all())


def _as_array(value: Any) -> np.ndarray:
    if value is None:
        raise Mismatch("None. Is a `return` missing, or did a read fail?")
    if isinstance(value, Iterator):
        raise Mismatch("a generator. sample() and apply() use `return`; `yield` belongs in generate()")
    has_rows = isinstance(value, list | tuple) and bool(value) and getattr(value[0], "ndim", 0) > 0
    parts = value if has_rows else [value]
    if hasattr(parts[0], "mask") and any(map(np.ma.is_masked, parts)):
        raise Mismatch("a masked array, whose mask would be lost. Use .filled()")
    try:
        array = np.asarray(value)
        return np.array(array.tolist()) if array.dtype == object else array
    except ValueError:
        raise Mismatch(f"parts of unequal shape, {brief(value)}. Make them one array, or declare each") from None
