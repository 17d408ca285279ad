"""Reads a source's folder in version 1 or 2 of the cache's format, for `adopt`.

Their entries are laid out much as today's are. But in the place of the opened files, they name what drew random
numbers, and the frames of their large entries have a CRC-32.
"""

import contextlib
import functools
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from genloader.caching.entry_files import Framing, Unusable, key_in_file, read_entry
from genloader.caching.item_key import ItemKey
from genloader.caching.packs import Packs
from genloader.caching.records import Record
from genloader.caching.store import CHECKSUM, HEAD, parts_in

_FILE_FORMAT = b"genloader cache 1\n"  # which the large entries of version 2 have too
_FRAMING = Framing(struct.Struct("<QI"), lambda content: zlib.crc32(content, 1))
_DIGEST_BYTES, _PACKED_DIGEST_BYTES = 32, 16


class OldEntry(NamedTuple):
    key: ItemKey  # A packed entry has only the start of the item's digest.
    drawn_by: str  # the name of the step that drew random numbers, or empty
    runs: Callable[[], Iterator[list[Record]]]


class OldFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if not self.path.is_dir():
            raise FileNotFoundError(f"There is no folder {self.path} to adopt.")
        if inner := sorted([*self.path.glob("v[12]/*-*/"), *self.path.glob("*-*/")]):
            raise ValueError(f"adopt takes the folder of one source, such as {inner[0]}; got {self.path}.")
        if re.fullmatch(r"v(?![12]$)\d+", self.path.resolve().parent.name):
            raise ValueError(f"adopt reads formats 1 and 2, but {self.path} is of a later one.")
        self._packs = Packs(os.path.join(self.path, ""))
        self._packs.refresh()

    def entry_for(self, key: ItemKey) -> OldEntry | None:
        """The item's entry, if the files that it names are unchanged."""
        digest, stamps = key
        name = digest[:_PACKED_DIGEST_BYTES].hex()
        for entry in self._packed(int.from_bytes(digest[:8], "little")), _in_file(self.path / name[:2] / name[2:]):
            if entry and digest.startswith(entry.key[0]) and entry.key[1] == stamps:
                return entry
        return None

    def entries(self) -> Iterator[OldEntry]:
        """All that are whole, also those of items that the source does not list just now."""
        yield from filter(None, map(self._packed, self._packs.tags()))
        yield from filter(None, map(_in_file, self.path.glob("??/" + "?" * 30)))

    def _packed(self, tag: int) -> OldEntry | None:
        if not (found := self._packs.read([tag], float("inf"))):
            return None
        entry = found.data[found.starts[0] : found.stops[0]]
        body, checksum = entry[: -CHECKSUM.size], bytes(entry[-CHECKSUM.size :])
        if len(body) < HEAD.size or CHECKSUM.pack(xxh3_64_intdigest(body)) != checksum:
            return None
        stamps, drawn_by, *records = parts_in(body[HEAD.size - 4 :])
        return OldEntry((HEAD.unpack_from(body)[0], stamps), drawn_by.decode(), lambda: iter([list(records)]))


def _in_file(path: Path) -> OldEntry | None:
    with contextlib.suppress(Unusable):
        header, drawn_by = key_in_file(os.fspath(path), _FRAMING)
        if header.startswith(_FILE_FORMAT):
            item = header[len(_FILE_FORMAT) + _DIGEST_BYTES :]  # The source's key comes first.
            key = item[:_DIGEST_BYTES], item[_DIGEST_BYTES:]
            return OldEntry(key, drawn_by.decode(), functools.partial(_runs_in, path, header))
    return None


def _runs_in(path: Path, header: bytes) -> Iterator[list[Record]]:
    return read_entry(os.fspath(path), header, _FRAMING)[1]
