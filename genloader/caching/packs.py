"""A folder of packs, which hold the small entries of a cache. docs/formats.md lays it out.

Each pack has one writer, who appends an entry to `N.pack` and then its row to `N.index`. So nothing needs a lock on
disk. An index is only a hint, as whoever reads an entry checks it. No file is mapped, lest its truncation kill the
process, and none stays open, so that anyone may delete any file at any time.
"""

import bisect
import contextlib
import itertools
import operator
import os
import re
import secrets
import struct
import threading
from collections import defaultdict
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

ROW = np.dtype([("tag", "<u8"), ("place", "<u4", 4)])
_ROW_WORDS = struct.Struct("<Q4I")  # the same, for one row at a time
TURN, PACK, OFFSET, SIZE = range(4)  # of a place. Of two places for one tag, the greater is the newer.
NOWHERE = [0, 0, 0, 0]

_MOST_RECENT = 1 << 13

_NAME = re.compile(r"([0-9a-f]{8})\.(?:pack|index)")
_BINARY = getattr(os, "O_BINARY", 0)
_ALIGNMENT = 8
_FEW_PACKS, _FEW_ENTRIES = 16, 256
_REFRESH_REST = 30  # Where there are more of either, a refresh waits so many times as long as the last one took.
_ROWS_AT_ONCE = 1 << 17
# An entry weighs its size and a bit, so that a pack of tiny ones is no slower to copy than another.
_ENTRY_WEIGHT = 512
_FULL_WEIGHT = 32 << 20
_LIGHT_WEIGHT = _FULL_WEIGHT // 8
_UNLISTED_BYTES = 1 << 17  # more than the one entry that a live writer may have without its row


class Index:
    """Sorted arrays, and a dict of the latest few rows, as the arrays must be copied to take in more."""

    def __init__(self) -> None:
        self._tags, self._places = np.empty(0, np.uint64), np.empty((0, 4), np.uint32)
        self._recent: dict[int, list[int]] = {}

    def find(self, tags: list[int]) -> list[list[int]]:
        if len(tags) > 1 and len(self._recent) > len(self._tags) // 64:  # a merge then soon pays for itself
            self.everything()
        if len(tags) == 1 or not len(self._tags):
            return list(map(self._find_one, tags))
        wanted = np.array(tags, np.uint64)
        at = self._tags.searchsorted(wanted)
        is_there = self._tags.take(at, mode="clip") == wanted
        places = (self._places.take(at, 0, mode="clip") * is_there[:, None]).tolist()
        for row, tag in enumerate(tags) if self._recent else ():
            if tag in self._recent:
                places[row] = max(places[row], self._recent[tag])
        return places

    def _find_one(self, tag: int) -> list[int]:
        tags: Any = self._tags.data  # for one tag, NumPy's own search takes several times as long
        at, recent = bisect.bisect_left(tags, tag), self._recent.get(tag, NOWHERE)
        return max(self._places[at].tolist(), recent) if at < len(tags) and tags[at] == tag else recent

    def add(self, rows: np.ndarray) -> None:
        if len(self._recent) + len(rows) > _MOST_RECENT:
            self._merge(rows)
            return
        for tag, place in zip(rows["tag"].tolist(), rows["place"].tolist()):
            self._recent[tag] = max(place, self._recent.get(tag, NOWHERE))

    def drop(self, packs: set[int]) -> None:
        tags, places = self.everything()
        stays = ~np.isin(places[:, PACK], list(packs))
        self._tags, self._places = tags[stays], places[stays]

    def everything(self) -> tuple[np.ndarray, np.ndarray]:
        """The tags and their places."""
        if self._recent:
            self._merge(np.empty(0, ROW))
        return self._tags, self._places

    def _merge(self, rows: np.ndarray) -> None:
        rows = np.concatenate([np.array(list(self._recent.items()), ROW), rows])
        rows = rows[np.lexsort((*rows["place"].T[::-1], rows["tag"]))]
        rows = rows[np.append(rows["tag"][1:] != rows["tag"][:-1], True)]
        tags, places, at = rows["tag"], rows["place"], self._tags.searchsorted(rows["tag"])
        is_new = at == self._tags.searchsorted(tags, "right")
        known, rivals = at[~is_new], places[~is_new]
        is_newer = _rank(rivals) >= _rank(self._places[known])  # a pack's rows come in their order
        self._places[known[is_newer]] = rivals[is_newer]
        self._tags, self._places, self._recent = (
            np.insert(self._tags, at[is_new], tags[is_new]),
            np.insert(self._places, at[is_new], places[is_new], 0),
            {},
        )


def _rank(places: np.ndarray) -> np.ndarray:
    return places[:, TURN].astype(np.uint64) << np.uint64(32) | places[:, PACK]


class Found(NamedTuple):
    """Entries in one buffer. Where they are of much the same size, each ends a row of so many bytes."""

    data: memoryview
    starts: list[int]
    stops: list[int]
    row_bytes: int | None


