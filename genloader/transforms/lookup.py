"""Turns words and ids into the numbers that an embedding takes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from genloader.arguments import is_whole, optional_whole, require, whole
from genloader.errors import brief
from genloader.pipeline.source import Source
from genloader.spec.field import Field
from genloader.transforms.attributes import Checked, Key
from genloader.transforms.fields import FieldTransform, Operand, find_operand
from genloader.transforms.statistics import counts_of

PADDING, UNKNOWN, FIRST = 0, 1, 2


def _text(value: bytes) -> str:
    return value.decode(errors="surrogateescape")  # Bytes that are not UTF-8 survive this.


def _vocabulary(name: str, given: Any) -> list:
    is_listed = np.iterable(given) and not isinstance(given, str | bytes | set | frozenset)
    require(is_listed, name, "a list of strings or of integers", given)
    entries = [_text(one) if isinstance(one, bytes) else str(one) if isinstance(one, str) else one for one in given]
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
            self._numbers |= dict.fromkeys([field.pad, _text(field.pad)] if is_text else [field.pad], PADDING)
        kept = {name: field.meta[name] for name in ("padded", "aligned_with") if name in field.meta}
        return Field(field.shape, "int64", meta=kept)

    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        return self._slot.put(samples, self._slot.map_column(samples, lambda values: self._change(values, None)))

    def _change(self, value: Any, rng: Any) -> Any:
        find = self._numbers.get
        if not isinstance(value, np.ndarray):
            return np.int64(find(value, UNKNOWN))
        return np.array([find(one, UNKNOWN) for one in value.ravel().tolist()], np.int64).reshape(value.shape)
