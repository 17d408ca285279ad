"""The entries of one source: small ones in packs, large ones in files of their own, and those of version 1."""

import hashlib
import itertools
import math
import os
import struct
from collections.abc import Callable, Iterator

import numpy as np
from xxhash import xxh3_64_intdigest

from genloader.caching.entry import Unusable, Writer, read_entry, writing_to
from genloader.caching.keys import ItemKey
from genloader.caching.packs import Found, Packs
from genloader.caching.records import Many

_WORD = struct.Struct("<I")
_TWO_WORDS = struct.Struct("<II")
_TAG = struct.Struct("<Q")
_HEAD = struct.Struct("<16s8sI")
_CHECKSUM = struct.Struct("<Q")
_PACKED_BYTES = 64 * 1024 + _WORD.size  # of an entry's records, with their sizes
_BLOCK_BYTES = 16 << 20

OnDrawer = Callable[[str], None]
IsStale = Callable[[], bool] | None  # whether a correction has outdated the item's entry of version 1, if one can


class Store:
    """`keys` are the source's key, and then any that it had in an earlier release."""

    def __init__(self, directory: str, name: str, keys: list[bytes]) -> None:
        def folder(version: str, key: bytes) -> str:
            return os.path.join(directory, version, f"{name}-{key[:12].hex()}", "")

        self._directory, self._folder, self._key = directory, folder("v2", keys[0]), keys[0]
        self._packs, self._may_copy = Packs(self._folder), True
        self._approved: set[ItemKey] = set()  # where the folder cannot be written to
        self._older = [(folder("v1", key), key) for key in keys if os.path.isdir(folder("v1", key))]

    def only_records(self, keys: list[ItemKey], on_drawer: OnDrawer) -> Many | None:
        """Each item's record, if all are in packs, have just one, and are not too much to hold."""
        if not keys:
            return []
        lessons, found = self._packs.lessons, self._only_records(keys, on_drawer)
        return self._only_records(keys, on_drawer) if found is None and self._packs.refresh() != lessons else found

    def runs(self, key: ItemKey, on_drawer: OnDrawer, is_stale: IsStale) -> Iterator[Iterator[list[bytes]]]:
        """For each place where the item may be, its records, some at a time. Those raise `OSError` or `Unusable`."""
        lessons = self._packs.lessons
        yield self._unpacking(key, on_drawer)
        yield read_entry(*_file_of(key, self._folder, self._key), on_drawer)
        if self._packs.refresh() != lessons:
            yield self._unpacking(key, on_drawer)
        for folder, source_key in self._older:
            yield self._copying(key, _file_of(key, folder, source_key), on_drawer, is_stale)

    def _sound_entries(self, keys: list[ItemKey], most_bytes: float) -> Found | None:
        """The items' packed entries less their keys and checksums, if all are whole and up to date."""
        if not (found := self._packs.read([_TAG.unpack_from(digest)[0] for digest, _ in keys], most_bytes)):
            return None
        data, starts, stops = found.data, [], [stop - _CHECKSUM.size for stop in found.stops]
        for head, start, stop in zip(self._heads(keys), found.starts, stops):
            if (first := start + len(head)) > stop or data[start:first].tobytes() != head:
                return None
            if xxh3_64_intdigest(data[start:stop]) != _CHECKSUM.unpack_from(data, stop)[0]:
                return None
            starts.append(first)
        return Found(data, starts, stops, found.row_bytes)

    def _heads(self, keys: list[ItemKey]) -> list[bytes]:
        return [_HEAD.pack(digest, self._key, len(stamps)) + stamps for digest, stamps in keys]

    def _only_records(self, keys: list[ItemKey], on_drawer: OnDrawer) -> Many | None:
        if not (found := self._sound_entries(keys, _BLOCK_BYTES)):
            return None
        if (table := _table_in(found)) is not None:
            return table
        records: list = []
        for start, stop in zip(found.starts, found.stops):
            if _TWO_WORDS.unpack_from(found.data, start) == _lone_record(start, stop):
                records.append(found.data[start + _TWO_WORDS.size : stop])
            elif len(own := _records_in(found.data[start:stop], on_drawer)) == 1:
                records.append(own[0])
            else:
                return None
        return records

    def _unpacking(self, key: ItemKey, on_drawer: OnDrawer) -> Iterator[list[bytes]]:
        if not (found := self._sound_entries([key], math.inf)):
            raise Unusable
        yield _records_in(found.data[found.starts[0] : found.stops[0]], on_drawer)

    def _pack(self, key: ItemKey, drawer: str, records: list[bytes]) -> None:
        parts = (_WORD.pack(len(part)) + part for part in (drawer.encode(), *records))
        entry = b"".join([*self._heads([key]), *parts])
        self._packs.write(_TAG.unpack_from(key[0])[0], entry + _CHECKSUM.pack(xxh3_64_intdigest(entry)))

    def _copying(
        self, key: ItemKey, file: tuple[str, bytes], on_drawer: OnDrawer, is_stale: IsStale
    ) -> Iterator[list[bytes]]:
        """Reads an entry of version 1. For next time, it packs a small one, or a note that a large one is not stale."""
        drawers, records, size = [""], [], 0
        runs = read_entry(*file, drawers.append)
        first = list(itertools.islice(runs, 1))  # which raises unless there is such an entry
        note = hashlib.sha256(b"checked" + key[0]).digest(), key[1]
        check = None if note in self._approved or self._sound_entries([note], math.inf) else is_stale
        if check and check():
            raise Unusable
        for run in itertools.chain(first, runs):
            on_drawer(drawers[-1])
            if (size := size + _size_of(run)) <= _PACKED_BYTES:
                records += run
            yield run
        on_drawer(drawers[-1])
        try:
            if self._may_copy and size <= _PACKED_BYTES:
                self._pack(key, drawers[-1], records)
            elif self._may_copy and check:
                self._pack(note, "", [])
        except OSError:
            self._may_copy = False
        if check and not self._may_copy:
            self._approved.add(note)