class Packs:
    """One process's view of the folder, and its own pack there. An entry is any bytes, filed under a 64-bit tag."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._start()

    def _start(self) -> None:
        self._process, self._lock, self._index = os.getpid(), threading.Lock(), Index()
        self._next_refresh = 0.0
        self._rows_read: dict[int, int] = {}  # by pack
        self._bytes_listed: defaultdict[int, int] = defaultdict(int)
        self._own = self._own_rows = self._own_bytes = 0  # no pack has the number 0
        self._weight_until_sweep = 0
        self.index_version = 0  # how often the index has gained rows, whichever thread found them

    def __reduce__(self) -> tuple:
        return Packs, (self._folder,)

    @property
    def _alone(self) -> threading.Lock:
        if self._process != os.getpid():  # a fork must not write to its parent's pack
            self._start()
        return self._lock

    def read(self, tags: list[int], most_bytes: float) -> Found | None:
        """The newest known entry of each tag, unchecked. None if one is missing, or if together they are too large."""
        if not self._rows_read:
            return None
        with self._alone:
            places = self._index.find(tags)
        _, packs, offsets, sizes = zip(*places)
        if NOWHERE[PACK] in packs or sum(sizes) > most_bytes:
            return None
        found, by_pack = _room_for(sizes), defaultdict(list)
        for at, pack in enumerate(packs):
            by_pack[pack].append(at)
        data, starts, stops, _ = found
        try:
            for pack, wanted in by_pack.items():
                descriptor = os.open(self._path(pack, "pack"), os.O_RDONLY | _BINARY)
                try:
                    for at in wanted:
                        if _read_into(descriptor, (data[starts[at] : stops[at]],), offsets[at]) < sizes[at]:
                            return None
                finally:
                    os.close(descriptor)
        except OSError:
            return None
        return found

    def refresh(self) -> int:
        """Learns what has been written since it last did, unless that was a moment ago. Returns `index_version`."""
        with self._alone:
            is_small = len(self._rows_read) <= _FEW_PACKS and sum(self._rows_read.values()) <= _FEW_ENTRIES
            if is_small or perf_counter() >= self._next_refresh:
                self._catch_up(self._listed())
            return self.index_version

    def tags(self) -> list[int]:
        """The tags of all the entries that it knows of."""
        with self._alone:
            return self._index.everything()[0].tolist()

    def write(self, tag: int, entry: bytes) -> None:
        with self._alone:
            if self._weight_until_sweep <= 0:
                self._weight_until_sweep = _FULL_WEIGHT // 2
                self._sweep()
            self._weight_until_sweep -= len(entry) + _ENTRY_WEIGHT
            (before,) = self._index.find([tag])
            self._append([tag], [before[TURN] + 1], [entry])

    def _path(self, pack: int, kind: str) -> str:
        return f"{self._folder}{pack:08x}.{kind}"

    def _listed(self) -> set[int]:
        try:
            return {int(found[1], 16) for found in map(_NAME.fullmatch, os.listdir(self._folder)) if found}
        except OSError:
            return set()

    def _catch_up(self, packs: set[int]) -> None:
        if gone := self._rows_read.keys() - packs:
            self._index.drop(gone)
            for pack in gone:
                del self._rows_read[pack]
                self._bytes_listed.pop(pack, None)
        news, count, start = [], 0, perf_counter()
        for left, pack in enumerate(packs, 1 - len(packs)):
            with contextlib.suppress(OSError):
                if (rows := self._new_rows(pack)) is not None:
                    news.append(rows)
                    count += len(rows)
            if count and (count > _ROWS_AT_ONCE or not left):
                self._index.add(np.concatenate(news))
                news, count, self.index_version = [], 0, self.index_version + 1
        self._next_refresh = start + (perf_counter() - start) * _REFRESH_REST

    def _new_rows(self, pack: int) -> np.ndarray | None:
        """The sound rows that the pack's index has gained, or None if there are none."""
        known = self._rows_read.setdefault(pack, 0) * ROW.itemsize
        try:
            descriptor = os.open(self._path(pack, "index"), os.O_RDONLY | _BINARY)
        except FileNotFoundError:
            return None
        try:
            data = _read_at(descriptor, max(0, os.lseek(descriptor, 0, os.SEEK_END) - known), known)
        finally:
            os.close(descriptor)
        if len(data) < ROW.itemsize:
            return None
        rows = _decoded(np.frombuffer(data, ROW, len(data) // ROW.itemsize))
        if not len(sound := np.flatnonzero(rows["place"][:, PACK] == pack)):
            return None
        self._rows_read[pack] += int(sound[-1]) + 1  # what follows may be half written
        self._bytes_listed[pack] += int(rows["place"][sound, SIZE].sum())
        return rows[sound]

    def _append(self, tags: list[int], turns: list[int], entries: list[bytes]) -> None:
        if self._own and self._own_bytes + self._own_rows * _ENTRY_WEIGHT < _FULL_WEIGHT:
            with contextlib.suppress(OSError):  # someone has deleted it, most likely
                return self._extend_own(0, tags, turns, entries)
        os.makedirs(self._folder, exist_ok=True)
        self._own, self._own_rows, self._own_bytes = secrets.randbelow(0xFFFFFFFE) + 1, 0, 0
        try:
            self._extend_own(os.O_CREAT | os.O_EXCL, tags, turns, entries)
        except OSError as error:
            failed, self._own = self._own, 0
            if isinstance(error, FileExistsError):
                return self._append(tags, turns, entries)
            self._delete(failed)
            raise

    def _extend_own(self, flags: int, tags: list[int], turns: list[int], entries: list[bytes]) -> None:
        rows, end = [], self._own_bytes
        for tag, turn, entry in zip(tags, turns, entries):
            check = self._own ^ (tag >> 32) ^ (tag & 0xFFFFFFFF) ^ turn ^ end ^ len(entry)
            rows.append(_ROW_WORDS.pack(tag, turn, check, end, len(entry)))
            end += len(entry)
        # These places are not always the files' ends, which a failed write or damage may have moved.
        _write_at(self._path(self._own, "pack"), flags, b"".join(entries), self._own_bytes)
        _write_at(self._path(self._own, "index"), flags, b"".join(rows), self._own_rows * ROW.itemsize)
        self._own_rows, self._own_bytes = self._own_rows + len(rows), end

    def _sweep(self) -> None:
        """Replaces packs that are mostly out of date, and light ones if there are many. It copies a pack's worth."""
        sizes = dict.fromkeys(self._listed(), 0)
        for pack in sizes:  # first, so that what a writer adds meanwhile is not taken for waste
            with contextlib.suppress(OSError):
                sizes[pack] = os.path.getsize(self._path(pack, "pack"))
        self._catch_up(set(sizes))
        tags, places = self._index.everything()
        packs, owners = np.unique(places[:, PACK], return_inverse=True)
        live = dict(zip(packs.tolist(), np.bincount(owners, places[:, SIZE])))
        weights = dict.fromkeys(sizes, 0) | dict(
            zip(packs.tolist(), np.bincount(owners, places[:, SIZE] + _ENTRY_WEIGHT))
        )
        has_many = sum(weight < _LIGHT_WEIGHT for weight in weights.values()) > _FEW_PACKS
        room = _FULL_WEIGHT
        for pack in sorted(sizes, key=weights.__getitem__):
            is_wasteful = 2 * live.get(pack, 0) < max(self._bytes_listed[pack], sizes[pack] - _UNLISTED_BYTES)
            if room > 0 and (is_wasteful or (has_many and weights[pack] < _LIGHT_WEIGHT)):
                room -= weights[pack]
                within = np.flatnonzero((places[:, PACK] == pack) & (sizes[pack] > 0))
                with contextlib.suppress(OSError):  # what cannot be read or copied stays
                    self._replace(pack, tags[within].tolist(), places[within].tolist())
        if room < _FULL_WEIGHT:
            self._catch_up(self._listed())

    def _replace(self, pack: int, tags: list[int], places: list[list[int]]) -> None:
        """Copies the entries that are still wanted to our own pack, and then deletes the old one."""
        if pack == self._own:
            self._own = 0
        if tags:
            with open(self._path(pack, "pack"), "rb", buffering=0) as file:
                entries = [_read_at(file.fileno(), size, offset) for _, _, offset, size in places]
            self._append(tags, [place[TURN] + 1 for place in places], entries)
        if (rows := self._new_rows(pack)) is None:
            self._delete(pack)
        else:  # its writer is still at work
            self._index.add(rows)
            self.index_version += 1

    def _delete(self, pack: int) -> None:
        for kind in "index", "pack":
            with contextlib.suppress(OSError):  # Windows refuses while someone reads it, which leaves it for next time
                os.remove(self._path(pack, kind))


def _room_for(sizes: Sequence[int]) -> Found:
    widest = -(-max(sizes) // _ALIGNMENT) * _ALIGNMENT
    row_bytes = widest if widest * len(sizes) <= 2 * sum(sizes) else None
    stops = list(itertools.accumulate([row_bytes] * len(sizes) if row_bytes else sizes))
    return Found(np.empty(stops[-1], np.uint8).data, list(map(operator.sub, stops, sizes)), stops, row_bytes)


def _read_at(descriptor: int, size: int, offset: int) -> bytes:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, size)


def _write_at(path: str, flags: int, data: bytes, offset: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | _BINARY | flags, 0o666)
    try:
        os.lseek(descriptor, offset, os.SEEK_SET)
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)


def _read_and_copy(descriptor: int, buffers: Sequence[memoryview], offset: int) -> int:
    (buffer,) = buffers
    data = _read_at(descriptor, len(buffer), offset)
    buffer[: len(data)] = data
    return len(data)


_read_into = getattr(os, "preadv", _read_and_copy)  # which Windows lacks


def _decoded(rows: np.ndarray) -> np.ndarray:
    """On disk, the pack's number is XORed with a row's other words, and so checks them. This undoes that."""
    rows = rows.copy()
    rows["place"][:, PACK] = np.bitwise_xor.reduce(rows.view("<u4").reshape(len(rows), -1), axis=1)
    return rows
