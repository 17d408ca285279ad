"""What a split must know of items: what they are called, which belong together, and which rows their windows hold.

A built-in source may tell more than its items show, through these methods:

- `_files_of(item)` gives the images and sounds of a row. Rows that share one belong together.
- `_rows_of(items)` gives three arrays: each window's series, its first row, and the row after its last.
- `_data_of_rows()` gives the array whose rows its items number. Two sources of one array have the same rows.
- `_why_no_split()` gives a reason why its items cannot be divided safely, or an empty string.
"""

import dataclasses
import hashlib
import itertools
import os
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from genloader.arguments import is_whole
from genloader.pipeline.items import RowsOfFiles, as_sequence, items_of
from genloader.pipeline.mixing import Mix, Mixed
from genloader.pipeline.source import Source, within
from genloader.pipeline.wrapper import SourceWrapper
from genloader.user_code import is_ours

Name = tuple[str, ...]  # It is empty for an item that has no name.

_MEMBERS = 16  # So many members of a tuple, dict or record are searched for text.
_ROWS_PER_SOURCE = 1 << 40  # It keeps the rows of different sources apart.


class Windows(NamedTuple):
    """Where each item lies in time. An item that is no window has the series -1, and holds no rows."""

    series: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    def share_rows(self) -> bool:
        order = np.argsort(self.starts, kind="stable")
        return bool((self.starts[order][1:] < np.maximum.accumulate(self.stops[order])[:-1]).any())

    def apart(self, chosen: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Those of the chosen positions whose windows share no row with a window at one of the other positions."""
        others = others[np.argsort(self.starts[others])]
        furthest = np.maximum.accumulate(np.concatenate([[0], self.stops[others]]))
        begun_before_its_end = self.starts[others].searchsorted(self.stops[chosen])
        return chosen[furthest[begun_before_its_end] <= self.starts[chosen]]


class Kinship:
    """Looks at each item as the source that made it knows it, through any pipes, wrappers and mixes."""

    def __init__(self, source: Source, items: Sequence) -> None:
        self._size = len(items)
        is_listed = isinstance(items, range | list | RowsOfFiles)
        listed = items if is_listed else [items[at] for at in range(len(items))]
        self._origins = list(_origins(source, range(len(items)), listed))

    def refusal(self) -> str:
        reasons = (origin.source._why_no_split() for origin in self._origins if _has(origin.source, "_why_no_split"))  # type: ignore[attr-defined]
        return next(filter(None, reasons), "")

    def hides_windows(self) -> bool:
        """Whether a wrapper has made items of its own from windows that share rows."""
        wrapped = (origin.source.source for origin in self._origins if isinstance(origin.source, SourceWrapper))
        for source in wrapped:
            has_windows = any(_has(inner, "_rows_of") for inner in within(source))
            if has_windows and (items := as_sequence(items_of(source))) is not None:
                kinship = Kinship(source, items)
                if kinship.windows() or kinship.hides_windows():
                    return True
        return False

    def names(self) -> list[Name]:
        texts: list[Name] = [()] * self._size
        for source, positions, items in self._origins:
            if not isinstance(items, range):
                for position, item in zip(positions, items):
                    texts[position] = _files_of(source, item) or texts_in(item)
        return without_folders(texts)

    def ties(self) -> Iterator[tuple[int, Hashable]]:
        """Positions, each with a key. The items that have a key in common must stay together."""
        if len(self._origins) == 1 and isinstance(self._origins[0].items, range):
            return
        for source, positions, items in self._origins:
            data = _id_of_data(source)
            for position, item in zip(positions, items):
                # A name means the same in any source, whereas a number does so only for the same data.
                yield position, (None if texts_in(item) else data, _hashable(item))
                yield from ((position, file) for file in _files_of(source, item))

    def windows(self) -> Windows | None:
        """The items' windows, if some of them share rows."""
        if not (origins := [origin for origin in self._origins if _has(origin.source, "_rows_of")]):
            return None
        windows = Windows(np.full(self._size, -1), np.zeros(self._size, np.int64), np.zeros(self._size, np.int64))
        offsets: dict[int, int] = {}
        for source, positions, items in origins:
            offset = offsets.setdefault(_id_of_data(source), (len(offsets) + 1) * _ROWS_PER_SOURCE)
            for column, values in zip(windows, source._rows_of(items)):  # type: ignore[attr-defined]
                column[np.asarray(positions)] = values + offset
        return windows if windows.share_rows() else None


class _Origin(NamedTuple):
    """A source that makes items of its own, where they are among all the items, and the items as it gave them."""

    source: Source
    positions: Sequence[int]
    items: Sequence


def _origins(source: Source, positions: Sequence[int], items: Sequence) -> Iterator[_Origin]:
    inner = source._gl_inner_sources()
    if isinstance(source, Mix) and all(isinstance(item, Mixed) for item in items):
        for number, one in enumerate(inner):
            if own := [at for at, item in enumerate(items) if item.source == number]:
                yield from _origins(one, [positions[at] for at in own], [items[at].item for at in own])
    elif len(inner) == 1 and not _has_items_of_its_own(source):
        yield from _origins(inner[0], positions, items)
    else:
        yield _Origin(source, positions, items)


def _has_items_of_its_own(source: Source) -> bool:
    """Whether it is a wrapper whose items are of another kind than its source's, which then knows nothing of them."""
    kind = type(source)
    if not isinstance(source, SourceWrapper) or is_ours(kind) or kind.items is SourceWrapper.items:
        return False
    own, inner = (next(iter(one.items()), None) for one in (source, source.source))
    return type(own) is not type(inner) and not (is_whole(own) and is_whole(inner))


def _has(source: Source, method: str) -> bool:
    return hasattr(type(source), method)


def _id_of_data(source: Any) -> int:
    """A subclass of the user's may have other rows than its array does."""
    return id(source._data_of_rows() if is_ours(type(source)) and _has(source, "_data_of_rows") else source)


def _files_of(source: Any, item: Any) -> Name:
    return tuple(map(os.fspath, source._files_of(item))) if _has(source, "_files_of") else ()


def texts_in(item: Any, depth: int = 2) -> Name:
    """The texts and paths that an item is or holds. If it has a `path`, only that and its `name` or `row` count."""
    if isinstance(item, str | os.PathLike):
        return (os.fsdecode(item),)
    if isinstance(item, Real) or not depth:
        return ()
    if isinstance(path := getattr(item, "path", None), str | os.PathLike):
        details = (getattr(item, detail, None) for detail in ("name", "row"))
        return os.fsdecode(path), *(str(detail) for detail in details if isinstance(detail, str | int))
    return tuple(text for one in itertools.islice(_members(item), _MEMBERS) for text in texts_in(one, depth - 1))


def _members(item: Any) -> Iterable[Any]:
    if dataclasses.is_dataclass(item):
        return (getattr(item, field.name, None) for field in dataclasses.fields(item))
    if isinstance(item, Mapping):
        return item.values()
    is_text_array = isinstance(item, np.ndarray) and item.ndim == 1 and item.dtype.kind in "UO"
    return item if is_text_array or isinstance(item, tuple | list) else ()


def without_folders(names: list[Name]) -> list[Name]:
    """Keeps only as much of the end of each path as tells it from the others, so that the data may move and grow."""
    pending = {text: text.replace("\\", "/").split("/") for name in names for text in name}
    short: dict[str, str] = {}
    for depth in itertools.count(1):
        if not pending:
            break
        ends = {text: "/".join(parts[-depth:]) for text, parts in pending.items()}
        counts = Counter(ends.values())
        for text, end in ends.items():
            if counts[end] == 1 or len(pending[text]) <= depth:
                short[text] = unicodedata.normalize("NFC", end)  # macOS spells accents its own way.
                del pending[text]
    return [tuple(map(short.__getitem__, name)) for name in names]


def _hashable(item: Any) -> Hashable:
    """A key that is equal for equal items."""
    if isinstance(item, np.ndarray | np.void):
        if item.dtype.hasobject:
            return _hashable(item.tolist())
        return item.shape, hashlib.blake2b(item.tobytes()).digest()
    try:
        hash(item)
    except TypeError:
        if isinstance(item, Mapping):
            return frozenset((key, _hashable(value)) for key, value in item.items())
        return tuple(map(_hashable, _members(item))) or ("the object", id(item))
    return item
