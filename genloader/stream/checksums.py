"""Checksums of a loader's data, which tell whether a stored state fits it.

They are the same in every process, and after the data has moved to another folder. Users' states hold them, so a change
here makes genloader refuse those states.
"""

import dataclasses
import datetime
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from genloader.pipeline.source import Source, within
from genloader.pipeline.transform import Transform
from genloader.user_code import is_ours, is_users_module

_CHUNK = 1 << 16  # values that are described together
_WHOLE_ARRAY_BYTES = 16 << 20  # which take 2 ms
_PLACES, _RUN = 64, 1024  # A larger array counts by runs of so many values, from so many places.
_SAMPLED_VALUES = 4096  # of a long list, or of an array of objects
_STORED_ROWS = 8  # of an array in HDF5 or Zarr, where each row may mean a chunk to decompress
_FIELDS, _MEMBERS = 64, 8  # that count of a record, and of a list within an item
_DEPTH = 5


def checksum_of_items(items: Sequence) -> str:
    """All the items count, unless they are a sequence of the user's own class, which may be slow to index."""
    checksum = xxhash.xxh3_64(b"%d" % len(items))
    if isinstance(items, range):
        _add_values(checksum, [*items[:2], *items[-1:]])
    elif isinstance(items, np.ndarray) and not items.dtype.hasobject and items.dtype.kind in "biuf":
        for start in range(0, len(items), _CHUNK):
            _add_numbers(checksum, items[start : start + _CHUNK])
    elif isinstance(items, list | tuple | np.ndarray):
        for start in range(0, len(items), _CHUNK):
            _add_values(checksum, list(items[start : start + _CHUNK]))
    else:  # Ours are worked out on demand, from the items of a mix's sources or from an array that counts anyway.
        _add_values(checksum, _spread(items, _SAMPLED_VALUES if is_ours(type(items)) else _PLACES))
        for part in getattr(type(items), "_gl_parts", lambda _: ())(items):
            checksum.update(checksum_of_items(part).encode())
    return checksum.hexdigest()


