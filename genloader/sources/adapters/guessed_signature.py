"""The error for a signature that was left out, which prints one that fits the first few samples."""

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.spec.field import Field

FEW_SAMPLES = 16

_EXACT_IN_FLOAT32 = 2**24
_WHY_LEFT_OUT = "for being absent at times, no array, or of varying rank (as grey images among RGB ones are)"


def missing_signature(source: str, samples: Iterable[Any]) -> SignatureError:
    """The error, after a look at no more than `FEW_SAMPLES` of the samples.

    Its message ends in `signature=...` as Python code. Its attribute `for_config` has the same message for a config.
    """
    few, left_out = list(itertools.islice(samples, FEW_SAMPLES)), list[str]()
    if few and (signature := _declared(few, "sample", left_out)):
        count = f"{len(few)} sample{'s' * (len(few) > 1)}"
        words = f"This one fits the first {count}; an axis that varies later must be None (null)."
        words += f" It leaves out {brief(left_out)}, {_WHY_LEFT_OUT}." * bool(left_out)
    else:
        found = f"None fits samples such as {brief(few[0])}" if few else "There is no sample to suggest one from"
        words, signature = f"{found}. One looks like this:", {"text": Field((), "string"), "label": Field((), "int64")}
    error = SignatureError(f"{source} needs a signature. {words}\n    signature={_as_python(signature)}")
    as_json = json.dumps(signature, default=lambda field: {"shape": field.shape, "dtype": field.dtype}, skipkeys=True)
    vars(error)["for_config"] = f"{source} needs a signature. {words} signature: {as_json}"
    return error


def _declared(values: list, name: str, left_out: list[str]) -> Any:
    """The signature of what each sample holds in one place, or None if none fits them all."""
    if all(isinstance(value, Mapping) for value in values):
        entries = {}
        for key in dict.fromkeys(key for value in values for key in value):
            place = f"{name}[{key!r}]"
            if part := _declared([value.get(key) for value in values], place, left_out):
                entries[key] = part
            else:
                left_out.append(place)
        return entries or None
    is_tuple = all(isinstance(value, tuple) for value in values)
    if not is_tuple and (field := _field(values)):
        return field
    may_be_parts = is_tuple or (name == "sample" and all(isinstance(value, list) for value in values))
    if not may_be_parts or len({len(value) for value in values}) > 1:
        return None
    parts = tuple(_declared(list(part), f"{name}[{at}]", left_out) for at, part in enumerate(zip(*values)))
    return parts if parts and all(parts) else None


def _as_python(signature: Any) -> str:
    if isinstance(signature, dict):
        return f"{{{', '.join(f'{_literal(key)}: {_as_python(part)}' for key, part in signature.items())}}}"
    if isinstance(signature, tuple):
        return f"({', '.join(map(_as_python, signature))}{',' * (len(signature) == 1)})"
    return f'gl.Field({signature.shape}, "{signature.dtype}")'


def _literal(key: Any) -> str:
    return json.dumps(key, ensure_ascii=False) if isinstance(key, str) and key.isprintable() else repr(key)


def _field(values: list) -> Field | None:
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
    return Field(tuple(shape), dtype)


def _dtype(telling: list[tuple[Any, np.ndarray]]) -> str | None:
    if all(array.dtype.kind in "biufc" for _, array in telling):
        dtype = np.result_type(*{array.dtype for _, array in telling})
        if dtype == "float64" and all(array.dtype.kind in "iu" for _, array in telling):
            return "uint64"  # NumPy reads hashes below 2**63 as int64, and would join both kinds as floats.
        is_pythons = dtype == "float64" and not any(hasattr(value, "dtype") for value, _ in telling)
        # Larger numbers are time stamps or ids, as a rule, which float32 would blur.
        is_small = is_pythons and not any((np.abs(array) > _EXACT_IN_FLOAT32).any() for _, array in telling)
        return "float32" if is_small else dtype.name
    elements = (element for value, _ in telling for element in np.asarray(value, object).flat)
    return "string" if all(isinstance(element, str | bytes) for element in elements) else None
