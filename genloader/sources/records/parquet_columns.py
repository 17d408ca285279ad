"""Arrow's arrays as the columns of a block."""

from typing import Any

import numpy as np

from genloader.errors import brief
from genloader.extras import require
from genloader.sources.records.nested_lists import Unfit, column_of, exactly
from genloader.sources.records.parquet_schema import Keys, is_list
from genloader.spec.field import Field


def fitted(missing: Any, field: Field) -> Any:
    """`missing` as a value of the field, or None if it cannot be one."""
    if missing is None or (field.dtype == "string") != isinstance(missing, str | bytes):
        return None
    try:
        if field.dtype == "string":
            return missing
        return exactly(np.array([missing]), field.dtype)[0]
    except (Unfit, TypeError):
        return None


def read_column(batch: Any, keys: Keys, field: Field, fill: Any) -> Any:
    """`fill` stands for nulls, unless it is None. A null list is then empty, unless its size is fixed."""
    pa, lengths, below = require("pyarrow", "parquet"), list[np.ndarray](), list(keys[1:])
    array = batch.column(keys[0])
    try:
        while True:
            if isinstance(array, pa.ExtensionArray):
                array = array.storage
            elif isinstance(array, pa.DictionaryArray):
                array = array.dictionary_decode()
            elif array.null_count and fill is None:
                example = "''" if field.dtype == "string" else "0"
                raise Unfit(f"is null. To fill it, pass missing={{{brief('.'.join(keys))}: {example}}}")
            elif isinstance(array, pa.StructArray):
                array = array.flatten()[array.type.get_field_index(below.pop(0))]
            elif is_list(array.type):
                array = _opened(array, lengths)
            elif len(lengths) < len(field.shape):  # a file that has only nulls here gives them no type
                array = array.cast(pa.list_(pa.null(), field.shape[len(lengths)] or -1))
            else:
                return column_of(_values(array, field, fill), lengths, field)
    except (Unfit, pa.ArrowException, UnicodeError) as error:
        cause = error if isinstance(error, Unfit) else f"is damaged ({error})"
        raise Unfit(f"column {brief('.'.join(keys))} {cause}") from None


def _opened(lists: Any, lengths: list[np.ndarray]) -> Any:
    """The elements of all the lists, whose lengths it adds to `lengths`."""
    if (size := getattr(lists.type, "list_size", None)) is None:
        lengths.append(_filled(lists.value_lengths(), 0))
        return lists.flatten()
    lengths.append(np.full(len(lists), size))
    if not lists.null_count:
        return lists.flatten()
    is_there = np.repeat(_numbers(lists.is_valid()), size)
    return lists.flatten().take(require("pyarrow", "parquet").array(np.cumsum(is_there) - 1, mask=~is_there))


def _values(array: Any, field: Field, fill: Any) -> np.ndarray:
    types = require("pyarrow.types", "parquet")
    if types.is_temporal(array.type):
        array = array.view(f"int{array.type.bit_width}")
    elif types.is_decimal(array.type) and array.type.scale:
        array = array.cast("string").cast("float64")  # the direct cast is not always the nearest float
    elif types.is_decimal(array.type):
        try:
            array = array.cast("int64")
        except ValueError:
            raise Unfit("holds a whole number that int64 cannot hold") from None
    return _filled(array, fill, "object" if field.dtype == "string" else field.dtype)


def _filled(array: Any, fill: Any, dtype: str = "int64") -> np.ndarray:
    there = array.drop_null() if array.null_count else array
    if dtype == "object" or not len(there):
        known = np.fromiter(there.to_pylist(), dtype, len(there))
    else:
        known = exactly(_numbers(there), dtype)
    if not array.null_count:
        return known
    values = np.empty(len(array), dtype)
    values.fill(fill)
    values[_numbers(array.is_valid())] = known
    return values


def _numbers(array: Any) -> np.ndarray:
    """Arrow's `to_numpy` would import pandas, which costs each worker half a second and 35 MB."""
    types = require("pyarrow.types", "parquet")
    if types.is_boolean(array.type):
        return _numbers(array.cast("uint8")).view(bool)
    dtype = f"float{array.type.bit_width}" if types.is_floating(array.type) else str(array.type)
    return np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]
