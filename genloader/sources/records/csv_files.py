"""CSV files of any size. Their layout is found by the rules of `tables/table.py`, as a manifest's is."""

import contextlib
import contextvars
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from genloader.arguments import choice, flag, require
from genloader.errors import brief
from genloader.pipeline.failures import Failed
from genloader.sources import text
from genloader.sources.columns import Columns, FloatType, blurred_columns, float_type, needs_float64, shaped
from genloader.sources.files import ACCESS_ERRORS, bad_file, compression_of, decompressed
from genloader.sources.records.blocks import (
    BadRecord,
    Missing,
    cast_exactly,
    checked_missing,
    fill_for,
    in_runs,
    objects,
    sift_rows,
)
from genloader.sources.records.csv_parts import FileTable, scan_in_workers
from genloader.sources.records.index import SPARE_CORES, Found
from genloader.sources.records.items import RecordFile
from genloader.sources.records.packed_rows import TableSource, packed_blocks
from genloader.sources.records.pieces import Paths, Piece
from genloader.sources.tables.cells import (
    as_text,
    column_key,
    doubtful_thousands,
    first_code,
    is_meant_as_number,
    is_missing,
    is_number,
    to_number,
)
from genloader.sources.tables.rows import Row
from genloader.sources.tables.table import Table
from genloader.spec.field import Field

CellType = Literal["int64", "float32", "float64", "string"]

# The columns' types follow from the first file's first rows: so many, or fewer if they have more cells than this.
TYPED_ROWS, _TYPED_CELLS = 10_000, 500_000
_BLOCK_CELLS, _LEAST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 2**16, 64, 2048
# A worker pays for its start only with this much of a file to parse. This process can keep only so many of them busy.
BYTES_PER_WORKER, _MOST_WORKERS = 2**23, 16

_WHOLE = re.compile(r"[-+]?[0-9]+")
_PLAIN_NUMBERS = re.compile(r"[-+.0-9eE\n]*")  # the cells of a column, with a line feed around each
_LEADING_ZERO = re.compile(r"\n0[0-9]+\n")


class _Part(NamedTuple):
    """How one field of the signature is made: from one column, or as a vector of several."""

    names: list[str]
    dtype: str
    is_vector: bool
    is_guessed: bool  # Whether the type follows from the first cells alone.


