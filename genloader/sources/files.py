"""What every reader does with a file: name it in an error or a warning, and read its lines."""

import gzip
import io
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

from genloader.errors import GenloaderWarning, brief

MAX_LINE_CHARACTERS = 2**28  # human chromosome 1 fits on one line

_PIECE_CHARACTERS = 2**20


def full_path(path: str | Path) -> Path:
    """A path that still means the same in a worker, or after a change of directory."""
    return Path(path).expanduser().absolute()


def bad_file(path: Path, cause: str, line: int | None = None) -> ValueError:
    return ValueError(f"{brief(path)}{f', line {line}' if line else ''}: {cause}.")


def warn_of(path: Path, cause: str, line: int | None = None) -> None:
    warnings.warn(str(bad_file(path, cause, line)), GenloaderWarning, stacklevel=2)


def refuse_empty(path: Path) -> None:
    if path.stat().st_size == 0:
        raise bad_file(path, "the file is empty")


def format_suffix(path: Path) -> str:
    """The extension in lower case, with any `.gz` after it left out."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def text_lines(path: Path, encoding: str, longest: int | None = None) -> Iterator[str]:
    """The lines of a text file, which is decompressed if its name ends in `.gz`."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    number, longest = 1, longest or MAX_LINE_CHARACTERS
    piece = min(_PIECE_CHARACTERS, longest + 1)
    try:
        # Bytes that do not decode become marks, so that the error can say which line holds them.
        with io.TextIOWrapper(opener(path, "rb"), encoding, errors="replace") as text:
            while line := text.readline(piece):
                if len(line) == piece:
                    line = _whole_line(path, number, line, text, longest)
                if "\N{REPLACEMENT CHARACTER}" in line or "\0" in line:
                    cause = f"this is not {encoding.removesuffix('-sig')} text. Save the file as UTF-8, or pass"
                    raise bad_file(path, f"{cause} its encoding, such as encoding='cp1252' or 'utf-16'", number)
                yield line.removeprefix("\N{BYTE ORDER MARK}")
                number += 1
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise bad_file(path, f"the gzip data is truncated or damaged ({error})", number) from None
    except UnicodeError as error:
        raise bad_file(path, f"this is not {encoding} text ({error})", number) from None


def _whole_line(path: Path, number: int, start: str, text: io.TextIOWrapper, longest: int) -> str:
    """Gathers a long line in pieces, to refuse it before it is joined."""
    pieces, length, is_ascii = [start], len(start), start.isascii()
    # One other character can make Python take four bytes for each.
    while length <= (limit := longest if is_ascii else longest // 4):
        if pieces[-1].endswith("\n") or not (piece := text.readline(_PIECE_CHARACTERS)):
            return "".join(pieces)
        pieces.append(piece)
        length, is_ascii = length + len(piece), is_ascii and piece.isascii()
    raise bad_file(path, f"the line is over the limit of {limit:,} characters", number)
