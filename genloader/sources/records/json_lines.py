"""Files with a JSON value on each line."""

import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from genloader.errors import brief
from genloader.pipeline.failures import Failed
from genloader.sources.adapters.foreign_samples import declared
from genloader.sources.adapters.guessed_signature import FEW_SAMPLES, missing_signature
from genloader.sources.files import bad_file
from genloader.sources.records.blocks import (
    BadRecord,
    Missing,
    cast_exactly,
    checked_missing,
    column_of,
    fill_for,
    objects,
    sift_rows,
)
from genloader.sources.records.items import Record
from genloader.sources.records.lines import LineSource
from genloader.sources.records.pieces import Paths, Piece
from genloader.spec.field import Field

_EXACT_IN_FLOAT64 = 2**53
_NAMING_RECORDS = 1000  # A key of a split may name what the signature has, or one of so many first records.
_DEEPEST = 32  # levels of a record for which a signature is suggested
_DECODER = json.JSONDecoder()
_NAMES = {dict: "an object", list: "a list", str: "text", bool: "a boolean", int: "a number", float: "a fraction"}
_ONE_TO_A_LINE = "Each line must hold one whole record, as from pandas' to_json(orient='records', lines=True)"


class JsonLines(LineSource):
    """Each line of some JSON Lines files: the keys that the signature names. Blank lines are passed over.

    Args:
        paths: A path, a glob, a range such as `"part-{000..099}.jsonl.gz"`, an fsspec URL, or a list of those.
        signature: A dict of fields, nested as the records are. A tuple of such dicts takes each from the same record.
            Leave it out, and the error prints one that fits the first lines.
        missing: What fills a `null` or a key that is not there: one value for every field that can hold it, or a dict
            of values by key, such as `{"stars": 0, "user.name": ""}`. Otherwise such a record is bad.
        encoding: The encoding of the files.
        stream: Whether to read the files in pieces, with no index. By default only URLs are read so.
        storage_options: What fsspec needs to reach the URLs, such as credentials.
    """

    _keeps_blank_lines = False

    def __init__(
        self,
        paths: Paths,
        signature: Any = None,
        *,
        missing: Missing | None = None,
        encoding: str = "utf-8",
        stream: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.missing = checked_missing(missing)
        super().__init__(paths, encoding, stream, storage_options)
        if signature is None:
            raise missing_signature(type(self).__name__, self._first_records())
        self.signature = declared(signature)
        fields = dict(_dotted_fields(self.signature, ""))
        for name, fill in missing.items() if isinstance(missing, Mapping) else ():
            if name not in fields:
                raise ValueError(f"missing names {brief(name)}, but the signature has only {brief(list(fields))}.")
            if fill_for(fill, fields[name]) is None:
                raise ValueError(f"missing gives {brief(fill)} for {brief(name)}, which is {fields[name]}.")

    def _decode(self, records: list[bytes], items: Sequence[Record]) -> list:
        return self._columns_of(self._texts(records))

    def _columns_of(self, lines: list[str]) -> list:
        return list(_columns(self.signature, _all_parsed(lines), (), self.missing))

    def _column_names(self, file: Piece) -> list[str]:
        records = itertools.islice(self._records_or_errors(), _NAMING_RECORDS)
        names = [name for name, _ in _dotted_fields(self.signature, "") if name]
        return list(dict.fromkeys([*names, *(name for record in records for name in _dotted_keys(record))]))

    def _values_in(self, records: list[bytes], name: str) -> list:
        return [_value_at(record, name) for record in _all_parsed(self._texts(records))]

    def _blocks(self, piece: Piece) -> Iterator[list | Failed]:
        for found in self._lines(piece):
            if isinstance(found, Failed):
                yield found
            else:
                yield from self._parse_block(piece, found.first, found.lines)

    def _parse_block(self, piece: Piece, first: int, lines: list[str]) -> Iterator[list | Failed]:
        filled = [index for index, line in enumerate(lines) if line and not line.isspace()]

        def columns_of(rows: range) -> list:
            return self._columns_of([lines[index] for index in filled[rows.start : rows.stop]])

        def error_of(row: int, cause: str) -> ValueError:
            return self._bad_line(piece, first + filled[row], cause)

        return sift_rows(range(len(filled)), columns_of, error_of) if filled else iter(())

    def _first_records(self) -> list:
        """The good records among the first lines, to suggest a signature from. If most are bad, it raises."""
        found = list(itertools.islice(self._records_or_errors(), FEW_SAMPLES))
        records = [record for record in found if not isinstance(record, Exception)]
        if found and len(records) * 2 < len(found):
            raise next(error for error in found if isinstance(error, Exception))
        if any(map(_is_too_deep, records)):
            raise bad_file(self.paths[0], f"a record has over {_DEEPEST} levels, so no signature can be suggested")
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


def _all_parsed(lines: list[str]) -> list:
    """msgspec is several times as quick as Python's parser, which is left to accept NaN and to word the errors."""
    import msgspec.json

    try:
        return list(map(msgspec.json.decode, lines))
    except (msgspec.DecodeError, RecursionError):
        return list(map(_parsed, lines))


def _parsed(line: str) -> Any:
    try:
        return _DECODER.decode(line)
    except json.JSONDecodeError as error:
        hint = f". {_ONE_TO_A_LINE}" if line.strip() in ("[", "{") or line.rstrip().endswith(",") else ""
        raise BadRecord(f"this is not JSON ({error.msg.removesuffix(' at')} at column {error.colno}){hint}") from None
    except (ValueError, RecursionError):
        raise BadRecord("the record is nested too deeply, or has a number with too many digits") from None


def _dotted_fields(declared: Any, name: str) -> Iterator[tuple[str, Field]]:
    """Each field with the keys that lead to it, as in "user.name"."""
    if isinstance(declared, Field):
        yield name, declared
    elif isinstance(declared, dict):
        for key, part in declared.items():
            yield from _dotted_fields(part, f"{name}.{key}" if name else str(key))
    else:
        for part in declared:
            yield from _dotted_fields(part, name)


def _dotted_keys(record: Any, depth: int = _DEEPEST) -> Iterator[str]:
    for key, value in record.items() if type(record) is dict and depth else ():
        yield key
        yield from (f"{key}.{inner}" for inner in _dotted_keys(value, depth - 1))


def _value_at(record: Any, name: str) -> Any:
    """The value under a dotted name, or None. A key may have dots of its own."""
    if type(record) is not dict or name in record:
        return record[name] if type(record) is dict else None
    outer = next((key for key in record if name.startswith(f"{key}.")), None)
    return None if outer is None else _value_at(record[outer], name[len(outer) + 1 :])


def _is_too_deep(value: Any, depth: int = _DEEPEST) -> bool:
    if type(value) not in (dict, list):
        return False
    inner = value.values() if type(value) is dict else value
    return not depth or any(_is_too_deep(part, depth - 1) for part in inner)


def _is_table(record: Any) -> bool:
    """Whether the record holds several objects with the same keys, as do a whole table's rows or columns."""
    parts = list(record.values()) if type(record) is dict else record if type(record) is list else []
    return len(parts) > 1 and all(type(part) is dict and part.keys() == parts[0].keys() for part in parts)


def _columns(declared: Any, values: list, keys: tuple, missing: Any) -> Iterator[Any]:
    """A column for each field under `declared`, from what each record holds at `keys`."""
    if isinstance(declared, Field):
        if (fill := _fill_at(keys, declared, missing)) is not None:
            values = [_filled(value, declared.shape, fill) for value in values]
        try:
            yield _column(declared, values)
        except BadRecord as bad:
            raise BadRecord(f"{_name(keys)} {bad}") from None
    elif isinstance(declared, dict):
        if missing is not None and keys:
            values = [{} if value is None else value for value in values]
        _require_all(values, dict, keys, "an object")
        for key, part in declared.items():
            try:
                inner = [value[key] for value in values]
            except KeyError:
                fields = _dotted_fields(part, _dotted((*keys, key)))
                if any(_fill_at((name,), field, missing) is None for name, field in fields):
                    cause = f"{_name(keys)} has no key {brief(key)}; it has {brief(list(values[0]))}"
                    raise BadRecord(f"{cause}. To fill it, pass missing=") from None
                inner = [value.get(key) for value in values]
            yield from _columns(part, inner, (*keys, key), missing)
    elif all(type(value) is dict for value in values) and not any(isinstance(part, Field) for part in declared):
        for part in declared:
            yield from _columns(part, values, keys, missing)
    else:
        _require_all(values, list, keys, f"a list of {len(declared)}")
        if {len(value) for value in values} != {len(declared)}:
            raise BadRecord(f"{_name(keys)} is a list of {len(values[0])}, but the signature has {len(declared)} parts")
        for at, part in enumerate(declared):
            yield from _columns(part, [value[at] for value in values], (*keys, at), missing)


def _dotted(keys: tuple) -> str:
    return ".".join(key for key in keys if isinstance(key, str))


def _fill_at(keys: tuple, field: Field, missing: Any) -> Any:
    """What fills a gap in this field, as JSON would give it, or None."""
    fill = fill_for(missing.get(_dotted(keys)) if isinstance(missing, Mapping) else missing, field)
    return fill.decode() if isinstance(fill, bytes) else fill.item() if isinstance(fill, np.generic) else fill


def _filled(value: Any, shape: tuple, fill: Any) -> Any:
    """The value with `fill` for each null. A null list becomes empty, or is filled if its size is fixed."""
    if not shape:
        return fill if value is None else value
    value = [None] * (shape[0] or 0) if value is None else value
    return [_filled(part, shape[1:], fill) for part in value] if type(value) is list else value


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
        cure = ". To fill it, pass missing=" if stray is None else ""
        raise BadRecord(f"holds {shown}, but is declared as {field}{cure}")
    return kinds


def _strings(values: list, field: Field) -> np.ndarray:
    _checked_types(values, {str}, field)
    try:
        "".join(itertools.filterfalse(str.isascii, values)).encode()
    except UnicodeError:
        raise BadRecord("holds half of a surrogate pair, which is no character") from None
    return objects(values)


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
