"""Files with a JSON value on each line."""

import functools
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from genloader.errors import brief
from genloader.pipeline.failures import Failed
from genloader.sources.adapters.foreign_samples import declared
from genloader.sources.adapters.guessed_signature import FEW_SAMPLES, missing_signature
from genloader.sources.files import bad_file
from genloader.sources.records.blocks import BadRecord, cast_exactly, column_of, sift_rows
from genloader.sources.records.lines import LineSource
from genloader.sources.records.pieces import Paths, Piece
from genloader.spec.field import Field

_EXACT_IN_FLOAT64 = 2**53
_DECODER = json.JSONDecoder()
_NAMES = {dict: "an object", list: "a list", str: "text", bool: "a boolean", int: "a number", float: "a fraction"}
_ONE_TO_A_LINE = "Each line must hold one whole record, as from pandas' to_json(orient='records', lines=True)"


class JsonLines(LineSource):
    """Each line of some JSON Lines files: the keys that the signature names. Blank lines are passed over.

    A large file is cut into many items, unless it is compressed or in UTF-16 or UTF-32.

    Args:
        paths: A path, a glob, a range such as `"part-{000..099}.jsonl.gz"`, an fsspec URL, or a list of those.
        signature: A dict of fields, nested as the records are. A tuple of such dicts takes each from the same record.
            Leave it out, and the error prints one that fits the first lines.
        encoding: The encoding of the files.
        storage_options: What fsspec needs to reach the URLs, such as credentials.
    """

    def __init__(
        self,
        paths: Paths,
        signature: Any = None,
        *,
        encoding: str = "utf-8",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(paths, encoding, storage_options)
        if signature is None:
            raise missing_signature(type(self).__name__, self._first_records())
        self.signature = declared(signature)

    def _blocks(self, piece: Piece) -> Iterator[list | Failed]:
        for found in self._lines(piece):
            if isinstance(found, Failed):
                yield found
            else:
                yield from self._parse_block(piece, found.first, found.lines)

    def _parse_block(self, piece: Piece, first: int, lines: list[str]) -> Iterator[list | Failed]:
        filled = [index for index, line in enumerate(lines) if line and not line.isspace()]

        def columns_of(rows: range) -> list:
            records = [_parsed(lines[index]) for index in filled[rows.start : rows.stop]]
            return list(_columns(self.signature, records, ()))

        def error_of(row: int, cause: str) -> ValueError:
            return self._bad_line(piece, first + filled[row], cause)

        return sift_rows(range(len(filled)), columns_of, error_of) if filled else iter(())

    def _first_records(self) -> list:
        """The good records among the first lines, to suggest a signature from. If most are bad, it raises."""
        found = list(itertools.islice(self._records_or_errors(), FEW_SAMPLES))
        records = [record for record in found if not isinstance(record, Exception)]
        if found and len(records) * 2 < len(found):
            raise next(error for error in found if isinstance(error, Exception))
        if len(found) == 1 and _is_table(found[0]):  # its signature would have a field for every cell
            raise bad_file(self.paths[0], f"its one record looks like a whole table. {_ONE_TO_A_LINE}")
        return records

    def _records_or_errors(self) -> Iterator[Any]:
        for file in self._whole_files():
            for found in self._lines(file):
                if isinstance(found, Failed):
                    yield found.error
                    continue
                for number, line in enumerate(found.lines, found.first):
                    try:
                        if line.strip():
                            yield _parsed(line)
                    except BadRecord as bad:
                        yield self._bad_line(file, number, str(bad))


def _parsed(line: str) -> Any:
    try:
        if line[0] == "{":  # The usual line needs no search for spaces around it.
            record, end = _DECODER.raw_decode(line)
            if end == len(line):
                return record
        return _DECODER.decode(line)
    except json.JSONDecodeError as error:
        hint = f". {_ONE_TO_A_LINE}" if line.strip() in ("[", "{") or line.rstrip().endswith(",") else ""
        raise BadRecord(f"this is not JSON ({error.msg.removesuffix(' at')} at column {error.colno}){hint}") from None
    except (ValueError, RecursionError):
        raise BadRecord("the record is nested too deeply, or has a number with too many digits") from None


def _is_table(record: Any) -> bool:
    """Whether the record holds several objects with the same keys, as do a whole table's rows or columns."""
    parts = list(record.values()) if type(record) is dict else record if type(record) is list else []
    return len(parts) > 1 and all(type(part) is dict and part.keys() == parts[0].keys() for part in parts)


def _columns(declared: Any, values: list, keys: tuple) -> Iterator[Any]:
    """A column for each field under `declared`, from what each record holds at `keys`."""
    if isinstance(declared, Field):
        try:
            yield _column(declared, values)
        except BadRecord as bad:
            raise BadRecord(f"{_name(keys)} {bad}") from None
    elif isinstance(declared, dict):
        _require_all(values, dict, keys, "an object")
        for key, part in declared.items():
            try:
                inner = [value[key] for value in values]
            except KeyError:
                raise BadRecord(f"{_name(keys)} has no key {brief(key)}; it has {brief(list(values[0]))}") from None
            yield from _columns(part, inner, (*keys, key))
    elif all(type(value) is dict for value in values) and not any(isinstance(part, Field) for part in declared):
        for part in declared:
            yield from _columns(part, values, keys)
    else:
        _require_all(values, list, keys, f"a list of {len(declared)}")
        if {len(value) for value in values} != {len(declared)}:
            raise BadRecord(f"{_name(keys)} is a list of {len(values[0])}, but the signature has {len(declared)} parts")
        for at, part in enumerate(declared):
            yield from _columns(part, [value[at] for value in values], (*keys, at))


def _require_all(values: list, kind: type, keys: tuple, wanted: str) -> None:
    if set(map(type, values)) != {kind}:
        hint = ""
        if not keys:
            hint = f". {_ONE_TO_A_LINE}" if kind is dict else ". Name the keys of an object with a dict"
        raise BadRecord(f"{_name(keys)} is {_NAMES.get(type(values[0]), 'null')}, but is declared as {wanted}{hint}")


def _name(keys: tuple) -> str:
    return "".join([brief(keys[0]), *(f"[{brief(key)}]" for key in keys[1:])]) if keys else "the record"


def _column(field: Field, values: list) -> Any:
    lengths = []
    for _ in field.shape:
        _checked_types(values, {list}, field)
        lengths.append(np.fromiter(map(len, values), np.int64, len(values)))
        values = list(itertools.chain.from_iterable(values))
    return column_of(_strings(values, field) if field.dtype == "string" else _numbers(values, field), lengths, field)


def _checked_types(values: list, allowed: set[type], field: Field) -> set[type]:
    if not (kinds := set(map(type, values))) <= allowed:
        stray = next(value for value in values if type(value) not in allowed)
        shown = "null" if stray is None else f"{_NAMES[type(stray)]}, {brief(stray)}"
        raise BadRecord(f"holds {shown}, but is declared as {field}")
    return kinds


def _strings(values: list, field: Field) -> np.ndarray:
    _checked_types(values, {str}, field)
    try:
        "".join(itertools.filterfalse(str.isascii, values)).encode()
    except UnicodeError:
        raise BadRecord("holds half of a surrogate pair, which is no character") from None
    return np.fromiter(values, object, len(values))


def _numbers(values: list, field: Field) -> np.ndarray:
    kinds = _checked_types(values, {bool, int, float}, field)
    if float in kinds and np.dtype(field.dtype).kind not in "fc":  # pandas writes 3.0 in a column that has gaps
        values = [int(one) if one % 1 == 0 and abs(one) < _EXACT_IN_FLOAT64 else one for one in values]
        kinds = _checked_types(values, {bool, int}, field)
    as_array = functools.partial(np.array, dtype="uint64" if field.dtype == "uint64" else "int64")
    try:
        if float not in kinds:
            return cast_exactly(as_array(values), field.dtype)
        if int in kinds:  # Integers must not be rounded, even if fractions share their block.
            cast_exactly(as_array([value for value in values if type(value) is int]), field.dtype)
    except OverflowError:
        raise BadRecord(f"holds {brief(max(values, key=abs))}, which {field.dtype} cannot hold") from None
    return cast_exactly(np.array(values, "float64"), field.dtype)
