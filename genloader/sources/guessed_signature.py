"""The error for a signature that was left out, which prints one that fits the first few samples."""

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief

FEW_SAMPLES = 16

_EXACT_IN_FLOAT32 = 2**24
_WHY_LEFT_OUT = "for being absent at times, no array, or of varying rank (as grey images among RGB ones are)"


def missing_signature(source: str, samples: Iterable[Any]) -> SignatureError:
    """Its last line is `signature=...`, as Python. Only the first `FEW_SAMPLES` are taken from `samples`."""
    few, left_out = list(itertools.islice(samples, FEW_SAMPLES)), list[str]()
    if not few or (text := _declared(few, "sample", left_out)) is None:
        found = f"None fits samples such as {brief(few[0])}" if few else "There is no sample to suggest one from"
        example = 'signature={"text": gl.Field((), "string"), "label": gl.Field((), "int64")}'
        return SignatureError(f"{source} needs a signature. {found}. One looks like this: {example}")
    omission = f" It leaves out {brief(left_out)}, {_WHY_LEFT_OUT}." if left_out else ""
    return SignatureError(
        f"{source} needs a signature. This one fits the first {len(few)} sample{'s' * (len(few) > 1)}; put None for an "
        f"axis that varies later.{omission}\n    signature={text}"
    )


def _declared(values: list, name: str, left_out: list[str]) -> str | None:
    """The text that declares what each sample holds in one place, or None if nothing fits them all."""
    if all(isinstance(value, Mapping) for value in values):
        entries = []
        for key in dict.fromkeys(key for value in values for key in value):
            place = f"{name}[{key!r}]"
            if text := _declared([value.get(key) for value in values], place, left_out):
                entries.append(f"{_literal(key)}: {text}")
            else:
                left_out.append(place)
        return f"{{{', '.join(entries)}}}" if entries else None
    is_tuple = all(isinstance(value, tuple) for value in values)
    if not is_tuple and (text := _field(values)):
        return text
    may_be_parts = is_tuple or (name == "sample" and all(isinstance(value, list) for value in values))
    if not may_be_parts or len({len(value) for value in values}) > 1:
        return None
    parts = [_declared(list(part), f"{name}[{at}]", left_out) for at, part in enumerate(zip(*values))]
    return f"({', '.join(map(str, parts))}{',' * (len(parts) == 1)})" if parts and all(parts) else None


def _literal(key: Any) -> str:
    return json.dumps(key, ensure_ascii=False) if isinstance(key, str) and key.isprintable() else repr(key)


def _field(values: list) -> str | None:
    try:
        arrays = [np.asarray(value, object if isinstance(value, str | bytes) else None) for value in values]
    except (ValueError, TypeError):
        return None
    # An empty list tells neither its dtype nor its further axes.
    telling = [(value, array) for value, array in zip(values, arrays) if array.shape != (0,)]
    if len({array.ndim for _, array in telling}) != 1 or not (dtype := _dtype(telling)):
        return None
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(array.shape for _, array in telling))]
    if len(telling) < len(values):
        if not shape:
            return None
        shape[0] = None
    return f'gl.Field({tuple(shape)}, "{dtype}")'


def _dtype(telling: list[tuple[Any, np.ndarray]]) -> str | None:
    if all(array.dtype.kind in "biufc" for _, array in telling):
        dtype = np.result_type(*{array.dtype for _, array in telling})
        if dtype == "float64" and all(array.dtype.kind in "iu" for _, array in telling):
            return "uint64"  # as for hashes, of which NumPy takes only the larger half as that
        is_pythons = dtype == "float64" and not any(hasattr(value, "dtype") for value, _ in telling)
        # Larger numbers are time stamps or ids, as a rule, which float32 would blur.
        is_small = is_pythons and not any((np.abs(array) > _EXACT_IN_FLOAT32).any() for _, array in telling)
        return "float32" if is_small else dtype.name
    elements = (element for value, _ in telling for element in np.asarray(value, object).flat)
    return "string" if all(isinstance(element, str | bytes) for element in elements) else None
