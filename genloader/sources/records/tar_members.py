"""The members of a tar file, read in turn. `tarfile` parses the headers; nothing is extracted, and no link followed."""

import tarfile
from collections.abc import Callable, Iterator
from typing import Any

from genloader.errors import brief
from genloader.sources.records.patterns import Location, bad_location

MAX_MEMBER_BYTES = 2**30
MAX_HEADER_BYTES = 2**20

_PASSED_BYTES = 2**20
_END = bytes(tarfile.BLOCKSIZE)


class _Damage(Exception):
    pass


class _Forward:
    """What `tarfile` reads. By itself, it takes a file that is cut short at a header for one that has ended."""

    def __init__(self, stream: Any, can_seek: bool) -> None:
        self._stream, self._can_seek, self._position, self._ahead = stream, can_seek, 0, b""
        self.last = b""

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise _Damage("a member's size is negative")
        if self._can_seek:
            self._position = self._stream.seek(position)
        while left := position - self._position:
            self.take(min(left, _PASSED_BYTES))

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_HEADER_BYTES:
            raise _Damage(f"a header is over the limit of {MAX_HEADER_BYTES:,} bytes")
        self.last = self.take(size)
        return self.last

    def take(self, size: int) -> bytes:
        data, self._ahead = self._ahead + self._stream.read(size - len(self._ahead)), b""
        if len(data) < size:
            raise _Damage("it ends too soon")
        self._position += size
        return data

    def has_more(self) -> bool:
        """Whether another archive follows the zeros at this one's end. Reading on verifies a checksum too."""
        while (block := self._stream.read(len(_END))) and not block.strip(b"\0"):
            self._position += len(block)
        self._ahead = block
        return bool(block)


def members(
    path: Location, stream: Any, can_seek: bool, is_wanted: Callable[[str], bool]
) -> Iterator[tuple[str, bytes | ValueError | None]]:
    """The name of each member but folders, with its contents, or why they cannot be had, or None if not wanted."""
    file, name = _Forward(stream, can_seek), None
    try:
        while not file.tell() or file.has_more():
            archive = tarfile.TarFile(fileobj=file, encoding="utf-8")  # type: ignore[arg-type]
            while file.last != _END and (member := archive.next()):
                archive.members.clear()  # type: ignore[attr-defined]
                if not member.isdir():
                    name = member.name
                    yield name, _contents(path, file, member) if is_wanted(name) else None
            if file.last != _END:
                raise _Damage("a header is invalid")
    except (_Damage, tarfile.TarError, RecursionError, ValueError, IndexError, OverflowError) as error:
        what = f"truncated or damaged at or after {brief(name)}" if name else "truncated or damaged, or not a tar file"
        raise bad_location(path, f"it is {what} ({error})") from None


def _contents(path: Location, file: _Forward, member: tarfile.TarInfo) -> bytes | ValueError:
    if not member.isreg() or member.issparse():
        cause = "is a link, a device or a sparse file. Make the shard with tar --dereference --hard-dereference"
    elif not 0 <= member.size <= MAX_MEMBER_BYTES:
        cause = f"is over the limit of {MAX_MEMBER_BYTES:,} bytes"
    else:
        return file.take(member.size)
    return bad_location(path, f"{brief(member.name)} {cause}")
