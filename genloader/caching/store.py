"""The entries of one source: small ones in packs, and large ones in their own files. docs/formats.md lays them out."""

import contextlib
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from genloader.caching.entry_files import Unusable, Writer, read_entry, writing_to
from genloader.caching.item_key import ItemKey
from genloader.caching.opened_files import are_unchanged
from genloader.caching.packs import Found, Packs
from genloader.caching.records import Many, Record

VERSION = 3

HEAD = struct.Struct("<16s8sI")  # of a packed entry: the starts of the item's and the source's keys, and a size
CHECKSUM = struct.Struct("<Q")
_WORD = struct.Struct("<I")
_TWO_WORDS = struct.Struct("<II")
_TAG = struct.Struct("<Q")
_FILE_FORMAT = b"genloader cache %d\n" % VERSION
_PACKED_BYTES = 64 * 1024 + _WORD.size  # of an entry's records, with their sizes
_BLOCK_BYTES = 16 << 20
_DOUBTED = "doubted"


class Entry(NamedTuple):
    files: bytes  # that were opened to compute it, as `OpenedFiles.listed` gives them
    runs: Iterator[list[Record]]  # its records, some at a time. It raises `Unusable` on meeting damage.


class Store:
    def __init__(self, directory: str, name: str, key: bytes) -> None:
        self.folder = os.path.join(directory, f"v{VERSION}", f"{name}-{key[:12].hex()}", "")
        self._directory, self._key, self._packs = directory, key, Packs(self.folder)

    def only_records(self, keys: list[ItemKey]) -> Many | None:
        """Each item's record, if all are in packs, have just one, and are not too much to hold."""
        if not keys:
            return []
        known, found = self._packs.index_version, self._only_records(keys)
        return self._only_records(keys) if found is None and self._packs.refresh() != known else found

    def entries(self, key: ItemKey) -> Iterator[Entry]:
        """The item's entries that are up to date. There may be one in a pack and one in a file."""
        known = self._packs.index_version
        yield from self._packed_entry(key)
        with contextlib.suppress(Unusable):
            files, runs = read_entry(*self._file_of(key))
            if are_unchanged(files):
                yield Entry(files, runs)
        if self._packs.refresh() != known:  # Another process has just stored something.
            yield from self._packed_entry(key)

    def has(self, key: ItemKey) -> bool:
        return next(self.entries(key), None) is not None

    def doubted(self) -> set[bytes]:
        """The digests of the items whose entries have failed a check."""
        with contextlib.suppress(OSError, ValueError):
            return {bytes.fromhex(name) for name in os.listdir(self.folder + _DOUBTED)}
        return set()

    def set_doubt(self, digest: bytes, is_doubted: bool) -> None:
        with contextlib.suppress(OSError):  # A cache on a read-only disk cannot change, so its check fails each time.
            path = Path(self.folder, _DOUBTED, digest.hex())
            if is_doubted:
                path.parent.mkdir(exist_ok=True)
                path.touch()
            else:
                path.unlink()

    def _packed_entry(self, key: ItemKey) -> Iterator[Entry]:
        if found := self._sound_entries([key], math.inf):
            files, *records = parts_in(found.data[found.starts[0] : found.stops[0]])
            if are_unchanged(files):
                yield Entry(files, iter([list(records)]))

    def _sound_entries(self, keys: list[ItemKey], most_bytes: float) -> Found | None:
        """The items' packed entries without their keys and checksums, if all are whole and have these very keys."""
        if not (found := self._packs.read([_TAG.unpack_from(digest)[0] for digest, _ in keys], most_bytes)):
            return None
        data, starts, stops = found.data, [], [stop - CHECKSUM.size for stop in found.stops]
        for head, start, stop in zip(self._heads(keys), found.starts, stops):
            if (first := start + len(head)) > stop or data[start:first].tobytes() != head:
                return None
            if xxh3_64_intdigest(data[start:stop]) != CHECKSUM.unpack_from(data, stop)[0]:
                return None
            starts.append(first)
        return Found(data, starts, stops, found.row_bytes)

    def _heads(self, keys: list[ItemKey]) -> list[Record]:
        return [HEAD.pack(digest, self._key, len(stamps)) + stamps for digest, stamps in keys]

    def _only_records(self, keys: list[ItemKey]) -> Many | None:
        if not (found := self._sound_entries(keys, _BLOCK_BYTES)):
            return None
        if (table := _table_in(found)) is not None:
            return table
        records: list = []
        for start, stop in zip(found.starts, found.stops):
            if _TWO_WORDS.unpack_from(found.data, start) == _lone_record(start, stop):
                records.append(found.data[start + _TWO_WORDS.size : stop])
                continue
            files, *own = parts_in(found.data[start:stop])
            if len(own) != 1 or not are_unchanged(files):
                return None
            records += own
        return records

    def _pack(self, key: ItemKey, files: bytes, records: list[Record]) -> None:
        parts = (_WORD.pack(len(part)) + part for part in (files, *records))
        entry = b"".join([*self._heads([key]), *parts])
        with writing_to(self._directory):
            self._packs.write(_TAG.unpack_from(key[0])[0], entry + CHECKSUM.pack(xxh3_64_intdigest(entry)))

    def _file_of(self, key: ItemKey) -> tuple[str, bytes]:
        """An entry's path, and the start of its header. The stamps are not in the path, so a stale one is replaced."""
        digest, stamps = key
        return self.folder + digest[:16].hex(os.sep, 15), _FILE_FORMAT + self._key + digest + stamps


class Draft:
    """An entry that is being computed. Nothing of it is seen, or left behind, unless it is published."""

    def __init__(self, store: Store, key: ItemKey) -> None:
        self._store, self._key, self._size = store, key, 0
        self._records: list[Record] = []
        self._writer: Writer | None = None

    def add(self, records: list[Record]) -> None:
        self._records += records
        self._size += sum(map(len, records)) + _WORD.size * len(records)
        if self._size > _PACKED_BYTES:
            self._writer = self._writer or Writer(self._store._directory, *self._store._file_of(self._key))
            self._writer.add(self._records)
            self._records = []

    def publish(self, files: bytes) -> None:
        if self._writer:
            self._writer.publish(files)
        else:
            self._store._pack(self._key, files, self._records)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def parts_in(entry: memoryview) -> list[bytes]:
    """Each part is a 4-byte size, followed by that many bytes."""
    parts, start = [], 0
    while (first := start + _WORD.size) <= len(entry):
        start = first + _WORD.unpack_from(entry, start)[0]
        parts.append(bytes(entry[first:start]))
    return parts


def _lone_record(start: int, stop: int) -> tuple[int, int]:
    """The sizes that follow the key in an entry that lists no file and has one record."""
    return 0, stop - start - _TWO_WORDS.size


def _table_in(found: Found) -> np.ndarray | None:
    """The records as the rows of a view, which saves copying them, if each entry has just one and all are alike."""
    start, stop, first = found.starts[0], found.stops[0], found.starts[0] + _TWO_WORDS.size
    if not found.row_bytes or first > stop or found.starts != list(range(start, len(found.data), found.row_bytes)):
        return None
    table = np.asarray(found.data).reshape(-1, found.row_bytes)
    words = _TWO_WORDS.pack(*_lone_record(start, stop))
    return table[:, first:stop] if table[:, start:first].tobytes() == words * len(table) else None
