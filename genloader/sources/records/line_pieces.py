"""Cuts text files into ranges of bytes, and reads their lines. A line belongs to the piece in which it starts."""

import codecs
import contextlib
import functools
import io
import re
from collections.abc import Iterator, Mapping
from typing import Any

from genloader.arguments import require
from genloader.errors import brief
from genloader.pipeline.failures import Failed
from genloader.sources.records.compression import compression_of, decompressed
from genloader.sources.records.patterns import Paths, bad_location
from genloader.sources.records.stored import REQUEST_BYTES, Piece, StoredRecords

MAX_LINE_CHARACTERS = 2**26

# These decide the items, and so users' shuffles, splits and states.
LEAST_PIECE_BYTES, USUAL_PIECE_BYTES, _FEW_PIECES, _MANY_PIECES = 2**16, 2**19, 2**7, 2**16

_CHUNK_BYTES, _OVERHANG_BYTES, _COUNTED_BYTES = 2**17, 2**14, 2**22
_MOST_COUNTED_BYTES, _MOST_COUNTED_REMOTE_BYTES = 2**32, 2**28  # to learn a bad line's number
_ENDING = re.compile(rb"[\r\n]")
_BOM = "\N{BYTE ORDER MARK}"

# Stands for bytes that do not decode. Unlike the replacement character, it is in no real text.
_UNDECODED = "\ud800"
codecs.register_error("genloader.mark", lambda error: (_UNDECODED, error.end))

_HAS_UNDECODED = ". Pass its encoding, such as encoding='cp1252' or 'utf-16'"
_HAS_NUL = ", as it holds a NUL. Pass its encoding, such as encoding='utf-16'. A gzipped file's name must end in .gz"


