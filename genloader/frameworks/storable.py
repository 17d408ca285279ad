"""Values as JSON and a list of arrays, from which they come back with their types and without a pickle."""

from typing import Any

import keras
import numpy as np

from genloader.errors import brief


class NotStorable(TypeError):
    pass


def encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """Adds the bytes of the value's arrays to `arrays`, as NumPy's own format has no bfloat16."""
    if isinstance(value, np.ndarray | np.generic):
        return {"array" if isinstance(value, np.ndarray) else "scalar": _described(value, arrays)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(part, arrays) for part in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), arrays)}
    if isinstance(value, dict):
        return {"dict": encode([list(pair) for pair in value.items()], arrays)}
    if keras.ops.is_tensor(value) and not isinstance(value, keras.Variable):
        return {"tensor": _described(keras.ops.convert_to_numpy(value), arrays)}
    raise NotStorable(f"it holds {brief(value)}")


def decode(stored: Any, arrays: list[np.ndarray]) -> Any:
    if isinstance(stored, list):
        return [decode(part, arrays) for part in stored]
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    if kind in ("tuple", "dict"):
        return (tuple if kind == "tuple" else dict)(decode(content, arrays))
    number, shape, dtype = content
    array = arrays[number].view(dtype).reshape(shape)
    return keras.ops.convert_to_tensor(array) if kind == "tensor" else array[()] if kind == "scalar" else array


def copied(value: Any) -> Any:
    """The value as it would come back from a file. Raises `NotStorable` if it could not go into one."""
    arrays: list[np.ndarray] = []
    try:
        return decode(encode(value, arrays), [array.copy() for array in arrays])
    except RecursionError:
        raise NotStorable("it holds itself") from None


def _described(value: Any, arrays: list[np.ndarray]) -> list:
    array = np.asarray(value)
    if array.dtype.hasobject or array.dtype.names or np.ma.isMaskedArray(value):
        raise NotStorable(f"it holds {brief(value)}")
    arrays.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    is_add_on = array.dtype.isbuiltin == 2  # as bfloat16 is, whose code would not tell it from raw bytes
    return [len(arrays) - 1, array.shape, array.dtype.name if is_add_on else array.dtype.str]
