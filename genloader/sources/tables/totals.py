"""Rows that sum up a table, and are no part of its data."""

import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from genloader.errors import brief
from genloader.sources.files import warn_of
from genloader.sources.tables.csv_rows import Row


def _spellings(names: str) -> frozenset[str]:
    cases = (str.lower, str.upper, str.title, str.capitalize)
    return frozenset(case(name) + end for name in names.split(",") for case in cases for end in ("", ":"))


_TOTALS = _spellings("total,totals,grand total,subtotal,sum,summe,gesamt,totale,totaal,somme,suma,итого,合計,合计")
# These may well be a class or a marker, so they count only where nothing else is a word.
_STATISTICS = _spellings("mean,average,avg,median,min,max,minimum,maximum,count,std,stdev,sd")
SUMMARY_WORDS = _TOTALS | _STATISTICS

_NO_WORD = re.compile(r"[-+.,]?\d.*|.+\.[A-Za-z]\w{1,3}", re.DOTALL)  # a number, a time or a file's name


class Totals:
    """Knows such a row by a word like "Total" that stands among numbers alone, and by the table's first rows."""

    def __init__(self, path: Path, first_rows: list[Row], is_number: Callable[[str], bool], labels: list[int]) -> None:
        self._path, self._first_rows, self._is_number, self._labels = path, first_rows, is_number, labels

    @functools.cached_property
    def _usual(self) -> list[list[str]]:
        return [row.cells for row in self._first_rows if self._place_of_word(row.cells) is None]

    def is_summary(self, cells: list[str]) -> bool:
        if (place := self._place_of_word(cells)) is None or not self._usual:
            return False
        if all(_NO_WORD.fullmatch(cell) for cell in self._column(place)):
            return cells[place] in _TOTALS or not any(cells[:place])
        # Among other words it takes a second sign: there is nothing where each row has words or a file.
        gaps = (index for index in range(len(self._usual[0])) if not any(cells[index : index + 1]))
        return cells[place] in _TOTALS and any(
            all(cell and not self._is_number(cell) for cell in self._column(index)) for index in gaps
        )

    def warn_of_last(self, row: Row, seen: set[str]) -> None:
        """`seen` has the summary words of the rows above, which were data."""
        if (place := self._place_of_word(row.cells)) is not None and row.cells[place] in _TOTALS - seen:
            warn_of_total(self._path, f"it is named {brief(row.cells[place])}", row.line)

    def _place_of_word(self, cells: list[str]) -> int | None:
        if SUMMARY_WORDS.isdisjoint(cells):
            return None
        words = [index for index, cell in enumerate(cells) if cell and not self._is_number(cell)]
        # A row's label may be such a word, as among the digits and signs of handwritten sums.
        return words[0] if len(words) == 1 and not (words[0] in self._labels and any(cells[: words[0]])) else None

    def _column(self, index: int) -> Iterable[str]:
        return (cells[index] if index < len(cells) else "" for cells in self._usual)


def warn_of_total(path: Path, sign: str, line: int | None = None) -> None:
    warn_of(path, f"the last row is read as data, but may be a total or a note: {sign}. If so, delete it", line)