class LinePieces(StoredRecords):
    """A source with a record to a line."""

    def __init__(self, paths: Paths, encoding: str, storage_options: Mapping[str, Any] | None) -> None:
        require(_is_encoding(encoding), "encoding", "the name of one, such as 'utf-8' or 'cp1252'", encoding)
        self.encoding = encoding
        super().__init__(paths, storage_options)

    def items(self) -> list[Piece]:
        files = self._each_file(lambda file: file)
        if all(file.size == 0 for file in files):
            raise bad_location(files[0].path, f"the file is empty{', as are the others' * (len(files) > 1)}")
        total = sum(file.size or 0 for file in files)
        # Small, as a shuffle holds 32 at a time. Larger only where the list of them would take much memory.
        wanted = max(min(max(LEAST_PIECE_BYTES, total // _FEW_PIECES), USUAL_PIECE_BYTES), total // _MANY_PIECES)
        # A power of two, so that files mostly keep their cuts, and their cache entries, when others are added.
        step = 1 << wanted.bit_length() - 1
        return [piece for file in files for piece in self._cut(file, step)]

    def _cut(self, file: Piece, step: int) -> list[Piece]:
        if file.size is None or not file.is_seekable or compression_of(file.path) or not _can_be_cut(self.encoding):
            return [file]
        count = -(-file.size // step)
        return [file._replace(start=at * file.size // count, stop=(at + 1) * file.size // count) for at in range(count)]

    def _lines(self, piece: Piece) -> Iterator[tuple[int, list[str]] | Failed]:
        """Runs of lines, each with the number of those before it in the piece."""
        before, open_line, length = 0, [""], 0
        for text in self._texts(piece):
            if length <= MAX_LINE_CHARACTERS:
                open_line.append(text)
                if (length := length + len(text.partition("\n")[0])) > MAX_LINE_CHARACTERS:
                    cause = f"the line is over the limit of {MAX_LINE_CHARACTERS:,} characters"
                    yield Failed(self._bad_line(piece, before, cause))
            if "\n" in text:
                if length > MAX_LINE_CHARACTERS:
                    before, open_line = before + 1, [text.partition("\n")[2]]
                *lines, rest = (text := "".join(open_line)).split("\n")
                yield from self._decoded(piece, before, lines, text)
                before, open_line, length = before + len(lines), [rest], len(rest)
        if length <= MAX_LINE_CHARACTERS and (last := "".join(open_line)).removeprefix(_BOM):
            yield from self._decoded(piece, before, [last], last)

    def _texts(self, piece: Piece) -> Iterator[str]:
        """The piece's text, a little at a time, with every ending as a line feed."""
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(self.encoding)("genloader.mark"), True)
        request_bytes = min(REQUEST_BYTES, (piece.stop or REQUEST_BYTES) - piece.start + 2 * _OVERHANG_BYTES)
        with self._open(piece, request_bytes) as file, decompressed(piece.path, file, compression_of(piece.path)) as it:
            try:
                if piece.stop is None:
                    yield from map(decoder.decode, iter(functools.partial(it.read1, _CHUNK_BYTES), b""))
                else:
                    yield from map(decoder.decode, _whole_lines(file, piece.start, piece.stop))
                yield decoder.decode(b"", True)
            except UnicodeError as error:  # as for UTF-16 that lacks its byte order mark
                raise self._bad_line(piece, 0, f"this is not {self.encoding} text ({error})") from None

    def _decoded(self, piece: Piece, before: int, lines: list[str], text: str) -> Iterator[Any]:
        if _BOM in text:  # files that were joined have one each
            lines = [line.removeprefix(_BOM) for line in lines]
        start = 0
        for at, line in enumerate(lines if _UNDECODED in text or "\0" in text else ()):
            if _UNDECODED in line or "\0" in line:
                yield from [(before + start, lines[start:at])] * (at > start)
                cause = f"this is not {self.encoding} text{_HAS_NUL if chr(0) in line else _HAS_UNDECODED}"
                yield Failed(self._bad_line(piece, before + at, cause))
                start = at + 1
        yield from [(before + start, lines[start:])] * (len(lines) > start)

    def _bad_line(self, piece: Piece, before: int, cause: str) -> ValueError:
        """`before` lines of the piece come before it. Those before the piece are counted only now."""
        if piece.start > (_MOST_COUNTED_REMOTE_BYTES if isinstance(piece.path, str) else _MOST_COUNTED_BYTES):
            place = f"line {before + 1} of those that start from byte {piece.start}"
        else:
            place = f"line {self._lines_before(piece) + before + 1}"
        return ValueError(f"{brief(piece.path)}, {place}: {cause}.")

    def _lines_before(self, piece: Piece) -> int:
        known = _known_counts(piece._replace(start=0, stop=None))
        if piece.start not in known:
            start = max(at for at in list(known) if at < piece.start)
            with self._open(piece) as file:
                while start < piece.start:
                    stop = min(start + _COUNTED_BYTES, piece.start)
                    known[stop], start = known[start] + _line_starts(file, start, stop), stop
        return known[piece.start]


@functools.lru_cache(256)
def _known_counts(file: Piece) -> dict[int, int]:
    """How many lines start before some of its bytes. With them, a process counts through a file only once."""
    return {0: 0}


def _line_starts(file: io.BufferedReader, start: int, stop: int) -> int:
    file.seek(first := max(0, start - 1))
    data = file.read(stop - first)
    return (not start) + data.count(b"\n", 0, -1) + data.count(b"\r", 0, -1) - data.count(b"\r\n")


def _whole_lines(file: io.BufferedReader, start: int, stop: int) -> Iterator[bytes]:
    """The bytes of the lines that start in a range."""
    if start:
        file.seek(start - 1)
        for _ in _rest_of_line(file):
            if file.tell() >= stop:
                return
    while data := file.read(min(_CHUNK_BYTES, stop - 1 - file.tell())):
        yield data
    yield from _rest_of_line(file)


def _rest_of_line(file: io.BufferedReader) -> Iterator[bytes]:
    while data := file.read(_OVERHANG_BYTES):
        if ending := _ENDING.search(data):
            data += file.read(1) if ending.end() == len(data) else b""
            length = ending.end() + data.startswith(b"\r\n", ending.start())
            file.seek(length - len(data), io.SEEK_CUR)
            yield data[:length]
            return
        yield data


def _is_encoding(name: Any) -> bool:
    with contextlib.suppress(LookupError, TypeError):
        return bool("\n".encode(name))
    return False


@functools.cache
def _can_be_cut(encoding: str) -> bool:
    """Whether a line can be found and decoded without what comes before it."""
    has_state = codecs.lookup(encoding).name.startswith(("iso2022", "hz", "utf-7"))
    return not has_state and "\r\n".encode(encoding).removeprefix(codecs.BOM_UTF8) == b"\r\n"
