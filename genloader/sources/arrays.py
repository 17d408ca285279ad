"""Rows of arrays that are already at hand."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from genloader.arguments import is_whole
from genloader.errors import SignatureError
from genloader.pipeline.source import Source
from genloader.sources.array_rows import PackedText, RowReader, npz_member, reader_for
from genloader.spec.field import Field
from genloader.spec.signature import Slot

_MANY_STRINGS = 10_000


class Arrays(Source):
    """Rows of NumPy arrays, memmaps, pandas columns, sparse matrices, or arrays in HDF5 or Zarr.

    One array gives bare samples, and several give tuples. A dict of arrays gives dicts, as does a group in HDF5 or
    Zarr. A DataFrame of numbers is one array, and one that also has text gives dicts. Workers share the arrays, and
    the items are row numbers. Arrays on disk are read by row from their path, so you may close the file.
    """

    _has_items_at_hand = True

    def __init__(self, *arrays: Any) -> None:
        if not arrays:
            raise TypeError("Arrays needs at least one array.")
        lengths: dict[str, int] = {}
        given = arrays if len(arrays) > 1 else arrays[0]
        self._arrays = _converted(given, "arrays", lengths)
        self._headings = _headings_in(given, self._arrays, ())
        if len(set(lengths.values())) != 1:
            found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
            raise ValueError(f"Arrays needs equally many rows in each array, but {found or 'there is none'}.")
        self._rows = next(iter(lengths.values()))
        self.signature = _mapped(_field, self._arrays)

    def items(self) -> range:
        return range(self._rows)

    def sample(self, item: int, rng: np.random.Generator) -> Any:
        # Rows are copied, as a wrapper that works in place would otherwise change the data for later epochs.
        return _mapped(lambda array: np.array(row) if isinstance(row := array[item], np.ndarray) else row, self._arrays)

    def sample_many(self, items: Sequence[int], rngs: Sequence[np.random.Generator]) -> Any:
        if not {int}.issuperset(map(type, items)):  # A subclass may have other items, such as slices.
            return NotImplemented
        rows = np.fromiter(items, np.int64, len(items))
        return _mapped(lambda array: _taken(array, rows), self._arrays)

    def _data_of_rows(self) -> Any:
        return Slot.find(self.signature).get(self._arrays)

    def _cache_facts(self) -> dict[str, Any]:
        return {"arrays": self._arrays}

    def _state_for_workers(self, state: dict[str, Any]) -> dict[str, Any]:
        return state | {"_arrays": _mapped(_packed, state["_arrays"])} if "_arrays" in state else state


def _headings_in(given: Any, converted: Any, path: tuple) -> dict[tuple, list[str]]:
    """For each table that became one array, the names of its columns, by the path of its field."""
    if isinstance(converted, np.ndarray) and hasattr(given, "columns") and hasattr(given, "iloc"):
        return {path: list(map(str, given.columns))}
    if not isinstance(converted, dict | tuple):
        return {}
    parts = given.items() if isinstance(given, dict) else enumerate(given) if isinstance(given, tuple) else ()
    return {at: names for key, part in parts for at, names in _headings_in(part, converted[key], (*path, key)).items()}


def _packed(array: Any) -> Any:
    """A long array of strings in a form that workers share. Any other array stays as it is."""
    is_many = type(array) is np.ndarray and array.dtype == object and array.ndim == 1 and len(array) > _MANY_STRINGS
    return PackedText(array) if is_many and set(map(type, array)) in ({str}, {bytes}) else array


def _taken(array: np.ndarray | RowReader, rows: np.ndarray) -> Any:
    if isinstance(array, RowReader):
        block = array[rows]
        return list(block) if block.dtype == object and isinstance(block[0], np.ndarray) and block.ndim == 1 else block
    if array.dtype == object and array.size and isinstance(array.flat[0], np.ndarray):
        return [row.copy() for row in array[rows]]
    # take() is the quicker, but first copies the whole of an array that is strided.
    return array.take(rows, axis=0) if array.flags.c_contiguous and array.flags.aligned else array[rows]


def _converted(value: Any, name: str, lengths: dict[str, int]) -> Any:
    """The value with an array or a reader at each leaf. The length of each is added to `lengths`, by its name."""
    if (reader := reader_for(value)) is not None:  # This comes first, as a sparse matrix may be a dict.
        lengths[name] = len(reader)
        return reader
    if isinstance(value, np.lib.npyio.NpzFile):
        value = {key: npz_member(value, key) for key in value}
    if hasattr(value, "keys") and not (isinstance(value, Mapping) or hasattr(value, "__array__")):
        value = {key: value[key] for key in sorted(value.keys())}  # A Zarr group is no Mapping, and has no order.
    if hasattr(value, "columns") and hasattr(value, "iloc") and any(kind.kind not in "biufc" for kind in value.dtypes):
        if not value.columns.is_unique:
            raise ValueError(f"{name} has text, so it gives a dict of its columns, but two of them have one name.")
        value = {str(key): value[key] for key in value.columns}
    if isinstance(value, Mapping):
        return {key: _converted(part, f"{name}[{key!r}]", lengths) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_converted(part, f"{name}[{at}]", lengths) for at, part in enumerate(value))
    if hasattr(value, "mask") and np.ma.is_masked(value):
        raise SignatureError(f"{name} is a masked array, whose mask would be lost. Use .filled().")
    if hasattr(value, "__len__") and np.iterable(value) and isinstance(next(iter(value), None), os.PathLike):
        value = [os.fspath(path) for path in value]
    if isinstance(value, list) and value and isinstance(value[0], str | bytes):
        value = np.array(value, object)  # NumPy's own string types would drop trailing zero bytes
    try:
        array = np.asarray(value)
    except ValueError:  # rows of different lengths
        array = np.fromiter(value, object)
    if not array.ndim:
        raise TypeError(f"{name} has no rows: it is a {type(value).__name__}, not an array.")
    if array.dtype == object and array.size and not isinstance(array.flat[0], str | bytes):
        array = _from_objects(array, name)
    if array.dtype.kind == "f" and (isinstance(value, list) or hasattr(value, "iloc")):
        _refuse_rounding(value, array, name)
    lengths[name] = len(array)
    return array


def _refuse_rounding(value: Any, array: np.ndarray, name: str) -> None:
    """Integers become floats beside fractions or gaps, and 64-bit ids and time stamps do not survive that."""
    if array.size and float(max(np.fmax.reduce(array, None), -np.fmin.reduce(array, None))) >= 2**53:
        large = np.abs(array) >= 2**53
        given = np.asarray(value.astype(object) if hasattr(value, "iloc") else value, object)[large]
        if any(is_whole(number) and int(number) != int(stored) for number, stored in zip(given, array[large])):
            raise SignatureError(
                f"{name} would be one array of {array.dtype}, which cannot hold its integers, such as ids or time "
                "stamps. Pass its columns apart, as in dict(table), with any gaps filled. To round them, pass "
                "table.astype(float)."
            )


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    """An array of objects as one of numbers or, if its rows differ in length, as one of arrays."""
    try:
        plain = np.array(array.tolist())
    except ValueError:
        return np.fromiter(map(np.asarray, array), object)
    if plain.dtype.kind not in "biufc":
        raise SignatureError(
            f"{name} mixes numbers with text or missing values. Convert it, or pass its columns apart."
        )
    return plain


def _field(array: np.ndarray | RowReader) -> Field:
    if isinstance(array, RowReader):
        metadata: Any = array.dtype.metadata or {}
        if isinstance(element := metadata.get("vlen"), np.dtype):  # h5py's rows of free length
            return Field((None,), element)
    elif array.dtype == object and array.size and isinstance(array.flat[0], np.ndarray):
        sizes = [set(axis) for axis in zip(*(row.shape for row in array))]
        dtype = np.result_type(*{row.dtype for row in array if row.size} or {float})
        return Field([axis.pop() if len(axis) == 1 else None for axis in sizes], dtype)
    return Field(array.shape[1:], "string" if array.dtype.kind in "OT" else array.dtype)


def _mapped(function: Any, arrays: Any) -> Any:
    if isinstance(arrays, dict):
        return {key: _mapped(function, part) for key, part in arrays.items()}
    return tuple([_mapped(function, part) for part in arrays]) if isinstance(arrays, tuple) else function(arrays)
