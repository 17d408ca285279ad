"""Tar files in WebDataset's convention: neighbours whose names agree up to the first dot are one sample.

`tarfile` parses the headers. Nothing is extracted, and no link is followed.
"""

import contextlib
import io
import itertools
import json
import re
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from genloader.errors import brief
from genloader.pipeline.failures import Failed
from genloader.sources.adapters.guessed_signature import FEW_SAMPLES
from genloader.sources.columns import Columns, shaped
from genloader.sources.files import (
    ACCESS_ERRORS,
    GZIP_START,
    LocatedBytes,
    Location,
    MemoryFile,
    bad_file,
    compression_of,
    decompressed,
)
from genloader.sources.folders.audio import AUDIO_SUFFIXES, rate_of
from genloader.sources.records.index import Found, Unpacked
from genloader.sources.records.items import Record, RecordFile
from genloader.sources.records.pieces import Paths, Piece, open_local
from genloader.sources.records.source import RecordSource
from genloader.spec.field import Field
from genloader.spec.signature import Slot

KEY = "__key__"
MAX_SAMPLE_MEMBERS = 4096
MAX_MEMBER_BYTES = 2**30
MAX_HEADER_BYTES = 2**20

_SKIPPED_BYTES = 2**20  # read at a time, to pass over a member in a stream
_END_MARK = bytes(tarfile.BLOCKSIZE)

