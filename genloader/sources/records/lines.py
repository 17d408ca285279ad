"""Text files with a record on each line, cut into ranges of bytes. A line belongs to the piece in which it starts."""

import codecs
import functools
import io
import re
from collections.abc import Iterator, Mapping
from typing import Any

from genloader.errors import brief
from genloader.pipeline.failures import Failed
from genloader.sources import text
from genloader.sources.files import bad_file, compression_of, decompressed
from genloader.sources.records.blocks import StoredRecords
from genloader.sources.records.pieces import REQUEST_BYTES, Paths, Piece
from genloader.sources.text import BadLine, GoodLines
from genloader.spec.field import Field

MAX_LINE_CHARACTERS = 2**26

# These four decide the items, and so users' shuffles, splits and states. Pieces are small, as a shuffle holds 32.
LEAST_PIECE_BYTES = 2**16
USUAL_PIECE_BYTES = 2**19
_FEW_PIECES = 2**7  # Pieces shrink if there would be fewer, so that all workers have some.
_MANY_PIECES = 2**16  # Pieces grow if there would be more, so that their list stays small.

_OVERHANG_BYTES = 2**14  # read at a time in search of a line's end
_LINE_ENDING = re.compile(rb"[\r\n]")

# To number a bad line, the lines before its piece are counted: so many bytes at a time, and up to these limits.
_COUNTED_BYTES = 2**22
_MOST_COUNTED_BYTES = 2**32
_MOST_COUNTED_REMOTE_BYTES = 2**28


class LineSource(StoredRecords):
    """The base of the sources that have a record on each line."""

    def __init__(self, paths: Paths, encoding: str, storage_options: Mapping[str, Any] | None) -> None:
        self.encoding = text.checked_encoding(encoding)
        super().__init__(paths, storage_options)

    def items(self) -> list[Piece]:
        files = self._for_each_file(lambda file: file)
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
        compression = compression_of(piece.path)
        with self._open(piece, request_bytes) as file, decompressed(piece.path, file, compression) as stream:
            chunks = text.chunks_of(stream) if piece.stop is None else _whole_lines(file, piece.start, piece.stop)
            for found in text.decode_lines(chunks, self.encoding, MAX_LINE_CHARACTERS):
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
                    counts[stop] = counts[start] + _count_line_starts(file, start, stop)
                    start = stop
        return counts[piece.start]


class TextLines(LineSource):
    """Each line of some text files, as a string without its ending. Blank lines are samples too.

    A large file is cut into many items, unless it is compressed or in UTF-16 or UTF-32.

    Args:
        paths: A path, a glob, a range such as `"part-{000..099}.txt.gz"`, an fsspec URL, or a list of those.
        encoding: The encoding of the files.
        storage_options: What fsspec needs to reach the URLs, such as credentials.
    """

    signature = Field((), "string")

    def __init__(
        self, paths: Paths, *, encoding: str = "utf-8", storage_options: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(paths, encoding, storage_options)

    def _blocks(self, piece: Piece) -> Iterator[list | Failed]:
        for found in self._lines(piece):
            yield found if isinstance(found, Failed) else [found.lines]


@functools.lru_cache(256)
def _known_counts(file: Piece) -> dict[int, int]:
    """Maps offsets in a file to the number of lines that start before them, so that a process counts only once."""
    return {0: 0}


def _count_line_starts(file: io.BufferedReader, start: int, stop: int) -> int:
    """How many lines start in a range of bytes. One does so at byte 0, and one after each line ending."""
    first = max(0, start - 1)
    file.seek(first)
    data = file.read(stop - first)
    endings = data.count(b"\n", 0, -1) + data.count(b"\r", 0, -1) - data.count(b"\r\n")
    return endings + 1 if start == 0 else endings


def _whole_lines(file: io.BufferedReader, start: int, stop: int) -> Iterator[bytes]:
    """The bytes of the lines that start in a range. The last of them may end far beyond it."""
    if start:
        file.seek(start - 1)
        for _ in _rest_of_line(file):  # That line belongs to an earlier piece.
            if file.tell() >= stop:
                return
    while data := file.read(min(text.CHUNK_BYTES, stop - 1 - file.tell())):
        yield data
    yield from _rest_of_line(file)


def _rest_of_line(file: io.BufferedReader) -> Iterator[bytes]:
    """The bytes up to and with the next line ending. The file is left just after them."""
    while data := file.read(_OVERHANG_BYTES):
        if ending := _LINE_ENDING.search(data):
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