class _Parser(NamedTuple):
    """Makes a table's rows into blocks. Workers that help with an index get this, and not the user's source."""

    parts: list[_Part]
    fills: dict[str, Any]
    fields: list[Field]

    def scan(self, table: Table) -> Iterator[Found]:
        return packed_blocks(self.blocks(table), self.fields)

    def blocks(self, table: Table) -> Iterator[list | Failed]:
        positions, width = {name: table.position(name) for name in self.fills}, len(table.names)
        fills = [[fill_for(self.fills[name], Field((), part.dtype)) for name in part.names] for part in self.parts]

        def columns_of(run: list[Row], rows: range) -> list:
            some = [row.cells for row in run[rows.start : rows.stop]]
            if set(map(len, some)) != {width}:
                cure = f"Fill in every cell, and put quotes around those that hold {table.separator!r}"
                raise BadRecord(f"{len(some[0])} cell(s) for {width} column(s). {cure}")
            cells, columns = list(zip(*some)), []
            for part, own_fills in zip(self.parts, fills):
                read = [
                    _column(name, cells[positions[name]], part, fill, table.has_decimal_commas)
                    for name, fill in zip(part.names, own_fills)
                ]
                columns.append(np.stack(read, axis=1) if part.is_vector else read[0])
            return columns

        def error_of(run: list[Row], at: int, cause: str) -> ValueError:
            return bad_file(table.path, cause, run[at].line)

        for run in in_runs(table.rows(), min(max(_BLOCK_CELLS // width, _LEAST_BLOCK_ROWS), _MOST_BLOCK_ROWS)):
            yield from sift_rows(range(len(run)), functools.partial(columns_of, run), functools.partial(error_of, run))


class Csv(TableSource):
    """Each row of some CSV files. The separator, the header and the decimal mark are found as for `Manifest`.

    By default a sample is a dict of all named columns. A column is int64, float32 or a string, as its first 10,000
    cells suggest.

    Args:
        paths: A path, a glob, a range such as `"part-{000..099}.csv.gz"`, an fsspec URL, or a list of those.
        columns: The parts of the sample, such as `[["age", "income"], "label"]`. A part is a column's name, a list of
            columns of numbers to make one vector of, or a dict of those two.
        missing: What fills an empty cell, or an `NA` among numbers: one value for every column that can hold it, or a
            dict of values by column. Without it, a missing number is an error.
        types: The types of columns whose first cells mislead, such as `{"price": "float32", "zip": "string"}`.
        dtype: The type of fractions and vectors. By default it is float32, and values that float32 cannot tell apart,
            such as time stamps or ids, are an error.
        encoding: The encoding of the files.
        quotes: Whether quotation marks enclose cells, or are plain text. By default each file tells.
        stream: Whether to read each file from its start, with no index. By default only URLs are read so.
        storage_options: What fsspec needs to reach the URLs, such as credentials.
    """

    def __init__(
        self,
        paths: Paths,
        columns: Columns | None = None,
        *,
        missing: Missing | None = None,
        types: Mapping[str, CellType] | None = None,
        dtype: FloatType | None = None,
        encoding: str = "utf-8",
        quotes: bool | None = None,
        stream: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        require(isinstance(types, Mapping | None), "types", "a dict by column, such as {'zip': 'string'}", types)
        self.columns, self.missing, self.types, self.dtype = columns, checked_missing(missing), types, float_type(dtype)
        self.encoding, self.quotes = text.checked_encoding(encoding), None if quotes is None else flag("quotes", quotes)
        super().__init__(paths, stream, storage_options)
        self._names: list[str] = []
        if columns is not None:
            shaped(columns, self._names.append, self._names.extend)
        table = self._table(next(self._whole_files()))
        self._names = self._names or [name for name in table.names if name]
        self._declare(table)

    def _fills_by_column(self) -> dict[str, Any]:
        """What `missing` gives for each column, for a `Preprocessor` to fill the gaps of new rows with."""
        return self._fills

    def _declare(self, table: Table) -> None:
        lines, cells = _first_cells(table)
        stated = {table.position(name): choice("types", kind, CellType) for name, kind in (self.types or {}).items()}
        fills = self.missing if isinstance(self.missing, Mapping) else {}
        fill_at = {table.position(name): fill for name, fill in fills.items()}
        self._fills = {name: fill_at.get(table.position(name), None if fills else self.missing) for name in self._names}
        self._types = {  # of the columns on their own, for samples and for keys
            name: stated.get(at)
            or _type_of(cells[at], fill_at.get(at) if fills else self.missing, self.dtype or "float32")
            for at, name in enumerate(table.names)
            if name
        }
        self._parts: list[_Part] = []

        def type_of(name: str, is_in_vector: bool) -> str:
            at = table.position(name)
            dtype = self._types[table.names[at]]
            if is_in_vector and dtype == "string":
                words = (cell for cell in cells[at] if not (is_number(cell) or is_missing(cell)))
                if (word := next(words, None)) or at in stated:
                    found = f"holds {brief(word)}" if word else "is stated to be text"
                    raise table.bad_header(
                        f"a list inside columns makes a vector of numbers, but {brief(name)} {found}"
                    )
            dtype = (self.dtype or "float32") if is_in_vector else dtype
            if at in fill_at and fill_for(fill_at[at], Field((), dtype)) is None:
                raise ValueError(f"missing gives {brief(fill_at[at])} for {brief(name)}, which is {dtype}.")
            if dtype != "string" and at not in stated:
                self._check_numbers(table, name, dtype, lines, cells[at])
            elif at not in stated:
                _refuse_faulty_numbers(table, name, lines, cells[at])
            return dtype

        def single(name: str) -> Field:
            is_guessed = table.position(name) not in stated
            self._parts.append(_Part([name], type_of(name, False), is_vector=False, is_guessed=is_guessed))
            return Field((), self._parts[-1].dtype)

        def vector(names: list[str]) -> Field:
            (dtype,) = {type_of(name, True) for name in names}
            self._parts.append(_Part(names, dtype, is_vector=True, is_guessed=False))
            return Field((len(names),), dtype)

        if self.columns is None:
            self._declare_samples({name: single(name) for name in self._names})
        else:
            self._declare_samples(shaped(self.columns, single, vector))

    def _check_numbers(self, table: Table, name: str, dtype: str, lines: Sequence[int], cells: Sequence[str]) -> None:
        if not table.has_decimal_commas and (doubt := doubtful_thousands(zip(lines, cells))):
            cure = f"Remove such points or, if they are decimal, pass types={{{brief(name)}: 'float32'}}"
            raise bad_file(table.path, f"in column {brief(name)}, {doubt[1]}. {cure}", doubt[0])
        if dtype == "float32" and self.dtype is None:
            values = np.array([float(cell.replace(",", ".")) for cell in cells if is_number(cell)])
            if blurred_columns(values[:, None]):
                raise bad_file(table.path, needs_float64(name))

    def _table(self, file: Piece) -> FileTable:
        context = contextvars.copy_context()  # An index's progress is then counted even if another thread reads.

        def read_runs() -> Iterator[list[str]]:
            with (
                context.copy().run(self._open, file) as opened,
                decompressed(file.path, opened, compression_of(file.path)) as stream,
            ):
                yield from text.runs_of_lines(file.path, stream, self.encoding)

        return FileTable(file.path, read_runs, self.encoding, self.quotes, self._names)

    @property
    def _parser(self) -> _Parser:
        return _Parser(self._parts, self._fills, self._fields)

    def _blocks(self, piece: Piece) -> Iterator[list | Failed]:
        table = self._table(piece)
        yield from self._parser.blocks(table)
        self._check_quotes(table)

    def _scan(self, file: Piece) -> Iterator[Found]:
        table, parser = self._table(file), self._parser
        workers = min(SPARE_CORES.get(), (file.size or 0) // BYTES_PER_WORKER, _MOST_WORKERS)
        yield from scan_in_workers(table, parser.scan, workers) if workers else parser.scan(table)
        self._check_quotes(table)

    def _check_quotes(self, table: Table) -> None:
        for part in self._parts:
            if part.dtype == "string":
                table.check_quotes(table.position(part.names[0]))

    def _recipe(self) -> str:
        return ascii(("csv", self._parts, self._fills, self._types, self.encoding, self.quotes))

    def _is_in_place(self, file: Piece) -> bool:
        return False

    def _column_names(self, file: Piece) -> list[str]:
        return list(dict.fromkeys([*self._types, *self._names]))

    def _values(self, file: RecordFile, length: int, name: str) -> Iterator[Any]:
        table = self._table(file.piece)
        at, types = table.position(name), {column_key(one): dtype for one, dtype in self._types.items()}
        dtype = self._types.get(name) or types[column_key(name)]
        is_guessed = column_key(name) not in map(column_key, self.types or ())
        for _, cells in table.rows():
            cell = cells[at] if len(cells) == len(table.names) else ""
            if dtype == "string" or not cell or (is_guessed and _LEADING_ZERO.fullmatch(f"\n{cell}\n")):
                yield as_text(cell) or None
            elif _WHOLE.fullmatch(cell) and dtype == "int64":
                yield int(cell)
            else:
                yield None if is_missing(cell) else float(cell.replace(",", ".")) if is_number(cell) else cell


def _first_cells(table: Table) -> tuple[list[int], list[Sequence[str]]]:
    """The lines of the first whole rows, and their cells by column."""
    width, rows = len(table.names), list[Row]()
    try:
        for row in itertools.islice(table.rows(), min(TYPED_ROWS, max(100, _TYPED_CELLS // width))):
            if len(row.cells) == width:
                rows.append(row)
    except ACCESS_ERRORS:
        raise
    except ValueError:  # Damage is reported when the loader reaches it.
        if not rows:
            raise
    return [row.line for row in rows], list(zip(*(row.cells for row in rows))) or [()] * width


def _refuse_faulty_numbers(table: Table, name: str, lines: Sequence[int], cells: Sequence[str]) -> None:
    """A few cells such as "#DIV/0!" or "1,200.5" must not turn a column of numbers into text."""
    present = [(line, cell) for line, cell in zip(lines, cells) if not is_missing(cell)]
    faulty = next(((line, cell) for line, cell in present if not is_number(cell)), None)
    if faulty and 2 * sum(is_meant_as_number(cell) for _, cell in present) > len(present):
        cause = f"the column {brief(name)} seems to hold numbers, but {brief(faulty[1])} is not a plain one"
        cure = f"Correct it, or pass types={{{brief(name)}: 'string'}} if the column is text"
        raise bad_file(table.path, f"{cause}. {cure}", faulty[0])


def _type_of(cells: Sequence[str], fill: Any, floats: str) -> str:
    present = [cell for cell in set(cells) if not is_missing(cell)]
    if not present:
        return "string" if fill is None or isinstance(fill, str | bytes) else floats
    if not all(map(is_number, present)) or first_code(present):
        return "string"
    has_gap = len(present) < len(set(cells))
    has_fraction = has_gap and isinstance(fill, float) and not fill.is_integer()  # as NaN is
    return "int64" if all(map(_WHOLE.fullmatch, present)) and not has_fraction else floats


def _column(name: str, cells: Sequence[str], part: _Part, fill: Any, has_decimal_commas: bool) -> np.ndarray:
    if (dtype := part.dtype) == "string":
        return objects([as_text(cell) or fill or "" for cell in cells])
    joined, is_whole = "\n".join(["", *cells, ""]), dtype == "int64"
    if part.is_guessed and (code := _LEADING_ZERO.search(joined)):
        cause = f"column {brief(name)} holds {brief(code[0].strip())}, which would lose digits as a number"
        raise BadRecord(f"{cause}. Pass types={{{brief(name)}: 'string'}} for codes, or {dtype!r} for numbers")
    try:
        if _PLAIN_NUMBERS.fullmatch(joined) and not (has_decimal_commas and "." in joined):
            with contextlib.suppress(ValueError):  # The slower way below names the cause.
                return cast_exactly(np.array(list(map(int if is_whole else float, cells)), _wide(dtype)), dtype)
        numbers = [_number(name, cell, is_whole, fill, has_decimal_commas) for cell in cells]
        return cast_exactly(np.array(numbers, _wide(dtype)), dtype)
    except OverflowError:
        raise BadRecord(f"column {brief(name)} holds {brief(cells[0])}, which int64 cannot hold") from None
    except (BadRecord, ValueError) as error:
        raise BadRecord(f"column {brief(name)} {error}") from None


def _wide(dtype: str) -> str:
    return "int64" if dtype == "int64" else "float64"


def _number(name: str, cell: str, is_whole: bool, fill: Any, has_decimal_commas: bool) -> Any:
    if is_missing(cell):
        if fill is None:
            raise BadRecord(f"has no value. To fill it, pass missing={{{brief(name)}: 0}}")
        return fill
    if is_whole and _WHOLE.fullmatch(cell):
        return int(cell)
    number = to_number(cell, has_decimal_commas)
    if is_whole and not (number.is_integer() and abs(number) < 2**53):
        cure = f"Pass types={{{brief(name)}: 'float32'}}"
        raise BadRecord(f"holds {brief(cell)}, but its first rows have only whole numbers. {cure}")
    return int(number) if is_whole else number
