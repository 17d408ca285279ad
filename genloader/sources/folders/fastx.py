"""The records of FASTA and FASTQ files. Biopython parses them; this adds line numbers and a limit."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from genloader.errors import brief
from genloader.extras import require
from genloader.sources.files import bad_file, text_lines

MAX_RECORD_CHARACTERS = 2**28  # human chromosome 1 fits
MAX_RECORD_LINES = 2**23  # Biopython keeps each as an object, however short


class _Lines:
    """A file as Biopython reads it, which knows its place. Blank lines and comments above the records are left out."""

    def __init__(self, path: Path, encoding: str) -> None:
        self.path = path
        self.number = 0
        self._characters = 0
        lines = enumerate(text_lines(path, encoding), 1)
        lines_of_records = itertools.dropwhile(lambda line: line[1].lstrip()[:1] in ("", ";", "#"), lines)
        self.record_line, self.first = next(lines_of_records, (0, ""))
        self._lines = itertools.chain([(self.record_line, self.first)], lines_of_records)

    def start_record(self) -> None:
        """Both parsers yield a record on reading the first line of the next."""
        self.record_line, self._characters = self.number, 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        self.number, line = next(self._lines)
        self._characters += len(line)
        if self._characters > MAX_RECORD_CHARACTERS or self.number - self.record_line > MAX_RECORD_LINES:
            cause = (
                f"the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters or {MAX_RECORD_LINES:,} lines"
            )
            raise bad_file(self.path, cause, self.record_line)
        return line or "\n"

    def read(self, size: int) -> str:
        return ""  # Biopython calls read(0) to tell text from bytes

    def readline(self) -> str:
        return next(self, "")


def records(path: Path, encoding: str) -> Iterator[tuple[int, str, str]]:
    """The line, title and sequence of each record. The first character tells FASTA from FASTQ."""
    lines = _Lines(path, encoding)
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
        if str(error).startswith(brief(path)):  # raised under the parser, and complete already
            raise
        reason = str(error).rstrip(".")
        raise bad_file(path, f"the record is truncated or malformed ({brief(reason)})", lines.record_line) from None
