"""What the text of a table's cell means: a number, a missing value, a column's name, or the word of a total."""

import re
from collections.abc import Iterable

from genloader.errors import brief

LABEL_HEADINGS = ("label", "labels", "class", "target", "category")
_DRESSED_NUMBER = re.compile(r"[-+\u2212]?[$€£¥]? ?[-+]?\d+([.,'\s]\d{3})*([.,]\d+)?(\s?[$€£¥%°]\w?|\s[^\W\d]{1,3})?")


def _spellings(words: str) -> frozenset[str]:
    """Each word in the usual letter cases, with and without a colon. One look-up in these tests a whole row."""
    cases = (str.lower, str.upper, str.title, str.capitalize)
    return frozenset(case(word) + end for word in words.split(",") for case in cases for end in ("", ":"))


TOTAL_WORDS = _spellings("total,totals,grand total,subtotal,sum,summe,gesamt,totale,totaal,somme,suma,итого,合計,合计")
SUMMARY_WORDS = TOTAL_WORDS | _spellings("mean,average,avg,median,min,max,minimum,maximum,count,std,stdev,sd")

_NO_VALUE = {"", "na", "n/a", "#n/a", "nan", "null"}
_NUMBER = re.compile(r"[-+]?(?:(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:e[-+]?[0-9]+)?|inf|nan)", re.IGNORECASE)
_CODE = re.compile(r"0[0-9]+|[0-9]{19,}")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:[.,][0-9]{3})+")  # may be 1.500 for fifteen hundred


class SpacedCell(str):
    """A cell that had spaces at its edges, within its quotation marks. Only a column of text keeps those spaces."""

    text: str


def as_text(cell: str) -> str:
    """The cell as a value of a column of text."""
    return cell.text if isinstance(cell, SpacedCell) else cell


def column_key(name: str) -> str:
    """The form in which column names are compared, so that letter case and extra spaces do not count."""
    return " ".join(name.split()).casefold()


def is_missing(cell: str) -> bool:
    return cell.lower() in _NO_VALUE


def is_number(cell: str) -> bool:
    """Whether the cell is a number, with a decimal point or a decimal comma."""
    return _NUMBER.fullmatch(cell) is not None


def first_code(cells: Iterable[str]) -> str | None:
    """The first cell that would lose digits as a number, such as the postcode 01234 or an id of over 18 digits.

    One such cell makes its column text, in every source, unless the user has asked for that column as numbers.
    """
    return next(filter(_CODE.fullmatch, cells), None)


def to_number(cell: str, has_decimal_commas: bool) -> float:
    """The cell's value. The message of its `ValueError` continues a sentence that begins with "column 'x'"."""
    wrong_mark = "." if has_decimal_commas else ","
    if is_number(cell) and wrong_mark not in cell:
        return float(cell.replace(",", "."))
    if not cell:
        raise ValueError("is empty")
    if is_number(cell) or _THOUSANDS.match(cell):
        raise ValueError(
            f"holds {brief(cell)}, whose decimal mark is in doubt. Write every number with a decimal point and no "
            "thousands separator"
        )
    raise ValueError(f"holds {brief(cell)}, which is not a number")


def are_commas_decimal(cells: Iterable[str]) -> bool:
    """Whether most fractions have a decimal comma. A number such as 1,500 could be either, and so has no vote."""
    marked = [cell for cell in cells if "," in cell or "." in cell]
    if not any("," in cell for cell in marked):
        return False
    fractions = [cell for cell in marked if is_number(cell) and not _THOUSANDS.fullmatch(cell)]
    return 2 * sum("," in cell for cell in fractions) > len(fractions)


def doubtful_thousands(column: Iterable[tuple[int, str]]) -> tuple[int, str] | None:
    """The line of a cell such as 1.500 among whole numbers such as 950, and a message about it.

    A program that writes 950 and not 950.000 would have written the fraction as 1.5, so the point may part thousands.
    So may that of 1.234, if the whole numbers are in the hundreds.
    """
    marked: list[tuple[int, str]] = []
    digits = set[int]()  # of the whole numbers
    for line, cell in column:
        if cell.lstrip("+-").isdigit():
            digits.add(len(cell.lstrip("+-0")))
        elif _THOUSANDS.fullmatch(cell):
            marked.append((line, cell))
        elif is_number(cell) and not is_missing(cell):
            return None  # This plain fraction shows that points are decimal.
    for line, cell in marked:
        if "," not in cell and (3 in digits or (cell.endswith("0") and digits & {1, 2})):
            return line, f"{brief(cell)} stands among whole numbers, so its point may separate thousands"
    return None


def is_meant_as_number(cell: str) -> bool:
    """Also with a currency, a unit or thousands separators. A column of such cells must not pass for text."""
    return is_number(cell) or (len(cell) < 40 and bool(_DRESSED_NUMBER.fullmatch(cell)))