class ArraySample:
    """A sample of the values in the arrays, tables and long lists that a source holds.

    Those in memory are read at once, as the user may change them between epochs. Those in HDF5 or Zarr are slow to
    read, and so wait until someone needs the checksum. So do those that a source gives by a method `_gl_arrays`.
    """

    def __init__(self, source: Source) -> None:
        self._checksums: list[str] = []
        self._stored: list[Any] = []
        self._asked_later: list[Any] = [one for one in within(source) if hasattr(type(one), "_gl_arrays")]
        seen: dict[int, Any] = {}
        for inner in within(source):
            for value in _data_of(inner):
                self._search(value, _DEPTH, seen)

    def checksum(self) -> str | None:
        """None if the source holds no array."""
        stored = [_checksum_of([rows[at] for at in _spread(range(len(rows)), _STORED_ROWS)]) for rows in self._stored]
        # A dataset's graph lists its arrays in no fixed order.
        asked = [sorted(_checksum_of([array]) for array in one._gl_arrays()) for one in self._asked_later]
        found = [*self._checksums, *stored, *map("".join, asked)]
        return xxhash.xxh3_64_hexdigest("".join(found).encode()) if found else None

    def _search(self, value: Any, depth: int, seen: dict[int, Any]) -> None:
        if id(value) in seen or not depth or isinstance(value, Source | Transform | type):
            return
        seen[id(value)] = value  # It is kept, so that no other value gets its id.
        kind, members = type(value), []
        library = kind.__module__.partition(".")[0]
        if isinstance(value, np.ndarray):
            self._checksums.append(_checksum_of([value]))
        elif library == "torch" and kind.__name__ == "Tensor" and str(value.layout) == "torch.strided":
            values = value.detach().reshape(-1)
            self._checksums.append(_checksum_of(values[:: len(values) // _SAMPLED_VALUES + 1].cpu().tolist()))
        elif library == "pandas" and kind.__name__ in ("DataFrame", "Series"):
            rows = value.iloc[:: len(value) // _SAMPLED_VALUES + 1]
            if rows.ndim == 2:
                rows = rows.iloc[:, _spread(range(rows.shape[1]), _FIELDS)]
            self._checksums.append(_checksum_of(rows.to_numpy(object).tolist()))
        elif is_ours(kind) and hasattr(kind, "ndim"):  # a reader of rows
            self._stored.append(value)
        elif isinstance(value, list | tuple) and len(value) >= _PLACES:
            self._checksums.append(_checksum_of(_spread(value, _SAMPLED_VALUES)))
        elif isinstance(value, list | tuple):
            members = list(value)
        elif isinstance(value, dict):
            members = _values_by_key(value) if len(value) <= _SAMPLED_VALUES else []
        elif is_users_module(kind.__module__) or kind.__module__ == "torch.utils.data.dataset":
            members = _values_by_key(getattr(value, "__dict__", {}))
        for member in members:
            self._search(member, depth - 1, seen)


def _data_of(source: Source) -> list:
    """A built-in keeps its data in public attributes, or names it among the facts that it gives the cache."""
    attributes = getattr(source, "__dict__", {})
    if not is_ours(type(source)):
        return _values_by_key(attributes)
    public = {name: value for name, value in attributes.items() if not name.startswith("_")}
    return _values_by_key(public | getattr(type(source), "_cache_facts", lambda _: {})(source))


class Mark(NamedTuple):
    """The checksum of a sample of lazy items, up to the one with this index."""

    last: int
    checksum: str


class Marks:
    """Notes a sample of lazy items as they pass: the first 16, and then 8 each time that their number doubles.

    Lazy items can be known only by reading them. A resumed pass reads them from the start again, and so can tell
    whether the items that it passes over are those that were delivered before.
    """

    def __init__(self) -> None:
        self._checksums: dict[int, str] = {}
        self._expected: dict[int, tuple[Mark, Callable[[], Exception]]] = {}  # by cycle

    def latest_before(self, index: int) -> Mark | None:
        found = [at for at in itertools.takewhile(lambda at: at < index, _marked_indexes()) if at in self._checksums]
        return Mark(found[-1], self._checksums[found[-1]]) if found else None

    def expect(self, cycle: int, mark: Mark | None, refusal: Callable[[], Exception]) -> None:
        """Has the items of this cycle raise the refusal unless they match the mark."""
        self._expected = {cycle: (mark, refusal)} if mark else {}

    def noting(self, items: Iterable[Any], cycle: int) -> Iterator[Any]:
        mark, refusal = self._expected.get(cycle, (None, Exception))
        rest, checksum, passed = iter(items), xxhash.xxh3_64(), 0
        for index in _marked_indexes():
            yield from itertools.islice(rest, index - passed)
            if not (found := list(itertools.islice(rest, 1))):
                if mark and index <= mark.last:
                    raise refusal()
                return
            _add_values(checksum, found)
            if mark and index == mark.last and checksum.hexdigest() != mark.checksum:
                raise refusal()
            self._checksums[index], passed = checksum.hexdigest(), index + 1
            yield found.pop()


def _marked_indexes() -> Iterator[int]:
    index = 0
    while True:
        yield index
        index += 1 << max(0, index.bit_length() - 4)


def _checksum_of(values: list) -> str:
    checksum = xxhash.xxh3_64()
    _add_values(checksum, values)
    return checksum.hexdigest()


def _add_values(checksum: Any, values: list, depth: int = _DEPTH) -> None:
    """Values of one kind are described together, and records column by column, which is quick for very many."""
    adders = {kind: _adder_for(kind) for kind in set(map(type, values))} if depth else {}
    used = sorted(set(adders.values()), key=_ADDERS.index)
    if len(used) == 1:
        used[0](checksum, values, depth)
    elif used:
        checksum.update(bytes(_ADDERS.index(adders[type(value)]) for value in values))
        for adder in used:
            adder(checksum, [value for value in values if adders[type(value)] is adder], depth)


def _adder_for(kind: type) -> Callable:
    if issubclass(kind, int | float | np.integer | np.floating | np.bool_):
        return _add_numbers
    if issubclass(kind, str | os.PathLike):
        return _add_texts
    if issubclass(kind, bytes):
        return _add_bytes
    if issubclass(kind, np.ndarray):
        return _add_arrays
    return _add_lists if issubclass(kind, list | tuple) else _add_objects


def _add_numbers(checksum: Any, values: Any, depth: int = 0) -> None:
    numbers = np.asarray(values)
    if numbers.dtype.hasobject:  # integers of over 64 bits
        checksum.update(" ".join(map(str, values)).encode())
    else:
        checksum.update(numbers.astype("<f8" if numbers.dtype.kind == "f" else "<i8").tobytes())


def _add_texts(checksum: Any, values: list, depth: int) -> None:
    """Any text may be a path. So that the data may move, a folder counts only by which of the paths share it."""
    folders: dict[str, int] = {}
    numbers, names = [], []
    for text in map(os.fspath, values):
        folder, _, name = os.fsdecode(text).replace("\\", "/").rpartition("/")
        numbers.append(folders.setdefault(folder, len(folders)))
        names.append(name)
    _add_numbers(checksum, numbers)
    checksum.update("/".join(names).encode("utf-8", "surrogatepass"))


def _add_bytes(checksum: Any, values: list, depth: int) -> None:
    """TensorFlow gives paths as bytes."""
    _add_texts(checksum, [value[-_RUN:].decode("latin-1") for value in values], depth)


def _add_arrays(checksum: Any, arrays: list, depth: int) -> None:
    most_bytes = _WHOLE_ARRAY_BYTES // len(arrays)
    for array in map(np.asarray, arrays):
        checksum.update(repr(array.shape).encode())
        if array.dtype.names:  # The padding between fields is arbitrary.
            _add_values(checksum, [array[name] for name in array.dtype.names], depth - 1)
        elif array.dtype.kind in "OSTU":
            _add_values(checksum, array.reshape(-1)[:: array.size // _SAMPLED_VALUES + 1].tolist(), depth - 1)
        elif array.nbytes <= most_bytes:
            checksum.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        else:
            for start in _spread(range(max(1, array.size - _RUN + 1)), max(1, _PLACES // len(arrays))):
                checksum.update(array.flat[start : start + _RUN].tobytes())


def _add_lists(checksum: Any, lists: list, depth: int) -> None:
    lengths, kind = list(map(len, lists)), type(lists[0])
    _add_numbers(checksum, lengths)
    if min(lengths) < max(lengths):
        _add_values(checksum, [member for members in lists for member in members[:_MEMBERS]], depth - 1)
        return
    names = getattr(kind, "_fields", ()) if is_ours(kind) else ()
    for at in _spread(range(lengths[0]), _FIELDS):
        if not names or names[at] != "version":  # That of a file's piece changes when the file is copied.
            _add_values(checksum, [members[at] for members in lists], depth - 1)


def _add_objects(checksum: Any, objects: list, depth: int) -> None:
    _add_lists(checksum, list(map(_fields_of, objects)), depth)


def _fields_of(value: Any) -> Sequence:
    """What is known to be the same in every run. Any other object counts by its `path`, if it has one."""
    if isinstance(value, dict):  # Another kind of mapping, such as an open archive, may read its values from a file.
        return list(value.values())
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, slice | range):
        return value.start, value.stop, value.step
    if isinstance(value, datetime.date | np.datetime64):
        return (str(value),)
    return (value.path,) if hasattr(value, "path") else ()


_ADDERS: list[Callable] = [_add_numbers, _add_texts, _add_bytes, _add_arrays, _add_lists, _add_objects]


def _values_by_key(mapping: Mapping) -> list:
    return [mapping[key] for key in sorted(mapping, key=str)]


def _spread(values: Any, most: int) -> list:
    """All the values if they are few, and else so many, evenly spaced from the first to the last."""
    count = min(most, len(values))
    return [values[at * (len(values) - 1) // max(1, count - 1)] for at in range(count)]
