"""Text files with a record on each line.

A line ends at LF or CRLF. A CR on its own is part of its line, except in a file whose start has CRs and no LF, as the
first Macs wrote. When a file is streamed it is cut into ranges of bytes, and a line belongs to the one where it starts.
"""

import codecs
import contextlib
import functools
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from genloader.errors import brief
from genloader.pipeline.failures import Failed
from genloader.sources import text
from genloader.sources.files import bad_file, compression_of, decompressed
from genloader.sources.records.blocks import BadRecord
from genloader.sources.records.index import Found, Spans, Unpacked
from genloader.sources.records.items import Record
from genloader.sources.records.pieces import REQUEST_BYTES, Paths, Piece
from genloader.sources.records.source import RecordSource
from genloader.sources.text import BadLine, GoodLines
from genloader.spec.field import Field

MAX_LINE_CHARACTERS = 2**26

# These four decide the items, and so users' shuffles, splits and states. Pieces are small, as a shuffle holds 32.
LEAST_PIECE_BYTES = 2**16
USUAL_PIECE_BYTES = 2**19
_FEW_PIECES = 2**7  # Pieces shrink if there would be fewer, so that all workers have some.
_MANY_PIECES = 2**16  # Pieces grow if there would be more, so that their list stays small.

_OVERHANG_BYTES = 2**14  # read at a time in search of a line's end
_LINE_ENDING, _LINE_FEED = re.compile(rb"[\r\n]"), re.compile(rb"\n")
_HEAD_BYTES = 2**16  # They show how a file's lines end.
_SCANNED_BYTES = 2**20
_LF = ord("\n")

# To number a bad line, the lines before its piece are counted: so many bytes at a time, and up to these limits.
_COUNTED_BYTES = 2**22
_MOST_COUNTED_BYTES = 2**32
_MOST_COUNTED_REMOTE_BYTES = 2**28