# Hidden files, and what lies under a name such as __meta__ or __MACOSX, belong to no sample.
_NAME = re.compile(r"(?!__(?:[^/]*__|MACOSX)(?:/|$))((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_INTEGER = re.compile(rb"(?:\xef\xbb\xbf)?\s*([-+]?\d{1,18})\s*")

_FIRST_DOT = "A sample's name ends at the first dot, so cat.7.jpg would have to be cat_7.jpg"

Group = dict[str, Any]  # a sample's members by extension


class _Span(NamedTuple):
    """Where a member's contents lie in a shard."""

    start: int
    size: int


class TarShards(RecordSource):
    """The samples of WebDataset shards.

    By default a sample is a dict by the first sample's extensions, in lower case, with its name as `"__key__"`. `cls`
    is an integer, and the rest are bytes, for `DecodeImage`, `DecodeAudio` or a function of yours.

    Args:
        paths: A path, a glob, a range such as `"train-{000..099}.tar"`, an fsspec URL, or a list of those.
        columns: The parts of the sample, such as `["jpg", "cls"]`. A part is an extension, `"__key__"`, or a dict of
            those. `"jpg;png"` takes the first of them that a sample has.
        stream: Whether to read each shard from its start, with no index. By default only URLs are read so.
        storage_options: What fsspec needs to reach the URLs, such as credentials.
    """

    def __init__(
        self,
        paths: Paths,
        columns: Columns | None = None,
        *,
        stream: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(paths, stream, storage_options)
        self.columns = columns
        self._choices: list[list[str]] = []  # for each field, the extensions that may fill it
        groups = (group for file in self._whole_files() for group in self._groups(file, None))
        with contextlib.closing(groups):
            seen = list(itertools.islice(groups, 1))
            if not seen:
                raise ValueError(f"{brief(self.paths[0])} has no sample, whose files are named like 7.jpg and 7.cls.")

            def single(name: str) -> Field:
                return self._field(name.lower().split(";"), seen, groups)

            if columns is None:
                self.signature = {name: single(name) for name in [*list(seen[0])[1:], KEY]}
            else:
                self.signature = shaped(columns, single, _refuse_vector)

    def sample(self, item: Record, rng: np.random.Generator) -> Any:
        # A class that writes `sample` and not `sample_many` is read singly. Blocks of large files would gain nothing.
        return super().sample(item, rng)

    @property
    def _wanted(self) -> set[str]:
        return set(itertools.chain(*self._choices))

    def _samples_in(self, piece: Piece) -> Iterator[Any]:
        for group in self._groups(piece, self._wanted):
            try:
                sample = Slot.fill(self.signature, [_value(piece, group, choices) for choices in self._choices])
            except ValueError as error:
                sample = Failed(error)
            yield sample

    def _recipe(self) -> str:
        return ascii(("tar", self._choices))

    def _compression(self, file: Piece) -> str | None:
        with self._open(file, tarfile.BLOCKSIZE) as opened:
            return _compression_of(file, opened)

    def _scan(self, file: Piece) -> Iterator[Found]:
        """A record is a line of JSON, and then the contents of the sample's members if they had to be unpacked.

        The JSON has the sample's name, whether it is in place, and each field's extension, first byte and size.
        """
        is_in_place = self._is_in_place(file)
        for row, group in enumerate(self._groups(file, self._wanted, is_in_place)):
            members, contents = [], list[bytes]()
            try:
                for choices in self._choices:
                    extension, value = _member(file, group, choices)
                    if isinstance(value, bytes):
                        contents.append(value)
                        value = _Span(sum(map(len, contents[:-1])), len(value))
                    members.append([extension, *(value if extension != KEY else (0, 0))])
            except ValueError as error:
                yield Failed(error)
            else:
                head = json.dumps([group[KEY], is_in_place, members]).encode()
                yield Unpacked([b"".join([head, b"\n", *contents])], [row])

    def _decode(self, records: list[bytes], items: Sequence[Record]) -> list:
        return list(map(list, zip(*map(self._fields_in, records, items))))

    def _fields_in(self, record: bytes, item: Record) -> list:
        piece, end = item._file.piece, record.index(b"\n")
        key, is_in_place, members = json.loads(record[:end])
        group: Group = {KEY: key}
        with open_local(piece) if is_in_place else io.BytesIO(record) as file:
            for extension, start, size in members:
                if extension != KEY:
                    file.seek(start if is_in_place else end + 1 + start)
                    place = f"member {f'{key}.{extension}'[-200:]!r}"
                    group[extension] = LocatedBytes.of(file.read(size), piece.path, place)
        return [_value(piece, group, choices) for choices in self._choices]

    def _column_names(self, file: Piece) -> list[str]:
        groups = itertools.islice(self._groups(file, set()), FEW_SAMPLES)
        return list(dict.fromkeys(name for group in groups for name in group))

    def _values(self, file: RecordFile, length: int, name: str) -> Iterator[Any]:
        for group in self._groups(file.piece, {name}):
            try:
                yield _value(file.piece, group, [name])
            except ValueError:
                yield None

    def _field(self, choices: list[str], seen: list[Group], later: Iterator[Group]) -> Field:
        """The field for one of these extensions. It adds `later` samples to those `seen` until one has it."""
        self._choices.append(choices)
        while not (found := [(one, group[one]) for group in seen for one in choices if one in group]):
            if len(seen) == FEW_SAMPLES or (group := next(later, None)) is None:
                names = brief(list({name: 0 for group in seen for name in group}))
                endings = tuple(f".{one}" for one in choices)
                hint = f" {_FIRST_DOT}." if any(name.endswith(endings) for group in seen for name in group) else ""
                raise ValueError(
                    f"The first samples of the shards have no {brief(';'.join(choices))}, only {names}.{hint}"
                )
            seen.append(group)
        (extension, data), meta = found[0], {}
        if f".{extension}".endswith(AUDIO_SUFFIXES) and isinstance(data, bytes):
            with contextlib.suppress(ImportError, ValueError):  # DecodeAudio then asks for the rate
                meta["sample_rate"] = rate_of(MemoryFile(data, extension))
        return Field((), "int64") if _is_class(choices[0]) else Field((), "string", meta=meta)

    def _groups(self, piece: Piece, wanted: set[str] | None, gives_spans: bool = False) -> Iterator[Group]:
        """The samples of a shard. Only members with a wanted extension are read, or all if `wanted` is None."""
        group: Group = {}
        try:
            for name, data in self._members(piece, wanted, gives_spans):
                if not (parts := _NAME.fullmatch(name)):
                    continue
                key, extension = parts[1], parts[2].lower()
                if key != group.get(KEY):
                    if group:
                        yield group
                    group = {KEY: key}
                if len(group) > MAX_SAMPLE_MEMBERS:
                    cause = f"the sample {brief(key)} is over the limit of {MAX_SAMPLE_MEMBERS:,} files"
                    raise bad_file(piece.path, f"{cause}. {_FIRST_DOT}")
                if extension in group:
                    data = bad_file(piece.path, f"{brief(name)} is there twice")
                if isinstance(data, bytes):
                    data = LocatedBytes.of(data, piece.path, f"member {brief(name)}")
                group[extension] = data
        except ACCESS_ERRORS:
            raise
        except ValueError:
            if wanted and group and all(not group.keys().isdisjoint(choices) for choices in self._choices):
                yield group  # The damage lies after this sample.
            raise
        if group:
            yield group

    def _members(self, piece: Piece, wanted: set[str] | None, gives_spans: bool) -> Iterator[tuple[str, Any]]:
        def is_wanted(name: str) -> bool:
            parts = _NAME.fullmatch(name)
            return parts is not None and (wanted is None or parts[2].lower() in wanted)

        with self._open(piece) as file:
            compression = _compression_of(piece, file)
            with decompressed(piece.path, file, compression) as stream:
                can_seek = piece.is_seekable and not compression
                yield from _read_members(piece.path, _TarInput(stream, can_seek), is_wanted, gives_spans)


def _compression_of(piece: Piece, file: io.BufferedReader) -> str | None:
    """Shards are often gzipped under a plain name, as the programs that read them do not mind."""
    return compression_of(piece.path) or (".gz" if file.peek(2).startswith(GZIP_START) else None)


def _member(piece: Piece, group: Group, choices: list[str]) -> tuple[str, Any]:
    """The first of these extensions that the sample has, and what it holds."""
    if (extension := next((one for one in choices if one in group), None)) is None:
        cause = f"the sample {brief(group[KEY])} has no {brief(';'.join(choices))}, only {brief(list(group)[1:])}"
        raise bad_file(piece.path, f"{cause}. A sample's files must be neighbours, as with tar --sort=name")
    if isinstance(value := group[extension], ValueError):
        raise value
    return extension, value


def _value(piece: Piece, group: Group, choices: list[str]) -> Any:
    _, value = _member(piece, group, choices)
    if not _is_class(choices[0]):
        return value
    if not (number := _INTEGER.fullmatch(value)):
        raise bad_file(piece.path, f"{value.place} must hold a whole number, but has {brief(bytes(value[:40]))}")
    return int(number[1])


def _is_class(extension: str) -> bool:
    return extension.rpartition(".")[2] == "cls"


def _refuse_vector(names: list[str]) -> Field:
    raise ValueError(f"A list inside columns makes a vector of numbers, but a shard's members are files; got {names}.")


class _Damage(Exception):
    """The file is no whole and valid tar file."""


class _TarInput:
    """The file as `tarfile` sees it. It only moves forward, and so may be a stream.

    It adds two checks. `tarfile` takes a file that is cut at a header for one that has ended, so a short read is an
    error here. And `tarfile` loads a long name or a PAX header of any size, so all that it reads for one member is
    counted against a limit, in however many calls it asks.
    """

    def __init__(self, stream: Any, can_seek: bool) -> None:
        self._stream, self._can_seek = stream, can_seek
        self._position = 0
        self._peeked = b""  # read from the stream, but not yet given out
        self.header_bytes = 0  # read by `tarfile` since the last member
        self.is_at_end_mark = False

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise _Damage("a member's size is negative")
        if self._can_seek:
            self._position = self._stream.seek(position)
        while left := position - self._position:
            self.take(min(left, _SKIPPED_BYTES))

    def read(self, size: int) -> bytes:
        """Gives `tarfile` part of a header."""
        self.header_bytes += size
        if size < 0 or self.header_bytes > MAX_HEADER_BYTES:
            raise _Damage(f"a header is over the limit of {MAX_HEADER_BYTES:,} bytes")
        data = self.take(size)
        self.is_at_end_mark = data == _END_MARK
        return data

    def take(self, size: int) -> bytes:
        """Reads exactly so many bytes, which do not count as a header."""
        data = self._peeked + self._stream.read(size - len(self._peeked))
        self._peeked = b""
        if len(data) < size:
            raise _Damage("it ends too soon")
        self._position += size
        return data

    def has_another_archive(self) -> bool:
        """Passes over the zeros at an archive's end. Reading on to the file's end also verifies a gzip checksum."""
        while (block := self._stream.read(tarfile.BLOCKSIZE)) and not block.strip(b"\0"):
            self._position += len(block)
        self._peeked = block
        return bool(block)


def _read_members(
    path: Location, file: _TarInput, is_wanted: Callable[[str], bool], gives_spans: bool
) -> Iterator[tuple[str, bytes | _Span | ValueError | None]]:
    """Yields a name and a value for each member that is no folder.

    The value is the member's contents or their span, the error that says why they cannot be had, or None if the
    member is not wanted.
    """
    name = None
    try:
        for member in _headers(file):
            if not member.isdir():
                name = member.name
                yield name, _contents(path, file, member, gives_spans) if is_wanted(name) else None
    except ACCESS_ERRORS:
        raise
    except (_Damage, tarfile.TarError, RecursionError, ValueError, IndexError, OverflowError) as error:
        what = f"truncated or damaged at or after {brief(name)}" if name else "truncated or damaged, or not a tar file"
        raise bad_file(path, f"it is {what} ({error})") from None


def _headers(file: _TarInput) -> Iterator[tarfile.TarInfo]:
    """The headers of all members, also where several archives were joined into one file."""
    while file.tell() == 0 or file.has_another_archive():
        file.header_bytes = 0
        archive = tarfile.TarFile(fileobj=file, encoding="utf-8")  # type: ignore[arg-type]
        while not file.is_at_end_mark and (member := archive.next()):
            archive.members.clear()  # type: ignore[attr-defined]  # or it would keep every header in memory
            file.header_bytes = 0
            yield member
        if not file.is_at_end_mark:
            raise _Damage("a header is invalid")


def _contents(path: Location, file: _TarInput, member: tarfile.TarInfo, gives_span: bool) -> bytes | _Span | ValueError:
    if not member.isreg() or member.issparse():
        cause = "is a link, a device or a sparse file. Make the shard with tar --dereference --hard-dereference"
    elif not 0 <= member.size <= MAX_MEMBER_BYTES:
        cause = f"is over the limit of {MAX_MEMBER_BYTES:,} bytes"
    elif gives_span:
        span = _Span(file.tell(), member.size)
        if member.size:  # Its last byte shows that the member is whole.
            file.seek(span.start + span.size - 1)
            file.take(1)
        return span
    else:
        return file.take(member.size)
    return bad_file(path, f"{brief(member.name)} {cause}")
