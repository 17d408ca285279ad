"""What every reader does with a file: name it in an error, and read its lines."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from genloader.errors import brief

MAX_LINE_CHARACTERS = 2**28  # human chromosome 1 fits on one line


def full_path(path: str | Path) -> Path:
    """A path that still means the same in a worker, or after a change of directory."""
    return Path(path).expanduser().absolute()


def bad_file(path: Path, cause: str, line: int | None = None) -> ValueError:
    return ValueError(f"{brief(path)}{f', line {line}' if line else ''}: {cause}.")


def refuse_empty(path: Path) -> None:
    if path.stat().st_size == 0:
        raise bad_file(path, "the file is empty")


def format_suffix(path: Path) -> str:
    """The extension in lower case, with any `.gz` after it left out."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def text_lines(path: Path, encoding: str) -> Iterator[str]:
    """The lines of a text file, which is decompressed if its name ends in `.gz`."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    number = 1
    try:
        # Bytes that do not decode become marks, so that the error can say which line holds them.
        with io.TextIOWrapper(opener(path, "rb"), encoding, errors="replace") as text:
            while line := text.readline(MAX_LINE_CHARACTERS + 1):
                if "\N{REPLACEMENT CHARACTER}" in line or "\0" in line:
                    cause = f"this is not {encoding.removesuffix('-sig')} text. Save the file as UTF-8, or pass"
                    raise bad_file(path, f"{cause} its encoding, such as encoding='cp1252' or 'utf-16'", number)
                if len(line) > MAX_LINE_CHARACTERS:
                    raise bad_file(path, f"the line is over the limit of {MAX_LINE_CHARACTERS:,} characters", number)
                yield line.removeprefix("\N{BYTE ORDER MARK}")
                number += 1
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise bad_file(path, f"the gzip data is truncated or damaged ({error})", number) from None
    except UnicodeError as error:
        raise bad_file(path, f"this is not {encoding} text ({error})", number) from None
