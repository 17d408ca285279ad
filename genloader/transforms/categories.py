"""Turns labels, words and symbols into numbers: one-hot rows, or the indexes that an embedding takes."""

import math
from collections import Counter
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np

from genloader.arguments import choice, is_whole, optional_whole, require, whole
from genloader.errors import brief
from genloader.pipeline.source import Source
from genloader.spec.field import Field
from genloader.transforms.attributes import Checked, Key
from genloader.transforms.fields import FieldTransform, Operand, find_operand
from genloader.transforms.statistics import counts_of

Unknown = Literal["error", "zeros"]

PADDING, UNKNOWN, FIRST = 0, 1, 2  # what `Lookup` gives for padding, for an unknown value and for its first entry

_TABLE_ROWS = 256  # `OneHot` keeps a table of rows for fewer categories. Its size grows with their square.


def _text(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _category_list(name: str, categories: Any) -> list:
    if isinstance(categories, Integral):
        return list(range(whole(name, categories)))
    ordered = np.iterable(categories) and not isinstance(categories, set | frozenset)
    values = [_text(c.item() if isinstance(c, np.generic) else c) for c in _text(categories)] if ordered else []
    if not values or not any(all(isinstance(value, kind) for value in values) for kind in (str, Real)):
        raise ValueError(
            f"categories must be a count, a string of symbols, or a list of names or numbers; got {brief(categories)}."
        )
    return values


def _number_dtype(name: str, dtype: Any) -> str:
    if (found := Field((), dtype).dtype) == "string":
        raise ValueError(f"{name} must be a number type or 'bool'.")
    return found


class OneHot(FieldTransform):
    """Encodes a label, each value of an array, or each symbol of a text, on a new last axis.

    A string is read symbol by symbol if every category is one character, as in `OneHot("ACGT")`, and as one label
    otherwise. The integer labels of a folder can be given by name, as in `OneHot(source.class_names, field=1)`.

    Args:
        categories: In the order of the new axis. A number n stands for 0 to n - 1.
        ignore_case: Treats upper and lower case alike.
        unknown: Whether a value outside the categories is an error, or a row of zeros.
        length: The length that every text has, which makes its axis fixed. For others, follow with `PadOrTrim`.
        flatten: Joins all axes, so that 250 bases give (1000,) instead of (250, 4).
        dtype: Of the result.
    """

    categories = Checked(_category_list)
    unknown = Checked(choice, Unknown)
    length = Checked(optional_whole)
    dtype = Checked(_number_dtype)

    def __init__(
        self,
        categories: int | str | bytes | Sequence[int | float | str | bytes],
        *,
        ignore_case: bool = False,
        unknown: Unknown = "error",
        length: int | None = None,
        flatten: bool = False,
        dtype: str = "float32",
        field: Key | None = None,
    ) -> None:
        super().__init__(field)
        self.categories, self.ignore_case, self.unknown = categories, ignore_case, unknown
        self.length, self.flatten, self.dtype = length, flatten, dtype
        self._check_arguments()

    def _check_arguments(self) -> None:
        if len({self._key(category) for category in self.categories}) < len(self.categories):
            raise ValueError(f"categories must differ from one another; got {brief(self.categories)}.")

    def _prepare(self, slot: Operand) -> Field:
        self._check_arguments()
        self._keeps_first_axis = not self.flatten
        field, count = slot.field, len(self.categories)
        symbols = all(isinstance(category, str) and len(category) == 1 for category in self.categories)
        self._reads_symbols = symbols and field.dtype == "string" and not field.shape and slot.kind != "label"
        slot.require(self._reads_symbols or self.length is None, "text and one-character categories for length=")
        self._columns = self._column_of_each_value(slot, symbols)  # an unknown value gets the column `count`
        is_nan = field.pad != field.pad
        if field.meta.get("padded") and field.pad and not is_nan:
            self._columns.setdefault(self._key(field.pad), count + 1)  # Padding is a row of zeros too, but no error.
        self._rows = np.eye(count + 2, count, dtype=self.dtype) if count < _TABLE_ROWS else None
        if field.dtype != "string":
            self._sorted_values, self._sorted_columns = map(np.array, zip(*sorted(self._columns.items())))
        elif self._reads_symbols and self._rows is not None:
            self._column_of_byte = bytes(self._columns.get(self._key(chr(code)), count) for code in range(256))
        self._suits_batches = not (self._reads_symbols or self.flatten)
        shape = (*((self.length,) if self._reads_symbols else field.shape), count)
        if self.flatten and len(shape) > 1:
            return Field((None if None in shape else math.prod(shape),), self.dtype)  # type: ignore[arg-type]
        # A field that moved with an image or a series goes on doing so.
        meta = {mark: field.meta[mark] for mark in ("belongs_to", "aligned_with") if mark in field.meta}
        kind = "mask" if slot.kind == "mask" else "one_hot"
        return Field(shape, self.dtype, meta={**meta, "kind": kind, "categories": self.categories})

    def _column_of_each_value(self, slot: Operand, symbols: bool) -> dict[Any, int]:
        columns = {self._key(category): column for column, category in enumerate(self.categories)}
        named = isinstance(self.categories[0], str)
        if slot.field.dtype == "string":
            slot.require(named, "numbers, as its categories are numbers")
            return columns
        slot.require(slot.holds("biuf"), "text or real numbers")
        if not named:
            return columns
        names = slot.field.meta.get("class_names")
        if names is None and symbols and slot.field.dtype == "uint8":
            names = map(chr, range(256))
        found = {value: columns[key] for value, name in enumerate(names or ()) if (key := self._key(name)) in columns}
        fix = "Name the right field with field=. For integer labels, give the number of classes."
        slot.require(found, f"text, or labels whose class names are {brief(self.categories)}", fix)
        return found

    def _key(self, value: Any) -> Any:
        value = _text(value)
        return value.lower() if self.ignore_case and isinstance(value, str) else value

    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        return self._slot.put(samples, self._slot.map_column(samples, self._change_many))

    def _change_many(self, values: np.ndarray) -> Any:
        if not self._reads_symbols:
            columns, has_unknown = self._value_columns(values)
        else:
            kinds = set(map(type, values))
            joined = "".join(values) if kinds == {str} else b"".join(values) if kinds == {bytes} else None
            if not (joined and joined.isascii() and set(map(len, values)) == {self.length}):
                return [self._change(text, None) for text in values]
            columns, has_unknown = self._symbol_columns(joined)
            columns = columns.reshape(len(values), -1)
        if has_unknown and self.unknown == "error":
            return [self._change(value, None) for value in values]  # `_change` raises, with the position
        encoded = self._encoded(columns)
        return encoded.reshape(len(values), -1) if self.flatten else encoded

    def _change(self, value: Any, rng: Any) -> np.ndarray:
        columns, has_unknown = self._symbol_columns(value) if self._reads_symbols else self._value_columns(value)
        if self._reads_symbols and self.length not in (None, len(columns)):
            raise ValueError(
                f"OneHot was given length={self.length}, but this text has {len(columns)} symbols. "
                "Where lengths vary, leave length out and follow with PadOrTrim."
            )
        if has_unknown and self.unknown == "error":
            self._refuse(value, int(np.argmax(columns == len(self.categories))))
        return self._encoded(columns).ravel() if self.flatten else self._encoded(columns)

    def _encoded(self, columns: Any) -> np.ndarray:
        count = len(self.categories)
        if self._rows is not None:
            encoded = self._rows.take(columns, axis=0)
        else:
            encoded = np.zeros((*np.shape(columns), count), self.dtype)
            known = np.flatnonzero(columns < count)
            encoded.reshape(-1, count)[known, np.ravel(columns)[known]] = 1
        return encoded

    def _symbol_columns(self, text: str | bytes) -> tuple[Any, bool]:
        if self._rows is not None and text.isascii():
            translated = (text.encode() if isinstance(text, str) else text).translate(self._column_of_byte)
            return np.frombuffer(translated, np.uint8), len(self.categories) in translated
        return self._value_columns(np.array(list(_text(text)), object))

    def _value_columns(self, values: Any) -> tuple[Any, bool]:
        missing = len(self.categories)
        if not isinstance(values, np.ndarray):
            column = self._columns.get(self._key(values), missing)
            return column, column == missing
        if values.dtype == object:
            found = [self._columns.get(self._key(value), missing) for value in values.flat]
            columns = np.array(found, np.intp).reshape(values.shape)
        else:
            places = self._sorted_values[:-1].searchsorted(values)
            columns = np.where(self._sorted_values[places] == values, self._sorted_columns[places], missing)
        return columns, bool((columns == missing).any())

    def _refuse(self, values: Any, position: int) -> None:
        found = (_text(values) if self._reads_symbols else np.ravel(values).tolist())[position]
        place = f" at position {position}" if self._reads_symbols or np.ndim(values) else ""
        by_case = isinstance(found, str | bytes) and _text(found).swapcase() in self._columns
        fix = "Pass ignore_case=True." if by_case else "Add it, or pass unknown='zeros'."
        raise ValueError(f"OneHot: {brief(found)}{place} is not among the categories {brief(self.categories)}. {fix}")


def _exact_text(value: bytes) -> str:
    return value.decode(errors="surrogateescape")  # Bytes that are not UTF-8 survive this.


def _vocabulary(name: str, given: Any) -> list:
    is_listed = np.iterable(given) and not isinstance(given, str | bytes | set | frozenset)
    require(is_listed, name, "a list of strings or of integers", given)
    entries = [_exact_text(one) if isinstance(one, bytes) else one for one in given]
    entries = [str(one) if isinstance(one, str) else one for one in entries]  # NumPy's strings become Python's.
    if entries and all(map(is_whole, entries)):
        entries = list(map(int, entries))
    else:
        require(all(isinstance(one, str) for one in entries), name, "a list of strings or of integers", given)
    if "" in entries:
        raise ValueError(f"{name} holds the empty string, which is always padding. Leave it out.")
    if repeated := [entry for entry, count in Counter(entries).items() if count > 1]:
        raise ValueError(f"{name} holds {brief(repeated[0])} more than once.")
    return entries


class Lookup(FieldTransform):
    """Turns strings or ids, or arrays of them, into int64: 0 is padding, 1 is unknown, and the vocabulary starts at 2.

    The empty string is padding. `size` is the `input_dim` for a Keras `Embedding`.
    """

    vocabulary = Checked(_vocabulary)

    def __init__(self, vocabulary: Sequence[str] | Sequence[int], field: Key | None = None) -> None:
        super().__init__(field)
        self.vocabulary = vocabulary

    @classmethod
    def adapt(
        cls,
        source: Source,
        field: Key | None = None,
        *,
        max_size: int | None = None,
        min_count: int = 1,
        **options: Any,
    ) -> Self:
        """Reads the source once, and returns a step with its values, ordered by frequency and then by value.

        Args:
            source: The training data.
            field: The field to look up.
            max_size: The most entries that the vocabulary may have, besides padding and unknown.
            min_count: How often a value must occur to be kept.
            options: The loader's `workers`, `backend`, `memory_limit`, `timeout_s`, `on_error` and `max_errors`.
        """
        most, least = optional_whole("max_size", max_size), whole("min_count", min_count)
        Source.pipe(source, empty := cls([], field))  # It raises now if the field does not suit.
        counts = counts_of(source, find_operand(empty, Source.pipe(source).signature, field), "Lookup.adapt", options)
        kept = [value for value, count in counts.items() if count >= least and value != b""]
        if not kept:
            raise ValueError(f"Lookup.adapt found no value that occurs at least min_count={least} times.")
        return cls(sorted(kept, key=lambda value: (-counts[value], value))[:most], field)

    @property
    def size(self) -> int:
        """How many numbers it may give, with those for padding and unknown."""
        return len(self.vocabulary) + FIRST

    def _prepare(self, slot: Operand) -> Field:
        field, is_text = slot.field, slot.field.dtype == "string"
        slot.require(is_text or slot.holds("iu"), "strings or integers")
        if self.vocabulary and is_text != isinstance(self.vocabulary[0], str):
            slot.require(False, "integers" if is_text else "strings", "Give it a vocabulary of the field's kind.")
        self._numbers: dict[Any, int] = {entry: number for number, entry in enumerate(self.vocabulary, FIRST)}
        if is_text:  # A sample's strings may be text or bytes.
            self._numbers[""] = PADDING
            self._numbers |= {text.encode(errors="surrogateescape"): n for text, n in self._numbers.items()}
        if field.meta.get("padded"):
            self._numbers |= dict.fromkeys([field.pad, _exact_text(field.pad)] if is_text else [field.pad], PADDING)
        kept = {name: field.meta[name] for name in ("padded", "aligned_with") if name in field.meta}
        return Field(field.shape, "int64", meta=kept)

    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        return self._slot.put(samples, self._slot.map_column(samples, lambda values: self._change(values, None)))

    def _change(self, value: Any, rng: Any) -> Any:
        find = self._numbers.get
        if not isinstance(value, np.ndarray):
            return np.int64(find(value, UNKNOWN))
        return np.array([find(one, UNKNOWN) for one in value.ravel().tolist()], np.int64).reshape(value.shape)
