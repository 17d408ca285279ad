"""Sequences of letters, from FASTA, FASTQ and CSV files."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from genloader.arguments import flag
from genloader.errors import brief
from genloader.extras import require
from genloader.pipeline.source import Source
from genloader.sources.files import bad_file, format_suffix, full_path
from genloader.sources.labels import label_field
from genloader.sources.tables.cells import LABEL_HEADINGS, as_text, column_key
from genloader.sources.tables.classes import Classes
from genloader.sources.tables.table import Table
from genloader.sources.text import checked_encoding, read_lines
from genloader.spec.field import Field

MAX_RECORD_CHARACTERS = 2**28  # Human chromosome 1 fits.
MAX_RECORD_LINES = 2**23  # Biopython keeps each line as an object, however short.

_SEQUENCE_HEADINGS = ("sequence", "sequences", "seq")
_NAME_HEADINGS = ("name", "id")
_NOT_A_RESIDUE = re.compile(r"[^A-Za-z*.?-]")


class SequenceItem(NamedTuple):
    """A record. It carries its sequence, as a worker cannot seek in a gzipped file."""

    path: Path
    line: int
    name: str
    label: str | None
    sequence: str

    def __repr__(self) -> str:
        return f"SequenceItem(path={str(self.path)!r}, line={self.line}, name={self.name!r})"


class Sequences(Source):
    """Sequences from a FASTA, FASTQ or CSV file, as strings, with labels if a CSV has them.

    A sample is the sequence as written, in its own letter case, or `(sequence, label)`. The file may be compressed, and
    its records wrapped. Items have `.name`, `.sequence` and `.label`, which is the label as written.

    Args:
        path: The file. It is a table if its name ends in `.csv` or `.tsv`, before any such suffix as `.gz`.
        stream: Read the file as the loader goes, in bounded memory. It then has no length and cannot be split, and is
            shuffled in groups of `shuffle_buffer`.
        sequence_column: By default the column named `sequence` or `seq`.
        label_column: By default the column named `label`, `class`, `target` or `category`, if there is one.
        class_names: The classes in the order of their labels; by default those in the file. `[]` gives no labels.
        encoding: The encoding of the file.
        quotes: Whether quotation marks enclose a table's cells, or are plain text. By default the file tells.
    """

    class_names: list[str]

    def __init__(
        self,
        path: str | Path,
        *,
        stream: bool = False,
        sequence_column: str | None = None,
        label_column: str | None = None,
        class_names: Sequence[str | int] | None = None,
        encoding: str = "utf-8",
        quotes: bool | None = None,
    ) -> None:
        self.quotes = None if quotes is None else flag("quotes", quotes)
        self.path, self.stream, self.encoding = full_path(path), stream, checked_encoding(encoding)
        self.sequence_column, self.label_column = sequence_column, label_column
        self.signature = Field((), "string")
        self._is_table = format_suffix(self.path) in (".csv", ".tsv")
        self._classes: Classes | None = None
        if not self._is_table and (sequence_column or label_column or class_names):
            raise ValueError(f"Columns and class_names are for CSV files, and {brief(self.path)} is not named as one.")
        has_labels = next(self._read()).label is not None
        if class_names and not has_labels:
            raise bad_file(self.path, "class_names is given, but no column of labels is found. Pass label_column=")
        if has_labels and (class_names is None or len(class_names)):
            other_reading = "Pass class_names=[] to leave them out, or the names if they are classes"
            labels = ((item.line, item.label or "") for item in self._read())
            self._classes = Classes(self.path, labels, class_names, other_reading)
            self.class_names = self._classes.names
            self.signature = self.signature, label_field(self.class_names)

    def _cache_facts(self) -> dict[str, Any]:
        return {"classes": self._classes and self._classes.names}

    def items(self) -> Iterable[SequenceItem]:
        return self._read() if self.stream else list(self._read())

    def sample(self, item: SequenceItem, rng: np.random.Generator) -> Any:
        if not item.sequence:
            raise bad_file(item.path, "the sequence is empty", item.line)
        if not self._is_table and (stray := _NOT_A_RESIDUE.search(item.sequence)):
            cause = f"the record holds {brief(stray[0])} at position {stray.start() + 1}, which is not a residue"
            raise bad_file(item.path, cause, item.line)
        if self._classes is None:
            return item.sequence
        return item.sequence, self._classes.index(item.label or "", item.line)

    def _read(self) -> Iterator[SequenceItem]:
        if self._is_table:
            return self._read_table()
        return (
            SequenceItem(self.path, line, title, None, sequence)
            for line, title, sequence in _read_records(self.path, self.encoding)
        )

    def _read_table(self) -> Iterator[SequenceItem]:
        headings = [column_key(self.sequence_column)] if self.sequence_column else _SEQUENCE_HEADINGS
        table = Table(
            self.path, self.encoding, lambda cells: any(column_key(cell) in headings for cell in cells), self.quotes
        )
        sequence = _find_column(table, self.sequence_column, _SEQUENCE_HEADINGS, "sequence_column")
        if sequence is None:
            cause = f"no column is named 'sequence'; {table.describe()}. Pass sequence_column="
            raise bad_file(self.path, cause, table.header_line)
        label = _find_column(table, self.label_column, LABEL_HEADINGS, "label_column")
        name = next((index for index, own in enumerate(table.names) if column_key(own) in _NAME_HEADINGS), None)
        for line, cells in table.rows():
            title = "" if name is None else as_text(cells[name])
            yield SequenceItem(
                self.path, line, title, None if label is None else str(cells[label]), as_text(cells[sequence])
            )
        table.check_quotes(sequence)


def _find_column(table: Table, given: str | None, usual: Sequence[str], argument: str) -> int | None:
    """The position of the column with the given name, or else of the one with a usual name, if there is one."""
    if given is not None:
        return table.position(given)
    found = [index for index, name in enumerate(table.names) if column_key(name) in usual]
    if len(found) > 1:
        names = " or ".join(brief(table.names[index]) for index in found)
        raise bad_file(table.path, f"the column to read could be {names}. Pass {argument}=", table.header_line)
    return found[0] if found else None


class _RecordLines:
    """A FASTA or FASTQ file for Biopython to parse, which adds line numbers and a limit on a record's size.

    Blank lines and comments above the first record are left out.
    """

    def __init__(self, path: Path, encoding: str) -> None:
        self.path = path
        self.number = 0
        self._characters = 0
        lines = enumerate(read_lines(path, encoding), 1)
        lines_of_records = itertools.dropwhile(lambda line: line[1].lstrip()[:1] in ("", ";", "#"), lines)
        self.record_line, self.first = next(lines_of_records, (0, ""))
        self._lines = itertools.chain([(self.record_line, self.first)], lines_of_records)

    def start_record(self) -> None:
        """Call it after each record. Both parsers have by then read the first line of the next one."""
        self.record_line, self._characters = self.number, 0

    def __iter__(self) -> "_RecordLines":
        return self

    def __next__(self) -> str:
        self.number, line = next(self._lines)
        self._characters += len(line) + 1
        if self._characters > MAX_RECORD_CHARACTERS or self.number - self.record_line > MAX_RECORD_LINES:
            cause = (
                f"the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters or {MAX_RECORD_LINES:,} lines"
            )
            raise bad_file(self.path, cause, self.record_line)
        return line + "\n"

    def read(self, size: int) -> str:
        return ""  # Biopython calls read(0) to tell text from bytes

    def readline(self) -> str:
        return next(self, "")


def _read_records(path: Path, encoding: str) -> Iterator[tuple[int, str, str]]:
    """The line, title and sequence of each record. The first character tells FASTA from FASTQ."""
    lines = _RecordLines(path, encoding)
    if lines.first.startswith(">"):
        parser = require("Bio.SeqIO.FastaIO", "sequences").SimpleFastaParser
    elif lines.first.startswith("@"):
        parser = require("Bio.SeqIO.QualityIO", "sequences").FastqGeneralIterator
    elif lines.first:
        cause = f"FASTA starts with '>' and FASTQ with '@', but this is {brief(lines.first.strip()[:60])}"
        raise bad_file(path, f"{cause}. A table's name must end in .csv or .tsv", lines.record_line)
    else:
        raise bad_file(path, "the file is empty")
    try:
        for title, sequence, *_ in parser(lines):
            yield lines.record_line, title, sequence
            lines.start_record()
    except ValueError as error:
        if str(error).startswith(brief(path)):  # It comes from the lines, and names its place already.
            raise
        reason = str(error).rstrip(".")
        raise bad_file(path, f"the record is truncated or malformed ({brief(reason)})", lines.record_line) from None