class Draft:
    """An entry that is being computed. Nothing of it is seen, or left behind, unless it is published."""

    def __init__(self, store: Store, key: ItemKey) -> None:
        self._store, self._key, self._size = store, key, 0
        self._records: list[bytes] = []
        self._writer: Writer | None = None

    def add(self, records: list[bytes]) -> None:
        self._records += records
        self._size += _size_of(records)
        if self._size > _PACKED_BYTES:
            store = self._store
            self._writer = self._writer or Writer(store._directory, *_file_of(self._key, store._folder, store._key))
            self._writer.add(self._records)
            self._records = []

    def publish(self, drawer: str) -> None:
        if self._writer:
            self._writer.publish(drawer)
        else:
            with writing_to(self._store._directory):
                self._store._pack(self._key, drawer, self._records)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def _lone_record(start: int, stop: int) -> tuple[int, int]:
    """The sizes that follow the key in an entry with no drawer and one record."""
    return 0, stop - start - _TWO_WORDS.size


def _table_in(found: Found) -> np.ndarray | None:
    """The records as the rows of a view, which saves copying them, if each entry has just one and all are alike."""
    start, stop, first = found.starts[0], found.stops[0], found.starts[0] + _TWO_WORDS.size
    if not found.row_bytes or first > stop or found.starts != list(range(start, len(found.data), found.row_bytes)):
        return None
    table = np.asarray(found.data).reshape(-1, found.row_bytes)
    words = _TWO_WORDS.pack(*_lone_record(start, stop))
    return table[:, first:stop] if table[:, start:first].tobytes() == words * len(table) else None


def _records_in(entry: memoryview, on_drawer: OnDrawer) -> list[bytes]:
    parts, start = [], 0
    while (first := start + _WORD.size) <= len(entry):
        start = first + _WORD.unpack_from(entry, start)[0]
        parts.append(bytes(entry[first:start]))
    on_drawer(parts[0].decode())
    return parts[1:]


def _size_of(records: list[bytes]) -> int:
    return sum(map(len, records)) + _WORD.size * len(records)


def _file_of(key: ItemKey, folder: str, source_key: bytes) -> tuple[str, bytes]:
    """An entry's path, and the key that it must hold. The stamps are not in the name, so a stale one is replaced."""
    digest, stamps = key
    return folder + digest[:16].hex(os.sep, 15), source_key + digest + stamps