class LineSource(RecordSource):
    """The base of the sources that have a record on each line. A record's place is the number of its line."""

    _keeps_blank_lines = True

    def __init__(
        self, paths: Paths, encoding: str, stream: bool | None, storage_options: Mapping[str, Any] | None
    ) -> None:
        self.encoding = text.checked_encoding(encoding)
        super().__init__(paths, stream, storage_options)

    def _ends_at_cr(self, file: Piece) -> bool:
        known = _known_endings(file.whole_file(), self.encoding)
        if not known:
            known.append(self._starts_as_on_a_mac(file))
        return known[0]

    def _starts_as_on_a_mac(self, file: Piece) -> bool:
        start = ""
        with (
            contextlib.suppress(_Enough),
            self._open(file, _HEAD_BYTES) as opened,
            decompressed(file.path, opened, compression_of(file.path)) as stream,
        ):
            head = b""
            while "\n" not in start and len(head) < _HEAD_BYTES and (more := stream.read1(_HEAD_BYTES - len(head))):
                head += more
                with contextlib.suppress(UnicodeError):  # Such a file is refused when its lines are read.
                    start = head.decode(self.encoding, "ignore")
            raise _Enough
        return "\n" not in start and "\r" in start[:-1]

    # Records

    def _recipe(self) -> str:
        return f"lines {self.encoding} {self._keeps_blank_lines}"

    def _is_in_place(self, file: Piece) -> bool:
        return super()._is_in_place(file) and _can_be_cut(self.encoding)

    def _scan(self, file: Piece) -> Iterator[Found]:
        if self._is_in_place(file) and not self._ends_at_cr(file):
            yield from self._spans(file)
            return
        encoding = self._stored_encoding
        for found in self._lines(file):
            if isinstance(found, Failed):
                yield found
                continue
            numbered = enumerate(found.lines, found.first)
            if kept := [(number, line) for number, line in numbered if self._keeps_blank_lines or line.strip()]:
                # A last CR is taken for part of a CRLF when the record is read, so a line's own needs another.
                yield Unpacked(
                    [(line + "\r" * line.endswith("\r")).encode(encoding) for _, line in kept],
                    [number for number, _ in kept],
                )

    @property
    def _stored_encoding(self) -> str:
        """The encoding of the records in an index, whether they are unpacked or not."""
        return self.encoding if _can_be_cut(self.encoding) else "utf-8"

    def _spans(self, file: Piece) -> Iterator[Found]:
        """The lines of a file, each with its CR if it ends in CRLF."""
        start, number = 0, 1  # the first byte and the number of the line that has begun
        position = 0  # the first byte of the chunk
        with self._open(file) as opened, self._open(file) as other:

            def is_blank(start: int, size: int) -> bool:
                other.seek(start)
                line = other.read(min(size, MAX_LINE_CHARACTERS)).decode(self.encoding, "replace")
                return not line.removeprefix("\N{BYTE ORDER MARK}").strip()

            while start < (file.size or 0):
                chunk = np.frombuffer(opened.read(_SCANNED_BYTES), np.uint8)
                ends = np.flatnonzero(chunk == _LF) + position if len(chunk) else np.array([position])
                if len(ends):
                    starts = np.concatenate([[start], ends[:-1] + 1])
                    spans = Spans(starts, ends - starts, np.arange(number, number + len(ends)))
                    is_kept = np.ones(len(ends), bool)
                    if not self._keeps_blank_lines:
                        # Nearly every line starts with a visible character. Only the others need a closer look.
                        first = chunk[np.maximum(starts - position, 0)] if len(chunk) else np.zeros(1)
                        for at in np.flatnonzero((first <= 32) | (first > 126) | (starts < position)).tolist():
                            is_kept[at] = not is_blank(int(starts[at]), int(spans.sizes[at]))
                    elif not len(chunk) and spans.sizes[0] == len(codecs.BOM_UTF8):
                        other.seek(start)
                        is_kept[0] = other.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8
                    yield from self._within_limit(file, Spans(*(column[is_kept] for column in spans)))
                    start, number = int(ends[-1]) + 1, number + len(ends)
                position += len(chunk)

    def _within_limit(self, file: Piece, spans: Spans) -> Iterator[Found]:
        """A line that is too long is a bad record, which is never loaded."""
        start = 0
        for at in np.flatnonzero(spans.sizes > MAX_LINE_CHARACTERS).tolist():
            yield Spans(*(column[start:at] for column in spans))
            cause = f"the line is over the limit of {MAX_LINE_CHARACTERS:,} bytes"
            yield Failed(self._bad_record(file, int(spans.places[at]), cause))
            start = at + 1
        yield Spans(*(column[start:] for column in spans))

    def _texts(self, records: list[bytes]) -> list[str]:
        lines = text.decode_whole_lines([record.removesuffix(b"\r") for record in records], self._stored_encoding)
        if isinstance(lines, BadLine):
            raise BadRecord(lines.cause)
        return lines

    def _bad_record(self, file: Piece, place: int, cause: str) -> ValueError:
        return bad_file(file.path, cause, place)

    # Pieces

    def _pieces(self) -> list[Piece]:
        files = self._listed_files()
        if all(file.size == 0 for file in files):
            raise bad_file(files[0].path, "the file is empty" + (", as are the others" if len(files) > 1 else ""))
        total = sum(file.size or 0 for file in files)
        wanted = min(max(total // _FEW_PIECES, LEAST_PIECE_BYTES), USUAL_PIECE_BYTES)
        wanted = max(wanted, total // _MANY_PIECES)
        # With a power of two, files mostly keep their cuts, and their cache entries, when others are added.
        piece_bytes = 2 ** (wanted.bit_length() - 1)
        return [piece for file in files for piece in self._cut(file, piece_bytes)]

    def _cut(self, file: Piece, piece_bytes: int) -> list[Piece]:
        if file.size is None or not file.is_seekable or compression_of(file.path) or not _can_be_cut(self.encoding):
            return [file]
        count = -(-file.size // piece_bytes)
        return [file._replace(start=at * file.size // count, stop=(at + 1) * file.size // count) for at in range(count)]

    def _lines(self, piece: Piece) -> Iterator[GoodLines | Failed]:
        """The lines of a piece, numbered from 1 within it."""
        request_bytes = min(REQUEST_BYTES, (piece.stop or REQUEST_BYTES) - piece.start + 2 * _OVERHANG_BYTES)
        compression, ends_at_cr = compression_of(piece.path), self._ends_at_cr(piece)
        with self._open(piece, request_bytes) as file, decompressed(piece.path, file, compression) as stream:
            chunks = (
                text.chunks_of(stream)
                if piece.stop is None
                else _whole_lines(file, piece.start, piece.stop, ends_at_cr)
            )
            for found in text.decode_lines(chunks, self.encoding, MAX_LINE_CHARACTERS, ends_at_cr):
                yield Failed(self._bad_line(piece, *found)) if isinstance(found, BadLine) else found

    def _bad_line(self, piece: Piece, number: int, cause: str) -> ValueError:
        """The error for the line that has this number within the piece. It gives the number within the file."""
        if piece.start > (_MOST_COUNTED_REMOTE_BYTES if isinstance(piece.path, str) else _MOST_COUNTED_BYTES):
            return ValueError(
                f"{brief(piece.path)}, line {number} of those that start from byte {piece.start}: {cause}."
            )
        return bad_file(piece.path, cause, self._lines_before(piece) + number)

    def _lines_before(self, piece: Piece) -> int:
        counts = _known_counts(piece.whole_file())
        if piece.start not in counts:
            start = max(offset for offset in list(counts) if offset < piece.start)  # Other threads may add to it.
            with self._open(piece) as file:
                while start < piece.start:
                    stop = min(start + _COUNTED_BYTES, piece.start)
                    counts[stop] = counts[start] + _count_line_starts(file, start, stop, self._ends_at_cr(piece))
                    start = stop
        return counts[piece.start]


class TextLines(LineSource):
    """Each line of some text files, as a string without its ending. Blank lines are samples too.

    Args:
        paths: A path, a glob, a range such as `"part-{000..099}.txt.gz"`, an fsspec URL, or a list of those.
        encoding: The encoding of the files.
        stream: Whether to read the files in pieces, with no index. By default only URLs are read so.
        storage_options: What fsspec needs to reach the URLs, such as credentials.
    """

    signature = Field((), "string")

    def __init__(
        self,
        paths: Paths,
        *,
        encoding: str = "utf-8",
        stream: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(paths, encoding, stream, storage_options)

    def _decode(self, records: list[bytes], items: Sequence[Record]) -> list:
        return [self._texts(records)]

    def _blocks(self, piece: Piece) -> Iterator[list | Failed]:
        for found in self._lines(piece):
            yield found if isinstance(found, Failed) else [found.lines]


class _Enough(Exception):
    """Leaves a compressed file before its end, without the check that nothing follows."""


@functools.lru_cache(4096)
def _known_endings(file: Piece, encoding: str) -> list[bool]:
    """A place to remember whether a file's lines end at CR, so that a process looks only once."""
    return []


@functools.lru_cache(256)
def _known_counts(file: Piece) -> dict[int, int]:
    """Maps offsets in a file to the number of lines that start before them, so that a process counts only once."""
    return {0: 0}


def _count_line_starts(file: io.BufferedReader, start: int, stop: int, ends_at_cr: bool) -> int:
    """How many lines start in a range of bytes. One does so at byte 0, and one after each line ending."""
    first = max(0, start - 1)
    file.seek(first)
    data = file.read(stop - first)
    endings = data.count(b"\n", 0, -1)
    if ends_at_cr:
        endings += data.count(b"\r", 0, -1) - data.count(b"\r\n")
    return endings + 1 if start == 0 else endings


def _whole_lines(file: io.BufferedReader, start: int, stop: int, ends_at_cr: bool) -> Iterator[bytes]:
    """The bytes of the lines that start in a range. The last of them may end far beyond it."""
    if start:
        file.seek(start - 1)
        for _ in _rest_of_line(file, ends_at_cr):  # That line belongs to an earlier piece.
            if file.tell() >= stop:
                return
    while data := file.read(min(text.CHUNK_BYTES, stop - 1 - file.tell())):
        yield data
    yield from _rest_of_line(file, ends_at_cr)


def _rest_of_line(file: io.BufferedReader, ends_at_cr: bool) -> Iterator[bytes]:
    """The bytes up to and with the next line ending. The file is left just after them."""
    while data := file.read(_OVERHANG_BYTES):
        if ending := (_LINE_ENDING if ends_at_cr else _LINE_FEED).search(data):
            if ending.end() == len(data):  # A line feed may follow a carriage return.
                data += file.read(1)
            length = ending.start() + (2 if data.startswith(b"\r\n", ending.start()) else 1)
            file.seek(length - len(data), io.SEEK_CUR)
            yield data[:length]
            return
        yield data


@functools.cache
def _can_be_cut(encoding: str) -> bool:
    """Whether a line can be found and decoded without the bytes that come before it."""
    has_state = codecs.lookup(encoding).name.startswith(("iso2022", "hz", "utf-7"))
    return not has_state and "\r\n".encode(encoding).removeprefix(codecs.BOM_UTF8) == b"\r\n"
