"""Sequences of letters, from FASTA, FASTQ and CSV files."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from genloader.arguments import flag
from genloader.errors import brief
from genloader.pipeline.source import Source
from genloader.sources.files import bad_file, format_suffix, full_path
from genloader.sources.folders.fastx import records
from genloader.sources.labels import LABEL_HEADINGS, Classes, label_field
from genloader.sources.tables.table import Table, column_key
from genloader.spec.field import Field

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

    A sample is the sequence as written, in its own letter case, or `(sequence, label)`. The file may be gzipped, and
    its records wrapped. Items have `.name`, `.sequence` and `.label`, which is the label as written.

    Args:
        path: The file. It is a table if its name ends in `.csv` or `.tsv`, before any `.gz`.
        stream: Read the file as the loader goes, in bounded memory. It then has no length and cannot be split, and is
            shuffled in groups of `shuffle_buffer`.
        sequence_column: By default the column named `sequence` or `seq`.
        label_column: By default the column named `label`, `class`, `target` or `category`, if there is one.
        class_names: The classes in the order of their labels; by default those in the file. `[]` gives no labels.
        encoding: Of the file.
        quotes: Whether quotation marks enclose a table's cells, or are plain text. By default the file tells.
    """

    class_names: list[str]
    __quotes: bool | None = None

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
        self.__quotes = None if quotes is None else flag("quotes", quotes)
        self.path, self.stream, self.encoding = full_path(path), stream, encoding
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
            self._classes = Classes(self.path, (item.label or "" for item in self._read()), class_names, other_reading)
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
            for line, title, sequence in records(self.path, self.encoding)
        )

    def _read_table(self) -> Iterator[SequenceItem]:
        headings = [column_key(self.sequence_column)] if self.sequence_column else _SEQUENCE_HEADINGS
        table = Table(
            self.path, self.encoding, lambda cells: any(column_key(cell) in headings for cell in cells), self.__quotes
        )
        sequence = _column(table, self.sequence_column, _SEQUENCE_HEADINGS, "sequence_column")
        if sequence is None:
            cause = f"no column is named 'sequence'; {table.describe()}. Pass sequence_column="
            raise bad_file(self.path, cause, table.header_line)
        label = _column(table, self.label_column, LABEL_HEADINGS, "label_column")
        name = next((index for index, own in enumerate(table.names) if column_key(own) in _NAME_HEADINGS), None)
        for line, cells in table.rows():
            title = "" if name is None else cells[name]
            yield SequenceItem(self.path, line, title, None if label is None else cells[label], cells[sequence])
        table.check_quotes(sequence)


def _column(table: Table, given: str | None, usual: Sequence[str], argument: str) -> int | None:
    if given is not None:
        return table.position(given)
    found = [index for index, name in enumerate(table.names) if column_key(name) in usual]
    if len(found) > 1:
        names = " or ".join(brief(table.names[index]) for index in found)
        raise bad_file(table.path, f"the column to read could be {names}. Pass {argument}=", table.header_line)
    return found[0] if found else None
