"""Turns bytes into lines. Every source that reads text does so here.

A line ends at LF, at CRLF and, unless the caller says otherwise, at CR. It comes without its ending or a byte order
mark. A line that does not decode, holds a NUL or is too long is a bad line. Text is read a chunk at a time, so a line
is refused before it fills the memory.
"""

import codecs
import functools
import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from genloader.arguments import require
from genloader.sources.files import Location, bad_file, compression_of, decompressed

CHUNK_BYTES = 2**17
MAX_LINE_CHARACTERS = 2**28  # Human chromosome 1 fits on one line.

_BYTE_ORDER_MARK = "\N{BYTE ORDER MARK}"

# This stands for bytes that do not decode. Unlike the replacement character, it occurs in no real text.
_UNDECODED = "\ud800"
codecs.register_error("genloader.mark", lambda error: (_UNDECODED, error.end))


class GoodLines(NamedTuple):
    """Lines that follow each other. `first` is the number of the first, from 1."""

    first: int
    lines: list[str]


class BadLine(NamedTuple):
    """The number of a line that cannot be read, and the reason."""

    number: int
    cause: str


def checked_encoding(name: Any) -> str:
    try:
        is_known = bool("\n".encode(name))
    except (LookupError, TypeError):
        is_known = False
    require(is_known, "encoding", "the name of one, such as 'utf-8' or 'cp1252'", name)
    return name


def read_lines(path: Path, encoding: str, longest: int | None = None) -> Iterator[str]:
    """The lines of a local file, which is decompressed if its name says so. A bad line raises an error."""

    def runs() -> Iterator[list[str]]:
        with open(path, "rb") as file, decompressed(path, file, compression_of(path)) as stream:
            yield from runs_of_lines(path, stream, encoding, longest)

    return itertools.chain.from_iterable(runs())


def runs_of_lines(path: Location, stream: Any, encoding: str, longest: int | None = None) -> Iterator[list[str]]:
    """The lines of a file that is open, many at a time. A bad line raises an error."""
    for found in decode_lines(chunks_of(stream), encoding, longest or MAX_LINE_CHARACTERS):
        if isinstance(found, BadLine):
            raise bad_file(path, found.cause, found.number)
        yield found.lines


def chunks_of(stream: Any) -> Iterator[bytes]:
    return iter(functools.partial(stream.read1, CHUNK_BYTES), b"")


def decode_lines(
    chunks: Iterable[bytes], encoding: str, longest: int, ends_at_cr: bool = True
) -> Iterator[GoodLines | BadLine]:
    """The lines in the chunks, many at a time. After a bad line it goes on with the next one."""
    number = 1  # of the line that has begun but not ended
    parts, length = [""], 0  # of that line
    try:
        for text in _decode(chunks, encoding, ends_at_cr):
            start, ending, rest = text.partition("\n")
            if length <= longest:
                parts.append(start)
                length += len(start)
                if length > longest:
                    yield BadLine(number, f"the line is over the limit of {longest:,} characters")
            if not ending:
                continue
            if length > longest:
                number, text = number + 1, rest
            else:
                text = "".join([*parts, ending, rest])
            *lines, unended = text.split("\n")
            yield from _sort_out(number, lines, text, encoding)
            number, parts, length = number + len(lines), [unended], len(unended)
    except UnicodeError as error:  # The decoder cannot begin, as with UTF-16 that lacks its byte order mark.
        yield BadLine(number, f"this is not {encoding} text ({error})")
        return
    if length <= longest and (last := "".join(parts)).removeprefix(_BYTE_ORDER_MARK):
        yield from _sort_out(number, [last], last, encoding)


def _decode(chunks: Iterable[bytes], encoding: str, ends_at_cr: bool) -> Iterator[str]:
    """The text of each chunk, with every line ending as a line feed."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("genloader.mark"), ends_at_cr)
    for chunk in chunks:
        text = decoder.decode(chunk)  # It holds back a last CR, so a CRLF is never cut in two.
        yield text.replace("\r\n", "\n") if "\r" in text else text
    yield decoder.decode(b"", final=True).replace("\r", "\n")


def decode_whole_lines(lines: list[bytes], encoding: str) -> list[str] | BadLine:
    """The text of lines that are apart already and have no endings, or else the first that is bad."""
    text = b"\n".join(lines).decode(encoding, "genloader.mark")
    found = list(_sort_out(1, text.split("\n"), text, encoding))
    return next((one for one in found if isinstance(one, BadLine)), None) or found[0].lines  # type: ignore[union-attr]


def _sort_out(first: int, lines: list[str], text: str, encoding: str) -> Iterator[GoodLines | BadLine]:
    """Parts the bad lines from the good. `text` holds them all, so one search of it clears most chunks."""
    if _BYTE_ORDER_MARK in text:  # Files that were joined have one each.
        lines = [line.removeprefix(_BYTE_ORDER_MARK) for line in lines]
    start = 0
    if _UNDECODED in text or "\0" in text:
        for index, line in enumerate(lines):
            if _UNDECODED in line or "\0" in line:
                if index > start:
                    yield GoodLines(first + start, lines[start:index])
                yield BadLine(first + index, _why_not_text(line, encoding))
                start = index + 1
    if len(lines) > start:
        yield GoodLines(first + start, lines[start:])


def _why_not_text(line: str, encoding: str) -> str:
    if "\0" in line:
        return (
            f"this is not {encoding} text, as it holds a NUL. Pass its encoding, such as encoding='utf-16'. "
            "A gzipped file's name must end in .gz"
        )
    return f"this is not {encoding} text. Pass its encoding, such as encoding='cp1252' or 'utf-16'"
