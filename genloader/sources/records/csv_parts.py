"""A CSV file that may be behind a URL, and how several processes share the work of indexing it.

Python parses under 10 MB of CSV a second, and threads cannot share that work. So this process only cuts a large file
into *parts* of whole rows, and the workers of a loader parse the parts.
"""

import contextlib
import copy
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from genloader.loading.batches import Batches
from genloader.pipeline.source import Source
from genloader.sources.files import Location, bad_file
from genloader.sources.records.index import Found
from genloader.sources.tables.cells import column_key
from genloader.sources.tables.rows import NumberedLines, Row, lines_of_whole_rows
from genloader.sources.tables.table import Table
from genloader.spec.field import Field

PART_CHARACTERS = 2**20


class Part(NamedTuple):
    """Lines of a file that hold whole rows."""

    first_line: int
    text: str
    is_quoted: bool
    is_last: bool


class FileTable(Table):
    """A table that must have a header. A row of the wrong width is passed on, to fail on its own.

    Args:
        path: The file, for messages.
        read_runs: Reads the file from its start, and gives many lines at a time.
        encoding: The encoding of the file.
        quotes: Whether quotation marks enclose cells. If it is None, the file tells.
        names: Some of the columns, by which the header is found.
    """

    _first_line = 1

    def __init__(
        self,
        path: Location,
        read_runs: Callable[[], Iterator[list[str]]],
        encoding: str,
        quotes: bool | None,
        names: list[str],
    ) -> None:
        self._read_runs, keys = read_runs, set(map(column_key, names))
        super().__init__(path, encoding, lambda cells: keys <= set(map(column_key, cells)), quotes)  # type: ignore[arg-type]
        if not self.header_line:
            raise bad_file(path, "a header must come first, with a name for each column")
        if not names and (doubt := self.doubt_about_header()):
            raise self.bad_header(f"{doubt}. Give the file a header, or name the columns that you want with columns=")

    def parts(self) -> Iterator[Part]:
        """The whole file. The last part is never short, as the rows before a possible total must be seen with it."""
        first_line, whole, rest = 1, list[str](), list[str]()  # A part waits in `whole` until the next one is full.
        characters, wanted, is_quoted = 0, PART_CHARACTERS, False
        try:
            for run in self._read_runs():
                text = "\n".join(run)
                rest += run
                characters += len(text) + 1
                is_quoted = is_quoted or ('"' in text and self._on_meeting_quotes())
                if characters < wanted:
                    continue
                count = lines_of_whole_rows(rest, self.separator) if is_quoted else len(rest)
                if not count:  # A very long cell is not parsed again after every run.
                    wanted *= 2
                    continue
                if whole:
                    yield Part(first_line, "\n".join(whole), is_quoted, is_last=False)
                first_line, whole, rest = first_line + len(whole), rest[:count], rest[count:]
                characters, wanted = 0, PART_CHARACTERS
        except ValueError:  # The rows before the damage are good.
            yield Part(first_line, "\n".join(whole + rest), is_quoted, is_last=False)
            raise
        yield Part(first_line, "\n".join(whole + rest), is_quoted, is_last=True)

    def of_part(self, part: Part) -> "FileTable":
        """A table with this one's layout and the part's rows, which never opens the file."""
        table = copy.copy(self)
        table._read_runs, table._first_line = [part.text.split("\n")].__iter__, part.first_line
        table._is_quoted, table._reaches_the_end = part.is_quoted, part.is_last
        return table

    def _lines(self) -> NumberedLines:
        return enumerate(itertools.chain.from_iterable(self._read_runs()), self._first_line)

    def _fit_to_width(self, row: Row) -> None:
        with contextlib.suppress(ValueError):
            super()._fit_to_width(row)


def scan_in_workers(table: FileTable, scan: Callable[[Table], Iterator[Found]], workers: int) -> Iterator[Found]:
    """What `scan(table)` gives, in the same order and with the same errors."""
    stopped: list[BaseException] = []

    def parts() -> Iterator[Part]:
        try:
            yield from table.parts()
        except (Exception, KeyboardInterrupt) as error:  # It is raised after the parts before it, and as it is.
            stopped.append(error)

    source = _ScannedParts(parts, table.of_part(Part(1, "", False, False)), scan)
    with Batches(source, None, shuffle=False, workers=workers) as results:
        for result in results:
            found, damage = pickle.loads(result.tobytes())
            yield from found
            if damage:
                raise damage
    if stopped:
        raise stopped[0]


class _ScannedParts(Source):
    """A sample is the pickle of a part's records, and of the error that has ended the part, if there is one."""

    signature = Field((None,), "uint8")
    _parent_only = ("_parts",)

    def __init__(self, parts: Callable[[], Iterator[Part]], layout: FileTable, scan: Callable[..., Any]) -> None:
        self._parts, self._layout, self._scan = parts, layout, scan

    def items(self) -> Iterator[Part]:
        return self._parts()

    def sample(self, item: Part, rng: np.random.Generator) -> np.ndarray:
        found, damage = list[Found](), None
        try:
            for some in self._scan(self._layout.of_part(item)):
                found.append(some)  # What comes before an error must be kept.
        except ValueError as error:
            damage = error
        return np.frombuffer(pickle.dumps((found, damage)), np.uint8)
